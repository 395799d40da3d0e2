"""The rule of Reshape solves the 0 and -1 of its target, and demands that the count of elements stays."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from itertools import chain

from symdims._algebra.condition import equals
from symdims._algebra.expr import MAX_SIZE, Atom, Dim, Expr, exact_quotient, product, size, symbols
from symdims._algebra.factoring import factors
from symdims._inference.table import SymbolSource
from symdims._ops.creation import sizes_in
from symdims._ops.layout import RESHAPING
from symdims._ops.op import Invalid, Op
from symdims._ops.registry import FLAG, form, rule
from symdims._ops.tensor import Tensor, Unknown, UnknownRank

_MAX_BLOCK = 64


@rule("Reshape", known=form(allowzero=FLAG), traits=RESHAPING)
def reshape(op: Op, x: Tensor, shape: Tensor | None) -> Tensor:
    try:
        target: Sequence[Dim | Unknown] = op.attr("shape") if shape is None else sizes_in(shape)
    except UnknownRank:
        return Tensor(x.dtype, numel=x.size if x.has_size else None)
    if target.count(-1) > 1:
        raise Invalid("its target has more than one -1")
    doubtful = [entry for entry in target if isinstance(entry, Expr) and not op.table.at_least(entry, 0)]
    if len(doubtful) > 1 and -1 not in target:  # the element count can only determine one that may be -1
        for entry in doubtful:
            op.assume_nonempty(entry + 1)
    dims = [_entry(op, x, axis, entry, -1 in target) for axis, entry in enumerate(target)]
    known = [dim for dim in dims if not isinstance(dim, Unknown)]
    has_fresh_names = x.shape is not None and any(op.table.source(dim) is not SymbolSource.INPUT for dim in known)
    old = x.shape if x.numel is None or has_fresh_names else (x.numel,)  # such names cancel against the dims
    if old is not None and sum(map(size, (*known, *old))) <= 2 * MAX_SIZE:
        if len(known) == len(dims):
            _require_same_count(op, *_cancelled(old, known))
        elif len(known) == len(dims) - 1 and _count_decides(op, x, known, is_minus_one=-1 in target):
            rest = _remaining(op, old, known)
            dims = [rest if isinstance(dim, Unknown) else dim for dim in dims]
    result = x.rearranged(dims)
    is_open = any(isinstance(dim, Unknown) or op.table.source(dim) is SymbolSource.ELEMENT for dim in dims)
    return result._replace(numel=x.size) if is_open and x.has_size else result


def _entry(op: Op, x: Tensor, axis: int, entry: Dim | Unknown, beside_minus_one: bool) -> Dim | Unknown:
    """Return the size that one entry of the target asks for, or Unknown where it is, or may be, -1."""
    if isinstance(entry, Unknown) or entry == -1:
        return Unknown()
    if beside_minus_one:
        op.require_at_least(entry, 0)
    elif not op.table.at_least(entry, 0):
        return Unknown()
    if op.attr("allowzero", 0) or op.table.at_least(entry, 1):
        return entry
    if x.shape is None:
        return entry if op.assume_nonempty(entry) else Unknown()
    if axis >= x.rank:
        op.require_at_least(entry, 1)
        return entry
    copied = x.dims[axis]
    if entry in (0, copied):
        return copied
    if op.implies(entry, 0, copied) or op.assume_nonempty(entry):
        return entry
    return entry + copied * (1 - op.min(entry, 1))


def _cancelled(old: Sequence[Dim], new: Sequence[Dim]) -> tuple[list[Dim], list[Dim], list[Dim]]:
    """Return the factors that only `old` has, those that only `new` has, and those that they share."""
    left = list(chain.from_iterable(map(factors, old)))
    right: list[Dim] = []
    shared: list[Dim] = []
    for part in chain.from_iterable(map(factors, new)):
        if isinstance(part, Expr) and part in left:
            left.remove(part)
            shared.append(part)
        else:
            right.append(part)
    return left, right, shared


def _count_decides(op: Op, x: Tensor, known: Sequence[Dim], *, is_minus_one: bool) -> bool:
    """Tell whether the one open dim is the quotient of the element counts, as it is when no other dim is 0."""
    if is_minus_one and not op.attr("allowzero", 0):
        for dim in known:
            op.require_at_least(dim, 1)
        return True
    if is_minus_one and x.shape is not None:
        # Beside a 0, ONNX Runtime fills in -1 from the non-zero dims alone.
        old = Counter(dim for dim in x.dims if not op.table.at_least(dim, 1))
        new = Counter(dim for dim in known if not op.table.at_least(dim, 1))
        if old == new and 0 not in new:
            return True
    return all(op.assume_nonempty(dim) for dim in known)


def _remaining(op: Op, old: Sequence[Dim], known: Sequence[Dim]) -> Dim:
    """Return the size that -1 stands for, and demand that the division leaves no remainder."""
    left, right, shared = _cancelled(old, known)
    dividend, divisor = product(left), product(right)
    if divisor == 0:
        raise Invalid("its target has -1 beside 0")
    quotient = exact_quotient(dividend, divisor)
    if quotient is None and isinstance(divisor, Expr):
        quotient = exact_quotient(op.table.canonical(dividend), op.table.canonical(divisor))
    if quotient is not None:
        return quotient
    quotient = op.table.simplify(dividend // divisor)
    if isinstance(quotient, int):
        _require_same_count(op, left, [*right, quotient], shared)
    else:
        op.require(equals(dividend % divisor, 0), *(equals(part, 0) for part in shared))
    return quotient


def _require_same_count(op: Op, left: list[Dim], right: list[Dim], shared: list[Dim]) -> None:
    """Demand that the two products are equal, unless one of the `shared` factors is 0."""
    old, new = product(left), product(right)
    if op.table.equal(old, new):
        return
    empty = [equals(part, 0) for part in shared if not op.table.at_least(part, 1)]
    if not empty and isinstance(old, int) and isinstance(new, int):
        raise Invalid("its target has another number of elements than its input")
    if empty or not _require_each_axis(op, left, right):
        op.require(equals(old, new), *empty)


def _require_each_axis(op: Op, left: list[Dim], right: list[Dim]) -> bool:
    """Split `h*w == 4*(h//2)*(w//2)` into `h == 2*(h//2)` and `w == 2*(w//2)`.

    If no factor on one side is below its partner on the other, and none is 0, the products are equal only
    when all partners are.
    """
    groups = list(dict.fromkeys(symbols(part) for part in left + right if isinstance(part, Expr)))
    if len(groups) < 2 or any(len(group) > 1 for group in groups):
        return False
    partners = _partners(op, left, right, groups) or _partners(op, right, left, groups)
    for smaller, larger in partners:
        op.equal(larger, smaller)
    return bool(partners)


def _partners(op: Op, small: list[Dim], large: list[Dim], groups: list[frozenset[Atom]]) -> list[tuple[Dim, Dim]]:
    """Pair each name's share of both products, dealing out the numbers so that `small` never has the larger."""
    ours = math.prod(part for part in small if isinstance(part, int))
    theirs = math.prod(part for part in large if isinstance(part, int))
    partners = []
    for group in groups:
        a = product(part for part in small if symbols(part) == group)
        b = product(part for part in large if symbols(part) == group)
        shares = [(k, 1) for k in reversed(_divisors(ours))] + [(1, k) for k in _divisors(theirs)]
        share = next(((p, q) for p, q in shares if op.table.at_least(q * b, p * a)), None)
        if share is None or not op.table.at_least(b, 1) or not op.table.at_least(a, 0):
            return []
        partners.append((share[0] * a, share[1] * b))
        ours, theirs = ours // share[0], theirs // share[1]
    return partners if ours == theirs > 0 else []


def _divisors(number: int) -> list[int]:
    return [k for k in range(1, _MAX_BLOCK + 1) if number % k == 0]

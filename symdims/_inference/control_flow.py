"""If and SequenceMap, and the registry of the operators whose rules walk subgraphs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

import onnx_ir as ir

from symdims._algebra.condition import equals
from symdims._algebra.expr import Dim, Expr, Kind, all_atoms, maximum, minimum
from symdims._inference.loops import loop, scan
from symdims._inference.subgraph_walker import SubgraphWalker
from symdims._ops.op import Op
from symdims._ops.registry import ANY, declare, form
from symdims._ops.sequences import merged
from symdims._ops.tensor import Info, Sequence, Tensor, Unknown


def _if(op: Op, walker: SubgraphWalker, condition: Tensor) -> list[Info]:
    branches = op.attr("else_branch"), op.attr("then_branch")
    flag = op.table.simplify(condition.fill) if isinstance(condition.fill, int | Expr) else None

    def take(index: int) -> list[Info]:
        walker.walk(branches[1 - index], walker.scope.dead_branch())
        return walker.walk(branches[index], walker.scope)

    if isinstance(flag, int):
        return take(flag)
    if_false, if_true = walker.scope.branch(), walker.scope.branch()
    if flag is not None:
        if_false.table.learn((equals(flag, 0),))
        if_true.table.learn((equals(flag, 1),))
    results = walker.walk(branches[1], if_true), walker.walk(branches[0], if_false)
    if flag is not None and any(map(_differ_in_rank, *results)):  # as for `x.squeeze(1)`; what follows may need one
        refused = [walker.is_refused(*each) for each in zip(results[::-1], (if_false, if_true))]
        if refused.count(True) == 1:
            op.require(equals(flag, refused.index(False)))
            if op.table.equal(flag, refused.index(False)):
                return take(refused.index(False))

    def either(a: Dim, b: Dim) -> Dim | None:
        for kept, other, elsewhere in ((a, b, if_false), (b, a, if_true)):
            if walker.is_outer(kept) and (a == b or not _broadcasts(kept)) and elsewhere.table.equal(kept, other):
                return kept
        if flag is None or not walker.is_outer(a) or not walker.is_outer(b):
            return None
        for pick, sign in () if _broadcasts(a) or _broadcasts(b) else ((maximum, 1), (minimum, -1)):
            if if_true.table.at_least(sign * a, sign * b) and if_false.table.at_least(sign * b, sign * a):
                return pick(a, b)
        return b + flag * (a - b)

    unknowns: defaultdict[tuple[Dim, Dim], Unknown] = defaultdict(Unknown)

    def unknown(a: Dim, b: Dim) -> Unknown:
        """Sizes that are equal in each branch share one."""
        is_twin = (pair for pair in unknowns if if_true.table.equal(a, pair[0]) and if_false.table.equal(b, pair[1]))
        return unknowns[next(is_twin, (a, b))]

    return [_join(a, b, either, unknown) for a, b in zip(*results)]


def _differ_in_rank(a: Info, b: Info) -> bool:
    return isinstance(a, Tensor) and isinstance(b, Tensor) and None not in (a.shape, b.shape) and a.rank != b.rank


def _broadcasts(dim: Dim) -> bool:
    """The table takes the operands of a broadcast to be compatible, which only holds in its own branch."""
    return any(atom.kind is Kind.BROADCAST for atom in all_atoms(dim))


def _join(a: Info, b: Info, either: Callable[[Dim, Dim], Dim | None], unknown: Callable[[Dim, Dim], Unknown]) -> Info:
    """What holds of a value that is one of `a` and `b`."""
    dtype = b.dtype if a.dtype is None else a.dtype
    if isinstance(a, Sequence) and isinstance(b, Sequence):
        length = None if a.length is None or b.length is None else either(a.length, b.length)
        # Each is listed twice, so that its dims are checked even where the other sequence is empty.
        common = merged([a.common, b.common] * 2, lambda x, y: x == y and either(x, y) == x)
        return Sequence(dtype, length, common)
    if isinstance(a, Sequence) or isinstance(b, Sequence):
        return Sequence(dtype, None, Tensor(dtype))
    if a.shape is None or b.shape is None or a.rank != b.rank:
        return Tensor(dtype, numel=either(a.size, b.size) if a.has_size and b.has_size else None)
    result = Tensor(dtype).with_dims(
        unknown(*pair) if (dim := either(*pair)) is None else dim for pair in zip(a.dims, b.dims)
    )
    if a.symbolic_ints is not None and b.symbolic_ints is not None and a.shape == b.shape:
        elements = tuple(element for element in map(either, a.symbolic_ints, b.symbolic_ints) if element is not None)
        if len(elements) == len(a.symbolic_ints):
            return result._replace(elements=elements)
    if isinstance(a.fill, int | Expr) and isinstance(b.fill, int | Expr):
        return result.filled(either(a.fill, b.fill))
    return result


def _sequence_map(op: Op, walker: SubgraphWalker, first: Sequence, *others: Info) -> list[Info]:
    body: ir.Graph = op.attr("body")
    inner = walker.scope.branch()
    items = [
        walker.named(value, info.common or Tensor(info.dtype), inner) if isinstance(info, Sequence) else info
        for value, info in zip(body.inputs, (first, *others))
    ]
    length = first.length if isinstance(first, Sequence) else None
    return [Sequence(y.dtype, length, walker.outer_part(y)) for y in walker.walk(body, inner, items)]


declare("If", known=form(1, then_branch=ANY, else_branch=ANY))
declare("Loop", known=form(ANY, body=ANY))
CONTROL_FLOW: dict[tuple[str, str], Callable[..., list[Info]]] = {
    ("", "If"): _if,
    ("", "Loop"): loop,
    ("", "Scan"): scan,
    ("", "SequenceMap"): _sequence_map,
}

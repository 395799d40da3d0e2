"""What a tensor holds at real and at padded positions, as far as the mask and the constants decide it."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx_ir as ir

from symdims._algebra.expr import Dim, Expr, symbol
from symdims._inference.axes import AxisMap, Factor, factor_of
from symdims._inference.ops.layout import MOVES
from symdims._inference.ops.slicing import cuts
from symdims._inference.tensor import INTEGER_RANGES, DataType
from symdims._rewriting.site import Site, operand, operands

_MAX_DEPTH, _MAX_ELEMENTS = 48, 1 << 22
_VANISHING = 200  # a score this far below another gets a weight of exactly 0


class Role(Enum):
    ROW = auto()  # one row of the batch
    REAL = auto()  # one real position of that row, the same wherever the role stands
    PADDED = auto()  # one padded position of it


class Mask(NamedTuple):
    """An input of [batch, length] that holds `padding` at padded positions, and the other of 0 and 1 at real ones."""

    value: ir.Value
    padding: int


class Span(NamedTuple):
    low: float
    high: float


Place: TypeAlias = frozenset[tuple[Role, Factor]]  # any position along the factors that it leaves out
Known: TypeAlias = "Span | Expr"  # a formula is one of sizes and positions

ANY, ZERO, ONE, FLAG = Span(-math.inf, math.inf), Span(0, 0), Span(1, 1), Span(0, 1)
MODEST = Span(-1e3, 1e3)  # activations and scores, or no mask of -10000 would hide anything
_POSITIONS = {role: symbol(f"\udc80{role.name}") for role in (Role.REAL, Role.PADDED)}
_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Sum": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.truediv,
    "And": min,
    "Min": min,
    "Or": max,
    "Max": max,
}
_COMPARISONS = {"Less": "<", "LessOrEqual": "<=", "Equal": "=", "GreaterOrEqual": ">=", "Greater": ">"}


def place(*parts: tuple[Role, Factor | None]) -> Place:
    return frozenset((role, factor) for role, factor in parts if factor is not None)


def carried(axes: AxisMap, at: Place, index: int) -> Place:
    """A place in a node's first result, as one in an operand."""
    followed = ((role, axes.follow(axes.outputs[0], factor)) for role, factor in at)
    return place(*((role, each.inputs[index]) for role, each in followed if each is not None))


class Probe:
    """`is_data` tells the activations. `picks` are the positions that are taken to be real."""

    def __init__(self, site: Site, mask: Mask, is_data: Callable[[ir.Value], bool]) -> None:
        self._site, self._mask, self._is_data = site, mask, is_data
        self._known: dict[tuple[ir.Value, Place, frozenset[int | None]], Known] = {}
        self.picks: frozenset[int | None] = frozenset()

    def span(self, value: ir.Value, at: Place, depth: int = _MAX_DEPTH) -> Span:
        return self._widened(self._element(value, at, depth))

    def hides(self, scores: ir.Value, at: Place, added: Span = ZERO, depth: int = _MAX_DEPTH) -> bool:
        """Whether the padded key of `at` gets no weight, because the query's own position outweighs it."""
        own = frozenset((Role.REAL if role is Role.PADDED else role, factor) for role, factor in at)
        padded, real = self.span(scores, at, depth), self.span(scores, own, depth)
        if self._site[scores].dtype is DataType.BOOL:
            return (padded, real) == (ZERO, ONE)
        return real.low > -math.inf and (real.low + added.low) - (padded.high + added.high) > _VANISHING

    def _widened(self, known: Known | int) -> Span:
        return known if isinstance(known, Span) else Span(*self._site.table.bounds(known))

    def _element(self, value: ir.Value, at: Place, depth: int) -> Known:
        if (key := (value, at, self.picks)) not in self._known:
            known = self._stated(value, at)
            if known is None and depth and (node := value.producer()) is not None:
                known = self._computed(node, at, depth - 1)
            if known is None:
                is_flag = self._site[value].dtype is DataType.BOOL
                is_real = self._site[value].dtype not in INTEGER_RANGES
                known = FLAG if is_flag else MODEST if is_real and self._is_data(value) else ANY
            self._known[key] = known if isinstance(known, Span | Expr) else Span(known, known)
        return self._known[key]

    def _stated(self, value: ir.Value, at: Place) -> Span | Dim | None:
        site, tensor = self._site, self._site[value]
        if value is self._mask.value:
            dims = site.dims(value)
            is_one_row = dims[0] == 1 or (Role.ROW, factor_of(dims, 0)) in at
            for role, number in ((Role.PADDED, self._mask.padding), (Role.REAL, 1 - self._mask.padding)):
                if is_one_row and (role, factor_of(dims, 1)) in at:
                    return number
            return FLAG
        if tensor.ramp:
            roles = [role for role, factor in at if role in _POSITIONS and factor == factor_of(site.dims(value), 0)]
            if roles:
                return tensor.ramp[0] + tensor.ramp[1] * _POSITIONS[roles[0]]
            low, high = (site.table.bounds(end) for end in tensor.span or () if isinstance(end, int | Expr))
            return Span(low[0], high[1])
        if isinstance(fill := tensor.fill, int | Expr):
            return fill
        if isinstance(fill, float):
            return Span(fill, fill)
        if (array := site.array(value, _MAX_ELEMENTS)) is not None and array.size and array.dtype.kind in "biuf":
            if len(own := _own_axes(array.shape, at)) == 2:
                array = array.diagonal(0, *own)
            return ANY if np.isnan(array).any() else Span(float(array.min()), float(array.max()))
        return None

    def _computed(self, node: ir.Node, at: Place, depth: int) -> Span | Dim | None:
        site, op = self._site, node.op_type
        if node.domain or (axes := site.axes(node)) is None:
            return None
        first, dtype = carried(axes, at, 0), site[node.outputs[0]].dtype
        if op in MOVES:
            if (pick := picked_position(site, node, site.dims(self._mask.value)[1])) and pick[1] in self.picks - {None}:
                first |= {(Role.REAL, pick[0])}
            return self._element(operand(node, 0), first | self._from_the_start(node, at), depth)
        if op == "Trilu":
            return self._of_triangle(node, at, depth)
        if op in ("Softmax", "ReduceMax"):
            return self._along_keys(node, axes, at, depth)
        if op == "CumSum" and dtype is DataType.INT64:  # positions that are counted from the mask
            return Span(0, math.inf) if self.span(operand(node, 0), place(), depth).low >= 0 else None
        if op not in (*_ARITHMETIC, *_COMPARISONS, "Where", "Cast", "Not", "Neg", "Abs", "IsNaN"):
            return MODEST if axes.terms.macs != 0 or op in ("Sigmoid", "Tanh") else None
        known = [self._element(x, carried(axes, at, index), depth) for index, x in enumerate(operands(node))]
        spans = [self._widened(each) for each in known]
        exact = [each if isinstance(each, Expr) else _whole(each) for each in known]
        if op in _COMPARISONS:
            a, b = exact
            gap = _combined("Sub", spans) if a is None or b is None else self._widened(a - b)
            cases = {"<": gap.low < 0, "=": gap.low <= 0 <= gap.high, ">": gap.high > 0}
            answers = [sign in _COMPARISONS[op] for sign, is_possible in cases.items() if is_possible]
            return Span(min(answers), max(answers))
        if op in ("Add", "Sub", "Mul") and dtype is DataType.INT64 and None not in exact:
            return _ARITHMETIC[op](*exact)  # type: ignore[no-any-return]
        return _of_spans(op, dtype, spans)

    def _from_the_start(self, node: ir.Node, at: Place) -> Place:
        """A Slice from 0, as of a stored causal mask, leaves each position its number."""
        made = self._site.decode(cuts, node) if node.op_type == "Slice" else None
        axes = [cut.axis for cut in made or () if (cut.start, cut.step) == (0, 1)]
        whole, part = self._site.dims(operand(node, 0)), self._site.dims(node.outputs[0])
        return place(*((role, factor_of(whole, i)) for i in axes for role in Role if (role, factor_of(part, i)) in at))

    def _of_triangle(self, node: ir.Node, at: Place, depth: int) -> Span:
        source, *shift = filter(None, node.inputs)
        kept, dims = self.span(source, at, depth), self._site.dims(source)
        offsets = self._site[shift[0]].ints if shift else (0,)
        if offsets and _own_axes(dims, at) == [len(dims) - 2, len(dims) - 1]:
            return kept if (offsets[0] <= 0 if node.attributes.get_int("upper", 1) else offsets[0] >= 0) else ZERO
        return Span(min(kept.low, 0), max(kept.high, 0))

    def _along_keys(self, node: ir.Node, axes: AxisMap, at: Place, depth: int) -> Span | None:
        scores, dims = operand(node, 0), self._site.dims(operand(node, 0))
        mixed = [factor_of(dims, axis) for axis in range(len(dims)) if axis - len(dims) not in axes.inputs[0]]
        if node.op_type == "Softmax":
            is_padded = any((Role.PADDED, keys) in at for keys in mixed)
            return ZERO if is_padded and self.hides(scores, at, depth=depth) else FLAG
        rest = carried(axes, at, 0)
        own = {(Role.REAL, keys) for keys in mixed if keys.size == self._site.dims(self._mask.value)[1]}
        return Span(self.span(scores, rest | own, depth).low, self.span(scores, rest, depth).high) if own else None


def picked_position(site: Site, node: ir.Node, length: Dim) -> tuple[Factor, int] | None:
    """Of a Gather or Slice that takes one constant position of an axis of this length: the axis, and the position."""
    axis: int | None = None
    if node.op_type == "Gather" and (indices := site[operand(node, 1)].ints) and len(indices) == 1:
        axis, position = node.attributes.get_int("axis", 0), indices[0]
    elif node.op_type == "Slice" and len(made := site.decode(cuts, node) or []) == 1:
        _, start, end, step = made[0]
        if isinstance(start, int) and isinstance(end, int) and step == 1:
            if (end == start + 1 != 0) or (start == -1 and end >= 2**31 - 1):
                axis, position = made[0].axis, start
    dims = site.dims(operand(node, 0))
    return None if axis is None or dims[axis] != length else (factor_of(dims, axis % len(dims)), position)


def _own_axes(dims: Sequence[Dim], at: Place) -> list[int]:
    """Along two of these, the place is on the diagonal."""
    return [axis for axis in range(len(dims)) if (Role.REAL, factor_of(dims, axis)) in at]


def _whole(span: Span) -> int | None:
    return int(span.low) if span.low == span.high and float(span.low).is_integer() else None


def _of_spans(op: str, dtype: DataType | None, spans: Sequence[Span]) -> Span | None:
    low, high = spans[0]
    if op == "Where":
        chosen = spans[1 + (high == 0) : 3 - (low == 1)]
        return Span(min(span.low for span in chosen), max(span.high for span in chosen))
    if op == "Mul" and ZERO in spans:
        return ZERO
    if op == "Not":
        return Span(1 - high, 1 - low)
    if op == "IsNaN":
        return ZERO if low == high else FLAG
    if op == "Cast" and dtype is DataType.BOOL:
        return Span(low > 0 or high < 0, spans[0] != ZERO)
    if op == "Div" and (dtype in INTEGER_RANGES or spans[1].low <= 0 <= spans[1].high):
        return None
    if op in ("Neg", "Abs"):
        result = Span(-high, -low) if op == "Neg" else Span(max(low, -high, 0), max(-low, high))
    else:
        result = _combined(op, spans)
    if dtype in INTEGER_RANGES:
        least, most = (-math.inf, math.inf) if dtype is DataType.INT64 else INTEGER_RANGES[dtype]
        is_kept = op != "Cast" or all(math.isinf(end) or float(end).is_integer() for end in result)
        return result if is_kept and least <= result.low and result.high <= most else None
    if dtype not in (DataType.FLOAT, DataType.FLOAT16, DataType.DOUBLE):
        return None
    with np.errstate(all="ignore"):
        return Span(*np.array(result, np.float64).astype(dtype.numpy()).tolist())


def _combined(op: str, spans: Sequence[Span]) -> Span:
    result = spans[0]
    for span in spans[1:]:
        ends = [_ARITHMETIC[op](a, b) for a, b in itertools.product(result, span)]
        result = ANY if any(map(math.isnan, ends)) else Span(min(ends), max(ends))
    return result

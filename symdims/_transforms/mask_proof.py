"""Bound what a tensor holds at real, padded and later positions, as far as masks and constants decide it.

Every proof is about one row of the batch whose padding mask holds only 0 and 1, and has a real
position. `pack` proves with it that padded keys get no weight, and `stream` that later ones do not.
"""

from __future__ import annotations

import math
from collections.abc import Container, Sequence
from enum import Enum, auto
from typing import NamedTuple, TypeAlias

import numpy as np
import onnx_ir as ir

from symdims._algebra.condition import at_least
from symdims._algebra.expr import Dim, Expr, private_symbol
from symdims._inference.table import SymbolSource
from symdims._ops import MOVES
from symdims._ops.axis_maps import AxisMap, Factor, factor_of
from symdims._ops.slicing import cuts
from symdims._ops.tensor import INTEGER_RANGES, DataType
from symdims._rewriter.context import GraphFacts, operand, operands
from symdims._rewriter.value_ranges import (
    ARITHMETIC,
    COMPARISONS,
    MAX_MASK_ELEMENTS,
    ONE,
    TRANSFERS,
    UNBOUNDED,
    ZERO,
    ZERO_TO_ONE,
    ValueRange,
    exactly,
    hull,
    range_of_array,
    transfer,
)


class PaddingMask(NamedTuple):
    """A tensor such as [batch, length] holds the number `padding`, 0 or 1, at padded positions."""

    value: ir.Value
    padding: int
    axis: int = 1  # That of the positions.


class IndexRole(Enum):
    """A proof is about an index in one of these roles. It is the same number on every axis where the role stands."""

    ROW = auto()  # The row of the batch.
    REAL = auto()  # One real position of that row.
    PADDED = auto()  # One padded position of that row.
    LATER = auto()  # One position behind the real one, padded or not.


# The elements of a tensor that have these indices, and any index along its other factors.
Elements: TypeAlias = frozenset[tuple[IndexRole, Factor]]
# A formula is one of sizes and of the two positions.
Contents: TypeAlias = "ValueRange | Expr"

# We take activations and scores to lie in this range. Otherwise no bias of -10000 would hide a key.
ACTIVATIONS = ValueRange(-1e3, 1e3)
# A proof that nobody has asked for takes no more than this. A mask of -1e30 absorbs such scores.
ANY_ACTIVATIONS = ValueRange(-1e29, 1e29)
_VANISHING_GAP = 200  # Softmax gives exactly 0 to a score this far below another.
_MAX_DEPTH = 48
_REAL, _PADDED, _GAP = map(private_symbol, ("real", "padded", "gap"))
_POSITIONS = {IndexRole.REAL: _REAL, IndexRole.PADDED: _PADDED, IndexRole.LATER: _REAL + 1 + _GAP}
_HIDDEN_ROLES = (IndexRole.PADDED, IndexRole.LATER)
_EXACT_TYPES = (DataType.INT32, DataType.FLOAT, DataType.DOUBLE)  # Each holds all integers up to 2**24.


def elements(row: Factor | None = None, real: Factor | None = None, padded: Factor | None = None) -> Elements:
    """Select the elements that have the role's index along each factor that is given."""
    roles = {IndexRole.ROW: row, IndexRole.REAL: real, IndexRole.PADDED: padded}
    return frozenset((role, factor) for role, factor in roles.items() if factor is not None)


def in_operand(axes: AxisMap, at: Elements, index: int, output: int = 0) -> Elements:
    """Return the elements of input `index` that the elements `at` of a node's output depend on."""
    found = set()
    for role, factor in at:
        followed = axes.follow(axes.outputs[output], factor)
        part = followed and followed.inputs[index]
        if part is not None:
            found.add((role, part))
    return frozenset(found)


def outweighs(real: ValueRange, padded: ValueRange, added: ValueRange) -> bool:
    """True if Softmax gives 0 to a `padded` score beside a `real` one, when `added` is added to each."""
    if real.low == -math.inf:
        return False
    return (real.low + added.low) - (padded.high + added.high) > _VANISHING_GAP


class MaskProver:
    """Follows a tensor back to the mask and the constants, and bounds its elements."""

    def __init__(
        self,
        context: GraphFacts,
        mask: PaddingMask | None,
        activations: Container[ir.Value],
        *,
        real_position: int | None = None,
        zeros: Container[ir.Value] = (),
        longest: tuple[Dim, int] | None = None,
        activation_range: ValueRange = ACTIVATIONS,
    ) -> None:
        """Take the index `real_position` to be the real position, and the tensors `zeros` to hold 0.

        Without a `mask`, any position counts as real. `longest` has a length and its upper limit.
        """
        self._context = context
        self._mask = mask
        self._length = None if mask is None else context.dims(mask.value)[mask.axis]
        self._table = context.table.fork()
        if longest is not None:
            length, limit = longest
            self._length = length
            self._table = context.table.given(at_least(limit, length)) or self._table
            most = min(self._table.bounds(length)[1], limit)
            for position in (_REAL, _PADDED, _GAP):
                self._table.register(position, SymbolSource.ELEMENT, 0, most)
        self._activations = activations
        self._activation_range = activation_range
        self._real_position = real_position
        self._zeros = zeros
        self._cache: dict[tuple[ir.Value, Elements], Contents] = {}

    def range_of(self, value: ir.Value, at: Elements, depth: int = _MAX_DEPTH) -> ValueRange:
        return self._as_range(self._contents(value, at, depth))

    def hides(self, scores: ir.Value, at: Elements, added: ValueRange = ZERO, depth: int = _MAX_DEPTH) -> bool:
        """True if Softmax gives the padded or later key of `at` no weight, because a real key outweighs it.

        If `at` has a real query, that key is the query's own position. Otherwise it is any real one.
        """
        real_key = frozenset((IndexRole.REAL if role in _HIDDEN_ROLES else role, factor) for role, factor in at)
        padded = self.range_of(scores, at, depth)
        real = self.range_of(scores, real_key, depth)
        if self._context[scores].dtype is DataType.BOOL:
            return padded == ZERO and real == ONE
        return outweighs(real, padded, added)

    def _as_range(self, contents: Contents | int) -> ValueRange:
        if isinstance(contents, ValueRange):
            return contents
        return ValueRange(*self._table.bounds(contents))

    def _contents(self, value: ir.Value, at: Elements, depth: int) -> Contents:
        if (value, at) in self._cache:
            return self._cache[value, at]
        found = self._of_source(value, at)
        if found is None and depth > 0:
            found = self._of_result(value, at, depth - 1)
        if found is None:
            found = self._of_unknown(value)
        if isinstance(found, int):
            found = exactly(found)
        self._cache[value, at] = found
        return found

    def _of_unknown(self, value: ir.Value) -> ValueRange:
        dtype = self._context[value].dtype
        if dtype is DataType.BOOL:
            return ZERO_TO_ONE
        if dtype not in INTEGER_RANGES and value in self._activations:
            return self._activation_range
        return UNBOUNDED

    def _of_source(self, value: ir.Value, at: Elements) -> ValueRange | Dim | None:
        """Bound the mask, a Range or a constant. Return None for any other tensor."""
        if value in self._zeros:
            return ZERO
        if self._mask is not None and value is self._mask.value:
            return self._of_mask(self._mask, at)
        tensor = self._context[value]
        if tensor.ramp:
            start, step = tensor.ramp[:2]
            position = _position(self._context.dims(value), 0, at)
            if position is not None:
                return start + step * position
            least, most = (self._as_range(end) for end in tensor.span or () if isinstance(end, int | Expr))
            return ValueRange(least.low, most.high)
        if isinstance(tensor.fill, int | Expr):
            return tensor.fill
        if isinstance(tensor.fill, float):
            return exactly(tensor.fill)
        return self._of_constant(value, at)

    def _of_mask(self, mask: PaddingMask, at: Elements) -> ValueRange | None:
        dims = self._context.dims(mask.value)
        for axis, dim in enumerate(dims):
            if axis != mask.axis and dim != 1 and (IndexRole.ROW, factor_of(dims, axis)) not in at:
                return None  # Another row may hold any number.
        positions = factor_of(dims, mask.axis)
        if (IndexRole.PADDED, positions) in at:
            return ONE if mask.padding else ZERO
        if (IndexRole.REAL, positions) in at:
            return ZERO if mask.padding else ONE
        return ZERO_TO_ONE

    def _of_constant(self, value: ir.Value, at: Elements) -> ValueRange | None:
        shape = self._context[value].static or ()
        real = _axes_of(IndexRole.REAL, shape, at)
        later = _axes_of(IndexRole.LATER, shape, at)
        # A stored triangle is as large as the longest input makes it, and only it has two such axes.
        array = self._context.array(value, math.inf if len(real + later) == 2 else MAX_MASK_ELEMENTS)
        if array is None:
            return None
        if len(real) == 2:
            array = array.diagonal(0, *real)
        elif len(real) == len(later) == 1:
            matrices = np.moveaxis(array, real + later, [0, 1])
            is_later = np.less.outer(np.arange(matrices.shape[0]), np.arange(matrices.shape[1]))
            array = matrices[is_later]
        return range_of_array(array)

    def _of_result(self, value: ir.Value, at: Elements, depth: int) -> ValueRange | Dim | None:
        """Bound a tensor by the operands of the node that computes it."""
        node = value.producer()
        if node is None or node.domain:
            return None
        axes = self._context.axes(node)
        if axes is None:
            return None
        if node.op_type in MOVES:
            source = in_operand(axes, at, 0, value.index() or 0) | self._along_cut_axes(node, at)
            return self._contents(operand(node, 0), source, depth)
        if node.op_type in TRANSFERS:
            return self._of_elementwise(node, axes, at, depth)
        if node.op_type == "Trilu":
            return self._of_triangle(node, at, depth)
        if node.op_type == "Softmax":
            return self._of_softmax(node, axes, at, depth)
        if node.op_type == "ReduceMax":
            return self._of_maximum(node, axes, at, depth)
        if node.op_type == "CumSum":
            return self._of_running_sum(node, axes, at, depth)
        if axes.spec.macs != 0 or node.op_type in ("Sigmoid", "Tanh"):
            return self._activation_range
        return None

    def _of_elementwise(self, node: ir.Node, axes: AxisMap, at: Elements, depth: int) -> ValueRange | Dim | None:
        dtype = self._context[node.outputs[0]].dtype
        contents = []
        for index, value in enumerate(operands(node)):
            contents.append(self._contents(value, in_operand(axes, at, index), depth))
        # Formulas keep the relation between two positions, which a causal mask rests on.
        formulas = [formula for formula in map(_as_formula, contents) if formula is not None]
        if len(formulas) == len(contents) == 2:
            left, right = formulas
            if node.op_type in COMPARISONS:
                return transfer(node.op_type, dtype, [self._as_range(left - right), ZERO])
            if node.op_type in ("Add", "Sub", "Mul"):
                formula: Dim = ARITHMETIC[node.op_type](left, right)
                if self._holds(dtype, formula):
                    return formula
        if node.op_type == "Cast" and isinstance(contents[0], Expr) and self._holds(dtype, contents[0]):
            return contents[0]
        ranges = list(map(self._as_range, contents))
        if node.op_type == "Mul" and ZERO in ranges:
            return ZERO  # The other factor may have no bound, but we take it to be finite.
        return transfer(node.op_type, dtype, ranges)

    def _holds(self, dtype: DataType | None, formula: Dim) -> bool:
        """Return whether a tensor of this type holds the formula's value exactly."""
        return dtype is DataType.INT64 or (dtype in _EXACT_TYPES and self._as_range(formula).magnitude <= 2**24)

    def _of_running_sum(self, node: ir.Node, axes: AxisMap, at: Elements, depth: int) -> ValueRange | Dim | None:
        """Some models count their positions by summing ones, or the mask."""
        dtype = self._context[node.outputs[0]].dtype
        dims = self._context.dims(node.outputs[0])
        (axis,) = self._context[operand(node, 1)].ints or ()
        summed = self.range_of(operand(node, 0), in_operand(axes, at, 0), depth)
        if summed.low < 0 or not self._holds(dtype, dims[axis]):
            return None
        position = _position(dims, axis % len(dims), at)
        if summed == ONE and position is not None and not node.attributes.get_int("reverse", 0):
            return position + 1 - node.attributes.get_int("exclusive", 0)
        if summed.high > 1:
            return ValueRange(0, math.inf) if dtype is DataType.INT64 else None
        counts = ValueRange(0, self._as_range(dims[axis]).high)
        fixed = {factor for _, factor in at}
        if any(dim != 1 and factor_of(dims, each) not in fixed for each, dim in enumerate(dims)):
            return counts
        # A single element gets a name, so that it is known to equal itself.
        element = private_symbol(f"element {len(self._cache)}")
        self._table.register(element, SymbolSource.ELEMENT, *counts)
        return element

    def _along_cut_axes(self, node: ir.Node, at: Elements) -> Elements:
        """Return the indices that are known along the axes which a Gather or Slice selects from."""
        found = set()
        if self._length is not None:
            picked = constant_pick(self._context, node, self._length)
            if picked is not None and picked[1] == self._real_position:
                found.add((IndexRole.REAL, picked[0]))
        if node.op_type == "Slice":
            # A Slice from 0, as of a stored causal mask, leaves each position its index.
            before = self._context.dims(operand(node, 0))
            after = self._context.dims(node.outputs[0])
            for cut in self._context.decode(cuts, node) or ():
                for role in IndexRole:
                    if cut.start == 0 and cut.step == 1 and (role, factor_of(after, cut.axis)) in at:
                        found.add((role, factor_of(before, cut.axis)))
        return frozenset(found)

    def _of_triangle(self, node: ir.Node, at: Elements, depth: int) -> ValueRange:
        source, *shift = filter(None, node.inputs)
        kept = self.range_of(source, at, depth)
        dims = self._context.dims(source)
        offsets = self._context[shift[0]].ints if shift else (0,)
        row = _position(dims, len(dims) - 2, at)
        column = _position(dims, len(dims) - 1, at)
        if not offsets or row is None or column is None:
            return hull(kept, ZERO)
        comparison = "GreaterOrEqual" if node.attributes.get_int("upper", 1) else "LessOrEqual"
        is_kept = TRANSFERS[comparison](self._as_range(column - row), exactly(offsets[0]))
        return TRANSFERS["Where"](is_kept, kept, ZERO)

    def _of_softmax(self, node: ir.Node, axes: AxisMap, at: Elements, depth: int) -> ValueRange:
        keys = self._mixed_axes(node, axes)
        has_hidden_key = any(role in _HIDDEN_ROLES and factor in keys for role, factor in at)
        if has_hidden_key and self.hides(operand(node, 0), at, depth=depth):
            return ZERO
        return ZERO_TO_ONE

    def _of_maximum(self, node: ir.Node, axes: AxisMap, at: Elements, depth: int) -> ValueRange | None:
        """Bound the result of a maximum. A maximum over all positions is at least the element at the real position."""
        real = {(IndexRole.REAL, axis) for axis in self._mixed_axes(node, axes) if axis.size == self._length}
        if not real:
            return None
        reduced = in_operand(axes, at, 0)
        low = self.range_of(operand(node, 0), reduced | real, depth).low
        high = self.range_of(operand(node, 0), reduced, depth).high
        return ValueRange(low, high)

    def _mixed_axes(self, node: ir.Node, axes: AxisMap) -> list[Factor]:
        dims = self._context.dims(operand(node, 0))
        return [factor_of(dims, axis) for axis in range(len(dims)) if axis - len(dims) not in axes.inputs[0]]


def constant_pick(context: GraphFacts, node: ir.Node, length: Dim) -> tuple[Factor, int] | None:
    """If a Gather or Slice takes one constant position of an axis of this length, return both."""
    picked = _gathered_position(context, node) or _sliced_position(context, node)
    if picked is None:
        return None
    axis, position = picked
    dims = context.dims(operand(node, 0))
    if dims[axis] != length:
        return None
    return factor_of(dims, axis % len(dims)), position


def _gathered_position(context: GraphFacts, node: ir.Node) -> tuple[int, int] | None:
    if node.op_type != "Gather":
        return None
    indices = context[operand(node, 1)].ints
    if indices is None or len(indices) != 1:
        return None
    return node.attributes.get_int("axis", 0), indices[0]


def _sliced_position(context: GraphFacts, node: ir.Node) -> tuple[int, int] | None:
    if node.op_type != "Slice":
        return None
    made = context.decode(cuts, node) or []
    if len(made) != 1:
        return None
    axis, start, end, step = made[0]
    if not isinstance(start, int) or not isinstance(end, int) or step != 1:
        return None
    takes_one = end >= 2**31 - 1 if start == -1 else end == start + 1
    return (axis, start) if takes_one else None


def _position(dims: Sequence[Dim], axis: int, at: Elements) -> Dim | None:
    """Return the formula of the index along `axis`, if `at` fixes a position there."""
    for role, position in _POSITIONS.items():
        if (role, factor_of(dims, axis)) in at:
            return position
    return None


def _axes_of(role: IndexRole, dims: Sequence[Dim], at: Elements) -> list[int]:
    """Return the axes whose index has this role."""
    return [axis for axis in range(len(dims)) if (role, factor_of(dims, axis)) in at]


def _as_formula(contents: Contents) -> Dim | None:
    if isinstance(contents, Expr):
        return contents
    if contents.number is not None and float(contents.low).is_integer():
        return int(contents.low)
    return None

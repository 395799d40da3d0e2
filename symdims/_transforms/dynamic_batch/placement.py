"""Track where the batch lies in each value, and give a value the batch in another place.

The original's values keep their exported dims. Beside each one that depends on the batch stands a
`BatchedValue`, which holds it for any number of rows.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from symdims._algebra.condition import at_least
from symdims._algebra.expr import Dim, exact_quotient, product
from symdims._ops.axis_maps import Factor
from symdims._ops.tensor import INTEGER_RANGES
from symdims._rewriter.clone_node import with_dims
from symdims._rewriter.context import GraphFacts
from symdims._rewriter.matching import padded
from symdims._rewriter.plan import Declined, Operand, new
from symdims._rewriter.plan_builder import PlanBuilder
from symdims._transforms.dynamic.building import CannotFree, CheckedWriter, describe
from symdims._transforms.operands import dims_of

MIXES = "it works across the axis that holds the batch, so rows may mix"
# What a value gains from one row to the next: one number, or one for each position of the last axis.
Offsets: TypeAlias = tuple[Dim, ...]
_SAME_ROWS = (0,)
_MAX_DEPTH = 100


class BatchAxis(NamedTuple):
    """An axis whose size is `outer * batch * inner`, in that order."""

    axis: int
    outer: Dim = 1
    inner: Dim = 1

    def factor(self, dims: Sequence[Dim], size: int = 1) -> Factor:
        """Return the batch as a factor of a tensor with these dims."""
        return Factor(size, self.inner * product(dims[self.axis + 1 :]))


class BatchedValue(NamedTuple):
    """A batched value holds a value of the original for every row.

    In memory, `x` is [outer, batch, inner], whatever its dims are.
    """

    x: Operand
    outer: Dim
    inner: Dim
    axis: int | None  # This axis of the original most likely has the batch.
    is_sure: bool = False  # The graph shows that it does.
    numbered_by: str | None = None  # This constant tells the rows apart, which only an index may do.


class BatchState:
    """Holds the values that have the batch. An exported batch of 1 may be moved to wherever a node takes it."""

    def __init__(self, context: GraphFacts, exported: int, size: Dim) -> None:
        self.context, self.exported, self.size = context, exported, size
        self.builder = PlanBuilder(context, any_formula=True)
        self.builder.table = context.table.given(at_least(size, 1)) or context.table
        self.writer = CheckedWriter(context.model.graph, context.opset)
        self.rows: dict[ir.Value, BatchedValue] = {}
        self.shapes: dict[ir.Value, ir.Value] = {}  # These stand in for the results of Shape and Size.
        self.offsets = RowOffsets(self)

    def dims(self, value: ir.Value) -> tuple[Dim, ...]:
        """Return the dims that `value` has in the original."""
        return dims_of(self.context, value)

    def is_in(self, values: Iterable[ir.Value | None]) -> bool:
        """Return True if any of the values has the batch."""
        return not self.rows.keys().isdisjoint(values)

    def record(self, value: ir.Value, rows: BatchedValue) -> None:
        self.rows[value] = rows
        self.builder.measure(self.writer.value(rows.x), self.builder.dims(rows.x))

    def receive(self, value: ir.Value, place: BatchAxis, *, is_sure: bool = False) -> None:
        """Record that `value` itself gets the batch, from the caller or from a subgraph."""
        rows = self.wrap(new("Identity", value), value, place)
        self.record(value, rows._replace(is_sure=is_sure))

    def set_outputs(self, graph: ir.Graph, places: Sequence[BatchAxis | None]) -> None:
        """Give each output of `graph` the batch at its place, if it has one."""
        made: dict[tuple[ir.Value, BatchAxis], ir.Value] = {}
        for index, (value, place) in enumerate(zip(list(graph.outputs), places)):
            if place is None:
                continue
            self.require_same_rows(value, place)
            if (value, place) not in made or graph is not self.context.model.graph:
                # A Loop with no iteration sizes its results by the numbers that its body declares.
                sizes = [dim if isinstance(dim, int) else None for dim in self.dims(value)]
                sizes[place.axis] = None
                result = self.writer.value(new("Identity", self.arranged(value, place)))
                if value.graph is graph and value.producer() is not None:
                    result.name, value.name = value.name, self.writer.names.fresh("replaced")
                result.type, result.doc_string = value.type, value.doc_string
                result.shape = ir.Shape(sizes)
                result.metadata_props.update(value.metadata_props)
                made[value, place] = result
            self.writer.insert_before(graph)
            graph.outputs[index] = made[value, place]

    def grown(self, dims: Sequence[Dim], place: BatchAxis) -> list[Dim]:
        """Return the original's `dims` for any number of rows."""
        grown = list(dims)
        grown[place.axis] = place.outer * self.size * place.inner
        return grown

    def wrap(self, x: Operand, value: ir.Value, place: BatchAxis, numbered_by: str | None = None) -> BatchedValue:
        """Describe an `x` that holds `value` for every row, with the batch at `place`."""
        dims = self.dims(value)
        outer = product(dims[: place.axis]) * place.outer
        x = with_dims(x, self.grown(dims, place))
        return BatchedValue(x, outer, place.factor(dims).stride, place.axis, numbered_by=numbered_by)

    def places(self, value: ir.Value) -> list[BatchAxis]:
        """Return the axes that can hold the batch without a Transpose, best first."""
        dims, rows = self.dims(value), self.rows[value]
        found = []
        for axis, dim in enumerate(dims):
            outer = exact_quotient(rows.outer, product(dims[:axis]))
            inner = exact_quotient(rows.inner, product(dims[axis + 1 :]))
            if outer is not None and (rest := exact_quotient(dim, outer * self.exported)) is not None:
                found.append(BatchAxis(axis, outer, rest))
            elif inner is not None and (rest := exact_quotient(dim, inner * self.exported)) is not None:
                found.append(BatchAxis(axis, rest, inner))
        return sorted(found, key=lambda at: (at.axis != rows.axis, dims[at.axis] != self.exported, at.outer != 1))

    def is_at(self, value: ir.Value, dims: Sequence[Dim], place: BatchAxis) -> bool:
        """Return True if `value`, read under `dims`, has the batch at `place` already."""
        rows, equal = self.rows[value], self.context.table.equal
        outer = product(dims[: place.axis]) * place.outer
        return equal(rows.outer, outer) or equal(rows.inner, place.factor(dims).stride)

    def arranged(self, value: ir.Value, place: BatchAxis, dims: Sequence[Dim] = ()) -> Operand:
        """Return `value` with the batch at `place`, read under other `dims` if those are given."""
        dims = dims or self.dims(value)
        axis, outer, inner = place
        front, back = _around(dims, axis, outer, inner)
        if value not in self.rows:
            x = self._repeated(value, place.factor(dims, self.exported), front, back)
        elif dims[axis] == 1 and self.exported != 1:  # Its rows lie along another axis.
            raise Declined(MIXES)
        elif dims[axis] == 1 and outer * inner != 1:  # The axis broadcasts, so each row is repeated to fill it.
            ones_ahead = (1,) * (len(front) - axis)
            ones_behind = (1,) * (len(back) - len(dims[axis + 1 :]))
            view = [*dims[:axis], *ones_ahead, self.size, *ones_behind, *dims[axis + 1 :]]
            single = self.builder.reshape(self.arranged(value, BatchAxis(axis), dims), view)
            x = self.builder.expand(single, [*front, self.size, *back])
        elif self.is_at(value, dims, place):
            x = self.rows[value].x
        elif self.exported == 1:
            x = self._moved(self.rows[value], product(front), product(back))
        else:
            raise Declined(MIXES)
        return self.builder.reshape(x, self.grown(dims, place))

    def in_front(self, value: ir.Value, rank: int = 0) -> Operand:
        """Return `value` with an exported batch of 1 as a new first axis, before at least `rank` others."""
        return self.arranged(value, BatchAxis(0), (1, *padded(self.dims(value), rank)))

    def _moved(self, rows: BatchedValue, outer: Dim, inner: Dim) -> Operand:
        """Transpose the rows into the layout [outer, batch, inner]."""
        if (passed := exact_quotient(outer, rows.outer)) is not None:
            view = [rows.outer, self.size, passed, inner]
        elif (passed := exact_quotient(rows.outer, outer)) is not None:
            view = [outer, passed, self.size, rows.inner]
        else:
            batch_first = BatchedValue(self._moved(rows, 1, outer * inner), 1, outer * inner, None)
            return self._moved(batch_first, outer, inner)
        return self.builder.transposed(self.builder.reshape(rows.x, view), [0, 2, 1, 3])

    def _repeated(self, value: ir.Value, factor: Factor, front: list[Dim], back: list[Dim]) -> Operand:
        """Make any number of rows from the first row of a value that was built for the exported batch."""
        builder, dims = self.builder, [*front, self.size, *back]
        offsets = _SAME_ROWS if self.exported == 1 else self.offsets.of(value, factor)
        if offsets is None:
            raise _differs_by_row(describe(self.offsets.culprit or value))
        first = builder.first_along(builder.reshape(value, [*front, self.exported, *back]), len(front))
        if offsets == _SAME_ROWS:
            return builder.expand(first, dims)
        added = new("Mul", builder.positions(dims, len(front)), builder.vector(offsets))
        dtype = self.context[value].dtype
        if dtype is not ir.DataType.INT64:
            added = new("Cast", added, to=dtype)
        return new("Add", first, added, dims=dims)

    def numbering(self, value: ir.Value, place: BatchAxis) -> str | None:
        """Return the constant that makes `value` differ from row to row, if one does."""
        if value in self.rows:
            return self.rows[value].numbered_by
        if self.exported == 1 or self.offsets.at(value, place) == _SAME_ROWS:
            return None
        return describe(value)

    def require_same_rows(self, value: ir.Value, place: BatchAxis) -> None:
        constant = self.numbering(value, place)
        if constant:
            raise _differs_by_row(constant)


def _around(dims: Sequence[Dim], axis: int, outer: Dim, inner: Dim) -> tuple[list[Dim], list[Dim]]:
    """Return the dims before and after the batch, once its axis is split up."""
    front, back = list(dims[:axis]), list(dims[axis + 1 :])
    if outer != 1:
        front.append(outer)
    if inner != 1:
        back.insert(0, inner)
    return front, back


def _differs_by_row(what: str) -> CannotFree:
    advice = "free its batch too" if what.startswith("the input") else "the graph does not show further rows"
    return CannotFree(f"{what} differs from row to row: {advice}")


class RowOffsets:
    """Finds how a value that was built for the exported batch changes from one row to the next.

    The offset is 0 for a class token, and `length` for indices such as `row * length + position`.
    It is None if the rows follow no such rule.
    """

    def __init__(self, batch: BatchState) -> None:
        self._batch, self._facts = batch, batch.context
        self._known: dict[tuple[ir.Value, Factor], Offsets | None] = {}
        self.culprit: ir.Value | None = None  # This is the last constant or input that followed no rule.

    def at(self, value: ir.Value, place: BatchAxis) -> Offsets | None:
        return self.of(value, place.factor(self._batch.dims(value), self._batch.exported))

    def of(self, value: ir.Value, factor: Factor, depth: int = 0) -> Offsets | None:
        if (value, factor) not in self._known:
            offsets = self._find(value, factor, depth)
            if offsets and len(set(offsets)) == 1:
                offsets = offsets[:1]
            self._known[value, factor] = offsets
        return self._known[value, factor]

    def _find(self, value: ir.Value, factor: Factor, depth: int) -> Offsets | None:
        """Return the offsets between the rows of `value` along `factor`, or None if they are unknown."""
        context, node, rows = self._facts, value.producer(), self._batch.rows.get(value)
        is_uniform = context[value].fill is not None or (node and node.op_type == "ConstantOfShape")
        if is_uniform or (rows and not rows.numbered_by):
            return _SAME_ROWS
        is_integer = context[value].dtype in INTEGER_RANGES
        array = context.array(value, math.inf)
        if array is None and not rows:
            array = context[value].array
        if array is not None or node is None:
            offsets = _offsets_in(array, factor, is_integer)
            if offsets is None:
                self.culprit = value
            return offsets

        axes = context.inferred.axis_map(node)
        followed = axes and axes.follow(axes.outputs[value.index() or 0], factor)
        if not axes or not followed or depth >= _MAX_DEPTH:
            return None
        parts = []
        for x, part in zip(node.inputs, followed.inputs):
            offsets = self.of(x, part, depth + 1) if x and part else _SAME_ROWS
            if offsets is None:
                return None
            parts.append(offsets)
        if set(parts) <= {_SAME_ROWS}:
            return _SAME_ROWS
        return self._combined(node, parts, axes.spec.moves) if is_integer else None

    def _combined(self, node: ir.Node, parts: list[Offsets], moves: bool) -> Offsets | None:
        """Return the offsets of a node's result, from those of its operands."""
        context, op, result = self._facts, node.op_type, node.outputs[0]
        widths = [x and context.dims(x)[-1:] for x in node.inputs]
        if op in ("Add", "Sub"):
            a, b = (np.array(offsets, object) for offsets in parts)
            return tuple(a + b if op == "Add" else a - b)
        if op == "Concat":
            counts = [width[0] for width in widths if width and isinstance(width[0], int)]
            if node.attributes.get_int("axis") in (-1, context[result].rank - 1) and len(counts) == len(parts):
                joined: Offsets = ()
                for offsets, count in zip(parts, counts):
                    joined += offsets * (count // len(offsets))
                return joined
            return parts[0] if len(set(parts)) == 1 else None
        if op == "Pad" or set(parts[1:]) - {_SAME_ROWS}:  # Not all of the result is the first operand's.
            return None
        keeps_values = moves or (op == "Cast" and context[result].dtype in (ir.DataType.INT32, ir.DataType.INT64))
        keeps_columns = widths[0] == context.dims(result)[-1:] and op != "Transpose"
        if keeps_values and (keeps_columns or len(parts[0]) == 1):
            return parts[0]
        return None


def _offsets_in(array: NDArray[Any] | None, factor: Factor, is_integer: bool) -> Offsets | None:
    if array is None:
        return None
    if not array.size:
        return _SAME_ROWS
    size, stride = factor
    assert isinstance(size, int) and isinstance(stride, int)
    rows = array.reshape(-1, size, stride)
    first = rows[:, :1]
    if (rows == first).all() or (rows.dtype.kind == "f" and np.allclose(rows, first, 1e-6, 0, equal_nan=True)):
        return _SAME_ROWS
    if not is_integer or rows.dtype.kind not in "iO":
        return None
    width = 1 if stride % array.shape[-1] else array.shape[-1]
    columns = np.diff(rows, axis=1).reshape(-1, width)
    return tuple(columns[0].tolist()) if (columns == columns[0]).all() else None

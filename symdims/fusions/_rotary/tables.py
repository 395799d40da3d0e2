"""These functions halve the tables of cos and sin.

Many models have an entry for each column, as in `Cos(Concat(angles, angles))`. The kernels take
one for each pair, so we must first prove that both columns of a pair have the same entry.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from symdims._ops import ELEMENTWISE, KEEP_ORDER
from symdims._ops.layout import permutation
from symdims._ops.slicing import cuts
from symdims._rewriter.context import RewriteContext, operand, operands, producer
from symdims._rewriter.matching import copy_node
from symdims._rewriter.plan import Operand, new
from symdims._rewriter.plan_builder import added_ones
from symdims.fusions._rotary.columns import ColumnMap, earlier_values, negative_axis, split_pairs, trace_columns

_MAX_TABLE_NODES = 64
_MAX_TABLE_ELEMENTS = 1 << 24
_MAX_DEPTH = 6
_MAX_INPUTS = 4


def has_equal_pairs(context: RewriteContext, table: ir.Value, interleaved: bool) -> bool:
    """Return True if both columns of each pair are proved to hold the same number."""
    pending = [table]
    for _ in range(_MAX_TABLE_NODES):
        if not pending:
            break
        value = pending.pop()
        dims = context[value].shape
        if dims is None:
            return False
        if not dims or dims[-1] == 1 or _repeated_columns(context, value, interleaved):
            continue
        inputs = _columnwise_inputs(context, value, interleaved)
        if inputs is not None:
            pending += inputs
            continue
        array = context.array(value, _MAX_TABLE_ELEMENTS)
        if array is None or not np.array_equal(*split_pairs(array, interleaved)):
            return False
    return not pending


def halve_table(context: RewriteContext, table: ir.Value, width: int, interleaved: bool) -> Operand:
    """Plan a table with one column for each pair. The pairs of `table` must be equal."""
    rebuilt = _rebuild_at_half_width(context, table, interleaved, _MAX_DEPTH)
    if rebuilt is not None:
        return rebuilt
    end, step = (width, 2) if interleaved else (width // 2, 1)
    return new("Slice", table, starts=[0], ends=[end], axes=[-1], steps=[step])


def _repeated_columns(context: RewriteContext, value: ir.Value, interleaved: bool) -> ColumnMap | None:
    """If each pair of `value` is two copies of one column, return those columns."""
    columns = trace_columns(context, value)
    if columns:
        first, second = split_pairs(columns.numbers, interleaved)
        if np.array_equal(first, second):
            return columns.with_numbers(first)
    return None


def _columnwise_inputs(context: RewriteContext, value: ir.Value, interleaved: bool) -> list[ir.Value] | None:
    """Return the data inputs of the producer, if it treats all columns alike and keeps pairs together."""
    node = producer(value, *ELEMENTWISE)
    if node:
        return operands(node)
    node = producer(value, "Concat")
    if node:
        parts = operands(node)
        keeps_pairs = interleaved and all(_has_even_width(context, part) for part in parts)
        if keeps_pairs or negative_axis(context, node) not in (-1, None):
            return parts
    node = producer(value, *KEEP_ORDER, "Expand", "Transpose", "Slice", "Gather", "GatherND")
    if node:
        data = operand(node, 0)
        dims = context[data].shape
        if dims and dims[-1] == context[value].dims[-1] and _keeps_last_axis(context, node, len(dims) - 1):
            return [data]
    return None


def _keeps_last_axis(context: RewriteContext, node: ir.Node, last_axis: int) -> bool:
    """Return True if the node neither moves the last axis of its data nor selects from it."""
    if node.op_type == "Transpose":
        perm = context.decode(permutation, node)
        return perm is not None and perm[-1] == last_axis
    if node.op_type == "Slice":
        ranges = context.decode(cuts, node)
        return ranges is not None and all(cut.axis != last_axis for cut in ranges)
    if node.op_type == "Gather":
        return negative_axis(context, node) != -1
    if node.op_type == "GatherND":
        index_dims = context[operand(node, 1)].shape
        if not index_dims:
            return False
        indexed_axes = node.attributes.get_int("batch_dims", 0) + index_dims[-1]
        return context.table.at_least(last_axis, indexed_axes)
    return True


def _has_even_width(context: RewriteContext, value: ir.Value) -> bool:
    dims = context[value].shape or ()
    return bool(dims) and dims[-1] % 2 == 0


def _rebuild_at_half_width(context: RewriteContext, value: ir.Value, interleaved: bool, depth: int) -> Operand | None:
    """Plan `value` as if its columns had never been repeated, which saves the repeat and a Slice.

    Cos(Concat(angles, angles))  ->  Cos(angles)
    """
    dims = context[value].shape
    if dims is None:
        return None
    if not dims or dims[-1] == 1:
        return value
    original = _before_repeat(context, value, interleaved)
    if original is not None:
        return original
    node = producer(value, *ELEMENTWISE, "Concat", "Unsqueeze", "Transpose", "Gather")
    if depth == 0 or node is None or node.graph is not context.node.graph:
        return None
    inputs = _columnwise_inputs(context, value, interleaved)
    if inputs is None or len(inputs) > _MAX_INPUTS:
        return None
    halves = []
    for data in inputs:
        half = _rebuild_at_half_width(context, data, interleaved, depth - 1)
        if half is None:
            return None
        halves.append(half)
    return copy_node(node, *halves, *node.inputs[len(halves) :])


def _before_repeat(context: RewriteContext, value: ir.Value, interleaved: bool) -> Operand | None:
    """Return the earlier value whose columns `value` holds twice each, at the rank of `value`."""
    columns = _repeated_columns(context, value, interleaved)
    if columns is None:
        return None
    leading = context.dims(value)[:-1]
    for earlier in earlier_values(value, columns.source, _MAX_DEPTH):
        if columns.describes(context, earlier):
            earlier_leading = context.dims(earlier)[:-1]
            axes = added_ones(context.table, earlier_leading, leading)
            if axes:
                return new("Unsqueeze", earlier, axes=axes)
            if context.same_dims(earlier_leading, leading):
                return earlier
    return None

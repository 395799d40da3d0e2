"""Run a node on all rows where its axis map has no parallel factor for them.

Each function returns no results if the node is not of its kind.
"""

from __future__ import annotations

import math
import string
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from symdims._algebra.expr import Dim, exact_quotient, product
from symdims._graph.walks import is_used
from symdims._ops.axis_maps import AxisMap
from symdims._ops.einsum import equation_terms
from symdims._ops.slicing import Cut, cuts
from symdims._rewriter.clone_node import cloned, result_of, with_dims
from symdims._rewriter.context import operand, operands
from symdims._rewriter.plan import Declined, Operand, new
from symdims._transforms.dynamic_batch.placement import BatchAxis, BatchedValue, BatchState

Results: TypeAlias = dict[ir.Value, BatchedValue]
_INDEXING = ("Gather", "GatherND", "ScatterND")
SELECTIONS = (*_INDEXING, "GatherElements", "ScatterElements", "Concat", "Split", "Slice")


def _rerun(
    batch: BatchState, node: ir.Node, inputs: Sequence[Operand | None], place: BatchAxis, numbered_by: str | None = None
) -> Results:
    """Plan a copy of the node on other inputs, whose result has the batch at `place`."""
    y = node.outputs[0]
    made = cloned(node, inputs, batch.grown(batch.dims(y), place))
    return {y: batch.wrap(made, y, place, numbered_by)}


def regrouped(batch: BatchState, node: ir.Node) -> Results:
    """Batch a Tile or a SpaceToDepth, whose repeats or blocks lie outside a batch on their axis."""
    if node.op_type not in ("Tile", "SpaceToDepth", "DepthToSpace") or node.attributes.get_string("mode") == "CRD":
        return {}
    x = operand(node, 0)
    if batch.is_in(node.inputs[1:]) or not batch.places(x):
        return {}
    place = batch.places(x)[0]
    outer = exact_quotient(batch.dims(node.outputs[0])[place.axis], batch.exported * place.inner)
    if outer is None or (node.op_type != "Tile" and place.axis != 1):
        return {}
    inputs = [batch.arranged(x, place), *node.inputs[1:]]
    return _rerun(batch, node, inputs, place._replace(outer=outer), batch.rows[x].numbered_by)


def rotary(batch: BatchState, node: ir.Node) -> Results:
    """Batch a rotary embedding whose tables are computed from the data. The rows' tables are laid end to end."""
    if node.op_type != "RotaryEmbedding" or len(node.inputs) < 4 or node.inputs[3] is None:
        return {}
    inputs, result_dims = operands(node), batch.dims(node.outputs[0])
    ids, tables = (1, (2, 3)) if node.domain else (3, (1, 2))  # These are positions among the inputs.
    table_rows = exact_quotient(batch.dims(inputs[2])[0], batch.exported)
    if table_rows is None or not batch.is_in(inputs[index] for index in tables) or result_dims[0] != batch.exported:
        return {}
    length = result_dims[-2]
    lists_ids = batch.dims(inputs[ids]) == (batch.exported, length)
    if batch.exported == 1:
        fits = lists_ids or batch.dims(inputs[ids]) == (1,)
    else:
        fits = lists_ids and batch.offsets.at(inputs[ids], BatchAxis(0)) == (table_rows,)
    if not fits:
        return {}
    made = [batch.arranged(x, BatchAxis(0, 1, table_rows if i in tables else 1)) for i, x in enumerate(inputs)]
    if batch.exported == 1:
        builder, dims = batch.builder, (batch.size, length)
        if not lists_ids:  # The input only says where the row starts.
            made[ids] = new("Add", builder.reshape(made[ids], (batch.size, 1)), builder.positions(dims, 1))
        made[ids] = new("Add", made[ids], new("Mul", builder.positions(dims, 0), builder.vector([table_rows])))
    return _rerun(batch, node, made, BatchAxis(0))


def in_blocks(batch: BatchState, node: ir.Node) -> Results:
    """Batch a node that joins whole batches along the axis that holds them, or takes them apart again."""
    if node.op_type not in ("Concat", "Split", "Slice"):
        return {}
    parts = operands(node) if node.op_type == "Concat" else [operand(node, 0)]
    if batch.is_in(node.inputs[len(parts) :]):
        return {}
    first = next(filter(batch.rows.get, parts))
    start: Dim | None = 0
    if node.op_type == "Slice":
        listed = batch.context.decode(cuts, node) or []
        if len(listed) != 1 or listed[0].step != 1:
            return {}
        axis, start, _, _ = listed[0]
    else:
        axis = node.attributes.get_int("axis", 0) % len(batch.dims(first))
    inner = next((place.inner for place in batch.places(first) if place.axis == axis), None)
    if inner is None or not isinstance(start, int):
        return {}
    places = {}
    for value in (*parts, *node.outputs):
        blocks = exact_quotient(batch.dims(value)[axis], batch.exported * inner)
        if blocks is None:
            return {}
        places[value] = BatchAxis(axis, blocks, inner)

    inputs = [batch.arranged(x, places[x]) for x in parts]
    results = []
    if node.op_type == "Concat":
        results.append(new("Concat", *inputs, axis=axis))
    else:
        if start < 0:
            start += batch.dims(first)[axis]
        skipped = exact_quotient(start, batch.exported * inner)
        if skipped is None or not batch.context.table.at_least(skipped * inner, 0):
            return {}
        begin = skipped * inner * batch.size
        for y in node.outputs:
            end = begin + places[y].outer * batch.size * inner
            results.append(batch.builder.sliced(inputs[0], [Cut(axis, begin, end)]))
            begin = end
    numbered_by = next(filter(None, (batch.numbering(x, places[x]) for x in parts)), None)
    return {y: batch.wrap(result, y, places[y], numbered_by) for y, result in zip(node.outputs, results)}


def by_row_numbers(batch: BatchState, node: ir.Node) -> Results:
    """Batch a node whose indices were built for the batch, so that each row reaches into its own part of the data."""
    if batch.exported == 1 or node.op_type not in _INDEXING or node.attributes.get_int("batch_dims"):
        return {}
    data, indices, *updates = operands(node)
    dims, is_gather = batch.dims(data), node.op_type == "Gather"
    for place, axis, offset in _row_numbers(batch, indices, has_columns=not is_gather):
        result_place = place
        if is_gather:
            axis = node.attributes.get_int("axis", 0) % len(dims)
            result_place = place._replace(axis=place.axis + axis)
        if not batch.context.table.equal(dims[axis], batch.exported * offset):
            continue
        data_place = BatchAxis(axis, 1, offset)
        inputs = [batch.arranged(data, data_place), *(batch.arranged(x, place) for x in (indices, *updates))]
        numbered_by = batch.numbering(data, data_place)
        if updates:
            result_place = data_place
            numbered_by = numbered_by or batch.numbering(updates[0], place)
        return _rerun(batch, node, inputs, result_place, numbered_by)
    return {}


def _row_numbers(batch: BatchState, indices: ir.Value, *, has_columns: bool) -> Iterator[tuple[BatchAxis, int, Dim]]:
    """Yield each possible place of the batch, the one column that grows from row to row, and by how much."""
    dims, array = batch.dims(indices), batch.context.array(indices, math.inf)
    if indices in batch.rows:
        places = batch.places(indices)
    else:
        inners = [exact_quotient(dim, batch.exported) for dim in dims]
        places = [BatchAxis(axis, 1, inner) for axis, inner in enumerate(inners) if inner is not None]
    for place in places:
        offsets = batch.offsets.at(indices, place) or ()
        growing = [column for column, offset in enumerate(offsets) if offset != 0]
        if len(growing) != 1 or len(offsets) != (dims[-1] if has_columns else 1):
            continue
        (column,) = growing
        span = None if has_columns else batch.context[indices].span
        least = span[0] if span else 0
        if array is not None:
            least = int(array.reshape(-1, len(offsets))[:, column].min())
        if not isinstance(least, int) or least >= 0:  # With a negative index, the first row would read the last.
            yield place, column, offsets[column]


def with_new_axis(batch: BatchState, node: ir.Node, axes: AxisMap) -> Results:
    """Make an exported batch of 1 a first axis that the original lacks."""
    dims = (batch.size, *batch.dims(node.outputs[0]))
    if node.op_type in _INDEXING:
        made = _indexing(batch, node, dims)
    elif node.op_type == "Einsum":
        made = _einsum(batch, node, dims)
    elif node.op_type in ("MatMul", "Gemm"):
        made = _matmul(batch, node, dims)
    else:
        labelled = [x for x, term in zip(node.inputs, axes.spec.inputs) if x and term != ""]
        rank = max(len(batch.dims(x)) for x in labelled)
        changes = axes.spec.renumber and axes.spec.renumber(range(1, rank + 1), rank + 1)
        if changes is None or batch.is_in(set(node.inputs) - set(labelled)):
            raise Declined("it cannot take one more axis, and has none on which each row could have its own operands")
        inputs = [batch.in_front(x, rank) if x and x in labelled else x for x in node.inputs]
        made = cloned(node, inputs, dims, changes)
    results = {}
    for y in filter(is_used, node.outputs):
        x = with_dims(result_of(made, y.index() or 0), (batch.size, *batch.dims(y)))
        results[y] = BatchedValue(x, 1, product(batch.dims(y)), None)
    return results


def _indexing(batch: BatchState, node: ir.Node, dims: Sequence[Dim]) -> Operand:
    builder = batch.builder
    data, indices, *updates = operands(node)
    source = batch.in_front(data)
    batch_dims = node.attributes.get_int("batch_dims")
    if batch_dims:
        return cloned(node, [source, batch.in_front(indices)], dims, {"batch_dims": batch_dims + 1})
    if node.op_type != "Gather":
        numbered = _with_row_numbers(batch, batch.in_front(indices))
        return cloned(node, [source, numbered, *map(batch.in_front, updates)], dims)
    rank, index_dims = len(batch.dims(data)), batch.dims(indices)
    axis = node.attributes.get_int("axis", 0) % rank + 1
    if indices not in batch.rows:
        return new("Gather", source, indices, axis=axis, dims=dims)

    # Each row has its own indices. GatherND takes those from the leading axes, so the gathered axis moves there.
    listed = builder.reshape(batch.in_front(indices), (batch.size, *index_dims, 1))
    listed = new("Cast", listed, to=ir.DataType.INT64, dims=builder.dims(listed))
    source = builder.transposed(source, [0, axis, *range(1, axis), *range(axis + 1, rank + 1)])
    taken_dims = (batch.size, *index_dims, *builder.dims(source)[2:])
    taken = new("GatherND", source, _with_row_numbers(batch, listed), dims=taken_dims)
    count = len(index_dims)
    perm = [0, *range(count + 1, count + axis), *range(1, count + 1), *range(count + axis, len(dims))]
    return builder.transposed(taken, perm)


def _with_row_numbers(batch: BatchState, indices: Operand) -> Operand:
    """Start each list of indices with the number of its row."""
    builder = batch.builder
    column = (*builder.dims(indices)[:-1], 1)
    return new("Concat", builder.expand(builder.positions(column, 0), column), indices, axis=-1)


def _einsum(batch: BatchState, node: ir.Node, dims: Sequence[Dim]) -> Operand:
    terms, result = equation_terms(node.attributes.get_string("equation", ""))
    used = "".join(terms)
    if "..." not in used:
        result = result.replace("...", "")
    letter = next(each for each in string.ascii_letters if each not in used)
    equation = ",".join(letter + term for term in terms) + f"->{letter}{result}"
    return new("Einsum", *map(batch.in_front, operands(node)), equation=equation, dims=dims)


def _matmul(batch: BatchState, node: ir.Node, dims: Sequence[Dim]) -> Operand:
    builder, attributes = batch.builder, node.attributes
    a, b, *bias = filter(None, node.inputs)
    rank = max(len(batch.dims(a)), len(batch.dims(b)), 2)
    left = batch.in_front(a, rank)
    if len(batch.dims(b)) == 1:  # A vector on the right is a column.
        right = batch.arranged(b, BatchAxis(0), (1,) * (rank - 1) + (*batch.dims(b), 1))
    else:
        right = batch.in_front(b, rank)
    if node.op_type == "MatMul":
        matrix_dims = (*dims[: rank - 1], builder.dims(left)[-2], builder.dims(right)[-1])
        return builder.reshape(new("MatMul", left, right, dims=matrix_dims), dims)
    if attributes.get_int("transA"):
        left = builder.transposed(left, [0, 2, 1])
    if attributes.get_int("transB"):
        right = builder.transposed(right, [0, 2, 1])
    dtype = (batch.context[a].dtype or ir.DataType.FLOAT).numpy()
    alpha, beta = (np.array(attributes.get_float(name, 1.0), dtype) for name in ("alpha", "beta"))
    result = new("Mul", new("MatMul", left, right), alpha, dims=dims)
    if bias:
        result = new("Add", result, new("Mul", batch.in_front(bias[0], 2), beta), dims=dims)
    return result

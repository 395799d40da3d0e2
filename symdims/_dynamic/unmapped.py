"""Ways to run a node on all rows where its map has no parallel factor for them."""

from __future__ import annotations

import math
import string
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from symdims._algebra.expr import Dim, exact_quotient
from symdims._dynamic.rows import Batch, Place, Rows, factor_at
from symdims._graphs import is_used
from symdims._inference.axes import AxisMap
from symdims._inference.ops.slicing import cuts
from symdims._moves.restating import restated, result_of
from symdims._rewriting.plan import Declined, Operand, ints, new
from symdims._rewriting.site import operand, operands

_INDEXING = ("Gather", "GatherND", "ScatterND")
SELECTIONS = (*_INDEXING, "GatherElements", "ScatterElements", "Concat", "Split", "Slice")


def regrouped(batch: Batch, node: ir.Node) -> dict[ir.Value, Rows] | None:
    """The repeats of a Tile and the blocks of a SpaceToDepth lie outside a batch on their axis."""
    if node.op_type not in ("Tile", "SpaceToDepth", "DepthToSpace") or node.attributes.get_string("mode") == "CRD":
        return None
    x, y = operand(node, 0), node.outputs[0]
    if x not in batch.rows or not batch.rows.keys().isdisjoint(node.inputs[1:]):
        return None
    for place in batch.places(x)[:1]:
        outer = exact_quotient(batch.dims(y)[place.axis], batch.old * place.inner)
        if outer is not None and (node.op_type == "Tile" or place.axis == 1):
            at = place._replace(outer=outer)
            made = restated(
                node, [batch.arranged(x, batch.dims(x), place), *node.inputs[1:]], batch.grown(batch.dims(y), at)
            )
            return {y: batch.rows_at(made, batch.dims(y), at)._replace(numbered_by=batch.rows[x].numbered_by)}
    return None


def rotated(batch: Batch, node: ir.Node) -> dict[ir.Value, Rows] | None:
    """A rotary embedding whose tables are computed from the data. Those of all rows are laid end to end."""
    if node.op_type != "RotaryEmbedding" or len(node.inputs) < 4 or node.inputs[3] is None:
        return None
    inputs, at, y = operands(node), 1 if node.domain else 3, node.outputs[0]
    tables = [index for index in (1, 2, 3) if index != at]
    dims, rows = batch.dims(inputs[at]), exact_quotient(batch.dims(inputs[2])[0], batch.old)
    if batch.rows.keys().isdisjoint(inputs[index] for index in tables) or rows is None:
        return None
    listed = (batch.old, batch.dims(y)[-2])
    if batch.dims(y)[0] != batch.old or (dims != listed and (dims != (1,) or batch.old != 1)):
        return None
    if batch.old != 1 and batch.steps.of(inputs[at], factor_at(dims, Place(0), batch.old)) != (rows,):
        return None
    made = [batch.arranged(x, batch.dims(x), Place(0, 1, rows if i in tables else 1)) for i, x in enumerate(inputs)]
    if batch.old == 1:
        sketch, whole = batch.sketch, (batch.size, listed[1])
        if dims != listed:  # where the row starts
            made[at] = new("Add", sketch.reshape(made[at], (batch.size, 1)), sketch.positions(whole, 1))
        made[at] = new("Add", made[at], new("Mul", sketch.positions(whole, 0), sketch.vector([rows])))
    result = restated(node, made, batch.grown(batch.dims(y), Place(0)))
    return {y: batch.rows_at(result, batch.dims(y), Place(0))}


def in_blocks(batch: Batch, node: ir.Node) -> dict[ir.Value, Rows] | None:
    """Whole batches that are joined, or taken apart again, along the axis that has them."""
    if node.op_type not in ("Concat", "Split", "Slice"):
        return None
    parts = operands(node) if node.op_type == "Concat" else [operand(node, 0)]
    first = next((x for x in parts if x in batch.rows), None)
    if first is None or not batch.rows.keys().isdisjoint(node.inputs[len(parts) :]):
        return None
    made = (batch.site.decode(cuts, node) if node.op_type == "Slice" else None) or []
    axis = made[0].axis if made else node.attributes.get_int("axis", 0) % len(batch.dims(first))
    inner = next((place.inner for place in batch.places(first) if place.axis == axis), None)
    if inner is None or (node.op_type == "Slice" and (len(made) != 1 or made[0].step != 1)):
        return None
    blocks = {x: exact_quotient(batch.dims(x)[axis], batch.old * inner) for x in (*parts, *node.outputs)}
    places = {x: Place(axis, count, inner) for x, count in blocks.items() if count is not None}
    if len(places) < len(blocks):
        return None
    inputs = [batch.arranged(x, batch.dims(x), places[x]) for x in parts]
    lengths = [batch.grown(batch.dims(y), places[y])[axis] for y in node.outputs]
    if node.op_type == "Concat":
        results: list[Operand] = [new("Concat", *inputs, axis=axis)]
    else:
        start, length = made[0].start if made else 0, batch.dims(first)[axis]
        if not isinstance(start, int) or (ahead := exact_quotient(start + length * (start < 0), batch.old)) is None:
            return None
        if exact_quotient(ahead, inner) is None or not batch.site.table.at_least(ahead, 0):
            return None
        results, begin = [], ahead * batch.size
        for count in lengths:
            bounds = [batch.sketch.vector([bound]) for bound in (begin, begin + count)]
            results.append(new("Slice", inputs[0], *bounds, ints([axis])))
            begin += count
    numbered_by = next(filter(None, (batch.numbering(x, places[x]) for x in parts)), None)
    found = {y: batch.rows_at(result, batch.dims(y), places[y]) for y, result in zip(node.outputs, results)}
    return {y: rows._replace(numbered_by=numbered_by) for y, rows in found.items()}


def by_row_numbers(batch: Batch, node: ir.Node) -> dict[ir.Value, Rows] | None:
    """Indices that were built for the batch, so that each row reaches into its own part of the data."""
    if batch.old == 1 or node.op_type not in _INDEXING or node.attributes.get_int("batch_dims", 0) != 0:
        return None
    (data, indices, *updates), y = operands(node), node.outputs[0]
    dims, own = batch.dims(data), batch.dims(indices)
    for place, column, step in _row_numbers(batch, indices, is_listed=node.op_type != "Gather"):
        axis = node.attributes.get_int("axis", 0) % len(dims) if node.op_type == "Gather" else column
        if not batch.site.table.equal(dims[axis], batch.old * step):
            continue
        read = Place(axis, 1, step)
        inputs = [batch.arranged(data, dims, read), batch.arranged(indices, own, place)]
        inputs += [batch.arranged(x, batch.dims(x), place) for x in updates]
        at = read if updates else place._replace(axis=place.axis + axis * (node.op_type == "Gather"))
        rows = batch.rows_at(restated(node, inputs, batch.grown(batch.dims(y), at)), batch.dims(y), at)
        numberings = [batch.numbering(data, read), *(batch.numbering(x, place) for x in updates)]
        return {y: rows._replace(numbered_by=next(filter(None, numberings), None))}
    return None


def _row_numbers(batch: Batch, indices: ir.Value, *, is_listed: bool) -> Iterator[tuple[Place, int, Dim]]:
    """The place of the batch, the one column that grows from row to row, and by how much."""
    dims = batch.dims(indices)
    places = [Place(axis, 1, n) for axis, dim in enumerate(dims) if (n := exact_quotient(dim, batch.old)) is not None]
    array = batch.site.array(indices, math.inf)
    for place in batch.places(indices) if indices in batch.rows else places:
        steps = batch.steps.of(indices, factor_at(dims, place, batch.old)) or ()
        growing = [column for column, step in enumerate(steps) if step != 0]
        if len(growing) == 1 and len(steps) == (dims[-1] if is_listed else 1):
            least = (batch.site[indices].span or (0,))[0] if not is_listed else 0
            least = least if array is None else int((array[..., growing[0]] if is_listed else array).min())
            if not isinstance(least, int) or least >= 0:  # or the first row would read the last
                yield place, growing[0], steps[growing[0]]


def with_further_axis(batch: Batch, node: ir.Node, axes: AxisMap) -> dict[ir.Value, Rows]:
    """A batch of 1 becomes a first axis that the original lacks."""
    terms, used = axes.terms, [y for y in node.outputs if is_used(y)]
    is_labelled = [index < len(terms.inputs) and terms.inputs[index] != "" for index in range(len(node.inputs))]
    read = [x for x, has_labels in zip(node.inputs, is_labelled) if x is not None and has_labels]
    rank = max(len(batch.dims(x)) for x in read)
    made: Operand
    if node.op_type in _INDEXING:
        made = _indexed(batch, node)
    elif node.op_type in ("MatMul", "Gemm", "Einsum"):
        made = _product(batch, node)
    else:
        changes = terms.renumber and terms.renumber(range(1, rank + 1), rank + 1)
        if changes is None or any(x in batch.rows and x not in read for x in node.inputs):
            raise Declined("it cannot take one more axis, and has none on which each row could have its own operands")
        inputs = [batch.in_front(x, rank) if x in read and x else x for x in node.inputs]
        made = restated(node, inputs, (batch.size, *batch.dims(node.outputs[0])), changes)
    found = {y: batch.rows_at(result_of(made, y.index() or 0), (1, *batch.dims(y)), Place(0)) for y in used}
    return {y: rows._replace(axis=None) for y, rows in found.items()}


def _indexed(batch: Batch, node: ir.Node) -> Operand:
    sketch, (data, indices, *updates) = batch.sketch, operands(node)
    source, dims = batch.in_front(data), (batch.size, *batch.dims(node.outputs[0]))
    if node.op_type != "Gather":
        if shared := node.attributes.get_int("batch_dims", 0):
            return restated(node, [source, batch.in_front(indices)], dims, {"batch_dims": shared + 1})
        return restated(node, [source, _with_rows(batch, batch.in_front(indices)), *map(batch.in_front, updates)], dims)
    rank, own = len(batch.dims(data)), batch.dims(indices)
    axis = node.attributes.get_int("axis", 0) % rank + 1
    if indices not in batch.rows:
        return new("Gather", source, indices, axis=axis, dims=dims)
    listed = sketch.reshape(batch.in_front(indices), (batch.size, *own, 1))
    listed = new("Cast", listed, to=ir.DataType.INT64, dims=sketch.dims(listed))
    source = sketch.transposed(source, [0, axis, *range(1, axis), *range(axis + 1, rank + 1)])
    taken = new("GatherND", source, _with_rows(batch, listed), dims=(batch.size, *own, *sketch.dims(source)[2:]))
    ahead = range(len(own) + 1, len(own) + axis)
    return sketch.transposed(taken, [0, *ahead, *range(1, len(own) + 1), *range(len(own) + axis, len(dims))])


def _with_rows(batch: Batch, indices: Operand) -> Operand:
    """Each list of indices starts with the number of its row."""
    column = (*batch.sketch.dims(indices)[:-1], 1)
    return new("Concat", batch.sketch.expand(batch.sketch.positions(column, 0), column), indices, axis=-1)


def _product(batch: Batch, node: ir.Node) -> Operand:
    sketch, result = batch.sketch, batch.dims(node.outputs[0])
    dims = (batch.size, *result)
    if node.op_type == "Einsum":
        text = str(node.attributes.get_string("equation"))
        letter = next(each for each in string.ascii_letters if each not in text)
        longer = letter + text.replace(",", f",{letter}").replace("->", f"->{letter}")
        return new("Einsum", *map(batch.in_front, operands(node)), equation=longer, dims=dims)
    a, b, *bias = (x for x in node.inputs if x is not None)
    rank = max(len(batch.dims(a)), len(batch.dims(b)), 2)
    left = batch.in_front(a, rank)
    column = (*[1] * (rank - 1), *batch.dims(b), 1)
    right = batch.arranged(b, column, Place(0)) if len(batch.dims(b)) == 1 else batch.in_front(b, rank)
    left, right = (
        sketch.transposed(x, [0, 2, 1]) if node.attributes.get_int(name, 0) else x
        for x, name in ((left, "transA"), (right, "transB"))
    )
    if node.op_type == "MatMul":
        full = (batch.size, *result[: rank - 2], sketch.dims(left)[-2], sketch.dims(right)[-1])
        return sketch.reshape(new("MatMul", left, right, dims=full), dims)
    dtype = batch.site[a].dtype or ir.DataType.FLOAT
    alpha, beta = (np.array(node.attributes.get_float(name, 1.0), dtype.numpy()) for name in ("alpha", "beta"))
    scaled = new("Mul", new("MatMul", left, right), alpha, dims=dims)
    return new("Add", scaled, new("Mul", batch.in_front(bias[0], 2), beta), dims=dims) if bias else scaled

"""Run one node on all rows at once, along a factor that its axis map calls parallel."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator
from typing import NamedTuple

import onnx_ir as ir

from symdims._algebra.expr import Dim
from symdims._graph.walks import is_used
from symdims._ops import RESHAPES
from symdims._ops.axis_maps import AxisMap
from symdims._ops.layout import constant_axes
from symdims._rewriter.clone_node import cloned, resized, result_of
from symdims._rewriter.context import operand
from symdims._rewriter.matching import padded
from symdims._rewriter.plan import Declined, Operand
from symdims._transforms.dynamic.building import labels_of
from symdims._transforms.dynamic_batch import special_cases
from symdims._transforms.dynamic_batch.placement import MIXES, BatchAxis, BatchedValue, BatchState
from symdims._transforms.dynamic_batch.special_cases import Results

_TRANSPOSE_COST = 100  # An operand that must be repeated for each row costs 1.


class ParallelChoice(NamedTuple):
    """One way to run a node on all rows, with the dims and the place of each operand that needs the batch."""

    cost: int
    operands: dict[int, tuple[tuple[Dim, ...], BatchAxis]]
    label: Hashable
    place: BatchAxis


def batched(batch: BatchState, node: ir.Node) -> Results:
    """Return the node's results for every row, in the cheapest way that keeps the rows apart."""
    if node.op_type in RESHAPES and not batch.is_in(node.inputs[1:]):
        return {node.outputs[0]: _reshaped(batch, node)}
    axes = batch.context.inferred.axis_map(node)
    if axes is None:
        raise Declined("it is not known to treat each row by itself")
    for special_case in (special_cases.by_row_numbers, special_cases.regrouped, special_cases.rotary):
        if results := special_case(batch, node):
            return results
    _require_rows_apart(batch, node, axes)
    choice = min(_choices(batch, node, axes), key=lambda each: each.cost, default=None)
    if choice and choice.cost < _TRANSPOSE_COST:
        return _apply(batch, node, axes, choice)
    if results := special_cases.in_blocks(batch, node):
        return results
    if batch.exported != 1:
        raise Declined(MIXES)
    if choice:
        return _apply(batch, node, axes, choice)
    return special_cases.with_new_axis(batch, node, axes)


def _reshaped(batch: BatchState, node: ir.Node) -> BatchedValue:
    """Follow the batch through a reshape.

    Only note the batch's new axis. Nothing moves in memory, and each reader asks for the dims that suit it.
    """
    x, y = operand(node, 0), node.outputs[0]
    rows, before, after = batch.rows[x], batch.dims(x), batch.dims(y)
    listed = batch.context.decode(constant_axes, node) if node.op_type in ("Squeeze", "Unsqueeze") else None
    if listed and rows.axis is not None and before[rows.axis] == batch.exported:
        rank = max(len(before), len(after))
        kept = [axis for axis in range(rank) if axis not in listed and axis - rank not in listed]
        if len(after) > len(before):
            return rows._replace(axis=kept[rows.axis])
        if rows.axis in kept:
            return rows._replace(axis=kept.index(rows.axis))
        return rows._replace(axis=None, is_sure=False)
    batch.rows[y] = rows._replace(axis=None)
    old_axes = [at.axis for at in batch.places(x) if before[at.axis] == batch.exported]
    new_axes = [at.axis for at in batch.places(y) if after[at.axis] == batch.exported]
    axis = rows.axis if rows.axis in new_axes else next(iter(new_axes), None)
    return rows._replace(axis=axis, is_sure=rows.is_sure and len(new_axes) == len(old_axes) == 1)


def _require_rows_apart(batch: BatchState, node: ir.Node, axes: AxisMap) -> None:
    """Decline a node that works across the batch. A batch of 1 could be batched anyway, which would hide that."""
    if node.op_type in special_cases.SELECTIONS:
        return
    labels = set()
    for index, x in enumerate(node.inputs):
        if x is None or x not in batch.rows or not batch.rows[x].is_sure:
            continue
        axis = batch.rows[x].axis
        if index == 0 and not axes.inputs[0]:
            raise Declined(MIXES)
        if axis is not None and axes.inputs[index]:
            labels.add(labels_of(axes.spec.inputs, index, len(batch.dims(x)))[axis])
    parallel = axes.outputs[0]
    # Two batch axes in one result pair each row with every other.
    if not labels <= parallel.keys() or sum(parallel[label].size == 1 for label in labels) > 1:
        raise Declined(MIXES)


def _choices(batch: BatchState, node: ir.Node, axes: AxisMap) -> Iterator[ParallelChoice]:
    """Yield the places where an operand has the batch already, and for a batch of 1 each parallel factor."""
    parallel = axes.outputs[0]
    options = []
    for index, x in enumerate(node.inputs):
        if x and x in batch.rows:
            labels = labels_of(axes.spec.inputs, index, len(batch.dims(x)))
            options += [(labels[place.axis], place) for place in batch.places(x)]
    if batch.exported == 1:
        options += [(label, BatchAxis(0)) for label in sorted(parallel, key=lambda label: parallel[label].size != 1)]
    # The batch needs a parallel factor in each result, and a whole axis: a Tile may have several factors on one.
    results: list[Collection[Hashable]] = [slot for slot, y in zip(axes.outputs, node.outputs) if is_used(y)]
    results += _result_labels(batch, node, axes).values()
    for label, place in dict.fromkeys(options):
        if label in parallel and all(label in labels for labels in results):
            if place.outer * place.inner == batch.exported == 1:
                place = place._replace(inner=parallel[label].size)
            if choice := _choice(batch, node, axes, label, place):
                yield choice


def _result_labels(batch: BatchState, node: ir.Node, axes: AxisMap) -> dict[ir.Value, list[Hashable]]:
    """Return the label of each axis, for the first result and the others that are read."""
    terms = axes.spec.outputs
    labels = {}
    for index, y in enumerate(node.outputs):
        if index == 0 or is_used(y):
            labels[y] = labels_of(terms, min(index, len(terms) - 1), len(batch.dims(y)))
    return labels


def _choice(
    batch: BatchState, node: ir.Node, axes: AxisMap, label: Hashable, place: BatchAxis
) -> ParallelChoice | None:
    """Return what it takes to run the node with the batch in the factor `label`, or None if an operand lacks that."""
    cost, operands = 0, {}
    terms, size = axes.spec, axes.outputs[0][label].size
    for index, x in enumerate(node.inputs):
        term = terms.inputs[index] if index < len(terms.inputs) else ""
        has_batch = x in batch.rows
        if x is None or not (term or has_batch):
            continue
        dims = batch.dims(x)
        broadcasts = (term == "..." and not terms.checks) or (str(term).startswith("...") and terms.macs != 0)
        if has_batch and (term == "..." or (broadcasts and len(dims) > 1)):
            dims = padded(dims, len(batch.dims(node.outputs[0])))
        labels = labels_of(terms.inputs, index, len(dims))
        if label not in labels:
            if has_batch:
                return None
            continue
        own = place._replace(axis=labels.index(label))
        is_single = dims[own.axis] == 1
        if has_batch:
            if not batch.is_at(x, dims, BatchAxis(own.axis) if is_single else own):
                cost += _TRANSPOSE_COST
            if is_single and size != 1:
                cost += 1
        elif not is_single:
            cost += 1
        elif broadcasts or size != 1:
            continue  # All rows share this operand as it is.
        operands[index] = dims, own
    return ParallelChoice(cost, operands, label, place)


def _apply(batch: BatchState, node: ir.Node, axes: AxisMap, choice: ParallelChoice) -> Results:
    """Plan a copy of the node on the operands that the choice asks for."""
    inputs: list[Operand | None] = list(node.inputs)
    numbered_by, is_sure = None, False
    for index, (dims, place) in choice.operands.items():
        x = operand(node, index)
        inputs[index] = batch.arranged(x, place, dims)
        numbered_by = numbered_by or batch.numbering(x, place)
        rows = batch.rows.get(x)
        if rows and rows.is_sure and place.outer * place.inner == 1:
            is_sure |= rows.axis == place.axis - len(dims) + len(batch.dims(x))
    places = {}
    for y, labels in _result_labels(batch, node, axes).items():
        places[y] = choice.place._replace(axis=labels.index(choice.label))
    first = node.outputs[0]
    result_dims = batch.grown(batch.dims(first), places[first])
    made: Operand
    if axes.spec.target is None:
        made = cloned(node, inputs, result_dims)
    else:
        made = resized(batch.builder, node, axes, inputs, result_dims)
    return {
        y: batch.wrap(result_of(made, y.index() or 0), y, place, numbered_by)._replace(is_sure=is_sure)
        for y, place in places.items()
    }

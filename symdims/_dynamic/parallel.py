"""Run one node on all rows at once, along a factor that its axis map calls parallel."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import NamedTuple

import onnx_ir as ir

from symdims._algebra.expr import Dim
from symdims._dynamic import unmapped
from symdims._dynamic.rows import MIXES, Batch, Place, Rows
from symdims._dynamic.sketch import labels_of
from symdims._graphs import is_used
from symdims._inference.axes import AxisMap
from symdims._inference.ops.layout import RESHAPES, constant_axes
from symdims._moves.restating import resized, restated, result_of
from symdims._rewriting.plan import Declined, Operand
from symdims._rewriting.site import operand


class Choice(NamedTuple):
    """One way to run a node on all rows: the dims and the place of each operand that must have the batch."""

    cost: int
    operands: dict[int, tuple[tuple[Dim, ...], Place]]
    label: Hashable
    place: Place


def batched(batch: Batch, node: ir.Node) -> dict[ir.Value, Rows]:
    if node.op_type in RESHAPES and batch.rows.keys().isdisjoint(node.inputs[1:]):
        return {node.outputs[0]: _reshaped(batch, node)}
    axes = batch.site.editor.inferred.axis_map(node)
    if axes is None:
        raise Declined("it is not known to treat each row by itself")
    if (
        found := unmapped.by_row_numbers(batch, node)
        or unmapped.regrouped(batch, node)
        or unmapped.rotated(batch, node)
    ) is not None:
        return found
    _check_apart(batch, node, axes)
    choice = min(_choices(batch, node, axes), key=lambda each: each.cost, default=None)
    if choice is not None and choice.cost < _MOVE:
        return _along(batch, node, axes, choice)
    if (found := unmapped.in_blocks(batch, node)) is not None:
        return found
    if batch.old != 1:
        raise Declined(MIXES)
    return unmapped.with_further_axis(batch, node, axes) if choice is None else _along(batch, node, axes, choice)


def _reshaped(batch: Batch, node: ir.Node) -> Rows:
    """Nothing moves in memory. The reader will ask for the dims that suit it."""
    x, y = operand(node, 0), node.outputs[0]
    rows, before, after = batch.rows[x], batch.dims(x), batch.dims(y)
    named = batch.site.decode(constant_axes, node) if node.op_type in ("Squeeze", "Unsqueeze") else None
    if named and rows.axis is not None and before[rows.axis] == batch.old:
        rank = max(len(before), len(after))
        kept = [axis for axis in range(rank) if axis not in named and axis - rank not in named]
        if len(after) > len(before) or rows.axis in kept:
            return rows._replace(axis=kept[rows.axis] if len(after) > len(before) else kept.index(rows.axis))
        return rows._replace(axis=None, is_sure=False)
    batch.rows[y] = rows._replace(axis=None)
    sources, own = ([at.axis for at in batch.places(v) if batch.dims(v)[at.axis] == batch.old] for v in (x, y))
    axis = rows.axis if rows.axis in own else own[0] if own else None
    return rows._replace(axis=axis, is_sure=rows.is_sure and len(own) == len(sources) == 1)


def _check_apart(batch: Batch, node: ir.Node, axes: AxisMap) -> None:
    """A batch of 1 could be batched whatever the node does, but that would hide that the model compares its rows."""
    if node.op_type in unmapped.SELECTIONS:
        return
    sure = {
        labels_of(axes.terms.inputs, index, len(batch.dims(x)))[rows.axis]
        for index, x in enumerate(node.inputs)
        if x and (rows := batch.rows.get(x)) and rows.is_sure and rows.axis is not None and axes.inputs[index]
    }
    first = batch.rows.get(operand(node, 0))
    if first and first.is_sure and not axes.inputs[0]:
        raise Declined(MIXES)
    if not sure <= axes.outputs[0].keys() or sum(axes.outputs[0][label].size == 1 for label in sure) > 1:
        raise Declined(MIXES)


_MOVE = 100  # the cost of a Transpose, where that of a repeated operand is 1


def _choices(batch: Batch, node: ir.Node, axes: AxisMap) -> Iterator[Choice]:
    """Where an operand has the batch already, and then, for a batch of 1, along any parallel factor."""
    seen: list[tuple[Hashable, Place]] = []
    for index, x in enumerate(node.inputs):
        if x is not None and x in batch.rows:
            labels = labels_of(axes.terms.inputs, index, len(batch.dims(x)))
            seen += [(labels[place.axis], place) for place in batch.places(x)]
    if batch.old == 1:
        seen += [(label, Place(0)) for label, f in sorted(axes.outputs[0].items(), key=lambda pair: pair[1].size != 1)]
    for label, place in dict.fromkeys(seen):
        if all(label in slot for slot, y in zip(axes.outputs, node.outputs) if is_used(y) or y is node.outputs[0]):
            size = axes.outputs[0][label].size
            whole = place._replace(inner=size) if place.outer * place.inner == batch.old == 1 else place
            if (choice := _choice(batch, node, axes, label, whole)) is not None:
                yield choice


def _choice(batch: Batch, node: ir.Node, axes: AxisMap, label: Hashable, place: Place) -> Choice | None:
    cost, operands, size = 0, {}, axes.outputs[0][label].size
    for index, x in enumerate(node.inputs):
        term = axes.terms.inputs[index] if index < len(axes.terms.inputs) else ""
        if x is None or (not term and x not in batch.rows):
            continue
        dims = batch.dims(x)
        broadcasts = (term == "..." and not axes.terms.checks) or (str(term).startswith("...") and axes.terms.macs != 0)
        if x in batch.rows and (term == "..." or (broadcasts and len(dims) > 1)):
            dims = (1,) * (len(batch.dims(node.outputs[0])) - len(dims)) + dims
        if label not in (labels := labels_of(axes.terms.inputs, index, len(dims))):
            if x in batch.rows:
                return None
            continue
        own = place._replace(axis=labels.index(label))
        is_single = dims[own.axis] == 1
        if x in batch.rows:
            cost += _MOVE * (not batch.is_at(x, dims, Place(own.axis) if is_single else own)) + (
                is_single and size != 1
            )
        elif is_single and (broadcasts or size != 1):
            continue
        else:
            cost += not is_single
        operands[index] = dims, own
    return Choice(cost, operands, label, place)


def _along(batch: Batch, node: ir.Node, axes: AxisMap, choice: Choice) -> dict[ir.Value, Rows]:
    inputs: list[Operand | None] = list(node.inputs)
    numbered_by, is_sure = None, False
    for index, (dims, place) in choice.operands.items():
        x = operand(node, index)
        inputs[index] = batch.arranged(x, dims, place)
        numbered_by = numbered_by or batch.numbering(x, place)
        if (rows := batch.rows.get(x)) and rows.is_sure:
            is_sure |= rows.axis == place.axis - len(dims) + len(batch.dims(x)) and place.outer * place.inner == 1
    places = {}
    for index, y in enumerate(node.outputs):
        if is_used(y) or not index:
            labels = labels_of(axes.terms.outputs, min(index, len(axes.terms.outputs) - 1), len(batch.dims(y)))
            places[y] = choice.place._replace(axis=labels.index(choice.label))
    dims = batch.grown(batch.dims(node.outputs[0]), places[node.outputs[0]])
    made = (
        restated(node, inputs, dims) if axes.terms.target is None else resized(batch.sketch, node, axes, inputs, dims)
    )
    results = {y: batch.rows_at(result_of(made, y.index() or 0), batch.dims(y), at) for y, at in places.items()}
    return {y: rows._replace(is_sure=is_sure, numbered_by=numbered_by) for y, rows in results.items()}

"""The forms that a block can take, and how one of them replaces it."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from symdims._rewriter.plan import Declined, Operand, Plan, Planned, new
from symdims._rewriter.plan_builder import PlanBuilder
from symdims._rewriter.views import Layout, composed, dense, divided, is_in_order, size_of
from symdims.fusions._attention.bias import for_multi_head, spread
from symdims.fusions._attention.block import Block, heads_swapped, is_packed
from symdims.fusions._attention.masks import Masks, Scale, scalar

MULTI_HEAD = "com.microsoft.MultiHeadAttention"
_END = 2**63 - 1
_ROLES = ("query", "key", "value")


class Form(NamedTuple):
    output: Planned
    axes: Layout  # the output as batch, heads, queries and value size


class PlannedView(NamedTuple):
    """A view whose source may be planned."""

    source: Operand
    axes: Layout


def multi_head(builder: PlanBuilder, block: Block, masks: Masks) -> Form:
    """It has no grouped heads, so the heads of a group become further queries of their one key head."""
    query, key, value = (_operand(builder, block, masks, role) for role in _ROLES)
    query = _folded(query, block.group)
    is_same_size = size_of(key.axes[3]) == size_of(value.axes[3])  # which the kernel demands of 4-D inputs
    is_by_head = all(is_in_order(each.axes) and len(builder.dims(each.source)) == 4 for each in (key, value))
    if block.caches or not is_same_size or (_fewer_transposes_packed(key, value) and not is_by_head):
        key, value = _packed(key), _packed(value)
    bias = for_multi_head(builder, block, masks)
    batch, _, queries, width = block.output_dims
    output = new(
        MULTI_HEAD,
        *(builder.arranged(*each) for each in (_packed(query), key, value)),
        None,  # the projections' biases, which the CPU kernel adds more slowly than Add does
        None,
        bias,
        *(cache.past for cache in block.caches or ()),
        dims=(batch, block.group * queries, block.kv_heads * width),
        outputs=3 if block.caches else 1,
        num_heads=block.kv_heads,
        scale=block.scale,
    )
    batches, members, rows, heads, columns = dense((batch, block.group, queries, block.kv_heads, width))
    return Form(output, (batches, heads + members, rows, columns))


def standard(builder: PlanBuilder, block: Block, masks: Masks, attributes: Mapping[str, Any]) -> Form:
    """The Attention of opset 23. It takes `masks.bias` as it is."""
    inputs = [_operand(builder, block, masks, role) for role in _ROLES]
    batch, heads, queries, width = dims = block.output_dims
    axes = dense(dims)
    if _fewer_transposes_packed(*inputs):
        inputs = [_packed(each) for each in inputs]
        attributes = {**attributes, "q_num_heads": heads, "kv_num_heads": block.kv_heads}
        dims, axes = (batch, queries, heads * width), heads_swapped(dense((batch, queries, heads, width)))
    arranged = [builder.arranged(*each) for each in inputs]
    pasts = [cache.past for cache in block.caches or ()]
    output = new("Attention", *arranged, masks.bias, *pasts, dims=dims, outputs=1 + len(pasts), **attributes)
    return Form(output, axes)


def plain(builder: PlanBuilder, block: Block, masks: Masks) -> Form:
    """Two MatMuls and a Softmax, with the heads of a group as further queries."""
    queries, (source, (batch, heads, keys, width)), value = (_operand(builder, block, masks, role) for role in _ROLES)
    query = builder.arranged(*_folded(queries, block.group))
    leading = builder.dims(query)[:3]
    scaled = builder.broadcast("Mul", query, scalar(block, block.scale))
    scores = new("MatMul", scaled, builder.arranged(source, (batch, heads, width, keys)))
    if (bias := masks.bias) is not None:
        is_per_key = builder.dims(bias)[1:3] == (1, 1)
        scores = new("Add", scores, bias if is_per_key else spread(builder, block, bias, block.group))
    weights = new("Softmax", scores, axis=3)
    output = new("MatMul", weights, builder.arranged(*value), dims=(*leading, block.output_dims[3]))
    return Form(output, dense(block.output_dims))


def plan(builder: PlanBuilder, block: Block, masks: Masks, form: Form, keeps_guard: bool) -> Plan:
    """To replace the block by `form`."""
    context, axes = builder.context, form.axes
    output: Operand = form.output
    if keeps_guard:  # a row of NaN weights gives a row of NaN outputs, which is much shorter
        output = builder.broadcast("Where", builder.broadcast("IsNaN", output), scalar(block, 0), output)
    if block.is_renormalised:
        output, axes = _divided_by_sum(builder, block, PlannedView(output, axes))
    for scale in masks.scales:
        if scale.of == "output":
            output, axes = _scaled(builder, block, PlannedView(output, axes), scale)
    if (dtype := context[block.results[0].value].dtype) is not None and dtype != block.dtype:
        output = builder.broadcast("Cast", output, to=dtype.value)
    views = [(result.value, composed(result.axes, axes)) for result in block.results]
    if views[0][1] is None:
        raise Declined("the layout of the output cannot be followed")
    # The output itself is only left over if a Shape reads it.
    results = {views[0][0]: builder.arranged(output, views[0][1])}
    for value, layout in reversed(views[1:]):
        if layout is not None:
            with suppress(Declined):  # the model's own Reshape may know a size that no operand has
                results[value] = builder.arranged(output, layout)
                break
    presents = {cache.present: present for cache, present in zip(block.caches or (), form.output.outputs[1:])}
    fused = None if form.output.op == "MatMul" else form.output  # the plain form is cheaper, but not fused
    return Plan({**results, **presents}, builder.assumptions, fused)


def _fewer_transposes_packed(*inputs: PlannedView) -> bool:
    return sum(is_packed(each.axes) for each in inputs) >= sum(is_in_order(each.axes) for each in inputs)


def _packed(given: PlannedView) -> PlannedView:
    batch, heads, length, size = given.axes
    return PlannedView(given.source, (batch, length, heads + size))


def _folded(query: PlannedView, group: int) -> PlannedView:
    batch, heads, length, size = query.axes
    split = divided(heads, group)
    if split is None:
        raise Declined("the query's heads do not divide into the key's groups")
    return PlannedView(query.source, (batch, split[0], split[1] + length, size))


def _stored(builder: PlanBuilder, given: PlannedView, may_pack: bool = True) -> PlannedView:
    """As a tensor whose first axis is the batch: by head if it is stored so, else with the heads side by side."""
    dims = tuple(map(size_of, given.axes))
    if (is_in_order(given.axes) and not is_packed(given.axes)) or not may_pack:
        return PlannedView(builder.arranged(*given), dense(dims))
    return PlannedView(builder.arranged(*_packed(given)), heads_swapped(dense((dims[0], dims[2], dims[1], dims[3]))))


def _scaled(builder: PlanBuilder, block: Block, given: PlannedView, scale: Scale) -> PlannedView:
    batch, heads, queries, keys = builder.dims(scale.factor)
    source, axes = _stored(builder, given, may_pack=heads == 1)
    length = queries * keys  # one of them is 1
    factor = builder.reshape(
        scale.factor, (batch, heads, length, 1) if len(builder.dims(source)) == 4 else (batch, length, 1)
    )
    inputs = (factor, source, scalar(block, 0)) if scale.op_type == "Where" else (source, factor)
    return PlannedView(builder.broadcast(scale.op_type, *inputs), axes)


def _with_ones(builder: PlanBuilder, block: Block, values: PlannedView) -> PlannedView:
    """Give each head of the values a last column of ones, for which the output holds the sum of the weights."""
    batch, heads, keys, size = map(size_of, values.axes)
    ones = builder.expand(np.ones((1, 1, 1, 1), block.dtype.numpy()), (batch, keys, heads, 1))
    dims = (batch, keys, heads, size + 1)
    joined = new("Concat", builder.arranged(values.source, heads_swapped(values.axes)), ones, axis=3, dims=dims)
    return PlannedView(joined, heads_swapped(dense(dims)))


def _divided_by_sum(builder: PlanBuilder, block: Block, output: PlannedView) -> PlannedView:
    """Divide each row by the last column, which holds the sum of its weights, unless that is 0."""
    batch, heads, queries, width = block.output_dims
    rows = builder.arranged(output.source, heads_swapped(output.axes))
    dims = (batch, queries, heads, width - 1)
    weighted = new("Slice", rows, starts=[0], ends=[-1], axes=[3], dims=dims)
    total = new("Slice", rows, starts=[-1], ends=[_END], axes=[3], dims=(batch, queries, heads, 1))
    is_positive = builder.broadcast("Greater", total, scalar(block, 0))
    divisor = builder.broadcast("Where", is_positive, total, scalar(block, 1))
    return PlannedView(builder.broadcast("Div", weighted, divisor), heads_swapped(dense(dims)))


def _operand(builder: PlanBuilder, block: Block, masks: Masks, role: str) -> PlannedView:
    """The query, or the keys or values that are not in the cache."""
    new_ones = [cache.new for cache in block.caches] if block.caches else [block.key, block.value]
    view = dict(zip(_ROLES, (block.query, *new_ones)))[role]
    given = PlannedView(*view)
    if builder.context[view.source].dtype != block.dtype:
        given = PlannedView(builder.broadcast("Cast", view.source, to=block.dtype.value), view.axes)
    if size_of(given.axes[0]) != block.batch:
        source, axes = _stored(builder, given)
        source = builder.expand(source, (block.batch, *builder.dims(source)[1:]))
        given = PlannedView(source, (dense(builder.dims(source))[0], *axes[1:]))
    if block.is_renormalised and role == "value":
        given = _with_ones(builder, block, given)
    for scale in masks.scales:
        if scale.of == role:
            given = _scaled(builder, block, given, scale)
    if masks.sink is not None and role != "query":
        batch, heads, length, size = map(size_of, given.axes)
        dims = (batch, heads, length + 1, size)
        zeros = builder.expand(
            np.zeros((1, 1, 1, 1), block.dtype.numpy()), (batch, heads, 1, size)
        )  # CUDA may lack Pad
        given = PlannedView(new("Concat", builder.arranged(*given), zeros, axis=2, dims=dims), dense(dims))
    return given

"""The forms that a block can take, and how one of them replaces it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from symdims._rewriting.draft import Draft
from symdims._rewriting.plan import Declined, Operand, Plan, Planned, new
from symdims._rewriting.views import Layout, View, composed, dense, divided, is_in_order, size_of
from symdims.fusions._attention.block import Block, heads_swapped, is_packed
from symdims.fusions._attention.masks import Masks, for_multi_head, scalar, spread

MULTI_HEAD = "com.microsoft.MultiHeadAttention"


class Form(NamedTuple):
    output: Planned
    axes: Layout  # the output as batch, heads, queries and value size


class PlannedView(NamedTuple):
    """A view whose source may be planned."""

    source: Operand
    axes: Layout


def multi_head(draft: Draft, block: Block, masks: Masks) -> Form:
    """It has no grouped heads, so the heads of a group become further queries of their one key head."""
    query = _folded(_query(draft, block, masks), block.group)
    key, value = _new_keys_and_values(draft, block)
    is_same_size = size_of(key.axes[3]) == size_of(value.axes[3])  # which the kernel demands of 4-D inputs
    if block.caches or not is_same_size or _fewer_transposes_packed(key, value):
        key, value = _packed(key), _packed(value)
    bias = for_multi_head(draft, block, masks)
    batch, _, queries, width = block.output_dims
    output = new(
        MULTI_HEAD,
        *(draft.arranged(*each) for each in (_packed(query), key, value)),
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


def standard(draft: Draft, block: Block, masks: Masks, attributes: Mapping[str, Any]) -> Form:
    """The Attention of opset 23. It takes `masks.bias` as it is."""
    inputs = [_query(draft, block, masks), *_new_keys_and_values(draft, block)]
    batch, heads, queries, width = dims = block.output_dims
    axes = dense(dims)
    if _fewer_transposes_packed(*inputs):
        inputs = [_packed(each) for each in inputs]
        attributes = {**attributes, "q_num_heads": heads, "kv_num_heads": block.kv_heads}
        dims, axes = (batch, queries, heads * width), heads_swapped(dense((batch, queries, heads, width)))
    arranged = [draft.arranged(*each) for each in inputs]
    pasts = [cache.past for cache in block.caches or ()]
    output = new("Attention", *arranged, masks.bias, *pasts, dims=dims, outputs=1 + len(pasts), **attributes)
    return Form(output, axes)


def plain(draft: Draft, block: Block, masks: Masks) -> Form:
    """Two MatMuls and a Softmax, with the heads of a group as further queries."""
    query = draft.arranged(*_folded(_query(draft, block, masks), block.group))
    source, (batch, heads, keys, width) = _widened(draft, block, block.key)
    value, leading = _widened(draft, block, block.value), draft.dims(query)[:3]
    scaled = draft.broadcast("Mul", query, scalar(block, block.scale))
    scores = new("MatMul", scaled, draft.arranged(source, (batch, heads, width, keys)))
    if (bias := masks.bias) is not None:
        is_per_key = draft.dims(bias)[1:3] == (1, 1)
        scores = new("Add", scores, bias if is_per_key else spread(draft, block, bias, block.group))
    weights = new("Softmax", scores, axis=3)
    output = new("MatMul", weights, draft.arranged(*value), dims=(*leading, block.output_dims[3]))
    return Form(output, dense(block.output_dims))


def plan(draft: Draft, block: Block, form: Form, keeps_guard: bool) -> Plan:
    """To replace the block by `form`."""
    site, output = draft.site, form.output
    if keeps_guard:  # a row of NaN weights gives a row of NaN outputs, which is much shorter
        output = draft.broadcast("Where", draft.broadcast("IsNaN", output), scalar(block, 0), output)
    if (dtype := site[block.results[0].value].dtype) is not None and dtype != block.dtype:
        output = draft.broadcast("Cast", output, to=dtype.value)
    views = [(result.value, composed(result.axes, form.axes)) for result in block.results]
    if views[0][1] is None:
        raise Declined("the layout of the output cannot be followed")
    followed = [(value, axes) for value, axes in views if axes is not None]
    # The output itself is only left over if a Shape reads it.
    results = {value: draft.arranged(output, axes) for value, axes in (followed[0], followed[-1])}
    presents = {cache.present: present for cache, present in zip(block.caches or (), form.output.outputs[1:])}
    fused = None if form.output.op == "MatMul" else form.output  # the plain form is cheaper, but not fused
    return Plan({**results, **presents}, draft.assumptions, fused)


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


def _widened(draft: Draft, block: Block, view: View) -> PlannedView:
    if draft.site[view.source].dtype == block.dtype:
        return PlannedView(*view)
    return PlannedView(draft.broadcast("Cast", view.source, to=block.dtype.value), view.axes)


def _query(draft: Draft, block: Block, masks: Masks) -> PlannedView:
    query = _widened(draft, block, block.query)
    for op_type, factor in masks.row_scales:
        scaled = draft.broadcast(op_type, draft.arranged(*query), factor)
        query = PlannedView(scaled, dense(draft.dims(scaled)))
    return query


def _new_keys_and_values(draft: Draft, block: Block) -> list[PlannedView]:
    views = [cache.new for cache in block.caches] if block.caches else [block.key, block.value]
    return [_widened(draft, block, view) for view in views]

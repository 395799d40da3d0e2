"""The forms that a block can take, and how one of them replaces it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from symdims.fusions.attention.block import Block
from symdims.fusions.attention.draft import Draft, Operand, Planned
from symdims.fusions.attention.layout import Layout, View, composed, dense, divided, is_in_order, size_of
from symdims.fusions.attention.masks import Masks, scalar, spread
from symdims.fusions.fusion import MICROSOFT, Declined
from symdims.rewriting.editor import is_used
from symdims.rewriting.site import operand, producer

_MAX_BIAS_ELEMENTS = 1 << 16


class Form(NamedTuple):
    output: Planned
    axes: Layout  # the output as batch, heads, queries and value size
    takes_cache: bool = False


class Input(NamedTuple):
    """A view whose source may be planned."""

    source: Operand
    axes: Layout


def multi_head(draft: Draft, block: Block, masks: Masks) -> Form:
    """It has no grouped heads, so the heads of a group become further queries of their one key head."""
    query = _folded(_query(draft, block, masks), block.group)
    key, value = _new_keys_and_values(draft, block)
    projection_bias = None
    if block.caches or _fewer_transposes_packed(key, value):
        inputs = [_packed(each) for each in (query, key, value)]
        if not block.caches:
            inputs, projection_bias = _without_projection_bias(draft, block, inputs)
    else:
        inputs = [_packed(query), key, value]
    bias = None if masks.bias is None else spread(draft, block, masks.bias, block.group)
    batch, _, queries, width = block.output_dims
    output = draft.op(
        "MultiHeadAttention",
        *(draft.arranged(*each) for each in inputs),
        projection_bias,
        None,
        bias,
        *(cache.past for cache in block.caches or ()),
        dims=(batch, block.group * queries, block.kv_heads * width),
        domain=MICROSOFT,
        outputs=3 if block.caches else 1,
        num_heads=block.kv_heads,
        scale=block.scale,
    )
    batches, members, rows, heads, columns = dense((batch, block.group, queries, block.kv_heads, width))
    return Form(output, (batches, heads + members, rows, columns), takes_cache=True)


def standard(draft: Draft, block: Block, masks: Masks, attributes: Mapping[str, Any]) -> Form:
    """The Attention of opset 23. It takes `masks.bias` as it is."""
    inputs = [_query(draft, block, masks), *_new_keys_and_values(draft, block)]
    batch, heads, queries, width = dims = block.output_dims
    axes = dense(dims)
    if _fewer_transposes_packed(*inputs):
        inputs = [_packed(each) for each in inputs]
        attributes = {**attributes, "q_num_heads": heads, "kv_num_heads": block.kv_heads}
        dims, axes = (batch, queries, heads * width), _heads_first(dense((batch, queries, heads, width)))
    arranged = [draft.arranged(*each) for each in inputs]
    pasts = [cache.past for cache in block.caches or ()]
    output = draft.op("Attention", *arranged, masks.bias, *pasts, dims=dims, outputs=1 + len(pasts), **attributes)
    return Form(output, axes, takes_cache=True)


def plain(draft: Draft, block: Block, masks: Masks) -> Form:
    """Two MatMuls and a Softmax, with the heads of a group as further queries."""
    query = draft.arranged(*_folded(_query(draft, block, masks), block.group))
    (source, (batch, heads, keys, width)), value = (
        _widened(draft, block, block.key),
        _widened(draft, block, block.value),
    )
    leading = draft.dims(query)[:3]
    key = draft.arranged(source, (batch, heads, width, keys))
    scores = draft.op("MatMul", draft.op("Mul", query, scalar(block, block.scale)), key, dims=(*leading, size_of(keys)))
    if masks.bias is not None:
        is_per_key = draft.dims(masks.bias)[1:3] == (1, 1)
        scores = draft.op("Add", scores, masks.bias if is_per_key else spread(draft, block, masks.bias, block.group))
    weights = draft.op("Softmax", scores, axis=3)
    output = draft.op("MatMul", weights, draft.arranged(*value), dims=(*leading, block.output_dims[3]))
    return Form(output, dense(block.output_dims))


def install(draft: Draft, block: Block, form: Form, keeps_guard: bool) -> ir.Node:
    """Replace the block by `form`, and return the node that `form` ends in."""
    site, output = draft.site, form.output
    if keeps_guard:  # a row of NaN weights gives a row of NaN outputs, which is much shorter
        output = draft.op("Where", draft.op("IsNaN", output), scalar(block, 0), output)
    if (dtype := site[block.results[0].value].dtype) is not None and dtype != block.dtype:
        output = draft.op("Cast", output, to=dtype.value)
    views = [(result.value, composed(result.axes, form.axes)) for result in block.results]
    if views[0][1] is None:
        raise Declined("the layout of the output cannot be followed")
    followed = [(value, axes) for value, axes in views if axes is not None]
    # The output itself is only left over if a Shape reads it.
    plans = [(value, draft.arranged(output, axes)) for value, axes in (followed[-1], followed[0])]
    fused = draft.build(form.output).producer()
    assert fused is not None
    for old, plan in plans:
        if is_used(old):
            site.editor.replace(old, draft.build(plan))
    if form.takes_cache:
        for cache, present in zip(block.caches or (), fused.outputs[1:]):
            site.editor.replace(cache.present, present)
    return fused


def is_packed(view: View | Input) -> bool:
    """Whether it is stored as [batch, length, heads * size]."""
    return is_in_order(_heads_first(view.axes))


def _fewer_transposes_packed(*inputs: Input) -> bool:
    return sum(map(is_packed, inputs)) >= sum(is_in_order(each.axes) for each in inputs)


def _heads_first(axes: Layout) -> Layout:
    """Swap heads and length."""
    return axes[0], axes[2], axes[1], axes[3]


def _packed(given: Input) -> Input:
    batch, heads, length, size = given.axes
    return Input(given.source, (batch, length, heads + size))


def _folded(query: Input, group: int) -> Input:
    batch, heads, length, size = query.axes
    split = divided(heads, group)
    if split is None:
        raise Declined("the query's heads do not divide into the key's groups")
    return Input(query.source, (batch, split[0], split[1] + length, size))


def _widened(draft: Draft, block: Block, view: View) -> Input:
    if draft.site[view.source].dtype == block.dtype:
        return Input(*view)
    return Input(draft.op("Cast", view.source, to=block.dtype.value), view.axes)


def _query(draft: Draft, block: Block, masks: Masks) -> Input:
    query = _widened(draft, block, block.query)
    for op_type, factor in masks.row_scales:
        scaled = draft.op(op_type, draft.arranged(*query), factor)
        query = Input(scaled, dense(scaled.dims))
    return query


def _new_keys_and_values(draft: Draft, block: Block) -> list[Input]:
    views = [cache.new for cache in block.caches] if block.caches else [block.key, block.value]
    return [_widened(draft, block, view) for view in views]


def _without_projection_bias(draft: Draft, block: Block, inputs: list[Input]) -> tuple[list[Input], Operand | None]:
    """The kernel adds these biases while it splits the heads, which saves a pass over each input."""
    found = [_projection(draft, each) for each in inputs]
    widths = [size_of(each.axes[2]) for each in inputs]
    if not any(found) or not all(isinstance(width, int) for width in widths):
        return inputs, None
    parts = [
        np.zeros(np.array(width), block.dtype.numpy()) if pair is None else pair[1]
        for pair, width in zip(found, widths)
    ]
    bare = [each if pair is None else each._replace(source=pair[0]) for pair, each in zip(found, inputs)]
    return bare, np.concatenate(parts)


def _projection(draft: Draft, given: Input) -> tuple[ir.Value, Any] | None:
    """The MatMul's output and the constant, if `given` is their sum. A quantized product fuses with its bias."""
    if not isinstance(given.source, ir.Value) or not is_in_order(given.axes):
        return None
    node = producer(given.source, "Add")
    if node is None or sum(user.op_type != "Shape" for user in given.source.consumers()) != 1:
        return None
    site, width = draft.site, size_of(given.axes[2])
    for index in (0, 1):
        projected, bias = operand(node, index), operand(node, 1 - index)
        if producer(projected, "MatMul") and site[bias].shape == (width,) == (site[projected].shape or ())[-1:]:
            array = site.editor.array(bias, _MAX_BIAS_ELEMENTS)
            return None if array is None else (projected, array)
    return None

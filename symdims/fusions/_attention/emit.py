"""The forms that a block can take, and how one of them replaces it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from symdims._rewriting.editor import is_used
from symdims.fusions._attention.block import Block
from symdims.fusions._attention.draft import Draft, Operand, Planned
from symdims.fusions._attention.layout import (
    Layout,
    View,
    composed,
    dense,
    divided,
    heads_swapped,
    is_in_order,
    is_packed,
    size_of,
)
from symdims.fusions._attention.masks import Masks, scalar, spread
from symdims.fusions._attention.projections import Projection
from symdims.fusions._fusion import MICROSOFT, Declined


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
    is_same_size = size_of(key.axes[3]) == size_of(value.axes[3])  # which the kernel demands of 4-D inputs
    if block.caches or not is_same_size or _fewer_transposes_packed(key, value):
        key, value = _packed(key), _packed(value)
    bias = None if masks.bias is None else spread(draft, block, masks.bias, block.group)
    batch, _, queries, width = block.output_dims
    output = draft.op(
        "MultiHeadAttention",
        *(draft.arranged(*each) for each in (_packed(query), key, value)),
        None,  # the projections' biases, which the CPU kernel adds more slowly than Add does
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


def projecting(draft: Draft, block: Block, masks: Masks, layers: list[Projection]) -> Form:
    """ONNX Runtime's Attention, which applies the three linear layers itself.

    The weights are joined by a node, which the runtime folds as it loads the model: here they stay unread.
    """
    widths = [layer.width for layer in layers]
    rows = draft.dims(layers[0].weight)[0]
    weights = draft.op("Concat", *(layer.weight for layer in layers), dims=(rows, sum(widths)), axis=1)
    biases = [layer.bias or np.zeros(layer.width, block.dtype.numpy()) for layer in layers]
    batch, heads, queries, width = block.output_dims
    output = draft.op(
        "Attention",
        layers[0].input,
        weights,
        draft.op("Concat", *biases, dims=[sum(widths)], axis=0),
        None,
        None,
        None if masks.bias is None else spread(draft, block, masks.bias, 1),
        dims=(batch, queries, heads * width),
        domain=MICROSOFT,
        num_heads=heads,
        qkv_hidden_sizes=widths,
        scale=block.scale,
    )
    return Form(output, heads_swapped(dense((batch, queries, heads, width))))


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


def _fewer_transposes_packed(*inputs: Input) -> bool:
    return sum(is_packed(each.axes) for each in inputs) >= sum(is_in_order(each.axes) for each in inputs)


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

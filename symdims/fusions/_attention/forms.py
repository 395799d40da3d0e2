"""Choose the form of a block among those that the target takes."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from symdims._algebra.condition import at_least
from symdims._algebra.expr import Dim
from symdims._inference.table import Source
from symdims._ops.attention import LAST_ATTENTION_KERNEL
from symdims._ort.targets import KERNEL_FLOATS
from symdims._rewriter.context import RewriteContext, operand, optional_operand, producer
from symdims._rewriter.plan import Declined, Plan
from symdims._rewriter.plan_builder import PlanBuilder
from symdims._rewriter.views import View, dense, size_of
from symdims.fusions._attention import emit, operands
from symdims.fusions._attention.bias import lifted, spread, with_sink
from symdims.fusions._attention.block import Block, Result, is_packed
from symdims.fusions._attention.bounds import UNBOUNDED
from symdims.fusions._attention.masks import Masks, gather_masks
from symdims.fusions._attention.places import LARGER_MASK
from symdims.fusions._attention.terms import normalised

_OLDEST_OPSET = 9  # of Where, IsNaN and broadcasting as they are today


def fuse(context: RewriteContext, block: Block) -> Plan | None:
    if context.opset < _OLDEST_OPSET:
        raise Declined("the model's opset is below 9")
    block = normalised(context, block)
    builder = _draft(context, block)
    if block.needs_scores and not builder.assume_nonempty(*block.score_dims):
        raise Declined(LARGER_MASK)
    masks = gather_masks(builder, block)
    if block.has_sink or any(scale.of in ("key", "value") for scale in masks.scales):
        block = dataclasses.replace(block, caches=None)
    # In float16 even a finite mask can overflow to -inf once a score is added.
    may_give_nan = not masks.bounds.is_finite or (masks.bias is not None and block.dtype == ir.DataType.FLOAT16)
    is_scaled_by_tensor = any(term.op_type in ("Mul", "Div") and term.number is None for term in block.terms)
    keeps_guard = block.has_guard and (may_give_nan or is_scaled_by_tensor or block.may_score_nan)
    if context.allowed("Attention", emit.MULTI_HEAD):
        if not _are_nonempty(builder, *(size_of(view.axes[3]) for view in (block.query, block.value))):
            raise Declined("the head size may be 0")  # which kills the kernels' process
    # ONNX Runtime's standard kernel keeps float16 scores, which overflow where those of the original do not.
    has_standard = context.allowed("Attention") and block.dtype != ir.DataType.FLOAT16
    if block.soft_cap is not None:
        # ONNX Runtime 1.23 and 1.24 cap the mask too.
        has_standard = has_standard and context.target.soft_cap and masks.bias is None and not block.has_sink
    if has_standard and _has_scores(builder, block):
        bias = with_sink(builder, block, masks.bias, masks.sink)
        bias = lifted(builder, block, masks._replace(bias=bias))
        masks = masks._replace(bias=None if bias is None else spread(builder, block, bias, 1))
        return _plan_standard(builder, block, masks, {"scale": block.scale, "softcap": block.soft_cap}, keeps_guard)
    if block.soft_cap is not None:
        raise Declined("the scores are capped, and no operator does that rightly on this target and opset")
    if context.allowed(emit.MULTI_HEAD) and not _may_find_nothing(builder, block):
        if block.group > 1 and not context.target.folded_groups_cache:
            block = dataclasses.replace(block, caches=None)
        return emit.plan(builder, block, masks, emit.multi_head(builder, block, masks), keeps_guard)
    if ((block.group > 1 and block.copies_heads) or block.has_guard) and not block.has_sink:
        return emit.plan(builder, block, masks, emit.plain(builder, block, masks), keeps_guard)
    if context.allowed(emit.MULTI_HEAD):
        raise Declined("a count that depends on data may be 0, which older runtimes do not survive")
    if has_standard:
        raise Declined("the standard Attention operator fails on an empty batch or sequence")
    if context.allowed("Attention"):
        raise Declined("the standard Attention operator can overflow in float16")
    if (opsets := context.target.operators.get("Attention")) is None:
        return None
    raise Declined(f"the standard Attention operator needs opset {' or '.join(map(str, opsets))}")


def refit(context: RewriteContext) -> Plan | None:
    """Let a standard Attention group and split the heads itself, where the model does so before it."""
    node = context.node
    if context.opset > LAST_ATTENTION_KERNEL or any(value.name for value in node.outputs[1:]):
        return None
    given = [operand(node, index) for index in range(3)]
    shapes = [context[value].shape or () for value in (*given, node.outputs[0])]
    if any(len(dims) != 4 or not isinstance(dims[1], int) or 0 in dims for dims in shapes):
        return None
    queries, keys, values = (operands.origin(context, View(value, dense(context.dims(value)))) for value in given)
    key, value = operands.ungrouped(keys.view, values.view)
    is_repeated = size_of(key.axes[1]) != shapes[1][1]
    views = queries.view, key, value
    is_split = all(is_packed(view.axes) for view in views) and any(view.source not in given for view in views)
    if not (is_repeated or is_split):
        return None
    attributes = {name: each.value for name, each in node.attributes.items() if not name.endswith("num_heads")}
    # A past would move the causal diagonal.
    can_cache = keys.is_private and values.is_private and not attributes.get("is_causal")
    output = Result(node.outputs[0], dense(context.dims(node.outputs[0])))
    dtype = context[given[0]].dtype
    if dtype is None or dtype not in KERNEL_FLOATS or any(context[each].dtype != dtype for each in given):
        return None
    caches = operands.caches(context, key, value) if can_cache else None
    batch = size_of(queries.view.axes[0])
    if any(size_of(view.axes[0]) != batch for view in (key, value)):
        return None
    block = Block(queries.view, key, value, caches, operands.results(context, output), dtype, batch)
    builder = _draft(context, block)
    masks = Masks(optional_operand(node, 3), UNBOUNDED)
    return _plan_standard(builder, block, masks, attributes, keeps_guard=False)


def _plan_standard(
    builder: PlanBuilder, block: Block, masks: Masks, attributes: Mapping[str, Any], keeps_guard: bool
) -> Plan:
    """The kernel fails if no key is new, so it may have to do without the cache."""
    if block.caches and not _comes_with_queries(builder.context, block, size_of(block.caches[0].new.axes[2])):
        block = dataclasses.replace(block, caches=None)
    return emit.plan(builder, block, masks, emit.standard(builder, block, masks, attributes), keeps_guard)


def _draft(context: RewriteContext, block: Block) -> PlanBuilder:
    """Sizes may not come from a cache's Concat, which the fused operator replaces."""
    cached = [value for cache in block.caches or () for value in (cache.past, cache.new.source)]
    sources = [block.query.source, *(cached or (block.key.source, block.value.source))]
    return PlanBuilder(context, [*sources, *(term.value for term in block.terms)])


def _are_nonempty(builder: PlanBuilder, *dims: Dim) -> bool:
    """Return whether all are at least 1. That is assumed only for a target that has no other form."""
    if builder.context.target.assumes_nonempty_attention:
        return builder.assume_nonempty(*dims)
    return all(builder.table.at_least(dim, 1) for dim in dims)


def _may_find_nothing(builder: PlanBuilder, block: Block) -> bool:
    """Return whether the data, such as an image without detections, can leave no batch, query or key."""
    counts = [dim for dim in block.score_dims if builder.table.source(dim) is not Source.INPUT]
    return not all(builder.table.at_least(dim, 1) for dim in counts)


def _has_scores(builder: PlanBuilder, block: Block) -> bool:
    """Return whether there is a batch, a query and a key, as the standard Attention needs.

    The length of the keys is not assumed where it may be that of a cache, for which 0 is ordinary.
    """
    batch, _, queries, keys = block.score_dims
    context, source = builder.context, block.key.source
    may_be_cache = producer(source, "Concat") or (source.producer() is None and context[source].rank > 3)
    if may_be_cache and not _comes_with_queries(context, block, keys):
        return False
    return _are_nonempty(builder, batch, queries, keys)


def _comes_with_queries(context: RewriteContext, block: Block, length: Dim) -> bool:
    """Whether `length` is at least 1 whenever there is a query."""
    with_queries = context.table.given(at_least(block.score_dims[2], 1))
    return with_queries is not None and with_queries.at_least(length, 1)

"""Choose the form of a block for each target."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from symdims._algebra.condition import at_least
from symdims._algebra.expr import Dim
from symdims._rewriting.site import operand, optional_operand, producer
from symdims.fusions._attention import emit, operands
from symdims.fusions._attention.block import Block, Result
from symdims.fusions._attention.bounds import UNBOUNDED
from symdims.fusions._attention.draft import Draft
from symdims.fusions._attention.layout import View, dense, dims_of, is_packed, size_of
from symdims.fusions._attention.masks import Masks, gather_masks, lifted, spread
from symdims.fusions._attention.projections import shared_projections
from symdims.fusions._fusion import Declined, FusionSite

_ATTENTION_OPSET = 23
_OLDEST_OPSET = 9  # of Where, IsNaN and broadcasting as they are today


def fuse(site: FusionSite, block: Block) -> ir.Node | None:
    """`site` is at the block's last product, which all that it needs precedes."""
    if site.editor.opset < _OLDEST_OPSET:
        raise Declined("the model's opset is below 9")
    draft = _draft(site, block)
    masks = gather_masks(draft, block)
    # In float16 even a finite mask can overflow to -inf once a score is added.
    may_give_nan = not masks.bounds.is_finite or (masks.bias is not None and block.dtype == ir.DataType.FLOAT16)
    is_scaled_by_tensor = any(term.op_type in ("Mul", "Div") and term.number is None for term in block.terms)
    keeps_guard = block.has_guard and (may_give_nan or is_scaled_by_tensor)
    head_sizes = (size_of(block.query.axes[3]), size_of(block.value.axes[3]))
    if not all(site.scope.nonempty(size, site.node) for size in head_sizes):  # 0 kills the kernels' process
        raise Declined("the head size may be 0")
    has_standard = site.editor.opset >= _ATTENTION_OPSET
    if site.target != "ort" and has_standard and _is_nonempty(site, block):
        bias = lifted(draft, block, masks)
        masks = masks._replace(bias=None if bias is None else spread(draft, block, bias, 1))
        return _install_standard(draft, block, masks, {"scale": block.scale}, keeps_guard)
    if site.target != "onnx":
        layers = None if masks.row_scales else shared_projections(site, block)
        form = emit.projecting(draft, block, masks, layers) if layers else emit.multi_head(draft, block, masks)
        return emit.install(draft, block, form, keeps_guard)
    if block.group > 1 or block.has_guard:
        emit.install(draft, block, emit.plain(draft, block, masks), keeps_guard)
        return None  # cheaper, but not fused
    if has_standard:
        raise Declined("the standard Attention operator fails on an empty batch or sequence")
    raise Declined("the standard Attention operator needs opset 23")


def refit(site: FusionSite) -> ir.Node | None:
    """Let a standard Attention group and split the heads itself, where the model does so before it."""
    node = site.node
    if node.domain or any(node.inputs[4:]) or any(value.name for value in node.outputs[1:]):
        return None
    given = [operand(node, index) for index in range(3)]
    shapes = [site[value].shape or () for value in (*given, node.outputs[0])]
    if any(len(dims) != 4 or not isinstance(dims[1], int) or 0 in dims for dims in shapes):
        return None
    queries, keys, values = (operands.origin(site, View(value, dense(dims_of(site, value)))) for value in given)
    key, value = operands.ungrouped(keys.view, values.view)
    is_repeated = size_of(key.axes[1]) != shapes[1][1]
    if not is_repeated and not all(is_packed(view.axes) for view in (queries.view, key, value)):
        return None
    attributes = {name: each.value for name, each in node.attributes.items() if not name.endswith("num_heads")}
    # A past would move the causal diagonal.
    can_cache = keys.is_private and values.is_private and not attributes.get("is_causal")
    output = Result(node.outputs[0], dense(dims_of(site, node.outputs[0])))
    dtype = site[given[0]].dtype
    if dtype is None or any(site[each].dtype != dtype for each in given):
        return None
    caches = operands.caches(site, key, value) if can_cache else None
    block = Block(queries.view, key, value, caches, operands.results(site, output), dtype)
    draft = _draft(site, block)
    masks = Masks(optional_operand(node, 3), UNBOUNDED, [])
    return _install_standard(draft, block, masks, attributes, keeps_guard=False)


def _install_standard(
    draft: Draft, block: Block, masks: Masks, attributes: Mapping[str, Any], keeps_guard: bool
) -> ir.Node:
    """The kernel fails if no key is new, so it may have to do without the cache."""
    if block.caches and not _comes_with_queries(draft.site, block, size_of(block.caches[0].new.axes[2])):
        block = dataclasses.replace(block, caches=None)
    return emit.install(draft, block, emit.standard(draft, block, masks, attributes), keeps_guard)


def _draft(site: FusionSite, block: Block) -> Draft:
    """Sizes may not come from a cache's Concat, which the fused operator replaces."""
    cached = [value for cache in block.caches or () for value in (cache.past, cache.new.source)]
    sources = [block.query.source, *(cached or (block.key.source, block.value.source))]
    return Draft(site, [*sources, *(term.value for term in block.terms)])


def _is_nonempty(site: FusionSite, block: Block) -> bool:
    """The length of the keys is not assumed where it may be that of a cache, for which 0 is ordinary."""
    batch, _, queries, keys = block.score_dims
    source = block.key.source
    may_be_cache = producer(source, "Concat") or (source.producer() is None and site[source].rank > 3)
    if may_be_cache and not _comes_with_queries(site, block, keys):
        return False
    return all(site.scope.nonempty(dim, site.node) for dim in (batch, queries, keys))


def _comes_with_queries(site: FusionSite, block: Block, length: Dim) -> bool:
    """Whether `length` is at least 1 whenever there is a query."""
    with_queries = site.table.given(at_least(block.score_dims[2], 1))
    return with_queries is not None and with_queries.at_least(length, 1)

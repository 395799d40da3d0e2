"""Choose the operator for a block among those that the target takes, and improve those that a model has."""

from __future__ import annotations

import numpy as np

from symdims._algebra.condition import at_least
from symdims._algebra.expr import Dim
from symdims._inference.table import SymbolSource
from symdims._ops.attention import LAST_ATTENTION_KERNEL
from symdims._ops.tensor import DataType
from symdims._ort.targets import KERNEL_FLOATS
from symdims._rewriter.clone_node import cloned
from symdims._rewriter.context import RewriteContext, on, operand, optional_operand, producer, sole_user
from symdims._rewriter.matching import known_rank
from symdims._rewriter.plan import Declined, Operand, Plan
from symdims._rewriter.plan_builder import PlanBuilder
from symdims._rewriter.views import size_of
from symdims.fusions._attention.axes import as_stored, find_caches, find_outputs, find_source, ungrouped
from symdims.fusions._attention.block import BATCH, HEAD_SIZE, HEADS, LARGER_MASK, LENGTH, AttentionBlock, is_packed
from symdims.fusions._attention.emit import MULTI_HEAD, AttentionPlanner
from symdims.fusions._attention.masks import normalise_masks
from symdims.fusions._matching import without_bias

_BIAS_INPUT, _PAST_INPUT = 3, 6  # These are inputs of MultiHeadAttention.


def plan_fusion(context: RewriteContext, block: AttentionBlock) -> Plan | None:
    """Plan the standard Attention, or else MultiHeadAttention, or else MatMuls that save some work."""
    if context.opset < 9:  # It brought Where, IsNaN and broadcasting as they are today.
        raise Declined("the model's opset is below 9")
    normalise_masks(context, block)
    planner = AttentionPlanner(context, block)
    builder, bias = planner.builder, planner.bias
    if block.needs_scores and not builder.assume_nonempty(*block.score_dims):
        raise Declined(LARGER_MASK)
    bias.gather()
    if block.has_sink or bias.row_factors["key"] or bias.row_factors["value"]:
        block.caches = []  # The present must hold the keys and values as they were.

    is_half = block.dtype == DataType.FLOAT16
    # In float16 even a finite mask can overflow to -inf once a score is added.
    may_mask_with_infinity = not bias.range.is_finite or (bias.value is not None and is_half)
    if block.has_nan_guard and (may_mask_with_infinity or any(op.scales_by_tensor for op in block.score_ops)):
        block.keeps_nan_guard = True

    has_multi_head = context.allowed(MULTI_HEAD)
    has_standard = context.allowed("Attention")
    head_sizes = size_of(block.query.axes[HEAD_SIZE]), size_of(block.value.axes[HEAD_SIZE])
    if (has_standard or has_multi_head) and not _are_nonempty(builder, *head_sizes):
        raise Declined("the head size may be 0")  # That would kill the kernels' process.

    # ONNX Runtime 1.23 and 1.24 cap the mask too.
    caps_rightly = context.target.soft_cap and bias.value is None and not block.has_sink
    # The standard kernel keeps float16 scores, which overflow where those of the original do not.
    if has_standard and not is_half and (caps_rightly or not block.soft_cap) and _has_scores(context, builder, block):
        mask = bias.for_standard_attention()
        _drop_caches_without_new_keys(context, block)
        return planner.standard_attention(mask, scale=block.scale, softcap=block.soft_cap)
    if block.soft_cap:
        raise Declined("the scores are capped, and no operator does that rightly on this target and opset")
    if has_multi_head and not _may_be_empty_by_data(builder, block):
        if block.group > 1 and not context.target.folded_groups_cache:
            block.caches = []
        return planner.multi_head()
    saves_work = block.has_nan_guard or (block.group > 1 and block.copies_heads)
    if saves_work and not block.has_sink:
        block.caches = []  # A MatMul takes no past.
        return planner.matmuls()

    if has_multi_head:
        raise Declined("a count that depends on data may be 0, which older runtimes do not survive")
    if has_standard and is_half:
        raise Declined("the standard Attention operator can overflow in float16")
    if has_standard:
        raise Declined("the standard Attention operator fails on an empty batch or sequence")
    opsets = context.target.operators.get("Attention")
    if opsets is None:
        return None
    raise Declined(f"the standard Attention operator needs opset {' or '.join(map(str, opsets))}")


def _are_nonempty(builder: PlanBuilder, *dims: Dim) -> bool:
    """Return True if all are at least 1. That is assumed only for a target that has no other form."""
    if builder.context.target.assumes_nonempty_attention:
        return builder.assume_nonempty(*dims)
    return all(builder.table.at_least(dim, 1) for dim in dims)


def _may_be_empty_by_data(builder: PlanBuilder, block: AttentionBlock) -> bool:
    """Return True if the data, such as an image without detections, can leave no batch, query or key."""
    table = builder.table
    for dim in block.score_dims:
        depends_on_data = table.source(dim) is not SymbolSource.INPUT
        if depends_on_data and not table.at_least(dim, 1):
            return True
    return False


def _has_scores(context: RewriteContext, builder: PlanBuilder, block: AttentionBlock) -> bool:
    """Return True if there is a batch, a query and a key, as the standard Attention needs.

    The length of the keys is not assumed where it may be that of a cache, for which 0 is ordinary.
    """
    batch, _, queries, keys = block.score_dims
    source = block.key.source
    may_be_cache = producer(source, "Concat") or (source.producer() is None and context[source].rank > 3)
    if may_be_cache and not _comes_with_queries(context, block, keys):
        return False
    return _are_nonempty(builder, batch, queries, keys)


def _drop_caches_without_new_keys(context: RewriteContext, block: AttentionBlock) -> None:
    """The standard kernel fails if no key is new, so it may have to leave the cache to the Concats."""
    if block.caches and not _comes_with_queries(context, block, size_of(block.caches[0].new.axes[LENGTH])):
        block.caches = []


def _comes_with_queries(context: RewriteContext, block: AttentionBlock, length: Dim) -> bool:
    """Return True if `length` is at least 1 whenever there is a query."""
    with_queries = context.table.given(at_least(block.queries, 1))
    return with_queries is not None and with_queries.at_least(length, 1)


@on("Attention")
def refit_attention(context: RewriteContext) -> Plan | None:
    """Let a standard Attention repeat and split the heads itself, where the model does so before it."""
    node = context.node
    output, *other_outputs = node.outputs
    if context.opset > LAST_ATTENTION_KERNEL or any(value.name for value in other_outputs):
        return None
    inputs = [operand(node, index) for index in range(3)]
    for each in (*inputs, output):
        dims = context[each].shape or ()
        if len(dims) != 4 or not isinstance(dims[HEADS], int) or 0 in dims:
            return None
    dtype = context[inputs[0]].dtype
    if dtype is None or dtype not in KERNEL_FLOATS or any(context[each].dtype != dtype for each in inputs):
        return None

    query_source, key_source, value_source = (find_source(context, as_stored(context, each)) for each in inputs)
    query = query_source.view
    key, value = ungrouped(key_source.view, value_source.view)
    views = query, key, value
    repeats_heads = size_of(key.axes[HEADS]) != context[inputs[1]].dims[HEADS]
    splits_heads = all(is_packed(view.axes) for view in views) and any(view.source not in inputs for view in views)
    batches = {size_of(view.axes[BATCH]) for view in views}
    if not (repeats_heads or splits_heads) or len(batches) != 1:
        return None

    attributes = {name: each.value for name, each in node.attributes.items() if not name.endswith("num_heads")}
    caches = []
    # A past would move the causal diagonal.
    if key_source.is_private and value_source.is_private and not attributes.get("is_causal"):
        caches = find_caches(context, key, value)
    outputs = find_outputs(context, *as_stored(context, output))
    block = AttentionBlock(query, key, value, caches, outputs, dtype, batches.pop())
    planner = AttentionPlanner(context, block)
    _drop_caches_without_new_keys(context, block)
    return planner.standard_attention(optional_operand(node, 3), **attributes)


@on(MULTI_HEAD)
def take_projection_biases(context: RewriteContext) -> Plan | None:
    """Let MultiHeadAttention add the biases of its projections, which its CPU kernel does while it splits the heads.

    With a cache, or with heads that are split already, the kernel would leave out some of the bias.
    """
    node = context.node
    if not context.target.projection_biases or optional_operand(node, _BIAS_INPUT):
        return None
    if len(node.outputs) > 1 or any(node.inputs[_PAST_INPUT:]):
        return None
    projections = []
    biases = []
    for index in range(_BIAS_INPUT):
        value = optional_operand(node, index)
        if value is None or known_rank(context[value]) != 3 or sole_user(value) is not node:
            return None
        parts = without_bias(context, value)
        if parts is None:
            return None
        projection, bias = parts
        array = context.array(bias, np.inf)
        if array is None:
            return None
        projections.append(projection)
        biases.append(array)
    inputs: list[Operand | None] = [*projections, np.concatenate(biases), *node.inputs[_BIAS_INPUT + 1 :]]
    return context.replace(cloned(node, inputs, ()))

"""Read batch, heads, scale, masks and type off the matched nodes, and make an `AttentionBlock` of them."""

from __future__ import annotations

import onnx_ir as ir

from symdims._algebra.expr import Dim, exact_quotient, product
from symdims._ops.tensor import DataType
from symdims._rewriter.context import RewriteContext, operand
from symdims._rewriter.plan import Declined
from symdims._rewriter.views import View, dense, divided, joined, size_of
from symdims.fusions._attention.axes import (
    constant_multiplier,
    find_caches,
    find_outputs,
    find_source,
    head_repeats,
    matmul_operands,
    output_layout,
    score_layouts,
    split_axis,
    ungrouped,
)
from symdims.fusions._attention.block import (
    ALWAYS_EMPTY,
    BATCH,
    CLIPPED,
    HEADS,
    LARGER_MASK,
    USED_ELSEWHERE,
    AttentionBlock,
    ScoreLayout,
    ScoreOp,
    total_multiplier,
)
from symdims.fusions._attention.masks import may_exceed_float16
from symdims.fusions._attention.matching import AttentionMatch, PathStep


def describe(context: RewriteContext, match: AttentionMatch) -> AttentionBlock:
    """Return what the matched nodes compute. Raise `Declined` if no fused operator can do that."""
    scores, weights = match.path[0], match.path[-1]
    layouts = score_layouts(context, match)
    matrices = matmul_operands(context, match, layouts[scores], layouts[weights])
    if any(0 in map(size_of, view.axes) for view in matrices):
        raise Declined(ALWAYS_EMPTY)
    heads = _head_count(context, layouts[scores], matrices)
    query, read_key, value = (split_axis(view, 0, heads) for view in matrices)
    query_source = find_source(context, query, through_scales=True)
    key_source = find_source(context, read_key, through_scales=True)
    value_source = find_source(context, value)
    key, value = ungrouped(key_source.view, value_source.view)

    needs_scores = _fit_masks(context, match, layouts, heads)
    score_ops = _score_ops(context, match.score_steps, layouts)
    weight_ops = _score_ops(context, match.weight_steps, layouts)
    if any(op.value in match.path for op in score_ops + weight_ops):
        raise Declined(USED_ELSEWHERE)
    scale = query_source.scale * key_source.scale * total_multiplier(score_ops)
    soft_cap = _soft_cap(match, score_ops)
    for attribute in (scale, soft_cap or 1):
        if not 1e-30 < attribute < 1e30:  # It must lie well within a float32.
            raise Declined("the scale is too large or too small")
    dtype = _working_type(context, match, score_ops)
    batch = exact_quotient(size_of(layouts[weights].axes[0]), heads)
    assert batch is not None

    # Whatever reads the shape of the scores would keep the old key, and with it the Concat.
    is_measured = any(user.op_type == "Shape" for each in match.path for user in each.consumers())
    is_private = key_source.is_private and value_source.is_private and not is_measured
    has_block_type = context[key.source].dtype == context[value.source].dtype == dtype
    caches = []
    if is_private and has_block_type and batch == size_of(key.axes[BATCH]):
        caches = find_caches(context, key, value)
    output_axes = output_layout(context, match, layouts[weights])
    return AttentionBlock(
        query_source.view,
        key,
        value,
        caches,
        find_outputs(context, match.value_matmul.result.value, output_axes),
        dtype,
        batch,
        scale,
        soft_cap,
        score_ops,
        weight_ops,
        has_nan_guard=match.has_nan_guard,
        is_renormalised=match.is_renormalised,
        needs_scores=needs_scores,
        # Heads that only the MatMul broadcasts are not copied.
        copies_heads=head_repeats(key_source.view.axes[HEADS]) > head_repeats(read_key.axes[HEADS]),
    )


def _head_count(context: RewriteContext, scores: ScoreLayout, matrices: list[View]) -> int:
    """Choose the number of heads. Any divisor of the leading axes is correct, but the model's own saves Transposes."""
    leading = [dim for dim, axis in zip(scores.dims, dense(scores.dims)) if axis not in scores.axes[1:]]
    candidates: list[Dim] = []
    if len(leading) == 2:
        candidates.append(leading[1])
    innermost_factors = []
    for view in matrices:
        source, (source_leading, *_) = find_source(context, view, through_scales=True).view
        # A projection holds all heads side by side in its last axis.
        for width in context.dims(source)[-1:]:
            count = exact_quotient(width, size_of(view.axes[2]))
            if isinstance(count, int) and count > 1:
                candidates.append(count * head_repeats(view.axes[0]))
        if len(source_leading) > 1:
            innermost_factors.append(source_leading[-1].size)
    for count in (*candidates, product(leading[1:]), *leading[-1:], *innermost_factors):
        if isinstance(count, int) and count > 1 and all(divided(view.axes[0], count) for view in matrices):
            return count
    return 1


def _fit_masks(
    context: RewriteContext, match: AttentionMatch, layouts: dict[ir.Value, ScoreLayout], heads: int
) -> bool:
    """Give `layouts` the batch of a mask, if that may be larger than the batch of the operands.

    Return True if only the number of scores proves that the masks fit.
    """
    weights = match.path[-1]
    layout = layouts[weights]
    dims = context.dims(weights)
    changes = [step.node for step in match.score_steps + match.weight_steps]
    if context.same_dims(dims, layout.dims):
        masked = [node.outputs[0] for node in changes if node.op_type != "Concat"]
        return not all(context.same_dims(value, layouts[value].dims) for value in masked)

    # Only the batch may grow, and only if it is the first axis wherever a mask applies.
    values = [weights, *(node.outputs[0] for node in changes)]
    dim_pairs = list(zip(layout.dims, dims))
    split = divided(layout.axes[0], heads)
    if split is None or split[0] != dense(layout.dims)[0] or any(layouts[value] != layout for value in values):
        context.require_equal(LARGER_MASK, *dim_pairs)
    context.require_equal(LARGER_MASK, *dim_pairs[1:])
    assert split is not None
    leading = joined([dense(dims)[0], split[1]])
    for value in values:
        layouts[value] = ScoreLayout(dims, (leading, *layout.axes[1:]))
    return False


def _score_ops(context: RewriteContext, steps: list[PathStep], layouts: dict[ir.Value, ScoreLayout]) -> list[ScoreOp]:
    """Describe each step, but for the Tanh of a soft cap."""
    ops = []
    for step in steps:
        if step.node.op_type != "Tanh":
            ops.append(_score_op(context, step, layouts[step.node.outputs[0]]))
    return ops


def _score_op(context: RewriteContext, step: PathStep, layout: ScoreLayout) -> ScoreOp:
    node, port = step
    op_type = node.op_type
    if len(node.inputs) != 2:
        if op_type == "Max":
            raise Declined(CLIPPED)
        if op_type == "Sum":
            raise Declined("the scores are one of several addends of a Sum")
    other = operand(node, 0 if op_type == "Where" else 1 - port)
    if context[other].shape is None:
        raise Declined("the rank of a mask is unknown")
    if op_type == "Where":
        fill = step.fill(context)
        if fill is None:
            raise Declined("masked scores are not filled with a constant")
        return ScoreOp(op_type, other, layout, fill=fill, fills_if=port == 2)
    if op_type in ("Mul", "Div"):
        return ScoreOp(op_type, other, layout, constant_multiplier(context, other, divides=op_type == "Div"))
    return ScoreOp("Add" if op_type == "Sum" else op_type, other, layout)


def _soft_cap(match: AttentionMatch, ops: list[ScoreOp]) -> float | None:
    """Return the `cap` of `cap * Tanh(scores / cap)`, which must come before every mask."""
    op_types = [step.node.op_type for step in match.score_steps]
    if "Tanh" not in op_types:
        return None
    position = op_types.index("Tanh")
    follows_mask = not all(op.multiplier for op in ops[:position])
    if op_types.count("Tanh") > 1 or follows_mask or any(op.scales_by_tensor for op in ops):
        raise Declined(CLIPPED)
    return total_multiplier(ops[position:])


def _working_type(context: RewriteContext, match: AttentionMatch, ops: list[ScoreOp]) -> DataType:
    """Return the type for the fused operator. A wider Softmax does not count, as the kernels widen it themselves."""
    dtypes = [context[value].dtype for value in match.path]
    if not {DataType.FLOAT, DataType.FLOAT16}.issuperset(dtypes):
        raise Declined("the fused operators take only float32 and float16")
    used = {dtypes[0], dtypes[-1]}
    if DataType.FLOAT16 in dtypes and DataType.FLOAT16 not in used:
        raise Declined("the scores are rounded to a narrower type")
    for step in match.score_steps:
        used.add(context[step.node.outputs[0]].dtype)
    if DataType.FLOAT in used:
        return DataType.FLOAT

    # If the bias is computed from a mask, float16 would round it where ONNX Runtime does not.
    follows_mask = False
    for op in ops:
        if op.is_additive and may_exceed_float16(context, op.value):
            return DataType.FLOAT
        if follows_mask and (op.is_additive or op.multiplier):
            return DataType.FLOAT
        if op.is_additive or op.is_where:
            follows_mask = True
    return DataType.FLOAT16

"""The bias in the form that a kernel wants."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from symdims._rewriter.plan import Operand, new
from symdims._rewriter.plan_builder import PlanBuilder
from symdims._rewriter.views import broadcast_layout, divided, is_repeated, size_of
from symdims.fusions._attention.block import Block
from symdims.fusions._attention.bounds import ABSORBING
from symdims.fusions._attention.masks import Masks, scalar

_OVERFLOWING = -2e38  # a kernel may multiply the scores by log2(e)


def for_multi_head(builder: PlanBuilder, block: Block, masks: Masks) -> Operand | None:
    """The bias in a form that every MultiHeadAttention kernel of the target computes rightly."""
    bias, target = masks.bias, builder.context.target
    if (
        bias is not None
        and not target.lowest_bias
        and block.dtype == ir.DataType.FLOAT
        and masks.bounds.low < _OVERFLOWING
    ):
        # Halve what lies below ABSORBING. A floor would lose the order within a masked row, and -inf.
        halved = builder.broadcast(
            "Add", builder.broadcast("Mul", bias, scalar(block, 0.5)), scalar(block, ABSORBING / 2)
        )
        # The web's WebGPU backend has no Max.
        bias = builder.broadcast("Where", builder.broadcast("Greater", halved, bias), halved, bias)
    if (bias := with_sink(builder, block, bias, masks.sink)) is None:
        return None
    has_batch = builder.dims(bias)[0] != 1 or not target.bias_without_batch
    has_heads = has_batch and builder.context.opset not in target.bias_without_heads
    return spread(builder, block, bias, block.group, has_batch, has_heads)


def with_sink(builder: PlanBuilder, block: Block, bias: Operand | None, sink: Operand | None) -> Operand | None:
    """The sink as the bias of one more key."""
    if sink is None:
        return bias
    bias = np.zeros((1, 1, 1, 1), block.dtype.numpy()) if bias is None else bias
    leading = [a if b == 1 else b for a, b in zip(builder.dims(bias)[:3], builder.dims(sink))]
    keys = size_of(block.key.axes[2])
    parts = builder.expand(bias, [*leading, keys]), builder.expand(sink, [*leading, 1])
    return new("Concat", *parts, axis=3, dims=(*leading, keys + 1))


def spread(
    builder: PlanBuilder, block: Block, bias: Operand, group: int, full_batch: bool = False, full_heads: bool = False
) -> Operand:
    """`bias` as the kernels want it: with all queries and keys, and each `group` of heads among the queries."""
    batch, heads, queries, keys = broadcast_layout(builder.dims(bias), block.score_dims)
    split = divided(heads, group)
    assert split is not None
    leading = [
        axis if is_full or not is_repeated(axis) else ()
        for axis, is_full in ((batch, full_batch), (split[0], full_heads))
    ]
    return builder.arranged(bias, (*leading, split[1] + queries, keys))


def lifted(builder: PlanBuilder, block: Block, masks: Masks) -> Operand | None:
    """The bias for the standard operator, which gives zeros for a row that is nowhere above the lowest number.

    Such a row is moved up. One of -inf alone turns into NaN, as it does in a Softmax.
    """
    lowest = float(np.finfo(block.dtype.numpy()).min)
    if masks.bias is None or masks.bounds.low > lowest:
        return masks.bias
    peak = builder.reduce_max(masks.bias)
    shift = builder.broadcast("Mul", peak, scalar(block, 0.5))  # the row must go on absorbing its scores
    is_above = builder.broadcast("Greater", peak, scalar(block, lowest))
    return builder.broadcast("Sub", masks.bias, builder.broadcast("Where", is_above, scalar(block, 0), shift))

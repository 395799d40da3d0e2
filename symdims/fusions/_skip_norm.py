"""A residual Add followed by a normalization, as one operator."""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from symdims._algebra.expr import Dim
from symdims._graph.walks import is_used
from symdims._ort.skip_norms import is_quantized
from symdims._ort.targets import SKIP_LAYER_NORM, SKIP_RMS_NORM
from symdims._rewriter.context import RewriteContext, on, operand, optional_operand, producer, sole_user
from symdims._rewriter.plan import Declined, Plan, new
from symdims._rewriter.plan_builder import EXPAND_OPSET
from symdims.fusions._matching import without_bias
from symdims.fusions._norm import trimmed
from symdims.fusions._norm_spellings import DEFAULT_EPSILON

SUM_OUTPUT = 3


class Addends(NamedTuple):
    full: ir.Value  # has the shape of the sum
    skip: ir.Value
    bias: ir.Value | None


def _fuse(context: RewriteContext) -> Plan | None:
    norm, is_centered = context.node, context.node.op_type == "LayerNormalization"
    op, add = context.allowed(SKIP_LAYER_NORM if is_centered else SKIP_RMS_NORM), producer(norm.inputs[0], "Add", "Sum")
    if op is None or add is None or add.graph is not norm.graph or len(add.inputs) != 2:
        return None
    residual, bias = _residual(context, add)
    if residual is None:
        return None
    addends, total = _addends(context, residual, bias, _check_norm(context)), add.outputs[0]
    weights = [norm.inputs[1], optional_operand(norm, 2)] if is_centered else [norm.inputs[1]]
    # Other readers of the sum may come before the norm, so the fused node can serve them only from the Add's place.
    # A computed weight may not exist there yet; then the Add stays for them.
    gives_sum = sole_user(total) is not norm and not any(weight and weight.producer() for weight in weights)
    is_taken = context.target.broadcast_skip or context.same_dims(addends.skip, addends.full)
    if not is_taken and context.opset < EXPAND_OPSET:
        raise Declined("an addend is broadcast, and the opset has no Expand")
    fused = new(
        op,
        addends.full,
        addends.skip if is_taken else new("Expand", addends.skip, new("Shape", addends.full)),
        *(weight and trimmed(context, weight, [-1]) for weight in weights),
        addends.bias,
        outputs=SUM_OUTPUT + 1 if gives_sum else 1,
        epsilon=norm.attributes.get_float("epsilon", DEFAULT_EPSILON),
    )
    sums = {total: fused.outputs[SUM_OUTPUT]} if gives_sum else {}
    return Plan({**sums, norm.outputs[0]: fused}, fused=fused)


def _residual(context: RewriteContext, add: ir.Node) -> tuple[ir.Node | None, ir.Value | None]:
    """The Add of the two streams, and a bias that is added after it. A bias alone is no residual."""
    if (biased := without_bias(context, add.outputs[0])) is None:
        return add, None
    inner, bias = biased
    residual = producer(inner, "Add")
    if sole_user(inner) is not add or without_bias(context, inner):
        return None, None
    return residual, bias


def _check_norm(context: RewriteContext) -> tuple[Dim, ...]:
    """The dims of the sum, if the kernel can do what the norm does."""
    norm = context.node
    total, *weights = [value for value in norm.inputs if value is not None]
    for value in (total, *weights):
        context.require_float(value)
    if context[total].dtype is ir.DataType.FLOAT16 and not context.target.half_skip_norm:
        raise Declined("some GPU kernels of a skip norm overflow in float16")
    if any(context[weight].dtype != context[total].dtype for weight in weights):
        raise Declined("the scale has another element type than the input")
    dims = context.require_dims(total)
    if len(dims) not in (2, 3):
        raise Declined("the rank is not 2 or 3")
    if norm.attributes.get_int("axis", -1) not in (-1, len(dims) - 1):
        raise Declined("it normalizes more than the last axis")
    if any(map(is_used, norm.outputs[1:])):
        raise Declined("the mean or the deviation is used elsewhere")
    if is_quantized(norm):
        raise Declined("the result is quantized, which would magnify the kernel's rounding")
    for weight in weights:
        own = context.require_dims(weight)
        if not own or any(dim != 1 for dim in own[:-1]):
            raise Declined("the scale or the shift is not a vector")
        context.require_equal("the scale or the shift may be broadcast", (own[-1], dims[-1]))
    return dims


def _addends(context: RewriteContext, residual: ir.Node, bias: ir.Value | None, dims: tuple[Dim, ...]) -> Addends:
    """The kernel takes the result's shape from its first input, so that one must be the full-size addend."""
    full, skip = operand(residual, 0), operand(residual, 1)
    if not context.same_dims(full, dims) and context.same_dims(skip, dims):
        full, skip = skip, full
    full_dims, skip_dims = context.require_dims(full), context.require_dims(skip)
    if len(skip_dims) == 3 and context.table.equal(skip_dims[0], 1):
        skip_dims = skip_dims[1:]
    reason = "an addend may be broadcast"
    context.require_equal(reason, *zip(reversed(full_dims), reversed(skip_dims)))
    if len(full_dims) != len(dims) or len(skip_dims) < 2 or not context.same_dims(full, dims):
        raise Declined(reason)
    if bias is None and sole_user(full) is residual and (biased := without_bias(context, full)):
        full, bias = biased
    if bias is None and sole_user(skip) is residual and (biased := without_bias(context, skip)):
        skip, bias = biased
    return Addends(full, skip, bias)


fuse_skip_layer_norm = on("LayerNormalization")(_fuse)
fuse_skip_rms_norm = on("RMSNormalization", "SimplifiedLayerNormalization")(_fuse)

"""These rules fuse a residual Add with the norm that follows it, or take such an operator apart."""

from __future__ import annotations

import onnx_ir as ir

from symdims._algebra.expr import Dim
from symdims._graph.walks import is_used, op_name
from symdims._ort.skip_norms import SUM_BROADCASTS_OPSET, is_quantized
from symdims._ort.targets import SKIP_LAYER_NORM, SKIP_RMS_NORM
from symdims._rewriter.context import RewriteContext, on, operand, optional_operand, producer, sole_user
from symdims._rewriter.matching import ValuePair
from symdims._rewriter.plan import Declined, Operand, Plan, new
from symdims._rewriter.plan_builder import EXPAND_OPSET
from symdims.fusions._matching import without_bias
from symdims.fusions._norms.norm import norm_operator, squeeze_weight
from symdims.fusions._norms.patterns import DEFAULT_EPSILON

_SUM_OUTPUT = 3  # This output of a skip norm is the sum before it is normalized.
_DEFAULT_SKIP_EPSILON = 1e-12


def _fuse_skip_norm(context: RewriteContext) -> Plan | None:
    """Fuse `Norm(x + skip + bias, scale, shift)` into `SkipNorm(x, skip, scale, shift, bias)`."""
    norm = context.node
    weights = [norm.inputs[1]]
    if norm.op_type == "LayerNormalization":
        op = context.allowed(SKIP_LAYER_NORM)
        weights.append(optional_operand(norm, 2))
    else:
        op = context.allowed(SKIP_RMS_NORM)
    add = producer(norm.inputs[0], "Add", "Sum")
    if op is None or add is None or add.graph is not norm.graph or len(add.inputs) != 2:
        return None
    total = add.outputs[0]
    residual, bias = _match_residual(context, add)
    if residual is None:
        return None
    x, skip = _order_addends(context, residual, _check_norm(context))
    if bias is None:
        x, bias = _split_off_bias(context, x, residual)
    if bias is None:
        skip, bias = _split_off_bias(context, skip, residual)

    inputs: list[Operand | None] = [x, skip]
    if not context.target.broadcast_skip and not context.same_dims(skip, x):
        if context.opset < EXPAND_OPSET:
            raise Declined("an addend is broadcast, and the opset has no Expand")
        inputs[1] = new("Expand", skip, new("Shape", x))
    inputs += [squeeze_weight(context, weight, [-1]) for weight in weights]
    epsilon = norm.attributes.get_float("epsilon", DEFAULT_EPSILON)

    # Other readers of the sum may come before the norm, so the fused node can serve them only from
    # the Add's place. A computed weight may not exist there yet. Then the Add stays for them.
    if sole_user(total) is norm or any(weight and weight.producer() for weight in weights):
        fused = new(op, *inputs, bias, epsilon=epsilon)
        return Plan({norm.outputs[0]: fused}, fused=fused)
    fused = new(op, *inputs, bias, epsilon=epsilon, outputs=_SUM_OUTPUT + 1)
    return Plan({total: fused.outputs[_SUM_OUTPUT], norm.outputs[0]: fused}, fused=fused)


def _match_residual(context: RewriteContext, add: ir.Node) -> tuple[ir.Node | None, ir.Value | None]:
    """Return the node that computes `x + skip`, and the bias if one is added after it.

    The node is None if there is no residual, as in `x + bias`.
    """
    biased = without_bias(context, add.outputs[0])
    if biased is None:
        return add, None
    inner, bias = biased
    if sole_user(inner) is not add or without_bias(context, inner):
        return None, None
    return producer(inner, "Add"), bias


def _split_off_bias(context: RewriteContext, addend: ir.Value, residual: ir.Node) -> tuple[ir.Value, ir.Value | None]:
    """Return `(x, bias)` if `addend` is `x + bias` and only `residual` reads it, else `(addend, None)`."""
    biased = without_bias(context, addend)
    if biased and sole_user(addend) is residual:
        return biased
    return addend, None


def _check_norm(context: RewriteContext) -> tuple[Dim, ...]:
    """Decline unless the fused kernel can do what the norm does. Return the dims of the sum."""
    norm = context.node
    total, *weights = filter(None, norm.inputs)
    for value in (total, *weights):
        context.require_float(value)
    dtype = context[total].dtype
    if dtype is ir.DataType.FLOAT16 and not context.target.half_skip_norm:
        raise Declined("some GPU kernels of a skip norm overflow in float16")
    if any(context[weight].dtype != dtype for weight in weights):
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
        weight_dims = context.require_dims(weight)
        if not weight_dims or any(dim != 1 for dim in weight_dims[:-1]):
            raise Declined("the scale or the shift is not a vector")
        context.require_equal("the scale or the shift may be broadcast", (weight_dims[-1], dims[-1]))
    return dims


def _order_addends(context: RewriteContext, residual: ir.Node, dims: tuple[Dim, ...]) -> ValuePair:
    """Return the addends as `(x, skip)`, or decline if the kernel cannot broadcast them.

    The kernel takes the result's shape from `x`, and broadcasts `skip` only along the batch.
    """
    x, skip = operand(residual, 0), operand(residual, 1)
    if not context.same_dims(x, dims) and context.same_dims(skip, dims):
        x, skip = skip, x
    x_dims = context.require_dims(x)
    skip_dims = context.require_dims(skip)
    if len(skip_dims) == 3 and context.table.equal(skip_dims[0], 1):
        skip_dims = skip_dims[1:]
    reason = "an addend may be broadcast"
    context.require_equal(reason, *zip(reversed(x_dims), reversed(skip_dims)))
    if len(skip_dims) < 2 or not context.same_dims(x, dims):
        raise Declined(reason)
    return x, skip


def _split_skip_norm(context: RewriteContext) -> Plan | None:
    """Take apart a skip norm that the model came with, if the target avoids that operator.

    SkipNorm(x, skip, scale, shift, bias)  ->  Norm(Sum(x + bias, skip), scale, shift)
    """
    node = context.node
    centered = op_name(node) == SKIP_LAYER_NORM
    op = norm_operator(context, centered)
    if op is None or op_name(node) not in context.target.avoids:
        return None
    if context.opset < SUM_BROADCASTS_OPSET or is_quantized(node):
        return None
    if any(map(is_used, node.outputs[1:_SUM_OUTPUT])):
        return None
    x, skip, scale = operand(node, 0), operand(node, 1), operand(node, 2)
    if centered:
        shift, bias = optional_operand(node, 3), optional_operand(node, 4)
    else:
        shift, bias = None, optional_operand(node, 3)

    # The kernel ignores a surplus batch of the skip, but Sum would broadcast the result to it.
    dims, skip_dims = context[x].shape, context[skip].shape
    if dims is None or skip_dims is None or len(skip_dims) > len(dims):
        return None
    if context.unproved_broadcast(skip_dims, dims):
        return None

    biased = new("Add", x, bias) if bias else x
    total = new("Sum", biased, skip)
    epsilon = node.attributes.get_float("epsilon", _DEFAULT_SKIP_EPSILON)
    norm = new(op, total, scale, shift, axis=-1, epsilon=epsilon)
    replacements = {node.outputs[0]: norm}
    if len(node.outputs) > _SUM_OUTPUT:
        replacements[node.outputs[_SUM_OUTPUT]] = total
    return Plan(replacements, fused=norm)


fuse_skip_layer_norm = on("LayerNormalization")(_fuse_skip_norm)
fuse_skip_rms_norm = on("RMSNormalization", "SimplifiedLayerNormalization")(_fuse_skip_norm)
split_skip_layer_norm = on(SKIP_LAYER_NORM)(_split_skip_norm)
split_skip_rms_norm = on(SKIP_RMS_NORM)(_split_skip_norm)

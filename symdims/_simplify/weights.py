"""A scale and a shift for each channel go into the weights of the layer beside them."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from symdims._graph.walks import is_used
from symdims._ops.tensor import TRACKED_FLOATS
from symdims._rewriter.context import RewriteContext, on, operand, operands, optional_operand, producer, sole_user
from symdims._rewriter.plan import Operand, Plan, new
from symdims._simplify.evaluation import Array
from symdims._simplify.folding import MAX_INPUT_BYTES, freed, size_in_bytes
from symdims._simplify.matching import padded

_NORMS = ("BatchNormalization", "InstanceNormalization")
_LAYERS = ("Conv", "ConvTranspose", "Gemm", *_NORMS)  # each takes an input, a weight and a bias
_MAX_CANCELLATION = 2**12


class Affine(NamedTuple):
    """`x*scale + shift`, with vectors that have one element, or one for each position on axis 1."""

    x: ir.Value
    scale: Array
    shift: Array


@on("Add", "Sub", "Mul", "Div", "BatchNormalization", after=_LAYERS)
def absorb_into_layer_before(context: RewriteContext) -> Plan | None:
    inputs = operands(context.node)[: 1 if context.node.op_type in _NORMS else 2]
    for x in inputs:
        if (layer := producer(x, *_LAYERS)) and sole_user(x) and _is_plain_layer(context, layer):
            if (affine := _affine(context, context.node, x)) is not None:
                return _absorbed(context, layer, affine)
    return None


@on("Conv")
def absorb_scale_of_input(context: RewriteContext) -> Plan | None:
    """A shift cannot go the same way, since the padding would not be shifted."""
    conv, scaled = context.node, operand(context.node, 0)
    if (step := producer(scaled, "Mul", "Div")) is None or not sole_user(scaled) or not _is_plain_layer(context, conv):
        return None
    affine = next(filter(None, (_affine(context, step, x) for x in operands(step))), None)
    if affine is None or producer(affine.x, "DequantizeLinear") or not affine.scale.all():
        return None
    weight, groups = operand(conv, 1), conv.attributes.get_int("group", 1)
    added = size_in_bytes(context[weight]) - freed(context.editor, {conv, step}, [weight, *operands(step)])
    if not context.editor.budget.allows(added) or (kernel := _scaled(context, weight, affine.scale, 1, groups)) is None:
        return None
    result = new("Conv", affine.x, kernel, *conv.inputs[2:], **attributes_of(conv))
    return Plan({conv.outputs[0]: result}, growth=added)


@on("Add")
def make_gemm(context: RewriteContext) -> Plan | None:
    """Not for ONNX Runtime, which does so at load, and whose 4-bit quantizer passes over a Gemm."""
    if context.target.makes_gemm_at_load or context.result.dtype not in TRACKED_FLOATS:
        return None
    for x, bias in (operands(context.node), operands(context.node)[::-1]):
        if (product := producer(x, "MatMul")) and sole_user(x) and len(context[x].shape or ()) == 2:
            rows, matrix = operands(product)
            sizes = context[matrix].static or ()
            is_dense = len(sizes) == len(context[rows].shape or ()) == 2 and 0 not in sizes
            is_quantized = any(producer(each, "DequantizeLinear") for each in (rows, matrix))
            if is_dense and not is_quantized and context[bias].static in (sizes[1:], (1, sizes[1])):
                return context.replace(new("Gemm", rows, matrix, bias))
    return None


def _is_plain_layer(context: RewriteContext, layer: ir.Node) -> bool:
    """Behind a DequantizeLinear, ONNX Runtime may quantize the weights at load, and would round new ones otherwise."""
    x, weight = operand(layer, 0), operand(layer, 1)
    if context[x].dtype not in TRACKED_FLOATS or producer(x, "DequantizeLinear") or not _has_one_output(layer):
        return False
    is_usable = context[weight].dtype is context[x].dtype and 0 < size_in_bytes(context[weight]) <= MAX_INPUT_BYTES
    return is_usable and not context.editor.is_frozen(layer)


def _has_one_output(node: ir.Node) -> bool:
    """A BatchNormalization with more is in training mode."""
    return len(node.outputs) == 1 and is_used(node.outputs[0])


def _affine(context: RewriteContext, node: ir.Node, x: ir.Value) -> Affine | None:
    """What `node` does to `x`, if its other inputs are constant and leave the shape of `x` as it is."""
    dims, inputs = context[x].shape, operands(node)
    if dims is None or len(dims) < 2 or not isinstance(channels := dims[1], int) or inputs.count(x) > 1:
        return None
    others = [value for value in inputs if value is not x]
    if any(context.stored(value) is None for value in others) or not _has_one_output(node):
        return None
    is_norm, ones = node.op_type in _NORMS, (1,) * len(dims)
    forms = [(channels,)] if is_norm else [ones, (1, channels, *ones[2:])]
    if any(
        (context[value].dims if is_norm else padded(context[value].dims, len(dims))) not in forms for value in others
    ):
        return None
    vectors = [vector for value in others if (vector := _vector(context, value)) is not None]
    if len(vectors) != (4 if is_norm else 1):
        return None
    one, zero, is_first = np.ones(1), np.zeros(1), inputs[0] is x
    with np.errstate(all="ignore"):
        match node.op_type, vectors:
            case "BatchNormalization", [gain, offset, mean, variance]:
                scale = gain / np.sqrt(variance + node.attributes.get_float("epsilon", 1e-5))
                shift = offset - mean * scale
            case "Mul", [factor]:
                scale, shift = factor, zero
            case "Div", [divisor] if is_first:
                scale, shift = 1 / divisor, zero
            case "Add", [term]:
                scale, shift = one, term
            case "Sub", [term]:
                scale, shift = (one, -term) if is_first else (-one, term)
            case _:
                return None
    return Affine(x, scale, shift) if np.isfinite(scale).all() and np.isfinite(shift).all() else None


def _absorbed(context: RewriteContext, layer: ir.Node, affine: Affine) -> Plan | None:
    weight, bias, attributes = operand(layer, 1), optional_operand(layer, 2), attributes_of(layer)
    channels, dtype = context[affine.x].dims[1], context[weight].dtype
    assert isinstance(channels, int) and dtype is not None
    inputs: list[Operand | None] = [*layer.inputs[:2], bias, *layer.inputs[3:]]
    scales, shifts = bool((affine.scale != 1).any()), bias is not None or bool(affine.shift.any())
    replaced = {*operands(context.node), *[weight] * scales, *filter(None, [bias])}
    kept = [*inputs[3:], *[weight] * (not scales), inputs[0]]
    added = scales * size_in_bytes(context[weight]) + shifts * channels * dtype.bitwidth // 8
    added -= freed(context.editor, {layer, context.node}, [value for value in replaced if value not in kept])
    if not context.editor.budget.allows(added):
        return None
    if shifts:
        if bias is not None and padded(context[bias].static or (), 2) not in ((1, 1), (1, channels)):
            return None
        if (old := np.zeros(1) if bias is None else _vector(context, bias)) is None:
            return None
        with np.errstate(all="ignore"):
            old = old * attributes.pop("beta", 1.0) * affine.scale
            total = np.broadcast_to(old + affine.shift, [channels])
        # As in `x + 2**23 - 2**23`, which is there to round.
        if (abs(old) > _MAX_CANCELLATION * np.maximum(abs(total), 1)).any():
            return None
        inputs[2] = _stored_as(total, dtype)
    if scales:
        is_axis_one = layer.op_type == "ConvTranspose" or (layer.op_type == "Gemm" and not attributes.get("transB"))
        inputs[1] = _scaled(context, weight, affine.scale, int(is_axis_one), attributes.get("group", 1))
    if inputs[1] is None or (shifts and inputs[2] is None):
        return None
    return Plan({context.node.outputs[0]: new(layer.op_type, *inputs, **attributes)}, growth=added)


def _scaled(context: RewriteContext, weight: ir.Value, scale: Array, axis: int, groups: int) -> Operand | None:
    """`weight` times `scale` along `axis`. Axis 1 counts within a group, and the groups lie along axis 0."""
    stored = context.stored(weight)
    if stored is None or (array := context.editor.storage.read(stored)) is None or array.ndim <= axis:
        return None
    if groups < 1 or len(array) % groups or scale.size not in (1, array.shape[axis] * (groups if axis else 1)):
        return None
    grouped = array.reshape(groups, len(array) // groups, array.shape[1] if axis else 1, -1)
    form = (1,) if scale.size == 1 else (groups, 1, -1, 1) if axis else (groups, -1, 1, 1)
    with np.errstate(all="ignore"):
        factors = scale.reshape(form).astype(np.promote_types(array.dtype, np.float32))
        result = _stored_as((grouped * factors).reshape(array.shape), stored.dtype)
    return None if result is None else context.editor.storage.hold(result)


def _stored_as(array: Array, dtype: ir.DataType) -> Array | None:
    """None if it overflows, or if it would be rounded to float16."""
    with np.errstate(all="ignore"):
        result = np.ascontiguousarray(array, dtype.numpy())
    is_close = dtype is not ir.DataType.FLOAT16 or np.array_equal(result, array)
    return result if is_close and np.isfinite(result).all() else None


def _vector(context: RewriteContext, value: ir.Value) -> Array | None:
    stored = context.stored(value)
    array = None if stored is None else context.editor.storage.read(stored)
    return None if array is None else array.astype(float).ravel()


def attributes_of(node: ir.Node) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items() if attribute.value != ()}


RULES = [absorb_into_layer_before]
LAST_RULES = [absorb_scale_of_input, make_gemm]

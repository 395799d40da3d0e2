"""A layer absorbs the scale, shift or zero padding beside it into its weights or attributes."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from symdims._graph.quantized_groups import is_dequantized
from symdims._graph.walks import is_used
from symdims._ops.layout import permutation
from symdims._ops.tensor import TRACKED_FLOATS
from symdims._rewriter.context import (
    GraphFacts,
    RewriteContext,
    on,
    operand,
    operands,
    optional_operand,
    producer,
    sole_user,
)
from symdims._rewriter.plan import Operand, Plan, new
from symdims._simplify.evaluation import Array
from symdims._simplify.folding import MAX_INPUT_BYTES, freed_bytes, size_in_bytes
from symdims._simplify.matching import (
    are_positive,
    attributes_of,
    copy_node,
    known_rank,
    operand_orders,
    padded,
    stored_as,
)
from symdims._simplify.slices import pad_amounts

_NORMS = ("BatchNormalization", "InstanceNormalization")
_LAYERS = ("Conv", "ConvTranspose", "Gemm", *_NORMS)  # each takes an input, a weight and a bias
_AFFINE_OPS = ("Add", "Sub", "Mul", "Div", "BatchNormalization")
_MAX_CANCELLATION = 2**12
_MAX_INPUT_SHIFT = 2**10  # The mean of a pixel is less. A Conv of an input that is far from centred loses digits.


class Affine(NamedTuple):
    """This stands for `x*scale + shift`. Each vector has one element, or one for each channel."""

    scale: Array
    shift: Array


class _DenseLayer(NamedTuple):
    """This is a MatMul by a stored matrix, with the Add of its bias and a Transpose if they follow."""

    matmul: ir.Node
    add: ir.Node | None
    bias: Array | None
    perm: list[int] | None
    channel_axis: int  # The matrix's columns end up on this axis.


@on(*_AFFINE_OPS, after=_LAYERS)
def absorb_into_layer_before(context: RewriteContext) -> Plan | None:
    """Rewrite `Conv(x, w, b)*s + t -> Conv(x, w*s, b*s + t)`, and likewise for the other layers."""
    inputs = operands(context.node)
    if context.node.op_type in _NORMS:
        inputs = inputs[:1]
    for x in inputs:
        layer = producer(x, *_LAYERS)
        if layer and sole_user(x) and _is_plain_layer(context, layer):
            affine = _affine(context, context.node, x)
            if affine:
                return _absorb_affine(context, layer, affine)
    return None


@on(*_AFFINE_OPS, after=["MatMul", "Add", "Transpose"])
def absorb_into_matmul_before(context: RewriteContext) -> Plan | None:
    """Rewrite `(MatMul(x, w) + b)*s + t -> MatMul(x, w*s) + (b*s + t)`, also with a Transpose before the scale."""
    for value in operands(context.node):
        dense = _dense_layer(context, value)
        if dense is None:
            continue
        affine = _affine(context, context.node, value, dense.channel_axis)
        # The only shift behind a MatMul is its bias already.
        if affine and (dense.bias is not None or (affine.scale != 1).any()):
            return _absorb_into_dense(context, dense, affine)
    return None


def _dense_layer(facts: GraphFacts, value: ir.Value) -> _DenseLayer | None:
    """Match `Transpose(MatMul(x, w) + b)`, in which the Transpose and the bias may be missing."""
    rank = known_rank(facts[value])
    perm = None
    transpose = producer(value, "Transpose")
    if transpose and sole_user(value):
        perm = facts.decode(permutation, transpose)
        if perm:
            value = operand(transpose, 0)
    add = producer(value, "Add")
    if not rank or not sole_user(value):
        return None
    for result in operands(add) if add else [value]:
        matmul = producer(result, "MatMul")
        if not matmul or not sole_user(result) or known_rank(facts[result]) != rank:
            continue
        weight = operand(matmul, 1)
        if facts.stored(weight) is None or known_rank(facts[weight]) != 2 or not _is_plain_layer(facts, matmul):
            continue
        channel_axis = perm.index(rank - 1) if perm else rank - 1
        if not add:
            return _DenseLayer(matmul, None, None, perm, channel_axis)
        bias = _affine(facts, add, result, rank - 1)
        if bias:
            return _DenseLayer(matmul, add, bias.shift, perm, channel_axis)
    return None


def _absorb_into_dense(context: RewriteContext, dense: _DenseLayer, affine: Affine) -> Plan | None:
    """Replace the current node, which applies `affine` to the result of `dense`, by a new layer."""
    x, weight = operands(dense.matmul)
    dtype = context[weight].dtype
    assert dtype is not None
    channels = context[weight].dims[1]
    assert isinstance(channels, int)
    old_nodes = {dense.matmul, dense.add or dense.matmul, context.node}
    replaced = {*operands(context.node), *(operands(dense.add) if dense.add else ())}
    added = 0
    bias = None
    if dense.bias is not None or affine.shift.any():
        old_bias = np.zeros(1) if dense.bias is None else dense.bias
        bias = _new_bias(old_bias, affine, channels, dtype)
        if bias is None:
            return None
        added += bias.nbytes
    changes_weight = (affine.scale != 1).any()
    if changes_weight:
        added += size_in_bytes(context[weight])
        replaced.add(weight)
    added -= freed_bytes(context, old_nodes, replaced)
    context.require_budget(added)

    result: Operand = dense.matmul.outputs[0]
    if changes_weight:
        scaled = _scaled_weight(context, dense.matmul, affine.scale, axis=1)
        if scaled is None:
            return None
        result = new("MatMul", x, scaled)
    elif context.keeps_last_bit(context.node):  # The editor takes an Add for exact, but two become one here.
        return None
    if bias is not None:
        result = new("Add", result, bias)
    if dense.perm:
        result = new("Transpose", result, perm=dense.perm)
    return Plan({context.node.outputs[0]: result}, growth=added, may_flip_zero=True)


@on("Conv", after=_AFFINE_OPS)
def absorb_into_conv_behind(context: RewriteContext) -> Plan | None:
    """Rewrite `Conv(x*s + t, w, b) -> Conv(x, w*s, b + Conv(t, w))`. Padding is not shifted, so it rules out `t`."""
    conv = context.node
    scaled, weight = operand(conv, 0), operand(conv, 1)
    scaling = producer(scaled, *_AFFINE_OPS)
    if not scaling or not sole_user(scaled) or not _is_plain_layer(context, conv):
        return None
    for x in operands(scaling):
        affine = _affine(context, scaling, x)
        if affine:
            break
    if not affine or is_dequantized(x) or not affine.scale.all() or context[x].dtype is not context[scaled].dtype:
        return None
    replaced = operands(scaling)
    added = 0
    old_bias = optional_operand(conv, 2)
    bias: Operand | None = old_bias
    if affine.shift.any():
        bias = _bias_for_shifted_input(context, conv, affine.shift)
        if bias is None:
            return None
        added += bias.nbytes
        if old_bias:
            replaced.append(old_bias)
    changes_weight = (affine.scale != 1).any()
    if changes_weight:
        added += size_in_bytes(context[weight])
        replaced.append(weight)
    added -= freed_bytes(context, {conv, scaling}, replaced)
    context.require_budget(added)
    kernel: Operand | None = weight
    if changes_weight:
        kernel = _scaled_weight(context, conv, affine.scale, axis=1)
    if kernel is None:
        return None
    return Plan({conv.outputs[0]: new("Conv", x, kernel, bias, **attributes_of(conv))}, growth=added)


def _bias_for_shifted_input(facts: GraphFacts, conv: ir.Node, shift: Array) -> Array | None:
    """Return the Conv's bias plus what it makes of `shift`, if that is the same at every position."""
    is_padded = any(conv.attributes.get_ints("pads", ()))
    if conv.attributes.get_string("auto_pad", "NOTSET").startswith("SAME"):
        is_padded = set(facts[operand(conv, 1)].dims[2:]) != {1}
    if is_padded or abs(shift).max() > _MAX_INPUT_SHIFT:
        return None
    weight = _read(facts, operand(conv, 1))
    bias = optional_operand(conv, 2)
    old = _read(facts, bias) if bias else np.zeros(1)
    groups = conv.attributes.get_int("group", 1)
    if weight is None or old is None or weight.ndim < 3 or groups < 1 or len(weight) % groups:
        return None
    channels = groups * weight.shape[1]
    if shift.size not in (1, channels) or old.size not in (1, len(weight)):
        return None
    kernels = weight.reshape(groups, len(weight) // groups, weight.shape[1], -1)
    shifts = np.broadcast_to(shift, [channels]).reshape(groups, 1, -1)
    with np.errstate(all="ignore"):
        # The new Conv adds up these terms from its input, and the bias then cancels them.
        cancelled = (abs(kernels).sum(axis=3, dtype=float) * abs(shifts)).sum(axis=2)
        total = (kernels.sum(axis=3, dtype=float) * shifts).sum(axis=2).ravel() + old.ravel()
    if cancelled.max() > _MAX_INPUT_SHIFT:
        return None
    return stored_as(total, ir.DataType.from_numpy(weight.dtype))


@on("Add")
def make_gemm(context: RewriteContext) -> Plan | None:
    """Rewrite `Add(MatMul(x, w), b) -> Gemm(x, w, b)` for matrices."""
    # ONNX Runtime does this itself at load, and its 4-bit quantizer passes over a Gemm.
    if context.target.makes_gemm_at_load or context.result.dtype not in TRACKED_FLOATS:
        return None
    for result, bias in operand_orders(context.node):
        matmul = producer(result, "MatMul")
        if not matmul or not sole_user(result) or known_rank(context[result]) != 2:
            continue
        x, weight = operands(matmul)
        sizes = context[weight].static or ()
        if len(sizes) != 2 or 0 in sizes or known_rank(context[x]) != 2:
            continue
        if is_dequantized(x) or is_dequantized(weight):
            continue
        if context[bias].static in (sizes[1:], (1, sizes[1])):
            return context.replace(new("Gemm", x, weight, bias))
    return None


def _is_plain_layer(facts: GraphFacts, layer: ir.Node) -> bool:
    """Return whether the layer may get new weights."""
    x = operand(layer, 0)
    weight = facts[operand(layer, 1)]
    # Behind a DequantizeLinear, ONNX Runtime may quantize the weights at load.
    # It would round new ones in another way.
    if weight.dtype not in TRACKED_FLOATS or weight.dtype is not facts[x].dtype or is_dequantized(x):
        return False
    is_affordable = 0 < size_in_bytes(weight) <= MAX_INPUT_BYTES
    return is_affordable and _has_one_output(layer) and not facts.is_frozen(layer)


def _has_one_output(node: ir.Node) -> bool:
    # A BatchNormalization with more outputs is in training mode.
    return len(node.outputs) == 1 and is_used(node.outputs[0])


def _affine(facts: GraphFacts, node: ir.Node, x: ir.Value, axis: int = 1) -> Affine | None:
    """Return what `node` does to `x`, if its other inputs are constants for each channel along `axis`."""
    dims = facts[x].shape or ()
    others = operands(node)
    if len(dims) <= axis or not isinstance(dims[axis], int) or others.count(x) > 1:
        return None
    if node.op_type in _NORMS and (axis != 1 or x is not others[0]):
        return None
    others.remove(x)
    if any(facts.stored(value) is None for value in others) or not _has_one_output(node):
        return None
    ones = (1,) * len(dims)
    vectors = []
    for value in others:
        own = facts[value].dims
        if node.op_type in _NORMS:
            is_per_channel = own == dims[1:2]
        else:
            is_per_channel = padded(own, len(dims)) in (ones, (*ones[:axis], dims[axis], *ones[axis + 1 :]))
        vector = _read(facts, value) if is_per_channel else None
        if vector is None:
            return None
        vectors.append(vector.astype(float).ravel())
    scale, shift = np.ones(1), np.zeros(1)
    is_first = node.inputs[0] is x
    with np.errstate(all="ignore"):
        match node.op_type, vectors:
            case "BatchNormalization", [gain, offset, mean, variance]:
                epsilon = np.float32(node.attributes.get_float("epsilon", 1e-5))  # also for float64 data
                scale = gain / np.sqrt(variance + epsilon)
                shift = offset - mean * scale
            case "Mul", [factor]:
                scale = factor
            case "Div", [divisor] if is_first:
                scale = 1 / divisor
            case "Add", [term]:
                shift = term
            case "Sub", [term] if is_first:
                shift = -term
            case "Sub", [term]:
                scale, shift = -scale, term
            case _:
                return None
    if np.isfinite(scale).all() and np.isfinite(shift).all():
        return Affine(scale, shift)
    return None


def _absorb_affine(context: RewriteContext, layer: ir.Node, affine: Affine) -> Plan | None:
    """Replace the current node, which applies `affine` to the result of `layer`, by a new layer."""
    weight = operand(layer, 1)
    bias = optional_operand(layer, 2)
    channels = context[layer.outputs[0]].dims[1]
    dtype = context[weight].dtype
    assert isinstance(channels, int) and dtype is not None
    changes_weight = (affine.scale != 1).any()
    changes_bias = bias or affine.shift.any()

    # The model grows by the new constants, less the old ones that nothing else reads.
    added = 0
    replaced = set(operands(context.node))
    kept = {layer.inputs[0], *layer.inputs[3:]}
    if changes_weight:
        added += size_in_bytes(context[weight])
        replaced.add(weight)
    else:
        kept.add(weight)
    if changes_bias:
        added += channels * dtype.bitwidth // 8
    if bias:
        replaced.add(bias)
    added -= freed_bytes(context, {layer, context.node}, replaced - kept)
    context.require_budget(added)

    attributes = attributes_of(layer)
    new_weight: Operand | None = weight
    new_bias = None
    if changes_bias:
        old: Array | None = np.zeros(1)
        if bias:
            if padded(context[bias].static or (), 2) not in ((1, 1), (1, channels)):
                return None
            old = _read(context, bias)
        if old is None:
            return None
        new_bias = _new_bias(old.astype(float).ravel() * attributes.pop("beta", 1.0), affine, channels, dtype)
        if new_bias is None:
            return None
    if changes_weight:
        channel_axis = 0
        if layer.op_type == "ConvTranspose" or (layer.op_type == "Gemm" and not attributes.get("transB")):
            channel_axis = 1
        new_weight = _scaled_weight(context, layer, affine.scale, channel_axis)
    if new_weight is None:
        return None
    result = new(layer.op_type, layer.inputs[0], new_weight, new_bias, *layer.inputs[3:], **attributes)
    return Plan({context.node.outputs[0]: result}, growth=added)


def _new_bias(old: Array, affine: Affine, channels: int, dtype: ir.DataType) -> Array | None:
    """Return `old*scale + shift` for each channel."""
    with np.errstate(all="ignore"):
        scaled = old * affine.scale
        total = np.broadcast_to(scaled + affine.shift, [channels])
    # Terms that cancel, as in `x + 2**23 - 2**23`, are there to round.
    if (abs(scaled) > _MAX_CANCELLATION * np.maximum(abs(total), 1)).any():
        return None
    return stored_as(total.copy(), dtype)


def _scaled_weight(facts: GraphFacts, layer: ir.Node, scale: Array, axis: int) -> Operand | None:
    """Return the layer's weight times `scale` along `axis`.

    The groups of a convolution lie along axis 0, and axis 1 counts within a group.
    """
    array = _read(facts, operand(layer, 1))
    groups = layer.attributes.get_int("group", 1)
    if array is None or array.ndim <= axis or groups < 1 or len(array) % groups:
        return None
    rows = len(array) // groups
    if axis == 0:
        columns = 1
        scale_dims = [groups, rows, 1, 1]
    else:
        columns = array.shape[1]
        scale_dims = [groups, 1, columns, 1]
    if scale.size == 1:
        scale_dims = [1]
    if scale.size != np.prod(scale_dims):
        return None
    with np.errstate(all="ignore"):
        factors = scale.reshape(scale_dims).astype(np.promote_types(array.dtype, np.float32))
        scaled = array.reshape(groups, rows, columns, -1) * factors
    result = stored_as(scaled.reshape(array.shape), ir.DataType.from_numpy(array.dtype))
    if result is None:
        return None
    return facts.storage.hold(result)


def _read(facts: GraphFacts, value: ir.Value) -> Array | None:
    """Return the contents of `value` if the model stores them, however large they are."""
    stored = facts.stored(value)
    if stored is None:
        return None
    return facts.storage.read(stored)


@on("Conv", "ConvTranspose", "AveragePool")
def absorb_pad(context: RewriteContext) -> Plan | None:
    """Rewrite `Conv(Pad(x, p), pads=q) -> Conv(x, pads=p + q)`, and likewise for the other two."""
    node = context.node
    found = _zero_padding(context, operand(node, 0))
    if not found:
        return None
    x, before, after = found
    attributes = attributes_of(node)
    if len(before) < 3 or any(before[:2] + after[:2]):  # only spatial axes can be padded
        return None
    if attributes.pop("auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        return None
    amounts = before[2:] + after[2:]
    own = attributes.get("pads", [0] * len(amounts))
    if len(own) != len(amounts) or ("auto_pad" in node.attributes and any(own)):
        return None
    # Unlike a Conv, the other two refuse an empty image.
    if node.op_type != "Conv" and not are_positive(context, context.dims(x)[2:]):
        return None
    pads = np.add(own, amounts).tolist()
    if node.op_type == "ConvTranspose":
        # Its own pads are cut off the result, to which each input position adds a stride.
        strides = [*attributes.get("strides", [1] * (len(own) // 2))] * 2
        pads = [mine - amount * stride for mine, amount, stride in zip(own, amounts, strides)]
        if len(pads) != len(own) or min(pads) < 0 or "output_shape" in attributes:
            return None
    elif node.op_type == "AveragePool":
        if attributes.get("ceil_mode") or (any(own) and not attributes.get("count_include_pad")):
            return None
        if set(attributes.get("dilations", [1])) != {1}:
            return None
        kernel = [*attributes.get("kernel_shape", [0])]
        if any(pad >= size for pad, size in zip(pads, kernel * 2)):
            return None
        attributes["count_include_pad"] = 1
    attributes["pads"] = pads
    return context.replace(new(node.op_type, x, *node.inputs[1:], **attributes))


@on("Gemm", "MatMul", after=["Pad"])
def drop_rows_that_meet_zeros(context: RewriteContext) -> Plan | None:
    """Rewrite `MatMul(Pad(x, p columns), w) -> MatMul(x, w[:-p])`."""
    node = context.node
    weight = operand(node, 1)
    found = _zero_padding(context, operand(node, 0))
    if not found or known_rank(context[weight]) != 2 or not sole_user(weight):
        return None
    x, before, after = found
    if (
        node.attributes.get_int("transA")
        or any(before[:-1] + after[:-1])
        or not are_positive(context, context.dims(x)[-1:])
    ):
        return None
    matrix = _read(context, weight)
    # Zero times infinity is NaN.
    if matrix is None or not np.isfinite(matrix).all():
        return None
    axis = 1 if node.attributes.get_int("transB") else 0
    kept = matrix.take(range(before[-1], matrix.shape[axis] - after[-1]), axis)
    return context.replace(copy_node(node, x, context.storage.hold(kept), *node.inputs[2:]))


def _zero_padding(context: RewriteContext, value: ir.Value) -> tuple[ir.Value, list[int], list[int]] | None:
    """Return `x` if `value` is `Pad(x)`, with the number of zeros before and after it on each axis."""
    pad = producer(value, "Pad")
    if not pad or pad.attributes.get_string("mode", "constant") != "constant" or context.is_frozen(pad):
        return None
    x = operand(pad, 0)
    fill = optional_operand(pad, 2)
    number = context[fill].fill if fill else pad.attributes.get_float("value", 0.0)
    # Without the Pad, the reader of a DequantizeLinear would become part of a quantized group.
    if number != 0 or is_dequantized(x):
        return None
    rank = known_rank(context[x])
    amounts = pad_amounts(context, pad)
    given_axes = optional_operand(pad, 3)
    axes = context[given_axes].ints if given_axes else range(rank)
    if not rank or not amounts or not axes or len(amounts) != 2 * len(axes) or min(amounts) < 0:
        return None
    before = [0] * rank
    after = [0] * rank
    for axis, first, last in zip(axes, amounts, amounts[len(axes) :]):
        before[axis % rank] = first
        after[axis % rank] = last
    return x, before, after


RULES = [absorb_into_layer_before, absorb_pad, drop_rows_that_meet_zeros]
LAST_RULES = [absorb_into_matmul_before, absorb_into_conv_behind, make_gemm]

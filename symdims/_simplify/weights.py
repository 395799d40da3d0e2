"""A layer absorbs the scale or shift beside it into its weights."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from symdims._graph.quantized_groups import is_dequantized
from symdims._graph.walks import is_used
from symdims._ops.layout import permutation
from symdims._ops.tensor import TRACKED_FLOATS
from symdims._rewriter.context import GraphFacts, RewriteContext, on, operand, operands, optional_operand, producer
from symdims._rewriter.matching import attributes_of, known_rank, operand_orders, padded, private_producer
from symdims._rewriter.plan import Operand, Plan, new
from symdims._simplify.evaluation import Array
from symdims._simplify.folding import MAX_INPUT_BYTES, freed_bytes, size_in_bytes
from symdims._simplify.matching import read_weight, stored_as

_NORMS = ("BatchNormalization", "InstanceNormalization")
_LAYERS = ("Conv", "ConvTranspose", "Gemm", *_NORMS)  # each takes an input, a weight and a bias
_AFFINE_OPS = ("Add", "Sub", "Mul", "Div", "BatchNormalization")
_MAX_CANCELLATION = 2**12
_MAX_INPUT_SHIFT = 2**10  # The mean of a pixel is less. A Conv of an input that is far from centred loses digits.


class Affine(NamedTuple):
    """This stands for `x*scale + shift`. Each vector has one element, or one for each channel."""

    scale: Array
    shift: Array

    @property
    def scales(self) -> bool:
        return bool((self.scale != 1).any())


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
    x = _scaled_operand(context, context.node)
    if x is None:
        return None
    layer = private_producer(x, *_LAYERS)
    if layer is None or not _is_plain_layer(context, layer):
        return None
    affine = _affine(context, context.node, x)
    return affine and _absorb_affine(context, layer, affine)


@on(*_AFFINE_OPS, after=["MatMul", "Add", "Transpose"])
def absorb_into_matmul_before(context: RewriteContext) -> Plan | None:
    """Rewrite `(MatMul(x, w) + b)*s + t -> MatMul(x, w*s) + (b*s + t)`, also with a Transpose before the scale."""
    node = context.node
    x = _scaled_operand(context, node)
    if x is None or (node.op_type == "Add" and producer(x, "MatMul")):  # Most nodes are such a bias.
        return None
    dense = _dense_layer(context, x)
    if dense is None:
        return None
    affine = _affine(context, node, x, dense.channel_axis)
    # The only shift behind a MatMul is its bias already.
    if affine is None or (dense.bias is None and not affine.scales):
        return None
    return _absorb_into_dense(context, dense, affine)


def _dense_layer(facts: GraphFacts, value: ir.Value) -> _DenseLayer | None:
    """Match `Transpose(MatMul(x, w) + b)`, in which the Transpose and the bias may be missing."""
    rank = known_rank(facts[value])
    perm = None
    transpose = private_producer(value, "Transpose")
    if transpose:
        perm = facts.decode(permutation, transpose)
        if perm:
            value = operand(transpose, 0)
    add = private_producer(value, "Add")
    result = _scaled_operand(facts, add) if add else value
    if result is None or not rank or known_rank(facts[result]) != rank:
        return None
    matmul = private_producer(result, "MatMul")
    if matmul is None:
        return None
    weight = operand(matmul, 1)
    if facts.stored(weight) is None or known_rank(facts[weight]) != 2 or not _is_plain_layer(facts, matmul):
        return None
    channel_axis = perm.index(rank - 1) if perm else rank - 1
    if add is None:
        return _DenseLayer(matmul, None, None, perm, channel_axis)
    bias = _affine(facts, add, result, rank - 1)
    return bias and _DenseLayer(matmul, add, bias.shift, perm, channel_axis)


def _absorb_into_dense(context: RewriteContext, dense: _DenseLayer, affine: Affine) -> Plan | None:
    """Replace the current node, which applies `affine` to the result of `dense`, by a new layer."""
    x, weight = operands(dense.matmul)
    dtype = context[weight].dtype
    assert dtype is not None
    channels = context[weight].dims[1]
    assert isinstance(channels, int)
    bias = None
    if dense.bias is not None or affine.shift.any():
        old_bias = np.zeros(1) if dense.bias is None else dense.bias
        bias = _new_bias(old_bias, affine, channels, dtype)
        if bias is None:
            return None
    growth = _require_room(context, dense.matmul, [dense.add, context.node], affine, bias)

    result: Operand = dense.matmul.outputs[0]
    if affine.scales:
        scaled = _scaled_weight(context, dense.matmul, affine, axis=1)
        if scaled is None:
            return None
        result = new("MatMul", x, scaled)
    elif context.keeps_last_bit(context.node):  # The editor takes an Add for exact, but two become one here.
        return None
    if bias is not None:
        result = new("Add", result, bias)
    if dense.perm:
        result = new("Transpose", result, perm=dense.perm)
    return Plan({context.node.outputs[0]: result}, growth=growth, may_flip_zero=True)


@on("Conv", after=_AFFINE_OPS)
def absorb_into_conv_behind(context: RewriteContext) -> Plan | None:
    """Rewrite `Conv(x*s + t, w, b) -> Conv(x, w*s, b + Conv(t, w))`. Padding is not shifted, so it rules out `t`."""
    conv = context.node
    scaled = operand(conv, 0)
    scaling = private_producer(scaled, *_AFFINE_OPS)
    x = scaling and _scaled_operand(context, scaling)
    if not scaling or not x or not _is_plain_layer(context, conv):
        return None
    affine = _affine(context, scaling, x)
    if not affine or is_dequantized(x) or not affine.scale.all() or context[x].dtype is not context[scaled].dtype:
        return None
    new_bias = None
    if affine.shift.any():
        new_bias = _bias_for_shifted_input(context, conv, affine.shift)
        if new_bias is None:
            return None
    growth = _require_room(context, conv, [scaling], affine, new_bias)
    bias = optional_operand(conv, 2) if new_bias is None else new_bias
    kernel = _scaled_weight(context, conv, affine, axis=1)
    if kernel is None:
        return None
    return Plan({conv.outputs[0]: new("Conv", x, kernel, bias, **attributes_of(conv))}, growth=growth)


def _bias_for_shifted_input(facts: GraphFacts, conv: ir.Node, shift: Array) -> Array | None:
    """Return the Conv's bias plus what it makes of `shift`, if that is the same at every position."""
    is_padded = any(conv.attributes.get_ints("pads", ()))
    if conv.attributes.get_string("auto_pad", "NOTSET").startswith("SAME"):
        is_padded = set(facts[operand(conv, 1)].dims[2:]) != {1}
    if is_padded or abs(shift).max() > _MAX_INPUT_SHIFT:
        return None
    weight = read_weight(facts, operand(conv, 1))
    bias = optional_operand(conv, 2)
    old = read_weight(facts, bias) if bias else np.zeros(1)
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
        matmul = private_producer(result, "MatMul")
        if not matmul or known_rank(context[result]) != 2:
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


def _scaled_operand(facts: GraphFacts, node: ir.Node) -> ir.Value | None:
    """Return the one input of a scale or shift that is computed, if the model stores all others."""
    computed = [value for value in operands(node) if facts.stored(value) is None]
    return computed[0] if len(computed) == 1 else None


def _affine(facts: GraphFacts, node: ir.Node, x: ir.Value, axis: int = 1) -> Affine | None:
    """Return what `node` does to `x`, its `_scaled_operand`, if that depends only on the channel along `axis`."""
    dims = facts[x].shape or ()
    others = operands(node)
    if len(dims) <= axis or not isinstance(dims[axis], int) or not _has_one_output(node):
        return None
    if node.op_type in _NORMS and (axis != 1 or x is not others[0]):
        return None
    others.remove(x)
    ones = (1,) * len(dims)
    vectors = []
    for value in others:
        own = facts[value].dims
        if node.op_type in _NORMS:
            is_per_channel = own == dims[1:2]
        else:
            is_per_channel = padded(own, len(dims)) in (ones, (*ones[:axis], dims[axis], *ones[axis + 1 :]))
        vector = read_weight(facts, value) if is_per_channel else None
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
    attributes = attributes_of(layer)
    new_bias = None
    if bias or affine.shift.any():
        old: Array | None = np.zeros(1)
        if bias:
            if padded(context[bias].static or (), 2) not in ((1, 1), (1, channels)):
                return None
            old = read_weight(context, bias)
        if old is None:
            return None
        new_bias = _new_bias(old.astype(float).ravel() * attributes.pop("beta", 1.0), affine, channels, dtype)
        if new_bias is None:
            return None
    growth = _require_room(context, layer, [context.node], affine, new_bias)
    channel_axis = 0
    if layer.op_type == "ConvTranspose" or (layer.op_type == "Gemm" and not attributes.get("transB")):
        channel_axis = 1
    new_weight = _scaled_weight(context, layer, affine, channel_axis)
    if new_weight is None:
        return None
    result = new(layer.op_type, layer.inputs[0], new_weight, new_bias, *layer.inputs[3:], **attributes)
    return Plan({context.node.outputs[0]: result}, growth=growth)


def _require_room(
    facts: GraphFacts, layer: ir.Node, absorbed: list[ir.Node | None], affine: Affine, new_bias: Array | None
) -> int:
    """Return the bytes of the layer's new constants, less the old ones that go. They must fit the budget."""
    nodes = [layer]
    replaced: set[ir.Value | None] = set()
    for node in filter(None, absorbed):
        nodes.append(node)
        replaced.update(node.inputs)
    growth = 0
    kept = list(layer.inputs)
    if new_bias is not None:
        growth += new_bias.nbytes
        replaced.update(kept[2:3])
        del kept[2:3]
    if affine.scales:
        growth += size_in_bytes(facts[operand(layer, 1)])
        replaced.add(kept.pop(1))
    growth -= freed_bytes(facts, nodes, filter(None, replaced.difference(kept)))
    facts.require_budget(growth)
    return growth


def _new_bias(old: Array, affine: Affine, channels: int, dtype: ir.DataType) -> Array | None:
    """Return `old*scale + shift` for each channel."""
    with np.errstate(all="ignore"):
        scaled = old * affine.scale
        total = np.broadcast_to(scaled + affine.shift, [channels])
    # Terms that cancel, as in `x + 2**23 - 2**23`, are there to round.
    if (abs(scaled) > _MAX_CANCELLATION * np.maximum(abs(total), 1)).any():
        return None
    return stored_as(total.copy(), dtype)


def _scaled_weight(facts: GraphFacts, layer: ir.Node, affine: Affine, axis: int) -> Operand | None:
    """Return the layer's weight times the scale along `axis`.

    The groups of a convolution lie along axis 0, and axis 1 counts within a group.
    """
    weight = operand(layer, 1)
    if not affine.scales:
        return weight
    scale = affine.scale
    array = read_weight(facts, weight)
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


LAST_RULES = [absorb_into_matmul_before, absorb_into_conv_behind, make_gemm]

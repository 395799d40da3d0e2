"""These rules give 1-D convolutions a height of 1, since ONNX Runtime's blocked CPU kernels take only 2-D ones.

A blocked kernel holds 16 channels (8 without AVX-512) side by side. The runtime copies a tensor into that layout
before such a kernel and back after it, unless the next node is blocked too. The 1-D kernel copies each window instead.
"""

from __future__ import annotations

from itertools import islice

import numpy as np
import onnx_ir as ir

from symdims._graph.quantized_groups import feeds_quantizer, in_quantized_group, is_dequantized
from symdims._graph.walks import given_inputs, reachable
from symdims._ops import RESHAPES
from symdims._ops.axis_maps import in_any_order
from symdims._ops.tensor import DataType
from symdims._rewriter.clone_node import cloned
from symdims._rewriter.context import GraphFacts, RewriteContext, on, operand, producer
from symdims._rewriter.matching import attributes_of, known_rank
from symdims._rewriter.plan import END, Declined, Operand, Plan, Planned, ints, new
from symdims._rewriter.plan_builder import PlanBuilder
from symdims._simplify.folding import MAX_INPUT_BYTES, freed_bytes, size_in_bytes
from symdims._simplify.matching import read_weight

_BLOCK = 16
_HEIGHT = 2  # This is the axis that is added to [batch, channels, length].
_WIDE = 32  # A blocked kernel is slow where its window overlaps the padding. With more taps, that outweighs its gain.
_PADS_AS_INPUT = 11  # the opset
_MAX_SEARCHED = 32  # We look for a Conv among so many nodes before a Squeeze.
_RESIDUALS = ("Add", "Sum")
# The runtime keeps a blocked tensor in that layout through these.
_STAY_BLOCKED = (*_RESIDUALS, "Relu", "Sigmoid", "Tanh", "Gelu", "com.microsoft.Gelu")


@on("Conv")
def add_height(context: RewriteContext) -> Plan | None:
    """Rewrite `Conv(x, w) -> Squeeze(Conv(Unsqueeze(x), Unsqueeze(w)))`, where the blocked kernel is faster."""
    conv = context.node
    if not _is_candidate(context) or not _blocked_kernel_wins(context):
        return None
    x: Operand = operand(conv, 0)
    attributes = attributes_of(conv)
    _, channels, taps = context[operand(conv, 1)].static or ()
    if taps > _WIDE and channels > 1:
        if attributes.get("auto_pad", "NOTSET") != "NOTSET" or context.opset < _PADS_AS_INPUT:
            return None
        # The Unsqueeze keeps this Pad from being absorbed again, by us and by the runtime.
        before, after = attributes.pop("pads", [0, 0])
        x = new("Pad", x, ints([0, 0, before, 0, 0, after]))

    for name in ("kernel_shape", "strides", "dilations"):
        if name in attributes:
            attributes[name] = [1, *attributes[name]]
    if "pads" in attributes:
        before, after = attributes["pads"]
        attributes["pads"] = [0, before, 0, after]
    image = new("Unsqueeze", x, axes=[_HEIGHT])
    weight = new("Unsqueeze", operand(conv, 1), axes=[_HEIGHT])
    result = new("Conv", image, weight, *conv.inputs[2:], **attributes)
    return context.replace(new("Squeeze", result, axes=[_HEIGHT]))


def _is_candidate(context: RewriteContext) -> bool:
    """Return whether the node is a 1-D layer of a kind that the target has blocked kernels for."""
    node = context.node
    if not context.target.blocked_convolutions:
        return False
    x, weight = operand(node, 0), operand(node, 1)
    if known_rank(context[x]) != 3 or known_rank(context[weight]) != 3 or context[weight].dtype is not DataType.FLOAT:
        return False
    if any(context.stored(value) is None for value in node.inputs[1:] if value):
        return False
    if is_dequantized(x) or feeds_quantizer(node.outputs[0]):
        return False
    return known_rank(context.result) == 3 and 0 < size_in_bytes(context[weight]) <= MAX_INPUT_BYTES


def _blocked_kernel_wins(context: RewriteContext) -> bool:
    """Return whether the channels fill whole blocks, and the blocked Conv copies no more than the 1-D one."""
    conv = context.node
    filters, channels, taps = context[operand(conv, 1)].static or ()
    groups = conv.attributes.get_int("group", 1)
    if channels == 1 and filters == groups:  # It is depthwise.
        return groups % _BLOCK == 0
    if channels % _BLOCK or filters % (groups * _BLOCK):
        return False

    # These count the elements that are copied for each position of the result.
    (stride,) = conv.attributes.get_ints("strides") or [1]
    windows = 0 if taps == stride == 1 else groups * channels * taps
    into_blocks = groups * channels * stride
    if _is_blocked(context, operand(conv, 0)):
        # No copy into blocks is needed, and the Conv before this one saves its copy out of them.
        return filters <= windows + into_blocks
    return into_blocks + filters <= windows


def _is_blocked(facts: GraphFacts, x: ir.Value) -> bool:
    """Return whether `x` is the result of a 2-D Conv, which the runtime still holds in blocks."""
    source = _before_squeeze(facts, x)
    for _ in range(_MAX_SEARCHED):
        node = producer(source, *_STAY_BLOCKED)
        if node is None:
            break
        source = node.inputs[0]
    return producer(source, "Conv") is not None


@on(after=["Squeeze"])
def keep_height(context: RewriteContext) -> Plan | None:
    """Rewrite `Add(Squeeze(Conv(x)), y) -> Squeeze(Add(Conv(x), Unsqueeze(y)))`, for any element-wise node.

    The runtime can then fuse it into the Conv, and the Squeeze cancels the Unsqueeze of the next Conv.
    """
    node = context.node
    if not context.target.blocked_convolutions:
        return None
    # An Identity only stays to name an output, and the second operand of a CastLike only names a type.
    if node.op_type in ("Identity", "CastLike"):
        return None
    if len(node.outputs) != 1 or known_rank(context.result) != 3:
        return None
    sources = [_before_squeeze(context, value) for value in node.inputs]
    if not any(source and _comes_from_conv(source) for source in sources):
        return None
    axis_map = context.axes()
    if axis_map is None or axis_map.spec.renumber is not in_any_order:
        return None
    if in_quantized_group(node, node.inputs) or feeds_quantizer(node.outputs[0]):
        return None

    inputs: list[Operand | None] = []
    for value, source in zip(node.inputs, sources):
        rank = known_rank(context[value]) if value else 0
        if source is not None:
            inputs.append(source)
        elif value is None or rank < 2:  # A scalar or a vector broadcasts as it is.
            inputs.append(value)
        elif context.stored(value) is not None or node.op_type in _RESIDUALS:
            inputs.append(new("Unsqueeze", value, axes=[rank - 1]))
        else:
            return None  # It would take one more node, and the runtime would fuse nothing.
    return context.replace(new("Squeeze", cloned(node, inputs, ()), axes=[_HEIGHT]))


def _before_squeeze(facts: GraphFacts, value: ir.Value | None) -> ir.Value | None:
    """Return the float32 `[batch, channels, 1, length]` that `value` is a Squeeze of, if there is one."""
    squeeze = producer(value, "Squeeze")
    if squeeze is None or known_rank(facts[squeeze.outputs[0]]) != 3:
        return None
    source = operand(squeeze, 0)
    batch, channels, length = facts.dims(squeeze.outputs[0])
    if facts[source].dtype is DataType.FLOAT and facts.same_dims(source, (batch, channels, 1, length)):
        return source
    return None


def _comes_from_conv(value: ir.Value) -> bool:
    """Return whether a Conv lies shortly before `value`, and no reshape between them."""

    def sources(node: ir.Node) -> list[ir.Node]:
        if node.op_type in RESHAPES:
            return []
        return list(node.predecessors())

    nodes = reachable(filter(None, [value.producer()]), sources)
    return any(node.op_type == "Conv" for node in islice(nodes, _MAX_SEARCHED))


@on("ConvTranspose")
def upsample_by_conv(context: RewriteContext) -> Plan | None:
    """Rewrite a 1-D ConvTranspose as a 2-D Conv with `stride` times the filters, whose results are interleaved.

    Position `q*stride + r` of the result is made of the taps `r`, `r + stride`, ... and the inputs `q`, `q - 1`, ...
    So each `r` is an ordinary convolution, and together they take as many multiply-adds as the original.
    """
    node = context.node
    if not _is_candidate(context):
        return None
    attributes = attributes_of(node)
    if attributes.get("auto_pad", "NOTSET") != "NOTSET" or "output_shape" in attributes:
        return None
    if attributes.get("group", 1) != 1 or list(attributes.get("dilations", [1])) != [1]:
        return None
    channels, filters, taps = context[operand(node, 1)].static or ()
    (stride,) = attributes.get("strides", [1])
    if taps % stride or taps // stride > _WIDE or channels % _BLOCK or filters * stride % _BLOCK:
        return None

    # The pads of a ConvTranspose are cut off its result. For each whole stride of them, the Conv pads less.
    cut_before, cut_after = attributes.get("pads", [0, 0])
    cut_after -= attributes.get("output_padding", [0])[0]
    if min(cut_before, cut_after) < 0 or max(cut_before, cut_after) >= taps:
        return None
    pad_before = taps // stride - 1 - cut_before // stride
    pad_after = taps // stride - 1 - cut_after // stride

    constants = given_inputs(node)[1:]
    growth = size_in_bytes(context[constants[0]]) - freed_bytes(context, [node], constants)
    growth += stride * sum(size_in_bytes(context[bias]) for bias in constants[1:])
    context.require_budget(growth)
    weights = _weights_by_phase(context, stride)
    if weights is None:
        return None

    x = operand(node, 0)
    batch, _, length = context.dims(x)
    count = length + pad_before + pad_after - taps // stride + 1
    image = new("Unsqueeze", x, axes=[_HEIGHT])
    phases = new("Conv", image, *weights, pads=[0, pad_before, 0, pad_after], dims=[batch, filters * stride, 1, count])
    result = _interleaved(context, phases, stride)
    if result is None:
        return None
    if cut_before % stride or cut_after % stride:
        end = -(cut_after % stride) or END
        result = new("Slice", result, starts=[cut_before % stride], ends=[end], axes=[2])
    return Plan({node.outputs[0]: result}, growth=growth)


def _weights_by_phase(context: RewriteContext, stride: int) -> list[Operand] | None:
    """Return the weight and the bias, if any, of the Conv that stands for the current ConvTranspose."""
    arrays = []
    for value in filter(None, context.node.inputs[1:]):
        array = read_weight(context, value)
        if array is None:
            return None
        arrays.append(array)
    weight, *biases = arrays
    channels, filters, _ = weight.shape
    by_phase = weight.reshape(channels, filters, -1, stride)[:, :, ::-1]
    kernel = by_phase.transpose(1, 3, 0, 2).reshape(filters * stride, channels, 1, -1)
    return [context.storage.hold(np.ascontiguousarray(kernel)), *(bias.repeat(stride) for bias in biases)]


def _interleaved(context: RewriteContext, phases: Planned, stride: int) -> Operand | None:
    """Turn `[batch, filters*stride, 1, count]` into `[batch, filters, count*stride]`."""
    builder = PlanBuilder(context, [operand(context.node, 0)], any_formula=True)
    batch, _, _, count = builder.dims(phases)
    filters = context.result.dims[1]
    try:
        rows = builder.reshape(phases, [batch, filters, stride, count])
        result = builder.reshape(builder.transposed(rows, [0, 1, 3, 2]), [batch, filters, count * stride])
    except Declined:
        return None
    if builder.assumptions:
        return None
    return result


RULES = [add_height, upsample_by_conv, keep_height]

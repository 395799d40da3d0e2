"""Spell out a node that an older opset lacks, or lacks for its element type, in simpler nodes.

An operator's function body in onnx serves where it computes what ONNX Runtime does. The bodies of the
norms do not: they take the variance as `mean(x*x) - mean(x)**2`, which loses every digit if the mean is large.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import TypeAlias

import numpy as np
import onnx

from symdims._graph.walks import given_inputs, op_name
from symdims._ops.attention import LAST_ATTENTION_KERNEL
from symdims._ops.tensor import INTEGER_RANGES, DataType
from symdims._rewriter.context import RewriteContext, operand, operands, optional_operand
from symdims._rewriter.matching import are_positive, attributes_of, copy_node
from symdims._rewriter.plan import Declined, Operand, ints, new
from symdims._rewriter.size_planner import sizes_of
from symdims._transforms.operands import cast, dims_of, dtype_of, number_like
from symdims._transforms.opset.attention import attention, rotary_embedding
from symdims._transforms.opset.einsum import einsum
from symdims._transforms.opset.function_bodies import function_body
from symdims._transforms.opset.grid_sample import grid_sample
from symdims._transforms.opset.schemas import schema_of, type_fault

Expansion: TypeAlias = Callable[[RewriteContext], "Sequence[Operand | None] | None"]

_GROUP_NORM_OPSET = 21  # The earlier GroupNormalization has other weights, and onnx has withdrawn it.
_CLIP_TYPES_OPSET = 12  # Before it, ONNX Runtime has no Clip for float64 either.
_SAME_BITS = ("CastLike", "GreaterOrEqual", "LessOrEqual", "Trilu", "CenterCropPad", "GatherND")


def expansion_of(context: RewriteContext, target: int) -> Sequence[Operand | None] | None:
    """Return the node's outputs in simpler nodes of the model's opset, if opset `target` cannot have it."""
    node = context.node
    op = op_name(node)
    if schema_of(node, context.opset) is None:
        return None
    if not _is_missing(context, target):
        if op in _FOR_OTHER_TYPES and _lacks_type(context, target):
            return _FOR_OTHER_TYPES[op](context)
        return None
    if op == "Attention" and (context.opset > LAST_ATTENTION_KERNEL or context.result.dtype is DataType.DOUBLE):
        results = function_body(context)  # ONNX Runtime has no kernel for it, and runs the body too.
    else:
        results = _FOR_MISSING.get(op, function_body)(context)
    if results is None:
        raise Declined("that opset lacks it, and symdims knows nothing equal there")
    if op not in _SAME_BITS and context.keeps_last_bit(node):
        raise Declined("it would have to be spelled out, but its result is rounded or compared, where a bit decides")
    return results


def _is_missing(context: RewriteContext, target: int) -> bool:
    """Return whether opset `target` lacks the operator, or has one of its name that means something else."""
    node = context.node
    if not onnx.defs.has(node.op_type, target):
        return True
    if node.op_type == "GroupNormalization":
        return target < _GROUP_NORM_OPSET
    if node.op_type == "Attention":  # ONNX Runtime changes how it treats a fully masked row.
        return target <= LAST_ATTENTION_KERNEL < context.opset
    return node.op_type == "GatherND" and target < 12 and node.attributes.get_int("batch_dims", 0) != 0


def _lacks_type(context: RewriteContext, target: int) -> bool:
    if context.node.op_type == "Clip" and target < _CLIP_TYPES_OPSET and context.result.dtype is DataType.DOUBLE:
        return True
    return type_fault(context.inferred, context.node, target) is not None


def _normalized(context: RewriteContext, x: Operand, axes: list[int], *, centers: bool) -> list[Operand]:
    """Return the normalized `x` in its own type, with its mean and the inverse of its deviation."""
    node = context.node
    dtype = dtype_of(context, operand(node, 0))
    stash = DataType(node.attributes.get_int("stash_type", DataType.FLOAT))
    # ONNX Runtime computes in at least float32, whatever `stash_type` says.
    precise = DataType.DOUBLE if dtype is DataType.DOUBLE else DataType.FLOAT
    x = cast(x, dtype, precise)
    mean = new("ReduceMean", x, axes=axes)
    if centers:
        x = new("Sub", x, mean)
    variance = new("ReduceMean", new("Mul", x, x), axes=axes)
    epsilon = np.array(np.float32(node.attributes.get_float("epsilon", 1e-5)), precise.numpy())
    deviation = new("Sqrt", new("Add", variance, epsilon))
    inverse = new("Reciprocal", deviation)
    return [cast(new("Div", x, deviation), precise, dtype), cast(mean, precise, stash), cast(inverse, precise, stash)]


def _layer_norm(context: RewriteContext) -> Sequence[Operand]:
    """LayerNormalization is `(x - mean) / Sqrt(variance + epsilon) * scale + bias`. RMSNormalization has no mean."""
    node = context.node
    x, scale, bias = operand(node, 0), operand(node, 1), optional_operand(node, 2)
    axis = node.attributes.get_int("axis", -1)
    if axis >= 0:
        axis -= len(dims_of(context, x))
    centers = node.op_type == "LayerNormalization"
    y, *statistics = _normalized(context, x, list(range(axis, 0)), centers=centers)
    y = new("Mul", cast(y, dtype_of(context, x), dtype_of(context, scale)), scale)
    if bias is not None:
        y = new("Add", y, bias)
    return [y, *statistics]


def _group_norm(context: RewriteContext) -> Sequence[Operand]:
    """Normalize `[batch, groups, rest]`. The weights are per channel from opset 21, and per group before."""
    x, scale, bias = operands(context.node)
    groups = context.node.attributes.get_int("num_groups", 1)
    grouped = new("Reshape", x, ints([0, groups, -1]))
    y, *_ = _normalized(context, grouped, [2], centers=True)

    def weighted(y: Operand, rank: int) -> Operand:
        along_axis_1 = ints([-1] + [1] * (rank - 2))
        return new("Add", new("Mul", y, new("Reshape", scale, along_axis_1)), new("Reshape", bias, along_axis_1))

    if context.opset < _GROUP_NORM_OPSET:
        return [new("Reshape", weighted(y, 3), new("Shape", x))]
    return [weighted(new("Reshape", y, new("Shape", x)), len(dims_of(context, x)))]


def _counted(x: Operand, axis: int) -> Operand:
    """Plan the positions along one axis of `x`."""
    return new("Range", ints(0), sizes_of(x, axis), ints(1))


def _trilu(context: RewriteContext) -> Sequence[Operand]:
    """Trilu is `Where(column - row < k, 0, x)` for the upper triangle, and likewise with `>` for the lower one."""
    node = context.node
    x = operand(node, 0)
    offset = new("Sub", _counted(x, -1), new("Unsqueeze", _counted(x, -2), axes=[1]))
    comparison = "Less" if node.attributes.get_int("upper", 1) else "Greater"
    is_cut = new(comparison, offset, optional_operand(node, 1) or ints(0))
    if dtype_of(context, x) is DataType.BOOL:  # ONNX Runtime has no Where for booleans.
        return [new("And", x, new("Not", is_cut))]
    return [new("Where", is_cut, number_like(context, x, 0), x)]


def _gather_nd(context: RewriteContext) -> Sequence[Operand]:
    """Rewrite a GatherND without `batch_dims`. Each batch axis becomes a further column of the indices."""
    data, indices = operands(context.node)
    rank = len(dims_of(context, indices))
    leading = new("Shape", new("Slice", indices, starts=[0], ends=[1], axes=[-1]))
    columns = []
    for axis in range(context.node.attributes.get_int("batch_dims", 0)):
        positions = new("Unsqueeze", _counted(indices, axis), axes=list(range(1, rank - axis)))
        columns.append(new("Expand", positions, leading))
    return [new("GatherND", data, new("Concat", *columns, indices, axis=-1))]


def _cast_like(context: RewriteContext) -> Sequence[Operand]:
    x, like = operands(context.node)
    return [new("Cast", x, to=int(dtype_of(context, like)), **attributes_of(context.node))]


def _extreme(op: str, a: Operand, b: Operand) -> Operand:
    """Plan the Max or Min of two integers."""
    return new("Where", new("Greater" if op == "Max" else "Less", a, b), a, b)


def _integer_extreme(context: RewriteContext) -> Sequence[Operand] | None:
    if context.result.dtype not in (DataType.INT32, DataType.INT64):
        return _through_int32(context)
    inputs: list[Operand] = [*operands(context.node)]
    return [reduce(lambda a, b: _extreme(context.node.op_type, a, b), inputs)]


def _clip(context: RewriteContext) -> Sequence[Operand]:
    """Clip is `Min(Max(x, low), high)`. Without a bound, it still makes an infinity finite."""
    node = context.node
    result: Operand = operand(node, 0)
    for position, op, default in ((1, "Max", np.finfo(float).min), (2, "Min", np.finfo(float).max)):
        bound = optional_operand(node, position)
        if bound is not None:
            result = new(op, result, bound)
        elif context.result.dtype is DataType.DOUBLE:
            result = new(op, result, np.array(default))
    return [result]


def _relu(context: RewriteContext) -> Sequence[Operand]:
    x = operand(context.node, 0)
    return [new("Max", x, number_like(context, x, 0))]


def _pow(context: RewriteContext) -> Sequence[Operand] | None:
    """Rewrite a Pow of two types. The exponent gets the type of the base, if that is a float which holds it exactly."""
    base, exponent = operands(context.node)
    dtype = dtype_of(context, base)
    numbers = context.array(exponent, np.inf)
    if numbers is None or dtype in INTEGER_RANGES:
        return None
    with np.errstate(over="ignore"):
        converted = numbers.astype(dtype.numpy())
    if converted.dtype == numbers.dtype or not np.array_equal(converted, numbers):
        return None
    return [new("Pow", base, converted)]


def _through_int32(context: RewriteContext) -> Sequence[Operand] | None:
    """Booleans and narrow integers are computed as int32. The Cast back wraps around as they would have."""
    node = context.node
    dtype = dtype_of(context, operand(node, 0))
    if dtype not in INTEGER_RANGES or dtype.bitwidth >= 32:
        return None
    if node.op_type.startswith("Reduce") and not are_positive(context, dims_of(context, operand(node, 0))):
        return None  # An empty reduction gives the extreme of its type.
    inputs: list[Operand | None] = [*node.inputs]
    for value in given_inputs(node):
        if context[value].dtype is dtype:
            inputs[inputs.index(value)] = cast(value, dtype, DataType.INT32)
    return [cast(copy_node(node, *inputs), DataType.INT32, dtype)]


_FOR_MISSING: dict[str, Expansion] = {
    "Attention": attention,
    "CastLike": _cast_like,
    "Einsum": einsum,
    "GatherND": _gather_nd,
    "GridSample": grid_sample,
    "GroupNormalization": _group_norm,
    "LayerNormalization": _layer_norm,
    "RMSNormalization": _layer_norm,
    "RotaryEmbedding": rotary_embedding,
    "Trilu": _trilu,
}
_FOR_OTHER_TYPES: dict[str, Expansion] = {
    "Clip": _clip,
    "Max": _integer_extreme,
    "Min": _integer_extreme,
    "Pow": _pow,
    "Relu": _relu,
    **dict.fromkeys(["Add", "Sub", "Mul", "Div", "Pad", "ReduceMax", "ReduceMin"], _through_int32),
}

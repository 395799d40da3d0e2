"""These rules fuse layer, RMS and group normalizations that are written out in arithmetic."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from symdims._ops import RESHAPES
from symdims._rewriter.context import RewriteContext, on
from symdims._rewriter.matching import are_positive, known_rank, next_node, operand_orders
from symdims._rewriter.permutations import inverse_perm, transposed
from symdims._rewriter.plan import Declined, Operand, Plan, new
from symdims.fusions._matching import numpy_dtype
from symdims.fusions._norms.patterns import CHANNEL_NORMS, Normalization, match_normalization

# In every arithmetic form of a norm, one of these computes an input of the last node.
_BEFORE_LAST_NODE = ("Div", "Mul", "Pow", "Reciprocal", "Sqrt")
_MAX_INSTANCE_NORM_RANK = 5  # TensorRT takes no higher rank.


@on("Div", "Mul", "Add", *CHANNEL_NORMS, after=[*_BEFORE_LAST_NODE, *RESHAPES])
def fuse_layer_norm(context: RewriteContext) -> Plan | None:
    """Fuse `(x - mean(x)) / sqrt(variance(x) + epsilon) * scale + shift` into LayerNormalization."""
    return _fuse_norm(context, centered=True)


@on("Div", "Mul", after=_BEFORE_LAST_NODE)
def fuse_rms_norm(context: RewriteContext) -> Plan | None:
    """Fuse `x / sqrt(mean(x*x) + epsilon) * scale` into RMSNormalization."""
    return _fuse_norm(context, centered=False)


@on("Div", "Mul", "Add", after=_BEFORE_LAST_NODE)
def fuse_group_norm(context: RewriteContext) -> Plan | None:
    """Fuse a group or instance norm with the channels last, as Keras and Flax write it.

    (x - mean(x)) / sqrt(variance(x) + epsilon), over all axes but the batch and the groups
        ->  Transpose(InstanceNormalization(Transpose(x)))
    """
    norm = match_normalization(context)
    if norm is None:
        return None
    axis = _group_axis(context, norm)
    if axis is None:
        return None
    context.require_float(norm.x)
    groups = context.dims(norm.x)[axis]
    if not isinstance(groups, int) or groups < 1:
        raise Declined("the number of groups is not fixed")
    _require_nonempty(context, norm)  # ONNX Runtime would crash.

    perm = [0, axis, *norm.axes]
    ones = np.ones(groups, numpy_dtype(context, norm.x))
    fused = new("InstanceNormalization", transposed(norm.x, perm), ones, np.zeros_like(ones), epsilon=norm.epsilon)
    result = transposed(fused, inverse_perm(perm))
    # The operator has one weight for each group, but a group norm has one for each channel.
    if norm.scale:
        result = new("Mul", result, norm.scale)
    if norm.shift:
        result = new("Add", result, norm.shift)
    return Plan({norm.result: result}, fused=fused)


def norm_operator(context: RewriteContext, centered: bool) -> str | None:
    """Return the target's operator for a layer norm (`centered`) or an RMS norm, if it has one."""
    if centered:
        return context.allowed("LayerNormalization")
    return context.allowed("RMSNormalization", "SimplifiedLayerNormalization")


def squeeze_weight(context: RewriteContext, weight: ir.Value | None, kept: Sequence[int]) -> Operand | None:
    """Remove all axes of `weight` but the `kept` ones, which are negative. The others have size 1."""
    if weight is None:
        return None
    rank = context[weight].rank
    axes = [axis for axis in range(rank) if axis - rank not in kept]
    return new("Squeeze", weight, axes=axes) if axes else weight


def _fuse_norm(context: RewriteContext, centered: bool) -> Plan | None:
    op = norm_operator(context, centered)
    if op is None:
        return None
    norm = match_normalization(context)
    if norm is None or norm.centered != centered or _group_axis(context, norm):
        return None
    context.require_float(norm.x)
    dims = context.require_dims(norm.x)
    _require_nonempty(context, norm)
    for weight in (norm.scale, norm.shift):
        if weight and not _is_weight(context, weight, norm):
            raise Declined("the scale or the shift does not match the normalized axes")
    _absorb_following_nodes(context, norm)

    axes = norm.axes
    negative_axes = [axis - len(dims) for axis in axes]
    scale = squeeze_weight(context, norm.scale, negative_axes)
    shift = squeeze_weight(context, norm.shift, negative_axes)
    if scale is None:
        sizes = [dim for axis, dim in enumerate(dims) if axis in axes and isinstance(dim, int)]
        if len(sizes) < len(axes):
            raise Declined("there is no scale, and the normalized size is not a number")
        scale = np.ones(sizes, numpy_dtype(context, norm.x))
    # The operator normalizes the trailing axes.
    perm = [*_other_axes(context, norm), *axes]
    fused = new(op, transposed(norm.x, perm), scale, shift, axis=-len(axes), epsilon=norm.epsilon)
    return Plan({norm.result: transposed(fused, inverse_perm(perm))}, fused=fused)


def _other_axes(context: RewriteContext, norm: Normalization) -> list[int]:
    """Return the axes that are not normalized."""
    return [axis for axis in range(known_rank(context[norm.x])) if axis not in norm.axes]


def _group_axis(context: RewriteContext, norm: Normalization) -> int | None:
    """Return the axis of the groups, which is at least 2, or None if a layer norm serves better."""
    dims = context[norm.x].shape or ()
    others = _other_axes(context, norm)
    if not norm.centered or len(dims) > _MAX_INSTANCE_NORM_RANK or len(others) != 2:
        return None
    if len(dims) == 3 and isinstance(dims[1], int):
        return None  # This is a layer norm over the channels of `[batch, channels, length]`.
    batch_axis, group_axis = others
    return group_axis if batch_axis == 0 and group_axis != 1 else None


def _require_nonempty(context: RewriteContext, norm: Normalization) -> None:
    if not are_positive(context, [context[norm.x].dims[axis] for axis in norm.axes]):
        raise Declined("a normalized axis may be empty")


def _absorb_following_nodes(context: RewriteContext, norm: Normalization) -> None:
    """Extend `norm` over what follows it: the Cast back to the input's type, the scale and the shift."""
    if norm.scale is None and norm.shift is None:
        cast = next_node(norm.result, "Cast")
        if cast and context[cast.outputs[0]].dtype == context[norm.before_cast].dtype:
            norm.x = norm.before_cast
            norm.result = cast.outputs[0]
        norm.scale = _absorb_weight(context, norm, "Mul")
    if norm.centered and norm.shift is None:
        norm.shift = _absorb_weight(context, norm, "Add")


def _absorb_weight(context: RewriteContext, norm: Normalization, op: str) -> ir.Value | None:
    """If only `op(result, weight)` reads the result, extend `norm` over it and return the weight."""
    node = next_node(norm.result, op)
    for x, weight in operand_orders(node):
        if node and x is norm.result and weight is not x and _is_weight(context, weight, norm):
            norm.result = node.outputs[0]
            return weight
    return None


def _is_weight(context: RewriteContext, value: ir.Value, norm: Normalization) -> bool:
    """Return True if `value` spans the normalized axes and no other."""
    expected = list(context[norm.x].dims)
    for axis in _other_axes(context, norm):
        expected[axis] = 1
    dims = context[value].shape
    least_rank = len(expected) - norm.axes[0]
    if dims is None or not least_rank <= len(dims) <= len(expected):
        return False
    return context.same_dims(dims, expected[-len(dims) :])

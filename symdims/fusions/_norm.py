"""LayerNorm and RMSNorm that are spelled out in arithmetic."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from symdims._ops import RESHAPES
from symdims._rewriter.context import RewriteContext, on
from symdims._rewriter.plan import Declined, Plan, Planned, new
from symdims.fusions._group_norm import group_axis
from symdims.fusions._matching import both_orders, next_node
from symdims.fusions._norm_spellings import CHANNEL_NORMS, LAST_BUT_ONE, Normalized, recognize


def norm_operator(context: RewriteContext, centered: bool) -> str | None:
    return context.allowed(
        *(["LayerNormalization"] if centered else ["RMSNormalization", "SimplifiedLayerNormalization"])
    )


def _fuse(context: RewriteContext, centered: bool) -> Plan | None:
    if (op := norm_operator(context, centered)) is None:
        return None
    found = recognize(context)
    if found is None or found.centered != centered or group_axis(context, found) is not None:
        return None
    context.require_float(found.x)
    dims, axes = context.require_dims(found.x), found.axes
    if not all(context.table.at_least(dims[axis], 1) for axis in axes):
        raise Declined("a normalized axis may be empty")
    if not all(weight is None or _is_weight(context, weight, found) for weight in (found.scale, found.shift)):
        raise Declined("the scale or the shift does not match the normalized axes")
    found = _extended(context, found)
    sizes = [dim for axis in axes if isinstance(dim := dims[axis], int)]
    if found.scale is None and len(sizes) < len(axes):
        raise Declined("there is no scale, and the normalized size is not a number")
    dtype = context[found.x].dtype
    assert dtype is not None
    from_back = [axis - len(dims) for axis in axes]
    scale, shift = (weight and trimmed(context, weight, from_back) for weight in (found.scale, found.shift))
    perm = [*(axis for axis in range(len(dims)) if axis not in axes), *axes]
    x = found.x if perm == sorted(perm) else new("Transpose", found.x, perm=perm)
    fused = new(op, x, scale or np.ones(sizes, dtype.numpy()), shift, axis=-len(axes), epsilon=found.epsilon)
    result = fused if x is found.x else new("Transpose", fused, perm=np.argsort(perm).tolist())
    return Plan({found.result: result}, fused=fused)


def _extended(context: RewriteContext, found: Normalized) -> Normalized:
    """Take in what follows: the Cast back to the input's type, the scale and the shift."""
    if found.scale is None and found.shift is None:
        cast = next_node(found.result, "Cast")
        if cast is not None and context[cast.outputs[0]].dtype == context[found.narrow].dtype:
            found = found._replace(x=found.narrow, result=cast.outputs[0])
        if step := _weighted(context, found, "Mul"):
            found = found._replace(scale=step[0], result=step[1])
    if found.centered and found.shift is None and (step := _weighted(context, found, "Add")):
        found = found._replace(shift=step[0], result=step[1])
    return found


def _weighted(context: RewriteContext, found: Normalized, op_type: str) -> tuple[ir.Value, ir.Value] | None:
    """The weight that the only reader of the result applies to it, and what that gives."""
    if node := next_node(found.result, op_type):
        for own, weight in both_orders(node):
            if own is found.result and weight is not own and _is_weight(context, weight, found):
                return weight, node.outputs[0]
    return None


def _is_weight(context: RewriteContext, value: ir.Value, found: Normalized) -> bool:
    """Whether `value` spans the normalized axes and no other."""
    own, spanned = context[value].shape, [dim if i in found.axes else 1 for i, dim in enumerate(context[found.x].dims)]
    if own is None or not len(spanned) - found.axes[0] <= len(own) <= len(spanned):
        return False
    return context.same_dims(own, spanned[-len(own) :])


def trimmed(context: RewriteContext, weight: ir.Value, kept: Sequence[int]) -> ir.Value | Planned:
    """`weight` with only these axes, counted from the back. The others have size 1."""
    rank = context[weight].rank
    axes = [axis for axis in range(rank) if axis - rank not in kept]
    return new("Squeeze", weight, axes=axes) if axes else weight


fuse_layer_norm = on("Div", "Mul", "Add", *CHANNEL_NORMS, after=[*LAST_BUT_ONE, *RESHAPES])(
    partial(_fuse, centered=True)
)
fuse_rms_norm = on("Div", "Mul", after=LAST_BUT_ONE)(partial(_fuse, centered=False))

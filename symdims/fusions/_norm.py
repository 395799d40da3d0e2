"""LayerNorm and RMSNorm that are spelled out in arithmetic."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from symdims._inference.ops import RESHAPES
from symdims._rewriting.plan import Declined, Plan, Planned, new
from symdims._rewriting.site import Site, on
from symdims.fusions._group_norm import group_axis
from symdims.fusions._matching import both_orders, next_node
from symdims.fusions._norm_spellings import CHANNEL_NORMS, LAST_BUT_ONE, Normalized, recognize


def norm_operator(site: Site, centered: bool) -> str | None:
    return site.allowed(*(["LayerNormalization"] if centered else ["RMSNormalization", "SimplifiedLayerNormalization"]))


def _fuse(site: Site, centered: bool) -> Plan | None:
    if (op := norm_operator(site, centered)) is None:
        return None
    found = recognize(site)
    if found is None or found.centered != centered or group_axis(site, found) is not None:
        return None
    site.require_float(found.x)
    dims, axes = site.require_dims(found.x), found.axes
    if not all(site.table.at_least(dims[axis], 1) for axis in axes):
        raise Declined("a normalized axis may be empty")
    if not all(weight is None or _is_weight(site, weight, found) for weight in (found.scale, found.shift)):
        raise Declined("the scale or the shift does not match the normalized axes")
    found = _extended(site, found)
    sizes = [dim for axis in axes if isinstance(dim := dims[axis], int)]
    if found.scale is None and len(sizes) < len(axes):
        raise Declined("there is no scale, and the normalized size is not a number")
    dtype = site[found.x].dtype
    assert dtype is not None
    from_back = [axis - len(dims) for axis in axes]
    scale, shift = (weight and trimmed(site, weight, from_back) for weight in (found.scale, found.shift))
    perm = [*(axis for axis in range(len(dims)) if axis not in axes), *axes]
    x = found.x if perm == sorted(perm) else new("Transpose", found.x, perm=perm)
    fused = new(op, x, scale or np.ones(sizes, dtype.numpy()), shift, axis=-len(axes), epsilon=found.epsilon)
    result = fused if x is found.x else new("Transpose", fused, perm=np.argsort(perm).tolist())
    return Plan({found.result: result}, fused=fused)


def _extended(site: Site, found: Normalized) -> Normalized:
    """Take in what follows: the Cast back to the input's type, the scale and the shift."""
    if found.scale is None and found.shift is None:
        cast = next_node(found.result, "Cast")
        if cast is not None and site[cast.outputs[0]].dtype == site[found.narrow].dtype:
            found = found._replace(x=found.narrow, result=cast.outputs[0])
        if step := _weighted(site, found, "Mul"):
            found = found._replace(scale=step[0], result=step[1])
    if found.centered and found.shift is None and (step := _weighted(site, found, "Add")):
        found = found._replace(shift=step[0], result=step[1])
    return found


def _weighted(site: Site, found: Normalized, op_type: str) -> tuple[ir.Value, ir.Value] | None:
    """The weight that the only reader of the result applies to it, and what that gives."""
    if node := next_node(found.result, op_type):
        for own, weight in both_orders(node):
            if own is found.result and weight is not own and _is_weight(site, weight, found):
                return weight, node.outputs[0]
    return None


def _is_weight(site: Site, value: ir.Value, found: Normalized) -> bool:
    """Whether `value` spans the normalized axes and no other."""
    own, spanned = site[value].shape, [dim if i in found.axes else 1 for i, dim in enumerate(site[found.x].dims)]
    if own is None or not len(spanned) - found.axes[0] <= len(own) <= len(spanned):
        return False
    return site.same_dims(own, spanned[-len(own) :])


def trimmed(site: Site, weight: ir.Value, kept: Sequence[int]) -> ir.Value | Planned:
    """`weight` with only these axes, counted from the back. The others have size 1."""
    rank = site[weight].rank
    axes = [axis for axis in range(rank) if axis - rank not in kept]
    return new("Squeeze", weight, axes=axes) if axes else weight


fuse_layer_norm = on("Div", "Mul", "Add", *CHANNEL_NORMS, after=[*LAST_BUT_ONE, *RESHAPES])(
    partial(_fuse, centered=True)
)
fuse_rms_norm = on("Div", "Mul", after=LAST_BUT_ONE)(partial(_fuse, centered=False))

"""LayerNorm and RMSNorm that are spelled out in arithmetic."""

from __future__ import annotations

from functools import partial

import numpy as np
import onnx_ir as ir

from symdims._algebra.expr import Dim
from symdims._rewriting.plan import Declined, Operand, Plan, new
from symdims._rewriting.site import Site, on
from symdims.fusions._group_norm import group_axis
from symdims.fusions._matching import both_orders, next_node
from symdims.fusions._norm_spellings import CHANNEL_NORMS, Normalized, recognize


def norm_operator(site: Site, centered: bool) -> str | None:
    return site.allowed(*(["LayerNormalization"] if centered else ["RMSNormalization", "SimplifiedLayerNormalization"]))


def _fuse(site: Site, centered: bool) -> Plan | None:
    if (op := norm_operator(site, centered)) is None:
        return None
    found = recognize(site)
    if found is None or found.centered != centered:
        return None
    site.require_float(found.x)
    dims = site.require_dims(found.x)
    axis = len(dims) - len(found.axes)
    if found.axes != tuple(range(axis, len(dims))):
        if group_axis(site, found) is not None:
            return None
        raise Declined("the normalized axes are not the last ones")
    if not all(site.table.at_least(dim, 1) for dim in dims[axis:]):
        raise Declined("a normalized axis may be empty")
    if not all(weight is None or _is_weight(site, weight, dims, axis) for weight in (found.scale, found.shift)):
        raise Declined("the scale or the shift does not match the normalized axes")
    found = _extended(site, found, dims, axis)
    sizes = [dim for dim in dims[axis:] if isinstance(dim, int)]
    if found.scale is None and len(sizes) < len(found.axes):
        raise Declined("there is no scale, and the normalized size is not a number")
    rank, dtype = len(found.axes), site[found.x].dtype
    assert dtype is not None
    scale = np.ones(sizes, dtype.numpy()) if found.scale is None else trimmed(site, found.scale, rank)
    fused = new(op, found.x, scale, found.shift and trimmed(site, found.shift, rank), axis=-rank, epsilon=found.epsilon)
    return Plan({found.result: fused}, fused=fused)


def _extended(site: Site, found: Normalized, dims: tuple[Dim, ...], axis: int) -> Normalized:
    """Take in what follows: the Cast back to the input's type, the scale and the shift."""
    if found.scale is None and found.shift is None:
        cast = next_node(found.result, "Cast")
        if cast is not None and site[cast.outputs[0]].dtype == site[found.narrow].dtype:
            found = found._replace(x=found.narrow, result=cast.outputs[0])
        if step := _weighted(site, found.result, "Mul", dims, axis):
            found = found._replace(scale=step[0], result=step[1])
    if found.centered and found.shift is None and (step := _weighted(site, found.result, "Add", dims, axis)):
        found = found._replace(shift=step[0], result=step[1])
    return found


def _weighted(
    site: Site, value: ir.Value, op_type: str, dims: tuple[Dim, ...], axis: int
) -> tuple[ir.Value, ir.Value] | None:
    """The weight that the only reader of `value` applies to it, and the result."""
    if node := next_node(value, op_type):
        for own, weight in both_orders(node):
            if own is value and weight is not value and _is_weight(site, weight, dims, axis):
                return weight, node.outputs[0]
    return None


def _is_weight(site: Site, value: ir.Value, dims: tuple[Dim, ...], axis: int) -> bool:
    """Whether `value` spans the normalized axes and no other."""
    own, spanned = site[value].shape, dims[axis:]
    if own is None or not len(spanned) <= len(own) <= len(dims):
        return False
    return all(map(site.table.equal, own, (1,) * (len(own) - len(spanned)) + spanned))


def trimmed(site: Site, weight: ir.Value, rank: int) -> Operand:
    """`weight` without its leading axes of size 1."""
    axes = list(range(site[weight].rank - rank))
    return new("Squeeze", weight, axes=axes) if axes else weight


fuse_layer_norm = on("Div", "Mul", "Add", *CHANNEL_NORMS)(partial(_fuse, centered=True))
fuse_rms_norm = on("Div", "Mul")(partial(_fuse, centered=False))

"""LayerNorm and RMSNorm that are spelled out in arithmetic."""

from __future__ import annotations

from functools import partial

import numpy as np
import onnx_ir as ir

from symdims._algebra.expr import Dim
from symdims.fusions._fusion import Declined, Fusion, FusionSite
from symdims.fusions._matching import both_orders, next_node
from symdims.fusions._norm_spellings import Normalized, recognize

DEFAULT_EPSILON = 1e-5
_LAYER_NORM_OPSET, _RMS_NORM_OPSET = 17, 23


def add_norm(
    site: FusionSite, x: ir.Value, scale: ir.Value, shift: ir.Value | None, *, centered: bool, axis: int, epsilon: float
) -> ir.Node:
    """ONNX Runtime has LayerNormalization and SimplifiedLayerNormalization in the default domain of every opset."""
    rms = "RMSNormalization" if site.editor.opset >= _RMS_NORM_OPSET else "SimplifiedLayerNormalization"
    return site.add_node("LayerNormalization" if centered else rms, x, scale, shift, axis=axis, epsilon=epsilon)


def _apply(site: FusionSite, centered: bool) -> ir.Node | None:
    if site.target == "onnx" and site.editor.opset < (_LAYER_NORM_OPSET if centered else _RMS_NORM_OPSET):
        return None
    found = recognize(site)
    if found is None or found.centered != centered:
        return None
    site.require_float(found.x)
    dims = site.require_dims(found.x)
    axis = len(dims) - len(found.axes)
    if found.axes != tuple(range(axis, len(dims))):
        raise Declined("the normalized axes are not the last ones")
    if not all(site.table.at_least(dim, 1) for dim in dims[axis:]):
        raise Declined("a normalized axis may be empty")
    if not all(weight is None or _is_weight(site, weight, dims, axis) for weight in (found.scale, found.shift)):
        raise Declined("the scale or the shift does not match the normalized axes")
    found = _extended(site, found, dims, axis)
    sizes = [dim for dim in dims[axis:] if isinstance(dim, int)]
    if found.scale is None and len(sizes) < len(found.axes):
        raise Declined("there is no scale, and the normalized size is not a number")
    return _emit(site, found, sizes)


def _extended(site: FusionSite, found: Normalized, dims: tuple[Dim, ...], axis: int) -> Normalized:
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
    site: FusionSite, value: ir.Value, op_type: str, dims: tuple[Dim, ...], axis: int
) -> tuple[ir.Value, ir.Value] | None:
    """The weight that the only reader of `value` applies to it, and the result."""
    if node := next_node(value, op_type):
        for own, weight in both_orders(node):
            if own is value and weight is not value and _is_weight(site, weight, dims, axis):
                return weight, node.outputs[0]
    return None


def _is_weight(site: FusionSite, value: ir.Value, dims: tuple[Dim, ...], axis: int) -> bool:
    """Whether `value` spans the normalized axes and no other."""
    own, spanned = site[value].shape, dims[axis:]
    if own is None or not len(spanned) <= len(own) <= len(dims):
        return False
    return all(map(site.table.equal, own, (1,) * (len(own) - len(spanned)) + spanned))


def _emit(site: FusionSite, found: Normalized, sizes: list[int]) -> ir.Node:
    last, dtype = found.result.producer(), site[found.x].dtype
    assert last is not None and dtype is not None
    site, rank = site.at(last), len(found.axes)
    scale = found.scale or site.editor.constant(np.ones(sizes, dtype.numpy()))
    shift = found.shift and trimmed(site, found.shift, rank)
    scale = trimmed(site, scale, rank)
    node = add_norm(site, found.x, scale, shift, centered=found.centered, axis=-rank, epsilon=found.epsilon)
    site.editor.replace(found.result, node.outputs[0])
    return node


def trimmed(site: FusionSite, weight: ir.Value, rank: int) -> ir.Value:
    """`weight` without its leading axes of size 1."""
    axes = range(site[weight].rank - rank)
    return site.add_with_axes("Squeeze", weight, axes) if axes else weight


LAYER_FUSION = Fusion("layer_norm", ("Div", "Mul", "Add"), partial(_apply, centered=True))
RMS_FUSION = Fusion("rms_norm", ("Div", "Mul"), partial(_apply, centered=False))

"""A residual Add followed by a normalization: one operator for `ort`, and kept apart for `cpu`."""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from symdims._algebra.expr import Dim
from symdims._rewriting.editor import is_used
from symdims._rewriting.site import operand, optional_operand, producer, sole_user
from symdims.fusions._fusion import KERNEL_FLOATS, MICROSOFT, Declined, Fusion, FusionSite
from symdims.fusions._matching import has_dims, without_bias
from symdims.fusions._norm import DEFAULT_EPSILON, add_norm, trimmed

SKIP_LAYER_NORM, SKIP_RMS_NORM = "SkipLayerNormalization", "SkipSimplifiedLayerNormalization"
_DYNAMIC_QUANTIZERS = ("DynamicQuantizeLinear", "DynamicQuantizeMatMul")
_SUM_OUTPUT = 3
_SUM_BROADCASTS_OPSET = 8
_DEFAULT_SKIP_EPSILON = 1e-12


class Addends(NamedTuple):
    full: ir.Value  # has the shape of the sum
    skip: ir.Value
    bias: ir.Value | None


def _apply(site: FusionSite) -> ir.Node | None:
    norm = site.node
    if norm.op_type in (SKIP_LAYER_NORM, SKIP_RMS_NORM):
        return _take_apart(site) if site.target == "cpu" and norm.domain == MICROSOFT else None
    if site.target != "ort":
        return _keep_apart(site) if site.target == "cpu" else None
    add = producer(norm.inputs[0], "Add", "Sum")
    if norm.domain or add is None or add.graph is not norm.graph or len(add.inputs) != 2:
        return None
    return _fuse(site, add)


def prevent_wrong_fusion(site: FusionSite) -> None:
    """Dims that now have equal names set off ONNX Runtime's fusion at load, which checks none of these."""
    norm = site.node
    width = (site[operand(norm, 0)].shape or ())[-1:]
    vectors = [weight for weight in norm.inputs[1:] if weight is not None and len(site[weight].shape or ()) == 1]
    may_broadcast = not all(has_dims(site, vector, width) for vector in vectors)
    if norm.attributes.get_int("axis", -1) not in (-1, 2) or may_broadcast or _is_quantized(norm):
        _keep_apart(site)


def _is_quantized(norm: ir.Node) -> bool:
    """The fused kernel rounds differently, and a dynamic quantizer can turn the last bit into a whole step."""
    return any(user.op_type in _DYNAMIC_QUANTIZERS for user in norm.outputs[0].consumers())


def _fuse(site: FusionSite, add: ir.Node) -> ir.Node | None:
    norm, total = site.node, add.outputs[0]
    residual, bias = _residual(site, add)
    if residual is None:
        return None
    dims = _check_norm(site)
    addends = _addends(site, residual, bias, dims)
    is_centered = norm.op_type == "LayerNormalization"
    weights = [norm.inputs[1], optional_operand(norm, 2)] if is_centered else [norm.inputs[1]]
    # Other readers of the sum may come before the norm, so the fused node can serve them only from the Add's place.
    # A computed weight may not exist there yet; then the Add stays for them.
    gives_sum = sole_user(total) is not norm and not any(weight and weight.producer() for weight in weights)
    site = site.at(add if gives_sum else norm)
    fused = site.add_node(
        SKIP_LAYER_NORM if is_centered else SKIP_RMS_NORM,
        addends.full,
        addends.skip,
        *(weight and trimmed(site, weight, 1) for weight in weights),
        addends.bias,
        domain=MICROSOFT,
        outputs=_SUM_OUTPUT + 1 if gives_sum else 1,
        epsilon=norm.attributes.get_float("epsilon", DEFAULT_EPSILON),
    )
    site.editor.replace(norm.outputs[0], fused.outputs[0])
    if gives_sum:
        site.editor.replace(total, fused.outputs[_SUM_OUTPUT])
        for statistic in fused.outputs[1:_SUM_OUTPUT]:
            statistic.name = ""
    return fused


def _residual(site: FusionSite, add: ir.Node) -> tuple[ir.Node | None, ir.Value | None]:
    """The Add of the two streams, and a bias that is added after it. A bias alone is no residual."""
    if (biased := without_bias(site, add.outputs[0])) is None:
        return add, None
    inner, bias = biased
    residual = producer(inner, "Add")
    if sole_user(inner) is not add or without_bias(site, inner):
        return None, None
    return residual, bias


def _check_norm(site: FusionSite) -> tuple[Dim, ...]:
    """The dims of the sum, if the kernel can do what the norm does."""
    norm = site.node
    total, *weights = [value for value in norm.inputs if value is not None]
    for value in (total, *weights):
        site.require_float(value)
    if any(site[weight].dtype != site[total].dtype for weight in weights):
        raise Declined("the scale has another element type than the input")
    dims = site.require_dims(total)
    if len(dims) not in (2, 3):
        raise Declined("the rank is not 2 or 3")
    if norm.attributes.get_int("axis", -1) not in (-1, len(dims) - 1):
        raise Declined("it normalizes more than the last axis")
    if any(map(is_used, norm.outputs[1:])):
        raise Declined("the mean or the deviation is used elsewhere")
    if _is_quantized(norm):
        raise Declined("the result is quantized, which would magnify the kernel's rounding")
    for weight in weights:
        own = site.require_dims(weight)
        if not own or any(dim != 1 for dim in own[:-1]):
            raise Declined("the scale or the shift is not a vector")
        site.require_equal("the scale or the shift may be broadcast", (own[-1], dims[-1]))
    return dims


def _addends(site: FusionSite, residual: ir.Node, bias: ir.Value | None, dims: tuple[Dim, ...]) -> Addends:
    """The kernel takes the result's shape from its first input, so that one must be the full-size addend."""
    full, skip = operand(residual, 0), operand(residual, 1)
    if not has_dims(site, full, dims) and has_dims(site, skip, dims):
        full, skip = skip, full
    full_dims, skip_dims = site.require_dims(full), site.require_dims(skip)
    if len(skip_dims) == 3 and site.table.equal(skip_dims[0], 1):
        skip_dims = skip_dims[1:]
    reason = "an addend may be broadcast"
    site.require_equal(reason, *zip(reversed(full_dims), reversed(skip_dims)))
    if len(full_dims) != len(dims) or len(skip_dims) < 2 or not has_dims(site, full, dims):
        raise Declined(reason)
    if bias is None and sole_user(full) is residual and (biased := without_bias(site, full)):
        full, bias = biased
    if bias is None and sole_user(skip) is residual and (biased := without_bias(site, skip)):
        skip, bias = biased
    return Addends(full, skip, bias)


def _keep_apart(site: FusionSite) -> ir.Node | None:
    """At load, ONNX Runtime fuses an Add of rank 3 into a LayerNormalization. It leaves a Sum alone."""
    norm = site.node
    if norm.op_type != "LayerNormalization" or norm.domain or site.editor.opset < _SUM_BROADCASTS_OPSET:
        return None
    if (add := producer(norm.inputs[0], "Add")) is None:
        return None
    addends = [site[operand(add, index)] for index in (0, 1)]
    if any(addend.dtype not in KERNEL_FLOATS or len(addend.shape or ()) != 3 for addend in addends):
        return None
    node = site.at(add).add_node("Sum", *add.inputs)
    site.editor.replace(add.outputs[0], node.outputs[0])
    return node


def _take_apart(site: FusionSite) -> ir.Node | None:
    """A fused node that the model arrived with becomes a Sum and a plain norm."""
    node = site.node
    if any(map(is_used, node.outputs[1:_SUM_OUTPUT])) or site.editor.opset < _SUM_BROADCASTS_OPSET:
        return None
    is_centered = node.op_type == SKIP_LAYER_NORM
    full, skip, scale = (operand(node, index) for index in range(3))
    shift, bias = (
        (optional_operand(node, 3), optional_operand(node, 4)) if is_centered else (None, optional_operand(node, 3))
    )
    dims, skip_dims = site[full].shape, site[skip].shape
    if dims is None or skip_dims is None or not _broadcasts_to(site, skip_dims, dims):
        return None
    total = site.add("Sum", full if bias is None else site.add("Add", full, bias), skip)
    epsilon = node.attributes.get_float("epsilon", _DEFAULT_SKIP_EPSILON)
    norm = add_norm(site, total, scale, shift, centered=is_centered, axis=-1, epsilon=epsilon)
    for old, new in zip(node.outputs[::_SUM_OUTPUT], (norm.outputs[0], total)):
        if is_used(old):
            site.editor.replace(old, new)
    return norm


def _broadcasts_to(site: FusionSite, dims: tuple[Dim, ...], target: tuple[Dim, ...]) -> bool:
    """The kernel ignores a skip's surplus batch, where Sum would widen the result."""
    pairs = zip(reversed(dims), reversed(target))
    return len(dims) <= len(target) and all(own == 1 or site.table.equal(own, wanted) for own, wanted in pairs)


LAYER_FUSION = Fusion("skip_layer_norm", ("LayerNormalization", SKIP_LAYER_NORM), _apply)
RMS_FUSION = Fusion("skip_rms_norm", ("RMSNormalization", "SimplifiedLayerNormalization", SKIP_RMS_NORM), _apply)

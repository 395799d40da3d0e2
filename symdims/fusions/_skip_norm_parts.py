"""A skip norm that the model arrived with becomes a Sum and a plain norm, for a target that avoids it."""

from __future__ import annotations

from symdims._graphs import is_used, op_name
from symdims._ort.skip_norms import SUM_BROADCASTS_OPSET, is_quantized
from symdims._rewriting.plan import Plan, new
from symdims._rewriting.site import Site, on, operand, optional_operand
from symdims._rewriting.target import SKIP_LAYER_NORM, SKIP_RMS_NORM
from symdims.fusions._norm import norm_operator
from symdims.fusions._skip_norm import SUM_OUTPUT

_DEFAULT_EPSILON = 1e-12


def _take_apart(site: Site) -> Plan | None:
    node, is_centered = site.node, op_name(site.node) == SKIP_LAYER_NORM
    if op_name(node) not in site.target.avoids or (op := norm_operator(site, is_centered)) is None:
        return None
    if any(map(is_used, node.outputs[1:SUM_OUTPUT])) or site.opset < SUM_BROADCASTS_OPSET or is_quantized(node):
        return None
    full, skip, scale = (operand(node, index) for index in range(3))
    shift, bias = optional_operand(node, 3) if is_centered else None, optional_operand(node, 3 + is_centered)
    dims, skip_dims = site[full].shape, site[skip].shape
    if dims is None or skip_dims is None or len(skip_dims) > len(dims) or site.unproved_broadcast(skip_dims, dims):
        return None  # the kernel ignores a skip's surplus batch, where Sum would widen the result
    total = new("Sum", full if bias is None else new("Add", full, bias), skip)
    norm = new(op, total, scale, shift, axis=-1, epsilon=node.attributes.get_float("epsilon", _DEFAULT_EPSILON))
    return Plan(dict(zip(node.outputs[::SUM_OUTPUT], (norm, total))), fused=norm)


split_skip_layer_norm, split_skip_rms_norm = on(SKIP_LAYER_NORM)(_take_apart), on(SKIP_RMS_NORM)(_take_apart)

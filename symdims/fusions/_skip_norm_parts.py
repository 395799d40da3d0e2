"""A skip norm that the model arrived with becomes a Sum and a plain norm, for a target that avoids it."""

from __future__ import annotations

from symdims._graph.walks import is_used, op_name
from symdims._ort.skip_norms import SUM_BROADCASTS_OPSET, is_quantized
from symdims._ort.targets import SKIP_LAYER_NORM, SKIP_RMS_NORM
from symdims._rewriter.context import RewriteContext, on, operand, optional_operand
from symdims._rewriter.plan import Plan, new
from symdims.fusions._norm import norm_operator
from symdims.fusions._skip_norm import SUM_OUTPUT

_DEFAULT_EPSILON = 1e-12


def _take_apart(context: RewriteContext) -> Plan | None:
    node, is_centered = context.node, op_name(context.node) == SKIP_LAYER_NORM
    if op_name(node) not in context.target.avoids or (op := norm_operator(context, is_centered)) is None:
        return None
    if any(map(is_used, node.outputs[1:SUM_OUTPUT])) or context.opset < SUM_BROADCASTS_OPSET or is_quantized(node):
        return None
    full, skip, scale = (operand(node, index) for index in range(3))
    shift, bias = optional_operand(node, 3) if is_centered else None, optional_operand(node, 3 + is_centered)
    dims, skip_dims = context[full].shape, context[skip].shape
    if dims is None or skip_dims is None or len(skip_dims) > len(dims) or context.unproved_broadcast(skip_dims, dims):
        return None  # the kernel ignores a skip's surplus batch, where Sum would widen the result
    total = new("Sum", full if bias is None else new("Add", full, bias), skip)
    norm = new(op, total, scale, shift, axis=-1, epsilon=node.attributes.get_float("epsilon", _DEFAULT_EPSILON))
    return Plan(dict(zip(node.outputs[::SUM_OUTPUT], (norm, total))), fused=norm)


split_skip_layer_norm, split_skip_rms_norm = on(SKIP_LAYER_NORM)(_take_apart), on(SKIP_RMS_NORM)(_take_apart)

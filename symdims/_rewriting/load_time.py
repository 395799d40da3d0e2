"""Keep a runtime from making a skip norm at load where that would be wrong, or slower.

Dims that have equal names set that fusion off, so a model that was safe may not be once it is annotated.
"""

from __future__ import annotations

import onnx_ir as ir

from symdims._graphs import op_name
from symdims._inference.ops.elementwise import NEUTRAL
from symdims._inference.ops.layout import KEEP_ORDER, MOVES
from symdims._inference.result import Inference
from symdims._rewriting.plan import Plan, new
from symdims._rewriting.site import Site, on, operand, operands
from symdims._rewriting.target import KERNEL_FLOATS, SKIP_LAYER_NORM
from symdims._rewriting.worklist import GUARD, RuleSet

SUM_BROADCASTS_OPSET = 8
_DYNAMIC_QUANTIZERS = ("DynamicQuantizeLinear", "com.microsoft.DynamicQuantizeMatMul")
_LOW_BIT_MATMUL = "com.microsoft.MatMulNBits"  # above level 1 it rounds its input, at 4 to int8
# ONNX Runtime first drops these where they do nothing, and arithmetic with a neutral number.
_DROPPED_AT_LOAD = (*KEEP_ORDER, "Transpose", "Expand", "Slice", "Dropout", "Cast", "CastLike")


def is_quantized(norm: ir.Node) -> bool:
    """The fused kernel rounds differently, and a dynamic quantizer can turn the last bit into a whole step."""
    pending = list(norm.outputs[:1])
    for value in pending:
        for user, index in value.uses():
            op = op_name(user)
            if op in _DYNAMIC_QUANTIZERS or (
                op == _LOW_BIT_MATMUL and user.attributes.get_int("accuracy_level", 0) > 1
            ):
                return True
            if op in (*MOVES, "Cast") and index == 0:
                pending += user.outputs
    return False


def misfused_addends(inferred: Inference) -> list[ir.Value]:
    """One computed addend of each Add that would be fused wrongly."""
    norms = (node for node in inferred.model.graph.all_nodes() if op_name(node) == "LayerNormalization")
    adds = (add for norm in norms if _fuses_wrongly(inferred, norm) and (add := _add_before(inferred, norm)))
    return [value for add in adds for value in [each for each in operands(add) if each.producer()][:1]]


def _fuses_wrongly(inferred: Inference, norm: ir.Node) -> bool:
    """The fusion looks neither at the axis nor at whether a weight is broadcast."""
    width, table = (inferred[operand(norm, 0)].shape or ())[-1:], inferred.table(norm.graph)
    vectors = [dims for weight in norm.inputs[1:] if weight and len(dims := inferred[weight].shape or ()) == 1]
    is_spanned = all(width and table.equal(dims[0], width[0]) for dims in vectors)
    return norm.attributes.get_int("axis", -1) not in (-1, 2) or not is_spanned


def _add_before(inferred: Inference, norm: ir.Node) -> ir.Node | None:
    """The Add of rank 3 that may stand right before `norm` once the nodes between them are dropped."""
    value = operand(norm, 0)
    while (node := value.producer()) and op_name(node) in (*NEUTRAL, *_DROPPED_AT_LOAD):
        tensors = [inferred[each] for each in node.inputs if each is not None]
        if node.op_type == "Add" and all(x.dtype in KERNEL_FLOATS and len(x.shape or ()) == 3 for x in tensors):
            return node
        fills = [x.fill for x in tensors]
        if node.op_type in NEUTRAL and NEUTRAL[node.op_type] not in fills:
            break
        value = operand(node, int(node.op_type in NEUTRAL and fills[1] != NEUTRAL[node.op_type]))
    return None


def _keep_apart(site: Site, *, counted: bool) -> Plan | None:
    """The fusion leaves a Sum alone."""
    add = _add_before(site.editor.inferred, site.node)
    if add is None or not site.target.fuses_skip_norm_at_load or site.opset < SUM_BROADCASTS_OPSET:
        return None
    total = new("Sum", *add.inputs)
    return Plan({add.outputs[0]: total}, fused=total if counted else None)


@on("LayerNormalization")
def prevent_slow_fusion(site: Site) -> Plan | None:
    return _keep_apart(site, counted=True) if SKIP_LAYER_NORM in site.target.avoids else None


@on()
def prevent_wrong_fusion(site: Site) -> Plan | None:
    if op_name(site.node) != "LayerNormalization":  # with any attributes
        return None
    is_wrong = _fuses_wrongly(site.editor.inferred, site.node) or is_quantized(site.node)
    return _keep_apart(site, counted=False) if is_wrong else None


GUARDS: RuleSet = {"skip_layer_norm": [prevent_slow_fusion], GUARD: [prevent_wrong_fusion]}

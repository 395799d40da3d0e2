"""Keep a runtime from making a skip norm at load where that would be wrong, or slower.

Dims that have equal names set that fusion off, so a model that was safe may not be once it is annotated.
"""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from symdims._graphs import all_nodes, op_name
from symdims._inference.ops.elementwise import NEUTRAL
from symdims._inference.ops.layout import KEEP_ORDER, MOVES
from symdims._inference.result import Inference
from symdims._rewriting.plan import Plan, new
from symdims._rewriting.site import Site, on, operand, operands
from symdims._rewriting.target import KERNEL_FLOATS, SKIP_LAYER_NORM
from symdims._rewriting.understood import OPAQUE
from symdims._rewriting.worklist import GUARD, RuleSet

SUM_BROADCASTS_OPSET = 8
_DYNAMIC_QUANTIZERS = ("DynamicQuantizeLinear", "com.microsoft.DynamicQuantizeMatMul")
_LOW_BIT_MATMUL = "com.microsoft.MatMulNBits"  # above level 1 it rounds its input, at 4 to int8
_NORM_PARTS, _NORM_STEPS = ("Sub", "Div", "Mul", "Add"), 4  # from the mean to the shifted result
# ONNX Runtime first drops these where they do nothing, and arithmetic with a neutral number.
_DROPPED_AT_LOAD = (*KEEP_ORDER, "Transpose", "Expand", "Slice", "Dropout", "Cast", "CastLike")


def is_quantized(norm: ir.Node) -> bool:
    """The fused kernel rounds differently, and a dynamic quantizer can turn the last bit into a whole step.

    A norm that is spelled out goes by its first ReduceMean.
    """
    steps_left = dict.fromkeys(norm.outputs, _NORM_STEPS)
    pending = list(steps_left)
    for value in pending:
        for user, index in value.uses():
            op, level = op_name(user), user.attributes.get_int("accuracy_level", 0)
            if op in _DYNAMIC_QUANTIZERS or (op == _LOW_BIT_MATMUL and level > 1):
                return True
            is_moved = op == "Concat" or (op in (*MOVES, "Cast") and index == 0)
            if (is_moved or (op in _NORM_PARTS and steps_left[value])) and user.outputs[0] not in steps_left:
                steps_left.update(dict.fromkeys(user.outputs, steps_left[value] - (not is_moved)))
                pending += user.outputs
    return False


def _must_stay_apart(inferred: Inference, node: ir.Node) -> bool:
    """Whether `node` is a norm that must not be fused with an Add. ONNX Runtime first fuses one that is spelled out."""
    if (op := op_name(node)) == "LayerNormalization":
        return _fuses_wrongly(inferred, node) or is_quantized(node)
    return op == "ReduceMean" and is_quantized(node)


def misfused_addends(inferred: Inference) -> Iterator[ir.Value]:
    """One computed addend of each Add that would be fused wrongly, with what may take its place at load."""
    for norm in all_nodes(inferred.model.graph):
        if _must_stay_apart(inferred, norm):
            for add in _adds_before(inferred, norm):
                first, second = (_stand_ins(inferred, value) for value in operands(add))
                chains = [chain for chain in (first, second) if chain[-1].producer() and first[-1] is not second[-1]]
                yield from min(chains, key=lambda chain: any(map(ir.Value.is_graph_output, chain)), default=())


def _fuses_wrongly(inferred: Inference, norm: ir.Node) -> bool:
    """The fusion looks neither at the axis nor at whether a weight is broadcast."""
    width, table = (inferred[operand(norm, 0)].shape or ())[-1:], inferred.table(norm.graph)
    vectors = [dims for weight in norm.inputs[1:] if weight and len(dims := inferred[weight].shape or ()) == 1]
    is_spanned = all(width and table.equal(dims[0], width[0]) for dims in vectors)
    return ("axis" in norm.attributes and norm.attributes["axis"].value not in (-1, 2)) or not is_spanned


def _adds_before(inferred: Inference, norm: ir.Node) -> Iterator[ir.Node]:
    """The Adds of rank 3 that may stand right before `norm` once the nodes between them are dropped."""
    for value in _stand_ins(inferred, operand(norm, 0)):
        if (add := value.producer()) is not None and op_name(add) == "Add":
            if all(inferred[x].dtype in KERNEL_FLOATS and len(inferred[x].shape or ()) == 3 for x in operands(add)):
                yield add


def _stand_ins(inferred: Inference, value: ir.Value) -> list[ir.Value]:
    """`value`, then the input of each node before it that may be dropped."""
    chain = [value]
    while (node := chain[-1].producer()) and op_name(node) in (*NEUTRAL, *_DROPPED_AT_LOAD):
        fills = [inferred[each].fill for each in node.inputs if each is not None]
        if node.op_type in NEUTRAL and NEUTRAL[node.op_type] not in fills:
            break
        chain.append(operand(node, int(node.op_type in NEUTRAL and fills[-1] != NEUTRAL[node.op_type])))
    return chain


def _keep_apart(site: Site, *, counted: bool) -> Plan | None:
    """The fusion leaves a Sum alone."""
    add = next(_adds_before(site.editor.inferred, site.node), None)
    if add is None or not site.target.fuses_skip_norm_at_load:
        return None
    if site.opset < SUM_BROADCASTS_OPSET and not site.same_dims(*add.inputs):
        return None
    total = new("Sum", *add.inputs)
    return Plan({add.outputs[0]: total}, fused=total if counted else None)


@on("LayerNormalization")
def prevent_slow_fusion(site: Site) -> Plan | None:
    return _keep_apart(site, counted=True) if SKIP_LAYER_NORM in site.target.avoids else None


@on("LayerNormalization", "ReduceMean", OPAQUE)
def prevent_wrong_fusion(site: Site) -> Plan | None:
    return _keep_apart(site, counted=False) if _must_stay_apart(site.editor.inferred, site.node) else None


@on("LayerNormalization")
def prevent_half_fusion(site: Site) -> Plan | None:
    """Such models run on GPUs, some of which have no Sum."""
    add = next(_adds_before(site.editor.inferred, site.node), None)
    if add is None or site.target.half_skip_norm or site[add.outputs[0]].dtype is not ir.DataType.FLOAT16:
        return None
    return Plan({add.outputs[0]: new("Sub", add.inputs[0], new("Neg", add.inputs[1]))})


GUARDS: RuleSet = {"skip_layer_norm": [prevent_slow_fusion], GUARD: [prevent_half_fusion, prevent_wrong_fusion]}

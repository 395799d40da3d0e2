"""ONNX Runtime makes a skip norm of an Add of rank 3 and a LayerNormalization.

Dims that have equal names set that fusion off, so a model that was safe may not be once it is annotated.
"""

from __future__ import annotations

import onnx_ir as ir

from symdims._graph.walks import op_name
from symdims._ops import MOVES
from symdims._ort.loaded_graph import FaultMatch, LoadedGraph
from symdims._ort.targets import KERNEL_FLOATS, SKIP_LAYER_NORM
from symdims._rewriter.context import RewriteContext, on, operand, operands
from symdims._rewriter.plan import Input, Plan, new

SUM_BROADCASTS_OPSET = 8
_DYNAMIC_QUANTIZERS = ("DynamicQuantizeLinear", "com.microsoft.DynamicQuantizeMatMul")
_LOW_BIT_MATMUL = "com.microsoft.MatMulNBits"  # above level 1 it rounds its input, at 4 to int8
_NORM_PARTS, _NORM_STEPS = ("Sub", "Div", "Mul", "Add"), 4  # from the mean to the shifted result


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


def _add_before(graph: LoadedGraph, norm: ir.Node) -> FaultMatch | None:
    """Match the Add of rank 3 that may stand right before `norm` at load. The edge is its second addend."""
    for value in graph.stand_ins(operand(norm, 0)):
        add = value.producer()
        if add is None or op_name(add) != "Add":
            continue
        first, second = operands(add)
        if graph[first].dtype not in KERNEL_FLOATS or {graph.rank(first), graph.rank(second)} != {3}:
            continue
        earlier = graph.stand_ins(value)[-1].producer()
        if earlier is not None and earlier is not add and op_name(earlier) == "Add":
            continue  # this one adds zeros, and is dropped
        return FaultMatch(Input(add, 1), apart=((first, second),))
    return None


def norm_of_other_axes(graph: LoadedGraph, norm: ir.Node) -> FaultMatch | None:
    """The fusion looks neither at the axis nor at whether a weight is broadcast."""
    width = (graph[operand(norm, 0)].shape or ())[-1:]
    weights = [graph[weight].shape for weight in norm.inputs[1:] if weight is not None]
    is_spanned = all(dims is None or graph.are_equal(norm, dims, width) for dims in weights)
    if is_spanned and norm.attributes.get_int("axis", -1) in (-1, 2):
        return None
    return _add_before(graph, norm)


def norm_before_quantizer(graph: LoadedGraph, norm: ir.Node) -> FaultMatch | None:
    """A ReduceMean counts as a norm, since the runtime first fuses one that is spelled out."""
    match = _add_before(graph, norm)
    return match if match is not None and is_quantized(norm) else None


def norm_in_float16(graph: LoadedGraph, norm: ir.Node) -> FaultMatch | None:
    """`infer` withholds nothing here: it does not know that the model is for a GPU."""
    match = _add_before(graph, norm)
    if match is None or graph[operand(*match.edge)].dtype is not ir.DataType.FLOAT16:
        return None
    return FaultMatch(match.edge)


def respell_add(context: RewriteContext, match: FaultMatch) -> Plan:
    """Write `a + b` as a Sum, or as `a - (-b)` where the target has none. The fusion knows neither."""
    add = match.edge.node
    first, second = operands(add)
    if context.allowed("Sum"):
        return Plan({add.outputs[0]: new("Sum", first, second)})
    return Plan({add.outputs[0]: new("Sub", first, new("Neg", second))})


def respell_half_add(context: RewriteContext, match: FaultMatch) -> Plan | None:
    return None if context.target.half_skip_norm else respell_add(context, match)


@on("LayerNormalization")
def prevent_slow_fusion(context: RewriteContext) -> Plan | None:
    """This fusion is right, but slower on some targets. The report counts the Sum in its place."""
    if SKIP_LAYER_NORM not in context.target.avoids:
        return None
    match = _add_before(LoadedGraph(context.inferred), context.node)
    if match is None:
        return None
    add = match.edge.node
    if context.opset < SUM_BROADCASTS_OPSET and not context.same_dims(*add.inputs):
        return None
    total = new("Sum", *add.inputs)
    return Plan({add.outputs[0]: total}, fused=total)

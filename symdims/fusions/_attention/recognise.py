"""Tell what each node between the two products does, and that nothing else depends on them."""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from symdims._graph.walks import op_name
from symdims._ops import KEEP_ORDER
from symdims._ops.elementwise import is_inactive
from symdims._ops.layout import constant_axes
from symdims._ops.registry import kind
from symdims._ops.slicing import cuts
from symdims._rewriter.context import RewriteContext, operand, producer
from symdims._rewriter.plan import Declined
from symdims.fusions._attention.bounds import uniform
from symdims.fusions._attention.products import Product, as_product
from symdims.fusions._attention.search import QUANTIZED, Path, PathNode, find_path

LAYOUT = (*KEEP_ORDER, "Transpose")
_NEUTRAL = (*LAYOUT, "Cast")
_CHANGES = {"Add": (0, 1), "Sum": (0, 1), "Mul": (0, 1), "Where": (1, 2), "Max": (0, 1), "Sub": (0,), "Div": (0,)}
_CHANGES |= {"Tanh": (0,), "Concat": (0,)}


class Match(NamedTuple):
    scoring: Product
    mixing: Product
    path: list[ir.Value]  # every value from the scores to the weights
    steps: list[PathNode]  # what changes the scores, in order
    late_steps: list[PathNode]  # each Mul or Where that changes the weights
    has_guard: bool
    is_renormalised: bool  # after the late steps, each row that is not 0 is divided by its sum


def recognise(context: RewriteContext) -> Match | None:
    if (found := find_path(context)) is None:
        return None
    nodes = found.nodes
    if any(op_name(node) in QUANTIZED for node in (found.scoring, *nodes, found.mixing.node)):
        raise Declined("the scores or weights are quantized")
    for node in (found.scoring, *nodes, found.mixing.node):
        context.require_dims(node.outputs[0])
    scoring, mixing = as_product(context, found.scoring), as_product(context, found.mixing.node)
    if scoring is None or mixing is None:
        raise Declined("a product is no MatMul, and no Einsum that could be one")
    steps, helpers = _score_steps(context, found)
    late_steps = _weight_steps(context, found, [step.node for step in steps])
    guard = _nan_test(context, late_steps[0]) if late_steps else []
    late_steps, divisor = _without_renormalising(context, found, late_steps[len(guard) :])
    for node, port in late_steps:
        if node.op_type == "Div" or (node.op_type == "Where" and uniform(context, operand(node, 3 - port)) != 0):
            raise Declined("the weights are changed after the Softmax")
    helpers += guard + divisor
    path = [scoring.result.value, *(node.outputs[0] for node in nodes)]
    _require_private(path + [node.outputs[0] for node in helpers], {*nodes, *helpers, mixing.node})
    return Match(scoring, mixing, path, steps, late_steps, bool(guard), bool(divisor))


def softmax_axes(context: RewriteContext) -> list[int]:
    """Before opset 13, a Softmax also runs over all that follow its axis."""
    rank = context.result.rank
    first = context.node.attributes.get_int("axis", -1 if context.opset >= 13 else 1) % rank
    return [first] if context.opset >= 13 else list(range(first, rank))


def _score_steps(context: RewriteContext, found: Path) -> tuple[list[PathNode], list[ir.Node]]:
    """Also returns the ReduceMax of `x - ReduceMax(x)`, which the Softmax does anyway."""
    steps = [step for step in found.before if kind(step.node) not in _NEUTRAL]
    if any(step.node.op_type in ("Clip", "Min") for step in steps):
        raise Declined("the scores are capped or clipped")
    if any(step.port not in _CHANGES.get(kind(step.node) or "", ()) for step in steps):
        raise Declined("the scores pass an operator that is neither a scale nor a mask")
    if steps and steps[-1].node.op_type == "Sub":
        last = steps[-1].node
        peak = _of_each_row(context, "ReduceMax", operand(last, 1), operand(last, 0))
        if peak and not _is_rearranged(found, last, context.node):
            return steps[:-1], [peak]
    return steps, []


def _weight_steps(context: RewriteContext, found: Path, changes: list[ir.Node]) -> list[PathNode]:
    steps = [
        step
        for step in found.after
        if kind(step.node) not in _NEUTRAL
        and not (kind(step.node) == "Dropout" and context.decode(is_inactive, step.node))
    ]
    joins = [node for node in changes if node.op_type == "Concat"]
    if joins and not (joins == changes[-1:] and steps and _drops_sink(context, found, joins[0], steps.pop(0).node)):
        raise Declined("the scores are joined with others before the Softmax")
    if any(kind(step.node) not in ("Mul", "Where", "Div") for step in steps):
        raise Declined("the weights are changed after the Softmax")
    return steps


def _drops_sink(context: RewriteContext, found: Path, concat: ir.Node, cut: ir.Node) -> bool:
    """Whether this is `Softmax(Concat(scores, sink))[..., :-1]`, with one sink for each row."""
    if kind(cut) != "Slice" or _is_rearranged(found, concat, cut):
        return False
    scores, last = operand(concat, 0), context.result.rank - 1
    if (
        len(concat.inputs) != 2
        or concat.attributes.get_int("axis") not in (-1, last)
        or softmax_axes(context) != [last]
    ):
        return False
    is_prefix = all(each.start == 0 and each.step == 1 for each in context.decode(cuts, cut) or ())
    is_single = context.same_dims(concat.inputs[1], (*context.dims(scores)[:-1], 1))
    return bool(context.decode(cuts, cut)) and is_prefix and is_single and context.same_dims(cut.outputs[0], scores)


def _of_each_row(context: RewriteContext, op: str, reduced: ir.Value, rows: ir.Value) -> ir.Node | None:
    """The node, if `reduced` is `op` of `rows` over the Softmax's axes."""
    node = producer(reduced, op)
    if node is None or node.inputs[0] is not rows or not node.attributes.get_int("keepdims", 1):
        return None
    axes = sorted(axis % context[rows].rank for axis in context.decode(constant_axes, node) or ())
    return node if axes == softmax_axes(context) else None


def _is_rearranged(found: Path, first: ir.Node, last: ir.Node) -> bool:
    return any(node.op_type in LAYOUT for node in found.nodes[found.nodes.index(first) : found.nodes.index(last)])


def _nan_test(context: RewriteContext, step: PathNode) -> list[ir.Node]:
    """The IsNaN of `Where(IsNaN(p), 0, p)`."""
    node = step.node
    if node.op_type != "Where" or step.port != 2 or uniform(context, operand(node, 1)) != 0:
        return []
    test = producer(node.inputs[0], "IsNaN")
    return [test] if test is not None and test.inputs[0] is node.inputs[2] else []


def _without_renormalising(
    context: RewriteContext, found: Path, steps: list[PathNode]
) -> tuple[list[PathNode], list[ir.Node]]:
    """Takes `p / Where(sum > 0, sum, 1)` off the end, and a `Where(sum > 0, ..., 0)` around it. Returns its nodes."""
    at = next((index for index, step in enumerate(steps) if step.node.op_type == "Div" and step.port == 0), None)
    divisor = None if at is None else producer(steps[at].node.inputs[1], "Where")
    if at is None or divisor is None or uniform(context, operand(divisor, 2)) != 1:
        return steps, []
    if _is_rearranged(found, context.node, steps[-1].node):
        return steps, []
    total = _of_each_row(context, "ReduceSum", operand(divisor, 1), operand(steps[at].node, 0))
    test = producer(divisor.inputs[0], "Greater")
    if (
        total is None
        or test is None
        or test.inputs[0] is not total.outputs[0]
        or uniform(context, operand(test, 1)) != 0
    ):
        return steps, []
    for node, port in steps[at + 1 :]:
        is_same_test = node.op_type == "Where" and port == 1 and node.inputs[0] is test.outputs[0]
        if not is_same_test or uniform(context, operand(node, 2)) != 0:
            return steps, []
    return steps[:at], [total, test, divisor]


def _require_private(values: list[ir.Value], block: set[ir.Node]) -> None:
    for value in values:
        others = [user for user in value.consumers() if user not in block and user.op_type != "Shape"]
        if others or value.is_graph_output():
            raise Declined("the attention scores or weights are used elsewhere too")

"""Walk from a Softmax to the MatMul that makes its scores and to the one that uses its weights.

The walk crosses more operators than can be fused, so that a block which stays gets a reason in the
report. `match_attention` then sorts the nodes on the way, and checks that nothing else reads them.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from symdims._graph.walks import op_name
from symdims._ops import ELEMENTWISE, KEEP_ORDER, MOVES, VARIADIC
from symdims._ops.elementwise import is_inactive
from symdims._ops.registry import kind
from symdims._ops.slicing import cuts
from symdims._rewriter.context import RewriteContext, operand, operands, optional_operand, producer
from symdims._rewriter.matching import axis_of, known_rank, reduced_axes
from symdims._rewriter.plan import Declined
from symdims._rewriter.value_ranges import uniform
from symdims._rewriter.views import MAX_STEPS
from symdims.fusions._attention.block import CLIPPED, USED_ELSEWHERE, WEIGHTS_CHANGED

LAYOUT_OPS = (*KEEP_ORDER, "Transpose")
QUANTIZED_SOFTMAX = "com.microsoft.QLinearSoftmax"

# These tables give the inputs through which scores or weights may pass: for the quantized operators,
# for all that the walk crosses, and for those that can be fused.
_QUANTIZED = {
    **dict.fromkeys(["QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", QUANTIZED_SOFTMAX], (0,)),
    **dict.fromkeys(["com.microsoft.QuantizeLinear", "com.microsoft.DequantizeLinear"], (0,)),
    **dict.fromkeys(["com.microsoft.QLinearAdd", "com.microsoft.QLinearMul", "QLinearMatMul"], (0, 3)),
    **dict.fromkeys(["MatMulInteger", "com.microsoft.MatMulIntegerToFloat"], (0, 1)),
    "com.microsoft.QLinearWhere": (1, 4),
}
_MATMULS = (
    "MatMul",
    "Einsum",
    "Gemm",
    "QLinearMatMul",
    "MatMulInteger",
    "com.microsoft.FusedMatMul",
    "com.microsoft.MatMulIntegerToFloat",
)
_CROSSED = {
    **dict.fromkeys([*_MATMULS, *ELEMENTWISE, "Concat"], (0, 1)),
    **dict.fromkeys(VARIADIC, (0, 1, 2, 3)),
    **dict.fromkeys([*MOVES, "Clip", "Pad", "Dropout", "CastLike"], (0,)),
    **_QUANTIZED,
    "Where": (1, 2),
}
_FUSED: dict[str | None, tuple[int, ...]] = {
    **dict.fromkeys(["Add", "Sum", "Mul", "Max"], (0, 1)),
    **dict.fromkeys(["Sub", "Div", "Tanh", "Concat"], (0,)),
    "Where": (1, 2),
}
_NEUTRAL = (*LAYOUT_OPS, "Cast")
_MAX_PATH = 2 * MAX_STEPS  # A quantizer makes three nodes of each.
_MAX_SEEN = 16 * MAX_STEPS


class PathStep(NamedTuple):
    """The scores or weights enter `node` as its input number `port`."""

    node: ir.Node
    port: int

    def fill(self, context: RewriteContext) -> float | None:
        """Return the constant that a Where puts in their place. Return None for any other node."""
        if self.node.op_type != "Where":
            return None
        return uniform(context, operand(self.node, 3 - self.port))


class LabelledValue(NamedTuple):
    """Each axis has a label, as in an Einsum. Axes that only broadcast are numbered from the end."""

    value: ir.Value
    labels: tuple[str | int, ...]


class LabelledMatMul(NamedTuple):
    """A MatMul or an Einsum multiplies a batch of matrices, and sums over the label `summed`."""

    operands: list[LabelledValue]
    result: LabelledValue
    summed: str | int


class AttentionMatch(NamedTuple):
    """These nodes of the model make up one block."""

    score_matmul: LabelledMatMul
    value_matmul: LabelledMatMul
    path: list[ir.Value]  # It holds every value from the scores to the weights.
    score_steps: list[PathStep]  # They change the scores, in this order.
    weight_steps: list[PathStep]  # Each is a Mul or a Where that changes the weights.
    has_nan_guard: bool
    is_renormalised: bool


def match_attention(context: RewriteContext) -> AttentionMatch | None:
    """Return None if the Softmax is no attention. Raise `Declined` if it is, but cannot be fused."""
    after = _steps_to_value_matmul(context)
    if not after:
        return None
    last = after.pop()
    found = _find_score_matmul(context, operand(*last))
    if found is None:
        return None
    first, before = found

    nodes = [first]
    for step in (*before, PathStep(context.node, 0), *after, last):
        nodes.append(step.node)
    if any(op_name(node) in _QUANTIZED for node in nodes):
        raise Declined("the scores or weights are quantized")
    for node in nodes:
        context.require_dims(node.outputs[0])
    score_matmul = _labelled_matmul(context, first)
    value_matmul = _labelled_matmul(context, last.node)

    # Each `_take` function removes an idiom from the steps, and returns its nodes beside the path.
    score_steps = _score_steps(before)
    row_max = _take_row_max(context, nodes, score_steps)
    weight_steps = _weight_steps(context, nodes, score_steps, after)
    nan_guard = _take_nan_guard(context, weight_steps)
    renormalising = _take_renormalising(context, nodes, weight_steps)
    for step in weight_steps:
        if step.node.op_type != "Mul" and step.fill(context) != 0:
            raise Declined(WEIGHTS_CHANGED)

    inner_nodes = nodes[:-1] + row_max + nan_guard + renormalising
    for node in inner_nodes:
        readers = set(readers_of_elements(node.outputs[0]))
        if node.outputs[0].is_graph_output() or readers.difference(inner_nodes, [last.node]):
            raise Declined(USED_ELSEWHERE)
    path = [node.outputs[0] for node in nodes[:-1]]
    return AttentionMatch(
        score_matmul, value_matmul, path, score_steps, weight_steps, bool(nan_guard), bool(renormalising)
    )


def readers_of_elements(value: ir.Value) -> list[ir.Node]:
    return [node for node in value.consumers() if node.op_type != "Shape"]


def softmax_axes(context: RewriteContext) -> list[int]:
    rank = context.result.rank
    attributes = context.node.attributes
    if context.opset >= 13:
        return [attributes.get_int("axis", -1) % rank]
    # An older Softmax also runs over all axes that follow its own.
    return list(range(attributes.get_int("axis", 1) % rank, rank))


# The walks to the two MatMuls


def _steps_to_value_matmul(context: RewriteContext) -> list[PathStep]:
    """Return the steps to the nearest MatMul that reads the weights, with its own as the last."""
    pending: deque[tuple[ir.Value, list[PathStep]]] = deque([(context.node.outputs[0], [])])
    seen: set[ir.Node] = set()
    while pending and len(seen) < _MAX_SEEN:
        value, steps = pending.popleft()
        if _is_dead_end(context, value, steps):
            continue
        for node, port in value.uses():
            if node.graph is context.node.graph and node not in seen and port in _ports(node):
                seen.add(node)
                longer = [*steps, PathStep(node, port)]
                if op_name(node) in _MATMULS:
                    return longer
                pending.append((node.outputs[0], longer))
    return []


def _find_score_matmul(context: RewriteContext, weights: ir.Value) -> tuple[ir.Node, list[PathStep]] | None:
    """Prefer the nearest MatMul that is as large as the scores, because a bias may be a MatMul too."""
    nearest = None
    for node, steps in _matmuls_above(context):
        nearest = nearest or (node, steps)
        scores = context[node.outputs[0]]
        for other in (context.result, context[weights]):
            if None not in (scores.shape, other.shape) and context.table.equal(scores.size, other.size):
                return node, steps
    return nearest


def _matmuls_above(context: RewriteContext) -> Iterator[tuple[ir.Node, list[PathStep]]]:
    """Yield each MatMul of two activations that leads to the Softmax, nearest first, with its steps."""
    pending: deque[tuple[ir.Value, list[PathStep]]] = deque([(operand(context.node, 0), [])])
    seen: set[ir.Node] = set()
    while pending and len(seen) < _MAX_SEEN:
        value, steps = pending.popleft()
        node = value.producer()
        if node is None or node in seen or _is_dead_end(context, value, steps):
            continue
        seen.add(node)
        if op_name(node) not in _MATMULS:
            for port in _ports(node):
                pending.append((operand(node, port), [PathStep(node, port), *steps]))
        elif not any(_is_weight_matrix(context, operand(node, port)) for port in _ports(node)):
            yield node, steps


def _is_dead_end(context: RewriteContext, value: ir.Value, steps: list[PathStep]) -> bool:
    """Return True if the walk is too long, or has reached a vector, which cannot hold scores."""
    shape = context[value].shape
    return len(steps) > _MAX_PATH or (shape is not None and len(shape) < 2)


def _ports(node: ir.Node) -> list[int]:
    return [port for port in _CROSSED.get(op_name(node), ()) if optional_operand(node, port)]


def _is_weight_matrix(context: RewriteContext, value: ir.Value) -> bool:
    while node := producer(value, "Identity", "Transpose", "Cast", "DequantizeLinear"):
        value = operand(node, 0)
    is_stored = value.is_initializer() or producer(value, "Constant") is not None
    return is_stored and known_rank(context[value]) == 2


def _labelled_matmul(context: RewriteContext, node: ir.Node) -> LabelledMatMul:
    """Label the axes of `node`. Raise `Declined` unless it multiplies a batch of matrices."""
    no_matmul = Declined("a product is no MatMul, and no Einsum that could be one")
    equation = node.attributes.get_string("equation", "")
    if node.op_type == "MatMul":
        equation = "...ik,...kj->...ij"
    terms = equation.replace(" ", "").replace("->", ",").split(",")
    if kind(node) not in ("MatMul", "Einsum") or len(node.inputs) != 2 or len(terms) < 3:
        raise no_matmul

    labelled = []
    for value, term in zip([*operands(node), *node.outputs], terms):
        shape = context[value].shape
        if shape is None:
            raise no_matmul
        before, dots, after = term.partition("...")
        hidden = len(shape) - len(before + after) if dots else 0
        labels: tuple[str | int, ...] = (*before, *range(-hidden, 0), *after)
        if not len(set(labels)) == len(labels) == len(shape):
            raise no_matmul
        labelled.append(LabelledValue(value, labels))

    left, right, result = labelled
    summed = set(left.labels).difference(result.labels)
    if len(summed) != 1 or summed != set(right.labels).difference(result.labels):
        raise no_matmul
    return LabelledMatMul([left, right], result, summed.pop())


# The nodes between them


def _score_steps(before: list[PathStep]) -> list[PathStep]:
    """Return the steps that change the scores, each of which must be a scale, a mask or a cap."""
    steps = []
    for step in before:
        if step.node.op_type in ("Clip", "Min"):
            raise Declined(CLIPPED)
        if kind(step.node) not in _NEUTRAL:
            steps.append(step)
    for node, port in steps:
        if port not in _FUSED.get(kind(node), ()):
            raise Declined("the scores pass an operator that is neither a scale nor a mask")
    return steps


def _weight_steps(
    context: RewriteContext, nodes: list[ir.Node], score_steps: list[PathStep], after: list[PathStep]
) -> list[PathStep]:
    """Return the steps that change the weights, without the Slice that drops a sink."""
    steps = []
    for step in after:
        is_idle_dropout = kind(step.node) == "Dropout" and context.decode(is_inactive, step.node)
        if kind(step.node) not in _NEUTRAL and not is_idle_dropout:
            steps.append(step)
    for step in score_steps:
        if step.node.op_type == "Concat":
            # A sink is the last change to the scores, and the first to the weights drops it.
            if step != score_steps[-1] or not steps or not _drops_sink(context, nodes, step.node, steps[0].node):
                raise Declined("the scores are joined with others before the Softmax")
            del steps[0]
    if any(kind(step.node) not in ("Mul", "Where", "Div") for step in steps):
        raise Declined(WEIGHTS_CHANGED)
    return steps


def _drops_sink(context: RewriteContext, nodes: list[ir.Node], concat: ir.Node, slicing: ir.Node) -> bool:
    """Return True for `Softmax(Concat(scores, sink))[..., :-1]`, with one sink for each row."""
    if kind(slicing) != "Slice" or len(concat.inputs) != 2 or _is_rearranged(nodes, concat, slicing):
        return False
    last = context.result.rank - 1
    if axis_of(concat) not in (-1, last) or softmax_axes(context) != [last]:
        return False
    made = context.decode(cuts, slicing)
    if not made or any(cut.start != 0 or cut.step != 1 for cut in made):
        return False
    scores, sink = operands(concat)
    return context.same_dims(sink, (*context.dims(scores)[:-1], 1)) and context.same_dims(slicing.outputs[0], scores)


def _take_row_max(context: RewriteContext, nodes: list[ir.Node], steps: list[PathStep]) -> list[ir.Node]:
    """Remove a last `x - ReduceMax(x)`, which the Softmax computes anyway."""
    if not steps or steps[-1].node.op_type != "Sub":
        return []
    sub = steps[-1].node
    row_max = _row_reduction(context, "ReduceMax", *operands(sub))
    if row_max is None or _is_rearranged(nodes, sub, context.node):
        return []
    steps.pop()
    return [row_max]


def _take_nan_guard(context: RewriteContext, steps: list[PathStep]) -> list[ir.Node]:
    """Remove a first `Where(IsNaN(p), 0, p)`."""
    if not steps or steps[0].port != 2 or steps[0].fill(context) != 0:
        return []
    condition, _, weights = steps[0].node.inputs
    test = producer(condition, "IsNaN")
    if test is None or test.inputs[0] is not weights:
        return []
    del steps[0]
    return [test]


def _take_renormalising(context: RewriteContext, nodes: list[ir.Node], steps: list[PathStep]) -> list[ir.Node]:
    """Remove a last `p / Where(sum > 0, sum, 1)`, and any `Where(sum > 0, ..., 0)` around it."""
    divisions = [step for step in steps if step.node.op_type == "Div" and step.port == 0]
    if not divisions or _is_rearranged(nodes, context.node, steps[-1].node):
        return []
    weights, divisor = operands(divisions[0].node)
    where = producer(divisor, "Where")
    if where is None:
        return []
    condition, total, one = operands(where)
    reduction = _row_reduction(context, "ReduceSum", weights, total)
    test = producer(condition, "Greater")
    if reduction is None or test is None or test.inputs[0] is not total:
        return []
    if uniform(context, one) != 1 or uniform(context, operand(test, 1)) != 0:
        return []
    start = steps.index(divisions[0])
    for step in steps[start + 1 :]:
        if step.port != 1 or step.node.inputs[0] is not condition or step.fill(context) != 0:
            return []
    del steps[start:]
    return [reduction, test, where]


def _row_reduction(context: RewriteContext, op_type: str, rows: ir.Value, reduced: ir.Value) -> ir.Node | None:
    """Return the node that computes `reduced`, if it reduces `rows` over the Softmax's axes."""
    node = producer(reduced, op_type)
    if node is None or node.inputs[0] is not rows or not node.attributes.get_int("keepdims", 1):
        return None
    return node if list(reduced_axes(context, node)) == softmax_axes(context) else None


def _is_rearranged(nodes: list[ir.Node], first: ir.Node, last: ir.Node) -> bool:
    between = nodes[nodes.index(first) : nodes.index(last)]
    return any(node.op_type in LAYOUT_OPS for node in between)

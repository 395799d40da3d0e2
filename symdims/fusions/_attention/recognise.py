"""From a Softmax, find the product that makes its scores and the one that uses its weights."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import onnx_ir as ir

from symdims._algebra.expr import product
from symdims._inference.ops.elementwise import is_inactive
from symdims._inference.ops.layout import KEEP_ORDER, constant_axes, permutation
from symdims._rewriting.plan import Declined
from symdims._rewriting.site import Site, operand, producer
from symdims._rewriting.understood import kind
from symdims._rewriting.views import MAX_STEPS
from symdims.fusions._attention.bounds import uniform
from symdims.fusions._attention.products import Labelled, Product, as_product

_NEUTRAL = (*KEEP_ORDER, "Cast")
# The inputs through which scores may pass. The search also crosses operators that cannot fuse, to report them.
_SCORE_INPUTS = {"Add": (0, 1), "Sum": (0, 1), "Mul": (0, 1), "Where": (1, 2), "Max": (0, 1), "Sub": (0,), "Div": (0,)}
_OBSTACLES = ("Tanh", "Clip", "Min")


class PathNode(NamedTuple):
    """A node on the path, and the input by which the path enters it."""

    node: ir.Node
    port: int


class Match(NamedTuple):
    scoring: Product
    steps: list[PathNode]  # what changes the scores, in order
    mixing: Product
    weights: Labelled  # the operand of `mixing`, labelled in the order of the Softmax's axes
    has_guard: bool
    path: list[ir.Value]  # every value from the scores to the weights


def recognise(site: Site) -> Match | None:
    softmax = site.node
    if len(site[softmax.outputs[0]].shape or ()) < 2:
        return None
    if (found := _find_scoring(site)) is None or (used := _find_mixing(site)) is None:
        return None
    (scoring, before), (mixing, after) = found, used
    rank = site[softmax.outputs[0]].rank
    if softmax.attributes.get_int("axis", -1 if site.opset >= 13 else 1) not in (-1, rank - 1):
        raise Declined("the Softmax is not over the last axis")
    if any(step.node.op_type in _OBSTACLES for step in before):
        raise Declined("the scores are capped or clipped")
    nodes = [step.node for step in (*before, PathNode(softmax, 0), *after[:-1])]
    path = [scoring.result.value, *(node.outputs[0] for node in nodes)]
    guards = [test for step in after if (test := _nan_test(site, step))]
    is_transposed = _check_weights(site, after[:-1])
    steps = [step for step in before if step.node.op_type not in _NEUTRAL]
    helpers = list(guards)
    if steps and (peak := _row_maximum(site, steps[-1].node)):
        helpers.append(peak)
        steps.pop()
    _require_private(path + [node.outputs[0] for node in helpers], {*nodes, *helpers, mixing.node})
    _require_same_matrices(site, path)
    weights = mixing.operands[after[-1].port]
    if is_transposed:
        weights = weights._replace(labels=(*weights.labels[:-2], weights.labels[-1], weights.labels[-2]))
    if weights.labels[-1] != mixing.summed:
        raise Declined("the weights are not summed over the keys")
    return Match(scoring, steps, mixing, weights, bool(guards), path)


def _find_scoring(site: Site) -> tuple[Product, list[PathNode]] | None:
    """The nearest product as large as the scores, if there is one: a bias may be a product too."""
    found = list(_products_above(site))
    size = site.result.size
    return min(found, key=lambda each: not site.table.equal(site[each[0].result.value].size, size), default=None)


def _products_above(site: Site) -> Iterator[tuple[Product, list[PathNode]]]:
    pending: deque[tuple[ir.Value, list[PathNode]]] = deque([(operand(site.node, 0), [])])
    seen = set()
    while pending:
        value, steps = pending.popleft()
        node = value.producer()
        if node is None or node in seen or len(steps) > MAX_STEPS or len(site[value].shape or ()) < 2:
            continue
        seen.add(node)
        if (found := as_product(site, node)) is not None:
            if not any(_is_weight_matrix(site, each.value) for each in found.operands):
                yield found, steps
        elif kind(node) in (*_SCORE_INPUTS, *_NEUTRAL, *_OBSTACLES):
            ports = _SCORE_INPUTS.get(node.op_type, (0,))[: len(node.inputs)]
            pending += [(operand(node, i), [PathNode(node, i), *steps]) for i in ports]


def _is_weight_matrix(site: Site, value: ir.Value) -> bool:
    while (node := producer(value, "Identity", "Transpose", "Cast", "DequantizeLinear")) is not None:
        value = operand(node, 0)
    is_stored = value.is_initializer() or producer(value, "Constant") is not None
    return is_stored and len(site[value].shape or ()) == 2


def _find_mixing(site: Site) -> tuple[Product, list[PathNode]] | None:
    """The product that reads the weights, and the steps to it, its own included."""
    pending: deque[tuple[ir.Value, list[PathNode]]] = deque([(site.node.outputs[0], [])])
    seen = set()
    while pending:
        value, steps = pending.popleft()
        if len(steps) > MAX_STEPS or len(site[value].shape or ()) < 2:
            continue
        for node, index in value.uses():
            if node.graph is not site.node.graph or node in seen:
                continue
            seen.add(node)
            if (found := as_product(site, node)) is not None:
                return found, [*steps, PathNode(node, index)]
            if kind(node) in (*_NEUTRAL, "Dropout", "Transpose", "Where", "Mul"):
                pending.append((node.outputs[0], [*steps, PathNode(node, index)]))
    return None


def _row_maximum(site: Site, node: ir.Node) -> ir.Node | None:
    """The ReduceMax of `x - ReduceMax(x)`, which the Softmax does anyway."""
    peak = producer(node.inputs[1], "ReduceMax") if node.op_type == "Sub" else None
    if peak is None or peak.inputs[0] is not node.inputs[0] or not peak.attributes.get_int("keepdims", 1):
        return None
    axes = site.decode(constant_axes, peak)
    return peak if list(axes or ()) in ([-1], [site[node.outputs[0]].rank - 1]) else None


def _nan_test(site: Site, step: PathNode) -> ir.Node | None:
    """The IsNaN of `Where(IsNaN(p), 0, p)`."""
    node = step.node
    if node.op_type != "Where" or step.port != 2 or uniform(site, operand(node, 1)) != 0:
        return None
    test = producer(node.inputs[0], "IsNaN")
    return test if test is not None and test.inputs[0] is node.inputs[2] else None


def _check_weights(site: Site, steps: list[PathNode]) -> bool:
    """Nothing may change the weights on their way. Returns whether their last two axes are swapped."""
    is_transposed = False
    for step in steps:
        node = step.node
        is_idle_dropout = node.op_type == "Dropout" and site.decode(is_inactive, node)
        if node.op_type == "Transpose":
            axes = list(range(site[node.outputs[0]].rank))
            if site.decode(permutation, node) != [*axes[:-2], axes[-1], axes[-2]]:
                raise Declined("the weights are rearranged after the Softmax")
            is_transposed = not is_transposed
        elif not (node.op_type in _NEUTRAL or _nan_test(site, step) or is_idle_dropout):
            raise Declined("the weights are changed after the Softmax")
    return is_transposed


def _require_private(values: list[ir.Value], block: set[ir.Node]) -> None:
    for value in values:
        others = [user for user in value.consumers() if user not in block and user.op_type != "Shape"]
        if others or value.is_graph_output():
            raise Declined("the attention scores or weights are used elsewhere too")


def _require_same_matrices(site: Site, path: list[ir.Value]) -> None:
    """Reshapes may regroup the leading axes alone, and no mask may broadcast the scores to more."""
    for earlier, later in pairwise(path):
        node = later.producer()
        assert node is not None
        if node.op_type != "Transpose":
            a, b = site[earlier].dims, site[later].dims
            is_reshape = node.op_type in KEEP_ORDER
            reason = "a Reshape regroups the queries or keys" if is_reshape else "a mask may be larger than the scores"
            site.require_equal(reason, (product(a[:-2]), product(b[:-2])), *zip(a[-2:], b[-2:]))

"""From a Softmax, find the product that makes its scores and the one that uses its weights.

The search crosses more than can be fused, so that a block that stays has a reason.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import onnx_ir as ir

from symdims._graph.walks import op_name
from symdims._ops import ELEMENTWISE, MOVES, VARIADIC
from symdims._rewriter.context import RewriteContext, operand, producer
from symdims._rewriter.views import MAX_STEPS

QUANTIZED_SOFTMAX = "com.microsoft.QLinearSoftmax"
QUANTIZED = {
    **dict.fromkeys(["QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", QUANTIZED_SOFTMAX], (0,)),
    **dict.fromkeys(["com.microsoft.QuantizeLinear", "com.microsoft.DequantizeLinear"], (0,)),
    **dict.fromkeys(["com.microsoft.QLinearAdd", "com.microsoft.QLinearMul", "QLinearMatMul"], (0, 3)),
    **dict.fromkeys(["MatMulInteger", "com.microsoft.MatMulIntegerToFloat"], (0, 1)),
    "com.microsoft.QLinearWhere": (1, 4),
}
_PRODUCTS = ("MatMul", "Einsum", "Gemm", "com.microsoft.FusedMatMul", *(op for op in QUANTIZED if "MatMul" in op))
# The inputs through which scores or weights may pass.
_PORTS = {
    **dict.fromkeys([*_PRODUCTS, *ELEMENTWISE, "Concat"], (0, 1)),
    **dict.fromkeys(VARIADIC, (0, 1, 2, 3)),
    **dict.fromkeys([*MOVES, "Clip", "Pad", "Dropout", "CastLike"], (0,)),
    **QUANTIZED,
    "Where": (1, 2),
}
_MAX_PATH = 2 * MAX_STEPS  # a quantizer makes three nodes of each
_MAX_SEEN = 16 * MAX_STEPS


class PathNode(NamedTuple):
    """A node on the path, and the input by which the path enters it."""

    node: ir.Node
    port: int


class Path(NamedTuple):
    scoring: ir.Node
    before: list[PathNode]
    softmax: ir.Node
    after: list[PathNode]
    mixing: PathNode

    @property
    def nodes(self) -> list[ir.Node]:
        """Those between the products."""
        return [*(step.node for step in self.before), self.softmax, *(step.node for step in self.after)]


def find_path(context: RewriteContext) -> Path | None:
    if _is_vector(context, context.node.outputs[0]) or (used := _to_mixing(context)) is None:
        return None
    # The nearest product as large as the scores, if there is one: a bias may be a product too.
    found = list(_products_above(context))
    ends = context.node.outputs[0], operand(*used[-1])
    fitting = (each for each in found if any(_is_same_size(context, each[0].outputs[0], end) for end in ends))
    return Path(*next(fitting, found[0]), context.node, used[:-1], used[-1]) if found else None


def _is_same_size(context: RewriteContext, *pair: ir.Value) -> bool:
    return all(context[each].shape is not None for each in pair) and context.table.equal(
        *(context[each].size for each in pair)
    )


def _is_vector(context: RewriteContext, value: ir.Value) -> bool:
    return (shape := context[value].shape) is not None and len(shape) < 2


def _ports(node: ir.Node) -> list[int]:
    return [port for port in _PORTS.get(op_name(node), ()) if port < len(node.inputs) and node.inputs[port] is not None]


def _products_above(context: RewriteContext) -> Iterator[tuple[ir.Node, list[PathNode]]]:
    pending: deque[tuple[ir.Value, list[PathNode]]] = deque([(operand(context.node, 0), [])])
    seen: set[ir.Node] = set()
    while pending and len(seen) < _MAX_SEEN:
        value, steps = pending.popleft()
        node = value.producer()
        if node is None or node in seen or len(steps) > _MAX_PATH or _is_vector(context, value):
            continue
        seen.add(node)
        if op_name(node) not in _PRODUCTS:
            pending += [(operand(node, port), [PathNode(node, port), *steps]) for port in _ports(node)]
        elif not any(_is_weight_matrix(context, operand(node, port)) for port in _ports(node)):
            yield node, steps


def _is_weight_matrix(context: RewriteContext, value: ir.Value) -> bool:
    while (node := producer(value, "Identity", "Transpose", "Cast", "DequantizeLinear")) is not None:
        value = operand(node, 0)
    is_stored = value.is_initializer() or producer(value, "Constant") is not None
    return is_stored and len(context[value].shape or ()) == 2


def _to_mixing(context: RewriteContext) -> list[PathNode] | None:
    """The steps to the product that reads the weights, its own included."""
    pending: deque[tuple[ir.Value, list[PathNode]]] = deque([(context.node.outputs[0], [])])
    seen: set[ir.Node] = set()
    while pending and len(seen) < _MAX_SEEN:
        value, steps = pending.popleft()
        if len(steps) > _MAX_PATH or _is_vector(context, value):
            continue
        for node, index in value.uses():
            if node.graph is context.node.graph and node not in seen and index in _ports(node):
                seen.add(node)
                if op_name(node) in _PRODUCTS:
                    return [*steps, PathNode(node, index)]
                pending.append((node.outputs[0], [*steps, PathNode(node, index)]))
    return None

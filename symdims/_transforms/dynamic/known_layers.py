"""Recognize the constants of common layers, which may equal a function of a size by chance."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from symdims._graph.walks import all_nodes, reachable
from symdims._rewriter.context import GraphFacts, operand
from symdims._rewriter.matching import known_rank

PIXEL_SCALES = (255, 127.5)
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Pow", "Cast")
_AROUND_SCORES = (*_ARITHMETIC, "Sqrt", "Where", "Transpose", "Reshape", "Expand", "Concat", "Slice", "Neg")
_COUNTING = (*_ARITHMETIC, "Mod", "Where", "Gather")
_WITH_BIAS = ("Gemm", "Conv", "ConvTranspose", "LayerNormalization", "BatchNormalization")
_MIN_LEARNED = 5  # A box has four numbers, and each may come from the image's size.
_GELU = (2, math.sqrt(2), 0.044715, math.sqrt(2 / math.pi))


class KnownLayers:
    """Holds the numbers that each node is expected to have, as a part of a known layer."""

    def __init__(self, context: GraphFacts) -> None:
        self._facts = context
        self._expected: dict[ir.Node, dict[float, str]] = defaultdict(dict)
        self._windows: set[int] = set()  # These are the kernel sizes and strides of all convolutions.
        nodes = all_nodes(context.model.graph)
        for node in nodes:
            if node.op_type == "Conv":
                self._windows.update(node.attributes.get_ints("strides", ()))
                self._windows.update(node.attributes.get_ints("kernel_shape", ()))
        for node in nodes:
            self._recognize(node)

    def meaning(self, node: ir.Node, array: NDArray[Any]) -> str | None:
        """Return what a constant is in `node`, if the layer calls for that number or its inverse."""
        numbers = array.ravel()
        if is_angle(node) and array.size > 1 and numbers[0] == 1 and (np.diff(numbers) < 0).all():
            return "the first of some frequencies"
        if _takes_bias(node) and _looks_learned(array):
            return "the first number of a learned bias"
        for expected, meaning in self._expected[node].items():
            if array.size == 1 and np.isclose(numbers, [expected, 1 / expected], 1e-3, 0).any():
                return meaning
            if array.size == 3 and (numbers % 1).all() and expected in PIXEL_SCALES:
                return "a number for each colour"
        return None

    def _recognize(self, node: ir.Node) -> None:
        """Note the constants that are expected around `node`, if it is part of a common layer."""
        op, users, result = node.op_type, node.successors(), self._facts[node.outputs[0]]
        if op == "Softmax":
            scores = _upstream(node, _AROUND_SCORES)
            for matmul in scores:
                if matmul.op_type in ("MatMul", "Einsum"):
                    self._expect_roots(scores + _upstream(matmul, _AROUND_SCORES), operand(matmul, 0))
        elif "Attention" in op:
            heads = node.attributes.get_int("num_heads") or node.attributes.get_int("q_num_heads") or 1
            self._expect_roots(_upstream(node, _AROUND_SCORES), operand(node, 0), heads)
        elif op == "Gather" and self._facts.stored(operand(node, 0)):
            self._expect_roots(users, node.outputs[0])
        elif op in ("Erf", "Tanh") and any(user.op_type == "Add" for user in users):
            self._expect(_around(node), _GELU, "a part of Gelu")
        elif op == "Sigmoid":
            self._expect(node.predecessors(), [1.702], "a part of Gelu")
        elif op == "Clip" and _operators_before(node, ["Add"]) & {"Conv", "ConvTranspose", "BatchNormalization"}:
            self._expect(_around(node), [3, 6], "a part of Relu6 or HardSwish")
        elif op == "Pow":
            self._expect([node], [2, 3], "an exponent")
        elif op in ("Sub", "Div", "Mod") and result.dtype is ir.DataType.INT64:
            # A speech model works out how many frames its convolutions make of the samples in a mask.
            if _operators_before(node, _COUNTING) & {"ReduceSum", "CumSum"}:
                self._expect([node], self._windows, "the kernel size or stride of a Conv")
        elif op in _ARITHMETIC and known_rank(result) == 4:
            if _operators_before(node, _AROUND_SCORES) <= {*_ARITHMETIC, "Transpose", "Constant"}:
                self._expect([node], [2, *PIXEL_SCALES], "the range of a pixel")

    def _expect_roots(self, nodes: Collection[ir.Node], vectors: ir.Value, heads: int = 1) -> None:
        """Expect the root of the vectors' size. Attention may split it between query and key."""
        size = (self._facts[vectors].shape or [0])[-1]
        if isinstance(size, int) and size > 0:
            root = math.sqrt(size / heads)
            self._expect(nodes, [root, math.sqrt(root)], "the root of a feature size")

    def _expect(self, nodes: Collection[ir.Node], numbers: Collection[float], meaning: str) -> None:
        for node in nodes:
            self._expected[node].update(dict.fromkeys(numbers, meaning))


def is_angle(node: ir.Node) -> bool:
    """Return True if the node multiplies positions by frequencies, for a Sin and a Cos."""
    return node.op_type == "Mul" and {"Sin", "Cos"} <= {user.op_type for user in node.successors()}


def _takes_bias(node: ir.Node) -> bool:
    if node.op_type == "Add":
        return any(source.op_type == "MatMul" for source in node.predecessors())
    return node.op_type in _WITH_BIAS


def _looks_learned(array: NDArray[Any]) -> bool:
    """Return True for a vector of many unlike numbers, of both signs and in no order. Sizes give no such vector."""
    if array.ndim != 1 or array.dtype.kind != "f" or len(np.unique(np.abs(array))) < _MIN_LEARNED:
        return False
    steps = np.diff(array)
    return bool(array.min() < 0 < array.max() and steps.min() < 0 < steps.max())


def _upstream(start: ir.Node, through: Collection[str]) -> list[ir.Node]:
    """Return `start` and the nodes before it, up to the first whose operator is not in `through`."""

    def sources(node: ir.Node) -> Sequence[ir.Node]:
        if node is start or node.op_type in through:
            return node.predecessors()
        return ()

    return list(reachable([start], sources))


def _operators_before(start: ir.Node, through: Collection[str]) -> set[str]:
    return {node.op_type for node in _upstream(start, through)}


def _around(start: ir.Node) -> set[ir.Node]:
    """Return the nodes that at most four arithmetic operators connect to `start`."""
    found = {start}
    for _ in range(4):
        for node in list(found):
            neighbours = (*node.predecessors(), *node.successors())
            found.update(each for each in neighbours if each.op_type in _ARITHMETIC)
    return found

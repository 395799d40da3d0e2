"""Recognize the constants of common layers, which may equal a function of a size by chance."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from symdims._dynamic.formulas import PIXEL_SCALES
from symdims._graphs import all_nodes
from symdims._rewriting.site import Site, operand

_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Pow", "Cast")
_AROUND_SCORES = (*_ARITHMETIC, "Sqrt", "Where", "Transpose", "Reshape", "Expand", "Concat", "Slice", "Neg")
_COUNTING = (*_ARITHMETIC, "Mod", "Where", "Gather")
_GELU = (2, math.sqrt(2), 0.044715, math.sqrt(2 / math.pi))


class Idioms:
    """The numbers that each node is expected to hold as a part of a known layer."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._expected: dict[ir.Node, dict[float, str]] = defaultdict(dict)
        nodes = all_nodes(site.editor.model.graph)
        windows: set[int] = set()
        for node in nodes:
            self._recognize(node)
            if node.op_type == "Conv":
                windows.update(node.attributes.get_ints("strides", ()), node.attributes.get_ints("kernel_shape", ()))
        # A speech model works out how many frames its convolutions make of the samples that a mask counts.
        for node in nodes:
            if node.op_type in ("Sub", "Div", "Mod") and site[node.outputs[0]].dtype is ir.DataType.INT64:
                if any(each.op_type in ("ReduceSum", "CumSum") for each in _upstream(node, _COUNTING)):
                    self._expect([node], windows, "the kernel size or stride of a Conv")

    def meaning(self, node: ir.Node, array: NDArray[Any]) -> str | None:
        """Return what a constant is in `node`, if the layer calls for that number or its inverse."""
        if self.is_angle(node) and array.size > 1 and array.flat[0] == 1 and (np.diff(array.ravel()) < 0).all():
            return "the first of some frequencies"
        for expected, meaning in self._expected[node].items():
            if array.size == 1 and np.isclose(array.item(), [expected, 1 / expected], 1e-3, 0).any():
                return meaning
            if array.size == 3 and expected in PIXEL_SCALES and len({0, 1, *array.flat}) == 5:
                return "a number for each colour"
        return None

    @staticmethod
    def is_angle(node: ir.Node) -> bool:
        """Return True if the node multiplies positions by frequencies, for a Sin and a Cos."""
        return node.op_type == "Mul" and {"Sin", "Cos"} <= {user.op_type for user in node.successors()}

    def _recognize(self, node: ir.Node) -> None:
        op, users = node.op_type, node.successors()
        if op == "Softmax":
            scores = _upstream(node, _AROUND_SCORES)
            for matmul in scores:
                if matmul.op_type in ("MatMul", "Einsum"):
                    self._expect_roots([*scores, *_upstream(matmul, _AROUND_SCORES)], operand(matmul, 0), 1)
        elif "Attention" in op:
            heads = node.attributes.get_int("num_heads") or node.attributes.get_int("q_num_heads") or 1
            self._expect_roots(_upstream(node, _AROUND_SCORES), operand(node, 0), heads)
        elif op == "Gather" and self._site.stored(operand(node, 0)):
            self._expect_roots(users, node.outputs[0], 1)
        elif op in ("Erf", "Tanh") and any(user.op_type == "Add" for user in users):
            self._expect(_around(node), _GELU, "a part of Gelu")
        elif op == "Sigmoid":
            self._expect(node.predecessors(), [1.702], "a part of Gelu")
        elif op == "Clip" and any(each.op_type.startswith(("Conv", "BatchNorm")) for each in _upstream(node, ["Add"])):
            self._expect(_around(node), [3, 6], "a part of Relu6 or HardSwish")
        elif op == "Pow":
            self._expect([node], [2, 3], "an exponent")
        if op in _ARITHMETIC and len(self._site[node.outputs[0]].shape or ()) == 4:
            if all(each.op_type in (*_ARITHMETIC, "Transpose", "Constant") for each in _upstream(node, _AROUND_SCORES)):
                self._expect([node], [2, *PIXEL_SCALES], "the range of a pixel")

    def _expect_roots(self, nodes: Collection[ir.Node], vectors: ir.Value, heads: int) -> None:
        """Expect the root of the vectors' size. Attention may split it between query and key."""
        for size in (self._site[vectors].shape or ())[-1:]:
            if isinstance(size, int) and size > 0:
                self._expect(nodes, [(size / heads) ** 0.5, (size / heads) ** 0.25], "the root of a feature size")

    def _expect(self, nodes: Collection[ir.Node], numbers: Collection[float], meaning: str) -> None:
        for node in nodes:
            self._expected[node].update(dict.fromkeys(numbers, meaning))


def _upstream(start: ir.Node, through: Collection[str]) -> list[ir.Node]:
    """Return `start` and the nodes before it, up to the first whose operator is not in `through`."""
    found = [start]
    for node in found:
        if node is start or node.op_type in through:
            found += [each for each in node.predecessors() if each not in found]
    return found


def _around(start: ir.Node) -> set[ir.Node]:
    """Return the nodes that at most four arithmetic operators connect to `start`."""
    found = {start}
    for _ in range(4):
        for node in list(found):
            found.update(each for each in (*node.predecessors(), *node.successors()) if each.op_type in _ARITHMETIC)
    return found

"""How far rounding may move a tensor: that depends on the types in which it was computed."""

from __future__ import annotations

import onnx_ir as ir

from symdims._graphs import subgraphs
from symdims._inference.result import Inference
from symdims._verify.inputs.roles import keeps_values
from symdims._verify.lineage import sources

_LIMITS = {ir.DataType.BFLOAT16: 5e-2, ir.DataType.FLOAT16: 5e-3, ir.DataType.FLOAT: 1e-4, ir.DataType.DOUBLE: 1e-6}
_USUAL = _LIMITS[ir.DataType.FLOAT]


class Tolerances:
    """A tensor has the limit of the coarsest float type that was rounded to on the way to it.

    Stored weights and inputs are exact in any type, and so is whatever passes through an integer or a bool.
    """

    def __init__(self, shapes: Inference) -> None:
        self._shapes = shapes
        self._inherited: dict[ir.Value, float] = {}
        self._walk(shapes.model.graph)

    def __getitem__(self, value: ir.Value) -> float:
        return max(self._inherited.get(value, 0.0), self._own(value) or _USUAL)

    def _own(self, value: ir.Value) -> float:
        dtype = self._shapes.info(value).dtype
        return _USUAL if dtype is None else _LIMITS.get(dtype, 0.0)

    def _walk(self, graph: ir.Graph) -> None:
        for node in graph:
            for body in subgraphs(node):
                self._walk(body)
            for value in node.outputs:
                if own := self._own(value):
                    limits = [self._inherited.get(source, 0.0) for source in sources(value)]
                    self._inherited[value] = max([own if self._rounds(node, own) else 0.0, *limits])

    def _rounds(self, node: ir.Node, limit: float) -> bool:
        if node.op_type == "Cast" and (operand := node.inputs[0]) is not None:
            return 0 < self._own(operand) < limit
        return not keeps_values(node) and node.op_type not in ("Constant", "ConstantOfShape", "If")

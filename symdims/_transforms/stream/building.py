"""Add nodes to a graph, and compute sizes in it."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from symdims._algebra.expr import Atom, Dim, Kind, exact_quotient
from symdims._algebra.printer import show
from symdims._errors import SymdimsError
from symdims._ops.tensor import Tensor
from symdims._rewriter.names import NameGenerator
from symdims._rewriter.plan import Operand, Output, Planned, in_form_of_opset, ints, new
from symdims._rewriter.plan_builder import plan_polynomial


class NodeWriter:
    """Appends planned nodes to a graph, each of them once. The graph is sorted afterwards."""

    def __init__(self, graph: ir.Graph, opset: int) -> None:
        self.graph = graph
        self.names = NameGenerator(graph)
        self._opset = opset
        self._written: dict[Planned, ir.Node] = {}

    def write(self, x: Operand) -> ir.Value:
        if isinstance(x, ir.Value):
            return x
        if isinstance(x, Output):
            return self._node(x.node).outputs[x.position]
        if isinstance(x, Planned):
            return self._node(x).outputs[0]
        return self.write(new("Constant", value=ir.tensor(x)))

    def _node(self, planned: Planned) -> ir.Node:
        if planned not in self._written:
            operands, attributes = in_form_of_opset(planned, self._opset)
            inputs = [None if each is None else self.write(each) for each in operands]
            domain, _, op_type = planned.op.rpartition(".")
            outputs = [ir.Value(name=self.names.fresh(op_type.lower())) for _ in range(planned.output_count)]
            node = ir.node(op_type, inputs, attributes, domain=domain, outputs=outputs)
            node.name = self.names.fresh(f"symdims/stream/{op_type}")
            self.graph.append(node)
            self._written[planned] = node
        return self._written[planned]


class SizeBuilder:
    """Computes formulas from the sizes that it has been shown. A size is a vector of one int64."""

    def __init__(self) -> None:
        self._known: dict[Dim, Operand] = {}

    def define(self, dim: Dim, size: Operand) -> None:
        if not isinstance(dim, int):
            self._known.setdefault(dim, size)

    def measure(self, x: Operand, dims: Sequence[Dim]) -> None:
        """Let sizes be read off `x`, unless there is a way to compute them already."""
        for axis, dim in enumerate(dims):
            if not isinstance(dim, int) and dim not in self._known:
                self.define(dim, new("Gather", new("Shape", x), ints([axis])))

    def knows(self, dim: Dim) -> bool:
        try:
            self.size(dim)
        except SymdimsError:
            return False
        return True

    def size(self, dim: Dim) -> Operand:
        if isinstance(dim, int):
            return ints([dim])
        if dim not in self._known:
            self._known[dim] = plan_polynomial(dim, self._atom)
        return self._known[dim]

    def scalar(self, dim: Dim) -> Operand:
        if isinstance(dim, int):
            return ints(dim)
        return new("Squeeze", self.size(dim), axes=[0])

    def vector(self, dims: Sequence[Dim]) -> Operand:
        if all(isinstance(dim, int) for dim in dims):
            return ints(dims)
        return new("Concat", *map(self.size, dims), axis=0)

    def tensor(self, like: Tensor, elements: Sequence[Dim]) -> Operand:
        """Return a tensor of these elements, with the type and shape of `like`."""
        assert like.dtype is not None
        shaped = new("Reshape", self.vector(elements), np.array(like.dims, np.int64))
        return new("Cast", shaped, to=int(like.dtype))

    def reshape(self, x: Operand, dims: Sequence[Dim]) -> Operand:
        return new("Reshape", x, self.vector(dims), allowzero=1)

    def _atom(self, atom: Atom) -> Operand:
        if atom.dim in self._known:
            return self._known[atom.dim]
        if not atom.args:
            for known, size in self._known.items():
                times = exact_quotient(known, atom.dim)
                if isinstance(times, int):
                    return new("Div", size, ints([times]))
            raise SymdimsError(f"no input of the step tells the size {show(atom.dim)}")
        parts = list(map(self.size, atom.args))
        if atom.kind is Kind.FLOOR_DIV:
            return floor_divided(*parts)
        if atom.kind is Kind.MIN:
            return new("Min", *parts)
        if atom.kind is Kind.MAX:
            return new("Max", *parts)
        return new("Mul", new("Max", *parts), new("Min", *parts, ints([1])))  # Sizes broadcast to 0 if one is 0.


def floor_divided(dividend: Operand, divisor: Operand) -> Operand:
    """Div alone would round a negative number up."""
    return new("Div", new("Sub", dividend, new("Mod", dividend, divisor)), divisor)

"""One walk builds a copy of the model node by node, and infers it with free lengths."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from symdims._algebra.condition import Relation, at_least
from symdims._algebra.expr import Dim, symbol
from symdims._graph.walks import defined_values
from symdims._inference.assumptions import UserAssumptions
from symdims._inference.facts import Basis, Fact
from symdims._inference.result import Inference
from symdims._ops.tensor import Tensor
from symdims._rewriter.context import GraphFacts, operand
from symdims._rewriter.editor import Editor
from symdims._rewriter.plan import Operand, new
from symdims._rewriter.plan_builder import PlanBuilder
from symdims._transforms.dynamic.building import CannotFree, CheckedWriter, name_axes
from symdims._transforms.dynamic.request import AxisNames
from symdims._transforms.dynamic_length.findings import LengthFindings


class LengthWalk:
    """The methods take nodes and values of the original, and act on their twins in the copy.

    `old` describes the original, which stays as it is. `inferred` describes the copy.
    """

    def __init__(self, old: GraphFacts, found: LengthFindings, names: AxisNames) -> None:
        self.old, self.found = old, found
        self.original = old.model.graph
        self.model = old.model.clone()
        graph = self.model.graph
        name_axes(self.model, names)
        self._writer = CheckedWriter(graph, old.opset)
        self.twins = dict(zip(self.original, graph))
        self._values = dict(zip(defined_values(self.original), defined_values(graph)))
        graph.remove(list(graph))
        self.inferred = Inference(self.model, UserAssumptions())
        self.table = self.inferred.table()
        self.builder = PlanBuilder(GraphFacts(Editor(self.inferred, old.options)), any_formula=True)
        self.doubts: list[CannotFree] = []  # These stand, unless a later node determines the sizes.
        self.guesses: list[str] = []  # These are taken to hold at other sizes, and the verdict lists them.
        self.earlier_dims: set[Dim] = set()
        for value in self.original.inputs:
            self._note(value)
            # A cache, which is only ever joined to something, may be empty.
            if any(user.op_type != "Concat" for user in value.consumers()):
                for name in names.get(value.name or "", {}).values():
                    self.assume(at_least(symbol(name), 1), Basis.NONEMPTY)

    def __getitem__(self, value: ir.Value) -> Tensor:
        return self.inferred[self._values[value]]

    def dims(self, value: ir.Value) -> tuple[Dim, ...]:
        return tuple(map(self.table.simplify, self[value].shape or ()))

    def old_dims(self, value: ir.Value) -> tuple[Dim, ...]:
        return tuple(map(self.old.table.simplify, self.old[value].shape or ()))

    def operand(self, node: ir.Node, index: int = 0) -> ir.Value:
        """Return what the node's twin reads now."""
        return operand(self.twins[node], index)

    def operand_dims(self, node: ir.Node, index: int = 0) -> tuple[Dim, ...]:
        return tuple(map(self.table.simplify, self.inferred[self.operand(node, index)].shape or ()))

    def array(self, value: ir.Value) -> NDArray[Any] | None:
        """Return the contents of a value, if they are known and the same at every size."""
        tensor, node = self[value], value.producer()
        if not all(isinstance(each, int | float) for each in tensor.elements or ()):
            return None
        if node and node.op_type == "Range" and tensor.static:
            start, limit, delta = (self.array(operand(node, index)) for index in range(3))
            if start is None or limit is None or delta is None:
                return None
            return np.arange(start.item(), limit.item(), delta.item()).astype(start.dtype)
        if tensor.elements or self.old.stored(value):
            return self.old.array(value, math.inf)
        return None

    def assume(self, relation: Relation, basis: Basis = Basis.EXPORT) -> None:
        """Add a constraint on the sizes, unless it is proved already."""
        if not self.table.decide(relation):
            self.table.learn((relation,))
            self.inferred.scope().record(Fact(basis, (relation,)))

    def _build(self, x: Operand) -> ir.Value:
        value = self._writer.value(x)
        for node in self._writer.insert_before(self.model.graph):
            self.inferred.update(node)
        for condition in self.builder.assumptions:
            self.assume(condition[0], Basis.NONEMPTY)
        self.builder.table, self.builder.assumptions = self.table, ()
        return value

    def set_operand(self, node: ir.Node, index: int, x: Operand) -> None:
        self.twins[node].replace_input_with(index, self._build(x))

    def set_sizes(self, node: ir.Node, index: int, dims: Sequence[Dim]) -> None:
        self.set_operand(node, index, self.builder.vector(dims))

    def replace(self, node: ir.Node, result: Operand) -> None:
        """Give the node another result. The twin stays as an Identity, for its name."""
        twin = self.twins[node]
        twin.op_type = "Identity"
        twin.attributes.clear()
        twin.resize_inputs(1)
        self.set_operand(node, 0, result)

    def stand_in(self, value: ir.Value, dims: Sequence[Dim], reason: str) -> Operand:
        """Note a doubt and return a dummy, so that the walk can go on and learn what later nodes need."""
        self.doubts.append(CannotFree(reason))
        dtype = self.old[value].dtype or ir.DataType.FLOAT
        return new("Expand", np.ones((), dtype.numpy()), self.builder.vector(dims), dims=dims)

    def infer(self, node: ir.Node) -> None:
        """Append the node's twin to the copy, and infer its results."""
        twin = self.twins[node]
        self.model.graph.append(twin)
        self.inferred.update(twin)
        for value in node.outputs:
            self.builder.measure(self._values[value], self.dims(value))
            self._note(value)

    def _note(self, value: ir.Value) -> None:
        self.found.note_dims(self.dims(value))
        self.earlier_dims.update(self.dims(value))

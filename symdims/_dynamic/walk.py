"""One walk over a copy of a model whose lengths are free, which infers each node once its constants are restated."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from symdims._algebra.condition import Relation, at_least
from symdims._algebra.expr import Dim, symbol
from symdims._dynamic.findings import Findings
from symdims._dynamic.sketch import Builder, Refused, Sketch
from symdims._graphs import defined_values
from symdims._inference.facts import Basis, Fact
from symdims._inference.premises import Premises
from symdims._inference.result import Inference
from symdims._inference.tensor import Tensor
from symdims._rewriting.editor import Editor
from symdims._rewriting.plan import Operand, new
from symdims._rewriting.site import Site


def with_names(model: ir.Model, names: Mapping[str, Mapping[int, str]]) -> None:
    """Name these axes of the inputs, and forget the shapes that were declared for the old sizes."""
    for value in defined_values(model.graph):
        if value.shape is None or value.const_value is not None:
            continue
        if value.graph is model.graph and value.is_graph_input():
            own = names.get(value.name or "", {})
            denotations = [value.shape.get_denotation(axis) for axis in range(len(value.shape))]
            value.shape = ir.Shape(
                [own.get(axis, dim) for axis, dim in enumerate(value.shape)], denotations=denotations
            )
        elif value.graph is model.graph:
            value.shape = ir.Shape([None] * len(value.shape)) if value.is_graph_output() else None


class Walk:
    """Its methods take the nodes and values of the original, which `old` describes and which stays as it is."""

    def __init__(self, old: Site, found: Findings, names: Mapping[str, Mapping[int, str]]) -> None:
        self.old, self.found, source = old, found, old.editor.model
        self.model = source.clone()
        graph = self.model.graph
        with_names(self.model, names)
        self._builder = Builder(self.model, old.opset)
        self.twins = dict(zip(source.graph, graph))
        self._values = dict(zip(defined_values(source.graph), defined_values(graph)))
        graph.remove(list(graph))
        self.inferred = Inference(self.model, Premises())
        self.table = self.inferred.table()
        self.sketch = Sketch(Site(Editor(self.inferred, old.editor.context), ir.node("Identity", [])), ())
        self.doubts: list[Refused] = []  # they stand, unless a later node settles them
        self.guesses: list[str] = []
        self.earlier_dims: set[Dim] = set()
        for value in source.graph.inputs:
            found.note_dims(self.dims(value))
            self.earlier_dims.update(self.dims(value))
        found.extents.add(tuple(found.exported.values()))
        # A cache, which is only ever joined to something, may be empty.
        read = [value for value in source.graph.inputs if any(user.op_type != "Concat" for user in value.consumers())]
        for name in {name: None for value in read for name in names.get(value.name or "", {}).values()}:
            self.assume(at_least(symbol(name), 1), Basis.NONEMPTY)

    def __getitem__(self, value: ir.Value) -> Tensor:
        return self.inferred[self._values[value]]

    def dims(self, value: ir.Value) -> tuple[Dim, ...]:
        return tuple(map(self.table.simplify, self[value].shape or ()))

    def operand(self, node: ir.Node, index: int) -> ir.Value:
        """As it is now."""
        value = self.twins[node].inputs[index]
        assert value is not None
        return value

    def operand_dims(self, node: ir.Node, index: int) -> tuple[Dim, ...]:
        return tuple(map(self.table.simplify, self.inferred[self.operand(node, index)].shape or ()))

    def old_dims(self, value: ir.Value) -> tuple[Dim, ...]:
        return tuple(map(self.old.table.simplify, self.old[value].shape or ()))

    def array(self, value: ir.Value) -> NDArray[Any] | None:
        """Of a value that is the same at every size."""
        if any(not isinstance(each, int | float) for each in self[value].elements or ()):
            return None
        if (node := value.producer()) is not None and node.op_type == "Range" and self[value].static:
            bounds = [array for x in node.inputs if x and (array := self.array(x)) is not None]
            return np.arange(*map(np.ndarray.item, bounds)).astype(bounds[0].dtype) if len(bounds) == 3 else None
        return self.old.array(value, math.inf) if self[value].elements or self.old.stored(value) else None

    def assume(self, relation: Relation, basis: Basis = Basis.EXPORT) -> None:
        if not self.table.decide(relation):
            self.table.learn((relation,))
            self.inferred.scope().record(Fact(basis, (relation,)))

    def guess(self, sentence: str) -> None:
        """Record something that is taken to hold at other sizes, although the graph does not prove it."""
        if sentence not in self.guesses:
            self.guesses.append(sentence)

    def build(self, x: Operand) -> ir.Value:
        value = self._builder.value(x)
        for node in self._builder.insert_before(self.model.graph):
            self.inferred.update(node)
        for condition in self.sketch.assumptions:
            self.assume(condition[0], Basis.NONEMPTY)
        self.sketch.table, self.sketch.assumptions = self.table, ()
        return value

    def give(self, node: ir.Node, index: int, x: Operand) -> None:
        self.twins[node].replace_input_with(index, self.build(x))

    def replace(self, node: ir.Node, result: Operand) -> None:
        """The twin stays, for its name."""
        twin, value = self.twins[node], self.build(result)
        twin.op_type = "Identity"
        twin.attributes.clear()
        twin.resize_inputs(1)
        twin.replace_input_with(0, value)

    def stand_in(self, value: ir.Value, dims: Sequence[Dim], reason: str) -> Operand:
        """So that the walk can go on, and learn what later nodes need."""
        self.doubts.append(Refused(reason))
        dtype = self.old[value].dtype or ir.DataType.FLOAT
        return new("Expand", np.ones((), dtype.numpy()), self.sketch.vector(dims), dims=dims)

    def infer(self, node: ir.Node) -> None:
        self.model.graph.append(twin := self.twins[node])
        self.inferred.update(twin)
        for value in node.outputs:
            self.sketch.measure(self._values[value], self.dims(value))
            self.found.note_dims(self.dims(value))
            self.earlier_dims.update(self.dims(value))

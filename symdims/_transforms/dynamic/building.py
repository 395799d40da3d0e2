"""Plan and insert the new nodes of a model whose sizes change."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce

import numpy as np
import onnx
import onnx_ir as ir

from symdims._algebra.expr import Atom, Dim, Kind, all_terms
from symdims._errors import SymdimsError
from symdims._graph.walks import defined_values, subgraphs
from symdims._ops.axis_maps import Regrouped, Term, spelled_out
from symdims._rewriter.constants import named
from symdims._rewriter.names import Names
from symdims._rewriter.plan import Declined, Operand, Output, Planned, in_form_of_opset, ints, new
from symdims._rewriter.plan_builder import PlanBuilder
from symdims._transforms.dynamic.request import AxisNames


class CannotFree(SymdimsError):
    """An axis cannot be freed. `needs` may be an input and an axis that would have to be freed too."""

    def __init__(self, message: str, needs: tuple[str | None, int] | None = None) -> None:
        super().__init__(message)
        self.needs = needs


def describe(thing: ir.Node | ir.Value) -> str:
    """Return what a message calls a node, an input or a constant."""
    if isinstance(thing, ir.Node):
        return f"{thing.op_type} {thing.name or thing.outputs[0].name!r}"
    return f"the {'input' if thing.is_graph_input() else 'constant'} {thing.name!r}"


def read_by(node: ir.Node) -> list[ir.Value]:
    """Return the node's inputs, and the values that its subgraphs read."""
    values = list(filter(None, node.inputs))
    for graph in subgraphs(node):
        values.extend(graph.outputs)
        for inner in graph:
            values.extend(read_by(inner))
    return values


def labels_of(terms: Sequence[Term], index: int, rank: int) -> list[Hashable]:
    """Return the axis map's label for each axis of one operand. Labels tell two axes of size 1 apart."""
    term = terms[index] if index < len(terms) else ""
    if not term or isinstance(term, Regrouped):
        return [None] * rank
    if isinstance(term, str):
        term = spelled_out(term, rank)
    return list(term[len(term) - rank :])


def name_axes(model: ir.Model, names: AxisNames) -> None:
    """Name these axes of the inputs, and forget the shapes that were declared for the old sizes."""
    for value in defined_values(model.graph):
        if value.shape is None or value.const_value is not None or value.graph is not model.graph:
            continue
        if value.is_graph_input():
            value.shape = value.shape.copy()
            for axis, name in names.get(value.name or "", {}).items():
                value.shape[axis] = name
        elif value.is_graph_output():
            value.shape = ir.Shape([None] * len(value.shape))
        else:
            value.shape = None


class Sketch(PlanBuilder):
    """A draft that can compute any formula of the sizes that it has measured."""

    @contextmanager
    def inside(self) -> Iterator[None]:
        """Forget afterwards what was measured in a subgraph, since it cannot be read outside."""
        holders = dict(self._holders)
        yield
        self._holders = holders

    def first_along(self, x: Operand, axis: int) -> Operand:
        """Cut an axis down to its first position."""
        dims = list(self.dims(x))
        if dims[axis] == 1:
            return x
        dims[axis] = 1
        return new("Slice", x, dims=dims, starts=[0], ends=[1], axes=[axis])

    def transposed(self, x: Operand, perm: list[int]) -> Operand:
        if perm == sorted(perm):
            return x
        return new("Transpose", x, dims=[self.dims(x)[axis] for axis in perm], perm=perm)

    def scalar(self, dim: Dim) -> Operand:
        if isinstance(dim, int):
            return ints(dim)
        return new("Squeeze", self._size(dim), dims=(), axes=[0])

    def positions(self, dims: Sequence[Dim], axis: int, start: Dim = 0) -> Operand:
        """Return a tensor that counts along one axis, and broadcasts to `dims`."""
        counted = new("Range", self.scalar(start), self.scalar(start + dims[axis]), ints(1), dims=[dims[axis]])
        return self.reshape(counted, [dim if i == axis else 1 for i, dim in enumerate(dims)])

    def _size(self, dim: Dim) -> Operand:
        """Compute a dim as a sum of products."""
        held = self._computed(dim, steps=0)
        if held is not None:
            return held
        terms = []
        for atoms, coefficient in all_terms(dim):
            factors = list(map(self._atom, atoms))
            if coefficient != 1 or not atoms:
                factors.append(ints([coefficient]))
            terms.append(reduce(partial(new, "Mul"), factors))
        return reduce(partial(new, "Add"), terms)

    def _atom(self, atom: Atom) -> Operand:
        held = self._computed(atom.dim, steps=0)
        if held is not None:
            return held
        if atom.kind not in (Kind.FLOOR_DIV, Kind.MIN, Kind.MAX):
            raise Declined("one of its sizes depends on data, and no tensor before it holds that size")
        parts = list(map(self._size, atom.args))
        if atom.kind is Kind.FLOOR_DIV:
            dividend, divisor = parts
            if not self.table.at_least(atom.args[0], 0):  # Div would round a negative number up.
                dividend = new("Sub", dividend, new("Mod", *parts))
            return new("Div", dividend, divisor)
        if self.context.opset < 12:
            raise Declined("its sizes take a Min or Max of integers, and so opset 12: ask for a newer opset too")
        return new("Min" if atom.kind is Kind.MIN else "Max", *parts)


class NodeInserter:
    """Turns planned nodes into real ones. Unlike the editor, it may change what a value holds."""

    def __init__(self, model: ir.Model, opset: int) -> None:
        self._graph, self._opset = model.graph, opset
        self.names = Names(model.graph)
        self.names.fresh("")  # The first call notes the names that are in use now.
        self._built: dict[Planned, ir.Node] = {}
        self._pending: list[ir.Node] = []

    def value(self, x: Operand) -> ir.Value:
        """Build `x`. Its nodes wait for the next call of `insert_before`."""
        if isinstance(x, ir.Value):
            return x
        if not isinstance(x, Planned | Output):
            name = self.names.fresh("constant")
            tensor = named(np.array(x) if isinstance(x, np.ndarray) else x, name)
            shape = ir.Shape(tensor.shape.numpy())
            value = ir.Value(name=name, const_value=tensor, type=ir.TensorType(tensor.dtype), shape=shape)
            self._graph.register_initializer(value)
            return value
        planned, position = x if isinstance(x, Output) else (x, 0)
        if planned not in self._built:
            self._built[planned] = self._node(planned)
        output = self._built[planned].outputs[position]
        output.name = output.name or self.names.fresh("output")
        return output

    def _node(self, planned: Planned) -> ir.Node:
        domain, _, op_type = planned.op.rpartition(".")
        is_missing = not domain and onnx.defs.has(op_type) and not onnx.defs.has(op_type, self._opset)
        if is_missing and op_type != "LayerNormalization":  # ONNX Runtime has that at every opset.
            raise CannotFree(f"it takes a {op_type}, which opset {self._opset} lacks: ask for a newer opset too")
        if op_type == "Slice" and len(planned.inputs) > 1 and self._opset < 10:
            raise CannotFree("it takes a Slice with computed bounds, and so opset 10: ask for a newer opset too")
        operands, attributes = in_form_of_opset(planned, self._opset)
        inputs = [None if each is None else self.value(each) for each in operands]
        outputs = [ir.Value(name="") for _ in range(planned.output_count)]
        if planned.restates:
            for output, old in zip(outputs, planned.restates.outputs):
                output.name = old.name and self.names.fresh(op_type.lower())
        name = self.names.fresh(f"symdims/dynamic/{op_type}")
        node = ir.node(op_type, inputs, attributes, domain=domain, outputs=outputs, name=name)
        self._pending.append(node)
        return node

    def insert_before(self, anchor: ir.Node | ir.Graph) -> list[ir.Node]:
        """Insert the nodes that were built since the last call, before a node or at the end of a graph."""
        added, self._pending = self._pending, []
        if isinstance(anchor, ir.Graph):
            anchor.extend(added)
        elif anchor.graph is not None:
            anchor.graph.insert_before(anchor, added)
        return added

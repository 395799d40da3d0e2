"""New nodes for a model whose sizes change: planning them, and putting them in."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce

import numpy as np
import onnx
import onnx_ir as ir

from symdims._algebra.expr import Atom, Dim, Kind, all_terms
from symdims._errors import SymdimsError
from symdims._graphs import subgraphs
from symdims._inference.axes import Regrouped, Term, spelled_out
from symdims._rewriting.constants import named
from symdims._rewriting.draft import Draft
from symdims._rewriting.names import Names
from symdims._rewriting.plan import Declined, Operand, Output, Planned, in_form_of_opset, ints, new


class Refused(SymdimsError):
    """An axis cannot be freed. The message says why."""

    def __init__(self, message: str, needs: tuple[str | None, int] | None = None) -> None:
        super().__init__(message)
        self.needs = needs  # an axis of an input that would have to be freed too


def title(named: ir.Node | ir.Value) -> str:
    """As a message calls it."""
    if isinstance(named, ir.Node):
        return f"{named.op_type} {named.name or named.outputs[0].name!r}"
    return f"the {'input' if named.is_graph_input() else 'constant'} {named.name!r}"


def read_by(node: ir.Node) -> list[ir.Value]:
    """Its inputs, and what its subgraphs read."""
    inner = [x for graph in subgraphs(node) for x in (*graph.outputs, *(x for each in graph for x in read_by(each)))]
    return [value for value in (*node.inputs, *inner) if value is not None]


def labels_of(terms: Sequence[Term], index: int, rank: int) -> list[Hashable]:
    """The label of each axis of one operand. Unlike a factor, a label tells two axes of size 1 apart."""
    term = terms[index] if index < len(terms) else ""
    if not term or isinstance(term, Regrouped):
        return [None] * rank
    labels = spelled_out(term, rank) if isinstance(term, str) else list(term)
    return labels[len(labels) - rank :]


class Sketch(Draft):
    """A draft that can compute any formula of the sizes that it has measured."""

    @contextmanager
    def inside(self) -> Iterator[None]:
        """What is measured in a subgraph cannot be read outside it."""
        holders = dict(self._holders)
        yield
        self._holders = holders

    def sliced(self, x: Operand, axis: int, start: int, end: int) -> Operand:
        dims = self.dims(x)
        shorter = (*dims[:axis], end - start, *dims[axis + 1 :])
        return x if shorter == dims else new("Slice", x, dims=shorter, starts=[start], ends=[end], axes=[axis])

    def transposed(self, x: Operand, perm: Sequence[int]) -> Operand:
        dims = [self.dims(x)[axis] for axis in perm]
        return x if list(perm) == sorted(perm) else new("Transpose", x, dims=dims, perm=list(perm))

    def scalar(self, dim: Dim) -> Operand:
        return ints(dim) if isinstance(dim, int) else new("Squeeze", self._size(dim), dims=(), axes=[0])

    def positions(self, dims: Sequence[Dim], axis: int, start: Dim = 0) -> Operand:
        """Counts along one axis, and broadcasts to `dims`."""
        counted = new("Range", self.scalar(start), self.scalar(start + dims[axis]), ints(1), dims=[dims[axis]])
        return self.reshape(counted, [dim if i == axis else 1 for i, dim in enumerate(dims)])

    def _size(self, dim: Dim) -> Operand:
        if (held := self._computed(dim, steps=0)) is not None:
            return held
        terms = [[*map(self._atom, atoms), *[ints([n])] * (n != 1 or not atoms)] for atoms, n in all_terms(dim)]
        return _chained("Add", [_chained("Mul", factors) for factors in terms])

    def _atom(self, atom: Atom) -> Operand:
        if (held := self._computed(atom.dim, steps=0)) is not None:
            return held
        if atom.kind not in (Kind.FLOOR_DIV, Kind.MIN, Kind.MAX):
            raise Declined("one of its sizes depends on data, and no tensor before it holds that size")
        parts = [self._size(each) for each in atom.args]
        if atom.kind is not Kind.FLOOR_DIV:
            if self.site.opset < 12:
                raise Declined("its sizes take a Min or Max of integers, and so opset 12: ask for a newer opset too")
            return new("Min" if atom.kind is Kind.MIN else "Max", *parts)
        is_exact = self.table.at_least(atom.args[0], 0)  # Div rounds towards 0
        return new("Div", parts[0] if is_exact else new("Sub", parts[0], new("Mod", *parts)), parts[1])


def _chained(op: str, operands: Sequence[Operand]) -> Operand:
    return reduce(lambda a, b: new(op, a, b), operands)


class Builder:
    """Unlike the editor, it changes what values hold, so it trusts nothing that is known about them."""

    def __init__(self, model: ir.Model, opset: int) -> None:
        self._graph, self._opset = model.graph, opset
        self.names = Names(model.graph)
        self.names.fresh("")  # it notes the names in use now
        self._built: dict[Planned, ir.Node] = {}
        self.added: list[ir.Node] = []  # in order, for the caller to insert

    def value(self, x: Operand) -> ir.Value:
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
        if is_missing and op_type != "LayerNormalization":  # ONNX Runtime has that at every opset
            raise Refused(f"it takes a {op_type}, which opset {self._opset} lacks: ask for a newer opset too")
        if op_type == "Slice" and len(planned.inputs) > 1 and self._opset < 10:
            raise Refused("it takes a Slice with computed bounds, and so opset 10: ask for a newer opset too")
        operands, attributes = in_form_of_opset(planned, self._opset)
        inputs = [None if each is None else self.value(each) for each in operands]
        outputs = [ir.Value(name="") for _ in range(planned.output_count)]
        for output, old in zip(outputs, planned.restates.outputs if planned.restates else ()):
            output.name = old.name and self.names.fresh(op_type.lower())
        name = self.names.fresh(f"symdims/dynamic/{op_type}")
        self.added.append(ir.node(op_type, inputs, attributes, domain=domain, outputs=outputs, name=name))
        return self.added[-1]

    def insert_before(self, anchor: ir.Node | ir.Graph) -> list[ir.Node]:
        """Put in the nodes that have been built since the last call; in a graph, at its end."""
        added, self.added = self.added, []
        if isinstance(anchor, ir.Graph):
            anchor.extend(added)
        elif anchor.graph is not None:
            anchor.graph.insert_before(anchor, added)
        return added

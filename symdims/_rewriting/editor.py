"""Read and edit a model whose shapes are known."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from symdims._graphs import subgraphs
from symdims._inference.declared import constant_of
from symdims._inference.result import Inference
from symdims._inference.tensor import UNKNOWN, Tensor
from symdims._rewriting.optionals import optionals_in
from symdims._rewriting.tensors import from_array, read, renamed, sharing_key

_NUMBERS = frozenset([int, float])


class Editor:
    """Every edit leaves the graphs sorted, free of the nodes it made dead, and inferred."""

    def __init__(self, shapes: Inference) -> None:
        self.shapes = shapes
        self.model = shapes.model
        self.opset = self.model.opset_imports.get("") or self.model.opset_imports.get("ai.onnx", 1)
        self.edits = 0
        self._constants: dict[Hashable, ir.Value] = {}
        self._names: Counter[str | None] | None = None
        self._serial = 0
        self._optionals = optionals_in(self.model.graph)

    def __getitem__(self, value: ir.Value) -> Tensor:
        """What is known of `value` as a tensor. No tensor can stand in for an optional, so nothing of one."""
        return UNKNOWN if value in self._optionals else self.shapes[value]

    def nodes(self, graph: ir.Graph | None = None) -> Iterator[ir.Node]:
        """The nodes of every inferred graph, in order. It is safe to edit meanwhile; new nodes are not visited."""
        for node in list(self.model.graph if graph is None else graph):
            if node.graph is not None:
                for subgraph in subgraphs(node):
                    if self.shapes.has_walked(subgraph):
                        yield from self.nodes(subgraph)
            if node.graph is not None:
                yield node

    def array(self, value: ir.Value, limit: int) -> NDArray[Any] | None:
        """The contents of `value`, if it is a constant of at most `limit` elements."""
        tensor = self[value]
        if tensor.dtype is None or tensor.static is None or math.prod(tensor.static) > limit:
            return None
        if tensor.elements is not None and _NUMBERS.issuperset(map(type, tensor.elements)):
            return np.array(tensor.elements, tensor.dtype.numpy()).reshape(tensor.static)
        stored = self.stored(value)
        return None if stored is None else read(stored)

    def stored(self, value: ir.Value) -> ir.TensorProtocol | None:
        """The tensor that the model holds for `value`, unless a caller may override it."""
        if (node := value.producer()) is None:
            return constant_of(value, self.model.ir_version)
        attribute = node.attributes.get("value") if node.op_type == "Constant" and not node.domain else None
        return None if attribute is None else attribute.value  # `as_tensor` checks a protocol, which is slow

    def constant(self, array: NDArray[Any]) -> ir.Value:
        """An initializer of the main graph that holds `array`. Small ones are shared."""
        key = sharing_key(array)
        value = self._constants.get(key)
        if value is None or not value.is_initializer():
            value = self._register(from_array(array, self.fresh_name("const")))
            if key is not None:
                self._constants[key] = value
        return value

    def known(self, value: ir.Value) -> ir.Value | None:
        """An initializer of the main graph that equals `value`, if inference has computed all its elements."""
        tensor = self[value]
        if tensor.elements is None or tensor.dtype is None or not _NUMBERS.issuperset(map(type, tensor.elements)):
            return None
        found = self._constants.get(tensor)
        if found is None or not found.is_initializer():
            array = np.array(tensor.elements, tensor.dtype.numpy()).reshape(tensor.static)
            found = self._constants[tensor] = self.constant(array)
        return found

    def initializer(self, tensor: ir.TensorProtocol) -> ir.Value:
        """An initializer of the main graph with the contents of `tensor`, which stays unread."""
        return self._register(renamed(tensor, self.fresh_name("const")))

    def shared(self, initializer: ir.Value, array: NDArray[Any]) -> ir.Value:
        """The initializer that stands for all that hold `array`: this one of the main graph, if it is the first."""
        key = sharing_key(array)
        value = self._constants.get(key)
        if value is not None and value.is_initializer():
            return value
        if key is not None:
            self._constants[key] = initializer
        return initializer

    def _register(self, tensor: ir.TensorProtocol) -> ir.Value:
        shape = ir.Shape(tensor.shape.numpy(), frozen=True)
        value = ir.Value(name=tensor.name, type=ir.TensorType(tensor.dtype), shape=shape, const_value=tensor)
        self.model.graph.register_initializer(value)
        return value

    def insert(self, anchor: ir.Node, node: ir.Node) -> None:
        """Put `node` before `anchor`, name it and its outputs, and infer them."""
        assert anchor.graph is not None
        node.name = node.name or self.fresh_name(node.op_type)
        for output in node.outputs:
            if output.name is None:
                output.name = self.fresh_name(node.op_type.lower())
        if node.domain:
            self.model.opset_imports.setdefault(node.domain, 1)
        anchor.graph.insert_before(anchor, node)
        self.shapes.update([node])
        self.edits += 1

    def move(self, anchor: ir.Node, node: ir.Node) -> None:
        """Take `node` out of a subgraph and put it before `anchor`. What is known of its outputs must hold there."""
        assert anchor.graph is not None and node.graph is not None
        names = self._name_counts()
        node.graph.remove(node)
        if node.name and names[node.name] > 1:
            node.name = self.fresh_name(node.op_type)
        for output in node.outputs:
            if output.name and names[output.name] > 1:
                output.name = self.fresh_name(output.name)
        anchor.graph.insert_before(anchor, node)
        self.edits += 1

    def set_input(self, node: ir.Node, index: int, value: ir.Value | None) -> None:
        """Change one input in a way that leaves the node's outputs as they are."""
        old = node.inputs[index]
        node.replace_input_with(index, value)
        self.edits += 1
        self.prune(old)

    def replace(self, old: ir.Value, new: ir.Value) -> bool:
        """Use `new`, which must be defined before every use of `old`, in its place; drop what that leaves dead.

        A graph output keeps its name. Returns False if nothing could change, because `old` is an output that
        is a mere Identity of `new` already.
        """
        producer, graph, edits = old.producer(), old.graph, self.edits
        for user, index in list(old.uses()):
            user.replace_input_with(index, new)
            self.edits += 1
        if old.is_graph_output():
            assert producer is not None and graph is not None
            if new.producer() is None or new.graph is not graph or new.is_graph_output():
                if producer.op_type == "Identity" and producer.inputs[0] is new:
                    return self.edits != edits
                self.insert(producer, copy := ir.Node("", "Identity", [new]))
                new = copy.outputs[0]
                if old in self._optionals:
                    self._optionals.add(new)
            name, old.name = old.name, self.fresh_name("replaced")
            new.name, new.type, new.shape, new.doc_string = name, old.type, old.shape, old.doc_string
            new.metadata_props.update(old.metadata_props)
            for index, output in enumerate(graph.outputs):
                if output is old:
                    graph.outputs[index] = new
            self.edits += 1
        self.prune(old)
        return True

    def prune(self, *values: ir.Value | None) -> None:
        """Remove whatever only served to compute these values, if nothing uses them."""
        pending = list(values)
        while pending:
            value = pending.pop()
            if value is None or is_used(value):
                continue
            node = value.producer()
            if node is None:
                if value.is_initializer() and not value.is_graph_input():
                    assert value.graph is not None and value.name is not None
                    del value.graph.initializers[value.name]
            elif node.graph is not None and not any(map(is_used, node.outputs)):
                pending += _detach(node)
                node.graph.remove(node)
                self.edits += 1

    def fresh_name(self, stem: str) -> str:
        """A name that no value or node of the model has."""
        names = self._name_counts()
        while True:
            self._serial += 1
            if (name := f"{stem}_{self._serial}") not in names:
                return name

    def _name_counts(self) -> Counter[str | None]:
        if self._names is None:
            self._names = Counter(_names_in(self.model.graph))
        return self._names


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def _names_in(graph: ir.Graph) -> Iterator[str | None]:
    yield from {value.name for value in graph.inputs}.union(graph.initializers)
    for node in graph:
        yield node.name
        for output in node.outputs:
            yield output.name
        for subgraph in subgraphs(node):
            yield from _names_in(subgraph)


def _detach(node: ir.Node) -> list[ir.Value | None]:
    """Make `node` and its subgraphs use nothing. Returns what they used from outside."""
    used = list(node.inputs)
    for index in range(len(used)):
        node.replace_input_with(index, None)
    for graph in subgraphs(node):
        used += [value for inner in graph for value in _detach(inner) if value and value.graph is not graph]
    return used

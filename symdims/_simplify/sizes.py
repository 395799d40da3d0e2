"""Compute each distinct size and shape vector once, from the earliest value that has it."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, MutableMapping

import onnx_ir as ir

from symdims._algebra.expr import Dim
from symdims._graphs import is_used
from symdims._inference.tensor import DataType, Tensor
from symdims._rewriting.editor import Editor
from symdims._rewriting.plan import Operand, Plan, Planned, ints, new
from symdims._rewriting.site import Site
from symdims._rewriting.understood import kind
from symdims._simplify import narrow_sizes, resizing
from symdims._simplify.size_recipes import Places, Sizes, is_present

_SCATTERS = ("Scatter", "ScatterElements", "ScatterND")  # several runtimes take no shape that these build
_RESPELLINGS = (*narrow_sizes.RULES, *resizing.RULES)
_QUANTIZERS = ("QuantizeLinear", "DequantizeLinear")


def holds_sizes(tensor: Tensor) -> bool:
    """Whether it is of int64 with known elements, some of which are not constant."""
    return tensor.elements is not None and tensor.dtype is DataType.INT64 and tensor.ints is None


def _is_in_quantized_group(value: ir.Value) -> bool:
    """A runtime makes one integer kernel of such a group, unless something else reads a value of it."""
    node = value.producer()
    return node is not None and any(each.op_type in _QUANTIZERS for each in (node, *value.consumers()))


def share_sizes(editor: Editor) -> Iterator[Plan]:
    return _Walk(editor, editor.model.graph, None).run()


def _respelled(editor: Editor, node: ir.Node) -> Plan | None:
    plans = (
        rule.apply(Site(editor, node))
        for rule in _RESPELLINGS
        if node.op_type in rule.anchors and kind(node) == node.op_type
    )
    return next(filter(None, plans), None)


class _Walk:
    """Of one graph. It may use the values of the graphs around it, and leaves nothing of its own to them."""

    def __init__(self, editor: Editor, graph: ir.Graph, outer: _Walk | None) -> None:
        self._editor, self._graph = editor, graph
        self._table = editor.inferred.table(graph)
        self._places: Places = Places(self._table, editor.opset, outer._places if outer else None)
        self._made: MutableMapping[Sizes, ir.Value] = {} if outer is None else ChainMap({}, outer._made)
        self._noted: dict[tuple[Dim, ...], ir.Value] = {}

    def run(self) -> Iterator[Plan]:
        editor = self._editor
        for value in self._graph.inputs:
            self._note(value, editor[value])
        for node in list(self._graph):
            if node.graph is None:
                continue
            for subgraph in editor.inferred.live_subgraphs(node):
                yield from _Walk(editor, subgraph, self).run()
            if (plan := _respelled(editor, node)) is not None:
                yield plan
            for output in filter(is_present, node.outputs):
                tensor = editor[output]
                if holds_sizes(tensor) and is_used(output) and self._has_better(node, tensor):
                    planned: dict[Sizes, Planned] = {}
                    yield Plan({output: self._make(self._sizes(tensor), planned)})
                    self._made.update((s, editor.built[p].outputs[0]) for s, p in planned.items() if p in editor.built)
            for output in filter(is_present, node.outputs):  # only now, or one output could be made from another
                self._note(output, editor[output])

    def _note(self, value: ir.Value, tensor: Tensor) -> None:
        if tensor.shape is None:
            return
        first = self._noted.get(tensor.shape)
        if tensor.elements is None and first is not None and is_present(first):
            return
        if value.producer() is not None and not is_used(value):  # the node may leave it out
            return
        if tensor.elements is None and _is_in_quantized_group(value):
            return
        if tensor.elements is None:
            self._noted[tensor.shape] = value
            self._places.note(value, Sizes.vector([self._table.simplify(dim) for dim in tensor.shape]), is_dim=True)
        elif holds_sizes(tensor) and tensor.rank < 2:
            sizes = self._sizes(tensor)
            if self._find(sizes) is None:
                self._made[sizes] = value
            self._places.note(value, sizes, is_dim=False)

    def _sizes(self, tensor: Tensor) -> Sizes:
        return Sizes(tuple(map(self._table.simplify, tensor.symbolic_ints or ())), tensor.static or ())

    def _has_better(self, node: ir.Node, tensor: Tensor) -> bool:
        if node.op_type == "Identity" or (tensor.rank > 1 and node.op_type not in _SCATTERS):
            return False
        sizes = self._sizes(tensor)
        if self._find(sizes) is not None or sizes.constants is not None:
            return True
        recipe = self._places.recipe(sizes)
        return recipe is not None and (node.op_type in _SCATTERS or not self._follows(node, recipe))

    def _find(self, operand: object) -> ir.Value | None:
        value = operand
        if isinstance(operand, Sizes):  # those of an outer graph may be simpler in this one
            simpler = Sizes(tuple(map(self._table.simplify, operand.elements)), operand.shape)
            value = self._made.get(operand) or self._made.get(simpler)
        return value if isinstance(value, ir.Value) and is_present(value) else None

    def _follows(self, node: ir.Node, recipe: Planned) -> bool:
        """A node that reads the same values as the recipe is as good, however it is spelled."""
        needed = {self._find(each) for each in recipe.inputs if not isinstance(each, Sizes) or each.constants is None}
        return needed == {
            value for value in node.inputs if value is not None and not self._editor.inferred.stored(value)
        }

    def _make(self, operand: object, planned: dict[Sizes, Planned]) -> Operand:
        if (found := self._find(operand)) is not None:
            return found
        assert isinstance(operand, Sizes)
        if (numbers := operand.constants) is not None:
            return ints(numbers).reshape(operand.shape)
        if operand not in planned:
            recipe = self._places.recipe(operand)
            assert recipe is not None
            inputs = [self._make(each, planned) for each in recipe.inputs]
            planned[operand] = new(recipe.op, *inputs, **recipe.attributes)
        return planned[operand]

"""Compute each distinct size and shape vector once, from the earliest value that has it."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, MutableMapping
from typing import Any

import onnx_ir as ir

from symdims._algebra.expr import Dim
from symdims._graph.walks import is_used
from symdims._ops import RESHAPES
from symdims._ops.integers import is_modest
from symdims._ops.registry import kind
from symdims._ops.slicing import cuts
from symdims._ops.tensor import DataType, Tensor
from symdims._rewriter.context import RewriteContext, operands, optional_operand
from symdims._rewriter.editor import Editor
from symdims._rewriter.plan import Input, Operand, Plan, Planned, ints, new
from symdims._simplify import narrow_sizes, resizing
from symdims._simplify.size_recipes import Places, Sizes, is_present

_SCATTERS = ("Scatter", "ScatterElements", "ScatterND")  # several runtimes take no shape that these build
_RESPELLINGS = (*narrow_sizes.RULES, *resizing.RULES)
_RESPELLED = frozenset(op for rule in _RESPELLINGS for op in rule.anchors)
_ARITHMETIC = ("Add", "Div", "Max", "Min", "Mod", "Mul", "Neg", "Sub")
_QUANTIZERS = ("QuantizeLinear", "DequantizeLinear")


def holds_sizes(tensor: Tensor) -> bool:
    """Whether it is of int64 with known elements, some of which are not constant."""
    return tensor.elements is not None and tensor.dtype is DataType.INT64 and tensor.ints is None


def _is_in_quantized_group(value: ir.Value) -> bool:
    """A runtime makes one integer kernel of such a group, unless something else reads a value of it."""
    node = value.producer()
    return node is not None and any(each.op_type in _QUANTIZERS for each in (node, *value.consumers()))


def share_sizes(editor: Editor) -> Iterator[Plan]:
    return _SizeSharing(editor, editor.model.graph, None).run()


def _respelled(editor: Editor, node: ir.Node, op: str | None) -> Plan | None:
    if not (first := node.inputs[:1]) or first[0] is None:
        return None
    # Nearly every node ends here: the rules for narrow sizes would find that it has none, but far more slowly.
    if op != "Resize" and editor[first[0]].dtype is not DataType.INT32:
        return None
    context = RewriteContext(editor, node)
    plans = (rule.apply(context) for rule in _RESPELLINGS if op in rule.anchors)
    return next(filter(None, plans), None)


class _SizeSharing:
    """Of one graph. It may use the values of the graphs around it, and leaves nothing of its own to them."""

    def __init__(self, editor: Editor, graph: ir.Graph, outer: _SizeSharing | None) -> None:
        self._editor, self._graph = editor, graph
        self._table = editor.inferred.table(graph)
        self._places: Places = Places(self._table, editor.opset, outer._places if outer else None)
        self._made: MutableMapping[Sizes, ir.Value] = {} if outer is None else ChainMap({}, outer._made)
        self._noted: dict[tuple[Dim, ...], ir.Value] = {}

    def run(self) -> Iterator[Plan]:
        editor, tensors = self._editor, self._editor.tensors
        for value in self._graph.inputs:
            self._note(value, editor[value])
        for node in list(self._graph):
            if node.graph is None:
                continue
            for subgraph in editor.inferred.live_subgraphs(node):
                yield from _SizeSharing(editor, subgraph, self).run()
            op = editor.kinds[node]
            plan = _respelled(editor, node, op) if op in _RESPELLED else None
            if (plan := plan or (self._end_at_size(node) if op == "Slice" else None)) is not None:
                yield plan
            for output in node.outputs:
                if not (holds_sizes(tensor := tensors[output]) and is_used(output)):
                    continue
                planned: dict[Sizes, Planned] = {}
                if (better := self._better(node, tensor, planned)) is not None:
                    yield Plan({output: better})
                    self._made.update((s, editor.built[p].outputs[0]) for s, p in planned.items() if p in editor.built)
            for output in node.outputs if node.graph is not None else ():  # only now, or one could be made from another
                self._note(output, tensors[output])

    def _end_at_size(self, node: ir.Node) -> Plan | None:
        """A Slice from the front, whose end picks the largest integer by arithmetic, can end at its result's size."""
        if (end := optional_operand(node, 2)) is None:
            return None
        if not holds_sizes(ends := self._editor[end]) or all(map(is_modest, ends.symbolic_ints or ())):
            return None
        made, dims = self._editor.inferred.decode(cuts, node), self._editor[node.outputs[0]].shape
        if not made or not dims or any(cut.start != 0 or cut.step != 1 for cut in made):
            return None
        sizes = Sizes.vector([self._table.simplify(dims[cut.axis]) for cut in made])
        return (
            Plan({Input(node, 2): self._make(sizes, {})}) if self._find(sizes) or self._places.recipe(sizes) else None
        )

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

    def _better(self, node: ir.Node, tensor: Tensor, planned: dict[Sizes, Planned]) -> Operand | None:
        """Arithmetic is done on vectors, as Shape gives them and Concat takes them. A scalar comes last."""
        sizes = self._sizes(tensor)
        if self._has_better(node, tensor):
            return self._make(sizes, planned)
        if tensor.rank or kind(node) not in _ARITHMETIC:
            return None
        vectors = [Sizes.vector(self._sizes(self._editor[value]).elements) for value in operands(node)]
        if not all(len(each.elements) == 1 and self._is_at_hand(each) for each in vectors):
            return None
        attributes: dict[str, Any] = dict(node.attributes)
        inputs = [self._make(each, planned) for each in vectors]
        vector = planned[Sizes.vector(sizes.elements)] = new(node.op_type, *inputs, **attributes)
        return new("Squeeze", vector, axes=[0])

    def _is_at_hand(self, vector: Sizes) -> bool:
        """Without being made of a scalar."""
        if vector.constants is not None:
            return True
        if (found := self._find(vector)) is not None:
            made = found.producer()
            return made is None or made.op_type not in RESHAPES
        return (recipe := self._places.recipe(vector)) is not None and recipe.op != "Reshape"

    def _has_better(self, node: ir.Node, tensor: Tensor) -> bool:
        if node.op_type == "Identity" or (tensor.rank > 1 and node.op_type not in _SCATTERS):
            return False
        sizes = self._sizes(tensor)
        if self._find(sizes) is not None or sizes.constants is not None:
            return True
        recipe = self._places.recipe(sizes)
        return recipe is not None and (node.op_type in _SCATTERS or not self._follows(node, recipe))

    def _find(self, wanted: object) -> ir.Value | None:
        value = wanted
        if isinstance(wanted, Sizes) and (value := self._made.get(wanted)) is None:
            # Those of an outer graph may be simpler in this one.
            value = self._made.get(Sizes(tuple(map(self._table.simplify, wanted.elements)), wanted.shape))
        return value if value is not None and isinstance(value, ir.Value) and is_present(value) else None

    def _follows(self, node: ir.Node, recipe: Planned) -> bool:
        """A node that reads the same values as the recipe is as good, however it is spelled."""
        needed = {self._find(each) for each in recipe.inputs if not isinstance(each, Sizes) or each.constants is None}
        return needed == {
            value for value in node.inputs if value is not None and not self._editor.inferred.stored(value)
        }

    def _make(self, wanted: object, planned: dict[Sizes, Planned]) -> Operand:
        if isinstance(wanted, Sizes) and (numbers := wanted.constants) is not None:
            return ints(numbers).reshape(wanted.shape)
        if (found := self._find(wanted)) is not None:
            return found
        assert isinstance(wanted, Sizes)
        if wanted not in planned:
            recipe = self._places.recipe(wanted)
            assert recipe is not None
            inputs = [self._make(each, planned) for each in recipe.inputs]
            planned[wanted] = new(recipe.op, *inputs, **recipe.attributes)
        return planned[wanted]

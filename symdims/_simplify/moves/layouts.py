"""Cancel layout changes: nodes that do not care about the order of their axes take the order that needs fewest."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from symdims._graph.walks import is_used
from symdims._ops import RESHAPES
from symdims._ops.layout import permutation
from symdims._ops.registry import kind
from symdims._rewriter.clone_node import is_quantized, restated, result_of
from symdims._rewriter.context import RewriteContext, on, operand, producer
from symdims._rewriter.plan import Operand, Plan, new

_MAX_NODES = 256
_COPIES = ("Concat", "Split", "Slice", "Pad")
_BORDERS = (*RESHAPES, "Conv", "MatMul", "Transpose")  # their maps would say so too, but take long to build


@on("Transpose")
def cancel_transposes(context: RewriteContext) -> Plan | None:
    """Give the nodes before it the order of its result, or those after it the order of its input."""
    if (perm := context.decode(permutation)) is None or context.result.shape is None:
        return None
    for value, order in ((operand(context.node, 0), perm), (context.node.outputs[0], _inverse(perm))):
        tried = context.scope.memo.setdefault(
            (_Region, context.editor.edits, *order), set()
        )  # many border on one region
        if value not in tried:
            region = _Region(context, order)
            if region.grow_from(value) and region.added_transposes() < 0:
                return region.plan()
            tried.update(region.values)
    return None


def _inverse(perm: Sequence[int]) -> list[int]:
    return sorted(range(len(perm)), key=perm.__getitem__)


class _Region:
    """Connected nodes, whose tensors are all to be transposed by `perm`."""

    def __init__(self, context: RewriteContext, perm: list[int]) -> None:
        self._site, self._perm, self._to = context, perm, _inverse(perm)
        self._carried: dict[ir.Node, list[int]] = {}  # the inputs of each node that have axes
        self.values: list[ir.Value] = []

    def grow_from(self, value: ir.Value) -> bool:
        values, tried = self.values, set[ir.Node | None]()
        values.append(value)
        for value in values:
            for node in (value.producer(), *value.consumers()):
                if node is not None and node not in tried and (carried := self._admit(node)) is not None:
                    self._carried[node] = carried
                    values += [x for x in self._tensors(node) if self._is_computed(x) and self._has_full_rank(x)]
                tried.add(node)
            if len(self._carried) > _MAX_NODES:
                return False
        crossing = (node.outputs[0].consumers() for x in values for node in x.consumers() if kind(node) == "Transpose")
        return bool(self._carried) and not any(user in self._carried for users in crossing for user in users)

    def _tensors(self, node: ir.Node) -> list[ir.Value]:
        return [*(operand(node, index) for index in self._carried[node]), *filter(is_used, node.outputs)]

    def _is_computed(self, value: ir.Value) -> bool:
        """A constant is transposed for free, and one that waits to be folded is a constant."""
        while view := producer(value, "Transpose", "Unsqueeze"):
            value = operand(view, 0)
        return self._site.stored(value) is None

    def _is_near(self, node: ir.Node) -> bool:
        return node.graph is self._site.node.graph

    def _has_full_rank(self, value: ir.Value) -> bool:
        return self._site[value].rank == len(self._perm)

    def _admit(self, node: ir.Node) -> list[int] | None:
        context, rank = self._site, len(self._perm)
        if node.op_type in _BORDERS or not self._is_near(node):
            return None
        if (axes := context.axes(node)) is None or (renumber := axes.terms.renumber) is None:
            return None
        carried = [index for index, term in enumerate(axes.terms.inputs) if term and node.inputs[index]]
        if max((context[operand(node, index)].rank for index in carried), default=0) != rank:
            return None
        if is_quantized(node, node.inputs) or any(user.op_type == "QuantizeLinear" for user in node.successors()):
            return None
        if not self._has_full_rank(node.outputs[0]):  # a reduction, whose other axes must stay in order
            kept = [self._to[label] for label in axes.terms.outputs[0] if isinstance(label, int)]
            if kept != sorted(kept):
                return None
        mixes_last = [axis for axis in range(-rank, 0) if axis not in axes.outputs[0]] == [-1]
        if mixes_last and node.op_type not in _COPIES and self._to[-1] != rank - 1:
            return None  # kernels, and a runtime's own fusions, work best along the last axis
        if renumber(self._to, rank) is None:
            return None
        return [index for index in carried if any(dim != 1 for dim in context.dims(operand(node, index)))] or None

    def _perm_of(self, node: ir.Node | None) -> list[int] | None:
        return self._site.decode(permutation, node) if kind(node) == "Transpose" else None

    def added_transposes(self) -> int:
        """One beside another merges with it, or cancels it."""
        added = 0
        for value in dict.fromkeys(x for node in self._carried for x in self._tensors(node)):
            outside = [user for user in value.consumers() if user not in self._carried]
            if (source := value.producer()) in self._carried:
                if self._has_full_rank(value):
                    added += value.is_graph_output() or any(
                        not (self._perm_of(user) and self._is_near(user)) for user in outside
                    )
                    added -= sum(self._perm_of(user) == self._perm for user in outside if self._is_near(user))
            elif not self._has_full_rank(value):
                added += 2 * self._is_computed(value)
            elif self._is_computed(value):
                added += self._perm_of(source) != self._to
                added -= bool(self._perm_of(source)) and not outside and not value.is_graph_output()
        return added

    def plan(self) -> Plan:
        context = self._site
        moved: dict[ir.Value, Operand] = {}
        replacements: dict[ir.Value, Operand] = {}
        for node in sorted(self._carried, key=context.editor.positions.__getitem__):
            inputs = [value and replacements.get(value, value) for value in node.inputs]
            for index in self._carried[node]:
                if (value := operand(node, index)) not in moved:
                    moved[value] = self._entered(value)
                inputs[index] = moved[value]
            axes = context.axes(node)
            assert axes is not None and axes.terms.renumber is not None
            planned = restated(node, inputs, (), axes.terms.renumber(self._to, len(self._perm)))
            for position, value in enumerate(node.outputs):
                if is_used(value) and not self._has_full_rank(value):
                    replacements[value] = result_of(planned, position)
                elif is_used(value):
                    moved[value] = result = result_of(planned, position)
                    replacements[value] = _transposed(result, self._to)
                    for user in filter(self._is_near, value.consumers()):
                        if perm := self._perm_of(user):
                            replacements[user.outputs[0]] = _transposed(result, self._to, perm)
        return Plan(replacements)

    def _entered(self, value: ir.Value) -> Operand:
        if missing := list(range(len(self._perm) - self._site[value].rank)):
            return _transposed(new("Unsqueeze", value, axes=missing), self._perm)
        source = value.producer()
        if source is not None and (perm := self._perm_of(source)):
            return _transposed(operand(source, 0), perm, self._perm)
        return _transposed(value, self._perm)


def _transposed(x: Operand, first: Sequence[int], then: Sequence[int] | None = None) -> Operand:
    perm = list(first) if then is None else [first[axis] for axis in then]
    return x if perm == sorted(perm) else new("Transpose", x, perm=perm)

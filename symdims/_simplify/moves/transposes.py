"""This rule cancels Transposes across nodes that can work in any order of axes."""

from __future__ import annotations

import itertools

import onnx_ir as ir

from symdims._graph.quantized_groups import feeds_quantizer, in_quantized_group
from symdims._graph.walks import given_inputs, is_used
from symdims._ops import RESHAPES
from symdims._ops.layout import permutation
from symdims._ops.registry import kind
from symdims._rewriter.clone_node import cloned, result_of
from symdims._rewriter.context import RewriteContext, on, operand, producer
from symdims._rewriter.permutations import composed_perm, inverse_perm, transposed
from symdims._rewriter.plan import Operand, Plan, new

_MAX_NODES = 256
_COPYING_OPS = ("Concat", "Split", "Slice", "Pad", "Tile")
_SOFTMAXES = ("Softmax", "LogSoftmax")
# These end a region. Their axis maps would say so too, but are slow to build.
_BORDER_OPS = (*RESHAPES, "Conv", "MatMul", "Transpose")


@on("Transpose")
def cancel_transposes(context: RewriteContext) -> Plan | None:
    """Reorder the axes of a region before or after a Transpose, if that leaves fewer Transposes.

    Transpose(Relu(Transpose(x, perm) + bias), inverse)  ->  Relu(x + Transpose(bias, inverse))
    """
    perm = context.decode(permutation)
    if perm is None or context.result.shape is None:
        return None
    before = (operand(context.node, 0), perm)
    after = (context.node.outputs[0], inverse_perm(perm))
    # A region that does not gain with a Softmax inside may still gain if it ends there.
    softmax_choices = (False, True) if context.target.softmax_on_any_axis else (False,)
    for moves_softmax, (start, order) in itertools.product(softmax_choices, (before, after)):
        # Many Transposes border on one region, so we remember a failure until the model changes.
        rejected = context.scope.memo.setdefault((_TransposeRegion, context.edits, moves_softmax, *order), set())
        if start not in rejected:
            region = _TransposeRegion(context, order, moves_softmax)
            if region.grow_from(start) and region.is_gain():
                return region.plan()
            rejected.update(region.values)
    return None


class _TransposeRegion:
    """A region is a set of connected nodes whose tensors are all to be transposed by `perm`."""

    def __init__(self, context: RewriteContext, perm: list[int], moves_softmax: bool) -> None:
        self._context = context
        self._moves_softmax = moves_softmax
        self._perm = perm
        self._inverse = inverse_perm(perm)  # This gives the new number of each axis.
        # Each node of the region maps to the indices of those inputs that must be transposed.
        self._nodes: dict[ir.Node, list[int]] = {}
        self._inner_softmaxes = 0  # So many leave the last axis.
        self.values: list[ir.Value] = []

    def grow_from(self, start: ir.Value) -> bool:
        """Add every node that is connected to `start` and can join. Return True if the region is usable."""
        seen: set[ir.Node] = set()
        self.values.append(start)
        for value in self.values:  # The list grows while it is read.
            for node in (value.producer(), *value.consumers()):
                if node and node not in seen:
                    seen.add(node)
                    self._try_to_add(node)
            if len(self._nodes) > _MAX_NODES:
                return False
        # The plan cannot handle a Transpose that leads from the region back into it.
        for value in self.values:
            for user in value.consumers():
                if kind(user) == "Transpose" and self._nodes.keys() & user.successors():
                    return False
        # A region that only reads constants is left to folding.
        entries = [value for node in self._nodes for value in given_inputs(node) if value.producer() not in self._nodes]
        return not all(map(self._is_constant, entries))

    def is_gain(self) -> bool:
        """Return True if fewer Transposes remain, and no more run. A Softmax runs two for an inner axis."""
        added = self._added_transposes()
        return added < 0 and added + 2 * self._inner_softmaxes <= 0

    def _added_transposes(self) -> int:
        """Return how many more Transposes the graph would have. A negative number is a gain."""
        added = 0
        for value in {value for node in self._nodes for value in self._tensors(node)}:
            outside = [user for user in value.consumers() if user not in self._nodes]
            if value.producer() not in self._nodes:
                added += self._added_at_entry(value, outside)
            elif self._has_full_rank(value):
                added += self._added_at_exit(value, outside)
        return added

    def plan(self) -> Plan:
        """Rebuild each node in the new order of axes, with Transposes only at the region's border."""
        reordered: dict[ir.Value, Operand] = {}
        replacements: dict[ir.Value, Operand] = {}
        for node in self._context.in_order(self._nodes):
            inputs = [value and replacements.get(value, value) for value in node.inputs]
            for index in self._nodes[node]:
                value = operand(node, index)
                if value not in reordered:
                    reordered[value] = self._transposed_entry(value)
                inputs[index] = reordered[value]
            axis_map = self._context.axes(node)
            assert axis_map and axis_map.spec.renumber
            changes = axis_map.spec.renumber(self._inverse, len(self._perm))
            clone = cloned(node, inputs, (), changes)

            for position, value in enumerate(node.outputs):
                if not is_used(value):
                    continue
                result = result_of(clone, position)
                if not self._has_full_rank(value):  # A reduction leaves its other axes in order.
                    replacements[value] = result
                    continue
                reordered[value] = result
                replacements[value] = transposed(result, self._inverse)
                for user in value.consumers():
                    perm = self._perm_of(user)
                    if perm and self._in_same_graph(user):
                        replacements[user.outputs[0]] = transposed(result, composed_perm(self._inverse, perm))
        return Plan(replacements)

    def _try_to_add(self, node: ir.Node) -> None:
        indices = self._inputs_to_transpose(node)
        if indices:
            self._nodes[node] = indices
            for value in self._tensors(node):
                if not self._is_constant(value) and self._has_full_rank(value):
                    self.values.append(value)

    def _inputs_to_transpose(self, node: ir.Node) -> list[int] | None:
        """Return the indices of the inputs whose order of axes matters, or None if the node cannot join."""
        context = self._context
        rank = len(self._perm)
        if node.op_type in _BORDER_OPS or not self._in_same_graph(node):
            return None
        axis_map = context.axes(node)
        if axis_map is None or axis_map.spec.renumber is None:
            return None
        input_dims = {}
        for index, labels in enumerate(axis_map.spec.inputs):
            if labels and node.inputs[index]:
                input_dims[index] = context.dims(operand(node, index))
        if max(map(len, input_dims.values()), default=0) != rank:
            return None
        if in_quantized_group(node, node.inputs) or any(map(feeds_quantizer, node.outputs)):
            return None
        if not self._has_full_rank(node.outputs[0]):
            # This is a reduction. The axes that it keeps must stay in order.
            kept = [self._inverse[label] for label in axis_map.spec.outputs[0] if isinstance(label, int)]
            if kept != sorted(kept):
                return None
        # Kernels, and a runtime's own fusions, work best along the last axis. So it must stay last.
        mixed_axes = [axis for axis in range(-rank, 0) if axis not in axis_map.outputs[0]]
        leaves_last_axis = mixed_axes == [-1] and node.op_type not in _COPYING_OPS and self._inverse[-1] != rank - 1
        if leaves_last_axis and not (node.op_type in _SOFTMAXES and self._moves_softmax):
            return None
        if axis_map.spec.renumber(self._inverse, rank) is None:
            return None
        self._inner_softmaxes += leaves_last_axis
        # A single element broadcasts in the same way in every order.
        return [index for index, dims in input_dims.items() if set(dims) - {1}]

    def _added_at_entry(self, value: ir.Value, outside: list[ir.Node]) -> int:
        """Count the Transposes that are added for a value which the region reads from outside."""
        if self._is_constant(value):
            return 0
        if not self._has_full_rank(value):
            return 2  # It needs an Unsqueeze and a Transpose.
        perm = self._perm_of(value.producer())
        added = 0 if perm == self._inverse else 1
        if perm and not outside and not value.is_graph_output():
            added -= 1  # Nothing reads the old Transpose any more.
        return added

    def _added_at_exit(self, value: ir.Value, outside: list[ir.Node]) -> int:
        """Count the Transposes that are added for a value which the region computes."""
        needs_old_order = value.is_graph_output()
        cancelled = 0
        for user in outside:
            perm = self._perm_of(user)
            if not perm or not self._in_same_graph(user):
                needs_old_order = True
            elif perm == self._perm:
                cancelled += 1  # Any other Transpose merges with ours, at no cost.
        if needs_old_order:
            return 1 - cancelled
        return -cancelled

    def _transposed_entry(self, value: ir.Value) -> Operand:
        """Plan a value from outside the region in the new order of axes."""
        missing_axes = list(range(len(self._perm) - self._context[value].rank))
        if missing_axes:
            return transposed(new("Unsqueeze", value, axes=missing_axes), self._perm)
        source = value.producer()
        perm = self._perm_of(source)
        if source and perm:
            return transposed(operand(source, 0), composed_perm(perm, self._perm))
        return transposed(value, self._perm)

    def _tensors(self, node: ir.Node) -> list[ir.Value]:
        """Return the node's inputs that must be transposed, and its used outputs."""
        inputs = [operand(node, index) for index in self._nodes[node]]
        return [*inputs, *filter(is_used, node.outputs)]

    def _is_constant(self, value: ir.Value) -> bool:
        """Return True if `value` is constant, or will be once it is folded. Its Transpose is free."""
        view = producer(value, "Transpose", "Unsqueeze")
        while view:
            value = operand(view, 0)
            view = producer(value, "Transpose", "Unsqueeze")
        return self._context.stored(value) is not None

    def _in_same_graph(self, node: ir.Node) -> bool:
        return node.graph is self._context.node.graph

    def _has_full_rank(self, value: ir.Value) -> bool:
        return self._context[value].rank == len(self._perm)

    def _perm_of(self, node: ir.Node | None) -> list[int] | None:
        """Return the permutation of `node`, if it is a Transpose."""
        if node and kind(node) == "Transpose":
            return self._context.decode(permutation, node)
        return None

"""Prove which nodes may compute anything at padded positions, because that reaches no real one."""

from __future__ import annotations

from collections.abc import Container

import onnx_ir as ir

from symdims._algebra.condition import at_least
from symdims._algebra.expr import product
from symdims._inference.axes import AxisMap, Factor, Followed, factor_of
from symdims._inference.tensor import DataType
from symdims._moves.probing import MODEST, ZERO, Mask, Place, Probe, Role, carried, picked_position, place
from symdims._moves.restating import is_quantized
from symdims._moves.sequences import Layout, Positions, Tokens, dependence, layouts, same_sequence
from symdims._rewriting.site import Site, operand

ZEROED_TYPES = (DataType.FLOAT, DataType.FLOAT16, DataType.DOUBLE, DataType.INT64, DataType.INT32, DataType.BOOL)
_PICKS = ("Gather", "GatherElements", "GatherND", "Slice")


class Padding:
    """Follows the main graph as if every product over the tokens were packed, and notes where that would show.

    `packable` are the nodes that come before no such place. A stretch starts only `within` these tensors, if given.
    """

    def __init__(self, site: Site, mask: Mask, within: Container[Positions] | None = None) -> None:
        self._site, self.mask, self._within = site, mask, within
        self._batch, self._length = site.dims(mask.value)
        self._probe = Probe(site, mask, lambda value: value in self.tokens)
        self.tokens: dict[ir.Value, set[Tokens]] = {}
        self.picks: dict[ir.Value, frozenset[tuple[ir.Node, int | None]]] = {}  # what takes one position, and which
        self.packable: dict[ir.Node, list[Layout | None]] = {}  # of its inputs, then of its outputs
        self.obstacles: list[ir.Node] = []
        self.hidden: list[Positions] = []  # by the mask. Without any, it is no mask
        self._picked: dict[frozenset[tuple[ir.Node, int | None]], frozenset[int | None]] = {}  # the positions of picks
        self._starts: set[Positions] = set()
        self._needed: list[ir.Value | None] = []  # in full
        graph = site.editor.model.graph
        for node in graph:
            self._visit(node)
        for value in graph.outputs:
            self._visit_output(value)
        self._spare_ancestors()

    def of_one_sequence(self) -> Padding:
        """Equal sizes do not prove that a product's rows are the mask's."""
        own = same_sequence(self._site, self.hidden)
        return self if not self.hidden or self._starts <= own else Padding(self._site, self.mask, own)

    def axes_of(self, value: ir.Value, tokens: Tokens) -> list[int | None] | None:
        """None unless both are whole axes."""
        dims = self._site.dims(value)
        whole: dict[Factor | None, int | None] = {factor_of(dims, axis): axis for axis in range(len(dims))}
        whole[None] = None
        return [whole[factor] for factor in tokens] if set(tokens) <= whole.keys() else None

    def _visit(self, node: ir.Node) -> None:
        if node.op_type in ("Shape", "Size"):
            return
        axes, read = dependence(self._site, node), [(i, x) for i, x in enumerate(node.inputs) if x is not None]
        inherited = {self.picks[value] for _, value in read if value in self.picks}
        picks = inherited.pop() if len(inherited) == 1 else frozenset().union(*inherited)
        if picks not in self._picked:
            self._picked[picks] = frozenset(position for _, position in picks)
        self._probe.picks = self._picked[picks]
        ends: list[tuple[int, Tokens, Followed | None, Followed | None]] = []
        for index, value in read:
            for tokens in self.tokens.get(value, ()):
                rows, positions = (axes.follow(axes.inputs[index], part) if axes and part else None for part in tokens)
                if axes and positions and positions.is_parallel and (not tokens.rows or (rows and rows.is_parallel)):
                    self._carry(node, rows, positions)
                else:
                    ends.append((index, tokens, rows, positions))
        for index, tokens, rows, positions in ends:
            if axes is not None and self._is_hidden(node, axes, index, rows, positions):
                self.hidden.append((operand(node, index), tokens.positions))
                if not picks and not self.tokens.get(node.outputs[0]):  # a row without a real position would show
                    picks |= {(node, None)}
            elif index == 0 and positions is None and self._is_pick(node):
                pick = picked_position(self._site, node, self._length)
                picks |= {(node, pick and pick[1])}
            else:
                self._stop(node, node.inputs[index])
        if axes is not None and not self._is_overwritten(node) and not ends:
            if found := self._layouts_to_pack(node, axes):
                self.packable[node] = found
        for value in node.outputs:
            if picks:
                self.picks[value] = picks
            if (picks or value in self.tokens) and any(user.graph is not node.graph for user in value.consumers()):
                self._stop(node, value)

    def _carry(self, node: ir.Node, rows: Followed | None, positions: Followed) -> None:
        for index, (value, own) in enumerate(zip(node.outputs, positions.outputs)):
            if own is not None:
                self.tokens.setdefault(value, set()).add(Tokens(rows and rows.outputs[index], own))

    def _place(self, result: ir.Value, rows: Factor | None, padded: Factor | None = None) -> Place:
        """In a result. Of its tokens, only the real ones matter."""
        others = [each for each in self.tokens.get(result, ()) if each.rows == rows and each.positions != padded]
        return place((Role.ROW, rows), (Role.PADDED, padded), *((Role.REAL, each.positions) for each in others[:1]))

    def _is_hidden(
        self, node: ir.Node, axes: AxisMap, index: int, rows: Followed | None, positions: Followed | None
    ) -> bool:
        """Whether a sum or a Softmax over the positions gives the padded ones no weight."""
        tokens, result = self.tokens[operand(node, index)], node.outputs[0]
        if self._batch != 1 and not (rows and rows.is_parallel):
            return False
        row = rows and rows.outputs[0]
        if node.op_type == "Softmax":
            mixed = [each.positions for each in tokens if not axes.follow(axes.inputs[0], each.positions)]
            return len(mixed) == 1 and self._probe.hides(operand(node, 0), self._place(result, row, mixed[0]))
        if positions is None:
            return False
        for other, (value, keys) in enumerate(zip(node.inputs, positions.inputs)):
            if value is not None and keys is not None:
                at = carried(axes, self._place(result, row), other) | {(Role.PADDED, keys)}
                if other == axes.terms.gate and self._probe.hides(value, at, MODEST):
                    return True
                is_product = axes.terms.gate is None and node.op_type != "MatMulInteger"
                if is_product and self._probe.span(value, at) == ZERO != self._probe.span(value, place()):
                    return True
        return False

    def _is_pick(self, node: ir.Node) -> bool:
        """Whether it takes one position of each row."""
        if node.op_type not in _PICKS or self._site[node.outputs[0]].shape is None:
            return False
        taken, whole = (product(self._site.dims(value)) for value in (node.outputs[0], operand(node, 0)))
        filled = self._site.table.given(at_least(self._length, 1))
        return filled is not None and filled.equal(taken * self._length, whole)

    def _is_overwritten(self, node: ir.Node) -> bool:
        """Drops the tokens of the result at whose padded positions the node puts one number."""
        result = node.outputs[0]
        if node.op_type not in ("Mul", "Where"):
            return False
        for tokens in list(self.tokens.get(result, ())):
            low, high = self._probe.span(result, place((Role.ROW, tokens.rows), (Role.PADDED, tokens.positions)))
            if low == high:
                self.tokens[result].remove(tokens)
                if self._probe.span(result, place()) != (low, high):
                    self.hidden.append((result, tokens.positions))
                return True
        return False

    def _layouts_to_pack(self, node: ir.Node, axes: AxisMap) -> list[Layout | None] | None:
        """None if it cannot be packed. Notes the tokens of its results too. A stretch starts with a product."""
        result, site = node.outputs[0], self._site
        if not (carried_in := self.tokens.get(result)) and axes.terms.macs == 0:
            return None
        possible = layouts(site, self.mask.value, result)
        own = next((each for each, layout in possible.items() if self._is_own(result, each, layout)), None)
        if own is None or axes.terms.gate is not None or (axes.terms.target is not None and node.op_type != "Reshape"):
            return None
        if node.op_type == "RotaryEmbedding":  # the kernels refuse a row that is longer than their tables
            return None
        rows, positions = (part and axes.follow(axes.outputs[0], part) for part in own)
        if positions is None or (own.rows and rows is None) or is_quantized(node, positions.inputs):
            return None
        if not all(isinstance(dim, int) for dim in site.dims(result)[2 - possible[own].is_merged :]):
            return None
        values = (*node.inputs, *node.outputs)
        in_rows = [None] * len(values) if rows is None else (*rows.inputs, *rows.outputs)
        found: list[Layout | None] = []
        for value, row, position in zip(values, in_rows, (*positions.inputs, *positions.outputs)):
            tokens = Tokens(row, position) if position else None
            found.append(layouts(site, self.mask.value, value).get(tokens) if value and tokens else None)
            if (row or position) and found[-1] is None:
                return None
        if not carried_in:
            self._starts.add((result, own.positions))
        self._carry(node, rows, positions)
        at_padding = place((Role.ROW, own.rows), (Role.PADDED, own.positions))
        is_plain = self._probe.span(result, at_padding) == self._probe.span(result, place())
        return found if is_plain else None  # or a proof may rest on it

    def _is_own(self, result: ir.Value, tokens: Tokens, layout: Layout) -> bool:
        """No stretch starts in a merged axis, which does not tell the order of its factors."""
        if carried_in := self.tokens.get(result):
            return carried_in == {tokens}
        return not layout.is_merged and (self._within is None or (result, tokens.positions) in self._within)

    def _visit_output(self, value: ir.Value) -> None:
        tokens, tensor = self.tokens.get(value, ()), self._site[value]
        last = -1 if isinstance(self._length, int) else None  # a pinned length may equal the width by chance
        if value in self.picks and (tokens or tensor.shape is None or self._length in self._site.dims(value)[:last]):
            for node, _ in self.picks[value]:
                self._stop(node, *node.inputs)
        can_zero = tensor.dtype in ZEROED_TYPES and all(self.axes_of(value, each) for each in tokens)
        if tokens and not can_zero and (source := value.producer()) is not None:
            self._stop(source, value)

    def _stop(self, node: ir.Node, *values: ir.Value | None) -> None:
        self.obstacles.append(node)
        self._needed += values

    def _spare_ancestors(self) -> None:
        seen: set[ir.Node] = set()
        for value in self._needed:
            if value is not None and (node := value.producer()) is not None and node not in seen:
                seen.add(node)
                self.packable.pop(node, None)
                self._needed += node.inputs

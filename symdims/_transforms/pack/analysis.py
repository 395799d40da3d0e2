"""Find the nodes that may skip padded positions, because what they compute there reaches no other position."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import onnx_ir as ir

from symdims._algebra.expr import product, symbols
from symdims._graph.quantized_groups import in_quantized_group
from symdims._graph.walks import SIZE_READERS, op_name, subgraphs, upstream_nodes
from symdims._ops.axis_maps import AxisMap, Factor, FollowedFactor, factor_of
from symdims._rewriter.context import GraphFacts, operand, optional_operand
from symdims._rewriter.value_ranges import ONE, ZERO, ValueRange, exactly
from symdims._transforms.mask_proof import (
    Elements,
    IndexRole,
    MaskProver,
    PaddingMask,
    constant_pick,
    elements,
    in_operand,
    outweighs,
)
from symdims._transforms.pack.attention_loop import KEY_PADDING_MASK, QUERY_KEY_VALUE, can_run_by_row
from symdims._transforms.pack.padded_outputs import OutputFill, OutputFills
from symdims._transforms.pack.score_bounds import largest_score
from symdims._transforms.pack.tokens import (
    PositionAxis,
    TokenLayout,
    Tokens,
    dependence_map,
    possible_layouts,
    same_sequence,
    whole_axes,
)

_PICKING_OPS = ("Gather", "GatherElements", "GatherND", "Slice")
_MAX_SLICED_POSITIONS = 16
_DEFAULT_MASK_FILL = -1e4


class Pick(NamedTuple):
    """A pick is a node that takes a few positions from its first input, as `h[:, -1]` does."""

    node: ir.Node
    tokens: Tokens


class _TokenInput(NamedTuple):
    """These are the tokens of one input of a node, followed through the node. A factor that it mixes is None."""

    slot: int
    tokens: Tokens
    rows: FollowedFactor | None
    positions: FollowedFactor | None

    @property
    def keeps_rows_apart(self) -> bool:
        return self.tokens.rows is None or (self.rows is not None and self.rows.is_parallel)


class PaddingAnalysis:
    """Walks the main graph as if every MatMul over the tokens were packed, and notes where that would show.

    A tensor "has tokens" if it may then differ from the original's at the skipped positions. A node that
    reads such a tensor must do one of four things:

    - keep the positions apart, so that its result has tokens too;
    - give the padded positions no weight, as masked attention does;
    - overwrite them with a constant, as `h * mask` does;
    - pick a few positions, which the packed model then computes.

    Any other node is an obstacle, and nothing that leads to it is packed.
    """

    def __init__(
        self,
        context: GraphFacts,
        mask: PaddingMask,
        sequence: Container[PositionAxis] | None = None,
        *,
        activation_range: ValueRange,
        may_change_outputs: bool = True,
    ) -> None:
        """If `sequence` is given, a packed region starts only at those tensors.

        The proofs take activations and scores to lie in `activation_range`, unless the weights bound them.
        """
        self.mask = mask
        self.tokens: dict[ir.Value, set[Tokens]] = {}
        self.packable: dict[ir.Node, list[TokenLayout | None]] = {}  # The inputs', then the outputs'.
        self.attentions: set[ir.Node] = set()  # These packable nodes run on one row at a time.
        self.obstacles: list[ir.Node] = []
        self.masked: list[PositionAxis] = []  # An input that masks nothing is no padding mask.
        self.picks: list[Pick] = []
        self.fills: dict[ir.Value, OutputFill] = {}  # Without any, packing changes no output.
        # Whether some proof holds only for real queries. Under a causal mask, a padded one may see no real key.
        self.needs_real_queries = False

        self._context = context
        self._sequence = sequence
        self._may_change_outputs = may_change_outputs
        self._length = context.dims(mask.value)[1]
        self._activation_range = activation_range
        self._prover = self._new_prover()
        self._pick_provers: dict[int, MaskProver] = {}  # Each takes one picked position to be real.
        self._starts: set[PositionAxis] = set()
        self._hiding_nodes: set[ir.Node] = set()
        self._after_packing: set[ir.Value] = set()
        self._needed_whole: list[ir.Value] = []

        for node in context.model.graph:
            self._visit(node)
        if self.masked:
            self._visit_outputs()
        for node in upstream_nodes(self._needed_whole):
            self.packable.pop(node, None)

    def of_one_sequence(self) -> PaddingAnalysis:
        """Return an analysis that packs only the masked sequence. Equal sizes do not prove that."""
        if not self.masked:
            return self
        sequence = same_sequence(self._context, self.masked)
        if self._starts <= sequence:
            return self
        return self._again(sequence, self._may_change_outputs)

    def with_outputs_unchanged(self) -> PaddingAnalysis:
        """Return an analysis that computes every position of every output."""
        return self._again(self._sequence, may_change_outputs=False)

    def _again(self, sequence: Container[PositionAxis] | None, may_change_outputs: bool) -> PaddingAnalysis:
        return PaddingAnalysis(
            self._context,
            self.mask,
            sequence,
            activation_range=self._activation_range,
            may_change_outputs=may_change_outputs,
        )

    def _new_prover(self, real_position: int | None = None) -> MaskProver:
        return MaskProver(
            self._context, self.mask, self.tokens, real_position=real_position, activation_range=self._activation_range
        )

    def _visit(self, node: ir.Node) -> None:
        if node.op_type not in SIZE_READERS:
            self._follow_tokens(node)
        if node in self.packable or subgraphs(node) or not self._after_packing.isdisjoint(node.inputs):
            self._after_packing.update(node.outputs)
        for value in node.outputs:
            if value in self.tokens and any(user.graph is not node.graph for user in value.consumers()):
                self._add_obstacle(node, value)

    def _follow_tokens(self, node: ir.Node) -> None:
        """Hand the tokens of the node's inputs on to its results, and decide whether it can be packed."""
        axes = dependence_map(self._context, node)
        mixed = []
        for read in self._token_inputs(node, axes):
            if read.positions is not None and read.positions.is_parallel and read.keeps_rows_apart:
                self._give_tokens(node, read.rows, read.positions)
            else:
                mixed.append(read)

        for read in mixed:
            value = operand(node, read.slot)
            if axes is not None and self._hides_padding(node, axes, read):
                self.masked.append((value, read.tokens.positions))
                self._hiding_nodes.add(node)
            elif self._is_pick(node, read):
                self._add_pick(node, read)
            else:
                self._add_obstacle(node, value)

        if axes is None or self._drop_overwritten_tokens(node):
            return
        if not mixed:
            self._try_to_pack(node, axes)
        elif self._context.target.skips_padding and node not in self.obstacles:
            self._try_to_run_by_row(node, mixed)

    def _token_inputs(self, node: ir.Node, axes: AxisMap | None) -> Iterator[_TokenInput]:
        for index, value in enumerate(node.inputs):
            if value is None:
                continue
            for tokens in self.tokens.get(value, ()):
                if axes is None:
                    yield _TokenInput(index, tokens, None, None)
                    continue
                rows = tokens.rows and axes.follow(axes.inputs[index], tokens.rows)
                positions = axes.follow(axes.inputs[index], tokens.positions)
                yield _TokenInput(index, tokens, rows, positions)

    def _give_tokens(self, node: ir.Node, rows: FollowedFactor | None, positions: FollowedFactor) -> None:
        for index, value in enumerate(node.outputs):
            own_positions = positions.outputs[index]
            if own_positions is not None:
                own_rows = rows and rows.outputs[index]
                self.tokens.setdefault(value, set()).add(Tokens(own_rows, own_positions))

    def _add_obstacle(self, node: ir.Node, needed_whole: ir.Value) -> None:
        self.obstacles.append(node)
        self._needed_whole.append(needed_whole)

    # Nodes that give the padded positions no weight, or overwrite them.

    def _hides_padding(self, node: ir.Node, axes: AxisMap, read: _TokenInput) -> bool:
        """True if a sum or a Softmax over the positions gives the padded ones no weight."""
        if not read.keeps_rows_apart:
            return False
        if _has_second_mask(node):
            return self._is_hidden_by_key_mask(node, read)
        row = read.rows and read.rows.outputs[0]
        if self._proves_hidden(self._prover, node, axes, read, elements(row)):
            return True

        # A causal mask hides the padding only from a query that is real, since that one sees itself.
        queries = [each.positions for each in self.tokens.get(node.outputs[0], ()) if each.rows == row]
        if queries:
            attempts = [(self._prover, elements(row, real=queries[0]))]
        else:
            attempts = [(prover, elements(row)) for prover in self._pick_provers.values()]
        for prover, at in attempts:
            if self._proves_hidden(prover, node, axes, read, at):
                self.needs_real_queries = True
                return True
        return False

    def _is_hidden_by_key_mask(self, node: ir.Node, read: _TokenInput) -> bool:
        """True if a MultiHeadAttention has no mask but its key padding mask, and that one is the model's."""
        key_mask = optional_operand(node, KEY_PADDING_MASK)
        if node.op_type != "MultiHeadAttention" or key_mask is None or any(node.inputs[KEY_PADDING_MASK + 1 :]):
            return False
        if node.attributes.get_int("unidirectional", 0) or read.slot not in (1, 2) or read.positions is None:
            return False
        if not self._context.same_dims(key_mask, self.mask.value):
            return False
        dims = self._context.dims(key_mask)
        rows = read.tokens.rows and factor_of(dims, 0)
        if self._prover.range_of(key_mask, elements(rows, padded=factor_of(dims, 1))) != ZERO:
            return False
        if self._prover.range_of(key_mask, elements(rows, real=factor_of(dims, 1))) != ONE:
            return False
        fill = node.attributes.get_float("mask_filter_value", _DEFAULT_MASK_FILL)
        has_axes = whole_axes(self._context, operand(node, read.slot), read.tokens) is not None
        return has_axes and self._holds_for_scores(node, partial(outweighs, ZERO, exactly(fill)))

    def _proves_hidden(self, prover: MaskProver, node: ir.Node, axes: AxisMap, read: _TokenInput, at: Elements) -> bool:
        """True if no padded position has any weight in the elements `at` of the node's result."""
        if node.op_type == "Softmax":
            padded_key = at | elements(padded=read.tokens.positions)
            return read.positions is None and prover.hides(operand(node, 0), padded_key)
        if read.positions is None:
            return False

        # MatMulInteger subtracts a zero point, so a 0 in its operand still counts.
        is_weighted_sum = axes.spec.gate is None and node.op_type != "MatMulInteger"
        for index, keys in enumerate(read.positions.inputs):
            if keys is None:
                continue
            value = operand(node, index)
            padded_key = in_operand(axes, at, index) | {(IndexRole.PADDED, keys)}
            if index == axes.spec.gate and self._holds_for_scores(node, partial(prover.hides, value, padded_key)):
                return True
            if is_weighted_sum and prover.range_of(value, padded_key) == ZERO:
                # A weight that is 0 everywhere says nothing about the mask.
                if prover.range_of(value, elements()) != ZERO:
                    return True
        return False

    def _holds_for_scores(self, attention: ir.Node, claim: Callable[[ValueRange], bool]) -> bool:
        """True if the claim holds for a range in which the attention's scores lie before any mask."""
        if claim(self._activation_range):
            return True
        if not claim(ZERO):
            return False  # This spares us to read the weights.
        largest = largest_score(self._context, attention)
        return claim(ValueRange(-largest, largest))

    def _drop_overwritten_tokens(self, node: ir.Node) -> bool:
        """If the node puts one number at all padded positions, note that its result is right there."""
        if node.op_type not in ("Mul", "Where"):
            return False
        result = node.outputs[0]
        for tokens in self.tokens.get(result, ()):
            at_padding = self._prover.range_of(result, elements(tokens.rows, padded=tokens.positions))
            if at_padding.number is not None:
                self.tokens[result].remove(tokens)
                if self._prover.range_of(result, elements()) != at_padding:
                    self.masked.append((result, tokens.positions))
                return True
        return False

    # Nodes that pick positions.

    def _is_pick(self, node: ir.Node, read: _TokenInput) -> bool:
        """True if the node takes a few positions, and which ones is known before any packed node runs."""
        if op_name(node) not in _PICKING_OPS or read.slot != 0 or read.positions is not None:
            return False
        data, result = operand(node, 0), node.outputs[0]
        if self._context[result].shape is None or not self._after_packing.isdisjoint(node.inputs[1:]):
            return False
        has_layout = read.tokens in possible_layouts(self._context, self.mask.value, data)
        if not has_layout and whole_axes(self._context, data, read.tokens) is None:
            return False

        # `h[:, 1:]` would leave nothing to skip.
        table = self._context.table
        taken = self._context.dims(result)
        if isinstance(self._length, int):
            return table.at_least(product(self._context.dims(data)) - 2 * product(taken), 0)
        growing = [dim for dim in taken if symbols(dim) & symbols(self._length)]
        return all(table.bounds(dim)[1] <= _MAX_SLICED_POSITIONS for dim in growing)

    def _add_pick(self, node: ir.Node, read: _TokenInput) -> None:
        self.picks.append(Pick(node, read.tokens))
        picked = constant_pick(self._context, node, self._length)
        if picked is None or not read.keeps_rows_apart:
            return
        position = picked[1]
        if position not in self._pick_provers:
            self._pick_provers[position] = self._new_prover(real_position=position)

    # Nodes that can run on packed tensors.

    def _try_to_pack(self, node: ir.Node, axes: AxisMap) -> None:
        """Add the node to `packable` if it can run on a list of tokens. A region starts with a MatMul."""
        result = node.outputs[0]
        starts_region = not self.tokens.get(result)
        if (starts_region and axes.spec.macs == 0) or not _takes_any_length(node, axes):
            return
        tokens = self._leading_tokens(result)
        if tokens is None:
            return
        positions = axes.follow(axes.outputs[0], tokens.positions)
        rows = tokens.rows and axes.follow(axes.outputs[0], tokens.rows)
        if positions is None or (tokens.rows is not None and rows is None):
            return
        layouts = self._layouts_of(node, rows, positions)
        with_positions = [value for value, factor in zip(node.inputs, positions.inputs) if factor]
        if layouts is None or in_quantized_group(node, with_positions):
            return

        if starts_region:
            self._starts.add((result, tokens.positions))
        self._give_tokens(node, rows, positions)
        # A skipped position will hold a copy of a computed one. A proof may rest on what it holds now.
        at_padding = self._prover.range_of(result, elements(tokens.rows, padded=tokens.positions))
        if at_padding == self._prover.range_of(result, elements(tokens.rows)):
            self.packable[node] = layouts

    def _try_to_run_by_row(self, node: ir.Node, hidden: Sequence[_TokenInput]) -> None:
        """Add the node to `packable` if it is an attention that needs neither skipped queries nor skipped keys."""
        if not can_run_by_row(self._context, node, self.mask):
            return
        layout = TokenLayout(is_length_first=False, is_merged=False)

        def has_layout(value: ir.Value) -> bool:
            layouts = possible_layouts(self._context, self.mask.value, value)
            return [layouts.get(tokens) for tokens in self.tokens.get(value, ())] == [layout]

        keys = [operand(node, read.slot) for read in hidden if read.slot in (1, 2)]
        if keys and all(map(has_layout, [*keys, node.outputs[0]])):
            shared = [None] * (len(node.inputs) - QUERY_KEY_VALUE)
            self.packable[node] = [layout, layout, layout, *shared, layout]
            self.attentions.add(node)

    def _leading_tokens(self, result: ir.Value) -> Tokens | None:
        """Return the tokens of `result`, if its leading axes hold them and its other dims are static."""
        known = self.tokens.get(result)
        for tokens, layout in possible_layouts(self._context, self.mask.value, result).items():
            if known:
                matches = known == {tokens}
            else:
                # Do not start at a [batch*length] axis: it may be batch-major or length-major.
                in_sequence = self._sequence is None or (result, tokens.positions) in self._sequence
                matches = in_sequence and not layout.is_merged
            if matches:
                is_static = all(isinstance(dim, int) for dim in self._context.dims(result)[layout.rank :])
                return tokens if is_static else None
        return None

    def _layouts_of(
        self, node: ir.Node, rows: FollowedFactor | None, positions: FollowedFactor
    ) -> list[TokenLayout | None] | None:
        """Return the layout of each input and output, or None if one holds the tokens in another way."""
        values = [*node.inputs, *node.outputs]
        row_factors: list[Factor | None] = [None] * len(values)
        if rows is not None:
            row_factors = [*rows.inputs, *rows.outputs]
        position_factors = [*positions.inputs, *positions.outputs]

        layouts: list[TokenLayout | None] = []
        for value, row, position in zip(values, row_factors, position_factors):
            if row is None and position is None:
                layouts.append(None)  # All tokens share it, as they do a weight.
                continue
            if value is None or position is None:
                return None
            layout = possible_layouts(self._context, self.mask.value, value).get(Tokens(row, position))
            if layout is None:
                return None
            layouts.append(layout)
        return layouts

    def _visit_outputs(self) -> None:
        starts = [value for value, _ in self._starts]
        fills = OutputFills(self._context, self.mask, self.tokens, self._hiding_nodes, starts)
        for value in self._context.model.graph.outputs:
            node = value.producer()
            if node is None or not self.tokens.get(value):
                continue
            fill = fills.of(value) if self._may_change_outputs else node
            if isinstance(fill, OutputFill):
                self.fills[value] = fill
            else:
                self._add_obstacle(fill, value)


def _has_second_mask(node: ir.Node) -> bool:
    """True if an attention hides keys in another way than by its bias. It may then hide all the real ones."""
    if node.op_type == "MultiHeadAttention":
        key_padding_mask = optional_operand(node, KEY_PADDING_MASK)
        return bool(node.attributes.get_int("unidirectional", 0)) or key_padding_mask is not None
    if node.op_type == "Attention":
        key_counts = optional_operand(node, 6)
        return bool(node.attributes.get_int("is_causal", 0)) or key_counts is not None
    return False


def _takes_any_length(node: ir.Node, axes: AxisMap) -> bool:
    """True if the node can be rebuilt for one long row of tokens."""
    if axes.spec.gate is not None:
        return False
    if axes.spec.target is not None and node.op_type != "Reshape":
        return False
    return node.op_type != "RotaryEmbedding"  # Its kernels refuse a row that is longer than their tables.

"""Decide what an output holds at the padded positions, which the packed model does not compute.

h                         0
h + (1 - mask) * -10000   -10000: the model's own masking runs after the zeros
where(mask, x, h)         the model reads `h` there on purpose, so `h` must be computed
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from functools import cached_property
from typing import NamedTuple

import onnx_ir as ir

from symdims._graph.walks import computed_from, reachable, upstream_nodes
from symdims._ops.tensor import DataType
from symdims._rewriter.context import GraphFacts
from symdims._transforms.mask_proof import ACTIVATIONS, MaskProver, PaddingMask, elements, outweighs
from symdims._transforms.pack.tokens import TokenAxes, Tokens, dependence_map, whole_axes

# ONNX Runtime has a Where for these types, or an And.
_FILLABLE = (DataType.FLOAT, DataType.FLOAT16, DataType.DOUBLE, DataType.INT64, DataType.INT32, DataType.BOOL)
_MASKING_OPS = ("Add", "Sub", "Sum", "Where", "Min", "Max")  # These can turn a 0 into a very low number.
_ADDITIONS = ("Add", "Sum", "SkipLayerNormalization", "SkipSimplifiedLayerNormalization")


class OutputFill(NamedTuple):
    """An output holds `number` wherever one of its pairs of `axes` is at a padded position."""

    axes: Sequence[TokenAxes]
    number: float


class OutputFills:
    """Looks at what a model does with the mask between its last attention and an output."""

    def __init__(
        self,
        context: GraphFacts,
        mask: PaddingMask,
        tokens: Mapping[ir.Value, Set[Tokens]],
        hiding_nodes: Set[ir.Node],
        starts: Iterable[ir.Value],
    ) -> None:
        """The `hiding_nodes` give padded positions no weight, and `starts` are the first packed tensors."""
        self._context = context
        self._mask = mask
        self._tokens = tokens
        self._hiding_nodes = hiding_nodes
        self._starts = starts

    def of(self, output: ir.Value) -> OutputFill | ir.Node:
        """Return the output's fill, or else the node because of which all its positions are needed."""
        producer = output.producer()
        assert producer is not None
        axes = []
        for tokens in self._tokens[output]:
            pair = whole_axes(self._context, output, tokens)
            if pair is None or self._context[output].dtype not in _FILLABLE:
                return producer
            axes.append(pair)
        axes.sort(key=lambda pair: pair.positions)

        lowering = []
        for node in self._tail(producer):
            masking = list(self._masking_operands(node))
            if not masking:
                continue
            if self._lowers_padding(node):
                lowering.append(node)
            elif not self._adds_embeddings(node, masking, output):
                return node
        if not lowering:
            return OutputFill(axes, 0)

        number = self._number_after_zeros(output, lowering)
        return lowering[-1] if number is None else OutputFill(axes, number)

    def _tail(self, last: ir.Node) -> list[ir.Node]:
        """Return, in order, the nodes whose padded positions reach `last` without passing an attention."""

        def sources(node: ir.Node) -> Iterator[ir.Node]:
            if node in self._hiding_nodes:
                return
            for value in self._token_operands(node):
                source = value.producer()
                if source is not None:
                    yield source

        nodes = set(reachable([last], sources)) - self._hiding_nodes
        return self._context.in_order(nodes)

    def _token_operands(self, node: ir.Node) -> list[ir.Value]:
        return [value for value in node.inputs if value is not None and self._tokens.get(value)]

    def _masking_operands(self, node: ir.Node) -> Iterator[ir.Value]:
        """Yield the operands through which a mask changes the node's tokens, position by position."""
        axes = dependence_map(self._context, node)
        if axes is None or not self._token_operands(node):
            return
        for tokens in self._tokens.get(node.outputs[0], ()):
            followed = axes.follow(axes.outputs[0], tokens.positions)
            if followed is None:
                continue
            for value, positions in zip(node.inputs, followed.inputs):
                if value is None or positions is None or self._tokens.get(value):
                    continue
                may_be_second_mask = node.op_type in _MASKING_OPS and value in self._side_inputs
                if may_be_second_mask or value in self._computed_from_mask:
                    yield value

    def _lowers_padding(self, node: ir.Node) -> bool:
        """True if the node adds so low a number at padded positions that no activation matters beside it."""
        result = node.outputs[0]
        if node.op_type not in ("Add", "Sub", "Sum") or len(self._tokens[result]) != 1:
            return False
        (tokens,) = self._tokens[result]
        prover = self._prover_after_zeros([node])
        real = prover.range_of(result, elements(tokens.rows, real=tokens.positions))
        padded = prover.range_of(result, elements(tokens.rows, padded=tokens.positions))
        return outweighs(real, padded, added=ACTIVATIONS)

    def _adds_embeddings(self, node: ir.Node, masking: Sequence[ir.Value], output: ir.Value) -> bool:
        """True if the node adds what is only an input of the layers, though it depends on the mask.

        Examples are a residual from masked embeddings, and positions that are counted from the mask.
        """
        if node.op_type not in _ADDITIONS:
            return False
        if all(value.producer() in self._before_packing for value in masking):
            return True
        attentions = upstream_nodes([output]) & self._hiding_nodes
        return node in upstream_nodes(attention.outputs[0] for attention in attentions)

    def _number_after_zeros(self, output: ir.Value, lowering: Sequence[ir.Node]) -> float | None:
        """Return the one number that the output holds at padded positions if the `lowering` nodes get zeros."""
        if len(self._tokens[output]) != 1:
            return None
        (tokens,) = self._tokens[output]
        prover = self._prover_after_zeros(lowering)
        padded = prover.range_of(output, elements(tokens.rows, padded=tokens.positions))
        if padded.number is None or (self._context[output].dtype is DataType.BOOL and padded.low != 0):
            return None
        return float(padded.low)

    def _prover_after_zeros(self, nodes: Sequence[ir.Node]) -> MaskProver:
        zeros = set()
        for node in nodes:
            zeros.update(self._token_operands(node))
        # What one of the nodes has lowered stays lowered for the next.
        zeros -= computed_from(self._context.model.graph, [node.outputs[0] for node in nodes])
        return MaskProver(self._context, self._mask, self._tokens, zeros=zeros)

    @cached_property
    def _computed_from_mask(self) -> set[ir.Value]:
        return computed_from(self._context.model.graph, [self._mask.value])

    @cached_property
    def _side_inputs(self) -> set[ir.Value]:
        """The values that come from the model's inputs without going into its layers or out of them.

        One of these may mask the padding too, as the `p_mask` of a question answering head does.
        """
        graph = self._context.model.graph
        side = computed_from(graph, graph.inputs) - computed_from(graph, self._starts)
        for node in self._before_packing:
            side.difference_update(node.inputs)
        return side

    @cached_property
    def _before_packing(self) -> set[ir.Node]:
        return upstream_nodes(self._starts)

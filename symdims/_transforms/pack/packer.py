"""Plan the packed nodes, and the nodes that pack their inputs and unpack their results.

A packed tensor keeps its rank, so that a node's attributes still hold: [batch, length, 384] becomes
[1, tokens, 384], and [batch*length, 384] becomes [tokens, 384].
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from symdims._algebra.expr import Dim, private_symbol
from symdims._graph.walks import is_used
from symdims._rewriter.clone_node import resized, result_of, with_dims
from symdims._rewriter.context import GraphFacts
from symdims._rewriter.plan import Operand, Plan, ints, new
from symdims._rewriter.plan_builder import PlanBuilder
from symdims._transforms.pack.analysis import PaddingAnalysis
from symdims._transforms.pack.attention_loop import AttentionLoops, bias_of
from symdims._transforms.pack.indices import PackingIndices
from symdims._transforms.pack.mask_search import PackedNodes
from symdims._transforms.pack.positions import computed_positions
from symdims._transforms.pack.tokens import TokenLayout

_TOKEN_COUNT = private_symbol("tokens")


class _TokenIndices(NamedTuple):
    """The indices that pack and unpack a tensor whose leading axes are [outer, inner]."""

    row_axis: int
    inner: Dim
    coordinates: Operand  # [tokens, 2]: where each computed token is.
    sources: Operand  # [outer, inner]: the computed token that each position gets.


class Packer:
    def __init__(self, context: GraphFacts, analysis: PaddingAnalysis) -> None:
        self._context = context
        self._builder = PlanBuilder(context)
        self._packed: dict[tuple[ir.Value, TokenLayout], Operand] = {}
        self._unpacked: dict[ir.Value, Operand] = {}

        batch, length = context.dims(analysis.mask.value)
        indices = PackingIndices(computed_positions(self._builder, analysis))
        self._batch_first = _TokenIndices(0, length, indices.coordinates, indices.sources)
        swapped = new("Gather", indices.coordinates, ints([1, 0]), axis=1)
        self._length_first = _TokenIndices(1, batch, swapped, new("Transpose", indices.sources, perm=[1, 0]))
        self._attentions = analysis.attentions
        self._loops = AttentionLoops(self._builder, analysis.mask, indices)

    def plan(self, nodes: PackedNodes) -> Plan:
        """Replace each result of `nodes` by its unpacked twin. The editor drops those that nothing reads."""
        for node, layouts in nodes.items():
            self._rebuild(node, layouts[: len(node.inputs)], layouts[len(node.inputs) :])
        return Plan(self._unpacked, self._builder.assumptions)

    def _rebuild(
        self,
        node: ir.Node,
        input_layouts: Sequence[TokenLayout | None],
        output_layouts: Sequence[TokenLayout | None],
    ) -> None:
        """Plan `node` on packed inputs, and keep each result in its packed and its unpacked form."""
        inputs: list[Operand | None] = []
        for value, layout in zip(node.inputs, input_layouts):
            if value is None:
                inputs.append(None)
            elif layout is None:
                inputs.append(self._unpacked.get(value, value))
            else:
                if (value, layout) not in self._packed:
                    self._packed[value, layout] = self._pack(value, layout)
                inputs.append(self._packed[value, layout])

        axes = self._context.axes(node)
        assert axes is not None and output_layouts[0] is not None
        dims = self._packed_dims(node.outputs[0], output_layouts[0])
        if node in self._attentions:
            bias = bias_of(node)
            rebuilt = self._loops.plan(node, inputs, None if bias is None else self._unpacked.get(bias, bias))
        else:
            rebuilt = resized(self._builder, node, axes, inputs, dims)
        for index, (value, layout) in enumerate(zip(node.outputs, output_layouts)):
            if layout is not None and is_used(value):
                packed = with_dims(result_of(rebuilt, index), self._packed_dims(value, layout))
                self._packed[value, layout] = packed
                self._unpacked[value] = self._unpack(packed, layout)

    def _pack(self, value: ir.Value, layout: TokenLayout) -> Operand:
        indices = self._indices(layout)
        if layout.is_merged:
            outer = new("Gather", indices.coordinates, ints([0]), axis=1)
            inner = new("Gather", indices.coordinates, ints([1]), axis=1)
            coordinates = new("Add", new("Mul", outer, self._builder.vector([indices.inner])), inner)
        else:
            coordinates = new("Unsqueeze", indices.coordinates, axes=[indices.row_axis])
        return new("GatherND", value, coordinates, dims=self._packed_dims(value, layout))

    def _unpack(self, packed: Operand, layout: TokenLayout) -> Operand:
        indices = self._indices(layout)
        if layout.is_merged:
            return new("Gather", packed, new("Reshape", indices.sources, ints([-1])))
        return new("Gather", new("Squeeze", packed, axes=[indices.row_axis]), indices.sources)

    def _indices(self, layout: TokenLayout) -> _TokenIndices:
        return self._length_first if layout.is_length_first else self._batch_first

    def _packed_dims(self, value: ir.Value, layout: TokenLayout) -> Sequence[Dim]:
        others = self._context.dims(value)[layout.rank :]
        if layout.is_merged:
            return (_TOKEN_COUNT, *others)
        if layout.is_length_first:
            return (_TOKEN_COUNT, 1, *others)
        return (1, _TOKEN_COUNT, *others)

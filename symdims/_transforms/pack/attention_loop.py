"""Plan an attention as a Loop over the rows of the batch, so that each row has its own length.

    for row in range(batch):
        tokens = sources[row][attended[row]]
        result[row] = attention(query[tokens], key[tokens], value[tokens], the row's part of the masks)

The Loop holds no weights but the biases of the projections. Those stay in the main graph, where they
run on the tokens of all rows at once, and where quantizers find them. A single row without
padding would only pay for the Loop, so an If runs the attention on it directly.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from symdims._graph.walks import op_name
from symdims._ops.tensor import DataType
from symdims._rewriter.clone_node import cloned, with_dims
from symdims._rewriter.context import GraphFacts, input_of, operand, optional_operand
from symdims._rewriter.matching import copy_node
from symdims._rewriter.plan import Operand, Planned, PlannedGraph, ints, new
from symdims._rewriter.plan_builder import PlanBuilder
from symdims._rewriter.size_planner import sizes_of
from symdims._transforms.mask_proof import PaddingMask
from symdims._transforms.pack.indices import PackingIndices, ranks_in_rows

QUERY_KEY_VALUE = 3  # These are the first inputs of both attention operators.
KEY_PADDING_MASK = 4  # Only MultiHeadAttention has this input.
_BIAS_INPUTS = {"com.microsoft.MultiHeadAttention": 5, "Attention": 3}
_BATCH, _QUERIES, _KEYS = -4, -2, -1  # These are axes of a bias, whose rank may be below 4.


def can_run_by_row(context: GraphFacts, node: ir.Node, mask: PaddingMask) -> bool:
    """True if the node is a self-attention without a cache, whose operands we can cut down to one row."""
    if op_name(node) not in _BIAS_INPUTS:
        return False
    bias_input = _BIAS_INPUTS[op_name(node)]
    if len(node.outputs) > 1 or any(node.inputs[bias_input + 1 :]):
        return False
    batch, length = context.dims(mask.value)
    for index in range(QUERY_KEY_VALUE):
        dims = context.dims(operand(node, index))
        if len(dims) != 3 or dims[:2] != (batch, length) or not isinstance(dims[2], int):
            return False

    key_mask = optional_operand(node, KEY_PADDING_MASK)
    if key_mask is not None and not context.same_dims(key_mask, mask.value):
        return False
    bias = bias_of(node)
    if bias is None:
        return True
    if context[bias].shape is None or context[bias].rank < 2:
        return False
    dims = (1, 1, *context.dims(bias))
    return dims[_BATCH] in (1, batch) and dims[_QUERIES] in (1, length) and dims[_KEYS] == length


def bias_of(node: ir.Node) -> ir.Value | None:
    """Return what is added to the scores, as it is before it is repeated for the heads or the queries."""
    bias = optional_operand(node, _BIAS_INPUTS[op_name(node)])
    return input_of(bias, "Expand") or bias


class AttentionLoops:
    """Plans the attentions for which `can_run_by_row` holds. They share the indices."""

    def __init__(self, builder: PlanBuilder, mask: PaddingMask, indices: PackingIndices) -> None:
        self._builder = builder
        self._context = builder.context
        self._indices = indices
        self._batch, self._length = self._context.dims(mask.value)
        length = builder.vector([self._length])

        rows = new("Gather", indices.nonzero, ints([0]))
        positions = new("Gather", indices.nonzero, ints([1]))
        self._offsets = new("Add", new("Mul", rows, length), positions)  # [1, tokens], into batch*length.

        token_count = sizes_of(indices.nonzero, [1])
        is_one_row = new("Equal", builder.vector([self._batch]), ints([1]))
        self._is_one_whole_row = new("And", is_one_row, new("Equal", token_count, length))

    def plan(self, node: ir.Node, inputs: Sequence[Operand | None], bias: Operand | None) -> Operand:
        """Return the packed result.

        `inputs` are the node's, with the query, key and value packed. `bias` stands for `bias_of(node)`.
        """
        old_bias = bias_of(node)
        if old_bias is not None and bias is not None:
            dims = self._context.dims(old_bias)
            bias = with_dims(bias, dims)
            if len(dims) < 4:
                ones = (1,) * (4 - len(dims))
                bias = new("Unsqueeze", bias, axes=list(range(len(ones))), dims=(*ones, *dims))
        then_branch = self._on_one_row(node, inputs, bias)
        else_branch = self._on_each_row(node, inputs, bias)
        return new("If", self._is_one_whole_row, then_branch=then_branch, else_branch=else_branch)

    def _on_one_row(self, node: ir.Node, inputs: Sequence[Operand | None], bias: Operand | None) -> PlannedGraph:
        """Plan the branch for a single row whose positions are all computed. It needs no Loop."""
        own = list(inputs)
        first_nodes = []
        if bias is not None:
            if self._builder.dims(bias)[_QUERIES] == 1:
                bias = new("Expand", bias, self._builder.vector([self._length, 1]))
                first_nodes.append(bias)
            own[_BIAS_INPUTS[op_name(node)]] = bias
        attention = copy_node(node, *own)  # The report counts only the clone in the Loop.
        return PlannedGraph({attention: self._declared(node)}, first_nodes=[*first_nodes, attention])

    def _on_each_row(self, node: ir.Node, inputs: Sequence[Operand | None], bias: Operand | None) -> PlannedGraph:
        """Plan the branch with the Loop, in which each iteration attends over the tokens of one row."""
        attended = self._indices.computed
        if bias is not None and not self._is_per_key(bias):
            # To gather single elements of a large bias is slow, so we slice it up to the last computed position.
            later_count = new("CumSum", new("Cast", attended, to=DataType.INT64.value), ints(1), reverse=1)
            attended = new("Cast", later_count, to=DataType.BOOL.value)

        row = ir.val("", DataType.INT64, [])
        keeps_going = ir.val("", DataType.BOOL, [])
        tokens = new("Compress", new("Gather", self._indices.sources, row), new("Gather", attended, row), axis=0)
        own = list(inputs)
        for index in range(QUERY_KEY_VALUE):
            own[index] = new("Gather", inputs[index], tokens, axis=1)
        if optional_operand(node, KEY_PADDING_MASK) is not None:
            own[KEY_PADDING_MASK] = self._of_tokens(inputs[KEY_PADDING_MASK], tokens, rank=2)
        if bias is not None:
            own[_BIAS_INPUTS[op_name(node)]] = self._bias_of_row(bias, row, tokens)

        # The results of the iterations are stacked, so each needs the full length.
        padded = new("Gather", cloned(node, own, ()), new("Gather", ranks_in_rows(attended), row), axis=1)
        outputs = {new("Identity", keeps_going): ir.TypeAndShape(keeps_going.type, None), padded: self._declared(node)}
        body = PlannedGraph(outputs, [row, keeps_going])
        loop = new("Loop", self._builder.scalar(self._batch), np.array(True), body=body)
        # This target is right even after no iteration, when the runtime knows no sizes of the stack.
        width = self._context.dims(node.outputs[0])[-1]
        packed = new("Gather", new("Reshape", loop, ints([-1, width])), self._offsets)
        return PlannedGraph({packed: self._declared(node)}, first_nodes=[loop])

    def _declared(self, node: ir.Node) -> ir.TypeAndShape:
        """Return the type of the node's result for one row. onnx cannot derive it for a contrib operator."""
        result = self._context[node.outputs[0]]
        width = self._context.dims(node.outputs[0])[-1]
        assert result.dtype is not None and isinstance(width, int)
        return ir.TypeAndShape(ir.TensorType(result.dtype), ir.Shape([1, None, width]))

    def _is_per_key(self, bias: Operand) -> bool:
        return self._builder.dims(bias) == (self._batch, 1, 1, self._length)

    def _bias_of_row(self, bias: Operand, row: ir.Value, tokens: Operand) -> Operand:
        """Return the bias between a row's tokens, as [1, heads or 1, tokens, tokens]."""
        dims = self._builder.dims(bias)
        count = new("Shape", tokens)
        if self._is_per_key(bias):
            part = self._of_tokens(new("Squeeze", bias, axes=[1, 2]), tokens, rank=4)
        elif dims[_BATCH] == 1:
            part = new("Slice", bias, ints([0, 0]), new("Concat", count, count, axis=0), ints([2, 3]))
        else:
            first = new("Unsqueeze", row, axes=[0])
            starts = new("Concat", first, ints([0, 0]), axis=0)
            ends = new("Concat", new("Add", first, ints([1])), count, count, axis=0)
            part = new("Slice", bias, starts, ends, ints([0, 2, 3]))
        if dims[_QUERIES] == 1:
            return new("Expand", part, new("Concat", count, ints([1]), axis=0))
        return part

    def _of_tokens(self, per_position: Operand | None, tokens: Operand, rank: int) -> Planned:
        """From a tensor of [batch, length], take the elements of a row's tokens, along the last of `rank` axes."""
        packed = new("GatherND", per_position, self._indices.coordinates)
        return new("Gather", new("Unsqueeze", packed, axes=list(range(rank - 1))), tokens, axis=rank - 1)

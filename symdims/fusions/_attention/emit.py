"""Plan the operator that replaces a block, with the nodes that prepare its inputs and finish its output."""

from __future__ import annotations

from contextlib import suppress
from typing import Any, NamedTuple

import onnx_ir as ir

from symdims._algebra.expr import Dim
from symdims._rewriter.context import GraphFacts
from symdims._rewriter.plan import END, Declined, Operand, Plan, Planned, new
from symdims._rewriter.plan_builder import PlanBuilder
from symdims._rewriter.views import Layout, View, composed, dense, divided, is_in_order, size_of
from symdims.fusions._attention.bias import AttentionBias
from symdims.fusions._attention.block import BATCH, HEAD_SIZE, AttentionBlock, heads_swapped, is_packed

MULTI_HEAD = "com.microsoft.MultiHeadAttention"


class PlannedView(NamedTuple):
    """This is a view whose source may be a planned node. Its axes are [batch, heads, length, size]."""

    source: Operand
    axes: Layout

    @property
    def dims(self) -> tuple[Dim, ...]:
        return tuple(map(size_of, self.axes))

    def packed(self) -> PlannedView:
        """Return the view as [batch, length, heads * size]."""
        batch, heads, length, size = self.axes
        return PlannedView(self.source, (batch, length, heads + size))

    def with_groups_as_queries(self, group: int) -> PlannedView:
        """Return the query with the heads of a group as further queries of their one key head."""
        batch, heads, length, size = self.axes
        split = divided(heads, group)
        if split is None:
            raise Declined("the query's heads do not divide into the key's groups")
        kv_heads, members = split
        return PlannedView(self.source, (batch, kv_heads, members + length, size))


class AttentionPlanner:
    """Plans one block in any of three forms."""

    def __init__(self, context: GraphFacts, block: AttentionBlock) -> None:
        # No size may be read off a cache's Concat, which the fused operator replaces.
        measurable = [block.query.source]
        for cache in block.caches:
            measurable += [cache.past, cache.new.source]
        if not block.caches:
            measurable += [block.key.source, block.value.source]
        for op in block.score_ops:
            measurable.append(op.value)
        self._context = context
        self._block = block
        self.builder = PlanBuilder(context, measurable)
        self.bias = AttentionBias(self.builder, block)

    def multi_head(self) -> Plan:
        """Plan a MultiHeadAttention. It has no grouped heads, so a group becomes further queries."""
        builder, block = self.builder, self._block
        query, key, value = self._inputs()
        query = query.with_groups_as_queries(block.group)
        is_by_head = all(is_in_order(axes) and len(builder.dims(source)) == 4 for source, axes in (key, value))
        saves_transposes = _is_cheaper_packed(key, value) and not is_by_head
        # The kernel takes a key and a value of rank 4 only if their heads are equally large.
        if block.caches or key.dims[HEAD_SIZE] != value.dims[HEAD_SIZE] or saves_transposes:
            key = key.packed()
            value = value.packed()
        bias = self.bias.for_multi_head()
        batch, _, queries, width = block.output_dims
        output = new(
            MULTI_HEAD,
            *self._arranged(query.packed(), key, value),
            None,  # `take_projection_biases` may fill this in later.
            None,  # The key padding mask is part of the bias.
            bias,
            *(cache.past for cache in block.caches),
            dims=(batch, block.group * queries, block.kv_heads * width),
            outputs=1 + len(block.caches),
            num_heads=block.kv_heads,
            scale=block.scale,
        )
        batches, members, rows, heads, columns = dense((batch, block.group, queries, block.kv_heads, width))
        return self._replace_block(output, (batches, heads + members, rows, columns))

    def standard_attention(self, mask: Operand | None, **attributes: Any) -> Plan:
        """Plan the Attention of opset 23, with `mask` as it is."""
        block = self._block
        inputs = self._inputs()
        dims = block.output_dims
        axes = dense(dims)
        if _is_cheaper_packed(*inputs):
            inputs = list(map(PlannedView.packed, inputs))
            attributes.update(q_num_heads=block.heads, kv_num_heads=block.kv_heads)
            axes = _packed_axes(*dims)
            batch, heads, queries, width = dims
            dims = (batch, queries, heads * width)
        pasts = [cache.past for cache in block.caches]
        output = new(
            "Attention", *self._arranged(*inputs), mask, *pasts, dims=dims, outputs=1 + len(pasts), **attributes
        )
        return self._replace_block(output, axes)

    def matmuls(self) -> Plan:
        """Plan two MatMuls and a Softmax, with the heads of a group as further queries."""
        builder, block = self.builder, self._block
        query, key, value = self._inputs()
        query = query.with_groups_as_queries(block.group)
        scaled = builder.broadcast("Mul", builder.arranged(*query), block.constant(block.scale))
        batch, heads, keys, size = key.axes
        scores = new("MatMul", scaled, builder.arranged(key.source, (batch, heads, size, keys)))
        bias = self.bias.value
        if bias is not None:
            if builder.dims(bias)[1:3] != (1, 1):
                bias = self.bias.expanded(bias, block.group)
            scores = new("Add", scores, bias)
        weights = new("Softmax", scores, axis=3)
        dims = (*query.dims[:HEAD_SIZE], block.output_dims[HEAD_SIZE])
        output = new("MatMul", weights, builder.arranged(*value), dims=dims)
        return self._replace_block(output, dense(block.output_dims))

    def _arranged(self, *views: PlannedView) -> list[Operand]:
        return [self.builder.arranged(*view) for view in views]

    # The inputs

    def _inputs(self) -> list[PlannedView]:
        """Plan the query, and the keys and values that are not in the cache."""
        block = self._block
        new_views = [cache.new for cache in block.caches] or [block.key, block.value]
        return list(map(self._input, ("query", "key", "value"), (block.query, *new_views)))

    def _input(self, role: str, original: View) -> PlannedView:
        """Plan one input in the block's type and batch, with its row factors and with room for a sink."""
        builder, block = self.builder, self._block
        view = PlannedView(*original)
        if self._context[original.source].dtype != block.dtype:
            view = PlannedView(builder.broadcast("Cast", view.source, to=block.dtype.value), view.axes)
        if view.dims[BATCH] != block.batch:
            source, axes = self._stored(view)
            dims = (block.batch, *builder.dims(source)[1:])
            view = PlannedView(builder.expand(source, dims), (dense(dims)[BATCH], *axes[1:]))

        batch, heads, length, size = view.dims
        if block.is_renormalised and role == "value":
            # Each head gets a last column of ones, for which the output holds the sum of the weights.
            ones = builder.expand(block.constant(1, rank=4), (batch, length, heads, 1))
            size += 1
            longer = new("Concat", self._by_position(view), ones, axis=3, dims=(batch, length, heads, size))
            view = PlannedView(longer, _packed_axes(batch, heads, length, size))
        view = self._with_row_factors(role, view)
        if self.bias.sink is not None and role != "query":
            # The sink's key and value are 0. We use no Pad, which CUDA may lack.
            zeros = builder.expand(block.constant(0, rank=4), (batch, heads, 1, size))
            dims = (batch, heads, length + 1, size)
            view = PlannedView(new("Concat", builder.arranged(*view), zeros, axis=2, dims=dims), dense(dims))
        return view

    def _by_position(self, view: PlannedView) -> Operand:
        """Plan the view as a tensor of [batch, length, heads, size]."""
        return self.builder.arranged(view.source, heads_swapped(view.axes))

    def _stored(self, view: PlannedView, may_pack: bool = True) -> PlannedView:
        """Plan the view as a tensor whose first axis is the batch: by head if it is stored so, or else packed."""
        if not may_pack or (is_in_order(view.axes) and not is_packed(view.axes)):
            return PlannedView(self.builder.arranged(*view), dense(view.dims))
        return PlannedView(self.builder.arranged(*view.packed()), _packed_axes(*view.dims))

    def _with_row_factors(self, role: str, view: PlannedView) -> PlannedView:
        """Apply the factors that the masks have left for the rows of this input, or of the output."""
        builder = self.builder
        for op_type, factor in self.bias.row_factors[role]:
            batch, heads, queries, keys = builder.dims(factor)
            source, axes = self._stored(view, may_pack=heads == 1)
            dims = [batch, heads, queries * keys, 1]  # Either `queries` or `keys` is 1.
            if len(builder.dims(source)) == 3:
                del dims[1]
            factor = builder.reshape(factor, dims)
            if op_type == "Where":
                source = builder.broadcast(op_type, factor, source, self._block.constant(0))
            else:
                source = builder.broadcast(op_type, source, factor)
            view = PlannedView(source, axes)
        return view

    # The output

    def _replace_block(self, node: Planned, axes: Layout) -> Plan:
        """Put `node` in the block's place. `axes` view its result as [batch, heads, queries, value size]."""
        builder, block = self.builder, self._block
        view = PlannedView(node, axes)
        if block.keeps_nan_guard:  # A row of NaN weights gives a row of NaN outputs, which is much shorter.
            is_nan = builder.broadcast("IsNaN", node)
            view = PlannedView(builder.broadcast("Where", is_nan, block.constant(0), node), axes)
        if block.is_renormalised:
            view = self._divided_by_sum(view)
        result, axes = self._with_row_factors("output", view)
        output, *rearranged = block.outputs
        dtype = self._context[output].dtype
        if dtype is not None and dtype != block.dtype:
            result = builder.broadcast("Cast", result, to=dtype.value)

        def arranged_as(value: ir.Value) -> Operand:
            layout = composed(block.outputs[value], axes)
            if layout is None:
                raise Declined("the layout of the output cannot be followed")
            return builder.arranged(result, layout)

        # If a later value is replaced too, the output itself is left over only where a Shape reads it.
        replacements = {output: arranged_as(output)}
        for value in reversed(rearranged):
            with suppress(Declined):  # The model's own Reshape may know a size that no operand has.
                replacements[value] = arranged_as(value)
                break
        for cache, present in zip(block.caches, node.outputs[1:]):
            replacements[cache.present] = present
        fused = None if node.op == "MatMul" else node  # The MatMuls are cheaper than before, but no fusion.
        return Plan({**replacements}, builder.assumptions, fused)

    def _divided_by_sum(self, output: PlannedView) -> PlannedView:
        """Divide each row by its last column, which holds the sum of its weights, unless that is 0."""
        builder, block = self.builder, self._block
        batch, heads, queries, width = block.output_dims
        rows = self._by_position(output)
        weighted = new("Slice", rows, starts=[0], ends=[-1], axes=[3], dims=(batch, queries, heads, width - 1))
        total = new("Slice", rows, starts=[-1], ends=[END], axes=[3], dims=(batch, queries, heads, 1))
        is_positive = builder.broadcast("Greater", total, block.constant(0))
        divisor = builder.broadcast("Where", is_positive, total, block.constant(1))
        return PlannedView(builder.broadcast("Div", weighted, divisor), _packed_axes(batch, heads, queries, width - 1))


def _packed_axes(batch: Dim, heads: Dim, length: Dim, size: Dim) -> Layout:
    """Return these axes of a tensor that is stored as [batch, length, heads * size]."""
    return heads_swapped(dense((batch, length, heads, size)))


def _is_cheaper_packed(*views: PlannedView) -> bool:
    """Return True if [batch, length, heads * size] takes no more Transposes than [batch, heads, length, size]."""
    layouts = [view.axes for view in views]
    return sum(map(is_packed, layouts)) >= sum(map(is_in_order, layouts))

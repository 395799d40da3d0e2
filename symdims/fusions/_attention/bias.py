"""Gather everything that happens to the scores into one additive bias, in the form that a kernel wants.

The kernels' causal flags and padding lengths are not used, nor is GroupQueryAttention: each differs
from the original on left-padded rows. What a bias cannot express becomes a factor on the rows of the
query, the key, the value or the output.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from symdims._ops import MOVES
from symdims._ops.tensor import DataType
from symdims._rewriter.context import producer
from symdims._rewriter.plan import Declined, Operand, new
from symdims._rewriter.plan_builder import PlanBuilder
from symdims._rewriter.value_ranges import ZERO, ValueRange, exactly, hull, transfer_if_finite, uniform
from symdims._rewriter.views import Axis, View, broadcast_layout, divided, is_repeated, traced
from symdims.fusions._attention.block import CLIPPED, AttentionBlock, ScoreOp, total_multiplier
from symdims.fusions._attention.masks import (
    ABSORBING,
    MODEST,
    OUTWEIGHED,
    may_exceed_float16,
    range_of_mask,
    require_same_rounding,
)

_OVERFLOWING = -2e38  # A kernel may multiply the scores by log2(e).
# Renormalised weights may be subnormal. This factor keeps their products precise, and the division takes it out.
_ABOVE_SUBNORMAL = 2.0**24


class AttentionBias:
    """Plans the bias of one block. Each operand that it holds has the four axes of the scores, or 1 in their place."""

    def __init__(self, builder: PlanBuilder, block: AttentionBlock) -> None:
        self._builder = builder
        self._block = block
        self._context = builder.context
        self._zero = block.constant(0)
        self.value: Operand | None = None
        self.range = ZERO
        self.sink: Operand | None = None  # It is the score of one more key, whose value is 0.
        # For "query", "key", "value" and "output", these are the operators to apply to its rows, each with its
        # factor. They are Mul, Div, or a Where that zeroes the rows in which the factor is false.
        self.row_factors: dict[str, list[tuple[str, Operand]]] = defaultdict(list)

    def gather(self) -> None:
        """Take in all of the block's operators on the scores and on the weights."""
        ops = self._block.score_ops
        require_same_rounding(self._context, ops)
        has_filled = False
        for position, op in enumerate(ops):
            if op.is_where:
                if not has_filled:
                    self._zero_masked_scores(ops[position:])
                has_filled = True
                self.value = self._where(op, self._block.constant(op.fill), self._value_or_zero())
                self.range = hull(self.range, exactly(op.fill))
            elif op.is_additive:
                self._combine(op.op_type, self._aligned(op), range_of_mask(self._context, op.value))
            elif op.op_type == "Max":
                self._floor(op)
            elif op.op_type == "Concat":
                self.sink = self._aligned(op)
            elif op.multiplier is None:
                self._scale_rows(op)
            elif self.value is not None:  # The block's scale has the constant already, but only for the MatMul.
                multiplier = self._block.constant(op.multiplier)
                self._combine("Mul", multiplier, exactly(multiplier.item()))
        for op in self._block.weight_ops:
            self._mask_weights(op)

    def _value_or_zero(self) -> Operand:
        return self._zero if self.value is None else self.value

    def _combine(self, op_type: str, other: Operand, other_range: ValueRange) -> None:
        if self.value is None and op_type == "Add":
            self.value = other
            self.range = other_range
        else:
            self.value = self._builder.broadcast(op_type, self._value_or_zero(), other)
            self.range = transfer_if_finite(op_type, self._block.dtype, self.range, other_range)

    def _floor(self, op: ScoreOp) -> None:
        """`Max(scores, lowest)` keeps a sum of masks from overflowing, and so only ever changes the bias."""
        floor = uniform(self._context, op.value)
        if floor is None or floor > ABSORBING:
            raise Declined(CLIPPED)
        is_above_floor = self.range.is_finite and self.range.low >= floor
        if self.value is not None and not is_above_floor:
            self.value = self._builder.broadcast("Max", self.value, self._block.constant(floor))

    def _scale_rows(self, op: ScoreOp) -> None:
        """Note a tensor that scales the scores before any mask, so that it scales the query or the key instead."""
        factor = self._aligned(op)
        if self.value is None and self._builder.dims(factor)[-1] == 1:
            role = "query"
        elif self.value is None and op.op_type == "Mul" and self._block.is_per_key(self._context, op):
            role = "key"
        else:
            raise Declined("the scores are multiplied by a tensor")
        self.row_factors[role].append((op.op_type, factor))

    def _zero_masked_scores(self, ops: list[ScoreOp]) -> None:
        """A Where replaces a score, while a bias is added to it. The two have to agree.

        They do if the fill absorbs the score, or if the score is 0. If the fills are low, only a fully
        masked row would show its scores, so its query is zeroed. Other fills need their keys zeroed,
        which is exact at any size of the scores. `ops` start at the first Where.
        """
        fills = {}
        for position, op in enumerate(ops):
            if op.is_where:
                fills[op] = op.fill * min(1, total_multiplier(ops[position:]))
        showing = [op for op in fills if fills[op] > ABSORBING]
        if not showing:
            return
        only_fills = all(op.multiplier or op.is_where for op in ops)
        if max(fills.values()) <= OUTWEIGHED and only_fills and self.range.magnitude <= MODEST:
            self.row_factors["query"].append(("Mul", self._builder.reduce_max(self._kept(fills))))
        elif all(self._block.is_per_key(self._context, op) for op in showing):
            self.row_factors["key"].append(("Mul", self._kept(showing)))
        else:
            raise Declined("masked scores are filled with a number that is not low enough to hide them")

    def _mask_weights(self, op: ScoreOp) -> None:
        if self._block.is_renormalised:
            factor = self._where(op, self._zero, self._block.constant(_ABOVE_SUBNORMAL))
            self.row_factors["value"].append(("Mul", factor))
        elif op.is_where:
            most_kept = self._builder.reduce_max(self._kept([op]))
            self.row_factors["output"].append(("Where", self._builder.broadcast("Greater", most_kept, self._zero)))
        else:
            self.row_factors["value"].append(("Mul", self._aligned(op)))

    def _kept(self, wheres: Iterable[ScoreOp]) -> Operand:
        """Plan a tensor that is 1 where none of `wheres` fills anything in, and 0 elsewhere."""
        kept: Operand = self._block.constant(1)
        for where in wheres:
            kept = self._where(where, self._zero, kept)
        return kept

    def _where(self, op: ScoreOp, masked: Operand, kept: Operand) -> Operand:
        choices = (masked, kept) if op.fills_if else (kept, masked)
        return self._builder.broadcast("Where", self._aligned(op), *choices)

    def _aligned(self, op: ScoreOp) -> Operand:
        """Plan the operand of `op` with four axes, and in the block's type unless it is a condition."""
        builder = self._builder
        source: Operand = op.value
        dtype = DataType.BOOL if op.is_where else self._block.dtype
        needs_cast = self._context[op.value].dtype != dtype
        if op.is_additive and may_exceed_float16(self._context, op.value):
            if producer(op.value, *MOVES, "Concat"):  # Whether that node rounds depends on its readers.
                raise Declined("a float16 mask may overflow, and is rearranged afterwards")
            source = builder.broadcast("Cast", source, to=dtype.value)
            needs_cast = False
        dims = builder.dims(source)
        if self._context.unproved_broadcast(dims, op.layout.dims):
            source = builder.expand(source, op.full_dims(dims))
        axes = op.axes(builder.dims(source), self._block.heads)
        if isinstance(source, ir.Value):
            # The model may have expanded the mask. Its smallest form is the cheapest to work on.
            earlier = traced(self._context, View(source, axes))
            source, axes = max(earlier, key=lambda view: sum(map(is_repeated, view.axes)))
        aligned = builder.arranged(source, tuple(map(_unless_repeated, axes)))
        if needs_cast:
            return builder.broadcast("Cast", aligned, to=dtype.value)
        return aligned

    def for_multi_head(self) -> Operand | None:
        """Plan the bias in a form that every MultiHeadAttention kernel of the target computes rightly."""
        builder, block, bias = self._builder, self._block, self.value
        target = self._context.target
        may_overflow = block.dtype == DataType.FLOAT and self.range.low < _OVERFLOWING
        if bias is not None and may_overflow and not target.lowest_bias:
            # Halve what lies below ABSORBING. A floor would lose -inf, and the order within a masked row.
            halved = builder.broadcast("Mul", bias, block.constant(0.5))
            halved = builder.broadcast("Add", halved, block.constant(ABSORBING / 2))
            # The web's WebGPU backend has no Max.
            bias = builder.broadcast("Where", builder.broadcast("Greater", halved, bias), halved, bias)
        bias = self._with_sink(bias)
        if bias is None:
            return None
        full_batch = builder.dims(bias)[0] != 1 or not target.bias_without_batch
        full_heads = full_batch and self._context.opset not in target.bias_without_heads
        return self.expanded(bias, block.group, full_batch, full_heads)

    def for_standard_attention(self) -> Operand | None:
        """Plan the bias for the standard operator, which gives zeros for a row that is all at the lowest number.

        Such a row is moved up. A row of -inf alone turns into NaN, as it does in a Softmax.
        """
        builder, block = self._builder, self._block
        bias = self._with_sink(self.value)
        if bias is None:
            return None
        lowest = float(np.finfo(block.dtype.numpy()).min)
        if self.range.low <= lowest:
            peak = builder.reduce_max(bias)
            shift = builder.broadcast("Mul", peak, block.constant(0.5))  # The row must still absorb its scores.
            is_above = builder.broadcast("Greater", peak, block.constant(lowest))
            bias = builder.broadcast("Sub", bias, builder.broadcast("Where", is_above, self._zero, shift))
        return self.expanded(bias, group=1)

    def _with_sink(self, bias: Operand | None) -> Operand | None:
        """Append the sink as the bias of one more key."""
        if self.sink is None:
            return bias
        builder = self._builder
        if bias is None:
            bias = self._block.constant(0, rank=4)
        *leading, _ = builder.dims(builder.broadcast("Add", self.sink, bias))  # We only want the common dims.
        keys = self._block.score_dims[3]
        parts = builder.expand(bias, [*leading, keys - 1]), builder.expand(self.sink, [*leading, 1])
        return new("Concat", *parts, axis=3, dims=(*leading, keys))

    def expanded(self, bias: Operand, group: int, full_batch: bool = False, full_heads: bool = False) -> Operand:
        """Give `bias` all queries and keys, as the kernels want, with each `group` of heads among the queries."""
        batch, heads, queries, keys = broadcast_layout(self._builder.dims(bias), self._block.score_dims)
        split = divided(heads, group)
        assert split is not None
        heads, members = split
        if not full_batch:
            batch = _unless_repeated(batch)
        if not full_heads:
            heads = _unless_repeated(heads)
        return self._builder.arranged(bias, (batch, heads, members + queries, keys))


def _unless_repeated(axis: Axis) -> Axis:
    """Return an axis of size 1 for one that only repeats its elements."""
    return () if is_repeated(axis) else axis

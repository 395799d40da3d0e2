"""These types say what an attention block computes, free of how the model spells it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, cast

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from symdims._algebra.expr import Dim
from symdims._rewriter.context import GraphFacts
from symdims._rewriter.plan import Declined
from symdims._rewriter.views import Layout, View, broadcast_layout, composed, divided, is_in_order, is_repeated, size_of

# These are the axes of the query, the key, the value and the output.
BATCH, HEADS, LENGTH, HEAD_SIZE = range(4)

# Several checks decline a block for each of these reasons.
CLIPPED = "the scores are capped or clipped"
LARGER_MASK = "a mask may be larger than the scores"
ALWAYS_EMPTY = "a tensor of the block is always empty"
USED_ELSEWHERE = "the attention scores or weights are used elsewhere too"
WEIGHTS_CHANGED = "the weights are changed after the Softmax"


class ScoreLayout(NamedTuple):
    """Says how one tensor between the two MatMuls holds the scores or the weights.

    `dims` are those of the tensor. `axes` view it as [batch * heads, queries, keys].
    """

    dims: tuple[Dim, ...]
    axes: Layout

    def axes_in(self, other: Layout) -> Layout:
        """Return the same axes in another tensor, of which `other` is the view that has `dims`."""
        axes = composed(self.axes, other)
        if axes is None:
            raise Declined("a Reshape regroups the queries or keys")
        return axes


class ScoreOp(NamedTuple):
    """One operator scales or masks the scores or the weights, with `value` as its other operand."""

    op_type: str  # It is Add, Sub, Mul, Div, Max, Where, or the Concat that appends a sink.
    value: ir.Value  # For a Where this is the condition, which may be a tensor of 0 and 1.
    layout: ScoreLayout
    multiplier: float | None = None  # It is set if a Mul or Div only scales by a positive constant.
    fill: float = 0  # A Where puts this number in where its condition equals `fills_if`.
    fills_if: bool = True

    @property
    def is_where(self) -> bool:
        return self.op_type == "Where"

    @property
    def is_additive(self) -> bool:
        return self.op_type in ("Add", "Sub")

    @property
    def scales_by_tensor(self) -> bool:
        return self.op_type in ("Mul", "Div") and not self.multiplier

    def axes(self, dims: Sequence[Dim], heads: int) -> Layout:
        """View a `value` with these dims, each 1 or of full size, as [batch, heads, queries, keys]."""
        leading, *lengths = self.layout.axes_in(broadcast_layout(dims, self.layout.dims))
        batch_and_heads = divided(leading, heads)
        if batch_and_heads is None:
            raise Declined("a mask does not divide into batch and heads")
        return (*batch_and_heads, *lengths)

    def full_dims(self, dims: Sequence[Dim]) -> list[Dim]:
        """Return the dims of `value`, with the size of the scores for each that is not known to be 1."""
        full_dims: list[Dim] = []
        for own, full in zip(reversed(dims), reversed(self.layout.dims)):
            full_dims.insert(0, 1 if own == 1 else full)
        return full_dims


def total_multiplier(ops: Sequence[ScoreOp]) -> float:
    return math.prod(op.multiplier or 1 for op in ops)


class CacheConcat(NamedTuple):
    """The model computes `present = Concat(past, new)` along the keys."""

    past: ir.Value
    new: View
    present: ir.Value


@dataclass
class AttentionBlock:
    """The block computes `weight_ops(Softmax(score_ops(scale * query @ key.T))) @ value`.

    Each view has the axes [batch, heads, length, head size].
    """

    query: View
    key: View  # It has fewer heads than the query if they are grouped.
    value: View
    # These hold the key and the value. The list is empty unless the fused operator can take both over.
    caches: list[CacheConcat]
    # The output comes first, then each value that only rearranges it. Each is given as a view of the output.
    outputs: dict[ir.Value, Layout]
    dtype: ir.DataType  # It is the widest among the operands and masks.
    batch: Dim  # It is larger than that of the views if a mask may broadcast them.
    scale: float = 1.0
    soft_cap: float | None = None
    score_ops: list[ScoreOp] = field(default_factory=list)
    weight_ops: list[ScoreOp] = field(default_factory=list)
    has_nan_guard: bool = False  # The model computes `Where(IsNaN(weights), 0, weights)`.
    keeps_nan_guard: bool = False  # The guard is needed, and moves to the output.
    is_renormalised: bool = False  # Each row of weights that is not 0 is divided by its sum at last.
    needs_scores: bool = False  # Only the number of scores proves that the masks fit, so it may not be 0.
    copies_heads: bool = False  # The model repeats the keys and values for a group.

    @property
    def heads(self) -> int:
        return cast(int, size_of(self.query.axes[HEADS]))

    @property
    def kv_heads(self) -> int:
        return cast(int, size_of(self.key.axes[HEADS]))

    @property
    def group(self) -> int:
        """Return how many query heads share one key head."""
        return self.heads // self.kv_heads

    @property
    def queries(self) -> Dim:
        return size_of(self.query.axes[LENGTH])

    @property
    def has_sink(self) -> bool:
        """A sink is one more score for each row, whose weight is dropped."""
        return any(op.op_type == "Concat" for op in self.score_ops)

    @property
    def score_dims(self) -> tuple[Dim, ...]:
        keys = size_of(self.key.axes[LENGTH]) + int(self.has_sink)
        return self.batch, self.heads, self.queries, keys

    @property
    def output_dims(self) -> tuple[Dim, ...]:
        # If the weights are renormalised, one more column holds their sum.
        width = size_of(self.value.axes[HEAD_SIZE]) + int(self.is_renormalised)
        return self.batch, self.heads, self.queries, width

    def is_per_key(self, context: GraphFacts, op: ScoreOp) -> bool:
        """Return True if `op` does the same for all heads and queries."""
        _, heads, queries, _ = op.axes(op.full_dims(context.dims(op.value)), self.heads)
        return is_repeated(heads + queries)

    def constant(self, number: float, rank: int = 0) -> NDArray[Any]:
        """Return a constant of the block's type that has one element."""
        return np.array(number, self.dtype.numpy(), ndmin=rank)


def heads_swapped(axes: Layout) -> Layout:
    """Turn [batch, heads, length, size] into [batch, length, heads, size], or back."""
    batch, first, second, size = axes
    return batch, second, first, size


def is_packed(axes: Layout) -> bool:
    """Return True if [batch, heads, length, size] is stored as [batch, length, heads * size]."""
    return is_in_order(heads_swapped(axes))

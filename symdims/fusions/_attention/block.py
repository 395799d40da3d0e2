"""What an attention block computes, free of how it was spelled."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from symdims._algebra.expr import Dim
from symdims._rewriter.plan import Declined
from symdims._rewriter.views import Layout, View, broadcast_layout, composed, divided, is_in_order, size_of


class Place(NamedTuple):
    """The axes of the scores, as a view of the tensor that holds them at one point of the block.

    Scores stored as [batch, queries, heads, keys] have those `dims`, and `axes` whose middle two are swapped.
    """

    dims: tuple[Dim, ...]
    axes: Layout

    def of(self, other: Layout) -> Layout:
        """The same axes in another tensor, of which `other` is the view that has `dims`."""
        if (axes := composed(self.axes, other)) is None:
            raise Declined("a Reshape regroups the queries or keys")
        return axes


class Term(NamedTuple):
    """One change to the scores or the weights. `value` broadcasts to the dims that they have there."""

    op_type: str  # Add, Sub, Mul, Div, Max, Where, or the Concat of a sink
    value: ir.Value  # of a Where, the condition, which may be a tensor of 0 and 1
    place: Place
    number: float | None = None  # the constant of a Mul or Div, or what a Where fills in
    fills_if: bool = True

    def axes(self, dims: Sequence[Dim], heads: int) -> Layout:
        """Batch, heads, queries and keys, as a view of a `value` with these dims, each 1 or of full size."""
        leading, queries, keys = self.place.of(broadcast_layout(dims, self.place.dims))
        if (split := divided(leading, heads)) is None:
            raise Declined("a mask does not divide into batch and heads")
        return (*split, queries, keys)

    def full_dims(self, dims: Sequence[Dim]) -> list[Dim]:
        """The dims of `value`, with those that only may be 1 at their full size."""
        return [1 if own == 1 else full for own, full in zip(dims[::-1], self.place.dims[::-1])][::-1]

    @property
    def multiplier(self) -> float | None:
        """If the term only scales by a constant."""
        if self.number is None or self.op_type == "Where":
            return None
        return self.number if self.op_type == "Mul" else 1 / self.number


class Cache(NamedTuple):
    """`present = Concat(past, new)` along the keys."""

    past: ir.Value
    new: View
    present: ir.Value


class Result(NamedTuple):
    """A value that is a view of the block's output, taken as [batch, heads, queries, value size]."""

    value: ir.Value
    axes: Layout


@dataclass(frozen=True)
class Block:
    """`Softmax(terms(scale * query @ key.T)) @ value`. Each view has the axes batch, heads, length and head size."""

    query: View
    key: View  # with fewer heads than the query, if they are grouped
    value: View
    caches: tuple[Cache, Cache] | None  # of the key and the value, if the fused operator can take them over
    results: list[Result]  # the output itself, then each value that only rearranges it
    dtype: ir.DataType  # the widest among the operands and masks
    batch: Dim  # larger than that of the views, if a mask may broadcast them
    scale: float = 1.0
    soft_cap: float | None = None
    terms: tuple[Term, ...] = ()
    late_terms: tuple[Term, ...] = ()  # on the weights
    has_guard: bool = False
    is_renormalised: bool = False
    needs_scores: bool = False  # only the number of scores proves that the masks fit, so it may not be 0
    copies_heads: bool = False  # the model repeats the keys and values for a group
    may_score_nan: bool = False  # the graph can make a NaN of finite inputs before the scores

    @property
    def heads(self) -> int:
        return _head_count(self.query)

    @property
    def kv_heads(self) -> int:
        return _head_count(self.key)

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def has_sink(self) -> bool:
        return any(term.op_type == "Concat" for term in self.terms)

    @property
    def score_dims(self) -> tuple[Dim, ...]:
        keys = size_of(self.key.axes[2]) + int(self.has_sink)
        return self.batch, self.heads, size_of(self.query.axes[2]), keys

    @property
    def output_dims(self) -> tuple[Dim, ...]:
        """If the weights are renormalised, one more column holds their sum."""
        return (*self.score_dims[:3], size_of(self.value.axes[3]) + int(self.is_renormalised))


def heads_swapped(axes: Layout) -> Layout:
    """Between [batch, heads, length, size] and [batch, length, heads, size]."""
    return axes[0], axes[2], axes[1], axes[3]


def is_packed(axes: Layout) -> bool:
    """Whether [batch, heads, length, size] is stored as [batch, length, heads * size]."""
    return is_in_order(heads_swapped(axes))


def _head_count(view: View) -> int:
    count = size_of(view.axes[1])
    assert isinstance(count, int)
    return count

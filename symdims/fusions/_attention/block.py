"""What an attention block computes, free of how it was spelled."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import onnx_ir as ir

from symdims._algebra.expr import Dim
from symdims._rewriting.views import Layout, View, is_in_order, size_of


class Term(NamedTuple):
    """One change to the scores. `value` broadcasts to `dims`, the dims that the scores have there."""

    op_type: str  # Add, Sub, Mul, Div, Max or Where
    value: ir.Value  # of a Where, the condition
    dims: tuple[Dim, ...]
    number: float | None = None  # the constant of a Mul or Div, or what a Where fills in
    fills_if: bool = True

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
    scale: float = 1.0
    terms: tuple[Term, ...] = ()
    has_guard: bool = False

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
    def score_dims(self) -> tuple[Dim, ...]:
        return (*map(size_of, self.query.axes[:3]), size_of(self.key.axes[2]))

    @property
    def output_dims(self) -> tuple[Dim, ...]:
        return (*map(size_of, self.query.axes[:3]), size_of(self.value.axes[3]))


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

"""The fold budget bounds the bytes that rewrites of constants may add to a model."""

from __future__ import annotations

from functools import cached_property

import onnx_ir as ir

from symdims._graph.tensor_slots import tensor_slots
from symdims._inference.assumptions import Metadata

_SMALLEST_DEFAULT = 2**20


class OverBudget(Exception):
    """A rule gives up, because its new constants would exceed the fold limit."""


class FoldBudget:
    """One budget serves the whole model.

    A run that had to refuse a fold records what it spent, so that the next run refuses it too.
    """

    def __init__(self, model: ir.Model, limit: int | None) -> None:
        self._model = model
        self._limit = limit
        self._spent = Metadata.read(model).folded_bytes
        self._has_refused = False

    @cached_property
    def limit(self) -> int:
        """By default, the limit is 1% of the original's weights."""
        if self._limit is not None:
            return self._limit
        weights = sum(slot.tensor.nbytes for slot in tensor_slots(self._model)) - self._spent
        return max(_SMALLEST_DEFAULT, weights // 100)

    def allows(self, growth: int) -> bool:
        return growth <= 0 or self._spent + growth <= self.limit

    def note_refusal(self) -> None:
        """Note that a fold was left out because it did not fit."""
        self._has_refused = True

    def spend(self, growth: int) -> None:
        """A fold that frees bytes gives back what earlier ones took, and no more."""
        self._spent = max(self._spent + growth, 0)

    def record(self, metadata: Metadata) -> None:
        if self._has_refused or metadata.folded_bytes:
            metadata.folded_bytes = self._spent

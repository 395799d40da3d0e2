"""Integers that a Loop carries, and to which each turn adds a fixed number."""

from __future__ import annotations

from typing import NamedTuple

from symdims._algebra.expr import Dim, substitute, symbols
from symdims._inference.table import EquivalenceTable
from symdims._ops.integers import is_modest
from symdims._ops.tensor import DataType, Info, Tensor

MAX_COUNT = 2**31  # far enough from the limits of int64 not to wrap


class LoopCounter(NamedTuple):
    """Only a guess, until a turn that starts from `at(n)` is seen to end with `at(n + 1)`."""

    first: Tensor
    steps: tuple[int, ...]

    @staticmethod
    def guess(first: Info, entry: Info, result: Info) -> LoopCounter | None:
        """From a turn on whose entry each element is a name. A step is what the turn makes of 0."""
        if not (isinstance(first, Tensor) and isinstance(entry, Tensor) and isinstance(result, Tensor)):
            return None
        if first.dtype not in (DataType.INT32, DataType.INT64) or not first.shape == entry.shape == result.shape:
            return None
        if not (first.symbolic_ints and entry.symbolic_ints and result.symbolic_ints):
            return None
        steps = []
        for start, before, after in zip(first.symbolic_ints, entry.symbolic_ints, result.symbolic_ints):
            try:
                step = substitute(after, {name.name: 0 for name in symbols(before)})
            except ZeroDivisionError:
                return None
            if not isinstance(step, int) or not symbols(after) or not is_modest(start + abs(step), MAX_COUNT):
                return None
            steps.append(step)
        return LoopCounter(first, tuple(steps))

    def at(self, turn: Dim) -> Tensor:
        pairs = zip(self.first.symbolic_ints or (), self.steps)
        return Tensor(self.first.dtype, self.first.shape, tuple(start + turn * step for start, step in pairs))

    def is_at(self, turn: Dim, result: Info, table: EquivalenceTable) -> bool:
        found = result.symbolic_ints if isinstance(result, Tensor) else None
        return found is not None and all(map(table.equal, found, self.at(turn).symbolic_ints or ()))

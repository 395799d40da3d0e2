"""Read a window of a tensor that arrives piece by piece, with its latest positions in a state of fixed size."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import onnx_ir as ir

from symdims._algebra.expr import Dim, all_terms, maximum
from symdims._errors import SymdimsError
from symdims._ops.tensor import DataType
from symdims._rewriter.plan import END, Operand, ints, new
from symdims._transforms.stream.timeline import Clock, Span
from symdims._transforms.stream.trends import is_at_most, largest

if TYPE_CHECKING:
    from symdims._transforms.stream.reach import Reach
    from symdims._transforms.stream.step import StepBuilder


class FixedState:
    """This state has a size that does not change. A dim such as `4*batch` is stored as two axes."""

    def __init__(self, step: StepBuilder, stem: str, dtype: DataType | None, dims: Sequence[Dim]) -> None:
        self._sizes = step.sizes
        self._stored = [factor for dim in dims for factor in _factors(dim)]
        self._is_split = len(self._stored) != len(dims)
        self._state = step.state(stem, dtype, self._stored)
        step.sizes.measure(self._state.past, self._stored)
        self.past: Operand = self._state.past
        if self._is_split:
            self.past = step.sizes.reshape(self.past, dims)

    def hand_on(self, present: Operand) -> None:
        self._state.present = self._sizes.reshape(present, self._stored) if self._is_split else present


def _factors(dim: Dim) -> list[Dim]:
    terms = all_terms(dim)
    if isinstance(dim, int) or len(terms) != 1:
        return [dim]
    atoms, coefficient = terms[0]
    names: list[Dim] = [atom.dim for atom in atoms]
    return names if coefficient == 1 else [*names, coefficient]


def positions_to_keep(reach: Reach, source: Clock, ready: Dim, first_read: Callable[[Dim], Dim]) -> int | None:
    """Return how far behind the end of `source` a call may start to read, or None if there is no bound.

    The reader has `ready` final positions, and its position `i` reads from `first_read(i)` on.
    """
    behind = largest(source.ready - first_read(ready), reach.dim)
    at_first = -first_read(0)
    if behind is None or not isinstance(at_first, int):
        return None
    return max(behind, at_first, 0)


def is_never_empty(reach: Reach, clock: Clock) -> bool:
    """Return whether each position of the input makes at least one more of this clock final."""
    ready = clock.ready
    return is_at_most(1, ready, reach.dim) and is_at_most(ready + 1, reach.at(ready, reach.dim + 1), reach.dim)


class Signal(NamedTuple):
    """This call's piece of a tensor, with the means to read along its time axis.

    Positions are counted from the start of the whole tensor, and are formulas for `step.sizes`.
    """

    step: StepBuilder
    piece: Operand
    dtype: DataType
    dims: Sequence[Dim]  # The one at `axis` is not read.
    axis: int
    clock: Clock

    @classmethod
    def of(cls, step: StepBuilder, value: ir.Value, axis: int, clock: Clock) -> Signal:
        dtype = step.facts[value].dtype
        if dtype is None:
            raise SymdimsError(f"the element type of {value.name!r} is unknown")
        return cls(step, step.piece(value), dtype, step.facts.dims(value), axis, clock)

    @property
    def bounds(self) -> tuple[Dim, Dim]:
        return self.step.bounds(Span(self.clock))

    def with_length(self, length: Dim) -> list[Dim]:
        """Return the tensor's dims for this many positions."""
        return [length if axis == self.axis else dim for axis, dim in enumerate(self.dims)]

    def cut(self, x: Operand, start: Dim, end: Dim) -> Operand:
        """Slice `x` along the time axis."""
        size = self.step.sizes.size
        return new("Slice", x, size(start), size(end), ints([self.axis]))

    def zeros(self, length: Dim) -> Operand:
        shape = self.step.sizes.vector(self.with_length(length))
        return new("ConstantOfShape", shape, value=ir.tensor(np.zeros(1, self.dtype.numpy())))

    def nonempty(self) -> Operand:
        """Return the piece, with one position of zeros in the place of none."""
        if is_never_empty(self.step.reach, self.clock):
            return self.piece
        start, end = self.bounds
        return new("Concat", self.piece, self.zeros(maximum(1 - (end - start), 0)), axis=self.axis)

    def window(self, start: Dim, end: Dim, keep: int, stem: str = "window") -> Operand:
        """Return the positions from `start` to `end`, with zeros for those that the tensor does not have.

        `start` must be at most `keep` positions before the piece.
        """
        first, behind = self.bounds
        piece = self.piece
        if not _is_at_most(start, first) or not _is_at_most(behind, end):
            piece = self.cut(piece, maximum(start - first, 0), maximum(end - first, 0))
        return self._joined(piece, start, end, keep, stem)

    def leading_window(self, start: Dim, end: Dim, keep: int) -> Operand:
        """Do what `window` does, for a `start` that is not behind the piece's first position.

        All of the piece is included, also beyond `end`, which spares a copy.
        """
        return self._joined(self.piece, start, end, keep, "window")

    def _joined(self, piece: Operand, start: Dim, end: Dim, keep: int, stem: str) -> Operand:
        first, behind = self.bounds
        parts = [piece]
        if not _is_at_most(end, behind):
            parts.append(self.zeros(maximum(end - maximum(behind, start), 0)))
        if not keep:
            return new("Concat", *parts, axis=self.axis)

        past = self._latest(keep, stem)
        if start != first - keep or not _is_at_most(behind, end):
            past = self.cut(past, start - first + keep, end - first + keep)
        return new("Concat", past, *parts, axis=self.axis)

    def _latest(self, keep: int, stem: str) -> Operand:
        """Return the `keep` positions before the piece. Readers that keep as many share the state."""
        key = (self.piece, keep)
        if key not in self.step.latest:
            state = FixedState(self.step, stem, self.dtype, self.with_length(keep))
            joined = new("Concat", state.past, self.cut(self.piece, -keep, END), axis=self.axis)
            state.hand_on(self.cut(joined, -keep, END))
            self.step.latest[key] = state.past
        return self.step.latest[key]

    def is_inside(self, start: Dim, end: Dim) -> Operand:
        """Mark the positions of a window that the tensor has. The mask has the tensor's rank."""
        numbers = self.step.sizes.counted(start, end)
        is_before_end = new("Less", numbers, self.step.sizes.scalar(self.bounds[1]))
        mask = new("And", new("GreaterOrEqual", numbers, ints(0)), is_before_end)
        return new("Unsqueeze", mask, axes=[axis for axis in range(len(self.dims)) if axis != self.axis])

    def filled_window(self, start: Dim, end: Dim, keep: int, fill: Operand) -> Operand:
        """Return a window that holds `fill` outside the tensor."""
        return new("Where", self.is_inside(start, end), self.window(start, end, keep), fill)

    def mirrored_window(self, start: Dim, end: Dim, keep: int, mode: str) -> Operand:
        """Return a window that continues the tensor as a Pad of mode "edge" or "reflect" does.

        `keep` must also cover the positions that are repeated.
        """
        first, behind = self.bounds
        scalar = self.step.sizes.scalar
        numbers: Operand = self.step.sizes.counted(start, end)
        if mode == "reflect":
            numbers = new("Abs", numbers)
            numbers = new("Min", numbers, new("Sub", scalar(2 * behind - 2), numbers))
        else:
            numbers = new("Min", new("Max", numbers, ints(0)), scalar(behind - 1))
        held = self.leading_window(first - keep, behind, keep)
        return new("Gather", held, new("Sub", numbers, scalar(first - keep)), axis=self.axis)


def _is_at_most(position: Dim, limit: Dim) -> bool:
    difference = limit - position
    return isinstance(difference, int) and difference >= 0

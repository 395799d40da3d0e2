"""Dims become nodes here: a size is read off a tensor, or computed from those that are."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from typing import Any

from symdims._algebra.expr import Atom, Dim, Kind, all_terms
from symdims._rewriter.plan import Operand, Planned, ints, new


class SizePlanner(ABC):
    """A planner makes operands of dims. A subclass says where it finds each size."""

    @abstractmethod
    def size(self, dim: Dim) -> Operand:
        """Plan an int64 vector whose one element is `dim`."""

    def scalar(self, dim: Dim) -> Operand:
        """Plan an int64 scalar that holds `dim`."""
        if isinstance(dim, int):
            return ints(dim)
        return new("Squeeze", self.size(dim), dims=(), axes=[0])

    def vector(self, dims: Sequence[Dim]) -> Operand:
        """Plan an int64 vector that holds `dims`."""
        if all(isinstance(dim, int) for dim in dims):
            return ints(dims)
        return new("Concat", *map(self.size, dims), axis=0)

    def counted(self, start: Dim, end: Dim) -> Planned:
        """Plan the vector of the numbers from `start` up to `end`."""
        return new("Range", self.scalar(start), self.scalar(end), ints(1), dims=[end - start])

    def sliced(self, x: Operand, cuts: Iterable[Sequence[Any]]) -> Planned:
        """Plan a Slice whose bounds may be formulas. Each cut has an axis, a start, an end and a step."""
        axes, starts, ends, steps = map(self.vector, zip(*cuts))
        return new("Slice", x, starts, ends, axes, steps)


def sizes_of(x: Operand, axes: int | Sequence[int]) -> Planned:
    """Plan the nodes that read dims of `x`: a scalar for one axis, and a vector for a list."""
    return new("Gather", new("Shape", x), ints(axes))


def plan_polynomial(dim: Dim, plan_atom: Callable[[Atom], Operand]) -> Operand:
    """Plan a vector whose one element is `dim`, as a sum of products of its atoms."""
    terms = []
    for atoms, coefficient in all_terms(dim):
        factors = list(map(plan_atom, atoms))
        if coefficient != 1 or not atoms:
            factors.append(ints([coefficient]))
        terms.append(reduce(partial(new, "Mul"), factors))
    return reduce(partial(new, "Add"), terms)


def plan_operation(kind: Kind, parts: Sequence[Operand | None]) -> Planned:
    """Plan a floor division, a minimum, a maximum or a broadcast of sizes."""
    if kind is Kind.FLOOR_DIV:  # Div alone would round a negative number up.
        dividend, divisor = parts
        return new("Div", new("Sub", dividend, new("Mod", dividend, divisor)), divisor)
    if kind is Kind.BROADCAST:  # It gives the largest size, unless one of them is 0.
        return new("Mul", new("Max", *parts), new("Min", *parts, ints([1])))
    return new("Min" if kind is Kind.MIN else "Max", *parts)

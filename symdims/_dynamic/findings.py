"""What the walks over a model have found out about its free lengths."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from symdims._algebra.expr import Dim, exact_quotient, product, substitute, symbols, total
from symdims._dynamic.formulas import SMALL, depends_on_sizes, is_share_of

Axes = dict[int, Dim]
_MAX_ORDERS = 64


@dataclass
class Findings:
    """A dim is free if it has a freed name. Nodes are those of the original."""

    exported: Mapping[str, int]
    lengths: set[Dim] = field(default_factory=set)  # the exported sizes of all free dims
    extents: set[tuple[int, ...]] = field(default_factory=set)  # the same, tensor by tensor
    products: dict[Dim, set[tuple[Dim, ...]]] = field(default_factory=dict)  # what a Reshape has merged, in order
    sums: dict[Dim, set[tuple[Dim, ...]]] = field(default_factory=dict)  # what a Concat has joined, in order
    results: dict[ir.Node, Axes] = field(default_factory=dict)  # the dims that a later node needs of this one
    constants: dict[tuple[ir.Node, int], Axes] = field(default_factory=dict)  # the same, of one operand
    tables: set[tuple[ir.Node, int]] = field(default_factory=set)  # those that apply position by position

    def count(self) -> int:
        """Grows with each finding."""
        groups = (self.products, self.sums, self.results, self.constants)
        return len(self.lengths) + sum(len(each) for group in groups for each in group.values())

    def is_free(self, dim: Dim) -> bool:
        return any(name.name in self.exported for name in symbols(dim))

    def size(self, dim: Dim) -> Dim:
        return substitute(dim, self.exported)

    def is_length(self, dim: Dim) -> bool:
        """Return True if a fixed dim equals the exported size of a free one."""
        return isinstance(dim, int) and dim > SMALL and dim in self.lengths

    def spells_size(self, array: NDArray[Any]) -> bool:
        """Return True if the numbers in `array` may have been computed from the exported sizes."""
        return depends_on_sizes(array, self.extents)

    def note_dims(self, dims: Sequence[Dim]) -> None:
        """Record the exported sizes of one tensor's free axes."""
        sizes = [self.size(dim) for dim in dims if self.is_free(dim)]
        self.lengths.update(sizes)
        self.extents.add(tuple(size for size in sizes if isinstance(size, int) and size > 1))

    def note_sum(self, whole: Dim, parts: Sequence[Dim]) -> None:
        self.sums.setdefault(whole, set()).add(tuple(parts))

    def boundaries(self, dim: Dim) -> set[Dim]:
        """Where the parts of a joined axis end, and so do theirs."""
        found: set[Dim] = set()
        for parts in self.sums.get(dim, ()):
            for index, part in enumerate(parts):
                inner = self.boundaries(part) if part != dim else ()
                found |= {total(parts[:index]) + end for end in (part, *inner)}
        return found

    def ahead_of(self, dim: Dim) -> set[Dim]:
        """What a Concat puts before an axis, as the past before new tokens."""
        joined = (parts for each in self.sums.values() for parts in each)
        return {total(parts[:index]) for parts in joined for index, part in enumerate(parts) if index and part == dim}

    def first_position(self, start: int, dim: Dim) -> Dim | None:
        """What it means that the positions of an axis are counted from `start`."""
        fitting = [each for each in self.ahead_of(dim) if self.size(each) == start]
        if fitting:
            return fitting[0] if len(fitting) == 1 else None
        return start if start == 0 or (0 < start <= SMALL and start not in self.lengths) else None

    def position(self, index: int, dim: Dim) -> Dim | None:
        """What a constant index or bound on a free axis means. None if it may have been computed from a size."""
        size = self.size(dim)
        if not isinstance(size, int):
            return None
        if index == 0 or (abs(index) > size and not self.spells_size(np.array(index))):
            return index
        ends = self.boundaries(dim)
        if index < 0:
            tails = {end - dim for end in (0, *ends) if ends and self.size(end - dim) == index}
            is_near_end = index == -1 or (
                -index not in self.lengths and -2 * index < size and not is_share_of(-index, size)
            )
            return tails.pop() if len(tails) == 1 else index if is_near_end else None
        if fitting := [end for end in ends if self.size(end) == index]:
            return fitting[0] if len(fitting) == 1 else None
        is_in_fixed_part = any(isinstance(end, int) and index < end for end in ends)
        return (
            index
            if is_in_fixed_part or (index <= SMALL and 2 * index < size and not is_share_of(index, size))
            else None
        )

    def regrouped(self, dims: Sequence[Dim], target: Sequence[Dim]) -> list[Dim] | None:
        """The dims that have the sizes of `target`, if each free factor of `dims` goes into one of them whole."""
        orders = list(itertools.islice(itertools.product(*map(self._orders, dims)), _MAX_ORDERS))
        dealt = [self._dealt([factor for axis in order for factor in axis], target) for order in orders]
        fitting = [groups for groups in dealt if groups is not None]
        if len(orders) == _MAX_ORDERS or len({tuple(map(product, groups)) for groups in fitting}) != 1:
            return None
        for group in itertools.chain(*fitting):
            if len(group) > 1 and self.is_free(product(group)):
                self.products.setdefault(product(group), set()).add(group)
        return [product(group) for group in fitting[0]]

    def _orders(self, dim: Dim) -> Iterator[tuple[Dim, ...]]:
        yield from self.products.get(dim, [(dim,)])

    def _dealt(self, factors: list[Dim], target: Sequence[Dim]) -> list[tuple[Dim, ...]] | None:
        pending: list[Dim] = []
        for factor in reversed(factors):
            if self.is_free(factor) and self.size(factor) == 1:
                return None  # it could go anywhere
            if pending and not self.is_free(factor * pending[-1]):
                pending[-1] *= factor
            elif factor != 1:
                pending.append(factor)
        groups = []
        for missing in target:
            group = []
            while missing != 1 and pending:
                factor = pending.pop()
                if (rest := exact_quotient(missing, self.size(factor))) is None:
                    if self.is_free(factor) or (spare := exact_quotient(factor, missing)) is None:
                        return None
                    pending.append(spare)
                    factor, rest = missing, 1
                group.append(factor)
                missing = rest
            groups.append(tuple(group))
        return None if pending else groups

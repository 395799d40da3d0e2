"""This module holds what the walks over a model have found out about its free lengths."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from symdims._algebra.expr import Dim, exact_quotient, product, substitute, symbols, total
from symdims._transforms.dynamic_length.formulas import SMALL, depends_on_sizes, is_share_of

WantedDims = dict[int, Dim]  # These axes of a tensor must get these dims.
_MAX_ORDERS = 64


class LengthFindings:
    """Holds what one walk hands to the next. A dim is free if it has a freed name. Nodes are the original's."""

    def __init__(self, exported: Mapping[str, int], smallest: Mapping[str, int]) -> None:
        """A name in `smallest` may have been traced at any size from that one up to its exported one."""
        self.exported = exported
        self._traced = {name: range(smallest.get(name, size), size + 1) for name, size in exported.items()}
        self.lengths: set[Dim] = set(itertools.chain(*self._traced.values()))  # The free dims may have had these sizes.
        self._extents = set(itertools.product(*self._traced.values()))  # These are the same sizes, tensor by tensor.
        self._noted: set[tuple[Dim, ...]] = set()
        # These hold, in order, the factors that a Reshape has merged and the parts that a Concat has joined.
        self.products: dict[Dim, set[tuple[Dim, ...]]] = defaultdict(set)
        self.sums: dict[Dim, set[tuple[Dim, ...]]] = defaultdict(set)
        # These hold the dims that later nodes need of a node's result, and of a constant operand.
        self.results: dict[ir.Node, WantedDims] = {}
        self.constants: dict[tuple[ir.Node, int], WantedDims] = {}
        self.tables: set[tuple[ir.Node, int]] = set()  # These constants apply position by position.

    def count(self) -> int:
        """Return a number that grows with each finding."""
        groups = (self.products, self.sums, self.results, self.constants)
        return len(self.lengths) + sum(sum(map(len, group.values())) for group in groups)

    def is_free(self, dim: Dim) -> bool:
        return any(name.name in self.exported for name in symbols(dim))

    def has_free(self, dims: Iterable[Dim]) -> bool:
        return any(map(self.is_free, dims))

    def size(self, dim: Dim) -> Dim:
        """Return what `dim` was in the export."""
        return substitute(dim, self.exported)

    def is_length(self, dim: Dim) -> bool:
        """Return True if a fixed dim equals the exported size of a free one."""
        return isinstance(dim, int) and dim > SMALL and dim in self.lengths

    def spells_size(self, numbers: ArrayLike) -> bool:
        """Return True if the numbers may have been computed from the exported sizes."""
        return depends_on_sizes(np.asarray(numbers), self._extents)

    def is_size_formula(self, count: Dim | None) -> bool:
        """Return True if a count, such as a step or a number of repeats, may have been computed from them."""
        return isinstance(count, int) and abs(count) > SMALL and self.spells_size(count)

    def note_dims(self, dims: Sequence[Dim]) -> None:
        """Record the sizes that one tensor's free axes may have had in the export."""
        free = tuple(filter(self.is_free, dims))
        if free in self._noted:
            return
        self._noted.add(free)
        for traced in itertools.product(*self._traced.values()):
            by_name = dict(zip(self._traced, traced))
            sizes = [substitute(dim, by_name) for dim in free]
            self.lengths.update(sizes)
            self._extents.add(tuple(size for size in sizes if isinstance(size, int) and size > 1))

    def boundaries(self, dim: Dim) -> set[Dim]:
        """Return the positions at which the parts of a joined axis end, and the parts of those."""
        ends = set()
        for parts in self.sums.get(dim, ()):
            start: Dim = 0
            for part in parts:
                if part != dim:
                    ends.update({start + end for end in self.boundaries(part)})
                start += part
                ends.add(start)
        return ends

    def ahead_of(self, dim: Dim) -> set[Dim]:
        """Return the lengths that a Concat puts before an axis, as it puts the past before new tokens."""
        lengths: set[Dim] = set()
        for parts in itertools.chain(*self.sums.values()):
            lengths.update(total(parts[:index]) for index, part in enumerate(parts) if index and part == dim)
        return lengths

    def first_position(self, start: int, dim: Dim) -> Dim | None:
        """Return what it means that the positions of an axis are counted from `start`, or None if that is unclear."""
        fitting = [each for each in self.ahead_of(dim) if self.size(each) == start]
        if len(fitting) == 1:
            return fitting[0]
        if not fitting and (start == 0 or (0 < start <= SMALL and start not in self.lengths)):
            return start
        return None

    def position(self, index: int, dim: Dim) -> Dim | None:
        """Return what a constant index or bound on a free axis means, or None if it may come from a size."""
        size = self.size(dim)
        if not isinstance(size, int):
            return None
        if index == 0 or (abs(index) > size and not self.spells_size(index)):
            return index
        ends = self.boundaries(dim)
        is_near_edge = 2 * abs(index) < size and not is_share_of(abs(index), size)
        if index < 0:
            fitting = [end - dim for end in {0, *ends} if ends and self.size(end - dim) == index]
            is_fixed = index == -1 or (is_near_edge and -index not in self.lengths)
        else:
            fitting = [end for end in ends if self.size(end) == index]
            is_in_fixed_part = any(isinstance(end, int) and index < end for end in ends)
            is_fixed = not fitting and (is_in_fixed_part or (is_near_edge and index <= SMALL))
        if len(fitting) == 1:
            return fitting[0]
        return index if is_fixed else None

    def regrouped(self, dims: Sequence[Dim], target: Sequence[Dim]) -> list[Dim] | None:
        """Return dims with the sizes of `target`, if each free factor of `dims` goes into one of them whole."""
        factorings = [self.products.get(dim, [(dim,)]) for dim in dims]
        orders = list(itertools.islice(itertools.product(*factorings), _MAX_ORDERS))
        dealt = [self._dealt(list(itertools.chain(*order)), target) for order in orders]
        fitting = [groups for groups in dealt if groups is not None]
        results = {tuple(map(product, groups)) for groups in fitting}
        if len(orders) == _MAX_ORDERS or len(results) != 1:
            return None
        for group in itertools.chain(*fitting):
            if len(group) > 1 and self.is_free(product(group)):
                self.products[product(group)].add(group)
        return list(results.pop())

    def _dealt(self, factors: Sequence[Dim], target: Sequence[Dim]) -> list[tuple[Dim, ...]] | None:
        """Deal the factors out to the axes of `target`, in order. Only a fixed factor may be split."""
        pending: list[Dim] = []
        for factor in reversed(factors):
            if self.is_free(factor) and self.size(factor) == 1:
                return None  # It could go anywhere.
            if pending and not self.is_free(factor * pending[-1]):
                pending[-1] *= factor
            elif factor != 1:
                pending.append(factor)
        groups = []
        for missing in target:
            group = []
            while missing != 1 and pending:
                factor = pending.pop()
                rest = exact_quotient(missing, self.size(factor))
                if rest is None:
                    spare = exact_quotient(factor, missing)
                    if spare is None or self.is_free(factor):
                        return None
                    pending.append(spare)
                    factor, rest = missing, 1
                group.append(factor)
                missing = rest
            groups.append(tuple(group))
        return None if pending else groups

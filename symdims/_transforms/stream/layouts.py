"""Choose which tensor a state or the once model holds, and in which layout.

Keys and values are held before grouped heads are repeated, as `[batch, heads, positions, size]`.
Attention kernels read that layout as it is, and a caller can reorder the batch for a beam search.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from symdims._algebra.expr import Dim, exact_quotient, product
from symdims._ops import REPEATS, RESHAPES
from symdims._ops.axis_maps import Factor, factor_of
from symdims._rewriter.context import GraphFacts, operand, producer
from symdims._rewriter.permutations import inverse_perm
from symdims._rewriter.plan import Operand, new
from symdims._transforms.stream.building import SizeBuilder
from symdims._transforms.stream.reach import Reach

_REARRANGES = (*RESHAPES, "Transpose")


class Stored(NamedTuple):
    """A tensor is reshaped to `parts` and transposed by `perm`. A None stands for its positions."""

    stem: str
    groups: Sequence[Sequence[Dim | None]]  # The parts of each axis of the tensor.
    perm: Sequence[int]

    @property
    def axis(self) -> int:
        """This is the axis of the positions in the stored layout."""
        parts = [part for group in self.groups for part in group]
        return self.perm.index(parts.index(None))

    def parts(self, length: Dim) -> list[Dim]:
        return [length if part is None else part for group in self.groups for part in group]

    def dims(self, length: Dim) -> list[Dim]:
        parts = self.parts(length)
        return [parts[axis] for axis in self.perm]

    def arrange(self, sizes: SizeBuilder, x: Operand, length: Dim) -> Operand:
        if any(len(group) != 1 for group in self.groups):
            x = sizes.reshape(x, self.parts(length))
        return new("Transpose", x, perm=list(self.perm))

    def restore(self, sizes: SizeBuilder, x: Operand, length: Dim) -> Operand:
        x = new("Transpose", x, perm=inverse_perm(self.perm))
        if all(len(group) == 1 for group in self.groups):
            return x
        dims = [product(length if part is None else part for part in group) for group in self.groups]
        return sizes.reshape(x, dims)


def is_recomputed(reach: Reach, value: ir.Value) -> bool:
    return False


def stored_form(reach: Reach, value: ir.Value) -> Stored:
    dims = reach.facts.dims(value)
    (time,) = reach.timelines[value].axes
    axis, outer, inner = reach.place(value, time)
    groups: list[list[Dim | None]] = [[dim] for dim in dims]
    groups[axis] = [part for part in (outer, None, inner) if part != 1]
    return Stored("history", groups, range(sum(map(len, groups))))

"""These functions help the rules that plan Transposes."""

from __future__ import annotations

from collections.abc import Sequence

from symdims._rewriter.plan import Operand, new


def inverse_perm(perm: Sequence[int]) -> list[int]:
    """Return the permutation that undoes `perm`."""
    return sorted(range(len(perm)), key=perm.__getitem__)


def composed_perm(first: Sequence[int], second: Sequence[int]) -> list[int]:
    """Return the permutation of one Transpose that does the work of two in a row."""
    return [first[axis] for axis in second]


def transposed(x: Operand, perm: list[int]) -> Operand:
    """Plan a Transpose of `x`, unless it would leave every axis in its place."""
    if perm == sorted(perm):
        return x
    return new("Transpose", x, perm=perm)

"""Plan the indices that take the computed positions out of a batch, and put them back."""

from __future__ import annotations

from symdims._ops.tensor import DataType
from symdims._rewriter.plan import END, Operand, ints, new


class PackingIndices:
    """Each computed position is a token, and the tokens are numbered row by row."""

    def __init__(self, computed: Operand) -> None:
        """`computed` holds booleans of [batch, length], and is true at the first position of each row."""
        self.computed = computed
        self.nonzero = new("NonZero", computed)  # [2, tokens]: the row and the position of each token.
        self.coordinates = new("Transpose", self.nonzero, perm=[1, 0])
        ranks = ranks_in_rows(computed)
        counts = new("Add", new("Slice", ranks, starts=[-1], ends=[END], axes=[1]), ints(1))
        # [batch, length]: a computed position has its own token, and a skipped one the token before it.
        self.sources = new("Add", ranks, new("CumSum", counts, ints(0), exclusive=1))


def ranks_in_rows(flags: Operand) -> Operand:
    """Number the true elements of each row from 0. A false one gets the number of the last true one before it."""
    return new("Sub", new("CumSum", new("Cast", flags, to=DataType.INT64.value), ints(1)), ints(1))

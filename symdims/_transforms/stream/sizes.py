"""Compute the sizes of a step model or a once model, which cannot read them where the original does."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from symdims._algebra.expr import Atom, Dim, exact_quotient
from symdims._algebra.printer import show
from symdims._errors import SymdimsError
from symdims._ops.tensor import Tensor
from symdims._rewriter.plan import Operand, ints, new
from symdims._rewriter.size_planner import SizePlanner, plan_operation, plan_polynomial, sizes_of


class SizeBuilder(SizePlanner):
    """A builder computes each formula once, from the sizes that it has been shown and from no others."""

    def __init__(self) -> None:
        self._known: dict[Dim, Operand] = {}

    def define(self, dim: Dim, size: Operand) -> None:
        if not isinstance(dim, int):
            self._known.setdefault(dim, size)

    def measure(self, x: Operand, dims: Sequence[Dim]) -> None:
        """Let sizes be read off `x`, unless there is a way to compute them already."""
        for axis, dim in enumerate(dims):
            if not isinstance(dim, int) and dim not in self._known:
                self.define(dim, sizes_of(x, [axis]))

    def knows(self, dim: Dim) -> bool:
        try:
            self.size(dim)
        except SymdimsError:
            return False
        return True

    def size(self, dim: Dim) -> Operand:
        if isinstance(dim, int):
            return ints([dim])
        if dim not in self._known:
            self._known[dim] = plan_polynomial(dim, self._atom)
        return self._known[dim]

    def tensor(self, like: Tensor, elements: Sequence[Dim]) -> Operand:
        """Return a tensor of these elements, with the type and shape of `like`."""
        assert like.dtype is not None
        shaped = new("Reshape", self.vector(elements), np.array(like.dims, np.int64))
        return new("Cast", shaped, to=int(like.dtype))

    def reshape(self, x: Operand, dims: Sequence[Dim]) -> Operand:
        return new("Reshape", x, self.vector(dims), allowzero=1)

    def _atom(self, atom: Atom) -> Operand:
        if atom.dim in self._known:
            return self._known[atom.dim]
        if not atom.args:
            for known, size in self._known.items():
                times = exact_quotient(known, atom.dim)
                if isinstance(times, int):
                    return new("Div", size, ints([times]))
            raise SymdimsError(f"no input of the step tells the size {show(atom.dim)}")
        return plan_operation(atom.kind, list(map(self.size, atom.args)))

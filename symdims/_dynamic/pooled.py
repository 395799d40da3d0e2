"""Sums and means over a free axis, and the factors that turn one into the other at the exported size only."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from symdims._algebra.expr import Dim
from symdims._dynamic.findings import SMALL
from symdims._dynamic.walk import Walk

_SUMS = ("ReduceSum", "ReduceSumSquare", "ReduceL1")
_MEANS = ("ReduceMean", "GlobalAveragePool")


class Pooled:
    """A sum is followed until it meets the axis again. A mean, which most image models have, ends at a layer too."""

    def __init__(self, walk: Walk) -> None:
        self._walk = walk
        self._counts: dict[ir.Value, tuple[int, bool]] = {}  # of the free positions in it, and whether it is a sum

    def follow(self, node: ir.Node, *, keeps_scale: bool) -> None:
        y = node.outputs[0]
        for x in filter(None, node.inputs):
            count, is_sum = self._counts.get(x, (1, False))
            if node.op_type in (*_SUMS, *_MEANS) and x is node.inputs[0]:
                count *= self._positions(x) // self._positions(y)
                is_sum |= node.op_type in _SUMS
            elif count == 1 or not (is_sum or keeps_scale) or self._positions(y) > self._positions(x):
                continue
            if count > 1:
                self._counts[y] = count, is_sum

    def culprit(self, node: ir.Node) -> ir.Value | None:
        """A factor that is a multiple of the count, one less, one over either, or the correction of a variance."""
        counts = [self._counts[x][0] for x in node.inputs if x in self._counts and node.op_type in ("Mul", "Div")]
        for x in filter(None, node.inputs if counts else ()):
            array = self._walk.array(x) if self._walk.old[x].is_small else None
            if array is None or array.size != 1 or not 0 < (number := abs(float(array.item()))) < math.inf:
                continue
            slack = 2 * float(np.finfo(array.dtype).eps) if array.dtype.kind == "f" else 0
            number, count = max(number, 1 / number), counts[0]
            whole = round(number / count) * count
            fitting = [each for each in (whole, whole - 1) if each > SMALL] + [count / (count - 1)] * (count > SMALL)
            if any(math.isclose(number, each, rel_tol=slack) for each in fitting):
                return x
        return None

    def _positions(self, value: ir.Value) -> int:
        found = self._walk.found
        sizes: list[Dim] = [found.size(dim) for dim in self._walk.dims(value) if found.is_free(dim)]
        return math.prod(size for size in sizes if isinstance(size, int) and size > 0)

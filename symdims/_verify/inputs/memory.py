"""Tell from the inferred shapes whether a run will fit in memory."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from functools import cache

import onnx_ir as ir

from symdims._algebra.expr import Dim, total
from symdims._cost.meter import Meter, weight_bytes
from symdims._cost.units import in_bytes
from symdims._graphs import all_nodes
from symdims._inference.result import Inference
from symdims._verify.inputs.space import Sizes
from symdims._verify.result import Unverifiable

_MODEST_BYTES = 400 * 10**6
_PER_WEIGHT_BYTE = 4
_ASSUMED_MACHINE_BYTES = 16 * 10**9


class Memory:
    """A check that nobody asked for stays in proportion to the model. A user's inputs may take half the machine."""

    def __init__(self, shapes: Inference, *, modest: bool) -> None:
        self._shapes = shapes
        meter = Meter(shapes)
        self._meter: Callable[..., Meter] = cache(lambda *sizes: meter.at(dict(sizes), least=True))
        self._computed = [value for node in all_nodes(shapes.model.graph) for value in node.outputs]
        self._weights = weights = weight_bytes(shapes.model)
        self._budget = _machine_bytes() // 2 - weights
        if self._budget <= 0:
            raise Unverifiable(f"the model is too large: its weights take {in_bytes(weights)}, over half the memory")
        if modest:
            self._budget = min(self._budget, max(_MODEST_BYTES, _PER_WEIGHT_BYTE * weights))

    def work(self, sizes: Sizes) -> int:
        """The bytes that a run reads as weights or computes, by which runs are ranked."""
        return self._weights + _number(total(map(self._meter(*sizes.items()).bytes, self._computed)))

    def objection(self, sizes: Sizes, kept: Iterable[ir.Value] = ()) -> str | None:
        """Why a run does not fit, if it also has to keep these values to its end."""
        meter = self._meter(*sizes.items())
        needed = _number(meter.peak(self._shapes.model.graph) + total(map(meter.bytes, kept)))
        if needed <= self._budget:
            return None
        return (
            f"the model is too large: a run needs about {in_bytes(needed)}, and the limit is {in_bytes(self._budget)}"
        )


def _number(amount: Dim) -> int:
    assert isinstance(amount, int)
    return amount


def _machine_bytes() -> int:
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):
        return _ASSUMED_MACHINE_BYTES

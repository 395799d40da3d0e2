"""This module shares out the time and the memory that runs get."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from functools import cache

import onnx_ir as ir
import psutil

from symdims._algebra.expr import Dim, total
from symdims._cost.model import CostModel, weight_bytes
from symdims._cost.units import in_bytes
from symdims._graph.walks import all_nodes
from symdims._inference.result import Inference
from symdims._sizes.solver import Sizes
from symdims._verify.result import Unverifiable

SECONDS = 20.0
_RUNS_PER_INPUT = 4  # The original runs once, the rewritten model twice, and one run tells noise.
_LOADS_TO_COME = 3
_LEAST_SECONDS = 1.0  # The original gets this for optional runs, however slow the others were.
_FIXED_WORK = 10**7  # Any run costs this, in the unit of `Memory.work`.
_MODEST_BYTES = 400 * 10**6
_PER_WEIGHT_BYTE = 4


class Budget:
    """The original runs first, and its times tell what each input will cost in all."""

    def __init__(self) -> None:
        self._end = time.monotonic() + SECONDS
        self._left = 0.0  # These seconds remain for runs of the original.
        self._rates: list[float] = []  # These are seconds per unit of work.

    @property
    def remaining(self) -> float:
        return self._end - time.monotonic()

    def start_runs(self, load_seconds: float) -> None:
        self._left = (self.remaining - _LOADS_TO_COME * load_seconds) / _RUNS_PER_INPUT

    def record(self, seconds: float, work: int | None, *, is_essential: bool) -> None:
        """Count a run that the rewritten model will make too. Without `work`, it predicts nothing."""
        self._left -= seconds
        if is_essential:
            self._left = max(self._left, _LEAST_SECONDS)
        if work is not None:
            self._rates.append(seconds / (work + _FIXED_WORK))

    def record_loss(self, seconds: float) -> None:
        """Count time that is not spent again, as on a run that fails."""
        self._left -= seconds / _RUNS_PER_INPUT

    def granted(self, work: int) -> float | None:
        """Return how long the original may take over a run, or None if it is expected to need longer."""
        expected = min(self._rates, default=0.0) * (work + _FIXED_WORK)
        if expected >= self._left:
            return None
        return self._left + _LEAST_SECONDS


class Memory:
    """A check that nobody asked for stays in proportion to the model. A user's inputs may take half the machine."""

    def __init__(self, shapes: Inference, *, modest: bool) -> None:
        self._shapes = shapes
        meter = CostModel(shapes)
        self._meter: Callable[..., CostModel] = cache(lambda *sizes: meter.at(dict(sizes), least=True))
        self._computed = [value for node in all_nodes(shapes.model.graph) for value in node.outputs]
        self._weights = weights = weight_bytes(shapes.model)
        self._budget = psutil.virtual_memory().total // 2 - weights
        if self._budget <= 0:
            raise Unverifiable(f"the model is too large: its weights take {in_bytes(weights)}, over half the memory")
        if modest:
            self._budget = min(self._budget, max(_MODEST_BYTES, _PER_WEIGHT_BYTE * weights))

    def work(self, sizes: Sizes) -> int:
        """Return the bytes that a run reads as weights or computes. Runs are ranked by this."""
        return self._weights + _number(total(map(self._meter(*sizes.items()).bytes, self._computed)))

    def objection(self, sizes: Sizes, kept: Iterable[ir.Value] = ()) -> str | None:
        """Say why a run does not fit, if it must also keep the values `kept` to its end."""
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

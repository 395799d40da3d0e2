"""This module shares out the time that made-up inputs get."""

from __future__ import annotations

import time

SECONDS = 20.0
_RUNS_PER_INPUT = 4  # The original runs once, the rewritten model twice, and one run tells noise.
_LOADS_TO_COME = 3
_LEAST_SECONDS = 1.0  # The original gets this for optional runs, however slow the others were.
_FIXED_WORK = 10**7  # Any run costs this, in the unit of `Memory.work`.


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

"""Share out the time that made-up inputs get."""

from __future__ import annotations

import time

SECONDS = 20.0
_RUNS_PER_INPUT = 4  # The original, the rewritten model under two settings, and one to spare for telling noise.
_LOADS_TO_COME = 3
_LEAST_SHARE = 0.1  # However long a model takes to load, its runs get this much.
_ESSENTIAL_SHARE = 0.4
_LEEWAY = 1.25
_FIXED_WORK = 10**7  # What any run costs, in the unit of `Memory.work`.


class Budget:
    """The original runs first, and its times tell what each input will cost in all."""

    def __init__(self) -> None:
        self._end = time.monotonic() + SECONDS
        self._allowance = self._spent = 0.0
        self._timings: list[tuple[int, float]] = []

    @property
    def remaining(self) -> float:
        return self._end - time.monotonic()

    def start_runs(self, load_seconds: float) -> None:
        usable = self.remaining - _LOADS_TO_COME * load_seconds
        self._allowance = max(usable / _RUNS_PER_INPUT, _LEAST_SHARE * SECONDS)

    def record(self, seconds: float, work: int | None) -> None:
        """Of a run that the rewritten model will make too. Without `work`, it says nothing about other runs."""
        self._spent += seconds
        if work is not None:
            self._timings.append((work + _FIXED_WORK, seconds))

    def record_loss(self, seconds: float) -> None:
        """Time that is not spent again, as on a run that fails."""
        self._spent += seconds / _RUNS_PER_INPUT

    def granted(self, work: int, *, essential: bool = False) -> float | None:
        """How long the original may take over a run, or None if it is not expected to finish in that time."""
        left = max(self._allowance, essential * _ESSENTIAL_SHARE * SECONDS) - self._spent
        expected = min((seconds * (work + _FIXED_WORK) / done for done, seconds in self._timings), default=0.0)
        return left + _LEAST_SHARE * SECONDS / 2 if expected < left else None

    def affords(self, seconds: float) -> bool:
        """Whether runs that took the original this long can all be compared."""
        return seconds <= _LEEWAY * self._allowance

"""This module turns paired timings into a speed-up with a confidence interval."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from typing import Literal, NamedTuple, TypeAlias

# A round has the seconds of the original and of the other model, taken back to back.
Round: TypeAlias = tuple[float, float]

# This is Student's t for 99%, by the number of loads. The last entry is safe for more.
_STUDENT = dict(enumerate((63.66, 9.92, 5.84, 4.60, 4.03, 3.71, 3.50, 3.36, 3.25, 3.17, 3.11), 2))
_MUCH_NOISE = 0.1
# What all loads share does not show in their spread: the place of a file in memory, and the state
# of the machine, which decides what the saved work is worth.
_LEAST_NOISE = 0.02
_UNSURE_SHARE_OF_GAIN = 0.1


class Speedup(NamedTuple):
    """One run took `before` seconds with the original, and `after` with the other model."""

    before: float
    after: float
    noise: float  # The true ratio is within a factor of 1 + noise, with 99% confidence.
    loads: int

    @staticmethod
    def of(loads: Sequence[Sequence[Round]]) -> Speedup:
        """Combine two or more loads. Each counts once, since a load can be slow throughout."""
        befores, afters = zip(*map(_median_round, loads))
        spread = statistics.stdev(math.log(before / after) for before, after in zip(befores, afters))
        error = _STUDENT[min(len(loads), max(_STUDENT))] * spread / math.sqrt(len(loads))
        before = statistics.geometric_mean(befores)
        after = statistics.geometric_mean(afters)
        return Speedup(before, after, max(math.expm1(error), _least_noise(before / after)), len(loads))

    @property
    def ratio(self) -> float:
        return self.before / self.after

    @property
    def interval(self) -> tuple[float, float]:
        return self.ratio / (1 + self.noise), self.ratio * (1 + self.noise)

    @property
    def verdict(self) -> Literal["faster", "slower", "no gain"]:
        low, high = self.interval
        if low > 1:
            return "faster"
        if high < 1:
            return "slower"
        return "no gain"

    @property
    def is_vague(self) -> bool:
        """True if the noise could hide a gain that is worth having."""
        return self.noise > _MUCH_NOISE and self.verdict == "no gain"

    @property
    def is_precise(self) -> bool:
        """True if more loads would tell no more."""
        return self.noise <= _least_noise(self.ratio)


def _least_noise(ratio: float) -> float:
    return _LEAST_NOISE + _UNSURE_SHARE_OF_GAIN * abs(math.log(ratio))


def _median_round(rounds: Sequence[Round]) -> Round:
    ranked = sorted(rounds, key=lambda each: each[0] / each[1])
    before, after = zip(ranked[(len(ranked) - 1) // 2], ranked[len(ranked) // 2])
    return statistics.geometric_mean(before), statistics.geometric_mean(after)

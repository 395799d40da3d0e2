"""Decide whether a difference is rounding, the original's own noise, or a fault."""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from symdims._verify.comparing import Difference, Levels, difference, has_content
from symdims._verify.noise import Noise

NOISE_MARGIN = 3
_ALL_NOISE = 0.25  # A tensor that moves by more than this on average says nothing.
_NEGLIGIBLE = 1e-6  # In absolute terms: a saturated sigmoid is all rounding, and still right.
# Behind a difference that is larger than these and than so many tolerances, a fault could hide in the noise.
_SLIGHT = Levels(median=1e-3, average=1e-3, largest=0.05)
_SLIGHT_TOLERANCES = Levels(median=2, average=2, largest=30)


class Grade(IntEnum):
    SAME = 0
    WITHIN_NOISE = 1
    UNCLEAR = 2  # The original's own noise is as large, and a fault would not show.
    WRONG = 3


class Finding(NamedTuple):
    grade: Grade
    text: str = ""
    error: float | None = None
    relative: Levels = Levels()
    name: str = ""  # Of the tensor.


class Judge:
    """Compares the tensors that the two models give for the same inputs. Noise is measured only when it is needed."""

    def __init__(self, tolerances: Sequence[tuple[str, float]], noise: Noise, *, hurried: bool = False) -> None:
        """`tolerances` has the name and the limit of each tensor, in the order of a run's results.

        If `hurried`, a slight difference is taken for noise without measuring that.
        """
        self._tolerances, self._noise, self._hurried = tolerances, noise, hurried

    def finding(self, number: int, index: int, actual: Sequence[Any]) -> Finding:
        """About one tensor of one trial. It may load another model into the runtime."""
        name, tolerance = self._tolerances[index]
        trial = self._noise.trials[number]
        gap = difference(trial.expected[index], actual[index])
        if trial.is_degenerate and (gap.relative.largest < math.inf or _is_all_nan(trial.expected[index])):
            gap = Difference()
        grade = self._grade(gap, tolerance if gap.is_rounding else 0.0, number, index)
        return Finding(grade, gap.text, gap.absolute if gap.is_rounding else None, gap.relative, name)

    def worst(self, number: int, outputs: Sequence[Any]) -> Finding:
        findings = [Finding(Grade.SAME, error=0.0)]
        findings += (self.finding(number, index, outputs) for index in range(len(self._tolerances)))
        if wrong := [each for each in findings if each.grade is Grade.WRONG]:
            worst = max(wrong, key=lambda each: each.relative.largest)
        else:
            worst = max(findings, key=lambda each: (each.grade, each.error or 0.0))
            relative = worst.relative._replace(largest=max(each.relative.largest for each in findings))
            worst = worst._replace(error=max(each.error or 0.0 for each in findings), relative=relative)
        return worst._replace(text=f"output {worst.name!r} {worst.text}")

    def is_close(self, number: int, index: int, actual: Sequence[Any]) -> bool:
        """Whether a tensor differs too little to hide a fault. This measures no noise."""
        gap = difference(self._noise.trials[number].expected[index], actual[index])
        return _is_slight(gap, self._tolerances[index][1])

    def _grade(self, gap: Difference, tolerance: float, number: int, index: int) -> Grade:
        if gap.relative.largest <= tolerance:
            return Grade.SAME
        if self._hurried and _is_slight(gap, tolerance):
            return Grade.WITHIN_NOISE
        while not _explains(self._noise.levels(number, index), gap, tolerance):
            if not self._noise.measure_more(number):
                return Grade.WRONG
        return Grade.WITHIN_NOISE if _is_slight(gap, tolerance) else Grade.UNCLEAR


def _is_all_nan(output: Any) -> bool:
    return bool(getattr(output, "size", 0)) and not has_content(output)


def _is_slight(gap: Difference, tolerance: float) -> bool:
    limits = (max(level, count * tolerance) for level, count in zip(_SLIGHT, _SLIGHT_TOLERANCES))
    is_small = gap.absolute <= _NEGLIGIBLE or all(own <= limit for own, limit in zip(gap.relative, limits))
    return gap.is_rounding and is_small


def _explains(noise: Levels, gap: Difference, tolerance: float) -> bool:
    if noise.average > _ALL_NOISE and gap.is_rounding:
        return True
    return all(own <= max(tolerance, NOISE_MARGIN * level) for own, level in zip(gap.relative, noise))

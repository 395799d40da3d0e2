"""Decide whether a difference is rounding, the original's own noise, or a fault."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from symdims._inference.result import Inference
from symdims._verify.comparing import Difference, Levels, difference, tolerance_for
from symdims._verify.copies import Copies
from symdims._verify.noise import disturbed_rounds
from symdims._verify.runtime import OutOfTime, Runtime
from symdims._verify.trials import Trial

NOISE_MARGIN = 3
_MAX_NOISE = 0.25  # An output that moves by more than this on average cannot tell a fault from rounding.
_NEGLIGIBLE = 1e-6  # Except in absolute terms: a saturated sigmoid is all rounding, and still right.
# Three times the noise of a quantized model can hide a lost mask, so a large difference has to stay closer to it.
_COARSE, _COARSE_MARGIN = 0.01, 1.25


class Grade(IntEnum):
    SAME = 0
    WITHIN_NOISE = 1
    UNSTABLE = 2
    WRONG = 3


class Finding(NamedTuple):
    grade: Grade
    text: str = ""
    error: float | None = None
    relative: float = 0.0


class Judge:
    def __init__(self, shapes: Inference, original: Copies, runtime: Runtime, trials: Sequence[Trial]) -> None:
        self._outputs, self._trials = shapes.model.graph.outputs, trials
        self._tolerance = tolerance_for(shapes)
        self._rounds = disturbed_rounds(shapes, original, runtime, [trial.feed for trial in trials])
        self._noise = [[Levels()] * len(self._outputs) for _ in trials]  # By trial and output, as measured so far.

    def finding(self, number: int, outputs: Sequence[Any]) -> Finding:
        """About the worst of `outputs` in one trial. It may load another model into the runtime."""
        findings = [Finding(Grade.SAME, error=0.0)]
        for index, value in enumerate(self._outputs):
            gap = difference(self._trials[number].expected[index], outputs[index])
            error = gap.absolute if gap.is_rounding else None
            grade = self._grade(gap, number, index)
            findings.append(Finding(grade, f"output {value.name!r} {gap.text}", error, gap.relative.largest))
        worst = max(findings, key=lambda each: (each.grade, each.relative))
        return worst if worst.grade is Grade.WRONG else worst._replace(error=max(f.error or 0.0 for f in findings))

    def _grade(self, gap: Difference, number: int, index: int) -> Grade:
        tolerance = self._tolerance if gap.is_rounding else 0.0
        if gap.relative.largest <= tolerance:
            return Grade.SAME
        noise = self._noise[number]
        while any(own > max(tolerance, NOISE_MARGIN * level) for own, level in zip(gap.relative, noise[index])):
            if not self._measure_more_noise():
                return Grade.WRONG
        if gap.is_rounding and gap.absolute <= _NEGLIGIBLE:
            return Grade.WITHIN_NOISE
        while gap.relative.average > max(_COARSE, _COARSE_MARGIN * noise[index].average):
            if not self._measure_more_noise():
                return Grade.UNSTABLE
        return Grade.WITHIN_NOISE if max(noise[index].average, gap.relative.average) <= _MAX_NOISE else Grade.UNSTABLE

    def _measure_more_noise(self) -> bool:
        try:
            runs = next(self._rounds, None)
        except OutOfTime:  # A difference that nothing has excused must not pass as merely unverified.
            return False
        for noise, trial, run in zip(self._noise, self._trials, runs or ()):
            if isinstance(run, list):
                for index, gap in enumerate(map(difference, trial.expected, run)):
                    noise[index] = Levels(*map(max, noise[index], gap.relative))
        return runs is not None

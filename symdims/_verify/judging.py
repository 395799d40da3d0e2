"""Decide whether a difference is rounding, the original's own noise, or a fault."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple

from symdims._verify.comparing import Difference, difference, tolerance_for
from symdims._verify.copies import Copies
from symdims._verify.noise import disturbed_outputs
from symdims._verify.runtime import Runtime
from symdims._verify.trials import Trial
from symdims.inference.shapes import Shapes

NOISE_MARGIN = 3
_MAX_NOISE = 0.25  # An output that moves by more than this, relatively, cannot tell a fault from rounding.


class Grade(IntEnum):
    SAME = 0
    UNSTABLE = 1
    WRONG = 2


class Finding(NamedTuple):
    grade: Grade
    text: str = ""
    error: float | None = None
    relative: float = 0.0


class Judge:
    def __init__(self, shapes: Shapes, original: Copies, runtime: Runtime, trials: Sequence[Trial]) -> None:
        self._shapes, self._original, self._runtime, self._trials = shapes, original, runtime, trials
        self._tolerance = tolerance_for(shapes)

    def finding(self, number: int, outputs: Sequence[Any]) -> Finding:
        """About the worst of `outputs` in one trial. It may load another model into the runtime."""
        findings = [Finding(Grade.SAME, error=0.0)]
        for index, value in enumerate(self._shapes.model.graph.outputs):
            gap = difference(self._trials[number].expected[index], outputs[index])
            error = gap.absolute if gap.is_rounding else None
            grade = self._grade(gap, number, index)
            findings.append(Finding(grade, f"output {value.name!r} {gap.text}", error, gap.relative))
        return max(findings, key=lambda each: (each.grade, each.error or 0.0))

    def _grade(self, gap: Difference, number: int, index: int) -> Grade:
        if gap.is_rounding and gap.relative <= self._tolerance:
            return Grade.SAME
        noise = self._noise[number][index]
        if gap.relative > NOISE_MARGIN * noise:
            return Grade.WRONG
        return Grade.SAME if max(noise, gap.relative) <= _MAX_NOISE else Grade.UNSTABLE

    @cached_property
    def _noise(self) -> list[list[float]]:
        """By trial and output. It is measured only when the tolerance is not enough."""
        feeds = [trial.feed for trial in self._trials]
        disturbed = disturbed_outputs(self._shapes, self._original, self._runtime, feeds)
        return [
            [
                max((difference(expected, run[index]).relative for run in runs), default=0.0)
                for index, expected in enumerate(trial.expected)
            ]
            for trial, runs in zip(self._trials, disturbed)
        ]

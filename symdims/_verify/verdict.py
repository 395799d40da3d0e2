"""Run the rewritten model on the trials, and reach a verdict."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from symdims._verify.blame import advice
from symdims._verify.claims import Claims
from symdims._verify.comparing import Levels
from symdims._verify.inputs.budget import Budget
from symdims._verify.inputs.memory import Memory
from symdims._verify.inputs.trials import Trial
from symdims._verify.inside import Inside, Survey
from symdims._verify.judging import NOISE_MARGIN, Finding, Grade, Judge
from symdims._verify.noise import Noise
from symdims._verify.pair import Pair
from symdims._verify.result import Gaps, Unverifiable, Verification, at_sizes
from symdims._verify.runtime import Failed
from symdims._verify.shared import QUANTIZERS
from symdims._verify.wording import Outcome, agreement, silent_outputs

_RUNS_INSIDE = 4  # What a look at the shared tensors costs, in runs of the original.


class Comparison:
    def __init__(self, pair: Pair, trials: Sequence[Trial], memory: Memory, budget: Budget | None, gaps: Gaps) -> None:
        """There is no `budget` for a user's inputs."""
        self._pair, self._trials, self._memory, self._budget, self._gaps = pair, trials, memory, budget, gaps
        self._feeds = [trial.feed for trial in trials]
        self._outputs = pair.shapes.model.graph.outputs
        self._judge = Judge(pair.tolerances(self._outputs), Noise(pair, trials))

    @cached_property
    def _inside(self) -> Inside:
        return Inside(self._pair)

    def verdict(self, claims: Claims) -> Verification:
        findings = []
        for trial, finding in zip(self._trials, self._as_written(claims)):
            if finding.grade is Grade.WRONG:
                return _mismatch(trial, finding, self._origin(trial) if finding.name else "")
            findings.append(finding._replace(grade=Grade.UNCLEAR) if self._may_be_steps(finding) else finding)
        for trial, finding in zip(self._trials, self._with_default_options()):
            if finding.grade is Grade.WRONG:
                return _mismatch(trial, finding)
        surveys = self._look_inside(findings)
        for number, survey in surveys.items():
            if (fault := survey.fault) is not None:
                text = f"the outputs cannot tell, but {fault.text}"
                return _mismatch(self._trials[number], fault._replace(text=text))
        outcomes = [Outcome(*each, surveys.get(number)) for number, each in enumerate(zip(self._trials, findings))]
        return agreement(self._pair, outcomes, self._gaps, lambda output: self._inside.amplifiers(output))

    def _may_be_steps(self, finding: Finding) -> bool:
        """However small, quantization steps are to be shown for what they are."""
        return finding.grade is Grade.WITHIN_NOISE and not QUANTIZERS.isdisjoint(self._inside.amplifiers(finding.name))

    def _as_written(self, claims: Claims) -> Iterator[Finding]:
        rewritten, runtime = self._pair.rewritten, self._pair.runtime
        path, probe = rewritten.probed()
        runs = probed = runtime.run_all(path, self._feeds)
        # ONNX Runtime computes a chain of float16 nodes in float32, but rounds wherever a probe reads it.
        if self._pair.has_float16:
            runs = runtime.run_all(rewritten.bare, self._feeds)
        for number, (run, report) in enumerate(zip(runs, probed)):
            finding = self._finding(number, report if isinstance(report, Failed) else run)
            if finding.grade is not Grade.WRONG and isinstance(report, list):
                if false := claims.first_false(self._feeds[number], probe.read(report[-1])):
                    finding = Finding(Grade.WRONG, false)
            yield finding

    def _with_default_options(self) -> list[Finding]:
        """ONNX Runtime now trusts the declared shapes and rewrites the graph. What it does to both is excused."""
        runtime = self._pair.runtime
        runs = runtime.run_all(self._pair.rewritten.whole, self._feeds, default_options=True, persist=True)
        findings = [self._finding(number, run) for number, run in enumerate(runs)]
        if all(finding.grade is not Grade.WRONG for finding in findings):
            return findings
        runs = runtime.run_all(self._pair.original.whole, self._feeds, default_options=True, persist=True)
        return [
            finding._replace(text=f"with ONNX Runtime's default options, {finding.text}")
            if finding.grade is Grade.WRONG
            and finding.relative.largest > NOISE_MARGIN * self._finding(number, run).relative.largest
            else Finding(Grade.SAME)
            for number, (finding, run) in enumerate(zip(findings, runs))
        ]

    def _finding(self, number: int, run: list[Any] | Failed) -> Finding:
        if isinstance(run, Failed):
            if any(sign in str(run) for sign in ("only *guarantees* support", "Unsupported model IR version")):
                raise Unverifiable("the installed ONNX Runtime is too old for the opset of the rewritten model")
            text = f"the rewritten model {run}{advice([str(run)], self._pair.shapes.model)}"
            return Finding(Grade.WRONG, text, None, Levels(largest=math.inf))
        finding = self._judge.worst(number, run)
        if finding.grade is Grade.WRONG and (drawn := self._pair.original.random):
            for name, op_type in self._pair.rewritten.random.items():
                if name not in drawn:
                    raise Unverifiable(f"the random op {op_type} {name!r} has no counterpart to share a seed with")
        return finding

    def _origin(self, trial: Trial) -> str:
        """Where a wrong output begins to be wrong, if that can be found."""
        try:
            (survey,) = self._inside.surveys([trial]) if self._fits_inside(trial) else [None]
        except Unverifiable:  # The mismatch stands.
            return ""
        return f"; {survey.fault.text}" if survey and survey.fault else ""

    def _fits_inside(self, trial: Trial) -> bool:
        return self._memory.objection(trial.sizes, kept=self._inside.held) is None

    def _look_inside(self, findings: Sequence[Finding]) -> dict[int, Survey]:
        """At the trials whose outputs cannot tell. The first is looked at whatever the time."""
        numbers = [number for number, finding in enumerate(findings) if finding.grade is Grade.UNCLEAR]
        if not numbers and any(silent_outputs(self._outputs, self._trials)):
            numbers = [0]
        chosen: list[int] = []
        seconds = math.inf if self._budget is None else self._budget.remaining
        for number in numbers:
            trial = self._trials[number]
            if not self._fits_inside(trial):
                self._gaps.for_memory.append(trial.label or trial.sizes)
            elif chosen and _RUNS_INSIDE * trial.seconds > seconds:
                self._gaps.for_time.append(trial.label or trial.sizes)
            else:
                chosen.append(number)
                seconds -= _RUNS_INSIDE * trial.seconds
        if hurried := bool(chosen) and seconds < 0:
            self._gaps.for_time.append("telling inner differences below 0.1% from noise")
        surveys = self._inside.surveys([self._trials[number] for number in chosen], hurried=hurried) if chosen else []
        return {number: survey or Survey([findings[number].name]) for number, survey in zip(chosen, surveys)}


def _mismatch(trial: Trial, finding: Finding, origin: str = "") -> Verification:
    where = at_sizes(trial.sizes) + (f" with {trial.label}" if trial.label else "")
    return Verification("mismatch", f"{where}, {finding.text}{origin}", (trial.sizes,), finding.error)

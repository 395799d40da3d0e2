"""Run the rewritten model on the trials, reach a verdict, and word it."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from symdims._graph.walks import all_nodes
from symdims._verify.comparison.declared_dims import DeclaredDims
from symdims._verify.comparison.differences import ErrorLevels, has_content, uniform_value
from symdims._verify.comparison.intermediates import QUANTIZERS, SharedTensors, Survey, blame
from symdims._verify.comparison.judging import NOISE_MARGIN, Finding, Grade, Judge, Noise
from symdims._verify.comparison.pair import ModelPair
from symdims._verify.inputs.budget import Budget, Memory
from symdims._verify.inputs.coverage import TOO_SMALL, about, never_run, only_reaching, unexercised
from symdims._verify.inputs.feeds import UNKNOWN
from symdims._verify.inputs.input_space import InputSpace
from symdims._verify.inputs.trials import Trial
from symdims._verify.result import Gaps, Unverifiable, Verification, at_sizes, up_to_sizes
from symdims._verify.runtime import Failed

_EMPTY = "empty or NaN"
_MANY = 8  # Fewer elements may be equal by chance.
_RUNS_INSIDE = 4  # What a look at the shared tensors costs, in runs of the original.
_TOO_NEW = re.compile(r"only \*guarantees\* support|Unsupported model IR version")
_NO_KERNEL = re.compile(r"(?:Could not find an implementation|Failed to find kernel) for (\w+)\(\d+\)")


class TrialResult(NamedTuple):
    """This is the worst output of a trial and, if that cannot tell, what the shared tensors showed."""

    trial: Trial
    finding: Finding
    survey: Survey | None = None

    @property
    def is_noisy(self) -> bool:
        return self.finding.grade is Grade.UNCLEAR and self.survey is not None and bool(self.survey.noisy)

    @property
    def agrees(self) -> bool:
        if not self.trial.has_reference:
            return False
        return self.finding.grade < Grade.UNCLEAR or (self.survey is not None and not self.survey.noisy)


class Comparison:
    """Holds the rewritten model against the expected outputs of the trials, wherever these came from."""

    def __init__(
        self,
        pair: ModelPair,
        trials: Sequence[Trial],
        space: InputSpace,
        memory: Memory,
        budget: Budget | None,
        gaps: Gaps,
    ) -> None:
        """There is no `budget` for a user's inputs."""
        self._pair = pair
        self._trials = trials
        self._space = space
        self._memory = memory
        self._budget = budget
        self._gaps = gaps
        self._feeds = [trial.feed for trial in trials]
        self._judge = Judge(pair, pair.shapes.model.graph.outputs, Noise(pair, trials))
        self._declared = DeclaredDims(pair.original.model, pair.rewritten)
        self._reports: list[Any] = []  # These hold the real shapes of each trial, and so show which bodies ran.

    @cached_property
    def _shared(self) -> SharedTensors:
        return SharedTensors(self._pair)

    def verdict(self) -> Verification:
        findings = []
        false_dims = []
        for trial, (finding, false_dim) in zip(self._trials, self._as_written()):
            if finding.grade is Grade.WRONG:
                return _mismatch(trial, finding, self._origin(trial, finding))
            if self._may_be_steps(trial, finding):
                finding = finding._replace(grade=Grade.UNCLEAR)
            findings.append(finding)
            if false_dim:
                false_dims.append(_mismatch(trial, Finding(Grade.WRONG, false_dim)))
        if false_dims:
            return self._with_state_of_outputs(false_dims[0], findings)
        for trial, finding in self._wrong_with_default_options():
            return _mismatch(trial, finding._replace(text=f"with ONNX Runtime's default options, {finding.text}"))
        surveys = self._look_inside(findings)
        results = []
        for number, (trial, finding) in enumerate(zip(self._trials, findings)):
            survey = surveys.get(number)
            if survey and survey.fault:
                return _mismatch(trial, survey.fault._replace(text=f"the outputs cannot tell, but {survey.fault.text}"))
            results.append(TrialResult(trial, finding, survey))
        return self._without_mismatch(results)

    def _with_state_of_outputs(self, mismatch: Verification, findings: Sequence[Finding]) -> Verification:
        """A false declaration is a fault, but it helps to know that the nodes compute the right thing."""
        if not all(TrialResult(*each).agrees for each in zip(self._trials, findings)):
            return mismatch
        message = f"the outputs match with ONNX Runtime's optimizations off, but {mismatch.message}"
        return dataclasses.replace(mismatch, message=message)

    def _as_written(self) -> Iterator[tuple[Finding, str | None]]:
        """Grade the outputs, and find a false declared dim, with ONNX Runtime's optimizations off."""
        pair, declared = self._pair, self._declared
        runs = probed_runs = pair.runtime.run_all(declared.path, self._feeds)
        # ONNX Runtime computes a chain of float16 nodes in float32, but rounds wherever a probe reads it.
        if pair.has_float16:
            runs = pair.runtime.run_all(pair.rewritten.bare, self._feeds)
        for number, (run, probed) in enumerate(zip(runs, probed_runs)):
            if isinstance(probed, Failed):
                yield self._finding(number, probed), None
            else:
                self._reports.append(probed[-1])
                yield self._finding(number, run), declared.first_false(self._feeds[number], probed[-1])

    def _wrong_with_default_options(self) -> Iterator[tuple[Trial, Finding]]:
        """ONNX Runtime now trusts the declared shapes and rewrites the graph. What it does to both is excused."""
        pair = self._pair
        runs = pair.runtime.run_all(pair.rewritten.whole, self._feeds, default_options=True, persist=True)
        findings = [self._finding(number, run) for number, run in enumerate(runs)]
        if all(finding.grade is not Grade.WRONG for finding in findings):
            return
        runs = pair.expected_runs(pair.original.whole, self._feeds, default_options=True, persist=True)
        for number, (trial, finding, run) in enumerate(zip(self._trials, findings, runs)):
            if finding.grade is not Grade.WRONG:
                continue
            excused = 0.0
            if not trial.has_given_outputs or isinstance(run, list):
                excused = NOISE_MARGIN * self._finding(number, run).relative.largest
            if finding.relative.largest > excused:
                yield trial, finding

    def _finding(self, number: int, run: list[Any] | Failed) -> Finding:
        if isinstance(run, Failed):
            self._excuse_old_runtime(str(run))
            text = f"the rewritten model {run}{blame(str(run), self._pair.original.model)}"
            return Finding(Grade.WRONG, text, None, ErrorLevels(largest=math.inf))
        finding = self._judge.worst(number, run)
        seeded = self._pair.original.random
        if finding.grade is Grade.WRONG and seeded:
            for name, op_type in self._pair.rewritten.random.items():
                if name not in seeded:
                    raise Unverifiable(f"the random op {op_type} {name!r} has no counterpart to share a seed with")
        return finding

    def _excuse_old_runtime(self, failure: str) -> None:
        """End the check if the rewritten model fails only because the installed runtime lacks its opset."""
        if _TOO_NEW.search(failure):
            raise Unverifiable("the installed ONNX Runtime is too old for the opset of the rewritten model")
        original = self._pair.original.model
        opset = self._pair.rewritten.model.opset_imports.get("")
        missing = _NO_KERNEL.search(failure)
        if missing and opset != original.opset_imports.get(""):
            # An operator that a rewrite has brought in is that rewrite's fault at any opset.
            is_old_operator = any(node.op_type == missing[1] for node in all_nodes(original.graph))
            if is_old_operator or not blame(failure, original):
                raise Unverifiable(f"the installed ONNX Runtime has no kernel for {missing[1]} at opset {opset}")

    def _may_be_steps(self, trial: Trial, finding: Finding) -> bool:
        """However small, quantization steps are to be shown for what they are."""
        if finding.grade is not Grade.WITHIN_NOISE or not self._has_inner_reference(trial):
            return False
        return not QUANTIZERS.isdisjoint(self._shared.amplifiers(finding.name))

    def _has_inner_reference(self, trial: Trial) -> bool:
        return not trial.has_given_outputs and self._pair.original_takes(trial.feed)

    def _origin(self, trial: Trial, finding: Finding) -> str:
        """Say where a wrong output begins to be wrong, if that can be found."""
        if not finding.name or not self._has_inner_reference(trial):
            return ""
        if self._memory.objection(trial.sizes, kept=self._shared.held):
            return ""
        try:
            (survey,) = self._shared.surveys([trial])
        except (Unverifiable, OSError):  # The mismatch stands.
            return ""
        return f"; {survey.fault.text}" if survey and survey.fault else ""

    def _look_inside(self, findings: Sequence[Finding]) -> dict[int, Survey]:
        """Survey the trials whose outputs cannot tell. The first is surveyed whatever the time."""
        possible = [number for number, trial in enumerate(self._trials) if self._has_inner_reference(trial)]
        numbers = [number for number in possible if findings[number].grade is Grade.UNCLEAR]
        if not numbers and self._silent_outputs(self._trials):
            numbers = possible[:1]
        chosen: list[int] = []
        seconds = math.inf if self._budget is None else self._budget.remaining
        for number in numbers:
            trial = self._trials[number]
            if self._memory.objection(trial.sizes, kept=self._shared.held):
                self._gaps.for_memory.append(trial.label or trial.sizes)
            elif chosen and _RUNS_INSIDE * trial.seconds > seconds:
                self._gaps.for_time.append(trial.label or trial.sizes)
            else:
                chosen.append(number)
                seconds -= _RUNS_INSIDE * trial.seconds
        if not chosen:
            return {}
        if seconds < 0:
            self._gaps.for_time.append("telling inner differences below 0.1% from noise")
        surveys = self._shared.surveys([self._trials[number] for number in chosen], hurried=seconds < 0)
        return {number: survey or Survey([findings[number].name]) for number, survey in zip(chosen, surveys)}

    def _silent_outputs(self, trials: Sequence[Trial]) -> dict[str, str]:
        """Return the outputs that show nothing, each with what it always was."""
        silent = {}
        for index, name in enumerate(self._pair.transforms.outputs):
            known = [trial.expected[index] for trial in trials if not trial.is_degenerate]
            known = [tensor for tensor in known if tensor is not UNKNOWN]
            numbers = {uniform_value(tensor) for tensor in known if has_content(tensor)}
            if known and not numbers:
                silent[name] = _EMPTY
            elif numbers == {0} or (len(numbers) == 1 and None not in numbers and sum(map(np.size, known)) >= _MANY):
                silent[name] = f"{numbers.pop():g}"
        return silent

    def _without_mismatch(self, results: Sequence[TrialResult]) -> Verification:
        """Give the verdict where no run was wrong. It is "verified" only if a fault would have shown."""
        agreed = [result for result in results if result.agrees]
        sizes = tuple({tuple(result.trial.sizes.items()): result.trial.sizes for result in agreed}.values())
        error = max((result.finding.error or 0.0 for result in agreed), default=None)
        details = (*self._details(results), *self._gaps.remarks())
        doubt = next(filter(None, self._doubts(results)), None)
        if doubt:
            return Verification("not verified", doubt, sizes, error, details)
        message = f"outputs match {up_to_sizes(sizes)}; largest error {error:.2g}"
        amplified = _most_amplified(agreed)
        if amplified:
            is_quantized = not QUANTIZERS.isdisjoint(self._shared.amplifiers(amplified.finding.name))
            message += ", from quantization steps" if is_quantized else ", from amplified rounding"
        return Verification("verified", message, sizes, error, details)

    def _doubts(self, results: Sequence[TrialResult]) -> Iterator[str | None]:
        """Yield the reasons why a fault may not have shown, the gravest first."""
        agreed = [result.trial for result in results if result.agrees]
        noisy = [result for result in results if result.is_noisy]
        unclear = noisy or [result for result in results if result.finding.grade is Grade.UNCLEAR and not result.agrees]
        needed = max(sum(result.trial.is_ordinary for result in noisy), 1)
        is_enough = sum(trial.is_ordinary for trial in agreed) >= needed
        if unclear and not is_enough:
            yield f"{unclear[0].finding.text}, and rounding alone changes the original too much to tell why"

        complete = [trial.feed for trial in agreed if trial.has_full_reference]
        for _, doubt in self._pair.unconfirmed(complete):
            yield doubt

        if not is_enough:
            yield "there was no ordinary input on which the outputs could be compared"
        silent = self._silent_outputs(agreed)
        empty = [name for name, state in silent.items() if state == _EMPTY]
        if empty == self._pair.transforms.outputs:
            yield "the original's outputs are empty or NaN on every input that was tried"
        old, new = self._pair.shapes, self._pair.rewritten_shapes
        if new is None:
            return
        names = unexercised(self._space, new, agreed)
        yield about(names, TOO_SMALL)
        for outputs, surveyed in ((empty, False), (list(silent), True)):
            if outputs:
                cause = f"{outputs[0]!r} was always {silent[outputs[0]]}"
                names = only_reaching(old, new, outputs, surveyed=surveyed)
                yield about(names, f"went unchecked, since {cause}, so give realistic inputs")
        reports = [report for report, result in zip(self._reports, results) if result.agrees]
        bodies = self._declared.bodies_not_run(reports)
        if bodies:
            yield about(never_run(old, new, bodies), "never ran, so give inputs that take that branch or loop")

    def _details(self, results: Sequence[TrialResult]) -> Iterator[str]:
        agreed = [result for result in results if result.agrees]
        yield f"{len(agreed)} of {sum(result.trial.has_reference for result in results)} runs agree"
        amplified = _most_amplified(agreed)
        if amplified and amplified.survey:
            operators = ", ".join(self._shared.amplifiers(amplified.finding.name)) or "its layers"
            yield f"{amplified.finding.text}, which is the original's own rounding noise, amplified by {operators}"
            yield f"apart from that, {amplified.survey.coverage}"
        elif any(result.finding.grade is Grade.WITHIN_NOISE for result in agreed):
            yield "the largest error is within the original's own rounding noise"
        for result in results:
            trial, survey = result.trial, result.survey
            if survey and survey.noisy:
                text = f"rounding alone changes the run {at_sizes(trial.sizes)} too much"
                yield f"{text}; the noise begins at {survey.noisy[0]!r}"
            elif not trial.has_reference:
                yield f"{at_sizes(trial.sizes)}, the rewritten model runs and its declared dims are true"
            elif not trial.has_full_reference:
                yield f"{at_sizes(trial.sizes)}, only some of the expected outputs were given"
        for name, state in self._silent_outputs([result.trial for result in agreed]).items():
            yield f"output {name!r} was always {state}"
        if self._pair.original.random:
            yield "random ops were given equal seeds"


def _most_amplified(agreed: Sequence[TrialResult]) -> TrialResult | None:
    amplified = [result for result in agreed if result.finding.grade is Grade.UNCLEAR]
    return max(amplified, key=lambda result: result.finding.error or 0.0, default=None)


def _mismatch(trial: Trial, finding: Finding, origin: str = "") -> Verification:
    where = at_sizes(trial.sizes)
    if trial.label:
        where += f" with {trial.label}"
    return Verification("mismatch", f"{where}, {finding.text}{origin}", (trial.sizes,), finding.error)

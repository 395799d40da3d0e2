"""Run the rewritten model on the trials, and reach a verdict."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from symdims._inference.result import Inference
from symdims._verify.claims import Claims
from symdims._verify.comparing import has_content, is_zero
from symdims._verify.copies import Copies
from symdims._verify.judging import NOISE_MARGIN, Finding, Grade, Judge
from symdims._verify.result import Unverifiable, Verification, at_sizes
from symdims._verify.runtime import Failed, Runtime
from symdims._verify.trials import Trial


class Comparison:
    def __init__(
        self, shapes: Inference, original: Copies, rewritten: Copies, runtime: Runtime, trials: Sequence[Trial]
    ) -> None:
        self._original, self._rewritten = original, rewritten
        self._runtime, self._trials = runtime, trials
        self._feeds = [trial.feed for trial in trials]
        self._judge = Judge(shapes, original, runtime, trials)
        self._outputs = [value.name for value in shapes.model.graph.outputs]

    def verdict(self, claims: Claims) -> Verification:
        findings = self._as_written(claims)
        mismatch = self._mismatch(findings)
        if mismatch is None:
            mismatch = self._mismatch(self._with_default_options())
        return self._agreement(findings) if mismatch is None else mismatch

    def _as_written(self, claims: Claims) -> list[Finding]:
        path, probe = self._rewritten.probed()
        findings = []
        for number, run in enumerate(self._runtime.run_all(path, self._feeds)):
            finding = self._finding(number, run)
            if finding.grade is not Grade.WRONG and isinstance(run, list):
                if false := claims.first_false(self._feeds[number], probe.read(run[-1])):
                    finding = Finding(Grade.WRONG, false)
            findings.append(finding)
        return findings

    def _with_default_options(self) -> list[Finding]:
        """ONNX Runtime now trusts the declared shapes and rewrites the graph. What it does to both is excused."""
        findings = self._default_findings(self._rewritten)
        if all(finding.grade is not Grade.WRONG for finding in findings):
            return findings
        return [
            Finding(Grade.SAME)
            if own.relative * NOISE_MARGIN >= finding.relative
            else finding._replace(text=f"with ONNX Runtime's default options, {finding.text}")
            for finding, own in zip(findings, self._default_findings(self._original))
        ]

    def _default_findings(self, copies: Copies) -> list[Finding]:
        runs = self._runtime.run_all(copies.whole, self._feeds, default_options=True)
        return [self._finding(number, run) for number, run in enumerate(runs)]

    def _finding(self, number: int, run: list[Any] | Failed) -> Finding:
        if isinstance(run, Failed):
            return Finding(Grade.WRONG, f"the rewritten model {run}", relative=math.inf)
        finding = self._judge.finding(number, run)
        if finding.grade is Grade.WRONG and self._original.random:
            for name, op_type in self._rewritten.random.items():
                if name not in self._original.random:
                    raise Unverifiable(f"the random op {op_type} {name!r} has no counterpart to share a seed with")
        return finding

    def _mismatch(self, findings: Sequence[Finding]) -> Verification | None:
        for trial, finding in zip(self._trials, findings):
            if finding.grade is Grade.WRONG:
                return Verification(
                    "mismatch", f"{at_sizes(trial.sizes)}, {finding.text}", (trial.sizes,), finding.error
                )
        return None

    def _agreement(self, findings: Sequence[Finding]) -> Verification:
        agreed = [(trial, finding) for trial, finding in zip(self._trials, findings) if finding.grade < Grade.UNSTABLE]
        if 2 * len(agreed) < len(findings):
            text = next(finding.text for finding in findings if finding.grade is Grade.UNSTABLE)
            raise Unverifiable(f"{text}, and rounding alone changes the original too much to tell why")
        columns = dict(zip(self._outputs, zip(*(trial.expected for trial, _ in agreed))))
        blank = [name for name, results in columns.items() if not any(map(has_content, results))]
        if len(blank) == len(columns):
            raise Unverifiable("the original's outputs are empty or NaN on every input that was tried")
        sizes = tuple({tuple(trial.sizes.items()): trial.sizes for trial, _ in agreed}.values())
        error = max(finding.error or 0.0 for _, finding in agreed)
        parts = [f"outputs match {at_sizes(*sizes)}", f"largest error {error:.2g}"]
        if any(finding.grade is Grade.WITHIN_NOISE for _, finding in agreed):
            parts[-1] += ", within the original's own rounding noise"
        if self._original.random:
            parts.append("random ops were given equal seeds")
        if blank:
            parts.append(f"output {blank[0]!r} was always empty or NaN")
        elif zero := [name for name, results in columns.items() if all(map(is_zero, results))]:
            parts.append(f"output {zero[0]!r} was always 0")
        if unstable := len(findings) - len(agreed):
            parts.append(f"{unstable} of {len(findings)} runs are left out, as rounding alone changes them too much")
        return Verification("verified", "; ".join(parts), sizes, error)

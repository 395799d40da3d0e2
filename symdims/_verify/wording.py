"""Say what a comparison without a mismatch has covered, and whether that is enough."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

from symdims._verify.comparing import has_content, is_zero
from symdims._verify.inputs.trials import Trial
from symdims._verify.inside import Survey
from symdims._verify.judging import Finding, Grade
from symdims._verify.pair import Pair
from symdims._verify.result import Gaps, Unverifiable, Verification, at_sizes
from symdims._verify.shared import QUANTIZERS


class Outcome(NamedTuple):
    """Of one trial: its worst output and, if that cannot tell, what the shared tensors showed."""

    trial: Trial
    finding: Finding
    survey: Survey | None = None

    @property
    def is_clear(self) -> bool:
        return self.finding.grade < Grade.UNCLEAR

    @property
    def is_noisy(self) -> bool:
        return not self.is_clear and self.survey is not None and bool(self.survey.noisy)

    @property
    def agrees(self) -> bool:
        return self.is_clear or (self.survey is not None and not self.survey.noisy)


def agreement(
    pair: Pair, outcomes: Sequence[Outcome], gaps: Gaps, amplifiers: Callable[[str], list[str]]
) -> Verification:
    """It is verified if a fault would have shown in at least half of the ordinary runs."""
    agreed = [each for each in outcomes if each.agrees]
    noisy = [each for each in outcomes if each.is_noisy]
    if sum(each.trial.is_ordinary for each in agreed) < max(sum(each.trial.is_ordinary for each in noisy), 1):
        first = noisy[0] if noisy else next(each for each in outcomes if not each.agrees)
        raise Unverifiable("; ".join([*_too_noisy(first), *gaps.remarks()]))
    outputs = pair.shapes.model.graph.outputs
    blank, zero = silent_outputs(outputs, [each.trial for each in agreed])
    if len(blank) == len(outputs):
        raise Unverifiable("the original's outputs are empty or NaN on every input that was tried")
    sizes = tuple({tuple(each.trial.sizes.items()): each.trial.sizes for each in agreed}.values())
    error = max(each.finding.error or 0.0 for each in agreed)
    if amplified := [each for each in agreed if not each.is_clear]:
        _, finding, survey = max(amplified, key=lambda each: each.finding.error or 0.0)
        assert survey is not None
        parts = [_amplified(finding, amplifiers(finding.name))]
        parts.append(f"apart from that, {survey.coverage} {at_sizes(*sizes)}")
    else:
        parts = [f"outputs match {at_sizes(*sizes)}", f"largest error {error:.2g}"]
        if any(each.finding.grade is Grade.WITHIN_NOISE for each in agreed):
            parts[-1] += ", within the original's own rounding noise"
    if pair.original.random:
        parts.append("random ops were given equal seeds")
    if blank or zero:
        parts.append(f"output {(blank or zero)[0]!r} was always {'empty or NaN' if blank else '0'}")
    if noisy:
        parts.append(f"{len(noisy)} of {len(outcomes)} runs are left out, as rounding alone changes them too much")
    return Verification("verified", "; ".join([*parts, *gaps.remarks()]), sizes, error)


def silent_outputs(outputs: Sequence[ir.Value], trials: Sequence[Trial]) -> tuple[list[str | None], list[str | None]]:
    """The outputs that are always empty or NaN, and those that are always 0."""
    columns = list(zip(outputs, zip(*(trial.expected for trial in trials if not trial.is_degenerate))))
    blank = [value.name for value, results in columns if not any(map(has_content, results))]
    telling = ((value, list(filter(has_content, results))) for value, results in columns)
    return blank, [value.name for value, results in telling if results and all(map(is_zero, results))]


def _amplified(finding: Finding, amplifiers: Sequence[str]) -> str:
    size = finding.text + (f" ({share:.2%} on average)" if (share := finding.relative.average) < math.inf else "")
    if quantizers := [op_type for op_type in amplifiers if op_type in QUANTIZERS]:
        return f"{size}, by quantization steps: {' or '.join(quantizers)} turns a last bit into a whole step"
    return f"{size}, which is the original's own rounding noise, amplified by {', '.join(amplifiers) or 'its layers'}"


def _too_noisy(outcome: Outcome) -> Iterator[str]:
    yield f"{outcome.finding.text}, and rounding alone changes the original too much to tell why"
    if (survey := outcome.survey) is not None and survey.coverage:
        yield f"{survey.coverage}, up to where the noise begins at {survey.noisy[0]!r}"

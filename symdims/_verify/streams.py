"""Compare a step model, on several ways of cutting each input, with the original on the whole."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from symdims._algebra.expr import Expr
from symdims._sizes.inner_lengths import InnerLength
from symdims._verify.comparison.differences import has_content, uniform_value
from symdims._verify.comparison.judging import Finding, Grade, Judge, Noise
from symdims._verify.comparison.pair import ModelPair
from symdims._verify.copies import Copies
from symdims._verify.inputs.budget import Budget
from symdims._verify.inputs.coverage import TOO_SMALL, about, unexercised_in_original
from symdims._verify.inputs.feeds import Feed
from symdims._verify.inputs.input_space import InputSpace
from symdims._verify.inputs.trials import Trial
from symdims._verify.pieces import StreamedModels
from symdims._verify.result import Gaps, Verification, at_sizes, up_to_sizes
from symdims._verify.runtime import Failed, Runtime

_UNEVEN_PIECES = (1, 3, 1, 2, 5, 1, 8, 13)  # The rest of the input then comes at once.
_SINGLE_POSITIONS = 4
_ESSENTIAL_TRIALS = 2  # No lack of time drops these.


def cuttings(length: int) -> list[tuple[int, ...]]:
    """Return where the pieces end: uneven pieces, a prompt and then single positions, and one piece."""
    uneven = [end for end in itertools.accumulate(_UNEVEN_PIECES) if end < length]
    singles = range(max(length - _SINGLE_POSITIONS, 1), length)
    return list(dict.fromkeys([(*uneven, length), (*singles, length), (length,)]))


def lengths_to_cut(models: StreamedModels, space: InputSpace) -> list[InnerLength]:
    """Ask for an input that holds all the uneven pieces. A few positions would leave the state nearly empty."""
    name, axis = next(iter(models.record.inputs.items()))
    for value, dims in space.inputs.items():
        dim = dims[axis] if dims and value.name == name and axis < len(dims) else None
        if isinstance(dim, Expr):
            return [InnerLength(dim, wanted=sum(_UNEVEN_PIECES), needed=2)]
    return []


def compare_pieces(
    models: StreamedModels,
    pair: ModelPair,
    trials: Sequence[Trial],
    space: InputSpace,
    budget: Budget | None,
    gaps: Gaps,
) -> Verification:
    """The models run with ONNX Runtime's default options and their declared shapes, as they will for a user."""
    trials = [trial for trial in trials if trial.is_given or _is_plain(trial)]
    judge = Judge(pair, pair.shapes.model.graph.outputs, Noise(pair, trials))
    compared: list[Trial] = []
    findings: list[Finding] = []
    with Runtime(pair.runtime.folder) as runtime:
        try:
            if models.once is not None:
                runtime.open(Copies(models.once, runtime.folder).whole, default_options=True)
            feeds = [models.with_once(trial.feed, runtime.run) for trial in trials]
            runtime.open(Copies(models.step, runtime.folder).whole, default_options=True)
        except Failed as error:
            return Verification("mismatch", f"a streamed model fails: {error}")
        for number, (trial, feed) in enumerate(zip(trials, feeds)):
            if budget is not None and budget.remaining < 0 and number >= _ESSENTIAL_TRIALS:
                gaps.for_time.append(trial.sizes)
                continue
            for ends in cuttings(models.length(feed)):
                where = f"{at_sizes(trial.sizes)}, in pieces that end at {', '.join(map(str, ends))}"
                try:
                    joined = models.joined(feed, ends, runtime.run)
                except Failed as error:
                    return Verification("mismatch", f"the step model fails {where}: {error}", (trial.sizes,))
                finding = judge.worst(number, _without_padded(models, trial, joined))
                if finding.grade is Grade.WRONG:
                    return Verification("mismatch", f"{finding.text} {where}", (trial.sizes,), finding.error)
                findings.append(finding)
            compared.append(trial)
    return replace(_verdict(models, pair, space, compared, findings), details=tuple(gaps.remarks()))


def _is_plain(trial: Trial) -> bool:
    """A mask that holds other numbers than 0 and 1, or an infinity that reaches back, is no fault of a step."""
    is_empty = any(np.size(array) == 0 for array in trial.feed.values())
    return (trial.is_ordinary or not trial.label) and not is_empty


def _without_padded(models: StreamedModels, trial: Trial, joined: Feed) -> list[Any]:
    """Nothing is promised at padded positions, so they get the original's numbers."""
    outputs = []
    for (name, actual), expected in zip(joined.items(), trial.expected):
        if isinstance(expected, np.ndarray) and np.shape(actual) == expected.shape:
            actual = np.where(models.record.hidden(trial.feed, name, expected.shape), expected, actual)
        outputs.append(actual)
    return outputs


def _verdict(
    models: StreamedModels, pair: ModelPair, space: InputSpace, compared: Sequence[Trial], findings: Sequence[Finding]
) -> Verification:
    sizes = tuple(trial.sizes for trial in compared)
    error = max((finding.error or 0.0 for finding in findings), default=None)
    doubt = next(_doubts(models, pair, compared, findings), None)
    doubt = doubt or about(unexercised_in_original(space, compared), TOO_SMALL)
    if doubt:
        return Verification("not verified", doubt, sizes, error)
    message = f"the pieces match the whole in {len(findings)} ways of cutting inputs {up_to_sizes(sizes)}"
    return Verification("verified", f"{message} (largest error {error:.2g})", sizes, error)


def _doubts(
    models: StreamedModels, pair: ModelPair, compared: Sequence[Trial], findings: Sequence[Finding]
) -> Iterator[str]:
    """Yield the reasons why matching outputs may not show that the step is right."""
    complete = [trial for trial in compared if trial.has_full_reference]
    for _, doubt in pair.unconfirmed([trial.feed for trial in complete]):
        yield doubt

    outputs = [output for trial in complete if models.length(trial.feed) > 1 for output in trial.expected]
    outputs = list(filter(has_content, outputs))
    numbers = set(map(uniform_value, outputs))
    if not outputs:
        yield "no input was long enough to be cut and to give an output"
    elif len(numbers) == 1 and None not in numbers:
        yield "the original's outputs are one number on every input that was tried"
    for finding in findings:
        if finding.grade is Grade.UNCLEAR:
            yield f"{finding.text}, as does the original's own noise"

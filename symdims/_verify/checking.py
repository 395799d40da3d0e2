"""The steps of a verification, in order."""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import onnx
import onnx_ir as ir

from symdims import _files, _validation
from symdims._errors import SymdimsError
from symdims._verify.claims import Claims
from symdims._verify.comparing import has_content
from symdims._verify.copies import Copies
from symdims._verify.feeds import Feed, checked_feeds, required_inputs
from symdims._verify.judging import NOISE_MARGIN, Finding, Grade, Judge
from symdims._verify.result import Unverifiable, Verification, at_sizes
from symdims._verify.runtime import Failed, Runtime
from symdims._verify.space import Space
from symdims._verify.trials import Search, Trial, given_sizes, given_trials
from symdims.inference.premises import Premises
from symdims.passes._pipeline import read_only_shapes

ModelSource: TypeAlias = "ir.Model | onnx.ModelProto | str | os.PathLike[str]"
Run: TypeAlias = "list[Any] | Failed"

_CUSTOM_OP = re.compile(r"(\S+?)\(-?\d+\) is not a registered function/op")


def verify(
    original: ModelSource,
    rewritten: ModelSource,
    feeds: Mapping[str, Any] | Iterable[Mapping[str, Any]] | None = None,
) -> Verification:
    """Run both models in ONNX Runtime, compare their outputs, and check the dims that `rewritten` declares.

    Each model is an `ir.Model`, a `ModelProto` or a path, and is left unchanged. `feeds` maps input names to arrays,
    or is a sequence of such mappings; without it, inputs are made up at several sizes. Raises `SymdimsError` for
    a model that cannot be read and for feeds that the original does not accept.
    """
    old, new = _as_model(original), _as_model(rewritten)
    _validation.check(new)
    space = Space(read_only_shapes(old, Premises()), new)
    given = None if feeds is None else checked_feeds(old.graph, feeds)
    given_sizes(space, given or [])
    if change := _interface_change(old.graph, new.graph):
        return Verification("mismatch", change)
    try:
        with tempfile.TemporaryDirectory(prefix="symdims-") as name, contextlib.closing(Runtime(Path(name))) as runtime:
            copies = _copies(old, Path(name))
            trials = _trials(space, copies, runtime, given)
            judge = Judge(space.shapes, copies, runtime, trials)
            return _Comparison(copies, _copies(new, Path(name)), runtime, trials, judge).verdict(Claims(old, new))
    except Unverifiable as reason:
        return Verification("not verified", str(reason))
    except OSError as error:
        return Verification("not verified", f"cannot write a temporary copy: {error.strerror or error}")


def _as_model(source: ModelSource) -> ir.Model:
    if isinstance(source, ir.Model):
        return source
    if isinstance(source, onnx.ModelProto):
        return _validation.from_proto(source)
    if isinstance(source, str | os.PathLike):
        return _files.load(source)
    raise SymdimsError(f"a model must be an ir.Model, a ModelProto or a path, not {type(source).__name__}")


def _copies(model: ir.Model, folder: Path) -> Copies:
    try:
        return Copies(model, folder)
    except SymdimsError as error:  # Such as a full disk, which says nothing about the models.
        raise Unverifiable(str(error)) from error


def _interface_change(old: ir.Graph, new: ir.Graph) -> str | None:
    pairs = {"inputs": (required_inputs(old), required_inputs(new)), "outputs": (list(old.outputs), list(new.outputs))}
    for kind, (before, after) in pairs.items():
        expected, actual = [value.name for value in before], [value.name for value in after]
        if expected != actual:
            return f"the rewritten model's {kind} are {actual} instead of {expected}"
    return None


def _trials(space: Space, original: Copies, runtime: Runtime, given: list[Feed] | None) -> list[Trial]:
    search = Search(space) if given is None else None
    path = original.bare()
    try:
        runtime.open(path)
    except Failed as error:
        if custom := _CUSTOM_OP.search(str(error)):
            raise Unverifiable(f"ONNX Runtime does not have the custom op {custom[1]}") from None
        raise Unverifiable(f"ONNX Runtime cannot load the original: {error}") from None
    trials = search.trials(runtime) if search else given_trials(space, runtime, given or [])
    if original.random:  # Failed attempts have drawn numbers that the rewritten model will not.
        runs = _run_all(runtime, path, trials)
        if any(isinstance(run, Failed) for run in runs):
            raise Unverifiable("whether the original runs depends on a random op")
        trials = [trial._replace(expected=run) for trial, run in zip(trials, runs) if isinstance(run, list)]
    return trials


def _run_all(runtime: Runtime, path: Path, trials: Sequence[Trial], default_options: bool = False) -> list[Run]:
    try:
        runtime.open(path, default_options=default_options)
    except Failed as error:
        return [Failed(f"does not load: {error}")] * len(trials)
    runs: list[Run] = []
    for trial in trials:
        try:
            runs.append(runtime.run(trial.feed))
        except Failed as error:
            return runs + [Failed(f"fails: {error}")] * (len(trials) - len(runs))
    return runs


class _Comparison:
    def __init__(
        self, original: Copies, rewritten: Copies, runtime: Runtime, trials: Sequence[Trial], judge: Judge
    ) -> None:
        self._original, self._rewritten = original, rewritten
        self._runtime, self._trials, self._judge = runtime, trials, judge

    def verdict(self, claims: Claims) -> Verification:
        findings = self._as_written(claims)
        if all(finding.grade is not Grade.WRONG for finding in findings):
            findings = [
                other if other.grade is Grade.WRONG else finding
                for finding, other in zip(findings, self._with_default_options())
            ]
        for trial, finding in zip(self._trials, findings):
            if finding.grade is Grade.WRONG:
                self._require_equal_seeds()
                message = f"{at_sizes(trial.sizes)}, {finding.text}"
                return Verification("mismatch", message, (trial.sizes,), finding.error)
        return self._agreement(findings)

    def _as_written(self, claims: Claims) -> list[Finding]:
        runs = _run_all(self._runtime, self._rewritten.bare(claims.probed), self._trials)
        findings = []
        for number, (trial, run) in enumerate(zip(self._trials, runs)):
            finding = self._finding(number, run)
            if finding.grade is not Grade.WRONG and isinstance(run, list):
                if false := claims.first_false(trial.feed, run[len(trial.expected) :]):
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
        runs = _run_all(self._runtime, copies.whole, self._trials, default_options=True)
        return [self._finding(number, run) for number, run in enumerate(runs)]

    def _finding(self, number: int, run: Run) -> Finding:
        if isinstance(run, Failed):
            return Finding(Grade.WRONG, f"the rewritten model {run}", relative=float("inf"))
        return self._judge.finding(number, run)

    def _require_equal_seeds(self) -> None:
        for name, op_type in self._rewritten.random.items():
            if self._original.random and name not in self._original.random:
                raise Unverifiable(f"the random op {op_type} {name!r} has no counterpart to share a seed with")

    def _agreement(self, findings: Sequence[Finding]) -> Verification:
        agreed = [(trial, finding) for trial, finding in zip(self._trials, findings) if finding.grade is Grade.SAME]
        if 2 * len(agreed) < len(findings):
            text = next(finding.text for finding in findings if finding.grade is Grade.UNSTABLE)
            raise Unverifiable(f"{text}, but rounding alone changes the original as much")
        if not any(has_content(trial.expected) for trial, _ in agreed):
            raise Unverifiable("the original's outputs are empty or NaN on every input that was tried")
        sizes = tuple({tuple(trial.sizes.items()): trial.sizes for trial, _ in agreed}.values())
        error = max(finding.error or 0.0 for _, finding in agreed)
        message = f"outputs match {at_sizes(*sizes)}; largest error {error:.2g}"
        if self._original.random:
            message += ", with random ops seeded alike"
        if unstable := len(findings) - len(agreed):
            message += f". Left out: {unstable} of {len(findings)} runs, where rounding alone changes the original"
        return Verification("verified", message, sizes, error)

"""This module does the command's work on one model, be it alone or in a folder."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from symdims import _files
from symdims._analysis import Analysis
from symdims._api import analyze, infer
from symdims._cli.benchmark import benchmark
from symdims._cli.jobs import Job
from symdims._cli.options import CommandOptions
from symdims._cli.outcome import JobResult
from symdims._errors import SymdimsError
from symdims._inference.assumptions import Metadata, UserAssumptions
from symdims._inference.facts import Basis
from symdims._inference.result import Inference
from symdims._options import options_of
from symdims._pipeline import annotations_of, apply_transforms, infer_for_writing, snapshot
from symdims._report.describe import count_nodes, describe, with_rewrites
from symdims._report.failure import SizesRefused
from symdims._report.page.view import model_view
from symdims._report.records import Check, Report
from symdims._report.streaming import describe_stream
from symdims._rewriter.functions import inline_functions
from symdims._streaming import streamed
from symdims._verify import verify
from symdims._verify.inner_inputs import with_inner_inputs
from symdims._verify.pieces import stream_record
from symdims.passes import InferShapesPass, OptimizePass

Working = Callable[[str], AbstractContextManager[None]]  # It shows an activity while a block runs.


class Result(NamedTuple):
    """This is what gets written. Only a step model may have a once model."""

    model: ir.Model
    once: ir.Model | None = None


def process(job: Job, working: Working) -> tuple[JobResult, Result | None]:
    """Inspect, rewrite or compare a model. Also return the result, if there is one that may be used."""
    options = job.options
    if options.only_inspects:
        with working("Analyzing"):
            return with_view(_inspected(job), options, None), None
    if options.compare is None:
        result, report = rewritten(job, working)
    else:
        result, report = _compared(job, options.compare, working)
    check = report.verification
    status = "written" if check is None else check.status
    outcome = JobResult(status, report, _objection(options, check), job.unused, compared_with=options.compare)
    if options.writes_page:
        with working("Drawing"):
            outcome = with_view(outcome, options, result)
    if outcome.error is not None:
        return outcome, None
    return _with_answers(outcome, job, result, working), result


def analyzed(options: CommandOptions) -> Analysis:
    return analyze(_files.load(options.model), **options.keywords())


def rewritten(job: Job, working: Working) -> tuple[Result, Report]:
    """Rewrite the model, and verify the result unless the user declines."""
    options = job.options
    with working("Reading"):
        model = _files.load(options.model)
    once = None
    earlier_changes = len(Metadata.read(model).changes)
    if options.infer_only:
        with working("Inferring"):
            report = InferShapesPass(**options.keywords())(model).report
    elif options.stream is not None:
        with working("Streaming"):
            (model, once), report = _streamed(model, options.stream, options)
    else:
        with working("Optimizing"):
            report = OptimizePass(**options.keywords())(model).report
    freed: set[str] = set()
    for record in Metadata.read(model).changes[earlier_changes:]:
        freed.update(record.new_dims())
    if options.plain_names:
        for each in filter(None, (model, once)):
            infer(each, allow_empty=options.allow_empty, plain_names=True)
    result = Result(model, once)
    if options.no_verify:
        return result, report
    with working("Verifying"):
        check = _verified(job, result, freed)
    return result, dataclasses.replace(report, verification=check)


def _streamed(original: ir.Model, dim: str, options: CommandOptions) -> tuple[Result, Report]:
    """Stream the model along `dim`.

    The report describes the original with the interface that the other flags ask for, and the step.
    """
    rewrite_options = options.for_rewriting()
    once, step, annotations, log = streamed(original, dim, rewrite_options)
    nodes = count_nodes(original)
    before, _ = infer_for_writing(snapshot(original), rewrite_options)
    report = with_rewrites(
        describe(annotations_of(before, rewrite_options), nodes), annotations, log, rewrite_options.target.name
    )
    return Result(step, once), dataclasses.replace(report, streaming=describe_stream(once, annotations.inferred))


def _inspected(job: Job) -> JobResult:
    options = job.options
    outcome = JobResult("inspected", unused=job.unused, profile=job.profile)
    asks_one_question = bool(options.ranges or job.feeds) and not options.is_folder
    needs_report = options.report is not None or (options.explain is None and not asks_one_question)
    if not needs_report and options.explain is None and not job.feeds:
        return outcome
    analysis = analyzed(options)
    explanation = None
    if options.explain is not None:
        try:
            explanation = analysis.explain(options.explain)
        except SymdimsError:
            if not options.is_folder:  # In a folder, another model may have the name.
                raise
    checks = tuple(analysis.check_inputs(job.feeds)) if job.feeds else ()
    report = dataclasses.replace(analysis.report, input_checks=checks) if needs_report else None
    outcome = dataclasses.replace(outcome, report=report, explanation=explanation, input_checks=checks)
    for number, check in enumerate(checks):
        if check.failure is not None:
            error = f"{_failing_input(number, len(checks))}: {check.failure}"
            return dataclasses.replace(outcome, status="failed", error=error)
    return outcome


def with_view(outcome: JobResult, options: CommandOptions, result: Result | None) -> JobResult:
    """Add what the page draws. This must happen before the result replaces the original."""
    if not options.writes_page:
        return outcome
    rewrite_options = options.for_rewriting()
    original = snapshot(_files.load(options.model))
    apply_transforms(original, rewrite_options)
    inline_functions(original)
    before = Inference(original, rewrite_options.user_assumptions)
    after = None
    # The dims of a step model, or of another tool's result, need not mean what the original's do.
    is_optimized = not options.infer_only and options.compare is None and options.stream is None
    if result is not None and is_optimized:
        after = Inference(snapshot(result.model), UserAssumptions(allow_empty=options.allow_empty))
    checks = outcome.report.input_checks if outcome.report else ()
    failing_sizes = next((check.sizes for check in checks if check.failure is not None), {})
    return dataclasses.replace(outcome, view=model_view(before, after, failing_sizes))


def _compared(job: Job, other_path: Path, working: Working) -> tuple[Result, Report]:
    """Verify another tool's result. The report describes the original, as it does after a rewrite."""
    path = job.options.model
    with working("Reading"):
        original = _files.load(path)
        report = InferShapesPass(assume=job.options.assume, dims=job.options.dims)(original).report
        other = _files.load(other_path)
        once = None
        if stream_record(other) and _files.once_path(other_path).is_file():
            once = _files.load(_files.once_path(other_path))
    if job.options.assume:
        # Verification keeps to the assumptions that a result has stored. Only this copy in memory gets them.
        metadata = Metadata.read(other)
        for text in job.options.for_rewriting().user_assumptions.assume:
            metadata.assumptions.append((Basis.USER, text))
        metadata.write(other)
    with working("Comparing"):
        check = _verified(job, Result(other, once))
    return Result(other, once), dataclasses.replace(
        report,
        verification=check,
        nodes_after=count_nodes(other),
        file_bytes=_files.stored_bytes(path),
        file_bytes_after=_files.stored_bytes(other_path),
    )


def _verified(job: Job, result: Result, freed: Collection[str] = ()) -> Check:
    """Verify `result` against the original, which first gets the interface that the options ask for."""
    options = job.options
    # The original lacks the dims that were freed, under their first names and under new ones.
    lacking = {*freed, *(given for name, given in options.dims.items() if name in freed)}
    dims = {name: given for name, given in options.dims.items() if name not in lacking}
    interface = options_of(dims=dims, freeze=options.freeze)
    original: Path | ir.Model = options.model
    if interface.renames or interface.freeze:
        original = with_inner_inputs(snapshot(_files.load(options.model)), result.model)
        apply_transforms(original, interface)
    rewritten = result.model if result.once is None else (result.once, result.model)
    try:
        verification = verify(original, rewritten, job.feeds or None, dims=interface.user_assumptions.dims)
    except SymdimsError:
        _name_failing_node(job)
        raise
    error = verification.max_error
    if error is not None and not math.isfinite(error):
        error = None  # JSON has no infinity.
    return Check(verification.status, verification.message, verification.sizes, error, verification.details)


def _name_failing_node(job: Job) -> None:
    """If a node cannot run on one of the given inputs, raise the error that explains it."""
    checks = analyzed(job.options).check_inputs(job.feeds) if job.feeds else []
    for number, check in enumerate(checks):
        if check.failure is not None and check.failure.node is not None:
            raise SizesRefused(_failing_input(number, len(checks)), check.failure) from None


def _failing_input(number: int, count: int) -> str:
    return "the input fails" if count == 1 else f"feed {number} fails"


def _objection(options: CommandOptions, check: Check | None) -> str | None:
    """Say why the result must not be written, if there is a reason."""
    if check is None or check.status == "verified":
        return None
    if check.status == "mismatch":
        return str(check)
    if options.in_place:
        return f"{check}; to replace the original all the same, add --no-verify, or choose another OUTPUT"
    return None


def _with_answers(outcome: JobResult, job: Job, result: Result, working: Working) -> JobResult:
    """Add what `--range` and `--benchmark` ask for. This must happen before the result replaces the original."""
    options = job.options
    usual_sizes: dict[str, int] = {}
    if options.compare is not None:  # The other model need not be pinned.
        usual_sizes.update(options_of(dims=options.dims).user_assumptions.dims)
    if job.profile is not None and outcome.report is not None:
        job.profile.check(outcome.report.assumptions)
        usual_sizes.update(job.profile.usual)
        is_on_disk = options.output is not None or options.compare is not None
        profile = job.profile.for_model(result.model) if is_on_disk else job.profile
        outcome = dataclasses.replace(outcome, profile=profile)
    if options.benchmark:
        with working("Timing"):
            timings = benchmark(options, result.model, job.feeds, usual_sizes, result.once)
        outcome = dataclasses.replace(outcome, benchmark=timings)
    return outcome

"""Answer `--fit`."""

from __future__ import annotations

import dataclasses

from symdims import _files
from symdims._analysis import Analysis
from symdims._api import analyze, optimize
from symdims._cli import steps
from symdims._cli.options import CommandOptions
from symdims._cli.outcome import JobResult, finish
from symdims._cli.terminal import Field, Screen, Terminal
from symdims._cost.units import in_bytes
from symdims._report.records import Fit


def largest(options: CommandOptions, terminal: Terminal) -> int:
    with terminal.working("Analyzing"):
        analysis = steps.analyzed(options)
        assert options.fit is not None
        found = analysis._fit(None, {}, options.fit, _of_result(options) if options.asks_for_rewrite else None)
        report = dataclasses.replace(analysis.report, fit=found) if options.report else None
        outcome = steps.with_view(JobResult("inspected", report), options, None)
    screen = _fit_screen(found, "the optimized model" if options.asks_for_rewrite else "the model as it is")
    terminal.show(screen[: 1 if options.quiet else None], even_if_quiet=True)
    return finish(options, {options.model: outcome}, terminal)


def _of_result(options: CommandOptions) -> Analysis:
    return analyze(optimize(_files.load(options.model), **options.keywords()), allow_empty=options.allow_empty)


def _fit_screen(found: Fit, subject: str) -> Screen:
    answer = f"{found.dim}={found.size}"
    others = [f"{name}={size}" for name, size in found.sizes.items() if name != found.dim]
    if others:
        answer += f", with {', '.join(others)}"
    if not found.measured:
        answer += " (extrapolated: no run of that size could be made here)"
    screen = [Field("Fits", answer, "green")]
    if found.limit:
        screen.append(Field("Limit", f"not memory, but the condition {found.limit}"))
    amounts = f"{in_bytes(found.needed)} of {in_bytes(found.memory)}"
    screen.append(Field("Memory", f"up to {amounts}, with loading, the weights and the inputs"))
    screen.append(Field("For", f"{subject}, on ONNX Runtime's CPU provider with default options, one run at a time"))
    return screen

"""This module records what became of each model, for the report and the exit status."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from symdims import _files
from symdims._cli import screens
from symdims._cli.benchmark import Benchmark
from symdims._cli.options import CommandOptions
from symdims._cli.ranges import Profile
from symdims._cli.terminal import Screen, ScreenPart, Terminal
from symdims._errors import SymdimsError
from symdims._report.page.rendering import PageSection, render_page
from symdims._report.page.view import Data
from symdims._report.records import InputCheck, Report

DONE = 0
MISMATCH = 1
REFUSED = 2
BROKEN = 3
INTERRUPTED = 130

_FOLDER_FORMAT = 1


@dataclass(frozen=True)
class JobResult:
    status: str  # It is a verdict, or "written", "inspected" or "failed".
    report: Report | None = None
    error: str | None = None  # This is why the result must not be used.
    unused: tuple[str, ...] = ()  # These flags do not apply to the model.
    explanation: str | None = None
    profile: Profile | None = None
    benchmark: Benchmark | None = None
    compared_with: Path | None = None
    view: Data | None = None  # The page draws its blocks from this.
    input_checks: tuple[InputCheck, ...] = ()

    def answers(self, *, quiet: bool, with_method: bool) -> Screen:
        """Lay out what `--benchmark` and `--range` asked for."""
        parts: list[ScreenPart] = []
        if self.benchmark is not None:
            parts += self.benchmark.fields()
            if with_method and not quiet:
                parts += self.benchmark.method()
        if self.profile is not None:
            parts += self.profile.screen(quiet=quiet)
        return parts

    def record(self) -> dict[str, Any] | None:
        """Return the model's report as JSON data, with what the command line adds to it."""
        if self.report is None:
            return None
        record = dict(json.loads(self.report.to_json()))
        if self.profile is not None:
            record["ranges"] = self.profile.record()
        if self.benchmark is not None:
            record["benchmark"] = self.benchmark.record()
        if self.compared_with is not None:
            record["compared_with"] = self.compared_with.as_posix()
        return record

    def page_section(self, name: str) -> PageSection:
        report = self.report or Report()
        notes = screens.remarks(report)
        if self.compared_with is not None:
            notes.append(f"It was compared with {self.compared_with.name}, which has {report.nodes_after} nodes.")
        if self.benchmark is not None:
            notes += [field.text for field in self.benchmark.fields()]
        return PageSection(name, self.status, self.error, report, self.view, screens.fused_nodes(report), notes)


def finish(options: CommandOptions, outcomes: Mapping[Path, JobResult], terminal: Terminal) -> int:
    """Write the report, if one was asked for, and return the exit status."""
    status = _exit_status(options, outcomes.values())
    if options.report is None:
        return status
    try:
        _files.save_text(_report_text(options, outcomes), options.report)
    except SymdimsError as error:
        if status == DONE and options.output is not None:
            terminal.complain(f"symdims: {options.output} was written, but {error}")
            return BROKEN
        terminal.complain(f"symdims: {error}")
        return status or REFUSED
    return status


def _exit_status(options: CommandOptions, outcomes: Collection[JobResult]) -> int:
    statuses = {outcome.status for outcome in outcomes}
    has_error = any(outcome.error is not None for outcome in outcomes)
    if "mismatch" in statuses:
        return MISMATCH
    if has_error and options.only_inspects and options.inputs:
        return REFUSED
    if has_error and options.is_folder and options.compare is None:
        return MISMATCH  # The other models were written.
    if has_error or (options.compare is not None and statuses != {"verified"}):
        return REFUSED
    return DONE


def _report_text(options: CommandOptions, outcomes: Mapping[Path, JobResult]) -> str:
    if not options.writes_page:
        return json.dumps(_report(options, outcomes), indent=2) + "\n"
    # The page is made to be passed on, so its headings do not tell where the files lie.
    title = options.model.absolute().name
    sections = []
    for path, outcome in outcomes.items():
        sections.append(outcome.page_section(path.as_posix() if options.is_folder else title))
    return render_page(title, sections)


def _report(options: CommandOptions, outcomes: Mapping[Path, JobResult]) -> object:
    if not options.is_folder:
        (outcome,) = outcomes.values()
        return outcome.record()
    models = {}
    for name, outcome in outcomes.items():
        models[name.as_posix()] = {
            "status": outcome.status,
            "error": outcome.error,
            "unused_options": outcome.unused,
            "report": outcome.record(),
        }
    # The key is not "format", or Report.from_json would take the file for the empty report of one model.
    return {"folder_format": _FOLDER_FORMAT, "models": models}

"""Carry out the command line for a folder."""

from __future__ import annotations

import dataclasses
import gc
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

from symdims import _files
from symdims._cli import folder_table, input_screens, screens, slips, steps, wording
from symdims._cli.folder_table import FolderTable
from symdims._cli.jobs import cause_of, jobs_for_folder
from symdims._cli.options import CommandOptions
from symdims._cli.outcome import JobResult, finish
from symdims._cli.terminal import Field, Terminal
from symdims._errors import SymdimsError
from symdims._files.folders import Folder


class FolderCommand:
    """Processes each model as if it were alone, goes on after a failure, and shows a table."""

    def __init__(self, options: CommandOptions, terminal: Terminal) -> None:
        self._options = options
        self._terminal = terminal
        self._outcomes: dict[Path, JobResult] = {}
        self._earlier_report = []  # It is no part of the folder that it lies in.
        if options.report is not None and slips.is_report(options.report):
            self._earlier_report.append(options.report)
        if options.compare is not None and not options.compare.is_dir():
            raise SymdimsError(f"cannot compare a folder with {options.compare}, which is none")
        results = [path for path in (options.output, options.compare) if path is not None]
        with terminal.working("Reading"):
            self._folder = Folder(options.model, without=[*self._earlier_report, *results])
            if not self._folder.models:
                raise SymdimsError(f"{options.model} holds no .onnx file")
            slips.check_report(options, self._folder)
            self._jobs = jobs_for_folder(options, self._folder.models)
        self._names = [name for group in self._folder.groups() for name in group]
        self._table = FolderTable(self._names)

    def run(self) -> int:
        if self._options.output is not None:
            self._write(self._options.output)
        elif self._options.explain is not None:
            self._explain()
        else:
            self._tabulate()
        self._show_answers()
        status = finish(self._options, self._outcomes, self._terminal)
        self._complain()
        return status

    def _write(self, target: Path) -> None:
        show = self._terminal.show
        with _files.saving_folder(self._folder, target, without=self._earlier_report) as draft:
            show(self._table.heading())
            for group in self._folder.groups():
                # How a shared data file is written depends on whether any of its models stays unchanged.
                results = {name: self._process(name) for name in group}
                models = {name: result.model if result else None for name, result in results.items()}
                once = {name: result.once for name, result in results.items() if result and result.once}
                with self._working(group[-1], "Writing"):
                    errors = draft.write(models, once)
                del results, models, once
                for name, error in errors.items():
                    self._outcomes[name] = dataclasses.replace(self._outcomes[name], status="failed", error=error)
                for name in group:
                    show(self._table.row(name, self._outcomes[name]))
            with self._terminal.working("Copying the other files"):
                copied, left_out = draft.copy_rest()
        show(folder_table.findings(self._outcomes))
        show(folder_table.written(target, self._outcomes, len(copied), left_out))

    def _tabulate(self) -> None:
        show = self._terminal.show
        show(self._table.heading())
        for name in self._names:
            self._process(name)
            show(self._table.row(name, self._outcomes[name]))
        if self._options.only_inspects:
            show(folder_table.input_dims(self._outcomes))
        show(folder_table.findings(self._outcomes))

    def _explain(self) -> None:
        for name in self._names:
            self._process(name)
            explanation = self._outcomes[name].explanation
            if explanation is not None:
                self._terminal.show([wording.heading(name.as_posix()), *screens.explanation(explanation)])
        if all(outcome.explanation is None for outcome in self._outcomes.values()):
            self._complain()
            raise SymdimsError(f"none of the models has a value, dim or node named {self._options.explain!r}")

    def _process(self, name: Path) -> steps.Result | None:
        """Record the outcome of one model, and return the result if there is one to write."""
        gc.collect()  # The last model's graph has cycles, and would keep its weights in memory.
        job = self._jobs[name]
        cause = job.error
        if cause is None:
            try:
                self._outcomes[name], result = steps.process(job, partial(self._working, name))
            except Exception as error:
                cause = cause_of(error)
            else:
                return result
        self._outcomes[name] = JobResult("failed", error=cause, unused=job.unused)
        return None

    def _working(self, name: Path, activity: str) -> AbstractContextManager[None]:
        number = self._names.index(name) + 1
        return self._terminal.working(f"{number}/{len(self._names)} {activity} {name.as_posix()}")

    def _show_answers(self) -> None:
        """Show each model's timings and shapes, and then once how they were timed."""
        methods: dict[Field, None] = {}
        for name, outcome in self._outcomes.items():
            heading = wording.heading(name.as_posix())
            if outcome.input_checks:
                self._terminal.show([heading, *input_screens.input_checks(outcome.input_checks)])
            answers = outcome.answers(quiet=self._options.quiet, with_method=False)
            if outcome.error is not None or not answers:
                continue
            self._terminal.show([heading, *answers], even_if_quiet=True)
            if outcome.benchmark is not None:
                methods |= dict.fromkeys(outcome.benchmark.method())
        self._terminal.show(list(methods))

    def _complain(self) -> None:
        fate = "" if self._options.output is None else " is unchanged"
        for name, outcome in self._outcomes.items():
            check = outcome.report and outcome.report.verification
            if outcome.error is not None:
                self._terminal.complain(f"symdims: {name.as_posix()}{fate}: {outcome.error}")
            elif self._options.quiet and check and check.status != "verified":
                self._terminal.complain(f"symdims: {name.as_posix()}: {check}")

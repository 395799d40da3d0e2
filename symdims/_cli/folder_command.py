"""Carry out the command line for a folder."""

from __future__ import annotations

import argparse
import gc
import json
from contextlib import AbstractContextManager, suppress
from functools import partial
from pathlib import Path

import onnx_ir as ir

from symdims import _files
from symdims._cli import folder_table, screens, steps
from symdims._cli.extras import Extras
from symdims._cli.folder_table import FolderTable, Outcome
from symdims._cli.jobs import cause_of, jobs_of
from symdims._cli.ranges import profiles_of
from symdims._cli.terminal import Field, Rows, Terminal
from symdims._errors import SymdimsError
from symdims._files.folders import Folder, real
from symdims.passes._options import context_of

# Not "format", or Report.from_json would take the file for the empty report of one model.
_FORMAT_KEY, _FORMAT = "folder_format", 1


class FolderCommand:
    def __init__(self, args: argparse.Namespace, terminal: Terminal) -> None:
        self._args, self._terminal = args, terminal
        self._outcomes: dict[Path, Outcome] = {}
        context_of(**steps.options_of(args))  # A bad option is not the fault of each model.
        self._earlier_report = [args.report] if args.report and _is_report(args.report) else []
        with terminal.working("Reading"):
            self._folder = Folder(args.model, without=[*self._earlier_report, *([args.output] if args.output else [])])
            if not self._folder.models:
                raise SymdimsError(f"{args.model} holds no .onnx file")
            if args.report:
                self._check_report(args.report)
            self._jobs = jobs_of(self._folder.models, args)
            profiles = profiles_of(self._jobs, args.range)
        self._extras = {name: Extras(profiles.get(name)) for name in self._jobs}
        self._numbers = {name: n for n, name in enumerate((m for group in self._folder.groups() for m in group), 1)}
        self._table = FolderTable(self._numbers)

    def run(self) -> int:
        if self._args.output is not None:
            self._write()
        elif self._args.benchmark:
            self._try_out()
        else:
            self._inspect()
        self._show_extras()
        if self._args.report:
            models = {name.as_posix(): _record(each, self._extras[name]) for name, each in self._outcomes.items()}
            _files.save_text(json.dumps({_FORMAT_KEY: _FORMAT, "models": models}, indent=2) + "\n", self._args.report)
        self._complain()
        return steps.MISMATCH if any(outcome.error is not None for outcome in self._outcomes.values()) else steps.DONE

    def _check_report(self, report: Path) -> None:
        _files.check_target(report)
        args, folder = self._args, self._folder
        names = [*folder.files, *folder.folders, *(file for files in folder.models.values() for file in files)]
        kept = [root / name for root in (args.model, args.output) if root for name in names]
        kept += [args.inputs] if args.inputs else []
        is_output = args.output and real(args.output).is_relative_to(real(report))
        is_spare = args.output and any(_files.is_data_name(report, args.output / model) for model in folder.models)
        if is_output or is_spare or real(report) in map(real, kept):
            raise SymdimsError(f"--report would overwrite {report}")

    def _inspect(self) -> None:
        wanted, show = self._args.explain, self._terminal.show
        is_explained = False
        show(self._table.heading() if wanted is None else [])
        for name in self._numbers:
            with self._working(name, "Analyzing"):
                explanation = self._analyze(name)
            gc.collect()  # A graph has cycles, and would keep its weights in memory.
            if wanted is None:
                show(self._table.row(name, self._outcomes[name]))
            elif explanation is not None:
                show([Rows([[name.as_posix()]], indent=0, style="bold cyan"), *screens.explanation(explanation)])
                is_explained = True
        if wanted is None:
            show([*folder_table.input_dims(self._outcomes), *folder_table.findings(self._outcomes)])
        elif not is_explained:
            self._complain()
            raise SymdimsError(f"none of the models has a value, dim or node named {wanted!r}")

    def _analyze(self, name: Path) -> str | None:
        """Returns the explanation that was asked for, if the model has one."""
        job, wanted = self._jobs[name], self._args.explain
        outcome = self._outcomes[name] = Outcome("failed", error=job.error, unfit=job.unfit)
        if job.error is None:
            try:
                analysis = steps.analyzed(job.args)
                outcome.report = analysis.report if wanted is None or self._args.report else None
                outcome.status = "inspected"
                with suppress(SymdimsError):
                    return None if wanted is None else analysis.explain(wanted)
            except Exception as error:
                outcome.status, outcome.error = "failed", cause_of(error)
        return None

    def _write(self) -> None:
        target, show = self._args.output, self._terminal.show
        with _files.saving_folder(self._folder, target, without=self._earlier_report) as draft:
            show(self._table.heading())
            for group in self._folder.groups():
                # How a shared data file is written depends on whether any of its models stays unchanged.
                models = {name: self._rewrite(name) for name in group}
                with self._working(group[-1], "Writing"):
                    errors = draft.write(models)
                del models
                gc.collect()  # A graph has cycles, and would keep its weights in memory.
                for name in group:
                    if name in errors:
                        self._outcomes[name].status, self._outcomes[name].error = "failed", errors[name]
                    show(self._table.row(name, self._outcomes[name]))
            with self._terminal.working("Copying the other files"):
                copied, left_out = draft.copy_rest()
        show(folder_table.findings(self._outcomes))
        show(folder_table.written(target, self._outcomes, len(copied), left_out))

    def _try_out(self) -> None:
        self._terminal.show(self._table.heading())
        for name in self._numbers:
            self._rewrite(name)
            gc.collect()  # A graph has cycles, and would keep its weights in memory.
            self._terminal.show(self._table.row(name, self._outcomes[name]))
        self._terminal.show(folder_table.findings(self._outcomes))

    def _show_extras(self) -> None:
        methods: dict[Field, None] = {}
        for name, outcome in self._outcomes.items():
            extras = self._extras[name]
            if outcome.error is None and (screen := extras.screen(quiet=self._terminal.quiet, method=False)):
                heading = Rows([[name.as_posix()]], indent=0, style="bold cyan")
                self._terminal.show([heading, *screen], even_if_quiet=True)
                methods |= dict.fromkeys(extras.benchmark.method() if extras.benchmark else ())
        self._terminal.show(list(methods))

    def _rewrite(self, name: Path) -> ir.Model | None:
        job = self._jobs[name]
        outcome = self._outcomes[name] = Outcome("failed", error=job.error, unfit=job.unfit)
        if job.error is not None:
            return None
        feeds, working = job.feeds or None, partial(self._working, name)
        try:
            model, outcome.report, check = steps.rewritten(job.args, feeds, working)
            if check is None or check.status != "mismatch":
                self._extras[name].complete(job.args, model, outcome.report, feeds, working)
        except Exception as error:
            outcome.error = cause_of(error)
            return None
        outcome.status = "written" if check is None else check.status
        outcome.error = str(check) if outcome.status == "mismatch" else None
        return model if outcome.error is None else None

    def _working(self, name: Path, activity: str) -> AbstractContextManager[None]:
        return self._terminal.working(f"{self._numbers[name]}/{len(self._numbers)} {activity} {name.as_posix()}")

    def _complain(self) -> None:
        for name, outcome in self._outcomes.items():
            check = outcome.report and outcome.report.verification
            if outcome.error is not None:
                fate = " is unchanged" if self._args.output else ""
                self._terminal.complain(f"symdims: {name.as_posix()}{fate}: {outcome.error}")
            elif self._terminal.quiet and check and check.status != "verified":
                self._terminal.complain(f"symdims: {name.as_posix()}: {check.status}: {check.message}")


def _record(outcome: Outcome, extras: Extras) -> dict[str, object]:
    report = outcome.report and extras.added_to(outcome.report)
    return {"status": outcome.status, "error": outcome.error, "unused_options": outcome.unfit, "report": report}


def _is_report(path: Path) -> bool:
    """An earlier run's report is no part of the folder that it lies in."""
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return f'"{_FORMAT_KEY}"'.encode() in file.read(32)
    return False

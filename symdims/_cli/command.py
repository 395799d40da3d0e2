"""Carry out the command line, and turn whatever goes wrong into one line and an exit status."""

from __future__ import annotations

import dataclasses
import logging
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path

from symdims import _files
from symdims._cli import input_screens, screens, slips, steps
from symdims._cli.arguments import parse_arguments
from symdims._cli.folder_command import FolderCommand
from symdims._cli.jobs import job_for_file
from symdims._cli.largest import largest
from symdims._cli.options import CommandOptions
from symdims._cli.outcome import BROKEN, DONE, INTERRUPTED, REFUSED, JobResult, finish
from symdims._cli.terminal import Screen, Terminal
from symdims._errors import SymdimsError
from symdims._files.signals import unwinding_on_signals
from symdims._report.failure import SizesRefused


def main(argv: Sequence[str] | None = None) -> int:
    terminal = Terminal()
    logging.getLogger("onnx_ir").setLevel(logging.ERROR)
    try:
        with unwinding_on_signals():
            options = parse_arguments(sys.argv[1:] if argv is None else argv)
            terminal.quiet = options.quiet
            status = FolderCommand(options, terminal).run() if options.is_folder else _run_on_file(options, terminal)
    except (SymdimsError, OSError) as error:
        if isinstance(error, SizesRefused):
            terminal.show(input_screens.failure_fields(error.failure))
        terminal.complain(f"symdims: {error}")
        return REFUSED
    except MemoryError as error:
        traceback.clear_frames(error.__traceback__)  # This frees the model, so that there is room for the message.
        terminal.complain("symdims: out of memory")
        return REFUSED
    except KeyboardInterrupt:
        terminal.complain("symdims: interrupted")
        return INTERRUPTED
    except Exception:  # Python would exit with 1, which means a mismatch.
        traceback.print_exc()
        terminal.complain("symdims: this is a bug in symdims; please report it with the lines above")
        return BROKEN
    if terminal.failure is not None:
        terminal.complain(f"symdims: cannot write to standard output: {terminal.failure}")
        return status or BROKEN
    return status


def _run_on_file(options: CommandOptions, terminal: Terminal) -> int:
    slips.check_output(options)
    slips.check_report(options)
    with terminal.working("Reading"):
        job = job_for_file(options)
    if options.fit is not None:
        return largest(job.options, terminal)
    outcome, result = steps.process(job, terminal.working)
    if result is not None and options.output is not None:
        with terminal.working("Writing"):
            outcome = _saved(result, options.model, options.output, outcome)
    terminal.show(_screen(options, outcome))
    terminal.show(outcome.answers(quiet=options.quiet, with_method=True), even_if_quiet=True)
    status = finish(options, {options.model: outcome}, terminal)
    check = outcome.report and outcome.report.verification
    if outcome.error is not None:
        fate = "; no model was written" if options.compare is None and not options.only_inspects else ""
        terminal.complain(f"symdims: {outcome.error}{fate}")
    elif check and check.status != "verified" and (options.quiet or status != DONE):
        terminal.complain(f"symdims: {check}")
    return status


def _saved(result: steps.Result, source: Path, output: Path, outcome: JobResult) -> JobResult:
    """Write the result, and return the outcome with the sizes of both files."""
    assert outcome.report is not None
    sizes = _files.save(result.model, output, source=source, once=result.once)
    report = dataclasses.replace(outcome.report, file_bytes=sizes.before, file_bytes_after=sizes.after)
    return dataclasses.replace(outcome, report=report)


def _screen(options: CommandOptions, outcome: JobResult) -> Screen:
    name = options.model.name
    report = outcome.report
    if outcome.explanation is not None:
        return screens.explanation(outcome.explanation)
    if outcome.input_checks:
        return input_screens.input_checks(outcome.input_checks)
    if report is None or (options.only_inspects and options.ranges):
        return []
    if options.only_inspects:
        return screens.inspection(name, report)
    if options.compare is not None:
        return screens.comparison(options.model, options.compare, report)
    if outcome.error is not None:
        return screens.summary(name, report)
    return [*screens.summary(name, report), *screens.savings(report), *screens.outcome(report, options.output)]

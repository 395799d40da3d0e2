"""Carry out the command line."""

from __future__ import annotations

import argparse
import dataclasses
import json
import logging
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from symdims import _files
from symdims._cli import screens, steps
from symdims._cli.arguments import parse_arguments
from symdims._cli.extras import Extras
from symdims._cli.folder_command import FolderCommand
from symdims._cli.largest import largest
from symdims._cli.ranges import Profile, shapes_for_ranges
from symdims._cli.steps import DONE, INTERRUPTED, MISMATCH, REFUSED
from symdims._cli.terminal import Terminal
from symdims._errors import SymdimsError
from symdims._reporting.records import Report
from symdims._verify import read_feeds


def main(argv: Sequence[str] | None = None) -> int:
    terminal = Terminal()
    logging.getLogger("onnx_ir").setLevel(logging.ERROR)
    # Unwind on SIGTERM as on Ctrl-C, so that no temporary file stays behind.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        args = parse_arguments(argv)
        terminal.quiet = args.quiet
        if args.is_folder:
            return FolderCommand(args, terminal).run()
        _check_paths(args)
        if args.fit is not None:
            return largest(args, terminal)
        extras = Extras()
        if args.range:
            with terminal.working("Analyzing"):
                extras.profile = Profile(shapes_for_ranges(args), args.range)
        status = (_rewrite if args.output or args.benchmark else _inspect)(args, terminal, extras)
        if status == DONE:
            terminal.show(extras.screen(quiet=args.quiet), even_if_quiet=True)
        return status
    except SymdimsError as error:
        terminal.complain(f"symdims: {error}")
        return REFUSED
    except KeyboardInterrupt:
        terminal.complain("symdims: interrupted")
        return INTERRUPTED
    finally:
        signal.signal(signal.SIGTERM, previous)


def _check_paths(args: argparse.Namespace) -> None:
    for path in (args.output, args.report):
        if path is not None:
            _files.check_target(path)
    if args.report is not None:
        models = [path for path in (args.model, args.output) if path is not None]
        kept = [*models, *(data for path in models for data in _files.data_paths(path))]
        kept += [args.inputs] if args.inputs else []
        report = Path(os.path.realpath(args.report))
        may_be_data = args.output and any(_files.is_data_name(name, args.output) for name in (args.report, report))
        if may_be_data or str(report) in map(os.path.realpath, kept):
            raise SymdimsError(f"--report would overwrite {args.report}")


def _save_report(report: Report, extras: Extras, path: Path) -> None:
    _files.save_text(json.dumps(extras.added_to(report), indent=2) + "\n", path)


def _inspect(args: argparse.Namespace, terminal: Terminal, extras: Extras) -> int:
    if args.range and args.explain is None and not args.report:
        return DONE
    with terminal.working("Analyzing"):
        analysis = steps.analyzed(args)
        explanation = analysis.explain(args.explain) if args.explain is not None else None
        report = analysis.report if explanation is None or args.report else None
    if report is not None and args.report:
        _save_report(report, extras, args.report)
    if explanation is not None:
        terminal.show(screens.explanation(explanation))
    elif report is not None and not args.range:
        terminal.show(screens.inspection(args.model.name, report))
    return DONE


def _rewrite(args: argparse.Namespace, terminal: Terminal, extras: Extras) -> int:
    feeds = read_feeds(args.inputs) if args.inputs else None
    model, report, verification = steps.rewritten(args, feeds, terminal.working)
    matches = verification is None or verification.status != "mismatch"
    if matches:
        extras.complete(args, model, report, feeds, terminal.working)
    if matches and args.output:
        with terminal.working("Writing"):
            before = _files.stored_bytes(args.model)
            _files.save(model, args.output, source=args.model)
            report = dataclasses.replace(report, file_bytes=before, file_bytes_after=_files.stored_bytes(args.output))
    if args.report:
        _save_report(report, extras, args.report)
    if not matches:
        terminal.show(screens.summary(args.model.name, report))
        terminal.complain(f"symdims: {verification}; no model was written")
        return MISMATCH
    summary = [*screens.summary(args.model.name, report), *screens.savings(report)]
    terminal.show([*summary, *screens.outcome(verification, args.output)])
    if verification is not None and not verification and terminal.quiet:
        terminal.complain(f"symdims: {verification}")
    return DONE

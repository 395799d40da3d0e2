"""Carry out the command line."""

from __future__ import annotations

import argparse
import dataclasses
import logging
import math
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

import onnx_ir as ir

from symdims import _files
from symdims._api import analyze, infer
from symdims._cli import screens
from symdims._cli.arguments import parse_arguments
from symdims._cli.terminal import Terminal
from symdims._errors import SymdimsError
from symdims._reporting.records import Check, Report
from symdims._rewriting.context import Context
from symdims._verify import Verification, read_feeds, verify
from symdims.passes import InferShapesPass, OptimizePass
from symdims.passes._options import context_of
from symdims.passes._pipeline import adapt, snapshot

DONE, MISMATCH, REFUSED, INTERRUPTED = 0, 1, 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    terminal = Terminal()
    logging.getLogger("onnx_ir").setLevel(logging.ERROR)
    # Unwind on SIGTERM as on Ctrl-C, so that no temporary file stays behind.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        args = parse_arguments(argv)
        terminal.quiet = args.quiet
        _check_paths(args)
        return _inspect(args, terminal) if args.output is None else _write(args, terminal)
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


def _inspect(args: argparse.Namespace, terminal: Terminal) -> int:
    with terminal.working("Analyzing"):
        model = _files.load(args.model)
        options = {"assume": args.assume, "dims": args.dim, "allow_empty": args.allow_empty}
        analysis = analyze(model, target=args.target, skip=args.skip, opset=args.opset, freeze=args.freeze, **options)
        explanation = analysis.explain(args.explain) if args.explain is not None else None
        report = analysis.report if explanation is None or args.report else None
    if report is not None and args.report:
        _save_report(args.report, report, None)
    if explanation is not None:
        terminal.show(screens.explanation(explanation))
    elif report is not None:
        terminal.show(screens.inspection(args.model.name, report))
    return DONE


def _write(args: argparse.Namespace, terminal: Terminal) -> int:
    options = {"assume": args.assume, "dims": args.dim, "allow_empty": args.allow_empty}
    optimization = OptimizePass(target=args.target, skip=args.skip, opset=args.opset, freeze=args.freeze, **options)
    with terminal.working("Reading"):
        model = _files.load(args.model)
        feeds = read_feeds(args.inputs) if args.inputs else None
    with terminal.working("Inferring" if args.infer_only else "Optimizing"):
        report = (InferShapesPass(**options) if args.infer_only else optimization)(model).report
        if args.plain_names:
            infer(model, allow_empty=args.allow_empty, plain_names=True)
    verification = None
    if not args.no_verify:
        with terminal.working("Verifying"):
            context = context_of(dims=args.dim, freeze=args.freeze)
            verification = verify(_reference(args.model, context), model, feeds, dims=context.premises.dims)
    matches = verification is None or verification.status != "mismatch"
    if matches:
        with terminal.working("Writing"):
            _files.save(model, args.output, source=args.model)
    if args.report:
        _save_report(args.report, report, verification)
    if not matches:
        terminal.show(screens.summary(args.model.name, report))
        terminal.complain(f"symdims: {verification}; no model was written")
        return MISMATCH
    terminal.show([*screens.summary(args.model.name, report), *screens.outcome(verification, args.output)])
    if verification is not None and not verification and terminal.quiet:
        terminal.complain(f"symdims: {verification}")
    return DONE


def _reference(path: Path, context: Context) -> Path | ir.Model:
    """The original, with the interface that the result was to get."""
    if not (context.renames or context.freeze):
        return path
    adapt(original := snapshot(_files.load(path)), context)
    return original


def _save_report(path: Path, report: Report, verification: Verification | None) -> None:
    if verification is not None:
        error = verification.max_error
        finite = error if error is not None and math.isfinite(error) else None  # JSON has no infinity
        check = Check(verification.status, verification.message, verification.sizes, finite)
        report = dataclasses.replace(report, verification=check)
    _files.save_text(report.to_json() + "\n", path)

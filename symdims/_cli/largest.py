"""Answer `--fit`."""

from __future__ import annotations

import argparse
import dataclasses

from symdims import _files
from symdims._analysis import Analysis
from symdims._api import analyze, optimize
from symdims._cli import steps
from symdims._cli.terminal import Field, Screen, Terminal
from symdims._cost.units import in_bytes
from symdims._reporting.records import Fit


def largest(args: argparse.Namespace, terminal: Terminal) -> int:
    with terminal.working("Analyzing"):
        analysis = steps.analyzed(args)
        found = analysis._fit(None, {}, args.fit, _of_result(args) if args.asks_for_rewrite else None)
        if args.report:
            _files.save_text(dataclasses.replace(analysis.report, fit=found).to_json() + "\n", args.report)
    screen = _fit_screen(found, "the optimized model" if args.asks_for_rewrite else "the model as it is")
    terminal.show(screen[: 1 if args.quiet else None], even_if_quiet=True)
    return steps.DONE


def _of_result(args: argparse.Namespace) -> Analysis:
    return analyze(optimize(_files.load(args.model), **steps.options_of(args)), allow_empty=args.allow_empty)


def _fit_screen(found: Fit, subject: str) -> Screen:
    others = ", ".join(f"{name}={size}" for name, size in found.sizes.items() if name != found.dim)
    return [
        Field("Fits", f"{found.dim}={found.size}" + f", with {others}" * bool(others), "green"),
        *([Field("Limit", f"not memory, but the condition {found.limit}")] if found.limit else []),
        Field("Memory", f"up to {in_bytes(found.needed)} of {in_bytes(found.memory)}, with the weights and inputs"),
        Field("For", f"{subject}, on ONNX Runtime's CPU provider with default options, one run at a time"),
    ]

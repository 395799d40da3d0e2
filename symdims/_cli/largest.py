"""Answer `--fit`."""

from __future__ import annotations

import argparse
import dataclasses

from symdims import _files
from symdims._cli import steps
from symdims._cli.terminal import Field, Screen, Terminal
from symdims._cost.units import in_bytes
from symdims._reporting.records import Fit


def largest(args: argparse.Namespace, terminal: Terminal) -> int:
    with terminal.working("Analyzing"):
        analysis = steps.analyzed(args)
        found = analysis._fit(None, {}, args.fit)
        if args.report:
            _files.save_text(dataclasses.replace(analysis.report, fit=found).to_json() + "\n", args.report)
    terminal.show(_fit_screen(found))
    return steps.DONE


def _fit_screen(found: Fit) -> Screen:
    others = ", ".join(f"{name}={size}" for name, size in found.sizes.items() if name != found.dim)
    return [
        Field("Fits", f"{found.dim}={found.size}" + f", with {others}" * bool(others), "green"),
        *([Field("Limit", f"not memory: the model needs {found.limit}")] if found.limit else []),
        Field("Memory", f"up to {in_bytes(found.needed)} of {in_bytes(found.memory)}, with the weights and inputs"),
        Field("For", "ONNX Runtime's CPU provider with default options, one run at a time"),
    ]

"""What `--range` and `--benchmark` add to a model's screen and report."""

from __future__ import annotations

import argparse
import json
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from symdims._cli.benchmark import Benchmark, benchmark
from symdims._cli.ranges import Profile
from symdims._cli.steps import Feeds, Working
from symdims._cli.terminal import Screen
from symdims._reporting.records import Report


@dataclass
class Extras:
    profile: Profile | None = None
    benchmark: Benchmark | None = None

    def complete(
        self, args: argparse.Namespace, result: ir.Model, report: Report, feeds: Feeds | None, working: Working
    ) -> None:
        """With the result, before it is written."""
        if self.profile:
            self.profile.check(report.assumptions)
        if args.benchmark:
            with working("Timing"):
                self.benchmark = benchmark(args, result, feeds, self.profile.usual if self.profile else {})

    def screen(self, *, quiet: bool, method: bool = True) -> Screen:
        """If `quiet`, the bare answers."""
        timings = [*self.benchmark.fields()] if self.benchmark else []
        timings += self.benchmark.method() if self.benchmark and method and not quiet else ()
        shapes = [*(() if quiet else self.profile.fields()), self.profile.flags()] if self.profile else []
        return [*timings, *shapes]

    def added_to(self, report: Report) -> dict[str, Any]:
        parts = {"ranges": self.profile, "benchmark": self.benchmark}
        return dict(json.loads(report.to_json())) | {key: part.record() for key, part in parts.items() if part}

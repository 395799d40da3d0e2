"""`--benchmark`: time the original and the result, and say what that shows."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import onnx_ir as ir

from symdims import _files
from symdims._benchmark import timing
from symdims._benchmark.speedups import Speedup
from symdims._benchmark.workloads import given_workloads, typical_workloads
from symdims._cli.jobs import Feeds
from symdims._cli.options import CommandOptions
from symdims._cli.terminal import Field
from symdims._inference.assumptions import UserAssumptions
from symdims._inference.declared import InputDims, declared_dims
from symdims._inference.names import NamePool
from symdims._inference.result import Inference
from symdims._inference.table import EquivalenceTable
from symdims._options import options_of
from symdims._pipeline import apply_transforms, snapshot
from symdims._verify.copies import Copies
from symdims._verify.inputs.feeds import checked_feeds
from symdims._verify.inputs.input_space import InputSpace, Sizes
from symdims._verify.result import Unverifiable, at_sizes
from symdims._verify.runtime import Failed, Runtime

_MAX_OPERATORS, _LEAST_SHARE = 5, 0.01
_STYLES = {"faster": "green", "no gain": "yellow", "slower": "red"}


class Timing(NamedTuple):
    sizes: Sizes
    padding: float
    speedup: Speedup
    operators: Mapping[str, float]  # Their shares in the result's time.


@dataclass(frozen=True)
class Benchmark:
    timings: Sequence[Timing] = ()
    is_made_up: bool = True
    error: str | None = None  # Why there are no timings.

    def fields(self) -> Iterator[Field]:
        if self.error is not None:
            yield Field("Speed", f"not timed: {self.error}", "yellow")
        for sizes, padding, speedup, operators in self.timings:
            where = at_sizes(sizes) + (f", {padding:.0%} padding" if padding else "")
            yield Field("Speed", f"{_finding(speedup)}; {where}", _STYLES[speedup.verdict])
            yield Field("", f"{_duration(speedup.before)} before, {_duration(speedup.after)} now{_spent(operators)}")

    def method(self) -> Iterator[Field]:
        if self.timings:
            inputs = "made-up inputs (choose with --dim, --range or --inputs)" if self.is_made_up else "your inputs"
            yield Field("Timed", f"on one thread of ONNX Runtime's CPU provider; with {inputs}")
        if any(each.speedup.is_vague for each in self.timings):
            yield Field("Note", "the noise is high and may hide a gain: time again when the machine is idle")

    def record(self) -> dict[str, Any]:
        timings = [
            {"sizes": sizes, "padding": padding, "verdict": speedup.verdict, "speedup": speedup.ratio}
            | {"interval": speedup.interval, "loads": speedup.loads, "operators": operators}
            | {"seconds_before": speedup.before, "seconds_after": speedup.after}
            for sizes, padding, speedup, operators in self.timings
        ]
        return {"error": self.error, "timings": timings}


def benchmark(options: CommandOptions, result: ir.Model, feeds: Feeds, usual: Sizes) -> Benchmark:
    """Call it before `result` is written, perhaps over the original. Only inputs that do not fit are an error."""
    original = snapshot(_files.load(options.model))
    own = InputDims(original, NamePool(original), EquivalenceTable()).meanings
    renames = {old: new for old, new in options_of(dims=options.dims).renames.items() if old in own}
    apply_transforms(renamed := snapshot(original), options_of(dims=renames))
    space = InputSpace(Inference(renamed, UserAssumptions()), result)
    if (conflict := _fixed_apart(original, result)) is not None:
        return Benchmark(error=conflict)
    given = checked_feeds(result.graph, feeds) if feeds else None
    try:
        with tempfile.TemporaryDirectory(prefix="symdims-") as name:
            folder = Path(name)
            before, after = (Copies(model, folder).whole for model in (original, result))
            with contextlib.closing(Runtime(folder)) as runtime:
                runtime.open_for_timing(before)
                if given is None:
                    workloads = typical_workloads(space, runtime, usual, padded=options.pack)
                else:
                    workloads = given_workloads(space, runtime, given)
            timed = [workload.feed for workload in workloads]
            (speedups,) = timing.speedups(before, [after], timed, folder)
            shares = timing.profile(after, timed, folder)
    except Unverifiable as error:
        return Benchmark(error=str(error))
    except Failed as error:
        return Benchmark(error=f"ONNX Runtime cannot run both models: {error}")
    except OSError as error:
        return Benchmark(error=f"cannot write a temporary copy: {error.strerror or error}")
    timings = [Timing(w.sizes, w.padding, speedup, share) for w, speedup, share in zip(workloads, speedups, shares)]
    return Benchmark(timings, is_made_up=given is None)


def _fixed_apart(original: ir.Model, result: ir.Model) -> str | None:
    """An axis that was freed may be pinned to another size."""
    pinned = {value.name: declared_dims(value) or () for value in result.graph.inputs}
    for value in original.graph.inputs:
        for axis, (old, new) in enumerate(zip(declared_dims(value) or (), pinned.get(value.name, ()))):
            if isinstance(old, int) and isinstance(new, int) and old != new:
                return f"the original takes only {old} on axis {axis} of {value.name!r}, and the result only {new}"
    return None


def _finding(speedup: Speedup) -> str:
    ratio, noise = f"{speedup.ratio:.2f}x", "{:.2f} to {:.2f}".format(*speedup.interval)
    if speedup.verdict == "no gain":
        return f"no gain: {ratio} is within the noise ({noise})"
    return f"{speedup.verdict}: {ratio} the original's speed ({noise} with noise)"


def _spent(operators: Mapping[str, float]) -> str:
    shown = [f"{name} {share:.0%}" for name, share in operators.items() if share >= _LEAST_SHARE][:_MAX_OPERATORS]
    return f", spent in {', '.join(shown)}" if shown else ""


def _duration(seconds: float) -> str:
    number, unit = (seconds, "s") if seconds >= 0.9995 else (1000 * seconds, "ms")
    return f"{number:.0f} {unit}" if number >= 100 else f"{number:#.3g} {unit}"

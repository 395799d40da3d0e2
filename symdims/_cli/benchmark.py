"""This module implements `--benchmark`: it times the original and the result, and words the outcome."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import onnx_ir as ir

from symdims import _files
from symdims._benchmark import timing
from symdims._benchmark.pieces import SequenceTiming, time_sequence
from symdims._benchmark.speedups import Speedup
from symdims._benchmark.workloads import given_workloads, typical_workloads
from symdims._cli.jobs import Feeds
from symdims._cli.options import CommandOptions
from symdims._cli.terminal import Field
from symdims._inference.assumptions import Metadata, UserAssumptions
from symdims._inference.declared import declared_dims
from symdims._inference.input_dims import InputDims
from symdims._inference.result import Inference
from symdims._options import options_of
from symdims._pipeline import apply_transforms, snapshot
from symdims._sizes.solver import Sizes
from symdims._transforms.records.pack import PackRecord
from symdims._verify.copies import Copies, scratch_folder
from symdims._verify.inner_inputs import with_inner_inputs
from symdims._verify.inputs.feeds import checked_feeds
from symdims._verify.inputs.input_space import InputSpace
from symdims._verify.pieces import StreamedModels, stream_record
from symdims._verify.result import Unverifiable, at_sizes
from symdims._verify.runtime import Failed, Runtime

_MAX_OPERATORS = 5
_LEAST_SHARE = 0.01
_STYLES = {"faster": "green", "no gain": "yellow", "slower": "red"}


class Timing(NamedTuple):
    """This holds what was measured at one set of input sizes."""

    sizes: Sizes
    padding: float
    speedup: Speedup
    operators: Mapping[str, float]  # Each operator has this share of the result's time.


@dataclass(frozen=True)
class Benchmark:
    """This holds all timings, and lays them out for the screen and for the JSON report."""

    timings: Sequence[Timing] = ()
    is_made_up: bool = True
    error: str | None = None  # This says why there are no timings.
    sequences: Sequence[SequenceTiming] = ()  # A step model has these in the place of `timings`.

    def fields(self) -> Iterator[Field]:
        if self.error is not None:
            yield Field("Speed", f"not timed: {self.error}", "yellow")
        for sizes, padding, speedup, operators in self.timings:
            where = at_sizes(sizes)
            if padding:
                where += f", {padding:.0%} padding"
            yield Field("Speed", f"{_finding(speedup)}; {where}", _STYLES[speedup.verdict])
            durations = f"{_duration(speedup.before)} before, {_duration(speedup.after)} now"
            yield Field("", durations + _top_operators(operators))
        for length, piece, streamed, prefixes, whole in self.sequences:
            yield Field("Speed", f"{length} positions in pieces of {piece} take {_duration(streamed)}")
            yield Field("", f"{prefixes / streamed:.2f}x the original's speed on each prefix ({_duration(prefixes)})")
            yield Field("", f"{whole / streamed:.2f}x its speed on the whole at once ({_duration(whole)})")

    def method(self) -> Iterator[Field]:
        if self.timings or self.sequences:
            inputs = "your inputs"
            if self.is_made_up:
                inputs = "made-up inputs (choose with --dim, --range or --inputs)"
            yield Field("Timed", f"on one thread of ONNX Runtime's CPU provider; with {inputs}")
        if any(each.speedup.is_vague for each in self.timings):
            yield Field("Note", "the noise is high and may hide a gain: time again when the machine is idle")

    def record(self) -> dict[str, Any]:
        timings = [
            {
                "sizes": sizes,
                "padding": padding,
                "verdict": speedup.verdict,
                "speedup": speedup.ratio,
                "interval": speedup.interval,
                "loads": speedup.loads,
                "operators": operators,
                "seconds_before": speedup.before,
                "seconds_after": speedup.after,
            }
            for sizes, padding, speedup, operators in self.timings
        ]
        record: dict[str, Any] = {"error": self.error, "timings": timings}
        if self.sequences:
            record["sequences"] = [each._asdict() for each in self.sequences]
        return record


def benchmark(
    options: CommandOptions, result: ir.Model, feeds: Feeds, usual: Sizes, once: ir.Model | None
) -> Benchmark:
    """Time `result` against the original. Only given inputs that do not fit raise an error.

    Call this before `result` is written, since that may overwrite the original.
    """
    original = with_inner_inputs(snapshot(_files.load(options.model)), result)
    own = InputDims(original).meanings
    renames = {old: new for old, new in options_of(dims=options.dims).renames.items() if old in own}
    renamed = snapshot(original)
    apply_transforms(renamed, options_of(dims=renames))
    streamed = None
    if stream_record(result) and not stream_record(original):
        streamed = StreamedModels(once, result)
        result = streamed.as_one_model(renamed)
    space = InputSpace(Inference(renamed, UserAssumptions()), result)
    conflict = _conflicting_fixed_size(original, result)
    if conflict:
        return Benchmark(error=conflict)
    is_packed = bool(Metadata.read(result).changes_of(PackRecord))
    given = checked_feeds(result.graph, feeds) if feeds else None
    try:
        with scratch_folder() as folder:
            before = Copies(original, folder).whole
            with Runtime(folder) as runtime:
                runtime.open_for_timing(before)
                if given is None:
                    workloads = typical_workloads(space, runtime, usual, padded=is_packed)
                else:
                    workloads = given_workloads(space, runtime, given)
                if streamed is not None:
                    sequences = [time_sequence(runtime, streamed, each.feed) for each in workloads]
                    return Benchmark(is_made_up=given is None, sequences=sequences)
            after = Copies(result, folder).whole
            timed = [workload.feed for workload in workloads]
            (speedups,) = timing.speedups(before, [after], timed, folder)
            shares = timing.profile(after, timed, folder)
    except Unverifiable as error:
        return Benchmark(error=str(error))
    except Failed as error:
        return Benchmark(error=f"ONNX Runtime cannot run both models: {error}")
    timings = []
    for workload, speedup, operators in zip(workloads, speedups, shares):
        timings.append(Timing(workload.sizes, workload.padding, speedup, operators))
    return Benchmark(timings, is_made_up=given is None)


def _conflicting_fixed_size(original: ir.Model, result: ir.Model) -> str | None:
    """Return why no input fits both models, if a freed axis was pinned to another size."""
    pinned = {value.name: declared_dims(value) or () for value in result.graph.inputs}
    for value in original.graph.inputs:
        dims = zip(declared_dims(value) or (), pinned.get(value.name, ()))
        for axis, (old, new) in enumerate(dims):
            if isinstance(old, int) and isinstance(new, int) and old != new:
                return f"the original takes only {old} on axis {axis} of {value.name!r}, and the result only {new}"
    return None


def _finding(speedup: Speedup) -> str:
    ratio = f"{speedup.ratio:.2f}x"
    noise = "{:.2f} to {:.2f}".format(*speedup.interval)
    if speedup.verdict == "no gain":
        return f"no gain: {ratio} is within the noise ({noise})"
    return f"{speedup.verdict}: {ratio} the original's speed ({noise} with noise)"


def _top_operators(operators: Mapping[str, float]) -> str:
    shown = [f"{name} {share:.0%}" for name, share in operators.items() if share >= _LEAST_SHARE]
    if not shown:
        return ""
    return ", spent in " + ", ".join(shown[:_MAX_OPERATORS])


def _duration(seconds: float) -> str:
    """Write a duration with three significant digits."""
    number, unit = seconds, "s"
    if seconds < 0.9995:  # Anything more would be rounded to 1000 ms.
        number, unit = 1000 * seconds, "ms"
    if number >= 100:
        return f"{number:.0f} {unit}"
    return f"{number:#.3g} {unit}"

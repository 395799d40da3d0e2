"""This module times models against their original, on one thread of ONNX Runtime's CPU provider."""

from __future__ import annotations

import bisect
import contextlib
import itertools
import json
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any

from symdims._benchmark.speedups import Speedup
from symdims._verify.inputs.feeds import Feed
from symdims._verify.runtime import Runtime

LOADS = range(5, 13)
ROUNDS_SECONDS = 0.3  # Each load runs each feed this long, so quick runs get more rounds.
_FEWEST_ROUNDS = 3
_FEWEST_SLOW_LOADS = 3
_PATIENCE = 6  # Noise or slow loads may take this many times the time limit.
_LONG_RUN_SECONDS = 0.2  # Cold caches make no difference to it.
_PROFILED_RUNS = 4
_CONTAINERS = ("If", "Loop", "Scan", "SequenceMap")  # Their time is that of the nodes inside.


def speedups(
    original: Path, others: Sequence[Path], feeds: Sequence[Feed], folder: Path, seconds: float = 30.0
) -> list[list[Speedup]]:
    """Return the speed-up of each other model at each feed. Loads go on for about `seconds`.

    One load of a model can be 10% slower than the next, so each model is loaded several times,
    each time in a new process.
    """
    start = time.monotonic()
    loads: list[list[list[list[float]]]] = []  # These are seconds by load, feed, round and model.

    def so_far(model: int) -> Iterator[Speedup]:
        for feed in range(len(feeds)):
            yield Speedup.of([list(map(itemgetter(0, model), load[feed])) for load in loads])

    while True:
        loads.append(_one_load([original, *others], feeds, folder, len(loads)))
        spent = time.monotonic() - start
        is_overdue = spent > _PATIENCE * seconds
        if len(loads) < (_FEWEST_SLOW_LOADS if is_overdue else LOADS[0]):
            continue
        found = [list(so_far(model + 1)) for model in range(len(others))]
        results = list(itertools.chain(*found))
        if is_overdue or len(loads) >= LOADS[-1] or all(each.is_precise for each in results):
            return found
        if spent > seconds and not any(each.is_vague for each in results):
            return found


def _one_load(paths: Sequence[Path], feeds: Sequence[Feed], folder: Path, first: int) -> list[list[list[float]]]:
    """Load all models and time them on each feed. `first` rotates the order, for fairness.

    The seconds are indexed by feed, round and model.
    """
    with contextlib.ExitStack() as stack:
        runtimes = [stack.enter_context(Runtime(folder)) for _ in paths]
        for index in _rotated(len(paths), first):
            runtimes[index].open_for_timing(paths[index])
        return [_rounds(runtimes, feed, first) for feed in feeds]


def _rounds(runtimes: Sequence[Runtime], feed: Feed, first: int) -> list[list[float]]:
    """Return the seconds of each model in each round."""
    rounds: list[list[float]] = []
    end = time.monotonic() + ROUNDS_SECONDS
    warm_ups = 2  # The first run plans its memory, and the second takes it.
    while len(rounds) < _FEWEST_ROUNDS or time.monotonic() < end:
        seconds = [0.0] * len(runtimes)
        for index in _rotated(len(runtimes), first + len(rounds)):
            seconds[index] = runtimes[index].time(feed, warm_ups)
        rounds.append(seconds)
        # From now on, another model has just emptied the caches.
        warm_ups = int(min(seconds) < _LONG_RUN_SECONDS)
    return rounds


def _rotated(count: int, first: int) -> list[int]:
    return [(first + index) % count for index in range(count)]


def profile(path: Path, feeds: Sequence[Feed], folder: Path) -> list[dict[str, float]]:
    """Return each operator's share of the time, for each feed."""
    with Runtime(folder) as runtime:
        runtime.open_for_timing(path, profiled=True)
        trace = runtime.trace(feeds, _PROFILED_RUNS)
    return operator_shares(json.loads(trace.read_text("utf-8", "replace"), strict=False), len(feeds))


def operator_shares(events: Sequence[Mapping[str, Any]], count: int) -> list[dict[str, float]]:
    """Read ONNX Runtime's trace of `count` feeds that ran equally often. Large shares come first."""
    starts = sorted(event["ts"] for event in events if event["name"] == "model_run")
    runs: list[Counter[tuple[str, str]]] = [Counter() for _ in starts]
    for event in events:
        if not event["name"].endswith("_kernel_time"):
            continue
        operator = event["args"]["op_name"]
        started = bisect.bisect(starts, event["ts"])  # A kernel may also run during loading.
        if started and operator not in _CONTAINERS:
            runs[started - 1][operator, event["name"]] += event["dur"]
    each = len(runs) // count
    return [_shares(runs[feed * each : (feed + 1) * each]) for feed in range(count)]


def _shares(runs: Iterable[Mapping[tuple[str, str], int]]) -> dict[str, float]:
    """Return each operator's share of the time.

    The trace has wall times, so each node counts by its quickest run, which was least disturbed.
    """
    least: dict[tuple[str, str], int] = {}
    for run in runs:
        for node, taken in run.items():
            least[node] = min(taken, least.get(node, taken))
    totals: Counter[str] = Counter()
    for (operator, _), taken in least.items():
        totals[operator] += taken
    return {operator: taken / totals.total() for operator, taken in totals.most_common() if taken}

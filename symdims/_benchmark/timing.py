"""Time models against their original, on one thread of ONNX Runtime's CPU provider."""

from __future__ import annotations

import bisect
import contextlib
import json
import time
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from symdims._benchmark.speedups import Round, Speedup
from symdims._verify.inputs.feeds import Feed
from symdims._verify.runtime import Runtime

LOADS = range(5, 13)
ROUNDS_SECONDS = 0.3  # For each load and feed: quick runs get more rounds.
_FEWEST_ROUNDS = 3
_FEWEST_SLOW_LOADS, _PATIENCE = 3, 6  # How many times the time may be overrun, for noise or slow loads.
_LONG_RUN_SECONDS = 0.2  # Cold caches make no difference to it.
_PROFILED_RUNS = 4
_CONTAINERS = ("If", "Loop", "Scan", "SequenceMap")  # Their time is that of the nodes inside.


def speedups(
    original: Path, others: Sequence[Path], feeds: Sequence[Feed], folder: Path, seconds: float = 30.0
) -> list[list[Speedup]]:
    """For each other model, at each feed. Further loads lessen the noise for so many `seconds`.

    One load of a model can be 10% slower than the next, so each model has a process, which is started several times.
    """
    start = time.monotonic()
    loads: list[list[list[list[float]]]] = []  # Seconds by load, feed, round and model.

    def so_far(model: int, feed: int) -> Speedup:
        pairs: list[list[Round]] = [[(each[0], each[model]) for each in load[feed]] for load in loads]
        return Speedup.of(pairs)

    while True:
        loads.append(_one_load([original, *others], feeds, folder, len(loads)))
        spent = time.monotonic() - start
        if len(loads) >= (_FEWEST_SLOW_LOADS if spent > _PATIENCE * seconds else LOADS[0]):
            found = [[so_far(model + 1, feed) for feed in range(len(feeds))] for model in range(len(others))]
            limit = seconds * (_PATIENCE if any(each.is_vague for row in found for each in row) else 1)
            if spent > limit or len(loads) >= LOADS[-1] or all(each.is_settled for row in found for each in row):
                return found


def _one_load(paths: Sequence[Path], feeds: Sequence[Feed], folder: Path, turn: int) -> list[list[list[float]]]:
    with contextlib.ExitStack() as stack:
        runtimes = [stack.enter_context(contextlib.closing(Runtime(folder))) for _ in paths]
        for index in _in_turn(len(paths), turn):
            runtimes[index].open_for_timing(paths[index])
        return [_rounds(runtimes, feed, turn) for feed in feeds]


def _rounds(runtimes: Sequence[Runtime], feed: Feed, turn: int) -> list[list[float]]:
    rounds: list[list[float]] = []
    end = time.monotonic() + ROUNDS_SECONDS
    while len(rounds) < _FEWEST_ROUNDS or time.monotonic() < end:
        # The first run plans its memory and the second takes it. Later, another model has just emptied the caches.
        warm_ups = int(min(rounds[-1]) < _LONG_RUN_SECONDS) if rounds else 2
        order = _in_turn(len(runtimes), turn + len(rounds))
        seconds = {index: runtimes[index].time(feed, warm_ups) for index in order}
        rounds.append([seconds[index] for index in range(len(runtimes))])
    return rounds


def _in_turn(count: int, turn: int) -> list[int]:
    return [(turn + index) % count for index in range(count)]


def profile(path: Path, feeds: Sequence[Feed], folder: Path) -> list[dict[str, float]]:
    """For each feed, the share of each operator in the time."""
    with contextlib.closing(Runtime(folder)) as runtime:
        runtime.open_for_timing(path, profiled=True)
        trace = runtime.trace(feeds, _PROFILED_RUNS)
    return operator_shares(json.loads(trace.read_text("utf-8", "replace"), strict=False), len(feeds))


def operator_shares(events: Sequence[Mapping[str, Any]], count: int) -> list[dict[str, float]]:
    """From ONNX Runtime's trace of `count` feeds, each run equally often. The largest share comes first."""
    starts = sorted(event["ts"] for event in events if event["name"] == "model_run")
    runs: list[Counter[tuple[str, str]]] = [Counter() for _ in starts]
    for event in events:
        if event["name"].endswith("_kernel_time") and (operator := event["args"]["op_name"]) not in _CONTAINERS:
            if run := bisect.bisect(starts, event["ts"]):
                runs[run - 1][operator, event["name"]] += event["dur"]
    each = len(runs) // count
    return [_shares(runs[feed * each : (feed + 1) * each]) for feed in range(count)]


def _shares(runs: Iterable[Mapping[tuple[str, str], int]]) -> dict[str, float]:
    """The trace has wall times, so each node counts by its quickest run, which was least disturbed."""
    least: dict[tuple[str, str], int] = {}
    for run in runs:
        least |= {node: min(taken, least.get(node, taken)) for node, taken in run.items()}
    totals: Counter[str] = Counter()
    for (operator, _), taken in least.items():
        totals[operator] += taken
    return {operator: taken / totals.total() for operator, taken in totals.most_common() if taken}

"""How much faster each tool's result runs than the original."""

from __future__ import annotations

import random
import statistics
import tempfile
import time
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

from benchmarks import feeds, runtime
from benchmarks.isolation import isolated
from benchmarks.models import Model
from benchmarks.results import Score
from benchmarks.scoring import Reference, attempt
from benchmarks.tools import Tool

_SENTENCES = {"1 x 16": partial(feeds.sentences, 1, 16), "8 x 128": partial(feeds.sentences, 8, 128)}
WORKLOADS = {
    "minilm": _SENTENCES,
    "minilm-dynamo": _SENTENCES,
    "smollm2-dynamo": {
        "prefill 128": partial(feeds.smollm2_tokens, 1, 128, 0),
        "decode, past 128": partial(feeds.smollm2_tokens, 1, 1, 128),
        "decode, past 1024": partial(feeds.smollm2_tokens, 1, 1, 1024),
    },
}

_LOADS = 5
_FEWEST_ROUNDS = 5
_SECONDS = 6  # a quick workload goes on with more rounds for this long
_ORIGINAL = ""


def score_latency(model: Model, tools: Mapping[str, Tool]) -> Iterator[Score]:
    """The figures are speed-ups by workload. A tool that fails or breaks the model has none."""
    original = model.load()
    reference = Reference.of(original, model.feeds())
    with tempfile.TemporaryDirectory() as folder:
        paths = {name: Path(folder) / f"{name}.onnx" for name in tools}
        faults = {
            name: attempt(tool, original, model.name, paths[name]).error or reference.fault(paths[name])
            for name, tool in tools.items()
        }
        sound = {name: path for name, path in paths.items() if not faults[name]}
        # The model that a process loads first runs up to 8% slower, so each process starts with another.
        order = [(_ORIGINAL, model.path), *sound.items()]
        loads = [isolated(partial(_speedups, model, dict(order[i:] + order[:i]))) for i in range(_LOADS)]
    for name in tools:
        workloads = loads[0].get(name, {})
        speedups = {workload: statistics.median(load[name][workload] for load in loads) for workload in workloads}
        yield Score(name, model.name, model.group, speedups, faults[name])


def _speedups(model: Model, paths: Mapping[str, Path]) -> dict[str, dict[str, float]]:
    sessions = {name: runtime.session(path, optimized=True) for name, path in paths.items()}
    shuffler = random.Random(0)

    def one_round(feed: feeds.Feed) -> dict[str, float]:
        seconds = {}
        for name in shuffler.sample(list(sessions), len(sessions)):
            sessions[name].run(None, feed)  # the model before it has emptied the caches
            start = time.process_time()
            sessions[name].run(None, feed)
            seconds[name] = time.process_time() - start
        return seconds

    speedups: dict[str, dict[str, float]] = {name: {} for name in paths}
    for workload, make_feed in WORKLOADS[model.name].items():
        feed, deadline = make_feed(), time.process_time() + _SECONDS
        rounds = [one_round(feed) for _ in range(_FEWEST_ROUNDS)]
        while time.process_time() < deadline:
            rounds.append(one_round(feed))
        for name in paths:
            speedups[name][workload] = statistics.median(each[_ORIGINAL] / each[name] for each in rounds)
    return speedups

"""How much faster each tool's result runs than the original."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path

from benchmarks import feeds
from benchmarks.models import Model
from benchmarks.results import Score
from benchmarks.scoring import Reference, attempt
from benchmarks.tools import Tool
from symdims._benchmark.timing import speedups

_SENTENCES = {"1 x 16": partial(feeds.sentences, 1, 16), "8 x 128": partial(feeds.sentences, 8, 128)}
_PADDED = {"8 x 128": partial(feeds.sentences, 8, 128), "8 x 128 ragged": partial(feeds.ragged, 8, 128)}
WORKLOADS = {
    "minilm": _SENTENCES,
    "minilm-dynamo": _SENTENCES,
    "smollm2-dynamo": {
        "prefill 128": partial(feeds.smollm2_tokens, 1, 128, 0),
        "decode, past 128": partial(feeds.smollm2_tokens, 1, 1, 128),
        "decode, past 1024": partial(feeds.smollm2_tokens, 1, 1, 1024),
    },
    "reranker": _PADDED,
    "embedder": _PADDED,
    "smollm2-last": {"prefill 128": partial(feeds.smollm2_tokens, 1, 128, 0)},
}

_SECONDS = 300  # for which further loads lessen the noise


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
        workloads = {workload: make_feed() for workload, make_feed in WORKLOADS[model.name].items()}
        found = speedups(model.path.resolve(), list(sound.values()), list(workloads.values()), Path(folder), _SECONDS)
    ratios = {name: {w: each.ratio for w, each in zip(workloads, row)} for name, row in zip(sound, found)}
    for name in tools:
        yield Score(name, model.name, model.group, ratios.get(name, {}), faults[name])

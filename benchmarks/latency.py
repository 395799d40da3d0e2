"""How much faster each tool's result runs than the original."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path

from benchmarks import feeds
from benchmarks.models import Model
from benchmarks.results import Score
from benchmarks.scoring import Change, Reference, attempt
from benchmarks.tools import Tool
from symdims._benchmark.timing import speedups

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
_RAGGED = {"8 x 128 ragged": partial(feeds.ragged, 8, 128)}
_SKEWED = {"16 x 512 skewed": partial(feeds.skewed, 16, 512)}
SERVING = {
    "reranker": {
        "8 x 128": partial(feeds.sentences, 8, 128),
        **_RAGGED,
        **_SKEWED,
        "32 x 64 skewed": partial(feeds.skewed, 32, 64),
    },
    "embedder": {**_RAGGED, **_SKEWED},
    "piper": {"10 phonemes": partial(feeds.phonemes, 1, 10), "100 phonemes": partial(feeds.phonemes, 1, 100)},
    "wav2vec2": {"3 s": partial(feeds.waveform, 1, 48000)},
    "whisper-encoder": {"30 s": partial(feeds.spectrogram, 1)},
    "silero-vad": {"1 chunk": partial(feeds.audio_chunk, 1, 576, 16000)},
    "vit": {"224 x 224": partial(feeds.image, 1, 224, 224)},
    "dinov2-small.ts": {"224 x 224": partial(feeds.image, 1, 224, 224)},
    "ocr-det": {"640 x 640": partial(feeds.image, 1, 640, 640, name="x")},
    "ocr-rec": {"6 lines": partial(feeds.image, 6, 48, 320, name="x")},
}
Workloads = Mapping[str, Mapping[str, Callable[[], feeds.Feed]]]  # by model, then by the name of the row


def score_latency(
    model: Model,
    tools: Mapping[str, Tool],
    rows: Workloads = WORKLOADS,
    seconds: float = 120,
    changes: Mapping[str, Change] | None = None,
) -> Iterator[Score]:
    """Yield each tool's speed-ups by workload. A tool that fails or breaks the model has none.

    For so many `seconds`, further loads of the models lessen the noise. `changes` has the tools
    that are asked to change the outputs, and says how.
    """
    original = model.load()
    references = dict.fromkeys(tools, Reference.of(original, model.feeds()))
    for name, change in (changes or {}).items():
        references[name] = references[name].changed(change)
    with tempfile.TemporaryDirectory() as folder:
        paths = {name: Path(folder) / f"{name}.onnx" for name in tools}
        faults = {}
        for name, tool in tools.items():
            faults[name] = attempt(tool, original, model.name, paths[name]).error or references[name].fault(paths[name])
        sound = {name: path for name, path in paths.items() if not faults[name]}
        workloads = {workload: make_feed() for workload, make_feed in rows[model.name].items()}
        found = speedups(model.path.resolve(), list(sound.values()), list(workloads.values()), Path(folder), seconds)
    ratios = {name: {w: each.ratio for w, each in zip(workloads, row)} for name, row in zip(sound, found)}
    for name in tools:
        yield Score(name, model.name, model.group, ratios.get(name, {}), faults[name])

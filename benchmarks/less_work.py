"""Time the flags that change a model's outputs so that it can do less work."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import onnx

import symdims
from benchmarks import feeds, latency, tools
from benchmarks.models import Model
from benchmarks.results import Score

_WITH_FLAG = "symdims cpu, with the flag"
_KEYWORDS: dict[str, dict[str, Any]] = {
    "minilm": {"pack": True},
    "smollm2-dynamo": {"keep": ["output[:, -1:]", "present.*"]},
}
WORKLOADS = {
    "minilm": {
        "`--pack`, 8 x 128 ragged": partial(feeds.ragged, 8, 128),
        "`--pack`, 8 x 128": partial(feeds.sentences, 8, 128),
    },
    "smollm2-dynamo": {"`--keep`, prefill 128": partial(feeds.smollm2_tokens, 1, 128, 0)},
}


def _optimize_with_flag(model: onnx.ModelProto, name: str) -> onnx.ModelProto:
    return symdims.optimize(model, target="cpu", **_KEYWORDS[name])


TOOLS: dict[str, tools.Loader] = {_WITH_FLAG: lambda: _optimize_with_flag, tools.CONTROL: tools.LATENCY[tools.CONTROL]}


def score_less_work(model: Model, loaded: Mapping[str, tools.Tool]) -> Iterator[Score]:
    expected = _zero_at_padding if "pack" in _KEYWORDS[model.name] else _last_logits
    return latency.score_latency(model, loaded, WORKLOADS, seconds=60, changes={_WITH_FLAG: expected})


def _zero_at_padding(feed: feeds.Feed, outputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    is_real = feed["attention_mask"][:, :, None] != 0
    return {name: np.where(is_real, hidden, 0) for name, hidden in outputs.items()}


def _last_logits(_: feeds.Feed, outputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {**outputs, "output": outputs["output"][:, -1:]}

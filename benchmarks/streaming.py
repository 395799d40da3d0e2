"""How much sooner a streamed model gives a whole sequence, driven as docs/streaming.md tells a caller to."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import onnx

import symdims
from benchmarks import feeds, runtime
from benchmarks.isolation import isolated
from benchmarks.judge import is_close
from benchmarks.models import Model
from benchmarks.results import Score
from benchmarks.tools import Tool

_ROUNDS = 3
_TIMED_PREFIXES = 8  # They are evenly spread, and stand for all.


@dataclass(frozen=True)
class Sequence:
    """The last axis of the input named `streamed` is the dim `seq`."""

    make_feed: Callable[[], feeds.Feed]
    streamed: str
    piece: int
    output_axis: int


WORKLOADS = {
    "smollm2-uncached": Sequence(partial(feeds.words, 1, 128), "input_ids", piece=1, output_axis=1),
    "whisper-decoder": Sequence(partial(feeds.transcript, 1, 64), "input_ids", piece=1, output_axis=1),
    "piper-vocoder": Sequence(partial(feeds.frames, 1, 512), "frames", piece=32, output_axis=-1),
}


def score_streaming(model: Model, _: Mapping[str, Tool]) -> Iterator[Score]:
    """No peer can stream a model, so there is only symdims' score."""
    yield isolated(partial(_score, model, WORKLOADS[model.name]))


def _score(model: Model, sequence: Sequence) -> Score:
    proto = model.load()
    once, step = symdims.stream(proto, "seq", target="cpu")
    caller = _Caller(_Session(proto), _Session(once) if once else None, _Session(step), sequence)
    if not caller.pieces_match_whole():
        return Score("symdims cpu", model.name, model.group, {}, "the pieces differ from the whole")
    rounds = [caller.speedups() for _ in range(_ROUNDS)]
    figures = {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}
    return Score("symdims cpu", model.name, model.group, figures)


class _Session:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.session = runtime.session(model, optimized=True)
        self.inputs = {each.name: each.type.tensor_type for each in model.graph.input}
        self.outputs = [each.name for each in model.graph.output]

    def run(self, feed: feeds.Feed) -> feeds.Feed:
        """Take the model's inputs from `feed`, which may hold more."""
        arrays = self.session.run(self.outputs, {name: feed[name] for name in self.inputs})
        return dict(zip(self.outputs, arrays))

    def first_state(self) -> feeds.Feed:
        """The state starts as zeros, at a batch of 1 and with no position so far."""
        state = {}
        for name, tensor in self.inputs.items():
            if name.startswith("past."):
                shape = [1 if dim.dim_param == "batch" else dim.dim_value for dim in tensor.shape.dim]
                state[name] = np.zeros(shape, onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
        return state


class _Caller:
    def __init__(self, original: _Session, once: _Session | None, step: _Session, sequence: Sequence) -> None:
        self.original = original
        self.once = once
        self.step = step
        self.sequence = sequence
        self.feed = sequence.make_feed()
        length = self.feed[sequence.streamed].shape[-1]
        self.ends = range(sequence.piece, length + 1, sequence.piece)

    def pieces_match_whole(self) -> bool:
        whole = self.original.run(self.feed)["output"]
        joined = np.concatenate(list(self._pieces()), self.sequence.output_axis)
        return is_close(whole, joined, quantized=False)

    def speedups(self) -> dict[str, float]:
        stride = len(self.ends) // _TIMED_PREFIXES
        prefixes = [self._between(0, end) for end in self.ends[stride // 2 :: stride]]
        per_prefix = statistics.mean(_seconds(partial(self.original.run, prefix)) for prefix in prefixes)
        whole = _seconds(lambda: self.original.run(self.feed))
        streamed = _seconds(lambda: list(self._pieces()))
        first = _seconds(lambda: next(self._pieces()))
        return {"prefixes": len(self.ends) * per_prefix / streamed, "whole": whole / streamed, "first": whole / first}

    def _pieces(self) -> Iterator[np.ndarray]:
        computed_once = self.once.run(self.feed) if self.once else {}
        state = self.step.first_state()
        for end in self.ends:
            piece = self._between(end - self.sequence.piece, end)
            last = {"last": np.array(end == self.ends[-1])}
            outputs = self.step.run(piece | computed_once | state | last)
            state = {name: outputs[name.replace("past.", "present.", 1)] for name in state}
            yield outputs["output"]

    def _between(self, start: int, end: int) -> feeds.Feed:
        name = self.sequence.streamed
        return self.feed | {name: np.ascontiguousarray(self.feed[name][..., start:end])}


def _seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start

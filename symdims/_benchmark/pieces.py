"""This module times a whole sequence: piece by piece, and with the original."""

from __future__ import annotations

import contextlib
import statistics
from typing import NamedTuple

from symdims._verify.copies import Copies
from symdims._verify.inputs.feeds import Feed
from symdims._verify.pieces import StreamedModels
from symdims._verify.runtime import Failed, Runtime

_SAMPLES = 6  # So many calls are timed, evenly spread, and stand for all.
_SIGNAL_PIECES = 16


class SequenceTiming(NamedTuple):
    """These are the seconds for one whole sequence."""

    length: int
    piece: int
    streamed: float  # This includes the once model.
    prefixes: float  # The original runs on all input so far for each piece.
    whole: float  # The original runs once, after the last piece.


def time_sequence(original: Runtime, models: StreamedModels, feed: Feed) -> SequenceTiming:
    """Tokens come one by one, and a signal in 16 pieces. `original` holds that model."""
    length = models.length(feed)
    has_tokens = any(feed[name].dtype.kind in "iu" for name in models.record.inputs)
    piece = 1 if has_tokens else max(length // _SIGNAL_PIECES, 1)
    starts = range(0, length, piece)
    stride = max(len(starts) // _SAMPLES, 1)
    sampled = [(start, min(start + piece, length)) for start in starts[stride // 2 :: stride]]

    with Runtime(original.folder) as runtime:
        once = 0.0
        if models.once is not None:
            runtime.open_for_timing(Copies(models.once, runtime.folder).whole)
            once = runtime.time(models.once_feed(feed), 1)
        runtime_feed = models.with_once(feed, runtime.run)
        runtime.open_for_timing(Copies(models.step, runtime.folder).whole)
        steps = []
        prefixes = []
        for start, end in sampled:
            *_, (inputs, _) = models.calls(runtime_feed, [start, end] if start else [end], runtime.run)
            steps.append(runtime.time(inputs, 1))
            with contextlib.suppress(Failed):  # The original may need a least length.
                prefixes.append(original.time(models.piece(feed, 0, end), 1))
    whole = original.time(feed, 1)
    calls = len(starts)
    streamed = once + calls * statistics.mean(steps)
    return SequenceTiming(length, piece, streamed, calls * statistics.mean(prefixes or [whole]), whole)

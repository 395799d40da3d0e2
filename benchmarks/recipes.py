"""What a recipe for a model is, and the sizes and dynamic axes that recipes share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.feeds import Feed


@dataclass(frozen=True)
class Recipe:
    write: Callable[[Path], None]
    feed: Callable[..., Feed]
    sizes: Sequence[tuple[int, ...]]  # the arguments of `feed`
    needs: Sequence[str] = ()  # optional modules


EXPORTERS = ("torch", "transformers")

TEXT_SIZES = [(1, 7), (3, 7), (3, 13), (2, 20), (1, 1)]
DECODER_SIZES = [(1, 5, 0), (2, 5, 0), (1, 1, 7), (2, 1, 7), (3, 4, 11)]

_TEXT = {0: "batch", 1: "seq"}
TEXT_AXES = {"input_ids": _TEXT, "attention_mask": _TEXT, "token_type_ids": _TEXT}
DECODER_AXES = {
    "input_ids": _TEXT,
    "attention_mask": {0: "batch", 1: "total"},
    "position_ids": _TEXT,
    "past_key_values": {0: "batch", 2: "past"},
}

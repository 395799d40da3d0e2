"""A packed model must give the original's outputs, with one number at the padded positions."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from symdims._transforms.records.base import NoReference, Record, Run, Shapes, Tensors


@dataclass(frozen=True)
class PackRecord(Record):
    """The model skips the positions at which the input `mask` holds the number `padding`."""

    KEY = "pack"

    mask: str
    padding: int
    # The batch and length axes of each output that changes. An output of a batch of 1 may lack the first.
    zeroed: Mapping[str, Sequence[tuple[int | None, int]]]
    # What such an output holds at padded positions, if the model's own masking turns the 0 into another number.
    fills: Mapping[str, float] = field(default_factory=dict)
    # Stored models may promise an output only where these positions are real. None stands for all of them.
    picked: Mapping[str, Sequence[int] | None] = field(default_factory=dict)
    # In stored models, inner tensors may have their old names although their padded positions have changed.
    renamed: bool = True

    @classmethod
    def from_json(cls, data: Any) -> PackRecord:
        zeroed: dict[str, list[tuple[int | None, int]]] = {}
        for name, pairs in dict(data["zeroed"]).items():
            zeroed[name] = []
            for rows, positions in pairs:
                zeroed[name].append((None if rows is None else int(rows), int(positions)))
        fills = {name: float(number) for name, number in dict(data.get("fills", {})).items()}
        picked: dict[str, list[int] | None] = {}
        for name, positions in dict(data["picked"]).items():
            picked[name] = None if positions is None else list(map(int, positions))
        return cls(str(data["mask"]), int(data["padding"]), zeroed, fills, picked, bool(data.get("renamed")))

    def to_json(self) -> Any:
        zeroed = {name: list(map(list, pairs)) for name, pairs in self.zeroed.items()}
        data = {"mask": self.mask, "padding": self.padding, "zeroed": zeroed, "picked": dict(self.picked)}
        if self.renamed:
            data["renamed"] = True
        if self.fills:
            data["fills"] = {name: _json_number(number) for name, number in self.fills.items()}
        return data

    def keeps_inner_tensors(self) -> bool:
        return self.renamed

    def expected(self, feed: Tensors, run: Run) -> Tensors:
        if self.mask not in feed:
            raise NoReference(f"the inputs lack the mask {self.mask!r}")
        is_padded = feed[self.mask] == self.padding
        for positions in self.picked.values():
            taken = is_padded if positions is None else is_padded[:, positions]
            if taken.any():
                raise NoReference("the release that packed this model did not compute the padded position it reads")

        tensors = dict(run(feed))
        for name in self.zeroed.keys() & tensors.keys():
            output = tensors[name]
            fill = np.array(self.fills.get(name, 0), output.dtype)
            indices = np.indices(output.shape, sparse=True)
            for row_axis, position_axis in self.zeroed[name]:
                rows = 0 if row_axis is None else indices[row_axis]
                output = np.where(is_padded[rows, indices[position_axis]], fill, output)
            tensors[name] = output
        return tensors

    def more_feeds(self, feeds: Sequence[Tensors], inputs: Shapes) -> list[Tensors]:
        """Return the feed with the longest mask again, padded in each way that packing tells apart."""
        usable = [feed for feed in feeds if self.mask in feed and feed[self.mask].size > 0]
        if not usable:
            return []
        feed = max(usable, key=lambda each: each[self.mask].shape[::-1])
        mask = feed[self.mask]
        batch, length = mask.shape
        rows = _ways_to_pad(length)
        more = []
        for first in range(0, len(rows), batch):
            is_padded = np.resize(rows[first:], mask.shape)
            padded_mask = np.where(is_padded, self.padding, 1 - self.padding)
            more.append(feed | {self.mask: padded_mask.astype(mask.dtype)})
        return more


def _ways_to_pad(length: int) -> NDArray[np.bool_]:
    """Return four rows that are true at padding: on the right, on the left, with holes, and everywhere."""
    positions = np.arange(length)
    right = positions > (length - 1) // 2
    return np.stack([right, right[::-1], positions % 2 == 1, positions >= 0])


def _json_number(number: float) -> float | str:
    """JSON has no infinity, so that is stored as the text which `float` reads."""
    return number if math.isfinite(number) else str(number)

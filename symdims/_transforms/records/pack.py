"""What a packed model must give: the original's outputs, with zeros at the padded positions."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from symdims._transforms.records.base import NoReference, Record, Run, Tensors


@dataclass(frozen=True)
class PackRecord(Record):
    KEY = "pack"
    KEEPS_INNER_TENSORS = False

    mask: str
    padding: int  # The number in the mask that marks a padded position.
    zeroed: Mapping[str, Sequence[tuple[int | None, int]]]  # The batch and length axes of each output.
    picked: Mapping[str, Sequence[int] | None]  # The single positions that an output takes.

    @classmethod
    def from_json(cls, data: Any) -> PackRecord:
        zeroed = {}
        for name, pairs in data["zeroed"].items():
            zeroed[name] = [(rows if rows is None else int(rows), int(positions)) for rows, positions in pairs]
        return cls(str(data["mask"]), int(data["padding"]), zeroed, dict(data["picked"]))

    def to_json(self) -> Any:
        zeroed = {name: list(map(list, pairs)) for name, pairs in self.zeroed.items()}
        return dataclasses.asdict(self) | {"zeroed": zeroed}

    def expected(self, feed: Tensors, run: Run) -> Tensors:
        is_real = feed[self.mask] != self.padding
        for taken in self.picked.values():
            if not is_real[:, slice(None) if taken is None else list(taken)].all():
                raise NoReference("an output takes a padded position")
        tensors = dict(run(feed))
        for name in self.zeroed.keys() & tensors.keys():
            for rows, positions in self.zeroed[name]:
                indices = np.indices(tensors[name].shape, sparse=True)
                flags = is_real[0 if rows is None else indices[rows], indices[positions]]
                tensors[name] = np.where(flags, tensors[name], np.zeros((), tensors[name].dtype))
        return tensors

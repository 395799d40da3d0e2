"""A streamed model must give, piece by piece, what the original gives for the whole input."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from symdims._transforms.records.base import Record, Run, Tensors


@dataclass(frozen=True)
class StreamRecord(Record):
    """The step model stores this. It tells a caller how to cut the inputs and join the outputs."""

    KEY = "stream"

    dim: str
    inputs: Mapping[str, int]  # The axis along which each streamed input is cut.
    output_axes: Mapping[str, int | None]  # None for an output that is given for all input so far.
    state: tuple[str, ...]  # Each is the input "past.NAME" and the output "present.NAME".
    looks_ahead: bool  # The step takes the input "last".
    look_ahead: int = 0  # An output is final so many input positions later.
    constraints: tuple[str, ...] = ()  # Here `dim` is the length of all pieces together.
    padding: tuple[str, int] | None = None  # An input, and the number that it holds at padded positions.
    # These may differ from the original's at padded positions. Each comes with its batch axis.
    padded_outputs: Mapping[str, int | None] = field(default_factory=dict)

    @classmethod
    def from_json(cls, data: Any) -> StreamRecord:
        padding = data["padding"]
        return cls(
            dim=str(data["dim"]),
            inputs={name: int(axis) for name, axis in data["inputs"].items()},
            output_axes=_optional_axes(data["output_axes"]),
            state=tuple(map(str, data["state"])),
            looks_ahead=bool(data["looks_ahead"]),
            look_ahead=int(data["look_ahead"]),
            constraints=tuple(map(str, data["constraints"])),
            padding=None if padding is None else (str(padding[0]), int(padding[1])),
            padded_outputs=_optional_axes(data["padded_outputs"]),
        )

    def to_json(self) -> Any:
        return dataclasses.asdict(self)

    def keeps_inner_tensors(self) -> bool:
        return False

    def expected(self, feed: Tensors, run: Run) -> Tensors:
        """Return what the joined outputs must be, at the positions that are not `hidden`."""
        return run(feed)

    def hidden(self, feed: Tensors, name: str, shape: tuple[int, ...]) -> NDArray[np.bool_]:
        """Mark the elements of an output that stand at padded positions."""
        if self.padding is None or name not in self.padded_outputs:
            return np.zeros(shape, bool)
        source, number = self.padding
        is_padded = np.moveaxis(np.atleast_2d(feed[source] == number), self.inputs[source] - feed[source].ndim, 1)
        batch_axis, time_axis = self.padded_outputs[name], self.output_axes[name]
        if time_axis is None:  # The output is that of the last position.
            is_padded = is_padded[:, -1:]
        else:
            is_padded = is_padded.repeat(shape[time_axis] // is_padded.shape[1], axis=1)
        if batch_axis is None or shape[batch_axis] != len(is_padded):
            is_padded = is_padded.max(axis=0, keepdims=True)
        index: list[Any] = [0, 0]
        grids = np.indices(shape, sparse=True)
        if batch_axis is not None and len(is_padded) > 1:
            index[0] = grids[batch_axis]
        if time_axis is not None:
            index[1] = grids[time_axis]
        return np.broadcast_to(is_padded[tuple(index)], shape)


def _optional_axes(data: Any) -> dict[str, int | None]:
    return {name: None if axis is None else int(axis) for name, axis in data.items()}

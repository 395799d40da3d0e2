"""A model with freed axes must give, for each row of a batch, what the original gives for it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from symdims._algebra.printer import PLAIN_NAME
from symdims._transforms.records.base import NoReference, Record, Run, Shapes, Tensors


@dataclass(frozen=True)
class FreedDim:
    """This input dim was the number `size`, on these `axes` of each input."""

    name: str
    size: int
    axes: Mapping[str, Sequence[int]]

    def size_in(self, feed: Tensors) -> int:
        for name, axes in self.axes.items():
            if name in feed and axes[0] < np.ndim(feed[name]):
                return int(np.shape(feed[name])[axes[0]])
        return self.size

    def declared_in(self, inputs: Shapes) -> int | str | None:
        """Return what the dim is now: it may have been renamed or pinned since."""
        for name, axes in self.axes.items():
            if axes[0] < len(inputs.get(name, ())):
                return inputs[name][axes[0]]
        return self.size


@dataclass(frozen=True)
class FreedBatch(FreedDim):
    blocks: Mapping[str, int] = field(default_factory=dict)  # How often an output's axis holds the batch.
    outputs: Mapping[str, int] | None = None  # The axis of each output that has one. None if unknown.


@dataclass(frozen=True)
class DynamicRecord(Record):
    KEY = "dynamic"

    batches: tuple[FreedBatch, ...] = ()
    lengths: tuple[FreedDim, ...] = ()
    guesses: tuple[str, ...] = ()  # What freeing the lengths could not prove, each as a clause for the user.

    @classmethod
    def from_json(cls, data: Any) -> DynamicRecord:
        batches = []
        for entry in data["batches"]:
            outputs = None
            if entry.get("outputs") is not None:
                outputs = _numbers(entry["outputs"], least=0)
            batches.append(FreedBatch(*_read_dim(entry), _numbers(entry.get("blocks", {}), least=1), outputs))
        lengths = [FreedDim(*_read_dim(entry)) for entry in data["lengths"]]
        return cls(tuple(batches), tuple(lengths), tuple(map(str, data.get("guesses", ()))))

    def to_json(self) -> Any:
        return {
            "batches": [dataclasses.asdict(batch) for batch in self.batches],
            "lengths": [dataclasses.asdict(length) for length in self.lengths],
            "guesses": list(self.guesses),
        }

    def with_output_axes(self, inputs: Shapes, outputs: Shapes) -> DynamicRecord:
        """Older records lack the batch axes of the outputs. The model's declared dims show them."""
        batches = []
        for batch in self.batches:
            name = batch.declared_in(inputs)
            if batch.outputs is None and isinstance(name, str):
                batch = dataclasses.replace(batch, outputs=_axes_with(name, outputs))
            batches.append(batch)
        return dataclasses.replace(self, batches=tuple(batches))

    def expected(self, feed: Tensors, run: Run) -> Tensors:
        for length in self.lengths:
            if length.size_in(feed) != length.size:
                raise NoReference(f"the original only takes {length.name}={length.size}")
        compute: Callable[[Tensors], Tensors] = run
        for batch in self.batches:
            compute = partial(_row_by_row, batch, compute)
        return compute(feed)

    def new_dims(self) -> list[str]:
        return [dim.name for dim in (*self.batches, *self.lengths)]

    def more_feeds(self, feeds: Sequence[Tensors], inputs: Shapes) -> list[Tensors]:
        """Make a larger and a smaller batch from the rows of `feeds`."""
        if not self.batches or not feeds:
            return []
        alike = [feed for feed in feeds if _shapes(feed) == _shapes(feeds[0])]
        made: list[Tensors] = []
        for size, other_size in ((3, 4), (1, 2)):
            sources = alike
            for batch in self.batches:
                wanted = batch.declared_in(inputs)
                if not isinstance(wanted, int):
                    wanted = other_size if size == batch.size else size
                sources = [_with_rows(sources, batch, wanted)]
            if all(_shapes(sources[0]) != _shapes(feed) for feed in (*feeds, *made)):
                made.append(sources[0])
        return made

    def unconfirmed(self, compared: Sequence[Tensors], inputs: Shapes) -> str | None:
        def is_untested(dim: FreedDim) -> bool:
            is_free = dim.declared_in(inputs) != dim.size
            return is_free and all(dim.size_in(feed) == dim.size for feed in compared)

        lengths = [f"{length.name}={length.size}" for length in self.lengths if is_untested(length)]
        if lengths:
            text = f"the original only takes {', '.join(lengths)}, so give inputs with expected outputs at other sizes"
            if self.guesses:
                text += f"; guessed: {'; '.join(self.guesses)}"
            return text
        for batch in filter(is_untested, self.batches):
            return f"no row could be compared at another {batch.name!r} than {batch.size}"
        return None


def _read_dim(entry: Any) -> tuple[str, int, dict[str, list[int]]]:
    axes = {}
    for name, own in entry["axes"].items():
        axes[name] = [int(axis) for axis in own]
        if min(axes[name]) < 0:
            raise ValueError("an axis is negative")
    if int(entry["size"]) < 1:
        raise ValueError("an exported size is at least 1")
    return str(entry["name"]), int(entry["size"]), axes


def _numbers(data: Any, *, least: int) -> dict[str, int]:
    numbers = {name: int(number) for name, number in data.items()}
    if any(number < least for number in numbers.values()):
        raise ValueError(f"a number is below {least}")
    return numbers


def _axes_with(dim_name: str, outputs: Shapes) -> dict[str, int]:
    axes: dict[str, int] = {}
    for name, dims in outputs.items():
        for axis, dim in enumerate(dims):
            if isinstance(dim, str) and dim_name in PLAIN_NAME.findall(dim):
                axes.setdefault(name, axis)
    return axes


def _row_by_row(batch: FreedBatch, compute: Callable[[Tensors], Tensors], feed: Tensors) -> Tensors:
    """Run the rows in groups of the exported size. The last group is filled up with the first rows."""
    count = batch.size_in(feed)
    if count == batch.size:
        return compute(feed)
    if count == 0 or batch.outputs is None:
        raise NoReference(f"the original only takes {batch.name}={batch.size}")
    groups = []
    for start in range(0, count, batch.size):
        rows = np.arange(start, start + batch.size) % count
        group = dict(feed)
        for name in batch.axes.keys() & feed.keys():
            group[name] = feed[name].take(rows, batch.axes[name][0])
        groups.append(compute(group))

    # An output without the batch is the same for every group. If it wrongly has the first row's, the last shows that.
    tensors = dict(groups[-1])
    for name in batch.outputs.keys() & tensors.keys():
        parts = [group[name] for group in groups]
        try:
            tensors[name] = _joined(parts, batch.outputs[name], batch.blocks.get(name, 1), batch.size, count)
        except (ValueError, IndexError, AttributeError):
            raise NoReference(f"the rows of {name!r} cannot be joined") from None
    return tensors


def _joined(parts: Sequence[Any], axis: int, blocks: int, rows: int, count: int) -> Any:
    """Join parts whose `axis` is [blocks, rows, rest], and keep the first `count` rows."""
    shape = parts[0].shape
    before, after = shape[:axis], shape[axis + 1 :]
    rest = shape[axis] // (blocks * rows)
    apart = [part.reshape(math.prod(before) * blocks, rows, rest, *after) for part in parts]
    joined = np.concatenate(apart, axis=1)[:, :count]
    return joined.reshape(*before, blocks * count * rest, *after)


def _shapes(feed: Tensors) -> dict[str, Any]:
    return {name: getattr(array, "shape", None) for name, array in feed.items()}


def _with_rows(sources: Sequence[Tensors], batch: FreedBatch, count: int) -> Tensors:
    """Make a feed of `count` rows. No two are alike, so that a row in the wrong place shows."""
    feed = dict(sources[0])
    for name in batch.axes.keys() & feed.keys():
        axis = batch.axes[name][0]
        parts = [_varied(sources[turn % len(sources)][name], turn) for turn in range(max(count, 1))]
        feed[name] = np.concatenate(parts, axis).take(np.arange(count), axis)
    return feed


def _varied(array: Any, shift: int) -> Any:
    """Return the same values in another order, which the original is likely to accept as well."""
    is_mask = array.dtype.kind != "f" and len(np.unique(array)) <= 2
    if is_mask or array.size < 5 or array.ndim < 2:
        return array
    return np.roll(array, shift, axis=-1)

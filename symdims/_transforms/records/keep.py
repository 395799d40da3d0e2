"""After `keep`, a model must give the named tensors, as NumPy itself indexes them."""

from __future__ import annotations

import fnmatch
from collections.abc import Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import Any

import numpy as np

from symdims._transforms.records.base import NoReference, Record, Run, Tensors


@dataclass(frozen=True)
class KeepRecord(Record):
    """The requests are stored as typed, and are read here a second time, apart from `keep`."""

    KEY = "keep"

    requests: tuple[str, ...]

    @classmethod
    def from_json(cls, data: Any) -> KeepRecord:
        if not isinstance(data, list) or not all(isinstance(request, str) for request in data):
            raise TypeError("the requests are a list of texts")
        return cls(tuple(data))

    def to_json(self) -> Any:
        return list(self.requests)

    def outputs(self, before: Run) -> list[str]:
        indices = self._indices(before)
        old = [name for name in before.outputs if name in indices]
        return old + [name for name in indices if name not in before.outputs]

    def expected(self, feed: Tensors, run: Run) -> Tensors:
        tensors = dict(run(feed))
        for name, index in self._indices(run).items():
            if index and name in tensors:
                try:
                    tensors[name] = np.asarray(tensors[name][index], tensors[name].dtype)
                except IndexError:
                    raise NoReference(f"{name!r} lacks the position that is kept") from None
        return tensors

    def _indices(self, before: Run) -> dict[str, tuple[Any, ...]]:
        """Return the index of each kept tensor. An exact name wins over a glob."""
        names = [*before.outputs, *before.inner]
        by_glob = {}
        by_name = {}
        for request in self.requests:
            name, index = _name_and_index(request, names)
            if name in names:
                by_name[name] = index
                continue
            matches = _matching(name, before.outputs) or _matching(name, before.inner)
            if not matches:
                raise NoReference(f"the original has no tensor that matches {name!r}")
            by_glob.update(dict.fromkeys(matches, index))
        return by_glob | by_name


def _matching(glob: str, names: Sequence[str]) -> list[str]:
    pattern = glob.replace("[", "[[]")  # A bracket is part of the name.
    return [name for name in names if fnmatch.fnmatchcase(name, pattern)]


def _name_and_index(request: str, names: Sequence[str]) -> tuple[str, tuple[Any, ...]]:
    if request in names:
        return request, ()
    text = request.strip()
    if text in names or "[" not in text or not text.endswith("]"):
        return text, ()
    name, items = text[:-1].rsplit("[", 1)
    if name not in names:
        name = name.strip()
    items = "".join(items.split()).replace("\u2212", "-").replace("\u2026", "...")
    try:
        return name, tuple(_index_item(item) for item in items.removesuffix(",").split(","))
    except (ValueError, TypeError):
        raise NoReference(f"the stored request {request!r} cannot be read") from None


def _index_item(text: str) -> int | slice | EllipsisType:
    if text == "...":
        return ...
    if ":" not in text:
        return int(text)
    return slice(*(int(bound) if bound else None for bound in text.split(":")))

"""The dim names that a model uses, and fresh ones that collide with none of them."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator

import onnx_ir as ir

from symdims._graph.walks import defined_values

_PLACEHOLDERS = frozenset([None, "", "?", "None", "-1"])
_WORD = re.compile(r"\w+")


def declared_dim(dim: int | ir.SymbolicDim) -> int | str | None:
    """The number or name that `dim` states; None for each of the ways to write "unknown"."""
    if isinstance(dim, int):
        return dim if dim >= 0 else None
    return None if dim.value in _PLACEHOLDERS else dim.value


class NamePool:
    """Hands out names that no dim of `model` has or mentions. The model is read when the first is needed."""

    def __init__(self, model: ir.Model, reserved: Iterable[str] = ()) -> None:
        self._model = model
        self._reserved = list(reserved)
        self._taken: set[str] | None = None
        self._counts: Counter[str] = Counter()

    def fresh(self, stem: str) -> str:
        if self._taken is None:
            texts = {*self._reserved, *self._declared_names()}
            self._taken = texts.union(*map(_WORD.findall, texts))
        stem = re.sub(r"\W+|^(?=\d)", "_", stem[-40:], flags=re.ASCII)
        while (name := f"{stem}_{self._counts[stem]}") in self._taken:
            self._counts[stem] += 1
        self._taken.add(name)
        return name

    def _declared_names(self) -> Iterator[str]:
        for graph in (self._model.graph, *(function.graph for function in self._model.functions.values())):
            for value in defined_values(graph):
                for dim in value.shape.dims if value.shape is not None else ():
                    if not isinstance(dim, int) and dim.value:
                        yield dim.value

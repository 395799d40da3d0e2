"""Hold the dims that the rewritten model declares against the real ones."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from symdims._algebra.expr import Dim
from symdims._algebra.parser import ParseError, parse
from symdims._graphs import defined_values
from symdims._inference.declared import declared_dims, is_own_name
from symdims._inference.premises import Metadata
from symdims._verify.inputs.feeds import Feed
from symdims._verify.inputs.space import Sizes, size_at

Declared: TypeAlias = tuple[int | str | None, ...]
Sighting: TypeAlias = tuple[str, Declared, tuple[int, ...]]  # A value's name, its declared dims and its real ones.


class Claims:
    """What the original declares in the same place is not the rewrite's claim, and may be stale."""

    def __init__(self, original: ir.Model, rewritten: ir.Model) -> None:
        self._inputs = {
            value.name or "": tuple(dims) for value in rewritten.graph.inputs if (dims := declared_dims(value))
        }
        self._input_names = dict.fromkeys(dim for dims in self._inputs.values() for dim in dims if isinstance(dim, str))
        self._inherited: dict[tuple[str | None, int], set[tuple[int, int | str | None]]] = {}  # By name and rank.
        for value in defined_values(original.graph):
            if (dims := declared_dims(value)) is not None:
                self._inherited.setdefault((value.name, len(dims)), set()).update(enumerate(dims))
        self._plain_names = Metadata.read(rewritten).formulas
        self._formula = cache(self._read_formula)

    def first_false(self, feed: Feed, computed: Sequence[Sighting]) -> str | None:
        arrays = {name: array for name, array in feed.items() if isinstance(array, np.ndarray)}
        sightings = [(name, dims, arrays[name].shape) for name, dims in self._inputs.items() if name in arrays]
        sightings += computed
        sizes = self._meanings(sightings)
        for name, dims, shape in sightings:
            if not self._holds(name, dims, shape, sizes):
                claimed = ", ".join("?" if dim is None else str(dim) for dim in dims)
                return f"{name!r} is declared as [{claimed}] but is {list(shape)}"
        return None

    def _meanings(self, sightings: Sequence[Sighting]) -> Sizes:
        """A name means the size of the first axis that bears it, and a formula what it computes."""
        sizes: Sizes = {}
        for _, dims, shape in sightings:
            for dim, size in zip(dims, shape):
                if isinstance(dim, str):
                    sizes.setdefault(dim, size)
        computed = {text: size_at(formula, sizes) for text in sizes if (formula := self._formula(text)) is not None}
        return sizes | {text: size for text, size in computed.items() if size is not None}

    def _holds(self, name: str, dims: Declared, shape: tuple[int, ...], sizes: Sizes) -> bool:
        if len(dims) != len(shape):
            return (name, len(dims)) in self._inherited
        inherited = self._inherited.get((name, len(dims)), set())
        return all(
            dim is None or (sizes[dim] if isinstance(dim, str) else dim) == size or (axis, dim) in inherited
            for axis, (dim, size) in enumerate(zip(dims, shape))
        )

    def _read_formula(self, text: str) -> Dim | None:
        text = self._plain_names.get(text, text)
        if is_own_name(text, self._input_names):
            return None
        try:
            return parse(text, [name for name in self._input_names if name != text])
        except (ParseError, ZeroDivisionError):
            return None

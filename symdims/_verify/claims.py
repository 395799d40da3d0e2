"""Hold the dims that the rewritten model declares against the real ones."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx_ir as ir

from symdims._verify.feeds import Feed
from symdims._verify.space import Sizes, size_at
from symdims.algebra.expr import Dim
from symdims.algebra.parser import ParseError, parse
from symdims.inference.declared import declared_dims, is_own_name
from symdims.inference.premises import Stored


class Claims:
    """Those of the main graph. A dim that the original declares in the same place is not the rewrite's claim."""

    def __init__(self, original: ir.Model, rewritten: ir.Model) -> None:
        self._inputs = _declared(rewritten.graph.inputs)
        self._computed = _declared(_computed_tensors(rewritten.graph))
        self._inherited = _declared([*original.graph.inputs, *_computed_tensors(original.graph)])
        self._formulas = Stored.read(rewritten).formulas
        texts = [dim for dims in self._inputs.values() for dim in dims if isinstance(dim, str)]
        self._input_names = dict.fromkeys(texts)
        self._formula = cache(self._read_formula)
        self.probed = list(self._computed)

    def first_false(self, feed: Feed, real_shapes: Sequence[Any]) -> str | None:
        """Describe a false claim, given the real shapes of the values in `probed`."""
        fed = [(name, dims, feed[name].shape) for name, dims in self._inputs.items() if _is_array(feed.get(name))]
        computed = [(*claim, tuple(shape.tolist())) for claim, shape in zip(self._computed.items(), real_shapes)]
        sizes: Sizes = {}  # A name means the size of the first axis that bears it.
        for _, dims, shape in fed + computed:
            for dim, size in zip(dims, shape):
                if isinstance(dim, str):
                    sizes.setdefault(dim, size)
        meanings = {text: size_at(formula, sizes) for text in sizes if (formula := self._formula(text)) is not None}
        sizes |= {text: size for text, size in meanings.items() if size is not None}
        for name, dims, shape in fed + computed:
            if not self._holds(name, dims, shape, sizes):
                claimed = ", ".join("?" if dim is None else str(dim) for dim in dims)
                return f"{name!r} is declared as [{claimed}] but is {list(shape)}"
        return None

    def _holds(self, name: str, dims: list[int | str | None], shape: tuple[int, ...], sizes: Sizes) -> bool:
        inherited = self._inherited.get(name)
        if inherited is None or len(inherited) != len(dims):
            if len(dims) != len(shape):
                return False
            inherited = [None] * len(dims)
        return all(
            dim in (None, old, size) or (isinstance(dim, str) and sizes[dim] == size)
            for dim, old, size in zip(dims, inherited, shape)
        )

    def _read_formula(self, text: str) -> Dim | None:
        text = self._formulas.get(text, text)
        if is_own_name(text, self._input_names):
            return None
        try:
            return parse(text, [name for name in self._input_names if name != text])
        except (ParseError, ZeroDivisionError):
            return None


def _is_array(given: object) -> bool:
    return isinstance(given, np.ndarray)


def _computed_tensors(graph: ir.Graph) -> list[ir.Value]:
    """Outputs come first. A kernel need not produce an optional result that nothing reads."""
    inner = [value for node in graph for value in node.outputs if value.index() == 0 or value.uses()]
    return [value for value in (*graph.outputs, *inner) if isinstance(value.type, ir.TensorType)]


def _declared(values: Sequence[ir.Value]) -> dict[str, list[int | str | None]]:
    return {value.name: dims for value in values if value.name and (dims := declared_dims(value)) is not None}

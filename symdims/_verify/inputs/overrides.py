"""Other values for the initializers that a caller may override."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from symdims._verify.inputs.feeds import Variant, lacks_numpy_type
from symdims._verify.inputs.space import Sizes, Space, size_at
from symdims._verify.lineage import ancestors, element_sources, sizing

_MAX_SETTINGS = 8
_FAR = (1, 0, -1, 100)


def overridden(space: Space, sizes: Sizes) -> Iterator[Variant]:
    """Weights change together. A setting changes alone, since the original may reject it, or ignore others for it."""
    weights = {}
    for value in space.overridable:
        assert value.name is not None and value.const_value is not None
        if lacks_numpy_type(value):
            continue
        default = value.const_value.numpy()
        if default.dtype.kind == "S":
            default = default.astype(str).astype(object)
        if default.dtype.kind == "f" and default.size > _MAX_SETTINGS:
            weights[value.name] = next(_others(default))
        elif others := [{value.name: other} for other in _others(default) if not np.array_equal(other, default)]:
            yield Variant(f"another value for {value.name!r}", others, is_owed=True)
        if (shape := _shape(space, value, sizes)) is not None and shape != default.shape:
            resized = [{value.name: np.resize(each, shape)} for each in (*_others(default), default)]
            yield Variant(f"another shape for {value.name!r}", resized)
    if weights:
        yield Variant("other values for the weights that are inputs", [weights], is_owed=True)


def lost_readers(space: Space, rewritten: ir.Graph) -> dict[ir.Value, int]:
    """The overridable inputs whose elements reach an output through fewer nodes than before, and through how many.

    That is a suspicion and no fault: a reader may have been a duplicate, or in a branch that never runs.
    """
    if not space.overridable:
        return {}
    before, after = _readers(space.shapes.model.graph), _readers(rewritten)
    return {value: after[value.name] for value in space.overridable if after[value.name] < before[value.name]}


def far_from_default(graph: ir.Graph, values: Iterable[ir.Value]) -> Iterator[Variant]:
    """Near its default, a limit may never be reached, and an epsilon has no effect."""
    sizes = sizing(graph)
    for number, value in itertools.product(_FAR, values):
        assert value.name is not None and value.const_value is not None
        if not lacks_numpy_type(value) and (default := value.const_value.numpy()).dtype.kind in "fiu":
            if (number >= 0 or default.dtype.kind != "u") and (number <= 1 or value.name not in sizes):
                yield Variant(f"{value.name!r} set to {number}", [{value.name: np.full_like(default, number)}])


def _readers(graph: ir.Graph) -> Counter[str | None]:
    live = ancestors(graph.outputs, step=element_sources)
    read = (source for value in live for source in element_sources(value))
    return Counter(value.name for value in (*graph.outputs, *read) if value.graph is graph)


def _shape(space: Space, value: ir.Value, sizes: Sizes) -> tuple[int, ...] | None:
    dims = space.shapes[value].shape
    return None if dims is None else tuple(max(size_at(dim, sizes) or 0, 0) for dim in dims)


def _others(default: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """In the order in which they are tried. Floats keep their sign, as a variance must."""
    candidates: list[Any]
    if default.dtype.kind == "f":
        factors = np.random.default_rng(0).uniform(0.5, 0.8, default.shape)
        candidates = [np.where(default == 0, factors / 4, default * factors), np.where(default == 1, 1, default * 2)]
    elif default.dtype.kind in "iu":
        array = np.atleast_1d(default)
        candidates = [array + 1, array - 1, np.roll(array, 1), array[::-1], array * 2, array // 2, array * 0]
    elif default.dtype.kind == "b":
        candidates = [~default]
    else:
        candidates = [np.full(default.shape, "other")]
    return (np.array(each, default.dtype, order="C").reshape(default.shape) for each in candidates)

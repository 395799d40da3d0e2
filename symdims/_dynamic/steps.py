"""How a value that was built for a fixed batch changes from one row to the next."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from symdims._algebra.expr import Dim
from symdims._inference.axes import Factor
from symdims._inference.tensor import INTEGER_RANGES
from symdims._rewriting.site import Site

Step: TypeAlias = "tuple[Dim, ...] | None"  # one for all elements, or one for each position of the last axis
_MAX_DEPTH = 100


class Steps:
    """0 for a value that is the same in each row, and a number for indices such as `row*length + position`."""

    def __init__(self, site: Site, is_numbered: Callable[[ir.Value], bool | None]) -> None:
        """`is_numbered` tells whether a value with the batch depends on such indices, and is None for any other."""
        self._site, self._is_numbered = site, is_numbered
        self._known: dict[tuple[ir.Value, Factor], Step] = {}
        self.culprit: ir.Value | None = None  # the last constant or input that had no step

    def of(self, value: ir.Value, factor: Factor, depth: int = 0) -> Step:
        if (value, factor) not in self._known:
            steps = self._find(value, factor, depth)
            self._known[value, factor] = steps[:1] if steps and len(set(steps)) == 1 else steps
        return self._known[value, factor]

    def _find(self, value: ir.Value, factor: Factor, depth: int) -> Step:
        site, node, is_numbered = self._site, value.producer(), self._is_numbered(value)
        if is_numbered is False or site[value].fill is not None or (node and node.op_type == "ConstantOfShape"):
            return (0,)
        array = site.array(value, math.inf)
        array = site[value].array if array is None and not is_numbered else array
        if array is not None or node is None:
            steps = None if array is None else _in_array(array, factor, site[value].dtype in INTEGER_RANGES)
            self.culprit = value if steps is None else self.culprit
            return steps
        axes = site.editor.inferred.axis_map(node) if depth < _MAX_DEPTH else None
        if axes is None or (followed := axes.follow(axes.outputs[value.index() or 0], factor)) is None:
            return None
        parts = []
        for x, part in zip(node.inputs, followed.inputs):
            if (steps := (0,) if x is None or part is None else self.of(x, part, depth + 1)) is None:
                return None
            parts.append(steps)
        if all(steps == (0,) for steps in parts):
            return (0,)
        return self._combined(node, parts, axes.terms.moves) if site[value].dtype in INTEGER_RANGES else None

    def _combined(self, node: ir.Node, parts: list[tuple[Dim, ...]], moves: bool) -> Step:
        site, result = self._site, node.outputs[0]
        widths = [x and site.dims(x)[-1:] for x in node.inputs]
        if node.op_type in ("Add", "Sub"):
            sign = 1 if node.op_type == "Add" else -1
            return tuple(np.array(parts[0], object) + sign * np.array(parts[1], object))
        if node.op_type == "Concat" and node.attributes.get_int("axis") in (-1, site[result].rank - 1):
            counts = [width[0] for width in widths if width and isinstance(width[0], int)]
            if len(counts) == len(parts):
                return tuple(step for steps, n in zip(parts, counts) for step in steps * (n // len(steps)))
        if node.op_type == "Concat" and len(set(parts)) == 1:
            return parts[0]
        if moves or (node.op_type == "Cast" and site[result].dtype in (ir.DataType.INT32, ir.DataType.INT64)):
            keeps_columns = widths[0] == site.dims(result)[-1:] and node.op_type != "Transpose"
            return parts[0] if len(parts[0]) == 1 or keeps_columns else None
        return None


def _in_array(array: NDArray[Any], factor: Factor, is_integer: bool) -> Step:
    if not array.size:
        return (0,)
    size, stride = factor
    assert isinstance(size, int) and isinstance(stride, int)
    rows = array.reshape(-1, size, stride)
    first = np.broadcast_to(rows[:, :1], rows.shape)
    if np.array_equal(rows, first) or (rows.dtype.kind == "f" and np.allclose(rows, first, 1e-6, 0, equal_nan=True)):
        return (0,)
    if not is_integer or rows.dtype.kind not in "iO":
        return None
    columns = np.diff(rows, axis=1).reshape(-1, array.shape[-1] if stride % array.shape[-1] == 0 else 1)
    return tuple(columns[0].tolist()) if (columns == columns[0]).all() else None

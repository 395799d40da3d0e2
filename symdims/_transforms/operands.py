"""Transforms ask these questions about an operand, and decline if the answer is unknown."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from symdims._algebra.expr import Dim
from symdims._ops.tensor import DataType
from symdims._rewriter.context import GraphFacts
from symdims._rewriter.plan import Declined, Operand, new


def dims_of(facts: GraphFacts, value: ir.Value) -> tuple[Dim, ...]:
    if facts[value].shape is None:
        raise Declined(f"the rank of {value.name!r} is unknown")
    return facts.dims(value)


def fixed_size(facts: GraphFacts, value: ir.Value, axis: int) -> int:
    size = dims_of(facts, value)[axis]
    if not isinstance(size, int):
        raise Declined(f"axis {axis} of {value.name!r} has no fixed size")
    return size


def dtype_of(facts: GraphFacts, value: ir.Value) -> DataType:
    dtype = facts[value].dtype
    if dtype is None:
        raise Declined(f"the element type of {value.name!r} is unknown")
    return dtype


def number_like(facts: GraphFacts, value: ir.Value, number: float) -> NDArray[Any]:
    """Return a scalar of the value's element type."""
    return np.array(number, dtype_of(facts, value).numpy())


def cast(x: Operand, source: DataType, to: DataType) -> Operand:
    """Plan a Cast, unless the types are the same."""
    if source is to:
        return x
    return new("Cast", x, to=int(to))

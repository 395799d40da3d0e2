"""Several simplifications ask these questions about nodes, values and dims."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence, Sized
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from symdims._algebra.expr import MAX_SIZE, Dim, product, size
from symdims._ops import RESHAPES
from symdims._ops.layout import permutation
from symdims._ops.tensor import DataType, Tensor
from symdims._rewriter.context import GraphFacts, operand
from symdims._rewriter.matching import axis_of, padded

# With the right dims, these only reshape their input.
SOMETIMES_RESHAPES = ("Transpose", "Expand", "Gather")
# Rules look back this many nodes, which keeps the work linear where a chain cannot be merged.
MAX_CHAIN = 8


def overwrites(node: ir.Node) -> bool:
    """Return whether the node has no `reduction`, as in a Scatter that simply writes its updates."""
    return node.attributes.get_string("reduction", "none") == "none"


def is_read_only_by(value: ir.Value, nodes: Container[ir.Node]) -> bool:
    """Return whether `value` is no graph output, and has no reader beside `nodes`."""
    return not value.is_graph_output() and all(use.node in nodes for use in value.uses())


def is_index(index: int, items: Sized) -> bool:
    """Return whether `index` is in range, counted from the front or from the end."""
    return -len(items) <= index < len(items)


def are_numbers(dims: Iterable[object]) -> bool:
    """Return whether each dim is a constant."""
    return all(isinstance(dim, int) for dim in dims)


def holds_sizes(tensor: Tensor) -> bool:
    """Return whether the tensor is int64 with known elements, not all of them constant.

    Most rules leave such a tensor alone, since they could undo what `sizes.py` makes of it.
    """
    return tensor.elements is not None and tensor.dtype is DataType.INT64 and tensor.ints is None


def same_count(facts: GraphFacts, a: Sequence[Dim], b: Sequence[Dim]) -> bool:
    """Return whether the products of two lists of dims are proved equal."""
    if a == b:
        return True
    is_affordable = sum(map(size, (*a, *b))) <= MAX_SIZE
    return is_affordable and facts.table.equal(product(a), product(b))


def keeps_order(facts: GraphFacts, node: ir.Node) -> bool:
    """Return whether the node leaves the elements in their order, and only changes the dims."""
    op = facts.kind(node)
    if op not in SOMETIMES_RESHAPES:
        return op in RESHAPES
    before = facts[operand(node, 0)].shape
    after = facts[node.outputs[0]].shape
    if before is None or after is None:
        return False
    if op == "Expand":
        return facts.same_dims(padded(before, len(after)), after)
    if op == "Gather":
        axis = axis_of(node)
        indices = facts[operand(node, 1)].ints
        return is_index(axis, before) and before[axis] == 1 and indices in ((0,), (-1,))
    perm = facts.decode(permutation, node)
    if perm is None:
        return False
    moved = [axis for axis in perm if before[axis] != 1]
    return moved == sorted(moved)


def read_weight(facts: GraphFacts, value: ir.Value) -> NDArray[Any] | None:
    """Return the contents of `value` if the model stores them and all are finite, however large they are.

    A rewrite may multiply a weight by other zeros than the model does, and zero times infinity is NaN.
    """
    stored = facts.stored(value)
    if stored is None:
        return None
    array = facts.storage.read(stored)
    if array is None or not np.isfinite(array).all():
        return None
    return array


def stored_as(array: NDArray[Any], dtype: DataType) -> NDArray[Any] | None:
    """Convert the array, or return None if it overflows or would be rounded to float16."""
    with np.errstate(all="ignore"):
        result = np.asarray(array, dtype.numpy(), order="C")
    is_rounded = dtype is DataType.FLOAT16 and not np.array_equal(result, array)
    if is_rounded or not np.isfinite(result).all():
        return None
    return result

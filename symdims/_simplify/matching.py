"""Several simplifications ask these questions about nodes, values and dims."""

from __future__ import annotations

from collections.abc import Iterable, Sequence, Sized
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from symdims._algebra.expr import MAX_SIZE, Dim, product, size
from symdims._graph.walks import op_name
from symdims._ops import COMMUTATIVE, RESHAPES
from symdims._ops.layout import permutation
from symdims._ops.tensor import DataType, Tensor
from symdims._rewriter.context import GraphFacts, operand
from symdims._rewriter.plan import Operand, Planned, new

# With the right dims, these only reshape their input.
SOMETIMES_RESHAPES = ("Transpose", "Expand", "Gather")
# Rules look back this many nodes, which keeps the work linear where a chain cannot be merged.
MAX_CHAIN = 8


def axis_of(node: ir.Node) -> int:
    """Return the node's `axis`, which may be negative. Only an early Concat defaults to 1."""
    return node.attributes.get_int("axis", 1 if node.op_type == "Concat" else 0)


def attributes_of(node: ir.Node) -> dict[str, Any]:
    """Return the values of the node's attributes, without the lists that are empty."""
    return {name: each.value for name, each in node.attributes.items() if each.value != ()}


def operand_orders(node: ir.Node) -> list[tuple[ir.Value, ir.Value]]:
    """Return the two operands, and also the swapped pair if their order does not matter."""
    a, b = operand(node, 0), operand(node, 1)
    if node.op_type in COMMUTATIVE:
        return [(a, b), (b, a)]
    return [(a, b)]


def overwrites(node: ir.Node) -> bool:
    """Return whether the node has no `reduction`, as in a Scatter that simply writes its updates."""
    return node.attributes.get_string("reduction", "none") == "none"


def copy_node(node: ir.Node, *inputs: Operand | None) -> Planned:
    """Plan a node with the same operator and attributes, on other inputs."""
    attributes: dict[str, Any] = dict(node.attributes)
    return new(op_name(node), *inputs, outputs=len(node.outputs), **attributes)


def is_index(index: int, items: Sized) -> bool:
    """Return whether `index` is in range, counted from the front or from the end."""
    return -len(items) <= index < len(items)


def are_numbers(dims: Iterable[object]) -> bool:
    """Return whether each dim is a constant."""
    return all(isinstance(dim, int) for dim in dims)


def are_positive(facts: GraphFacts, dims: Iterable[Dim]) -> bool:
    """Return whether each dim is proved to be at least 1."""
    return all(facts.table.at_least(dim, 1) for dim in dims)


def known_rank(tensor: Tensor) -> int:
    """Return the rank, or 0 if it is unknown."""
    return len(tensor.shape or ())


def holds_sizes(tensor: Tensor) -> bool:
    """Return whether the tensor is int64 with known elements, not all of them constant.

    Most rules leave such a tensor alone, since they could undo what `sizes.py` makes of it.
    """
    return tensor.elements is not None and tensor.dtype is DataType.INT64 and tensor.ints is None


def padded(shape: Sequence[Dim], rank: int) -> tuple[Dim, ...]:
    """Return the shape with the leading ones that broadcasting adds."""
    return (1,) * (rank - len(shape)) + tuple(shape)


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


def stored_as(array: NDArray[Any], dtype: DataType) -> NDArray[Any] | None:
    """Convert the array, or return None if it overflows or would be rounded to float16."""
    with np.errstate(all="ignore"):
        result = np.asarray(array, dtype.numpy(), order="C")
    is_rounded = dtype is DataType.FLOAT16 and not np.array_equal(result, array)
    if is_rounded or not np.isfinite(result).all():
        return None
    return result

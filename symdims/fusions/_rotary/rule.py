"""This rule checks that a kernel can compute a matched rotation, and plans the RotaryEmbedding."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from symdims._ops import KEEP_ORDER
from symdims._ops.layout import permutation
from symdims._rewriter.context import RewriteContext, on, operand, producer
from symdims._rewriter.matching import padded
from symdims._rewriter.permutations import inverse_perm, transposed
from symdims._rewriter.plan import Declined, Operand, Plan, Planned, ints, new
from symdims.fusions._matching import numpy_dtype
from symdims.fusions._rotary.patterns import Rotation, match_rotation
from symdims.fusions._rotary.tables import halve_table, has_equal_pairs

# For each rank of `x`, these are the possible axes of (batch, sequence, heads).
# Those that need no Transpose come first.
_AXIS_CHOICES: dict[int, list[tuple[int | None, int, int | None]]] = {
    2: [(None, 0, None)],
    3: [(0, 1, None), (None, 0, 1), (1, 0, None)],
    4: [(0, 2, 1), (0, 1, 2), (1, 0, 2), (2, 0, 1)],
}


class RotaryLayout(NamedTuple):
    """This says which axis of `x` has which role for the kernel. None stands for a size of 1."""

    batch_axis: int | None
    sequence_axis: int
    head_axis: int | None
    num_heads: int
    shared_tables: bool  # One cos and one sin serve the whole batch.


@on("Add", "Concat", after=["Mul", "Add", *KEEP_ORDER])
def fuse_rotary(context: RewriteContext) -> Plan | None:
    """Fuse either form of a rotary position embedding. `a` and `b` are the two halves of `x`.

    x*cos + Concat(-b, a)*sin             ->  RotaryEmbedding(x, cos, sin)
    Concat(a*cos - b*sin, b*cos + a*sin)  ->  RotaryEmbedding(x, cos, sin)
    """
    op = context.allowed("RotaryEmbedding", "com.microsoft.RotaryEmbedding")
    if op is None:
        return None
    rotation = match_rotation(context)
    if rotation is None:
        return None
    context.require_float(rotation.x)
    layout = _choose_layout(context, rotation)
    if 0 in context.dims(rotation.x):
        raise Declined("the tensor is always empty")
    tables: list[Operand] = []
    for table in (rotation.cos, rotation.sin):
        if not rotation.full_width_tables:
            tables.append(table)
        elif has_equal_pairs(context, table, rotation.interleaved):
            tables.append(halve_table(context, table, rotation.width, rotation.interleaved))
        else:
            raise Declined("cos and sin are not proved to be the same for both columns of a pair")
    if op == "RotaryEmbedding":
        tables = _standard_table_inputs(context, rotation, layout, tables)
    else:
        tables = _contrib_table_inputs(context, rotation, layout, tables)
    return _plan(context, op, rotation, layout, tables)


def _choose_layout(context: RewriteContext, rotation: Rotation) -> RotaryLayout:
    """Assign roles to the axes: the tables must span the sequence, and must not span the heads."""
    dims = context.require_dims(rotation.x)
    cos = context.require_dims(rotation.cos)
    sin = context.require_dims(rotation.sin)
    rank = len(dims)
    if rank not in _AXIS_CHOICES or max(len(cos), len(sin)) > rank:
        raise Declined("the rank is not 2, 3 or 4")
    cos = padded(cos, rank)
    sin = padded(sin, rank)
    context.require_equal("cos and sin may differ in shape", *zip(cos, sin))
    unproved = context.unproved_broadcast(cos[:-1], dims[:-1])
    width = rotation.width if rotation.full_width_tables else rotation.width // 2
    context.require_equal("cos and sin may be broadcast", *unproved, (cos[-1], width))

    equal = context.table.equal
    reason = None
    for batch, sequence, head in _AXIS_CHOICES[rank]:
        shared_tables = batch is None or equal(cos[batch], 1)
        if not equal(cos[sequence], dims[sequence]) or not (shared_tables or batch == 0):
            continue
        num_heads = 1 if head is None else dims[head]
        if head is not None and not equal(cos[head], 1):
            reason = reason or "cos and sin may differ between heads"
        elif isinstance(num_heads, int):
            return RotaryLayout(batch, sequence, head, num_heads, shared_tables)
        else:
            reason = reason or "the number of heads is not fixed"
    raise Declined(reason or "cos and sin do not span a sequence")


def _plan(context: RewriteContext, op: str, rotation: Rotation, layout: RotaryLayout, tables: list[Operand]) -> Plan:
    """Plan the fused node, between the Transposes and Reshapes that it needs.

    The kernel takes `[batch, heads, seq, size]` or `[batch, seq, heads*size]`. We prefer the second
    where it saves a Transpose, since attention kernels take it too.
    """
    x: Operand = rotation.x
    *leading, size = context[rotation.x].dims
    assert isinstance(size, int)
    transpose = producer(rotation.x, "Transpose")
    if rotation.second_half:
        x = new("Concat", x, rotation.second_half, axis=-1)
        size *= 2
        transpose = None

    def rotate(data: Operand) -> Planned:
        partial_width = rotation.width if rotation.width < size else None
        return new(
            op,
            data,
            *tables,
            interleaved=int(rotation.interleaved),
            num_heads=layout.num_heads,
            rotary_embedding_dim=partial_width,
        )

    # `perm` brings `x` into the order [batch, seq, heads, size].
    roles = (layout.batch_axis, layout.sequence_axis, layout.head_axis)
    perm = [axis for axis in roles if axis is not None] + [len(leading)]
    inverse = inverse_perm(perm)
    untransposed = None
    if transpose and perm != sorted(perm) and context.decode(permutation, transpose) == inverse:
        untransposed = operand(transpose, 0)

    result: Operand
    if roles == (0, 1, None) or (roles == (0, 2, 1) and not untransposed):
        result = fused = rotate(x)
    else:
        if layout.batch_axis is None:
            merged_shape, split_shape = [1, -1], [-1]
        else:
            merged_shape, split_shape = [0, 0], [0, 0]
        if layout.head_axis is not None:
            split_shape.append(layout.num_heads)
        x = untransposed or transposed(x, perm)
        fused = rotate(new("Reshape", x, ints([*merged_shape, layout.num_heads * size])))
        result = transposed(new("Reshape", fused, ints([*split_shape, size])), inverse)
    if rotation.before or rotation.after:
        result = new("Concat", *rotation.before, result, *rotation.after, axis=-1)
    return Plan({rotation.result: result}, fused=fused)


def _standard_table_inputs(
    context: RewriteContext, rotation: Rotation, layout: RotaryLayout, tables: list[Operand]
) -> list[Operand]:
    """Plan cos and sin as `[batch, seq, pairs]`. The standard operator does not broadcast them."""
    if not layout.shared_tables:
        if layout.head_axis is None:
            return tables
        return [new("Squeeze", table, axes=[layout.head_axis]) for table in tables]
    tables = [new("Reshape", table, ints([1, -1, rotation.width // 2])) for table in tables]
    axis = layout.batch_axis
    if axis is None or context.table.equal(context[rotation.x].dims[axis], 1):
        return tables
    batch = new("Shape", rotation.x, start=axis, end=axis + 1)
    shape = new("Concat", batch, ints([1, 1]), axis=0)
    return [new("Expand", table, shape) for table in tables]


def _contrib_table_inputs(
    context: RewriteContext, rotation: Rotation, layout: RotaryLayout, tables: list[Operand]
) -> list[Operand]:
    """Plan `position_ids`, `cos_cache` and `sin_cache` for ONNX Runtime's own operator."""
    pairs = rotation.width // 2
    caches = [new("Reshape", table, ints([-1, pairs])) for table in tables]
    if layout.shared_tables:
        return [ints([0]), *caches]  # A single position is where every sequence starts.

    # Each token has a row of its own: position_ids[i, j] = i * length + j. The batch is axis 0.
    shape = new("Shape", rotation.x)
    batch = new("Gather", shape, ints(0))
    length = new("Gather", shape, ints(layout.sequence_axis))
    starts = new("Mul", new("Range", ints(0), batch, ints(1)), length)
    offsets = new("Range", ints(0), length, ints(1))
    position_ids = new("Add", new("Reshape", starts, ints([-1, 1])), offsets)
    if not context.table.at_least(context[rotation.x].dims[0], 1):
        # The kernel refuses a cache that is shorter than the sequence, even if the batch is empty.
        # We pad it with a Concat, since CUDA lacks Pad at some opsets.
        rows = new("Gather", shape, ints([layout.sequence_axis]))
        zero = np.zeros((), numpy_dtype(context, rotation.cos))
        padding = new("Expand", zero, new("Concat", rows, ints([pairs]), axis=0))
        caches = [new("Concat", cache, padding, axis=0) for cache in caches]
    return [position_ids, *caches]

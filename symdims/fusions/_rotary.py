"""Rotary position embedding: half-split, interleaved and partial."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from symdims._ops import KEEP_ORDER
from symdims._ops.layout import permutation
from symdims._rewriter.context import RewriteContext, on, operand, producer
from symdims._rewriter.plan import Declined, Operand, Plan, ints, new
from symdims.fusions._rotary_spellings import Rotation, recognize
from symdims.fusions._rotary_tables import halved, has_equal_pairs

_SWAP_HEADS = [0, 2, 1, 3]
# By the rank of `x`: the axes of the batch, the sequence and the heads. Those that need no Transpose come first.
_ROLES: dict[int, list[tuple[int | None, int, int | None]]] = {
    2: [(None, 0, None)],
    3: [(0, 1, None), (None, 0, 1), (1, 0, None)],
    4: [(0, 2, 1), (0, 1, 2), (1, 0, 2), (2, 0, 1)],
}


class Roles(NamedTuple):
    """Which of the leading axes of `x` is which for the kernel. None stands for a size of 1."""

    batch: int | None
    sequence: int
    head: int | None
    heads: int
    shared: bool  # one table serves the whole batch


@on("Add", "Concat", after=["Mul", "Add", *KEEP_ORDER])
def fuse_rotary(context: RewriteContext) -> Plan | None:
    op = context.allowed("RotaryEmbedding", "com.microsoft.RotaryEmbedding")
    if op is None or (rotation := recognize(context)) is None:
        return None
    context.require_float(rotation.x)
    roles = _roles(context, rotation)
    if 0 in context.dims(rotation.x):
        raise Declined("the tensor is always empty")
    tables = (rotation.cos, rotation.sin)
    if rotation.doubled and not all(has_equal_pairs(context, table, rotation.interleaved) for table in tables):
        raise Declined("cos and sin are not proved to be the same for both lanes of a pair")
    return _plan(context, op, rotation, roles)


def _roles(context: RewriteContext, rotation: Rotation) -> Roles:
    """The tables span the sequence, span the batch or not, and do not span the heads. Any axes may play these parts."""
    dims = context.require_dims(rotation.x)
    rank = len(dims)
    cos, sin = context.require_dims(rotation.cos), context.require_dims(rotation.sin)
    if rank not in (2, 3, 4) or max(len(cos), len(sin)) > rank:
        raise Declined("the rank is not 2, 3 or 4")
    cos, sin = ((1,) * (rank - len(table)) + table for table in (cos, sin))
    context.require_equal("cos and sin may differ in shape", *zip(cos, sin))
    unproved = context.unproved_broadcast(cos[:-1], dims[:-1])
    width = rotation.width if rotation.doubled else rotation.width // 2
    context.require_equal("cos and sin may be broadcast", *unproved, (cos[-1], width))
    reasons = []
    for batch, sequence, head in _ROLES[rank]:
        heads, shared = 1 if head is None else dims[head], batch is None or context.table.equal(cos[batch], 1)
        if not context.table.equal(cos[sequence], dims[sequence]) or not (shared or batch == 0):
            continue
        if head is not None and not context.table.equal(cos[head], 1):
            reasons.append("cos and sin may differ between heads")
        elif isinstance(heads, int):
            return Roles(batch, sequence, head, heads, shared)
        else:
            reasons.append("the number of heads is not fixed")
    raise Declined(reasons[0] if reasons else "cos and sin do not span a sequence")


def _plan(context: RewriteContext, op: str, rotation: Rotation, roles: Roles) -> Plan:
    """The kernel takes `[batch, heads, seq, size]` or `[batch, seq, heads*size]`. Attention kernels want the second."""
    x: Operand = rotation.x
    size = context[rotation.x].dims[-1]
    assert isinstance(size, int)
    if rotation.partner is not None:
        x, size = new("Concat", x, rotation.partner, axis=-1), 2 * size
    perm = [axis for axis in roles[:3] if axis is not None] + [context[rotation.x].rank - 1]
    transpose = producer(rotation.x, "Transpose") if rotation.partner is None else None
    inverse = np.argsort(perm).tolist()
    is_undone = transpose is not None and context.decode(permutation, transpose) == inverse
    is_taken = roles[:3] == (0, 1, None) or (perm == _SWAP_HEADS and not is_undone)
    moves = not is_taken and perm != sorted(perm)
    if moves:
        x = operand(transpose, 0) if transpose is not None and is_undone else new("Transpose", x, perm=perm)
    if not is_taken:
        x = new("Reshape", x, ints([*([1, -1] if roles.batch is None else [0, 0]), roles.heads * size]))
    tables = [
        halved(context, table, rotation.width, rotation.interleaved) if rotation.doubled else table
        for table in (rotation.cos, rotation.sin)
    ]
    result = fused = new(
        op,
        x,
        *(_tables_by_token if op == "RotaryEmbedding" else _positions_and_caches)(context, rotation, roles, tables),
        interleaved=int(rotation.interleaved),
        num_heads=roles.heads,
        rotary_embedding_dim=rotation.width if rotation.width < size else None,
    )
    if not is_taken:
        leading = [-1] if roles.batch is None else [0, 0]
        result = new("Reshape", result, ints([*leading, *([] if roles.head is None else [roles.heads]), size]))
    if moves:
        result = new("Transpose", result, perm=inverse)
    if rotation.before or rotation.after:
        result = new("Concat", *rotation.before, result, *rotation.after, axis=-1)
    return Plan({rotation.result: result}, fused=fused)


def _tables_by_token(context: RewriteContext, rotation: Rotation, roles: Roles, tables: list[Operand]) -> list[Operand]:
    """For the standard operator: `[batch, seq, pairs]`, with no broadcasting."""
    if not roles.shared:
        return tables if roles.head is None else [new("Squeeze", table, axes=[roles.head]) for table in tables]
    tables = [new("Reshape", table, ints([1, -1, rotation.width // 2])) for table in tables]
    if roles.batch is None or context.table.equal(context[rotation.x].dims[roles.batch], 1):
        return tables
    shape = new("Concat", new("Shape", rotation.x, start=roles.batch, end=roles.batch + 1), ints([1, 1]), axis=0)
    return [new("Expand", table, shape) for table in tables]


def _positions_and_caches(
    context: RewriteContext, rotation: Rotation, roles: Roles, tables: list[Operand]
) -> list[Operand]:
    """For ONNX Runtime's operator: the tables as lists of rows, and the row of each token."""
    caches = [new("Reshape", table, ints([-1, rotation.width // 2])) for table in tables]
    if roles.batch is None or roles.shared:
        return [ints([0]), *caches]  # a single position is where every sequence starts
    shape = new("Shape", rotation.x)
    batch, length = (new("Gather", shape, ints(axis)) for axis in (roles.batch, roles.sequence))
    rows, columns = (new("Range", ints(0), size, ints(1)) for size in (batch, length))
    starts = new("Reshape", new("Mul", rows, length), ints([-1, 1]))
    if not context.table.at_least(context[rotation.x].dims[roles.batch], 1):
        # The kernel refuses a cache that is shorter than the sequence, even if the batch is empty.
        spare = new("Gather", shape, ints([roles.sequence]))
        dtype = context[rotation.cos].dtype
        assert dtype is not None
        zeros = new("Expand", np.zeros((), dtype.numpy()), new("Concat", spare, ints([rotation.width // 2]), axis=0))
        caches = [new("Concat", cache, zeros, axis=0) for cache in caches]  # CUDA lacks Pad at some opsets
    return [new("Add", starts, columns), *caches]

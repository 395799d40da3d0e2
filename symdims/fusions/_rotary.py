"""Rotary position embedding: half-split, interleaved and partial."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from symdims._algebra.expr import Dim
from symdims._inference.ops.layout import permutation
from symdims._rewriting.plan import Declined, Operand, Plan, ints, new
from symdims._rewriting.site import Site, on, operand, producer
from symdims.fusions._rotary_spellings import Rotation, has_equal_pairs, recognize

_SWAP_HEADS = [0, 2, 1, 3]


class HeadAxes(NamedTuple):
    rank: int
    heads: int
    head_axis: int | None  # None for rank 3, which is one head
    sequence_axis: int
    shared: bool  # one table serves the whole batch


@on("Add", "Concat")
def fuse_rotary(site: Site) -> Plan | None:
    op = site.allowed("RotaryEmbedding", "com.microsoft.RotaryEmbedding")
    if op is None or (rotation := recognize(site)) is None:
        return None
    site.require_float(rotation.x)
    layout = _layout(site, rotation)
    if 0 in site.dims(rotation.x):
        raise Declined("the tensor is always empty")
    tables = (rotation.cos, rotation.sin)
    if rotation.doubled and not all(has_equal_pairs(site, table, rotation.interleaved) for table in tables):
        raise Declined("cos and sin are not proved to be the same for both lanes of a pair")
    return _plan(site, op, rotation, layout)


def _layout(site: Site, rotation: Rotation) -> HeadAxes:
    dims = site.require_dims(rotation.x)
    rank = len(dims)
    cos, sin = site.require_dims(rotation.cos), site.require_dims(rotation.sin)
    if rank not in (3, 4) or max(len(cos), len(sin)) > rank:
        raise Declined("the rank is not 3 or 4")
    cos, sin = ((1,) * (rank - len(table)) + table for table in (cos, sin))
    site.require_equal("cos and sin may differ in shape", *zip(cos, sin))
    head_axis, sequence_axis = _axes(site, dims, cos)
    shared = site.table.equal(cos[0], 1)
    site.require_equal(
        "cos and sin may be broadcast",
        (cos[0], 1 if shared else dims[0]),
        (cos[sequence_axis], dims[sequence_axis]),
        (cos[-1], rotation.width if rotation.doubled else rotation.width // 2),
    )
    heads = 1 if head_axis is None else dims[head_axis]
    if not isinstance(heads, int) or heads < 1:
        raise Declined("the number of heads is not fixed")
    return HeadAxes(rank, heads, head_axis, sequence_axis, shared)


def _axes(site: Site, dims: tuple[Dim, ...], table: tuple[Dim, ...]) -> tuple[int | None, int]:
    """The axis of the heads, along which the table is broadcast, and that of the sequence."""
    if len(dims) == 3:
        return None, 1
    options = [(head, 3 - head) for head in (1, 2) if site.table.equal(table[head], 1)]
    if not options:
        raise Declined("cos and sin may differ between heads")
    return next((option for option in options if site.table.equal(table[option[1]], dims[option[1]])), options[0])


def _plan(site: Site, op: str, rotation: Rotation, layout: HeadAxes) -> Plan:
    """The kernel takes `[batch, heads, seq, size]` or `[batch, seq, heads*size]`. Attention kernels want the second."""
    x: Operand = rotation.x
    size = site[rotation.x].dims[-1]
    assert isinstance(size, int)
    transpose = producer(rotation.x, "Transpose") if layout.head_axis == 1 else None
    swapped = transpose is not None and site.decode(permutation, transpose) == _SWAP_HEADS
    if transpose is not None and swapped:
        x = operand(transpose, 0)
    if merged := swapped or layout.head_axis == 2:
        x = new("Reshape", x, ints([0, 0, layout.heads * size]))
    result = fused = new(
        op,
        x,
        *(_tables_by_token if op == "RotaryEmbedding" else _positions_and_caches)(site, rotation, layout),
        interleaved=int(rotation.interleaved),
        num_heads=layout.heads,
        rotary_embedding_dim=rotation.width if rotation.width < size else None,
    )
    if merged:
        result = new("Reshape", result, ints([0, 0, layout.heads, size]))
    if swapped:
        result = new("Transpose", result, perm=_SWAP_HEADS)
    return Plan({rotation.result: result}, fused=fused)


def _halves(rotation: Rotation) -> list[Operand]:
    """Cos and sin with one column for each pair."""
    tables: list[Operand] = [rotation.cos, rotation.sin]
    if not rotation.doubled:
        return tables
    end, step = (rotation.width, 2) if rotation.interleaved else (rotation.width // 2, 1)
    return [new("Slice", table, starts=[0], ends=[end], axes=[-1], steps=[step]) for table in tables]


def _tables_by_token(site: Site, rotation: Rotation, layout: HeadAxes) -> list[Operand]:
    """For the standard operator: `[batch, seq, pairs]`, with no broadcasting."""
    tables = []
    for table, whole in zip(_halves(rotation), (rotation.cos, rotation.sin)):
        if missing := layout.rank - site[whole].rank:
            table = new("Unsqueeze", table, axes=range(missing))
        if layout.head_axis is not None:
            table = new("Squeeze", table, axes=[layout.head_axis])
        tables.append(table)
    if not layout.shared or site.table.equal(site[rotation.x].dims[0], 1):
        return tables
    shape = new("Concat", new("Shape", rotation.x, end=1), ints([1, 1]), axis=0)
    return [new("Expand", table, shape) for table in tables]


def _positions_and_caches(site: Site, rotation: Rotation, layout: HeadAxes) -> list[Operand]:
    """For ONNX Runtime's operator: the tables as lists of rows, and the row of each token."""
    caches = [new("Reshape", table, ints([-1, rotation.width // 2])) for table in _halves(rotation)]
    if layout.shared:
        return [ints([0]), *caches]  # a single position is where every sequence starts
    shape = new("Shape", rotation.cos)
    batch, length = (new("Gather", shape, ints(axis)) for axis in (0, layout.sequence_axis))
    rows, columns = (new("Range", ints(0), size, ints(1)) for size in (batch, length))
    starts = new("Reshape", new("Mul", rows, length), ints([-1, 1]))
    if not site.table.at_least(site[rotation.x].dims[0], 1):
        # The kernel refuses a cache that is shorter than the sequence, even if the batch is empty.
        spare = new("Gather", shape, ints([layout.sequence_axis]))
        dtype = site[rotation.cos].dtype
        assert dtype is not None
        zeros = new("Expand", np.zeros((), dtype.numpy()), new("Concat", spare, ints([rotation.width // 2]), axis=0))
        caches = [new("Concat", cache, zeros, axis=0) for cache in caches]  # CUDA lacks Pad at some opsets
    return [new("Add", starts, columns), *caches]

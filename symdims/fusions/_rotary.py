"""Rotary position embedding: half-split, interleaved and partial."""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from symdims._algebra.expr import Dim
from symdims._rewriting.site import operand, producer
from symdims.fusions._fusion import MICROSOFT, Declined, Fusion, FusionSite
from symdims.fusions._rotary_spellings import Rotation, has_equal_pairs, recognize

_STANDARD_OPSET = 23
_RANGE_OPSET = 11
_SWAP_HEADS = (0, 2, 1, 3)


class HeadAxes(NamedTuple):
    rank: int
    heads: int
    head_axis: int | None  # None for rank 3, which is one head
    sequence_axis: int
    shared: bool  # one table serves the whole batch


def _apply(site: FusionSite) -> ir.Node | None:
    if site.editor.opset < (_STANDARD_OPSET if site.target == "onnx" else _RANGE_OPSET):
        return None
    if (rotation := recognize(site)) is None:
        return None
    site.require_float(rotation.x)
    layout = _layout(site, rotation)
    tables = (rotation.cos, rotation.sin)
    if rotation.doubled and not all(has_equal_pairs(site, table, rotation.interleaved) for table in tables):
        raise Declined("cos and sin are not proved to be the same for both lanes of a pair")
    last = rotation.result.producer()
    assert last is not None
    return _emit(site.at(last), rotation, layout)


def _layout(site: FusionSite, rotation: Rotation) -> HeadAxes:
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


def _axes(site: FusionSite, dims: tuple[Dim, ...], table: tuple[Dim, ...]) -> tuple[int | None, int]:
    """The axis of the heads, along which the table is broadcast, and that of the sequence."""
    if len(dims) == 3:
        return None, 1
    options = [(head, 3 - head) for head in (1, 2) if site.table.equal(table[head], 1)]
    if not options:
        raise Declined("cos and sin may differ between heads")
    return next((option for option in options if site.table.equal(table[option[1]], dims[option[1]])), options[0])


def _emit(site: FusionSite, rotation: Rotation, layout: HeadAxes) -> ir.Node:
    """The kernel takes `[batch, heads, seq, size]` or `[batch, seq, heads*size]`. Attention kernels want the second."""
    x, size = rotation.x, site[rotation.x].dims[-1]
    assert isinstance(size, int)
    transpose = producer(x, "Transpose") if layout.head_axis == 1 else None
    swapped = transpose is not None and tuple(transpose.attributes.get_ints("perm", ())) == _SWAP_HEADS
    if transpose is not None and swapped:
        x = operand(transpose, 0)
    if merged := swapped or layout.head_axis == 2:
        x = site.add("Reshape", x, site.ints([0, 0, layout.heads * size]))
    is_standard = site.editor.opset >= _STANDARD_OPSET
    node = site.add_node(
        "RotaryEmbedding",
        x,
        *(_tables_by_token if is_standard else _positions_and_caches)(site, rotation, layout),
        domain="" if is_standard else MICROSOFT,
        interleaved=int(rotation.interleaved),
        num_heads=layout.heads,
        rotary_embedding_dim=rotation.width if rotation.width < size else None,
    )
    result = node.outputs[0]
    if merged:
        result = site.add("Reshape", result, site.ints([0, 0, layout.heads, size]))
    if swapped:
        result = site.add("Transpose", result, perm=_SWAP_HEADS)
    site.editor.replace(rotation.result, result)
    return node


def _halves(site: FusionSite, rotation: Rotation) -> list[ir.Value]:
    """Cos and sin with one column for each pair."""
    tables = [rotation.cos, rotation.sin]
    if not rotation.doubled:
        return tables
    end, step = (rotation.width, 2) if rotation.interleaved else (rotation.width // 2, 1)
    bounds = [site.ints([number]) for number in (0, end, -1, step)]
    return [site.add("Slice", table, *bounds) for table in tables]


def _tables_by_token(site: FusionSite, rotation: Rotation, layout: HeadAxes) -> list[ir.Value]:
    """For the standard operator: `[batch, seq, pairs]`, with no broadcasting."""
    tables = []
    for table in _halves(site, rotation):
        if missing := layout.rank - site[table].rank:
            table = site.add("Unsqueeze", table, site.ints(range(missing)))
        if layout.head_axis is not None:
            table = site.add("Squeeze", table, site.ints([layout.head_axis]))
        tables.append(table)
    if not layout.shared or site.table.equal(site[rotation.x].dims[0], 1):
        return tables
    shape = site.add("Concat", site.add("Shape", rotation.x, end=1), site.ints([1, 1]), axis=0)
    return [site.add("Expand", table, shape) for table in tables]


def _positions_and_caches(site: FusionSite, rotation: Rotation, layout: HeadAxes) -> list[ir.Value]:
    """For ONNX Runtime's operator: the tables as lists of rows, and the row of each token."""
    caches = [site.add("Reshape", table, site.ints([-1, rotation.width // 2])) for table in _halves(site, rotation)]
    if layout.shared:
        return [site.ints([0]), *caches]  # a single position is where every sequence starts
    shape = site.add("Shape", rotation.cos)
    batch, length = (site.add("Gather", shape, site.ints(axis)) for axis in (0, layout.sequence_axis))
    rows, columns = (site.add("Range", site.ints(0), size, site.ints(1)) for size in (batch, length))
    starts = site.add("Reshape", site.add("Mul", rows, length), site.ints([-1, 1]))
    if not site.table.at_least(site[rotation.x].dims[0], 1):
        # The kernel refuses a cache that is shorter than the sequence, even if the batch is empty.
        spare = site.add("Gather", shape, site.ints([layout.sequence_axis]))
        pads = site.add("Concat", site.ints([0, 0]), spare, site.ints([0]), axis=0)
        caches = [site.add("Pad", cache, pads) for cache in caches]
    return [site.add("Add", starts, columns), *caches]


FUSION = Fusion("rotary", ("Add", "Concat"), _apply)

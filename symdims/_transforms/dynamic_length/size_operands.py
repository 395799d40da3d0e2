"""Rebuild the operands that spell a node's sizes, where the free factors or a later node determine them.

Each rule runs before its node is inferred. `walk.found.results` holds the dims that later nodes need of it.
"""

from __future__ import annotations

import itertools
from collections import Counter

import numpy as np
import onnx_ir as ir

from symdims._algebra.condition import at_least
from symdims._algebra.expr import Dim, exact_quotient, total
from symdims._ops.slicing import Cut, cuts
from symdims._rewriter.context import operand, optional_operand
from symdims._rewriter.matching import axis_of, padded
from symdims._transforms.dynamic.building import CannotFree, describe
from symdims._transforms.dynamic_length.demands import OPEN_END, require
from symdims._transforms.dynamic_length.formulas import SMALL
from symdims._transforms.dynamic_length.walk import LengthWalk


def _entries(walk: LengthWalk, node: ir.Node, index: int) -> list[Dim]:
    """Return the entries of a size operand. Those that the model computes from a free dim are right as they are."""
    entries = walk.inferred[walk.operand(node, index)].symbolic_ints
    if entries is None:
        raise CannotFree(f"{describe(node)} computes its sizes in a way that cannot be followed")
    return list(map(walk.table.simplify, entries))


def _undetermined(node: ir.Node, index: int, what: str) -> str:
    """Return the message for an operand whose other sizes are unknown."""
    source = optional_operand(node, index)
    holder = f"{describe(source)} of " if source else ""
    return f"{holder}{describe(node)} {what}, and the graph does not show what that becomes at other sizes"


def reshape(walk: LengthWalk, node: ir.Node) -> None:
    found, before = walk.found, walk.operand_dims(node)
    if not found.has_free(before):
        return
    old = list(walk.old_dims(node.outputs[0]))
    dims = found.regrouped(before, old)
    if node.op_type == "Flatten":  # It has no target, and `regrouped` has noted what it merges.
        return
    entries = _entries(walk, node, 1)
    computed = [axis for axis, entry in enumerate(entries) if found.is_free(entry)]
    if computed and (dims is None or not all(walk.table.equal(dims[axis], entries[axis]) for axis in computed)):
        return
    # A target such as [batch, 1, height, 1, width, channels] is one window that happens to cover the image.
    windows = [axis for axis in range(2, len(old)) if dims and old[axis - 1] == 1 and found.is_free(dims[axis])]
    if dims is None or (len(windows) > 1 and len(old) > 4 and not computed):
        raise CannotFree(_undetermined(node, 1, f"divides a free axis into {old}"))
    is_reordered = Counter(map(found.size, before)) == Counter(old) and Counter(before) != Counter(dims)
    if is_reordered and not computed and -1 not in entries:  # The free axis may be either one.
        raise CannotFree(_undetermined(node, 1, f"has the sizes of its input in another order, {old}"))
    walk.replace(node, walk.builder.reshape(walk.operand(node), dims))


def expand(walk: LengthWalk, node: ir.Node) -> None:
    found, before = walk.found, walk.operand_dims(node)
    needed = found.results.get(node, {})
    if not needed and not found.has_free(before) and walk.array(operand(node, 1)) is not None:
        return
    entries, rank = _entries(walk, node, 1), len(walk.old_dims(node.outputs[0]))
    target = list(padded(entries, rank))
    wanted = {}
    for own_axis, dim in enumerate(before):
        axis = own_axis - len(before)
        if found.is_free(dim) and found.size(dim) == target[axis]:
            target[axis] = 1  # The operand has this axis already.
        elif dim != 1 and not found.is_free(dim) and found.is_free(target[axis]):
            wanted[own_axis] = target[axis]
    if wanted:
        require(walk, node, 0, wanted)
    walk.set_sizes(node, 1, [needed.get(axis, entry) for axis, entry in enumerate(target)])


def fill_or_tile(walk: LengthWalk, node: ir.Node) -> None:
    if node not in walk.found.results:
        return
    index = len(node.inputs) - 1
    entries = _entries(walk, node, index)
    for axis, dim in walk.found.results[node].items():
        pattern = walk.operand_dims(node)[axis] if node.op_type == "Tile" else 1
        times = exact_quotient(dim, pattern)
        if times is None:
            raise CannotFree(_undetermined(node, index, "repeats a pattern"))
        entries[axis] = times
    walk.set_sizes(node, index, entries)


def resize(walk: LengthWalk, node: ir.Node) -> None:
    """Rebuild the sizes of a Resize. They may be meant as they stand, or have been read off another tensor."""
    found, before = walk.found, walk.operand_dims(node)
    needed = found.results.get(node, {})
    sizes = optional_operand(node, 3)
    if sizes is None or walk.old[sizes].shape == (0,) or not (needed or found.has_free(before)):
        return
    axes = [axis % len(before) for axis in node.attributes.get_ints("axes") or range(len(before))]
    entries = list(map(needed.get, axes, _entries(walk, node, 3)))
    if any(found.is_free(before[axis]) and not found.is_free(entry) for axis, entry in zip(axes, entries)):
        walk.doubts.append(CannotFree(_undetermined(node, 3, f"resizes to {list(walk.old_dims(node.outputs[0]))}")))
    walk.set_sizes(node, 3, entries)


def slice_(walk: LengthWalk, node: ir.Node) -> None:
    found, before = walk.found, walk.operand_dims(node)
    needed = found.results.get(node, {})
    if not needed and not found.has_free(before):
        return
    listed = walk.old.decode(cuts, node)
    if listed is None:
        raise CannotFree(f"{describe(node)} cuts axes that are not known")
    if len(node.inputs) > 1:  # The model may compute the bounds from a free dim.
        starts, ends = (walk.inferred[walk.operand(node, index)].symbolic_ints for index in (1, 2))
        if starts and ends:
            listed = [cut._replace(start=start, end=end) for cut, start, end in zip(listed, starts, ends)]
    rebuilt = [_rebuilt_cut(walk, cut, before[cut.axis], needed.get(cut.axis)) for cut in listed]
    if None in rebuilt:
        dims = list(before)
        for cut in listed:
            dims[cut.axis] = walk.old_dims(node.outputs[0])[cut.axis]
        axis, start, end, step = listed[rebuilt.index(None)]
        culprit = 2
        if found.is_size_formula(step):
            culprit = 4
        elif isinstance(start, int) and found.position(start, before[axis]) is None:
            culprit = 1
        reason = _undetermined(node, culprit, f"cuts a free axis from {start} to {end}")
        walk.replace(node, walk.stand_in(node.outputs[0], dims, reason))
    elif rebuilt != listed:
        walk.replace(node, walk.builder.sliced(walk.operand(node), filter(None, rebuilt)))


def _rebuilt_cut(walk: LengthWalk, cut: Cut, dim: Dim, wanted: Dim | None) -> Cut | None:
    """Return one axis of a Slice for any size, or None. A later node may have `wanted` a length of it."""
    found = walk.found
    _, start, end, step = cut
    size = found.size(dim)
    if step == 1 and isinstance(start, int) and isinstance(end, int):
        if wanted is not None:
            if start and found.is_free(dim) and isinstance(size, int) and end >= size:
                return cut._replace(start=dim - wanted, end=dim)
            first = found.first_position(start, wanted)
            if first is None:
                return None
            walk.assume(at_least(dim, first + wanted))
            return cut._replace(start=first, end=first + wanted)
        if start >= 0 and not 0 <= end < OPEN_END and dim - start + min(end, 0) in walk.earlier_dims:
            return cut  # It takes off what a padding has added.
    if not found.is_free(dim):
        return cut
    start, end = (found.position(bound, dim) if isinstance(bound, int) else bound for bound in (start, end))
    is_lost = (start is None) != (cut.start is None) or (end is None) != (cut.end is None)
    if is_lost or found.is_size_formula(step):
        return None
    if isinstance(start, int) and isinstance(end, int) and isinstance(size, int) and step == 1:
        # It takes a fixed number of positions, which the axis must have.
        if 0 <= start < end <= size:
            walk.assume(at_least(dim, end))
        elif -size <= start < 0 and not 0 <= end <= size:
            walk.assume(at_least(dim, -start))
    for bound in (start, end):
        if isinstance(bound, int) and SMALL <= abs(bound) < OPEN_END:
            walk.guesses.append(f"the bound {bound} of a Slice is the same at every size")
    return cut._replace(start=start, end=end)


def split(walk: LengthWalk, node: ir.Node) -> None:
    """Let the last part of a Split take up the change, if the others end at known positions."""
    before, axis = walk.operand_dims(node), axis_of(node)
    lengths = optional_operand(node, 1)
    has_constant_lengths = "split" in node.attributes or (lengths and walk.array(lengths) is not None)
    if not before or not walk.found.is_free(before[axis]) or not has_constant_lengths:
        return
    old = [walk.old_dims(value)[axis] for value in node.outputs]
    bounds: list[Dim] = [0]
    for end in itertools.accumulate(old[:-1]):
        position = walk.found.position(end, before[axis]) if isinstance(end, int) else None
        if position is None:
            raise CannotFree(_undetermined(node, 1, f"divides a free axis into {old}"))
        bounds.append(position)
    if walk.old.opset < 13:
        raise CannotFree(f"{describe(node)} cannot take computed lengths before opset 13: ask for a newer opset too")
    walk.set_sizes(node, 1, [end - start for start, end in itertools.pairwise([*bounds, before[axis]])])


def concat(walk: LengthWalk, node: ir.Node) -> None:
    """Note the parts of a joined axis, whose boundaries later indices may mean."""
    shapes = [walk.operand_dims(node, index) for index in range(len(node.inputs))]
    parts = tuple(dims[axis_of(node)] for dims in shapes if dims)
    whole = walk.table.simplify(total(parts))
    if len(parts) > 1 and walk.found.is_free(whole):
        walk.found.sums[whole].add(parts)


def indexing(walk: LengthWalk, node: ir.Node) -> None:
    """Doubt constant indices into a free axis, unless they lie at its ends. A later node may determine them."""
    before, array = walk.operand_dims(node), walk.array(operand(node, 1))
    if array is None or not before or (node, 1) in walk.found.constants:
        return
    if node.op_type.endswith("ND"):
        columns, dims = list(np.moveaxis(array, -1, 0)), before[node.attributes.get_int("batch_dims", 0) :]
    else:
        columns, dims = [array], before[axis_of(node) :]
    for indices, dim in zip(columns, dims):
        if walk.found.is_free(dim) and any(walk.found.position(i, dim) != i for i in np.unique(indices).tolist()):
            walk.doubts.append(CannotFree(_undetermined(node, 1, "picks positions of a free axis")))


def normalization(walk: LengthWalk, node: ir.Node) -> None:
    """Refuse a scale or a bias that has a number for each position."""
    for index, x in enumerate(node.inputs):
        if x is None:
            continue
        for dim, own in zip(walk.operand_dims(node)[::-1], walk.operand_dims(node, index)[::-1]):
            if own != 1 and walk.found.is_free(dim) and not walk.found.is_free(own):
                raise CannotFree(f"{describe(x)} holds weights for {own} positions, in {describe(node)}")


INDEXING = ("Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND")
SIZE_RULES = {
    "Reshape": reshape,
    "Flatten": reshape,
    "Expand": expand,
    "ConstantOfShape": fill_or_tile,
    "Tile": fill_or_tile,
    "Resize": resize,
    "Slice": slice_,
    "Split": split,
    "Concat": concat,
    **dict.fromkeys(INDEXING, indexing),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"), normalization),
}

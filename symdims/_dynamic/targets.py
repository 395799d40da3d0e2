"""Restate the constants that spell a node's sizes, where the free factors or a later node settle them."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from symdims._algebra.condition import at_least
from symdims._algebra.expr import Dim, exact_quotient, total
from symdims._dynamic.demands import require
from symdims._dynamic.formulas import SMALL
from symdims._dynamic.sketch import Refused, title
from symdims._dynamic.walk import Walk
from symdims._inference.ops.slicing import Cut, cuts
from symdims._rewriting.plan import new
from symdims._rewriting.site import operand, optional_operand


def _spelled(walk: Walk, node: ir.Node, index: int) -> tuple[Dim, ...]:
    """The entries of a target. Those that the model computes from a free dim are right as they are."""
    entries = walk.inferred[walk.operand(node, index)].symbolic_ints
    if entries is None:
        raise Refused(f"{title(node)} computes its sizes in a way that cannot be followed")
    return tuple(map(walk.table.simplify, entries))


def _unsettled(node: ir.Node, index: int, what: str) -> str:
    source = optional_operand(node, index)
    holder = f"{title(source)} of {title(node)}" if source else title(node)
    return f"{holder} {what}, and the graph does not show what that becomes at other sizes"


def reshape(walk: Walk, node: ir.Node) -> None:
    found, before, old = walk.found, walk.operand_dims(node, 0), walk.old_dims(node.outputs[0])
    if not any(map(found.is_free, before)):
        return
    dims = found.regrouped(before, old)
    if node.op_type != "Reshape":
        return
    computed = {axis: entry for axis, entry in enumerate(_spelled(walk, node, 1)) if found.is_free(entry)}
    if computed and (dims is None or not all(walk.table.equal(dims[axis], dim) for axis, dim in computed.items())):
        return
    windows = [axis for axis in range(2, len(old)) if dims and old[axis - 1] == 1 and found.is_free(dims[axis])]
    if dims is None or (len(windows) > 1 and len(old) > 4 and not computed):  # one window that happens to cover all
        raise Refused(_unsettled(node, 1, f"divides a free axis into {list(old)}"))
    is_reordered = Counter(map(found.size, before)) == Counter(old) and Counter(before) != Counter(dims)
    if is_reordered and not computed and -1 not in _spelled(walk, node, 1):  # the free axis may be either
        raise Refused(_unsettled(node, 1, f"has the sizes of its input in another order, {list(old)}"))
    walk.replace(node, walk.sketch.reshape(walk.operand(node, 0), dims))


def expand(walk: Walk, node: ir.Node) -> None:
    settled, before = walk.found.results.get(node, {}), walk.operand_dims(node, 0)
    if not settled and not any(map(walk.found.is_free, before)) and walk.array(operand(node, 1)) is not None:
        return
    entries, rank = _spelled(walk, node, 1), len(walk.old_dims(node.outputs[0]))
    target, lacking = [1] * (rank - len(entries)) + list(entries), rank - len(before)
    wanted = {}
    for axis, dim in enumerate(before, lacking):
        if walk.found.is_free(dim) and walk.found.size(dim) == target[axis]:
            target[axis] = 1
        elif dim != 1 and not walk.found.is_free(dim) and walk.found.is_free(target[axis]):
            wanted[axis - lacking] = target[axis]
    if wanted:
        require(walk, node, 0, wanted)
    walk.give(node, 1, walk.sketch.vector([settled.get(axis, entry) for axis, entry in enumerate(target)]))


def fill_or_tile(walk: Walk, node: ir.Node) -> None:
    if not (settled := walk.found.results.get(node)):
        return
    index = len(node.inputs) - 1
    entries = list(_spelled(walk, node, index))
    for axis, dim in settled.items():
        if (times := exact_quotient(dim, walk.operand_dims(node, 0)[axis] if index else 1)) is None:
            raise Refused(_unsettled(node, index, "repeats a pattern"))
        entries[axis] = times
    walk.give(node, index, walk.sketch.vector(entries))


def resize(walk: Walk, node: ir.Node) -> None:
    """Scales hold at any size. Sizes may be meant as they stand, or have been read off another tensor."""
    settled, before = walk.found.results.get(node, {}), walk.operand_dims(node, 0)
    sizes = optional_operand(node, 3)
    if sizes is None or walk.old[sizes].shape == (0,) or not (settled or any(map(walk.found.is_free, before))):
        return
    axes = [axis % len(before) for axis in node.attributes.get_ints("axes") or range(len(before))]
    entries = [settled.get(axis, entry) for axis, entry in zip(axes, _spelled(walk, node, 3))]
    if any(walk.found.is_free(before[axis]) and not walk.found.is_free(entry) for axis, entry in zip(axes, entries)):
        walk.doubts.append(Refused(_unsettled(node, 3, f"resizes to {list(walk.old_dims(node.outputs[0]))}")))
    walk.give(node, 3, walk.sketch.vector(entries))


def slice_(walk: Walk, node: ir.Node) -> None:
    settled, before = walk.found.results.get(node, {}), walk.operand_dims(node, 0)
    if not settled and not any(map(walk.found.is_free, before)):
        return
    made = walk.old.decode(cuts, node)
    if made is None:
        raise Refused(f"{title(node)} cuts axes that are not known")
    live = [walk.inferred[walk.operand(node, i)].symbolic_ints or () for i in (1, 2)] if len(node.inputs) > 1 else ()
    made = [cut._replace(start=start, end=end) for cut, start, end in zip(made, *live)] if live and all(live) else made
    restated = [_restated(walk, cut, before[cut.axis], settled.get(cut.axis)) for cut in made]
    if None in restated:
        old = walk.old_dims(node.outputs[0])
        dims = [old[axis] if any(cut.axis == axis for cut in made) else dim for axis, dim in enumerate(before)]
        cut = made[restated.index(None)]
        is_start = isinstance(cut.start, int) and walk.found.position(cut.start, before[cut.axis]) is None
        reason = _unsettled(
            node,
            4 if _is_share(walk, cut.step) else 1 if is_start else 2,
            f"cuts a free axis from {cut.start} to {cut.end}",
        )
        walk.replace(node, walk.stand_in(node.outputs[0], dims, reason))
    elif restated != made:
        axes, starts, ends, steps = zip(*filter(None, restated))
        bounds = [walk.sketch.vector(each) for each in (starts, ends, axes, steps)]
        walk.replace(node, new("Slice", walk.operand(node, 0), *bounds))


def _is_share(walk: Walk, step: Dim | None) -> bool:
    return isinstance(step, int) and abs(step) > SMALL and walk.found.spells_size(np.array(step))


def _restated(walk: Walk, cut: Cut, dim: Dim, wanted: Dim | None) -> Cut | None:
    found, (_, start, end, step) = walk.found, cut
    if wanted is not None and step == 1 and isinstance(start, int) and isinstance(end, int):
        size = found.size(dim)
        reaches_end = isinstance(size, int) and end >= size
        if start and found.is_free(dim) and reaches_end:
            return cut._replace(start=dim - wanted, end=dim)
        if (first := found.first_position(start, wanted)) is None:
            return None
        walk.assume(at_least(dim, first + wanted))
        return cut._replace(start=first, end=first + wanted)
    if not found.is_free(dim):
        return cut
    if _is_share(walk, step):
        return None
    if step == 1 and isinstance(start, int) and isinstance(end, int) and start >= 0:
        if dim - start + (end if end < 0 else 0) in walk.earlier_dims and (end < 0 or end >= 2**31 - 1):
            return cut  # It takes off what a padding has added.
    start, end = (found.position(each, dim) if isinstance(each, int) else each for each in (start, end))
    if (start is None) != (cut.start is None) or (end is None) != (cut.end is None):
        return None
    if isinstance(start, int) and isinstance(end, int) and isinstance(size := found.size(dim), int) and step == 1:
        if 0 <= start < end <= size or (-size <= start < 0 and not 0 <= end <= size):  # it takes a fixed number
            walk.assume(at_least(dim, end if start >= 0 else -start))
    for bound in (start, end):
        if isinstance(bound, int) and SMALL <= abs(bound) < 2**31 - 1:
            walk.guess(f"the bound {bound} of a Slice is the same at every size")
    return cut._replace(start=start, end=end)


def split(walk: Walk, node: ir.Node) -> None:
    before = walk.operand_dims(node, 0)
    axis = node.attributes.get_int("axis", 0)
    has_lengths = "split" in node.attributes or optional_operand(node, 1) is not None
    if not before or not walk.found.is_free(dim := before[axis]) or not has_lengths:
        return
    if len(node.inputs) > 1 and walk.array(operand(node, 1)) is None:
        return
    olds = [walk.old_dims(value)[axis] for value in node.outputs]
    ends = [total(olds[: count + 1]) for count in range(len(olds) - 1)]
    known = [walk.found.position(end, dim) if isinstance(end, int) else None for end in ends]
    bounds = [0, *(end for end in known if end is not None), dim]
    if len(bounds) <= len(olds):
        raise Refused(_unsettled(node, 1, f"divides a free axis into {olds}"))
    if walk.old.opset < 13:
        raise Refused(f"{title(node)} cannot take computed lengths before opset 13: ask for a newer opset too")
    walk.give(node, 1, walk.sketch.vector([end - start for start, end in itertools.pairwise(bounds)]))


def concat(walk: Walk, node: ir.Node) -> None:
    shapes = [walk.operand_dims(node, index) for index in range(len(node.inputs))]
    parts = [dims[node.attributes.get_int("axis", 1)] for dims in shapes if dims]
    if len(parts) > 1 and walk.found.is_free(whole := walk.table.simplify(total(parts))):
        walk.found.note_sum(whole, parts)


def gather(walk: Walk, node: ir.Node) -> None:
    """Constant indices into a free axis must lie at its ends."""
    before, array = walk.operand_dims(node, 0), walk.array(operand(node, 1))
    if array is None or not before or (node, 1) in walk.found.constants:
        return
    is_listed = node.op_type.endswith("ND")
    first = node.attributes.get_int("batch_dims" if is_listed else "axis", 0)
    for column, indices in enumerate(np.moveaxis(array, -1, 0) if is_listed else [array]):
        dim = before[first + column]
        if walk.found.is_free(dim) and any(walk.found.position(i, dim) != i for i in np.unique(indices).tolist()):
            raise Refused(_unsettled(node, 1, "picks positions of a free axis"))


def normalization(walk: Walk, node: ir.Node) -> None:
    for index, x in enumerate(node.inputs):
        pairs = zip(walk.operand_dims(node, 0)[::-1], walk.operand_dims(node, index)[::-1]) if x else ()
        for dim, own in pairs:
            if x and own != 1 and walk.found.is_free(dim) and not walk.found.is_free(own):
                raise Refused(f"{title(x)} holds weights for {own} positions, in {title(node)}")


INDEXING = ("Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND")
RESTATERS: dict[str, Callable[[Walk, ir.Node], None]] = {
    "Reshape": reshape,
    "Flatten": reshape,
    "Expand": expand,
    "ConstantOfShape": fill_or_tile,
    "Tile": fill_or_tile,
    "Resize": resize,
    "Slice": slice_,
    "Split": split,
    "Concat": concat,
    **dict.fromkeys(INDEXING, gather),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"), normalization),
}

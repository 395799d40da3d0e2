"""Trace a fixed axis that meets a free one back to the constant that gave it its size."""

from __future__ import annotations

from collections import defaultdict

import onnx_ir as ir

from symdims._algebra.condition import Relation, at_least, equals
from symdims._algebra.expr import Dim, Expr, Kind
from symdims._ops import ELEMENTWISE, RESHAPES
from symdims._ops.slicing import cuts
from symdims._rewriter.context import operand
from symdims._transforms.dynamic.building import CannotFree, describe, labels_of
from symdims._transforms.dynamic_length.findings import WantedDims
from symdims._transforms.dynamic_length.walk import LengthWalk

OPEN_END = 2**31 - 1  # A bound of a Slice from here on means the end of the axis.
_SIZED_BY_CONSTANT = ("ConstantOfShape", "Expand", "Resize", "Slice", "Tile")


def match_operands(walk: LengthWalk, node: ir.Node) -> None:
    """Give the operands one dim for each factor of the node's axis map."""
    axes = walk.old.inferred.axis_map(node)
    if axes is None:
        return
    holders = defaultdict(list)
    for index, factors in enumerate(axes.inputs):
        dims = walk.operand_dims(node, index) if factors else ()
        for axis, label in enumerate(labels_of(axes.spec.inputs, index, len(dims))):
            if label in factors and factors[label].size != 1:
                holders[label].append((index, axis, dims[axis]))
    wanted: dict[int, WantedDims] = defaultdict(dict)
    for label, held in holders.items():
        free = next((dim for _, _, dim in held if walk.found.is_free(dim)), None)
        if free is None:
            continue
        for index, axis, dim in held:
            value = operand(node, index)
            if walk.found.is_free(dim):
                walk.assume(_equally_long(dim, free))
            elif label not in axes.outputs[0] and walk.old.stored(value):
                raise CannotFree(f"{describe(value)} holds weights for {dim} positions, in {describe(node)}")
            else:
                wanted[index][axis] = free
    for index, own in wanted.items():
        require(walk, node, index, own)


def _equally_long(a: Dim, b: Dim) -> Relation:
    """Return `a == b`, but write `Min(seq, 512) == seq` as `seq <= 512`."""
    for cut, whole in ((a, b), (b, a)):
        atom = isinstance(cut, Expr) and cut.atom
        if atom and atom.kind is Kind.MIN and whole in atom.args and len(atom.args) == 2:
            (limit,) = set(atom.args) - {whole}
            return at_least(limit, whole)
    return equals(a, b)


def require(walk: LengthWalk, node: ir.Node, index: int, wanted: WantedDims) -> None:
    """Demand other dims of an operand, and go on as if it had them."""
    demand(walk, node, index, wanted, is_table=node.op_type in (*ELEMENTWISE, "RotaryEmbedding"))
    value = operand(node, index)
    dims = [wanted.get(axis, dim) for axis, dim in enumerate(walk.operand_dims(node, index))]
    reason = f"{describe(node)} needs {value.name!r} at other sizes, which the graph does not show"
    walk.set_operand(node, index, walk.stand_in(value, dims, reason))


def demand(walk: LengthWalk, reader: ir.Node, index: int, wanted: WantedDims, *, is_table: bool = False) -> None:
    """Note what it takes for an operand to have the `wanted` dims. The next walk acts on it."""
    found = walk.found
    pending, seen = [(reader, index, wanted)], set()
    while pending:
        reader, index, wanted = pending.pop()
        value = operand(reader, index)
        wanted = {axis: dim for axis, dim in wanted.items() if not found.is_free(walk.dims(value)[axis])}
        key = (reader, index, *wanted)
        if not wanted or key in seen:
            continue
        seen.add(key)
        node = value.producer()
        sources = operand_demands(walk, node, value, wanted) if node else None
        if node and sources is not None:
            pending += [(node, position, own) for position, own in sources.items()]
        elif walk.array(value) is not None:
            found.constants[reader, index] = wanted | found.constants.get((reader, index), {})
            if is_table:
                found.tables.add((reader, index))
        elif node is None:
            reason = f"axis {min(wanted)} of {describe(value)} must have the same length: free that too"
            raise CannotFree(reason, (value.name, min(wanted)))
        else:
            raise CannotFree(f"{describe(node)} gives a fixed size, and the graph does not show what others mean")


def operand_demands(
    walk: LengthWalk, node: ir.Node, value: ir.Value, wanted: WantedDims
) -> dict[int, WantedDims] | None:
    """Return what `node` needs of its operands to give `value` these dims, or None if it cannot."""
    if node.op_type in RESHAPES:
        dims = [wanted.get(axis, dim) for axis, dim in enumerate(walk.dims(value))]
        source = walk.found.regrouped(dims, walk.old_dims(operand(node, 0)))
        if not source:
            return None
        return {0: {axis: dim for axis, dim in enumerate(source) if walk.found.is_free(dim)}}
    sources: dict[int, WantedDims] = defaultdict(dict)
    for axis, dim in wanted.items():
        origins = _parallel_axes(walk, node, value, axis)
        for index, own in origins:
            sources[index][own] = dim
        if origins:
            continue
        if _keeps_size(walk, node, value, axis):
            sources[0][axis] = dim
        elif node.op_type in _SIZED_BY_CONSTANT:
            walk.found.results.setdefault(node, {}).setdefault(axis, dim)
        else:
            return None
    return sources


def _parallel_axes(walk: LengthWalk, node: ir.Node, value: ir.Value, axis: int) -> list[tuple[int, int]]:
    """Return each operand's index and axis that the node's axis map passes on to this axis of `value`."""
    axes = walk.old.inferred.axis_map(node)
    if axes is None or node.op_type in ("Tile", "Resize"):
        return []
    terms, dims = axes.spec, walk.old_dims(value)
    label = labels_of(terms.outputs, min(value.index() or 0, len(terms.outputs) - 1), len(dims))[axis]
    origins = []
    for index, x in enumerate(node.inputs):
        if x and label is not None:
            own_dims = walk.old_dims(x)
            labelled = zip(labels_of(terms.inputs, index, len(own_dims)), own_dims)
            origins += [(index, own) for own, pair in enumerate(labelled) if pair == (label, dims[axis])]
    return origins


def _keeps_size(walk: LengthWalk, node: ir.Node, value: ir.Value, axis: int) -> bool:
    """Return True for a CumSum, a flip, a padded Conv and the like. The next walk shows if it only seemed so."""
    if not node.inputs or node.op_type in ("ConstantOfShape", "Range", "Gather", "Expand"):
        return False
    source, result = walk.old_dims(operand(node, 0)), walk.old_dims(value)
    if len(source) != len(result) or source[axis] != result[axis]:
        return False
    if node.op_type == "Slice":
        bounds = [bound for cut in walk.old.decode(cuts, node) or () if cut.axis == axis for bound in cut[1:3]]
        return all(isinstance(bound, int) and (bound in (0, -1) or abs(bound) >= OPEN_END) for bound in bounds)
    return node.op_type != "Resize" or len(node.inputs) < 4

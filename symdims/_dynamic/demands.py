"""Where a fixed axis meets a free one, trace it back to the constant that gave it its size."""

from __future__ import annotations

from collections.abc import Hashable

import onnx_ir as ir

from symdims._algebra.condition import equals
from symdims._algebra.expr import Dim
from symdims._dynamic.findings import Axes
from symdims._dynamic.sketch import Refused, labels_of, title
from symdims._dynamic.walk import Walk
from symdims._inference.ops.elementwise import ELEMENTWISE
from symdims._inference.ops.layout import RESHAPES
from symdims._inference.ops.slicing import cuts
from symdims._rewriting.site import operand

_SIZED_BY_CONSTANT = ("ConstantOfShape", "Expand", "Resize", "Slice", "Tile")
_FAR = 2**31 - 1


def meet(walk: Walk, node: ir.Node) -> None:
    """Give the operands one dim for each factor of the node's map."""
    if (axes := walk.old.editor.inferred.axis_map(node)) is None:
        return
    holders: dict[Hashable, list[tuple[int, int, Dim]]] = {}
    for index, x in enumerate(node.inputs):
        dims = () if x is None else walk.operand_dims(node, index)
        for axis, label in enumerate(labels_of(axes.terms.inputs, index, len(dims))):
            if label in axes.inputs[index] and axes.inputs[index][label].size != 1:
                holders.setdefault(label, []).append((index, axis, dims[axis]))
    wanted: dict[int, Axes] = {}
    for label, held in holders.items():
        if (free := next((dim for *_, dim in held if walk.found.is_free(dim)), None)) is None:
            continue
        for index, axis, dim in held:
            if walk.found.is_free(dim):
                walk.assume(equals(dim, free))
            elif label not in axes.outputs[0] and walk.old.stored(operand(node, index)):
                raise Refused(f"{title(operand(node, index))} holds weights for {dim} positions, in {title(node)}")
            else:
                wanted.setdefault(index, {})[axis] = free
    for index, own in wanted.items():
        require(walk, node, index, own)


def require(walk: Walk, node: ir.Node, index: int, wanted: Axes) -> None:
    """Demand other dims of an operand, and go on as if it had them."""
    demand(walk, node, index, wanted, is_table=node.op_type in (*ELEMENTWISE, "RotaryEmbedding"))
    dims = [wanted.get(axis, dim) for axis, dim in enumerate(walk.operand_dims(node, index))]
    reason = f"{title(node)} needs {operand(node, index).name!r} at other sizes, which the graph does not show"
    walk.give(node, index, walk.stand_in(operand(node, index), dims, reason))


def demand(walk: Walk, reader: ir.Node, index: int, wanted: Axes, *, is_table: bool = False) -> None:
    """Note what it takes for an operand to have the `wanted` dims. The next walk acts on it."""
    pending, seen = [(reader, index, wanted)], set()
    while pending:
        reader, index, wanted = pending.pop()
        value = operand(reader, index)
        wanted = {axis: dim for axis, dim in wanted.items() if not walk.found.is_free(walk.dims(value)[axis])}
        if not wanted or (key := (reader, index, *wanted)) in seen:
            continue
        seen.add(key)
        node = value.producer()
        if node is not None and (sources := sources_of(walk, value, wanted)) is not None:
            pending += [(node, position, own) for position, own in sources.items()]
        elif walk.array(value) is not None:
            walk.found.constants[reader, index] = wanted | walk.found.constants.get((reader, index), {})
            walk.found.tables.update([(reader, index)] * is_table)
        elif node is None:
            reason = f"axis {min(wanted)} of {title(value)} must have the same length: free that too"
            raise Refused(reason, (value.name, min(wanted)))
        else:
            raise Refused(f"{title(node)} gives a fixed size, and the graph does not show what others mean")


def sources_of(walk: Walk, value: ir.Value, wanted: Axes) -> dict[int, Axes] | None:
    """What the producer of `value` needs of its operands in turn. None if it cannot give these dims."""
    node, before = value.producer(), walk.old_dims(value)
    assert node is not None
    if node.op_type in RESHAPES:
        dims = [wanted.get(axis, dim) for axis, dim in enumerate(walk.dims(value))]
        source = walk.found.regrouped(dims, walk.old_dims(operand(node, 0)))
        return (source and {0: {axis: dim for axis, dim in enumerate(source) if walk.found.is_free(dim)}}) or None
    axes = walk.old.editor.inferred.axis_map(node)
    terms = axes.terms if axes is not None and node.op_type not in ("Tile", "Resize") else None
    labels = labels_of(terms.outputs, min(value.index() or 0, len(terms.outputs) - 1), len(before)) if terms else []
    sources: dict[int, Axes] = {}
    for axis, dim in wanted.items():
        found = [
            (index, own)
            for index, x in enumerate(node.inputs if terms and labels[axis] is not None else ())
            for own, label in enumerate(labels_of(terms.inputs, index, len(walk.old_dims(x))) if x and terms else ())
            if label == labels[axis] and x and walk.old_dims(x)[own] == before[axis]
        ]
        if not found and _keeps_size(walk, value, axis):
            found = [(0, axis)]
        for index, own in found:
            sources.setdefault(index, {})[own] = dim
        if not found and node.op_type not in _SIZED_BY_CONSTANT:
            return None
        if not found:
            walk.found.results.setdefault(node, {}).setdefault(axis, dim)
    return sources


def _keeps_size(walk: Walk, value: ir.Value, axis: int) -> bool:
    """As a CumSum, a flip or a padded Conv does. The next walk finds out if it only seemed so."""
    node = value.producer()
    assert node is not None
    if not node.inputs or node.op_type in ("ConstantOfShape", "Range", "Gather", "Expand"):
        return False
    source, result = walk.old_dims(operand(node, 0)), walk.old_dims(value)
    if len(source) != len(result) or source[axis] != result[axis]:
        return False
    if node.op_type == "Slice":
        bounds = [bound for cut in walk.old.decode(cuts, node) or () if cut.axis == axis for bound in cut[1:3]]
        return all(isinstance(bound, int) and (bound in (0, -1) or abs(bound) >= _FAR) for bound in bounds)
    return node.op_type != "Resize" or len(node.inputs) < 4

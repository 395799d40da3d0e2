"""Walk over the model until the free lengths have reached every constant that must follow them."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from symdims._algebra.condition import at_least
from symdims._algebra.expr import Dim, symbol
from symdims._graph.walks import is_used, read_by, subgraphs
from symdims._rewriter.context import GraphFacts
from symdims._rewriter.plan import Declined
from symdims._transforms.dynamic.building import CannotFree, describe
from symdims._transforms.dynamic.request import AxisNames
from symdims._transforms.dynamic_length.baked_sizes import BakedSizeCheck
from symdims._transforms.dynamic_length.constants import rebuild_constant
from symdims._transforms.dynamic_length.demands import demand, match_operands, operand_demands
from symdims._transforms.dynamic_length.findings import LengthFindings
from symdims._transforms.dynamic_length.size_operands import SIZE_RULES
from symdims._transforms.dynamic_length.walk import LengthWalk

_MAX_WALKS = 12


def free_lengths(
    context: GraphFacts, names: AxisNames, exported: Mapping[str, int], smallest: Mapping[str, int]
) -> LengthWalk:
    """Return the last walk, which holds the new model.

    A later node may determine an earlier constant, so the walks go on while they find something new.
    """
    found = LengthFindings(exported, smallest)
    for _ in range(_MAX_WALKS):
        known = found.count()
        walk = LengthWalk(context, found, names)
        try:
            for node in walk.original:
                _visit(walk, node)
            for value in walk.original.outputs:
                _demand_named_axes(walk, value, names.get(value.name or "", {}))
        except CannotFree as refusal:
            walk.doubts.append(refusal)
        if found.count() == known:
            break
    else:
        walk.doubts.append(CannotFree("its constants depend on each other in too many steps"))
    if walk.doubts:
        raise walk.doubts[0]
    BakedSizeCheck(walk).run()
    return walk


def _visit(walk: LengthWalk, node: ir.Node) -> None:
    """Rebuild the node's constants, infer it, and refuse it if it does not follow the free axes."""
    found = walk.found
    try:
        for index in range(len(node.inputs)):
            if (node, index) in found.constants:
                rebuild_constant(walk, node, index)
        match_operands(walk, node)
        if not node.domain and node.op_type in SIZE_RULES:
            SIZE_RULES[node.op_type](walk, node)
    except Declined as declined:
        raise CannotFree(f"{describe(node)}: {declined.reason}") from None
    version = walk.table.version
    walk.infer(node)

    if subgraphs(node):
        for x in read_by(node):
            if x.graph is node.graph and found.has_free(walk.dims(x) + (walk[x].symbolic_ints or ())):
                raise CannotFree(f"{describe(node)} reads {x.name!r}, and sizes are not followed into its body")
    for value in filter(is_used, node.outputs):
        if walk[value].shape is None and any(x and found.has_free(walk.dims(x)) for x in node.inputs):
            raise CannotFree(f"the size of the result of {describe(node)} is not known")
    if walk.inferred.conflicts and not walk.old.inferred.conflicts:
        raise CannotFree(f"{describe(node)} only runs at the exported size")
    if walk.table.version != version:
        _refuse_if_pinned(walk, node)


def _refuse_if_pinned(walk: LengthWalk, node: ir.Node) -> None:
    """Refuse a node whose constraints admit only the exported size, or also 1, which may broadcast."""
    for name, size in walk.found.exported.items():
        dim = symbol(name)
        larger = walk.table.given(at_least(dim, size + 1))
        smaller = walk.table.given(at_least(size - 1, dim), at_least(dim, min(size - 1, 2)))
        if larger is None and smaller is None:
            constant = next((f", with {describe(x)}," for x in node.inputs if x and walk.old.stored(x)), "")
            raise CannotFree(f"{describe(node)}{constant} only runs if {name} is {size}")


def _demand_named_axes(walk: LengthWalk, value: ir.Value, named: Mapping[int, str]) -> None:
    """Let the user's name for an axis of an output determine the constants that lead to it."""
    wanted: dict[int, Dim] = {}
    for axis, dim in enumerate(walk.dims(value)):
        if axis in named and dim == walk.found.exported.get(named[axis]):
            wanted[axis] = symbol(named[axis])
    node = value.producer()
    if node and wanted:
        walk.doubts.append(CannotFree(f"axis {min(wanted)} of the output {value.name!r} has a fixed size"))
        for index, axes in (operand_demands(walk, node, value, wanted) or {}).items():
            demand(walk, node, index, axes)

"""Free lengths and image sizes, where the graph shows what other sizes mean."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from symdims._algebra.condition import at_least
from symdims._algebra.expr import symbol
from symdims._dynamic.baked import BakedSizeCheck
from symdims._dynamic.constants import rebuild
from symdims._dynamic.demands import demand, meet, sources_of
from symdims._dynamic.findings import Findings
from symdims._dynamic.sketch import Refused, read_by, title
from symdims._dynamic.targets import RESTATERS
from symdims._dynamic.walk import Walk
from symdims._graphs import is_used, subgraphs
from symdims._rewriting.plan import Declined
from symdims._rewriting.site import Site

_MAX_WALKS = 12


def free_lengths(site: Site, names: Mapping[str, Mapping[int, str]], exported: Mapping[str, int]) -> Walk:
    """Of a new model. A later node may settle an earlier constant, so walk again while that happens."""
    found = Findings(exported, set(exported.values()))
    for _ in range(_MAX_WALKS):
        before, walk = found.count(), Walk(site, found, names)
        try:
            _run(walk, names)
        except Refused as refusal:
            walk.doubts.append(refusal)
        if found.count() == before:
            break
    else:
        walk.doubts.append(Refused("its constants depend on each other in too many steps"))
    if walk.doubts:
        raise walk.doubts[0]
    BakedSizeCheck(walk).run()
    return walk


def _run(walk: Walk, names: Mapping[str, Mapping[int, str]]) -> None:
    graph = walk.old.editor.model.graph
    for node in graph:
        try:
            wanted = [(i, axes) for i in range(len(node.inputs)) if (axes := walk.found.constants.get((node, i)))]
            for index, axes in wanted:
                rebuild(walk, node, index, axes)
            meet(walk, node)
            if not node.domain and node.op_type in RESTATERS:
                RESTATERS[node.op_type](walk, node)
        except Declined as declined:
            raise Refused(f"{title(node)}: {declined.reason}") from None
        version = walk.table.version
        walk.infer(node)
        _check_result(walk, node, has_learned=version != walk.table.version)
    for value in graph.outputs:
        _check_output(walk, value, names.get(value.name or "", {}))


def _check_result(walk: Walk, node: ir.Node, *, has_learned: bool) -> None:
    found = walk.found
    if subgraphs(node):
        for x in read_by(node):
            if x.graph is node.graph and any(map(found.is_free, (*walk.dims(x), *(walk[x].symbolic_ints or ())))):
                raise Refused(f"{title(node)} reads {x.name!r}, and sizes are not followed into its body")
    for value in filter(is_used, node.outputs):
        if walk[value].shape is None and any(x and any(map(found.is_free, walk.dims(x))) for x in node.inputs):
            raise Refused(f"the size of the result of {title(node)} is not known")
    if walk.inferred.conflicts and not walk.old.editor.inferred.conflicts:
        raise Refused(f"{title(node)} only runs at the exported size")
    for name, size in found.exported.items() if has_learned else ():
        larger = walk.table.given(at_least(symbol(name), size + 1))
        smaller = walk.table.given(at_least(size - 1, symbol(name)), at_least(symbol(name), min(size - 1, 2)))
        if larger is None and smaller is None:  # 1 may still pass, as a broadcast
            constant = next((f", with {title(x)}," for x in node.inputs if x and walk.old.stored(x)), "")
            raise Refused(f"{title(node)}{constant} only runs if {name} is {size}")


def _check_output(walk: Walk, value: ir.Value, named: Mapping[int, str]) -> None:
    """The user's name for an axis of an output settles the constants that lead to it."""
    node, dims = value.producer(), walk.dims(value)
    wanted = {
        axis: symbol(name)
        for axis, name in named.items()
        if axis < len(dims) and dims[axis] == walk.found.exported.get(name)
    }
    if node is not None and wanted:
        walk.doubts.append(Refused(f"axis {min(wanted)} of the output {value.name!r} has a fixed size"))
        for index, axes in (sources_of(walk, value, dict(wanted)) or {}).items():
            demand(walk, node, index, axes)

"""Apply the table of faults: by changing nodes for `optimize`, and by withholding shapes for `infer`."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

from symdims._graphs import all_nodes, op_name
from symdims._inference.annotations import Withheld
from symdims._inference.result import Inference
from symdims._ort.faults import FAULTS, OptimizerFault
from symdims._ort.loaded_graph import LoadedGraph
from symdims._ort.skip_norms import prevent_slow_fusion
from symdims._rewriting.plan import Plan
from symdims._rewriting.site import Rule, Site, on
from symdims._rewriting.understood import OPAQUE
from symdims._rewriting.worklist import GUARD, RuleSet

_FAULTS_AT = {op: [each for each in FAULTS if op in each.ops] for fault in FAULTS for op in fault.ops}


def _rule(fault: OptimizerFault) -> Rule:
    @on(*fault.ops, OPAQUE)  # the runtime also fuses nodes whose attributes we do not understand
    def guard(site: Site) -> Plan | None:
        if fault not in _FAULTS_AT.get(op_name(site.node), ()):
            return None
        match = fault.pattern(LoadedGraph(site.editor.inferred), site.node)
        return None if match is None else fault.guard(site, match)

    return guard


EARLY_GUARDS = [_rule(fault) for fault in FAULTS if fault.early]
GUARDS: RuleSet = {"skip_layer_norm": [prevent_slow_fusion], GUARD: [_rule(fault) for fault in FAULTS]}


def withheld_shapes(inferred: Inference) -> Withheld:
    """Return what must not be declared, because it would set off a faulty fusion."""
    graph = LoadedGraph(inferred)
    ranks: list[ir.Value] = []
    sizes: list[ir.Value] = []
    renamed: list[ir.Value] = []
    rivals: dict[ir.Value, set[ir.Value]] = defaultdict(set)
    for found in _findings(inferred, inferred.model.graph):
        ranks += [value for value in found.ranks if inferred.seen_by_onnx(value) is None]
        sizes += found.sizes
        for pair in found.apart:
            first, second = (graph.stand_ins(value) for value in pair)
            renamed += _side_to_rename(first, second)
            for a, b in itertools.product(first, second):
                rivals[a].add(b)
                rivals[b].add(a)

    # Two values that must differ may both be renamed, for different reasons.
    parentheses: dict[ir.Value, int] = {}
    for value in dict.fromkeys(renamed):
        taken = {parentheses.get(rival) for rival in rivals[value]}
        parentheses[value] = next(count for count in itertools.count(1) if count not in taken)
    sizes += [value for value in parentheses if inferred[value].static]
    return Withheld(parentheses, ranks, sizes)


def _side_to_rename(first: list[ir.Value], second: list[ir.Value]) -> list[ir.Value]:
    """An input keeps its dims, and so does an output if the other side will do."""
    first_only = [value for value in first if value not in second]
    second_only = [value for value in second if value not in first]
    sides = [side for side in (first_only, second_only) if side and side[-1].producer() is not None]
    return min(sides, key=lambda side: any(value.is_graph_output() for value in side), default=[])


class _Finding(NamedTuple):
    """What the runtime must not learn, so that it misses one pattern."""

    apart: Sequence[tuple[ir.Value, ir.Value]]
    ranks: Sequence[ir.Value]
    sizes: Sequence[ir.Value]


def _findings(inferred: Inference, root: ir.Graph) -> Iterator[_Finding]:
    for node in all_nodes(root):
        if not inferred.has_walked(node.graph):
            continue
        for fault in _FAULTS_AT.get(op_name(node), ()):
            graph = LoadedGraph(inferred)
            match = fault.pattern(graph, node)
            if match is not None:
                yield _Finding(match.apart, [*match.needs_ranks, *graph.needs_ranks], graph.needs_sizes)
        if inferred.model.functions:
            yield from _findings_in_function(inferred, node)


def _findings_in_function(inferred: Inference, call: ir.Node) -> Iterator[_Finding]:
    """The runtime inlines a function, and derives its shapes from those of the call's arguments."""
    function = inferred.model.functions.get(call.op_identifier())
    inside = inferred.inside(call)
    if function is None or inside is None:
        return
    arguments = [value for value in call.inputs if value is not None]
    for found in _findings(inside, function.graph):
        yield _Finding(
            apart=list(itertools.combinations(arguments, 2)) if found.apart else [],
            ranks=arguments if found.ranks else [],
            sizes=arguments if found.sizes else [],
        )

"""Apply the table of faults: by changing nodes for `optimize`, and by withholding shapes for `infer`."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import onnx_ir as ir

from symdims._algebra.expr import Atom, symbols
from symdims._errors import SymdimsError
from symdims._graph.walks import all_nodes, defined_values, given_inputs, op_name, reachable, sources_of
from symdims._inference.annotations import WithheldShapes
from symdims._inference.declared import declared_dims
from symdims._inference.result import Inference
from symdims._ops.registry import OPAQUE
from symdims._ort import respellings
from symdims._ort.faults import FAULTS, OptimizerFault
from symdims._ort.hazards import hidden_shapes
from symdims._ort.loaded_graph import LoadedGraph
from symdims._ort.skip_norms import prevent_slow_fusion
from symdims._rewriter.context import RewriteContext, Rule, on
from symdims._rewriter.functions import inline_calls
from symdims._rewriter.plan import GUARD, Plan
from symdims._rewriter.worklist import RuleSet

_FAULTS_AT: dict[str, list[OptimizerFault]] = {}
for _fault in FAULTS:
    for _op in _fault.ops:
        _FAULTS_AT.setdefault(_op, []).append(_fault)


def _rule(fault: OptimizerFault) -> Rule:
    @on(*fault.ops, OPAQUE)  # the runtime also fuses nodes whose attributes we do not understand
    def guard(context: RewriteContext) -> Plan | None:
        if fault not in _FAULTS_AT.get(op_name(context.node), ()):
            return None
        match = fault.pattern(LoadedGraph(context.inferred), context.node)
        return None if match is None else fault.guard(context, match)

    return guard


EARLY_GUARDS = respellings.RULES + [_rule(fault) for fault in FAULTS if fault.early]
GUARDS: RuleSet = {"skip_layer_norm": [prevent_slow_fusion], GUARD: [_rule(fault) for fault in FAULTS]}


def withheld_shapes(inferred: Inference) -> WithheldShapes:
    """Return what must not be declared, because it would set off a faulty fusion."""
    graph = LoadedGraph(inferred)
    ranks: list[ir.Value] = []
    sizes: list[ir.Value] = []
    renamed: list[ir.Value] = []
    rivals: dict[ir.Value, set[ir.Value]] = defaultdict(set)
    search = _findings_across_functions if inferred.model.functions else _findings
    findings = list(search(inferred))
    untouched = _name_sources(inferred, [value for found in findings for value in found.unnamed])
    for found in findings:
        ranks += [value for value in found.ranks if value not in inferred.shapes_at_load]
        sizes += found.sizes
        for pair in found.apart:
            first, second = (graph.stand_ins(value) for value in pair)
            renamed += _side_to_rename(first, second, untouched)
            for a, b in itertools.product(first, second):
                rivals[a].add(b)
                rivals[b].add(a)

    # Two values that must differ may both be renamed, for different reasons.
    parentheses: dict[ir.Value, int] = {}
    for value in dict.fromkeys(renamed):
        taken = {parentheses.get(rival) for rival in rivals[value]}
        parentheses[value] = next(count for count in itertools.count(1) if count not in taken)
    sizes += [value for value in parentheses if inferred[value].static]
    withheld = hidden_shapes(inferred, ranks, sizes, parentheses)
    withheld.untouched.update(untouched)
    return withheld


def _name_sources(inferred: Inference, values: list[ir.Value]) -> set[ir.Value]:
    """Return the values whose annotation could let onnx derive a new dim name for one of `values`."""

    def sources(value: ir.Value) -> list[ir.Value]:
        declared = declared_dims(value)
        if declared is not None and None not in declared:
            return []
        return sources_of(value)

    found = set(reachable(values, sources))
    inputs = found.intersection(inferred.model.graph.inputs)
    if inferred.user_assumptions.dims:  # The inputs have to show the pins.
        return found - inputs
    return found | _sized_by_unnamed_dims(inferred, inputs)


def _sized_by_unnamed_dims(inferred: Inference, inputs: set[ir.Value]) -> set[ir.Value]:
    """Return the values whose formulas would mention a dim that stays without a name on one of `inputs`."""
    unnamed: set[Atom] = set()
    for value in inputs:
        for declared, dim in zip(declared_dims(value) or (), inferred[value].shape or ()):
            if declared is None:
                unnamed.update(symbols(dim))
    found = set()
    if unnamed:
        for value in defined_values(inferred.model.graph):
            if any(symbols(dim) & unnamed for dim in inferred[value].shape or ()):
                found.add(value)
    return found


def _side_to_rename(first: list[ir.Value], second: list[ir.Value], untouched: set[ir.Value]) -> list[ir.Value]:
    """An input or an untouched value keeps its dims, and so does an output if the other side will do."""
    first_only = [value for value in first if value not in second]
    second_only = [value for value in second if value not in first]
    sides = [side for side in (first_only, second_only) if side and side[-1].producer() is not None]
    sides = [side for side in sides if untouched.isdisjoint(side)]
    return min(sides, key=lambda side: any(value.is_graph_output() for value in side), default=[])


class _GuardedNode(NamedTuple):
    """The runtime must not learn this, so that it misses one pattern."""

    apart: Sequence[tuple[ir.Value, ir.Value]]
    ranks: Sequence[ir.Value]
    sizes: Sequence[ir.Value]
    unnamed: Sequence[ir.Value] = ()  # These must get no dim names that they lack.


def _findings(inferred: Inference) -> Iterator[_GuardedNode]:
    for node in all_nodes(inferred.model.graph):
        if not inferred.has_walked(node.graph):
            continue
        for fault in _FAULTS_AT.get(op_name(node), ()):
            graph = LoadedGraph(inferred)
            match = fault.pattern(graph, node)
            if match is not None:
                yield _GuardedNode(match.apart, [*match.needs_ranks, *graph.needs_ranks], graph.needs_sizes)


def _findings_across_functions(inferred: Inference) -> Iterator[_GuardedNode]:
    """The runtime inlines functions before it fuses, so search a copy in which they are inlined."""
    copy = inferred.model.clone()
    try:
        inline_calls(copy)
    except SymdimsError:  # `infer` accepts a function whose opset rules out inlining
        yield from _findings(inferred)
        return
    by_name = {value.name: value for value in defined_values(inferred.model.graph)}
    for found in _findings(Inference(copy, inferred.user_assumptions)):
        apart: list[tuple[ir.Value, ir.Value]] = []
        unnamed: list[ir.Value] = []
        for pair in found.apart:
            first, second = (_outside([value], by_name) for value in pair)
            # Inside a function, both sides would inherit any name that a common source is given.
            if any(value in second and inferred[value].static is None for value in first):
                unnamed += first + second
            else:
                apart += itertools.product(first, second)
        yield _GuardedNode(apart, _outside(found.ranks, by_name), _outside(found.sizes, by_name), unnamed)


def _outside(values: Sequence[ir.Value], by_name: Mapping[str | None, ir.Value]) -> list[ir.Value]:
    """Return the model's own values for those of the copy. A function's inner value goes by its sources."""

    def sources(value: ir.Value) -> list[ir.Value]:
        node = value.producer()
        if node is None or value.name in by_name:
            return []
        return given_inputs(node)

    return [by_name[value.name] for value in reachable(values, sources) if value.name in by_name]

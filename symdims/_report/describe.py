"""This module builds the report."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import starmap

import onnx_ir as ir

from symdims._algebra.condition import Relation, equals, show_condition
from symdims._algebra.expr import Dim, Expr, Kind, all_atoms, symbols
from symdims._algebra.printer import show
from symdims._cost.model import CostModel
from symdims._graph.walks import all_nodes, op_name, subgraphs
from symdims._inference.annotations import Annotations, WrittenShape
from symdims._inference.declared import declared_dims, is_sequence
from symdims._inference.facts import Basis, SymbolOrigin
from symdims._inference.table import EquivalenceTable, SymbolSource
from symdims._ops.tensor import Tensor
from symdims._report import records
from symdims._report.costs import cache_per_token, cost_of, heaviest
from symdims._report.freeable import baked_dims
from symdims._report.records import Report, node_ref, optional_ref
from symdims._rewriter.worklist import Log
from symdims._sizes.constraints import proves, simplest_constraints
from symdims._sizes.wishes import name_of
from symdims._transforms.records import stored_form


def describe(annotations: Annotations, nodes: int) -> Report:
    """Report on a model that is not yet annotated or rewritten. The user's file had `nodes`."""
    inferred = annotations.inferred
    graph = inferred.model.graph
    constraints = tuple(simplest_constraints(inferred.facts, inferred.input_dims))
    # Before IR version 4, an initializer had to be listed as an input, and cannot be overridden.
    inputs = [value for value in graph.inputs if not value.is_initializer() or inferred.model.ir_version > 3]

    owners: dict[ir.Graph | None, records.NodeRef] = {}
    unknown_rank = []
    for node in all_nodes(graph):
        for subgraph in subgraphs(node):
            owners[subgraph] = node_ref(node)
        for value in node.outputs:
            if value.name and value not in annotations.shapes and isinstance(inferred.info(value), Tensor):
                unknown_rank.append(value.name)
    corrections = [
        records.Correction(each.value.name or "", each.declared, each.derived, owners.get(each.value.graph))
        for each in annotations.mismatches
    ]
    conflicts = []
    for conflict in inferred.conflicts:
        producer = conflict.value.producer()
        if producer is not None:
            conflicts.append(_conflict(producer, conflict.message))

    costs = CostModel(inferred)
    return Report(
        inputs=tuple(port_of(value, annotations) for value in inputs),
        outputs=tuple(port_of(value, annotations) for value in graph.outputs),
        constraints=constraints,
        assumptions=_distinct(_assumptions(annotations), constraints, annotations),
        equivalences=dict(annotations.aliases),
        corrections=tuple(corrections),
        conflicts=tuple(conflicts),
        fresh_dims=tuple(_fresh_dims(annotations)),
        declared_only=_names(inferred.from_declaration),
        unknown_rank=tuple(unknown_rank),
        dims_named=sum(starmap(_newly_named, annotations.shapes.items())),
        nodes=nodes,
        rule_failures=tuple(starmap(_conflict, inferred.rule_failures.items())),
        withheld=_names(annotations.withheld.renamed),
        overridable=sum(map(ir.Value.is_initializer, inputs)),
        cost=cost_of(costs, annotations),
        heaviest=tuple(heaviest(costs, annotations)),
        cache_bytes_per_token=cache_per_token(costs, annotations),
        baked_dims=tuple(baked_dims(inferred)),
    )


def with_rewrites(report: Report, after: Annotations, log: Log, target: str | None) -> Report:
    """Complete `report` with what the rewrites did, and with the rewritten model."""
    model = after.inferred.model
    # Fused nodes are counted in the result, since one fusion may absorb another's node.
    counts = Counter((log.fused[node], node.op_type) for node in all_nodes(model.graph) if node in log.fused)
    # A rewrite may remove the node that pinned a dim. The work is still compared at the original's size.
    fixed_sizes = {name: size for name, size in report.equivalences.items() if isinstance(size, int)}
    failures = report.rule_failures
    if log.unfinished is not None:
        failures += (_conflict(log.unfinished.node, log.unfinished.message),)
    return dataclasses.replace(
        report,
        rule_failures=failures,
        assumptions=_distinct([*report.assumptions, *_assumptions(after)], report.constraints, after),
        nodes_after=count_nodes(model),
        cost_after=cost_of(CostModel(after.inferred).at(fixed_sizes), after),
        target=target,
        changes=tuple(map(stored_form, after.inferred.metadata.changes)),
        withheld=_names(after.withheld.renamed),
        fusions=tuple(records.Fused(*key, count) for key, count in counts.items()),
        near_misses=tuple(_near_misses(log, after)),
    )


def _names(values: Iterable[ir.Value]) -> tuple[str, ...]:
    return tuple(value.name or "" for value in values)


def port_of(value: ir.Value, annotations: Annotations) -> records.Port:
    info = annotations.inferred.info(value)
    dtype = None if info.dtype is None else info.dtype.name.lower()
    if is_sequence(value.type) or not isinstance(info, Tensor):
        return records.Port(value.name or "", f"sequence of {dtype or 'tensors'}", None)
    return records.Port(value.name or "", dtype, annotations.formulas(value))


def _assumptions(annotations: Annotations) -> Iterator[records.Assumption]:
    for fact in annotations.inferred.facts:
        if fact.basis is not Basis.DEMANDED:
            condition = tuple(Relation(annotations.namer.renamed(dim), exact) for dim, exact in fact.condition)
            yield records.Assumption(show_condition(condition), fact.basis.value, optional_ref(fact.node))
    for basis, text in annotations.inferred.metadata.assumptions:
        yield records.Assumption(text, basis.value, None)


def _distinct(
    assumptions: Iterable[records.Assumption], constraints: Sequence[records.Constraint], annotations: Annotations
) -> tuple[records.Assumption, ...]:
    """Drop repeats, and those of our own assumptions that the constraints and the earlier ones imply."""
    first: dict[str, records.Assumption] = {}
    for assumption in assumptions:
        first.setdefault(assumption.condition, assumption)
    names = annotations.inferred.input_dims
    premises = list(constraints)
    kept = []
    for assumption in first.values():
        if assumption.basis != "user" and proves(premises, assumption.condition, names):
            continue
        kept.append(assumption)
        if assumption.basis == "nonempty":
            premises.append(records.Constraint(assumption.condition, None))
    return tuple(kept)


def _conflict(node: ir.Node | None, message: str) -> records.Conflict:
    """Describe a conflict at `node` for the report. Without a node, it concerns an initializer."""
    if node is None:
        return records.Conflict("", records.NodeRef("initializer", ""), message)
    value = node.outputs[0].name if node.outputs else None
    return records.Conflict(value or "", node_ref(node), message)


def _fresh_dims(annotations: Annotations) -> Iterator[records.FreshDim]:
    inferred = annotations.inferred
    for name, dim in list(annotations.namer.fresh.items()):  # Spelling a case may add names.
        first = min(symbols(dim) & inferred.origins.keys(), key=lambda atom: atom.key)
        origin = inferred.origins[first]
        table = inferred.table(origin.value.graph)
        low, high = table.bounds(table.simplify(dim))
        limit = int(high) if high < math.inf else _symbolic_limit(dim, table)
        node = optional_ref(origin.value.producer())
        cases = _cases(origin, annotations)
        yield records.FreshDim(name, origin.value.name or "", node, int(max(low, 0)), limit, cases)


def _cases(origin: SymbolOrigin, annotations: Annotations) -> str | None:
    """If a size comes out of an If, say what it is in each branch."""
    node = origin.value.producer()
    if node is None or op_name(node) != "If" or node.inputs[0] is None:
        return None
    sizes = []
    for branch in ("then_branch", "else_branch"):
        result = node.attributes[branch].as_graph().outputs[node.outputs.index(origin.value)]
        shape = annotations.formulas(result) or ()
        if origin.index >= len(shape):
            return None
        sizes.append(shape[origin.index])
    return f"{sizes[0]} if {node.inputs[0].name}, else {sizes[1]}"


def _symbolic_limit(dim: Dim, table: EquivalenceTable) -> str | None:
    """Find a formula of input dims that `dim` is known not to exceed."""
    if isinstance(dim, Expr) and dim.atom:
        for terms in table.floors_by_atom.get(dim.atom, ()):
            limit = Expr(terms, -table.floors[terms]) + dim
            if table.source(limit) is SymbolSource.INPUT:
                return show(limit)
    return None


def _near_misses(log: Log, after: Annotations) -> Iterator[records.NearMiss]:
    for (rule, node), miss in log.misses.items():
        if node.graph is None:  # A later rewrite has removed the node.
            continue
        table = after.inferred.table(node.graph)
        pairs = dict.fromkeys((table.simplify(a), table.simplify(b)) for a, b in miss.unequal)
        unequal = tuple((after.namer.text(a, table), after.namer.text(b, table)) for a, b in pairs)
        yield records.NearMiss(rule, node_ref(node), miss.reason, unequal, _assumptions_to_equate(pairs, table))


def _assumptions_to_equate(pairs: Iterable[tuple[Dim, Dim]], table: EquivalenceTable) -> tuple[str, ...]:
    """Find equalities of input dims that make all `pairs` equal. None may fix a dynamic dim."""
    wanted = []
    for a, b in pairs:
        for atom in reversed(list(all_atoms(a - b))):
            if atom.kind is Kind.BROADCAST:
                wanted += [equals(atom.args[0], other) for other in atom.args[1:]]
        wanted.append(equals(a, b))
    trial = table.fork()
    needed = []
    for relation in wanted:
        undecided = trial.open_relations((relation,))
        if undecided is None:
            continue
        if (
            not undecided
            or trial.source(undecided[0].dim) is not SymbolSource.INPUT
            or len(symbols(undecided[0].dim)) < 2
        ):
            return ()
        # Prefer the simpler form that the equality has if no dim is 0.
        simpler = undecided[0].reduced(lambda dim: name_of(dim) is not None)
        case = trial.given(simpler)
        if case is not None and case.open_relations(undecided) is None:
            undecided = (simpler,)
        trial.learn(undecided)
        needed.append(show_condition(undecided))
    return tuple(needed)


def _newly_named(value: ir.Value, dims: WrittenShape) -> int:
    """Count the dynamic dims of `value` that the model declared without a name."""
    declared = declared_dims(value) or [None] * len(dims)
    return sum(old is None and isinstance(new, str) for old, new in zip(declared, dims))


def count_nodes(model: ir.Model) -> int:
    """Count the nodes of the graph and its subgraphs, other than Constant."""
    return sum(node.op_type != "Constant" for node in all_nodes(model.graph))

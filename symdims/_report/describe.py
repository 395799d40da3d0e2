"""Build the report."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import onnx_ir as ir

from symdims._algebra.condition import Relation, equals, show_condition
from symdims._algebra.expr import Dim, Expr, Kind, all_atoms, symbols
from symdims._algebra.printer import show
from symdims._cost.model import CostModel
from symdims._graph.walks import all_nodes, op_name, subgraphs
from symdims._inference.annotations import Annotations, Spelled
from symdims._inference.declared import declared_dims, is_sequence
from symdims._inference.facts import Basis, Origin
from symdims._inference.table import EquivalenceTable, Source
from symdims._ops.tensor import Tensor
from symdims._report import records
from symdims._report.costs import cache_per_token, cost_of, heaviest
from symdims._report.records import Report, node_ref
from symdims._rewriter.plan import Declined
from symdims._rewriter.worklist import Log, Unfinished
from symdims._sizes.constraints import proves, simplest_constraints
from symdims._transforms.records import stored_form


def describe(annotations: Annotations, nodes: int) -> Report:
    """Call this before the model is annotated or rewritten. It had `nodes` before its interface changed."""
    inferred, graph = annotations.inferred, annotations.inferred.model.graph
    constraints = tuple(simplest_constraints(inferred.facts, inferred.input_dims))
    mismatches = annotations.mismatches
    owners = {each: node_ref(node) for node in all_nodes(graph) for each in subgraphs(node)} | {None: None}
    outputs = [value for node in all_nodes(graph) for value in node.outputs if value.name]
    meter = CostModel(inferred)
    return Report(
        inputs=tuple(
            _port(value, annotations)
            for value in graph.inputs
            if not value.is_initializer() or inferred.model.ir_version > 3
        ),
        outputs=tuple(_port(value, annotations) for value in graph.outputs),
        constraints=constraints,
        assumptions=_distinct(_assumptions(annotations), constraints, annotations),
        equivalences=dict(annotations.aliases),
        corrections=tuple(
            records.Correction(m.value.name or "", m.declared, m.derived, owners.get(m.value.graph)) for m in mismatches
        ),
        conflicts=tuple(_trouble(node, c.message) for c in inferred.conflicts if (node := c.value.producer())),
        fresh_dims=tuple(_fresh_dim(name, dim, annotations) for name, dim in [*annotations.spelling.fresh.items()]),
        declared_only=tuple(value.name or "" for value in inferred.from_declaration),
        unknown_rank=tuple(
            value.name or ""
            for value in outputs
            if value not in annotations.shapes and isinstance(inferred.info(value), Tensor)
        ),
        dims_named=sum(_newly_named(value, dims) for value, dims in annotations.shapes.items()),
        nodes=nodes,
        rule_failures=tuple(_trouble(node, message) for node, message in inferred.rule_failures.items()),
        withheld=tuple(value.name or "" for value in annotations.withheld),
        overridable=sum(value.is_initializer() for value in graph.inputs) * (inferred.model.ir_version > 3),
        cost=cost_of(meter, annotations),
        heaviest=heaviest(meter, annotations),
        cache_bytes_per_token=cache_per_token(meter, annotations),
    )


def with_rewrites(report: Report, after: Annotations, log: Log, target: str | None) -> Report:
    """`report`, completed from the rewritten model."""
    model = after.inferred.model
    assumptions = _distinct([*report.assumptions, *_assumptions(after)], report.constraints, after)
    # One fusion may absorb another's node.
    counts = Counter((log.fused[node], node.op_type) for node in all_nodes(model.graph) if node in log.fused)
    failures = report.rule_failures
    if log.unfinished is not None:
        failures += (_unfinished(log.unfinished),)
    return dataclasses.replace(
        report,
        rule_failures=failures,
        assumptions=assumptions,
        nodes_after=count_nodes(model),
        cost_after=cost_of(CostModel(after.inferred), after),
        target=target,
        changes=tuple(map(stored_form, after.inferred.metadata.changes)),
        withheld=tuple(value.name or "" for value in after.withheld),
        fusions=tuple(records.Fused(*key, count) for key, count in counts.items()),
        near_misses=tuple(_near_miss(*at, miss, after) for at, miss in log.misses.items() if at[1].graph is not None),
    )


def _port(value: ir.Value, annotations: Annotations) -> records.Port:
    info = annotations.inferred.info(value)
    dtype = None if info.dtype is None else info.dtype.name.lower()
    if is_sequence(value.type) or not isinstance(info, Tensor):
        return records.Port(value.name or "", f"sequence of {dtype or 'tensors'}", None)
    return records.Port(value.name or "", dtype, annotations.formulas(value))


def _assumptions(annotations: Annotations) -> Iterator[records.Assumption]:
    for fact in annotations.inferred.facts:
        if fact.basis is not Basis.DEMANDED:
            condition = tuple(Relation(annotations.spelling.renamed(dim), exact) for dim, exact in fact.condition)
            text = show_condition(condition)
            yield records.Assumption(text, fact.basis.value, None if fact.node is None else node_ref(fact.node))
    for basis, text in annotations.inferred.metadata.assumptions:
        yield records.Assumption(text, basis.value, None)


def _distinct(
    assumptions: Iterable[records.Assumption], constraints: Sequence[records.Constraint], annotations: Annotations
) -> tuple[records.Assumption, ...]:
    """What the model demands anyway is not worth calling an assumption, unless the user made it."""
    first: dict[str, records.Assumption] = {}
    for assumption in assumptions:
        first.setdefault(assumption.condition, assumption)
    names = annotations.inferred.input_dims
    return tuple(a for a in first.values() if a.basis == "user" or not proves(constraints, a.condition, names))


def _trouble(node: ir.Node, message: str) -> records.Conflict:
    value = node.outputs[0].name if node.outputs else None
    return records.Conflict(value or "", node_ref(node), message)


def _unfinished(unfinished: Unfinished) -> records.Conflict:
    if unfinished.node is None:
        return records.Conflict("", records.NodeRef("initializer", ""), unfinished.message)
    return _trouble(unfinished.node, unfinished.message)


def _fresh_dim(name: str, dim: Dim, annotations: Annotations) -> records.FreshDim:
    inferred = annotations.inferred
    origin = inferred.origins[min(symbols(dim) & inferred.origins.keys(), key=lambda atom: atom.key)]
    node = origin.value.producer()
    table = inferred.table(origin.value.graph)
    low, high = table.bounds(table.simplify(dim))
    limit = int(high) if high < math.inf else _symbolic_limit(dim, table, annotations)
    place = origin.value.name or "", None if node is None else node_ref(node)
    return records.FreshDim(name, *place, int(max(low, 0)), limit, _cases(origin, annotations))


def _cases(origin: Origin, annotations: Annotations) -> str | None:
    node = origin.value.producer()
    if node is None or op_name(node) != "If" or node.inputs[0] is None:
        return None
    index, branches = node.outputs.index(origin.value), ("then_branch", "else_branch")
    shapes = [annotations.formulas(node.attributes[name].as_graph().outputs[index]) or () for name in branches]
    sizes = [shape[origin.index] for shape in shapes if origin.index < len(shape)]
    return f"{sizes[0]} if {node.inputs[0].name}, else {sizes[1]}" if len(sizes) == 2 else None


def _symbolic_limit(dim: Dim, table: EquivalenceTable, annotations: Annotations) -> int | str | None:
    """A formula of input dims that `dim` is known not to exceed."""
    for terms in table.floors_by_atom.get(dim.atom, ()) if isinstance(dim, Expr) and dim.atom else ():
        limit = Expr(terms, -table.floors[terms]) + dim
        if table.source(limit) is Source.INPUT:
            return show(limit)
    return None


def _near_miss(rule: str, node: ir.Node, miss: Declined, after: Annotations) -> records.NearMiss:
    table = after.inferred.table(node.graph)
    pairs = list(dict.fromkeys((table.simplify(a), table.simplify(b)) for a, b in miss.unequal))
    unequal = tuple(tuple(after.spelling.text(dim, table) for dim in pair) for pair in pairs)
    return records.NearMiss(rule, node_ref(node), miss.reason, unequal, _unlocking(pairs, table))


def _unlocking(pairs: list[tuple[Dim, Dim]], table: EquivalenceTable) -> tuple[str, ...]:
    """Equalities of input dims under which all `pairs` are equal. None, if one would fix a dynamic dim."""
    wanted = []
    for a, b in pairs:
        broadcasts = [atom for atom in all_atoms(a - b) if atom.kind is Kind.BROADCAST]
        wanted += [equals(atom.args[0], other) for atom in reversed(broadcasts) for other in atom.args[1:]]
        wanted.append(equals(a, b))
    trial, needed = table.fork(), []
    for relation in wanted:
        undecided = trial.open_relations((relation,))
        if undecided is None:
            continue
        if not undecided or trial.source(undecided[0].dim) is not Source.INPUT or len(symbols(undecided[0].dim)) < 2:
            return ()
        plainer = undecided[0].reduced(lambda case: case.atom is not None and not case.atom.args)  # if no dim is 0
        if (case := trial.given(plainer)) is not None and case.open_relations(undecided) is None:
            undecided = (plainer,)
        trial.learn(undecided)
        needed.append(show_condition(undecided))
    return tuple(needed)


def _newly_named(value: ir.Value, dims: Spelled) -> int:
    declared = declared_dims(value) or [None] * len(dims)
    return sum(old is None and isinstance(new, str) for old, new in zip(declared, dims))


def count_nodes(model: ir.Model) -> int:
    return sum(node.op_type != "Constant" for node in all_nodes(model.graph))

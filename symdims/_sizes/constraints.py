"""Boil the demands of all nodes down to a few short conditions on the input dims."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from symdims._algebra.condition import (
    Condition,
    Relation,
    at_least,
    condition_symbols,
    equals,
    evaluate,
    show_condition,
)
from symdims._algebra.domain import Domain
from symdims._algebra.expr import Atom, Dim, Expr, size
from symdims._algebra.parser import ParseError, parse_conditions
from symdims._algebra.printer import show
from symdims._algebra.prover import has_many_cases
from symdims._inference.facts import Basis, Fact
from symdims._inference.result import Inference
from symdims._inference.table import EquivalenceTable, Learned, Source
from symdims._report.records import Constraint, NodeRef, node_ref
from symdims._sizes.valid_sizes import ValidSizes, binding

_EXAMPLE_RUNS = 5
_MAX_COMPARED = 16  # earlier demands that a new one is held against


@dataclass(frozen=True)
class Demand:
    """A constraint, with the conditions that together say it."""

    constraint: Constraint
    conditions: Sequence[Condition]

    def is_broken(self, sizes: Mapping[str, int]) -> bool:
        return any(evaluate(condition, sizes) is False for condition in self.conditions)


def simplest_demands(facts: Iterable[Fact], input_dims: Mapping[str, Dim]) -> list[Demand]:
    """First the sizes that each dim may have by itself, then whatever else the facts say of several dims."""
    names = [dim.atom for dim in input_dims.values() if isinstance(dim, Expr) and dim.atom and not dim.atom.args]
    table = _input_table(names)
    causes: dict[tuple[Atom, str], ir.Node | None] = {}
    joint: dict[Condition, ir.Node | None] = {}
    alone = _input_table(names)  # learns no equality of two dims, which would move one's sizes to the other
    for fact in facts:
        used = condition_symbols(fact.condition)
        is_binding = fact.basis is Basis.EXPORT or (fact.basis is Basis.DEMANDED and fact.node is not None)
        if not is_binding or not used <= table.ranks.keys():
            continue
        version = table.version
        table.learn(fact.condition)
        for condition in (*(_inequalities(table) if table.version != version else ()), fact.condition):
            joint.setdefault(condition, fact.node)
        if len(used) == 1:
            before = dict(alone.domains)
            alone.learn(fact.condition)
            causes.update({key: fact.node for name in used for key in _changes(name, before[name], alone.domain(name))})
    demands = [d for name in names for d in _of_one_dim(name, alone.domain(name), causes, input_dims)]
    return demands + _beyond_equalities(_not_implied(joint, alone.fork()), alone)


def tying_conditions(inferred: Inference) -> list[Condition]:
    """What every input has to meet, in its simplest form. Without the pins, whose numbers would hide a tie."""
    facts, dims = (inferred.unpinned or inferred).facts, inferred.input_dims
    plainest = [each for demand in simplest_demands(facts, dims) for each in demand.conditions]
    return ValidSizes(
        dims, [*plainest, *binding(fact for fact in facts if fact.basis is not Basis.DEMANDED)]
    ).conditions


def proves(constraints: Iterable[Constraint], text: str, input_dims: Mapping[str, Dim]) -> bool:
    """Whether the condition `text` follows from `constraints`."""
    try:
        user_assumptions = [
            each for constraint in constraints for each in parse_conditions(constraint.condition, input_dims)
        ]
        conclusions = parse_conditions(text, input_dims)
    except ParseError:
        return False
    names = {name for condition in (*user_assumptions, *conclusions) for name in condition_symbols(condition)}
    table = _input_table(sorted(names, key=lambda name: name.key))
    for premise in user_assumptions:
        table.learn(premise)
    return all(table.open_relations(conclusion) is None for conclusion in conclusions)


def _ref(node: ir.Node | None) -> NodeRef | None:
    """No node demands what a fixed-size export has left open."""
    return None if node is None else node_ref(node)


def _input_table(names: Iterable[Atom]) -> EquivalenceTable:
    table = EquivalenceTable()
    for name in names:
        table.register(name.dim, Source.INPUT)
    return table


def _inequalities(table: EquivalenceTable) -> Iterator[Condition]:
    """What the table made of the facts so far, which is often plainer than they are."""
    for terms, floor in table.floors.items():
        yield (at_least(Expr(terms, 0), floor),)
    for name, domain in table.domains.items():
        if domain.low > 0:
            yield (at_least(name.dim, int(domain.low)),)
        if domain.high < math.inf:
            yield (at_least(int(domain.high), name.dim),)


def _changes(name: Atom, old: Domain, new: Domain) -> list[tuple[Atom, str]]:
    return [(name, part) for part in ("low", "high", "pattern") if getattr(old, part) != getattr(new, part)]


def _not_implied(candidates: Mapping[Condition, ir.Node | None], table: EquivalenceTable) -> list[Demand]:
    def length(condition: Condition) -> tuple[int, bool]:
        return sum(size(relation.dim) for relation in condition), not condition[0].exact

    kept: dict[Condition, ir.Node | None] = {}
    for condition in sorted(candidates, key=length):
        if table.open_relations(tuple(Relation(table.canonical(dim), exact) for dim, exact in condition)) is None:
            continue  # it follows from the remainders that each dim may have
        shortest = _without_needless_options(table.open_relations(condition) or (), table)
        names = condition_symbols(shortest)
        alike = [other for other in list(kept)[-_MAX_COMPARED:] if condition_symbols(other) == names]
        if not shortest or any(_implies(x, shortest, table) for x in (kept if len(kept) <= _MAX_COMPARED else alike)):
            continue
        if table.learn(shortest) is Learned.NEW:
            for other in alike:
                # The table proves nothing with a choice among several names, so this is no circle.
                if len(other) > 1 and len(shortest) > 1 and len(names) > 1 and _implies(shortest, other, table):
                    del kept[other]
            kept[shortest] = candidates[condition]
    return [Demand(Constraint(show_condition(each), _ref(node)), [each]) for each, node in kept.items()]


def _beyond_equalities(demands: list[Demand], table: EquivalenceTable) -> list[Demand]:
    """An equality may only come to light after the conditions that it makes needless."""
    for demand in reversed(demands[:]):
        (condition,) = demand.conditions
        if table.open_relations(condition) is None:
            demands.remove(demand)
        elif len(condition) == 1 and condition[0].exact:
            table.learn(condition)
    return demands


def _without_needless_options(condition: Condition, table: EquivalenceTable) -> Condition:
    for option in condition:
        others = tuple(other for other in condition if other != option)
        if others and _implies((option,), others, table):
            condition = others
    return condition


def _implies(premise: Condition, conclusion: Condition, table: EquivalenceTable) -> bool:
    if any(has_many_cases(dim) for dim, _ in (*premise, *conclusion)):
        return False
    cases = (table.given(option) for option in premise)
    return all(case is None or case.open_relations(conclusion) is None for case in cases)


def _of_one_dim(
    name: Atom, domain: Domain, causes: Mapping[tuple[Atom, str], ir.Node | None], input_dims: Mapping[str, Dim]
) -> Iterator[Demand]:
    def demand(part: str, text: str, conditions: Sequence[Condition], examples: str = "") -> Demand:
        return Demand(Constraint(text, _ref(causes[name, part]), examples), conditions)

    def comparison(part: str, condition: Condition) -> Demand:
        return demand(part, show_condition(condition), [condition])

    if domain.low == domain.high:
        yield comparison("high", (equals(name.dim, int(domain.low)),))
        return
    if domain.low > 0:
        yield comparison("low", (at_least(name.dim, int(domain.low)),))
    if domain.high < math.inf:
        yield comparison("high", (at_least(int(domain.high), name.dim),))
    for text in _gaps(name.dim, domain):
        examples = _runs_text(_runs(domain.members(domain.start + int(domain.low) + _EXAMPLE_RUNS * domain.period)))
        yield demand("pattern", text, parse_conditions(text, input_dims), examples)


def _gaps(name: Expr, domain: Domain) -> Iterator[str]:
    """The remainders that are allowed, with the small sizes that are exceptions either way."""
    if not domain.has_gaps:
        return
    low, period, residues = int(domain.low), domain.period, domain.residues
    early = range(low, int(min(domain.start, domain.high + 1)))
    allowed = set(domain.members(domain.start).tolist())
    if residues and len(residues) < period:
        also = [n for n in early if n in allowed and n % period not in residues]
        options = [_between(show(name % period), *run, 0, period - 1) for run in _runs(residues)]
        yield " or ".join(options + [_between(show(name), *run, low, domain.high) for run in _runs(also)])
    for first, last in _runs(n for n in early if n not in allowed and (n % period in residues or not residues)):
        yield f"{show(name)} != {first}" if first == last else f"{show(name)} < {first} or {show(name)} > {last}"


def _between(text: str, first: int, last: int, low: float, high: float) -> str:
    if first == last:
        return f"{text} == {first}"
    if first <= low or last >= high:
        return f"{text} <= {last}" if first <= low else f"{text} >= {first}"
    return f"{first} <= {text} <= {last}"


def _runs(numbers: Iterable[int]) -> list[tuple[int, int]]:
    """The first and last of each run of consecutive numbers."""
    runs: list[tuple[int, int]] = []
    for number in map(int, numbers):
        runs.append((runs.pop()[0] if runs and runs[-1][1] == number - 1 else number, number))
    return runs


def _runs_text(runs: list[tuple[int, int]]) -> str:
    shown = runs[: min(len(runs) - 1, _EXAMPLE_RUNS)]  # the last run may be cut short
    return ", ".join([*(str(first) if first == last else f"{first}-{last}" for first, last in shown), "..."])

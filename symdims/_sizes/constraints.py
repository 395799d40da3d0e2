"""This module reduces what all nodes need to a few short constraints on the input dims."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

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
from symdims._inference.facts import Fact
from symdims._inference.table import EquivalenceTable, LearnOutcome
from symdims._report.records import Constraint, optional_ref
from symdims._sizes.solver import input_table, names_of
from symdims._sizes.valid_sizes import CONSTRAINING

# Each constraint comes with the conditions that together say it.
Constraints: TypeAlias = dict[Constraint, Sequence[Condition]]
# Each condition comes with the node that needs it. No node needs the limit of an export.
_Needs: TypeAlias = dict[Condition, ir.Node | None]

_EXAMPLE_RUNS = 5
_MAX_COMPARED = 16  # A new condition is compared with this many earlier ones.


def simplest_constraints(facts: Iterable[Fact], input_dims: Mapping[str, Dim]) -> Constraints:
    """Return the sizes that each dim may have by itself, and then what holds of several dims."""
    names: list[Atom] = []
    for dim in input_dims.values():
        if isinstance(dim, Expr) and dim.atom and not dim.atom.args:
            names.append(dim.atom)
    texts = [name.name for name in names]
    table = input_table(texts)
    # This table learns no equality of two dims, which would move one's sizes to the other.
    alone = input_table(texts)
    causes: dict[tuple[Atom, str], ir.Node | None] = {}
    joint: _Needs = {}
    for fact in facts:
        used = condition_symbols(fact.condition)
        if fact.basis not in CONSTRAINING or not used <= table.ranks.keys():
            continue
        version = table.version
        table.learn(fact.condition)
        if table.version != version:
            for relation in _inequalities(table):
                joint.setdefault((relation,), fact.node)
        joint.setdefault(fact.condition, fact.node)
        if len(used) == 1:
            (name,) = used
            before = alone.domains[name]
            alone.learn(fact.condition)
            for part in ("low", "high", "pattern"):
                if getattr(before, part) != getattr(alone.domain(name), part):
                    causes[name, part] = fact.node

    constraints: Constraints = {}
    for name in names:
        domain = alone.domain(name)
        for part, relation in _limits(name.dim, domain):
            constraints[Constraint(str(relation), optional_ref(causes[name, part]))] = [(relation,)]
        for text in _gaps(name.dim, domain):
            constraint = Constraint(text, optional_ref(causes[name, "pattern"]), _examples(domain))
            constraints[constraint] = parse_conditions(text, input_dims)

    joint = _not_implied(joint, alone.fork())
    _drop_implied_by_equalities(joint, alone)
    for condition, node in joint.items():
        constraints[Constraint(show_condition(condition), optional_ref(node))] = [condition]
    return constraints


def violated(constraints: Constraints, sizes: Mapping[str, int]) -> Iterator[Constraint]:
    for constraint, conditions in constraints.items():
        if any(evaluate(condition, sizes) is False for condition in conditions):
            yield constraint


def proves(constraints: Iterable[Constraint], text: str, input_dims: Mapping[str, Dim]) -> bool:
    """True if the condition `text` follows from `constraints`."""
    premises: list[Condition] = []
    try:
        for constraint in constraints:
            premises += parse_conditions(constraint.condition, input_dims)
        conclusions = parse_conditions(text, input_dims)
    except ParseError:
        return False
    table = input_table(sorted(set().union(*map(names_of, [*premises, *conclusions]))))
    for premise in premises:
        table.learn(premise)
    return all(table.open_relations(conclusion) is None for conclusion in conclusions)


def _inequalities(table: EquivalenceTable) -> Iterator[Relation]:
    """Yield what the table made of the facts so far, which is often simpler than they are."""
    for terms, floor in table.floors.items():
        yield at_least(Expr(terms, 0), floor)
    for name, domain in table.domains.items():
        if domain.low > 0:
            yield at_least(name.dim, int(domain.low))
        if domain.high < math.inf:
            yield at_least(int(domain.high), name.dim)


def _not_implied(candidates: _Needs, table: EquivalenceTable) -> _Needs:
    """Keep the conditions that follow neither from `table` nor from shorter ones."""

    def length(condition: Condition) -> tuple[int, bool]:
        return sum(size(relation.dim) for relation in condition), not condition[0].exact

    kept: _Needs = {}
    for condition in sorted(candidates, key=length):
        canonical = tuple(Relation(table.canonical(dim), exact) for dim, exact in condition)
        if table.open_relations(canonical) is None:
            continue  # It follows from the remainders that each dim may have.
        shortest = _without_needless_options(table.open_relations(condition) or (), table)
        names = condition_symbols(shortest)
        alike = [other for other in list(kept)[-_MAX_COMPARED:] if condition_symbols(other) == names]
        compared = kept if len(kept) <= _MAX_COMPARED else alike
        if not shortest or any(_implies(other, shortest, table) for other in compared):
            continue
        if table.learn(shortest) is LearnOutcome.NEW:
            for other in alike:
                # The table proves nothing with a choice among several names, so this is no circle.
                if len(other) > 1 and len(shortest) > 1 and len(names) > 1 and _implies(shortest, other, table):
                    del kept[other]
            kept[shortest] = candidates[condition]
    return kept


def _drop_implied_by_equalities(needs: _Needs, table: EquivalenceTable) -> None:
    """An equality may only be found after the conditions that it makes needless."""
    for condition in reversed(list(needs)):
        if table.open_relations(condition) is None:
            del needs[condition]
        elif len(condition) == 1 and condition[0].exact:
            table.learn(condition)


def _without_needless_options(condition: Condition, table: EquivalenceTable) -> Condition:
    """Drop each alternative that implies the others, as `n == 1` does in `n == 1 or n <= 4`."""
    for option in condition:
        others = tuple(other for other in condition if other != option)
        if others and _implies((option,), others, table):
            condition = others
    return condition


def _implies(premise: Condition, conclusion: Condition, table: EquivalenceTable) -> bool:
    for dim, _ in premise + conclusion:
        if has_many_cases(dim):
            return False
    for option in premise:
        case = table.given(option)
        if case is not None and case.open_relations(conclusion) is not None:
            return False
    return True


def _limits(name: Expr, domain: Domain) -> Iterator[tuple[str, Relation]]:
    """Yield the limits of one dim, each with the part of `domain` that it comes from."""
    if domain.low == domain.high:
        yield "high", equals(name, int(domain.low))
        return
    if domain.low > 0:
        yield "low", at_least(name, int(domain.low))
    if domain.high < math.inf:
        yield "high", at_least(int(domain.high), name)


def _gaps(name: Expr, domain: Domain) -> Iterator[str]:
    """Spell the remainders that are allowed, with the small sizes that are exceptions either way."""
    if not domain.has_gaps or domain.low == domain.high:
        return
    low, period, residues = int(domain.low), domain.period, domain.residues
    allowed = set(domain.members(domain.start).tolist())
    also_allowed = []
    forbidden = []
    for number in range(low, int(min(domain.start, domain.high + 1))):
        if number in allowed:
            if number % period not in residues:
                also_allowed.append(number)
        elif number % period in residues or not residues:
            forbidden.append(number)

    text = show(name)
    if 0 < len(residues) < period:
        options = [_between(show(name % period), first, last, 0, period - 1) for first, last in _runs(residues)]
        options += [_between(text, first, last, low, domain.high) for first, last in _runs(also_allowed)]
        yield " or ".join(options)
    for first, last in _runs(forbidden):
        if first == last:
            yield f"{text} != {first}"
        else:
            yield f"{text} < {first} or {text} > {last}"


def _between(text: str, first: int, last: int, low: float, high: float) -> str:
    """Spell `first <= text <= last`, without what `low <= text <= high` already says."""
    if first == last:
        return f"{text} == {first}"
    if first <= low:
        return f"{text} <= {last}"
    if last >= high:
        return f"{text} >= {first}"
    return f"{first} <= {text} <= {last}"


def _runs(numbers: Iterable[int]) -> list[list[int]]:
    """Return the first and the last of each run of consecutive numbers."""
    runs: list[list[int]] = []
    for number in map(int, numbers):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return runs


def _examples(domain: Domain) -> str:
    """List the first sizes of a periodic domain, as in "25-32, 57-64, ..."."""
    runs = _runs(domain.members(domain.start + int(domain.low) + _EXAMPLE_RUNS * domain.period))
    whole_runs = runs[:-1]  # The last may be cut short.
    text = ""
    for first, last in whole_runs[:_EXAMPLE_RUNS]:
        text += f"{first}, " if first == last else f"{first}-{last}, "
    return text + "..."

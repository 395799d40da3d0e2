"""Whatever the table and its prover say must hold at all small sizes that satisfy what it has learned."""

import pytest
from hypothesis import given

from symdims._algebra.condition import Relation
from symdims._algebra.expr import symbol
from symdims._algebra.parser import parse, parse_conditions
from symdims._algebra.printer import show
from symdims._inference.table import EquivalenceTable, LearnOutcome, SymbolSource
from tests.algebra.formulas import NAMES, grid, python_values, random_condition, random_formula, randoms, seeded

SIZES = grid((0, 1, 2, 3, 4, 5, 8, 9))
WITH_NEGATIVES = [point | {"c": point["c"] - 4} for point in SIZES]


def table_of(*conditions, names="a b c"):
    table = EquivalenceTable()
    for name in names.split():
        table.register(symbol(name), SymbolSource.INPUT)
    for text in conditions:
        table.learn(table.tightened(*parse_conditions(text)))
    return table


def defined_points(texts, points):
    """A division by zero stops a model, so nothing is claimed there."""
    for text in texts:
        for part in text.split(" or "):
            points = [point for point, value in zip(points, python_values(part, points)) if value is not None]
    return points


@seeded(200)
@given(randoms())
def test_answers_are_sound(rng):
    table, signed = EquivalenceTable(), rng.random() < 0.2
    for name in NAMES:
        table.register(symbol(name), rng.choice(list(SymbolSource)), -4 if signed and name == "c" else 0)
    names = rng.choice(["a", "ab", "abc", "abc"])
    conditions = [random_condition(rng, names) for _ in range(rng.randint(0, 4))]
    formulas = [random_formula(rng, names, rng.randint(2, 4)) for _ in range(4)]
    points = defined_points(conditions + formulas, WITH_NEGATIVES if signed else SIZES)
    for text in conditions:
        condition = table.tightened(*parse_conditions(text))
        outcome = LearnOutcome.KNOWN if condition is None else table.learn(condition)
        satisfying = [point for point, holds in zip(points, python_values(text, points)) if holds]
        assert outcome is not LearnOutcome.FALSE or not satisfying, conditions
        assert outcome is not LearnOutcome.KNOWN or satisfying == points, conditions
        points = satisfying
    for text in formulas:
        dim, values = parse(text), python_values(text, points)
        context = conditions, text
        for form in (table.simplify(dim), table.canonical(dim)):
            assert python_values(show(form), points) == values, context
        low, high = table.bounds(dim)
        assert all(low <= value <= high for value in values), context
        for other in {min(values, default=0), min(values, default=0) + 1, max(values, default=0)}:
            assert table.decide(Relation(dim - other, False)) in (None, *agreed(v >= other for v in values)), context
            assert table.decide(Relation(dim - other, True)) in (None, *agreed(v == other for v in values)), context


def agreed(truths):
    """The verdicts that none of `truths` contradicts."""
    return {True, False} - {not truth for truth in truths}


@pytest.mark.parametrize(
    ("conditions", "source", "simplified"),
    [
        (["a == b"], "b", "a"),
        (["a == b + c"], "a", "b + c"),
        (["a <= 512"], "Min(a, 512)", "a"),
        (["a == Min(a, 512) or a == 1 or Min(a, 512) == 1"], "Min(a, 512)", "a"),
        (["a == 2*b", "b == 3"], "a", "6"),
        (["a >= b", "b >= c"], "Max(a, c)", "a"),
        ([], "a - Max(a - 3, 0)", "Min(a, 3)"),
        ([], "a - (a + 1)//2", "a//2"),
        ([], "a//4 + 1 - (a + 4)//8", "a//8 + 1"),
        ([], "Max(Max(a - b, b - a), 0)", "Max(a - b, b - a)"),
    ],
)
def test_simplification(conditions, source, simplified):
    assert table_of(*conditions).simplify(parse(source)) == parse(simplified)


def test_a_name_may_be_zero():
    table = table_of()
    assert table.simplify(parse("Max(a, 1)")) != parse("a")
    assert not table.at_least(parse("a*b"), parse("a"))


def test_a_fork_keeps_its_facts():
    table = table_of()
    fork = table.fork()
    fork.learn(*parse_conditions("a == b"))
    assert fork.equal(symbol("a"), symbol("b"))
    assert not table.equal(symbol("a"), symbol("b"))

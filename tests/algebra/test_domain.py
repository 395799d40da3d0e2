"""A domain's answers are exact, so they are compared with enumeration both ways."""

import math

from hypothesis import given

from symdims._algebra.domain import Domain
from symdims._algebra.expr import Expr
from symdims._algebra.parser import parse, parse_conditions
from tests.algebra.formulas import grid, python_values, random_condition, random_formula, randoms, seeded

END = 700


def random_domain(rng):
    """With its members below END."""
    domain, points = Domain(), grid(range(END), "a")
    for _ in range(rng.randint(1, 3)):
        text = random_condition(rng, "a", linear=True)
        narrower = domain.restricted(*parse_conditions(text))
        if narrower is not None:
            domain, points = narrower, [point for point, holds in zip(points, python_values(text, points)) if holds]
        if domain.low > domain.high:
            break
    return domain, points


@seeded(150)
@given(randoms())
def test_restricting_keeps_exactly_the_sizes_that_satisfy(rng):
    domain, points = random_domain(rng)
    assert domain.members(END).tolist() == [point["a"] for point in points]


@seeded(150)
@given(randoms())
def test_extremes_are_bounds_and_are_reached(rng):
    domain, points = random_domain(rng)
    text = random_formula(rng, "a", linear=True)
    if points and isinstance(dim := parse(text), Expr) and (extremes := domain.extremes(dim)):
        values, (low, high) = python_values(text, points), extremes
        assert low <= min(values) and max(values) <= high
        if domain.high == math.inf:
            assert low in (-math.inf, min(values)) and high in (math.inf, max(values))

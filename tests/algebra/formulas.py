"""Random formulas and conditions, as text that Python evaluates without symdims."""

import itertools
import os
import random

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

NAMES = ("a", "b", "c")
FUNCTIONS = {"Min": min, "Max": max}


def seeded(examples):
    scale = int(os.environ.get("SYMDIMS_EXAMPLES_SCALE", "1"))
    return settings(
        max_examples=examples * scale,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )


def random_formula(rng, names=NAMES, depth=3, linear=False):
    """With `linear`, only numbers multiply and divide."""
    if depth == 0 or rng.random() < 0.15:
        return rng.choice(names) if rng.random() < 0.75 else str(rng.randint(-4, 9))
    left, right = (random_formula(rng, names, rng.randrange(depth), linear) for _ in range(2))
    operator = rng.choice(["+", "+", "-", "-", "*", "//", "//", "%", "Min", "Max"])
    if operator in FUNCTIONS:
        return f"{operator}({left}, {right})"
    if operator in ("*", "//", "%") and (linear or rng.random() < 0.7):
        right = rng.choice([2, 2, 3, 4, 8, -1, -2, -3])
    elif operator in ("//", "%"):
        right = f"({rng.choice(names)}*{rng.choice([1, 2, -1])} + {rng.choice([0, 1, 3])})"
    return f"({left} {operator} {right})"


def random_condition(rng, names=NAMES, linear=False):
    def comparison():
        left, right = (random_formula(rng, names, depth, linear) for depth in (rng.randint(1, 3), rng.randint(0, 1)))
        return f"{left} {rng.choice(['==', '==', '>=', '>=', '<', '!='])} {right}"

    return " or ".join(comparison() for _ in range(rng.choice([1, 1, 1, 2])))


def randoms():
    return st.integers(0, 2**32).map(random.Random)


def grid(values, names=NAMES):
    return [dict(zip(names, point)) for point in itertools.product(values, repeat=len(names))]


def python_values(text, points):
    """None where the text divides by zero."""
    code, values = compile(text, "formula", "eval"), []
    for point in points:
        try:
            values.append(eval(code, FUNCTIONS, point))
        except ZeroDivisionError:
            values.append(None)
    return values

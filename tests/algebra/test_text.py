"""The parser and the printer."""

import contextlib

import onnx_ir as ir
import pytest
from hypothesis import given
from hypothesis import strategies as st

from symdims._algebra.condition import evaluate, show_condition
from symdims._algebra.expr import substitute, symbol
from symdims._algebra.parser import ParseError, parse, parse_conditions
from symdims._algebra.printer import show
from tests.algebra.formulas import grid, python_values, random_condition, random_formula, randoms, seeded

POINTS = grid((-5, 0, 1, 2, 11))[::3]
TOKENS = [
    *"ab0129+-*%(),<> .?é",
    "//",
    "**",
    "==",
    "!=",
    " or ",
    "Min(",
    "Max(",
    "Mod(",
    "FloorDiv(",
    "(a+b+c+1)",
    "9" * 18,
]


@seeded(150)
@given(randoms())
def test_printed_text_keeps_its_value_for_python_and_the_parser(rng):
    source = random_formula(rng, depth=4)
    text = show(parse(source))
    again = parse(text)
    for point, expected, printed in zip(POINTS, python_values(source, POINTS), python_values(text, POINTS)):
        assert expected is None or printed == expected == substitute(again, point), (source, text, point)


@seeded(30)
@given(randoms())
def test_onnx_ir_reads_printed_text_alike(rng):
    """Its names are positive."""
    source = random_formula(rng)
    text, points = show(parse(source)), grid((1, 6))[2:5]
    for point, expected in zip(points, python_values(source, points)):
        assert expected is None or ir.SymbolicDim(text).evaluate(point) == expected, (source, text, point)


@seeded(150)
@given(randoms())
def test_conditions_keep_their_truth_when_reduced_and_printed(rng):
    source = random_condition(rng)
    (condition,) = parse_conditions(source)
    reduced = tuple(relation.reduced() for relation in condition)
    text = show_condition(reduced)
    for point, expected, printed in zip(POINTS, python_values(source, POINTS), python_values(text, POINTS)):
        if expected is not None and printed is not None:
            assert printed == expected == evaluate(condition, point) == evaluate(reduced, point), (source, text, point)


@seeded(300)
@given(
    st.text() | st.lists(st.sampled_from(TOKENS), max_size=40).map("".join), st.lists(st.text(max_size=3), max_size=2)
)
def test_any_text_is_read_or_refused(text, names):
    for read in (parse, parse_conditions):
        with contextlib.suppress(ParseError):
            read(text, names)


@pytest.mark.parametrize(
    "text",
    ["9**9**9", "(" * 10_000, "-" * 10_000 + "a", "9" * 10_000, "(a+b+c+d+e)**8", "a//0", "a%(b-b)", "a/2", "f(a)", ""],
    ids=lambda text: text[:12],
)
def test_refusals(text):
    with pytest.raises(ParseError):
        parse(text)


def test_awkward_names_are_read_whole():
    assert parse("2*batch size + a:0", ["batch size", "a:0"]) == 2 * symbol("batch size") + symbol("a:0")


@pytest.mark.parametrize(
    "text",
    [
        "(h + 31)//32",
        "(h - 1)//2",
        "Min(seq, 512)",
        "Max(n - 3, 0)",
        "Max(total - past, 0)",
        "h % 7",
        "b*(p + s)",
        "(h//2)*(w//2)",
        "m*Min(Max(s - 8, 0), 1) + n",
    ],
)
def test_readable_spellings_are_kept(text):
    assert show(parse(text)) == text


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("Max(past + seq - total, 0) == 0", "total >= past + seq"),
        ("(h + 1)//2 >= 1", "h >= 1"),
        ("h//4 <= 2", "h <= 11"),
        ("Min(a, 1) == 1", "a >= 1"),
        ("Min(Max(s - 8, 0), 1) == 0", "s <= 8"),
        ("Min(Max(a - b, b - a), 1) == 0", "a == b"),
        ("4*h == 8*(h//2)", "h % 2 == 0"),
    ],
)
def test_conditions_read_plainly(source, text):
    ((relation,),) = parse_conditions(source)
    assert str(relation.reduced()) == text

import pytest
from hypothesis import given

from symdims._algebra.expr import broadcast, exact_quotient, private_symbol, product, substitute, symbol
from symdims._algebra.factoring import factors
from symdims._algebra.parser import ParseError, parse
from tests.algebra.formulas import grid, python_values, random_formula, randoms, seeded

POINTS = grid((-7, -1, 0, 1, 2, 12))[::5]


def parsed(text):
    try:
        return parse(text)
    except ParseError:  # too long
        return None


@seeded(150)
@given(randoms())
def test_the_normal_form_has_the_value_of_python_integers(rng):
    text = random_formula(rng, depth=5)
    if (dim := parsed(text)) is not None:
        for point, expected in zip(POINTS, python_values(text, POINTS)):
            assert expected is None or substitute(dim, point) == expected, (text, point)


@seeded(100)
@given(randoms())
def test_ring_laws_hold_by_identity(rng):
    a, b, c = (parse(random_formula(rng, depth=2)) for _ in range(3))
    assert (a + b) + c == a + (c + b)
    assert (a * b) * c == a * (c * b)
    assert a * (b - c) == a * b - c * a
    assert product(factors(a * b)) == a * b
    assert b == 0 or exact_quotient(a * b, b) == a


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ("(h + 1)//2", "(h - 1)//2 + 1"),
        ("(((((h + 1)//2 + 1)//2 + 1)//2 + 1)//2 + 1)//2", "(h + 31)//32"),
        ("(b*s)//b", "s"),
        ("h % 4 + 4*(h//4)", "h"),
        ("Min(Min(a, 5), 3, b)", "Min(b, a, 3)"),
        ("-Min(-a, -b)", "Max(a, b)"),
        ("(6*a + 4)//4", "(3*a)//2 + 1"),
    ],
)
def test_equal_spellings_become_one(left, right):
    assert parse(left) is parse(right)


def test_broadcast_is_not_a_maximum():
    both = broadcast(symbol("a"), symbol("b"))
    assert [substitute(both, {"a": a, "b": b}) for a, b in ((0, 1), (1, 0), (1, 5), (5, 5))] == [0, 0, 5, 5]


def test_a_formula_has_no_truth_value():
    with pytest.raises(TypeError):
        bool(symbol("a"))


def test_a_private_symbol_is_no_dim_of_the_same_name():
    private, public = private_symbol("n"), symbol("n")
    assert private.atom.is_private and not public.atom.is_private
    assert substitute(private + public, {"n": 3}) == private + 3
    assert substitute(private + public, {private.atom.name: 3}) == public + 3
    assert repr(private + public) == "n + (?)"

import numpy as np
import pytest

from tests.simplify.support import ops_left


@pytest.mark.parametrize(
    ("source", "middle", "left"),
    [
        ("float", 1, "Sin"),
        ("float", 11, "Sin"),
        ("float", 10, "Cast Cast Sin"),
        ("float", 7, "Cast Cast Sin"),
        ("float16", 11, "Cast Sin"),
        ("int32", 7, "Cast Sin"),
        ("int32", 2, "Cast Cast Sin"),
        ("bool", 7, "Cast Sin"),
    ],
)
def test_only_a_cast_that_loses_nothing_is_skipped(source, middle, left):
    text = f"g ({source}[a,b] x) => (float[a,b] y) {{ m = Cast<to={middle}>(x)  r = Cast<to=1>(m)  y = Sin(r) }}"
    assert ops_left(text) == left


@pytest.mark.parametrize(
    ("body", "left"),
    [
        ("r = Identity(x)", "Sin"),
        ("r = Dropout(x)", "Sin"),
        ("r = CastLike(x, one)", "Sin"),
        ("r = Mul(one, x)", "Sin"),
        ("r = Div(one, x)", "Div Sin"),
        ("r = Sub(zero, x)", "Sin Sub"),
        ("r = Mul(x, gain)", "Mul Sin"),
        ("r = Sum(x, x)", "Sin Sum"),
        ("n = Neg(x)  r = Neg(n)", "Sin"),
        ("r = Where(yes, x, one)", "Sin"),
        ("r = Where(yes, one, x)", "Sin Where"),
        ("c = Less(x, zero)  n = Not(c)  r = Where(n, x, one)", "Less Sin Where"),
    ],
)
def test_operators_that_change_nothing(body, left):
    text = f"g (float[a,2] x) => (float[a,2] y) {{ {body}  y = Sin(r) }}"
    assert ops_left(text, zero=np.float32(0), one=np.float32(1), gain=np.ones(2, np.float32), yes=True) == left


def test_an_input_that_is_passed_through_keeps_both_names():
    assert (
        ops_left("g (float[a] x) => (float[a] y, float[a] z) { y = Cast<to=1>(x)  z = Identity(y) }")
        == "Identity Identity"
    )


@pytest.mark.parametrize("op_type", ["Div", "Mod"])
@pytest.mark.parametrize("zeros", ["ConstantOfShape<value=int64[1] {0}>(s)", "Expand(zero, s)"])
def test_a_divisor_of_zeros_does_not_become_a_constant(op_type, zeros):
    text = f"g (int64[a] x) => (int64[?] y) {{ s = Shape(x)  z = {zeros}  y = {op_type}(x, z) }}"
    assert "Shape" in ops_left(text, [{"a": 0}], zero=0)


@pytest.mark.parametrize(
    ("old", "changed", "left"),
    [
        ("", "", "Add Less Where"),
        ("Less(f, nought)", "Less(f, half)", "Add Cast Less Where"),
        ("Not(flag)", "Greater(f, half)", "Add Add Cast Cast Cast Greater Less Mul Mul"),
    ],
)
def test_a_choice_by_multiplication(old, changed, left):
    body = """f = Cast<to=1>(x) flag = Less(f, nought) other = Not(flag) p = Cast<to=7>(flag) q = Cast<to=7>(other)
        s = Add(x, one) u = Mul(p, s) v = Mul(x, q) y = Add(v, u)""".replace(old, changed)
    text = f"g (int64[a,b] x) => (int64[a,b] y) {{ {body} }}"
    sizes = [{"x": [[-(2**40), -1, 0, 1, 2**40 + 1]]}]
    assert ops_left(text, sizes, nought=np.float32(0), half=np.float32(0.5), one=1) == left


@pytest.mark.parametrize(("inner", "left"), [("Relu", "Relu Sin"), ("Floor", "Floor Relu Sin")])
def test_a_function_that_changes_nothing_the_second_time(inner, left):
    assert ops_left(f"g (float[a,b] x) => (float[a,b] y) {{ i = {inner}(x) r = Relu(i) y = Sin(r) }}") == left

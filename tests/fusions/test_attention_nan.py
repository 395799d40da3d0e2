"""A Where hides a NaN score and a bias does not, so a block fuses only if the graph makes no such score."""

import pytest

import symdims
from tests.fusions.attention_models import GUARD, SIZES, fused, masked
from tests.support import assert_same_outputs, feed, op_counts

CONSTANTS = {"last": [-1], "eps": 1e-6, "fill": -1e9, "minus_half": -0.5}
WHERE = "scores = Where(m, x, fill)"


def with_keys(nodes, how=WHERE, **changes):
    key = f"norm = ReduceL2(k, last) {nodes} k4 = Reshape(kn, heads) kt = Transpose<perm=[0,2,3,1]>(k4)"
    return masked(how, "bool[b,1,1,t] m", key=key, **CONSTANTS | changes)


def padded(model):
    """The last key is masked, and 0."""
    inputs = feed(model, b=1, s=2, t=3, m=[[[[1, 1, 0]]]])
    inputs["k"][:, -1] = 0
    return inputs


@pytest.mark.parametrize(
    "nodes",
    [
        "kn = Div(k, norm)",
        "r = Reciprocal(norm) kn = Mul(k, r)",
        "r = Pow(norm, minus_half) kn = Mul(k, r)",
        "r = Log(norm) kn = Mul(k, r)",
        "d = Sub(norm, eps) r = Sqrt(d) kn = Mul(k, r)",
        "u = Div(k, norm) t1 = Tanh(u) kn = Add(t1, k)",
    ],
)
def test_keys_that_may_be_nan_are_not_fused(nodes):
    model = with_keys(nodes)
    result = symdims.optimize(model)
    assert op_counts(result)["Softmax"] == 1
    assert_same_outputs(model, result, [padded(model)])


def test_a_guard_goes_on_hiding_them():
    model = with_keys("kn = Div(k, norm)", "scores = Identity(x)", softmax=GUARD)
    assert fused(model, [*SIZES, padded(model)])["IsNaN"] == 1


def test_a_guard_does_not_come_to_hide_a_nan_among_the_values():
    value = "v4 = Reshape(kn, heads) vh = Transpose<perm=[0,2,1,3]>(v4)"
    model = with_keys("kn = Div(k, norm)", "w = Where(m, zero, ninf) scores = Add(x, w)", softmax=GUARD, value=value)
    assert_same_outputs(model, symdims.optimize(model), [padded(model)])


def test_a_query_that_is_divided_by_0_stays_hidden_in_a_masked_row():
    model = masked("d = Div(x, n) scores = Where(m, d, fill)", "bool[b,1,s,t] m, float[b,1,s,1] n", fill=-1e9)
    inputs = feed(model, b=1, s=2, t=2, m=[[[[1, 1], [0, 0]]]], n=[[[[1], [0]]]])
    assert_same_outputs(model, symdims.optimize(model), [inputs])


@pytest.mark.parametrize(
    "nodes",
    [
        "d = Add(norm, eps) kn = Div(k, d)",
        "d = Max(norm, eps) kn = Div(k, d)",
        "d = Clip(norm, eps) kn = Div(k, d)",
        "any = Greater(norm, zero) d = Where(any, norm, eps) kn = Div(k, d)",
        "p2 = Mul(k, k) v2 = ReduceMean(p2, last) d = Add(v2, eps) r = Pow(d, minus_half) kn = Mul(k, r)",
    ],
)
def test_an_epsilon_keeps_the_keys_finite(nodes):
    model = with_keys(nodes)
    inputs = padded(model)
    fused(model, [*SIZES, inputs])


def test_an_added_mask_hides_nothing_and_is_fused():
    model = with_keys("kn = Div(k, norm)", "w = Where(m, zero, fill) scores = Add(x, w)")
    fused(model, [*SIZES, padded(model)])


def test_a_nan_that_reaches_the_values_too_is_no_obstacle():
    model = with_keys("kn = Div(k, norm)", value="v4 = Reshape(kn, heads) vh = Transpose<perm=[0,2,1,3]>(v4)")
    inputs = padded(model)
    fused(model, [*SIZES, inputs])

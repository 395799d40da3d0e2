"""Masks keep their meaning on every row, and the kernels behave as the fusion expects."""

import numpy as np
import pytest

from tests.fusions.attention_models import GUARD, LOWEST, SIZES, fused, masked
from tests.fusions.support import reasons
from tests.support import feed, parse, session

TARGETS = [("ort", 21), ("onnx", 23)]
ABOVE_LOWEST = float(np.nextafter(np.float32(LOWEST), np.float32(0)))
ROWS = [
    [0, 0, 0],
    [LOWEST, 0, 0],
    [LOWEST, LOWEST, LOWEST],
    [LOWEST, -np.inf, LOWEST],
    [LOWEST, ABOVE_LOWEST, -np.inf],
    [-np.inf, -np.inf, -np.inf],
    [-np.inf, 1, -2],
    [-100, -100, -100],
    [np.inf, 0, 0],
    [0, np.nan, 0],
]
AWKWARD = {"b": 1, "s": len(ROWS), "t": 3, "m": [[ROWS]]}
KEPT = {"b": 1, "s": 4, "t": 3, "m": [[[[1, 1, 1], [0, 1, 1], [0, 0, 0], [1, 0, 0]]]]}


@pytest.fixture(params=TARGETS, ids=lambda pair: pair[0])
def check(request):
    target, opset = request.param

    def run(how, mask, *feeds, tolerance=1e-4, **changes):
        return fused(masked(how, mask, opset=opset, **changes), [*SIZES, *feeds], tolerance, target=target)

    return run


@pytest.mark.parametrize("dims", ["b,1,1,t", "b,2,s,t", "1,2,s,t", "s,t", "t", "2,1,t", "b,1,s,1"])
def test_any_broadcast(check, dims):
    check("scores = Add(m, x)", f"float[{dims}] m")


def test_a_mask_whose_dims_may_be_one():
    model = masked("scores = Add(x, m)", "float[n,1,u,w] m", inputs="float[2,3,8] q, float[2,5,8] k, float[2,5,8] v")
    fused(model, [{"n": n, "u": u, "w": w} for n in (1, 2) for u in (1, 3) for w in (1, 5)])


@pytest.mark.parametrize("changes", [{}, {"softmax": GUARD}], ids=["bare", "guarded"])
def test_any_numbers_in_an_additive_mask(check, changes):
    check("scores = Add(x, m)", "float[b,1,s,t] m", AWKWARD, **changes)


@pytest.mark.parametrize("changes", [{}, {"softmax": GUARD}], ids=["bare", "guarded"])
@pytest.mark.parametrize("fill", [LOWEST, -np.inf, -1e9, -2e4])
@pytest.mark.parametrize(
    "where", ["scores = Where(m, x, fill)", "n = Not(m) w = Where(n, fill, x) scores = Mul(w, half)"]
)
def test_a_boolean_mask_with_a_fully_masked_row(check, where, fill, changes):
    check(where, "bool[b,1,s,t] m", KEPT, fill=fill, **changes)


@pytest.mark.parametrize("how", ["scores = Where(m, x, low)", "w = Where(m, zero, ninf) scores = Add(x, w)"])
def test_float16_masks(how):
    fused(masked(how, "bool[b,1,s,t] m", dtype="float16", low=-65504.0, softmax=GUARD), [*SIZES, KEPT], 1e-2)


@pytest.mark.parametrize(
    "how",
    [
        "a = Where(c, x, lowest) scores = Add(a, m)",
        "a = Add(x, m) scores = Where(c, a, lowest)",
        "a = Sub(x, r) d = Div(a, half) scores = Where(c, ninf, d)",
        "w = Where(c, lowest, zero) a = Sum(r, x) scores = Sum(a, w)",
        "a = Where(c, x, lowest) d = Add(a, m) scores = Max(d, lowest)",
        "a = Add(x, m) top = ReduceMax(a, last) scores = Sub(a, top)",
        "a = Where(c, x, lowest) d = Mul(a, half) scores = Add(d, r)",
    ],
)
def test_several_masks_in_a_row(check, how):
    check(how, "float[b,1,s,t] m, float[2,s,t] r, bool[s,t] c", AWKWARD, last=[-1])


@pytest.mark.parametrize(
    "how",
    [
        "a = Add(x, r) scores = Add(a, m)",
        "a = Add(x, m) scores = Mul(a, third)",
        "w = Where(c, fill, zero) a = Add(x, w) scores = Div(a, third)",
        "w = Where(c, fill, zero) a = Add(x, r) scores = Add(a, w)",
    ],
)
def test_an_order_that_shows_in_a_masked_row_is_kept(how):
    model = masked(how, "float[b,1,s,t] m, float[2,s,t] r, bool[s,t] c", third=1 / 3, fill=-1e9)
    assert "masked row" in reasons(model)[0]


@pytest.mark.parametrize(("first", "second"), [(-1e9, -1e9), (LOWEST, -1e9), (-1e9, -np.inf), (-2e5, -1e9)])
def test_two_fills_that_mask_a_row_between_them(check, first, second):
    how = "a = Where(m, x, first) scores = Where(c, second, a)"
    check(how, "bool[b,1,s,t] m, bool[b,1,1,t] c", KEPT | {"c": [[[[1, 0, 0]]]]}, first=first, second=second)


PADDED = {"b": 3, "s": 2, "t": 3, "m": [[[[1, 1, 1]]], [[[0, 1, 1]]], [[[0, 0, 0]]]]}
MULTIPLIED = "k1 = Cast<to=1>(m) a = Mul(x, k1) "


@pytest.mark.parametrize(
    "how",
    [
        "scores = Where(m, x, fill)",
        MULTIPLIED + "n = Sub(one, k1) w = Mul(n, fill) scores = Add(a, w)",
        MULTIPLIED + "n = Not(m) f = Cast<to=1>(n) w = Mul(fill, f) scores = Add(w, a)",
        MULTIPLIED + "n = Sub(k1, one) w = Mul(n, fill) scores = Sub(a, w)",
    ],
)
def test_a_fill_of_minus_1e4_hides_even_a_larger_score(check, how):
    loud = KEPT | {"q": np.ones((1, 4, 8)), "k": np.ones((1, 3, 8)) * [[2e4], [1], [2]]}
    check(how, "bool[b,1,s,t] m", KEPT, loud, fill=-1e4, one=1.0)


@pytest.mark.parametrize("fill", [-1e4, -3.0, 0.0])
def test_any_fill_of_whole_keys_is_exact(check, fill):
    lower = PADDED | {"q": np.ones((3, 2, 8)), "k": np.full((3, 3, 8), -1e4)}
    check("scores = Where(m, x, fill)", "bool[b,1,1,t] m", PADDED, lower, fill=fill)


def test_any_factor_for_each_key(check):
    check(MULTIPLIED + "scores = Add(a, r)", "int64[b,1,1,t] m, float[s,t] r", PADDED | {"m": [[[[2, 0, -1]]]] * 3})
    check("scores = Identity(x)", "float[b,1,1,t] m", softmax="raw = Softmax(scores) p = Mul(raw, m)")


@pytest.mark.parametrize(
    "how",
    [
        MULTIPLIED + "w = Where(c, zero, fill) scores = Add(a, w)",
        MULTIPLIED + "w = Where(m, fill, zero) scores = Add(a, w)",
        "a = Mul(x, r) n = Sub(one, r) w = Mul(n, fill) scores = Add(a, w)",
        "z = Add(x, r) k1 = Cast<to=1>(m) a = Mul(z, k1) w = Where(m, zero, fill) scores = Add(a, w)",
    ],
)
def test_a_product_that_is_no_fill(how):
    model = masked(how, "bool[s,t] m, bool[s,t] c, float[s,t] r", fill=-1e4, one=1.0)
    assert len(reasons(model)) == 1


AGAIN = "raw = Softmax(scores) k1 = Cast<to=1>(m) n = Not(m) "


@pytest.mark.parametrize("fill", [-np.inf, LOWEST, -1e4])
@pytest.mark.parametrize("how", ["scores = Where(m, x, fill)", "w = Where(m, zero, fill) scores = Add(x, w)"])
@pytest.mark.parametrize("again", ["p = Where(n, zero, raw)", "p = Mul(raw, k1)"])
def test_a_mask_that_is_applied_again(check, how, again, fill):
    check(how, "bool[b,1,s,t] m", KEPT, softmax=AGAIN + again, fill=fill)


@pytest.mark.parametrize(
    ("how", "again"),
    [
        ("scores = Where(m, x, ninf)", "p = Where(m, zero, raw)"),
        ("scores = Where(c, x, ninf)", "p = Where(n, zero, raw)"),
        ("scores = Where(m, x, half)", "p = Where(n, zero, raw)"),
        ("a = Where(m, x, lowest) scores = Where(c, a, ninf)", "p = Where(n, zero, raw)"),
    ],
)
def test_a_late_mask_that_changes_an_open_row(how, again):
    model = masked(how, "bool[s,t] m, bool[s,t] c", softmax=AGAIN + again)
    assert reasons(model) == ["the weights are changed after the Softmax"]


RENORMALISED = (
    AGAIN
    + """a = Mul(raw, k1) total = ReduceSum(a, last) any = Greater(total, least)
    safe = Where(any, total, one) d = Div(a, safe) p = Where(any, d, zero)"""
)


def test_weights_that_are_masked_and_renormalised(check):
    """With a large gain, a masked score is so far above the others that the original's weights underflow to 0."""
    rows = {"b": 3, "s": 4, "t": 3, "m": np.reshape([1, 1, 1, 0, 1, 0, 0, 0, 0], (3, 1, 1, 3))}
    constants = {"last": [3], "least": 0.0, "one": 1.0}
    for gain in (1.0, 30.0, 1000.0):
        check("scores = Mul(x, gain)", "bool[b,1,1,t] m", rows, softmax=RENORMALISED, gain=gain, **constants)


def test_a_renormalised_mask_that_differs_among_queries_stays():
    model = masked("scores = Identity(x)", "bool[b,1,s,t] m", softmax=RENORMALISED, last=[3], least=0.0, one=1.0)
    assert reasons(model) == ["the weights are renormalised after a mask that differs among queries or heads"]


@pytest.mark.parametrize(
    ("how", "changes"), [("Identity(x)", {"last": [2]}), ("Identity(x)", {"least": 0.1}), ("Add(x, r)", {})]
)
def test_a_division_that_is_no_mask(how, changes):
    constants = {"last": [3], "least": 0.0, "one": 1.0} | changes
    model = masked(f"scores = {how}", "bool[s,t] m, float[s,t] r", softmax=RENORMALISED, **constants)
    assert reasons(model) == ["the weights are changed after the Softmax"]


@pytest.mark.parametrize("target", ["ort", "cpu"])
def test_a_mask_may_have_the_larger_batch(target):
    sizes = [{"b": b, "n": n, "s": 2, "t": 3} for b, n in [(2, 2), (1, 3), (3, 1), (1, 1), (0, 1), (1, 0)]]
    fused(masked("scores = Add(x, m)", "float[n,1,1,t] m"), sizes, target=target)


@pytest.mark.parametrize("dims", ["b,1,s,t", "s,t", "t"])
@pytest.mark.parametrize(
    "how",
    [
        "w = Where(m, zero, low) a = Add(w, r) scores = Add(x, a)",
        "w = Where(m, zero, low) a = Add(x, w) scores = Add(a, r)",
        "w = Where(m, zero, low) a = Add(w, r) u = Where(m, zero, a) scores = Add(x, u)",
        "w = Where(m, zero, low) a = Mul(w, two) scores = Add(x, a)",
    ],
)
def test_float16_masks_whose_sum_is_no_float16(how, dims):
    model = masked(how, f"bool[{dims}] m, float[{dims}] r", dtype="float16", low=-65504.0, two=2.0)
    shape = [{"b": 1, "s": 2, "t": 3, "1": 1}[dim] for dim in dims.split(",")]
    twice_masked = {"b": 1, "s": 2, "t": 3, "m": np.zeros(shape), "r": np.full(shape, -65504)}
    fused(model, [twice_masked], 1e-2)


def test_a_float16_sum_of_masks_that_is_rearranged_stays():
    how = "a = Add(m, r) u = Transpose(a) scores = Add(x, u)"
    (reason,) = reasons(masked(how, "float[t,s] m, float[t,s] r", dtype="float16"))
    assert "may overflow" in reason


def test_one_float16_mask_keeps_the_block_in_float16():
    how = "f = Cast<to=10>(m) n = Sub(one, f) w = Mul(n, low) scores = Add(x, w)"
    model = masked(how, "int64[b,1,s,t] m", dtype="float16", one=1.0, low=-65504.0)
    assert fused(model, [KEPT], 1e-2)["Cast"] == 1


def test_a_low_row_keeps_its_scores_in_float16():
    rows = {"b": 1, "s": 2, "t": 3, "m": [[[[-1e4] * 3, [0, -1e4, 0]]]]}
    fused(masked("scores = Add(x, m)", dtype="float16"), [*SIZES, rows], 1e-2)


def test_the_guard_stays_where_a_row_can_be_divided_by_0(check):
    rows = {"b": 1, "s": 2, "t": 3, "m": [[[[0], [2]]]]}
    check("scores = Div(x, m)", "float[b,1,s,1] m", rows, softmax=GUARD)


@pytest.mark.parametrize(("fill", "guards"), [(LOWEST, 0), (-np.inf, 1)])
def test_the_guard_stays_only_where_a_row_can_be_nan(check, fill, guards):
    how = "w = Where(m, zero, fill) scores = Add(x, w)"
    assert check(how, "bool[b,1,s,t] m", KEPT, fill=fill, softmax=GUARD)["IsNaN"] == guards


def test_the_guard_stays_where_an_integer_mask_can_overflow(check):
    how = "f = Cast<to=1>(m) n = Sub(one, f) w = Mul(n, lowest) scores = Add(x, w)"
    check(how, "int64[b,1,s,t] m", KEPT | {"m": -np.array(KEPT["m"])}, one=1.0, softmax=GUARD)


def attend(operator, row, **sizes):
    text = f"g (float[b,s,4] q, float[b,t,4] k, float[b,t,4] v, float[b,1,s,t] m) => (float[?,?,?] y) {{ {operator} }}"
    model = parse(text, 23)
    inputs = feed(model, **{"b": 1, "s": 1, "t": 2, "m": [[[row]]]} | sizes)
    return session(model).run(None, inputs)[0], inputs["v"].mean(1, keepdims=True)


def test_the_kernels_differ_on_a_row_of_the_lowest_number():
    contrib, mean = attend("y = com.microsoft.MultiHeadAttention<num_heads=1>(q, k, v, , , m)", [LOWEST, LOWEST])
    np.testing.assert_allclose(contrib, mean, rtol=1e-6)
    standard, _ = attend("y = Attention<q_num_heads=1, kv_num_heads=1>(q, k, v, m)", [LOWEST, LOWEST])
    assert not standard.any()


def test_the_standard_kernel_refuses_an_empty_batch():
    with pytest.raises(Exception, match="Attention"):
        attend("y = Attention<q_num_heads=1, kv_num_heads=1>(q, k, v, m)", [], b=0, m=np.zeros((0, 1, 1, 2)))

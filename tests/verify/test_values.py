"""Faults that only show on other values: past a threshold, or in place of a default."""

import numpy as np
import pytest

import symdims
from symdims import verify
from tests.support import parse
from tests.verify.support import assert_mismatch, said, scalars, unary


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("y = Clip(x, zero, k)", "y = Relu(x)"),
        ("y = Relu(x)", "y = Clip(x, zero, k)"),
        ("y = Min(k, x)", "y = Identity(x)"),
        ("n = Neg(x) y = Min(n, k)", "y = Neg(x)"),
        ("h = Mul(x, tiny) y = Min(h, k)", "y = Mul(x, tiny)"),
        ("h = Sub(big, x) y = Max(h, k)", "y = Sub(big, x)"),
        ("h = MatMul(x, w) y = Clip(h, zero, k)", "h = MatMul(x, w) y = Relu(h)"),
        ("c = Greater(x, k) y = Where(c, zero, x)", "c = GreaterOrEqual(x, k) y = Where(c, zero, x)"),
        ("h = Sub(x, k) r = Relu(h) y = Sub(x, r)", "y = Identity(x)"),
        ("a = Abs(x) m = Max(a, least) y = Log(m)", "a = Abs(x) y = Log(a)"),
        ("m = ReduceL2(x) c = Max(m, least) y = Div(x, c)", "m = ReduceL2(x) y = Div(x, m)"),
    ],
)
def test_a_threshold_that_ordinary_values_never_reach(right, wrong):
    weights = scalars(zero=0, k=255, tiny=1e-4, big=9000, least=1e-9) | {"w": np.eye(8, dtype=np.float32) / 20}
    assert_mismatch(verify(unary(right, **weights), unary(wrong, **weights)), " with ", "output 'y'")
    assert verify(unary(right, **weights), symdims.optimize(unary(right, **weights)))


@pytest.mark.parametrize(
    ("inputs", "start", "dtype"),
    [
        ("float[4] x, float[4] u", "h = Add(x, u)", "float"),
        ("float[n,1] x, float[1] u", "g = Mul(u, u) h = Unsqueeze(g, axes)", "float"),
        ("int32[n,8] x", "f = Cast<to=1>(x) h = Add(f, f)", "float"),
        ("int64[n,8] x", "h = Add(x, x)", "int64"),
        ("float16[n,8] x", "h = MatMul(x, w)", "float16"),
    ],
)
def test_a_threshold_behind_inputs_of_any_size_and_type(inputs, start, dtype):
    k = np.array(255, "float32" if dtype == "float" else dtype)
    text = f"g ({inputs}) => ({dtype}[{'?' if '[4]' in inputs else '?,?'}] y) {{{{ {start} y = {{}} }}}}"
    weights = {"k": k, "w": np.eye(8, dtype=np.float16) / 2, "axes": [0]}
    right, wrong = (parse(text.format(last), **weights) for last in ("Min(h, k)", "Identity(h)"))
    assert_mismatch(verify(right, wrong), "inputs of magnitude")
    assert verify(right, symdims.optimize(right))


@pytest.mark.parametrize("body", ["y = Min(x, k)", "t = Transpose(k) y = Min(x, t)"])
def test_a_bound_for_each_channel(body):
    text, k = "g (float[n,768] x) => (float[n,768] y)", 255 + np.arange(768, dtype=np.float32)
    assert_mismatch(verify(parse(f"{text} {{ {body} }}", k=k), parse(text + "{ y = Identity(x) }")), "'x' around")


@pytest.mark.parametrize(
    ("dtype", "epsilon", "other", "run"),
    [("float16", 1e-8, 0, "inputs of 0"), ("float", 1e-30, 0, "inputs of 0"), ("float", 1e-12, 1e-10, "magnitude")],
)
def test_a_small_epsilon(dtype, epsilon, other, run):
    text = f"""g ({dtype}[n,4] x) => ({dtype}[n,4] y) {{
        p = CastLike(e, x) a = Mul(x, x) b = Add(a, p) r = Sqrt(b) y = Div(x, r) }}"""
    right, wrong = (parse(text, **scalars(e=each)) for each in (epsilon, other))
    assert_mismatch(verify(right, wrong), run)
    assert verify(right, right)


def test_a_result_for_zeros_where_the_original_has_none():
    right = unary("n = ReduceL2(x, last) y = Div(x, n)", last=[-1])
    assert verify(right, unary("y = LpNormalization(x)"))


def test_a_setting_that_decides_a_size_is_not_scaled():
    text = "g (int64[1] n) => (int64[?] y) { a = Add(n, n) e = Expand(a, n) y = Min(e, k) }"
    result = verify(parse(text, k=255), parse(text.replace("Min(e, k)", "Identity(e)")))
    assert "magnitude" not in said(result)


def test_a_bound_in_an_attribute():
    text = "g (float[n] x) => (float[n] y) {{ y = {}(x) }}"
    right, wrong = (parse(text.format(op), opset=10) for op in ("Clip<min=0.0, max=255.0>", "Relu"))
    assert_mismatch(verify(right, wrong), "'x' around 255")


@pytest.mark.parametrize("shape", ["[b,n]", ""])
@pytest.mark.parametrize("body", ["y = Min(x, k)", "y = Max(x, zero)", "e = Equal(x, k) y = Where(e, zero, x)"])
def test_a_threshold_on_integers(shape, body):
    text = f"g (int64{shape} x) => (int64{shape} y)"
    assert_mismatch(verify(parse(f"{text} {{ {body} }}", k=50256, zero=0), parse(text + "{ y = Identity(x) }")))


@pytest.mark.parametrize(
    ("declared", "default", "body"),
    [
        ("float[1]", np.ones(1, np.float32), "y = Mul(x, {})"),
        ("float", np.float32(0), "y = Add(x, {})"),
        ("float[8,8]", np.eye(8, dtype=np.float32), "y = MatMul(x, {})"),
        ("bool", True, "n = Neg(x) y = Where({}, x, n)"),
        ("int64[1]", [7], "y = Gather<axis=1>(x, {})"),
        ("int64[2]", [-1, 4], "y = Reshape(x, {})"),
        ("float[4]", np.array([1, 1, 1, 2], np.float32), 'u = Unsqueeze(x, axes) r = Resize(u, "", {}) y = Flatten(r)'),
    ],
)
def test_an_ignored_override(declared, default, body):
    def reading(name):
        text = f"g (float[4,8] x, {declared} k) => (float[?,?] y) {{ {body.format(name)} }}"
        return parse(text, k=default, frozen=default, axes=[0, 1])

    assert_mismatch(verify(reading("k"), reading("frozen")), " with ", "other value")
    assert verify(reading("k"), symdims.optimize(reading("k")))


@pytest.mark.parametrize(
    ("declared", "default", "body"),
    [
        ("float", np.float32(1000), "y = Min(x, {})"),
        ("float", np.float32(np.inf), "y = Min(x, {})"),
        ("float", np.float32(1e-6), "y = Add(x, {})"),
        ("float[4,8]", np.full((4, 8), 1000, np.float32), "y = Min(x, {})"),
        ("int64[1]", [512], "y = Slice(x, start, {})"),
        ("float", np.float32(1000), "m = Min(x, {}) s = Sign(k) y = Add(m, s)"),
    ],
)
def test_an_ignored_override_that_has_no_effect_near_its_default(declared, default, body):
    text = f"g (float[4,8] x, {declared} k) => (float[?,?] y) {{{{ {body} }}}}"
    right, wrong = (parse(text.format(name), k=default, frozen=default, start=[0]) for name in ("k", "frozen"))
    assert_mismatch(verify(right, wrong), "'k' set to")


@pytest.mark.parametrize(
    ("start", "is_named"),
    [("s = Shape(k)", False), ("a = Add(x, k) s = Shape(a)", False), ("z = Sub(k, k) s = Add(z, size)", True)],
)
def test_an_override_that_is_rightly_not_read(start, is_named):
    text, weights = "g (int64[1] x, int64[1] k) => (int64[1] y)", {"k": [3], "size": [1]}
    result = verify(*(parse(f"{text} {{ {each} y = Add(x, s) }}", **weights) for each in (start, "s = Abs(size)")))
    assert result and ("only the original reads 'k'" in said(result)) == is_named


def test_an_override_of_another_shape():
    text = "g (float[1] x, float[m] k) => (float[?] y) {{ s = Shape({}) y = Expand(x, s) }}"
    right, wrong = (parse(text.format(name), k=(3,), frozen=(3,)) for name in ("k", "frozen"))
    assert_mismatch(verify(right, wrong), "another shape for 'k'")


def test_a_default_that_has_no_alternative_is_named():
    model = parse(
        "g (float[7] x, int64[1] k) => (float[?] y) { t = Mul(k, seven) y = Reshape<allowzero=1>(x, t) }",
        k=[1],
        seven=[7],
    )
    result = verify(model, model)
    assert result and "the original rejects another value for 'k'" in said(result)


@pytest.mark.parametrize(
    "rest",
    [
        "h = Cast<to=10>(x) z = Cast<to=1>(h) e = Relu(x)",
        "z = Neg(x) w = Cast<to=1>(stored) e = Add(x, w)",
        "h = Cast<to=10>(x) z = Cast<to=1>(h) s = Shape(z) e = Reshape(x, s)",
        "h = Cast<to=10>(x) z = Cast<to=1>(h) c = Less(z, k) e = Where(c, x, k)",
    ],
)
def test_float16_elsewhere_excuses_nothing(rest):
    text = f"g (float[n,8] x) => (float[?,?] y, float[?,?] z) {{ {rest} y = Mul(e, gain) }}"
    right, wrong = (parse(text, stored=np.ones(8, np.float16), **scalars(k=2, gain=gain)) for gain in (1, 1.005))
    assert_mismatch(verify(right, wrong), "output 'y' differs")


def test_float16_on_the_way_excuses_its_rounding():
    right = unary("h = Cast<to=10>(x) m = Mul(h, k) c = Cast<to=1>(m) y = Neg(c)", k=np.float16(3))
    assert verify(right, unary("m = Mul(x, k) y = Neg(m)", k=np.float32(3.003)))


def test_a_chain_in_float16_is_verified_against_itself():
    """ONNX Runtime does not round `angle`, unless something else reads it."""
    text = """g (float16[n,8] x) => (float16[n,8] y) <float16[n,8] angle, float16[n,8] back> {
        angle = Add(x, k) back = Sub(angle, k) y = Sin(back) }"""
    model = parse(text, k=np.float16(1000))
    result = verify(model, model)
    assert result and result.max_error == 0

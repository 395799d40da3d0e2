import numpy as np
import onnx
import onnxruntime as ort
import pytest

import symdims
from tests.fusions.support import SIZES, reasons
from tests.support import check_optimization, op_counts, parse, session

CENTER = "m = ReduceMean(x, axes) d = Sub(x, m)"
ROOT = "q = Pow(d, two) v = ReduceMean(q, axes) e = Add(v, eps) r = Sqrt(e)"
VARIANCE = "q = Mul(d, d) v = ReduceMean(q, axes) e = Add(eps, v)"
SPELLINGS = [
    f"{ROOT} y = Div(d, r)",
    f"{ROOT} n = Div(d, r) y = Mul(g, n)",
    f"{ROOT} i = Reciprocal(r) n = Mul(i, d) y = Mul(n, g)",
    f"{ROOT} i = Div(one, r) k = Mul(i, g) y = Mul(d, k)",
    f"{ROOT} n = Mul(g, d) y = Div(n, r)",
    f"{VARIANCE} i = Pow(e, minus_half) n = Mul(d, i) y = Mul(n, padded)",
    f"{VARIANCE} r = Pow(e, half) y = Div(d, r)",
]
AFFINE = f"{CENTER} {ROOT} n = Div(d, r) w = Mul(n, g) y = Add(w, beta)"


def model(body, opset=21, dtype="float", x="b,s,4", outputs="y", axes=(-1,), **changed):
    rng = np.random.default_rng(0)
    numbers = {"one": 1, "two": 2, "half": 0.5, "minus_half": -0.5, "eps": 0.01}
    numbers |= {"g": rng.normal(size=4), "beta": rng.normal(size=4), "padded": rng.normal(size=(1, 1, 4))} | changed
    kind = {"float": "f", "float16": "e", "double": "d"}[dtype]
    weights = {name: np.asarray(number, kind) for name, number in numbers.items()}
    if opset < 18:
        body = body.replace("ReduceMean", f"ReduceMean<axes={list(axes)}>").replace(", axes)", ")")
    results = ", ".join(f"{dtype}[{','.join('?' for _ in x.split(','))}] {name}" for name in outputs.split())
    text = f"m ({dtype}[{x}] x) => ({results}) {{ {body} }}"
    return parse(text, opset, axes=list(axes), two32=np.float32(2), eps32=np.float32(0.01), **weights)


def uncentered(body):
    return body.replace("(d,", "(x,").replace(" d)", " x)")


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("opset", [12, 21])
def test_layer_norm(spelling, opset):
    assert op_counts(check_optimization(model(f"{CENTER} {spelling}", opset), *SIZES)) == {"LayerNormalization": 1}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize(
    ("opset", "target", "fused"),
    [
        (14, "ort", "SimplifiedLayerNormalization"),
        (23, "ort", "SimplifiedLayerNormalization"),
        (23, "cpu", "RMSNormalization"),
    ],
)
def test_rms_norm(spelling, opset, target, fused):
    assert op_counts(check_optimization(model(uncentered(spelling), opset), *SIZES, target=target)) == {fused: 1}


@pytest.mark.parametrize(
    "body",
    [
        AFFINE,
        f"{CENTER} {ROOT} n = Div(d, r) y = Add(beta, n)",
        f"{CENTER} {ROOT} again = Sub(x, m) y = Div(again, r)",
        f"{CENTER} {ROOT} i = Reciprocal(r) k = Mul(i, g) a = Mul(x, k) c = Mul(m, k) o = Sub(beta, c) y = Add(a, o)",
    ],
)
def test_layer_norm_with_a_shift_or_a_repeated_difference(body):
    assert op_counts(check_optimization(model(body), *SIZES)) == {"LayerNormalization": 1}


def test_means_as_pooling():
    body = AFFINE.replace("ReduceMean", "GlobalAveragePool").replace(", axes)", ")")
    assert op_counts(check_optimization(model(body), *SIZES[:3])) == {"LayerNormalization": 1}


def with_means(spelling):
    """`spelling` computes `{0}`, the mean of `{1}`."""
    body = AFFINE.replace("m = ReduceMean(x, axes)", spelling.format("m", "x"))
    return body.replace("v = ReduceMean(q, axes)", spelling.format("v", "q"))


@pytest.mark.parametrize(
    "spelling",
    [
        "{0}1 = ReduceSum({1}, axes) {0} = Div({0}1, three)",
        "{0}1 = ReduceSum({1}, axes) {0} = Mul(third, {0}1)",
        "{0}1 = ReduceMean<keepdims=0>({1}, axes) {0} = Unsqueeze({0}1, axes)",
        "{0}1 = ReduceSum<keepdims=0>({1}, axes) {0}2 = Div({0}1, three) {0} = Unsqueeze({0}2, axes)",
    ],
)
def test_other_spellings_of_the_mean(spelling):
    original = model(with_means(spelling), x="b,s,3", three=3, third=1 / 3, g=[1, 2, 3], beta=[3, 0, 1])
    assert op_counts(check_optimization(original, *SIZES[:3])) == {"LayerNormalization": 1}


@pytest.mark.parametrize(
    "spelling",
    [
        "{0} = ReduceSum({1}, axes)",
        "{0}1 = ReduceSum({1}, axes) {0} = Div({0}1, three)",
        "{0}1 = ReduceSum({1}, axes) {0} = Div(four, {0}1)",
        "{0}1 = ReduceMean({1}, axes) {0} = Div({0}1, four)",
        "{0} = ReduceMean<keepdims=0>({1}, axes)",
    ],
)
def test_what_is_no_mean(spelling):
    original = model(with_means(spelling), x="4,4", three=3, four=4)
    assert reasons(original) == []


@pytest.mark.parametrize(
    ("x", "axes", "weight", "outside"),
    [
        ("b,4,s", (1,), (4, 1), {}),
        ("b,4,s,4", (1,), (1, 4, 1, 1), {}),
        ("2,b,4,s", (0, 2), (2, 1, 4, 1), {}),
        ("b,4,s,4", (1,), (4,), {"Mul": 1, "Add": 1}),
    ],
)
def test_other_axes_are_moved_to_the_end(x, axes, weight, outside):
    g, beta = np.random.default_rng(0).normal(size=(2, *weight))
    counts = op_counts(check_optimization(model(AFFINE, x=x, axes=axes, g=g, beta=beta), *SIZES))
    assert counts == {"LayerNormalization": 1, "Transpose": 2, **outside}


def test_two_axes():
    original = model(AFFINE, x="b,3,4", axes=(2, 1), g=np.arange(12).reshape(3, 4))
    assert op_counts(check_optimization(original, *SIZES)) == {"LayerNormalization": 1, "Add": 1}


@pytest.mark.parametrize(
    ("start", "fused"),
    [
        ("d = Cast<to=1>(x)", "SimplifiedLayerNormalization"),
        ("f = Cast<to=1>(x) m = ReduceMean(f, axes) d = Sub(f, m)", "LayerNormalization"),
    ],
)
def test_casts_around_float16(start, fused):
    root = ROOT.replace("two", "two32").replace("eps", "eps32")
    original = model(f"{start} {root} n = Div(d, r) h = Cast<to=10>(n) y = Mul(g, h)", dtype="float16")
    assert op_counts(check_optimization(original, *SIZES, tolerance=1e-2)) == {fused: 1}


def test_a_cast_that_does_not_return_to_the_input_type_stays():
    original = model(f"{CENTER} {ROOT} n = Div(d, r) h = Cast<to=10>(n) y = Cast<to=1>(h)")
    assert op_counts(check_optimization(original, SIZES[0], tolerance=1e-2)) == {"LayerNormalization": 1, "Cast": 2}


@pytest.mark.parametrize("changed", [{"outputs": "y n"}, {"g": np.arange(3).reshape(3, 1)}, {"g": np.ones((2, 3, 4))}])
def test_a_scale_that_cannot_be_taken_in_stays_outside(changed):
    counts = op_counts(check_optimization(model(AFFINE, x="b,3,4", **changed), SIZES[0], SIZES[1]))
    assert counts["LayerNormalization"] == 1
    assert "Sqrt" not in counts


@pytest.mark.parametrize(
    ("twin", "reason"),
    [
        (model(AFFINE, dtype="double"), "the element type is not float32 or float16"),
        (model(f"{CENTER} {SPELLINGS[0]}", x="b,s"), "a normalized axis may be empty"),
        (
            model(f"{CENTER} {SPELLINGS[4]}", x="b,4,4", g=np.ones((4, 1))),
            "the scale or the shift does not match the normalized axes",
        ),
    ],
)
def test_near_misses(twin, reason):
    assert reasons(twin) == [reason]


@pytest.mark.parametrize(
    "twin",
    [
        model(AFFINE, two=4),
        model(AFFINE, eps=[0.1, 0.2, 0.3, 0.4]),
        model(AFFINE, eps=[[[[0.1]]]]),
        model(AFFINE.replace("Div(d, r)", "Div(x, r)")),
        model(AFFINE.replace("Div(d, r)", "Div(r, d)")),
        model(AFFINE.replace("ReduceMean(q", "ReduceMean<keepdims=0>(q"), x="4,4"),
        model(f"{CENTER} {SPELLINGS[3]}", one=2),
        model(f"{CENTER} {VARIANCE} r = Sqrt(v) t = Add(r, eps) y = Div(d, t)"),
        model(f"{CENTER} {ROOT} i = Reciprocal(r) a = Mul(x, i) c = Mul(m, g) o = Sub(beta, c) y = Add(a, o)"),
    ],
)
def test_other_arithmetic_is_left_alone(twin):
    assert reasons(twin) == []


def test_a_mean_over_another_axis_is_no_centering():
    original = model(f"m = ReduceMean(x, other) d = Sub(x, m) {SPELLINGS[1]}")
    original.graph.initializer.append(onnx.numpy_helper.from_array(np.array([1]), "other"))
    counts = op_counts(check_optimization(original, *SIZES[:3]))
    assert counts == {"ReduceMean": 1, "Sub": 1, "SimplifiedLayerNormalization": 1}


@pytest.mark.parametrize(("body", "opset"), [(AFFINE, 17), (uncentered(SPELLINGS[1]), 23)])
def test_onnx_needs_the_opset(body, opset):
    assert reasons(model(body, opset - 1), "onnx") == []
    result = check_optimization(model(body, opset), *SIZES, target="onnx")
    assert len(result.graph.node) == 1
    onnx.checker.check_model(result, full_check=True)


def test_skipping():
    assert "Sqrt" in op_counts(symdims.optimize(model(AFFINE), skip=["layer_norm"]))
    assert "Sqrt" in op_counts(symdims.optimize(model(uncentered(SPELLINGS[1])), skip=["rms_norm"]))


def moments(of, clamp="c = Max(zero, v)"):
    """The root `r` of a variance that is written as the mean of the squares less the square of the mean."""
    return f"""q = Mul({of}, {of}) p = ReduceMean(q, axes) a = ReduceMean({of}, axes) aa = Mul(a, a) v = Sub(p, aa)
        {clamp} e = Add(c, eps) r = Sqrt(e)"""


KERAS_3 = "i = Reciprocal(r) k = Mul(i, g) xk = Mul(x, k) n = Neg(m) nk = Mul(n, k) o = Add(nk, beta) y = Add(xk, o)"
FLAX = f"{CENTER} {moments('x')} y = Div(d, r)"


@pytest.mark.parametrize("clamp", ["c = Max(zero, v)", "c = Relu(v)", "c = Clip(v, zero)", "c = Identity(v)"])
@pytest.mark.parametrize("of", "xd")
@pytest.mark.parametrize("end", ["y = Div(d, r)", KERAS_3, KERAS_3.replace("Add(xk, o)", "Add(xk, nk)")])
def test_a_variance_from_moments(clamp, of, end):
    original = model(f"{CENTER} {moments(of, clamp)} {end}", zero=0)
    assert op_counts(check_optimization(original, *SIZES)) == {"LayerNormalization": 1}


@pytest.mark.parametrize(
    ("old", "changed"),
    [
        ("Max(zero", "Max(half"),
        ("Max(zero", "Min(zero"),
        ("Max(zero, v)", "Clip(v, zero, one)"),
        ("Sub(p, aa)", "Sub(aa, p)"),
        ("Sub(p, aa)", "Sub(p, a)"),
        ("a = ReduceMean(x", "a = ReduceMean(q"),
        ("a = ReduceMean(x", "a = ReduceMean(d"),
        ("Div(d, r)", "Div(x, r)"),
    ],
)
def test_other_moments_are_left_alone(old, changed):
    assert reasons(model(FLAX.replace(old, changed), zero=0)) == []


@pytest.mark.skipif(ort.__version__ < "1.29", reason="older kernels sum the squares in one pass")
def test_the_kernel_is_no_worse_than_moments():
    original = model(FLAX, x="b,s,256", zero=0, eps=1e-6)
    x = np.random.default_rng(0).normal(100, 1, (4, 4, 256)).astype(np.float32)
    exact = (x - x.mean(-1, np.float64, keepdims=True)) / x.std(-1, np.float64, keepdims=True)
    before, after = (
        abs(session(m).run(None, {"x": x})[0] - exact).max() for m in (original, symdims.optimize(original))
    )
    assert after < before * 0.1


CAREFUL = """m = ReduceMean(x, axes) raw = Sub(x, m)
    lo = ReduceMin(x, axes) hi = ReduceMax(x, axes) same = Equal(lo, hi)
    gap = Sub(m, m) finite = Equal(gap, zero) flat = And(same, finite) d = Where(flat, zero, raw) q = Mul(d, d)
    wide = Cast<to=11>(q) p = ReduceMean(wide, axes) v = Cast<to=1>(p) e = Add(v, eps) r = Sqrt(e) y = Div(d, r)"""


def test_a_variance_in_float64_with_exact_zeros():
    constant_rows = {"x": [[[0.1] * 4, [np.inf] * 4, [1, 2, 3, 5]]]}
    assert op_counts(check_optimization(model(CAREFUL, zero=0), *SIZES[:3], constant_rows)) == {"LayerNormalization": 1}


@pytest.mark.parametrize(
    ("old", "changed"),
    [
        ("flat, zero", "flat, one"),
        ("And", "Or"),
        ("ReduceMax", "ReduceMin"),
        ("ReduceMax(x", "ReduceMax(raw"),
        ("Sub(m, m)", "Sub(m, lo)"),
        ("Cast<to=11>", "Cast<to=7>"),
    ],
)
def test_other_guards_are_no_centering(old, changed):
    assert "LayerNormalization" not in op_counts(symdims.optimize(model(CAREFUL.replace(old, changed), zero=0)))


STATISTICS = """m = ReduceMean(c, across) d = Sub(c, m) mean = Squeeze(m, across)
    q = ReduceSumSquare<keepdims=0>(d, across) v = Div(q, four)"""
BY_BATCH_NORM = f"{STATISTICS} n = BatchNormalization<epsilon=0.1>(c, ones, zeros, mean, v)"
BY_INSTANCE_NORM = "n = InstanceNormalization(c, ones, zeros)"


def as_channels(norm, rows=(1, -1, 4, 1), **changed):
    body = f"""c = Reshape(x, rows) count = Shape<start=1, end=2>(c) ones = Expand(one, count)
        zeros = Expand(zero, count) {norm} back = Shape(x) u = Reshape(n, back) w = Mul(u, g) y = Add(w, beta)"""
    result = model(body, **{"zero": 0, "four": 4} | changed)
    for name, numbers in (("rows", rows), ("across", (0, 2, 3))):
        result.graph.initializer.append(onnx.numpy_helper.from_array(np.array(numbers, np.int64), name))
    return result


@pytest.mark.parametrize("norm", [BY_BATCH_NORM, BY_INSTANCE_NORM])
def test_rows_that_are_normalized_as_channels(norm):
    assert op_counts(check_optimization(as_channels(norm), *SIZES[:3])) == {"LayerNormalization": 1}


@pytest.mark.parametrize(
    "twin",
    [
        as_channels(BY_INSTANCE_NORM, one=2),
        as_channels(BY_INSTANCE_NORM, zero=1),
        as_channels(BY_INSTANCE_NORM, rows=(1, -1, 2, 1)),
        as_channels(BY_BATCH_NORM, four=3),
        as_channels(BY_BATCH_NORM, rows=(2, -1, 4, 1), four=8),
        as_channels(BY_BATCH_NORM.replace("mean, v)", "zeros, v)")),
        as_channels(BY_BATCH_NORM.replace("(d, across)", "(c, across)")),
    ],
)
def test_other_channel_norms_stay(twin):
    assert "LayerNormalization" not in op_counts(check_optimization(twin, SIZES[0]))


@pytest.mark.parametrize("body", [AFFINE, FLAX, f"{CENTER} {moments('d')} {KERAS_3}"])
@pytest.mark.parametrize(("x", "axes"), [("b,s,3,2,4", (1, 2, 4)), ("b,s,3,4", (1, 2))])
def test_group_norm(body, x, axes):
    original = model(body, x=x, axes=axes, zero=0)
    counts = op_counts(check_optimization(original, *SIZES[:4], target="onnx", assume=["s >= 1"]))
    assert (counts["InstanceNormalization"], counts["Sqrt"]) == (1, 0)
    assert "InstanceNormalization" not in op_counts(check_optimization(original, *SIZES))


@pytest.mark.parametrize(
    ("twin", "reason"),
    [
        (model(AFFINE, x="b,3,s,4", axes=(1, 3)), "the number of groups is not fixed"),
        (model(uncentered(SPELLINGS[0]), x="b,s,2,4", axes=(1, 3)), "a normalized axis may be empty"),
    ],
)
def test_what_is_no_group_norm(twin, reason):
    assert reasons(twin) == [reason]

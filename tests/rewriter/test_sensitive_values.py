"""No rewrite changes a last bit, or the sign of a zero, where that decides a result."""

import numpy as np
import onnx_ir as ir
import pytest

import symdims
from symdims.passes import OptimizePass
from tests.support import assert_same_outputs, check_optimization, feed, op_counts, parse

BOX = {"ones": np.ones((1, 1, 5, 5), np.float32), "count": np.float32(25), "one": np.float32(1)}
FULL = {"mask": np.ones((1, 1, 7, 7), np.float32)}


def box_filter(tail, output="float"):
    text = (
        f"g (float[b,1,h,w] mask) => ({output}[?,?,?,?] y) {{ sums = Conv(mask, ones) mean = Div(sums, count) {tail} }}"
    )
    return parse(text, **BOX)


@pytest.mark.parametrize(
    ("tail", "output"),
    [
        ("y = Equal(mean, one)", "bool"),
        ("y = GreaterOrEqual(mean, one)", "bool"),
        ("y = Floor(mean)", "float"),
        ("y = Cast<to=2>(mean)", "uint8"),
        ("y = ThresholdedRelu(mean)", "float"),
        ("y = Acos(mean)", "float"),
        ("rest = Sub(one, mean) y = Sqrt(rest)", "float"),
        ("over = Sub(mean, one) rest = Neg(over) y = Sqrt(rest)", "float"),
        ("less = Neg(one) over = Add(mean, less) y = Sqrt(over)", "float"),
        ("rest = Sub(one, mean) square = Mul(rest, rest) y = Reciprocal(square)", "float"),
        ("rest = Sub(one, mean) size = Relu(rest) y = Log(size)", "float"),
        ("pooled = MaxPool<kernel_shape=[2,2]>(mean) y = Floor(pooled)", "float"),
        ("kept = Conv<pads=[4,4,4,4]>(mean, ones) y = Ceil(kept)", "float"),
        ("n0 = Neg(mean) " + " ".join(f"n{i + 1} = Sub(one, n{i})" for i in range(50)) + " y = Floor(n50)", "float"),
    ],
)
def test_a_scale_stays_out_of_the_weights_before_a_step(tail, output):
    model = box_filter(tail, output)
    result = symdims.optimize(model)
    assert op_counts(result)["Div"] == 1
    assert_same_outputs(model, result, [FULL], tolerance=0, optimized=False)


def test_without_a_step_it_goes_in():
    assert op_counts(symdims.optimize(box_filter("y = Tanh(mean)"))) == {"Conv": 1, "Tanh": 1}


@pytest.mark.parametrize(
    "tail",
    [
        """big = Greater(peak, one) y = If(big) <
            then_branch = t () => (float[?,?,?,?] a) { a = Floor(mean) },
            else_branch = e () => (float[?,?,?,?] b) { b = Neg(mean) }>""",
        """big = Greater(peak, one) either = If(big) <
            then_branch = t () => (float[?,?,?,?] a) { a = Abs(mean) },
            else_branch = e () => (float[?,?,?,?] b) { b = Neg(mean) }> y = Floor(either)""",
        """n = Cast<to=7>(peak) y = Loop(n, , mean) <body = l (int64 i, bool go, float[?,?,?,?] x)
            => (bool on, float[?,?,?,?] z) { on = Identity(go) z = Floor(x) }>""",
    ],
)
def test_a_step_is_seen_through_subgraphs(tail):
    model = box_filter("peak = ReduceSum<keepdims=0>(mask) " + tail)
    result = symdims.optimize(model)
    assert op_counts(result)["Div"] == 1
    assert_same_outputs(model, result, [FULL], tolerance=0, optimized=False)


NORM = """m = ReduceMean(h, last) d = Sub(h, m) p = Mul(d, d) v = ReduceMean(p, last) e = Add(v, eps) r = Sqrt(e)
    u = Div(d, r) n = Mul(u, gain)"""
NORM_CONSTANTS = {"last": [-1], "eps": np.float32(1e-5), "gain": (8,)}


def test_a_fusion_before_a_step_is_a_near_miss():
    model = parse(f"g (float[b,8] h) => (float[?,?] y) {{ {NORM} y = Round(n) }}", **NORM_CONSTANTS)
    report = OptimizePass()(ir.from_proto(model)).report
    assert not report.fusions
    assert [miss.reason for miss in report.near_misses] == [
        "the result is rounded or compared, where its last bit decides"
    ]


@pytest.mark.parametrize(
    ("tail", "output"),
    [
        ("y = ArgMax<axis=1>(n)", "int64"),
        ("p2 = Softmax(n) best, y = TopK(p2, k)", "int64"),
        ("s = Sigmoid(n) y = Greater(s, half)", "bool"),
        ("z = MatMul(n, w2) y = Round(z)", "float"),
    ],
)
def test_a_network_keeps_its_fusions_before_a_step(tail, output):
    text = f"g (float[b,8] x) => ({output}[?,?] y) {{ h = MatMul(x, w1) {NORM} {tail} }}"
    model = parse(text, w1=(8, 8), w2=(8, 8), k=[2], half=np.float32(0.5), **NORM_CONSTANTS)
    assert op_counts(check_optimization(model, {"b": 5}))["LayerNormalization"] == 1


@pytest.mark.parametrize(
    "nodes",
    [
        "p = Add(x, zero) y = Reciprocal(p)",
        "p = Sub(x, minus_zero) y = Pow(p, minus_one)",
        "p = Add(zero, x) t = Tanh(p) n = Neg(t) y = Div(minus_one, n)",
    ],
)
def test_a_zero_keeps_its_sign_before_a_division(nodes):
    constants = {"zero": np.float32(0), "minus_zero": np.float32(-0.0), "minus_one": np.float32(-1)}
    model = parse(f"g (float[n] x) => (float[n] y) {{ {nodes} }}", **constants)
    check_optimization(model, {"x": [-0.0, 0.0, 2.0]})


def test_a_zero_is_dropped_where_its_sign_is_lost():
    model = parse(
        "g (float[n] x) => (float[n] y) { p = Add(x, zero) a = Abs(p) y = Reciprocal(a) }", zero=np.float32(0)
    )
    assert op_counts(check_optimization(model, {"x": [-0.0, 0.0, 2.0]})) == {"Abs": 1, "Reciprocal": 1}


def test_float16_is_rounded_in_the_same_places_before_a_step():
    text = """g (float16[n,4] x) => (float16[?,?] y) {
        a = Div(x, seven) t = Transpose(a) u = Transpose(t) b = Mul(u, seven) y = Floor(b) }"""
    model = parse(text, seven=np.float16(7))
    inputs = feed(model, x=np.arange(400).reshape(100, 4))
    assert_same_outputs(model, symdims.optimize(model), [inputs], tolerance=0, optimized=False)

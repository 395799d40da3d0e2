"""Transposes cancel across the nodes that do not care about the order of their axes."""

import pytest

from tests.support import check_optimization, op_counts, parse

SIZES = ({"b": 2, "h": 5}, {"b": 1, "h": 1}, {"b": 0, "h": 3})
IN, OUT = "Transpose<perm=[0,2,3,1]>", "Transpose<perm=[0,3,1,2]>"
WEIGHTS = {"repeats": [1, 2, 1, 3], "c": (4,), "hw": [1, 2], "one": [1], "three": [3], "pads": [0, 1, 0, 0, 0, 0, 2, 0]}


def transposes(text, outputs="y", opset=21, target="ort"):
    inputs = "float[b,4,h,3] x, float[b,4,h,3] z, float[b,h,3,4] u, float[3,4] v"
    model = parse(f"g ({inputs}) => ({outputs}) {{ t = {IN}(x) {text} }}", opset, **WEIGHTS)
    return op_counts(check_optimization(model, *SIZES, allow_empty=True, target=target))["Transpose"]


@pytest.mark.parametrize(
    "middle",
    [
        "m = Relu(t)",
        "m = Tile(t, repeats)",
        "s = Mul(t, c) m = LeakyRelu<alpha=0.3>(s)",
        f"s = {IN}(z) a = Add(t, s) m = Mul(a, t)",
        f"s = {IN}(z) m = Concat<axis=-1>(t, s)",
        "r = ReduceMean(t, hw) g = Sigmoid(r) m = Mul(t, g)",
        "p = Pad(t, pads) m = Slice(p, one, three, one)",
        "p, q = Split<axis=3, num_outputs=2>(t) m = Mul(p, q)",
    ],
)
def test_transposes_cancel(middle):
    assert transposes(f"{middle} y = {OUT}(m)") == 0


@pytest.mark.parametrize(("target", "opset"), [("cpu", 21), ("onnx", 21), ("ort", 11)])
def test_a_softmax_keeps_the_last_axis_where_another_is_slow_or_means_more(target, opset):
    assert transposes(f"m = Softmax<axis=3>(t) y = {OUT}(m)", opset=opset, target=target) == 2


def test_two_before_a_sum_become_one_after_it():
    assert transposes(f"s = {IN}(z) y = Add(t, s)") == 1


def test_a_mean_takes_one_in():
    assert transposes("r = Relu(t) y = ReduceMean<keepdims=0>(r, hw)") == 0


@pytest.mark.parametrize(
    ("middle", "outputs", "left"),
    [
        ("m = Softmax(t)", "y", 0),
        ("s = Softmax(t) m = LogSoftmax(s)", "y", 2),
        ("r = Shape(u) m = Tile(t, r)", "y", 2),
        ("m = LayerNormalization(t, c)", "y", 2),
        ("m = Add(t, v)", "y", 2),
        ("m = Add(t, u)", "y", 1),
        ("m = Relu(t)", "y, m", 1),
        ("m = Relu(t)", "y, m, t", 2),
    ],
)
def test_no_more_transposes_are_left_than_needed(middle, outputs, left):
    assert transposes(f"{middle} y = {OUT}(m)", outputs) == left

import numpy as np
import pytest

from tests.fusions.support import SIZES, reasons
from tests.support import check_optimization, op_counts, parse

RELU6 = "t = Mul(x, six) u = Add(t, three) r = Clip(u, zero, six)"
GATE = f"{RELU6} y = Div(r, six)"


def model(body, opset=17, dtype="float"):
    numbers = {"zero": 0, "three": 3, "six": 6, "sixth": 1 / 6}
    weights = {name: np.asarray(number, dtype[0]) for name, number in numbers.items()}
    return parse(f"m ({dtype}[b,s,4] x) => ({dtype}[b,s,4] y) {{ {body} }}", opset, **weights)


@pytest.mark.parametrize(
    ("body", "opset", "left"),
    [
        (GATE, 17, "HardSigmoid Mul"),
        (GATE.replace("r = Clip(u, zero, six)", "p = Relu(u) r = Min(p, six)"), 17, "HardSigmoid Mul"),
        (GATE.replace("Clip(u, zero, six)", "Clip<min=0.0, max=6.0>(u)"), 10, "HardSigmoid Mul"),
        (f"{RELU6} g = Mul(sixth, r) y = Mul(t, g)", 14, "HardSwish Mul"),
        (f"{RELU6} g = Mul(t, r) y = Div(g, six)", 14, "HardSwish Mul"),
        (f"{RELU6} g = Mul(t, r) y = Div(g, six)", 13, "HardSigmoid Mul Mul"),
        (f"{RELU6} g = Mul(x, r) y = Div(g, six)", 14, "HardSigmoid Mul Mul"),
    ],
)
def test_spellings(body, opset, left):
    assert sorted(op_counts(check_optimization(model(body, opset), *SIZES, target="onnx")).elements()) == left.split()


@pytest.mark.parametrize(
    "body",
    [
        GATE.replace("Add(t, three)", "Add(t, six)"),
        GATE.replace("zero, six", "zero, three"),
        GATE.replace("zero, six", "zero"),
        GATE.replace("Div(r, six)", "Div(six, r)"),
        GATE.replace("Div(r, six)", "Mul(r, six)"),
    ],
)
def test_other_arithmetic_is_left_alone(body):
    assert reasons(model(body)) == []


def test_float64_stays():
    assert reasons(model(GATE, dtype="double")) == ["the element type is not float32 or float16"]

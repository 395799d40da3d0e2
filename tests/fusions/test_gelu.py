import numpy as np
import onnx
import pytest

import symdims
from tests.fusions.support import SIZES, ops_after_loading, reasons
from tests.support import assert_same_outputs, check_optimization, feed, load, op_counts, parse

ERF = "a = Div(x, root2) c = Erf(a)"
TANH = "p = Pow(x, three) q = Mul(p, cubic) r = Add(x, q) a = Mul(r, slope) c = Tanh(a)"
CURVES = [
    (ERF, "Gelu"),
    ("a = Mul(root_half, x) c = Erf(a)", "Gelu"),
    (TANH, "FastGelu"),
    (
        "p = Mul(cubic, x) q = Mul(p, x) r = Add(one, q) l = Mul(x, slope) a = Mul(l, r) c = Tanh(a)",
        "FastGelu",
    ),
]
ENDINGS = [
    "u = Add(c, one) v = Mul(x, u) y = Mul(v, half)",
    "u = Add(one, c) v = Mul(half, x) y = Mul(v, u)",
    "u = Add(c, one) v = Mul(u, half) y = Mul(v, x)",
    "u = Add(c, one) v = Mul(x, u) y = Div(v, two)",
    "u = Mul(c, half) v = Add(u, half) y = Mul(x, v)",
    "v = Mul(x, half) u = Mul(v, c) y = Add(u, v)",
]
GELU = f"{ERF} {ENDINGS[0]}"
QUICK = "a = Mul(x, alpha) c = Sigmoid(a) y = Mul(x, c)"


def model(body, opset=17, dtype="float", biased=False, outputs="y", **changed):
    numbers = {"one": 1, "two": 2, "three": 3, "half": 0.5, "root2": 1.4142135, "root_half": 0.70711, "alpha": 1.702}
    numbers |= {"cubic": 0.044715, "slope": 0.7978846, "bias": [1, -2, 0.5, 0]} | changed
    kind = {"float": "f", "float16": "e", "double": "d"}[dtype]
    name, start = ("raw", "x = Add(bias, raw)") if biased else ("x", "")
    results = ", ".join(f"{dtype}[?,?,?] {output}" for output in outputs.split())
    text = f"m ({dtype}[b,s,4] {name}) => ({results}) {{ {start} {body} }}"
    return parse(text, opset, **{name: np.asarray(number, kind) for name, number in numbers.items()})


@pytest.mark.parametrize(("curve", "plain"), CURVES)
def test_every_curve(curve, plain):
    assert op_counts(check_optimization(model(f"{curve} {ENDINGS[0]}"), *SIZES)) == {plain: 1}
    assert op_counts(check_optimization(model(f"{curve} {ENDINGS[0]}", biased=True), *SIZES)) == {"Add": 1, plain: 1}


@pytest.mark.parametrize("ending", ENDINGS[1:])
def test_every_order_of_the_factors(ending):
    assert op_counts(check_optimization(model(f"{ERF} {ending}"), *SIZES)) == {"Gelu": 1}


ERFC = "n = Neg(x) a = Mul(n, root_half) c = Erf(a) u = Sub(one, c) v = Mul(half, x) y = Mul(v, u)"


def test_the_operator_erfc_of_tensorflow():
    unknown = model(ERFC.replace("c = Erf(a) u = Sub(one, c)", "u = Erfc(a)"))
    result = symdims.optimize(unknown)
    assert op_counts(result) == {"Gelu": 1}
    assert_same_outputs(model(ERFC), result, [feed(unknown, **SIZES[0])])


def test_erfc():
    assert op_counts(check_optimization(model(ERFC), *SIZES)) == {"Gelu": 1}


@pytest.mark.parametrize(("old", "changed"), [("Neg", "Identity"), ("Sub(one, c)", "Sub(c, one)"), ("Sub", "Add")])
def test_erfc_with_another_sign_is_left_alone(old, changed):
    assert "Erf" in op_counts(check_optimization(model(ERFC.replace(old, changed)), SIZES[0]))


@pytest.mark.parametrize("body", [QUICK, "c = Sigmoid(x) y = Mul(c, x)"])
def test_quick(body):
    assert op_counts(check_optimization(model(body), *SIZES)) == {"QuickGelu": 1}


@pytest.mark.parametrize("body", [GELU, f"{TANH} {ENDINGS[1]}", QUICK])
@pytest.mark.parametrize("opset", [17, 20])
def test_float16(body, opset):
    assert len(check_optimization(model(body, opset, "float16"), *SIZES, tolerance=1e-2).graph.node) == 1


@pytest.mark.parametrize("target", ["ort", "cpu"])
def test_the_bias_is_left_to_onnx_runtime(target, tmp_path):
    result = check_optimization(model(GELU, biased=True), *SIZES, target=target)
    assert op_counts(result) == {"Add": 1, "Gelu": 1}
    assert ops_after_loading(result, tmp_path) == {"BiasGelu": 1}


def test_cpu_lets_a_quantized_matmul_have_the_bias(tmp_path):
    loaded = ops_after_loading(symdims.optimize(load("corpus/bert-int8.ts"), target="cpu"), tmp_path)
    assert (loaded["Gelu"], loaded["BiasGelu"]) == (2, 0)


@pytest.mark.parametrize(
    ("twin", "expected"),
    [
        (model(GELU, root2=1.41), ["the constants are not those of Gelu"]),
        (model(f"{TANH} {ENDINGS[0]}", cubic=0.045), ["the constants are not those of Gelu"]),
        (model(GELU, dtype="double"), ["the element type is not float32 or float16"]),
        (model(GELU, half=0.51), []),
        (model(GELU, one=[1, 1, 1, 2]), []),
        (model(GELU, one=[[[[1]]]]), []),
        (model(GELU, root2=0), []),
        (model(f"{TANH} {ENDINGS[0]}", three=2), []),
        (model(GELU.replace("Mul(x, u)", "Mul(a, u)")), ["the constants are not those of Gelu"]),
        (model("z = Relu(x) c = Sigmoid(z) y = Mul(x, c)"), []),
        (model("z = Add(x, one) c = Sigmoid(z) y = Mul(x, c)"), []),
    ],
)
def test_twins(twin, expected):
    assert reasons(twin) == expected


@pytest.mark.parametrize(("body", "opset", "fused"), [(GELU, 20, "Gelu"), (f"{TANH} {ENDINGS[0]}", 20, "Gelu")])
def test_onnx_needs_the_opset(body, opset, fused):
    assert reasons(model(body, opset - 1), "onnx") == []
    result = check_optimization(model(body, opset, biased=True), *SIZES, target="onnx")
    assert op_counts(result) == {"Add": 1, fused: 1}
    onnx.checker.check_model(result, full_check=True)


def test_skipping():
    assert "Erf" in op_counts(symdims.optimize(model(GELU), skip=["gelu"]))


@pytest.mark.parametrize("opset", [17, 20])
@pytest.mark.parametrize("curve", [ERF, TANH])
def test_a_scalar(curve, opset):
    original = model(f"{curve} {ENDINGS[0]}", opset)
    for info in (*original.graph.input, *original.graph.output):
        del info.type.tensor_type.shape.dim[:]
    assert (len(check_optimization(original, {}).graph.node) == 1) == (curve == ERF or opset == 20)


def test_onnx_gets_no_swish():
    assert op_counts(symdims.optimize(model(QUICK, 24), target="onnx")) == {"Mul": 2, "Sigmoid": 1}

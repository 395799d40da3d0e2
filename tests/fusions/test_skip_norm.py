import numpy as np
import pytest

import symdims
from tests.fusions.support import SIZES, misses, ops_after_loading, reasons
from tests.support import check_optimization, load, op_counts, parse

LAYER, RMS = "SkipLayerNormalization", "SkipSimplifiedLayerNormalization"
NORMS = [
    ("LayerNormalization(t, g, beta)", LAYER),
    ("LayerNormalization<epsilon=0.1>(t, g)", LAYER),
    ("SimplifiedLayerNormalization(t, g)", RMS),
    ("RMSNormalization<epsilon=0.1>(t, g)", RMS),
]
PLAIN = "t = Add(x, k) y = LayerNormalization(t, g, beta)"


def model(body=PLAIN, x="b,s,4", k="b,s,4", outputs="y", dtype="float"):
    weights = np.random.default_rng(0).normal(size=(3, 4)).astype({"float": "f", "float16": "e", "double": "d"}[dtype])
    results = ", ".join(f"{dtype}[] {name}" for name in outputs.split())
    text = f"m ({dtype}[{x}] x, {dtype}[{k}] k) => ({results}) {{ {body} }}"
    return parse(text, 23, g=weights[0], beta=weights[1], bias=weights[2])


@pytest.mark.parametrize(("norm", "fused"), NORMS)
@pytest.mark.parametrize("outputs", ["y", "y t"])
@pytest.mark.parametrize(
    "total",
    [
        "t = Add(x, k)",
        "t = Sum(x, k)",
        "u = Add(x, bias) t = Add(u, k)",
        "u = Add(bias, k) t = Add(x, u)",
        "u = Add(x, k) t = Add(u, bias)",
    ],
)
def test_becomes_one_node(total, outputs, norm, fused):
    assert op_counts(check_optimization(model(f"{total} y = {norm}", outputs=outputs), *SIZES)) == {fused: 1}


@pytest.mark.parametrize(
    ("x", "k"), [("b,s,4", "1,s,4"), ("1,s,4", "b,s,4"), ("s,4", "b,s,4"), ("b,s,4", "s,4"), ("s,4", "s,4")]
)
def test_the_skip_may_be_shared_over_the_batch(x, k):
    expansion = {} if x == k else {"Shape": 1, "Expand": 1}  # the web's kernel misreads a smaller skip
    assert op_counts(check_optimization(model(x=x, k=k), *SIZES)) == {LAYER: 1} | expansion


def test_float16_is_kept_from_the_kernel_that_overflows():
    counts = op_counts(check_optimization(model(dtype="float16"), *SIZES, tolerance=1e-2))
    assert counts == {"Neg": 1, "Sub": 1, "LayerNormalization": 1}


def test_the_sum_is_read_before_the_norm():
    body = "t = Add(x, k) z = Relu(t) y = LayerNormalization(t, g)"
    assert op_counts(check_optimization(model(body, outputs="y z"), *SIZES)) == {LAYER: 1, "Relu": 1}


def test_a_scale_that_is_computed_after_the_sum_is_read():
    body = "t = Add(x, k) z = Relu(t) w = ReduceSum<keepdims=0>(z, axes) y = LayerNormalization(t, w)"
    original = parse(f"m (float[b,s,4] x, float[b,s,4] k) => (float[] y) {{ {body} }}", axes=[0, 1])
    assert op_counts(check_optimization(original, *SIZES))[LAYER] == 1


def test_inside_a_branch():
    text = """m (bool c, float[b,s,4] x, float[b,s,4] k) => (float[] y) {
        y = If<then_branch = a () => (float[] n) { t = Add(x, k) n = LayerNormalization(t, g) },
               else_branch = e () => (float[] r) { r = Relu(x) }>(c) }"""
    assert op_counts(check_optimization(parse(text, g=(4,)), {"b": 2, "s": 3, "c": True}))[LAYER] == 1


@pytest.mark.parametrize(
    ("twin", "reason"),
    [
        ({"k": "b,1,4"}, "an addend may be broadcast"),
        ({"k": "c,s,4"}, "an addend may be broadcast"),
        ({"k": "b,s,1"}, "an addend may be broadcast"),
        ({"x": "1,s,4", "k": "b,1,4"}, "an addend may be broadcast"),
        ({"x": "s,4", "k": "1,4"}, "an addend may be broadcast"),
        ({"x": "b,2,s,4", "k": "b,2,s,4"}, "the rank is not 2 or 3"),
        ({"dtype": "double"}, "the element type is not float32 or float16"),
        ({"body": "t = Sum(x, k) y = LayerNormalization<axis=1>(t, g)"}, "it normalizes more than the last axis"),
        ({"body": "t = Add(x, k) y = LayerNormalization(t, k)"}, "the scale or the shift is not a vector"),
        (
            {"body": "t = Add(x, k) y, mean = LayerNormalization(t, g)", "outputs": "y mean"},
            "the mean or the deviation is used elsewhere",
        ),
    ],
)
def test_near_misses(twin, reason):
    assert reasons(model(**twin)) == [reason]


def test_a_miss_names_the_dims_and_an_assumption_unlocks_it():
    original = model(k="b,n,4")
    (miss,) = misses(original)
    assert [tuple(map(str, pair)) for pair in miss.unequal] == [("s", "n")]
    assert op_counts(symdims.optimize(original, assume=["s == n"])) == {LAYER: 1}


def kept_apart(target):
    addition = {"Neg": 1, "Sub": 1} if target == "ort" else {"Sum": 1}
    return addition | {"LayerNormalization": 1}


@pytest.mark.parametrize("options", [{}, {"target": "onnx"}, {"skip": ["skip_layer_norm"]}])
def test_onnx_runtime_is_kept_from_fusing_over_the_wrong_axis(options, tmp_path):
    original = model("t = Add(x, k) y = LayerNormalization<axis=1>(t, g)")
    assert LAYER in ops_after_loading(original, tmp_path)
    result = check_optimization(original, *SIZES[:3], **options)
    assert op_counts(result) == kept_apart(options.get("target", "ort"))


@pytest.mark.parametrize("target", ["ort", "cpu", "onnx"])
@pytest.mark.parametrize("weights", [{"g": (1,), "beta": (4,)}, {"g": (4,), "beta": (1,)}])
def test_onnx_runtime_is_kept_from_fusing_a_broadcast_weight(weights, target):
    original = parse(f"m (float[b,s,4] x, float[b,s,4] k) => (float[] y) {{ {PLAIN} }}", **weights)
    assert op_counts(check_optimization(original, *SIZES, target=target)) == kept_apart(target)


@pytest.mark.parametrize("outputs", ["float[] y", "float[] y, float[] t"])
def test_weights_with_leading_ones(outputs):
    original = parse(f"m (float[b,s,4] x, float[b,s,4] k) => ({outputs}) {{ {PLAIN} }}", g=(1, 1, 4), beta=(1, 4))
    assert op_counts(check_optimization(original, *SIZES)) == {LAYER: 1}


def test_a_norm_before_a_dynamic_quantizer_stays_unfused(tmp_path):
    quantized = "n = LayerNormalization(t, g) q, y, zero = DynamicQuantizeLinear(n)"
    assert reasons(model(f"t = Sum(x, k) {quantized}")) == [
        "the result is quantized, which would magnify the kernel's rounding"
    ]
    result = check_optimization(model(f"t = Add(x, k) {quantized}"), *SIZES[:3], tolerance=0)
    assert LAYER not in ops_after_loading(result, tmp_path)


def test_a_bias_alone_is_no_residual():
    assert reasons(model("t = Add(x, bias) y = LayerNormalization(t, g)")) == []


def test_onnx_has_no_such_operator():
    assert reasons(model(), "onnx") == []


def test_skipping():
    assert LAYER not in op_counts(symdims.optimize(model(), skip=["skip_layer_norm"]))
    assert LAYER in op_counts(symdims.optimize(model(), skip=["skip_rms_norm"]))


def test_onnx_runtime_fuses_an_add_at_load(tmp_path):
    assert LAYER in ops_after_loading(model(), tmp_path)


@pytest.mark.parametrize("norm", [norm for norm, _ in NORMS[::2]])
@pytest.mark.parametrize("dtype", ["float", "float16"])
@pytest.mark.parametrize(("x", "k"), [("b,s,4", "b,s,4"), ("b,s,4", "1,s,4"), ("b,s,4", "s,4"), ("s,4", "s,4")])
def test_cpu_stays_unfused_at_load(norm, dtype, x, k, tmp_path):
    original = model(f"u = Add(x, bias) t = Add(u, k) y = {norm}", x, k, dtype=dtype)
    result = check_optimization(original, *SIZES, target="cpu", tolerance=1e-2 if dtype == "float16" else 1e-4)
    assert not {LAYER, RMS} & ops_after_loading(result, tmp_path).keys()


@pytest.mark.parametrize("fused", [f"{LAYER}(x, k, g, beta, bias)", f"{LAYER}(x, k, g)", f"{RMS}(x, k, g, bias)"])
@pytest.mark.parametrize("outputs", ["y", "y t"])
def test_cpu_takes_fused_nodes_apart(fused, outputs, tmp_path):
    original = model(f'y, "", "", t = com.microsoft.{fused}', k="1,s,4", outputs=outputs)
    result = check_optimization(original, *SIZES, target="cpu")
    assert not {LAYER, RMS} & ops_after_loading(result, tmp_path).keys()


def test_cpu_keeps_a_fused_node_whose_skip_may_be_the_larger():
    assert reasons(model(f"y = com.microsoft.{LAYER}(x, k, g)", x="1,s,4"), "cpu") == []


@pytest.mark.parametrize(("name", "fused", "count"), [("bert.ts", LAYER, 5), ("llama.dynamo", RMS, 4)])
def test_real_exports(name, fused, count):
    assert op_counts(symdims.optimize(load(f"corpus/{name}")))[fused] == count


def test_a_skip_is_not_expanded_before_expand_exists():
    text = """m (float[b,s,4] x, float[s,4] z) => (float[b,s,4] y) {
        t = Add(x, z) m = ReduceMean<axes=[2]>(t) d = Sub(t, m) q = Mul(d, d) v = ReduceMean<axes=[2]>(q)
        r = Sqrt(v) y = Div(d, r) }"""
    counts = op_counts(check_optimization(parse(text, 7), SIZES[0]))
    assert (counts["LayerNormalization"], counts["Expand"]) == (1, 0)

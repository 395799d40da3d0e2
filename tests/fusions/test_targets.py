"""Each target gets only the forms that its record allows. Most kernels that demand them cannot be run here."""

import numpy as np
import onnx
import pytest

import symdims
from tests.fusions.attention_models import LOWEST, cached, masked
from tests.fusions.support import ops_after_loading
from tests.support import check_optimization, computed_tensors, feed, load, op_counts, parse

SIZES = {"b": 3, "s": 2, "t": 5}


def bias(model, target, **given):
    result = symdims.optimize(model, target=target)
    (node,) = (node for node in result.graph.node if node.op_type == "MultiHeadAttention")
    inputs = feed(model, **SIZES | given)
    return (inputs | computed_tensors(result, [inputs])[0])[node.input[5]]


@pytest.mark.parametrize(
    ("target", "mask", "shape"),
    [
        ("ort", "b,1,1,t", (3, 2, 2, 5)),
        ("ort", "s,t", (3, 2, 2, 5)),
        ("ort", "1,2,s,t", (3, 2, 2, 5)),
        ("cpu", "b,1,s,t", (3, 2, 2, 5)),
        ("cpu", "s,t", (1, 1, 2, 5)),
        ("cpu", "1,2,s,t", (1, 2, 2, 5)),
    ],
)
def test_the_shape_of_the_bias(target, mask, shape):
    assert bias(masked("scores = Add(x, m)", f"float[{mask}] m"), target).shape == shape


def test_a_bias_survives_the_scaling_of_a_gpu_kernel_and_keeps_its_order():
    row = np.array([-np.inf, LOWEST, -2e38, -1e30, -7], np.float32)
    found = bias(masked("scores = Add(x, m)", "float[t] m"), "ort", m=row)[0, 0, 0]
    assert np.isfinite(found[1:] * np.float32(np.log2(np.e))).all()
    assert (np.diff(found) > 0).all() and (found[0], found[-1]) == (-np.inf, -7)


def test_layers_share_one_bias():
    result = symdims.optimize(load("corpus/bert.ts"))
    biases = [node.input[5] for node in result.graph.node if node.op_type == "MultiHeadAttention"]
    assert len(biases) == 2 and len(set(biases)) == 1


def test_standard_attention_gets_grouped_heads_and_no_cache():
    result = symdims.optimize(cached(opset=23), target="onnx")
    (node,) = (node for node in result.graph.node if node.op_type == "Attention")
    assert (list(node.input[1:]), len(node.output)) == (["all_k", "all_v"], 1)
    onnx.checker.check_model(result, full_check=True)


@pytest.mark.parametrize("target", ["ort", "cpu", "onnx"])
def test_no_size_is_read_inside_a_quantized_group(target, tmp_path):
    model = load("faults/qdq_size_read_inside_group")
    result = symdims.optimize(model, target=target)
    assert {node.input[0] for node in result.graph.node if node.op_type == "Shape"} == {"x"}
    assert op_counts(result)["Conv"] == 1
    assert ops_after_loading(result, tmp_path)["Conv"] == ops_after_loading(model, tmp_path)["Conv"]


def test_the_core_of_a_quantized_group_is_neither_dropped_nor_merged():
    def group(core, name):
        return f"{name}d = DequantizeLinear(q, step) {name}c = {core} {name} = QuantizeLinear({name}c, step)"

    groups = [group("Reshape(ad, same)", "a"), group("Sigmoid(bd)", "b"), group("Sigmoid(bd)", "c")]
    text = f"g (uint8[n,4] q) => (uint8[?,?] a, uint8[?,?] b, uint8[?,?] c) {{ {' '.join(groups)} }}"
    counts = op_counts(symdims.optimize(parse(text, step=np.float32(0.1), same=[0, 4])))
    assert (counts["Reshape"], counts["Sigmoid"]) == (1, 2)


def projected(key_bias="float[8] bk = {8, 1, -7, 2, 6, 3, -5, 4}", also="", keys="b,t,8"):
    return parse(
        f"""g (float[b,s,8] x, float[{keys}] y, float[b,t,4] z, float[b,2,s,t] m) => (float[?,?,?] out{also})
        <float[8] bq = {{1, -2, 3, 0, 1, 2, -1, 0.5}}, {key_bias}, float[4] bv = {{9, -3, 2, 5}}> {{
            q = Add(bq, x)
            k = Add(y, bk)
            v = Add(z, bv)
            out = com.microsoft.MultiHeadAttention<num_heads=2, scale=0.1>(q, k, v, "", "", m)
        }}"""
    )


@pytest.mark.parametrize(
    ("model", "target", "adds"),
    [
        (projected(), "cpu", 0),
        (projected(), "ort", 3),
        (projected(also=", float[b,t,8] k"), "cpu", 3),
        (projected(key_bias="float[1] bk = {3}"), "cpu", 3),
        (projected(keys="b,t,1"), "cpu", 3),
    ],
)
def test_attention_adds_the_biases_of_its_projections(model, target, adds):
    sizes = [SIZES, {"b": 2, "s": 1, "t": 4}, {"b": 2, "s": 3, "t": 1}, {"b": 1, "s": 1, "t": 1}]
    assert op_counts(check_optimization(model, *sizes, target=target))["Add"] == adds

"""For the target `cpu`, 1-D convolutions get a height of 1 wherever the blocked kernels are faster."""

import numpy as np
import onnx
import pytest

import symdims
from tests.simplify.support import simplified
from tests.support import op_counts, parse

SIZES = ({"a": 2, "b": 9}, {"a": 1, "b": 4}, {"a": 0, "b": 5})


def model_of(body, channels=16, opset=21, **weights):
    return parse(f"g (float[a, {channels}, b] x) => (float[?, ?, ?] y) {{ {body} }}", opset, **weights)


def for_cpu(model, sizes=SIZES, **options):
    return simplified(model, sizes, **{"target": "cpu", "tolerance": 1e-3} | options)


def weight_ranks(model):
    ranks = {tensor.name: len(tensor.dims) for tensor in model.graph.initializer}
    return [ranks.get(node.input[1]) for node in model.graph.node if node.op_type == "Conv"]


def operators(model):
    return " ".join(node.op_type for node in model.graph.node)


@pytest.mark.parametrize(
    ("attributes", "weight"),
    [
        ("pads=[1, 1]", (16, 16, 3)),
        ("pads=[8, 0], dilations=[4], kernel_shape=[3]", (32, 16, 3)),
        ("pads=[7, 9], strides=[2]", (16, 16, 4)),
        ('auto_pad="SAME_LOWER", strides=[2]', (16, 16, 4)),
        ('auto_pad="VALID"', (16, 16, 2)),
        ("pads=[20, 20], group=16", (16, 1, 41)),
    ],
)
@pytest.mark.parametrize("opset", [9, 21])
def test_a_conv_gets_a_height(attributes, weight, opset):
    result = for_cpu(model_of(f"y = Conv<{attributes}>(x, w, c)", opset=opset, w=weight, c=weight[:1]))
    assert operators(result) == "Unsqueeze Conv Squeeze"
    assert weight_ranks(result) == [4]


def test_a_wide_window_is_padded_apart():
    result = for_cpu(model_of("y = Conv<pads=[20, 19]>(x, w)", w=(16, 16, 40)))
    assert operators(result) == "Pad Unsqueeze Conv Squeeze"


@pytest.mark.parametrize(
    ("attributes", "channels", "weight"),
    [
        ("group=1", 16, (16, 16, 1)),  # It is a plain matrix product.
        ("group=1", 16, (128, 16, 3)),  # The result would be copied out of its blocks.
        ("strides=[2]", 16, (16, 16, 2)),
        ("group=1", 16, (1, 16, 3)),
        ("group=1", 1, (16, 1, 3)),
        ("group=1", 20, (16, 20, 3)),
        ("group=2", 32, (16, 16, 3)),
        ("group=8", 8, (8, 1, 3)),
    ],
)
def test_a_shape_that_loses_stays(attributes, channels, weight):
    assert operators(for_cpu(model_of(f"y = Conv<{attributes}>(x, w)", channels, w=weight))) == "Conv"


@pytest.mark.parametrize("options", [{"target": "ort"}, {"target": "onnx"}, {"skip": ["convolutions"]}])
def test_other_targets_and_skip_leave_it(options):
    model = model_of("h = Conv(x, w) y = ConvTranspose<strides=[2]>(h, v)", w=(16, 16, 3), v=(16, 8, 4))
    assert operators(for_cpu(model, **options)) == "Conv ConvTranspose"


def test_the_height_stays_between_convolutions():
    body = """h = Conv<pads=[1, 1]>(x, w) r = Relu(h)
        p = Conv(r, v) s = Add(p, x) t = PRelu(s, slope) y = Conv(t, u)"""
    result = for_cpu(model_of(body, w=(16, 16, 3), v=(16, 16, 1), u=(16, 16, 3), slope=(16, 1)))
    assert operators(result) == "Unsqueeze Conv Relu Conv Add PRelu Conv Squeeze"


@pytest.mark.parametrize("op", ["Add", "Sum", "Mul"])
@pytest.mark.parametrize("dims", ["a, 16, 1", "a, 1, b", "16, b", "b", "a, 16, n", "2, a, 16, b"])
def test_another_operand_broadcasts_as_before(op, dims):
    body = f"h = Conv<pads=[1, 1]>(x, w) s = {op}(h, z) y = Relu(s)"
    output = "?, ?, ?, ?" if dims.startswith("2") else "?, ?, ?"
    model = parse(f"g (float[a, 16, b] x, float[{dims}] z) => (float[{output}] y) {{ {body} }}", w=(16, 16, 3))
    assert weight_ranks(for_cpu(model, [{"a": 2, "b": 5, "n": 1}, {"a": 1, "b": 5, "n": 5}])) == [4]


@pytest.mark.parametrize(
    "body",
    [
        "q = QuantizeLinear(x, s) d = DequantizeLinear(q, s) y = Conv(d, w)",
        "h = Conv(x, w) q = QuantizeLinear(h, s) y = DequantizeLinear(q, s)",
        "q = QuantizeLinear(w, s) d = DequantizeLinear(q, s) y = Conv(x, d)",
    ],
)
def test_a_quantized_group_stays(body):
    result = symdims.optimize(model_of(body, w=(16, 16, 3), s=np.float32(0.01)), target="cpu")
    assert "Unsqueeze" not in op_counts(result)


def test_float16_stays():
    weight = np.random.default_rng(0).uniform(-1, 1, (16, 16, 3)).astype(np.float16)
    model = parse("g (float16[a, 16, b] x) => (float16[?, ?, ?] y) { y = Conv(x, w) }", w=weight)
    assert operators(symdims.optimize(model, target="cpu")) == "Conv"


def test_a_weight_that_may_be_overridden_stays():
    model = model_of("y = Conv(x, w)", w=(16, 16, 3))
    model.graph.input.append(onnx.helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, [16, 16, 3]))
    assert operators(symdims.optimize(model, target="cpu")) == "Conv"


def test_a_filter_whose_sums_are_rounded_stays():
    model = model_of("h = Conv(x, w) y = Floor(h)", w=np.full((16, 16, 3), 0.1, np.float32))
    assert operators(for_cpu(model)) == "Conv Floor"


@pytest.mark.parametrize(
    ("attributes", "taps"),
    [
        ("strides=[2]", 2),
        ("strides=[4], pads=[2, 2]", 8),
        ("strides=[2], pads=[5, 0]", 6),
        ("strides=[4], pads=[0, 7], output_padding=[2]", 8),
        ("strides=[2], pads=[2, 2]", 4),
    ],
)
@pytest.mark.parametrize(("opset", "assume"), [(9, ["a >= 1"]), (21, [])])
def test_a_conv_transpose_becomes_a_conv(attributes, taps, opset, assume):
    model = model_of(f"y = ConvTranspose<{attributes}>(x, w, c)", opset=opset, w=(16, 8, taps), c=(8,))
    result = for_cpu(model, SIZES[:2] if assume else SIZES, assume=assume)
    assert weight_ranks(result) == [4]
    assert "ConvTranspose" not in op_counts(result)


@pytest.mark.parametrize(
    ("attributes", "weight"),
    [
        ("strides=[2]", (16, 8, 3)),
        ("strides=[2]", (16, 1, 4)),
        ("strides=[2], dilations=[2]", (16, 8, 4)),
        ("strides=[2], group=2", (16, 8, 4)),
        ("strides=[2], output_padding=[1]", (16, 8, 4)),
        ("strides=[2], pads=[4, 0]", (16, 8, 4)),
        ('strides=[2], auto_pad="SAME_UPPER"', (16, 8, 4)),
        ("strides=[2]", np.full((16, 8, 4), np.inf, np.float32)),
    ],
)
def test_another_conv_transpose_stays(attributes, weight):
    assert operators(for_cpu(model_of(f"y = ConvTranspose<{attributes}>(x, w)", w=weight))) == "ConvTranspose"


def test_a_branch_stores_the_weights_that_only_its_convs_read():
    body = """y = If(c) <
        then_branch = t () => (float[?, ?, ?] p) { h = Conv(x, own) p = Conv(h, both, bias) },
        else_branch = e () => (float[?, ?, ?] q) { q = Conv(x, both, bias) }>"""
    weights = {"own": (16, 16, 3), "both": (16, 16, 3), "bias": (16,)}
    model = parse(f"g (float[a, 16, b] x, bool c) => (float[?, ?, ?] y) {{ {body} }}", **weights)
    result = for_cpu(model, [{"a": 2, "b": 9, "c": True}, {"a": 1, "b": 5, "c": False}])
    stored = {each.name: [tensor.dims for tensor in each.g.initializer] for each in result.graph.node[-1].attribute}
    assert stored == {"then_branch": [[16, 16, 1, 3]], "else_branch": []}

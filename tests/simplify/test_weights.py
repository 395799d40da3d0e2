"""What goes into a layer's weights and attributes, each with the twins that must stay."""

import numpy as np
import pytest

import symdims
from tests.simplify.support import simplified
from tests.support import op_counts, parse

RNG = np.random.default_rng(0)
SIZES = [{"a": 2, "b": 5}, {"a": 1, "b": 3}, {"a": 0, "b": 4}]
CONSTANTS = {
    "w": (6, 4, 3),
    "grouped": (6, 2, 3),
    "up": (4, 6, 3),
    "up_grouped": (4, 3, 3),
    "matrix": (4, 6),
    "flipped": (6, 4),
    "tall": (7, 6),
    "bias": (6,),
    "row": (1, 6),
    "gain": (6,),
    "mean": (6,),
    "variance": RNG.uniform(0.5, 2, 6).astype(np.float32),
    "negative": -np.ones(6, np.float32),
    "each": (6, 1),
    "each_input": (4, 1),
    "scalar": np.float32(0.3),
    "zero": np.float32(0),
    "infinite": np.float32(np.inf),
    "rounder": np.float32(1.5 * 2**23),
    "deeper": (1, 1, 6, 1),
    "two_rows": (2, 1, 1),
    "pads": [0, 0, 1, 0, 0, 2],
    "crop": [0, 0, -1, 0, 0, 2],
    "batch_pads": [1, 0, 1, 0, 0, 1],
    "columns": [0, 1, 0, 2],
    "pair": [2, 1],
    "last": [-1],
}
NORM = "BatchNormalization<epsilon=0.1>(c, gain, bias, mean, variance)"


def model_of(body, inputs="float[a,4,b] x", rank=3, opset=21, **own):
    words = body.replace("(", " ").replace(")", " ").replace(",", " ").split()
    constants = {name: value for name, value in (CONSTANTS | own).items() if name in words}
    return parse(f"g ({inputs}) => ({inputs.split('[')[0]}[{','.join('?' * rank)}] y) {{ {body} }}", opset, **constants)


def left(model, sizes=SIZES, **options):
    return " ".join(node.op_type for node in simplified(model, sizes, **options).graph.node)


@pytest.mark.parametrize(
    "step", [NORM, "Mul(each, c)", "Div(c, each)", "Add(c, each)", "Sub(c, scalar)", "Sub(each, c)", "Mul(c, zero)"]
)
@pytest.mark.parametrize(
    "layer",
    [
        "Conv<pads=[1,1]>(x, w)",
        "Conv<group=2, strides=[2]>(x, grouped, bias)",
        "ConvTranspose<strides=[2]>(x, up, bias)",
        "ConvTranspose<group=2>(x, up_grouped)",
    ],
)
def test_a_convolution_takes_a_scale_and_a_shift(layer, step):
    assert left(model_of(f"c = {layer}  y = {step}"), SIZES[:2]) == layer.split("<")[0]


@pytest.mark.parametrize("step", [NORM, "Mul(c, gain)", "Add(row, c)", "Div(c, scalar)"])
@pytest.mark.parametrize(
    "layer", ["Gemm(x, matrix)", "Gemm<transB=1, alpha=2.0, beta=0.5>(x, flipped, row)", "Gemm(x, matrix, scalar)"]
)
def test_so_does_a_gemm(layer, step):
    assert left(model_of(f"c = {layer}  y = {step}", "float[a,4] x", 2)) == "Gemm"


@pytest.mark.parametrize("norm", [NORM, "InstanceNormalization(c, gain, bias)"])
def test_and_a_normalization(norm):
    model = model_of(f"n = {norm}  m = Mul(n, each)  y = Add(m, each)", "float[a,6,b] c")
    assert left(model, SIZES[:2]) == norm.replace("<", "(").split("(")[0]


@pytest.mark.parametrize(
    ("step", "rank"),
    [
        ("y = Div(each, c)", 3),
        ("y = Div(c, zero)", 3),
        ("y = Mul(c, two_rows)", 3),
        ("y = Add(c, deeper)", 4),
        ("y = Mul(c, gain)", 3),
        ("y = Mul(c, c)", 3),
        ("m = Mul(c, each)  y = Add(m, c)", 3),
        ("y = BatchNormalization(c, gain, bias, mean, negative)", 3),
    ],
)
def test_what_is_not_one_number_for_each_channel_stays(step, rank):
    model = model_of(f"c = Conv(x, w)  {step}", "float[a,4,8] x", rank)
    assert left(model, [{"a": 2}, {"a": 1}]) == " ".join(node.op_type for node in model.graph.node)


def test_shifts_that_round_are_not_cancelled():
    result = symdims.optimize(model_of("c = Conv(x, w)  m = Add(c, rounder)  y = Sub(m, rounder)"))
    assert op_counts(result)["Sub"] == 1


@pytest.mark.parametrize("name", ["float[6,4,3] w", "float[6] bias", "float[6,1] each"])
def test_what_a_caller_may_override_stays(name):
    assert left(model_of("c = Conv(x, w, bias)  y = Mul(c, each)", f"float[a,4,b] x, {name}")) == "Conv Mul"


@pytest.mark.parametrize(("factor", "expected"), [(0.5, "Conv"), (0.3, "Conv Mul")])
def test_float16_weights_are_not_rounded(factor, expected):
    weights = {"w": RNG.uniform(1, 3, (6, 4, 3)).astype(np.float16), "scalar": np.float16(factor)}
    assert (
        left(model_of("c = Conv(x, w)  y = Mul(c, scalar)", "float16[a,4,b] x", **weights), tolerance=2e-3) == expected
    )


@pytest.mark.parametrize(("limit", "count"), [(0, 2), (None, 0)])
def test_a_shared_weight_is_only_copied_within_the_limit(limit, count):
    body = "c = Conv(x, w)  m = Mul(c, each)  n = Neg(x)  d = Conv(n, w)  o = Mul(d, scalar)  y = Max(m, o)"
    assert left(model_of(body), fold_limit=limit).count("Mul") == count


def test_a_layer_in_a_quantized_model_keeps_its_weights():
    body = """d = DequantizeLinear(q, scalar)  p = Pad(d, pads)  c = Conv(p, w)
        e = Conv(d, w)  m = Mul(e, each)  y = Concat<axis=2>(c, m)"""
    model = model_of(body, "float[a] x, int8[a,4,b] q")
    assert op_counts(symdims.optimize(model)) == op_counts(model)


@pytest.mark.parametrize(
    ("step", "expected"),
    [("Mul(x, each_input)", "Conv"), ("Div(x, scalar)", "Conv"), ("Add(x, each_input)", "Add Conv")],
)
@pytest.mark.parametrize("conv", ["Conv<pads=[1,1]>(m, w, bias)", "Conv<group=2, pads=[2,0]>(m, grouped)"])
def test_a_convolution_takes_the_scale_of_its_input(conv, step, expected):
    assert left(model_of(f"m = {step}  y = {conv}")) == expected


INPUT_NORM = "BatchNormalization(x, gain, bias, mean, variance)"


@pytest.mark.parametrize("step", [f"m = {INPUT_NORM}", "s = Sub(x, each)  m = Div(s, scalar)", "m = Sub(scalar, x)"])
@pytest.mark.parametrize(
    ("conv", "goes"),
    [
        ("Conv<strides=[2], dilations=[2]>(m, up)", True),
        ("Conv<group=2, pads=[0,0]>(m, up_grouped, four)", True),
        ('Conv<auto_pad="SAME_UPPER">(m, point)', True),
        ('Conv<auto_pad="SAME_UPPER">(m, up)', False),
        ("Conv<pads=[0,1]>(m, up)", False),
    ],
)
def test_a_convolution_without_padding_takes_the_shift_of_its_input(step, conv, goes):
    model = model_of(f"{step}  y = {conv}", "float[a,6,b] x", four=(4,), point=(4, 6, 1))
    assert (left(model, [{"a": 2, "b": 7}]) == "Conv") == goes


@pytest.mark.parametrize(("shift", "factor"), [(1e5, 1e-5), (200, 1e3)])
def test_but_not_a_shift_that_centres_a_narrow_input(shift, factor):
    body = "s = Sub(x, shift)  m = Mul(s, factor)  y = Conv(m, w)"
    model = model_of(body, shift=np.float32(shift), factor=np.float32(factor))
    assert op_counts(symdims.optimize(model))["Sub"] == 1


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = Mul(gain, c)", "MatMul"),
        ("y = Add(c, bias)", "MatMul Add"),
        ("d = Add(bias, c)  y = Div(d, scalar)", "MatMul Add"),
        ("d = Add(c, bias)  y = Sub(row, d)", "MatMul Add"),
        ("d = Add(c, bias)  y = Add(d, gain)", "MatMul Add"),
        (
            "t = Transpose<perm=[0,2,1]>(c)  y = BatchNormalization(t, gain, bias, mean, variance)",
            "MatMul Add Transpose",
        ),
        ("t = Transpose<perm=[0,2,1]>(c)  y = Mul(t, each)", "MatMul Transpose"),
        ("t = Transpose<perm=[0,2,1]>(c)  y = Mul(t, gain)", "MatMul Transpose Mul"),
        (f"y = {NORM}", "MatMul Concat BatchNormalization"),  # The Concat keeps ONNX Runtime from fusing them.
        ("y = Mul(c, each)", "MatMul Mul"),
        ("d = Add(c, each)  y = Mul(d, gain)", "MatMul Add Mul"),
        ("m = Mul(c, gain)  y = Max(m, c)", "MatMul Mul Max"),
        ("d = Add(c, rounder)  y = Sub(d, rounder)", "MatMul Add Sub"),
    ],
)
def test_a_matmul_takes_what_is_one_number_for_each_column(body, expected):
    model = model_of(f"c = MatMul(x, matrix)  {body}", "float[a,6,4] x")
    assert left(model, [{"a": 2}, {"a": 1}], target="onnx") == expected


@pytest.mark.parametrize(("target", "expected"), [("cpu", "MatMul Add"), ("onnx", "Gemm")])
def test_a_dense_layer_takes_its_norm(target, expected):
    model = model_of(f"m = MatMul(x, matrix)  c = Add(m, row)  y = {NORM}", "float[a,4] x", 2)
    assert left(model, target=target) == expected


def test_a_matmul_before_a_step_keeps_its_rounding():
    model = model_of(
        "c = MatMul(x, ones)  d = Div(c, scalar)  y = Floor(d)", "float[a,4] x", 2, ones=np.ones((4, 6), "f")
    )
    assert left(model) == "MatMul Div Floor"


def test_but_not_from_a_gelu():
    body = "d = Div(x, root)  e = Erf(d)  p = Add(e, one)  m = Mul(x, p)  h = Mul(m, half)  y = Conv(h, w)"
    model = model_of(body, root=np.float32(2**0.5), one=np.float32(1), half=np.float32(0.5))
    assert left(model, skip=[]) == "Gelu Conv"


@pytest.mark.parametrize(
    ("dims", "term", "target", "expected"),
    [
        ("a,4", "bias", "onnx", "Gemm"),
        ("a,4", "bias", "ort", "MatMul Add"),
        ("a,b,4", "bias", "onnx", "MatMul Add"),
        ("1,4", "each", "onnx", "MatMul Add"),
    ],
)
def test_a_product_of_matrices_and_its_bias_become_a_gemm(dims, term, target, expected):
    model = model_of(f"c = MatMul(x, matrix)  y = Add({term}, c)", f"float[{dims}] x", dims.count(",") + 1)
    assert left(model, target=target) == expected


@pytest.mark.parametrize(
    ("pad", "reader", "stays"),
    [
        ("Pad(x, pads)", "Conv<pads=[1,0], strides=[2]>(p, w)", False),
        ("Pad(x, pair, zero, last)", 'Conv<auto_pad="VALID">(p, w)', False),
        ("Pad(x, pads)", "ConvTranspose<pads=[2,5], strides=[2], output_padding=[1]>(p, up)", False),
        ("Pad(x, pads)", "AveragePool<kernel_shape=[3], strides=[2]>(p)", False),
        ("Pad(x, pads, scalar)", "Conv(p, w)", True),
        ('Pad<mode="edge">(x, pads)', "Conv(p, w)", True),
        ("Pad(x, crop)", "Conv(p, w)", True),
        ("Pad(x, batch_pads)", "Conv(p, w)", True),
        ("Pad(x, pads)", 'Conv<auto_pad="SAME_UPPER">(p, w)', True),
        ("Pad(x, pads)", "ConvTranspose<pads=[2,3], strides=[2]>(p, up)", True),
        ("Pad(x, pads)", "AveragePool<kernel_shape=[4], pads=[1,1]>(p)", True),
        ("Pad(x, pads)", "AveragePool<kernel_shape=[2]>(p)", True),
        ("Pad(x, pads)", "MaxPool<kernel_shape=[3]>(p)", True),
    ],
)
def test_zeros_are_padded_by_their_reader(pad, reader, stays):
    assert ("Pad" in left(model_of(f"p = {pad}  y = {reader}"), SIZES[:2], assume=["b >= 1"]).split()) == stays


def test_a_map_may_be_all_padding():
    assert left(model_of("p = Pad(x, pads)  y = Conv(p, w, bias)"), [*SIZES, {"a": 2, "b": 0}]) == "Conv"


def test_a_pool_keeps_its_pad_if_the_map_may_be_empty():
    model = model_of("p = Pad(x, pads)  y = AveragePool<kernel_shape=[3]>(p)")
    assert "Pad" in left(model, [{"a": 2, "b": 0}], allow_empty=False).split()


@pytest.mark.parametrize(
    "body",
    [
        "c = Conv(x, w)  y = Mul(c, infinite)",
        "c = Conv(x, large)  y = Mul(c, rounder)",
    ],
)
def test_what_onnx_runtime_gets_wrong_at_load_is_not_done(body):
    model = model_of(body, large=np.full((6, 4, 3), 1e35, np.float32))
    assert op_counts(symdims.optimize(model, allow_empty=True)) == op_counts(model)


def test_a_pad_with_attributes():
    assert left(model_of("p = Pad<pads=[0,0,1,0,0,1]>(x)  y = Conv(p, w)", opset=10)) == "Conv"
    assert left(model_of("p = Pad<pads=[0,0,1,0,0,1], value=1.0>(x)  y = Conv(p, w)", opset=10)) == "Pad Conv"


@pytest.mark.parametrize("op", ["Gemm", "MatMul"])
@pytest.mark.parametrize(("corner", "stays"), [(1, False), (np.inf, True)])
def test_padded_columns_take_rows_out_of_a_weight(op, corner, stays):
    tall = RNG.normal(size=(7, 6)).astype(np.float32)
    tall[0, 0] = corner
    assert (
        left(model_of(f"p = Pad(x, columns)  y = {op}(p, tall)", "float[a,4] x", 2, tall=tall)) == "Pad " * stays + op
    )

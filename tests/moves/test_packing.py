"""`pack` gives the original's numbers at the real positions, or says what stands in the way."""

import json

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import symdims
from tests.support import assert_claims_hold, computed_tensors, feed, load, parse, session, stored_feeds

MASKS = [
    [[1, 1, 1, 0, 0], [1, 1, 1, 1, 1], [1, 0, 0, 0, 0]],
    [[0, 0, 1, 1, 1], [1, 0, 1, 0, 1], [0, 0, 0, 0, 0]],
    [[0]],
    [[1, 1]],
]
WEIGHTS = {"w": (8, 8), "v": (8, 8), "col": (8, 1), "a1": [1], "a2": [2], "zero": 0, "unit": 1, "end": [2**62]}
WEIGHTS |= {"kernel": (8, 8, 3), "low": np.float32(-1e4), "mild": np.float32(-9), "one": np.float32(1)}
BIAS = "f = Cast<to=1>(m) g = Sub(one, f) n = Mul(g, low) bias = Unsqueeze(n, a1)"
CAUSAL = """size = Shape(m) len = Gather(size, unit) r = Range(zero, len, unit) rows = Unsqueeze(r, a1)
    is_seen = {}(r, rows) flags = Cast<to=9>(m) keys = Unsqueeze(flags, a1) both = And(is_seen, keys)
    bias = Where(both, one, low)"""
ATTENTION = """q = MatMul(x, w) k = MatMul(x, v) t = Transpose<perm=[0,2,1]>(k) d = MatMul(q, t) e = Add(d, bias)
    p = Softmax(e) o = MatMul(p, k) u = MatMul(o, v) h = Add(u, x)"""


def packed(text, outputs="h", opset=20, **options):
    model = parse(f"g (float[b,s,8] x, int64[b,s] m) => ({outputs}) {{ {text} }}", opset, **WEIGHTS)
    result = symdims.passes.OptimizePass(pack=True, **options)(ir.from_proto(model))
    return model, ir.to_proto(result.model), [miss for miss in result.report.near_misses if miss.fusion == "pack"]


def packed_products(result, inputs):
    (tensors,) = computed_tensors(result, [inputs])
    return sum(node.op_type == "MatMul" and tensors[node.output[0]].shape[0] == 1 for node in result.graph.node)


def assert_right(model, result, masks=MASKS, padding=0):
    """An output of rank 3 is 0 at padded positions. Returns how many products are packed."""
    feeds = [feed(model, b=len(mask), s=len(mask[0]), m=np.array(mask) ^ padding) for mask in masks]
    for inputs in feeds:
        for expected, actual in zip(session(model).run(None, inputs), session(result, True).run(None, inputs)):
            real = inputs["m"][..., None] != padding if expected.ndim == 3 else True
            np.testing.assert_allclose(actual, np.where(real, expected, 0), 1e-4, 1e-4)
    assert_claims_hold(result, feeds)
    assert symdims.optimize(result, pack=True) == symdims.optimize(result)
    return packed_products(result, feeds[0])


@pytest.mark.parametrize(("target", "opset"), [("ort", 20), ("cpu", 20), ("onnx", 13), ("onnx", 23)])
@pytest.mark.parametrize("bias", [BIAS, CAUSAL.format("LessOrEqual")])
def test_any_mask_works(bias, target, opset):
    model, result, _ = packed(f"{bias} {ATTENTION}", opset=opset, target=target)
    assert assert_right(model, result) == 3


def test_a_mask_may_mark_the_padding():
    model, result, _ = packed(f"{BIAS.replace('Sub(one, f)', 'Identity(f)')} {ATTENTION}")
    assert assert_right(model, result, padding=1) == 3


def test_a_masked_mean_and_a_real_first_token_stay():
    pooling = "f3 = Unsqueeze(f, a2) z = Mul(h, f3) y = ReduceSum<keepdims=0>(z, a1) c = Gather<axis=1>(h, zero)"
    assert assert_right(*packed(f"{BIAS} {ATTENTION} {pooling}", "y")[:2]) == 3
    model, result, _ = packed(f"{BIAS} {ATTENTION} {pooling}", "y, c")
    assert assert_right(model, result, [MASKS[0], MASKS[3]]) == 3
    assert symdims.verify(model, result)


def test_pooling_by_masked_scores_keeps_its_mask():
    pooling = """sc = MatMul(h, col) n3 = Unsqueeze(n, a2) sm = Add(sc, n3) pw = Softmax<axis=1>(sm) z = Mul(pw, h)
        y = ReduceSum<keepdims=0>(z, a1)"""
    assert assert_right(*packed(f"{BIAS} {ATTENTION} {pooling}", "y")[:2], [MASKS[0], MASKS[1][:2]]) == 4


@pytest.mark.parametrize(
    ("text", "obstacle"),
    [
        (f"{BIAS.replace('low', 'mild')} {ATTENTION} y = Neg(h)", "MatMul"),
        (f"{CAUSAL.format('Less')} {ATTENTION} y = Neg(h)", "MatMul"),  # a first token sees only hidden keys
        (f"{BIAS.replace('(n, a1)', '(n, a2)')} {ATTENTION} y = Neg(h)", "MatMul"),  # it hides queries
        (f"{BIAS} {ATTENTION} y = ReduceMean(h, a1)", "ReduceMean"),
        (f"{BIAS} {ATTENTION} y = CumSum(h, unit)", "CumSum"),
        (f"{BIAS} {ATTENTION} y = Slice(h, a1, end, a1)", "Slice"),
        (f"{BIAS} {ATTENTION} c = Transpose<perm=[0,2,1]>(h) y = Conv<pads=[1,1]>(c, kernel)", "Conv"),
        (f"{BIAS} {ATTENTION} c = Gather<axis=1>(h, a1) y = Add(h, c)", "Gather"),
        (f"{BIAS} {ATTENTION} y = Softmax<axis=0>(h)", "Softmax"),
    ],
)
def test_what_reads_padded_positions_is_named(text, obstacle):
    model, result, (miss,) = packed(text, "y", target="onnx")
    assert miss.node.op_type == obstacle
    assert result == symdims.optimize(model, target="onnx")


def test_what_comes_before_such_a_node_runs_unpacked():
    text = f"{BIAS} a = MatMul(x, v) x2 = CumSum(a, unit) {ATTENTION.replace('x', 'x2').replace('max2', 'max')}"
    assert assert_right(*packed(text)[:2]) == 3


def test_an_input_that_hides_nothing_is_no_mask():
    _, _, (miss,) = packed("f = Cast<to=1>(m) g = Unsqueeze(f, a2) p = MatMul(x, w) h = Add(p, g)")
    assert "no input is proved" in miss.reason


def test_dims_of_other_names_get_an_assumption():
    model = parse(f"g (float[b,s,8] x, int64[c,t] m) => (h) {{ {BIAS} {ATTENTION} }}", **WEIGHTS)
    (miss,) = [miss for miss in symdims.analyze(model, pack=True).report.near_misses if miss.fusion == "pack"]
    assert "NonZero" in {node.op_type for node in symdims.optimize(model, pack=True, assume=miss.assume).graph.node}


@pytest.mark.parametrize("pins", [{"b": 3, "s": 5}, {"b": 1}])
def test_pinned_sizes(pins):
    model, result, _ = packed(f"{BIAS} {ATTENTION}", dims=pins, target="onnx")
    assert assert_right(model, result, [mask[: pins["b"]] for mask in MASKS[:2]]) >= 3
    assert "NonZero" in {node.op_type for node in result.graph.node}


def test_an_export_is_recorded_hinted_and_verified():
    model = load("corpus/bert.ts")
    assert "--pack" in [hint.flag for hint in symdims.analyze(model).report.hints]
    result = symdims.optimize(model, pack=True)
    (change,) = json.loads(result.metadata_props[-1].value)["changes"]
    assert (change["pack"]["mask"], change["pack"]["picked"]) == ("attention_mask", {"pooler_output": [0]})
    assert symdims.verify(model, result, stored_feeds("corpus/bert.ts"))
    weight = next(each for each in result.graph.initializer if list(each.dims) == [64, 64])
    weight.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight) * 2, weight.name))
    assert symdims.verify(model, result).status == "mismatch"


def with_input(declared, text, outputs="h", opset=20, **weights):
    signature = f"g (float[b,s,8] x, {declared}, int64[b,s] m) => ({outputs})"
    return parse(f"{signature} {{ {text} }}", opset, **WEIGHTS, **weights)


@pytest.mark.parametrize("target", ["cpu", "onnx"])
def test_another_sequence_of_the_same_length_is_left_alone(target):
    crossed = ATTENTION.replace("(x, w)", "(y, w)").replace("(u, x)", "(u, y)")
    model = with_input("float[b,s,8] y", f"{BIAS} {crossed}")
    assert symdims.optimize(model, pack=True, target=target) == symdims.optimize(model, target=target)
    model = with_input("float[b,s,8] y", f"{BIAS} {ATTENTION} other = MatMul(y, w)", "h, other")
    result, inputs = symdims.optimize(model, pack=True, target=target), feed(model, b=3, s=5, m=MASKS[0])
    assert packed_products(result, inputs) == 3
    np.testing.assert_allclose(*(session(each).run(["other"], inputs) for each in (model, result)), 1e-4, 1e-4)


def test_an_input_that_chooses_what_is_pooled_is_not_the_mask():
    pooling = "z3 = Unsqueeze(z, a2) chosen = Mul(h, z3) y = ReduceSum(chosen, a1)"
    model = with_input("float[b,s] z", f"{BIAS} {ATTENTION} {pooling}", "h, y")
    assert symdims.optimize(model, pack=True) == symdims.optimize(model)


@pytest.mark.parametrize("zeroing", ["r = Mul(q, nothing)", "r = MatMul(flat, q)"])
def test_a_weight_of_zero_proves_no_mask(zeroing):
    weights = {"nothing": np.zeros(8, np.float32), "flat": np.zeros((1, 5), np.float32)}
    model = with_input("float[b,s] z", f"q = MatMul(x, w) {zeroing} h = Add(r, q)", "h, r", **weights)
    assert symdims.optimize(model, pack=True) == symdims.optimize(model)


def test_a_fraction_is_not_padding():
    model = with_input("float[b,s] z", "q = MatMul(x, w) g = Sub(one, z) u = Unsqueeze(g, a2) h = Mul(q, u)")
    result, inputs = symdims.optimize(model, pack=True), feed(model, b=1, s=4, z=[[0, 0.5, 1, 0.25]])
    assert "NonZero" in {node.op_type for node in result.graph.node}
    np.testing.assert_allclose(*(session(each).run(None, inputs) for each in (model, result)), 1e-4, 1e-4)


@pytest.mark.parametrize("positions", ["listed", "start"])
def test_a_rotary_embedding_neither_stops_it_nor_outgrows_its_tables(positions):
    rotated = f"k0 = MatMul(x, v) k = com.microsoft.RotaryEmbedding(k0, {positions}, angles, angles)"
    text = f"{BIAS} {ATTENTION.replace('k = MatMul(x, v)', rotated)}"
    model = with_input("int64[b,s] listed", text, angles=(5, 4), start=[0])
    assert assert_right(model, symdims.optimize(model, pack=True)) == 3


def test_a_bias_may_count_the_real_positions():
    counted = "c = CumSum(m, unit) cm = Mul(c, m) cf = Cast<to=1>(cm) both = Add(n, cf) bias = Unsqueeze(both, a1)"
    assert assert_right(*packed(f"{BIAS.replace('bias = Unsqueeze(n, a1)', counted)} {ATTENTION}")[:2]) == 3


@pytest.mark.parametrize("pins", [{}, {"b": 1}, {"b": 3, "s": 3}])
@pytest.mark.parametrize("perm", [[0, 1, 2], [1, 0, 2]])
def test_rows_that_are_merged_into_one_axis_are_packed(perm, pins):
    merged = f"""turned = Transpose<perm={perm}>(h) size = Shape(turned) flat = Flatten<axis=2>(turned)
        g1 = Gemm(flat, w) g2 = Tanh(g1) g3 = Gemm(g2, v) x1 = Transpose<perm={perm}>(x) x2 = Flatten<axis=2>(x1)
        g4 = Mul(g3, x2) g5 = Gemm(g4, w) back = Reshape(g5, size) y = Transpose<perm={perm}>(back)"""
    model, result, _ = packed(f"{BIAS} {ATTENTION} {merged}", "y", dims=pins, target="onnx")
    masks = [[row[: pins.get("s")] for row in mask[: pins.get("b")]] for mask in MASKS[:2]]
    assert_right(model, result, masks)
    (tensors,) = computed_tensors(result, [feed(model, b=len(masks[0]), s=len(masks[0][0]), m=masks[0])])
    products = [tensors[node.output[0]] for node in result.graph.node if {"w", "v"} & set(node.input)]
    assert {each.size for each in products} == {8 * np.sum(masks[0])}


SQUARE = "len = Shape<start=1>(m) square = Concat<axis=0>(len, len) full = Expand(low, square)"


@pytest.mark.parametrize(
    ("causal", "pins", "is_packed"),
    [
        (f"{SQUARE} later = Trilu(full, unit)", {}, True),
        (f"{SQUARE} later = Trilu(full, unit)", {"s": 5}, True),
        (f"{SQUARE} later = Trilu(full)", {}, False),
        (f"{SQUARE} later = Trilu(full)", {"s": 5}, False),
        (f"{SQUARE} later = Trilu<upper=0>(full)", {}, False),
        (f"{SQUARE} later = Slice(stored, corner, square)", {}, True),
        (f"{SQUARE} ends = Add(square, beside) later = Slice(stored, beside, ends)", {}, False),
    ],
)
def test_a_second_mask_must_let_a_query_see_itself(causal, pins, is_packed):
    bias = f"{BIAS.replace('bias', 'keys')} {causal} bias = Add(keys, later)"
    stored = np.triu(np.full((9, 9), -1e4, np.float32), 1)
    model = with_input("float spare", f"{bias} {ATTENTION}", stored=stored, corner=[0, 0], beside=[0, 1])
    result = symdims.optimize(model, pack=True, dims=pins)
    if is_packed:
        assert assert_right(model, result, MASKS[:2]) == 3
    else:
        assert result == symdims.optimize(model, dims=pins)


def test_a_pinned_length_may_equal_the_width():
    _, _, misses = packed(
        f"{BIAS} {ATTENTION} c = Gather<axis=1>(h, zero)", "h, c", dims={"b": 2, "s": 8}, target="onnx"
    )
    assert not misses


def test_a_later_run_may_drop_an_output():
    model, result, _ = packed(f"{BIAS} {ATTENTION} c = Gather<axis=1>(h, zero)", "h, c")
    assert symdims.verify(model, symdims.optimize(result, keep=["h[:, 0]"]))

"""`pack` gives the original's numbers at the real positions, or says what stands in the way."""

import itertools
import json

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import symdims
from symdims._rewriter.plan import new
from symdims._transforms.pack import apply, packer, positions
from symdims._transforms.pack.padded_outputs import OutputFill
from tests.support import TESTDATA, assert_claims_hold, computed_tensors, feed, load, parse, session, stored_feeds
from tests.verify.support import said

MASKS = [
    [[1, 1, 1, 0, 0], [1, 1, 1, 1, 1], [1, 0, 0, 0, 0]],
    [[0, 0, 1, 1, 1], [1, 0, 1, 0, 1], [0, 0, 0, 0, 0]],
    [[0]],
    [[1, 1]],
    [[-1, 0, 0, -1, 0], [2, 1, 0, 3, 0], [0, 1, 1, 0, 0]],  # under BIAS, padding outweighs a -1
]
WEIGHTS = {"w": (8, 8), "v": (8, 8), "col": (8, 1), "a1": [1], "a2": [2], "zero": 0, "unit": 1, "end": [2**62]}
WEIGHTS |= {"kernel": (8, 8, 3), "low": np.float32(-1e4), "mild": np.float32(-9), "one": np.float32(1)}
WEIGHTS |= {"a0": [0], "lowest": np.float32(-np.inf)}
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


def assert_right(model, result, masks=MASKS, padding=0, fill=0):
    """An output of rank 3 is `fill` at padded positions, unless that is None. Returns how many MatMuls are packed."""
    feeds = [feed(model, b=len(mask), s=len(mask[0]), m=1 - np.array(mask) if padding else mask) for mask in masks]
    for inputs in feeds:
        for expected, actual in zip(session(model).run(None, inputs), session(result, True).run(None, inputs)):
            real = inputs["m"][..., None] != padding if expected.ndim == 3 and fill is not None else True
            np.testing.assert_allclose(actual, np.where(real, expected, fill or 0), 1e-4, 1e-4)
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


def test_a_masked_mean_and_a_first_token_stay():
    pooling = "f3 = Unsqueeze(f, a2) z = Mul(h, f3) y = ReduceSum<keepdims=0>(z, a1) c = Gather<axis=1>(h, zero)"
    assert assert_right(*packed(f"{BIAS} {ATTENTION} {pooling}", "y")[:2]) == 3
    model, result, _ = packed(f"{BIAS} {ATTENTION} {pooling}", "y, c")
    assert assert_right(model, result) == 3
    assert symdims.verify(model, result)


def test_pooling_by_masked_scores_keeps_its_mask():
    pooling = """sc = MatMul(h, col) n3 = Unsqueeze(n, a2) sm = Add(sc, n3) pw = Softmax<axis=1>(sm) z = Mul(pw, h)
        y = ReduceSum<keepdims=0>(z, a1)"""
    assert assert_right(*packed(f"{BIAS} {ATTENTION} {pooling}", "y")[:2]) == 4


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
        (f"{BIAS} {ATTENTION} c = ReduceSum<keepdims=0>(h, a2) y = ArgMax<axis=1>(c)", "ArgMax"),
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
    assert change["pack"]["mask"] == "attention_mask"
    assert change["pack"]["zeroed"] == {"last_hidden_state": [[0, 1]]}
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
    result = symdims.optimize(model, pack=True, target=target)
    assert assert_right(model, result, fill=None) == 1  # the keys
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


# An error at a padded position of the first layer shows only if a second one reads it.
LAYERS = """q0 = MatMul(x, v) k0 = MatMul(x, w) t0 = Transpose<perm=[0,2,1]>(k0) d0 = MatMul(q0, t0) e0 = Add(d0, bias)
    p0 = Softmax(e0) o0 = MatMul(p0, k0) u0 = MatMul(o0, w) h0 = Tanh(u0) """
LAYERS += ATTENTION.replace("(x,", "(h0,").replace(", x)", ", h0)")
EVERY_MASK = [list(itertools.product([0, 1], repeat=4)), MASKS[4], MASKS[2]]
# Under left padding, this is often a padded position.
LAST_REAL = "ones = Cast<to=9>(m) ones2 = Cast<to=7>(ones) count = ReduceSum(ones2, a1) at = Sub(count, unit)"
PICKS = {
    "first": "y = Gather<axis=1>(h, zero)",
    "last": "back = Neg(unit) y = Gather<axis=1>(h, back)",
    "last by Slice": "back = Neg(a1) c = Slice(h, back, end, a1) y = Squeeze(c, a1)",
    "both ends": "back = Neg(unit) c = Gather<axis=1>(h, back) c0 = Gather<axis=1>(h, zero) y = Sub(c, c0)",
    "transposed": "back = Neg(unit) c = Transpose<perm=[2,1,0]>(h) y = Gather<axis=1>(c, back)",
    "GatherND": f"{LAST_REAL} y = GatherND<batch_dims=1>(h, at)",
    "GatherElements": f"""{LAST_REAL} at3 = Unsqueeze(at, a2) width = Constant<value_ints=[1,1,8]>()
        wide = Expand(at3, width) c = GatherElements<axis=1>(h, wide) y = Squeeze(c, a1)""",
    "flattened": """size2 = Shape(m) rows2 = Gather(size2, zero) len2 = Gather(size2, unit)
        r2 = Range(zero, rows2, unit) starts = Mul(r2, len2) at = ArgMin<axis=1, keepdims=0>(m)
        flat_at = Add(starts, at) flat = Flatten<axis=2>(h) y = Gather(flat, flat_at)""",
}


def tokens_computed(result, inputs):
    (tensors,) = computed_tensors(result, [inputs])
    (nonzero,) = [node for node in result.graph.node if node.op_type == "NonZero"]
    return tensors[nonzero.output[0]].shape[1]


@pytest.mark.parametrize(("target", "skip"), [("cpu", []), ("onnx", ["selections"])])
@pytest.mark.parametrize("bias", [BIAS, CAUSAL.format("LessOrEqual")], ids=["keys", "causal"])
@pytest.mark.parametrize("pick", PICKS)
def test_a_picked_position_is_computed_under_every_mask(pick, bias, target, skip):
    model, result, _ = packed(f"{bias} {LAYERS} {PICKS[pick]}", "y", target=target, skip=skip)
    assert assert_right(model, result, EVERY_MASK) >= 3


@pytest.mark.parametrize(
    ("bias", "row", "count"),
    [
        (BIAS, [1, 1, 0, 0, 0, 0], 3),
        (BIAS, [0, 0, 0, 0, 1, 1], 3),  # the first position is always computed
        (BIAS, [0, 0, 0, 0, 0, 0], 6),
        (BIAS, [1, 2, 0, 0, 0, 0], 6),
        (CAUSAL.format("LessOrEqual"), [0, 0, 0, 0, 1, 1], 3),
        (CAUSAL.format("LessOrEqual"), [1, 1, 0, 0, 0, 0], 6),  # no proof covers a padded query
    ],
)
def test_other_padded_positions_are_skipped(bias, row, count):
    model, result, _ = packed(f"{bias} {LAYERS} {PICKS['last']}", "y")
    assert tokens_computed(result, feed(model, b=2, s=6, m=[row, [1] * 6])) == count + 6


@pytest.mark.parametrize("pins", [{}, {"s": 4}])
def test_a_short_slice_is_a_pick(pins):
    model, result, _ = packed(f"{BIAS} {LAYERS} y = Slice(h, a0, a2, a1)", "y", dims=pins, target="onnx")
    assert assert_right(model, result, EVERY_MASK[:1], fill=None) >= 3


def test_a_picked_position_may_be_added_to_all():
    model, result, _ = packed(f"{BIAS} {LAYERS} back = Neg(a1) c = Gather<axis=1>(h, back) z = Add(h, c)", "z")
    assert assert_right(model, result, EVERY_MASK) >= 6


def test_an_input_may_list_the_positions_to_pick():
    picking = "at3 = Unsqueeze(at, a2) y = GatherND<batch_dims=1>(h, at3)"
    model = with_input("int64[b,n] at", f"{BIAS} {LAYERS} {picking}", "y")
    result = symdims.optimize(model, pack=True, skip=["selections"])
    inputs = feed(model, b=3, s=5, m=MASKS[0], at=[[4, -1], [0, 2], [1, 3]])
    np.testing.assert_allclose(*(session(each).run(None, inputs) for each in (result, model)), 1e-4, 1e-4)
    assert tokens_computed(result, inputs) == 4 + 5 + 3


def test_a_position_that_the_layers_choose_cannot_be_computed_ahead():
    picking = """sc = MatMul(h, w) f3 = Unsqueeze(f, a2) z = Mul(sc, f3) score = ReduceSum(z, a2)
        at = ArgMax<axis=1, keepdims=0>(score) y = GatherND<batch_dims=1>(h, at)"""
    model, result, _ = packed(f"{BIAS} {LAYERS} {picking}", "y", target="onnx")
    assert assert_right(model, result, EVERY_MASK) == 1  # only `sc`, which the mask overwrites


@pytest.mark.parametrize("pins", [{"b": 1}, {"b": 3, "s": 5}])
def test_picks_at_pinned_sizes(pins):
    model, result, _ = packed(f"{BIAS} {LAYERS} {PICKS['last']}", "y", dims=pins, target="onnx")
    masks = [MASKS[0], MASKS[1], MASKS[4]]
    if pins["b"] == 1:
        masks = [[row] for mask in masks for row in mask]
    assert assert_right(model, result, masks) >= 3
    assert "NonZero" in {node.op_type for node in result.graph.node}


def test_an_empty_batch_still_runs():
    model, result, _ = packed(f"{BIAS} {LAYERS} {PICKS['last']}", "y", target="onnx", allow_empty=True)
    assert "NonZero" in {node.op_type for node in result.graph.node}
    assert session(result, True).run(None, feed(model, b=0, s=3))[0].shape == (0, 8)


LOGITS = f"{BIAS} {LAYERS} sc = MatMul(h, col) f3 = Unsqueeze(f, a2) g3 = Unsqueeze(g, a2) n3 = Unsqueeze(n, a2)"
IS_REAL = "is_real = Cast<to=9>(f3)"


@pytest.mark.parametrize(
    ("masking", "fill"),
    [
        ("y = Add(sc, n3)", -1e4),
        ("high = Neg(n3) y = Sub(sc, high)", -1e4),
        ("z = Add(n3, sc) y = Div(z, low)", 1),
        ("z = Add(sc, n3) y = Add(z, n3)", -2e4),
        (f"{IS_REAL} none = Sub(one, one) n4 = Where(is_real, none, lowest) y = Add(sc, n4)", -np.inf),
    ],
)
def test_the_models_own_masking_runs_after_the_zeros(masking, fill):
    model, result, _ = packed(f"{LOGITS} {masking}", "y")
    assert assert_right(model, result, EVERY_MASK, fill=fill) == 7
    json.loads(result.metadata_props[-1].value, parse_constant=pytest.fail)
    assert symdims.verify(model, result)


@pytest.mark.parametrize(
    "masking",
    [
        f"{IS_REAL} y = Where(is_real, x, h)",  # these three fill in gaps
        "known = Mul(x, f3) guessed = Mul(h, g3) y = Add(known, guessed)",
        f"{IS_REAL} z = Where(is_real, x, h) y = MatMul(z, w)",
        f"{IS_REAL} y = Where(is_real, sc, low)",
        "a_little = Mul(g3, mild) y = Add(sc, a_little)",
        "logarithm = Log(f3) y = Add(sc, logarithm)",
        "z = Add(sc, n3) y = Add(z, x)",
        "z = Add(sc, n3) y = LogSoftmax<axis=1>(z)",
    ],
)
def test_other_uses_of_the_mask_keep_every_position(masking):
    model, result, _ = packed(f"{LOGITS} {masking}", "y")
    assert_right(model, result, EVERY_MASK, fill=None)


@pytest.mark.parametrize(
    "masking", ["lowered = Mul(z3, low) y = Add(sc, lowered)", "hidden = Cast<to=9>(z3) y = Where(hidden, low, sc)"]
)
def test_a_second_mask_on_an_output_keeps_every_position(masking):
    model = with_input("float[b,s] z", f"{LOGITS} z3 = Unsqueeze(z, a2) {masking}", "y")
    result = symdims.optimize(model, pack=True)
    inputs = feed(model, b=1, s=4, m=[[1, 1, 1, 0]], z=[[1, 0, 0, 1]])
    np.testing.assert_allclose(*(session(each).run(None, inputs) for each in (result, model)), 1e-4, 1e-4)


def test_an_input_that_masks_both_ways_changes_no_output():
    others = "r = MatMul(x, w) g3 = Unsqueeze(g, a2) z = Mul(r, g3) y = ReduceSum<keepdims=0>(z, a1)"
    model, result, _ = packed(f"{BIAS} {LAYERS} {others}", "h, y")
    assert_right(model, result, EVERY_MASK, fill=None)


def test_a_residual_from_masked_embeddings_is_no_masking_of_the_output():
    layer = ATTENTION.replace("(x,", "(x0,").replace(", x)", ", x0)")
    model, result, _ = packed(f"{BIAS} f3 = Unsqueeze(f, a2) x0 = Mul(x, f3) {layer}")
    assert assert_right(model, result) == 3


@pytest.mark.parametrize(
    ("attributes", "key_mask", "count"), [("", '""', 2), (", unidirectional=1", '""', 0), ("", "other", 0)]
)
def test_a_second_mask_inside_an_attention_may_hide_all_real_keys(attributes, key_mask, count):
    text = f"""{BIAS} b4 = Unsqueeze(bias, a1) len = Shape<start=1>(m) square = Concat<axis=0>(len, len)
        full = Expand(b4, square) other = Cast<to=6>(g) k = MatMul(x, v) u = MatMul(x, w)
        h = com.microsoft.MultiHeadAttention<num_heads=1{attributes}>(x, k, u, "", {key_mask}, full)"""
    model, result, _ = packed(text)
    assert assert_right(model, result, EVERY_MASK, fill=None) == count


def only_real_positions(builder, analysis):
    return new("Not", positions.is_padded(analysis.mask))


def picks_nothing(builder, mask, picks):
    return new("Cast", mask, to=onnx.TensorProto.BOOL)


def zeros_last(editor, mask, fill, output, filled=apply._filled):
    return filled(editor, mask, OutputFill(fill.axes, 0), output)


def fills_nothing(editor, mask, fill, output):
    return new("Identity", output)


@pytest.mark.parametrize(
    ("module", "name", "fault", "ending"),
    [
        (positions, "_picked_positions", picks_nothing, PICKS["last"]),
        (packer, "computed_positions", only_real_positions, "y = Gather<axis=1>(h, zero)"),
        (apply, "_filled", zeros_last, "y = Add(sc, n3)"),
        (apply, "_filled", fills_nothing, "y = Neg(sc)"),
    ],
)
def test_verification_catches_a_fault_in_packing(module, name, fault, ending, monkeypatch):
    assert symdims.verify(*packed(f"{LOGITS} {ending}", "y")[:2]).status == "verified"
    monkeypatch.setattr(module, name, fault)
    verification = symdims.verify(*packed(f"{LOGITS} {ending}", "y")[:2])
    assert verification.status == "mismatch"
    assert "--skip pack" not in said(verification)


@pytest.mark.parametrize("keep", ["h[:, -1]", "h[:, -1:]", "h[..., :4]"])
def test_a_kept_part_is_packed_and_verified(keep):
    model, result, misses = packed(f"{BIAS} {LAYERS}", keep=[keep])
    assert not misses
    assert symdims.verify(model, result).status == "verified"


def test_a_freed_batch_is_packed_and_verified():
    model = parse(f"g (float[1,5,8] x, int64[1,5] m) => (h) {{ {BIAS} {LAYERS} }}", **WEIGHTS)
    result = symdims.optimize(model, pack=True, dynamic_axes={"x": {0: "batch"}, "m": {0: "batch"}})
    assert "NonZero" in {node.op_type for node in result.graph.node}
    assert symdims.verify(model, result).status == "verified"


def test_a_stored_record_with_picked_positions_opens_whole():
    source = onnx.load(TESTDATA / "formats/pack-source.onnx")
    stored = onnx.load(TESTDATA / "formats/pack-3.onnx")
    record = json.loads(stored.metadata_props[-1].value)
    assert record["changes"][0]["pack"]["picked"] == {"y": [-1]}
    assert json.loads(symdims.optimize(stored, pack=True).metadata_props[-1].value) == record | {"format": 4}
    assert symdims.verify(source, stored).status == "verified"

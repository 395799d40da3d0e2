"""The spellings of attention that fuse, and their near misses."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import symdims
from symdims.passes import FusePass
from tests.fusions.attention_models import EMPTY, GUARD, LOWEST, SIZES, block, cached, fused, masked
from tests.fusions.support import misses
from tests.support import assert_same_outputs, check_optimization, feed, load, op_counts, parse, stored_feeds

DECODING = [{"b": 2, "s": 3, "p": 0}, {"b": 1, "s": 1, "p": 4}, {"b": 2, "s": 2, "p": 3}, {"b": 3, "s": 1, "p": 1}]
FLAT = {
    "query": "q4 = Reshape(q, heads) qt = Transpose<perm=[0,2,1,3]>(q4) qh = Reshape(qt, flat_s)",
    "key": "k4 = Reshape(k, heads) kb = Transpose<perm=[0,2,3,1]>(k4) kt = Reshape(kb, flat_k)",
    "value": "v4 = Reshape(v, heads) vt = Transpose<perm=[0,2,1,3]>(v4) vh = Reshape(vt, flat_t)",
    "merge": "m4 = Reshape(mixed, apart) back = Transpose<perm=[0,2,1,3]>(m4) y = Reshape(back, merged)",
    "before": """
        s1 = Shape<start=1,end=2>(q) t1 = Shape<start=1,end=2>(k)
        flat_s = Concat<axis=0>(rest, s1, four) flat_t = Concat<axis=0>(rest, t1, four)
        flat_k = Concat<axis=0>(rest, four, t1) apart = Concat<axis=0>(rest, two, s1, four)""",
    "rest": [-1],
    "two": [2],
    "four": [4],
}
SPELLED = {
    "softmax": """top = ReduceMax<keepdims=0>(scores, last) floor = Max(ninf, top) wide = Unsqueeze(floor, last)
        peak = Transpose<perm=[1,0,2,3]>(wide) x = Transpose<perm=[1,0,2,3]>(scores) low = Sub(x, peak) e = Exp(low)
        total = ReduceSum(e, summed) raw = Div(e, total) p = Transpose<perm=[1,0,2,3]>(raw)""",
    "last": [3],
    "summed": [-1],
}
SPELLINGS = {
    "eager": {},
    "no scale": {"scores": "scores = Identity(dots)"},
    "divided": {"scores": "scores = Div(dots, half)"},
    "scale on both": {"product": "a = Mul(half, qh) c = Div(kt, half) dots = MatMul(a, c)"},
    "scale before the split": {"query": "a = Mul(q, half) q4 = Reshape(a, heads) qh = Transpose<perm=[0,2,1,3]>(q4)"},
    "key in two transposes": {
        "key": "k4 = Reshape(k, heads) kh = Transpose<perm=[0,2,1,3]>(k4) kt = Transpose<perm=[0,1,3,2]>(kh)"
    },
    "guard": {"softmax": GUARD},
    "dropout": {"softmax": "raw = Softmax(scores) p = Dropout(raw)"},
    "einsum": {
        "query": "qh = Reshape(q, heads)",
        "key": "kt = Reshape(k, heads)",
        "value": "vh = Reshape(v, heads)",
        "product": 'dots = Einsum<equation="bjhd,bihd->bhij">(kt, qh)',
        "mix": 'back = Einsum<equation="...hij, ...jhd -> ...ihd">(p, vh)',
        "merge": "y = Reshape(back, merged)",
    },
    "heads between queries and keys": {
        "query": "qh = Reshape(q, heads)",
        "key": "kt = Reshape(k, heads)",
        "value": "vh = Reshape(v, heads)",
        "product": 'dots = Einsum<equation="btnh,bsnh->btns">(qh, kt)',
        "mix": 'back = Einsum<equation="btns,bsnh->btnh">(p, vh)',
        "merge": "y = Reshape(back, merged)",
    },
    "keys first": {
        "query": "q4 = Reshape(q, heads) qh = Transpose<perm=[0,2,3,1]>(q4)",
        "key": "k4 = Reshape(k, heads) kt = Transpose<perm=[0,2,1,3]>(k4)",
        "product": "dots = MatMul(kt, qh)",
        "softmax": "raw = Softmax<axis=2>(scores) p = Transpose<perm=[0,1,3,2]>(raw)",
    },
    "scores transposed there and back": {
        "softmax": "a = Transpose<perm=[3,0,2,1]>(scores) raw = Softmax<axis=0>(a) p = Transpose<perm=[1,3,2,0]>(raw)",
    },
    "softmax spelled out": SPELLED,
    "values first": {
        "value": "v4 = Reshape(v, heads) vh = Transpose<perm=[0,2,3,1]>(v4)",
        "mix": "pt = Transpose<perm=[0,1,3,2]>(p) mixed = MatMul(vh, pt)",
        "merge": "back = Transpose<perm=[0,3,1,2]>(mixed) y = Reshape(back, merged)",
    },
    "heads in the batch": FLAT,
    "one head": {
        "query": "qh = Identity(q)",
        "key": "kt = Transpose<perm=[0,2,1]>(k)",
        "value": "vh = Identity(v)",
        "merge": "y = Identity(mixed)",
    },
    "wider values": {
        "inputs": "float[b,s,8] q, float[b,t,8] k, float[b,t,12] v",
        "value": "v4 = Reshape(v, wide) vh = Transpose<perm=[0,2,1,3]>(v4)",
        "wide": [0, 0, 2, 6],
        "merged": [0, 0, 12],
    },
}
STORED = {
    "inputs": "float[b,2,s,4] qh, float[b,2,4,t] keys, float[b,2,t,6] vh",
    "before": "kt = Identity(keys)",
    "query": "",
    "key": "",
    "value": "",
    "merged": [0, 0, 12],
}
LAYOUTS = {
    "interleaved heads": {
        "query": "q4 = Reshape(q, other) qh = Transpose<perm=[0,3,1,2]>(q4)",
        "other": [0, 0, 4, 2],
    },
    "heads not merged back": {"merge": "y = Identity(mixed)", "outputs": "float[?,?,?,?] y"},
    "heads merged otherwise": {"merge": "back = Transpose<perm=[0,2,3,1]>(mixed) y = Reshape(back, merged)"},
    "shared queries": {"inputs": "float[1,s,8] q, float[b,t,8] k, float[b,t,8] v"},
    "shared keys": {"inputs": "float[b,s,8] q, float[1,t,8] k, float[1,t,8] v"},
    "stored by head": STORED | {"before": "kt = Neg(keys)"},
    "head size 1": {
        "inputs": "float[b,s,1] qh, float[b,1,t] kt, float[b,t,1] vh",
        "query": "",
        "key": "",
        "value": "",
        "merge": "y = Neg(mixed)",
    },
    "no batch": {
        "inputs": "float[s,4] qh, float[4,t] kt, float[t,4] vh",
        "outputs": "float[?,?] mixed",
        "query": "",
        "key": "",
        "value": "",
        "merge": "",
    },
    "windows": {
        "inputs": "float[b,t,2,s,4] qh, float[b,t,2,4,s] kt, float[b,t,2,s,4] vh, float[t,1,s,s] m",
        "outputs": "float[?,?,?,?,?] mixed",
        "query": "",
        "key": "",
        "value": "",
        "scores": "scores = Add(dots, m)",
        "merge": "",
    },
    "scale for each head": {"also": "float[2,1,1] gain", "scores": "scores = Mul(dots, gain)"},
    "negative scale": {"half": -0.5},
    "shape of the output read": {
        "outputs": "float[?,?,?] y, int64[4] size",
        "mix": "mixed = MatMul(p, vh) size = Shape(mixed)",
    },
}
TARGETS = [("ort", 21), ("onnx", 23)]


@pytest.mark.parametrize(("target", "opset"), TARGETS)
@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_becomes_one_operator(name, target, opset):
    counts = fused(block(opset, **SPELLINGS[name]), target=target)
    assert sum(counts.values()) == 1


@pytest.mark.parametrize(("target", "opset"), TARGETS)
@pytest.mark.parametrize("name", LAYOUTS)
def test_an_unusual_layout_is_kept(name, target, opset):
    fused(block(opset, **LAYOUTS[name]), target=target)


@pytest.mark.parametrize("name", ["eager", "interleaved heads", "stored by head", "shared keys"])
def test_empty_inputs(name):
    model = block(23, **(SPELLINGS | LAYOUTS)[name])
    assert fused(model, SIZES + EMPTY[:2], target="cpu", allow_empty=True)["MultiHeadAttention"] == 1


@pytest.mark.parametrize(("target", "opset"), [*TARGETS, ("cpu", 21), ("cpu", 23)])
@pytest.mark.parametrize(
    "heads", [(2, 1, "Expand"), (2, 3, "Expand"), (1, 4, "Expand"), (3, 2, "Tile")], ids=lambda x: str(x)
)
def test_the_cache_is_never_repeated_and_is_taken_over_where_that_is_safe(heads, target, opset):
    counts = fused(cached(*heads, opset=opset), DECODING, target=target)
    assert counts["Expand"] == counts["Tile"] == 0
    result = symdims.optimize(cached(*heads, opset=opset), target=target)
    (attention,) = (node for node in result.graph.node if "Attention" in node.op_type)
    is_safe = target == "cpu" or (target == "ort" and heads[1] == 1)
    assert attention.output[1:] == ["all_k", "all_v"] * is_safe


@pytest.mark.parametrize(("target", "opset"), TARGETS)
@pytest.mark.parametrize("mask", ['b,1,s,"p+s"', 'b,6,s,"p+s"', '6,1,"p+s"', 's,"p+s"'])
def test_grouped_heads_get_their_own_mask(mask, target, opset):
    fused(cached(also=f"float[{mask}] m", scores="scores = Add(dots, m)", opset=opset), DECODING, target=target)


@pytest.mark.parametrize(("target", "opset"), TARGETS)
@pytest.mark.parametrize(("scores", "mask"), [("btkgs", "b,s,1,1,t"), ("bkgts", "b,2,3,1,t"), ("bgkts", "3,1,s,t")])
def test_an_einsum_with_grouped_heads(scores, mask, target, opset):
    model = parse(
        f"""g (float[b,s,2,3,4] q, float[b,t,2,4] k, float[b,t,2,4] v, float[{mask}] m) => (float[?,?,?,?,?] y) {{
            x = Einsum<equation="btkgh,bskh->{scores}">(q, k) z = Add(x, m) p = Softmax<axis=-1>(z)
            y = Einsum<equation="{scores},bskh->btkgh">(p, v) }}""",
        opset,
    )
    options = {"target": target, "assume": ["t >= 1"]}
    fused(model, **options)
    (node,) = (node for node in symdims.optimize(model, **options).graph.node if "Attention" in node.op_type)
    if scores != "bgkts":
        assert {each.name: each.i for each in node.attribute}.get("kv_num_heads" if opset == 23 else "num_heads") == 2


def test_an_image_whose_channels_come_first():
    text = """g (float[b,4,h,w] image) => (float[?,?,?,?] y) {
        x = Conv<strides=[2,2]>(image, weight) flat = Reshape(x, heads) q, k, v = Split<axis=2>(flat, parts)
        qt = Transpose<perm=[0,1,3,2]>(q) dots = MatMul(qt, k) p = Softmax<axis=-1>(dots)
        pt = Transpose<perm=[0,1,3,2]>(p) mixed = MatMul(v, pt)
        area = Shape<start=2>(x) size = Concat<axis=0>(front, area) y = Reshape(mixed, size) }"""
    model = parse(text, weight=(16, 4, 1, 1), heads=[0, 2, 8, -1], parts=[2, 2, 4], front=[0, 8])
    fused(model, [{"b": 2, "h": 3, "w": 5}, {"b": 1, "h": 1, "w": 1}])


CAPPED = "a = Div(dots, cap) c = Tanh(a) x = Mul(c, cap) scores = "


def test_a_soft_cap():
    capped = block(23, scores=CAPPED + "Mul(x, half)", cap=1.5)
    assert op_counts(symdims.optimize(capped, target="cpu"))["Softmax"] == 1  # the only operator for it needs scores
    result = check_optimization(capped, SIZES[0], target="cpu", assume=["b >= 1", "s >= 1", "t >= 1"])
    assert op_counts(result)["Attention"] == 1


@pytest.mark.parametrize(
    ("target", "last"), [("ort", "Identity(x)"), ("onnx", "Identity(x)"), ("cpu", "Add(x, m)")], ids=str
)
def test_a_soft_cap_stays_where_a_kernel_lacks_it_or_applies_it_to_the_mask(target, last):
    (miss,) = misses(block(23, also="float[s,t] m", scores=CAPPED + last, cap=1.5), target)
    assert "capped" in miss.reason


def with_sink(end=-1, start=0, sinks=(1, 6, 1, 1), **changes):
    softmax = """rows = Shape<end=3>(qh) size = Concat<axis=0>(rows, one) column = Expand(sinks, size)
        joined = Concat<axis=-1>(scores, column) top = ReduceMax(joined, last) low = Sub(joined, top)
        raw = Softmax(low) p = Slice(raw, start, end, last)"""
    return cached(softmax=softmax, sinks=sinks, one=[1], last=[-1], start=[start], end=[end], **changes)


@pytest.mark.parametrize(("target", "opset"), [*TARGETS, ("cpu", 21)])
@pytest.mark.parametrize("mask", [{}, {"also": 'float[b,1,s,"p+s"] m', "scores": "scores = Add(dots, m)"}], ids=len)
def test_a_sink_becomes_one_more_key(mask, target, opset):
    closed = [DECODING[0] | {"m": np.full((2, 1, 3, 3), fill)} for fill in (-np.inf, LOWEST) if mask]
    fused(with_sink(opset=opset, **mask), DECODING + closed, target=target)


def test_a_column_that_is_not_the_one_dropped_is_no_sink():
    (miss,) = misses(with_sink(start=1, end=2**62))
    assert "joined with others" in miss.reason


def test_heads_repeated_in_turn_are_not_taken_for_groups():
    fused(cached(two=[1], copies=[1, 3, 1, 1, 1]), DECODING)


def test_a_cache_that_is_read_elsewhere_stays():
    outputs = "float[?,?,?] y, float[?,?,?,?] all_k, float[?,?,?,?] all_v, float[?,?,?,?] z"
    assert fused(cached(outputs=outputs, product="z = Neg(all_k) dots = MatMul(qh, kt)"), DECODING)["Concat"] >= 2


def test_heads_in_the_batch_are_found_behind_a_cache():
    flat = {
        "query": "q4 = Reshape(q, heads) qt = Transpose<perm=[0,2,1,3]>(q4) qh = Reshape(qt, flat_s)",
        "before": FLAT["before"].replace("t1 = Shape<start=1,end=2>(k)", "t1 = Shape<start=2,end=3>(kb)"),
    }
    model = block(
        **FLAT
        | flat
        | {"key": "k4 = Transpose<perm=[0,1,3,2]>(kb) kt = Reshape(k4, flat_k)", "value": "vh = Reshape(vb, flat_t)"},
        inputs="float[b,s,2,4] q, float[b,2,t,4] kb, float[b,2,t,4] vb",
    )
    assert fused(model)["Transpose"] == 0


def test_the_onnx_target_leaves_groups_that_are_not_copied():
    inputs = "float[b,s,8] q, float[b,1,4,t] kt, float[b,1,t,4] vh"
    (miss,) = misses(block(inputs=inputs, key="", value=""), "onnx")
    assert "opset 23" in miss.reason


def test_one_key_head_that_matmul_broadcasts():
    inputs = "float[b,s,8] q, float[b,1,4,t] kt, float[b,1,t,4] vh"
    assert fused(block(inputs=inputs, key="", value=""))["Expand"] == 0


def test_projections_stay_where_quantizers_look_for_them():
    layers = "q = MatMul(x, wq) k = MatMul(x, wk) v = MatMul(x, wv)"
    assert fused(block(inputs="float[b,s,5] x", before=layers, wq=(5, 8), wk=(5, 8), wv=(5, 8)))["MatMul"] == 3


def test_inside_a_branch():
    inner = onnx.printer.to_text(block().graph).split("{", 1)[1]
    inner = "\n".join(line for line in inner.splitlines() if "(" in line)
    text = f"""g (float[b,s,8] q, float[b,t,8] k, float[b,t,8] v, bool c) => (float[?,?,?] z) {{
        z = If(c) <then_branch = a () => (float[?,?,?] y) {{ {inner} }},
                   else_branch = e () => (float[?,?,?] n) {{ n = Neg(q) }}> }}"""
    model = parse(text, heads=[0, 0, 2, 4], merged=[0, 0, 8], half=np.float32(0.5))
    fused(model, [sizes | {"c": c} for sizes in SIZES for c in (True, False)])


@pytest.mark.parametrize(("target", "opset"), [("ort", 21), ("cpu", 23)])
def test_float16_with_a_wider_softmax(target, opset):
    softmax = "wide = Cast<to=1>(scores) raw = Softmax(wide) p = Cast<to=10>(raw)"
    assert fused(block(opset, dtype="float16", softmax=softmax), tolerance=5e-3, target=target)["Cast"] == 0


def test_float16_gets_no_standard_attention():
    assert "float16" in misses(block(23, dtype="float16"), "onnx")[0].reason


def test_float16_with_a_wider_mask():
    scores = "wide = Cast<to=1>(dots) scores = Add(wide, m)"
    softmax = "raw = Softmax(scores) p = Cast<to=10>(raw)"
    model = block(dtype="float16", also="float [b,1,1,t] m", scores=scores, softmax=softmax)
    fused(model, [*SIZES, SIZES[0] | {"m": np.full((2, 1, 1, 5), -1e38)}], tolerance=5e-3)


@pytest.mark.parametrize("dims", ["b,1,1,t", "s,t"])
def test_old_opsets(dims):
    fused(masked("scores = Add(x, m)", f"float[{dims}] m", opset=11, softmax="p = Softmax<axis=3>(scores)"))


@pytest.mark.parametrize("changes", [{}, {"softmax": GUARD}])
def test_the_onnx_target_stops_repeating_heads_below_opset_23(changes):
    model = cached(also='float[b,1,s,"p+s"] m', scores="scores = Add(dots, m)", **changes)
    dead = DECODING[0] | {"m": np.full((2, 1, 3, 3), -np.inf)}
    result = check_optimization(model, *DECODING, dead, target="onnx")
    onnx.checker.check_model(result, full_check=True)
    assert [entry.domain for entry in result.opset_import] == [""]
    assert not {"all_k", "all_v"} & {node.input[0] for node in result.graph.node if node.op_type == "Unsqueeze"}


@pytest.mark.parametrize("attributes", ["scale=0.3", "is_causal=1", "softcap=0.7"])
def test_a_standard_attention_groups_the_heads_itself(attributes):
    attention = f"mixed = Attention<{attributes}>(qh, kh, vh, m)"
    model = cached(opset=23, also='bool[b,1,s,"p+s"] m', product="", scores="", softmax="", mix=attention)
    (unused,) = (node for node in model.graph.node if node.output == ["kt"])
    model.graph.node.remove(unused)
    assert fused(model, DECODING, target="onnx")["Expand"] == 0


def test_a_standard_attention_with_one_head_that_nothing_splits_stays():
    model = parse(
        "g (float[b,1,s,4] q, float[b,1,t,4] k, float[b,1,t,4] v) => (float[?,?,?,?] y) { y = Attention(q, k, v) }", 23
    )
    assert op_counts(check_optimization(model, *SIZES)) == {"Attention": 1}


NEAR_MISSES = {
    "weights are not summed": block(softmax="p = Softmax<axis=2>(scores)"),
    "Softmax is not over": block(12, softmax="p = Softmax(scores)"),
    "used elsewhere": block(outputs="float[?,?,?] y, float[?,?,?,?] p"),
    "used elsewhere too": block(
        outputs="float[?,?,?] y, float[?,?,?,?] z", scores="scores=Mul(dots, half) z=Neg(dots)"
    ),
    "capped": block(scores="scores = Tanh(dots)"),
    "clipped": block(scores="scores = Max(dots, zero)"),
    "weights are used": block(scores="top = ReduceMax(dots, axes) scores = Sub(dots, top)", axes=[2]),
    "changed after": block(also="float[s,t] m", softmax="raw = Softmax(scores) p = Mul(raw, m)"),
    "are changed after": block(softmax="raw = Softmax(scores) p = Sqrt(raw)"),
    "neither a scale nor a mask": block(scores="scores = Relu(dots)"),
    "are quantized": block(softmax="raw = Softmax(scores) n = QuantizeLinear(raw, half) p = DequantizeLinear(n, half)"),
    "scores or weights are quantized": block(
        softmax="n = QuantizeLinear(scores, half) w = com.microsoft.QLinearSoftmax<axis=-1, opset=13>"
        "(n, half, point, half, point) p = DequantizeLinear(w, half)",
        point=np.uint8(0),
    ),
    "rank is unknown": block(inputs="float[b,s,8] q, float[] kt, float[b,t,8] v", key=""),
    "values of its own": block(
        inputs="float[b,s,4] qh, float[b,4,t] kt, float[b,s,t,4] vh",
        **dict.fromkeys(["query", "key", "value", "merge"], ""),
        mix='y = Einsum<equation="bst,bstd->bsd">(p, vh)',
    ),
    "changed after the Softmax": block(softmax=GUARD.replace("zero", "half")),
    "weights are changed": block(also="bool on", softmax="raw = Softmax(scores) p = Dropout(raw, half, on)"),
    "not summed over the keys": block(
        inputs="float[b,s,8] q, float[b,s,8] k, float[b,s,8] v",
        mix="pt = Transpose<perm=[0,1,3,2]>(p) mixed = MatMul(pt, vh)",
    ),
    "multiplied by a tensor": masked("scores = Mul(x, m)"),
    "not filled with a constant": masked("scores = Where(c, x, m)", "bool[b,1,s,t] c, float[b,1,s,t] m"),
    "not low enough": masked("scores = Where(m, x, low)", "bool[b,1,s,t] m", low=-1e3),
    "not low enough to": masked("w = Where(c, x, low) scores = Add(w, m)", "bool[s,t] c, float[s,t] m", low=-1e9),
    "larger than the scores": masked("scores = Add(x, m)", "float[b,1,other,t] m"),
    "differ in batch": block(inputs="float[b,s,8] q, float[other,t,8] k, float[other,t,8] v"),
    "may differ in batch": block(inputs="float[b,s,8] q, float[b,t,8] k, float[other,t,8] v"),
    "only float32 and float16": block(dtype="double"),
    "narrower": block(scores="low = Cast<to=10>(dots) scores = Cast<to=1>(low)"),
    "not over the keys": block(
        inputs="float[b,2,8] q, float[b,6,8] k, float[b,3,8] v",
        scores="scores = Reshape(dots, other)",
        other=[0, 2, 4, 3],
    ),
}


@pytest.mark.parametrize("reason", NEAR_MISSES)
def test_a_near_miss_says_why(reason):
    (miss,) = misses(NEAR_MISSES[reason])
    assert reason in miss.reason


@pytest.mark.parametrize(
    "changes",
    [
        {"summed": [2]},
        {"summed": [2, 3]},
        {"ninf": 0.0},
        {"softmax": SPELLED["softmax"].replace("<perm=[1,0,2,3]>(wide)", "<perm=[1,0,3,2]>(wide)")},
        {"softmax": SPELLED["softmax"].replace("<perm=[1,0,2,3]>(wide)", "<perm=[0,1,2,3]>(wide)")},
    ],
)
def test_a_quotient_that_is_no_softmax(changes):
    assert misses(block(inputs="float[2,s,8] q, float[2,s,8] k, float[2,s,8] v", **SPELLED | changes)) == []


def test_a_near_miss_names_the_dims():
    (miss,) = misses(NEAR_MISSES["differ in batch"])
    assert str(miss.unequal[0][0]) == "b"


def test_the_onnx_target_needs_opset_23():
    (miss,) = misses(block(), "onnx")
    assert "opset 23" in miss.reason


def test_the_standard_operator_is_not_used_where_a_cache_may_be_empty():
    model = block(23, **STORED)
    result = symdims.optimize(model, target="cpu")
    assert_same_outputs(model, result, [feed(model, **sizes) for sizes in (SIZES[0], EMPTY[2])])


@pytest.mark.parametrize(
    "body",
    [
        "x = MatMul(q, w) p = Softmax(x) y = MatMul(p, w)",
        "kt = Transpose<perm=[0,2,1]>(q) x = MatMul(q, kt) y = Softmax(x)",
        "p = Softmax(q) y = MatMul(p, w)",
    ],
)
def test_another_softmax_is_no_miss(body):
    assert misses(parse(f"g (float[b,s,8] q) => (float[?,?,?] y) {{ {body} }}", w=(8, 8))) == []


@pytest.mark.parametrize("name", ["bert-int8.ts", "bert.dynamo", "gpt2.ts", "llama.dynamo", "torch_encoder.ts"])
def test_every_block_of_an_export_fuses(name):
    model = load(f"corpus/{name}")
    result = symdims.optimize(model)
    counts = op_counts(result)
    assert (counts["Softmax"], counts["Attention"] + counts["MultiHeadAttention"]) == (0, 2)
    assert_same_outputs(model, result, stored_feeds(f"corpus/{name}"), 3e-2 if "int8" in name else 1e-3)


@pytest.mark.parametrize("is_fused_already", [False, True])
def test_the_standard_operator_takes_no_cache_where_no_key_may_be_new(is_fused_already):
    standard = {"product": "", "scores": "", "softmax": "", "mix": "mixed = Attention(qh, kh, vh)"}
    inputs = "float[b,s,24] q, float[b,t,8] k, float[b,t,8] v, float[b,2,2,4] past_k, float[b,2,2,4] past_v"
    model = cached(opset=23, inputs=inputs, **(standard if is_fused_already else {}))
    assert op_counts(check_optimization(model, SIZES[0], EMPTY[2], target="onnx"))["Attention"] == 1


def test_a_head_size_that_may_be_0_is_a_miss():
    model = parse("""g (float[b,2,s,d] q, float[b,2,d,t] k, float[b,2,t,e] v) => (float[?,?,?,?] y) {
        x = MatMul(q, k) p = Softmax<axis=-1>(x) y = MatMul(p, v) }""")
    assert op_counts(check_optimization(model, SIZES[0] | {"d": 2, "e": 0}))["Softmax"] == 1
    result = check_optimization(model, SIZES[0] | {"d": 2, "e": 3}, assume=["d >= 1", "e >= 1"])
    assert op_counts(result)["Softmax"] == 0


@pytest.mark.parametrize(
    "inputs", ["float[b,s,1] q, float[b,t,4] k, float[b,t,4] v", "float[b,s,4] q, float[b,t,4] k, float[b,1,4] v"]
)
def test_an_einsum_that_broadcasts_what_it_sums_over_is_a_miss(inputs):
    model = parse(f"""g ({inputs}) => (float[?,?,?] y) {{
        x = Einsum<equation="bsd,btd->bst">(q, k) p = Softmax<axis=-1>(x)
        y = Einsum<equation="bst,btd->bsd">(p, v) }}""")
    assert [miss.reason for miss in misses(model)] == ["an Einsum may broadcast what it sums over"]


def test_scores_that_are_their_own_bias_are_a_miss():
    (miss,) = misses(cached(group=1, scores="scores = Add(dots, dots)"))
    assert "used elsewhere" in miss.reason


@pytest.mark.parametrize(("opset", "assume"), [(13, []), (18, ["s >= 1"])])
def test_grouped_heads_take_an_empty_batch_after_onnx_runtime_rewrites_their_reshapes(opset, assume):
    model = block(
        opset,
        inputs="float[b,s,16] q, float[b,t,4] k, float[b,t,4] v",
        key="k4 = Reshape(k, one) kt = Transpose<perm=[0,2,3,1]>(k4)",
        value="v4 = Reshape(v, one) vh = Transpose<perm=[0,2,1,3]>(v4)",
        heads=[0, 0, 4, 4],
        merged=[0, 0, 16],
        one=[0, 0, 1, 4],
    )
    assert op_counts(check_optimization(model, SIZES[0], EMPTY[0], assume=assume))["Softmax"] == 0


OF_DETECTIONS = """g (float[b,2,s,4] x, bool[{axis}] found) => (float[?,?,?,?] y) {{
    kept = Compress<axis={index}>(x, found)  keys = Transpose<perm=[0,1,3,2]>(kept)
    scores = MatMul(kept, keys)  weights = Softmax<axis=-1>(scores)  y = MatMul(weights, kept) }}"""


@pytest.mark.parametrize("target", ["ort", "cpu", "onnx"])
@pytest.mark.parametrize(("axis", "index"), [("b", 0), ("s", 2)])
def test_attention_among_detections_runs_without_any(axis, index, target):
    model = parse(OF_DETECTIONS.format(axis=axis, index=index))
    result = check_optimization(model, {"b": 3, "s": 3, "found": [False] * 3}, target=target)
    assert op_counts(result)["Softmax"] == 1


@pytest.mark.parametrize("empty", ["b", "s", "t"])
def test_cpu_takes_the_operator_that_accepts_an_empty_axis(empty):
    result = check_optimization(block(23), SIZES[0] | {empty: 0}, target="cpu")
    assert op_counts(result)["MultiHeadAttention"] == 1


def test_matmuls_that_replace_a_block_still_read_its_cache():
    """The number of queries depends on data, so no fused operator is used."""
    pasts = "float[b,2,p,4] past_k, float[b,2,p,4] past_v"
    inputs = f"float[b,n,24] rows, bool[n] keep, float[b,s,8] k, float[b,s,8] v, {pasts}"
    model = cached(inputs=inputs, before="q = Compress<axis=1>(rows, keep)")
    loaded = ir.from_proto(model)
    FusePass(target="cpu")(loaded)
    result = ir.to_proto(loaded)
    assert op_counts(result)["Softmax"] == 1
    assert op_counts(result)["Expand"] == 0
    inputs = feed(model, b=2, n=3, s=2, p=4) | {"keep": np.array([True, False, True])}
    assert_same_outputs(model, result, [inputs], 1e-4)

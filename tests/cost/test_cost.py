"""Multiply-adds and live bytes, against direct counts."""

import json

import numpy as np
import pytest

import symdims
from symdims._cost.units import in_bytes
from symdims._ops.registry import OPERATORS, Trait
from tests.ops.operator_cases import model_of
from tests.support import evaluate, feed, parse

ATTENTION = """g (float[b,s,8] x) => (float[b,s,8] y) {
    q = MatMul(x, w)  k = Transpose<perm=[0,2,1]>(x)  scores = MatMul(q, k)  p = Softmax(scores)  y = MatMul(p, x) }"""
WITHOUT_COST = """Det Inverse DFT STFT BeamSearch WhisperBeamSearch GreedySearch Sampling DecoderAttention GatedDeltaNet
    LongformerAttention QOrderedLongformerAttention QOrderedAttention PagedAttention SparseAttention"""
BYTE = {"s": np.array(1, np.float32), "z": np.array(0, np.uint8)}
QKV = "float[3,4,16] q, float[3,5,16] k, float[3,5,16] v"


def cost_of(text, sizes=None, **weights):
    return symdims.analyze(parse(text, **weights)).cost(sizes)


@pytest.mark.parametrize("sizes", [{"b": 1, "s": 1}, {"b": 3, "s": 2}, {"b": 2, "s": 50}, {"b": 0, "s": 4}])
def test_formulas_and_numbers_agree_with_a_count(sizes):
    model = parse(ATTENTION, w=(8, 8))
    inputs = feed(model, **sizes)
    b, s = sizes.values()
    size = dict.fromkeys("xqky", 32 * b * s) | dict.fromkeys(("scores", "p"), 4 * b * s * s)
    assert inputs["x"].nbytes == size["x"]
    peak = max(sum(size[name] for name in alive.split()) for alive in ("x q k scores", "x scores p", "x p y"))
    analysis = symdims.analyze(model)
    for cost in (analysis.cost(), analysis.cost({"b": b}), analysis.cost(sizes)):
        assert evaluate(str(cost.macs), sizes) == 64 * b * s + 16 * b * s * s
        assert evaluate(str(cost.peak_bytes), sizes) == peak
        assert (cost.weight_bytes, cost.macs_is_bound, cost.peak_is_bound, cost.uncounted) == (256, False, False, ())
    assert isinstance(cost.macs, int) and isinstance(cost.peak_bytes, int)


@pytest.mark.parametrize(
    ("inputs", "node", "expected"),
    [
        ("float[3,4,5] a, float[3,6,5] b", "y = @FusedMatMul<transB=1>(a, b)", 3 * 4 * 6 * 5),
        ("float[3,5,4] a, float[3,5,6] b", "y = @FusedMatMul<transA=1>(a, b)", 3 * 4 * 6 * 5),
        ("uint8[4,5] a, uint8[5,6] b", "y = QLinearMatMul(a, s, z, b, s, z, s, z)", 120),
        ("uint8[5,4] a, uint8[5,6] b", "y = @QGemm<transA=1>(a, s, z, b, s, z)", 120),
        ("float[4,5] a, uint8[5,6] b", "y = @DynamicQuantizeMatMul(a, b, s)", 120),
        ("uint8[2,4,5,5] x, uint8[6,2,3,3] w", "y = QLinearConv<group=2>(x, s, z, w, s, z, s, z)", 2 * 6 * 9 * 18),
        ("uint8[2,4,5,5] x, uint8[6,4,3,3] w", "y = ConvInteger(x, w)", 2 * 6 * 9 * 36),
        ("float[2,3] a, float[3,4] b, float[4,5] c", 'y = Einsum<equation="ij,jk,kl">(a, b, c)', 24 + 40),
        ("float[3,3] a, float[3,4] b", 'y = Einsum<equation="ii,ij->j">(a, b)', 12),
        ("float[2,3] a", 'y = Einsum<equation="ij->ji">(a)', 0),
        (QKV, "y = @MultiHeadAttention<num_heads=2>(q, k, v)", 2 * 3 * 4 * 5 * 16),
        ("float[3,4,2,3,8] q", "y = @MultiHeadAttention<num_heads=2>(q)", 2 * 3 * 4 * 4 * 16),
        ("float[3,4,8] x, float[8,48] w", "y = @Attention<num_heads=2>(x, w)", 12 * 8 * 48 + 2 * 12 * 4 * 16),
        (
            "float[3,1,32] q, float[3,1,8] k, float[3,1,6,8] p, int32[3] n, int32 t",
            "y, a, b = @GroupQueryAttention<num_heads=4, kv_num_heads=1>(q, k, k, p, p, n, t)",
            2 * 3 * 32 * 7,
        ),
        ("float[2,7,3] x, float[1,20,3] w, float[1,20,5] r", "y = LSTM<hidden_size=5, layout=1>(x, w, r)", 14 * 160),
        ("float[7,2] x", "y = %LinearRegressor<coefficients=[1.,2.,3.,4.], targets=2>(x)", 28),
        ("float[7,4] x, float[7,3] r, float[3,4,6] a, float[3,6,4] b", 'y = @MoE<k=2>(x, r, a, "", b)', 7 * 2 * 48),
    ],
)
def test_fused_and_quantized_operators_count_their_products(inputs, node, expected):
    cost = symdims.analyze(model_of(inputs, node, **BYTE)).cost()
    assert (cost.macs, cost.uncounted) == (expected, ())


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        ("k = Constant<value_floats=[1.,2.]>()\n y = Add(x, k)", 8),
        ("y = %LinearRegressor<coefficients=[1.,2.], intercepts=[0.]>(x)", 12),
        ('y = %LabelEncoder<keys_floats=[1.,2.], values_strings=["a","été"]>(x)', 14),
        ("y = Transpose<perm=[1,0]>(x)", 0),
    ],
)
def test_weights_in_lists_count_and_settings_do_not(node, expected):
    assert symdims.analyze(model_of("float[b,2] x", node)).cost().weight_bytes == expected


def test_only_these_operators_with_a_shape_rule_lack_a_cost():
    lacking = {
        op
        for (_, op), record in OPERATORS.items()
        if record.shape_rule and not (record.axis_map or record.macs or Trait.NO_MACS in record.traits)
    }
    assert lacking <= set(WITHOUT_COST.split())


def test_an_operator_without_a_cost_is_listed():
    cost = cost_of("g (float[b,4,4] x) => (float[b] y) { p = MatMul(x, x)  y = Det(p) }")
    assert (cost.macs, [str(node) for node in cost.uncounted]) == ("64*b", ["Det y"])


def test_a_branch_on_data_is_a_bound_and_one_on_sizes_is_exact():
    text = """g (float[b,4] x, bool c) => (float[b,4] y) {{ {}
        y = If({})<then_branch = t () => (float[b,4] u) {{ h = MatMul(x, w)  u = MatMul(h, w) }},
                   else_branch = e () => (float[b,4] v) {{ v = MatMul(x, w) }}> }}"""
    on_data = cost_of(text.format("", "c"), {"b": 2}, w=(4, 4))
    assert (on_data.macs, on_data.macs_is_bound, on_data.peak_is_bound) == (64, True, True)
    on_sizes = text.format("n = Size(x)  k = Constant<value=int64{10}>()  big = Greater(n, k)", "big")
    costs = [cost_of(on_sizes, {"b": b}, w=(4, 4)) for b in (2, 3)]
    assert [(cost.macs, cost.macs_is_bound) for cost in costs] == [(32, False), (96, False)]


@pytest.mark.parametrize(
    ("limit", "go", "expected"),
    [("n", "Identity(i)", (640, False)), ("n", "And(i, c)", (640, True)), ('""', "And(i, c)", ("64*turns_0", True))],
)
def test_a_loop_counts_its_turns(limit, go, expected):
    text = f"""g (float[4,4] x, bool c) => (float[4,4] y) {{ n = Constant<value=int64{{10}}>()
        yes = Constant<value=bool{{1}}>()
        y = Loop({limit}, yes, x)<body = b (int64 t, bool i, float[4,4] a) => (bool o, float[4,4] r) {{
            o = {go}  r = MatMul(a, x) }}> }}"""
    cost = cost_of(text)
    assert (cost.macs, cost.macs_is_bound) == expected


def test_each_call_of_a_function_costs_what_its_body_does():
    text = """g (float[b,4] x, float[c,4] z) => (float[b,4] y, float[c,4] v) { y = local.F(x, w)  v = local.F(z, w) }
        <domain: "local", opset_import: ["": 21, "local": 1]>
        F (a, m) => (r) { t = local.Twice(a, m)  d = Det(m)
            r = Scan<num_scan_inputs=1, body = e (float[4] i) => (float[4] o) { o = MatMul(i, m) }>(t) }
        <domain: "local", opset_import: ["": 21]>
        Twice (a, m) => (r) { n = Shape<end=1>(a)  k = Squeeze(n)
            r = Loop(k, "", a)<body = e (int64 t, bool i, float[?,4] h) => (bool o, float[?,4] p) {
                o = Identity(i)  p = MatMul(h, m) }> }"""
    cost = cost_of(text, {"b": 3, "c": 5}, w=(4, 4))
    assert (cost.macs, cost.macs_is_bound) == (16 * (3 * 3 + 3 + 5 * 5 + 5), False)
    assert [str(node) for node in cost.uncounted] == ["Det d"]
    wide = """g (float[b,4] x) => (float[b,4] y) { y = local.F(x, w, v) }
        <domain: "local", opset_import: ["": 21]> F (a, m, n) => (r) { h = MatMul(a, m)  r = MatMul(h, n) }"""
    cost = cost_of(wide, w=(4, 64), v=(64, 4))
    assert (cost.macs, cost.peak_bytes, cost.peak_is_bound) == ("512*b", f"{16 + 256 + 16}*b", False)


def test_a_size_that_depends_on_data_is_bounded():
    model = parse(
        "g (float[b,4] x, bool[b] c) => (float[n,4] y) { k = Compress<axis=0>(x, c)  y = MatMul(k, w) }", w=(4, 4)
    )
    cost = symdims.analyze(model).cost({"b": 5})
    assert (cost.macs, cost.macs_is_bound, cost.peak_bytes, cost.peak_is_bound) == (80, True, 245, True)


def test_dims_follow_an_assumption_and_broken_sizes_are_refused():
    model = parse(
        "g (float[seq,4] x, float[past,4] p, float[total,4] t) => (float[total,4] y) { y = MatMul(t, w) }", w=(4, 4)
    )
    analysis = symdims.analyze(model, assume=["total == past + seq"])
    assert analysis.cost({"seq": 2, "past": 3}).macs == analysis.cost({"total": 5}).macs == 80
    with pytest.raises(symdims.SymdimsError, match="these sizes break"):
        analysis.cost({"seq": 2, "past": 3, "total": 4})


def test_the_report_has_leading_terms_heavy_nodes_and_the_cache():
    text = """g (float[b,s,64] x, float[b,past,64] kept) => (float[b,s,t] y, float[b,t,64] all) {
        q = MatMul(x, w)  all = Concat<axis=1>(kept, x)  k = Transpose<perm=[0,2,1]>(all)  y = MatMul(q, k) }"""
    report = symdims.analyze(parse(text, w=(64, 64))).report
    assert set(report.cost.leading_macs.split(" + ")) == {"64 * b*past*s", "64 * b*s^2", "4.1k * b*s"}
    assert [(each.node.name, each.share) for each in report.heaviest] == [("y", 0.667), ("q", 0.333)]
    assert report.cache_bytes_per_token == "256*b"
    assert symdims.Report.from_json(report.to_json()) == report
    old = {key: value for key, value in json.loads(report.to_json()).items() if key in ("format", "nodes")}
    assert old["format"] == 1 and symdims.Report.from_json(json.dumps(old)).cost is None


def test_a_strided_convolution_leads_with_its_pixels():
    text = "g (float[b,3,h,w] x) => (float[b,8,i,j] y) { y = Conv<strides=[2,2], pads=[1,1,1,1]>(x, k) }"
    report = symdims.analyze(parse(text, k=(8, 3, 3, 3))).report
    assert (report.cost.leading_macs, report.cache_bytes_per_token) == ("54 * b*h*w", None)


def test_units():
    assert [in_bytes(n) for n in (0, 999, 999_999, 46_080, 4 << 30)] == ["0 B", "999 B", "1 MB", "46.1 kB", "4.29 GB"]

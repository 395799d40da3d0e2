"""Target `cpu` skips padding without a flag where no output changes, and gives each row's attention its own length."""

import numpy as np
import onnx_ir as ir
import pytest

import symdims
from symdims._cli import screens
from symdims._transforms.pack import attention_loop
from tests.support import assert_claims_hold, feed, parse, session

MASKS = [
    [[1, 1, 1, 0, 0], [1, 1, 1, 1, 1], [1, 0, 0, 0, 0]],
    [[0, 0, 1, 1, 1], [1, 0, 1, 0, 1], [0, 0, 0, 0, 0]],
    [[0, 1, 0, 1, 0]],
    [[1, 1]],
    [[0]],
    [[-1, 0, 0, -1, 0], [2, 1, 0, 2, 0], [0, 1, 1, 0, 0]],
]
WEIGHTS = {"wq": (8, 8), "wk": (8, 8), "wo": (8, 8), "bq": (8,), "gamma": (8,), "beta": (8,), "table": (1, 2, 9, 9)}
WEIGHTS |= {"split": [0, 0, 2, 4], "joined": [0, 0, 8], "a1": [1], "a2": [2], "a12": [1, 2], "a23": [2, 3]}
WEIGHTS |= {"origin": [0, 0], "zero": 0, "unit": 1, "one": np.float32(1), "nil": np.float32(0)}
WEIGHTS |= {"lowest": np.finfo(np.float32).min, "low": np.float32(-1e4)}

MASK = "m4 = Unsqueeze(m, a12) f = Cast<to=1>(m4) flags = Cast<to=9>(m4) size = Shape(m) len = Gather(size, unit)"
BIASES = {
    "product": "g = Sub(one, f) bias = Mul(g, lowest)",
    "condition": "bias = Where(flags, nil, lowest)",
    "weak": "g = Sub(one, f) bias = Mul(g, low)",
    "causal": """r = Range(zero, len, unit) rows = Unsqueeze(r, a1) seen = LessOrEqual(r, rows) both = And(seen, flags)
        bias = Where(both, nil, lowest)""",
    "relative": """l = Gather(size, a1) ll = Concat<axis=0>(l, l) part = Slice(table, origin, ll, a23)
        hide = Where(flags, nil, lowest) bias = Add(part, hide)""",
    "all_queries": """r = Range(zero, len, unit) rows = Unsqueeze(r, a1) seen = GreaterOrEqual(rows, zero)
        both = And(seen, flags) bias = Where(both, nil, lowest)""",
}
NORM = "n = LayerNormalization(x, gamma, beta)"
LAYER = """q0 = MatMul(n, wq) q1 = Add(q0, bq) q2 = Reshape(q1, split) q = Transpose<perm=[0,2,1,3]>(q2)
    k0 = MatMul(n, wk) k1 = Add(k0, beta) k2 = Reshape(k1, split) k = Transpose<perm=[0,2,3,1]>(k2)
    v0 = MatMul(n, wo) v1 = Add(v0, gamma) v2 = Reshape(v1, split) v = Transpose<perm=[0,2,1,3]>(v2)
    d = MatMul(q, k) e = Add(d, bias) p = Softmax<axis=3>(e) o = MatMul(p, v) o2 = Transpose<perm=[0,2,1,3]>(o)
    o3 = Reshape(o2, joined) u = MatMul(o3, wo) h = Add(u, x)"""
MEAN = "m3 = Unsqueeze(m, a2) f3 = Cast<to=1>(m3) z = Mul(h, f3) y = ReduceSum<keepdims=0>(z, a1)"


def encoder(bias, outputs="y", opset=18, norm=NORM, head=MEAN, **weights):
    text = f"g (float[b,s,8] x, int64[b,s] m) => ({outputs}) {{ {MASK} {BIASES[bias]} {norm} {LAYER} {head} }}"
    return parse(text, opset, **WEIGHTS | weights)


def optimized(model, **options):
    result = symdims.passes.OptimizePass(**{"target": "cpu"} | options)(ir.from_proto(model))
    return ir.to_proto(result.model), result.report


def is_packed(report):
    return any("pack" in change for change in report.changes)


def nodes(model, op_type):
    return [node for node in ir.from_proto(model).graph.all_nodes() if node.op_type == op_type]


def assert_same(model, result, masks=MASKS):
    feeds = [feed(model, b=len(mask), s=len(mask[0]), m=mask) for mask in masks]
    before, after = session(model), session(result, True)
    for inputs in feeds:
        for expected, actual in zip(before.run(None, inputs), after.run(None, inputs), strict=True):
            np.testing.assert_allclose(actual, expected, 1e-4, 1e-4)
    assert_claims_hold(result, feeds)
    assert symdims.optimize(result, target="cpu") == result


@pytest.mark.parametrize("bias", BIASES)
def test_each_row_attends_at_its_own_length(bias):
    model = encoder(bias)
    result, report = optimized(model)
    assert is_packed(report)
    assert len(nodes(result, "Loop")) == 1
    assert all(node.graph.name == result.graph.name for node in nodes(result, "MatMul"))
    sizes = {"b": 3, "s": 5}
    assert symdims.analyze(result).cost(sizes).macs == symdims.analyze(model).cost(sizes).macs
    assert_same(model, result)


def test_the_standard_attention_runs_by_row_too():
    model = encoder("condition", opset=23)
    result, _ = optimized(model, assume=["b >= 1", "s >= 1"])
    assert nodes(result, "Loop") and nodes(result, "Attention")
    assert_same(model, result)


def test_memory_has_a_bound_at_a_pinned_length():
    result, _ = optimized(encoder("product"))
    analysis = symdims.analyze(result, dims={"s": 5})
    assert isinstance(analysis.cost({"b": 3}).peak_bytes, int)


def test_an_empty_batch_makes_no_iteration():
    model = encoder("product")
    result, _ = optimized(model)
    (output,) = session(result, True).run(None, feed(model, b=0, s=3))
    assert output.shape == (0, 8)


@pytest.mark.parametrize(
    ("outputs", "options", "hints"),
    [("y, h", {}, ["--pack"]), ("y", {"target": "ort"}, ["--pack"]), ("y", {"skip": "padding"}, ["--pack"])],
)
def test_other_cases_need_the_flag(outputs, options, hints):
    _, report = optimized(encoder("product", outputs), **options)
    assert not is_packed(report) and not report.near_misses
    assert [hint.flag for hint in report.hints] == hints
    assert "--pack" in str(screens.summary("model", report))


def test_a_mean_without_the_mask_stays():
    _, report = optimized(encoder("product", head="y = ReduceMean(h, a1)"))
    assert not is_packed(report) and not report.hints


@pytest.mark.parametrize("changes", [{"norm": "n = Identity(x)"}, {"gamma": np.full(8, 1e3, np.float32)}])
def test_a_weak_mask_needs_scores_that_the_weights_bound(changes):
    model = encoder("weak", **changes)
    assert not is_packed(optimized(model)[1])
    assert is_packed(optimized(model, pack=True)[1])


@pytest.mark.parametrize("head", ["y = Gather<axis=1>(h, zero)", "y = Slice(h, a1, a2, a1)"])
def test_the_weights_bound_the_scores_of_a_picked_query(head):
    model = encoder("weak", head=head)
    result, report = optimized(model)
    assert is_packed(report)
    assert_same(model, result, MASKS[:4])


def test_a_tensor_that_keeps_its_name_keeps_its_elements():
    result, _ = optimized(encoder("product", head=f"c = Tanh(h) {MEAN.replace('(h,', '(c,')}"))
    names = {name for node in result.graph.node for name in node.output}
    assert "n" in names and "y" in names and not names & {"h", "c", "u"}


def test_verification_reaches_the_loop(monkeypatch):
    model = encoder("condition")
    assert symdims.verify(model, optimized(model)[0]).status == "verified"
    # With these ranks, only a row that is padded on the right gets its own results back.
    monkeypatch.setattr(attention_loop, "ranks_in_rows", ranks_of_a_prefix)
    assert not symdims.verify(model, optimized(model)[0])


def ranks_of_a_prefix(flags, ranks_in_rows=attention_loop.ranks_in_rows):
    new = attention_loop.new
    positions = ranks_in_rows(new("Or", flags, new("Not", flags)))
    return new("Min", positions, new("ReduceMax", ranks_in_rows(flags), axes=[1]))


@pytest.mark.parametrize(
    ("bias", "has_key_mask"),
    [("product", True), ("condition", True), ("all_queries", True), ("weak", False), ("relative", False)],
)
def test_a_padding_mask_becomes_the_kernels_own(bias, has_key_mask):
    model = encoder(bias, "h")
    result, _ = optimized(model)
    (attention,) = nodes(result, "MultiHeadAttention")
    assert (len(attention.inputs) == 5) == has_key_mask
    assert_same(model, result)


def test_other_targets_and_fewer_queries_keep_the_bias():
    first_token = encoder("condition", head="y = Gather<axis=1>(h, zero)")
    for result, _ in optimized(encoder("condition", "h"), target="ort"), optimized(first_token):
        (attention,) = nodes(result, "MultiHeadAttention")
        assert attention.inputs[4] is None
    assert_same(first_token, result)


@pytest.mark.parametrize("bias", ["product", "condition"])
def test_a_model_with_the_kernels_mask_can_be_packed_later(bias):
    model = encoder(bias)
    result, report = optimized(optimized(model, skip="padding")[0])
    assert is_packed(report) and nodes(result, "Loop")
    assert_same(model, result)

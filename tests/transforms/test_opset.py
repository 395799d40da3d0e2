"""Conversion to an older opset, and old Clip and Pad in a newer one. ONNX Runtime runs both sides."""

import numpy as np
import onnx
import pytest

import symdims
from tests.support import assert_same_outputs, feed, load, op_counts, parse, session, stored_feeds

LOWEST = np.finfo(np.float32).min
CONSTANTS = """<int64[1] one = {1}, int64[1] last = {-1}, int64[0] none = {}, int64[2] pair = {1, 2}, int64 k = {1},
    int64 three = {3}, float[1] twice = {2}, int64[1] seven = {7}, float half = {0.5}>"""


def converted(model, opset, feeds, tolerance=1e-4, **options):
    """The result must be valid at `opset`, give the same outputs, and need no second run."""
    options = {"target": "onnx", "opset": opset} | options
    result = symdims.optimize(model, **options)
    assert result.opset_import[0].version == opset
    onnx.checker.check_model(result, full_check=True)
    assert_same_outputs(model, result, feeds, tolerance)
    assert symdims.optimize(result, **options) == result
    return result


def graph(body, opset, inputs="float[n,4,h,5] x", outputs="float[?,?,?,?] y", **weights):
    """Skip the test if the installed ONNX Runtime cannot run this opset."""
    try:
        session(parse("g (float x) => (float y) { y = Neg(x) }", opset))
    except Exception:
        pytest.skip(f"ONNX Runtime lacks opset {opset}")
    return parse(f"g ({inputs}) => ({outputs}) {CONSTANTS} {{ {body} }}", opset, **weights)


def on_integers(node, dtype="INT32"):
    to = getattr(onnx.TensorProto, dtype)
    return f"i = Cast<to={to}>(x) t = Transpose<perm=[0,1,2,3]>(x) e = Neg(t) j = Cast<to={to}>(e) r = {node} " + (
        "y = Cast<to=1>(r)"
    )


@pytest.mark.parametrize(
    ("body", "old", "new"),
    [
        ("y = Gelu(x)", 20, 11),
        ("y = Gelu(x)", 20, 9),
        ('y = Gelu<approximate="tanh">(x)', 20, 17),
        ("y = HardSwish(x)", 21, 13),
        ("y = Mish(x)", 18, 11),
        ("y = Celu<alpha=2.0>(x)", 17, 11),
        ("y = Swish(x)", 24, 13),
        ("y = LayerNormalization(x, w5, w5)", 17, 13),
        ("a, m, d = LayerNormalization<axis=3, epsilon=0.1>(x, w5) b = Add(a, m) y = Mul(b, d)", 20, 11),
        ("y = RMSNormalization<axis=2>(x, w5)", 23, 18),
        ("y = GroupNormalization<num_groups=2>(x, w4, w4)", 21, 18),
        ("y = GroupNormalization<num_groups=4>(x, w4, w4)", 21, 11),
        ("y = Trilu(x, k)", 14, 11),
        ("y = Trilu<upper=0>(x)", 20, 13),
        ("c = GreaterOrEqual(x, half) t = Trilu(c) y = CastLike(t, x)", 21, 11),
        ("y = Softmax(x)", 13, 12),
        ("y = LogSoftmax<axis=-3>(x)", 13, 11),
        ("y = ReduceMean(x, last)", 18, 17),
        ("y = ReduceSum(x, none)", 13, 11),
        ("y = ReduceSum<noop_with_empty_axes=1>(x, none)", 13, 11),
        ("a, y = Split<axis=1, num_outputs=2>(x)", 18, 11),
        ("a, y = Split<axis=3, num_outputs=2>(x)", 18, 13),
        ("a, b = Split<axis=2, num_outputs=2>(x) y = Concat<axis=2>(b, a)", 18, 13),
        ("a, b = Split<axis=2, num_outputs=2>(x) y = Concat<axis=2>(b, a)", 18, 11),
        ("s = Shape<start=-3, end=3>(x) p = ReduceProd(s) f = Cast<to=1>(p) y = Mul(x, f)", 15, 13),
        ("y = Pad(x, pair, half, last)", 18, 11),
        ("y = Resize<axes=[2]>(x, , twice)", 18, 11),
        ('y = Resize<axes=[3], mode="linear">(x, , , seven)', 19, 13),
        ("y = Pow(x, three)", 15, 11),
        ("y = AveragePool<kernel_shape=[2,2], dilations=[1,1]>(x)", 19, 11),
        ('y = AveragePool<kernel_shape=[2,2], strides=[2,3], auto_pad="SAME_UPPER">(x)', 19, 11),
        ('y = Einsum<equation="abcd,aecd->ebca">(x, x)', 12, 11),
        ('y = Einsum<equation="...cd,...ed">(x, x)', 20, 11),
        ('y = Einsum<equation="abcd,efgd->afcb">(x, x)', 20, 11),
        ('y = Einsum<equation="a...d,e->...ae">(x, w4)', 20, 11),
        ('y = Einsum<equation="dcab">(x)', 13, 11),
        (on_integers("Min(i, j)", "INT8"), 13, 11),
        (on_integers("Max(i, j)", "INT64"), 13, 11),
        (on_integers("Clip(i, k, three)", "INT64"), 13, 11),
        (on_integers("Relu(i)"), 14, 11),
        (on_integers("Mul(i, j)", "INT8"), 14, 13),
        (on_integers("Pad(i, pair, , last)", "BOOL"), 18, 11),
    ],
)
def test_an_older_opset_computes_the_same(body, old, new):
    model = graph(body, old, w4=(4,), w5=(5,))
    feeds = [feed(model, n=2, h=3), feed(model, n=1, h=4)]
    try:
        session(model)
    except Exception as error:
        assert "Could not find an implementation" in str(error)
        pytest.skip("this ONNX Runtime cannot run the original")
    converted(model, new, feeds)


def test_a_norm_keeps_its_digits_where_the_mean_is_large():
    model = graph("y = LayerNormalization(x, w)", 17, w=(5,))
    x = feed(model, n=2, h=3)["x"]
    # A shift changes nothing, but the kernel of ONNX Runtime 1.20 loses digits on it.
    (expected,) = session(model).run(None, {"x": x})
    (found,) = session(symdims.optimize(model, target="onnx", opset=13)).run(None, {"x": x + np.float32(300)})
    np.testing.assert_allclose(found, expected, atol=1e-3)


@pytest.mark.parametrize("allow_empty", [False, True])
def test_a_zero_in_a_target_stays_a_zero(allow_empty):
    text = "s = Shape(x) t = Gather(s, order) y = Reshape<allowzero=1>(x, t)"
    model = graph(text, 14, order=np.int64([2, 1, 0, 3]))
    sizes = [(2, 3), (0, 3), (2, 0)] if allow_empty else [(2, 3)]
    result = converted(model, 13, [feed(model, n=n, h=h) for n, h in sizes], allow_empty=allow_empty)
    assert ("Expand" in op_counts(result)) == allow_empty
    assert bool(symdims.analyze(result, allow_empty=True).violations({"n": 0, "h": 3})) != allow_empty


def test_a_target_that_is_an_input_may_hold_a_zero():
    model = graph("y = Reshape<allowzero=1>(x, t)", 14, "float[n,h] x, int64[3] t", "float[?,?,?] y")
    cases = [(2, 3, [3, -1, 1]), (0, 3, [3, 0, 2]), (2, 0, [0, 5, 0])]
    converted(model, 11, [feed(model, n=n, h=h, t=np.int64(t)) for n, h, t in cases], allow_empty=True)


@pytest.mark.parametrize("attributes", ["align_corners=0", "align_corners=1", 'padding_mode="border"'])
def test_grid_sample_becomes_gathers(attributes):
    model = graph(f"y = GridSample<{attributes}>(x, g)", 20, "float[n,2,h,5] x, float[n,3,w,2] g")
    converted(model, 11, [feed(model, n=2, h=4, w=6), feed(model, n=1, h=1, w=2)])


def test_the_batch_axes_of_gather_nd_become_indices():
    model = graph("y = GatherND<batch_dims=2>(x, i)", 13, "float[n,4,h,5] x, int64[n,4,3,1] i")
    converted(model, 11, [feed(model, n=2, h=3)])


@pytest.mark.parametrize("attributes", ["is_causal=0", "is_causal=1", "scale=0.3, softcap=2.0"])
@pytest.mark.parametrize("fill", [LOWEST, -np.inf, -1e4, False])
def test_attention_treats_masked_rows_as_the_runtime_does(attributes, fill):
    past = "float[n,2,p,4] pk, float[n,2,p,6] pv"
    inputs = f"float[n,s,16] q, float[n,s,8] c, float[n,s,12] v, {'float' if fill else 'bool'}[n,1,s,t] m, {past}"
    node = f"y, nk, nv = Attention<q_num_heads=4, kv_num_heads=2, {attributes}>(q, c, v, m, pk, pv)"
    model = graph(node, 23, inputs, "float[?,?,?] y, float[?,?,?,?] nk, float[?,?,?,?] nv")
    feeds = []
    for p in (0, 2):
        visible = np.ones((2, 1, 3, 3 + p), bool)
        visible[0, :, :, : p + 1] = visible[1, :, 1] = False
        mask = np.where(visible, 0, fill).astype(np.float32) if fill else visible
        feeds.append(feed(model, n=2, s=3, p=p, t=3 + p, m=mask))
    converted(model, 11, feeds, tolerance=2e-3 if fill == -1e4 else 1e-4)


@pytest.mark.parametrize("attributes", ["interleaved=0", "interleaved=1", "interleaved=1, rotary_embedding_dim=4"])
@pytest.mark.parametrize(("dims", "result"), [("n,s,16", "?,?,?"), ("n,2,s,8", "?,?,?,?")])
def test_rotary_embedding(attributes, dims, result):
    table = (2, 2 if "dim" in attributes else 4)
    node = f"t = Tanh(c) y = RotaryEmbedding<num_heads=2, {attributes}>(x, c, t, p)"
    model = graph(node, 23, f"float[{dims}] x, int64[n,s] p", f"float[{result}] y", c=table)
    converted(model, 13, [feed(model, n=3, s=2)])


def test_attention_keeps_the_masked_rows_of_opset_25():
    model = graph(
        "y = Attention(x, x, x, m)", 25, "float[n,4,3,5] x", m=np.float32([[0, 0, LOWEST], [LOWEST] * 3, [0] * 3])
    )
    options = {"target": "onnx", "opset": 23}
    assert_same_outputs(model, symdims.optimize(model, **options), [feed(model, n=2)])


@pytest.mark.parametrize("attributes", ["is_causal=0", "is_causal=1, scale=0.3"])
def test_attention_in_float64_keeps_its_scale_and_its_masked_rows(attributes):
    lowest = np.finfo(float).min
    mask = np.array([[0, 0, lowest], [lowest] * 3, [0] * 3])
    model = graph(f"y = Attention<{attributes}>(x, x, x, m)", 23, "double[n,4,3,5] x", "double[?,?,?,?] y", m=mask)
    assert_same_outputs(model, symdims.optimize(model, target="onnx", opset=14), [feed(model, n=2)], 1e-13)


def test_a_causal_attention_with_a_cache_needs_a_new_key_for_each_query():
    inputs = "float[n,2,s,4] q, float[n,2,t,4] c, float[n,2,p,4] past"
    model = graph("y, nk, nv = Attention<is_causal=1>(q, c, c, , past, past)", 23, inputs)
    with pytest.raises(symdims.SymdimsError, match="not proved equally many"):
        symdims.optimize(model, target="onnx", opset=14)
    converted(model, 14, [feed(model, n=2, s=s, t=s, p=2) for s in (1, 3)], assume=["s == t"])


@pytest.mark.parametrize("node", ["Hardmax(x)", "Hardmax<axis=-2>(x)", "Hardmax<axis=3>(x)"])
@pytest.mark.parametrize("opset", [13, 18])
def test_an_old_hardmax_keeps_its_axes(node, opset):
    model = graph(f"y = {node}", 11)
    converted(model, opset, [feed(model, n=2, h=3), feed(model, n=0, h=3)])


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax", "Hardmax"])
@pytest.mark.parametrize("opset", [13, 14])
def test_an_old_softmax_keeps_an_empty_inner_axis(op, opset):
    model = graph(f"y = {op}<axis=2>(x)", 11, "float[n,4,h,w] x")
    sizes = [(2, 3, 5), (2, 0, 5), (2, 3, 0), (0, 3, 5)]
    converted(model, opset, [feed(model, n=n, h=h, w=w) for n, h, w in sizes])


def test_scales_that_are_no_list_are_refused():
    model = graph("y = Resize<axes=[2,3]>(x, , scales)", 18, scales=np.float32([[2, 3]]))
    with pytest.raises(symdims.SymdimsError, match="no list"):
        symdims.optimize(model, target="onnx", opset=14)


def test_branches_get_the_older_forms_too():
    body = """y = If(c) <then_branch = a () => (float[?,?,?,?] t) { t = Gelu(x) },
        else_branch = b () => (float[?,?,?,?] u) { m = ReduceMax(x, one) u = Softmax<axis=2>(m) }>"""
    model = graph(body, 20, "float[n,4,h,5] x, bool c")
    converted(model, 11, [feed(model, n=2, h=3, c=c) for c in (True, False)])


def test_an_export_is_fused_again_for_its_new_opset():
    model = load("corpus/bert.ts")
    result = converted(model, 11, stored_feeds("corpus/bert.ts"))
    assert result.ir_version == 6
    older, own = op_counts(symdims.optimize(model, opset=13)), op_counts(symdims.optimize(model))
    for op in ("MultiHeadAttention", "SkipLayerNormalization"):
        assert older[op] == own[op] > 0


@pytest.mark.parametrize(
    ("body", "old", "new", "cause"),
    [
        ('y = Pad<mode="wrap">(x, pair, , last)', 19, 18, "its mode 'wrap' needs opset 19"),
        ('y = Resize<antialias=1, axes=[2], mode="linear">(x, , twice)', 18, 13, "no attribute 'antialias'"),
        ("y = AveragePool<kernel_shape=[2,2], dilations=[1,2]>(x)", 19, 18, "no attribute 'dilations'"),
        ('y = AveragePool<kernel_shape=[2,2], strides=[3,3], auto_pad="SAME_UPPER">(x)', 19, 18, "may be negative"),
        ("y = ReduceMax(x, a)", 18, 13, "only known at run time"),
        ('y = Einsum<equation="abcd,abcd,abcd->abcd">(x, x, x)', 13, 11, "one or two operands"),
        ("i = Cast<to=7>(x) p = Pow(i, a) y = Cast<to=1>(p)", 13, 11, r"does not work on tensor\(int64\)"),
        ("g = Gelu(x) y = Floor(g)", 20, 17, "rounded or compared"),
        ("y = CumSum(x, k)", 14, 10, "that opset has no CumSum"),
        ("f = Cast<to=10>(x) g = com.microsoft.Gelu(f) y = Cast<to=1>(g)", 13, 8, "needs opset"),
    ],
)
def test_a_refusal_names_the_node_and_the_cause(body, old, new, cause):
    with pytest.raises(symdims.SymdimsError, match=rf"cannot convert \S+ \w+ to opset {new}: .*{cause}"):
        symdims.optimize(graph(body, old, "float[n,4,h,5] x, int64[1] a"), target="onnx", opset=new)


@pytest.mark.parametrize(
    ("node", "dtype"),
    [
        ("Clip<min=-0.1, max=0.7>(x)", "float16"),
        ("Clip<max=1e9>(x)", "float16"),
        ("Pad<pads=[1,2], value=1.1>(x)", "float16"),
        ('Pad<pads=[1,2], mode="edge">(x)', "float16"),
    ],
)
@pytest.mark.parametrize("opset", [11, 18])
def test_old_clip_and_pad_keep_their_type(node, dtype, opset):
    model = parse(f"g ({dtype}[n] x) => ({dtype}[?] y) {{ y = {node} }}", 10)
    converted(model, opset, [feed(model, n=9), {"x": np.float16([-np.inf, np.inf])}])


def test_an_old_pad_of_float64_keeps_its_type():
    model = parse("g (double[n] x) => (double[?] y) { y = Pad<pads=[1,0], value=1.5>(x) }", 10)
    (padded,) = session(symdims.optimize(model, opset=13)).run(None, {"x": np.float64([2])})
    assert (padded.dtype, padded.tolist()) == (np.float64, [1.5, 2])

"""Signal models give the same outputs piece by piece, at both ends too, and their near misses are refused."""

import numpy as np
import pytest

import symdims
from symdims._algebra.expr import maximum, minimum, substitute, symbol
from symdims._transforms.stream.trends import largest, plain_count
from tests.support import NEWEST_OPSET, feed, load, op_counts, parse, stored_feeds
from tests.transforms.stream.random_signals import BLOCKS, LEAKS, Chain, draw, judge
from tests.transforms.stream.support import check_stream, interface, refusal


def signal(body, **weights):
    return parse(f"g (float[batch,4,seq] x) => (float[?,?,?] y) {{ {body} }}", 18, **weights)


@pytest.mark.parametrize(("name", "axis"), [("wavenet.dynamo", 2), ("denoiser_gru.ts", 1)])
def test_causal_exports(name, axis):
    _, step = check_stream(load(f"causal/{name}"), stored_feeds(f"causal/{name}")[0], axis=axis, target="cpu")
    assert "last" not in interface(step)
    states = [dims for name, dims in interface(step).items() if name.startswith("past.")]
    assert states and all(isinstance(dim, int) or dim == "batch" for dims in states for dim in dims)


def test_a_squeeze_and_excitation_is_named():
    assert "ReduceMean '/model/ReduceMean'" in refusal(load("causal/not_squeeze.ts"))


@pytest.mark.parametrize("block", sorted(set(BLOCKS)))
def test_each_block_behind_a_delay(block):
    """The first Conv looks ahead, so the block also gets empty pieces."""
    chain = Chain(block)
    delayed = chain.node("Conv", "x", (4, 4, 3), pads=[1, 1])
    assert judge(chain.model(getattr(chain, block)(delayed))) == "right"


@pytest.mark.parametrize("leak", LEAKS)
def test_each_leak_is_refused(leak):
    chain = Chain(leak)
    refusal(chain.model(LEAKS[leak](chain, chain.same_conv("x"))))


@pytest.mark.parametrize("seed", range(1, 5))
def test_generated_chains_are_right_or_refused(seed):
    model, names = draw(seed)
    outcome = judge(model)
    assert outcome == "right" or not LEAKS.keys().isdisjoint(names)


def test_a_causal_convolution_keeps_only_its_last_inputs():
    body = "p = Pad(x, pads) y = Conv<dilations=[3]>(p, w)"
    model = signal(body, pads=[0, 0, 6, 0, 0, 0], w=(4, 4, 3))
    _, step = check_stream(model, feed(model, batch=2, seq=11), axis=2)
    assert interface(step) == {"x": ("batch", 4, "seq"), "past.window.0": ("batch", 4, 6)}
    assert "Pad" not in op_counts(step)


def test_a_recurrence_whose_batch_has_two_parts():
    body = """t = Transpose<perm=[2,0,1]>(x) rows = Reshape(t, flat) all, y = GRU<hidden_size=3>(rows, w, r)"""
    model = signal(body, flat=[0, -1, 1], w=(1, 9, 1), r=(1, 9, 3))
    _, step = check_stream(model, feed(model, batch=2, seq=7), axis=None)
    assert interface(step)["past.hidden.0"] == (1, "batch", 4, 3)


def test_the_last_position_behind_a_stride():
    model = signal("c = Conv<strides=[2]>(x, w) y = Gather<axis=2>(c, last)", w=(4, 4, 3), last=[-1])
    check_stream(model, feed(model, batch=1, seq=10), feed(model, batch=1, seq=11), axis=None)


def test_a_multiple_is_a_constraint_on_the_total_only():
    body = "t = Transpose<perm=[0,2,1]>(x) y = Reshape(t, pairs)"
    model = signal(body, pairs=[0, -1, 8])
    once, step = check_stream(model, feed(model, batch=2, seq=10))
    assert symdims.verify(model, (once, step))


FRAMES_AS_ROWS = """t = Transpose<perm=[2,0,1]>(d) rows = Reshape(t, flat) bins = Transpose<perm=[1,0,2]>(rows)
    count = Shape<end=1>(rows) size = Concat<axis=0>(two, count, one) zeros = ConstantOfShape(size)
    both = GRU<hidden_size=1, direction="bidirectional">(bins, gates, gates, "", "", zeros)
    sum = ReduceSum<keepdims=0>(both, inner) batch = Shape<end=1>(x) back = Concat<axis=0>(four, any, batch)
    split = Reshape(sum, back) y = Transpose<perm=[2,0,1]>(split)"""
OTHER_FORMS = {
    "a prefix that is longer than the delay": "c = Conv<pads=[9,0]>(d, w) y = Conv(c, w)",
    "a U-Net": """p = MaxPool<kernel_shape=[2], strides=[2]>(d) u = Resize(p, "", double) y = Concat<axis=1>(d, u)""",
    "time as a height": """i = Unsqueeze(d, one) t = Transpose<perm=[0,1,3,2]>(i) p = Pad<mode="edge">(t, frame)
        c = Conv<pads=[1,1,0,1], strides=[1,2]>(p, square) a = AveragePool<kernel_shape=[2,2], pads=[1,1,0,0]>(c)
        u = ConvTranspose<strides=[2,2]>(a, square) s = Squeeze(u, one) y = Transpose<perm=[0,2,1]>(s)""",
    "cubic": """i = Unsqueeze(d, one) u = Resize<mode="cubic">(i, "", triple) y = Squeeze(u, one)""",
    "more channels by sizes": """s = Shape(d) m = Mul(s, wider) y = Resize(d, "", "", m)""",
    "an STFT": """m = ReduceMean<keepdims=0>(d, one) f = STFT(m, hop, taper) p = ReduceL2<keepdims=0>(f, any)
        y = Transpose<perm=[0,2,1]>(p)""",
    "kernels that need rows": """v, i = TopK<axis=1>(d, two) y = Einsum<equation="bct,bdt->bct">(d, v)""",
    "frames as the rows of a recurrence": FRAMES_AS_ROWS,
}
FORM_CONSTANTS = {
    **{"w": (4, 4, 3), "delay": (4, 4, 5), "square": (1, 1, 2, 3), "gates": (2, 3, 1), "taper": (4,)},
    **{"one": [1], "two": [2], "four": [4], "any": [-1], "inner": [1, 3], "flat": [-1, 4, 1], "hop": np.int64(3)},
    **{"frame": [0, 0, 1, 1, 0, 0, 2, 0], "wider": [1, 2, 1]},
    **{"double": np.float32([1, 1, 2]), "triple": np.float32([1, 1, 1, 3])},
}


@pytest.mark.parametrize("form", OTHER_FORMS)
def test_other_forms_behind_a_delay(form):
    model = signal(f"d = Conv<pads=[1,3]>(x, delay) {OTHER_FORMS[form]}", **FORM_CONSTANTS)
    assert judge(model) == "right"


EINSUM_ATTENTION = """shape = Shape(x) n = Gather(shape, two) both = Concat<axis=0>(n, n) full = Expand(fill, both)
    bias = Trilu(full, above) h = Reshape(t, heads) scores = Einsum<equation="bqhd,bkhd->bhqk">(h, h)
    masked = Add(scores, bias) weights = Softmax(masked) mixed = Einsum<equation="bhqk,bkhd->bqhd">(weights, h)
    o = Reshape(mixed, joined)"""


@pytest.mark.parametrize(
    "body",
    [
        "o = MaxPool<kernel_shape=[2]>(t)",
        "o = AveragePool<kernel_shape=[2]>(t)",
        "o = GlobalMaxPool(t)",
        "v = MatMul(t, taper) o = Unsqueeze(v, two)",
        "h = Reshape(t, heads) m = MatMul(matrix, h) o = Reshape(m, joined)",
        pytest.param(EINSUM_ATTENTION, id="Einsum"),
    ],
)
def test_kernels_that_cannot_take_an_empty_piece(body):
    constants = {"heads": [0, 0, 2, 2], "joined": [0, 0, 4], "matrix": (2, 2)}
    constants |= {"fill": np.float32(-1e9), "above": np.int64(1)}
    text = f"d = Conv<pads=[1,3]>(x, delay) t = Transpose<perm=[0,2,1]>(d) {body} y = Identity(o)"
    model = signal(text, **FORM_CONSTANTS, **constants)
    check_stream(model, feed(model, batch=2, seq=7))


@pytest.mark.skipif(NEWEST_OPSET < 23, reason="the runtime has no Attention")
def test_the_attention_operator_behind_a_delay():
    text = """g (float[batch,4,seq] x) => (float[?,?,?] y) { d = Conv<pads=[1,3]>(x, w) t = Transpose<perm=[0,2,1]>(d)
        a = Attention<is_causal=1, q_num_heads=1, kv_num_heads=1>(t, t, t) y = Transpose<perm=[0,2,1]>(a) }"""
    assert judge(parse(text, 23, w=(4, 4, 5))) == "right"


def test_an_inspection_gives_the_look_ahead():
    model = signal("a = Conv<pads=[1,1]>(x, w) y = Conv<pads=[2,2], dilations=[2]>(a, w)", w=(4, 4, 3))
    (streamable,) = symdims.analyze(model).report.streamable
    assert (streamable.dim, streamable.look_ahead) == ("seq", 3)


@pytest.mark.parametrize("seed", range(8))
def test_trends_agree_with_counting(seed):
    rng = np.random.default_rng(seed)
    n = formula = symbol("n")
    for _ in range(3):
        times, shift, stride, wait = map(int, rng.integers(1, 5, 4))
        formula = maximum(minimum(times * formula - shift, 9 * (formula - wait)) // stride, 0)
    plain = plain_count(formula, n)
    values, counts = (np.array([substitute(each, {"n": at}) for at in range(1, 200)]) for each in (formula, plain))
    assert (counts <= values).all() and (np.diff(counts) >= 0).all() and counts[-1] == values[-1]
    assert largest(formula - plain, n) == (values - counts).max()
    assert largest(formula, n) is None


def test_inputs_that_leave_one_position_inside_verify_nothing():
    body = "down = Conv<strides=[8]>(x, w)  axis = Constant<value_int=2>()  y = CumSum(down, axis)"
    model = signal(body, w=(4, 4, 8))
    streamed = symdims.stream(model, "seq")
    result = symdims.verify(model, streamed, feed(model, batch=2, seq=8))
    assert result.status == "not verified" and "too small" in result.message
    assert symdims.verify(model, streamed, feed(model, batch=2, seq=40))

"""Sizes and values are chosen by what happens inside the model, and what was not exercised is named."""

import numpy as np
import onnx
import pytest

import symdims
from symdims import verify
from symdims._algebra.parser import parse_conditions
from symdims._graph.validation import from_proto
from symdims._inference.result import Inference
from symdims._sizes.search import SizeSearch, typical_sizes
from symdims._sizes.solver import Solver
from symdims._verify.inputs import budget
from symdims._verify.inputs.values import PADDED
from tests.support import TESTDATA, parse
from tests.verify.support import assert_mismatch

SHRINKING = """g (float[p,1,q] x) => (float[?,?,?] y) {{
    f = Conv<strides=[{stride}]>(x, w) t = Transpose<perm=[0,2,1]>(f) s = MatMul(t, f)
    a = Softmax<axis={axis}>(s) y = MatMul(a, t) }}"""


def shrinking(axis=2, stride=320):
    weight = np.random.default_rng(0).normal(0, 0.04, (4, 1, 400)).astype(np.float32)
    return parse(SHRINKING.format(axis=axis, stride=stride), w=weight)


def thorough(model):
    search = SizeSearch(Inference(from_proto(model)), [])
    return search.thorough(next(search.candidates(PADDED.wishes)), [], lambda _: True).sizes


@pytest.fixture
def no_time(monkeypatch):
    monkeypatch.setattr(budget.Budget, "granted", lambda *_: None)


def test_a_step_model_is_run_on_late_positions(no_time):
    model = onnx.load(TESTDATA / "causal/whisper.dynamo.onnx")
    streamed = symdims.stream(model, "seq")
    (table,) = [each for each in model.graph.initializer if each.dims == [64, 32]]
    positions = onnx.numpy_helper.to_array(table).copy()
    positions[30:] *= -1
    table.CopyFrom(onnx.numpy_helper.from_array(positions, table.name))
    assert_mismatch(verify(model, streamed), "in pieces that end at")


def test_attention_behind_a_long_stride_has_several_keys(no_time):
    assert_mismatch(verify(shrinking(), shrinking(axis=1)), "differs")
    result = verify(shrinking(), shrinking())
    assert result and result.sizes[0]["q"] >= 400 + 2 * 320


@pytest.mark.parametrize(
    "body",
    [
        "y = Conv<dilations=[200], pads=[400,0]>(x, w)",
        "p = Pad(x, pads) y = Conv<dilations=[200]>(p, w)",
        "p = Concat<axis=2>(zeros, x) y = Conv<dilations=[200]>(p, w)",
    ],
)
def test_the_outermost_tap_reads_data(no_time, body):
    def model(*taps):
        weights = {"pads": [0, 0, 400, 0, 0, 0], "zeros": np.zeros((1, 1, 400), np.float32)}
        return parse(f"g (float[1,1,a] x) => (float[?,?,?] y) {{ {body} }}", w=np.float32([[taps]]), **weights)

    assert_mismatch(verify(model(1, 2, 3), model(0, 2, 3)), "differs")


def test_different_inner_lengths_differ():
    text = "g (float[a,1,b,c] x) => (float[?,?,?,?] y) { p = Conv<strides=[64,64]>(x, w) y = Softmax(p) }"
    sizes = thorough(parse(text, w=(4, 1, 64, 64)))
    inner = [sizes["a"], 4, sizes["b"] // 64, sizes["c"] // 64]
    assert min(inner) >= 2 and len(set(inner)) == 4


def test_a_mask_with_names_of_its_own_does_not_merely_broadcast():
    sizes = thorough(parse("g (float[a,b] x, float[c,d] mask) => (float[?,?] y) { y = Mul(x, mask) }"))
    assert sizes["a"] == sizes["c"] > 1 and sizes["b"] == sizes["d"] > 1


def test_a_rewritten_node_that_stays_trivial_is_named():
    result = verify(shrinking(2), shrinking(1), {"x": np.ones((2, 1, 500), np.float32)})
    assert result.status == "not verified" and "Softmax 'a'" in result.message


def test_a_node_that_memory_keeps_trivial_is_named():
    def model(axis):
        text = f"""g (float[1,1,q] x) => (float[?,?,?] y, float z) {{
            f = MaxPool<kernel_shape=[1], strides=[50000]>(x) y = Softmax<axis={axis}>(f)
            t = Transpose<perm=[0,2,1]>(x) square = MatMul(t, x) z = ReduceMax<keepdims=0>(square) }}"""
        return parse(text)

    result = verify(model(2), model(1))
    assert result.status == "not verified" and "Softmax 'y'" in result.message
    assert verify(model(2), model(2))


@pytest.mark.parametrize("options", [{"dims": {"q": 500}}, {"assume": ["q <= 700"]}])
def test_a_length_that_is_forced_to_1_is_no_gap(options):
    assert verify(shrinking(2), symdims.optimize(shrinking(1), **options))


@pytest.mark.parametrize(
    ("declared", "found"),
    [
        ("float[50] s", "p = Sigmoid(s) found = Greater(p, least)"),
        ("float[50] s", "p = Mul(s, least) q = Tanh(p) found = Less(q, least)"),
        ("bool[50] s", "found = Identity(s)"),
        ("int64[50] mask", "found = Cast<to=9>(mask)"),
    ],
)
def test_a_count_is_also_0(declared, found):
    def model(target):
        text = f"""g (float[50,4] x, {declared}) => (float[?,?] y) {{
            {found} kept = Compress<axis=0>(x, found) y = Reshape(kept, target) }}"""
        return parse(text, least=np.float32(0.25), target=target)

    assert_mismatch(verify(model([-1, 4]), model([0, -1])), "fails")


def test_a_count_that_is_summed_behind_a_layer_is_also_0():
    def model(target):
        text = """g (float[50,4] x) => (float[?,?] y) {
            s = MatMul(x, w) p = Sigmoid(s) found = Greater(p, least) ones = Cast<to=7>(found)
            count = ReduceSum(ones) kept = Slice(x, start, count) y = Reshape(kept, target) }"""
        return parse(text, w=np.float32([1, 2, -1, 1]), least=np.float32(0.25), start=[0], target=target)

    assert_mismatch(verify(model([-1, 4]), model([0, -1])), "fails", "low values")


def test_a_count_is_also_large():
    def model(op):
        text = f"""g (float[50,4] x, float[50] s) => (float[?,?] y, float[50] p) {{
            p = Sigmoid(s) found = Greater(p, least) kept = Compress<axis=0>(x, found) y = {op}(kept) }}"""
        return parse(text, least=np.float32(0.9999999))

    assert_mismatch(verify(model("Neg"), model("Abs")), "differs")


@pytest.mark.parametrize("text", ["t >= 20001 or n == 0", "t//320 >= 63 or n == 0", "t == 20160 or n == 0"])
def test_sizes_under_an_alternative_are_small_and_not_empty(text):
    conditions = parse_conditions(text) + parse_conditions("t <= 1000000000000")
    sizes = Solver(["t", "n"], conditions).solve({"t": 5, "n": 2})
    assert 20001 <= sizes["t"] <= 20160 and sizes["n"] == 2
    model = parse("g (float[n,t] x) => (float[?,?] y) { y = Softmax(x) }")
    result = verify(model, symdims.optimize(model, assume=[text]))
    assert result and result.sizes[0]["n"] > 1 and 20001 <= result.sizes[0]["t"] < 21000


@pytest.mark.parametrize(
    ("model", "sizes"),
    [
        (shrinking(), {"p": 1, "q": 16000}),
        (shrinking(stride=20000), {"p": 1, "q": 40400}),
        (
            parse(
                "g (float[a,b,8] x) => (float[?,1,?,4] y) { y = RNN<hidden_size=4>(x, w, r) }", w=(1, 4, 8), r=(1, 4, 4)
            ),
            {"a": 128, "b": 1},
        ),
    ],
)
def test_typical_sizes(model, sizes):
    assert typical_sizes(Inference(from_proto(model))) == sizes

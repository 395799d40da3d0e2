"""A selection moves up, and a repeat down, as far as that saves work."""

import numpy as np
import pytest

import symdims
from tests.support import check_optimization, computed_tensors, feed, op_counts, parse, session

SIZES = ({"b": 2, "s": 5}, {"b": 1, "s": 1}, {"b": 0, "s": 3}, {"b": 3, "s": 2})
WEIGHTS = {"w": (16, 16), "c": (16,), "zero": 0, "one": [1], "first": [0], "last": [-1], "end": [2**62], "three": 3}
LAYER = "p = MatMul(x, w) q = Add(p, x) h = LayerNormalization(q, c, c)"


def products(text, sizes=SIZES, inputs="float[b,s,16] x", outputs="y", opset=21, **options):
    """The shapes of the MatMuls' results in the optimized model, on the first of `sizes`."""
    model = parse(f"g ({inputs}) => ({outputs}) {{ {text} }}", opset, **WEIGHTS)
    result = check_optimization(model, *sizes, **options)
    (tensors,) = computed_tensors(result, [feed(model, **sizes[0])])
    return [tensors[node.output[0]].shape for node in result.graph.node if node.op_type in ("MatMul", "Gemm")]


@pytest.mark.parametrize("target", ["ort", "cpu", "onnx"])
@pytest.mark.parametrize(
    ("selection", "shape"),
    [
        ("y = Gather<axis=1>(h, zero)", (2, 1, 16)),
        ("y = Gather<axis=-2>(h, last)", (2, 1, 16)),
        ("y = Slice(h, last, end, one)", (2, 1, 16)),
        ("y = Slice(h, first, one, first)", (1, 5, 16)),
        ("t = Transpose<perm=[1,0,2]>(h) y = Slice(t, last, end)", (2, 1, 16)),
        ("n = Shape<start=1, end=2>(x) m = Sub(n, one) y = Slice(h, m, n, one)", (2, 1, 16)),
    ],
)
def test_a_selection_moves_above_a_layer(selection, shape, target):
    assert products(f"{LAYER} {selection}", target=target) == [shape]


@pytest.mark.parametrize(
    ("selection", "outputs"),
    [
        ("y = Gather<axis=2>(h, zero)", "y"),  # the norm mixes this axis
        ("y = Gather<axis=1>(h, zero)", "y, h"),
        ("y = Gather<axis=1>(h, zero) z = Neg(p)", "y, z"),
        ("t = Softmax<axis=1>(h) y = Gather<axis=1>(t, zero)", "y"),
        ("i = Concat<axis=0>(first, first, first) y = Gather<axis=1>(h, i)", "y"),  # more work for a short input
        ("y = Slice(h, one, end, one)", "y"),  # empty for an input that is not
    ],
)
def test_a_selection_stays(selection, outputs):
    assert products(f"{LAYER} {selection}", outputs=outputs) == [(2, 5, 16)]


def test_a_split_that_is_read_in_part_cuts_the_weight():
    assert products("p = MatMul(x, w) z, y = Split<axis=2, num_outputs=2>(p)") == [(2, 5, 8)]


def test_a_selection_follows_a_factor_of_a_merged_axis():
    text = "f = Flatten<axis=2>(x) p = MatMul(f, w) r = Relu(p) q = MatMul(r, w) n = Shape(x) h = Reshape(q, n)"
    shapes = products(f"{text} y = Gather<axis=1>(h, zero)", SIZES[:2])
    assert [np.prod(shape) for shape in shapes] == [2 * 16] * 2


def test_two_cheap_operands_are_not_both_cut():
    model = parse("g (float[b,s] x, float[b,s] z) => (y) { h = Add(x, z) y = Gather<axis=1>(h, zero) }", zero=0)
    assert op_counts(check_optimization(model, *SIZES)) == {"Add": 1, "Gather": 1}


@pytest.mark.parametrize("text", [LAYER, "n = Shape(x) e = Expand(c, n) h = MatMul(e, w)"])
def test_an_index_out_of_range_still_fails(text):
    model = parse(f"g (float[b,s,16] x) => (y) {{ {text} y = Gather<axis=1>(h, three) }}", **WEIGHTS)
    result = check_optimization(model, {"b": 2, "s": 5})
    with pytest.raises(Exception, match=r"out of data bounds|out of range"):
        session(result).run(None, feed(model, b=2, s=3))


@pytest.mark.parametrize(("causal", "queries"), [(0, 1), (1, 5)])
def test_queries_are_cut_and_keys_stay_whole(causal, queries):
    attention = f"h = com.microsoft.MultiHeadAttention<num_heads=2, unidirectional={causal}>(q, k, x)"
    text = f"q = MatMul(x, w) n = Neg(x) k = MatMul(n, w) {attention} y = Slice(h, last, end, one)"
    assert sorted(products(text, SIZES[:2])) == [(2, queries, 16), (2, 5, 16)]


@pytest.mark.parametrize("outputs", ["y", "y, pk, pv"])
def test_a_cache_stays_whole_read_or_not(outputs):
    text = """q = MatMul(x, w)
        h, pk, pv = com.microsoft.MultiHeadAttention<num_heads=2>(q, x, x, "", "", "", past, past)
        y = Slice(h, last, end, one)"""
    sizes = [{"b": 2, "s": 5, "p": 3}, {"b": 1, "s": 1, "p": 0}, {"b": 1, "s": 4, "p": 0}]
    assert products(text, sizes, "float[b,s,16] x, float[b,2,p,8] past", outputs, target="cpu") == [(2, 1, 16)]


def test_selections_can_be_skipped():
    assert products(f"{LAYER} y = Gather<axis=1>(h, zero)", skip="selections") == [(2, 5, 16)]


REPEATED = "float[b,s,16] x, float[1,s,16] z"
SIZE = "n = Shape<end=1>(x) t = Concat<axis=0>(n, one, one)"


@pytest.mark.parametrize("repeat", ["Expand", "Tile"])
def test_repeated_rows_are_computed_once(repeat):
    text = f"{SIZE} e = {repeat}(z, t) h = LayerNormalization(e, c, c) p = MatMul(h, w) r = Relu(p) y = MatMul(r, w)"
    assert products(text, inputs=REPEATED) == [(1, 5, 16)] * 2


def test_a_tiled_axis_is_computed_once():
    assert products(f"{SIZE} e = Tile(x, t) y = MatMul(e, w)") == [(2, 5, 16)]


@pytest.mark.parametrize("mix", ["h = Add(e, x)", "h = Softmax<axis=0>(e)", "h = CumSum(e, zero)"])
def test_a_repeat_stays_above_what_differs_along_it(mix):
    assert products(f"{SIZE} e = Expand(z, t) {mix} y = MatMul(h, w)", inputs=REPEATED) == [(2, 5, 16)]


def test_a_lookup_is_not_run_for_an_empty_batch():
    text = "g (float[b,1] x, int64[1,2] i) => (y) { n = Shape(x) e = Expand(i, n) y = Gather(w, e) }"
    check_optimization(parse(text, w=(4, 3)), {"b": 0, "i": [[9, 9]]}, {"b": 2}, allow_empty=True)


def test_a_quantized_group_stays_whole():
    text = "d = DequantizeLinear(x, k) h = MatMul(d, w) y = Gather<axis=1>(h, zero)"
    result = symdims.optimize(parse(f"g (uint8[b,s,16] x) => (y) {{ {text} }}", k=np.float32(0.1), **WEIGHTS))
    assert [node.op_type for node in result.graph.node] == ["DequantizeLinear", "MatMul", "Gather"]

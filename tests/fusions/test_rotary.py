import numpy as np
import onnx
import pytest

import symdims
from tests.fusions.support import SIZES, reasons
from tests.support import check_optimization, feed, load, op_counts, parse, session

HALVES = "lo = Slice(x, i0, i4, last) hi = Slice(x, i4, i8, last)"
SPLIT = "lo, hi = Split<axis=-1>(x, fours)"
STRIDES = "lo = Slice(x, i0, i8, last, i2) hi = Slice(x, i1, i8, last, i2)"
PAIRS = "xp = Reshape(x, pairs) lo = Gather<axis=-1>(xp, zero) hi = Gather<axis=-1>(xp, one)"
SUM = "xc = Mul(x, cos) ts = Mul(sin, turned) y = Add(xc, ts)"
PRODUCTS = """lc = Mul(lo, cos) hs = Mul(hi, sin) hc = Mul(cos, hi) ls = Mul(lo, sin)
    first = Sub(lc, hs) second = Add(ls, hc)"""
TRIG = "cos = Cos(angles) sin = Sin(angles)"


def beside(a, b, result):
    return f"{result} = Concat<axis=-1>({a}, {b})"


def stacked(a, b, result):
    return f"""{result}_a = Unsqueeze({a}, last) {result}_b = Unsqueeze({b}, last)
        {result}_ab = Concat<axis=-1>({result}_a, {result}_b) {result} = Reshape({result}_ab, flat)"""


def with_turned_copy(cut, join, table=None):
    table = table or f"{join('t', 't', 'angles')} {TRIG}"
    return f"{table} {cut} minus = Neg(hi) {join('minus', 'lo', 'turned')} {SUM}"


def pair_by_pair(cut, join):
    return f"cos = Cos(t) sin = Sin(t) {cut} {PRODUCTS} {join('first', 'second', 'y')}"


HALF_SPLIT, INTERLEAVED = with_turned_copy(HALVES, beside), with_turned_copy(STRIDES, stacked)
SPELLINGS = [
    HALF_SPLIT,
    INTERLEAVED,
    with_turned_copy(SPLIT, beside),
    pair_by_pair(HALVES, beside),
    pair_by_pair(PAIRS, stacked),
]
REORDERING = pair_by_pair(STRIDES, beside)


def model(body, x="b,2,s,8", t="b,1,s,4", opset=17, dtype="float", source="x", result="y", **weights):
    rank = len(x.split(","))
    numbers = {f"i{n}": [n] for n in (0, 1, 2, 4, 8, 12)} | {"last": [-1], "zero": 0, "one": 1, "fours": [4, 4]}
    numbers |= {"flat": [0] * (rank - 1) + [8], "pairs": [0] * (rank - 1) + [4, 2]}
    text = f"m ({dtype}[{x}] {source}, {dtype}[{t}] t) => ({dtype}[{','.join('?' * rank)}] {result}) {{ {body} }}"
    return parse(text, opset, **numbers | weights)


def fused_node(original, **options):
    result = check_optimization(original, *SIZES, allow_empty=True, **options)
    (node,) = [node for node in result.graph.node if node.op_type == "RotaryEmbedding"]
    assert not {"Neg", "Sub"} & op_counts(result).keys()
    return node


@pytest.mark.parametrize("body", SPELLINGS)
def test_spellings(body):
    fused_node(model(body))


@pytest.mark.parametrize("body", [SPELLINGS[0], SPELLINGS[-1]])
@pytest.mark.parametrize(("opset", "target", "domain"), [(17, "ort", "com.microsoft"), (23, "cpu", "")])
@pytest.mark.parametrize(
    ("x", "t"),
    [
        ("b,2,s,8", "b,1,s,4"),
        ("b,2,s,8", "1,1,s,4"),
        ("b,s,2,8", "b,s,1,4"),
        ("b,s,2,8", "1,s,1,4"),
        ("b,s,8", "b,s,4"),
        ("s,b,2,8", "s,1,1,4"),
        ("b,2,s,8", "b,1,1,4"),
        ("s,2,8", "s,1,4"),
        ("s,b,8", "s,1,4"),
        ("s,8", "s,4"),
    ],
)
def test_layouts(body, opset, target, domain, x, t):
    assert fused_node(model(body, x, t, opset), target=target).domain == domain


@pytest.mark.parametrize("opset", [13, 23])
def test_tables_of_lower_rank(opset):
    fused_node(model(HALF_SPLIT, t="s,4", opset=opset))


@pytest.mark.parametrize("opset", [17, 23])
def test_float16(opset):
    fused_node(model(HALF_SPLIT, opset=opset, dtype="float16"), tolerance=1e-2)


def test_it_moves_before_the_transpose_of_the_heads():
    node = fused_node(
        model(
            f"heads = Reshape(hidden, split) x = Transpose<perm=[0,2,1,3]>(heads) {HALF_SPLIT}",
            "b,s,16",
            source="hidden",
            split=[0, 0, 2, 8],
        )
    )
    assert node.input[0] == "hidden"


@pytest.mark.parametrize("body", SPELLINGS)
@pytest.mark.parametrize("opset", [17, 23])
def test_partial(body, opset):
    text = f"x = Slice(whole, i0, i8, last) rest = Slice(whole, i8, i12, last) {body} z = Concat<axis=3>(y, rest)"
    node = fused_node(model(text, "b,2,s,12", opset=opset, source="whole", result="z"))
    assert (node.input[0], node.output[0]) == ("whole", "z")


@pytest.mark.parametrize(("rest", "joined"), [("i0, i4", "y, rest"), ("i8, i12", "rest, y")])
def test_other_columns_beside_the_result_stay_outside(rest, joined):
    text = f"x = Slice(whole, i0, i8, last) rest = Slice(whole, {rest}, last) {HALF_SPLIT} z = Concat<axis=3>({joined})"
    assert fused_node(model(text, "b,2,s,12", source="whole", result="z")).output[0] != "z"


@pytest.mark.parametrize("body", [REORDERING, SPELLINGS[3]])
@pytest.mark.parametrize("parts", ["first, second", "x, first, second", "lo, first, second, x"])
def test_halves_among_other_columns(body, parts):
    fused_node(model(body.replace("(first, second)", f"({parts})")))


def repeated(t, result):
    return f"{result}_a = Unsqueeze({t}, last) {result}_b = Expand({result}_a, i2) {result} = Reshape({result}_b, to)"


def test_tables_that_repeat_their_columns_part_by_part():
    table = f"n = Neg(t) {repeated('t', 'p')} {repeated('n', 'q')} {beside('p', 'q', 'angles')} {TRIG}"
    original = model(with_turned_copy(STRIDES, stacked, table), t="1,1,s,2", to=[0, 0, 0, 4])
    counts = op_counts(check_optimization(original, *SIZES))
    assert (counts["RotaryEmbedding"], counts["Expand"], counts["Slice"]) == (1, 0, 0)
    assert reasons(model(with_turned_copy(HALVES, beside, table), t="1,1,s,2", to=[0, 0, 0, 4])) == [UNPAIRED]


def test_a_part_of_odd_width_shifts_the_pairs():
    table = f"{repeated('t', 'p')} m = ReduceMax<axes=[3]>(t) n = Neg(m) angles = Concat<axis=3>(m, p, n) {TRIG}"
    assert reasons(model(with_turned_copy(STRIDES, stacked, table), t="1,1,s,3", to=[0, 0, 0, 6])) == [UNPAIRED]


def test_cos_and_sin_that_are_stacked():
    table = f"""{DOUBLED} c = Cos(doubled) n = Sin(doubled) both = Concat<axis=0>(c, n)
        cos = Gather(both, zero) sin = Gather(both, one)"""
    fused_node(model(with_turned_copy(HALVES, beside, table), t="1,1,s,4"))
    twin = table.replace("Sin(doubled)", "Mul(doubled, w)")
    assert reasons(model(with_turned_copy(HALVES, beside, twin), t="1,1,s,4", w=(8,))) == [UNPAIRED]


def cached(cache):
    """Rows of a constant table at positions -1, 0 or 1."""
    table = """signs = Sign(t) ids = Cast<to=7>(signs) rows = Gather(cache, ids) cos = Unsqueeze(rows, i1)
        sin = Sin(cos)"""
    return model(with_turned_copy(HALVES, beside, table), t="b,s", cache=cache.astype(np.float32))


def test_a_constant_cache_is_read():
    cache = np.tile(np.random.default_rng(0).normal(size=(5, 4)), 2)
    fused_node(cached(cache))
    cache[-1, -1] += 1
    assert reasons(cached(cache)) == [UNPAIRED]


UNPAIRED = "cos and sin are not proved to be the same for both columns of a pair"
BROADCAST = "cos and sin may be broadcast"
DOUBLED = beside("t", "t", "doubled")


@pytest.mark.parametrize(
    ("twin", "reason"),
    [
        (model(with_turned_copy(HALVES, beside, "cos = Cos(t) sin = Sin(t)"), t="b,1,s,8"), UNPAIRED),
        (model(with_turned_copy(HALVES, beside, f"{stacked('t', 't', 'angles')} {TRIG}")), UNPAIRED),
        (model(with_turned_copy(STRIDES, stacked, f"{beside('t', 't', 'angles')} {TRIG}")), UNPAIRED),
        (model(with_turned_copy(HALVES, beside, f"n = Neg(t) {beside('t', 'n', 'angles')} {TRIG}")), UNPAIRED),
        (model(with_turned_copy(HALVES, beside, f"{DOUBLED} angles = Mul(doubled, w) {TRIG}"), w=(8,)), UNPAIRED),
        (
            model(
                with_turned_copy(HALVES, beside, f"{DOUBLED} angles = Transpose<perm=[0,1,3,2]>(doubled) {TRIG}"),
                "b,2,8,8",
                "b,1,8,4",
            ),
            UNPAIRED,
        ),
        (model(HALF_SPLIT, t="c,1,s,4"), BROADCAST),
        (model(HALF_SPLIT, t="1,1,1,4"), "cos and sin do not span a sequence"),
        (model(HALF_SPLIT, x="1,2,s,8"), BROADCAST),
        (model(HALF_SPLIT, t="b,2,s,4"), "cos and sin may differ between heads"),
        (model(HALF_SPLIT, x="b,n,s,8"), "the number of heads is not fixed"),
        (model(HALF_SPLIT, "b,2,2,s,8", "s,4"), "the rank is not 2, 3 or 4"),
        (model(HALF_SPLIT, dtype="double"), "the element type is not float32 or float16"),
    ],
)
def test_near_misses(twin, reason):
    assert reasons(twin) == [reason]


@pytest.mark.parametrize(
    "body",
    [
        HALF_SPLIT.replace("Neg(hi)", "Identity(hi)"),
        HALF_SPLIT.replace("(minus, lo)", "(lo, minus)"),
        HALF_SPLIT.replace("Neg(hi)", "Neg(lo)"),
        HALF_SPLIT.replace("lo = Slice(x", "other = Relu(x) lo = Slice(other"),
        with_turned_copy(HALVES, stacked),
        pair_by_pair(HALVES, stacked),
        pair_by_pair(HALVES, beside).replace("lo = Slice(x", "other = Relu(x) lo = Slice(other"),
        pair_by_pair(HALVES, beside).replace("Sub(lc, hs)", "Sub(lc, hc)"),
        pair_by_pair(HALVES, beside).replace("Mul(lo, sin)", "Mul(lo, cos)"),
    ],
)
def test_other_arithmetic_is_left_alone(body):
    assert reasons(model(body)) == []


def test_the_kernel_refuses_a_short_cache_for_an_empty_batch():
    text = """m (float[b,s,8] x, int64[b,s] p, float[n,4] c) => (float[] y) {
        y = com.microsoft.RotaryEmbedding(x, p, c, c) }"""
    kernel = parse(text)
    with pytest.raises(Exception, match="cos_cache"):
        session(kernel).run(None, feed(kernel, b=0, s=3, n=0))


def test_onnx_needs_the_opset():
    assert reasons(model(HALF_SPLIT, opset=22), "onnx") == []
    result = check_optimization(model(HALF_SPLIT, t="1,1,s,4", opset=23), *SIZES, target="onnx")
    assert op_counts(result)["RotaryEmbedding"] == 1
    onnx.checker.check_model(result, full_check=True)


@pytest.mark.parametrize("name", ["llama.ts", "llama.dynamo"])
def test_real_exports(name):
    assert op_counts(symdims.optimize(load(f"corpus/{name}")))["RotaryEmbedding"] == 4
    assert op_counts(symdims.optimize(load(f"corpus/{name}"), skip=["rotary"]))["RotaryEmbedding"] == 0

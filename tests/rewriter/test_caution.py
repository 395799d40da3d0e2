"""What rewrites leave alone: unread attributes, conditions that the model tests, and rounding before a quantizer."""

import json

import numpy as np
import pytest

import symdims
from tests.support import check_optimization, op_counts, parse

SKIP = "g (float[b,s,32] x, float[b,s,32] r) => (float[?,?,?] y) {{ {} {} }}"
LOW_BITS = "y = com.microsoft.MatMulNBits<K=32, N=4, bits=4, block_size=32, accuracy_level={}>(n, w, scales)"
WEIGHTS = {"g": (32,), "w": np.arange(64, dtype=np.uint8).reshape(4, 1, 16), "scales": (4,)}


@pytest.mark.parametrize(
    ("body", "op"),
    [
        ("t = Transpose<FUTURE>(x) u = Transpose(t) y = Abs(u)", "Transpose"),
        ("t = Identity<FUTURE>(x) y = Abs(t)", "Identity"),
        ("t = Add<FUTURE>(x, r) y = LayerNormalization(t, g)", "Add"),
        ("t = Add(x, r) y = LayerNormalization<FUTURE>(t, g)", "LayerNormalization"),
    ],
)
def test_a_node_with_an_unknown_attribute_stays(body, op):
    known, unknown = (parse(SKIP.format(body.replace("<FUTURE>", text), ""), g=(32,)) for text in ("", "<novel=1>"))
    assert not op_counts(symdims.optimize(known))[op]
    assert op_counts(symdims.optimize(unknown))[op]


@pytest.mark.parametrize(("level", "skip_norms"), [(0, 1), (4, 0)])
def test_a_norm_before_a_rounding_matmul_is_not_made_a_skip_norm(level, skip_norms):
    model = parse(SKIP.format("t = Add(x, r) n = LayerNormalization(t, g)", LOW_BITS.format(level)), **WEIGHTS)
    assert op_counts(check_optimization(model, {"b": 2, "s": 3}))["SkipLayerNormalization"] == skip_norms


@pytest.mark.parametrize(("level", "skip_norms"), [(0, 0), (4, 1)])
def test_nor_is_it_taken_apart(level, skip_norms):
    model = parse(SKIP.format("n = com.microsoft.SkipLayerNormalization(x, r, g)", LOW_BITS.format(level)), **WEIGHTS)
    result = check_optimization(model, {"b": 2, "s": 3}, target="cpu")
    assert op_counts(result)["SkipLayerNormalization"] == skip_norms


def assumptions(model):
    return [a for entry in model.metadata_props for a in json.loads(entry.value)["assumptions"]]


SWAPPED = "n = Shape<end=1>(x) to = Concat<axis=0>(four, n) t = Reshape(x, to)"


def test_an_assumption_stays_in_its_branch():
    text = f"""g (float[n,4] x, bool c) => (float[?,?] y) {{
        y = If(c) <then_branch = yes () => (float[?,?] t) {{ {SWAPPED} }},
                   else_branch = no () => (float[?,?] u) {{ u = Neg(x) }}> }}"""
    result = check_optimization(parse(text, four=[4]), {"n": 0, "c": False}, {"n": 3, "c": True})
    assert assumptions(result) == [{"basis": "branch", "condition": "n >= 1"}]


@pytest.mark.parametrize(
    "test", ["e = Equal(n, zero)", "e = Less(zero, n)", "e = Cast<to=9>(n)", "e = Max(n, one)", "e = Min(n, one)"]
)
def test_nothing_is_assumed_of_a_size_that_the_model_tests(test):
    text = f"g (float[n,4] x) => (float[?,?] t, float[1] y) {{ {SWAPPED} {test} y = Cast<to=1>(e) }}"
    assert not assumptions(check_optimization(parse(text, four=[4], zero=[0], one=[1]), {"n": 3}))


def test_an_allowzero_that_onnx_runtime_reads_in_two_ways_is_refused():
    with pytest.raises(symdims.SymdimsError, match="allowzero=2"):
        symdims.infer(parse("g (float[n,4] x) => (float[?,?] y) { y = Reshape<allowzero=2>(x, to) }", to=[0, 4]))


def test_nor_of_one_that_it_tests_through_a_maximum():
    text = """g (float[n,4] x) => (float[?,?] y) {
        n = Shape<end=1>(x) ones = ConstantOfShape<value=int64[1]{1}>(n) any = ReduceMax(ones) c = Less(any, one)
        y = If(c) <then_branch = a () => (float[?,?] t) { t = ConstantOfShape(size) },
                   else_branch = b () => (float[?,?] u) { u = ReduceMax(x, zero) }> }"""
    check_optimization(parse(text, one=[1], zero=[0], size=[1, 4]), {"n": 0}, {"n": 2})


@pytest.mark.parametrize(
    "body", ["c = CastLike(tiny, x) y = Div(x, c)", "n = Shape<start=1>(x) c = Cast<to=10>(n) y = Sub(c, even)"]
)
def test_a_cast_that_rounds_does_not_become_one_of_a_constant(body):
    text = f"g (float16[b,2049] x) => (float16[] y) {{ {body} }}"
    check_optimization(parse(text, tiny=np.float32(1e-8), even=np.float16(2048)), {"x": np.zeros((1, 2049))})


@pytest.mark.parametrize("divisor", ["d = Gather(table, n)", "f = Cast<to=1>(n) g = Log(f) d = Cast<to=7>(g)"])
def test_a_divisor_in_a_branch_is_not_folded_to_0(divisor):
    text = f"""g (int64[b,1] x, bool c) => (int64[?,?] y) {{ n = Shape<start=1>(x)
        y = If(c) <then_branch = a () => (int64[?,?] t) {{ {divisor} t = Div(x, d) }},
                   else_branch = e () => (int64[?,?] u) {{ u = Neg(x) }}> }}"""
    check_optimization(parse(text, table=np.arange(5000) - 1), {"b": 2, "c": False})


@pytest.mark.parametrize("between", ["n = Mul(m, g)", "n = Concat<axis=1>(x, m)"])
def test_a_quantizer_is_seen_through_a_scale_or_a_concat(between):
    body = f"t = Add(x, r) m = SimplifiedLayerNormalization(t, g) {between}"
    model = parse(SKIP.format(body, LOW_BITS.format(4)), **WEIGHTS)
    assert op_counts(symdims.optimize(model))["SimplifiedLayerNormalization"] == 1

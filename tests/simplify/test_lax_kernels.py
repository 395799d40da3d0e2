"""Kernels accept more than onnx does. A rewrite must not rest on a refusal that never comes, nor bring one about."""

import numpy as np
import pytest

import symdims
from tests.support import assert_same_outputs, check_optimization, feed, op_counts, parse, session

SQUEEZE = """g (float[{dims}] x) => (y) {{
    n = Shape<end=1>(x)  single = Equal(n, one)
    k = If(single) <then_branch = t () => (p) {{ p = Squeeze(x, zero) }},
                    else_branch = e () => (q) {{ q = Identity(x) }}>
    {reader} }}"""


@pytest.mark.parametrize(
    ("dims", "reader", "lengths", "stays"),
    [
        ("a", "y = ReduceSum(k, zero)", (1, 3), True),
        ("a", "y = Gemm(k, w)", (3,), True),
        ("a,3", "y = Gemm(k, w)", (1, 3), True),
        ("a,3", "y = Transpose<perm=[1,0]>(k)", (2, 3), False),
    ],
)
def test_only_a_kernel_that_refuses_a_rank_decides_a_squeeze(dims, reader, lengths, stays):
    model = parse(SQUEEZE.format(dims=dims, reader=reader), zero=[0], one=[1], w=(3, 2))
    feeds = [feed(model, a=a) for a in lengths]
    result = symdims.optimize(model)
    assert ("If" in op_counts(result)) == stays
    for each in (result, symdims.infer(model)):
        assert_same_outputs(model, each, feeds)


@pytest.mark.parametrize(("dims", "step"), [("[4]", "Gemm(v, k)"), ("", "ReduceSum(v, zero)")])
def test_a_loop_stays_if_onnx_cannot_see_the_rank_of_what_it_carries(dims, step):
    text = f"""g (float{dims} x) => (y) {{
        y = Loop(two, , x) <body = turn (int64 i, bool go, float[] v) => (bool on, float[] w) {{
            on = Identity(go)  w = {step} }}> }}"""
    assert "Loop" in op_counts(check_optimization(parse(text, two=2, zero=[0], k=(4, 4)), {}))


@pytest.mark.parametrize(("step", "sizes"), [("Reshape(x, k)", [-1, 4]), ("ConstantOfShape(k)", [-3, 4])])
def test_a_loop_without_a_turn_is_not_shown_the_constant_on_which_it_would_fail(step, sizes):
    text = f"""g (float[2,3] x, int64 n) => (y) {{
        last, y = Loop(n, , sizes, x) <body = turn (int64 i, bool go, int64[2] k, float[] v)
            => (bool on, int64[2] next, float[] w) {{ on = Identity(go)  next = Identity(k)  w = {step} }}> }}"""
    check_optimization(parse(text, sizes=sizes), {"n": 0})


@pytest.mark.parametrize(("factor", "is_wide"), [(2**30, False), (3, True)])
def test_a_product_that_saturates_stays_in_int32(factor, is_wide):
    text = """g (float[a] x) => (int32[1] y) {
        s = Shape(x)  n = Cast<to=6>(s)  both = Concat<axis=0>(n, factor)  y = ReduceProd(both) }"""
    result = check_optimization(parse(text, factor=np.int32([factor])), {"a": 1}, {"a": 2}, {"a": 5})
    assert (result.graph.node[-1].op_type == "Cast") == is_wide


def test_a_fused_body_keeps_the_sizes_that_a_loop_without_a_turn_gives():
    """ONNX Runtime cannot derive them through the fused operator, and takes them from the body's declaration."""
    text = """g (float[b,2,s,4] x, float[b,2,4,s] keys, int64 n) => (y) {
        last, y = Loop(n, , x) <body = turn (int64 i, bool go, float[] v) => (bool on, float[] w, float[] item) {
            on = Identity(go)  w = Neg(v)  p = MatMul(x, keys)  q = Softmax(p)  item = MatMul(q, x) }> }"""
    model = parse(text)
    result = symdims.optimize(model)
    assert "MultiHeadAttention" in op_counts(result)
    feeds = [feed(model, b=3, s=5, n=n) for n in (0, 2)]
    assert session(result).run(None, feeds[0])[0].shape == (0, 0, 2, 0, 4)
    assert_same_outputs(model, result, feeds)

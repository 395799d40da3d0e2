"""Dense layers in other spellings, and reshapes that meet across element-wise nodes."""

import pytest

from tests.simplify.support import FILLED, ops_left


def graph(inputs, rank, body):
    return f"g ({inputs}) => (float[{','.join('?' * rank)}] y) {{ {body}  y = Sin(r) }}"


@pytest.mark.parametrize(
    ("row", "product", "new_row", "left"),
    [
        ("6", "Gemm<transB=1, beta=0.0>(f, w)", [6], "MatMul Sin"),
        ("6", "Gemm(f, w, bias)", [2, 3], "Add MatMul Reshape Sin"),
        ("1,2,3", "MatMul(f, w)", [6], "MatMul Reshape Sin"),
        ("6", "Gemm<beta=0.0>(f, w, bias)", [6], None),
        ("6", "Gemm<transB=1>(f, v)", [6], None),
    ],
)
def test_a_product_of_flattened_rows(row, product, new_row, left):
    body = f"""f = Reshape(x, rows)  m = {product}
        ab = Shape<end=2>(x)  to = Concat<axis=0>(ab, tail)  r = Reshape<allowzero=1>(m, to)"""
    text = graph(f"float[a,b,{row}] x, float[6,6] v", 2 + len(new_row), body)
    found = ops_left(text, rows=[-1, 6], w=(6, 6), bias=(6,), tail=new_row)
    assert found == left if left else "Gemm" in found


def test_a_product_reads_the_reshape_that_was_flattened():
    body = """n = Shape<end=1>(z)  to = Concat<axis=0>(n, rest)  k = Reshape(x, to)  back = Shape(k)
        f = Reshape(k, rows)  m = MatMul(f, w)  r = Reshape(m, back)"""
    text = graph("float[a,b,6] x, float[c] z", 3, body)
    found = ops_left(text, [{"a": 2, "b": 3, "c": 3}, {"a": 1, "b": 1, "c": 1}], rest=[-1, 6], rows=[-1, 6], w=(6, 6))
    assert found == "Concat MatMul Reshape Shape Sin"


@pytest.mark.parametrize(
    ("equation", "row", "weight", "rank", "left"),
    [
        ("abc,cd->abd", "3", (3, 3), 3, "MatMul"),
        ("...c,dc", "3", (3, 3), 3, "MatMul"),
        ("abc,dce->abde", "3", (2, 3, 2), 4, "MatMul Reshape"),
        ("abc,dce->abed", "3", (2, 3, 2), 4, "MatMul Reshape"),
        ("abcd,dce->abe", "2,2", (2, 2, 3), 3, "MatMul Reshape"),
        ("abc,cd->bad", "3", (3, 3), 3, "Einsum"),
        ("abc,cd->abd", "3", (1, 3), 3, "Einsum"),
        ("abc,dce->abd", "3", (2, 3, 2), 3, "Einsum"),
        ("abcd,cde->abce", "2,2", (2, 2, 3), 4, "Einsum"),
        ("abcc,cd->abd", "2,2", (2, 3), 3, "Einsum"),
    ],
)
def test_an_einsum_with_a_weight(equation, row, weight, rank, left):
    text = graph(f"float[a,b,{row}] x", rank, f'r = Einsum<equation="{equation}">(x, w)')
    assert ops_left(text, FILLED, w=weight) == f"{left} Sin"


@pytest.mark.parametrize(
    ("equation", "other", "left"),
    [("nij,njk->nik", "a,3,3", "MatMul"), ("nij,nkj->nik", "a,3,3", "Einsum"), ("nij,njk->nik", "a,1,3", "Einsum")],
)
def test_an_einsum_of_two_batches(equation, other, left):
    text = graph(f"float[a,b,3] x, float[{other}] z", 3, f'r = Einsum<equation="{equation}">(x, z)')
    assert ops_left(text, FILLED) == f"{left} Sin"


@pytest.mark.parametrize(
    ("middle", "bias", "reshapes"),
    [
        ("m = Add(h, bias)", (2, 2), 0),
        ("m = Add(h, bias)", (1, 1, 1, 1), 0),
        ("s = Add(h, bias)  t = Tanh(s)  m = Mul(s, t)", (2, 2), 0),
        ("k = Reshape(z, heads)  m = Sub(h, k)", (), 0),
        ("m = Add(h, bias)", (2,), 2),
        ("m = Add(h, bias)", (2, 1), 2),
        ("m = Softmax(h)", (), 2),
        ("s = Neg(h)  t = ReduceMax(s, last)  m = Mul(s, t)", (), 2),
    ],
)
def test_reshapes_meet_across_arithmetic(middle, bias, reshapes):
    text = graph("float[a,b,4] x, float[a,b,4] z", 3, f"h = Reshape(x, heads)  {middle}  r = Reshape(m, back)")
    assert ops_left(text, FILLED, heads=[0, 0, 2, 2], back=[0, 0, 4], last=[-1], bias=bias).count("Reshape") == reshapes

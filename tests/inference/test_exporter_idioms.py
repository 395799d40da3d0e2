"""Sizes as Keras, tf2onnx and TorchScript compute them."""

import numpy as np
import pytest

import symdims
from tests.support import check_inference, parse

COUNTED = """g (float[b,n] x) => (float[?,?] all) {{
    s = Shape<start=1>(x)  limit = Squeeze(s)  length = Cast<to=6>(limit)
    count, end, all = Loop(limit, yes, start, length)
        <body = turn (int64 i, bool go, int32 c, int32 e) => (bool on, int32 next, int32 same, float[?] item) {{
        next = {step}  same = {end}  p = Cast<to=1>(next)  q = Cast<to=1>(e)  on = Less(p, q)
        item = Gather<axis=1>(x, i) }}> }}"""


@pytest.mark.parametrize(
    ("step", "end", "is_exact"),
    [
        ("Add(c, one)", "Identity(e)", True),
        ("Add(c, two)", "Identity(e)", True),
        ("Add(c, one)", "Sub(e, one)", True),
        ("Mul(c, two)", "Identity(e)", False),
        ("Add(c, one)", "Div(e, two)", False),
    ],
)
def test_turns_that_an_int32_counter_ends(step, end, is_exact):
    numbers = {"start": np.int32(1), "one": np.int32(1), "two": np.int32(2)}
    model = parse(COUNTED.format(step=step, end=end), yes=True, **numbers)
    turns = check_inference(model, *({"b": 2, "n": n} for n in (0, 1, 2, 5, 8)), exact=False)["all"][0]
    assert (not turns.startswith("loop")) == is_exact
    assert all("?" not in each.condition for each in symdims.analyze(model).report.assumptions)


@pytest.mark.parametrize("block", [2, 3, 4])
def test_a_crop_by_an_amount_that_may_be_zero(block):
    text = """g (float[n] x) => (float[?] y) {
        s = Shape(x)  amount = Mod(s, block)  none = Equal(amount, zero)  some = Not(none)
        p = Cast<to=7>(some)  q = Cast<to=7>(none)  sign = Neg(p)  back = Mul(amount, sign)  all = Mul(largest, q)
        end = Add(back, all)  y = Slice(x, zero, end) }"""
    model = parse(text, block=[block], zero=[0], largest=[2**31 - 1])
    assert check_inference(model, *({"n": n} for n in range(9)))["y"] == [f"{block}*(n//{block})"]


@pytest.mark.parametrize(("sizes", "width"), [("Mul(s, factors)", "3*w"), ("Add(s, factors)", None)])
def test_scales_that_are_a_quotient_of_sizes(sizes, width):
    text = f"""g (float[h,w] x) => (float[?,?] y) {{
        s = Shape(x)  t = {sizes}  p = Cast<to=1>(t)  q = Cast<to=1>(s)
        scales = Div(p, q)  y = Resize(x, , scales) }}"""
    feeds = ({"h": 2, "w": w} for w in (1, 7, 41, 47))
    assert check_inference(parse(text, factors=[1, 3]), *feeds, exact=bool(width))["y"][1] == (width or "resize_1")


SQUEEZE = """g (float[a,b,4] x) => (y) {{
    n = Shape<start=1, end=2>(x)  single = Equal(n, one)
    k = If(single) <then_branch = t () => (p) {{ p = Squeeze(x, one) }},
                    else_branch = e () => (q) {{ q = Identity(x) }}>
    r = Relu(k)  {reader} }}"""


@pytest.mark.parametrize(
    ("reader", "lengths", "dims"),
    [
        ("y = Transpose<perm=[2,0,1]>(r)", (0, 2, 5), [4, "a", "b"]),
        ("y = Gemm(r, w)", (1,), ["a", 3]),
        ("s = Shape(r)  m = Gather(s, two)  y = Expand(one, m)", (2, 5), [4]),
        ("y = MatMul(r, w)", (1, 2), None),
    ],
)
def test_a_reader_that_refuses_one_rank_decides_a_squeeze(reader, lengths, dims):
    model = parse(SQUEEZE.format(reader=reader), one=[1], two=[2], w=(4, 3))
    assert check_inference(model, *({"a": 3, "b": b} for b in lengths), exact=bool(dims))["y"] == dims

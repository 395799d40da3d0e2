import numpy as np
import pytest

from tests.simplify.support import FILLED, SIZES, ops_left

NUMBERS = {"zero": [0], "one": [1], "two": [2], "last": [2, 3], "rows": [-1, 1, 6], "halves": [-1, 2, 3]}
BACK = "ab = Shape<end=2>(x)  to = Concat<axis=0>(ab, {})  r = Reshape<allowzero=1>(m, to)"


def left_of(body, rank, opset=21, sizes=SIZES, x="a,b,2,3"):
    text = f"g (float[{x}] x) => (float[{','.join('?' * rank)}] y) {{ {body}  y = Sin(r) }}"
    return ops_left(text, sizes, opset, six=np.float32(6), **NUMBERS).replace(" Sin", "")


@pytest.mark.parametrize(
    ("body", "rank", "left"),
    [
        ("m = ReduceSum<keepdims=0>(x, one)  r = Unsqueeze(m, one)", 4, "ReduceSum"),
        ("m = ReduceMax(x, last)  r = Squeeze(m, last)", 2, "ReduceMax"),
        ("m = ReduceSum<keepdims=0>(x, one)  r = Unsqueeze(m, zero)", 4, "ReduceSum Unsqueeze"),
        ("m = ReduceMax(x, last)  r = Squeeze(m, two)", 3, "ReduceMax Squeeze"),
    ],
)
def test_a_reduction_keeps_or_drops_its_axes_itself(body, rank, left):
    assert left_of(body, rank) == left


def test_axes_are_an_attribute_in_old_opsets():
    assert left_of("m = ReduceMean<axes=[1], keepdims=0>(x)  r = Unsqueeze(m, one)", 4, opset=13) == "ReduceMean"


def test_a_pool_between_reshapes_is_a_mean():
    pool = "f = Reshape(x, {})  m = GlobalAveragePool(f)"
    assert left_of(f"{pool.format('rows')} {BACK.format('one, one')}", 4, sizes=FILLED) == "ReduceMean"
    assert left_of(f"{pool.format('halves')} {BACK.format('two')}", 3, sizes=FILLED) == "ReduceMean"
    assert "Pool" in left_of(f"{pool.format('halves')} {BACK.format('one, two')}", 4, sizes=FILLED)
    assert "Pool" in left_of("m = GlobalAveragePool(x)  r = Squeeze(m, last)", 2, sizes=FILLED)


@pytest.mark.parametrize(
    ("body", "is_mean"),
    [
        ("s = ReduceSum(x, last)  r = Div(s, six)", True),
        ("s = ReduceSum(x, two)  r = Div(s, six)", False),
        ("c = Concat<axis=1>(x, x)  s = ReduceSum(c, one)  n = Shape<start=1, end=2>(c)", False),  # it may be empty
        ("c = Pad(x, pads)  s = ReduceSum(c, one)  n = Shape<start=1, end=2>(c)", True),
        ("c = Pad(x, pads)  s = ReduceSum(c, one)  n = Shape<start=1, end=2>(x)", False),
    ],
)
def test_a_sum_over_its_count(body, is_mean):
    pads = "pads = Constant<value_ints=[0,1,0,0,0,0,0,0]>()"
    end = "" if "Div" in body else "f = Cast<to=1>(n)  r = Div(s, f)"
    assert ("ReduceMean" in left_of(f"{pads} {body} {end}", 4)) == is_mean

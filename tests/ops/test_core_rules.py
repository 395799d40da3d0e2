"""The spellings of common sizes, and the places where ONNX Runtime departs from the spec."""

import numpy as np
import onnx_ir as ir
import pytest

from symdims._algebra.condition import evaluate, show_condition
from symdims._inference.assumptions import UserAssumptions
from symdims._inference.result import Inference
from tests.support import check_inference, feed, parse, session

NUMBERS = {"zero": [0], "one": [1], "two": [2], "last": [-1], "far": [2**63 - 1], "three": [3]}
FLOATS = {"half": np.float32(0.5), "area": np.float32(196)}


def model_of(body, inputs="float[n] x", **weights):
    weights = {name: value for name, value in (NUMBERS | FLOATS | weights).items() if name in body}
    return parse(f"g ({inputs}) => (float[] y) {{ {body} }}", **weights)


def known(model, **options):
    return Inference(ir.from_proto(model), UserAssumptions(**options))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = Slice(x, two, last)", "Max(n - 3, 0)"),
        ("y = Slice(x, zero, three)", "Min(n, 3)"),
        ("y = Slice(x, zero, far, zero, two)", "(n + 1)//2"),
        ("y = Slice(x, last, far, zero, last)", "n"),
        ("a = Slice(x, zero, three) b = Slice(x, three, far) y = Concat<axis = 0>(a, b)", "n"),
        ("s = Shape(x) t = Min(s, far) y = ConstantOfShape(t)", "n"),
        ("s = Shape(x) f = Cast<to = 1>(s) h = Mul(f, half) t = Cast<to = 7>(h) y = ConstantOfShape(t)", "n//2"),
        ("r = Pow(area, half) c = Cast<to = 7>(r) s = Shape(x) t = Mul(s, c) y = ConstantOfShape(t)", "14*n"),
        ("r = Sqrt(area) c = Cast<to = 7>(r) s = Shape(x) t = Add(s, c) y = ConstantOfShape(t)", "n + 14"),
        ("u = Unsqueeze(x, one) q = Squeeze(u) y = Reshape(q, last)", "n"),
    ],
)
def test_spellings(body, expected):
    sizes = [{"n": n} for n in (0, 1, 2, 3, 4, 9)]
    assert check_inference(model_of(body), *sizes, exact=False, allow_empty=True)["y"] == [expected]


def test_onnx_runtime_rounds_square_roots_as_ieee_does():
    for count in (1, 16):
        model = parse(f"g (float[{count}] x) => (float[{count}] y) {{ y = Sqrt(x) }}")
        run = session(model).run
        for x in np.arange(1, 321, dtype=np.float32).reshape(-1, count):
            np.testing.assert_array_equal(run(None, {"x": x})[0], np.sqrt(x))


def test_twins_on_one_value_share_their_unknown():
    model = model_of("a = NonZero(x) b = NonZero(x) r = Relu(x) c = NonZero(r) y = Identity(x)")
    dims = check_inference(model, {"n": 0}, {"n": 7}, exact=False)
    assert dims["a"] == dims["b"] != dims["c"]


def test_the_sign_of_a_zero_is_not_lost():
    found = known(model_of("a = Constant<value_float = 0.0>() y = Constant<value_float = -0.0>()"))
    assert found[found.model.graph.outputs[0]].elements is None


@pytest.mark.parametrize(
    "body",
    [
        "s = Shape(x) a = Mul(s, huge) b = Div(a, huge) c = Abs(b) y = ConstantOfShape(c)",
        "u = Cast<to = 13>(k) a = Cast<to = 7>(u) b = Less(a, zero) c = Cast<to = 7>(b) y = ConstantOfShape(c)",
    ],
)
def test_64_bit_values_wrap(body):
    model = model_of(body, "float[n] x, int64[1] k", huge=[2**61])
    check_inference(model, {"n": 1, "k": [1]}, {"n": 9, "k": [-1]}, exact=False)


def test_minus_one_beside_a_zero_counts_only_the_other_dims():
    body = "s = Shape(x) m = Mul(s, four) t = Concat<axis = 0>(last, m) y = Reshape<allowzero = 1>(w, t)"
    model = model_of(body, "float[n] x, float[n,4] w", four=[4])
    assert session(model).run(None, feed(model, n=0))[0].shape == (4, 0)
    check_inference(model, {"n": 0}, {"n": 2}, exact=False, allow_empty=True)


def test_a_scalar_split_without_keepdims_drops_the_axis_in_onnx_runtime():
    body = "s = SplitToSequence<keepdims = 0>(x, chunk) y = SequenceAt(s, first)"
    model = model_of(body, "float[n,2] x", chunk=1, first=0)
    assert session(model).run(None, feed(model, n=3))[0].shape == (2,)
    assert check_inference(model, {"n": 3}, exact=False)["y"] is None


@pytest.mark.parametrize(
    ("body", "inputs", "text"),
    [
        ("s = Shape(x) t = Slice(table, zero, s) y = Add(x, t)", "float[n] x", "n <= 5"),
        ('y = Pad<mode = "reflect">(x, pads)', "float[n] x", "n >= 3"),
        ("t = Concat<axis = 0>(last, two) y = Reshape(x, t)", "float[n] x", "n % 2 == 0"),
        (
            "s = Size(x) r = Range(start, s, step) all = Slice(r, zero, far) y = Gather(table, all)",
            "float[n] x",
            "n <= 5",
        ),
        (
            "y, m = com.microsoft.EmbedLayerNormalization(x, , rows, rows, , table, table)",
            "int32[2,n] x",
            "n <= 5",
        ),
    ],
)
def test_demands_are_exactly_what_onnx_runtime_enforces(body, inputs, text):
    model = model_of(body, inputs, table=(5,), rows=(5, 5), pads=[2, 0], start=0, step=1, far=[2**62])
    (fact,) = known(model).facts
    assert show_condition(fact.condition) == text
    for n in range(1, 10):
        try:
            runs = bool(session(model).run(None, feed(model, n=n)))
        except Exception:
            runs = False
        assert evaluate(fact.condition, {"n": n}) == runs


def test_a_late_demand_refines_earlier_values():
    model = model_of("a = Concat<axis = 0>(x, w) y = MatMul(x, w)", "float[n] x, float[m] w")
    assert check_inference(model, {"n": 2, "m": 2})["a"] == ["2*n"]


POSITIONS_FROM_MASK = """g (float[past] cache, float[total] mask, float[seq,4] x) => (float[?,?] y) {{
    p = Shape(cache) new = Slice(mask, p, far) column = Unsqueeze(new, one) h = Add(x, column) {} }}"""


def test_an_equality_is_solved_once_later_facts_have_made_it_plain():
    rest = "n = Shape<end = 1>(x) t = Concat<axis = 0>(n, last) r = Reshape(h, t) y = MatMul(r, w)"
    model = parse(POSITIONS_FROM_MASK.format(rest), far=NUMBERS["far"], one=[1], last=[-1], w=(4, 4))
    dims = check_inference(model, {"past": 2, "seq": 3, "total": 5}, assume=["total >= past + seq"])
    assert dims["new"] == ["seq"]


def test_a_demand_drops_the_case_that_cannot_hold():
    model = parse(POSITIONS_FROM_MASK.format("y = Neg(h)"), far=NUMBERS["far"], one=[1])
    demand = known(model, assume=("seq >= 1",)).facts[-1]
    assert show_condition(demand.condition).startswith("total == past + seq or")

"""Sizes that pass through the elements of tensors, held against ONNX Runtime."""

import itertools
import re

import numpy as np
import pytest

from tests.support import check_inference, parse

FLOATS = {"half": 0.5, "fzero": 0, "fone": 1, "ftwo": 2, "fthree": 3, "fsix": 6}
VECTORS = {"zero": 0, "one": 1, "two": 2, "three": 3, "last": -1, "far": 2**63 - 1, "odd": 2**53 + 1, "eights": -8}
CONSTANTS = (
    {name: np.float32(value) for name, value in FLOATS.items()}
    | {name: [value] for name, value in VECTORS.items()}
    | {"s0": 0, "s1": 1, "s2": 2, "end": -1, "never": 2**63 - 1, "ones": [1, 1], "wide": np.int32([2**31 - 1])}
)
SIZES = [{"n": n, "m": m} for n, m in itertools.product((1, 2, 3, 5, 6, 9, 15), (1, 2, 4))]
WITH_EMPTY = [*SIZES, {"n": 0, "m": 2}, {"n": 3, "m": 0}]


def size_of(body, sizes=SIZES, opset=21):
    """The dims of a tensor whose shape is `r`, which `body` computes from the shapes `s` and `t`."""
    body = f"s = Shape(x) t = Shape(w) n = Size(x) m = Size(w) f = Cast<to = 1>(s) {body}"
    body += " whole = Cast<to = 7>(r) shape = Reshape(whole, last) y = ConstantOfShape(shape)"
    used = {name: value for name, value in CONSTANTS.items() if re.search(rf"\b{name}\b", body)}
    model = parse(f"g (float[n] x, float[m] w) => (float[] y) {{ {body} }}", opset, **used)
    return check_inference(model, *sizes, exact=False)["y"]


def is_formula(dims):
    return all(set(re.findall(r"[a-z]\w*", str(dim).lower())) <= {"n", "m", "min", "max"} for dim in dims)


@pytest.mark.parametrize(
    "body",
    [
        "a = Add(s, odd) b = Concat<axis = 0>(a, zero) c = ReduceSum(b) r = Mod(c, three)",
        "a = Add(s, odd) b = Concat<axis = 0>(a, one) c = ReduceProd(b) r = Mod(c, three)",
        "a = Add(s, odd) c = Pow(a, fone) r = Mod(c, three)",
        "a = Cast<to = 6>(s) b = Concat<axis = 0>(a, wide) c = ReduceSum(b) d = Cast<to = 7>(c) r = Mod(d, three)",
        "a = Pow(wide, two) b = Cast<to = 7>(a) r = Less(b, zero)",
        "a = Div(fone, fzero) b = Clip(a, fzero) r = Equal(a, b)",
    ],
)
def test_kernels_that_round_or_saturate(body):
    size_of(body, WITH_EMPTY)


@pytest.mark.parametrize(
    "body",
    [
        "a = Div(f, fthree) b = Add(a, fone) r = Floor(b)",
        "a = Div(f, fthree) b = Sub(fsix, a) r = Ceil(b)",
        "a = Div(f, fthree) r = Max(a, fone)",
        "a = Mul(f, half) r = Round(a)",
        "a = Div(f, fthree) r = Round(a)",
        "a = Div(f, fsix) r = Round(a)",
        "a = Neg(fthree) b = Div(f, a) c = Floor(b) r = Neg(c)",
        "a = Div(f, fthree) r = Greater(a, ftwo)",
        "a = Sub(f, fthree) r = Abs(a)",
        "a = Sub(f, fthree) r = Relu(a)",
        "a = Sub(f, fthree) r = Cast<to = 9>(a)",
        "r = Pow(f, ftwo)",
        "a = Cast<to = 1>(t) c = Less(f, a) r = Where(c, f, fthree)",
        "a = Cast<to = 1>(t) b = Concat<axis = 0>(f, a) r = ReduceProd(b)",
        "a = ConstantOfShape<value = float[1] {1}>(s) r = ReduceSum(a)",
        "a = Slice(s, zero, zero) r = ReduceProd(a)",
        "r = ReduceSum<noop_with_empty_axes = 1>(s)",
        "a = Less(s, t) b = Greater(s, two) c = Concat<axis = 0>(a, b) r = ReduceMin(c)",
        "r = BitwiseAnd(s, three)",
        "r = BitwiseAnd(s, eights)",
        'a = Cast<to = 13>(s) b = Cast<to = 13>(two) r = BitShift<direction = "RIGHT">(a, b)',
        "a = Concat<axis = 0>(s, t) r = GatherElements(a, last)",
        "a = Concat<axis = 0>(s, t) r = ScatterElements(a, last, s)",
        "a = Concat<axis = 0>(s, t) q = SplitToSequence<keepdims = 0>(a) r = SequenceAt(q, s1)",
        "a = Concat<axis = 0>(s, t) q = SplitToSequence(a, ones) r = SequenceAt(q, s1)",
        "q = SequenceConstruct(n, m) r = ConcatFromSequence<axis = 0, new_axis = 1>(q)",
        "a = ConstantOfShape(s) b = NonZero(a) r = Shape(b)",
        "a = ConstantOfShape<value = bool[1] {1}>(t) b = Compress(x, a) r = Shape(b)",
    ],
)
def test_elements_are_followed(body):
    assert is_formula(size_of(body, WITH_EMPTY))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("a = Expand(f, t) r = ReduceMax(a)", "n"),
        ("a = Range(s0, n, m) r = Shape(a)", "(m + n - 1)//m"),
        ("a = Slice(x, zero, far, zero, t) r = Shape(a)", "(m + n - 1)//m"),
        ("a = Range(s0, n, s1) b = Add(a, m) r = Gather(b, end)", "m + n - 1"),
        ("a = Range(s0, n, s1) b = Mul(a, s2) c = Slice(b, last, far) r = Gather(c, s0)", "2*n - 2"),
        ("a = Expand(m, s) b = CumSum(a, s0) r = Gather(b, end)", "m*n"),
        ("a = Unsqueeze(x, one) b = Squeeze(a) c = Mul(b, half) d = Relu(c) r = Size(d)", "n"),
        ("a = ArgMax(x) b = Min(a, one) c = Concat<axis = 0>(b, last) d = Reshape(x, c) r = Size(d)", "n"),
    ],
)
def test_spellings(body, expected):
    assert size_of(body) == [expected]


def test_clip_with_its_limits_as_attributes():
    assert size_of("r = Clip<min = 2.0, max = 5.0>(f)", WITH_EMPTY, opset=10) == ["Min(Max(n, 2), 5)"]


def test_a_reshape_to_several_differences():
    model = parse(
        """g (float[n,m] x) => (float[] y) {
        s = Shape(x) t = Sub(s, ones) a = Slice(x, ones, s) y = Reshape(a, t) }""",
        ones=[1, 1],
    )
    assert check_inference(model, *SIZES)["y"] == ["n - 1", "m - 1"]


def test_squeeze_takes_an_axis_twice():
    model = parse("g (float[1,n] x, int64[2] axes) => (float[] y) { y = Squeeze(x, axes) }")
    check_inference(model, {"n": 1, "axes": [0, 1]}, {"n": 3, "axes": [0, 0]}, exact=False)


@pytest.mark.parametrize("ceil_mode", [0, 1])
def test_a_pool_that_pads_to_same_with_a_stride_above_its_kernel(ceil_mode):
    pool = f'MaxPool<auto_pad = "SAME_UPPER", kernel_shape = [1], strides = [3], ceil_mode = {ceil_mode}>'
    model = parse(f"g (float[1,1,n] x) => (float[] y) {{ y = {pool}(x) }}")
    assert check_inference(model, *({"n": n} for n in (1, 4, 7)))["y"] == [1, 1, "(n + 2)//3"]


def choice(condition, then_node, else_node, output):
    then_branch = f"then_branch = a () => ({output} p) {{ p = {then_node} }}"
    return f"c = {condition} u = If(c) <{then_branch}, else_branch = b () => ({output} q) {{ q = {else_node} }}>"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (choice("Greater(s, three)", "Slice(x, zero, three)", "Neg(x)", "float[?]") + " r = Size(u)", "Min(n, 3)"),
        (choice("Greater(n, m)", "Identity(n)", "Identity(m)", "int64") + " r = Identity(u)", "Max(m, n)"),
        (choice("Equal(n, s1)", "Squeeze(x, zero)", "Neg(x)", "float[]") + " r = Size(u)", "n"),
        (choice("Less(n, m)", "Expand(n, t)", "Expand(m, t)", "int64[?]") + " r = ReduceMax(u)", "Min(m, n)"),
    ],
)
def test_what_branches_have_in_common(body, expected):
    assert size_of(body) == [expected]


def counting(head, step):
    signature = "(int64 i, bool go, int64 k) => (bool on, int64 next)"
    return f"{head} <body = b {signature} {{ {step} }}>"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (counting("r = Loop(n, , m)", "on = Identity(go) next = Add(k, s2)"), "m + 2*n"),
        (counting("c = Less(s0, n) r = Loop(never, c, s0)", "next = Add(k, s1) on = Less(next, n)"), "n"),
        (counting("c = Less(s0, n) r = Loop(, c, s0)", "next = Add(k, s2) on = Less(next, n)"), "2*((n + 1)//2)"),
        (counting("r = Loop(never, , s0)", "next = Add(k, s1) on = Less(next, n)"), "Max(n, 1)"),
        (counting("r = Loop(m, , s0)", "next = Add(k, s1) on = Less(i, n)"), "Min(m, n + 1)"),
    ],
)
def test_loops_that_count(body, expected):
    assert size_of(body, WITH_EMPTY) == [expected]


def test_a_reshape_to_sizes_from_data_keeps_both_its_names_and_its_count():
    model = parse(
        """g (float[n,6] x, int64[2] target) => (float[] y, float[] z) {
        a = Reshape(x, target) y = Reshape(a, last) z = Reshape(a, rows) }""",
        last=[-1],
        rows=[0, -1],
    )
    dims = check_inference(model, {"n": 2, "target": [3, 4]}, {"n": 1, "target": [-1, 2]}, exact=False)
    assert (dims["y"], dims["z"]) == (["6*n"], dims["a"])

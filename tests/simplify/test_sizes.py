import numpy as np
import pytest

import symdims
from tests.simplify.support import FILLED, NO_FUSIONS, ops_left, simplified
from tests.support import assert_same_outputs, dims_of, load, op_counts, parse, stored_feeds


@pytest.mark.parametrize("opset", [13, 21])
def test_a_size_is_read_once_from_the_earliest_value(opset):
    text = """g (float[a,b] x) => (int64[2] y) {
        t = Transpose(x)  s = Shape(t)  n = Gather(s, zero)  u = Sin(t)  v = Shape(u)  m = Gather(v, zero)
        y = Concat<axis=0>(n, m) }"""
    result = simplified(parse(text, opset, zero=[0]))
    assert [node.input[0] for node in result.graph.node if node.op_type == "Shape"] == ["x"]
    assert op_counts(result).keys() <= {"Shape", "Gather", "Concat"}
    assert op_counts(result)["Gather"] == (opset < 15)


def test_a_sum_of_input_dims_is_added_up():
    text = "g (float[a] x, float[b] z) => (int64[1] y) { c = Concat<axis=0>(x, z)  y = Shape(c) }"
    assert ops_left(text) == "Add Shape Shape"


def test_a_size_that_depends_on_data_is_read_where_it_arises():
    text = """g (float[a] x) => (int64[1] y) {
        r = Relu(x)  n = NonZero(r)  t = Transpose(n)  f = Cast<to=1>(t)  y = Shape<end=1>(f) }"""
    assert ops_left(text) == "NonZero Relu Shape"


def test_truncating_division_and_broadcast_sizes_keep_their_values():
    text = """g (float[a] x, float[b] z) => (int64[1] y, int64[1] wide) {
        s = Shape(x)  d = Sub(s, three)  y = Div(d, two)  m = Add(x, z)  n = Sin(m)  wide = Shape(n) }"""
    sizes = [{"a": 0, "b": 1}, {"a": 1, "b": 0}, {"a": 2, "b": 2}, {"a": 1, "b": 4}, {"a": 6, "b": 1}]
    assert op_counts(simplified(parse(text, two=[2], three=[3]), sizes))["Sin"] == 0


def test_no_scatter_builds_a_shape():
    text = """g (float[a,b] x) => (float[2,2] y) {
        s = Shape(x)  row = Unsqueeze(s, zero)  table = ScatterND(blank, second, row)  y = Cast<to=1>(table) }"""
    assert "ScatterND" not in ops_left(text, zero=[0], blank=[[7, 8], [0, 0]], second=[[1]])


def test_an_optional_is_not_asked_for_its_shape():
    text = (
        """g (optional(float[a]) maybe) => (int64[1] y) { x = OptionalGetElement(maybe)  s = Sin(x)  y = Shape(s) }"""
    )
    result = symdims.optimize(parse(text))
    assert [node.op_type for node in result.graph.node] == ["OptionalGetElement", "Shape"]


@pytest.mark.parametrize(("factor", "wraps"), [(2, 0), (2**31 - 1, 1)])
def test_sizes_leave_int32_unless_they_wrap(factor, wraps):
    text = """g (float[a,b] x) => (int64[2] y) {
        s = Shape(x)  n = Cast<to=6>(s)  p, q = Split<num_outputs=2>(n)  m = Mul(q, factor)
        c = Concat<axis=0>(m, p)  y = Cast<to=7>(c) }"""
    assert ("Cast" in ops_left(text, factor=np.int32([factor]))) == wraps


def test_scalar_sizes_are_computed_as_vectors():
    text = """g (float[a,b] x) => (int64[1] y) {
        s = Shape(x)  n = Gather(s, one)  m = Mod(n, four)  d = Sub(four, m)  y = Unsqueeze(d, front) }"""
    assert ops_left(text, one=1, four=4, front=[0]) == "Mod Shape Sub"


@pytest.mark.parametrize(
    ("sizes", "mode", "is_constant"),
    [
        ("Mul(s, twice)", "half_pixel", True),
        ("Mul(s, twice)", "align_corners", True),
        ("Mul(s, twice)", "tf_crop_and_resize", False),
        ("Add(s, more)", "half_pixel", False),
    ],
)
def test_a_resize_by_a_fixed_factor_gets_constant_scales(sizes, mode, is_constant):
    text = f"""g (float[a,b] x) => (float[?,?] y) {{
        s = Shape(x)  t = {sizes}  y = Resize<mode="linear", coordinate_transformation_mode="{mode}">(x, roi, , t) }}"""
    left = ops_left(text, FILLED, twice=[1, 2], more=[0, 1], roi=np.float32([0, 0, 1, 0.5]))
    assert (left == "Resize") == is_constant


BRANCHES = """g (float[a,b] x) => (float[?,?] y) {{
    n = Shape<end=1>(x)  c = Greater(n, limit)
    r = If(c) <then_branch = yes () => (float[?,?] out) <float[1] k = {{3}}> {{ {then} }},
               else_branch = no () => (float[?,?] out) {{ t = Cos(x)  out = Identity(t) }}>
    y = Tanh(r) }}"""


def test_a_decided_if_is_inlined():
    assert ops_left(BRANCHES.format(then="t = Mul(x, k)  out = Sin(t)"), limit=[-1]) == "Mul Sin Tanh"


def test_inlined_names_do_not_collide():
    branch = """If(yes) <then_branch = p () => (float[?] o) {{ t = {}(x)  o = Tanh(t) }},
        else_branch = q () => (float[?] o) {{ o = Neg(x) }}>"""
    text = f"g (float[a] x) => (float[a] y) {{ l = {branch.format('Sin')}  r = {branch.format('Cos')}  y = Add(l, r) }}"
    assert ops_left(text, yes=True) == "Add Cos Sin Tanh Tanh"


def test_an_undecided_if_is_simplified_inside():
    then = "s = Shape(x)  r0 = Reshape(x, s)  out = Mul(r0, k)"
    assert ops_left(BRANCHES.format(then=then), limit=[1]) == "Cos Greater If Mul Shape Tanh"


def test_what_holds_in_a_branch_stays_there():
    text = """g (float[a,b] x) => (float[?,?] y, float[?,?] after) {
        n = Shape<end=1>(x)  c = Equal(n, one)
        y = If(c) <then_branch = yes () => (float[?,?] p) { s = Slice(x, zero, one, zero)  p = Sin(s) },
                   else_branch = no () => (float[?,?] q) { q = Cos(x) }>
        after = Slice(x, zero, one, zero) }"""
    assert ops_left(text, zero=[0], one=[1]) == "Cos Equal If Shape Sin Slice"


@pytest.mark.parametrize(("opset", "reads"), [(13, "Gather If Shape"), (21, "If Shape Shape")])
def test_a_shape_that_is_partly_known_in_a_branch_is_read_whole(opset, reads):
    text = """g (float[a,b] x, float[b] z) => (float[?] y) {
        first = Shape(z)  c = Equal(first, three)
        y = If(c) <then_branch = yes () => (float[?] p) { s = Shape(x)  p = Cast<to=1>(s) },
                   else_branch = no () => (float[?] q) { q = Cos(z) }> }"""
    assert ops_left(text, opset=opset, three=[3]) == f"Cast Cos Equal {reads}"


def test_a_size_that_changes_in_a_loop_is_read_on_every_turn():
    text = """g (float[a] x) => (float[?] y) {
        y = Loop(turns, yes, x) <body = turn (int64 i, bool go, float[?] v) => (bool on, float[?] w) {
            on = Identity(go)  m = Neg(v)  s = Shape(m)  f = Cast<to=1>(s)  w = Concat<axis=0>(v, f) }> }"""
    assert ops_left(text, FILLED, turns=17, yes=True) == "Cast Concat Identity Loop Shape"


@pytest.mark.parametrize("name", ["corpus/llama.ts", "corpus/rf_detr.ts", "corpus/d_fine.ts"])
def test_pinned_dims_leave_no_shape_arithmetic(name):
    model, inputs = load(name), stored_feeds(name)[0]
    pairs = [pair for info in model.graph.input for pair in zip(dims_of(info), inputs[info.name].shape)]
    result = symdims.optimize(model, dims={dim: n for dim, n in pairs if isinstance(dim, str)}, skip=NO_FUSIONS)
    assert not op_counts(result).keys() & {"Shape", "Range"}
    assert_same_outputs(model, result, [inputs], 1e-3)

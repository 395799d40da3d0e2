import numpy as np
import pytest

from tests.simplify.support import FILLED, SIZES, ops_left

END = 2**63 - 1
# The index pairs of `x[:, columns]`, as TorchScript builds them.
PAIRS = """s = Shape(x)  n = Gather(s, zero)  m = Gather(s, one)  rows = Range(zero, n, one)  all = Range(zero, m, one)
    columns = {columns}  part = Gather<axis=1>(x, columns)  shape = Shape(part)
    r = Unsqueeze(rows, second)  re = Expand(r, shape)  ce = Expand(columns, shape)
    ru = Unsqueeze(re, last)  cu = Unsqueeze(ce, last)  pairs = Concat<axis=-1>(ru, cu)"""
NUMBERS = {"zero": 0, "one": 1, "first": [0], "second": [1], "last": [-1], "two": [2], "end": [END], "back": [-2]}


def left_of(body, width="b", sizes=SIZES, **weights):
    return ops_left(f"g (float[a,{width}] x) => (float[?,?] y) {{ {body} }}", sizes, **NUMBERS, **weights)


@pytest.mark.parametrize(
    ("columns", "width", "left"),
    [
        ("Slice(all, second, end)", "b", "Concat Slice"),
        ("Slice(all, first, last)", "b", "Concat Slice"),
        ("Slice(all, back, end)", "b", "Concat Slice"),
        ("Slice(all, second, last)", 5, "Concat Slice Slice"),
        ("Slice(all, second, end, first, two)", 6, "Concat Gather"),
    ],
)
def test_a_slice_assignment_needs_no_scatter(columns, width, left):
    found = left_of(f"{PAIRS.format(columns=columns)}  u = Sin(part)  y = ScatterND(x, pairs, u)", width).split()
    assert "ScatterND" not in found
    assert all(found.count(op) >= left.split().count(op) for op in left.split())


@pytest.mark.parametrize(
    ("columns", "reduction"),
    [("Slice(all, second, end)", "add"), ("Identity(apart)", "none"), ("Slice(all, last, first, first, last)", "none")],
)
def test_other_scatters_stay(columns, reduction):
    body = f'{PAIRS.format(columns=columns)}  u = Sin(part)  y = ScatterND<reduction="{reduction}">(x, pairs, u)'
    assert "ScatterND" in left_of(body, 5, apart=[0, 1, 3])


def test_an_index_out_of_range_does_not_lengthen_an_empty_tensor():
    body = """s = Shape<end=1>(x)  shape = Concat<axis=0>(s, second)  places = Expand(two, shape)
        u = ConstantOfShape(shape)  y = ScatterElements<axis=1>(x, places, u)"""
    assert "Scatter" not in left_of(body, sizes=[{"a": 2, "b": 3}, {"a": 1, "b": 5}, {"a": 0, "b": 1}])


def test_a_box_with_two_open_sides_is_assigned():
    indices = np.stack(np.meshgrid([1, 2], [2, 3], indexing="ij"), -1)
    text = "g (float[4,5,a] x, float[2,2,a] u) => (float[4,5,a] y) { y = ScatterND(x, indices, u) }"
    assert "ScatterND" not in ops_left(text, indices=indices)
    assert "ScatterND" in ops_left(text, indices=indices.transpose(1, 0, 2))


@pytest.mark.parametrize(("reduction", "count"), [("none", 1), ("add", 2)])
def test_a_scatter_to_the_same_places_overwrites(reduction, count):
    text = f"""g (float[3,b] x, float[2,b] z) => (float[3,b] y) {{
        p = ScatterND(x, rows, z)  y = ScatterND<reduction="{reduction}">(p, rows, z) }}"""
    assert ops_left(text, FILLED, rows=[[2], [0]]).count("ScatterND") == count


def test_the_transposes_around_a_scatter_go_with_it():
    body = """p = Slice(x, first, two, last)  u = Sin(p)  t = Transpose(x)  v = Transpose(u)
        s = ScatterND(t, rows, v)  y = Transpose(s)"""
    assert left_of(body, 5, rows=[[0], [1]]) == "Concat Sin Slice Slice"


def test_a_gathered_box_is_a_slice():
    assert "GatherND" not in left_of(f"{PAIRS.format(columns='Slice(all, first, last)')}  y = GatherND(x, pairs)")


@pytest.mark.parametrize(("stride", "is_dropped"), [("m", True), ("one", False)])
def test_a_flat_index_of_every_element_is_dropped(stride, is_dropped):
    body = f"""{PAIRS.format(columns="Identity(all)")}
        offsets = Mul(r, {stride})  flat = Add(offsets, all)  v = Reshape(x, last)  y = Gather(v, flat)"""
    assert ("Gather" not in left_of(body, sizes=FILLED)) == is_dropped


@pytest.mark.parametrize(("fill", "is_range"), [(1, True), (-3, True), (0, False)])
def test_the_places_of_ones_are_a_range(fill, is_range):
    text = f"""g (float[a] x) => (int64[1,?] y) {{
        s = Shape(x)  ones = ConstantOfShape<value=float[1] {{{fill}}}>(s)  y = NonZero(ones) }}"""
    assert ("Range" in ops_left(text)) == is_range


@pytest.mark.parametrize("dtype", ["float", "float16"])
@pytest.mark.parametrize(("fill", "factor", "is_idle"), [(1, -1e4, True), (0, -1e4, False), (1, -np.inf, False)])
def test_a_mask_of_ones_is_dropped(dtype, fill, factor, is_idle):
    text = f"""g ({dtype}[a,b] x) => ({dtype}[a,b] y) {{
        s = Shape<start=1>(x)  mask = Expand(fill, s)  hidden = Sub(one, mask)  bias = Mul(hidden, factor)
        row = Unsqueeze(bias, front)  r = Add(x, row)  y = Neg(r) }}"""
    number = np.float32 if dtype == "float" else np.float16
    assert (ops_left(text, fill=number(fill), one=number(1), factor=number(factor), front=[0]) == "Neg") == is_idle


@pytest.mark.parametrize(("fmod", "lower", "is_floor"), [(0, 1, True), (0, 2, False), (1, 1, False)])
def test_a_floor_division_needs_no_choice(fmod, lower, is_floor):
    text = f"""g (int64[6] x) => (int64[6] y) {{
        q = Div(x, three)  n = Less(x, zero)  m = Mod<fmod={fmod}>(x, three)  e = Equal(m, zero)  i = Not(e)
        c = And(n, i)  l = Sub(q, lower)  y = Where(c, l, q) }}"""
    left = ops_left(text, [{"x": [-7, -6, -1, 0, 2, 7]}], three=3, zero=0, lower=lower)
    assert (left == "Div Mod Sub") == is_floor


@pytest.mark.parametrize(("other", "is_choice"), [("Not(flag)", True), ("Not(second)", False)])
def test_a_blend_of_integers_is_a_choice(other, is_choice):
    text = f"""g (int32[a,b] x, int32[b] z, bool[a,b] flag, bool[a,b] second) => (int32[a,b] y) {{
        n = {other}  p = Cast<to=6>(flag)  q = Cast<to=6>(n)  u = Mul(p, x)  v = Mul(z, q)  y = Add(v, u) }}"""
    assert (ops_left(text) == "Where") == is_choice


@pytest.mark.parametrize(
    ("body", "left"),
    [
        ("p, q = Split<axis=1, num_outputs=2>(x)  r = Concat<axis=-1>(p, q)", ""),
        ("p, q = Split<axis=1, num_outputs=2>(x)  r = Concat<axis=1>(q, p)", "Concat Split"),
        ("p = Slice(x, first, two, last)  q = Slice(x, two, end, last)  r = Concat<axis=1>(p, q)", ""),
        (
            "p = Slice(x, first, two, last)  q = Slice(x, second, end, last)  r = Concat<axis=1>(p, q)",
            "Concat Slice Slice",
        ),
        ("p = Slice(x, second, two, last)  q = Squeeze(p, last)  r = Mul(q, blank)", "Gather Mul"),
        ("p = Unsqueeze(x, first)  q = Sin(p)  c = Concat<axis=0>(q, p)  r = Gather(c, one)", ""),
        ("p = Slice(x, first, second, last)  t = Tile(p, wide)  r = Mul(x, t)", "Mul Slice"),
        ("p = Slice(x, first, two, last)  t = Tile(p, twice)  r = Mul(x, t)", "Mul Slice Tile"),
    ],
)
def test_what_is_cut_and_joined(body, left):
    found = left_of(f"{body}  y = Tanh(r)", 4, blank=(2, 1), wide=[1, 4], twice=[1, 2])
    assert found.replace("Tanh", "").split() == left.split()


@pytest.mark.parametrize(("axes", "count"), [("second", 1), ("first", 2)])
def test_chunks_get_their_common_new_axis_at_once(axes, count):
    text = f"""g (float[a,4] x) => (float[?,?,?] y, float[?,?,?] z) {{
        p, q = Split<axis=1, num_outputs=2>(x)  y = Unsqueeze(p, second)  z = Unsqueeze(q, {axes}) }}"""
    assert ops_left(text, first=[0], second=[1]).count("Unsqueeze") == count

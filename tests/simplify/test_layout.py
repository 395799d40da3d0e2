import pytest

from tests.simplify.support import FILLED, constant, ops_left, simplified
from tests.support import parse

DIMS = "a = Shape<end=1>(x)  b = Shape<start=1, end=2>(x)"


def graph(body, rank, inputs="float[a,b,6] x"):
    return f"g ({inputs}) => (float[{','.join('?' * rank)}] y) {{ {DIMS}  {body}  y = Sin(r) }}"


@pytest.mark.parametrize(
    ("entries", "target"),
    [("a, b, two, three", [0, 0, 2, 3]), ("ab, six", [-1, 6]), ("ab, two, three", [-1, 2, 3])],
)
def test_a_computed_target_becomes_constant(entries, target):
    body = f"ab = Mul(a, b)  to = Concat<axis=0>({entries})  r = Reshape<allowzero=1>(x, to)"
    result = simplified(parse(graph(body, len(target)), two=[2], three=[3], six=[6]))
    reshape, _ = result.graph.node
    assert constant(result, reshape.input[1]) == target


def test_minus_one_is_only_put_beside_dims_that_cannot_be_empty():
    body = "n = Mul(b, three)  to = Concat<axis=0>(a, n, two)  r = Reshape<allowzero=1>(x, to)"
    model = parse(graph(body, 3), two=[2], three=[3])
    assert "Concat" in [node.op_type for node in simplified(model).graph.node]
    result = simplified(model, FILLED, assume=["a >= 1"])
    assert constant(result, result.graph.node[0].input[1]) == [0, -1, 2]


@pytest.mark.parametrize(
    ("body", "rank", "left"),
    [
        ("s = Shape(x)  f = Flatten(x)  r = Reshape<allowzero=1>(f, s)", 3, "Sin"),
        ("u = Unsqueeze(x, zero)  r = Unsqueeze(u, two)", 5, "Sin Unsqueeze"),
        ("u = Unsqueeze(x, zero)  r = Transpose<perm=[1,0,2,3]>(u)", 4, "Sin Unsqueeze"),
        ("u = Unsqueeze(x, two)  r = Gather<axis=2>(u, first)", 3, "Sin"),
        ("n = Mul(b, six)  to = Concat<axis=0>(a, n)  r = Reshape<allowzero=1>(x, to)", 2, "Flatten Sin"),
        ("t = Transpose<perm=[1,2,0]>(x)  r = Transpose<perm=[2,0,1]>(t)", 3, "Sin"),
        ("t = Transpose<perm=[1,2,0]>(x)  r = Transpose(t)", 3, "Sin Transpose"),
        ("f = Flatten<axis=2>(x)  t = Transpose(f)  to = Concat<axis=0>(six, a, b)  r = Reshape<allowzero=1>(t, to)",
         3, "Sin Transpose"),
        ("f = Flatten<axis=2>(x)  t = Transpose(f)  to = Concat<axis=0>(six, b, a)  r = Reshape<allowzero=1>(t, to)",
         3, "Concat Flatten Reshape Shape Shape Sin Transpose"),
    ],
)  # fmt: skip
def test_chains(body, rank, left):
    assert ops_left(graph(body, rank), zero=[0], two=[2], six=[6], first=0) == left


def test_a_target_that_copies_a_dim_is_not_moved_to_another_input():
    body = "f = Flatten<axis=2>(x)  u = Unsqueeze(f, zero)  r = Reshape(u, to)"
    result = simplified(parse(graph(body, 4), zero=[0], to=[0, 0, 2, 3]))
    assert constant(result, result.graph.node[0].input[1]) == [1, -1, 2, 3]


@pytest.mark.parametrize("opset", [7, 11])
def test_axes_are_an_attribute_in_old_opsets(opset):
    text = "g (float[a,b] x) => (float[?,?,?,?] y) { u = Unsqueeze<axes=[0]>(x)  y = Unsqueeze<axes=[3]>(u) }"
    assert ops_left(text, opset=opset) == "Unsqueeze"


@pytest.mark.parametrize(
    ("attributes", "left"), [("", "Add MatMul Sin"), ("<alpha=2.0>", "Concat Gemm Reshape Reshape Shape Shape Sin")]
)
def test_a_matrix_product_needs_no_flattening(attributes, left):
    body = f"""f = Reshape(x, rows)  m = Gemm{attributes}(f, w, bias)
        to = Concat<axis=0>(a, b, five)  r = Reshape<allowzero=1>(m, to)"""
    assert ops_left(graph(body, 3), rows=[-1, 6], w=(6, 5), bias=(5,), five=[5]) == left


@pytest.mark.parametrize(
    ("body", "left"),
    [
        ("s = Shape(x)  r = Expand(x, s)", "Sin"),
        ("s = Shape(x)  e = Expand(z, s)  r = Add(x, e)", "Add Sin"),
        ("s = Shape(x)  e = Expand(z, s)  r = Add(z, e)", "Add Expand Shape Sin"),
        ("s = Shape(x)  e = Expand(z, s)  r = Mul(e, e)", "Expand Mul Shape Sin"),
        ("s = Shape(x)  e = ConstantOfShape<value=float[1] {3}>(s)  r = Sub(e, x)", "Sin Sub"),
        ("s = Shape(x)  e = ConstantOfShape<value=float[1] {1}>(s)  r = Mul(e, x)", "Sin"),
        ("s = Shape(x)  e = ConstantOfShape<value=float[1] {1}>(s)  r = Mul(e, z)", "ConstantOfShape Mul Shape Sin"),
        ("to = Concat<axis=0>(two, b, two)  r = Expand(z, to)", "Expand Sin"),
        ("r = Tile(x, ones)", "Sin"),
    ],
)
def test_expansions(body, left):
    assert ops_left(graph(body, 3, "float[a,b,6] x, float[b,1] z"), two=[2], ones=[1, 1, 1]) == left


@pytest.mark.parametrize(
    ("body", "left"),
    [
        ("r = Slice(x, zero, b, one)", "Sin"),
        ("r = Slice(x, zero, a, one)", "Shape Sin Slice"),
        ("r = Slice(x, last, least, one, last)", "Sin Slice"),
        ("r = Slice(x, one, b, one)", "Sin Slice"),
        ("n = Sub(b, one)  r = Slice(x, zero, n, one)", "Sin Slice"),
        ("n = Sub(b, three)  r = Slice(x, zero, n, one)", "Shape Sin Slice Sub"),
        ("c = Concat<axis=1>(x,x,x) p = Pad(c,tail) n = Mul(b,three) r = Slice(p,zero,n,one)", "Concat Pad Sin Slice"),
        ("s = Slice(x, one, last, zero)  r = Slice(s, one, last, one)", "Sin Slice"),
        ("s = Slice(x, one, last, one)  r = Slice(s, one, last, one)", "Sin Slice Slice"),
        ("r = Pad(x, none)", "Sin"),
        ("r = Pad(x, shift)", "Pad Sin"),
        ("e = Slice(x, zero, zero, one)  r = Concat<axis=1>(e, x, e)", "Sin"),
        ("n = Neg(x)  c = Concat<axis=1>(x, n)  r = Concat<axis=-2>(c, x)", "Concat Neg Sin"),
        ("n = Neg(x)  c = Concat<axis=1>(x, n)  r = Slice(c, zero, b, one)", "Sin"),
        ("n = Neg(x)  c = Concat<axis=2>(x, n)  p, r = Split<axis=2, num_outputs=2>(c)", "Neg Sin"),
        ("n = Neg(x)  c = Concat<axis=2>(x, n)  r = Slice(c, three, nine, last)", "Concat Neg Sin Slice"),
    ],
)  # fmt: skip
def test_slices_pads_and_concats(body, left):
    numbers = {"zero": [0], "one": [1], "three": [3], "nine": [9], "last": [-1], "least": [-(2**63)]}
    pads = {"none": [0] * 6, "shift": [0, 0, 1, 0, 0, -1], "tail": [0, 0, 0, 0, 2, 0]}
    assert (
        ops_left(graph(body, 3), FILLED if "tail" in body else (*FILLED, {"a": 2, "b": 0}), **numbers, **pads) == left
    )


@pytest.mark.parametrize(("opset", "split"), [(11, "Split<axis=1, split=[2,0,4]>(x)"), (13, "Split<axis=1>(x, sizes)")])
def test_a_chunk_of_zero_width_is_dropped(opset, split):
    text = (
        f"g (float[a,6] x) => (float[a,6] y, float[a,0] gap) {{ p, gap, q = {split}  y = Concat<axis=1>(q, gap, p) }}"
    )
    nodes = {node.op_type: node for node in simplified(parse(text, opset, sizes=[2, 0, 4])).graph.node}
    assert len(nodes["Split"].output) == len(nodes["Concat"].input) == 2


@pytest.mark.parametrize(
    ("columns", "left"),
    [("i, j", "Sin"), ("j, i", "Concat Expand Expand Range Reshape Reshape ScatterND Shape Sin Squeeze")],
)
def test_an_assignment_to_the_whole_tensor_is_its_update(columns, left):
    body = f"""n = Squeeze(a)  all = Range(start, n, step)  to = Concat<axis=0>(a, a, one)
        down = Reshape(all, column)  across = Reshape(all, row)  i = Expand(down, to)  j = Expand(across, to)
        places = Concat<axis=-1>({columns})  r = ScatterND(x, places, z)"""
    text = graph(body, 2, "float[a,a] x, float[a,a] z")
    found = ops_left(text, start=0, step=1, one=[1], column=[-1, 1, 1], row=[-1, 1])
    assert set(found.split()) == set(left.split())


@pytest.mark.parametrize(("rows", "left"), [([[0], [1]], "Sin"), ([[1], [0]], "GatherND Sin")])
def test_a_gather_of_everything_in_order_is_dropped(rows, left):
    assert ops_left(graph("r = GatherND(x, rows)", 2, "float[2,b] x"), FILLED, rows=rows) == left

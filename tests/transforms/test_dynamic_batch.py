"""Each row of a freed batch is what the original gives for that row."""

import numpy as np
import onnx_ir as ir
import pytest

import symdims
from tests.support import (
    assert_claims_hold,
    assert_same_outputs,
    feed,
    load,
    op_counts,
    parse,
    session,
    shapes,
    stored_feeds,
)

W = {"w": (4, 4)}
STATE = {"h": (1, 1, 3), "w": (1, 9, 4), "r": (1, 9, 3)}
BODY = """b (int64 i, bool go, float[B,4] s) => (bool on, float[B,4] t, float[B,4] o) {
    on = Identity(go)  e = Gather<axis=1>(x, i)  m = MatMul(s, w)  t = Add(m, e)  o = Tanh(t) }"""
BRANCHES = "then_branch = a () => (float[B,4] p) { p = Relu(x) }, else_branch = b () => (float[B,4] q) { q = Neg(k) }"


def model_of(inputs, nodes, batch, opset=21, **weights):
    """B stands for the batch, and a function for a constant that depends on it."""
    given = {name: each(batch) if callable(each) else each for name, each in weights.items()}
    arrays = {name: each if type(each) is tuple else np.array(each) for name, each in given.items()}
    return parse(f"g ({inputs}) => (y) {{ {nodes} }}".replace("[B", f"[{batch}"), opset, **arrays)


def case(name, inputs, nodes, result, batches=(1, 2), **weights):
    """`result` are the dims of the freed output."""
    return [pytest.param(model_of(inputs, nodes, n, **weights), n, result, id=f"{name}-{n}") for n in batches]


def freed(model, **options):
    return symdims.optimize(model, dynamic_axes={each.name: [0] for each in model.graph.input}, **options)


def floats(*numbers):
    return np.array(numbers, np.float32)


X, M, IDS = "float[B,3,4] x", "float[B,4] x", "float[B,3,4] x, int64[B] i"
CASES = [
    *case(
        "flat",
        X,
        "f = Reshape(x, s) g = Gemm(f, w) y = Reshape(g, t)",
        "batch 3 4",
        s=[-1, 4],
        t=lambda n: [n, 3, 4],
        **W,
    ),
    *case(
        "heads-behind-length",
        X,
        "t = Transpose<perm=[1,0,2]>(x) h = Reshape(t, s) u = Transpose<perm=[1,0,2]>(h) "
        "v = Transpose<perm=[1,2,0]>(h) p = MatMul(u, v) y = Reshape(p, z)",
        "batch 2 3 3",
        s=lambda n: [3, 2 * n, 2],
        z=lambda n: [n, 2, 3, 3],
    ),
    *case(
        "implicit-einsum",
        X,
        'f = Reshape(x, s) h = Relu(f) g = Einsum<equation="ik, ij">(f, h) y = Reshape(g, t)',
        "batch 4 4",
        [1],
        s=[3, 4],
        t=[1, 4, 4],
    ),
    *case(
        "attention-scale",
        "float[B,3,16] x",
        "t = Transpose<perm=[0,2,1]>(x) p = MatMul(x, t) s = Mul(p, k) y = Softmax(s)",
        "batch 3 3",
        [4],
        k=np.float32(0.25),
    ),
    *case("mean-of-as-many", X, "s = ReduceSum(x, a) y = Div(s, k)", "batch 1 4", [3], a=[1], k=np.float32(3)),
    *case("token", X, "y = Concat<axis=1>(c, x)", "batch 4 4", c=lambda n: np.tile(floats(1, 2, 3, 4), (n, 1, 1))),
    *case("expand", "float[B,1,4] x", "y = Expand(x, t)", "batch 5 4", t=lambda n: [n, 5, 4]),
    *case("resize", "float[B,1,2,2] x", 'y = Resize(x, "", "", t)', "batch 1 3 5", t=lambda n: [n, 1, 3, 5]),
    *case("shape", X, "s = Shape(x) o = ConstantOfShape(s) y = Concat<axis=2>(x, o)", "batch 3 8"),
    *case(
        "state",
        X,
        't = Transpose<perm=[1,0,2]>(x) e = Expand(h, s) o, y = GRU<hidden_size=3>(t, w, r, "", "", e)',
        "1 batch 3",
        s=lambda n: [1, n, 3],
        **STATE,
    ),
    *case(
        "window-mask",
        "float[B,6,4] x",
        "v = Reshape(x, s) a = Add(v, m) p = Softmax(a) y = Reshape(p, t)",
        "batch 6 4",
        s=[-1, 2, 4],
        m=lambda n: np.tile(np.arange(24, dtype=np.float32).reshape(3, 2, 4) % 5, (n, 1, 1)),
        t=[-1, 6, 4],
    ),
    *case(
        "twice",
        M,
        "n = Neg(x) c = Concat<axis=0>(x, n) e = Gemm(c, w) a, b = Split(e, s) y = Mul(a, b)",
        "batch 4",
        s=lambda n: [n, n],
        **W,
    ),
    *case(
        "offsets",
        IDS,
        "f = Reshape(x, s) j = Add(i, o) y = Gather(f, j)",
        "batch 4",
        s=[-1, 4],
        o=lambda n: np.arange(n) * 3,
    ),
    *case(
        "row-numbers",
        IDS,
        "u = Unsqueeze(i, a) j = Concat<axis=1>(o, u) y = GatherND(x, j)",
        "batch 4",
        a=[1],
        o=lambda n: np.arange(n)[:, None],
    ),
    *case(
        "scatter",
        "float[B,4] x, int64[B,1] i",
        "j = Concat<axis=1>(o, i) y = ScatterND(z, j, x)",
        "batch 3 4",
        o=lambda n: np.arange(n)[:, None],
        z=lambda n: np.zeros((n, 3, 4), np.float32),
    ),
    *case(
        "masked-fill",
        "float[B,3,4] x, bool[B,3,4] m",
        "n = NonZero(m) j = Transpose(n) s = Shape<start=1>(n) u = Expand(v, s) y = ScatterND(x, j, u)",
        "batch 3 4",
        v=np.float32(2),
    ),
    *case(
        "loop",
        X,
        f'l, y = Loop<body={BODY}>(n, "", z)',
        "3 batch 4",
        n=3,
        z=lambda n: np.zeros((n, 4), np.float32),
        **W,
    ),
    *case(
        "vector", M, "v = Squeeze(x, a) p = MatMul(v, w) s = Softmax(p) y = Unsqueeze(s, a)", "batch 4", [1], a=[0], **W
    ),
    *case(
        "own-matrices",
        X,
        "v = Squeeze(x, a) p = Gemm<transB=1, alpha=2.0>(v, v) y = Unsqueeze(p, a)",
        "batch 3 3",
        [1],
        a=[0],
    ),
    *case(
        "own-vectors",
        M,
        'v = Squeeze(x, a) p = Einsum<equation="i,j->ij">(v, v) y = Unsqueeze(p, a)',
        "batch 4 4",
        [1],
        a=[0],
    ),
    *case(
        "own-indices",
        "float[B,3,4] x, int64[B,2] i",
        "j = Squeeze(i, a) y = Gather<axis=2>(x, j)",
        "batch 3 2",
        [1],
        a=[0],
    ),
    *case("first-row", X, "r = Gather(x, a) s = Softmax<axis=0>(r) y = Unsqueeze(s, b)", "batch 3 4", [1], a=0, b=[0]),
]


@pytest.mark.parametrize(("model", "old", "dims"), CASES)
def test_each_row_is_what_the_original_gives(model, old, dims):
    result = freed(model)
    assert " ".join(map(str, shapes(result)["y"])) == dims
    original, axis = session(model), dims.split().index("batch")
    for size in (1, 5):
        arrays = feed(result, batch=size)
        assert_claims_hold(result, [arrays], exact=True)
        rows = [{name: x.take([row] * old, 0) for name, x in arrays.items()} for row in range(size)]
        expected = np.concatenate([original.run(None, row)[0].take([0], axis) for row in rows], axis)
        for optimized in (False, True):
            np.testing.assert_allclose(session(result, optimized).run(None, arrays)[0], expected, 1e-4, 1e-5)
    assert op_counts(result)["Loop"] <= op_counts(model)["Loop"]
    assert freed(result) == result


@pytest.mark.parametrize("old", [1, 2])
def test_a_branch_that_all_rows_take(old):
    model = model_of(f"{M}, bool c", f"y = If<{BRANCHES}>(c)", old, k=lambda n: np.ones((n, 4), np.float32))
    result = symdims.optimize(model, dynamic_axes={"x": {0: "batch"}})
    x = feed(result, batch=3)["x"]
    for flag, expected in ((True, np.maximum(x, 0)), (False, -np.ones((3, 4)))):
        np.testing.assert_array_equal(session(result).run(None, {"x": x, "c": np.array(flag)})[0], expected)


REFUSED = [
    *case("mean", M, "[mean] m = ReduceMean(x, a) y = Sub(x, m)", "ReduceMean 'mean': .* rows may mix", a=[0]),
    *case("softmax", M, "[soft] y = Softmax<axis=0>(x)", "Softmax 'soft': .* rows may mix"),
    *case("pairs", M, "t = Transpose(x) [pairs] y = MatMul(x, t)", "MatMul 'pairs': .* rows may mix"),
    *case("squeezed", M, "[drop] y = Squeeze(x, a)", "output 'y' of Squeeze 'drop' has no place", [1], a=[0]),
    *case("flipped", M, "[flip] y = Gather(x, a)", "Gather 'flip': .* rows may mix", [2], a=[1, 0]),
    *case("by-row", M, "y = Add(x, k)", "constant 'k' differs from row to row", [2], k=(2, 4)),
    *case("numbers", "int64[B] x", "y = Add(x, k)", "constant 'k' differs from row to row", [2], k=[0, 3]),
    *case("stride", IDS, "f = Reshape(x, s) j = Add(i, o) y = Gather(f, j)", "rows may mix", [2], s=[-1, 4], o=[0, 2]),
    *case("pairs", "float[B] x", "u = Unsqueeze(x, a) [all] y = Add(u, x)", "Add 'all': .* rows may mix", a=[1]),
    *case(
        "numbered-state",
        "int64[B] x",
        "y = Loop<body = b (int64 i, bool g, int64[B] s) => (bool o, int64[B] t) { o = Identity(g) t = Add(s, x) }>"
        '(n, "", k)',
        "constant 'k' differs from row to row",
        [2],
        n=40,
        k=[0, 3],
    ),
    *case("share", M, "y = Div(x, k)", "constant 'k' .* computed from the exported batch", [3, 8], k=np.float32),
    *case(
        "measured-share",
        M,
        "s = Shape<end=1>(x) n = Cast<to=1>(s) [share] y = Div(x, n)",
        "Div 'share' computes with the number of rows",
    ),
    *case("search", M, "[search] y = NonZero(x)", "NonZero 'search': it is not known"),
    *case("paths", f"{M}, bool[B] c", f"[if] y = If<{BRANCHES}>(c)", "If 'if': rows may take different", [1], k=(1, 4)),
]


@pytest.mark.parametrize(("model", "old", "reason"), REFUSED)
def test_a_refusal_names_its_cause_and_changes_nothing(model, old, reason):
    given = ir.from_proto(model)
    before = ir.to_proto(given)
    with pytest.raises(symdims.SymdimsError, match=f"cannot free 'batch': .*{reason}"):
        symdims.optimize(given, dynamic_axes={each.name: [0] for each in model.graph.input})
    assert ir.to_proto(given) == before


def test_an_input_that_is_left_out_is_shared_by_all_rows_or_refused():
    one, two = (model_of("float[B,4] x, float[B,4] k", "y = Add(x, k)", n) for n in (1, 2))
    assert shapes(symdims.optimize(one, dynamic_axes={"x": [0]}))["k"] == [1, 4]
    with pytest.raises(symdims.SymdimsError, match="the input 'k' differs from row to row: free its batch too"):
        symdims.optimize(two, dynamic_axes={"x": [0]})


def test_an_output_that_is_named_joins_its_rows_on_that_axis():
    model = model_of(X, "y = Reshape(x, s)", 1, s=[3, 4])
    result = symdims.optimize(model, dynamic_axes={"x": {0: "batch"}, "y": {0: "batch"}})
    x = feed(result, batch=2)["x"]
    np.testing.assert_array_equal(session(result).run(None, {"x": x})[0], x.reshape(6, 4))


@pytest.mark.parametrize("old", [1, 2])
def test_a_wrong_axis_of_an_output_is_an_error(old):
    with pytest.raises(symdims.SymdimsError, match="the output 'y' has the batch on axis 0, and not on axis 1"):
        symdims.optimize(model_of(X, "y = Relu(x)", old), dynamic_axes={"x": [0], "y": {1: "batch"}})


def test_two_batches_are_freed_in_turn():
    model = model_of("float[B,4] a, float[B,4] b", "t = Transpose(b) y = MatMul(a, t)", 1)
    result = symdims.optimize(model, dynamic_axes={"a": {0: "text_batch"}, "b": {0: "image_batch"}})
    arrays = feed(result, text_batch=2, image_batch=3)
    np.testing.assert_allclose(session(result).run(None, arrays)[0], arrays["a"] @ arrays["b"].T, 1e-5, 1e-6)


@pytest.mark.parametrize(
    ("name", "old"),
    [
        ("bert.ts", 1),
        ("bert.dynamo", 2),
        ("gpt2.ts", 2),
        ("llama.dynamo", 1),
        ("torch_encoder.ts", 1),
        ("unet.ts", 2),
        ("loop.ts", 1),
    ],
)
def test_a_pinned_batch_comes_back(name, old):
    model = load(f"corpus/{name}")
    pinned = symdims.optimize(model, dims={"batch": old})
    assert "batch" not in str(shapes(pinned))
    result = freed(pinned)
    assert_same_outputs(model, result, stored_feeds(f"corpus/{name}"))
    before, after = op_counts(pinned), op_counts(result)
    assert after["Softmax"] == before["Softmax"] and after.total() <= 1.5 * before.total()


def test_a_tile_whose_repeats_are_an_input_is_refused():
    model = parse("g (float[7,1] x, int64[2] repeats) => (y) { y = Tile(x, repeats) }")
    with pytest.raises(symdims.SymdimsError, match="cannot free 'batch': Tile"):
        symdims.optimize(model, dynamic_axes={"x": {0: "batch"}})


def test_a_loop_without_an_iteration_keeps_the_fixed_sizes_of_its_result():
    model = parse("""g (float[1,4] x, int64 n) => (y) {
        last, y = Loop(n, , x) <body = b (int64 i, bool go, float[1,4] a) => (bool on, float[1,4] s, float[1,4] e) {
            on = Identity(go)  s = Sin(a)  e = Neg(s) }> }""")
    given = {"x": np.ones((1, 4), np.float32), "n": np.array(0)}
    (expected,) = session(model).run(None, given)
    (actual,) = session(symdims.optimize(model, dynamic_axes={"x": {0: "batch"}})).run(None, given)
    assert actual.size == 0 and actual.shape[2] == expected.shape[2] == 4

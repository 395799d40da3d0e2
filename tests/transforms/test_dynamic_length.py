"""A model that was built for one length, and freed, is the model that was built for another."""

import numpy as np
import pytest

import symdims
from tests.support import assert_claims_hold, feed, parse, session

X, IMAGE = "float[1,S,4] x", "float[1,2,S,6] x"
TABLE = np.random.default_rng(0).normal(size=(20, 4)).astype(np.float32)
SCORES = "t = Transpose<perm=[0,2,1]>(x) p = MatMul(x, t)"
OLD = 8


def built(inputs, nodes, weights, size):
    """S stands for the length, and a function for a constant that depends on it."""
    given = {name: each(size) if callable(each) else each for name, each in weights.items()}
    arrays = {name: each if type(each) is tuple else np.array(each) for name, each in given.items()}
    return parse(f"g ({inputs.replace('S', str(size))}) => (y) {{ {nodes} }}", **arrays)


def freed(inputs, nodes, weights, **more):
    model = built(inputs, nodes, weights, OLD)
    dims = {each.name: each.type.tensor_type.shape.dim for each in built(inputs, nodes, weights, 19).graph.input}
    axes = {name: {axis: "seq" for axis, dim in enumerate(own) if dim.dim_value == 19} for name, own in dims.items()}
    return symdims.optimize(model, dynamic_axes=axes | more)


def case(name, inputs, nodes, expected=None, **weights):
    return pytest.param(inputs, nodes, weights, expected, id=name)


def f32(array):
    return np.asarray(array, np.float32)


def distances(n):
    return np.subtract.outer(np.arange(n), np.arange(n))


FREED = [
    case(
        "heads-as-many-as-positions",
        "float[1,S,16] x",
        "h = Reshape(x, s) y = Softmax<axis=2>(h)",
        s=lambda n: [1, n, 8, 2],
    ),
    case(
        "merge-and-split",
        IMAGE,
        "f = Reshape(x, s) p = Softmax(f) y = Reshape(p, t)",
        s=[1, 2, -1],
        t=lambda n: [1, 2, n, 6],
    ),
    case("uniform", X, "y = Concat<axis=2>(x, k)", k=lambda n: f32(np.tile([1, 19], (1, n, 1)))),
    case("range", X, "e = Gather(w, k) y = Add(x, e)", "seq <= 20", w=TABLE, k=lambda n: np.arange(n)),
    case("distances", X, f"{SCORES} y = Add(p, k)", k=lambda n: f32(distances(n))),
    case("causal", X, f"{SCORES} y = Add(p, k)", k=lambda n: f32(np.triu(np.full((n, n), -1e4), 1))),
    case("causal-flags", X, f"{SCORES} y = Where(k, p, z)", k=lambda n: np.tri(n, dtype=bool), z=f32(0)),
    case("table", X, "y = Add(x, k)", "seq <= 8", k=lambda n: TABLE[:n]),
    case("whole-table", X, "k = Slice(w, a, b) y = Add(x, k)", "seq <= 20", w=TABLE, a=[0], b=lambda n: [n]),
    case("bias-by-distance", X, f"{SCORES} y = Add(p, k)", "seq <= 8", k=lambda n: TABLE.ravel()[distances(n)]),
    case("expand", X, "m = ReduceMax(x, a) e = Expand(m, s) y = Concat<axis=2>(x, e)", a=[1], s=lambda n: [1, n, 4]),
    case(
        "resize-to-skip",
        IMAGE,
        'p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x) r = Resize(p, "", "", s) y = Add(r, x)',
        s=lambda n: [1, 2, n, 6],
    ),
    case(
        "class-token",
        X,
        "c = Concat<axis=1>(k, x) p = Softmax<axis=1>(c) a, y = Split<axis=1>(p, s)",
        k=(1, 3, 4),
        s=lambda n: [3, n],
    ),
    case(
        "causal-conv",
        "float[1,2,S] x",
        "c = Conv<pads=[2,2]>(x, w) s = Slice(c, a, b, d) y = Mul(s, x)",
        w=(2, 2, 3),
        a=[0],
        b=lambda n: [n],
        d=[2],
    ),
    case("same-padding", "float[1,2,S] x", "y = Conv<pads=[0,1], strides=[2]>(x, w)", "seq%2 == 0", w=(2, 2, 3)),
    case("ends", X, "a = Gather<axis=1>(x, i) b = Gather<axis=1>(x, j) y = Add(a, b)", i=0, j=-1),
    case(
        "table-cut-by-shape",
        X,
        "n = Shape<start=1, end=2>(x) k = Slice(w, a, n) y = Add(x, k)",
        "seq <= 20",
        w=TABLE,
        a=[0],
    ),
    case("tail", X, "y = Slice(x, a, b, d)", a=[-1], b=[2**62], d=[1]),
    case("scaled-sum", IMAGE, "s = ReduceSum(x, a) y = Div(s, k)", a=[2, 3], k=f32(19)),
    case("top-features", "float[1,S,9] x", "y, i = TopK(x, k)", k=[5]),
    case("pad-features", X, "y = Pad(x, k)", k=[0, 0, 5, 0, 0, 0]),
    case("prompt", X, "y = Concat<axis=1>(k, x)", k=TABLE[None, :OLD]),
    case("slopes", "float[1,2,S] x", "y = Add(x, k)", "seq <= 8", k=lambda n: f32(np.outer([0.6, 0.3], range(n)))),
]


@pytest.mark.parametrize(("inputs", "nodes", "weights", "limit"), FREED)
def test_other_lengths(inputs, nodes, weights, limit):
    result = freed(inputs, nodes, weights)
    analysis, ran = symdims.analyze(result), 0
    assert limit is None or limit.replace(" ", "") in [each.condition.replace(" ", "") for each in analysis.constraints]
    for size in (4, 5, OLD, 13):
        if analysis.violations({"seq": size}):
            assert limit is not None
            continue
        arrays, ran = feed(result, seq=size), ran + 1
        expected = session(built(inputs, nodes, weights, size)).run(None, arrays)[0]
        np.testing.assert_allclose(session(result, True).run(None, arrays)[0], expected, 1e-4, 1e-5)
        assert_claims_hold(result, [arrays])
    assert ran > 1


ECHO = "may have been computed"
REFUSED = [
    case("weights", "float[1,S] x", "y = MatMul(x, k)", "holds weights", k=lambda n: (n, 3)),
    case("windows", X, "y = Reshape(x, k)", "divides a free axis", k=lambda n: [n // 4, 4, 4]),
    case("window-mask", X, f"{SCORES} y = Add(p, k)", "was made for 8 by 8", k=lambda n: f32(abs(distances(n)) > 2)),
    case(
        "patch-table", IMAGE, "f = Reshape(x, s) y = Add(f, k)", "was made for 48", s=[1, 2, -1], k=lambda n: (2, 6 * n)
    ),
    case("linspace", "float[1,S] x", "y = Add(x, k)", "was made for 8", k=lambda n: f32(np.linspace(0, 1, n))),
    case("countdown", "int64[1,S] x", "y = Add(x, k)", "was made for 8", k=lambda n: np.arange(n)[::-1]),
    case("resize", IMAGE, 'y = Resize(x, "", "", k)', "resizes to", k=lambda n: [1, 2, 2 * n, 6]),
    case("last", X, "y = Gather<axis=1>(x, k)", "picks positions", k=lambda n: n - 1),
    case("half", X, "y = Slice(x, a, k, d)", "cuts a free axis", a=[0], k=lambda n: [n // 2], d=[1]),
    case("mean", X, "s = ReduceSum(x, a) y = Div(s, k)", "may have been computed", a=[1], k=f32),
    case("mean-ahead", X, "d = Div(x, k) y = ReduceSum(d, a)", "may have been computed", a=[1], k=f32),
    case("gram", X, "t = Transpose<perm=[0,2,1]>(x) p = MatMul(t, x) y = Div(p, k)", "may have been computed", k=f32),
    case("repeat", X, "m = ReduceMax(x, a) y = Expand(m, k)", "may have been computed", a=[1], k=lambda n: [1, n, 4]),
    case("sort", X, "y, i = TopK<axis=1>(x, k)", "may have been computed", k=lambda n: [n]),
    case("second-half", X, "y = Slice(x, a, k, d)", "cuts a free axis", a=[0], k=lambda n: [-n // 2], d=[1]),
    case("middle", X, "y = Gather<axis=1>(x, k)", "picks positions", k=lambda n: -n // 2),
    case("area", IMAGE, "s = ReduceSum(x, a) y = Div(s, k)", ECHO, a=[2, 3], k=lambda n: f32(6 * n)),
    case("late-mean", X, "s = ReduceSum(x, a) m = MatMul(s, w) y = Div(m, k)", ECHO, a=[1], w=(4, 4), k=f32),
    case("sum-by-mean", X, "s = ReduceMean(x, a) y = Mul(s, k)", ECHO, a=[1], k=f32),
    case("unbiased", X, "s = ReduceMean(x, a) y = Mul(s, k)", ECHO, a=[1], k=lambda n: f32(n / (n - 1))),
    case("shares", X, "e = Expand(k, s) y = Mul(e, x)", ECHO, k=lambda n: f32(1 / n), s=lambda n: [1, n, 4]),
    case("scale-equals-length", X, "y = Mul(x, k)", ECHO, k=f32),
    case("mean-into-layer", X, "s = ReduceMean(x, a) m = MatMul(s, w) y = Div(m, k)", ECHO, a=[1], w=(4, 4), k=f32),
    case("lengths", "int64[1,S] x", "y = Add(x, k)", "was made for 8", k=lambda n: np.full((1, n), n)),
    case("pad", X, "y = Pad(x, k)", ECHO, k=lambda n: [0, n - 1, 0, 0, 0, 0]),
    case("zeros", X, "y = Concat<axis=1>(x, k)", ECHO, k=lambda n: f32(np.zeros((1, n, 4)))),
    case("tile", X, "y = Tile(x, k)", ECHO, k=lambda n: [1, n, 1]),
    case("top-half", X, "y, i = TopK<axis=1>(x, k)", ECHO, k=lambda n: [n // 2]),
    case("one-hot", X, "i = ArgMax<axis=1>(x) y = OneHot(i, k, v)", ECHO, k=int, v=f32([0, 1])),
    case("reverse", X, "y = ReverseSequence<batch_axis=0, time_axis=1>(x, k)", ECHO, k=lambda n: [n]),
    case(
        "recurrence",
        "float[S,1,4] x",
        'y = RNN<hidden_size=2>(x, w, r, "", k)',
        ECHO,
        w=(1, 2, 4),
        r=(1, 2, 2),
        k=lambda n: np.array([n], np.int32),
    ),
    case("grid", IMAGE, "y = GridSample(x, k)", ECHO, k=lambda n: (1, n, 6, 2)),
    case("norm", X, "y = LayerNormalization<axis=1>(x, k)", "holds weights", k=lambda n: (n, 4)),
    case("view", "float[1,S,16] x", "y = Reshape(x, k)", "in another order", k=lambda n: [1, 16, n]),
    case("ramp", X, "y = Add(x, k)", "was made for 8", k=lambda n: f32(np.outer(np.linspace(0, 1, n), [1, 2, 3, 4]))),
    case("ramp-to-end", X, "y = Add(x, k)", "was made for 8", k=lambda n: f32(np.outer(range(1 - n, 1), TABLE[0]))),
    case("relative", X, f"{SCORES} y = Add(p, k)", "was made for 8 by 8", k=lambda n: f32(distances(n) / n)),
]


@pytest.mark.parametrize(("inputs", "nodes", "weights", "reason"), REFUSED)
def test_a_refusal_names_the_constant(inputs, nodes, weights, reason):
    with pytest.raises(symdims.SymdimsError, match=f"cannot free 'seq': the constant 'k' .*{reason}"):
        freed(inputs, nodes, weights)


@pytest.mark.parametrize(
    ("nodes", "named"),
    [
        ("y = Identity(k)", "the output 'y'"),
        ("[cut] y, b, c, d, e, f, g, h = Split<axis=1, num_outputs=8>(x)", "an attribute of Split 'cut'"),
    ],
)
def test_a_count_that_equals_the_length_is_refused(nodes, named):
    with pytest.raises(symdims.SymdimsError, match=f"{named} .*{ECHO}"):
        freed(X, nodes, {"k": TABLE[:OLD]})


def test_a_name_for_an_axis_of_an_output_settles_a_resize():
    result = freed(IMAGE, 'y = Resize(x, "", "", k)', {"k": lambda n: [1, 2, n, 9]}, y={2: "seq"})
    assert session(result).run(None, feed(result, seq=5))[0].shape == (1, 2, 5, 9)


def test_positions_that_start_behind_a_past():
    def model(past, seq):
        inputs = f"float[1,{seq},4] x, float[1,{past},4] c"
        nodes = "e = Gather(w, k) placed = Add(x, e) y = Concat<axis=1>(c, placed)"
        return parse(f"g ({inputs}) => (y) {{ {nodes} }}", w=TABLE, k=np.arange(past, past + seq))

    result = symdims.optimize(model(7, 5), dynamic_axes={"x": {1: "seq"}, "c": {1: "past"}})
    for past, seq in ((0, 4), (9, 1), (3, 6)):
        arrays = feed(result, past=past, seq=seq)
        np.testing.assert_array_equal(session(result).run(None, arrays), session(model(past, seq)).run(None, arrays))


def test_a_tile_by_a_dim_that_was_dynamic_already():
    def model(seq):
        nodes = "n = Shape<end=1>(rows) times = Concat<axis=0>(n, k) y = Tile(x, times)"
        return parse(f"g (float[1,{seq},4] x, float[n] rows) => (y) {{ {nodes} }}", k=np.array([1, 1]))

    result = symdims.optimize(model(OLD), dynamic_axes={"x": {1: "seq"}})
    arrays = feed(result, n=3, seq=5)
    np.testing.assert_array_equal(session(result).run(None, arrays), session(model(5)).run(None, arrays))


def test_a_causal_mask_behind_a_past():
    def model(past, seq):
        inputs = f"float[1,{seq},4] x, float[1,{past},4] c, float[1,1,{past + seq}] m"
        nodes = "j = Concat<axis=1>(c, x) t = Transpose<perm=[0,2,1]>(j) p = MatMul(x, t) b = Add(k, m) y = Add(p, b)"
        return parse(f"g ({inputs}) => (y) {{ {nodes} }}", k=f32(np.tri(seq, past + seq, past) - 1))

    result = symdims.optimize(model(5, 3), dynamic_axes={"x": {1: "seq"}, "c": {1: "past"}, "m": {2: "total"}})
    assert symdims.analyze(result).violations({"past": 2, "seq": 2, "total": 5})
    for past, seq in ((0, 4), (6, 1)):
        arrays = feed(result, past=past, seq=seq, total=past + seq)
        expected = session(model(past, seq)).run(None, arrays)[0]
        np.testing.assert_allclose(session(result).run(None, arrays)[0], expected, 1e-4, 1e-5)


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ({"x": {1: "seq"}}, "axis 1 of the input 'm' must have the same length"),
        ({"x": {2: "seq"}}, "'seq' was exported at 1"),
        ({"y": [0]}, "cannot free an axis of the output 'y' alone"),
        ({"z": [0]}, "cannot free an axis of 'z': the inputs are 'x', 'm'"),
        ({"x": [3]}, "cannot free axis 3 of 'x': it has 3 axes"),
        ({"x": {0: "n", 1: "n"}}, "'n' cannot name both axis 0 of 'x', of size 2, and axis 1 of 'x', of size 5"),
        ({"x": {0: "a b"}}, "cannot be called 'a b'"),
        ({"x": {"0": "batch"}}, "an axis is a whole number"),
        ({"x": "batch"}, "maps names to axes"),
        (["x"], "is a mapping"),
    ],
)
def test_a_bad_request(axes, message):
    model = parse("g (float[2,5,1] x, float[2,5,3] m) => (y) { y = Mul(x, m) }")
    with pytest.raises(symdims.SymdimsError, match=message):
        symdims.optimize(model, dynamic_axes=axes)


def test_a_size_that_is_read_beside_a_dynamic_batch_keeps_following_the_length():
    def model(length):
        nodes = """
            s = Shape(x) n = Gather(s, second) end = Shape(t) r = Range(zero, n, second) i = Slice(r, one, end)
            g = Gather<axis=1>(x, i) u = Neg(g) k = Shape(u) e = Expand(i, k) y = ScatterElements<axis=1>(x, e, u)
        """
        constants = {"zero": np.array(0), "second": np.array(1), "one": np.array([1])}
        return parse(f"g (float[batch,6] x, float[{length}] t) => (y) {{ {nodes} }}", **constants)

    result = symdims.optimize(model(11), dynamic_axes={"t": {0: "seq"}})
    for length in (2, 4, 11):
        arrays = feed(result, batch=3, seq=length)
        np.testing.assert_array_equal(session(result).run(None, arrays), session(model(length)).run(None, arrays))

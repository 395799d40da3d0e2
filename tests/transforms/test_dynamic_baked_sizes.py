"""A constant that was computed from the exported size is refused by name, and its harmless twins are kept."""

import math

import numpy as np
import onnx_ir as ir
import pytest

import symdims
from symdims._inference.assumptions import Metadata
from tests.support import feed, parse, session

X, SIGNAL, WIDE = "float[1,S,4] x", "float[1,2,S] x", "float[1,S,20] x"
SCORES = "t = Transpose<perm=[0,2,1]>(x) p = MatMul(x, t)"
END = [2**62]


def f32(array):
    return np.asarray(array, np.float32)


def build(inputs, nodes, weights, size, opset=21):
    """S stands for the length, and a function for a constant that depends on it."""
    given = {name: each(size) if callable(each) else each for name, each in weights.items()}
    arrays = {name: each if type(each) is tuple else np.array(each) for name, each in given.items()}
    return parse(f"g ({inputs.replace('S', str(size))}) => (y) {{ {nodes} }}", opset, **arrays)


def free(inputs, nodes, weights, size, opset=21):
    axes = inputs[inputs.index("[") + 1 : inputs.index("]")].split(",")
    names = {axis: "seq" for axis, dim in enumerate(axes) if dim == "S"}
    return symdims.optimize(build(inputs, nodes, weights, size, opset), dynamic_axes={"x": names})


def case(name, inputs, nodes, sizes=(12, 13, 64), **weights):
    return [pytest.param(inputs, nodes, weights, size, id=f"{name}-{size}") for size in sizes]


FORMULAS = [
    *("n", "1/n", "-n", "n-1", "n+1", "n-2", "2/(n-1)", "(n-1)/2", "n/2", "n//2", "n//3", "n//4", "n/8", "n-0.5"),
    *("n*n", "n*(n-1)", "n*(n+1)/2", "1/(n*n-1)", "n*24", "n*24-1", "160*n", "n/(n-1)", "1-1/n", "1+1/n"),
    *("sqrt(n)", "n**-0.5", "n**0.25", "sqrt(2/n)", "sqrt(n*24)", "log(n)", "log2(n)", "log10(n)", "log(n+1)"),
    *("log(n)/8", "log(n)/sqrt(32)", "pi/n", "2*pi/n", "pi/(n-1)", "pi/(2*n)", "0.1*n", "0.7/n", "0.9*n", "n+1e-6"),
    *("exp(-1/n)", "log(10000)/n", "10000**(1/n)", "2**(-7/n)", "log(3*n)", "sin(pi/n)", "n*pi", "n+3"),
    *("isqrt(n)", "ceil(log2(n))", "ceil(n/8)*8", "2*n+1", "3*n/4", "n/229"),
]


@pytest.mark.parametrize("formula", FORMULAS)
@pytest.mark.parametrize("size", [12, 13, 64, 197])
def test_a_factor_that_is_a_formula_of_the_length(formula, size):
    number = eval(formula, vars(math) | {"n": size})
    with pytest.raises(symdims.SymdimsError, match="the constant 'k' of Mul 'y' may have been computed"):
        free(X, "r = Relu(x) y = Mul(r, k)", {"k": f32(number)}, size)


@pytest.mark.parametrize(
    "formula",
    ["h*w", "h/w", "h+w", "sqrt(h*w)", "hypot(h, w)", "[1/w, 1/h]", "[w, h]", "[2/(w-1), 2/(h-1)]", "[w/2, 0.37]"],
)
@pytest.mark.parametrize("dtype", ["float32", "float16", "float64"])
def test_a_formula_of_two_sides_that_never_meets_the_image(formula, dtype):
    kind = {"float32": "float", "float16": "float16", "float64": "double"}[dtype]
    k = np.array(eval(formula, vars(math) | {"h": 23, "w": 37}), dtype)
    model = parse(f"g ({kind}[1,3,23,37] x, {kind}[1,5,2] p) => (z, y) {{ z = Abs(x) y = Mul(p, k) }}", k=k)
    with pytest.raises(symdims.SymdimsError, match="the constant 'k' of Mul 'y' may have been computed"):
        symdims.optimize(model, dynamic_axes={"x": {2: "height", 3: "width"}})


def waves(n):
    return f32(np.cos(np.outer(np.arange(n), [1, 2, 3, 4]) * 2 * np.pi / n))


LOOP = "b (int64 i, bool g, float[1,4] s) => (bool o, float[1,4] t) { o = Identity(g) t = Sin(s) }"
BRANCH = "then_branch = a () => (float[1] u) { u = Mul(q, k) }, else_branch = b () => (float[1] v) { v = Neg(q) }"
ONCE = LOOP.replace("Identity", "Not")
POOLED = "m = ReduceMax<keepdims=0>(x, a)"
BAKED = [
    *case("scores", X, f"{SCORES} s = Div(p, k) r = Relu(s) y = MatMul(r, x)", k=f32),
    *case("scores-in-softmax", X, f"{SCORES} s = Mul(p, k) y = Softmax(s)", k=lambda n: f32(math.log(n) / 2)),
    *case("boxes", X, f"{POOLED} s = Sigmoid(m) y = Mul(s, k)", a=[1], k=f32),
    *case(
        "relative-length",
        "float[1,S] x, float[1,1] q",
        "e = Mul(q, k) m = Less(r, e) y = Where(m, x, z)",
        k=f32,
        r=lambda n: f32(range(n)),
        z=f32(0),
    ),
    *case(
        "clamp",
        "float[1,S] x, int64[1,3] i",
        "c = Clip(i, z, k) y = GatherElements<axis=1>(x, c)",
        (7, 12),
        z=0,
        k=lambda n: n - 1,
    ),
    *case("wrap", "float[1,S] x, int64[1,3] i", "c = Mod(i, k) y = GatherElements<axis=1>(x, c)", k=int),
    *case("unfolded-log", X, "l = Log(k) y = Mul(x, l)", k=f32),
    *case("fill", X, "n = Less(x, z) y = Where(n, k, x)", z=f32(0), k=f32),
    *case("last-quarter", X, "y = Slice(x, k, e, d)", (8, 12, 13, 64), k=lambda n: [-(n // 4)], e=END, d=[1]),
    *case("last-third", X, "y = Slice(x, k, e, d)", k=lambda n: [-n // 3], e=END, d=[1]),
    *case("last-tenth", X, "y = Slice(x, k, e, d)", (64, 197), k=lambda n: [-(n // 10)], e=END, d=[1]),
    *case("first-quarter", X, "y = Slice(x, a, k, d)", (8, 12), a=[0], k=lambda n: [n // 4], d=[1]),
    *case("four-samples", X, "y = Slice(x, a, e, d, k)", a=[0], e=END, d=[1], k=lambda n: [n // 4]),
    *case("pick", X, "y = Gather<axis=1>(x, k)", k=lambda n: -(n // 4)),
    *case("band", X, f"{SCORES} y = Trilu(p, k)", k=lambda n: n // 4),
    *case("top-tenth", X, "y, i = TopK<axis=1>(x, k)", (64,), k=lambda n: [n // 10]),
    *case("round-up", X, "y = Pad(x, k)", (13, 14, 15), k=lambda n: [0, 0, 0, 0, -n % 4, 0]),
    *case("round-up-by-zeros", X, "y = Concat<axis=1>(x, k)", (13, 15), k=lambda n: f32(np.zeros((1, -n % 4, 4)))),
    *case("fill-up", X, "p = Pad(x, k) y = Softmax<axis=1>(p)", k=lambda n: [0, 0, 0, 0, 77 - n, 0]),
    *case("one-hot-by-range", X, "i = ArgMax<axis=1>(x) u = Unsqueeze(i, a) y = Equal(u, k)", a=[3], k=np.arange),
    *case(
        "decoder-ramp",
        X,
        f"{POOLED} u = Unsqueeze(m, b) y = Mul(u, k)",
        a=[1],
        b=[2],
        k=lambda n: f32(np.linspace(0, 1, n)),
    ),
    *case("decoder-table", X, f"{POOLED} y = Add(m, k)", a=[1], k=lambda n: (n, 4)),
    *case("repeats-summed", X, f"{POOLED} e = Expand(m, k) y = ReduceSum(e, b)", a=[1], b=[0], k=lambda n: [n, 4]),
    *case("half-as-many", X, f"{POOLED} y = Tile(m, k)", a=[1], k=lambda n: [n // 2, 1]),
    *case("next-position", X, "g = Gather(w, k) y = Add(x, g)", w=(70, 4), k=int),
    *case("table-mean", X, "g = Slice(w, a, k) m = ReduceMean(g, a) y = Add(x, m)", w=(70, 4), a=[0], k=lambda n: [n]),
    *case("pointer", X, f"{POOLED} l = MatMul(m, w) y = Slice(l, z, k, a)", w=(4, 70), a=[1], z=[0], k=lambda n: [n]),
    *case("first-features", WIDE, "y = Slice(x, a, k, d)", (12,), a=[0], k=lambda n: [n], d=[2]),
    *case("later-features", WIDE, "y = Slice(x, k, e, d)", (12,), k=lambda n: [n + 1], e=END, d=[2]),
    *case("past-the-end", X, "y = Slice(x, k, e, d)", (13,), k=lambda n: [n + 2], e=END, d=[2]),
    *case("one-feature", WIDE, "y = Gather<axis=2>(x, k)", (12,), k=lambda n: n - 1),
    *case("unequal-parts", WIDE, "z, y = Split<axis=-1>(x, k)", (12,), k=lambda n: [n, 20 - n]),
    *case("top-features", WIDE, "y, i = TopK(x, k)", (12,), k=lambda n: [n]),
    *case("more-features", X, "y = Pad(x, k)", (12,), k=lambda n: [0, 0, 0, 0, 0, n]),
    *case("last-three-tenths", X, "y = Slice(x, k, e, d)", (30, 100), k=lambda n: [-(3 * n // 10)], e=END, d=[1]),
    *case("beside-a-shape", X, "s = Shape<start=2>(x) p = Mul(s, k) c = Cast<to=1>(p) y = Div(x, c)", k=int),
    *case("three-planes", "float[1,3,S,5] x", "y = Div(x, k)", k=lambda n: f32([n, n - 1, n * n]).reshape(3, 1, 1)),
    *case("relative-angles", X, "y = Add(x, k)", k=lambda n: f32(np.sin(np.outer(np.arange(n) / n, [1, 2, 3, 4])))),
    *case("iterations", X, f'{POOLED} y = Loop<body={LOOP}>(k, "", m)', a=[1], k=int),
    *case("in-a-branch", "float[1,S] x, float[1] q, bool c", f"b = If<{BRANCH}>(c) y = Add(x, b)", k=f32),
    *case("to-a-size", SIGNAL, 'y = Resize(x, "", k)', (12, 13), k=lambda n: f32([1, 1, 32 / n])),
    *case("linspace", "float[1,S] x", "y = Mul(x, k)", k=lambda n: f32(np.linspace(0, 1, n))),
    *case("waves", X, "y = Add(x, k)", k=waves),
    *case(
        "decay", X, f"{SCORES} y = Mul(p, k)", k=lambda n: f32(np.exp(-abs(np.subtract.outer(range(n), range(n))) / n))
    ),
    *case("causal-mean", X, f"{SCORES} y = Mul(p, k)", k=lambda n: f32(np.tri(n) / n)),
    *case("shares", X, "y = Mul(x, k)", k=lambda n: f32(np.full((1, n, 1), math.pi / n))),
]


@pytest.mark.parametrize(("inputs", "nodes", "weights", "size"), BAKED)
def test_a_constant_that_was_computed_from_the_length(inputs, nodes, weights, size):
    with pytest.raises(symdims.SymdimsError, match=r"cannot free 'seq': the constant 'k' "):
        free(inputs, nodes, weights, size)


@pytest.mark.parametrize(
    ("nodes", "opset", "named"),
    [
        ("[clamp] y = Clip<min=0.0, max=12.0>(x)", 10, "an attribute of Clip 'clamp'"),
        ("s = Squeeze(x, a) [gram] y = Gemm<transA=1, alpha=0.076923>(s, s)", 21, "an attribute of Gemm 'gram'"),
        ("[round] y = MaxPool<kernel_shape=[3], pads=[1,2]>(t)", 21, "the padding of MaxPool 'round'"),
        ("c = Constant<value_int=13>() y = Identity(c)", 21, "the output 'y'"),
    ],
)
def test_a_size_outside_the_operands(nodes, opset, named):
    with pytest.raises(symdims.SymdimsError, match=f"{named} .*may have been computed"):
        free(X, f"t = Transpose<perm=[0,2,1]>(x) {nodes}", {"a": [0]}, 13, opset)


GELU = "d = Div(x, r) e = Erf(d) a = Add(e, one) m = Mul(x, a) y = Mul(m, half)"
HARMLESS = [
    *case("learned", X, "y = Mul(x, k)", k=f32(14.2849)),
    *case("bias", X, "y = Add(x, k)", (16,), k=f32([0.25, 0.613, -1.377, 0.0921])),
    *case("epsilon", X, "y = Add(x, k)", (10, 50, 128), k=f32(1e-5)),
    *case("extremes", "double[1,S,2] x", "y = Max(x, k)", (12,), k=[5e-324, np.finfo(float).min]),
    *case("head-size", "float[1,S,16] x", f"{SCORES} s = Mul(p, k) y = Softmax(s)", (4, 8, 16), k=f32(0.25)),
    *case("embedding-scale", "int64[1,S] x", "e = Gather(w, x) y = Mul(e, k)", (8, 64), w=(50, 64), k=f32(8)),
    *case("gelu", X, GELU, (4, 8), r=f32(2**0.5), one=f32(1), half=f32(0.5)),
    *case("relu6", SIGNAL, "c = Conv(x, w) y = Clip(c, z, k)", (6, 7, 12), w=(2, 2, 1), z=f32(0), k=f32(6)),
    *case(
        "frequencies",
        "float[1,S,1] x",
        "a = Mul(x, k) s = Sin(a) c = Cos(a) y = Add(s, c)",
        (4, 10),
        k=f32([1, 0.1, 0.01, 0.001]),
    ),
    *case(
        "frames",
        "float[1,1,S] x",
        "c = Conv<kernel_shape=[10], strides=[5]>(x, w) m = Cast<to=7>(x) n = ReduceSum(m) r = Sub(n, k) "
        "f = Cast<to=1>(r) y = Add(c, f)",
        (40,),
        w=(2, 1, 10),
        k=10,
    ),
    *case("dequantized", "int8[1,S,4] x", "y = DequantizeLinear(x, k)", (16,), k=f32(1 / 128)),
    *case("while", X, f'{POOLED} y = Loop<body={ONCE}>("", go, m)', (12,), a=[1], go=True),
    *case("square", X, "y = Pow(x, k)", (4,), k=f32(2)),
    *case("pixels", "float[1,3,S,5] x", "y = Div(x, k)", (256,), k=f32(255)),
    *case("colours", "float[1,3,S,5] x", "y = Div(x, k)", (224,), k=f32([0.229, 0.224, 0.225]).reshape(3, 1, 1)),
    *case("measured", X, "s = Shape<start=1, end=2>(x) n = Cast<to=1>(s) y = Div(x, n)"),
    *case("cache", X, "y = Slice(x, k, e, d)", (128,), k=[-3], e=END, d=[1]),
    *case("features", WIDE, "y = Slice(x, a, k, d)", (12,), a=[0], k=[9], d=[2]),
    *case(
        "halves",
        WIDE,
        "l = Slice(x, a, k, d) r = Slice(x, k, e, d) y = Mul(l, r)",
        (10, 11),
        a=[0],
        k=[10],
        e=END,
        d=[2],
    ),
    *case("gates", WIDE, "l, r = Split<axis=2>(x, k) y = Mul(l, r)", (10,), k=[10, 10]),
    *case("shortcut", X, "p = Pad(x, k) m = MatMul(x, w) y = Add(p, m)", (8,), k=[0, 0, 8, 0, 0, 8], w=(4, 20)),
    *case("shift", X, "p = Pad(x, k) y = Slice(p, a, e, d)", k=[0, 1, 0, 0, 0, 0], a=[0], e=[-1], d=[1]),
    *case("causal-conv", SIGNAL, "p = Pad(x, k) y = Conv(p, w)", k=[0, 0, 3, 0, 0, 0], w=(2, 2, 4)),
    *case("chomp", SIGNAL, "c = Conv<pads=[2,2]>(x, w) y = Slice(c, a, e, d)", (8,), w=(2, 2, 3), a=[0], e=[-2], d=[2]),
    *case(
        "patches",
        SIGNAL,
        "p = Pad(x, k) y = Conv<strides=[4]>(p, w)",
        (13, 14),
        k=lambda n: [0, 0, -n % 4, 0, 0, 0],
        w=(2, 2, 4),
    ),
    *case(
        "cropped-patches",
        SIGNAL,
        "p = Slice(x, k, e, d) y = Conv<strides=[4]>(p, w)",
        (13, 14),
        k=lambda n: [n % 4],
        e=END,
        d=[2],
        w=(2, 2, 4),
    ),
]


@pytest.mark.parametrize(("inputs", "nodes", "weights", "size"), HARMLESS)
def test_a_twin_is_right_at_every_admitted_length(inputs, nodes, weights, size):
    result = free(inputs, nodes, weights, size)
    analysis = symdims.analyze(result)
    admitted = [other for other in range(size + 1, size + 5) if not analysis.violations({"seq": other})]
    assert admitted
    for other in admitted:
        arrays = feed(result, seq=other)
        expected = session(build(inputs, nodes, weights, other)).run(None, arrays)[0]
        np.testing.assert_allclose(session(result, True).run(None, arrays)[0], expected, 1e-4, 1e-5)


def test_with_allow_empty_a_size_of_zero_is_a_limit_of_the_export():
    model = build(X, "y = Relu(x)", {}, 12)
    result = symdims.optimize(model, dynamic_axes={"x": {0: "batch", 1: "seq"}}, allow_empty=True)
    assumptions = Metadata.read(ir.from_proto(result)).assumptions
    assert {(basis.value, text) for basis, text in assumptions} == {("export", "batch >= 1"), ("export", "seq >= 1")}


def test_the_record_lists_what_was_guessed():
    nodes = f"{SCORES} s = Mul(p, scale) m = Add(s, mask) w = Softmax(m) v = Add(x, table) y = MatMul(w, v)"
    weights = {"scale": f32(0.25), "mask": lambda n: f32(np.tri(n) - 1) * 1e4, "table": lambda n: (n, 16)}
    result = free("float[1,S,16] x", nodes, weights, 16)
    assert Metadata.read(ir.from_proto(result)).changes[-1].guesses == (
        "the constant 'mask' is a causal mask, and no sliding window",
        "the constant 'table' is a table that was cut, and not stretched",
        "0.25 in Mul is the root of a feature size, and was not computed from a size",
    )

"""The patterns of docs/simplify.md, by its rows."""

import numpy as np

from tests.patterns.builder import END, among, pattern


def data(g, *dims):
    return g.input(*dims or ("batch", "seq", 6), dtype=g.mostly(g.dtype, np.int64, np.int32))


def dtype_of(g, x):
    return g.inputs[x.name].dtype


@pattern(drops="Add Sub Mul Div Sqrt Exp Neg Abs Floor Reciprocal Tanh ReduceSum", weight=2)
def float_constants(g):
    magnitude = g.pick(1.0, 1.0, 1e-4, 200.0)
    c = g.const(np.array([0.3, 1.1, 2.5, 7.0]) * magnitude, g.dtype)
    for _ in range(g.pick(1, 2, 3)):
        if g.chance(0.6):
            c = g.op(g.pick("Add", "Sub", "Mul", "Div"), c, g.pick(c, magnitude, 3.0, g.weight(4)))
        else:
            c = g.op(g.pick("Sqrt", "Exp", "Neg", "Abs", "Floor", "Reciprocal", "Tanh", "ReduceSum"), c)
    x = g.input("batch", 4)
    return g.pick(lambda: x * c, lambda: x / g.Sqrt(x * x + g.Abs(c)), lambda: x * c - c, lambda: x + c)()


@pattern(drops="Add Sub Mul Div Mod Pow Min Max")
def integer_constants(g):
    dtype = g.pick(np.int64, np.int64, np.int32, np.uint8)
    a, b = (g.const(np.array(g.random.choices([-7, -2, 1, 2, 3, 100], k=3)).astype(dtype)) for _ in "ab")
    c = g.op(g.pick("Add", "Sub", "Mul", "Div", "Mod", "Pow", "Min", "Max"), a, b)
    return g.input("batch", 3) + g.cast(g.CumSum(c, 0) if g.chance(0.2) else c, g.dtype)


@pattern(drops="Shape Gather Unsqueeze Concat", weight=2)
def sizes(g):
    x = g.input("batch", g.pick("seq", 1, 5), 6)
    n = g.size(x, g.pick(0, 1, 1, -1))
    for _ in range(g.pick(1, 2, 3)):
        operand = g.pick([1], [2], [-3], g.size(x, g.pick(0, 1, 2)))
        n = g.op(g.pick("Add", "Sub", "Mul", "Div", "Mod", "Min", "Max"), n, operand)
    return g.pick(
        lambda: g.vector(n, g.size(x, 2)),
        lambda: g.cut(x, 0, n, axis=1),
        lambda: g.cut(x, n, END, axis=1),
        lambda: g.Range(0, g.Squeeze(n, axes=[0]), 1),
        lambda: g.ConstantOfShape(g.vector(n, 2)),
        lambda: x / g.cast(n, g.dtype),
        lambda: g.Less(n, g.size(x, 0)),
        lambda: g.cast(g.Ceil(g.cast(n, g.dtype) / 3.0), np.int64),
    )()


@pattern(drops="ScatterND ScatterElements")
def scattered_shape(g):
    x = g.input("batch", "seq", 6)
    place = g.mostly(2, 0, -1)
    if g.chance(0.5):
        return g.ConstantOfShape(g.ScatterND(g.Shape(x), [[place]], g.size(x, 1)))
    return g.ConstantOfShape(g.ScatterElements(g.Shape(x), [place], g.size(x, 0) * [2]))


@pattern(drops="Gather Slice Transpose Concat Tile Trilu Clip ReduceMin Sign Round Where Range Expand")
def constant_tables(g):
    c = g.const(np.arange(-10, 10).reshape(4, 5) * g.pick(1.0, 0.5, 0.37), g.mostly(g.dtype, np.int64, np.int32))
    for _ in range(g.pick(1, 2)):
        c = g.pick(
            lambda c: g.Gather(c, [-1, 0, 2], axis=g.pick(0, 1)),
            lambda c: g.cut(c, g.pick(0, 1, -9), g.pick(END, -1, -END), step=g.mostly(None, 2, -1)),
            lambda c: g.op(g.pick("Transpose", "Trilu", "Sign", "Round", "ReduceMin"), c),
            lambda c: g.Concat(c, c, axis=g.pick(0, 1)),
            lambda c: g.Tile(c, [1, 2]),
            lambda c: g.Clip(c, min=g.CastLike(-1.5, c)),
            lambda c: g.Where(g.Less(c, g.Neg(c)), c, g.CumSum(c, 1)),
        )(c)
    return g.input("batch", 1, 1) * g.cast(c, g.dtype)


@pattern(drops="Relu Softmax LeakyRelu ReduceMax")
def duplicates(g):
    x, op_type = g.input("batch", "seq", 6), g.pick("Relu", "Softmax", "LeakyRelu", "ReduceMax")
    first, second = g.op(op_type, x), g.op(op_type, x)
    return [first * 2.0, second + 2.0, *g.mostly([], [first, second])]


@pattern(drops="Reshape Flatten Squeeze Unsqueeze Shape", weight=2)
def reshapes(g):
    y = x = g.cut(data(g), 0, 0, axis=0) if g.chance(g.oddness) else data(g)

    def target():
        b, s = g.size(x, 0), g.size(x, 1)
        s = g.mostly(s, g.size(x, 2) - [7])  # a -1 that is computed
        return g.vector(*g.pick([b, s, 2, 3], [b * s, 6], [b, -1], [s, b, 6], [-1, s, 6], [b, s * [2], 3], [b, s, 6]))

    for _ in range(g.pick(1, 2, 3)):
        y = g.pick(
            lambda y: g.Reshape(y, target(), allowzero=g.pick(None, None, 1)),
            lambda y: g.Reshape(y, target()),
            lambda y: g.Reshape(y, g.pick([0, -1], [-1, 3], [0, 0, -1], [-1])),
            lambda y: g.Gather(g.Unsqueeze(y, axes=[0]), g.pick(0, -1, [0])),
            lambda y: g.Flatten(y, axis=g.pick(0, 1, 2)),
            lambda y: g.Squeeze(g.Unsqueeze(y, axes=[1]), axes=g.mostly([1], None)),
        )(y)
    return y


@pattern(drops="Transpose Reshape")
def transposes(g):
    x = data(g, "batch", g.pick("seq", 1), 2, 3)
    if g.chance(0.5):
        return g.Transpose(g.Transpose(x, perm=g.random.sample(range(4), 4)), perm=g.mostly([0, 2, 1, 3], None))
    swapped = g.Transpose(g.Reshape(x, [0, 0, 6]), perm=[0, 2, 1])
    return g.Reshape(swapped, g.vector(g.size(x, 0), *g.mostly([2, 3], [3, 2]), g.size(x, 1)))


@pattern(drops="Reshape")
def flattened_product(g):
    x = g.input("batch", "seq", 4)
    rows = g.Reshape(x, [-1, 4])
    y = rows @ g.weight(4, 4) if g.chance(0.3) else g.Gemm(rows, g.weight(4, 4), g.weight(*g.mostly([4], [1, 4], [])))
    return g.Reshape(y, g.vector(*[g.size(x, axis) for axis in g.mostly([0, 1], [1, 0])], 4))


@pattern(drops="Expand ConstantOfShape Tile", weight=2)
def expansions(g):
    x = data(g, *g.pick(["batch"], ["batch", "seq"]))
    dtype, shape = dtype_of(g, x), g.Shape(x)
    wide = g.pick(
        lambda: g.Expand(g.input(*g.pick([], [1], ["other"]), dtype=dtype, draw=among(1, 2, -3)), shape),
        lambda: g.Expand(g.cast(g.size(x, 0), dtype), shape),
        lambda: g.Expand(x, g.pick([1], [1, 1, 1], shape)),
        lambda: g.cast(g.ConstantOfShape(shape), dtype),
        lambda: g.Tile(x, [g.mostly(1, 2, 0)] * len(g.inputs[x.name].dims)),
    )()
    if g.chance(0.2):
        return g.Where(g.Less(x, wide), wide, x)
    return g.op(g.pick("Add", "Mul", "Div", "Div", "Sub", "Max", "Equal", "Mod"), x, wide)


@pattern(drops="Slice Pad Shape", weight=2)
def slices(g):
    y = x = data(g)
    for axis in g.random.choices([0, 1, 2, -1], k=g.pick(1, 2, 3)):
        n = g.size(x, axis)
        start, end = g.pick(0, 0, 0, 1, -1, -9, n - [1], n - [2]), g.pick(END, END, n, n - [1], -1, 4, -END)
        y = g.cut(y, start, end, axis, g.mostly(None, 2, -1, -2))
    return g.Pad(y, pads=[0, 0, 0, 0, *g.mostly([0, 0], [1, 0], [0, -1])]) if g.chance(0.4) else y


@pattern(drops="Shape")
def reversal(g):
    x = g.input("batch", g.mostly(4, "seq", 1))
    last = g.Abs(g.size(x, 1)) - [1]
    return g.cut(x, last, g.pick(END, -END, -1, 0), axis=1, step=g.pick(-1, -2))


@pattern(drops="Shape")
def pooling(g):
    """Of a length that only becomes static by simplifying."""
    x = g.input("batch", 1, g.pick(4, 5, 6))
    x = g.Reshape(x, g.Abs(g.Shape(x)))
    window = {"kernel_shape": [g.pick(2, 3)], "strides": [g.pick(1, 2, 3)], "pads": [g.pick(0, 1), g.pick(0, 1)]}
    y = g.op(g.pick("MaxPool", "AveragePool"), x, ceil_mode=g.pick(None, 1), **window)
    return [y, g.Shape(y)]


@pattern(drops="Concat Split Slice")
def chunks(g):
    widths = [g.pick(0, 1, 2, "seq"), g.pick(2, 3, "past"), g.pick(0, 2)]
    a, b, c = parts = [g.input("batch", width) for width in widths]
    joined = g.Concat(g.Concat(a, b, axis=1), c, axis=-1)
    if g.chance(0.5):
        return g.cut(joined, g.size(a, 1), g.size(a, 1) + g.size(g.mostly(b, c), 1), axis=1)
    split = g.vector(*[g.size(part, 1) for part in g.mostly(parts, parts[::-1])])
    return [g.Neg(part) for part in g.Split(joined, split=split, axis=1, outputs=3)]


def grid(g, x, rows):
    """The index pairs of a matrix, as TorchScript builds them."""
    columns = [g.Unsqueeze(rows, axes=[1]), g.const(g.mostly([0, 1, 2], [2, 1, 0]))]
    return g.Concat(*[g.Unsqueeze(g.Expand(each, g.Shape(x)), axes=[2]) for each in columns], axis=2)


@pattern(drops="Gather GatherND ScatterND", weight=2)
def indexing(g):
    x = g.input(g.pick("batch", 3), 3)
    rows = g.Range(g.mostly(0, 1, -1), g.Gather(g.Shape(x), 0), g.mostly(1, 2))
    return g.pick(
        lambda: g.Gather(x, rows),
        lambda: g.Gather(x, g.mostly([0, 1, 2], [0, 2, 1], [-3, -2, -1], [[0, 1, 2]]), axis=1),
        lambda: g.GatherND(x, g.Unsqueeze(rows, axes=[1])),
        lambda: g.ScatterND(x, g.Unsqueeze(rows, axes=[1]), g.Neg(x), reduction=g.mostly(None, "add", "mul")),
        lambda: g.ScatterND(x, grid(g, x, rows), g.Neg(x)),
        lambda: g.GatherND(x, grid(g, x, rows)),
    )()


@pattern(drops="ScatterND")
def repeated_scatter(g):
    y, places = g.input("batch", 3), g.const(g.pick([[0]], [[-1]]))
    for _ in range(2):
        y = g.ScatterND(y, places, g.input(1, 3), reduction=g.mostly(None, "add", "max"))
    return y


@pattern(drops="Cast CastLike")
def casts(g):
    types = [g.dtype, g.dtype, np.float32, np.float64, np.float16, np.int64, np.int32, np.int8, bool]
    y = x = data(g)
    for dtype in g.random.choices(types, k=g.pick(1, 2, 3)):
        y = g.cast(y, dtype)
    return g.CastLike(y, x) if g.chance(0.3) else g.cast(y, dtype_of(g, x))


@pattern(drops="Add Sub Mul Div Pow Neg Where Identity Dropout Sum Mean Not")
def neutral_operations(g):
    y = x = g.input("batch", g.pick(1, 4))

    def filled(value, dtype=g.dtype):
        return g.const(np.full(g.mostly([], [1], [4], [1, 1, 1], [0]), value), dtype)

    for _ in range(g.pick(1, 2, 3)):
        y = g.pick(
            lambda y: g.op(g.pick("Add", "Sub"), y, filled(0)),
            lambda y: g.op(g.pick("Mul", "Div", "Pow"), y, filled(1)),
            lambda y: g.Neg(g.Neg(y)),
            lambda y: g.Where(filled(g.pick(0, 1), bool), y, g.weight(*g.pick([1], [4]))),
            lambda y: g.Where(g.Not(g.Less(x, 0.0)), y, 2.0),
            lambda y: g.Where(g.op(g.pick("And", "Or", "Xor"), g.Less(x, 0.0), filled(g.pick(0, 1), bool)), y, y),
            lambda y: g.op(g.pick("Identity", "Dropout", "Sum", "Mean"), y),
        )(y)
    return y

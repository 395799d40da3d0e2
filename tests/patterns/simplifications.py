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


@pattern(drops="ScatterND ScatterElements GatherND", weight=3)
def slice_assignment(g):
    """`x[:, a:b] = y` as TorchScript and Dynamo write it, and the Gather that reads such a box."""
    g.is_traceable = False  # a bound beyond the axis leaves no trace in the folded indices
    x = g.input(g.pick("batch", 2), g.pick("seq", 6), 3)
    every = [g.Range(0, g.Gather(g.Shape(x), axis), 1) for axis in (0, 1)]
    n = g.size(g.input("other"), 0)
    rows = g.mostly(every[0], g.cut(every[0], 1, END), g.cut(every[0], -1, -END, step=-1))
    columns = g.pick(
        lambda: g.cut(every[1], g.pick(0, 1, -2, n), g.pick(END, -1, 4, n), step=g.pick(None, None, 2)),
        lambda: g.const(g.mostly(g.pick([0], [1], [-1], [0, 1], [-2, -1]), [1, 0], [-1, 0])),
        lambda: g.Range(g.pick(0, 1), g.Squeeze(n, axes=[0]), 1),
    )()
    part = g.Neg(g.Gather(g.Gather(x, rows), columns, axis=1))
    if g.chance(0.25):
        indices = g.Expand(g.Unsqueeze(columns, axes=[1]), g.Shape(part))
        return g.ScatterElements(x, indices, part, axis=1, reduction=g.mostly(None, "add"))
    if g.chance(0.3):
        perm, turned = g.pick([1, 0, 2], [1, 2, 0]), g.Neg(g.Gather(x, columns, axis=1))
        indices = g.Unsqueeze(columns, axes=[1])
        y = g.ScatterND(g.Transpose(x, perm=perm), indices, g.Transpose(turned, perm=perm))
        return g.Transpose(y, perm=np.argsort(perm).tolist())
    shape = g.vector(g.Shape(rows), g.Shape(columns))
    grids = [g.Unsqueeze(g.Expand(each, shape), axes=[2]) for each in (g.Unsqueeze(rows, axes=[1]), columns)]
    indices = g.Concat(*grids, axis=2)
    return g.GatherND(x, indices) if g.chance(0.3) else g.ScatterND(x, indices, part, reduction=g.mostly(None, "add"))


@pattern(drops="Gather")
def flat_index(g):
    x = g.input("batch", "seq")
    batch, length = (g.Gather(g.Shape(x), axis) for axis in (0, 1))
    rows = g.Unsqueeze(g.Range(0, batch, 1), axes=[1, 2]) * g.mostly(length, batch, 1)
    return g.Gather(g.Flatten(x, axis=2), rows + g.Range(g.mostly(0, -1), length, 1))


@pattern(drops="NonZero")
def places_of_ones(g):
    x = g.input("batch", "seq")
    zeros = g.ConstantOfShape(g.mostly(g.size(x, 1), g.Shape(x)))
    return g.NonZero(zeros + g.const(g.mostly(1, 0, -2), np.float32))


@pattern(drops="Add Mul Where")
def idle_mask(g):
    x = g.input("batch", g.pick("seq", 20))
    ones = g.Expand(g.mostly(1.0, 0.0, 2.0), g.pick(g.Shape(x), g.mostly([1, 1], [2, 1, 1])))
    if g.chance(0.3) and g.inputs[x.name].dims[1] == 20:
        ones = g.const([[1.0] * 19 + [g.mostly(1.0, 0.0)]], g.dtype)
    bias = (1.0 - ones) * g.mostly(-1e4, -np.inf)
    return g.pick(lambda: x + bias, lambda: x * ones + bias, lambda: g.Where(g.cast(ones, bool), x, -1e4))()


@pattern(drops="Cast", weight=2)
def narrow_sizes(g):
    x = g.input("batch", "seq", 6)
    shape = g.cast(g.Shape(x), g.mostly(np.int32, np.int8))
    batch, n = (g.cast(g.cut(shape, axis, axis + 1, axis=0), np.int32) for axis in (0, 1))
    for _ in range(g.pick(0, 1, 2)):
        number = g.const([g.mostly(g.pick(1, 2, 3), -2, 2**31 - 1, 2**30)], np.int32)
        n = g.op(g.pick("Add", "Sub", "Mul", "Div", "Mod", "Max"), n, g.pick(number, number, batch))
    return g.pick(
        lambda: g.cast(g.Concat(batch, n, axis=0), np.int64),
        lambda: g.cut(x, 0, g.cast(n, np.int64), axis=1),
        lambda: g.cast(g.Squeeze(n, axes=[0]), np.float32),
        lambda: g.Less(n, batch),
    )()


@pattern(drops="Unsqueeze")
def scalar_sizes(g):
    x = g.input("batch", "seq")
    batch, n = (g.Gather(g.Shape(x), axis) for axis in (0, 1))
    for _ in range(g.pick(1, 2, 3)):
        other = g.mostly(g.pick(2, 3, batch), -2, g.input(dtype=np.int64, draw=among(1, 2)))
        n = g.op(g.pick("Add", "Sub", "Mul", "Div", "Mod", "Min"), n, other)
    return [g.vector(g.Unsqueeze(n, axes=[0]), 1), *g.mostly([], [g.Range(0, n, 1)])]


@pattern(drops="Equal")
def crop_by_computed_amount(g):
    g.is_traceable = False  # it would give the very file that `x[:, :-1]` gives
    x = g.input("batch", "seq")
    amount = g.Mod(g.size(x, 1), [g.pick(2, 3)]) - [g.mostly(0, 1)]
    is_none = g.Equal(amount, [g.mostly(0, 1)])
    end = amount * g.Neg(g.cast(g.Not(is_none), np.int64)) + g.cast(is_none, np.int64) * [g.mostly(2**31 - 1, 2**31)]
    kept = g.cut(x, 0, g.size(x, 1) - amount, axis=1)
    return [g.Neg(kept), g.cut(x, g.mostly(0, 1), end, axis=1)]


@pattern(drops="Shape")
def resize_by_sizes(g):
    x = g.input("batch", 2, "height", g.pick("width", 4))
    old = g.cut(g.Shape(x), 2, 4, axis=0)
    size = g.mostly(old * [g.pick(2, 3), g.pick(1, 2)], old + [1], old / [2])  # noqa: RUF005
    modes = {"mode": g.pick("nearest", "linear")}
    if g.opset < 11 or g.chance(0.3):
        scales = g.Concat(np.float32([1, 1]), g.cast(size, np.float32) / g.cast(old, np.float32), axis=0)
        return g.op("Upsample" if g.opset < 10 else "Resize", x, *[np.float32([])] * (g.opset > 10), scales, **modes)
    modes["coordinate_transformation_mode"] = g.pick("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel")
    return g.Resize(x, np.float32([]), np.float32([]), g.vector(g.size(x, 0), 2, size), **modes)


@pattern(drops="Mul Less")
def index_arithmetic(g):
    dtype = g.pick(np.int64, np.int64, np.int32)
    x = g.input("batch", 3, dtype=dtype)
    zero, one, divisor = (g.const(n, dtype) for n in (g.mostly(0, 1), g.mostly(1, 2), g.mostly(g.pick(2, 5), -2)))
    is_negative = g.Less(x, zero)
    if g.chance(0.5):
        other = g.mostly(g.Not(is_negative), is_negative)
        return g.cast(is_negative, dtype) * (x + divisor) + g.cast(other, dtype) * x
    quotient, is_inexact = x / divisor, g.Not(g.Equal(g.Mod(x, divisor, fmod=g.mostly(0, 1)), zero))
    return g.Where(g.And(is_negative, is_inexact), quotient - one, quotient)


@pattern(drops="Concat Unsqueeze Squeeze Tile", weight=2)
def rejoined_chunks(g):
    x = g.input("batch", g.mostly(4, "seq"))
    halves = g.Split(x, split=[2, 2], axis=g.pick(1, -1), outputs=2)
    cuts = [g.cut(x, g.mostly(0, 1), 2), g.cut(x, g.mostly(2, 1, -2), g.mostly(END, 3, -1))]
    axes = g.pick([0], [1], [-1], [0, 2])
    return g.pick(
        lambda: g.Concat(*g.pick(cuts, g.mostly(halves, halves[::-1])), *g.pick([], [x]), axis=g.mostly(1, 0)),
        lambda: [g.Neg(g.Unsqueeze(half, axes=g.mostly(axes, [2]))) for half in halves],
        lambda: g.Squeeze(g.cut(x, *g.pick((0, 1), (2, 3), (-1, END), (-2, -1), (-9, 1))), axes=[1]),
        lambda: g.Gather(g.Concat(*(g.Unsqueeze(half, axes=[1]) for half in halves), axis=1), g.pick(0, -1), axis=1),
        lambda: x * g.Tile(g.input("batch", g.mostly(1, 2)), [1, g.pick(4, 4, 2, 1)]),
    )()

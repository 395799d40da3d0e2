"""What TensorFlow, Keras and JAX write for a dense layer, a norm or an activation."""

import numpy as np

from tests.patterns.builder import pattern


@pattern(drops="Gemm")
def flattened_heads(g):
    """tf2onnx's EinsumDense, into heads or out of them."""
    row, new_row = g.pick(([6], [2, 3]), ([2, 3], [6]), ([1, 2, 3], [6, 1, 1]))
    x = g.input("batch", "seq", *row)
    bias = g.mostly(None, g.weight(6), g.weight(1, 6))
    options = {"transB": g.pick(0, 1), "beta": g.pick(0.0, 1.0), "alpha": g.mostly(1.0, 0.5)}
    y = g.Gemm(g.Reshape(x, [-1, 6]), g.weight(6, 6), *[bias][: bias is not None], **options)
    return g.Reshape(y, g.vector(*[g.size(x, axis) for axis in g.mostly([0, 1], [1, 0])], *new_row))


@pattern(drops="Einsum")
def dense_einsum(g):
    equation, row, weight = g.pick(
        ("abc,cd->abd", [3], [3, 3]),
        ("...c,dc->...d", [3], [3, 3]),
        ("...c,cd", [3], [g.mostly(3, 1), 3]),
        ("abc,cde->abde", [3], [3, 2, 2]),
        (g.mostly("abc,dce->abde", "abc,dce->abed", "abc,dce->adbe", "abc,dce->abd"), [3], [2, 3, 2]),
        (g.mostly("abcd,cde->abe", "abcd,dce->abe", "abcd,cde->abce", "abcc,cce->abe"), [2, 2], [2, 2, 3]),
    )
    return g.Einsum(g.input("batch", "seq", *row), g.weight(*weight), equation=equation)


@pattern(drops="Einsum")
def batched_einsum(g):
    equation = g.mostly(g.pick("bij,bjk->bik", "...ij,...jk->...ik"), "bij,bkj->bik", "bij,bjk->bki", "bij,bjk")
    return g.Einsum(g.input("batch", "seq", 3), g.input(g.mostly("batch", 1), 3, 3), equation=equation)


@pattern(drops="Reshape")
def reshapes_around_arithmetic(g):
    def heads():
        return g.Reshape(g.input("batch", "seq", *g.mostly([4], [4, 1])), [0, 0, 2, 2])

    y = heads() + g.weight(*g.mostly([2, 2], [2], [2, 1], [1, 1, 1, 2, 2], []))
    y = g.pick(lambda: y * g.Tanh(y), lambda: y - heads(), lambda: g.Where(g.Less(y, 0.0), y * 0.5, y))()
    return g.Reshape(y, g.pick([0, 0, 4], [0, 0, 1, 4], [-1, 4]))


@pattern(makes="Where")
def wrapped_indices(g):
    dtype = g.mostly(g.pick(np.int32, np.int64), np.float32)
    ids = g.input("batch", "seq", dtype=dtype)
    flag = g.op(g.pick("Less", "Greater"), g.cast(ids, np.float32), g.const(g.mostly(0, 0.5, [0]), np.float32))
    other = g.mostly(g.Not(flag), flag)
    return g.cast(flag, dtype) * (ids + g.const(9, dtype)) + g.cast(other, dtype) * ids


def by_moments(g, x, axes, scale):
    """As Flax and Keras 3 normalize."""
    g.loudest = 5.0  # the original's own error grows with the square of the mean
    centre = g.ReduceMean(x, axes=axes)
    of = g.pick(x, x - centre)
    average = g.ReduceMean(g.mostly(of, x), axes=axes)
    variance = g.ReduceMean(of * of, axes=axes) - average * average
    variance = g.pick(lambda: g.Max(variance, g.mostly(0.0, 0.5)), lambda: g.Relu(variance))()
    k = g.Reciprocal(g.Sqrt(variance + 0.01)) * g.weight(*scale)
    return (x - centre) * k if g.chance(0.5) else x * k + (g.Neg(centre) * k + g.weight(*scale))


@pattern(makes="LayerNormalization")
def norm_by_moments(g):
    if g.chance(0.4):
        return by_moments(g, g.input("batch", 8, "seq", 8), [1], g.mostly([8, 1, 1], [8]))
    return by_moments(g, g.input("batch", "seq", 8), [g.mostly(2, 0)], g.mostly([8], [1]))


@pattern(makes="InstanceNormalization")
def group_norm(g):
    x = g.input("batch", g.pick(5, 5, "height"), 3, g.mostly(2, "groups"), 4)
    return by_moments(g, x, g.mostly([1, 2, 4], [1, 2, 3], [1, 4]), g.mostly([2, 4], [4], []))


@pattern(makes="LayerNormalization")
def rows_as_channels(g):
    x = g.input("batch", "seq", 8)
    rows, axes = g.Reshape(x, [1, -1, *g.mostly([8, 1], [4, 1], [2, 4])]), [0, 2, 3]
    scale, shift = (g.Expand(number, g.size(rows, 1)) for number in (g.mostly(1.0, 2.0), g.mostly(0.0, 1.0)))
    if g.chance(0.5):
        y = g.InstanceNormalization(rows, scale, shift)
    else:
        centre = g.ReduceMean(rows, axes=axes)
        variance = g.ReduceSumSquare(rows - centre, axes=axes, keepdims=0) / 8.0
        y = g.BatchNormalization(rows, scale, shift, g.Squeeze(centre, axes=axes), variance, epsilon=1e-3)
    return g.Reshape(y, g.Shape(x)) * g.weight(8) + g.weight(8)


@pattern(makes="Gelu")
def erfc_gelu(g):
    x = g.input("batch", 8)
    curve = g.Erf(g.mostly(g.Neg(x), x) * 0.5**0.5)
    return 0.5 * x * g.mostly(1.0 - curve, curve - 1.0)


@pattern(makes="HardSigmoid HardSwish")
def hard_swish(g):
    x = g.input("batch", 8)
    shifted, high = x + g.mostly(3.0, 2.0), g.mostly(6.0, 5.0)
    gate = g.Clip(shifted, min=0.0, max=high) if g.chance(0.7) else g.Min(g.Relu(shifted), high)
    return g.pick(lambda: gate / 6.0, lambda: x * (gate * (1 / 6)), lambda: x * gate / 6.0)()


@pattern(makes="RotaryEmbedding", weight=2)
def rotary_on_other_axes(g):
    dims, table = g.pick(
        (["seq", "batch", 2], ["seq", g.mostly(1, "batch"), 1]),
        (["seq", 2], ["seq", g.mostly(1, 2)]),
        (["seq", "batch"], ["seq", 1]),
        (["batch", 2, "seq"], ["batch", 1, g.pick(1, "seq")]),
        (["seq"], ["seq"]),
    )
    x, angle = g.input(*dims, 8), g.input(*table, 4)
    a, b = g.cut(x, 0, 8, step=2), g.cut(x, 1, 8, step=2)
    if g.chance(0.4):
        cos, sin = g.Cos(angle), g.Sin(angle)
        return g.Concat(*[x][: g.pick(0, 1)], a * cos - b * sin, b * cos + a * sin, *[b][: g.pick(0, 1)], axis=-1)

    def interleaved(first, second, width):
        pairs = g.Concat(*(g.Unsqueeze(each, axes=[len(dims) + 1]) for each in (first, second)), axis=-1)
        return g.Reshape(pairs, [0] * len(dims) + [width])

    left, right = g.Tanh(g.cut(angle, 0, 1)), g.Tanh(g.cut(angle, 1, 4))
    angle = g.Concat(interleaved(left, left, 2), interleaved(right, g.mostly(right, g.Neg(right)), 6), axis=-1)
    return x * g.Cos(angle) + interleaved(g.Neg(b), a, 8) * g.Sin(angle)


@pattern(drops="Unsqueeze Squeeze Reshape")
def reshaped_reduction(g):
    x = g.input("batch", "seq", 2, 3)
    if g.chance(0.3):
        pooled = g.GlobalAveragePool(g.Reshape(x, g.mostly([-1, 1, 6], [-1, 2, 3])))
        return g.Reshape(pooled, g.vector(g.size(x, 0), g.size(x, 1), *g.mostly(g.pick([], [1, 1]), [-1, 1])))
    op_type, axes = g.pick("ReduceSum", "ReduceMean", "ReduceMax", "ReduceL2"), g.pick([1], [2, 3], [0, 3])
    if g.chance(0.5):
        return g.Squeeze(g.op(op_type, x, axes=axes), axes=g.mostly(axes, axes[:1]))
    return g.Unsqueeze(g.op(op_type, x, axes=axes, keepdims=0), axes=g.mostly(axes, [0]))


@pattern(makes="ReduceMean")
def sum_over_count(g):
    x = g.Pad(g.input("batch", "height", 3), pads=[0, g.mostly(1, 0), 0, 0, 0, 0])
    count = g.cast(g.size(x, g.mostly(1, 0)) * g.mostly(3, 2), g.dtype)
    return g.ReduceSum(x, axes=[1, 2], keepdims=g.pick(0, 1)) / count


@pattern(drops="Abs Ceil Floor Relu Sign")
def repeated_function(g):
    op_type = g.pick("Abs", "Ceil", "Floor", "Relu", "Sign")
    return g.op(op_type, g.op(g.mostly(op_type, "Neg"), g.input("batch", 4)))

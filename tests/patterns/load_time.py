"""The patterns that ONNX Runtime fuses at load, with nodes that do nothing in their way."""

import numpy as np

from tests.patterns.builder import END, among, pattern

IDLE = "Reshape Expand Squeeze"


def idle(g, x):
    """A node that does nothing, and that ONNX Runtime keeps unless it knows the shape."""
    spelling = g.pick("Reshape", "Expand", "Squeeze")
    if spelling == "Squeeze":
        return g.Squeeze(g.Unsqueeze(x, axes=[0]), axes=[0])
    return g.op(spelling, x, g.Shape(x))


def steps(g, x, *functions):
    """Apply the functions in turn, with an idle node before one of them."""
    chosen = g.pick(*range(len(functions)))
    for index, function in enumerate(functions):
        x = function(idle(g, x) if index == chosen else x)
    return x


def number(g, value):
    """Sometimes with axes that the other operand lacks."""
    return g.const(np.full(g.mostly((), (1,), (1, 1, 1, 1)), value), g.dtype)


def either_order(g, op_type, a, b):
    return g.op(op_type, *g.mostly((a, b), (b, a)))


@pattern(drops=IDLE, weight=3)
def hidden_norm(g):
    width = g.mostly(4, 1, "width")
    x = g.input("batch", 4, width)
    axes = g.mostly([2], [1], [1, 2])
    d = x
    if g.chance(0.6):
        d = either_order(g, "Sub", x, g.ReduceMean(x, axes=g.mostly(axes, [2]), keepdims=g.mostly(1, 0)))
    weight_dims = g.mostly([4], [1], [4, 4], [4, 1])
    return steps(
        g,
        g.Pow(d, number(g, g.mostly(2, 4, 0))),
        lambda powers: g.ReduceMean(powers, axes=axes, keepdims=g.mostly(1, 0)),
        lambda moment: either_order(g, "Add", moment, number(g, 0.5)),
        g.Sqrt,
        lambda root: either_order(g, "Div", d, root) if g.chance(0.7) else d * (1.0 / root),
        lambda unit: unit * g.weight(*weight_dims) + g.weight(*g.mostly(weight_dims, [1], [4])),
    )


@pattern(drops=IDLE)
def hidden_skip_norm(g):
    x = g.input("batch", 3, 4)
    scale = g.weight(*g.mostly([4], [1], [1, 1, 4], [3, 4]))
    return steps(g, g.Sin(x), lambda y: y + x, lambda y: g.LayerNormalization(y, scale, axis=g.pick(-1, 1)))


@pattern(drops=IDLE, weight=2)
def hidden_transposed_matmul(g):
    def transposed():
        return g.Transpose(g.input("batch", 4, 4), perm=g.mostly([0, 2, 1], [1, 0, 2], [1, 2, 0]))

    between = g.pick(g.Identity, g.Relu, lambda x: x * number(g, 2), lambda x: x + transposed())
    other = g.weight(*g.pick([4], [4], [4, 4]))
    return steps(g, transposed(), between, lambda x: either_order(g, "MatMul", x, other))


@pattern(drops=IDLE)
def hidden_transposed_axes(g):
    x = idle(g, g.Transpose(g.Sin(g.input("batch", 3, 4, 5)), perm=[0, 2, 3, 1]))
    if g.chance(0.5):
        y = g.Pad(x, pads=[1, 2], axes=[g.pick(1, -1)])
    else:
        y = g.Resize(x, scales=g.const([2, 3], np.float32), axes=[1, 2])
    return g.Transpose(y, perm=g.pick([0, 3, 1, 2], [3, 0, 1, 2]))


@pattern(drops=IDLE)
def hidden_range_gather(g):
    x = g.input("seq", 3)
    n = g.Gather(g.Shape(x), 0)
    start, limit, step = g.pick((n - 1, -1, -1), (g.Neg(n), 0, 1), (0, n - 2, 1), (g.Neg(n), n, 2), (0, n, 2))
    return g.Gather(g.Concat(x, g.Sin(x), axis=0), idle(g, g.Range(start, limit, step)))


@pattern(drops=IDLE)
def hidden_reciprocal(g):
    dtype = g.pick(np.int32, np.int64, g.dtype)
    x, z = (g.input("batch", dtype=dtype, draw=among(-3, -1, 1, 2, 7)) for _ in range(2))
    one = g.const(np.ones(g.pick((), (1,), (1, 1))), dtype)
    return idle(g, one / x) * z


@pattern(drops=IDLE)
def hidden_matmul_scale(g):
    scale = g.const(np.full(g.pick((), (1,), (1, 1, 1)), 3), g.dtype)
    weight = g.weight(*g.pick([4], [4, 4]))
    x = g.input("batch", 4)
    return idle(g, x * scale) @ weight if g.chance(0.5) else idle(g, x @ weight) / scale


@pattern(drops=IDLE)
def hidden_activation(g):
    x = g.input(*g.pick([], ["batch"], ["batch", 4]))
    if g.chance(0.5):
        return steps(g, x * number(g, 1.5), g.Sigmoid, lambda gate: gate * x)
    return steps(g, x / number(g, 2**0.5), g.Erf, lambda y: y + 1.0, lambda y: y * x, lambda y: y * number(g, 0.5))


@pattern(drops=IDLE)
def hidden_relu_clip(g):
    dtype = g.pick(g.dtype, np.int32)
    x, low = g.input("batch", 4, dtype=dtype), g.const(-2, dtype)
    if g.chance(0.5):
        return g.Clip(idle(g, g.Relu(x)), min=low, max=g.const(g.pick(-1, 1), dtype))
    return g.Clip(x, min=low, max=idle(g, g.Relu(g.input(dtype=dtype))))


@pattern(drops=IDLE)
def hidden_pad(g):
    x = g.input("batch", 2, 4)
    padded = idle(g, g.Pad(g.pick(g.Relu, g.Neg)(x), pads=[0, 0, g.pick(0, 1, 3), 0, 0, 1]))
    op_type = g.pick("MaxPool", "AveragePool", "Conv")
    if op_type == "Conv":
        return g.Conv(g.input(1, 2, 9), padded)
    return g.op(op_type, padded, kernel_shape=[g.pick(2, 3)], pads=g.pick(None, [1, 1]))


@pattern(drops=IDLE)
def hidden_matmul_batch_norm(g):
    product = g.input(*g.pick([4, 4], ["batch", 4, 4])) @ g.weight(4, 4)
    weights = [g.weight(4), g.weight(4), g.weight(4), g.const(np.ones(4), g.dtype)]
    return g.BatchNormalization(idle(g, product), *weights)


@pattern(drops="Shape", weight=2)
def view_of_detections(g):
    kept = g.cut(g.input("boxes", 4, "height", "width"), 1, END, axis=0)  # onnx does not know how many
    maps = g.Sin(kept)
    count = g.pick(0, g.size(kept, 0), g.size(kept, 0), g.size(maps, 0))
    channels = g.pick(4, g.size(maps, 1))
    return g.Reshape(maps, g.vector(count, channels, g.size(kept, 2) * g.size(kept, 3)))

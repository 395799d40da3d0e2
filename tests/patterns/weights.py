"""What goes into weights, and constants that take an evaluator or a budget."""

import numpy as np

from tests.patterns.builder import pattern


def convolution(g, x, op="Conv"):
    """From 4 channels to 6, on one axis."""
    group = g.pick(1, 1, 2)
    weight = g.weight(6, 4 // group, 3) if op == "Conv" else g.weight(4, 6 // group, 3)
    padding = g.mostly({"pads": g.pick([1, 1], [2, 4], [0, 0])}, {"auto_pad": "SAME_UPPER"}, {"auto_pad": "VALID"})
    return g.op(op, x, weight, *[g.weight(6)] * g.chance(0.5), group=group, strides=[g.pick(1, 2)], **padding)


def batch_norm(g, x):
    variance = g.const(np.linspace(g.mostly(0.5, 0, -1), 2, 6), g.dtype)
    return g.BatchNormalization(x, g.weight(6), g.weight(6), g.weight(6), variance, epsilon=g.pick(None, 0.01))


@pattern(drops="BatchNormalization Mul Add Sub Div", weight=2)
def scaled_layer(g):
    if is_dense := g.chance(0.3):
        flipped = g.pick(0, 1)
        weight, bias = g.weight(*(6, 4) if flipped else (4, 6)), g.weight(*g.mostly([6], [1, 6], [1], [2, 1]))
        y = g.Gemm(g.input("batch", 4), weight, bias, transB=flipped, alpha=g.pick(1.0, 0.5), beta=g.pick(1.0, 2.0))
    elif g.chance(0.2):
        y = batch_norm(g, g.input("batch", 6, "seq"))
    else:
        y = convolution(g, g.input("batch", 4, "seq + 3"), g.pick("Conv", "Conv", "ConvTranspose"))
    for _ in range(g.pick(1, 2, 3)):
        c = g.weight(*g.mostly([6] if is_dense else [6, 1], [], [1, 1, 1, 1], [2, 1, 1]))
        c = g.mostly(c, 0.0, 2.0, float("inf"))
        y = batch_norm(g, y) if g.chance(0.3) else g.op(g.pick("Mul", "Add", "Sub", "Div"), *g.mostly((y, c), (c, y)))
    return y


@pattern(drops="Mul Div")
def scaled_input(g):
    x, c = g.input("batch", 4, "seq + 3"), g.weight(*g.mostly([4, 1], [], [1, 4, 1], [2, 1, 1]))
    return convolution(g, g.op(g.mostly(g.pick("Mul", "Div"), "Add"), *g.mostly((x, c), (c, x))))


@pattern(drops="Pad")
def padded_layer(g):
    x, before, after = g.input("batch", 4, "seq"), g.mostly(1, 0, -1, 3), g.pick(1, 2)
    fill = {"constant_value" if g.opset >= 11 else "value": g.mostly(None, 0.0, 1.0)}
    padded = g.Pad(x, pads=[g.mostly(0, 1), 0, before, 0, 0, after], mode=g.mostly(None, "edge"), **fill)
    if g.chance(0.3):
        return g.AveragePool(padded, kernel_shape=[3], pads=g.mostly(None, [1, 0]), count_include_pad=g.pick(0, 1))
    return convolution(g, padded, g.pick("Conv", "Conv", "ConvTranspose"))


@pattern()
def dense_layer(g):
    x = g.input(*g.mostly(["batch", 4], [4], ["batch", "seq", 4]))
    if g.chance(0.3):
        rank = len(g.inputs[x.name].dims)
        return g.Pad(x, pads=[*[0] * (rank - 1), 1, *[g.mostly(0, 1)] * (rank - 1), 2]) @ g.weight(7, 6)
    return x @ g.weight(4, 6) + g.weight(*g.mostly([6], [1, 6], [2, 6], [1, 1, 6]))


@pattern(drops="Softmax Erf Einsum Slice Trilu Tile Gemm")
def constant_chain(g):
    c = g.weight(20, 20)
    for _ in range(g.pick(1, 2, 3)):
        c = g.pick(
            lambda c: g.op(g.pick("Softmax", "Erf", "Floor", "Log"), c),
            lambda c: g.Einsum(c, g.weight(20, 20), equation="ij,kj->ik"),
            lambda c: g.Gemm(c, c, g.weight(20), transA=1),
            lambda c: g.cut(c, -1, -100, step=-1),
            lambda c: g.cut(g.Tile(c, [1, g.pick(2, 900)]), 3, 23),
            lambda c: g.Trilu(c),
        )(c)
    return g.input("batch", 1, 20) * c


@pattern()
def tied_weights(g):
    x, weight = g.input("batch", 20), np.random.default_rng(0).uniform(-1, 1, (20, 20))
    other = np.where(np.arange(400).reshape(20, 20) == g.mostly(-1, 0, 200, 399), 2, weight)
    return g.Tanh(x @ g.const(weight, g.dtype)) @ g.const(other, g.dtype)


@pattern(drops="BatchNormalization Mul Sub Div")
def scaled_matmul(g):
    dims = g.pick(["batch"], ["batch", "seq"], ["batch", 6])
    y = g.input(*dims, 4) @ g.weight(4, 6)
    if g.chance(0.6):
        y = y + g.weight(*g.mostly([6], [1], [1, 1, 1, 6]))
    per_channel = [6]
    if len(dims) == 2 and g.chance(0.5):
        y, per_channel = g.Transpose(y, perm=[0, 2, 1]), [6, 1]
    if g.chance(0.3):
        return batch_norm(g, y)
    c = g.mostly(g.weight(*g.mostly(per_channel, [], [6, 1], [6])), 0.0, 2.0)
    return g.op(g.pick("Mul", "Sub", "Div"), *g.mostly((y, c), (c, y)))


@pattern(drops="Add Sub")
def shifted_input(g):
    x = g.op(g.pick("Add", "Sub"), g.input("batch", 4, "seq + 3"), g.weight(*g.mostly([4, 1], [], [2, 1, 1])))
    group = g.pick(1, 2)
    padding = g.mostly({}, {"pads": [0, 1]}, {"auto_pad": "SAME_UPPER"}, {"auto_pad": "VALID"})
    return g.Conv(x, g.weight(6, 4 // group, g.pick(1, 3)), *[g.weight(6)] * g.chance(0.5), group=group, **padding)


@pattern(drops="Mul Div")
def factors_in_a_row(g):
    y = g.input("batch", 3, 4)
    for _ in range(g.pick(2, 3)):
        c = g.mostly(g.pick(g.weight(4), 255.0, 0.5), g.weight(3, 1), 0.0, float("inf"))
        y = g.op(g.pick("Mul", "Div"), *g.mostly((y, c), (c, y)))
    return y


@pattern(drops="Relu Min Max Clip")
def clamps_in_a_row(g):
    y = g.input("batch", 4)
    for _ in range(g.pick(2, 3)):
        low, high = g.pick(-1.0, 0.0, 0.7), g.mostly(1.5, -0.5, float("inf"))
        y = g.pick(
            lambda y, low, high: g.Relu(y),
            lambda y, low, high: g.Max(y, g.const(np.full(g.mostly([], [4], [1, 1, 1]), low), g.dtype)),
            lambda y, low, high: g.Min(g.const(high, g.dtype), y),
            lambda y, low, high: g.Clip(y, min=low, max=g.mostly(high, None)),
        )(y, low, high)
    return y

"""The patterns of docs/fusions.md."""

import math

import numpy as np

from tests.patterns.builder import END, among, pattern


def leading(g):
    return g.mostly(["batch", "seq"], ["batch"], [], ["batch", 2, "seq"], ["batch", 8])


def mean(g, x, axes, count):
    keep = g.mostly(1, 0)
    if g.chance(0.7):
        result = g.ReduceMean(x, axes=axes, keepdims=keep)
    else:
        result = g.ReduceSum(x, axes=axes, keepdims=keep) / float(count)
    return result if keep else g.Unsqueeze(result, axes=axes)


def normalize(g, x, rank, shape, centred):
    """Over the last axes, whose sizes are `shape`."""
    axes = [axis + g.pick(0, rank) for axis in range(-len(shape), 0)]
    inner = np.float32 if g.dtype == np.float16 and g.chance(0.5) else g.dtype
    outer, g.dtype = g.dtype, inner
    x = x if inner == outer else g.cast(x, inner)
    centre = mean(g, x, axes, math.prod(shape)) if centred else None
    d = x - centre if centred else x
    variance = mean(g, d * d if g.chance(0.5) else g.Pow(d, 2.0), axes, math.prod(shape))
    variance += g.mostly(g.pick(1e-5, 1e-6), 1e-12, 0.1, 0.0)
    inverse = g.pick(
        lambda: g.Reciprocal(g.Sqrt(variance)), lambda: 1.0 / g.Sqrt(variance), lambda: g.Pow(variance, -0.5)
    )

    def parameter():
        return g.weight(*g.mostly(shape, [], [1], [1, *shape], shape[-1:], [1, 1, 1, *shape]))

    if inner == outer and g.chance(0.2):
        k = inverse() * parameter()
        return x * k + (parameter() - centre * k) if centred else x * k
    d = d * parameter() if g.chance(0.1) else d
    y = d / g.Sqrt(variance) if g.chance(0.5) else d * inverse()
    g.dtype = outer
    y = y if inner == outer else g.cast(y, outer)
    y = y * parameter() if g.chance(0.8) else y
    return y + parameter() if g.chance(0.7 if centred else 0.15) else y


@pattern(makes="LayerNormalization", weight=2)
def layer_norm(g, centred=True):
    dims, shape = leading(g), g.mostly([8], [2, 4], [1], [8, 1])
    return normalize(g, g.input(*dims, *shape), len(dims + shape), shape, centred)


@pattern(makes="SimplifiedLayerNormalization RMSNormalization", weight=2)
def rms_norm(g):
    return layer_norm(g, centred=False)


@pattern(makes="LayerNormalization")
def pooled_norm(g):
    x = g.input("batch", g.pick(2, "seq"), 8)
    d = x - g.GlobalAveragePool(x)
    return d / g.Sqrt(g.GlobalAveragePool(d * d) + 1e-5) * g.weight(*g.mostly([8], [1, 1]))


def residual(g, centred):
    dims = [*leading(g), 8]
    other = g.pick(dims, dims, dims, dims[1:], [1, *dims[1:]], [dims[0], 1, 8])
    x, skip = g.input(*dims), g.input(*other)
    total = g.pick(lambda: x + skip, lambda: x + g.weight(8) + skip, lambda: x + skip + g.weight(8))()
    scale = g.weight(*g.mostly([8], [1], [1, 8]))
    if g.opset < (17 if centred else 23) or g.chance(0.3):
        y = normalize(g, total, len(dims), [8], centred)
    elif centred:
        y = g.LayerNormalization(total, scale, g.mostly(g.weight(8), None), outputs=3)[g.mostly(0, 1, 2)]
    else:
        y = g.RMSNormalization(total, scale)
    return [y, total][: g.pick(1, 2)]


@pattern(makes="SkipLayerNormalization", weight=2)
def skip_layer_norm(g):
    return residual(g, centred=True)


@pattern(makes="SkipSimplifiedLayerNormalization", weight=2)
def skip_rms_norm(g):
    return residual(g, centred=False)


@pattern(drops="SkipLayerNormalization SkipSimplifiedLayerNormalization")
def fused_skip_norm(g):
    """The target cpu takes it apart."""
    op_type, count = g.pick(("SkipLayerNormalization", 3), ("SkipSimplifiedLayerNormalization", 2))
    x, skip = g.input("batch", "seq", 8), g.input(*g.mostly(["batch"], [1], []), "seq", 8)
    vectors = [g.weight(8) for _ in range(g.random.randint(1, count))]
    y, _, _, total = g.op(op_type, x, skip, *vectors, outputs=4, domain="com.microsoft", epsilon=g.pick(None, 1e-5))
    g.graph.node[-1].output[1:3] = ["", ""]
    return [y, total][: g.pick(1, 2)]


def product(g, *factors):
    first, second, third = g.random.sample(factors, 3)
    return first * second * third if g.chance(0.5) or first == 0.5 else first * (second * third)


def activation_input(g):
    x = g.input(*g.mostly([*leading(g), 8], []))
    return x + g.weight(*g.mostly([8], [1], [1, 8])) if g.chance(0.4) else x


@pattern(makes="Gelu")
def erf_gelu(g):
    x = activation_input(g)
    return product(g, x, 0.5, 1.0 + g.Erf(x / math.sqrt(2) if g.chance(0.5) else x * g.mostly(0.5**0.5, 0.707)))


@pattern(makes="Gelu FastGelu")
def tanh_gelu(g):
    x = activation_input(g)
    cube = g.Pow(x, 3.0) if g.chance(0.5) else x * x * x
    return product(g, x, 0.5, 1.0 + g.Tanh(math.sqrt(2 / math.pi) * (x + g.mostly(0.044715, 0.045) * cube)))


@pattern(makes="QuickGelu")
def quick_gelu(g):
    x = activation_input(g)
    return x * g.Sigmoid(x * g.mostly(1.702, -1.0, 0.0) if g.chance(0.6) else x)


@pattern()
def biased_gelu(g):
    x = g.input(*leading(g), 8) + g.weight(*g.mostly([8], [1], [1, 8]))
    if g.opset >= 20 and g.chance(0.7):
        return g.Gelu(x, approximate=g.pick(None, "none", "tanh"))
    return g.op(g.pick("Gelu", "FastGelu"), x, domain="com.microsoft")


def angles(g, x, seq_axis, half):
    """Of shape [batch or 1, seq, half]: an input, the first rows of a table, or positions times frequencies."""
    batch = g.pick("batch", 1)
    if g.chance(0.3):
        return g.input(batch, "seq", half)
    if g.chance(0.3):
        return g.cut(g.weight(1, 5, half), 0, g.size(x, seq_axis), axis=1)
    positions = g.input(batch, "seq", dtype=np.int64, draw=lambda rng, shape: rng.integers(-2, 500, shape))
    frequencies = 1.0 / g.Pow(10000.0, g.const(np.arange(half), g.dtype) / float(half))
    return g.Unsqueeze(g.cast(positions, g.dtype), axes=[2]) * frequencies


@pattern(makes="RotaryEmbedding", weight=3)
def rotary(g):
    half, rest, head_axis = g.mostly(4, 1, 3), g.mostly(0, 2, 3), g.pick(1, 1, 2, None)
    dims = {1: ["batch", 2, "seq"], 2: ["batch", "seq", 2], None: ["batch", "seq"]}[head_axis]
    if head_axis == 1 and g.chance(0.4):
        whole = g.Transpose(g.input("batch", "seq", 2, 2 * half + rest), perm=[0, 2, 1, 3])
    else:
        whole = g.input(*dims, 2 * half + rest)
    x = g.cut(whole, 0, 2 * half) if rest else whole
    interleaved = g.chance(0.3)

    def join(a, b):
        if not interleaved:
            return g.Concat(a, b, axis=-1)
        pairs = g.Concat(g.Unsqueeze(a, axes=[-1]), g.Unsqueeze(b, axes=[-1]), axis=-1)
        return g.Reshape(pairs, [0] * len(dims) + [2 * half])

    angle = angles(g, whole, dims.index("seq"), half)
    angle = g.Unsqueeze(angle, axes=[head_axis]) if head_axis else angle
    if interleaved:
        a, b = g.cut(x, 0, END, step=2), g.cut(x, 1, END, step=2)
    elif g.chance(0.3):
        a, b = g.Split(x, split=[half, half], axis=-1, outputs=2)
    else:
        a, b = g.cut(x, 0, half), g.cut(x, half, END)
    if g.chance(0.4):
        cos, sin = g.Cos(angle), g.Sin(angle)
        y = join(a * cos - b * sin, b * cos + a * sin)
    else:
        angle = join(angle, g.mostly(lambda: angle, lambda: angle * 2.0)())
        y = x * g.Cos(angle) + join(g.Neg(b), a) * g.Sin(angle)
    return g.Concat(y, g.cut(whole, 2 * half, END), axis=-1) if rest else y


@pattern(makes="RotaryEmbedding")
def rotary_from_tables(g):
    x, half = g.input("batch", 2, "seq", 8), np.outer(np.arange(7), [1.0, 0.3, 0.1, 0.01])
    angle = g.mostly(np.tile(half, 2), np.repeat(half, 2, axis=1))
    positions = g.input(g.pick("batch", 1), "seq", dtype=np.int64, draw=among(-7, -1, 0, 1, 2, 6))
    cos, sin = (g.Unsqueeze(g.Gather(g.const(f(angle), g.dtype), positions), axes=[1]) for f in (np.cos, np.sin))
    return x * cos + g.Concat(g.Neg(g.cut(x, 4, END)), g.cut(x, 0, 4), axis=3) * sin

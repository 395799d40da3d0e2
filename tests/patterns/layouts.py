"""The rewrites that follow axis maps."""

from tests.patterns.builder import END, pattern


def any_node(g, x, other):
    """On [batch, seq, 6], which it keeps."""
    return g.pick(
        lambda: g.Relu(x),
        lambda: x + other,
        lambda: x * g.weight(*g.pick((6,), (1, 1, 6), ())),
        lambda: x @ g.weight(6, 6),
        lambda: x @ g.weight(6, 6),
        lambda: g.Softmax(x, axis=g.pick(-1, 2, 1, 0)),
        lambda: x - g.ReduceMean(x, axes=[g.pick(0, 1, 2)]),
        lambda: g.Reshape(g.Tanh(g.Reshape(x, [0, 0, 2, 3])), [0, 0, 6]),
        lambda: g.Concat(*reversed(g.Split(x, axis=2, split=[2, 4], outputs=2)), axis=-1),
        lambda: g.Transpose(g.Abs(g.Transpose(x, perm=[1, 0, 2])), perm=[1, 0, 2]),
    )()


@pattern(weight=2)
def selection(g):
    g.loudest = 1.0
    x = first = g.input("batch", "seq", 6)
    for _ in range(g.pick(1, 2, 4)):
        x = any_node(g, x, first)
    axis = g.mostly(1, 0, 2)
    return g.pick(
        lambda: g.Gather(x, g.pick(0, -1, [0], [1, 0]), axis=axis),
        lambda: g.cut(x, -1, END, axis=axis),
        lambda: g.cut(x, g.pick(0, 0, 1), 2, axis=axis),
    )()


@pattern()
def repeat(g):
    g.loudest = 1.0
    other = g.input("batch", "seq", 6)
    x = first = g.op(g.pick("Expand", "Tile"), g.input(1, "seq", 6), g.vector(g.size(other, 0), 1, 1))
    for _ in range(g.pick(1, 2, 4)):
        x = any_node(g, x, g.mostly(first, other))
    return x


@pattern(drops="Transpose", weight=2)
def cancelling_transposes(g):
    x, z = (g.Transpose(g.input("batch", 4, "seq", 3), perm=g.mostly([0, 2, 3, 1], [0, 2, 1, 3])) for _ in "xz")
    for _ in range(g.pick(1, 2, 3)):
        x = g.pick(
            lambda x: g.Sigmoid(x),
            lambda x: x + z,
            lambda x: x * g.weight(*g.pick((4,), (3, 1), (1, 1, 3, 4))),
            lambda x: x * g.ReduceMax(x, axes=g.pick([2], [2, 3], [-1])),
            lambda x: g.Concat(x, z, axis=g.pick(1, -1)),
            lambda x: g.Pad(x, pads=[0, 1, 0, 0, 0, 0, 0, 0]),
            lambda x: g.cut(x, 1, END, axis=g.pick(1, 2, 3)),
            lambda x: g.Softmax(x, axis=g.pick(1, 2, 3)),
            lambda x: g.Tile(x, g.const([1, 2, 1, g.pick(1, 3)], "int64")),
        )(x)
    return g.Transpose(x, perm=g.mostly([0, 3, 1, 2], [0, 3, 2, 1]))

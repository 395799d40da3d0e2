"""What TensorFlow, Keras and JAX write for a dense layer, a norm or an activation."""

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

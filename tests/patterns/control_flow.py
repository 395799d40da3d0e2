"""The patterns of docs/simplify.md that have sequences or branches."""

import numpy as np
from onnx import helper

from tests.patterns.builder import UnfitError, among, pattern, type_code


@pattern(drops="SequenceAt ConcatFromSequence SplitToSequence")
def sequences(g):
    x = g.input("batch", g.mostly(4, "seq"))
    if is_listed := g.chance(0.5):
        items = g.SequenceConstruct(x, g.Neg(x))
        items = g.SequenceInsert(items, g.Abs(x), g.pick(None, 0, -1)) if g.chance(g.oddness) else items
    else:
        items = g.SplitToSequence(x, g.mostly(g.pick(2, 3, [1, 3], [0, 4]), None), axis=1, keepdims=g.pick(0, 1))
    if not g.chance(0.5 if is_listed else g.oddness):
        return g.SequenceAt(items, g.pick(0, 1, -1))
    return g.ConcatFromSequence(items, axis=g.pick(0, -1), new_axis=g.pick(0, 1))


@pattern(drops="SequenceInsert SequenceErase")
def edited_sequence(g):
    x = g.input("batch", 3)
    items = g.SequenceEmpty(dtype=type_code(g.dtype)) if g.chance(0.6) else g.SplitToSequence(x, axis=1)
    for item in g.random.sample([x, g.Neg(x), g.Abs(x)], g.pick(2, 3)):
        items = g.SequenceInsert(items, item, g.pick(None, None, 0, -1, 1))
    items = g.SequenceErase(items, g.pick(None, 0, -2)) if g.chance(0.4) else items
    return g.pick(lambda: g.SequenceAt(items, g.pick(0, -1)), lambda: g.ConcatFromSequence(items, axis=1))()


@pattern(drops="SplitToSequence")
def chunks_of_computed_width(g):
    a, b = g.input("batch", "seq"), g.input("batch", "past")
    x = g.Neg(g.Concat(a, b, axis=1))
    widths = g.pick(g.vector(g.size(b, 1), g.size(a, 1)), g.Squeeze(g.size(a, 1), axes=[0]), 1, 2, None)
    items = g.SplitToSequence(x, widths, axis=g.pick(1, -1), keepdims=g.mostly(1, 0))
    return [g.SequenceAt(items, 0), g.SequenceAt(items, g.mostly(1, -1, g.input(dtype=np.int64, draw=among(0, 1))))]


def loop(g, limit, go, initial, turn):
    """`turn(number, *carried)` gives the condition, the carried values and those to stack; `initial` has the types."""
    start = len(g.graph.node)
    heads = [(np.int64, []), (bool, []), *((dtype, dims) for _, dtype, dims in initial)]
    inputs = [helper.make_tensor_value_info(g.name("entry"), type_code(dtype), dims) for dtype, dims in heads]
    number, _, *carried = (type(initial[0][0])(g, info.name) for info in inputs)
    results = [g.Identity(result) for result in turn(number, *carried)]
    dtypes = [bool, *(dtype for _, dtype, _ in initial), g.dtype]
    outputs = [helper.make_tensor_value_info(y.name, type_code(dtype), None) for y, dtype in zip(results, dtypes)]
    body = helper.make_graph(g.graph.node[start:], g.name("body"), inputs, outputs)
    del g.graph.node[start:]
    return g.Loop(limit, go, *(value for value, _, _ in initial), body=body, outputs=len(results) - 1)


@pattern(drops="Loop", weight=2)
def counted_loop(g):
    """As TensorFlow writes one: the weight and the length are carried, and an int32 counter is compared as a float."""
    x, dtype = g.input("batch", g.mostly(g.pick(3, 4), "seq", 0, 20)), g.pick(np.int32, np.int64)
    length = g.Squeeze(g.size(x, 1), axes=[0])
    step, factor = g.mostly(1, 2, 0), g.mostly(1, 2)

    def turn(number, state, count, end, weight):
        count = count * g.const(factor, dtype) + g.const(step, dtype)
        go = g.Less(*(g.cast(n, np.float32) for n in (count, end))) if g.chance(0.6) else g.const(True)
        column = g.Unsqueeze(g.Gather(x, number, axis=1), axes=[1])
        first, _ = g.Split(g.Concat(column, state, axis=1), split=[2, 1], axis=1, outputs=2)
        end = g.mostly(end, end - g.const(1, dtype))
        return go, g.Tanh(first * weight), count, end, g.mostly(weight, g.Neg(weight)), column

    initial = [
        (g.input("batch", 2), g.dtype, [None, None]),
        (g.const(g.mostly(0, 1, -1), dtype), dtype, []),
        (g.cast(length, dtype), dtype, []),
        (g.weight(2), g.dtype, [2]),
    ]
    state, count, _, _, stacked = loop(g, length, g.mostly(g.const(True), g.const(False)), initial, turn)
    return [state, count, stacked]


@pattern(drops="If")
def squeeze_if_single(g):
    if g.opset < 11:
        raise UnfitError
    x = g.input("batch", 2, "seq")
    is_single = g.Equal(g.size(x, 2), [1])
    y = g.If(is_single, then_branch=g.branch(lambda: g.Squeeze(x, axes=[2])), else_branch=g.branch(lambda: x))
    return g.mostly(
        g.pick(lambda: g.Transpose(g.Neg(y), perm=[0, 2, 1]), lambda: g.Conv(y, g.weight(1, 2, 1))),
        lambda: g.Transpose(y),
        lambda: g.Softmax(y, axis=1),
        lambda: g.Concat(y, x, axis=0),
    )()


@pattern(drops="If")
def decided_branch(g):
    x = g.input("batch", g.pick(1, 6))
    size = g.Squeeze(g.size(x, g.mostly(1, 0)), axes=[0])
    condition = g.op(g.pick("Equal", "Less", "Greater"), size, g.pick(0, 1, 6))
    return g.If(condition, then_branch=g.branch(lambda: g.Neg(x)), else_branch=g.branch(lambda: x * g.weight(1)))


@pattern()
def branch_that_cannot_run(g):
    """ONNX Runtime only sees that once the model is simplified."""
    x = g.input("batch", g.mostly(1, 2))
    same = g.Reshape(x, g.vector(g.size(x, 0), g.size(x, 1)) * [1])
    hazard = g.pick(
        lambda: g.cast(g.op(g.pick("Div", "Mod"), g.size(x, 0), g.size(same, 1) - [1]), g.dtype),
        lambda: g.Transpose(same, perm=[0, 2, 1]),
        lambda: g.Squeeze(same, axes=[2]),
        lambda: same @ g.weight(3, 3),
        lambda: g.cast(g.Gather(g.Shape(same), 2), g.dtype),
    )
    condition = g.input(dtype=bool, draw=among(False, False, False, True))
    return g.If(condition, then_branch=g.branch(hazard), else_branch=g.branch(lambda: g.Neg(same)))

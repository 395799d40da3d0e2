"""The patterns of docs/simplify.md that have sequences or branches."""

from tests.patterns.builder import among, pattern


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


@pattern(drops="If")
def decided_branch(g):
    x = g.input("batch", g.pick(1, 6))
    size = g.Squeeze(g.size(x, g.mostly(1, 0)), axes=[0])
    condition = g.op(g.pick("Equal", "Less", "Greater"), size, g.pick(0, 1, 6))
    return g.If(condition, then_branch=g.branch(lambda: g.Neg(x)), else_branch=g.branch(lambda: x * g.weight(1)))


@pattern(drops="Reshape")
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

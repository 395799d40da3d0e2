"""Plan the nodes that choose, at run time, which positions the packed model computes.

These are:

- the real positions;
- those that a node picks, such as the last one for `h[:, -1]`;
- all of a row that the proofs do not cover: it has no real position, or its mask is not just 0 and 1.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from symdims._algebra.expr import Dim
from symdims._ops.axis_maps import factor_of
from symdims._ops.tensor import DataType
from symdims._rewriter.context import GraphFacts, operand
from symdims._rewriter.matching import copy_node
from symdims._rewriter.plan import Operand, ints, new
from symdims._rewriter.plan_builder import PlanBuilder
from symdims._transforms.mask_proof import PaddingMask, constant_pick
from symdims._transforms.pack.analysis import PaddingAnalysis, Pick
from symdims._transforms.pack.tokens import TokenAxes, possible_layouts, whole_axes


def computed_positions(builder: PlanBuilder, analysis: PaddingAnalysis) -> Operand:
    """Return booleans of [batch, length] that are true at the positions to compute."""
    mask = analysis.mask
    padded = is_padded(mask)
    real = _equals(mask.value, 1 - mask.padding)
    computed = real
    unproved = new("Not", new("Or", padded, real))
    picks = analysis.picks
    if not analysis.needs_real_queries:  # The first position is computed in any case.
        picks = [pick for pick in picks if not _takes_first_position(builder.context, mask, pick)]
    if picks:
        picked = _picked_positions(builder, mask.value, picks)
        if analysis.needs_real_queries:
            # A padded query may see only padded keys, and these may in turn see any other.
            unproved = new("Or", unproved, new("And", picked, padded))
        else:
            computed = new("Or", computed, picked)
    # A row's highest grade is 1 if it has a real position and no unproved one.
    grades = new("Where", unproved, np.array(2, np.float32), new("Cast", real, to=DataType.FLOAT.value))
    is_proved = _equals(new("ReduceMax", grades, axes=[1]), 1)
    computed = new("Or", computed, new("Not", is_proved))

    # A skipped position gets a copy of the last computed one. If that were in another row, a NaN
    # there would spread to this row. So each row computes its first position.
    length = builder.context.dims(mask.value)[1]
    return new("Or", computed, new("Equal", builder.counted(0, length), ints(0)))


def is_padded(mask: PaddingMask) -> Operand:
    """Return booleans of [batch, length]. Only the very number that the proofs are about marks padding."""
    return _equals(mask.value, mask.padding)


def along_axes(per_token: Operand, axes: TokenAxes, rank: int) -> Operand:
    """Turn a tensor of [batch, length] into one of this rank that has the two at `axes`, and 1 elsewhere."""
    if axes.rows is None:
        per_token = new("Squeeze", per_token, axes=[0])
    elif axes.rows > axes.positions:
        per_token = new("Transpose", per_token, perm=[1, 0])
    other_axes = [axis for axis in range(rank) if axis not in axes]
    if other_axes:
        per_token = new("Unsqueeze", per_token, axes=other_axes)
    return per_token


def _equals(mask: Operand, number: int) -> Operand:
    # Equal takes few types at old opsets. No other number becomes 0 or 1 in this Cast.
    return new("Equal", new("Cast", mask, to=DataType.FLOAT.value), np.array(number, np.float32))


def _takes_first_position(context: GraphFacts, mask: PaddingMask, pick: Pick) -> bool:
    length = context.dims(mask.value)[1]
    return constant_pick(context, pick.node, length) == (pick.tokens.positions, 0)


def _picked_positions(builder: PlanBuilder, mask: ir.Value, picks: Sequence[Pick]) -> Operand:
    """Return booleans of [batch, length] that are true where some node picks.

    We number the tokens, and run each picking node on those numbers in place of its data. That needs
    no knowledge of how the node reads its indices.
    """
    batch, length = builder.context.dims(mask)
    numbered = builder.reshape(builder.counted(0, batch * length), [batch, length])
    flags = _filled(builder.vector([batch * length]), False)
    for pick in picks:
        node = pick.node
        taken = copy_node(node, _in_place_of_data(builder, mask, numbered, pick), *node.inputs[1:])
        taken = new("Reshape", taken, ints([-1]))
        flags = new("ScatterElements", flags, taken, _filled(new("Shape", taken), True), dims=[batch * length])
    return builder.reshape(flags, [batch, length])


def _in_place_of_data(builder: PlanBuilder, mask: ir.Value, numbered: Operand, pick: Pick) -> Operand:
    """Return a tensor that is laid out like the pick's data, and holds the number of each element's token."""
    context = builder.context
    data = operand(pick.node, 0)
    dims = context.dims(data)
    axes = whole_axes(context, data, pick.tokens)
    if axes is not None:
        token_axes = list(axes)
        numbered = along_axes(numbered, axes, len(dims))
    else:
        token_axes = [0]
        if possible_layouts(context, mask, data)[pick.tokens].is_length_first:
            numbered = new("Transpose", numbered, perm=[1, 0])
        numbered = new("Reshape", numbered, ints([-1] + [1] * (len(dims) - 1)))

    repeats: list[Dim] = [1] * len(dims)
    for axis, dim in enumerate(dims):
        if axis not in token_axes and _is_indexed(context, pick.node, axis):
            repeats[axis] = dim
    if all(dim == 1 for dim in repeats):
        return numbered
    return new("Expand", numbered, builder.vector(repeats))


def _is_indexed(context: GraphFacts, node: ir.Node, axis: int) -> bool:
    """False if the node takes all of this axis of its data, whatever size the axis has."""
    axes = context.axes(node)
    if axes is None:
        return True
    followed = axes.follow(axes.inputs[0], factor_of(context.dims(operand(node, 0)), axis))
    return followed is None or any(followed.inputs[1:])


def _filled(shape: Operand, flag: bool) -> Operand:
    return new("ConstantOfShape", shape, value=ir.tensor(np.array([flag])))

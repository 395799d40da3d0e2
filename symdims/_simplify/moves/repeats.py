"""This rule computes repeated values once, by moving an Expand or Tile below the node that reads it."""

from __future__ import annotations

from contextlib import suppress

import onnx_ir as ir

from symdims._algebra.expr import Dim
from symdims._graph.quantized_groups import in_quantized_group
from symdims._ops import REPEATS
from symdims._ops.axis_maps import AxisMap, Factor, in_any_order, locate
from symdims._ops.registry import OPERATORS, Trait
from symdims._rewriter.clone_node import resized, with_size
from symdims._rewriter.context import RewriteContext, on, operand, producer, sole_user
from symdims._rewriter.matching import padded
from symdims._rewriter.plan import Declined, Operand, Plan, new
from symdims._rewriter.plan_builder import EXPAND_OPSET, PlanBuilder

_OPS_WITH_AXIS_MAPS = [
    ".".join(key).lstrip(".")
    for key, record in OPERATORS.items()
    if record.axis_map and Trait.REPEATS not in record.traits
]


@on(*_OPS_WITH_AXIS_MAPS, after=REPEATS)
def compute_repeated_values_once(context: RewriteContext) -> Plan | None:
    """Move a repeat below the node, along each factor on which the node is parallel.

    MatMul(Expand(x, [batch, 1, 1]), w)  ->  Expand(MatMul(x, w), [batch, 1, 1])
    """
    node = context.node
    if len(node.outputs) > 1 or context.result.elements is not None:
        return None
    for index, value in enumerate(node.inputs):
        if not producer(value, *REPEATS):
            continue
        axis_map = context.axes()
        if axis_map is None or axis_map.spec.checks or in_quantized_group(node, node.inputs):
            return None
        with suppress(Declined):
            plan = _plan(context, axis_map, index)
            if plan:
                return plan
    return None


def _repeated_factors(context: RewriteContext, value: ir.Value | None) -> list[Factor]:
    """Return the factors of `value` along which an Expand or Tile has repeated it, innermost first."""
    repeat = producer(value, *REPEATS)
    axis_map = context.axes(repeat) if repeat else None
    if axis_map is None:
        return []
    factors = axis_map.outputs[0].items()
    return [factor for label, factor in factors if label not in axis_map.inputs[0] and factor.size != 1]


def _plan(context: RewriteContext, axis_map: AxisMap, index: int) -> Plan | None:
    """Plan to move the repeat that computes input `index`, along with the same repeats of other inputs."""
    node = context.node
    result_dims = context.dims(node.outputs[0])
    # The smaller node gives `small_dims`, and each axis of that is then repeated `counts` times.
    small_dims = list(result_dims)
    counts: list[Dim] = [1] * len(result_dims)
    moved: dict[int, list[Factor]] = {}  # These factors are no longer repeated in each input.
    for factor in _repeated_factors(context, node.inputs[index]):
        followed = axis_map.follow(axis_map.inputs[index], factor)
        if followed is None or followed.outputs[0] is None:
            continue
        location = locate(result_dims, followed.outputs[0])
        if location is None:
            continue
        axis, outer, inner = location
        # One Tile can repeat only the outermost factor of an axis.
        if outer != 1 or counts[axis] != 1 or (inner != 1 and axis_map.spec.moves):
            continue
        parts = {position: part for position, part in enumerate(followed.inputs) if part}
        if all(part in _repeated_factors(context, node.inputs[position]) for position, part in parts.items()):
            counts[axis] = factor.size
            small_dims[axis] = inner
            for position, part in parts.items():
                moved.setdefault(position, []).append(part)

    # Only multiply-adds are worth an extra node. Without them, the old repeats must disappear.
    repeats_disappear = True
    for position, factors in moved.items():
        value = operand(node, position)
        if not sole_user(value) or len(factors) != len(_repeated_factors(context, value)):
            repeats_disappear = False
    if not moved or (not repeats_disappear and axis_map.spec.macs == 0):
        return None

    unchanged = [value for position, value in enumerate(node.inputs) if value and position not in moved]
    builder = PlanBuilder(context, unchanged)
    is_elementwise = axis_map.spec.renumber is in_any_order
    inputs: list[Operand | None] = list(node.inputs)
    for position in sorted(moved):
        inputs[position] = _without_repeats(builder, operand(node, position), moved[position], is_elementwise)
    small = resized(builder, node, axis_map, inputs, small_dims)

    op = "Tile"
    if context.opset >= EXPAND_OPSET and all(1 in pair for pair in zip(small_dims, counts)):
        op = "Expand"
    old_expand = producer(node.inputs[index], "Expand")
    if old_expand and is_elementwise and repeats_disappear and len(moved) == 1:
        repeated = new(op, small, operand(old_expand, 1))  # Its shape operand still fits.
    else:
        repeated = new(op, small, builder.vector(counts))
    return Plan({node.outputs[0]: repeated}, builder.assumptions)


def _without_repeats(builder: PlanBuilder, value: ir.Value, factors: list[Factor], any_rank: bool) -> Operand:
    """Plan `value`, the result of an Expand or Tile, with size 1 along each of `factors`."""
    repeat = value.producer()
    assert repeat is not None
    dims = builder.dims(value)
    for factor in reversed(factors):  # The outermost goes first, which keeps the others' strides.
        dims = with_size(dims, factor, 1)
    source = operand(repeat, 0)
    builder.measure(source, builder.dims(source))
    if dims != padded(builder.dims(source), len(dims)):  # Some of the repeat has to stay.
        axis_map = builder.context.axes(repeat)
        assert axis_map is not None
        return resized(builder, repeat, axis_map, repeat.inputs, dims)
    if any_rank:
        return source
    return builder.reshape(source, dims)

"""Compute repeated values once: an Expand or Tile along a parallel factor moves below the node that reads it."""

from __future__ import annotations

from contextlib import suppress

import onnx_ir as ir

from symdims._algebra.expr import Dim
from symdims._ops import REPEATS
from symdims._ops.axis_maps import AxisMap, Factor, in_any_order, locate
from symdims._ops.registry import OPERATORS, Trait
from symdims._rewriter.clone_node import is_quantized, resized, with_size
from symdims._rewriter.context import RewriteContext, on, operand, producer, sole_user
from symdims._rewriter.plan import Declined, Operand, Plan, new
from symdims._rewriter.plan_builder import EXPAND_OPSET, PlanBuilder
from symdims._simplify.matching import padded

_MAPPED = [
    ".".join(key).lstrip(".")
    for key, record in OPERATORS.items()
    if record.axis_map and Trait.REPEATS not in record.traits
]


@on(*_MAPPED, after=REPEATS)
def compute_repeated_values_once(context: RewriteContext) -> Plan | None:
    node = context.node
    repeated = [(index, value) for index, value in enumerate(node.inputs) if value and producer(value, *REPEATS)]
    if not repeated or len(node.outputs) > 1 or (axes := context.axes()) is None or axes.terms.checks:
        return None
    if is_quantized(node, node.inputs) or context.result.elements is not None:
        return None
    for index, value in repeated:
        with suppress(Declined):
            if (plan := _plan(context, axes, index, value)) is not None:
                return plan
    return None


def _repeated_factors(context: RewriteContext, value: ir.Value | None) -> list[Factor]:
    repeat = producer(value, *REPEATS)
    if repeat is None or (axes := context.axes(repeat)) is None:
        return []
    return [factor for label, factor in axes.outputs[0].items() if label not in axes.inputs[0] and factor.size != 1]


def _plan(context: RewriteContext, axes: AxisMap, index: int, value: ir.Value) -> Plan | None:
    """Only a product is worth another node, so elsewhere each repeat must move as a whole, and have no other reader."""
    node, result = context.node, context.dims(context.node.outputs[0])
    moved: list[list[Factor]] = [[] for _ in node.inputs]
    times: list[Dim] = [1] * len(result)
    dims = list(result)
    for factor in _repeated_factors(context, value):
        followed = axes.follow(axes.inputs[index], factor)
        if followed is None or (own := followed.outputs[0]) is None or (place := locate(result, own)) is None:
            continue
        is_repeated = all(p is None or p in _repeated_factors(context, x) for x, p in zip(node.inputs, followed.inputs))
        axis, outer, inner = place
        if is_repeated and outer == 1 == times[axis] and (inner == 1 or not axes.terms.moves):
            times[axis], dims[axis] = factor.size, inner
            for factors, part in zip(moved, followed.inputs):
                factors += [] if part is None else [part]
    shrunk = [(x, factors) for x, factors in zip(node.inputs, moved) if x is not None and factors]
    goes = all(sole_user(x) and len(factors) == len(_repeated_factors(context, x)) for x, factors in shrunk)
    if not shrunk or not (goes or axes.terms.macs != 0):
        return None
    builder = PlanBuilder(context, [x for x, factors in zip(node.inputs, moved) if x and not factors])
    is_elementwise = axes.terms.renumber is in_any_order
    inputs = [
        _once(builder, x, factors, is_elementwise) if x and factors else x for x, factors in zip(node.inputs, moved)
    ]
    once = resized(builder, node, axes, inputs, dims)
    is_expansion = context.opset >= EXPAND_OPSET and all(dim == 1 or count == 1 for dim, count in zip(dims, times))
    same = producer(value, "Expand") if is_elementwise and goes and len(shrunk) == 1 else None
    repeated = new("Expand" if is_expansion else "Tile", once, operand(same, 1) if same else builder.vector(times))
    return Plan({node.outputs[0]: repeated}, builder.assumptions)


def _once(builder: PlanBuilder, value: ir.Value, factors: list[Factor], any_rank: bool) -> Operand:
    """The result of a repeat, with one position of each of `factors`."""
    repeat = value.producer()
    assert repeat is not None
    source, dims = operand(repeat, 0), builder.dims(value)
    for factor in reversed(factors):  # the outermost first, which leaves the strides of the others
        dims = with_size(dims, factor, 1)
    builder.measure(source, builder.dims(source))
    axes = builder.context.axes(repeat)
    assert axes is not None
    if dims != padded(builder.dims(source), len(dims)):
        return resized(builder, repeat, axes, repeat.inputs, dims)
    return source if any_rank else builder.reshape(source, dims)

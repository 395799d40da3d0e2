"""Find where a block's query, key and value come from, and where its output goes."""

from __future__ import annotations

import math
from typing import NamedTuple

import onnx_ir as ir

from symdims._ops import KEEP_ORDER
from symdims._ops.registry import kind
from symdims._rewriter.context import RewriteContext, operand, producer, sole_user
from symdims._rewriter.views import MAX_STEPS, Axis, View, as_view_of, dense, divided, is_in_order, size_of, step_back
from symdims.fusions._attention.block import Cache, Result
from symdims.fusions._attention.bounds import uniform


class ScaledView(NamedTuple):
    """An operand is `scale * view`."""

    view: View
    scale: float
    is_private: bool  # nothing else reads the source, or anything between it and the operand


def origin(context: RewriteContext, view: View, *, through_scales: bool = False) -> ScaledView:
    scale, is_private = 1.0, True
    for _ in range(MAX_STEPS):
        earlier = step_back(context, view)
        if earlier is None and through_scales and (scaled := _unscaled(context, view.source)):
            earlier, scale = View(scaled[0], view.axes), scale * scaled[1]
        if earlier is None:
            break
        is_private = is_private and sole_user(view.source) is not None
        view = earlier
    return ScaledView(view, scale, is_private and len(view.source.uses()) == 1)


def _unscaled(context: RewriteContext, value: ir.Value) -> tuple[ir.Value, float] | None:
    """`value` as another times a positive constant."""
    if (node := producer(value, "Mul", "Div")) is None:
        return None
    for index in (1, 0) if node.op_type == "Mul" else (1,):
        constant, other = operand(node, index), operand(node, 1 - index)
        if context[constant].shape is not None and context[constant].size == 1 and context[other].shape is not None:
            number = uniform(context, constant)
            if number is not None and 0 < number < math.inf:
                return other, number if node.op_type == "Mul" else 1 / number
    return None


def ungrouped(key: View, value: View) -> tuple[View, View]:
    """Without the repeats of each head that the two have in common."""
    group = math.gcd(repeats(key.axes[1]), repeats(value.axes[1]))
    keys, values = divided(key.axes[1], group), divided(value.axes[1], group)
    assert keys is not None and values is not None
    return (
        View(key.source, (key.axes[0], keys[0], *key.axes[2:])),
        View(value.source, (value.axes[0], values[0], *value.axes[2:])),
    )


def repeats(heads: Axis) -> int:
    """How often in a row each head is repeated."""
    return heads[-1].size if heads and heads[-1].stride == 0 and isinstance(heads[-1].size, int) else 1


def caches(context: RewriteContext, key: View, value: View) -> tuple[Cache, Cache] | None:
    if not context.target.attention_cache:
        return None
    keys, values = _cache(context, key), _cache(context, value)
    if keys is None or values is None or context.dims(keys.past) != context.dims(values.past):
        return None
    return keys, values


def _cache(context: RewriteContext, view: View) -> Cache | None:
    node = producer(view.source, "Concat")
    if (
        node is None
        or len(node.inputs) != 2
        or node.graph is not context.node.graph
        or not view.source.is_graph_output()
    ):
        return None
    past, new = operand(node, 0), operand(node, 1)
    if any(context[each].shape is None for each in (past, new, view.source)) or 0 in context.dims(new):
        return None
    is_as_stored = is_in_order(view.axes) and context.dims(view.source) == tuple(map(size_of, view.axes))
    if not is_as_stored or node.attributes.get_int("axis") not in (2, -2):
        return None
    return Cache(past, origin(context, View(new, dense(context.dims(new)))).view, view.source)


def results(context: RewriteContext, output: Result) -> list[Result]:
    """`output`, and the chain of layout operators that alone reads it."""
    found, value = [output], output.value
    for _ in range(MAX_STEPS // 2):
        users = [user for user in value.consumers() if user.op_type != "Shape"]
        if len(users) != 1 or value.is_graph_output() or users[0].graph is not context.node.graph:
            break
        if kind(users[0]) not in (*KEEP_ORDER, "Transpose") or context[value := users[0].outputs[0]].shape is None:
            break
        if (axes := as_view_of(context, value, *output)) is not None:
            found.append(Result(value, axes))
    return found

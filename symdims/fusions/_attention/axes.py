"""Find the queries and keys among the axes of the scores, and read the operands' axes off them.

An axis is held as (size, stride) factors of a source tensor. So it can be followed through Reshape,
Transpose, Expand and Tile, and a factor of stride 0 among the heads is a group. Every equality that
this needs is proved from the dims.
"""

from __future__ import annotations

import math
from itertools import pairwise
from typing import NamedTuple

import onnx_ir as ir

from symdims._algebra.expr import Dim, product
from symdims._ops.layout import permutation
from symdims._ops.registry import kind
from symdims._rewriter.context import RewriteContext, operands, producer, sole_user
from symdims._rewriter.matching import axis_of, match_binary, padded
from symdims._rewriter.permutations import inverse_perm
from symdims._rewriter.plan import Declined
from symdims._rewriter.plan_builder import in_stored_order
from symdims._rewriter.value_ranges import uniform
from symdims._rewriter.views import (
    MAX_STEPS,
    Axis,
    Layout,
    View,
    as_view_of,
    dense,
    divided,
    is_in_order,
    is_repeated,
    joined,
    repeated,
    size_of,
    step_back,
)
from symdims.fusions._attention.block import ALWAYS_EMPTY, HEADS, LARGER_MASK, CacheConcat, ScoreLayout
from symdims.fusions._attention.matching import (
    LAYOUT_OPS,
    AttentionMatch,
    LabelledValue,
    readers_of_elements,
    softmax_axes,
)


def score_layouts(context: RewriteContext, match: AttentionMatch) -> dict[ir.Value, ScoreLayout]:
    """Return the layout of each value on the path, on the premise that no mask broadcasts the scores."""
    dims = context.dims(match.path[0])
    if 0 in dims:
        raise Declined(ALWAYS_EMPTY)
    # At first we follow each axis of the MatMul's result, as their roles are not yet known.
    layouts = {match.path[0]: ScoreLayout(dims, dense(dims))}
    for earlier, later in pairwise(match.path):
        layouts[later] = _layout_after(context, layouts[earlier], later)
    roles = _axes_by_role(context, match, layouts[context.node.outputs[0]])
    for value, (dims, axes) in layouts.items():
        merged = [joined(axes[index] for index in indices) for indices in roles]
        layouts[value] = ScoreLayout(dims, tuple(merged))
    return layouts


def _layout_after(context: RewriteContext, layout: ScoreLayout, value: ir.Value) -> ScoreLayout:
    """Return the layout of `value`, whose node reads scores that have `layout`."""
    node = value.producer()
    assert node is not None
    dims = context.dims(value)
    if node.op_type not in LAYOUT_OPS:
        return ScoreLayout(padded(layout.dims, len(dims)), layout.axes)
    if node.op_type != "Transpose":
        context.require_equal(LARGER_MASK, (product(layout.dims), product(dims)))
        return ScoreLayout(dims, layout.axes)
    perm = context.decode(permutation, node)
    if perm is None:
        raise Declined("a Transpose does not fit the scores")
    dims = tuple(layout.dims[axis] for axis in perm)
    inverse = tuple(dense(dims)[axis] for axis in inverse_perm(perm))
    return ScoreLayout(dims, layout.axes_in(inverse))


def _axes_by_role(context: RewriteContext, match: AttentionMatch, at_softmax: ScoreLayout) -> list[list[int]]:
    """Sort the axes of the first MatMul's result into the leading ones, the queries and the keys."""
    (left, right), (scores, labels), _ = match.score_matmul
    keys = joined(dense(at_softmax.dims)[axis] for axis in softmax_axes(context))
    key_axis = None
    for axis, label in enumerate(labels):
        is_of_one_operand = (label in left.labels) != (label in right.labels)
        if is_of_one_operand and joined([at_softmax.axes[axis]]) == keys:
            key_axis = axis
    if key_axis is None:
        raise Declined("the Softmax is not over the keys")

    query, key = (right, left) if labels[key_axis] in left.labels else (left, right)
    # Of several axes that only the query has, the longest holds the queries. The others are groups of heads.
    query_axes = []
    longest = 0.0
    for axis, (label, dim) in enumerate(zip(labels, context.dims(scores))):
        length = dim if isinstance(dim, int) else math.inf
        if isinstance(label, str) and label in query.labels and label not in key.labels and length >= longest:
            query_axes = [axis]
            longest = length
    leading = [axis for axis in range(len(labels)) if axis not in (*query_axes, key_axis)]
    return [leading, query_axes, [key_axis]]


def matmul_operands(
    context: RewriteContext, match: AttentionMatch, at_scores: ScoreLayout, at_weights: ScoreLayout
) -> list[View]:
    """Return the query, the key and the value, each with the axes [batch * heads, length, head size]."""
    (left, right), scores, head_label = match.score_matmul
    weights, values = _weights_and_values(match)
    key_label = match.value_matmul.summed
    keys = at_weights.axes[2]
    if dense(at_weights.dims)[weights.labels.index(key_label)] != keys:
        raise Declined("the weights are not summed over the keys")
    own_labels = set(values.labels).difference(weights.labels)
    if len(own_labels) != 1:
        raise Declined("the values have other leading axes than the weights")
    context.require_equal(
        "an Einsum may broadcast what it sums over",
        (_size(context, left, head_label), _size(context, right, head_label)),
        (size_of(keys), _size(context, values, key_label)),
    )

    # Each of these has the axes [batch * heads, queries, keys, head size].
    query = _over_scores(context, left, head_label, scores, at_scores)
    key = _over_scores(context, right, head_label, scores, at_scores)
    if not is_repeated(query.axes[2] + key.axes[1]):
        query, key = key, query
    value = _over_scores(context, values, own_labels.pop(), weights, at_weights)
    if not is_repeated(value.axes[1]):
        raise Declined("each query has values of its own")
    return [_without_axis(query, 2), _without_axis(key, 1), _without_axis(value, 1)]


def _weights_and_values(match: AttentionMatch) -> list[LabelledValue]:
    return sorted(match.value_matmul.operands, key=lambda each: each.value is not match.path[-1])


def _size(context: RewriteContext, labelled: LabelledValue, label: str | int) -> Dim:
    return context.dims(labelled.value)[labelled.labels.index(label)]


def _without_axis(view: View, axis: int) -> View:
    return View(view.source, view.axes[:axis] + view.axes[axis + 1 :])


def _over_scores(
    context: RewriteContext, given: LabelledValue, own_label: str | int, scores: LabelledValue, layout: ScoreLayout
) -> View:
    """View `given` with the three axes of the scores, and then with the one that has `own_label`."""
    axes = dict(zip(given.labels, dense(context.dims(given.value))))
    sizes = []
    broadcast = []
    for label, dim in zip(scores.labels, layout.dims):
        axis = axes.get(label, ())
        sizes.append(size_of(axis))
        broadcast.append(axis or repeated(dim))
    unproved = context.unproved_broadcast(sizes, layout.dims)
    if unproved:
        raise Declined("query, key and value may differ in batch or heads", *unproved)
    return View(given.value, (*layout.axes_in(tuple(broadcast)), axes[own_label]))


def output_layout(context: RewriteContext, match: AttentionMatch, at_weights: ScoreLayout) -> Layout:
    """Return the second MatMul's result as a view of [batch, heads, queries, value size]."""
    weights, _ = _weights_and_values(match)
    result = match.value_matmul.result
    (own_label,) = set(result.labels).difference(weights.labels)
    leading, queries, _, columns = _over_scores(context, result, own_label, weights, at_weights).axes
    # These axes view the result as the output. We need the inverse.
    factors = [*leading, *queries, *columns]
    in_output = dict(zip(factors, dense([factor.size for factor in factors])))
    stored = tuple(in_output[factor] for factor in in_stored_order(factors))
    dims = context.dims(result.value)
    return ScoreLayout(dims, dense(dims)).axes_in(stored)


# Where the operands come from, and where the output goes


class OperandSource(NamedTuple):
    """An operand equals `scale * view`."""

    view: View
    scale: float
    is_private: bool  # Nothing else reads the source, or anything between it and the operand.


def as_stored(context: RewriteContext, value: ir.Value) -> View:
    return View(value, dense(context.dims(value)))


def find_source(context: RewriteContext, view: View, *, through_scales: bool = False) -> OperandSource:
    """Follow `view` back through the nodes that move elements, and if asked through constant scales."""
    scale = 1.0
    is_private = True
    for _ in range(MAX_STEPS):
        earlier = step_back(context, view)
        if earlier is None:
            scaled = through_scales and _as_scaled(context, view.source)
            if not scaled:
                break
            unscaled, multiplier = scaled
            earlier = View(unscaled, view.axes)
            scale *= multiplier
        if sole_user(view.source) is None:
            is_private = False
        view = earlier
    return OperandSource(view, scale, is_private and len(view.source.uses()) == 1)


def _as_scaled(context: RewriteContext, value: ir.Value) -> tuple[ir.Value, float] | None:
    """Describe `value` as another value times a positive constant."""
    quotients = match_binary(value, "Div")
    for other, constant in quotients or match_binary(value, "Mul"):
        if None not in (context[constant].shape, context[other].shape) and context[constant].size == 1:
            multiplier = constant_multiplier(context, constant, divides=bool(quotients))
            if multiplier:
                return other, multiplier
    return None


def constant_multiplier(context: RewriteContext, value: ir.Value, divides: bool) -> float | None:
    """Return the factor by which a Mul or Div scales, if its operand `value` is a positive constant."""
    number = uniform(context, value)
    if number is None or not 0 < number < math.inf:
        return None
    return 1 / number if divides else number


def split_axis(view: View, axis: int, inner_size: int) -> View:
    """Split one axis in two, of which the second has `inner_size`. That must divide it."""
    halves = divided(view.axes[axis], inner_size)
    assert halves is not None
    return View(view.source, view.axes[:axis] + halves + view.axes[axis + 1 :])


def ungrouped(key: View, value: View) -> list[View]:
    """Return the key and the value without the repeats of each head that both have."""
    group = math.gcd(head_repeats(key.axes[HEADS]), head_repeats(value.axes[HEADS]))
    return [_without_axis(split_axis(view, HEADS, group), HEADS + 1) for view in (key, value)]


def head_repeats(heads: Axis) -> int:
    """Return how often in a row each head is repeated."""
    if heads:
        size, stride = heads[-1]
        if stride == 0 and isinstance(size, int):
            return size
    return 1


def find_caches(context: RewriteContext, key: View, value: View) -> list[CacheConcat]:
    """Return the Concats of the key and of the value, or nothing unless the target can take over both."""
    if not context.target.attention_cache:
        return []
    keys = _find_cache(context, key)
    values = _find_cache(context, value)
    if keys and values and context.dims(keys.past) == context.dims(values.past):
        return [keys, values]
    return []


def _find_cache(context: RewriteContext, view: View) -> CacheConcat | None:
    present = view.source
    concat = producer(present, "Concat")
    if concat is None or concat.graph is not context.node.graph or not present.is_graph_output():
        return None
    if len(concat.inputs) != 2 or axis_of(concat) not in (2, -2):
        return None
    past, new = operands(concat)
    if any(context[each].shape is None for each in (past, new, present)) or 0 in context.dims(new):
        return None
    # The kernels write the present in the layout in which they read it.
    if not is_in_order(view.axes) or context.dims(present) != tuple(map(size_of, view.axes)):
        return None
    return CacheConcat(past, find_source(context, as_stored(context, new)).view, present)


def find_outputs(context: RewriteContext, output: ir.Value, axes: Layout) -> dict[ir.Value, Layout]:
    """Return `output`, and the results of the chain of layout operators that alone reads it."""
    found = {output: axes}
    value = output
    for _ in range(MAX_STEPS // 2):
        readers = readers_of_elements(value)
        if len(readers) != 1 or value.is_graph_output():
            break
        (reader,) = readers
        value = reader.outputs[0]
        if reader.graph is not context.node.graph or kind(reader) not in LAYOUT_OPS or context[value].shape is None:
            break
        layout = as_view_of(context, value, output, axes)
        if layout is not None:
            found[value] = layout
    return found

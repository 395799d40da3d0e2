"""These rules let a query read all keys so far, once a mask is proved to hide the later ones.

A padded query may have no key left to see, and then looks at all of them, later ones included. So
the proof may be for real queries alone. The result then carries the padding mask, and each later
attention must be proved to hide the padded keys from real queries.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import onnx_ir as ir

from symdims._algebra.expr import Dim, maximum
from symdims._graph.walks import is_used, op_name, reachable
from symdims._ops.axis_maps import Factor, factor_of
from symdims._ops.tensor import DataType
from symdims._rewriter.context import operand, optional_operand, producer
from symdims._rewriter.plan import Operand, ints, new
from symdims._rewriter.value_ranges import COMPARISONS, ONE, ZERO, ZERO_TO_ONE, exactly, transfer
from symdims._transforms.mask_proof import (
    ACTIVATIONS,
    Elements,
    IndexRole,
    MaskProver,
    PaddingMask,
    elements,
    outweighs,
)
from symdims._transforms.operands import number_like
from symdims._transforms.stream.buffers import is_never_empty
from symdims._transforms.stream.layouts import source_input
from symdims._transforms.stream.reach import READS_PADDING, Reach, stream_rule
from symdims._transforms.stream.step import StepBuilder
from symdims._transforms.stream.timeline import NotStreamable, Recipe, Span, Spans, TimeAxis, Timeline

# It says whether a real query gives no weight to a key of this role.
Proof: TypeAlias = Callable[[MaskProver, IndexRole], bool]

_MULTI_HEAD = "com.microsoft.MultiHeadAttention"


@stream_rule("Softmax", "ReduceMax")
def weigh_keys(reach: Reach, node: ir.Node) -> Recipe | None:
    """Neither a Softmax nor a maximum notices keys whose scores lie far below the query's own."""
    scores = operand(node, 0)
    axes = _queries_and_keys(reach, node, 0)
    if axes is None:
        return None
    queries, keys = axes

    def hides(prover: MaskProver, role: IndexRole) -> bool:
        return prover.hides(scores, _elements(reach, scores, queries.factor, keys.factor, role))

    padding = _prove(reach, node, hides, keys.factor.size)
    recipe = reach.parallel(node, reach.links(node).parallel, [keys] if node.op_type == "Softmax" else [])

    def build(step: StepBuilder, spans: Spans) -> Sequence[Operand]:
        if spans[1:] not in ((), (Span(spans[0].clock, with_past=True),)):
            raise NotStreamable(node, "has its weights read for other keys than those so far")
        results = recipe.build(step, spans)
        if node.op_type == "Softmax" and _may_become_nan(reach, padding, scores, queries.factor, keys.factor):
            return [_without_nan(step, results[0], scores)]
        return results

    return _with_padding(Recipe(recipe.timelines, build), padding)


@stream_rule("MatMul", "Einsum", "ReduceSum")
def sum_over_keys(reach: Reach, node: ir.Node) -> Recipe | None:
    """A sum over all keys is that over the keys so far, if the later ones have the weight 0."""
    links = reach.links(node)
    axis_map = reach.facts.axes(node)
    if axis_map is None:
        return None
    sums = [axis_map.follow(axis_map.inputs[index], axis.factor) for index, axis in links.mixed]
    if not sums or sums[0] is None or sums[0].is_parallel or sums.count(sums[0]) != len(sums):
        return None
    if len(sums) != sum(factor is not None for factor in sums[0].inputs):
        return None
    weights = []
    for index, _ in links.mixed:
        axes = _queries_and_keys(reach, node, index)
        if axes is not None:
            weights.append((operand(node, index), axes[0].factor, axes[1].factor))
    if not weights:
        return None
    length = weights[0][2].size

    def is_zero(prover: MaskProver, role: IndexRole) -> bool:
        return any(prover.range_of(each[0], _elements(reach, *each, role)) == ZERO for each in weights)

    recipe = reach.parallel(node, links.parallel)
    return _with_padding(recipe, _prove(reach, node, is_zero, length))


@stream_rule("Attention", _MULTI_HEAD)
def fused_attention(reach: Reach, node: ir.Node) -> Recipe | None:
    """The operator gets all keys so far. Its causal flag becomes a mask, since it counts from 0."""
    is_standard = op_name(node) != _MULTI_HEAD
    flag = "is_causal" if is_standard else "unidirectional"
    is_causal = bool(node.attributes.get_int(flag, 0))
    mask_index = 3 if is_standard else 5
    mask = optional_operand(node, mask_index)
    others = [value for index, value in enumerate(node.inputs) if index > 3 and index != mask_index]
    if any(others) or any(map(is_used, node.outputs[1:])):
        return None
    found = [_position_axis(reach, optional_operand(node, index)) for index in range(3)]
    axes = [axis for axis in found if axis is not None]
    if len(axes) < 3 or len({axis.clock for axis in axes}) > 1:
        return None
    mask_axes = _mask_axes(reach, mask, axes[0])
    if mask_axes is None:
        return None

    def hides(prover: MaskProver, role: IndexRole) -> bool:
        is_flagged = is_causal and role is IndexRole.LATER
        if mask is None:
            return is_flagged
        queries, keys = _last_two_axes(reach, mask)
        if not is_flagged:
            return prover.hides(mask, _elements(reach, mask, queries, keys, role), ACTIVATIONS)
        own = prover.range_of(mask, _elements(reach, mask, queries, keys, IndexRole.REAL))
        dtype = reach.facts[mask].dtype
        if dtype is None or not dtype.is_floating_point():
            return own == ONE
        return outweighs(own, exactly(float(dtype.min)), ACTIVATIONS)  # A kernel masks with the lowest number.

    padding = _prove(reach, node, hides, axes[0].factor.size)

    def build(step: StepBuilder, spans: Spans) -> Sequence[Operand]:
        so_far = Span(spans[0].clock, with_past=True)
        inputs: list[Operand | None] = [*node.inputs, *[None] * (mask_index + 1 - len(node.inputs))]
        for index, span in enumerate([spans[0], so_far, so_far]):
            inputs[index] = step.read(operand(node, index), span)
        if mask is not None and mask_axes:
            inputs[mask_index] = step.read(mask, *[so_far if is_key else spans[0] for is_key in mask_axes])
        if is_causal:
            inputs[mask_index] = _with_causal_mask(step, node, mask, inputs[mask_index], spans[0])
        attributes: dict[str, Any] = {name: attribute for name, attribute in node.attributes.items() if name != flag}
        attended: Operand = new(op_name(node), *inputs, **attributes)
        if is_standard and not is_never_empty(reach, spans[0].clock):
            in_mask = [-2, -1] if is_causal else [-1 if is_key else -2 for is_key in mask_axes]
            attended = _attend_even_if_empty(step, inputs, attributes, in_mask, spans[0])
        if mask is not None and not is_causal and _may_become_nan(reach, padding, mask, *_last_two_axes(reach, mask)):
            attended = _without_nan(step, attended, node.outputs[0])
        return [attended]

    result = reach.along(node.outputs[0], reach.facts[node.outputs[0]].rank - 2, axes[0].ready)
    return _with_padding(Recipe([result], build), padding)


def _attend_even_if_empty(
    step: StepBuilder, inputs: Sequence[Operand | None], attributes: dict[str, Any], in_mask: list[int], queries: Span
) -> Operand:
    """The standard kernel fails without a query. One position of zeros then stands in, and its result is dropped.

    `in_mask` lists the time axes of the mask.
    """
    length = step.length(queries)
    spare = maximum(1 - length, 0)
    padded = list(inputs)
    for index, grown in enumerate([[-2], [-2], [-2], in_mask]):
        if grown:
            pads = step.sizes.vector([0] * len(grown) + [spare] * len(grown))
            padded[index] = new("Pad", inputs[index], pads, None, ints(grown))
    attended = new("Attention", *padded, **attributes)
    return new("Slice", attended, ints([0]), step.sizes.size(length), ints([-2]))


def _last_two_axes(reach: Reach, mask: ir.Value) -> tuple[Factor | None, Factor]:
    """Return the axes of the queries and of the keys in a fused operator's mask."""
    dims = reach.facts.dims(mask)
    queries = factor_of(dims, len(dims) - 2) if len(dims) > 1 else None
    return queries, factor_of(dims, len(dims) - 1)


def _may_become_nan(
    reach: Reach, padding: PaddingMask | None, scores: ir.Value, queries: Factor | None, keys: Factor
) -> bool:
    """Return whether a padded query may have only scores of -inf so far, and finite ones later.

    The original then gives it a number. A step would give NaN, which a weight of 0 does not hide.
    """
    if padding is None:
        return False
    prover = reach.prover(padding, keys.size)
    row = elements(row=reach.rows.get(scores))
    own = prover.range_of(scores, row | elements(padded=queries) | elements(padded=keys))
    later = prover.range_of(scores, _elements(reach, scores, queries, keys, IndexRole.LATER))
    return own.low == -math.inf and later.high > -math.inf


def _without_nan(step: StepBuilder, x: Operand, like: ir.Value) -> Operand:
    return new("Where", new("IsNaN", x), number_like(step.facts, like, 0), x)


def _position_axis(reach: Reach, value: ir.Value | None) -> TimeAxis | None:
    """Return the time axis of a fused operator's query, key or value, which is the one before the last."""
    if value is None or value not in reach.timelines or len(reach.timelines[value].axes) != 1:
        return None
    (axis,) = reach.timelines[value].axes
    dims = reach.facts.dims(value)
    return axis if axis.factor == factor_of(dims, len(dims) - 2) else None


def _mask_axes(reach: Reach, mask: ir.Value | None, queries: TimeAxis) -> list[bool] | None:
    """Tell of each time axis of a mask whether it is that of the keys. Return None for any odd one."""
    if mask is None:
        return []
    dims = reach.facts.dims(mask)
    timeline = reach.timelines.get(mask, Timeline(()))
    found = []
    for axis in timeline.axes:
        index, *around = reach.place(mask, axis)
        is_late = axis.ready != queries.ready and not timeline.is_positional
        if around != [1, 1] or index < len(dims) - 2 or dims[index] != queries.factor.size or is_late:
            return None
        found.append(index == len(dims) - 1)
    return found if True in found else None  # The standard operator pads a mask that has too few keys.


def _with_causal_mask(
    step: StepBuilder, node: ir.Node, mask: ir.Value | None, given: Operand | None, queries: Span
) -> Operand:
    rows = new("Unsqueeze", step.positions(queries), axes=[0, 1, 3])
    columns = step.positions(Span(queries.clock, with_past=True))
    is_visible = new("LessOrEqual", columns, rows)
    if mask is not None and step.facts[mask].dtype is DataType.BOOL:
        return new("And", is_visible, given)
    query = operand(node, 0)
    visible = number_like(step.facts, query, 0) if given is None else given
    bias = new("Where", is_visible, visible, number_like(step.facts, query, -math.inf))
    if op_name(node) != _MULTI_HEAD:
        return bias
    # Not every kernel of MultiHeadAttention broadcasts a bias.
    batch = step.facts.dims(query)[0]
    return new("Expand", bias, step.sizes.vector([batch, node.attributes.get_int("num_heads", 1), 1, 1]))


def _queries_and_keys(reach: Reach, node: ir.Node, index: int) -> tuple[TimeAxis, TimeAxis] | None:
    """Return the two time axes of an operand, if the node keeps the first and mixes the second."""
    links = reach.links(node)
    value = operand(node, index)
    mixed = [axis for position, axis in links.mixed if position == index]
    if len(mixed) != 1 or len(links.parallel) != 1 or len(reach.timelines[value].axes) != 2:
        return None
    (queries,) = [axis for axis in reach.timelines[value].axes if axis not in mixed]
    if queries.factor.size != mixed[0].factor.size:
        return None
    return queries, mixed[0]


def _elements(reach: Reach, value: ir.Value, queries: Factor | None, keys: Factor, role: IndexRole) -> Elements:
    """Select the scores of one real query, for a key of this role."""
    return elements(row=reach.rows.get(value), real=queries) | {(role, keys)}


def _prove(reach: Reach, node: ir.Node, hides: Proof, length: Dim) -> PaddingMask | None:
    """Refuse unless later keys are hidden. Return the padding mask if that holds only for real queries."""
    padding = reach.padding_of(node)
    if padding is None and hides(reach.prover(None, length), IndexRole.LATER):
        return None
    for mask in [padding] if padding else _possible_masks(reach):
        prover = reach.prover(mask, length)
        if not hides(prover, IndexRole.LATER):
            continue
        if hides(prover, IndexRole.PADDED):
            return mask
        if padding:
            raise reach.refusal(node, READS_PADDING)
    raise NotStreamable(node, f"reads all of {reach.name}, and no mask is proved to hide the later positions")


def _possible_masks(reach: Reach) -> Iterator[PaddingMask]:
    """Yield the inputs that may hold 0 and 1, and the comparisons of tokens with a padding token."""
    for value, axis in reach.inputs.items():
        if reach.facts[value].rank > 2:
            continue
        views = list(reachable([value], _views_of))
        uses = [use for view in views for use in view.uses()]
        if not any(_expects_other_numbers(reach, user, index) for user, index in uses):
            yield PaddingMask(value, 0, axis)
            yield PaddingMask(value, 1, axis)
        for user, _ in uses:
            result = user.outputs[0]
            if result in reach.timelines and padding_token(reach, result) is not None:
                yield PaddingMask(result, 1, reach.place(result, reach.timelines[result].axes[0])[0])


def _expects_other_numbers(reach: Reach, node: ir.Node, index: int) -> bool:
    """Return whether the node looks this operand up in a table, or compares it in a way that 0 and 1 answer alike."""
    if node.op_type not in COMPARISONS:
        return node.op_type == "Gather" and index == 1
    number = reach.facts[operand(node, 1 - index)].fill
    if not isinstance(number, int | float):
        return False
    sides = [ZERO_TO_ONE, exactly(number)] if index == 0 else [exactly(number), ZERO_TO_ONE]
    return transfer(node.op_type, DataType.BOOL, sides) in (ZERO, ONE)


def _views_of(value: ir.Value) -> list[ir.Value]:
    return [user.outputs[0] for user in value.consumers() if source_input(user.outputs[0]) is source_input(value)]


def padding_token(reach: Reach, value: ir.Value) -> tuple[ir.Value, int] | None:
    """If `value` is `Equal(tokens, number)`, return the input that holds the tokens, and the number."""
    node = producer(value, "Equal")
    if node is None:
        return None
    for tokens, number in ((0, 1), (1, 0)):
        source = source_input(operand(node, tokens))
        fill = reach.facts[operand(node, number)].fill
        if source is not None and source in reach.inputs and isinstance(fill, int):
            return source, fill
    return None


def _with_padding(recipe: Recipe, padding: PaddingMask | None) -> Recipe:
    return recipe._replace(timelines=[dataclasses.replace(each, padding=padding) for each in recipe.timelines])

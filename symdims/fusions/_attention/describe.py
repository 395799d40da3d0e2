"""Read batch, heads, lengths, scale and masks off a recognised block."""

from __future__ import annotations

import math

import onnx_ir as ir

from symdims._algebra.expr import Dim, exact_quotient, product
from symdims._rewriter.context import RewriteContext, operand
from symdims._rewriter.plan import Declined
from symdims._rewriter.views import View, dense, divided, joined, size_of
from symdims.fusions._attention import operands, places
from symdims.fusions._attention.block import Block, Place, Term
from symdims.fusions._attention.bounds import uniform
from symdims.fusions._attention.recognise import Match
from symdims.fusions._attention.search import PathNode
from symdims.fusions._attention.terms import gain

_FLOATS = (ir.DataType.FLOAT16, ir.DataType.FLOAT)  # narrowest first
_SCALES = (1e-30, 1e30)  # well within a float32 attribute


def describe(context: RewriteContext, match: Match) -> Block:
    place_of = places.follow(context, match)
    matrices = places.matrices(context, match, place_of)
    if any(size_of(axis) == 0 for view in matrices for axis in view.axes):
        raise Declined("a tensor of the block is always empty")
    heads = _head_count(context, place_of[match.path[0]], matrices)
    query, key, value = (_with_heads(view, heads) for view in matrices)
    broadcast_heads = operands.repeats(key.axes[1])
    queries, keys = (operands.origin(context, view, through_scales=True) for view in (query, key))
    values = operands.origin(context, value)
    key, value = operands.ungrouped(keys.view, values.view)
    masked = [step.node.outputs[0] for step in match.steps + match.late_steps if step.node.op_type != "Concat"]
    place_of |= (grown := _grown(context, match, place_of, heads))
    needs_scores = not grown and not all(context.same_dims(value, place_of[value].dims) for value in masked)
    at_weights = place_of[match.path[-1]]
    terms, late_terms = (
        tuple(_term(context, step, place_of[step.node.outputs[0]]) for step in steps if step.node.op_type != "Tanh")
        for steps in (match.steps, match.late_steps)
    )
    if any(term.value in match.path for term in terms + late_terms):
        raise Declined("the attention scores or weights are used elsewhere too")
    scale, soft_cap = queries.scale * keys.scale * gain(terms), _soft_cap(match, terms)
    if not all(_SCALES[0] < each < _SCALES[1] for each in (scale, soft_cap or 1)):
        raise Declined("the scale is too large or too small")
    dtype = _working_type(context, match)
    if _combines_masks(terms):
        dtype = ir.DataType.FLOAT
    batch = exact_quotient(size_of(at_weights.axes[0]), heads)
    assert batch is not None
    # Whatever reads the scores' shape would keep the old key, and with it the Concat.
    is_measured = any(user.op_type == "Shape" for each in match.path for user in each.consumers())
    can_cache = keys.is_private and values.is_private and not is_measured and batch == size_of(key.axes[0])
    can_cache = can_cache and context[key.source].dtype == context[value.source].dtype == dtype
    return Block(
        queries.view,
        key,
        value,
        operands.caches(context, key, value) if can_cache else None,
        operands.results(context, places.output(context, match, at_weights)),
        dtype,
        batch,
        scale,
        soft_cap,
        terms,
        late_terms,
        match.has_guard,
        match.is_renormalised,
        needs_scores,
        copies_heads=operands.repeats(keys.view.axes[1]) > broadcast_heads,
    )


def _grown(context: RewriteContext, match: Match, place_of: dict[ir.Value, Place], heads: int) -> dict[ir.Value, Place]:
    """The places of the masks and the weights, if a mask may have a larger batch than the operands."""
    place, dims = place_of[match.path[-1]], context.dims(match.path[-1])
    if context.same_dims(dims, place.dims):
        return {}
    values = [match.path[-1], *(step.node.outputs[0] for step in match.steps + match.late_steps)]
    split = divided(place.axes[0], heads)
    if split is None or split[0] != dense(place.dims)[0] or any(place_of[value] != place for value in values):
        context.require_equal(places.LARGER_MASK, *zip(place.dims, dims))
    context.require_equal(places.LARGER_MASK, *zip(place.dims[1:], dims[1:]))
    assert split is not None
    return dict.fromkeys(values, Place(dims, (joined([dense(dims)[0], split[1]]), *place.axes[1:])))


def _head_count(context: RewriteContext, scores: Place, matrices: list[View]) -> int:
    """Any division of the leading axes is correct. The model's own saves the transposes."""
    lead = [dim for dim, axis in zip(scores.dims, dense(scores.dims)) if axis not in scores.axes[1:]]
    candidates: list[Dim | None] = [lead[1]] if len(lead) == 2 else []
    origins = [operands.origin(context, view, through_scales=True).view for view in matrices]
    for view, (source, _) in zip(matrices, origins):
        stored = [exact_quotient(width, size_of(view.axes[2])) for width in context.dims(source)[-1:]]
        candidates += [
            count * operands.repeats(view.axes[0]) for count in stored if isinstance(count, int) and count > 1
        ]
    candidates += [product(lead[1:]), *lead[-1:], *(view.axes[0][-1].size for view in origins if view.axes[0][1:])]
    for count in candidates:
        if isinstance(count, int) and count > 1 and all(divided(view.axes[0], count) for view in matrices):
            return count
    return 1


def _with_heads(view: View, heads: int) -> View:
    leading = divided(view.axes[0], heads)
    assert leading is not None
    return View(view.source, (*leading, *view.axes[1:]))


def _term(context: RewriteContext, step: PathNode, place: Place) -> Term:
    node, index = step
    if node.op_type == "Max" and len(node.inputs) != 2:
        raise Declined("the scores are capped or clipped")
    if node.op_type == "Sum" and len(node.inputs) != 2:
        raise Declined("the scores are one of several addends of a Sum")
    other = operand(node, 0 if node.op_type == "Where" else 1 - index)
    if context[other].shape is None:
        raise Declined("the rank of a mask is unknown")
    if node.op_type == "Where":
        if (fill := uniform(context, operand(node, 3 - index))) is None:
            raise Declined("masked scores are not filled with a constant")
        return Term("Where", other, place, fill, fills_if=index == 2)
    number = uniform(context, other) if node.op_type in ("Mul", "Div") else None
    op_type = "Add" if node.op_type == "Sum" else node.op_type
    return Term(op_type, other, place, number if number is not None and 0 < number < math.inf else None)


def _soft_cap(match: Match, terms: tuple[Term, ...]) -> float | None:
    """The `cap` of `cap * Tanh(scores / cap)`, which must come before every mask."""
    caps = [index for index, step in enumerate(match.steps) if step.node.op_type == "Tanh"]
    if not caps:
        return None
    is_late = len(caps) > 1 or not all(term.multiplier for term in terms[: caps[0]])
    if is_late or any(term.op_type in ("Mul", "Div") and not term.multiplier for term in terms):
        raise Declined("the scores are capped or clipped")
    return gain(terms[caps[0] :])


def _combines_masks(terms: tuple[Term, ...]) -> bool:
    """Whether the bias is computed from a mask, which float16 would round where ONNX Runtime does not."""
    first = next((index for index, term in enumerate(terms) if term.op_type in ("Add", "Sub", "Where")), len(terms))
    return any(term.op_type in ("Add", "Sub") or term.multiplier for term in terms[first + 1 :])


def _working_type(context: RewriteContext, match: Match) -> ir.DataType:
    """A Softmax in a wider type does not count: the kernels widen it themselves."""
    if any(context[value].dtype not in _FLOATS for value in match.path):
        raise Declined("the fused operators take only float32 and float16")
    ends = [context[match.path[0]].dtype, context[match.path[-1]].dtype]
    if ir.DataType.FLOAT16 not in ends and any(context[value].dtype == ir.DataType.FLOAT16 for value in match.path):
        raise Declined("the scores are rounded to a narrower type")
    used = ends + [context[step.node.outputs[0]].dtype for step in match.steps]
    return ir.DataType.FLOAT if ir.DataType.FLOAT in used else ir.DataType.FLOAT16

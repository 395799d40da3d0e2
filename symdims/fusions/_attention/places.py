"""Follow the axes of the scores from one product to the other, and read those of the operands off them."""

from __future__ import annotations

from itertools import pairwise

import onnx_ir as ir

from symdims._algebra.expr import Dim, product
from symdims._ops.layout import permutation
from symdims._rewriter.context import RewriteContext
from symdims._rewriter.plan import Declined
from symdims._rewriter.plan_builder import in_stored_order
from symdims._rewriter.views import View, dense, is_repeated, joined, repeated, size_of
from symdims.fusions._attention.block import Place, Result
from symdims.fusions._attention.products import Labelled
from symdims.fusions._attention.recognise import LAYOUT, Match, softmax_axes

LARGER_MASK = "a mask may be larger than the scores"


def follow(context: RewriteContext, match: Match) -> dict[ir.Value, Place]:
    """For each value of the path: all leading axes, the queries and the keys. A mask is taken to broadcast nothing."""
    dims = context.dims(match.path[0])
    if 0 in dims:
        raise Declined("a tensor of the block is always empty")
    places = {match.path[0]: Place(dims, dense(dims))}
    for earlier, later in pairwise(match.path):
        places[later] = _after(context, places[earlier], later)
    at_softmax = places[context.node.outputs[0]]
    keys = joined(dense(at_softmax.dims)[axis] for axis in softmax_axes(context))
    labels, (left, right) = match.scoring.result.labels, (set(each.labels) for each in match.scoring.operands)
    columns = [i for i, label in enumerate(labels) if label in left ^ right and joined([at_softmax.axes[i]]) == keys]
    if not columns:
        raise Declined("the Softmax is not over the keys")
    column = columns[-1]
    # Of several axes that only the query has, the longest holds the queries, and the others are groups of heads.
    only_query = right - left if labels[column] in left else left - right
    named = [i for i, label in enumerate(labels) if label in only_query and isinstance(label, str)]
    rows = sorted(named, key=lambda i: _length_rank(dims[i]))[-1:]
    groups = [[i for i in range(len(dims)) if i not in (*rows, column)], rows, [column]]
    return {
        value: Place(place.dims, tuple(joined(place.axes[i] for i in group) for group in groups))
        for value, place in places.items()
    }


def _length_rank(dim: Dim) -> float:
    return dim if isinstance(dim, int) else float("inf")


def _after(context: RewriteContext, place: Place, value: ir.Value) -> Place:
    node, dims = value.producer(), context.dims(value)
    assert node is not None
    if node.op_type not in LAYOUT:
        return place._replace(dims=(1,) * (len(dims) - len(place.dims)) + place.dims)
    if node.op_type != "Transpose":
        context.require_equal(LARGER_MASK, (product(place.dims), product(dims)))
        return place._replace(dims=dims)
    if (perm := context.decode(permutation, node)) is None:
        raise Declined("a Transpose does not fit the scores")
    dims = tuple(place.dims[axis] for axis in perm)
    return Place(dims, place.of(tuple(dense(dims)[perm.index(axis)] for axis in range(len(perm)))))


def matrices(context: RewriteContext, match: Match, places: dict[ir.Value, Place]) -> list[View]:
    """Query, key and value with the axes (all leading ones, length, head size)."""
    scoring, mixing = match.scoring, match.mixing
    first, last = places[match.path[0]], places[match.path[-1]]
    weights, values = mixing.operands if mixing.operands[0].value is match.path[-1] else mixing.operands[::-1]
    if dense(last.dims)[weights.labels.index(mixing.summed)] != last.axes[2]:
        raise Declined("the weights are not summed over the keys")
    own = [label for label in values.labels if label not in weights.labels]
    if len(own) != 1:
        raise Declined("the values have other leading axes than the weights")
    sizes = [context.dims(each.value)[each.labels.index(scoring.summed)] for each in scoring.operands]
    length = context.dims(values.value)[values.labels.index(mixing.summed)]
    context.require_equal(
        "an Einsum may broadcast what it sums over", (sizes[0], sizes[1]), (size_of(last.axes[2]), length)
    )
    query, key = (_over_scores(context, each, scoring.summed, scoring.result, first) for each in scoring.operands)
    if not (is_repeated(query.axes[2]) and is_repeated(key.axes[1])):
        query, key = key, query
    value = _over_scores(context, values, own[0], weights, last)
    if not is_repeated(value.axes[1]):
        raise Declined("each query has values of its own")
    return [
        View(view.source, (view.axes[0], view.axes[i], view.axes[3])) for view, i in ((query, 1), (key, 2), (value, 2))
    ]


def _over_scores(context: RewriteContext, given: Labelled, own: str | int, scores: Labelled, place: Place) -> View:
    """An operand with the three axes of the scores, and then its `own`."""
    dims = context.dims(given.value)
    sizes, axes = dict(zip(given.labels, dims)), dict(zip(given.labels, dense(dims)))
    if unproved := context.unproved_broadcast([sizes.get(label, 1) for label in scores.labels], place.dims):
        raise Declined("query, key and value may differ in batch or heads", *unproved)
    spread = tuple(axes.get(label) or repeated(dim) for label, dim in zip(scores.labels, place.dims))
    return View(given.value, (*place.of(spread), axes[own]))


def output(context: RewriteContext, match: Match, place: Place) -> Result:
    """The result of the second product, whose weights are at `place`."""
    mixing = match.mixing
    weights = next(each for each in mixing.operands if each.value is match.path[-1])
    (own,) = (label for label in mixing.result.labels if label not in weights.labels)
    dims = context.dims(mixing.result.value)
    leading, rows, _, columns = _over_scores(context, mixing.result, own, weights, place).axes
    # Those are the output's axes in the stored result. Turn that around.
    factors = [*leading, *rows, *columns]
    in_output = dict(zip(factors, dense([factor.size for factor in factors])))
    stored = tuple(in_output[factor] for factor in in_stored_order(factors))
    return Result(mixing.result.value, Place(dims, dense(dims)).of(stored))

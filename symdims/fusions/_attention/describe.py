"""Read batch, heads, lengths, scale and masks off a recognised block."""

from __future__ import annotations

import math
from collections.abc import Sequence

import onnx_ir as ir

from symdims._algebra.expr import Dim, exact_quotient, product
from symdims._rewriting.plan import Declined
from symdims._rewriting.site import Site, operand
from symdims._rewriting.views import View, broadcast_layout, dense, divided, joined, size_of
from symdims.fusions._attention import operands
from symdims.fusions._attention.block import Block, Result, Term
from symdims.fusions._attention.bounds import uniform
from symdims.fusions._attention.products import Labelled, Labels
from symdims.fusions._attention.recognise import Match, PathNode

_FLOATS = (ir.DataType.FLOAT16, ir.DataType.FLOAT)  # narrowest first
_SCALES = (1e-30, 1e30)  # well within a float32 attribute


def describe(site: Site, match: Match) -> Block:
    matrices, output = _matrices(site, match)
    if any(size_of(axis) == 0 for view in matrices for axis in view.axes):
        raise Declined("a tensor of the block is always empty")
    (_, _, query_size), (_, key_length, key_size), (_, value_length, _) = (map(size_of, view.axes) for view in matrices)
    site.require_equal("an Einsum may broadcast what it sums over", (query_size, key_size), (key_length, value_length))
    heads = _head_count(site, match, matrices)
    query, key, value = (_with_heads(view, heads) for view in matrices)
    queries, keys = (operands.origin(site, view, through_scales=True) for view in (query, key))
    values = operands.origin(site, value)
    key, value = operands.ungrouped(keys.view, values.view)
    terms = tuple(_term(site, step) for step in match.steps)
    if any(term.value in match.path for term in terms):
        raise Declined("the attention scores or weights are used elsewhere too")
    scale = queries.scale * keys.scale * math.prod(term.multiplier or 1 for term in terms)
    if not _SCALES[0] < scale < _SCALES[1]:
        raise Declined("the scale is too large or too small")
    dtype = _working_type(site, match)
    if _combines_masks(terms):
        dtype = ir.DataType.FLOAT
    # Whatever reads the scores' shape would keep the old key, and with it the Concat.
    is_measured = any(user.op_type == "Shape" for each in match.path for user in each.consumers())
    can_cache = keys.is_private and values.is_private and not is_measured
    can_cache = can_cache and site[key.source].dtype == site[value.source].dtype == dtype
    caches = operands.caches(site, key, value) if can_cache else None
    return Block(queries.view, key, value, caches, operands.results(site, output), dtype, scale, terms, match.has_guard)


def _matrices(site: Site, match: Match) -> tuple[list[View], Result]:
    """Query, key and value with the axes (all leading ones, length, head size), and the output."""
    scoring, mixing = match.scoring, match.mixing
    *leading, row, column = scoring.result.labels
    query, key = scoring.operands if row in scoring.operands[0].labels else scoring.operands[::-1]
    lead = site.dims(scoring.result.value)[:-2]
    views = [
        _matrix(site, query, (*leading, row, scoring.summed), lead),
        _matrix(site, key, (*leading, column, scoring.summed), lead),
    ]
    *leading, row, column = match.weights.labels
    value = mixing.operands[mixing.operands[0].value is match.weights.value]
    own = [label for label in value.labels if label not in match.weights.labels]
    if len(own) != 1:
        raise Declined("the values have other leading axes than the weights")
    lead = site.dims(match.weights.value)[:-2]
    views.append(_matrix(site, value, (*leading, column, *own), lead))
    labels = (*leading, row, *own)
    stored = dict(zip(mixing.result.labels, site.dims(mixing.result.value)))
    axes = dict(zip(labels, dense([stored[label] for label in labels])))
    return views, Result(mixing.result.value, tuple(axes[label] for label in mixing.result.labels))


def _matrix(site: Site, given: Labelled, labels: Labels, lead: Sequence[Dim]) -> View:
    if not set(labels[-2:]) <= set(given.labels) <= set(labels):
        raise Declined("an Einsum is no plain matrix product")
    dims = site.dims(given.value)
    sizes, axes = dict(zip(given.labels, dims)), dict(zip(given.labels, dense(dims)))
    if unproved := site.unproved_broadcast([sizes.get(label, 1) for label in labels[:-2]], lead):
        raise Declined("query, key and value may differ in batch or heads", *unproved)
    leading = [axes.get(label) or spread for label, spread in zip(labels, broadcast_layout((), lead))]
    return View(given.value, (joined(leading), axes[labels[-2]], axes[labels[-1]]))


def _head_count(site: Site, match: Match, matrices: list[View]) -> int:
    """Any division of the leading axes is correct. The model's own saves the transposes."""
    lead = site.dims(match.scoring.result.value)[:-2]
    candidates: list[Dim | None] = [lead[1]] if len(lead) == 2 else []
    for view in matrices:
        source = operands.origin(site, view, through_scales=True).view.source
        candidates += [exact_quotient(width, size_of(view.axes[2])) for width in site.dims(source)[-1:]]
    candidates += [product(lead[1:]), *lead[-1:]]
    for count in candidates:
        if isinstance(count, int) and count > 1 and all(divided(view.axes[0], count) for view in matrices):
            return count
    return 1


def _with_heads(view: View, heads: int) -> View:
    leading = divided(view.axes[0], heads)
    assert leading is not None
    return View(view.source, (*leading, *view.axes[1:]))


def _term(site: Site, step: PathNode) -> Term:
    node, index = step
    if node.op_type == "Max" and len(node.inputs) != 2:
        raise Declined("the scores are capped or clipped")
    if node.op_type == "Sum" and len(node.inputs) != 2:
        raise Declined("the scores are one of several addends of a Sum")
    dims = site.dims(node.outputs[0])
    other = operand(node, 0 if node.op_type == "Where" else 1 - index)
    if site[other].shape is None:
        raise Declined("the rank of a mask is unknown")
    if node.op_type == "Where":
        if (fill := uniform(site, operand(node, 3 - index))) is None:
            raise Declined("masked scores are not filled with a constant")
        return Term("Where", other, dims, fill, fills_if=index == 2)
    number = uniform(site, other) if node.op_type in ("Mul", "Div") else None
    op_type = "Add" if node.op_type == "Sum" else node.op_type
    return Term(op_type, other, dims, number if number is not None and 0 < number < math.inf else None)


def _combines_masks(terms: tuple[Term, ...]) -> bool:
    """Whether the bias is computed from a mask, which float16 would round where ONNX Runtime does not."""
    first = next((index for index, term in enumerate(terms) if term.op_type in ("Add", "Sub", "Where")), len(terms))
    return any(term.op_type in ("Add", "Sub") or term.multiplier for term in terms[first + 1 :])


def _working_type(site: Site, match: Match) -> ir.DataType:
    """A Softmax in a wider type does not count: the kernels widen it themselves."""
    if any(site[value].dtype not in _FLOATS for value in match.path):
        raise Declined("the fused operators take only float32 and float16")
    ends = [site[match.path[0]].dtype, site[match.path[-1]].dtype]
    if ir.DataType.FLOAT16 not in ends and any(site[value].dtype == ir.DataType.FLOAT16 for value in match.path):
        raise Declined("the scores are rounded to a narrower type")
    used = ends + [site[step.node.outputs[0]].dtype for step in match.steps]
    return ir.DataType.FLOAT if ir.DataType.FLOAT in used else ir.DataType.FLOAT16

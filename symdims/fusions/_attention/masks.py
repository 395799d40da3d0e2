"""Gather everything that happens to the scores into one additive bias."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from symdims._rewriting.draft import Draft
from symdims._rewriting.plan import Declined, Operand
from symdims._rewriting.views import Layout, View, broadcast_layout, divided, is_repeated, joined, traced
from symdims.fusions._attention.block import Block, Term
from symdims.fusions._attention.bounds import ABSORBING, ValueRange, bounds, largest_shown, uniform

_OUTWEIGHING = -6e4  # next to any unmasked score, this gets no weight
_OVERFLOWING = -2e38  # a kernel may multiply the scores by log2(e)
_MODEST = 1e3  # a bias that leaves the above true


class Masks(NamedTuple):
    """Each operand has the scores' four axes, or 1 in their place."""

    bias: Operand | None
    bounds: ValueRange
    row_scales: list[tuple[str, Operand]]  # Mul or Div, to apply to the query


def gather_masks(draft: Draft, block: Block) -> Masks:
    masks = Masks(None, ValueRange(0, 0), [])
    terms = [term for term in block.terms if not _is_idle(draft, term)]
    _require_harmless_order(draft, terms)
    first_fill = next((position for position, term in enumerate(terms) if term.op_type == "Where"), None)
    for position, term in enumerate(terms):
        if position == first_fill:
            open_rows = _open_rows(draft, block, masks.bounds, terms[position:])
            masks = masks._replace(row_scales=masks.row_scales + open_rows)
        if term.op_type == "Where":
            masks = _filled(draft, block, masks, term)
        elif term.op_type in ("Add", "Sub"):
            masks = _added(draft, block, masks, term)
        elif term.op_type == "Max":
            masks = _floored(draft, block, masks, term)
        else:
            masks = _scaled(draft, block, masks, term)
    return masks


def _require_harmless_order(draft: Draft, terms: list[Term]) -> None:
    """The kernels add one bias to the scaled scores, which is not the order in which the model rounds.

    That shows in a row that is masked completely, by whole units at -1e9. It does not where each element of a mask is
    modest or absorbs the score, nor where only one mask has any other element than 0 and those.
    """
    sizes: list[float] = []
    for term in terms:
        if term.op_type in ("Add", "Sub"):
            is_half = draft.site[term.value].dtype == ir.DataType.FLOAT16  # too small to round a float32 by much
            sizes.append(1 if is_half else largest_shown(draft.site, term.value))
        is_rounded = term.multiplier is not None and math.frexp(term.multiplier)[0] != 0.5
        if (is_rounded or sum(map(bool, sizes)) > 1) and max(sizes, default=0) > _MODEST:
            raise Declined("one bias for the masks would round a completely masked row differently")


def _is_idle(draft: Draft, term: Term) -> bool:
    if term.op_type == "Where":
        return uniform(draft.site, term.value) == (not term.fills_if)
    return term.op_type in ("Add", "Sub") and bounds(draft.site, term.value) == (0, 0)


def _added(draft: Draft, block: Block, masks: Masks, term: Term) -> Masks:
    addend, own = _aligned(draft, block, term), bounds(draft.site, term.value)
    if masks.bias is None and term.op_type == "Add":
        return masks._replace(bias=addend, bounds=own)
    bias = draft.broadcast(term.op_type, _or_zero(block, masks), addend)
    return masks._replace(bias=bias, bounds=masks.bounds.combined(term.op_type, own, block.dtype))


def _scaled(draft: Draft, block: Block, masks: Masks, term: Term) -> Masks:
    """The block's scale has the constants already, but only for the product."""
    if (times := term.multiplier) is None:
        factor = _aligned(draft, block, term)
        if masks.bias is not None or draft.dims(factor)[-1] != 1:
            raise Declined("the scores are multiplied by a tensor")
        return masks._replace(row_scales=[*masks.row_scales, (term.op_type, factor)])
    if masks.bias is None:
        return masks
    bias = draft.broadcast("Mul", masks.bias, scalar(block, times))
    return masks._replace(bias=bias, bounds=masks.bounds.combined("Mul", ValueRange(times, times), block.dtype))


def _floored(draft: Draft, block: Block, masks: Masks, term: Term) -> Masks:
    """`Max(scores, lowest)`, which keeps a sum of masks from overflowing, only ever changes the bias."""
    floor = uniform(draft.site, term.value)
    if floor is None or floor > ABSORBING:
        raise Declined("the scores are capped or clipped")
    return masks._replace(bias=None if masks.bias is None else draft.broadcast("Max", masks.bias, scalar(block, floor)))


def _filled(draft: Draft, block: Block, masks: Masks, term: Term) -> Masks:
    assert term.number is not None
    bias = _chosen(draft, block, term, scalar(block, term.number), _or_zero(block, masks))
    return masks._replace(bias=bias, bounds=masks.bounds.union(ValueRange(term.number, term.number)))


def _open_rows(draft: Draft, block: Block, earlier: ValueRange, terms: list[Term]) -> list[tuple[str, Operand]]:
    """A Where replaces a score, while a bias is added to it. The two agree if the fill is low enough.

    `terms` start at the first Where. Unless every fill absorbs its score, the scores would show through in a fully
    masked row, so this returns a factor that makes the query of such a row 0.
    """
    fills = [
        term.number * min(1, math.prod(later.multiplier or 1 for later in terms[position:]))
        for position, term in enumerate(terms)
        if term.op_type == "Where" and term.number is not None
    ]
    if all(fill <= ABSORBING for fill in fills):
        return []
    only_fills = all(term.multiplier or term.op_type == "Where" for term in terms)
    if not (all(fill <= _OUTWEIGHING for fill in fills) and only_fills and max(map(abs, earlier)) <= _MODEST):
        raise Declined("masked scores are filled with a number that is not low enough to hide them")
    is_kept: Operand = scalar(block, 1)
    for term in terms:
        if term.op_type == "Where":
            is_kept = _chosen(draft, block, term, scalar(block, 0), is_kept)
    return [("Mul", draft.reduce_max(is_kept))]


def _chosen(draft: Draft, block: Block, where: Term, masked: Operand, kept: Operand) -> Operand:
    choices = (masked, kept) if where.fills_if else (kept, masked)
    return draft.broadcast("Where", _aligned(draft, block, where), *choices)


def _or_zero(block: Block, masks: Masks) -> Operand:
    return scalar(block, 0) if masks.bias is None else masks.bias


def scalar(block: Block, number: float) -> NDArray[Any]:
    return np.array(number, block.dtype.numpy())


def _aligned(draft: Draft, block: Block, term: Term) -> Operand:
    """The term's value with four axes, in the block's type."""
    site = draft.site
    source: Operand = term.value
    own = draft.dims(source)
    if site.unproved_broadcast(own, term.dims):  # it may be 1 or the full size, so make it the full size
        source = draft.expand(source, [1 if a == 1 else b for a, b in zip(own, term.dims[-len(own) :])])
    *leading, queries, keys = broadcast_layout(draft.dims(source), term.dims)
    if (split := divided(joined(leading), block.heads)) is None:
        raise Declined("a mask does not divide into batch and heads")
    axes: Layout = (*split, queries, keys)
    if isinstance(source, ir.Value):
        source, axes = max(traced(site, View(source, axes)), key=lambda view: sum(map(is_repeated, view.axes)))
    aligned = draft.arranged(source, tuple(() if is_repeated(axis) else axis for axis in axes))
    if site[term.value].dtype in (block.dtype, ir.DataType.BOOL):
        return aligned
    return draft.broadcast("Cast", aligned, to=block.dtype.value)


def for_multi_head(draft: Draft, block: Block, masks: Masks) -> Operand | None:
    """The bias in a form that every MultiHeadAttention kernel of the target computes rightly."""
    if (bias := masks.bias) is None:
        return None
    target = draft.site.target
    if not target.lowest_bias and block.dtype == ir.DataType.FLOAT and masks.bounds.low < _OVERFLOWING:
        # Halve what lies below ABSORBING. A floor would lose the order within a masked row, and -inf.
        halved = draft.broadcast("Add", draft.broadcast("Mul", bias, scalar(block, 0.5)), scalar(block, ABSORBING / 2))
        bias = draft.broadcast("Max", bias, halved)
    has_batch = draft.dims(bias)[0] != 1 or not target.bias_without_batch
    has_heads = has_batch and draft.site.opset not in target.bias_without_heads
    return spread(draft, block, bias, block.group, has_batch, has_heads)


def spread(
    draft: Draft, block: Block, bias: Operand, group: int, full_batch: bool = False, full_heads: bool = False
) -> Operand:
    """`bias` as the kernels want it: with all queries and keys, and each `group` of heads among the queries."""
    batch, heads, queries, keys = broadcast_layout(draft.dims(bias), block.score_dims)
    split = divided(heads, group)
    assert split is not None
    leading = [
        axis if is_full or not is_repeated(axis) else ()
        for axis, is_full in ((batch, full_batch), (split[0], full_heads))
    ]
    return draft.arranged(bias, (*leading, split[1] + queries, keys))


def lifted(draft: Draft, block: Block, masks: Masks) -> Operand | None:
    """The bias for the standard operator, which gives zeros for a row that is nowhere above the lowest number.

    Such a row is moved up. One of -inf alone turns into NaN, as it does in a Softmax.
    """
    lowest = float(np.finfo(block.dtype.numpy()).min)
    if masks.bias is None or masks.bounds.low > lowest:
        return masks.bias
    peak = draft.reduce_max(masks.bias)
    shift = draft.broadcast("Mul", peak, scalar(block, 0.5))  # the row must go on absorbing its scores
    is_above = draft.broadcast("Greater", peak, scalar(block, lowest))
    return draft.broadcast("Sub", masks.bias, draft.broadcast("Where", is_above, scalar(block, 0), shift))

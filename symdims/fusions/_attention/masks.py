"""Gather everything that happens to the scores into one additive bias."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from symdims._rewriter.plan import Declined, Operand
from symdims._rewriter.plan_builder import PlanBuilder
from symdims._rewriter.views import View, is_repeated, traced
from symdims.fusions._attention.block import Block, Term
from symdims.fusions._attention.bounds import ABSORBING, ValueRange, bounds, largest_shown, uniform
from symdims.fusions._attention.terms import MODEST, OUTWEIGHING, gain, is_per_key

# Renormalised weights may be subnormal. This factor keeps their products precise, and the division takes it out again.
_ABOVE_SUBNORMAL = 2.0**24


class Scale(NamedTuple):
    """A factor for each row of the query, the key, the value or the output."""

    of: str
    op_type: str  # Mul, Div, or Where, which zeroes the rows in which `factor` is false
    factor: Operand


class Masks(NamedTuple):
    """Each operand has the scores' four axes, or 1 in their place."""

    bias: Operand | None
    bounds: ValueRange
    scales: tuple[Scale, ...] = ()
    sink: Operand | None = None  # the score of one more key, whose value is 0

    def scaled(self, of: str, op_type: str, factor: Operand) -> Masks:
        return self._replace(scales=(*self.scales, Scale(of, op_type, factor)))


def gather_masks(builder: PlanBuilder, block: Block) -> Masks:
    masks, terms = Masks(None, ValueRange(0, 0)), block.terms
    _require_harmless_order(builder, terms)
    first_fill = next((position for position, term in enumerate(terms) if term.op_type == "Where"), None)
    for position, term in enumerate(terms):
        if position == first_fill:
            masks = _without_masked_scores(builder, block, masks, terms[position:])
        masks = _GATHER[term.op_type](builder, block, masks, term)
    for term in block.late_terms:
        if block.is_renormalised:
            factor = _chosen(builder, block, term, scalar(block, 0), scalar(block, _ABOVE_SUBNORMAL))
            masks = masks.scaled("value", "Mul", factor)
        elif term.op_type == "Mul":
            masks = masks.scaled("value", "Mul", _aligned(builder, block, term))
        else:
            is_open = builder.broadcast("Greater", builder.reduce_max(_kept(builder, block, [term])), scalar(block, 0))
            masks = masks.scaled("output", "Where", is_open)
    return masks


def _require_harmless_order(builder: PlanBuilder, terms: Sequence[Term]) -> None:
    """The kernels add one bias to the scaled scores, which is not the order in which the model rounds.

    That shows in a row that is masked completely, by whole units at -1e9. It does not where each element of a mask is
    modest or absorbs the score, nor where only one mask has any other element than 0 and those.
    """
    sizes: list[float] = []
    for term in terms:
        if term.op_type in ("Add", "Sub"):
            is_half = builder.context[term.value].dtype == ir.DataType.FLOAT16  # too small to round a float32 by much
            sizes.append(1 if is_half else largest_shown(builder.context, term.value))
        is_rounded = term.multiplier is not None and math.frexp(term.multiplier)[0] != 0.5
        if (is_rounded or sum(map(bool, sizes)) > 1) and max(sizes, default=0) > MODEST:
            raise Declined("one bias for the masks would round a completely masked row differently")


def _added(builder: PlanBuilder, block: Block, masks: Masks, term: Term) -> Masks:
    addend, own = _aligned(builder, block, term), bounds(builder.context, term.value)
    if masks.bias is None and term.op_type == "Add":
        return masks._replace(bias=addend, bounds=own)
    bias = builder.broadcast(term.op_type, _or_zero(block, masks), addend)
    return masks._replace(bias=bias, bounds=masks.bounds.combined(term.op_type, own, block.dtype))


def _scaled(builder: PlanBuilder, block: Block, masks: Masks, term: Term) -> Masks:
    """The block's scale has the constants already, but only for the product."""
    if (times := term.multiplier) is None:
        factor = _aligned(builder, block, term)
        is_per_query = builder.dims(factor)[-1] == 1
        if masks.bias is not None or not (
            is_per_query or (term.op_type == "Mul" and is_per_key(builder.context, block, term))
        ):
            raise Declined("the scores are multiplied by a tensor")
        return masks.scaled("query" if is_per_query else "key", term.op_type, factor)
    if masks.bias is None:
        return masks
    bias = builder.broadcast("Mul", masks.bias, scalar(block, times))
    return masks._replace(bias=bias, bounds=masks.bounds.combined("Mul", ValueRange(times, times), block.dtype))


def _floored(builder: PlanBuilder, block: Block, masks: Masks, term: Term) -> Masks:
    """`Max(scores, lowest)`, which keeps a sum of masks from overflowing, only ever changes the bias."""
    floor = uniform(builder.context, term.value)
    if floor is None or floor > ABSORBING:
        raise Declined("the scores are capped or clipped")
    if masks.bias is None or (masks.bounds.is_finite and masks.bounds.low >= floor):
        return masks
    return masks._replace(bias=builder.broadcast("Max", masks.bias, scalar(block, floor)))


def _filled(builder: PlanBuilder, block: Block, masks: Masks, term: Term) -> Masks:
    assert term.number is not None
    bias = _chosen(builder, block, term, scalar(block, term.number), _or_zero(block, masks))
    return masks._replace(bias=bias, bounds=masks.bounds.union(ValueRange(term.number, term.number)))


def _with_sink(builder: PlanBuilder, block: Block, masks: Masks, term: Term) -> Masks:
    return masks._replace(sink=_aligned(builder, block, term))


_GATHER = {
    "Add": _added,
    "Sub": _added,
    "Mul": _scaled,
    "Div": _scaled,
    "Max": _floored,
    "Where": _filled,
    "Concat": _with_sink,
}


def _without_masked_scores(builder: PlanBuilder, block: Block, masks: Masks, terms: Sequence[Term]) -> Masks:
    """A Where replaces a score, while a bias is added to it. The two agree if the fill absorbs it, or if it is 0.

    `terms` start at the first Where. If the fills are low, only a fully masked row would show its scores, so its query
    is zeroed. Other fills need their keys zeroed.
    """
    fills = {
        term: term.number * min(1, gain(terms[position:]))
        for position, term in enumerate(terms)
        if term.op_type == "Where" and term.number is not None
    }
    showing = [term for term, fill in fills.items() if fill > ABSORBING]
    if not showing:
        return masks
    only_fills = all(term.multiplier or term.op_type == "Where" for term in terms)
    if max(fills.values()) <= OUTWEIGHING and only_fills and max(map(abs, masks.bounds)) <= MODEST:
        return masks.scaled("query", "Mul", builder.reduce_max(_kept(builder, block, list(fills))))
    if all(is_per_key(builder.context, block, term) for term in showing):
        return masks.scaled("key", "Mul", _kept(builder, block, showing))
    raise Declined("masked scores are filled with a number that is not low enough to hide them")


def _kept(builder: PlanBuilder, block: Block, wheres: Sequence[Term]) -> Operand:
    """1 where none of them fills anything in, and 0 elsewhere."""
    is_kept: Operand = scalar(block, 1)
    for where in wheres:
        is_kept = _chosen(builder, block, where, scalar(block, 0), is_kept)
    return is_kept


def _chosen(builder: PlanBuilder, block: Block, where: Term, masked: Operand, kept: Operand) -> Operand:
    choices = (masked, kept) if where.fills_if else (kept, masked)
    return builder.broadcast("Where", _aligned(builder, block, where), *choices)


def _or_zero(block: Block, masks: Masks) -> Operand:
    return scalar(block, 0) if masks.bias is None else masks.bias


def scalar(block: Block, number: float) -> NDArray[Any]:
    return np.array(number, block.dtype.numpy())


def _aligned(builder: PlanBuilder, block: Block, term: Term) -> Operand:
    """The term's value with four axes, in the block's type unless it is a condition."""
    context = builder.context
    source: Operand = term.value
    if context.unproved_broadcast(own := builder.dims(source), term.place.dims):
        source = builder.expand(source, term.full_dims(own))
    axes = term.axes(builder.dims(source), block.heads)
    if isinstance(source, ir.Value):
        source, axes = max(traced(context, View(source, axes)), key=lambda view: sum(map(is_repeated, view.axes)))
    aligned = builder.arranged(source, tuple(() if is_repeated(axis) else axis for axis in axes))
    dtype = ir.DataType.BOOL if term.op_type == "Where" else block.dtype
    return aligned if context[term.value].dtype == dtype else builder.broadcast("Cast", aligned, to=dtype.value)

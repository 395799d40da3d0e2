"""Bring the spellings of a mask to one form, `Where(condition, scores, fill)`, with the most convenient fill."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import onnx_ir as ir

from symdims._rewriter.context import RewriteContext
from symdims._rewriter.plan import Declined
from symdims._rewriter.views import is_repeated
from symdims.fusions._attention.block import Block, Term
from symdims.fusions._attention.bounds import ABSORBING, bounds, uniform
from symdims.fusions._attention.switches import as_switch

OUTWEIGHING = -6e4  # next to any unmasked score, this gets no weight
MODEST = 1e3  # a bias that leaves the above true
_HIDING = -1e4  # the weakest fill that is taken for a mask


def normalised(context: RewriteContext, block: Block) -> Block:
    """In the result, a late Where zeroes only the rows that it masks completely, and a late Mul is one for each key."""
    terms: list[Term] = []
    for term in block.terms:
        if terms and (fill := _multiplied_out(context, terms, term)):
            terms[-1] = fill
        elif not _is_idle(context, term):
            terms.append((_as_fill(context, term) if term.op_type == "Where" else None) or term)
    late = [term for term in block.late_terms if not _is_idle(context, term)]
    if block.is_renormalised:
        mask = _renormalised_mask(context, block, terms, late)
        return dataclasses.replace(block, terms=tuple(terms), late_terms=(mask,))
    late = [each for term in late for each in _late(context, block, terms, term)]
    terms = _deepened(context, block, terms, zeroes_rows=any(term.op_type == "Where" for term in late))
    return dataclasses.replace(block, terms=tuple(terms), late_terms=tuple(late))


def is_per_key(context: RewriteContext, block: Block, term: Term) -> bool:
    """Whether all heads and queries get the same."""
    return all(map(is_repeated, term.axes(term.full_dims(context.dims(term.value)), block.heads)[1:3]))


def gain(terms: Sequence[Term]) -> float:
    return math.prod(term.multiplier or 1 for term in terms)


def _final_fill(terms: Sequence[Term]) -> float:
    """What the first term, a Where, fills in, as the Softmax gets it."""
    assert terms[0].number is not None
    steps = list(accumulate((term.multiplier or 1 for term in terms), operator.mul, initial=terms[0].number))
    return -math.inf if min(steps) < float(np.finfo(np.float32).min) else steps[-1]


def _is_idle(context: RewriteContext, term: Term) -> bool:
    if term.op_type == "Where":
        return uniform(context, term.value) == (not term.fills_if)
    return term.op_type in ("Add", "Sub") and bounds(context, term.value) == (0, 0)


def _as_fill(context: RewriteContext, term: Term) -> Term | None:
    """The Where that fills in the term's number wherever the term does anything."""
    neutral = {"Add": 0, "Sub": 0, "Mul": 1, "Where": not term.fills_if}.get(term.op_type)
    if neutral is None or (switch := as_switch(context, term.value)) is None or switch[1:].count(neutral) != 1:
        return None
    fills_if = switch.if_false == neutral
    number = switch.if_true if fills_if else switch.if_false
    fill = {"Where": term.number, "Sub": -number}.get(term.op_type, number)
    return Term("Where", switch.condition, term.place, fill, fills_if)


def _is_same_mask(first: Term, second: Term) -> bool:
    return first._replace(number=None) == second._replace(number=None)


def _is_modest(context: RewriteContext, term: Term) -> bool:
    """Whether the term masks nothing."""
    is_bias = term.op_type in ("Add", "Sub", "Concat") and max(map(abs, bounds(context, term.value))) <= MODEST
    return is_bias or term.multiplier is not None


def _multiplied_out(context: RewriteContext, earlier: list[Term], term: Term) -> Term | None:
    """`scores * keep + (1 - keep) * fill`, of which `term` is the sum."""
    if earlier[-1].op_type != "Mul" or term.op_type not in ("Add", "Sub"):
        return None
    zero, fill = _as_fill(context, earlier[-1]), _as_fill(context, term)
    if zero is None or fill is None or zero.number != 0 or not _is_same_mask(zero, fill):
        return None
    return fill if all(_is_modest(context, each) for each in earlier[:-1]) else None  # 0 times -inf is NaN


def _sole_mask(context: RewriteContext, terms: list[Term]) -> tuple[int, Term] | None:
    """The position of the only term that masks, and that term as a Where."""
    masks = [position for position, term in enumerate(terms) if not _is_modest(context, term)]
    if len(masks) != 1 or terms[masks[0]].op_type == "Mul" or (fill := _as_fill(context, terms[masks[0]])) is None:
        return None
    return masks[0], fill


def _late(context: RewriteContext, block: Block, terms: list[Term], term: Term) -> list[Term]:
    """A mask that is applied again only changes the rows in which it left nothing."""
    zero, sole = _as_fill(context, term), _sole_mask(context, terms)
    if zero is not None and zero.number == 0 and sole is not None and _is_same_mask(zero, sole[1]):
        fill = _final_fill([sole[1], *terms[sole[0] + 1 :]])
        if fill == -math.inf and term.op_type == "Mul":
            return []  # such a row is NaN, and stays so
        if fill <= _HIDING and (term.op_type == "Where" or block.dtype == ir.DataType.FLOAT):
            return [zero]
    if term.op_type == "Mul" and is_per_key(context, block, term):
        return [term]
    raise Declined("the weights are changed after the Softmax")


def _renormalised_mask(context: RewriteContext, block: Block, terms: list[Term], late: list[Term]) -> Term:
    """Return the Where that zeroes some weights before the others are renormalised.

    It cannot mask the scores instead: the other weights underflow where a masked score is far above them, and the row
    is then 0. So it has to go on the values, which takes a mask of whole keys.
    """
    zero = _as_fill(context, late[0]) if len(late) == 1 else None
    is_plain = all(_is_modest(context, term) and term.op_type != "Concat" for term in terms)
    if zero is None or zero.number != 0 or not is_plain:
        raise Declined("the weights are changed after the Softmax")
    if not is_per_key(context, block, zero):
        raise Declined("the weights are renormalised after a mask that differs among queries or heads")
    if block.dtype != ir.DataType.FLOAT:
        raise Declined("the weights are renormalised in float16")
    return zero


def _deepened(context: RewriteContext, block: Block, terms: list[Term], zeroes_rows: bool) -> list[Term]:
    """Where all fills are one low number, any other low number gives the same weights, in a fully masked row too.

    One near ABSORBING needs nothing more: it hides any score, and no kernel overflows on it or takes it for -inf.
    """
    if (sole := _sole_mask(context, terms)) and (sole[1].number or 0) <= ABSORBING:
        terms = [*terms[: sole[0]], sole[1], *terms[sole[0] + 1 :]]
    wheres = [position for position, term in enumerate(terms) if term.op_type == "Where"]
    if len({(terms[position].number, gain(terms[position:])) for position in wheres}) != 1:
        return terms
    fill, times = _final_fill(terms[wheres[0] :]), gain(terms[wheres[0] :])
    if fill > _HIDING or (fill == -math.inf and not zeroes_rows) or not 1e-5 < times < 1e5:
        return terms
    for position, term in enumerate(terms):
        shows = position > wheres[0] and term.multiplier is None and fill > ABSORBING  # in a fully masked row
        if term.op_type != "Where" and (shows or not _is_modest(context, term)):
            return terms
    if fill > OUTWEIGHING and not block.caches and all(is_per_key(context, block, terms[each]) for each in wheres):
        return terms  # to zero those keys is exact, however low the other scores are
    deeper = 2 * ABSORBING / min(1, times) if block.dtype == ir.DataType.FLOAT else min(fill, OUTWEIGHING)
    return [term._replace(number=deeper) if term.op_type == "Where" else term for term in terms]

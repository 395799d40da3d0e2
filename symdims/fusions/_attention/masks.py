"""Bring the spellings of a mask to one form, `Where(condition, scores, fill)`, with the most convenient fill.

Causal masks over left padding give rows in which every key is masked. Each rewrite here and in
`bias` keeps the value of such a row, and most of their conditions are about it.

    If the original ...                          the rewrite ...
    adds the lowest float                        keeps the bias, which the standard Attention gets moved up
    adds it where a condition holds              adds -2e30 there, which needs no such care
    adds -inf                                    gives NaN too
    has a NaN guard                              guards the output, unless the float32 bias is finite
    fills in one number, from -1e4 down          adds -2e30, which absorbs the scores
    fills in several low numbers, or in float16  zeroes the query of that row
    fills in another number, for whole keys      zeroes those keys, and adds the number
    masks the weights again                      zeroes that row of the output
    masks whole keys' weights and renormalises   masks the values, and divides by the sum of the weights
"""

from __future__ import annotations

import math
from itertools import islice

import numpy as np
import onnx_ir as ir

from symdims._graph.walks import given_inputs, reachable
from symdims._ops import MOVES
from symdims._ops.tensor import INTEGER_RANGES, DataType
from symdims._rewriter.context import GraphFacts, input_of, operand, operands, producer
from symdims._rewriter.matching import match_binary, operand_orders
from symdims._rewriter.plan import Declined
from symdims._rewriter.value_ranges import (
    MAX_MASK_ELEMENTS,
    ZERO,
    ZERO_TO_ONE,
    RangeAnalysis,
    ValueRange,
    as_two_valued,
    uniform,
)
from symdims.fusions._attention.block import WEIGHTS_CHANGED, AttentionBlock, ScoreOp, total_multiplier

ABSORBING = -1e30  # Adding a score to this float32 leaves it as it is.
OUTWEIGHED = -6e4  # Beside any unmasked score, this gets no weight.
MODEST = 1e3  # A bias up to this size leaves the above true.
_WEAKEST_FILL = -1e4  # No higher fill is taken for a mask.
_NEAR_LOWEST = -1e38  # It still absorbs when multiplied by the least `1 - x`.
_LOWEST_FLOAT = float(np.finfo(np.float32).min)
_ARITHMETIC = ("Add", "Sum", "Sub", "Mul", "Div")
_SELECTING = (*MOVES, "Concat", "Where", "Max", "Min", "Trilu", "ScatterND")
_MAX_MASK_PARTS = 64


def range_of_mask(context: GraphFacts, mask: ir.Value) -> ValueRange:
    return RangeAnalysis(context, _range_of_gate).range_of(mask)


def _range_of_gate(value: ir.Value) -> ValueRange | None:
    """We take the activations from which a bias is computed to hold no NaN."""
    return ValueRange(-1, 1) if producer(value, "Sigmoid", "Tanh") else None


def may_exceed_float16(context: GraphFacts, mask: ir.Value) -> bool:
    """Return True if a float16 mask is computed from a fill, as the sum of two masks is.

    ONNX Runtime computes that in float32 and hands it on unrounded, so -65504 twice stays finite. A
    Reshape or Expand behind it may round it to -inf.
    """
    if context[mask].dtype is not DataType.FLOAT16:
        return False

    def sources(value: ir.Value) -> list[ir.Value]:
        node = producer(value, *_ARITHMETIC, *_SELECTING)
        inputs = given_inputs(node) if node else []
        return [each for each in inputs if context[each].dtype is DataType.FLOAT16]

    parts = list(islice(reachable([mask], sources), _MAX_MASK_PARTS))
    if not any(_may_round(context, part) for part in parts):
        return False
    for part in parts:
        # What a MatMul computes is a score, which we take to be far smaller than a fill.
        if not sources(part) and not producer(part, "MatMul", "Einsum"):
            if range_of_mask(context, part).magnitude > MODEST:
                return True
    return len(parts) == _MAX_MASK_PARTS


def _may_round(context: GraphFacts, value: ir.Value) -> bool:
    """Return True if arithmetic computes `value`, other than that of `(1 - keep) * fill`."""
    node = producer(value, *_ARITHMETIC)
    if node is None or _is_coarse(context, value):
        return False
    return node.op_type != "Mul" or not any(_is_coarse(context, factor) for factor in operands(node))


def normalise_masks(context: GraphFacts, block: AttentionBlock) -> None:
    """Rewrite the block's masks.

    Afterwards a Where on the weights zeroes only the rows that it masks completely, unless they are
    renormalised. A Mul on the weights has one factor for each key.
    """
    score_ops: list[ScoreOp] = []
    for op in block.score_ops:
        merged = _multiplied_out(context, score_ops, op)
        if merged:
            score_ops[-1] = merged
        elif not _is_idle(context, op):
            if op.is_where:
                op = _as_where(context, op) or op
            score_ops.append(op)
    block.score_ops = score_ops

    weight_ops = [op for op in block.weight_ops if not _is_idle(context, op)]
    if block.is_renormalised:
        block.weight_ops = [_renormalised_mask(context, block, weight_ops)]
        return
    block.weight_ops = []
    for op in weight_ops:
        block.weight_ops += _simplified_weight_op(context, block, op)
    _lower_fills(context, block)


def _is_idle(context: GraphFacts, op: ScoreOp) -> bool:
    if op.is_where:
        return uniform(context, op.value) == (not op.fills_if)
    return op.is_additive and range_of_mask(context, op.value) == ZERO


def _masks_nothing(context: GraphFacts, op: ScoreOp) -> bool:
    if op.is_additive or op.op_type == "Concat":
        return range_of_mask(context, op.value).magnitude <= MODEST
    return op.multiplier is not None


def _as_where(context: GraphFacts, op: ScoreOp) -> ScoreOp | None:
    """If `op` applies one number in some places and nothing in the others, return the Where that fills it in."""
    neutral = {"Add": 0, "Sub": 0, "Mul": 1, "Where": not op.fills_if}.get(op.op_type)
    if neutral is None or may_exceed_float16(context, op.value):
        return None
    mask = as_two_valued(context, op.value)
    if mask is None or (mask.if_false == neutral) == (mask.if_true == neutral):
        return None
    fills_if = mask.if_false == neutral
    fill = mask.if_true if fills_if else mask.if_false
    if op.is_where:
        fill = op.fill
    elif op.op_type == "Sub":
        fill = -fill
    return ScoreOp("Where", mask.condition, op.layout, fill=fill, fills_if=fills_if)


def _multiplied_out(context: GraphFacts, earlier: list[ScoreOp], op: ScoreOp) -> ScoreOp | None:
    """Return the Where for `scores * keep + (1 - keep) * fill`, if `op` is that sum."""
    if not earlier or earlier[-1].op_type != "Mul" or not op.is_additive:
        return None
    where = _as_where(context, op)
    if where is None or _as_where(context, earlier[-1]) != where._replace(fill=0):
        return None
    # An earlier mask may hold -inf, and 0 times that is NaN.
    return where if all(_masks_nothing(context, each) for each in earlier[:-1]) else None


def _only_mask(context: GraphFacts, ops: list[ScoreOp]) -> tuple[int, ScoreOp] | None:
    """If just one of `ops` masks, and it has the form of a Where, return its position and that Where."""
    masks = [op for op in ops if not _masks_nothing(context, op)]
    if len(masks) != 1 or masks[0].op_type == "Mul":
        return None
    where = _as_where(context, masks[0])
    return where and (ops.index(masks[0]), where)


def _fill_at_softmax(fill: float, later: list[ScoreOp]) -> float:
    """Return what the scales among the `later` operators make of a fill."""
    lowest = fill
    for op in later:
        fill *= op.multiplier or 1
        lowest = min(lowest, fill)
    return -math.inf if lowest < _LOWEST_FLOAT else fill


def _simplified_weight_op(context: GraphFacts, block: AttentionBlock, op: ScoreOp) -> list[ScoreOp]:
    """A mask that is applied again after the Softmax changes only the rows in which it left nothing."""
    only_mask = _only_mask(context, block.score_ops)
    if only_mask:
        position, where = only_mask
        zeroing = where._replace(fill=0)
        if _as_where(context, op) == zeroing:
            fill = _fill_at_softmax(where.fill, block.score_ops[position:])
            if fill == -math.inf and not op.is_where:
                return []  # Such a row is NaN, and a Mul leaves it so.
            if fill <= _WEAKEST_FILL and (op.is_where or block.dtype == DataType.FLOAT):
                return [zeroing]
    if not op.is_where and block.is_per_key(context, op):
        return [op]
    raise Declined(WEIGHTS_CHANGED)


def _renormalised_mask(context: GraphFacts, block: AttentionBlock, weight_ops: list[ScoreOp]) -> ScoreOp:
    """Return the Where that zeroes some weights before the others are renormalised, as Flax does.

    It cannot mask the scores instead: the other weights underflow where a masked score is far above
    them, and the row is then 0. So it has to go on the values, which takes a mask of whole keys.
    """
    if len(weight_ops) != 1 or block.has_sink or not all(_masks_nothing(context, op) for op in block.score_ops):
        raise Declined(WEIGHTS_CHANGED)
    zeroing = _as_where(context, weight_ops[0])
    if zeroing is None or zeroing.fill != 0:
        raise Declined(WEIGHTS_CHANGED)
    if not block.is_per_key(context, zeroing):
        raise Declined("the weights are renormalised after a mask that differs among queries or heads")
    if block.dtype != DataType.FLOAT:
        raise Declined("the weights are renormalised in float16")
    return zeroing


def _lower_fills(context: GraphFacts, block: AttentionBlock) -> None:
    """If all fills are one low number, replace it by one near ABSORBING.

    Any other low number gives the same weights, in a fully masked row too. This one needs no further
    care: it hides any score, and no kernel overflows on it or takes it for -inf.
    """
    ops = block.score_ops
    only_mask = _only_mask(context, ops)
    if only_mask:
        position, where = only_mask
        if where.fill <= ABSORBING:  # To add such a number is to fill it in.
            ops[position] = where
    wheres = []
    fills = set()
    for position, op in enumerate(ops):
        if op.is_where:
            wheres.append(position)
            fills.add((op.fill, total_multiplier(ops[position:])))
    if len(fills) != 1:
        return
    fill, multiplier = fills.pop()
    fill = _fill_at_softmax(fill, ops[wheres[0] :])
    if fill > _WEAKEST_FILL or not 1e-5 < multiplier < 1e5:
        return
    if fill == -math.inf and not any(op.is_where for op in block.weight_ops):
        return  # A fully masked row is NaN, and must stay so.
    for position, op in enumerate(ops):
        shows_in_masked_row = position > wheres[0] and not op.multiplier and fill > ABSORBING
        if not op.is_where and (shows_in_masked_row or not _masks_nothing(context, op)):
            return
    if fill > OUTWEIGHED and not block.caches and all(block.is_per_key(context, ops[each]) for each in wheres):
        return  # It is exact to zero those keys instead, however low the other scores are.

    fill = min(fill, OUTWEIGHED)  # No float16 absorbs a score.
    if block.dtype == DataType.FLOAT:
        fill = 2 * ABSORBING / min(1, multiplier)
    for position in wheres:
        ops[position] = ops[position]._replace(fill=fill)


def require_same_rounding(context: GraphFacts, ops: list[ScoreOp]) -> None:
    """The kernels add one bias to the scaled scores, which is not the order in which the model rounds.

    That shows in a fully masked row, by whole units at -1e9. It does not show if each element of a
    mask is modest or absorbs the score, nor if only one mask holds anything but 0 and absorbing numbers.
    """
    sizes: list[float] = []
    for op in ops:
        if op.is_additive and context[op.value].dtype == DataType.FLOAT16:
            sizes.append(1)  # It is too small to round a float32 by much.
        elif op.is_additive:
            sizes.append(_largest_unabsorbing(context, op.value))
        mantissa, _ = math.frexp(op.multiplier or 1)
        is_rounded = mantissa != 0.5 or np.count_nonzero(sizes) > 1  # A power of 2 scales exactly.
        if is_rounded and max(sizes, default=0) > MODEST:
            raise Declined("one bias for the masks would round a completely masked row differently")


def _largest_unabsorbing(context: GraphFacts, mask: ir.Value, depth: int = 16) -> float:
    """Bound the size of those elements of an additive mask that do not absorb a score."""
    whole = range_of_mask(context, mask)
    if whole.high <= ABSORBING:
        return 0
    if whole.low > ABSORBING:
        return whole.magnitude
    array = context.array(mask, MAX_MASK_ELEMENTS)
    if array is not None:
        magnitudes = np.abs(array)
        return float(magnitudes[magnitudes < -ABSORBING].max(initial=0))
    node = producer(mask, *MOVES, "Cast", "Trilu", "Where", "Add", "Concat", "Mul", "ScatterND")
    if node is None or not depth:
        return math.inf

    depth -= 1
    if node.op_type == "Mul":  # This is `(1 - keep) * lowest`, or a mask that is switched off in places.
        for factor, switch in operand_orders(node):
            is_lowest = (uniform(context, factor) or 0) < _NEAR_LOWEST
            if _is_coarse(context, switch) and (is_lowest or range_of_mask(context, switch) == ZERO_TO_ONE):
                return _largest_unabsorbing(context, factor, depth)
        return math.inf
    parts = _parts_of_mask(context, node)
    if len(parts) > 2:
        depth //= 2  # This bounds the work for a wide Concat.
    sizes = [_largest_unabsorbing(context, part, depth) for part in set(parts)]
    return sum(sizes) if node.op_type == "Add" else max(sizes)


def _parts_of_mask(context: GraphFacts, node: ir.Node) -> list[ir.Value]:
    """Return the inputs from which a node's result gets other elements than 0."""
    inputs = operands(node)
    if node.op_type in ("Add", "Concat"):
        return inputs
    if node.op_type == "ScatterND":
        return inputs[::2]  # These are the data and the updates.
    if node.op_type != "Where":
        return inputs[:1]
    # Only the zeros of `x` are left by `x.masked_fill(x != 0, -100)`.
    condition, if_true, if_false = inputs
    if input_of(condition, "Cast") is if_false:
        return [if_true]
    for tested, zero in match_binary(condition, "Equal"):
        if tested is if_true and uniform(context, zero) == 0:
            return [if_false]
    return [if_true, if_false]


def _is_coarse(context: GraphFacts, value: ir.Value) -> bool:
    """Return True if no element is tiny without being 0, as holds for an integer and for `1 - x`."""
    while node := producer(value, *MOVES, "Cast"):
        value = operand(node, 0)
        if context[value].dtype in INTEGER_RANGES:
            return True
    return complemented(context, value) is not None


def complemented(context: GraphFacts, value: ir.Value) -> ir.Value | None:
    """Return `x` if `value` is `1 - x`."""
    for one, x in match_binary(value, "Sub"):
        if uniform(context, one) == 1:
            return x
    return None

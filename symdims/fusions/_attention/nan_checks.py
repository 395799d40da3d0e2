"""Find the blocks in which a Where may hide a NaN that the graph makes of finite inputs."""

from __future__ import annotations

import heapq
from collections import deque
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from symdims._graph.walks import op_name, read_by
from symdims._ops.tensor import INTEGER_RANGES
from symdims._rewriter.context import GraphFacts, operand
from symdims._rewriter.plan import Declined
from symdims._rewriter.signs import Sign, sign_of
from symdims.fusions._attention.block import AttentionBlock

# These give NaN or an infinity for some finite inputs. Exp does so from 89.
_PARTIAL = frozenset(["Acos", "Acosh", "Asin", "Atanh", "Cosh", "Exp", "LpNormalization", "ReduceLogSum", "Sinh"])
_NORMS = ("InstanceNormalization", "LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
_ATTENTION = ("Attention", "com.microsoft.MultiHeadAttention")
_REPLACING = ("Clip", "Max", "Min", "Where")  # They may keep a NaN from the values.
_NEAR = 24  # This many values before the attention's own are searched.
_MAX_ELEMENTS = 2**16


def check_for_nan(context: GraphFacts, block: AttentionBlock) -> None:
    """Decline `block` if fusing it would show or hide a NaN. Its masks must be as the model spells them.

    A Where replaces a NaN score, but a bias is only added to it. A NaN guard can move to the output, so this
    notes in the block whether the guard is needed.
    """
    masks_replace = any(op.op_type in ("Where", "Max") for op in block.score_ops + block.weight_ops)
    if not (masks_replace or block.is_renormalised or block.has_nan_guard):
        return
    may_zero_rows = block.has_nan_guard or (block.weight_ops and not block.is_renormalised)
    if may_zero_rows and _is_near_nan(context, block.value.source):
        raise Declined("the values may be NaN, which the zeroing of a masked row would hide")
    if not _scores_may_be_nan(context, block):
        return
    if masks_replace or block.is_renormalised:
        raise Declined("the scores may be NaN where they are masked, as after a division by a norm without an epsilon")
    block.keeps_nan_guard = True


def _scores_may_be_nan(context: GraphFacts, block: AttentionBlock) -> bool:
    operands = [block.query.source, block.key.source]
    for op in block.score_ops:
        if op.scales_by_tensor:
            if op.op_type == "Div" and _may_be_zero(context, op.value):
                return True
            operands.append(op.value)
    return _may_be_nan(context, operands, block.value.source)


def _is_near_nan(context: GraphFacts, value: ir.Value) -> bool:
    """Return True if one of the last few nodes before `value` can make a NaN of finite numbers."""
    pending: deque[ir.Value | None] = deque([value])
    for _ in range(_NEAR):
        if not pending:
            break
        node = _float_producer(context, pending.popleft())
        if node is not None:
            if _makes_nan(context, node):
                return True
            pending += _sources(node)
    return False


def _float_producer(context: GraphFacts, value: ir.Value | None) -> ir.Node | None:
    if value is None or context[value].dtype in INTEGER_RANGES:
        return None
    return value.producer()


def _may_be_nan(context: GraphFacts, operands: list[ir.Value], values: ir.Value) -> bool:
    """Return True if a node before `operands` can make a NaN of finite numbers, and `values` would not get it too.

    A NaN among the values reaches the output in any case, since a weight of 0 does not hide it. So the walk goes back
    from both, the latest node first, and ends where all that is left also lies before the values.
    """
    positions = context.positions
    heap: list[tuple[list[float], int, ir.Node]] = []
    seen: set[ir.Node] = set()
    before_scores_only: set[ir.Node] = set()

    def reach(value: ir.Value | None, reaches_values: bool) -> None:
        node = _float_producer(context, value)
        if node is None or node not in positions:
            return
        if reaches_values:
            before_scores_only.discard(node)
        elif node not in seen:
            before_scores_only.add(node)
        if node not in seen:
            seen.add(node)
            heapq.heappush(heap, ([-number for number in positions[node]], len(seen), node))

    reach(values, True)
    for value in operands:
        reach(value, False)
    while before_scores_only:
        _, _, node = heapq.heappop(heap)
        is_suspect = node in before_scores_only
        before_scores_only.discard(node)
        if is_suspect and _makes_nan(context, node):
            return True
        if is_suspect or node.op_type not in _REPLACING:
            for source in _sources(node):
                reach(source, not is_suspect)
    return False


def _sources(node: ir.Node) -> Sequence[ir.Value | None]:
    """Return the values from which a NaN can reach the result. The masks of an earlier block are left out."""
    if op_name(node) == "Softmax":
        return []
    if op_name(node) in _ATTENTION:
        return node.inputs[:3]
    return read_by(node)


def _makes_nan(context: GraphFacts, node: ir.Node) -> bool:
    """Return True if `node` can make a NaN of finite numbers, or an infinity, which a MatMul may turn into one."""
    op = op_name(node)
    if op in _PARTIAL or any(_holds_nan(context, value) for value in node.inputs if op not in _ATTENTION):
        return True
    if op in _NORMS:
        return node.attributes.get_float("epsilon", 1e-5) <= 0
    if op in ("Div", "Mod", "Reciprocal"):
        return _may_be_zero(context, operand(node, len(node.inputs) - 1))
    if op == "Log":
        return sign_of(context.inferred, operand(node, 0)) < Sign.POSITIVE
    if op == "Sqrt":
        return sign_of(context.inferred, operand(node, 0)) < Sign.NOT_NEGATIVE
    if op == "Pow":
        exponent = context[operand(node, 1)].fill
        base = sign_of(context.inferred, operand(node, 0))
        if not isinstance(exponent, int | float) or exponent < 0:
            return base < Sign.POSITIVE
        return exponent % 1 != 0 and base < Sign.NOT_NEGATIVE
    return False


def _holds_nan(context: GraphFacts, value: ir.Value | None) -> bool:
    """Return True for a single constant that is not finite, such as the fill of a Pad or a Where."""
    array = None if value is None else context.array(value, 1)
    return array is not None and array.dtype.kind == "f" and not np.isfinite(array).all()


def _may_be_zero(context: GraphFacts, value: ir.Value) -> bool:
    array = context.array(value, _MAX_ELEMENTS)
    if array is not None:
        return not array.all()
    return sign_of(context.inferred, value) < Sign.POSITIVE

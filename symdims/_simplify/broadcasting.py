"""Expand and Tile, and the expansion that an operator's own broadcasting would do anyway."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from symdims._algebra.expr import Dim, Expr
from symdims._ops import BROADCASTING, COMMUTATIVE, MOVES
from symdims._ops.elementwise import NEUTRAL
from symdims._ops.registry import kind
from symdims._ops.tensor import TRACKED_FLOATS
from symdims._rewriter.context import RewriteContext, on, operand, operands, producer
from symdims._rewriter.plan import Plan, ints, new
from symdims._rewriter.plan_builder import EXPAND_OPSET
from symdims._simplify.elementwise import without_neutral
from symdims._simplify.matching import MAX_CHAIN, padded

_MASK_RANK = 2  # a vector is a bias or a gain, which fused operators take
_MAX_MASK = 2**18


@on("Tile")
def drop_tile(context: RewriteContext) -> Plan | None:
    """One that only repeats axes of size 1 is an Expand, which its readers may do without."""
    x, repeats = operands(context.node)
    if context[repeats].fill == 1:
        return context.replace(x)
    dims, counts = context[x].shape, context[repeats].symbolic_ints
    if not dims or not counts or len(dims) != len(counts) or not all(1 in pair for pair in zip(dims, counts)):
        return None
    is_read_broadcast = all(kind(user) in BROADCASTING for user in context.node.outputs[0].consumers())
    if not is_read_broadcast or 0 in counts:
        return None
    return context.replace(new("Expand", x, repeats))


@on("Expand")
def make_target_constant(context: RewriteContext) -> Plan | None:
    """An axis that keeps its size needs no more than a 1."""
    node = context.node
    before, after = context[operand(node, 0)].shape, context[node.outputs[0]].shape
    if before is None or after is None or context[operand(node, 1)].ints is not None:
        return None
    target = [1 if context.table.equal(old, dim) else dim for old, dim in zip(padded(before, len(after)), after)]
    return context.replace_input(1, ints(target)) if all(isinstance(dim, int) for dim in target) else None


@on(*BROADCASTING, "Expand")
def drop_expansion(context: RewriteContext) -> Plan | None:
    """Max, Min and Sum broadcast from opset 8, which is also the first with Expand."""
    node = context.node
    for index in range(1 if node.op_type == "Expand" else len(node.inputs)):
        value = operand(node, index)
        if node.op_type in ("Div", "Mod") and index == 1 and not _is_safe_divisor(context, value):
            continue
        if (expand := producer(value, "Expand")) is not None:
            if _gives_same_shape(context, index, context[operand(expand, 0)].shape):
                return context.replace_input(index, operand(expand, 0))
        elif (
            (tensor := context[value]).extremes is not None
            and tensor.dtype is not None
            and context.opset >= EXPAND_OPSET
        ):
            if isinstance(fill := tensor.fill, int | float) and _gives_same_shape(context, index, ()):
                return context.replace_input(index, np.array(fill, tensor.dtype.numpy()))
    return None


@on("Add", "Sub", "Mul", "And", "Or", "Where")
def drop_idle_mask(context: RewriteContext) -> Plan | None:
    """A mask that hides nothing, where inference cannot tell: it is -0.0, or a large constant."""
    node = context.node
    if node.op_type == "Where":
        flag = _uniform(context, operand(node, 0))
        chosen = operand(node, 1 if flag else 2)
        return context.replace(chosen if flag is not None and context.same_dims(chosen, context.result.shape) else None)
    for index in (1, 0) if node.op_type in COMMUTATIVE else (1,):
        mask, kept = operand(node, index), operand(node, 1 - index)
        is_weight = context.stored(mask) is not None and context[mask].size != 1 and context[mask].rank < _MASK_RANK
        if (
            not is_weight
            and _uniform(context, mask) == NEUTRAL[node.op_type]
            and context.same_dims(kept, context.result.shape)
        ):
            return without_neutral(context, kept)
    return None


def _uniform(context: RewriteContext, value: ir.Value, steps: int = MAX_CHAIN) -> float | None:
    """The number that every element is, the sign of a zero aside."""
    if isinstance(fill := context[value].fill, int | float):
        return fill
    if context[value].elements is None and (array := context.array(value, _MAX_MASK)) is not None:
        is_uniform = array.dtype.kind in "biuf" and array.size and array.flat[0] == array.flat[-1]
        return float(array.flat[0]) if is_uniform and (array == array.flat[0]).all() else None
    if not steps or (node := producer(value, *MOVES, "Cast", "Neg", "Mul")) is None:
        return None
    if node.op_type == "Mul":
        factors = [context[factor].fill for factor in operands(node)]
        return 0 if 0 in factors and all(isinstance(x, float) and math.isfinite(x) for x in factors) else None
    number = _uniform(context, operand(node, 0), steps - 1)
    return number if node.op_type in MOVES or (number == 0 and context[value].dtype in TRACKED_FLOATS) else None


def _is_safe_divisor(context: RewriteContext, value: ir.Value) -> bool:
    """ONNX Runtime refuses an integer divisor of 0 even if the result is empty, unless the divisor is empty too."""
    tensor, fill = context[value], context[value].fill
    if tensor.dtype in TRACKED_FLOATS or (isinstance(fill, int | Expr) and context.table.differ(fill, 0)):
        return True
    return tensor.shape is not None and all(context.table.at_least(dim, 1) for dim in tensor.shape)


def _gives_same_shape(context: RewriteContext, index: int, smaller: Sequence[Dim] | None) -> bool:
    """Whether the node's result keeps its shape if input `index` shrinks to `smaller`."""
    node, result = context.node, context.result.shape
    if smaller is None or result is None:
        return False
    if node.op_type == "Expand":
        others = [context[operand(node, 1)].symbolic_ints]
    else:
        others = [context[operand(node, other)].shape for other in range(len(node.inputs)) if other != index]
    shapes = [smaller, *(shape for shape in others if shape is not None)]
    if max(map(len, shapes)) != len(result):
        return False
    columns = zip(result, *(padded(shape, len(result)) for shape in shapes))
    return all(any(context.table.equal(dim, wanted) for dim in dims) for wanted, *dims in columns)


RULES = [drop_tile, make_target_constant, drop_expansion, drop_idle_mask]

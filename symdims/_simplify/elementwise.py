"""These rules drop element-wise nodes that change nothing, and expansions that broadcasting does anyway."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from symdims._algebra.expr import Dim, Expr
from symdims._graph.walks import is_used
from symdims._ops import BROADCASTING, VARIADIC
from symdims._ops.elementwise import NEUTRAL, is_inactive
from symdims._ops.registry import kind
from symdims._ops.tensor import INTEGER_RANGES, TRACKED_FLOATS, DataType
from symdims._rewriter.context import RewriteContext, input_of, on, operand, operands, producer
from symdims._rewriter.matching import are_positive, attributes_of, operand_orders, padded
from symdims._rewriter.plan import Plan, ints, new
from symdims._rewriter.plan_builder import EXPAND_OPSET
from symdims._rewriter.value_ranges import RangeAnalysis
from symdims._simplify.matching import are_numbers

_MIN_MASK_RANK = 2  # a vector is a bias or a gain, which fused operators take
_MAX_MASK_ELEMENTS = 2**18


@on("Identity", *VARIADIC)
def drop_copy(context: RewriteContext) -> Plan | None:
    """Rewrite `Identity(x) -> x`, and likewise a Sum, Max, Min or Mean of one input."""
    if len(context.node.inputs) != 1:
        return None
    return context.replace(context.node.inputs[0])


@on("Dropout")
def drop_inactive_dropout(context: RewriteContext) -> Plan | None:
    """Rewrite `Dropout(x) -> x` outside training, if nothing reads the mask."""
    if not context.decode(is_inactive) or any(map(is_used, context.node.outputs[1:])):
        return None
    return context.replace(context.node.inputs[0])


@on("Not", "Neg")
def drop_double_negation(context: RewriteContext) -> Plan | None:
    """Rewrite `Not(Not(x)) -> x` and `Neg(Neg(x)) -> x`."""
    return context.replace(input_of(context.node.inputs[0], context.node.op_type))


@on("Abs", "Ceil", "Floor", "Relu", "Round", "Sign")
def drop_repetition(context: RewriteContext) -> Plan | None:
    """Rewrite `Relu(Relu(x)) -> Relu(x)`, and likewise for the other idempotent operators."""
    x = context.node.inputs[0]
    if not producer(x, context.node.op_type):
        return None
    return context.replace(x)


@on(*NEUTRAL)
def drop_neutral_operand(context: RewriteContext) -> Plan | None:
    """Rewrite `Add(x, 0) -> x`, `Mul(x, 1) -> x` and the like, if `x` has the result's shape."""
    for kept, neutral in operand_orders(context.node):
        tensor = context[neutral]
        if tensor.fill != NEUTRAL[context.node.op_type]:
            continue
        # A gain of ones or a bias of zeros stays, because fused operators take it.
        is_weight = neutral.is_initializer() and tensor.dtype in TRACKED_FLOATS and tensor.size != 1
        if not is_weight and context.same_dims(kept, context.result.shape):
            return _keep_operand(context, kept)
    return None


def _keep_operand(context: RewriteContext, kept: ir.Value) -> Plan:
    """Replace the node by its operand `kept`. The only number that `x + 0` changes is -0.0."""
    node = context.node
    return Plan({node.outputs[0]: kept}, may_flip_zero=node.op_type in ("Add", "Sub"))


@on("Where")
def drop_decided_choice(context: RewriteContext) -> Plan | None:
    """Rewrite `Where(true, a, b) -> a`, `Where(false, a, b) -> b` and `Where(c, a, a) -> a`."""
    condition, if_true, if_false = operands(context.node)
    if if_true is if_false:
        return _keep_choice(context, True)
    flag = context[condition].fill
    if not isinstance(flag, int):
        return None
    return _keep_choice(context, flag)


def _keep_choice(context: RewriteContext, flag: float) -> Plan | None:
    """Replace a Where by the operand that `flag` picks, unless the Where broadcasts it."""
    chosen = operand(context.node, 1 if flag else 2)
    if not context.same_dims(chosen, context.result.shape):
        return None
    return context.replace(chosen)


@on("Where")
def swap_instead_of_negating(context: RewriteContext) -> Plan | None:
    """Rewrite `Where(Not(c), a, b) -> Where(c, b, a)`."""
    negated, if_true, if_false = context.node.inputs
    condition = input_of(negated, "Not")
    if condition is None:
        return None
    return context.replace(new("Where", condition, if_false, if_true))


@on("Cast", "CastLike")
def shorten_cast(context: RewriteContext) -> Plan | None:
    """Rewrite `Cast(Cast(x, wider), to) -> Cast(x, to)`, or to `x` if that has the type already.

    A CastLike whose type is known becomes a Cast.
    """
    node = context.node
    source = operand(node, 0)
    target = context.result.dtype
    if target is None:
        return None
    while context[source].dtype != target and _is_numeric(target):
        earlier = input_of(source, "Cast")
        if earlier is None or not _is_lossless(context[earlier].dtype, context[source].dtype):
            break
        source = earlier
    if context[source].dtype == target:
        return context.replace(source)
    if node.op_type == "Cast" and source is node.inputs[0]:
        return None
    attributes = attributes_of(node)
    attributes["to"] = int(target)
    return context.replace(new("Cast", source, **attributes))


def _is_numeric(dtype: DataType | None) -> bool:
    return dtype in INTEGER_RANGES or dtype in TRACKED_FLOATS


def _is_lossless(narrow: DataType | None, wide: DataType | None) -> bool:
    """Return whether a later Cast gives the same from `wide` as it would from `narrow`."""
    if narrow is DataType.BOOL:
        return _is_numeric(wide)
    if narrow in INTEGER_RANGES and wide in INTEGER_RANGES:
        low, high = INTEGER_RANGES[narrow]
        wide_low, wide_high = INTEGER_RANGES[wide]
        return wide_low <= low and high <= wide_high
    # An integer does not widen to a float: it wraps in a later Cast, where a float is undefined.
    return narrow in TRACKED_FLOATS and wide in TRACKED_FLOATS and narrow.bitwidth < wide.bitwidth


@on("Tile")
def drop_tile(context: RewriteContext) -> Plan | None:
    """Rewrite `Tile(x, ones) -> x`, and `Tile(x, r) -> Expand(x, r)` if only axes of size 1 repeat."""
    x, repeats = operands(context.node)
    if context[repeats].fill == 1:
        return context.replace(x)
    dims = context[x].shape
    counts = context[repeats].symbolic_ints
    if not dims or not counts or len(dims) != len(counts) or 0 in counts:
        return None
    for dim, count in zip(dims, counts):
        if dim != 1 and count != 1:
            return None
    # The Expand is only a gain if `drop_expansion` can then remove it.
    for user in context.node.outputs[0].consumers():
        if kind(user) not in BROADCASTING:
            return None
    return context.replace(new("Expand", x, repeats))


@on("Expand")
def make_target_constant(context: RewriteContext) -> Plan | None:
    """Rewrite `Expand(x[n, 1], [n, 8]) -> Expand(x, [1, 8])`: an axis that keeps its size needs only a 1."""
    x, shape = operands(context.node)
    before = context[x].shape
    after = context.result.shape
    if before is None or after is None or context[shape].ints is not None:
        return None
    target = []
    for old, dim in zip(padded(before, len(after)), after):
        target.append(1 if context.table.equal(old, dim) else dim)
    if not are_numbers(target):
        return None
    return context.replace_input(1, ints(target))


@on(*BROADCASTING, "Expand")
def drop_expansion(context: RewriteContext) -> Plan | None:
    """Rewrite `Add(Expand(x, s), y) -> Add(x, y)` and the like, if the result keeps its shape.

    A tensor that is filled with one number likewise becomes a scalar.
    """
    node = context.node
    for index, value in enumerate(operands(node)):
        if index == 1 and node.op_type == "Expand":  # the second input is a shape
            break
        if index == 1 and node.op_type in ("Div", "Mod") and not _is_safe_divisor(context, value):
            continue
        source = input_of(value, "Expand")
        if source is not None:
            if _gives_same_shape(context, index, context[source].shape):
                return context.replace_input(index, source)
            continue
        tensor = context[value]
        # Max, Min and Sum broadcast from opset 8, which is also the first with Expand.
        if tensor.extremes is None or tensor.dtype is None or context.opset < EXPAND_OPSET:
            continue
        if isinstance(tensor.fill, int | float) and _gives_same_shape(context, index, ()):
            return context.replace_input(index, np.array(tensor.fill, tensor.dtype.numpy()))
    return None


def _is_safe_divisor(context: RewriteContext, value: ir.Value) -> bool:
    """Return whether the divisor may shrink without making ONNX Runtime fail.

    It refuses an integer divisor of 0 even if the result is empty, unless the divisor is empty too.
    """
    tensor = context[value]
    if tensor.dtype in TRACKED_FLOATS:
        return True
    if isinstance(tensor.fill, int | Expr) and context.table.differ(tensor.fill, 0):
        return True
    return tensor.shape is not None and are_positive(context, tensor.shape)


def _gives_same_shape(context: RewriteContext, index: int, smaller: Sequence[Dim] | None) -> bool:
    """Return whether the node's result keeps its shape if input `index` shrinks to `smaller`."""
    node = context.node
    result = context.result.shape
    if smaller is None or result is None:
        return False
    if node.op_type == "Expand":
        others = [context[operand(node, 1)].symbolic_ints]
    else:
        others = [context[value].shape for value in operands(node)]
        del others[index]
    shapes = [shape for shape in (smaller, *others) if shape is not None]
    if max(map(len, shapes)) != len(result):
        return False
    aligned = [padded(shape, len(result)) for shape in shapes]
    for axis, wanted in enumerate(result):
        sizes = [shape[axis] for shape in aligned]
        if not any(context.table.equal(size, wanted) for size in sizes):
            return False
    return True


@on("Add", "Sub", "Mul", "And", "Or", "Where")
def drop_idle_mask(context: RewriteContext) -> Plan | None:
    """Rewrite `Add(x, mask) -> x` or `Where(mask, x, y) -> x` if the mask hides nothing.

    Inference cannot tell so where the mask is -0.0, or a large constant.
    """
    ranges = RangeAnalysis(context, max_elements=_MAX_MASK_ELEMENTS)
    node = context.node
    if node.op_type == "Where":
        flag = ranges.range_of(operand(node, 0)).number
        if flag is None:
            return None
        return _keep_choice(context, flag)
    for kept, mask in operand_orders(node):
        if context.stored(mask) is not None and context[mask].rank < _MIN_MASK_RANK and context[mask].size != 1:
            continue
        if context.same_dims(kept, context.result.shape) and ranges.range_of(mask).number == NEUTRAL[node.op_type]:
            return _keep_operand(context, kept)
    return None


BROADCASTING_RULES = [drop_tile, make_target_constant, drop_expansion, drop_idle_mask]
RULES = [
    drop_copy,
    drop_inactive_dropout,
    drop_double_negation,
    drop_repetition,
    drop_neutral_operand,
    drop_decided_choice,
    swap_instead_of_negating,
]

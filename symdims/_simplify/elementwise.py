"""Element-wise operators that change nothing, and chains of casts."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from symdims._graph.walks import is_used
from symdims._ops import COMMUTATIVE, VARIADIC
from symdims._ops.elementwise import NEUTRAL, is_inactive
from symdims._ops.tensor import INTEGER_RANGES, TRACKED_FLOATS, DataType
from symdims._rewriter.context import RewriteContext, on, operand, producer
from symdims._rewriter.plan import Plan, new


@on("Identity", *VARIADIC)
def drop_copy(context: RewriteContext) -> Plan | None:
    return context.replace(context.node.inputs[0] if len(context.node.inputs) == 1 else None)


@on("Dropout")
def drop_inactive_dropout(context: RewriteContext) -> Plan | None:
    is_copy = context.decode(is_inactive) and not any(map(is_used, context.node.outputs[1:]))
    return context.replace(context.node.inputs[0]) if is_copy else None


@on("Not", "Neg")
def drop_double_negation(context: RewriteContext) -> Plan | None:
    inner = producer(context.node.inputs[0], context.node.op_type)
    return context.replace(None if inner is None else inner.inputs[0])


@on("Abs", "Ceil", "Floor", "Relu", "Round", "Sign")
def drop_repetition(context: RewriteContext) -> Plan | None:
    x = context.node.inputs[0]
    return context.replace(x if producer(x, context.node.op_type) else None)


@on(*NEUTRAL)
def drop_neutral_operand(context: RewriteContext) -> Plan | None:
    node = context.node
    for index in (1, 0) if node.op_type in COMMUTATIVE else (1,):
        neutral, kept = operand(node, index), operand(node, 1 - index)
        if context[neutral].fill == NEUTRAL[node.op_type] and not _is_weight(context, neutral):
            if context.same_dims(kept, node.outputs[0]):
                return without_neutral(context, kept)
    return None


def without_neutral(context: RewriteContext, kept: ir.Value) -> Plan:
    """Replace the node by its operand `kept`. The only number that `x + 0` changes is -0.0."""
    return Plan({context.node.outputs[0]: kept}, may_flip_zero=context.node.op_type in ("Add", "Sub"))


def _is_weight(context: RewriteContext, value: ir.Value) -> bool:
    """A gain of ones or a bias of zeros stays, because fused operators take it."""
    return value.is_initializer() and context[value].dtype in TRACKED_FLOATS and context[value].size != 1


@on("Where")
def drop_decided_choice(context: RewriteContext) -> Plan | None:
    node = context.node
    flag = 1 if node.inputs[1] is node.inputs[2] else context[operand(node, 0)].fill
    if not isinstance(flag, int):
        return None
    chosen = operand(node, 1 if flag else 2)
    return context.replace(chosen if context.same_dims(chosen, node.outputs[0]) else None)


@on("Where")
def swap_instead_of_negating(context: RewriteContext) -> Plan | None:
    condition, if_true, if_false = context.node.inputs
    negation = producer(condition, "Not")
    return context.replace(None if negation is None else new("Where", negation.inputs[0], if_false, if_true))


@on("Cast", "CastLike")
def shorten_cast(context: RewriteContext) -> Plan | None:
    node = context.node
    source, target = operand(node, 0), context[node.outputs[0]].dtype
    if target is None:
        return None
    while context[source].dtype != target and (inner := producer(source, "Cast")) is not None:
        if not _is_number(target) or not _widens(context[operand(inner, 0)].dtype, context[source].dtype):
            break
        source = operand(inner, 0)
    if context[source].dtype == target:
        return context.replace(source)
    if node.op_type == "Cast" and source is node.inputs[0]:
        return None
    attributes: dict[str, Any] = {name: attribute.value for name, attribute in node.attributes.items()}
    attributes["to"] = int(target)
    return context.replace(new("Cast", source, **attributes))


def _is_number(dtype: DataType | None) -> bool:
    return dtype in INTEGER_RANGES or dtype in TRACKED_FLOATS


def _widens(narrow: DataType | None, wide: DataType | None) -> bool:
    """Integers do not widen to floats here: an integer wraps in a later cast where a float is undefined."""
    if narrow is DataType.BOOL:
        return _is_number(wide)
    if narrow in INTEGER_RANGES and wide in INTEGER_RANGES:
        (low, high), (wide_low, wide_high) = INTEGER_RANGES[narrow], INTEGER_RANGES[wide]
        return wide_low <= low and high <= wide_high
    return narrow in TRACKED_FLOATS and wide in TRACKED_FLOATS and narrow.bitwidth < wide.bitwidth


RULES = [
    drop_copy,
    drop_inactive_dropout,
    drop_double_negation,
    drop_repetition,
    drop_neutral_operand,
    drop_decided_choice,
    swap_instead_of_negating,
]

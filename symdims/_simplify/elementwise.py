"""Element-wise operators that change nothing, and chains of casts."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from symdims._graphs import is_used
from symdims._inference.ops import COMMUTATIVE, VARIADIC
from symdims._inference.ops.elementwise import NEUTRAL, is_inactive
from symdims._inference.tensor import INTEGER_RANGES, TRACKED_FLOATS, DataType
from symdims._rewriting.plan import Plan, new
from symdims._rewriting.site import Site, on, operand, producer


@on("Identity", *VARIADIC)
def drop_copy(site: Site) -> Plan | None:
    return site.replace(site.node.inputs[0] if len(site.node.inputs) == 1 else None)


@on("Dropout")
def drop_inactive_dropout(site: Site) -> Plan | None:
    is_copy = site.decode(is_inactive) and not any(map(is_used, site.node.outputs[1:]))
    return site.replace(site.node.inputs[0]) if is_copy else None


@on("Not", "Neg")
def drop_double_negation(site: Site) -> Plan | None:
    inner = producer(site.node.inputs[0], site.node.op_type)
    return site.replace(None if inner is None else inner.inputs[0])


@on("Abs", "Ceil", "Floor", "Relu", "Round", "Sign")
def drop_repetition(site: Site) -> Plan | None:
    x = site.node.inputs[0]
    return site.replace(x if producer(x, site.node.op_type) else None)


@on(*NEUTRAL)
def drop_neutral_operand(site: Site) -> Plan | None:
    node = site.node
    for index in (1, 0) if node.op_type in COMMUTATIVE else (1,):
        neutral, kept = operand(node, index), operand(node, 1 - index)
        if site[neutral].fill == NEUTRAL[node.op_type] and not _is_weight(site, neutral):
            if site.same_dims(kept, node.outputs[0]):
                return without_neutral(site, kept)
    return None


def without_neutral(site: Site, kept: ir.Value) -> Plan:
    """Replace the node by its operand `kept`. The only number that `x + 0` changes is -0.0."""
    return Plan({site.node.outputs[0]: kept}, may_flip_zero=site.node.op_type in ("Add", "Sub"))


def _is_weight(site: Site, value: ir.Value) -> bool:
    """A gain of ones or a bias of zeros stays, because fused operators take it."""
    return value.is_initializer() and site[value].dtype in TRACKED_FLOATS and site[value].size != 1


@on("Where")
def drop_decided_choice(site: Site) -> Plan | None:
    node = site.node
    flag = 1 if node.inputs[1] is node.inputs[2] else site[operand(node, 0)].fill
    if not isinstance(flag, int):
        return None
    chosen = operand(node, 1 if flag else 2)
    return site.replace(chosen if site.same_dims(chosen, node.outputs[0]) else None)


@on("Where")
def swap_instead_of_negating(site: Site) -> Plan | None:
    condition, if_true, if_false = site.node.inputs
    negation = producer(condition, "Not")
    return site.replace(None if negation is None else new("Where", negation.inputs[0], if_false, if_true))


@on("Cast", "CastLike")
def shorten_cast(site: Site) -> Plan | None:
    node = site.node
    source, target = operand(node, 0), site[node.outputs[0]].dtype
    if target is None:
        return None
    while site[source].dtype != target and (inner := producer(source, "Cast")) is not None:
        if not _is_number(target) or not _widens(site[operand(inner, 0)].dtype, site[source].dtype):
            break
        source = operand(inner, 0)
    if site[source].dtype == target:
        return site.replace(source)
    if node.op_type == "Cast" and source is node.inputs[0]:
        return None
    attributes: dict[str, Any] = {name: attribute.value for name, attribute in node.attributes.items()}
    attributes["to"] = int(target)
    return site.replace(new("Cast", source, **attributes))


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

"""Element-wise operators that change nothing, and chains of casts."""

from __future__ import annotations

from typing import Any

import onnx_ir as ir

from symdims._inference.tensor import INTEGER_RANGES, TRACKED_FLOATS, DataType
from symdims._rewriting.editor import is_used
from symdims._rewriting.site import Site, operand, optional_operand, producer
from symdims._simplify.registry import rewrite

_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1, "Pow": 1, "And": 1, "Or": 0, "Xor": 0}
_ONE_SIDED = ("Sub", "Div", "Pow")


@rewrite("Identity", "Sum", "Mean", "Min", "Max")
def drop_copy(site: Site) -> ir.Value | None:
    return site.node.inputs[0] if len(site.node.inputs) == 1 else None


@rewrite("Dropout")
def drop_inactive_dropout(site: Site) -> ir.Value | None:
    training = optional_operand(site.node, 2)
    if any(map(is_used, site.node.outputs[1:])) or (training is not None and site[training].fill != 0):
        return None
    return site.node.inputs[0]


@rewrite("Not", "Neg")
def drop_double_negation(site: Site) -> ir.Value | None:
    inner = producer(site.node.inputs[0], site.node.op_type)
    return None if inner is None else inner.inputs[0]


@rewrite(*_NEUTRAL)
def drop_neutral_operand(site: Site) -> ir.Value | None:
    node = site.node
    for index in (1,) if node.op_type in _ONE_SIDED else (1, 0):
        neutral, kept = operand(node, index), operand(node, 1 - index)
        if site[neutral].fill == _NEUTRAL[node.op_type] and not _is_weight(site, neutral):
            if site.same_dims(site[kept].shape, site[node.outputs[0]].shape):
                return kept
    return None


def _is_weight(site: Site, value: ir.Value) -> bool:
    """A gain of ones or a bias of zeros stays, because fused operators take it."""
    return value.is_initializer() and site[value].dtype in TRACKED_FLOATS and site[value].size != 1


@rewrite("Where")
def drop_decided_choice(site: Site) -> ir.Value | None:
    node = site.node
    flag = 1 if node.inputs[1] is node.inputs[2] else site[operand(node, 0)].fill
    if not isinstance(flag, int):
        return None
    chosen = operand(node, 1 if flag else 2)
    return chosen if site.same_dims(site[chosen].shape, site[node.outputs[0]].shape) else None


@rewrite("Where")
def swap_instead_of_negating(site: Site) -> ir.Value | None:
    condition, if_true, if_false = site.node.inputs
    negation = producer(condition, "Not")
    return None if negation is None else site.add("Where", negation.inputs[0], if_false, if_true)


@rewrite("Cast", "CastLike")
def shorten_cast(site: Site) -> ir.Value | None:
    node = site.node
    source, target = operand(node, 0), site[node.outputs[0]].dtype
    if target is None:
        return None
    while site[source].dtype != target and (inner := producer(source, "Cast")) is not None:
        if not _is_number(target) or not _widens(site[operand(inner, 0)].dtype, site[source].dtype):
            break
        source = operand(inner, 0)
    if site[source].dtype == target:
        return source
    if node.op_type == "Cast" and source is node.inputs[0]:
        return None
    attributes: dict[str, Any] = {name: attribute.value for name, attribute in node.attributes.items()}
    attributes["to"] = int(target)
    return site.add("Cast", source, **attributes)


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

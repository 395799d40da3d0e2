"""Long spellings of how indices and lengths are computed."""

from __future__ import annotations

from itertools import permutations

import onnx_ir as ir

from symdims._ops.tensor import DataType
from symdims._rewriter.context import RewriteContext, on, operand, operands, producer
from symdims._rewriter.plan import Plan, ints, new


@on("NonZero")
def count_instead_of_searching(context: RewriteContext) -> Plan | None:
    """The places of a vector of ones are an old spelling of `arange`."""
    x = operand(context.node, 0)
    fill = context[x].fill
    if len(context[x].shape or ()) != 1 or not isinstance(fill, int | float) or fill == 0:
        return None
    return context.replace(new("Unsqueeze", new("Range", ints(0), new("Size", x), ints(1)), axes=[0]))


@on("Add")
def choose_instead_of_blending(context: RewriteContext) -> Plan | None:
    """tf2onnx writes a choice as `flag * a + (not flag) * b`. Integers have no NaN that a 0 would fail to hide."""
    if context.result.dtype not in (DataType.INT32, DataType.INT64):
        return None
    for first, second in permutations(operands(context.node)):
        for flag, if_true in _flagged(context, first):
            for other, if_false in _flagged(context, second):
                if (negation := producer(other, "Not")) and negation.inputs[0] is flag:
                    return context.replace(new("Where", flag, if_true, if_false))
    return None


def _flagged(context: RewriteContext, value: ir.Value) -> list[tuple[ir.Value, ir.Value]]:
    """The ways to read `value` as a boolean times a number."""
    pairs = permutations(operands(mul)) if (mul := producer(value, "Mul")) else ()
    casts = [(operand(cast, 0), number) for factor, number in pairs if (cast := producer(factor, "Cast"))]
    return [(flag, number) for flag, number in casts if context[flag].dtype is DataType.BOOL]


@on("Where")
def floor_by_remainder(context: RewriteContext) -> Plan | None:
    """TorchScript corrects `q = x / d` to `q - 1` where `x < 0` and `x % d != 0`. That is `(x - x % d) / d`."""
    condition, lowered, quotient = operands(context.node)
    both, sub, div = producer(condition, "And"), producer(lowered, "Sub"), producer(quotient, "Div")
    if (
        not (both and sub and div)
        or context.result.dtype is not DataType.INT64
        or not _takes(context, sub, quotient, 1)
    ):
        return None
    x, divisor = operands(div)
    if (
        not isinstance(number := context[divisor].fill, int)
        or number < 1
        or not context.same_dims(x, context.result.shape)
    ):
        return None
    for negative, inexact in permutations(operands(both)):
        equal = (negation := producer(inexact, "Not")) and producer(negation.inputs[0], "Equal")
        mod = equal and producer(equal.inputs[0], "Mod")
        if mod and not mod.attributes.get_int("fmod") and _takes(context, mod, x, number):
            if _takes(context, equal, mod.outputs[0], 0) and _takes(context, producer(negative, "Less"), x, 0):
                return context.replace(new("Div", new("Sub", x, mod.outputs[0]), divisor))
    return None


def _takes(context: RewriteContext, node: ir.Node | None, value: ir.Value, number: int) -> bool:
    return node is not None and node.inputs[0] is value and context[operand(node, 1)].fill == number


RULES = [count_instead_of_searching, choose_instead_of_blending, floor_by_remainder]

"""These rules replace the roundabout ways in which exporters write simple operations."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from symdims._ops.tensor import DataType
from symdims._ort.targets import KERNEL_FLOATS
from symdims._rewriter.context import RewriteContext, input_of, on, operand, operands, producer
from symdims._rewriter.matching import known_rank, match_binary, operand_orders
from symdims._rewriter.plan import Plan, ints, new

_INDEX_TYPES = (DataType.INT32, DataType.INT64)


@on("Less", "Greater")
def compare_without_cast(context: RewriteContext) -> Plan | None:
    """Rewrite `Less(Cast(i, float), 0.0) -> Less(i, 0)`, as tf2onnx tests the sign of an integer."""
    cast, zero = operands(context.node)
    x = input_of(cast, "Cast")
    if not x or context[zero].dtype is not DataType.FLOAT:
        return None
    dtype = context[x].dtype
    array = context.array(zero, 1)
    if dtype not in _INDEX_TYPES or array is None or array.any():
        return None
    return context.replace(new(context.node.op_type, x, array.astype(dtype.numpy())))


@on("Erfc")
def expand_erfc(context: RewriteContext) -> Plan | None:
    """Rewrite `Erfc(x) -> Sub(1, Erf(x))`. ONNX has no Erfc, but tf2onnx writes one for Keras's Gelu."""
    node = context.node
    if len(node.inputs) != 1 or len(node.outputs) != 1:
        return None
    x = operand(node, 0)
    dtype = context[x].dtype
    if dtype not in KERNEL_FLOATS:
        return None
    result = new("Sub", np.ones((), dtype.numpy()), new("Erf", x))
    # The original does not run, so it has no last bit to keep.
    return Plan({node.outputs[0]: result}, is_verbatim=True)


@on("Range")
def count_between_scalars(context: RewriteContext) -> Plan | None:
    """Rewrite `Range([a], b, c) -> Range(Squeeze([a]), b, c)`, for each of the three inputs.

    ONNX Runtime's kernel takes such vectors, but the Slice that it makes of a Gather then fails.
    """
    for index, value in enumerate(operands(context.node)):
        if context[value].shape == (1,):
            return context.replace_input(index, new("Squeeze", value, axes=[0]))
    return None


@on("NonZero")
def count_instead_of_searching(context: RewriteContext) -> Plan | None:
    """Rewrite `NonZero(ones[n]) -> Unsqueeze(Range(0, n, 1))`, as old exporters write `arange`."""
    x = operand(context.node, 0)
    fill = context[x].fill
    if known_rank(context[x]) != 1 or not isinstance(fill, int | float) or fill == 0:
        return None
    positions = new("Range", ints(0), new("Size", x), ints(1))
    return context.replace(new("Unsqueeze", positions, axes=[0]))


@on("Add", after=["Mul"])
def choose_instead_of_blending(context: RewriteContext) -> Plan | None:
    """Rewrite `Cast(c) * a + Cast(Not(c)) * b -> Where(c, a, b)`, as tf2onnx writes a choice."""
    # A float may be NaN, which a factor of 0 fails to hide.
    if context.result.dtype not in _INDEX_TYPES:
        return None
    for first, second in operand_orders(context.node):
        for flag, if_true in _flag_times_number(context, first):
            for negated, if_false in _flag_times_number(context, second):
                if input_of(negated, "Not") is flag:
                    return context.replace(new("Where", flag, if_true, if_false))
    return None


def _flag_times_number(context: RewriteContext, value: ir.Value) -> Iterator[tuple[ir.Value, ir.Value]]:
    """Yield each way to read `value` as `Cast(flag) * number`, with a boolean flag."""
    for factor, number in match_binary(value, "Mul"):
        flag = input_of(factor, "Cast")
        if flag and context[flag].dtype is DataType.BOOL:
            yield flag, number


@on("Where")
def floor_by_remainder(context: RewriteContext) -> Plan | None:
    """Rewrite `Where(x < 0 and x % d != 0, x / d - 1, x / d) -> (x - x % d) / d`.

    This is how TorchScript writes a floor division.
    """

    def first_operand(value: ir.Value | None, op: str, second: int) -> ir.Value | None:
        """Return `a` if `value` is `op(a, second)`."""
        node = producer(value, op)
        if node and context[operand(node, 1)].fill == second:
            return node.inputs[0]
        return None

    condition, lowered, quotient = operands(context.node)
    both = producer(condition, "And")
    div = producer(quotient, "Div")
    if not both or not div or context.result.dtype is not DataType.INT64:
        return None
    x, divisor = operands(div)
    number = context[divisor].fill
    if not isinstance(number, int) or number < 1 or not context.same_dims(x, context.result.shape):
        return None
    if first_operand(lowered, "Sub", 1) is not quotient:
        return None
    for is_negative, is_inexact in operand_orders(both):
        remainder = first_operand(input_of(is_inexact, "Not"), "Equal", 0)
        mod = producer(remainder, "Mod")
        if not mod or mod.attributes.get_int("fmod"):
            continue
        if first_operand(remainder, "Mod", number) is x and first_operand(is_negative, "Less", 0) is x:
            return context.replace(new("Div", new("Sub", x, remainder), divisor))
    return None


RULES = [compare_without_cast, expand_erfc, count_between_scalars]
INDEX_RULES = [count_instead_of_searching, choose_instead_of_blending, floor_by_remainder]

"""Long spellings of how indices and lengths are computed."""

from __future__ import annotations

from itertools import permutations

import onnx_ir as ir

from symdims._inference.tensor import DataType
from symdims._rewriting.plan import Plan, ints, new
from symdims._rewriting.site import Site, on, operand, operands, producer


@on("NonZero")
def count_instead_of_searching(site: Site) -> Plan | None:
    """The places of a vector of ones are an old spelling of `arange`."""
    x = operand(site.node, 0)
    fill = site[x].fill
    if len(site[x].shape or ()) != 1 or not isinstance(fill, int | float) or fill == 0:
        return None
    return site.replace(new("Unsqueeze", new("Range", ints(0), new("Size", x), ints(1)), axes=[0]))


@on("Add")
def choose_instead_of_blending(site: Site) -> Plan | None:
    """tf2onnx writes a choice as `flag * a + (not flag) * b`. Integers have no NaN that a 0 would fail to hide."""
    if site.result.dtype not in (DataType.INT32, DataType.INT64):
        return None
    for first, second in permutations(operands(site.node)):
        for flag, if_true in _flagged(site, first):
            for other, if_false in _flagged(site, second):
                if (negation := producer(other, "Not")) and negation.inputs[0] is flag:
                    return site.replace(new("Where", flag, if_true, if_false))
    return None


def _flagged(site: Site, value: ir.Value) -> list[tuple[ir.Value, ir.Value]]:
    """The ways to read `value` as a boolean times a number."""
    pairs = permutations(operands(mul)) if (mul := producer(value, "Mul")) else ()
    casts = [(operand(cast, 0), number) for factor, number in pairs if (cast := producer(factor, "Cast"))]
    return [(flag, number) for flag, number in casts if site[flag].dtype is DataType.BOOL]


@on("Where")
def floor_by_remainder(site: Site) -> Plan | None:
    """TorchScript corrects `q = x / d` to `q - 1` where `x < 0` and `x % d != 0`. That is `(x - x % d) / d`."""
    condition, lowered, quotient = operands(site.node)
    both, sub, div = producer(condition, "And"), producer(lowered, "Sub"), producer(quotient, "Div")
    if not (both and sub and div) or site.result.dtype is not DataType.INT64 or not _takes(site, sub, quotient, 1):
        return None
    x, divisor = operands(div)
    if not isinstance(number := site[divisor].fill, int) or number < 1 or not site.same_dims(x, site.result.shape):
        return None
    for negative, inexact in permutations(operands(both)):
        equal = (negation := producer(inexact, "Not")) and producer(negation.inputs[0], "Equal")
        mod = equal and producer(equal.inputs[0], "Mod")
        if mod and not mod.attributes.get_int("fmod") and _takes(site, mod, x, number):
            if _takes(site, equal, mod.outputs[0], 0) and _takes(site, producer(negative, "Less"), x, 0):
                return site.replace(new("Div", new("Sub", x, mod.outputs[0]), divisor))
    return None


def _takes(site: Site, node: ir.Node | None, value: ir.Value, number: int) -> bool:
    return node is not None and node.inputs[0] is value and site[operand(node, 1)].fill == number


RULES = [count_instead_of_searching, choose_instead_of_blending, floor_by_remainder]

"""These rules drop a Slice or Pad that does nothing, merge Slices, and give them constant bounds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from symdims._algebra.expr import Dim, maximum, minimum
from symdims._ops.layout import constant_axes
from symdims._ops.slicing import Cut, cuts
from symdims._ops.tensor import DataType
from symdims._rewriter.context import RewriteContext, on, operand, optional_operand, producer, sole_user
from symdims._rewriter.plan import Operand, Plan, Planned, ints, new
from symdims._simplify.matching import are_numbers, holds_sizes

END = 2**63 - 1


def sliced(data: Operand, made: Sequence[Cut]) -> Planned:
    """Return a Slice with constant bounds."""
    axes, starts, ends, steps = map(list, zip(*made))
    if set(steps) == {1}:
        return new("Slice", data, starts=starts, ends=ends, axes=axes)
    return new("Slice", data, starts=starts, ends=ends, axes=axes, steps=steps)


def pad_amounts(context: RewriteContext, pad: ir.Node) -> Sequence[int] | None:
    """Return the `pads` of a Pad of any opset, if they are constant."""
    pads = optional_operand(pad, 1)
    if pads is None:
        return pad.attributes.get_ints("pads")
    return context[pads].ints


@on("Pad")
def drop_empty_pad(context: RewriteContext) -> Plan | None:
    """Rewrite `Pad(x, zeros) -> x`."""
    amounts = pad_amounts(context, context.node)
    if amounts is None or any(amounts):
        return None
    return context.replace(context.node.inputs[0])


@on("Slice")
def simplify_slice(context: RewriteContext) -> Plan | None:
    """Rewrite `x[0:n] -> x` and `x[0:n - 1] -> x[0:-1]`, where `n` is the size of the axis."""
    node = context.node
    source = operand(node, 0)
    made = context.decode(cuts)
    if made is None or not all(isinstance(cut.step, int) and cut.step > 0 for cut in made):
        return None
    if context.same_dims(source, context.result.shape):
        return context.replace(source)
    if context.opset < 10 or context[operand(node, 1)].dtype is not DataType.INT64:
        return None
    for index in (1, 2):  # starts and ends have these positions among the inputs, and in a Cut
        if context[operand(node, index)].ints is None:
            numbers: list[Any] = []
            for cut in made:
                numbers.append(constant_bound(context, cut[index], context[source].dims[cut.axis]))
            if are_numbers(numbers):
                return context.replace_input(index, ints(numbers))
    return None


@on("Slice")
def merge_slices(context: RewriteContext) -> Plan | None:
    """Rewrite `x[a:b][:, c:d] -> x[a:b, c:d]`, for constant bounds on different axes."""
    inner = producer(context.node.inputs[0], "Slice")
    if not inner or not sole_user(inner.outputs[0]) or holds_sizes(context.result):
        return None
    first = context.decode(cuts, inner)
    second = context.decode(cuts)
    if not first or not second or not all(map(are_numbers, first + second)):
        return None
    if {cut.axis for cut in first} & {cut.axis for cut in second}:
        return None
    return context.replace(sliced(operand(inner, 0), sorted(first + second)))


@on("Squeeze")
def gather_single_slice(context: RewriteContext) -> Plan | None:
    """Rewrite `Squeeze(x[i:i + 1]) -> Gather(x, i)`."""
    part = operand(context.node, 0)
    inner = producer(part, "Slice")
    if not inner or not sole_user(part) or holds_sizes(context.result):
        return None
    made = context.decode(cuts, inner)
    axes = context.decode(constant_axes)
    if not made or not axes or len(made) != 1 or len(axes) != 1:
        return None
    axis, start, _, step = made[0]
    x = operand(inner, 0)
    dims = context[x].dims
    if axes[0] not in (axis, axis - len(dims)) or not isinstance(start, int) or step != 1:
        return None
    # A start past the end leaves nothing to squeeze, but one before the front is clamped.
    if start < -1 and not context.table.at_least(dims[axis], -start):
        return None
    return context.replace(new("Gather", x, ints(start), axis=axis))


def constant_bound(context: RewriteContext, bound: Dim | None, length: Dim) -> int | None:
    """Return a number that means the same as `bound` in a forward slice of an axis of `length`."""
    table = context.table
    if bound is None or isinstance(bound, int):
        return bound
    if table.at_least(bound, length):
        return END
    most = table.bounds(bound)[1]
    if 0 <= most < END and table.equal(bound, minimum(int(most), length)):
        return int(most)
    # A negative bound counts from the end.
    margin = table.bounds(table.simplify(length - bound))[1]
    if 0 < margin < END and table.equal(bound, maximum(length - int(margin), 0)):
        return -int(margin)
    # `length - 1` is only negative where there is nothing to cut.
    if table.equal(bound, length - 1):
        return -1
    return None


RULES = [drop_empty_pad, simplify_slice, merge_slices, gather_single_slice]

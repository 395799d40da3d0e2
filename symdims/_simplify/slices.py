"""These rules drop a Slice that does nothing, merge Slices, and give them constant bounds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from symdims._algebra.expr import Dim, maximum, minimum
from symdims._ops.layout import constant_axes
from symdims._ops.slicing import Cut, cuts
from symdims._ops.tensor import DataType
from symdims._rewriter.context import RewriteContext, on, operand
from symdims._rewriter.matching import private_producer
from symdims._rewriter.plan import END, Operand, Plan, Planned, ints, new
from symdims._simplify.matching import are_numbers, holds_sizes


def sliced(data: Operand, made: Sequence[Cut]) -> Planned:
    """Return a Slice with constant bounds."""
    axes, starts, ends, steps = map(list, zip(*made))
    return new("Slice", data, starts=starts, ends=ends, axes=axes, steps=None if set(steps) == {1} else steps)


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
    inner = private_producer(operand(context.node, 0), "Slice")
    if not inner or holds_sizes(context.result):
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
    inner = private_producer(operand(context.node, 0), "Slice")
    if not inner or holds_sizes(context.result):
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


RULES = [simplify_slice, merge_slices, gather_single_slice]

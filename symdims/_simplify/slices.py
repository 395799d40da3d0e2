"""Slice and Pad: drop those that do nothing, and give the rest constant bounds."""

from __future__ import annotations

from collections.abc import Sequence

from symdims._algebra.expr import Dim, maximum, minimum
from symdims._ops.layout import constant_axes
from symdims._ops.slicing import Cut, cuts
from symdims._ops.tensor import DataType
from symdims._rewriter.context import RewriteContext, on, operand, optional_operand, producer, sole_user
from symdims._rewriter.plan import Operand, Plan, Planned, ints, new
from symdims._simplify.sizes import holds_sizes

END = 2**63 - 1


def sliced(data: Operand, made: Sequence[Cut]) -> Planned:
    """A Slice with constant bounds."""
    axes, starts, ends, steps = map(list, zip(*made))
    return new("Slice", data, starts=starts, ends=ends, axes=axes, steps=None if set(steps) == {1} else steps)


@on("Pad")
def drop_empty_pad(context: RewriteContext) -> Plan | None:
    pads = optional_operand(context.node, 1)
    amounts = context.node.attributes.get_ints("pads") if pads is None else context[pads].ints
    return context.replace(None if amounts is None or any(amounts) else context.node.inputs[0])


@on("Slice")
def simplify_slice(context: RewriteContext) -> Plan | None:
    node, source, made = context.node, operand(context.node, 0), context.decode(cuts)
    if made is None or not all(isinstance(cut.step, int) and cut.step > 0 for cut in made):
        return None
    if context.same_dims(source, node.outputs[0]):
        return context.replace(source)
    if context.opset >= 10 and context[operand(node, 1)].dtype is DataType.INT64:
        for index in (1, 2):  # starts and ends, among the inputs as in a Cut
            if context[operand(node, index)].ints is None:
                numbers = [constant_bound(context, cut[index], context[source].dims[cut.axis]) for cut in made]
                if None not in numbers:
                    return context.replace_input(index, ints([n for n in numbers if n is not None]))
    return None


@on("Slice")
def merge_slices(context: RewriteContext) -> Plan | None:
    """Two slices with constant bounds on different axes are one."""
    inner = producer(context.node.inputs[0], "Slice")
    if inner is None or sole_user(inner.outputs[0]) is None or holds_sizes(context.result):
        return None
    first, second = context.decode(cuts, inner), context.decode(cuts)
    if not first or not second or not all(isinstance(number, int) for cut in first + second for number in cut):
        return None
    if {cut.axis for cut in first} & {cut.axis for cut in second}:
        return None
    return context.replace(sliced(operand(inner, 0), sorted(first + second)))


@on("Squeeze")
def gather_single_slice(context: RewriteContext) -> Plan | None:
    """`x[i:i + 1]` without its axis is `x[i]`."""
    part = operand(context.node, 0)
    cut, axes = producer(part, "Slice"), context.decode(constant_axes)
    made = context.decode(cuts, cut) if cut and sole_user(part) and not holds_sizes(context.result) else None
    if not cut or not made or not axes or len(made) != 1 or len(axes) != 1:
        return None
    (axis, start, _, step), dims = made[0], context[operand(cut, 0)].dims
    if axes[0] not in (axis, axis - len(dims)) or not isinstance(start, int) or step != 1:
        return None
    # A start past the end leaves nothing to squeeze, but one before the front is clamped.
    is_inside = start >= 0 or start == -1 or context.table.at_least(dims[axis], -start)
    return context.replace(new("Gather", cut.inputs[0], ints(start), axis=axis) if is_inside else None)


def constant_bound(context: RewriteContext, bound: Dim | None, length: Dim) -> int | None:
    """A number that means the same as `bound` in a forward slice."""
    if bound is None or isinstance(bound, int):
        return bound
    if context.table.at_least(bound, length):
        return END
    table = context.table
    most, margin = table.bounds(bound)[1], table.bounds(table.simplify(length - bound))[1]
    if 0 <= most < END and table.equal(bound, minimum(int(most), length)):
        return int(most)
    # A negative bound counts from the end. One below the length is only negative where there is nothing to cut.
    if 0 < margin < END and table.equal(bound, maximum(length - int(margin), 0)):
        return -int(margin)
    return -1 if table.equal(bound, length - 1) else None


RULES = [drop_empty_pad, simplify_slice, merge_slices, gather_single_slice]

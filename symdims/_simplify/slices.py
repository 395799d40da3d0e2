"""Slice and Pad: drop those that do nothing, and give the rest constant bounds."""

from __future__ import annotations

from collections.abc import Sequence

from symdims._algebra.expr import Dim, maximum, minimum
from symdims._inference.ops.layout import constant_axes
from symdims._inference.ops.slicing import Cut, cuts
from symdims._inference.tensor import DataType
from symdims._rewriting.plan import Operand, Plan, Planned, ints, new
from symdims._rewriting.site import Site, on, operand, optional_operand, producer, sole_user
from symdims._simplify.sizes import holds_sizes

END = 2**63 - 1


def sliced(data: Operand, made: Sequence[Cut]) -> Planned:
    """A Slice with constant bounds."""
    axes, starts, ends, steps = map(list, zip(*made))
    return new("Slice", data, starts=starts, ends=ends, axes=axes, steps=None if set(steps) == {1} else steps)


@on("Pad")
def drop_empty_pad(site: Site) -> Plan | None:
    pads = optional_operand(site.node, 1)
    amounts = site.node.attributes.get_ints("pads") if pads is None else site[pads].ints
    return site.replace(None if amounts is None or any(amounts) else site.node.inputs[0])


@on("Slice")
def simplify_slice(site: Site) -> Plan | None:
    node, source, made = site.node, operand(site.node, 0), site.decode(cuts)
    if made is None or not all(isinstance(cut.step, int) and cut.step > 0 for cut in made):
        return None
    if site.same_dims(source, node.outputs[0]):
        return site.replace(source)
    if site.opset >= 10 and site[operand(node, 1)].dtype is DataType.INT64:
        for index in (1, 2):  # starts and ends, among the inputs as in a Cut
            if site[operand(node, index)].ints is None:
                numbers = [constant_bound(site, cut[index], site[source].dims[cut.axis]) for cut in made]
                if None not in numbers:
                    return site.replace_input(index, ints([n for n in numbers if n is not None]))
    return None


@on("Slice")
def merge_slices(site: Site) -> Plan | None:
    """Two slices with constant bounds on different axes are one."""
    inner = producer(site.node.inputs[0], "Slice")
    if inner is None or sole_user(inner.outputs[0]) is None or holds_sizes(site.result):
        return None
    first, second = site.decode(cuts, inner), site.decode(cuts)
    if not first or not second or not all(isinstance(number, int) for cut in first + second for number in cut):
        return None
    if {cut.axis for cut in first} & {cut.axis for cut in second}:
        return None
    return site.replace(sliced(operand(inner, 0), sorted(first + second)))


@on("Squeeze")
def gather_single_slice(site: Site) -> Plan | None:
    """`x[i:i + 1]` without its axis is `x[i]`."""
    part = operand(site.node, 0)
    cut, axes = producer(part, "Slice"), site.decode(constant_axes)
    made = site.decode(cuts, cut) if cut and sole_user(part) and not holds_sizes(site.result) else None
    if not cut or not made or not axes or len(made) != 1 or len(axes) != 1:
        return None
    (axis, start, _, step), dims = made[0], site[operand(cut, 0)].dims
    if axes[0] not in (axis, axis - len(dims)) or not isinstance(start, int) or step != 1:
        return None
    # A start past the end leaves nothing to squeeze, but one before the front is clamped.
    is_inside = start >= 0 or start == -1 or site.table.at_least(dims[axis], -start)
    return site.replace(new("Gather", cut.inputs[0], ints(start), axis=axis) if is_inside else None)


def constant_bound(site: Site, bound: Dim | None, length: Dim) -> int | None:
    """A number that means the same as `bound` in a forward slice."""
    if bound is None or isinstance(bound, int):
        return bound
    if site.table.at_least(bound, length):
        return END
    table = site.table
    most, margin = table.bounds(bound)[1], table.bounds(table.simplify(length - bound))[1]
    if 0 <= most < END and table.equal(bound, minimum(int(most), length)):
        return int(most)
    # A negative bound counts from the end. One below the length is only negative where there is nothing to cut.
    if 0 < margin < END and table.equal(bound, maximum(length - int(margin), 0)):
        return -int(margin)
    return -1 if table.equal(bound, length - 1) else None


RULES = [drop_empty_pad, simplify_slice, merge_slices, gather_single_slice]

"""Slice and Pad: drop those that do nothing, and give the rest constant bounds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import onnx_ir as ir

from symdims._algebra.expr import Dim
from symdims._inference.tensor import DataType
from symdims._rewriting.site import Site, operand, optional_operand, producer, sole_user
from symdims._simplify.registry import rewrite
from symdims._simplify.sizes import holds_sizes

_END = 2**63 - 1


class Cut(NamedTuple):
    axis: int
    start: Dim
    end: Dim
    step: int

    @property
    def is_constant(self) -> bool:
        return isinstance(self.start, int) and isinstance(self.end, int)


def cuts_of(site: Site, node: ir.Node) -> list[Cut] | None:
    """What a Slice does to each axis that it names, in the form of any opset."""
    shape = site[operand(node, 0)].shape
    starts: Sequence[Dim] | None
    ends: Sequence[Dim] | None
    if site.editor.opset < 10:
        starts, ends = node.attributes.get_ints("starts"), node.attributes.get_ints("ends")
    else:
        starts, ends = site[operand(node, 1)].symbolic_ints, site[operand(node, 2)].symbolic_ints
    if not shape or starts is None or ends is None:
        return None
    axes_input, steps_input = optional_operand(node, 3), optional_operand(node, 4)
    axes = node.attributes.get_ints("axes", range(len(starts))) if axes_input is None else site[axes_input].ints
    steps = [1] * len(starts) if steps_input is None else site[steps_input].ints
    if axes is None or steps is None:
        return None
    return [Cut(axis % len(shape), start, end, step) for axis, start, end, step in zip(axes, starts, ends, steps)]


def sliced(site: Site, data: ir.Value, cuts: Sequence[Cut]) -> ir.Value:
    """Insert a Slice with constant bounds."""
    axes, starts, ends, steps = map(list, zip(*cuts))
    if site.editor.opset < 10:
        return site.add("Slice", data, starts=starts, ends=ends, axes=axes)
    return site.add("Slice", data, *map(site.ints, (starts, ends, axes, steps)))


@rewrite("Pad")
def drop_empty_pad(site: Site) -> ir.Value | None:
    pads = optional_operand(site.node, 1)
    amounts = site.node.attributes.get_ints("pads") if pads is None else site[pads].ints
    return None if amounts is None or any(amounts) else site.node.inputs[0]


@rewrite("Slice")
def simplify_slice(site: Site) -> ir.Value | None:
    node, source = site.node, operand(site.node, 0)
    cuts = cuts_of(site, node)
    if cuts is None or any(cut.step < 1 for cut in cuts):
        return None
    if site.same_dims(site[source].shape, site[node.outputs[0]].shape):
        return source
    if site.editor.opset >= 10 and site[operand(node, 1)].dtype is DataType.INT64:
        for index, bounds in ((1, [cut.start for cut in cuts]), (2, [cut.end for cut in cuts])):
            if site[operand(node, index)].ints is None:
                numbers = [_constant_bound(site, b, site[source].dims[cut.axis]) for b, cut in zip(bounds, cuts)]
                if None not in numbers:
                    site.editor.set_input(node, index, site.ints([n for n in numbers if n is not None]))
    return None


@rewrite("Slice")
def merge_slices(site: Site) -> ir.Value | None:
    """Two slices with constant bounds on different axes are one."""
    inner = producer(site.node.inputs[0], "Slice")
    if inner is None or sole_user(inner.outputs[0]) is None or holds_sizes(site[site.node.outputs[0]]):
        return None
    first, second = cuts_of(site, inner), cuts_of(site, site.node)
    if not first or not second or not all(cut.is_constant for cut in first + second):
        return None
    if {cut.axis for cut in first} & {cut.axis for cut in second}:
        return None
    return sliced(site, operand(inner, 0), sorted(first + second))


def _constant_bound(site: Site, bound: Dim, length: Dim) -> int | None:
    """A number that means the same as `bound` in a forward slice."""
    if isinstance(bound, int):
        return bound
    if site.table.at_least(bound, length):
        return _END
    from_end = site.table.simplify(bound - length)
    if not isinstance(from_end, int):
        return None
    # A negative bound counts from the end. One below the length is only negative where there is nothing to cut.
    return from_end if from_end == -1 or site.table.at_least(bound, 0) else None

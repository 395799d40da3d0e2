"""These rules move positions along time: they pad, cut, join, regroup and repeat them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from symdims._algebra.expr import Dim, ceil_div, exact_quotient, maximum, minimum, product
from symdims._ops.axis_maps import factor_of
from symdims._ops.slicing import Cut, cuts
from symdims._rewriter.context import operand, operands, optional_operand, producer
from symdims._rewriter.matching import copy_node
from symdims._rewriter.plan import END, Operand, new
from symdims._transforms.stream.buffers import Signal, positions_to_keep
from symdims._transforms.stream.reach import FROM_THE_END, MIXES_POSITIONS, TOTAL_LENGTH, Reach, stream_rule
from symdims._transforms.stream.step import StepBuilder
from symdims._transforms.stream.timeline import Clock, NotStreamable, Recipe, Spans, Timeline
from symdims._transforms.stream.trends import largest, least_from_here, plain_count


def sole_signal(reach: Reach, node: ir.Node) -> tuple[ir.Value, int, Clock]:
    """Return the node's first operand with its time axis and clock. No other operand may be streamed."""
    if any(value in reach.timelines for value in node.inputs[1:]):
        raise reach.refusal(node, MIXES_POSITIONS)
    x = operand(node, 0)
    return x, *reach.whole_axis(node, x)


def keep_for(reach: Reach, node: ir.Node, source: Clock, ready: Dim, first_read: Callable[[Dim], Dim]) -> int:
    """Return the size of the state from which `node` reads earlier positions, or refuse the node."""
    keep = positions_to_keep(reach, source, ready, first_read)
    if keep is None:
        raise reach.refusal(node, TOTAL_LENGTH)
    return keep


def _within_result(reach: Reach, node: ir.Node, axis: int, ready: Dim) -> Dim:
    """Of `ready` positions, count those that the node's result has however the input goes on."""
    length = least_from_here(reach.facts.dims(node.outputs[0])[axis], reach.dim)
    if length is None:
        raise reach.refusal(node, TOTAL_LENGTH)
    return plain_count(minimum(ready, length), reach.dim)


@stream_rule("Pad")
def pad(reach: Reach, node: ir.Node) -> Recipe | None:
    """The padding at the end is given out in the last call, so only its size may depend on the length."""
    x, axis, clock = sole_signal(reach, node)
    widths = _pad_widths(reach, node)
    fill = optional_operand(node, 2)
    mode = node.attributes.get_string("mode") or "constant"
    if widths is None or mode not in ("constant", "edge", "reflect"):
        return None
    before, after = widths[axis]
    widths[axis] = (0, 0)
    others = [width[side] for side in (0, 1) for width in widths]
    if not isinstance(before, int) or reach.mentions(others):
        raise reach.refusal(node, TOTAL_LENGTH)

    ready = clock.ready + before
    repeated = 0  # The padding repeats so many positions of the tensor.
    if mode != "constant":
        most = largest(after, reach.dim)
        if most is None or before < 0 or not reach.facts.table.at_least(after, 0):
            raise reach.refusal(node, TOTAL_LENGTH)
        needed = before + 1 if mode == "reflect" else 1
        ready = minimum(ready, (needed + before) * (clock.ready - needed + 1))
        repeated = max(before, most) + 1 if mode == "reflect" else 1
    if reach.facts.table.at_least(after, 0):
        ready = plain_count(ready, reach.dim)
    else:
        ready = _within_result(reach, node, axis, ready)
    keep = max(keep_for(reach, node, clock, ready, lambda position: position - before), repeated)

    def build(step: StepBuilder, spans: Spans) -> Sequence[Operand]:
        signal = Signal.of(step, x, axis, clock)
        start, end = (bound - before for bound in step.bounds(spans[0]))
        if any(others):  # Pad refuses an empty tensor in most modes.
            piece: Operand = new("Pad", signal.nonempty(), step.sizes.vector(others), fill, mode=mode)
            piece = signal.cut(piece, 0, signal.bounds[1] - signal.bounds[0])
            signal = signal._replace(piece=piece, dims=reach.facts.dims(node.outputs[0]))
        if mode != "constant":
            return [signal.mirrored_window(start, end, keep, mode)]
        if fill is None or reach.facts[fill].fill == 0:
            return [signal.window(start, end, keep)]
        return [signal.filled_window(start, end, keep, fill)]

    return Recipe([reach.along(node.outputs[0], axis, ready)], build)


class LeadingZeros(NamedTuple):
    length: int
    source: ir.Value
    clock: Clock


def leading_zeros(reach: Reach, x: ir.Value, axis: int) -> LeadingZeros | None:
    """Describe the Pad that gives `x`, if it does nothing but add zeros at the ends of the time axis."""
    node = producer(x, "Pad")
    if node is None or node not in reach.mixing or node.attributes.get_string("mode") not in (None, "constant"):
        return None
    fill = optional_operand(node, 2)
    widths = _pad_widths(reach, node)
    if widths is None or (fill is not None and reach.facts[fill].fill != 0):
        return None
    before, after = widths.pop(axis)
    if not isinstance(before, int) or before < 0 or not reach.facts.table.at_least(after, 0):
        return None
    if any(width != (0, 0) for width in widths):
        return None
    source, _, clock = sole_signal(reach, node)
    return LeadingZeros(before, source, clock)


def _pad_widths(reach: Reach, node: ir.Node) -> list[tuple[Dim, Dim]] | None:
    """Return what a Pad adds before and after each axis."""
    rank = reach.facts[operand(node, 0)].rank
    amounts = reach.facts[operand(node, 1)].symbolic_ints
    named = optional_operand(node, 3)
    axes = range(rank) if named is None else reach.facts[named].ints
    if amounts is None or axes is None:
        return None
    simplify = reach.facts.table.simplify
    widths: list[tuple[Dim, Dim]] = [(0, 0)] * rank
    for axis, before, after in zip(axes, amounts, amounts[len(axes) :]):
        widths[axis] = simplify(before), simplify(after)
    return widths


@stream_rule("Slice")
def trim(reach: Reach, node: ir.Node) -> Recipe | None:
    """A Slice may drop the first positions, the last ones, or all but every n-th."""
    made = reach.facts.decode(cuts, node)
    if made is None or operand(node, 0) not in reach.timelines or any(None in cut for cut in made):
        return None
    x, axis, clock = sole_signal(reach, node)
    others = [cut for cut in made if cut.axis != axis]
    _, start, _, stride = next((cut for cut in made if cut.axis == axis), Cut(axis, 0, END))
    if isinstance(stride, int) and stride < 0:
        raise NotStreamable(node, f"reverses {reach.name}")
    if not isinstance(start, int) or start < 0:
        raise reach.refusal(node, FROM_THE_END)
    if not isinstance(stride, int) or any(reach.mentions(cut) for cut in others):
        return None
    ready = _within_result(reach, node, axis, ceil_div(clock.ready - start, stride))
    keep = keep_for(reach, node, clock, ready, lambda position: start + position * stride)
    only_trims_conv = (start, stride, ready) == (0, 1, clock.ready) and _is_only_trimmed(reach, x, axis)

    def build(step: StepBuilder, spans: Spans) -> Sequence[Operand]:
        first, behind = (start + bound * stride for bound in step.bounds(spans[0]))
        if only_trims_conv:  # The convolution computes only what stays, so the last call has no rest to give.
            result: Operand = step.computed_for(x, spans)
        else:
            result = Signal.of(step, x, axis, clock).window(first, behind, keep)
        remaining = others if stride == 1 else [*others, Cut(axis, 0, END, stride)]
        if remaining:
            result = step.sizes.sliced(result, remaining)
        return [result]

    return Recipe([reach.along(node.outputs[0], axis, ready)], build)


def _is_only_trimmed(reach: Reach, x: ir.Value, axis: int) -> bool:
    """Return whether a convolution gives `x` along time, and Slices to one length are its only readers."""
    node = producer(x, "Conv", "ConvTranspose")
    if node not in reach.mixing or x.is_graph_output() or any(each.op_type != "Slice" for each in x.consumers()):
        return False
    return len({reach.facts[each.outputs[0]].dims[axis] for each in x.consumers()}) == 1


@stream_rule("Concat")
def join_ends(reach: Reach, node: ir.Node) -> Recipe | None:
    """Tensors that are not streamed may stand before and behind one that is."""
    parts = operands(node)
    streamed = [index for index, value in enumerate(parts) if value in reach.timelines]
    if len(streamed) != 1:
        return None
    (index,) = streamed
    x = parts[index]
    axis, clock = reach.whole_axis(node, x)
    if axis != node.attributes.get_int("axis", 0) % reach.facts[x].rank:
        return None
    lead = sum(reach.facts.dims(value)[axis] for value in parts[:index])

    def build(step: StepBuilder, spans: Spans) -> Sequence[Operand]:
        signal = Signal.of(step, x, axis, clock)
        start, end = step.bounds(spans[0])
        due = [signal.piece]
        if parts[:index]:
            due.insert(0, signal.cut(new("Concat", *parts[:index], axis=axis), start, end))
        if parts[index + 1 :]:
            due.append(signal.cut(new("Concat", *parts[index + 1 :], axis=axis), 0, end - lead - signal.bounds[1]))
        return [new("Concat", *due, axis=axis)]

    return Recipe([reach.along(node.outputs[0], axis, clock.ready + lead)], build)


@stream_rule("Reshape")
def stack_frames(reach: Reach, node: ir.Node) -> Recipe | None:
    """A Reshape may make one position out of several in a row."""
    x, axis, clock = sole_signal(reach, node)
    y = node.outputs[0]
    before, after = reach.facts.dims(x), reach.facts.dims(y)
    growing = [index for index, dim in enumerate(after) if reach.mentions([dim])]
    if len(growing) != 1 or product(before[:axis]) != product(after[: growing[0]]):
        return None
    group = exact_quotient(factor_of(after, growing[0]).stride, factor_of(before, axis).stride)
    if not isinstance(group, int):
        return None
    ready = plain_count(clock.ready // group, reach.dim)
    keep = keep_for(reach, node, clock, ready, lambda position: position * group)

    def build(step: StepBuilder, spans: Spans) -> Sequence[Operand]:
        start, end = step.bounds(spans[0])
        frames = Signal.of(step, x, axis, clock).window(start * group, end * group, keep)
        return [step.sizes.reshape(frames, step.dims(y, spans))]

    return Recipe([reach.along(y, growing[0], ready)], build)


@stream_rule("Add", "Sub", "Mul", "Div", "Max", "Min", "Sum", "Mean", "Where", "Concat")
def align_rates(reach: Reach, node: ir.Node) -> Recipe | None:
    """The operands run along the same axis, but count it differently, as `seq` and `2*(seq//2)` do in a U-Net."""
    y = node.outputs[0]
    dims = reach.facts.dims(y)
    growing = [axis for axis, dim in enumerate(dims) if reach.mentions([dim])]
    if len(growing) != 1:
        return None
    from_back = growing[0] - len(dims)
    if node.op_type == "Concat" and node.attributes.get_int("axis") in (growing[0], from_back):
        return None
    sources = {}
    for value in operands(node):
        own = reach.facts[value].shape
        if value in reach.timelines:
            axis, clock = sources[value] = reach.whole_axis(node, value)
            is_aligned = axis - reach.facts[value].rank == from_back
            if not is_aligned or not reach.facts.table.equal(clock.length, dims[from_back]):
                return None
        elif own is None or (len(own) >= -from_back and own[from_back] != 1):
            return None
    ready = plain_count(minimum(*(clock.ready for _, clock in sources.values())), reach.dim)
    keeps = {value: keep_for(reach, node, clock, ready, lambda at: at) for value, (_, clock) in sources.items()}

    def build(step: StepBuilder, spans: Spans) -> Sequence[Operand]:
        inputs: list[Operand] = list(operands(node))
        for index, value in enumerate(operands(node)):
            if value in sources:
                signal = Signal.of(step, value, *sources[value])
                inputs[index] = signal.window(*step.bounds(spans[0]), keeps[value], "waiting")
        return step.rebuilt(node, inputs, spans)

    return Recipe([reach.along(y, growing[0], ready)], build)


@stream_rule("Gather")
def take_latest(reach: Reach, node: ir.Node) -> Recipe | None:
    """Behind a stride or a delay, a call may add no position, and the last one is then in the state."""
    indices = reach.facts[operand(node, 1)]
    if operand(node, 0) not in reach.timelines or indices.size != 1 or indices.fill is None:
        return None
    x, axis, clock = sole_signal(reach, node)
    if axis != node.attributes.get_int("axis", 0) % reach.facts[x].rank or indices.fill not in (-1, clock.length - 1):
        return None

    def build(step: StepBuilder, spans: Spans) -> Sequence[Operand]:
        signal = Signal.of(step, x, axis, clock)
        behind = signal.bounds[1]
        latest = signal.window(behind - 1, behind, 1)
        return [new("Gather", latest, np.zeros(indices.static or (), np.int64), axis=axis)]

    return Recipe([Timeline(())], build)


_HALF_PIXEL = ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric")


@stream_rule("Resize")
def upsample(reach: Reach, node: ir.Node) -> Recipe | None:
    """Resize repeats the edges. So it runs on a window with a margin, which is cut off afterwards."""
    x, axis, clock = sole_signal(reach, node)
    y = node.outputs[0]
    times = _whole_scale(reach, node, axis)
    margin = _resize_margin(node)
    if times is None or margin is None:
        raise NotStreamable(node, f"places its samples by the total length of {reach.name}, or by no whole factor")
    ready = plain_count((clock.ready - margin) * times, reach.dim)
    keep = keep_for(reach, node, clock, ready, lambda position: position // times - margin) + 1

    def build(step: StepBuilder, spans: Spans) -> Sequence[Operand]:
        signal = Signal.of(step, x, axis, clock)
        start, end = step.bounds(spans[0])
        first = start // times - margin
        count = maximum(ceil_div(end, times) + margin - first, 1)
        if margin:
            window = signal.mirrored_window(first, first + count, keep, "edge")
        else:
            window = signal.window(first, first + count, keep)
        inputs: list[Operand | None] = [window, *node.inputs[1:]]
        if reach.is_length(optional_operand(node, 3)):
            dims = signal._replace(dims=reach.facts.dims(y)).with_length(count * times)
            inputs[3] = step.sizes.vector([dims[each] for each in _resized_axes(reach, node)])
        resized = copy_node(node, *inputs)
        return [signal.cut(resized, start - first * times, end - first * times)]

    return Recipe([reach.along(y, axis, ready)], build)


def _resized_axes(reach: Reach, node: ir.Node) -> list[int]:
    rank = reach.facts[operand(node, 0)].rank
    return [axis % rank for axis in node.attributes.get_ints("axes") or range(rank)]


def _whole_scale(reach: Reach, node: ir.Node, axis: int) -> int | None:
    """Return the whole number by which a Resize multiplies the time axis."""
    before, after = reach.facts.dims(operand(node, 0)), reach.facts.dims(node.outputs[0])
    times = exact_quotient(after[axis], before[axis])
    scales = optional_operand(node, 2)
    if not isinstance(times, int) or times < 2:
        return None
    if reach.is_length(optional_operand(node, 3)):
        return times
    stated = dict(zip(_resized_axes(reach, node), (scales and reach.facts[scales].elements) or ()))
    return times if stated.get(axis) == times else None


def _resize_margin(node: ir.Node) -> int | None:
    """Return how many neighbours on each side a Resize by a whole factor reads."""
    text = node.attributes.get_string
    mode = text("mode") or "nearest"
    coordinates = text("coordinate_transformation_mode") or "half_pixel"
    rounding = text("nearest_mode") or "round_prefer_floor"
    if coordinates not in (*_HALF_PIXEL, "asymmetric") or text("keep_aspect_ratio_policy") not in (None, "stretch"):
        return None
    if node.attributes.get_int("antialias") or node.attributes.get_int("exclude_outside"):
        return None
    if mode != "nearest":
        return {"linear": 1, "cubic": 2}.get(mode)
    repeats = rounding == "floor" if coordinates == "asymmetric" else rounding.startswith("round")
    return 0 if repeats else None

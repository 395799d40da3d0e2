"""These rules stream the operators that slide a window along time: convolutions and pools."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from symdims._algebra.expr import Dim, ceil_div, maximum
from symdims._graph.walks import is_used
from symdims._rewriter.context import operand, optional_operand
from symdims._rewriter.plan import Operand, ints, new
from symdims._transforms.stream.buffers import FixedState, Signal, is_never_empty
from symdims._transforms.stream.reach import Reach, stream_rule
from symdims._transforms.stream.signals import keep_for, leading_zeros, sole_signal
from symdims._transforms.stream.step import StepBuilder
from symdims._transforms.stream.timeline import Clock, NotStreamable, Recipe, Span, Spans
from symdims._transforms.stream.trends import is_at_most, plain_count


class SlidingWindow(NamedTuple):
    """Position `i` of the result reads `extent` positions, from `i*stride - before` on."""

    extent: int
    stride: int
    before: int
    attributes: dict[str, Any]  # Those of the node, without its pads along time.

    def first_read(self, position: Dim) -> Dim:
        return position * self.stride - self.before

    def complete(self, source: Clock) -> Dim:
        """Count the windows that the final positions of `source` fill."""
        return (source.ready + self.before - self.extent) // self.stride + 1

    def ready(self, reach: Reach, source: Clock) -> Dim:
        return plain_count(self.complete(source), reach.dim)

    def reads(self, step: StepBuilder, span: Span) -> tuple[Dim, Dim]:
        """Return the bounds of what a span reads. No kernel takes less than one window."""
        start, end = step.bounds(span)
        if not is_never_empty(step.reach, span.clock):
            end = start + maximum(end - start, 1)
        return self.first_read(start), self.first_read(end - 1) + self.extent


def _due(signal: Signal, result: Operand, span: Span) -> Operand:
    """Drop the window that was computed only because the span is empty."""
    if is_never_empty(signal.step.reach, span.clock):
        return result
    return signal.cut(result, 0, signal.step.length(span))


def _sliding_window(reach: Reach, node: ir.Node, axis: int, kernel: Sequence[Dim]) -> SlidingWindow:
    sizes = [size for size in kernel if isinstance(size, int)]
    if axis < 2 or len(sizes) < len(kernel):
        raise NotStreamable(node, f"mixes all positions along {reach.name}")
    count = len(sizes)
    dilations = node.attributes.get_ints("dilations") or [1] * count
    strides = node.attributes.get_ints("strides") or [1] * count
    extents = [(size - 1) * dilation + 1 for size, dilation in zip(sizes, dilations)]
    pads = list(node.attributes.get_ints("pads") or [0] * 2 * count)
    mode = node.attributes.get_string("auto_pad") or "NOTSET"
    if mode == "VALID":
        pads = [0] * 2 * count
    elif mode != "NOTSET":
        pads = _same_pads(reach, node, axis, extents, strides, mode)
    index = axis - 2
    before = pads[index]
    pads[index] = pads[index + count] = 0
    attributes = {name: value for name, value in node.attributes.items() if name != "auto_pad"}
    return SlidingWindow(extents[index], strides[index], before, attributes | {"pads": pads})


def _same_pads(
    reach: Reach, node: ir.Node, time_axis: int, extents: Sequence[int], strides: Sequence[int], mode: str
) -> list[int]:
    """Return the pads that `auto_pad` stands for. The one behind the last position in time is left at 0."""
    befores, afters = [], []
    lengths = reach.facts.dims(operand(node, 0))[2:]
    for axis, (length, extent, stride) in enumerate(zip(lengths, extents, strides), 2):
        both = maximum((ceil_div(length, stride) - 1) * stride + extent - length, 0)
        before = reach.facts.table.simplify((both + (mode == "SAME_LOWER")) // 2)
        after = 0 if axis == time_axis else reach.facts.table.simplify(both - before)
        if not isinstance(before, int) or not isinstance(after, int) or extent < stride:
            raise NotStreamable(node, "pads its start by an amount that depends on the total length")
        befores.append(before)
        afters.append(after)
    return befores + afters


@stream_rule("Conv")
def convolve(reach: Reach, node: ir.Node) -> Recipe:
    """The state holds the last inputs. Its first zeros are the padding at the start."""
    x, axis, clock = sole_signal(reach, node)
    window = _sliding_window(reach, node, axis, reach.facts.dims(operand(node, 1))[2:])
    zeros = leading_zeros(reach, x, axis)
    if zeros is not None:  # The Pad becomes a part of the window, and needs no state of its own.
        window = window._replace(before=window.before + zeros.length)
        x, clock = zeros.source, zeros.clock
    ready = window.ready(reach, clock)
    keep = keep_for(reach, node, clock, ready, window.first_read)
    # A piece needs no trimming if no stride skips its start, and every window that it completes is due.
    starts_in_state = is_at_most(window.first_read(ready), clock.ready, reach.dim)
    reads_whole_piece = starts_in_state and is_at_most(window.complete(clock), ready, reach.dim)

    def build(step: StepBuilder, spans: Spans) -> Sequence[Operand]:
        signal = Signal.of(step, x, axis, clock)
        read = signal.leading_window if reads_whole_piece else signal.window
        inputs = (read(*window.reads(step, spans[0]), keep), *node.inputs[1:])
        return [_due(signal, new("Conv", *inputs, **window.attributes), spans[0])]

    return Recipe([reach.along(node.outputs[0], axis, ready)], build)


@stream_rule("STFT")
def transform_frames(reach: Reach, node: ir.Node) -> Recipe | None:
    """A frame is a window without padding."""
    x, axis, clock = sole_signal(reach, node)
    weights, length = optional_operand(node, 2), optional_operand(node, 3)
    extent = length and reach.facts[length].fill
    if weights is not None and reach.facts[weights].static:
        extent = reach.facts[weights].size
    stride = reach.facts[operand(node, 1)].fill
    if axis != 1 or not isinstance(extent, int) or not isinstance(stride, int):
        return None
    window = SlidingWindow(extent, stride, 0, dict(node.attributes))
    ready = window.ready(reach, clock)
    keep = keep_for(reach, node, clock, ready, window.first_read)

    def build(step: StepBuilder, spans: Spans) -> Sequence[Operand]:
        signal = Signal.of(step, x, axis, clock)
        inputs = (signal.window(*window.reads(step, spans[0]), keep), *node.inputs[1:])
        return [_due(signal, new("STFT", *inputs, **window.attributes), spans[0])]

    return Recipe([reach.along(node.outputs[0], axis, ready)], build)


@stream_rule("MaxPool", "AveragePool")
def pool(reach: Reach, node: ir.Node) -> Recipe:
    """A MaxPool's padding never wins, and that of an AveragePool is counted only on request."""
    x, axis, clock = sole_signal(reach, node)
    if any(map(is_used, node.outputs[1:])):
        raise NotStreamable(node, f"gives indices that depend on the total length of {reach.name}")
    kernel = node.attributes.get_ints("kernel_shape") or ()
    window = _sliding_window(reach, node, axis, kernel)
    counts_pads = bool(node.attributes.get_int("count_include_pad"))
    if counts_pads and node.attributes.get_int("ceil_mode") and window.stride > 1:
        raise NotStreamable(node, "has a last window that versions of ONNX Runtime divide differently")
    ready = window.ready(reach, clock)
    keep = keep_for(reach, node, clock, ready, window.first_read)
    result = reach.along(node.outputs[0], axis, ready)
    length = result.axes[0].clock.length
    last_read = window.first_read(length - 1) + window.extent
    is_padded = window.before > 0 or not is_at_most(last_read, clock.length, reach.dim)

    def build(step: StepBuilder, spans: Spans) -> Sequence[Operand]:
        signal = Signal.of(step, x, axis, clock)
        start, end = window.reads(step, spans[0])
        if is_padded and node.op_type == "MaxPool":
            read = signal.filled_window(start, end, keep, np.array(signal.dtype.min, signal.dtype.numpy()))
        else:
            read = signal.window(start, end, keep)
        pooled: Operand = new(node.op_type, read, **window.attributes)
        if is_padded and node.op_type == "AveragePool" and not counts_pads:
            pooled = new("Div", pooled, _share_inside(signal, node, start, end))
        return [_due(signal, pooled, spans[0])]

    return Recipe([result], build)


def _share_inside(signal: Signal, node: ir.Node, start: Dim, end: Dim) -> Operand:
    """Return the share of each window of a pool that is not padding in time."""
    along_time: dict[str, Any] = {}
    for name in ("kernel_shape", "strides", "dilations"):
        numbers = node.attributes.get_ints(name)
        if numbers:
            along_time[name] = [number if axis == signal.axis else 1 for axis, number in enumerate(numbers, 2)]
    is_inside = new("Cast", signal.is_inside(start, end), to=int(signal.dtype))
    return new("AveragePool", is_inside, **along_time)


@stream_rule("ConvTranspose")
def overlap_and_add(reach: Reach, node: ir.Node) -> Recipe:
    """Each input position is spread once. The state holds the sums that later positions still add to."""
    x, axis, clock = sole_signal(reach, node)
    if node.attributes.get_ints("output_shape") or (node.attributes.get_string("auto_pad") or "").startswith("SAME"):
        raise NotStreamable(node, "derives its pads from the size of its result")
    kernel = reach.facts.dims(operand(node, 1))[2:]
    extent, stride, before, attributes = _sliding_window(reach, node, axis, kernel)
    index = axis - 2
    extras = list(node.attributes.get_ints("output_padding") or [0] * len(kernel))
    overhang = extent + extras[index] - stride  # The sums reach so far beyond `stride` for each input.
    extras[index] = 0
    attributes = attributes | {"output_padding": extras}

    y = node.outputs[0]
    pads = node.attributes.get_ints("pads") or [0] * 2 * len(kernel)
    cut_off = max(pads[index + len(kernel)] - overhang, 0)
    ready = plain_count(clock.ready * stride - before - cut_off, reach.dim)
    sums_clock = Clock(clock.length * stride, clock.ready * stride)
    held = keep_for(reach, node, sums_clock, ready, lambda position: position + before)
    tail = max(overhang, 0)
    shared = held + tail  # The sums of one call begin with so many positions of the call before.

    def build(step: StepBuilder, spans: Spans) -> Sequence[Operand]:
        signal = Signal.of(step, x, axis, clock)
        result = signal._replace(dims=reach.facts.dims(y))
        first, behind = signal.bounds
        sums: Operand = new("ConvTranspose", signal.nonempty(), node.inputs[1], **attributes)
        if held or stride + tail > extent:
            sums = new("Concat", result.zeros(held), sums, result.zeros(stride + tail - extent), axis=axis)
        start, end = (bound + before + held - first * stride for bound in step.bounds(spans[0]))
        due = result.cut(sums, start, end)
        if shared:
            state = FixedState(step, "overlap", signal.dtype, result.with_length(shared))
            head = new("Add", result.cut(sums, 0, shared), state.past)

            def completed(start: Dim, end: Dim) -> Operand:
                rest = result.cut(sums, maximum(start, shared), end)
                return new("Concat", result.cut(head, start, end), rest, axis=axis)

            due = completed(start, end)
            moved = (behind - first) * stride
            state.hand_on(completed(moved, moved + shared))
        bias = optional_operand(node, 2)
        if bias is None:
            return [due]
        return [new("Add", due, new("Reshape", bias, ints([-1] + [1] * len(kernel))))]

    return Recipe([reach.along(y, axis, ready)], build)

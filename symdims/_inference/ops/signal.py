"""Fourier transforms and their windows."""

from __future__ import annotations

from symdims._algebra.expr import Dim, maximum, minimum, total
from symdims._inference.axes import Terms, axis_map, equation
from symdims._inference.costs import bytes_of, scratch, without_products
from symdims._inference.ops.contrib import MICROSOFT, contrib
from symdims._inference.rules import Op, rule
from symdims._inference.tensor import DataType, Tensor, Unknown


def _size_in(scalar: Tensor) -> Dim | Unknown:
    return scalar.symbolic_ints[0] if scalar.symbolic_ints else Unknown()


def _bins(length: Dim | Unknown, onesided: int = 1) -> Dim | Unknown:
    if not onesided:
        return length
    return Unknown() if isinstance(length, Unknown) else length // 2 + 1


@rule("DFT")
def dft(op: Op, x: Tensor, length: Tensor | None, axis_input: Tensor | None) -> Tensor:
    if x.rank < 3:  # the spec takes the last axis for the complex parts, and ONNX Runtime for the signal
        return Tensor(x.dtype)
    onesided = op.attr("onesided", 0)
    to_real = onesided and op.attr("inverse", 0)
    dims: list[Dim | Unknown] = [*x.dims[:-1], 1 if to_real else 2]
    if length is None and not onesided:
        return x.with_dims(dims)
    axes = (op.attr("axis", 1 if op.version < 20 else -2),) if axis_input is None else axis_input.ints
    if not axes:
        return x.with_dims([*(Unknown() for _ in dims[:-1]), dims[-1]])
    (axis,) = op.axes(axes, x)
    if to_real:
        dims[axis] = 2 * (x.dims[axis] - 1) if length is None else _size_in(length)
    else:
        dims[axis] = _bins(x.dims[axis] if length is None else _size_in(length), onesided)
    return x.with_dims(dims)


@rule("STFT")
def stft(op: Op, signal: Tensor, step: Tensor, window: Tensor | None, frame_length: Tensor | None) -> Tensor:
    batch, length = signal.dims[:2]
    frame: Dim | Unknown = length if frame_length is None else _size_in(frame_length)
    if window is not None:
        frame = window.dims[0]
    frames: Dim | Unknown = Unknown()
    if not isinstance(frame, Unknown) and step.ints and step.ints[0] > 0:
        op.require_at_least(length, frame)
        frames = (length - frame) // step.ints[0] + 1
    return signal.with_dims([batch, frames, _bins(frame, op.attr("onesided", 1)), 2])


@rule("BlackmanWindow", "HammingWindow", "HannWindow")
def window(op: Op, size: Tensor) -> Tensor:
    return size.with_dims([_size_in(size)], DataType(op.attr("output_datatype", DataType.FLOAT)))


@rule("MelWeightMatrix")
def mel_weight_matrix(op: Op, mel_bins: Tensor, length: Tensor) -> Tensor:
    dtype = DataType(op.attr("output_datatype", DataType.FLOAT))
    return length.with_dims([_bins(_size_in(length)), _size_in(mel_bins)], dtype)


@contrib("UnfoldTensor")
def unfold(op: Op, x: Tensor) -> Tensor:
    (axis,), size = op.axes([op.attr("dim", -1)], x), op.attr("size")
    op.require_at_least(x.dims[axis], size)
    return x.with_dims([*x.dims[:axis], (x.dims[axis] - size) // op.attr("step", 1) + 1, *x.dims[axis + 1 :], size])


@contrib("DynamicTimeWarping", dtypes=(DataType.INT32,))
def warp_time(op: Op, costs: Tensor) -> Tensor:
    """Each step of the path goes on by a row, a column or both."""
    return costs.with_dims([2, Unknown(0, sum(costs.dims[-2:]))], DataType.INT32)


without_products("BlackmanWindow HammingWindow HannWindow MelWeightMatrix")
without_products("UnfoldTensor DynamicTimeWarping", MICROSOFT)


@axis_map("STFT")
def frames_axes(op: Op, y: Tensor) -> Terms:
    return equation("b*->b*")


def _transform_buffers(y: Tensor, length: Dim) -> list[Dim]:
    """Bluestein's method pads a signal to a power of two that is at least twice as long, in five complex buffers."""
    is_small_power = isinstance(length, int) and length <= 1 << 16 and length.bit_count() == 1
    padded = 2 + total((2 << bit) * minimum((length - 1) // (1 << bit), 1) for bit in range(31))
    return [] if is_small_power else [bytes_of(y, 2 * padded)] * 5


@scratch("DFT")
def dft_scratch(op: Op, y: Tensor, x: Tensor, length: Tensor | None, axis: Tensor | None) -> list[Dim]:
    axes = (op.attr("axis", 1 if op.version < 20 else -2),) if axis is None else axis.ints or range(x.rank)
    given = length.symbolic_ints if length is not None else None
    return _transform_buffers(y, maximum(*given or (each.dims[axis] for each in (x, y) for axis in axes)))


@scratch("STFT")
def stft_scratch(op: Op, y: Tensor, x: Tensor, step: Tensor, window: Tensor | None, frame: Tensor | None) -> list[Dim]:
    given = window.dims if window is not None else frame.symbolic_ints if frame is not None else None
    return _transform_buffers(y, (given or x.dims[1:])[0])

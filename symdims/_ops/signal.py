"""These are the rules of the Fourier transforms and their windows."""

from __future__ import annotations

from symdims._algebra.expr import Dim
from symdims._ops.axis_maps import AxisSpec, mixing, per_sample
from symdims._ops.op import Op
from symdims._ops.registry import FLAG, Trait, axis_map, contrib, form, rule
from symdims._ops.tensor import DataType, Tensor, Unknown


def _bins(length: Dim | Unknown, onesided: int = 1) -> Dim | Unknown:
    """Count the frequencies in the transform of a signal of this length."""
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
    axis = _signal_axis(op, x, axis_input)
    if axis is None:
        return x.with_dims([*(Unknown() for _ in dims[:-1]), dims[-1]])
    if to_real:
        dims[axis] = 2 * (x.dims[axis] - 1) if length is None else length.as_size
    else:
        dims[axis] = _bins(x.dims[axis] if length is None else length.as_size, onesided)
    return x.with_dims(dims)


def _signal_axis(op: Op, x: Tensor, axis_input: Tensor | None) -> int | None:
    default_axis = 1 if op.version < 20 else -2
    axes = (op.attr("axis", default_axis),) if axis_input is None else axis_input.ints
    return op.axes(axes, x)[0] if axes else None


@axis_map("DFT")
def dft_axes(op: Op, y: Tensor, x: Tensor, length: Tensor | None, axis_input: Tensor | None) -> AxisSpec | None:
    axis = _signal_axis(op, x, axis_input)
    if axis is None:
        return None
    return mixing([axis, x.rank - 1], x)


@rule("STFT", known=form(4, onesided=FLAG))
def stft(op: Op, signal: Tensor, step: Tensor, window: Tensor | None, frame_length: Tensor | None) -> Tensor:
    batch, length = signal.dims[:2]
    frame: Dim | Unknown = length if frame_length is None else frame_length.as_size
    if window is not None:
        frame = window.dims[0]
    frames: Dim | Unknown = Unknown()
    if not isinstance(frame, Unknown) and step.ints and step.ints[0] > 0:
        op.require_at_least(length, frame)
        frames = (length - frame) // step.ints[0] + 1
    return signal.with_dims([batch, frames, _bins(frame, op.attr("onesided", 1)), 2])


axis_map("STFT")(per_sample)


@rule("BlackmanWindow", "HammingWindow", "HannWindow", traits=Trait.NO_MACS)
def window(op: Op, size: Tensor) -> Tensor:
    return size.with_dims([size.as_size], DataType(op.attr("output_datatype", DataType.FLOAT)))


@rule("MelWeightMatrix", traits=Trait.NO_MACS)
def mel_weight_matrix(op: Op, mel_bins: Tensor, length: Tensor) -> Tensor:
    dtype = DataType(op.attr("output_datatype", DataType.FLOAT))
    return length.with_dims([_bins(length.as_size), mel_bins.as_size], dtype)


@contrib("UnfoldTensor", traits=Trait.NO_MACS)
def unfold(op: Op, x: Tensor) -> Tensor:
    (axis,), size = op.axes([op.attr("dim", -1)], x), op.attr("size")
    op.require_at_least(x.dims[axis], size)
    return x.with_dims([*x.dims[:axis], (x.dims[axis] - size) // op.attr("step", 1) + 1, *x.dims[axis + 1 :], size])


@contrib("DynamicTimeWarping", dtypes=(DataType.INT32,), traits=Trait.NO_MACS)
def warp_time(op: Op, costs: Tensor) -> Tensor:
    """Each step of the path goes on by a row, a column or both."""
    return costs.with_dims([2, Unknown(0, sum(costs.dims[-2:]))], DataType.INT32)

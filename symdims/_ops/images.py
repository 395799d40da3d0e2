"""These are the rules of the operators that sample, crop or rebuild images."""

from __future__ import annotations

import math

from symdims._algebra.expr import Dim
from symdims._ops.axis_maps import AxisSpec, equation, mixing, per_sample
from symdims._ops.creation import sizes_in
from symdims._ops.op import Op
from symdims._ops.registry import ANY, FLAG, Trait, axis_map, contrib, form, macs, rule
from symdims._ops.tensor import DataType, Tensor, Unknown


@rule("GridSample", known=form(align_corners=FLAG, mode=ANY, padding_mode=ANY))
@contrib("GridSample", traits=Trait.NO_MACS)
def grid_sample(op: Op, x: Tensor, grid: Tensor) -> Tensor:
    return x.with_dims([op.equal(x.dims[0], grid.dims[0]), x.dims[1], *grid.dims[1:-1]])


@axis_map("GridSample")
def grid_sample_axes(op: Op, y: Tensor) -> AxisSpec:
    return equation("bc*,b..._->bc...")


@rule("AffineGrid")
def affine_grid(op: Op, theta: Tensor, size: Tensor) -> Tensor:
    batch, _, *spatial = sizes_in(size)
    return theta.with_dims([batch, *spatial, len(spatial)])


@axis_map("AffineGrid")
def affine_grid_axes(op: Op, y: Tensor) -> AxisSpec:
    return equation("b*->b*", target=1)


@macs("AffineGrid")
def affine_grid_macs(op: Op, y: Tensor, theta: Tensor) -> Dim:
    return y.size * theta.dims[2]


@rule("RoiAlign")
def roi_align(op: Op, x: Tensor, rois: Tensor, batch_indices: Tensor) -> Tensor:
    count = op.equal(rois.dims[0], batch_indices.dims[0])
    return x.with_dims([count, x.dims[1], op.attr("output_height", 1), op.attr("output_width", 1)])


@axis_map("RoiAlign")
def roi_align_axes(op: Op, y: Tensor) -> AxisSpec:
    """Each region names the image that it is cut from, so the images' batch is mixed."""
    return equation("_c*,r_,r->rc*", checks=True)


@rule("MaxRoiPool")
def max_roi_pool(op: Op, x: Tensor, rois: Tensor) -> Tensor:
    return x.with_dims([rois.dims[0], x.dims[1], *op.attr("pooled_shape")])


@axis_map("MaxRoiPool")
def max_roi_pool_axes(op: Op, y: Tensor) -> AxisSpec:
    return equation("_c*,r_->rc*", checks=True)


@contrib("CropAndResize", traits=Trait.NO_MACS)
def crop_and_resize(op: Op, x: Tensor, rois: Tensor, batch_indices: Tensor, size: Tensor) -> Tensor:
    return x.with_dims([rois.dims[0], x.dims[1], *sizes_in(size)])


@rule("Col2Im")
def col2im(op: Op, x: Tensor, image: Tensor, block: Tensor) -> Tensor:
    channels = x.dims[1] // math.prod(block.ints) if block.ints else Unknown(0, x.dims[1])
    return x.with_dims([x.dims[0], channels, *sizes_in(image)])


axis_map("Col2Im")(per_sample)


@rule("DeformConv")
def deform_conv(op: Op, x: Tensor, weight: Tensor, offset: Tensor) -> Tensor:
    """There is one offset for each position of the result."""
    return x.with_dims([x.dims[0], weight.dims[0], *offset.dims[2:]])


@axis_map("DeformConv")
def deform_conv_axes(op: Op, y: Tensor) -> AxisSpec:
    return equation("b*,,b*,,b*->b*")


# MaxUnpool has no axis map: its indices count through the whole batch.
@rule("MaxUnpool", traits=Trait.NO_MACS)
def max_unpool(op: Op, x: Tensor, indices: Tensor, shape: Tensor | None) -> Tensor:
    if shape is not None:
        return x.with_dims(sizes_in(shape))
    kernel = op.attr("kernel_shape")
    count = len(kernel)
    strides, pads = op.attr("strides") or [1] * count, op.attr("pads") or [0] * 2 * count
    dims = list(x.dims[:2])
    for length, size, stride, before, after in zip(x.dims[2:], kernel, strides, pads, pads[count:]):
        dims.append((length - 1) * stride + size - before - after)
    return x.with_dims(dims)


@rule("CenterCropPad")
def center_crop_pad(op: Op, x: Tensor, shape: Tensor) -> Tensor:
    axes = op.axes(op.attr("axes") or range(x.rank), x)
    changed = dict(zip(axes, shape.symbolic_ints or [Unknown() for _ in axes], strict=True))
    return x.with_dims(changed.get(axis, dim) for axis, dim in enumerate(x.dims))


@axis_map("CenterCropPad")
def center_crop_pad_axes(op: Op, y: Tensor, x: Tensor) -> AxisSpec:
    return mixing(op.axes(op.attr("axes") or range(x.rank), x), x)


@rule("Affine", "ImageScaler", traits=Trait.NO_MACS)
def rescale(op: Op, x: Tensor) -> Tensor:
    return x.like()


@rule("Crop", traits=Trait.NO_MACS)
def crop(op: Op, x: Tensor) -> Tensor:
    batch, channels, height, width = x.dims
    left, top, right, bottom = op.attr("border")
    return x.with_dims([batch, channels, *(op.attr("scale") or (height - top - bottom, width - left - right))])


@rule("EfficientNMS_TRT", traits=Trait.NO_MACS)
@rule("EfficientNMS_TRT", domain="TRT", traits=Trait.NO_MACS)
def padded_detections(op: Op, boxes: Tensor) -> list[Tensor]:
    """TensorRT's plugin fills every image up to the same number of boxes."""
    batch = boxes.dims[0] if boxes.shape else Unknown()
    most = op.attr("max_output_boxes")
    scores = boxes.with_dims([batch, most])
    counts = boxes.with_dims([batch, 1], DataType.INT32)
    return [counts, boxes.with_dims([batch, most, 4]), scores, scores.like(DataType.INT32)]


@rule("ImageDecoder", traits=Trait.NO_MACS)
def image_decoder(op: Op) -> Tensor:
    channels = 1 if op.attr("pixel_format") == "Grayscale" else 3
    return Tensor(DataType.UINT8).with_dims([Unknown(), Unknown(), channels])

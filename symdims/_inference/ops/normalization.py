"""Normalizations and Softmax."""

from __future__ import annotations

from symdims._algebra.condition import at_least, equals
from symdims._algebra.expr import Dim, product
from symdims._inference.axes import Terms, along, apart_from, axis_map, equation
from symdims._inference.costs import bytes_of, heap, scratch, without_products
from symdims._inference.ops.contrib import MICROSOFT, contrib
from symdims._inference.rules import Op, rule
from symdims._inference.tensor import DataType, Tensor


@rule("Softmax", "LogSoftmax", "Hardmax", "LRN", "LpNormalization", "MeanVarianceNormalization", "GroupNormalization")
def same_shape(op: Op, x: Tensor) -> Tensor:
    return x.like()


@rule("InstanceNormalization")
def instance_normalization(op: Op, x: Tensor, scale: Tensor) -> Tensor:
    if x.shape is not None and scale.shape is not None:
        op.equal(x.dims[1], scale.dims[0])
    return x.like()


@rule("BatchNormalization")
def batch_normalization(op: Op, x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor) -> list[Tensor]:
    if x.shape is not None and x.rank > 1 and scale.shape is not None:
        op.equal(x.dims[1], scale.dims[0])
    return [x.like(), *[mean.like()] * 4]


@rule("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def layer_normalization(op: Op, x: Tensor, scale: Tensor) -> list[Tensor]:
    y = x.like(None if op.type == "LayerNormalization" else scale.dtype)
    statistics = Tensor(DataType(op.attr("stash_type", DataType.FLOAT)))
    if x.shape is not None:
        axis = op.axis(x, -1)
        statistics = statistics.with_dims(x.dims[:axis] + (1,) * (x.rank - axis))
        if axis == x.rank - 1 and scale.shape is not None and scale.rank == 1 and op.table.at_least(scale.size, 2):
            op.equal(x.dims[-1], scale.size)
    return [y, statistics, statistics]


@contrib("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
def skip_layer_normalization(op: Op, x: Tensor, skip: Tensor) -> list[Tensor]:
    """The result has the first operand's shape, even where the second has a larger batch."""
    for own, other in zip((x.shape or ())[:-3:-1], (skip.shape or ())[:-3:-1]):
        op.equal(own, other)
    statistics = Tensor(DataType.FLOAT, None if x.shape is None else (*x.shape[:-1], 1))
    return [x.like(), statistics, statistics, x.like()]


@contrib("EmbedLayerNormalization", dtypes=(2, DataType.INT32, 2))
def embed_layer_normalization(
    op: Op, ids: Tensor, segments: Tensor | None, words: Tensor, places: Tensor, *rest: Tensor | None
) -> list[Tensor]:
    has_position_ids = any(rest[4:])
    if not has_position_ids and places.shape:
        batch, length = ids.dims
        op.require(at_least(places.dims[0], length), equals(batch, 0))
    y = words.with_dims([*ids.dims, words.dims[1]])
    return [y, ids.with_dims(ids.dims[:1], DataType.INT32), y]


@contrib("BranchwiseRMSNorm", "GatedRMSNorm", "GroupNorm", "SkipGroupNorm")
def contrib_normalization(op: Op, x: Tensor) -> list[Tensor]:
    return [x.like(), x.like()]


@axis_map("Softmax", "LogSoftmax", "Hardmax")
def softmax_axes(op: Op, y: Tensor, x: Tensor) -> Terms:
    if op.version >= 13:
        return along(op, op.axis(x, -1), x)
    labels = apart_from(range(op.axis(x, 1), x.rank), x.rank)
    return Terms([labels], [labels])


@axis_map("LpNormalization")
def lp_axes(op: Op, y: Tensor, x: Tensor) -> Terms:
    return along(op, op.axis(x, -1), x)


@axis_map("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def layer_normalization_axes(op: Op, y: Tensor, x: Tensor) -> Terms:
    labels = apart_from(range(op.axis(x, -1), x.rank), x.rank)
    return Terms([labels] * 3, [labels])


@axis_map("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_normalization_axes(op: Op, y: Tensor) -> Terms:
    return equation("..._,..._->..._")


@axis_map("BatchNormalization")
def batch_normalization_axes(op: Op, y: Tensor, x: Tensor) -> Terms | None:
    return equation("bc...,c,c,c,c->bc...") if op.output_count == 1 and x.rank > 1 else None


@axis_map("InstanceNormalization")
def instance_normalization_axes(op: Op, y: Tensor) -> Terms:
    return equation("bc*,c,c->bc*")


@axis_map("GroupNormalization", "LRN")
def per_image_axes(op: Op, y: Tensor) -> Terms:
    return equation("b*->b*")


without_products("MeanVarianceNormalization")
without_products("EmbedLayerNormalization BranchwiseRMSNorm GatedRMSNorm GroupNorm SkipGroupNorm", MICROSOFT)


@scratch("Softmax", "LogSoftmax", "Hardmax")
def softmax_scratch(op: Op, y: Tensor) -> list[Dim]:
    """The kernel moves the axis to the end, and back."""
    return [bytes_of(y)] * 2 if op.version >= 13 and op.axis(y, -1) != y.rank - 1 else []


@heap("Softmax", "LogSoftmax", "Hardmax")
def softmax_heap(op: Op, y: Tensor) -> Dim:
    """All but the fast kernel hold up to three numbers for each row, and a row of ones."""
    if y.dtype is DataType.FLOAT and op.type != "Hardmax":
        return 0
    axis = op.axis(y, -1 if op.version >= 13 else 1)
    end = axis + 1 if op.version >= 13 else y.rank
    return bytes_of(y, 3 * product(y.dims[:axis] + y.dims[end:]) + product(y.dims[axis:end]))


@scratch("LRN")
def local_response_scratch(op: Op, y: Tensor) -> list[Dim]:
    """The scales, and the squares of one image with its channels padded."""
    return [bytes_of(y), bytes_of(y, (y.dims[1] + op.attr("size") - 1) * product(y.dims[2:]))]


@scratch("MeanVarianceNormalization")
def mean_variance_scratch(op: Op, y: Tensor) -> list[Dim]:
    """The kernel moves the axes to the end, and back."""
    return [bytes_of(y)] * 2


@heap("MeanVarianceNormalization")
def mean_variance_heap(op: Op, y: Tensor) -> Dim:
    return bytes_of(y)


@scratch("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def layer_normalization_scratch(op: Op, y: Tensor, x: Tensor, *factors: Tensor | None) -> list[Dim]:
    """The scale and the bias in float32."""
    return [4 * each.size for each in factors if each is not None and each.dtype is DataType.FLOAT16]


@scratch("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_normalization_scratch(op: Op, y: Tensor) -> list[Dim]:
    """The kernel computes in float32."""
    return [4 * y.size] * (3 + (op.output_count > 3)) if y.dtype is DataType.FLOAT16 else []


@axis_map("EmbedLayerNormalization", domain=MICROSOFT)
def embedding_axes(op: Op, y: Tensor) -> Terms:
    return equation("b_,b_,,,,,,b_,b_->b*", checks=True)

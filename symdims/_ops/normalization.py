"""These are the rules of the normalizations and of Softmax."""

from __future__ import annotations

from symdims._algebra.condition import at_least, equals
from symdims._ops.axis_maps import AxisSpec, along, apart_from, equation, mixing, per_sample
from symdims._ops.op import Op
from symdims._ops.registry import ANY, MICROSOFT, Trait, axis_map, contrib, form, rule
from symdims._ops.tensor import DataType, Tensor


@rule("Softmax", known=form(axis=ANY))
@rule("LogSoftmax", "Hardmax", known=form(1, axis=ANY))
@rule("LpNormalization", known=form(1, axis=ANY, p=ANY))
@rule("LRN", known=form(1, alpha=ANY, beta=ANY, bias=ANY, size=ANY))
@rule("GroupNormalization", known=form(3, epsilon=ANY, num_groups=ANY, stash_type=[1]))
@rule("MeanVarianceNormalization")
def same_shape(op: Op, x: Tensor) -> Tensor:
    return x.like()


@axis_map("MeanVarianceNormalization")
def mean_variance_axes(op: Op, y: Tensor, x: Tensor) -> AxisSpec | None:
    mixed = op.attr("axes", (0, 2, 3))
    if op.version < 9 or not mixed:  # The oldest version has other attributes.
        return None
    return mixing(op.axes(mixed, x), x)


@axis_map("Softmax", "LogSoftmax", "Hardmax")
def softmax_axes(op: Op, y: Tensor, x: Tensor) -> AxisSpec:
    if op.version >= 13:
        return along(op.axis(x, -1), x)
    return mixing(range(op.axis(x, 1), x.rank), x)


@axis_map("LpNormalization")
def lp_axes(op: Op, y: Tensor, x: Tensor) -> AxisSpec:
    return along(op.axis(x, -1), x)


axis_map("GroupNormalization", "LRN")(per_sample)


@rule("InstanceNormalization", known=form(3, epsilon=ANY))
def instance_normalization(op: Op, x: Tensor, scale: Tensor) -> Tensor:
    if x.shape is not None and scale.shape is not None:
        op.equal(x.dims[1], scale.dims[0])
    return x.like()


@axis_map("InstanceNormalization")
def instance_normalization_axes(op: Op, y: Tensor) -> AxisSpec:
    return equation("bc*,c,c->bc*")


@rule("BatchNormalization", known=form(5, epsilon=ANY, momentum=ANY, training_mode=[0], spatial=[1]))
def batch_normalization(op: Op, x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor) -> list[Tensor]:
    if x.shape is not None and x.rank > 1 and scale.shape is not None:
        op.equal(x.dims[1], scale.dims[0])
    return [x.like(), *[mean.like()] * 4]


@axis_map("BatchNormalization")
def batch_normalization_axes(op: Op, y: Tensor, x: Tensor) -> AxisSpec | None:
    return equation("bc...,c,c,c,c->bc...") if op.output_count == 1 and x.rank > 1 else None


@rule("LayerNormalization", known=form(3, axis=ANY, epsilon=ANY, stash_type=[1]))
@rule("RMSNormalization", "SimplifiedLayerNormalization", known=form(axis=ANY, epsilon=ANY, stash_type=[1]))
def layer_normalization(op: Op, x: Tensor, scale: Tensor) -> list[Tensor]:
    y = x.like(None if op.type == "LayerNormalization" else scale.dtype)
    statistics = Tensor(DataType(op.attr("stash_type", DataType.FLOAT)))
    if x.shape is not None:
        axis = op.axis(x, -1)
        statistics = statistics.with_dims(x.dims[:axis] + (1,) * (x.rank - axis))
        if axis == x.rank - 1 and scale.shape is not None and scale.rank == 1 and op.table.at_least(scale.size, 2):
            op.equal(x.dims[-1], scale.size)
    return [y, statistics, statistics]


@axis_map("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def layer_normalization_axes(op: Op, y: Tensor, x: Tensor) -> AxisSpec:
    labels = apart_from(range(op.axis(x, -1), x.rank), x.rank)
    return AxisSpec([labels] * 3, [labels])


@contrib("SkipLayerNormalization", known=form(5, epsilon=ANY))
@contrib("SkipSimplifiedLayerNormalization", known=form(4, epsilon=ANY))
def skip_layer_normalization(op: Op, x: Tensor, skip: Tensor) -> list[Tensor]:
    """The result has the first operand's shape, even where the second has a larger batch."""
    statistics = Tensor(DataType.FLOAT)
    if x.shape is not None:
        statistics = statistics.with_dims([*x.dims[:-1], 1])
        for own, other in zip(reversed(x.dims[-2:]), reversed(skip.shape or ())):
            op.equal(own, other)
    return [x.like(), statistics, statistics, x.like()]


@axis_map("SkipLayerNormalization", "SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_normalization_axes(op: Op, y: Tensor) -> AxisSpec:
    return equation("..._,..._->..._")


@contrib("EmbedLayerNormalization", dtypes=(2, DataType.INT32, 2), traits=Trait.NO_MACS)
def embed_layer_normalization(
    op: Op, ids: Tensor, segments: Tensor | None, words: Tensor, places: Tensor, *rest: Tensor | None
) -> list[Tensor]:
    has_position_ids = any(rest[4:])
    if not has_position_ids and places.shape:
        batch, length = ids.dims
        op.require(at_least(places.dims[0], length), equals(batch, 0))
    y = words.with_dims([*ids.dims, words.dims[1]])
    return [y, ids.with_dims(ids.dims[:1], DataType.INT32), y]


@axis_map("EmbedLayerNormalization", domain=MICROSOFT)
def embedding_axes(op: Op, y: Tensor) -> AxisSpec:
    return equation("b_,b_,,,,,,b_,b_->b*", checks=True)


@contrib("BranchwiseRMSNorm", "GatedRMSNorm", "GroupNorm", "SkipGroupNorm", traits=Trait.NO_MACS)
def contrib_normalization(op: Op, x: Tensor) -> list[Tensor]:
    return [x.like(), x.like()]

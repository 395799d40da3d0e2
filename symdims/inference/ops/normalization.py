"""Normalizations and Softmax."""

from __future__ import annotations

from symdims.inference.rules import Op, rule
from symdims.inference.tensor import DataType, Tensor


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

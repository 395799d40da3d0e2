"""These are the rules of losses and optimizer steps."""

from __future__ import annotations

from symdims._ops.axis_maps import AxisSpec, equation
from symdims._ops.op import Op
from symdims._ops.registry import Trait, axis_map, rule
from symdims._ops.tensor import Tensor


@rule("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
def loss(op: Op, scores: Tensor, labels: Tensor) -> list[Tensor]:
    """ONNX Runtime expands these into plain operators, which give one loss for each label."""
    return [Tensor(scores.dtype, labels.shape if op.attr("reduction") == "none" else ()), scores.like()]


@axis_map("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
def loss_axes(op: Op, y: Tensor) -> AxisSpec | None:
    if op.attr("reduction") != "none":
        return None
    return equation("b*,b*->b*", checks=True)


@rule("Adagrad", "Adam", "Momentum", domain="ai.onnx.preview.training", traits=Trait.NO_MACS)
def optimizer_step(op: Op, rate: Tensor, step: Tensor, *inputs: Tensor) -> list[Tensor]:
    """The inputs are the weights, their gradients, and then the state. All but the gradients come back."""
    count = len(inputs) - op.output_count
    return [x.like() for x in inputs[:count] + inputs[2 * count :]]

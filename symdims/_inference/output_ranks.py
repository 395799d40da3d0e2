"""Correct the rank that a model's output declares, where inference itself claims none."""

from __future__ import annotations

import onnx_ir as ir

from symdims._graph.walks import all_nodes, given_inputs, op_name
from symdims._inference.result import Inference
from symdims._ops.tensor import DataType, Tensor


def correct_output_ranks(inferred: Inference) -> bool:
    """Correct an impossible declared rank behind a Squeeze or a reduction whose axes are only known at run time.

    Inference claims no rank there, because ONNX Runtime lets an axis be listed twice. But an output has to
    declare one, so it gets the rank that it has if no axis is repeated. Return whether any was corrected.
    """
    model = inferred.model
    if all(output.shape is None or inferred[output].shape is not None for output in model.graph.outputs):
        return False
    counts = [_runtime_axis_count(inferred, node) for node in all_nodes(model.graph)]
    if not any(counts):
        return False
    changed = False
    all_differ, all_same = _output_tensors(model, counts, max(counts)), _output_tensors(model, counts, 1)
    for output, first, second in zip(model.graph.outputs, all_differ, all_same):
        if output.shape is None or inferred[output].shape is not None or None in (first.shape, second.shape):
            continue
        low, high = sorted([first.rank, second.rank])
        if not low <= len(output.shape) <= high:
            output.shape = ir.Shape([None] * first.rank)
            changed = True
    return changed


def _runtime_axis_count(inferred: Inference, node: ir.Node) -> int:
    """Return the number of axes, if `node` drops several that are only known at run time, and else 0."""
    op = op_name(node)
    drops_axes = op == "Squeeze" or (op.startswith("Reduce") and node.attributes.get_int("keepdims", 1) == 0)
    if not drops_axes or len(node.inputs) != 2 or None in node.inputs:
        return 0
    x, axes = (inferred[value] for value in given_inputs(node))
    if axes.ints is not None or axes.static is None or axes.rank != 1 or axes.static[0] < 2:
        return 0
    if x.shape is None:
        return axes.static[0]
    return min(axes.static[0], x.rank)


def _output_tensors(model: ir.Model, counts: list[int], most: int) -> list[Tensor]:
    """Infer a copy in which each node drops its count of axes, up to `most`, one by one. That gives a rank."""
    copy = model.clone()
    axis = ir.val("axis", DataType.INT64, ir.Shape([1]))
    copy.graph.inputs.append(axis)
    for node, count in zip(all_nodes(copy.graph), counts):
        if count:
            node.replace_input_with(1, axis)
        for _ in range(min(count, most) - 1):
            earlier = ir.Node("", node.op_type, node.inputs, node.attributes.values())
            node.prepend(earlier)
            node.replace_input_with(0, earlier.outputs[0])
    inferred = Inference(copy)
    return [inferred[output] for output in copy.graph.outputs]

"""Correct the declared rank of an output behind a Squeeze or a reduction whose axes are fed.

Inference claims no rank there, because ONNX Runtime lets an axis be listed twice. But an output has to declare one,
and it should not be a rank that the output never has.
"""

from __future__ import annotations

import onnx_ir as ir

from symdims._graph.walks import all_nodes, op_name
from symdims._inference.result import Inference
from symdims._ops.tensor import DataType

_MAX_RANK = 64


def corrected_ranks(inferred: Inference) -> dict[ir.Value, int]:
    """Return the outputs whose declared rank is impossible, each with the rank that it has if no axis is repeated."""
    outputs = inferred.model.graph.outputs
    if all(output.shape is None or inferred[output].shape is not None for output in outputs):
        return {}
    counts = [_fed_axis_count(inferred, node) for node in all_nodes(inferred.model.graph)]
    if not any(counts):
        return {}
    lowest = _output_ranks(inferred.model, counts)
    highest = _output_ranks(inferred.model, [min(count, 1) for count in counts])
    corrected = {}
    for output, low, high in zip(outputs, lowest, highest):
        if output.shape is None or inferred[output].shape is not None or low is None:
            continue
        if high is not None and not min(low, high) <= len(output.shape) <= max(low, high):
            corrected[output] = low
    return corrected


def _fed_axis_count(inferred: Inference, node: ir.Node) -> int:
    """Return the number of axes, if `node` drops several that are only known at run time, and else 0."""
    op = op_name(node)
    drops_axes = op == "Squeeze" or (op.startswith("Reduce") and node.attributes.get_int("keepdims", 1) == 0)
    if not drops_axes or len(node.inputs) != 2 or node.inputs[0] is None or node.inputs[1] is None:
        return 0
    axes = inferred[node.inputs[1]]
    if axes.ints is not None or axes.static is None or len(axes.static) != 1 or axes.static[0] < 2:
        return 0
    shape = inferred[node.inputs[0]].shape
    return axes.static[0] if shape is None else min(axes.static[0], len(shape))


def _output_ranks(model: ir.Model, counts: list[int]) -> list[int | None]:
    """Infer a copy in which each node drops its count of axes one by one, which gives a rank."""
    copy = model.clone()
    axis = ir.val("axis", DataType.INT64, ir.Shape([1]))
    copy.graph.inputs.append(axis)
    for node, count in zip(all_nodes(copy.graph), counts):
        if count:
            node.replace_input_with(1, axis)
        for _ in range(min(count, _MAX_RANK) - 1):
            earlier = ir.Node("", node.op_type, node.inputs, node.attributes.values())
            node.prepend(earlier)
            node.replace_input_with(0, earlier.outputs[0])
    inferred = Inference(copy)
    shapes = [inferred[output].shape for output in copy.graph.outputs]
    return [None if shape is None else len(shape) for shape in shapes]

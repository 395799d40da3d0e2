"""Respell the nodes whose sizes ONNX Runtime misjudges at load, through onnx's inference."""

from __future__ import annotations

from typing import Any

import numpy as np

from symdims._ops.slicing import TO_THE_END, cuts
from symdims._ort.hazards import onnx_disagrees
from symdims._rewriter.context import RewriteContext, on, operand
from symdims._rewriter.plan import Plan, new


@on("Slice")
def end_backward_slice_at_front(context: RewriteContext) -> Plan | None:
    """End a backward Slice at the least integer. ONNX Runtime reads the largest as "to the end" too, but onnx not."""
    made = context.decode(cuts) or []
    is_misread = [isinstance(cut.step, int) and cut.step < 0 and cut.end in TO_THE_END for cut in made]
    if not any(is_misread):
        return None
    ends = context.array(operand(context.node, 2), len(made))
    if ends is None:
        return None
    return context.replace_input(2, np.where(is_misread, np.iinfo(ends.dtype).min, ends))


@on("MaxPool", "AveragePool")
def drop_idle_ceil_mode(context: RewriteContext) -> Plan | None:
    """Replace `ceil_mode` by pads. ONNX Runtime drops a last window that starts in the padding, but onnx counts it."""
    node = context.node
    if not node.attributes.get_int("ceil_mode") or not onnx_disagrees(context.inferred, node):
        return None
    attributes: dict[str, Any] = {name: each.value for name, each in node.attributes.items() if name != "ceil_mode"}
    kernel = attributes["kernel_shape"]
    rank = len(kernel)
    pads = attributes["pads"] = list(attributes.get("pads", [0] * 2 * rank))
    strides = attributes.get("strides", [1] * rank)
    dilations = attributes.get("dilations", [1] * rank)
    for axis, (length, count) in enumerate(zip(context[operand(node, 0)].dims[2:], context.result.dims[2:])):
        # The last window ends this far behind the data.
        overhang = (count - 1) * strides[axis] + (kernel[axis] - 1) * dilations[axis] + 1 - length - pads[axis]
        if not isinstance(overhang, int) or overhang >= kernel[axis]:
            return None
        if overhang > pads[rank + axis]:
            if attributes.get("count_include_pad"):
                return None
            pads[rank + axis] = overhang
    pool = new(node.op_type, *node.inputs, outputs=len(node.outputs), **attributes)
    return Plan(dict(zip(node.outputs, pool.outputs)))


RULES = [end_backward_slice_at_front, drop_idle_ceil_mode]

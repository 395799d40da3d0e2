"""Respell the nodes whose sizes ONNX Runtime misjudges at load, through onnx's inference."""

from __future__ import annotations

from typing import Any

import numpy as np

from symdims._ops.slicing import TO_THE_END, cuts
from symdims._rewriter.context import RewriteContext, on, operand
from symdims._rewriter.plan import Plan, new


@on("Slice")
def end_backward_slice_at_front(context: RewriteContext) -> Plan | None:
    """ONNX Runtime reads the largest integer as "to the end" in a backward slice too."""
    made = context.decode(cuts) or []
    is_odd = [isinstance(cut.step, int) and cut.step < 0 and cut.end in TO_THE_END for cut in made]
    if not any(is_odd) or (ends := context.array(operand(context.node, 2), len(made))) is None:
        return None
    return context.replace_input(2, np.where(is_odd, np.iinfo(ends.dtype).min, ends))


@on("MaxPool", "AveragePool")
def drop_idle_ceil_mode(context: RewriteContext) -> Plan | None:
    """ONNX Runtime leaves out a last window that would start in the padding, where onnx counts it."""
    node = context.node
    if not node.attributes.get_int("ceil_mode") or not context.editor.inferred.onnx_disagrees(node):
        return None
    attributes: dict[str, Any] = {name: each.value for name, each in node.attributes.items() if name != "ceil_mode"}
    kernel, before, after = attributes["kernel_shape"], context[operand(node, 0)].dims[2:], context.result.dims[2:]
    pads = list(attributes.get("pads", [0] * 2 * len(kernel)))
    steps, gaps = (attributes.get(name, [1] * len(kernel)) for name in ("strides", "dilations"))
    for axis, (length, count) in enumerate(zip(before, after)):
        reach = (count - 1) * steps[axis] + (kernel[axis] - 1) * gaps[axis] + 1 - length - pads[axis]
        end = pads[len(kernel) + axis]
        if not isinstance(reach, int) or reach >= kernel[axis] or (reach > end and attributes.get("count_include_pad")):
            return None
        pads[len(kernel) + axis] = max(reach, end)
    pool = new(node.op_type, *node.inputs, outputs=len(node.outputs), **attributes | {"pads": pads})
    return Plan(dict(zip(node.outputs, pool.outputs)))


RULES = [end_backward_slice_at_front, drop_idle_ceil_mode]

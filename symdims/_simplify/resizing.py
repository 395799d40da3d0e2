"""Give constant scales to a Resize whose computed sizes are fixed multiples of its input's."""

from __future__ import annotations

from typing import Any

import numpy as np

from symdims._algebra.expr import Dim, symbols
from symdims._rewriter.context import RewriteContext, on, operand, optional_operand
from symdims._rewriter.plan import Plan, new
from symdims._sizes.solver import size_at

_LARGE = 2**16
_SCALES = [(times, 1) for times in (*range(1, 17), 32, 64)] + [(1, 2), (1, 4), (1, 8), (1, 16)]  # all exact in float32


@on("Resize")
def scale_by_constants(context: RewriteContext) -> Plan | None:
    """Given sizes, ONNX Runtime samples by their quotient with the input's, which is then the same float."""
    node, x, sizes = context.node, operand(context.node, 0), optional_operand(context.node, 3)
    if sizes is None or context[sizes].symbolic_ints is None or context[sizes].ints is not None:
        return None
    if not context[x].shape or not context.result.shape:
        return None
    attributes: dict[str, Any] = {name: attribute.value for name, attribute in node.attributes.items()}
    if attributes.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        return None
    if attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize":  # there the spec scales the crop
        return None
    before, after = context.dims(x), context.dims(node.outputs[0])
    scales = [_scale(context, before[axis], after[axis]) for axis in attributes.get("axes") or range(len(before))]
    if None in scales:
        return None
    return context.replace(new("Resize", x, node.inputs[1], np.array(scales, np.float32), **attributes))


def _scale(context: RewriteContext, before: Dim, after: Dim) -> float | None:
    """Only a scale that is nearly right at large sizes is worth a proof."""
    sizes = {name.name: _LARGE for dim in (before, after) for name in symbols(dim)}
    old, new = (size_at(dim, sizes) or 0 for dim in (before, after))
    near = ((times, parts) for times, parts in _SCALES if abs(old * times - new * parts) <= _LARGE // 2)
    return next((times / parts for times, parts in near if context.table.equal(before * times, after * parts)), None)


RULES = [scale_by_constants]

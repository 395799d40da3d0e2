"""This rule interpolates a stored table, such as a vision transformer's position embeddings, by two MatMuls."""

from __future__ import annotations

import numpy as np

from symdims._ops.tensor import DataType
from symdims._rewriter.clone_node import cloned
from symdims._rewriter.context import RewriteContext, on, operand, optional_operand
from symdims._rewriter.plan import Plan, Planned, ints, new
from symdims._simplify.matching import read_weight

_MIN_CHANNELS = 16
_MAX_SIDE = 128  # A MatMul reads the whole side of the table for each result, and the Resize only four elements.
# In these modes, an axis that keeps its size keeps its values.
_ALIGNED_MODES = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric")


@on("Resize")
def interpolate_by_matmuls(context: RewriteContext) -> Plan | None:
    """Rewrite a cubic `Resize(table) -> Resize(eye) @ table @ Resize(eye)`.

    Interpolation is linear and acts on each axis alone, so the Resize of an identity matrix is the
    matrix of its weights. The slow kernel then runs on two small matrices instead of every channel.
    """
    node = context.node
    if not context.target.slow_cubic_resize or not _is_plain_cubic(context):
        return None
    table = operand(node, 0)
    stored = context.stored(table)
    before = context[table].static
    if stored is None or before is None or len(before) != 4 or stored.dtype is not DataType.FLOAT:
        return None
    height, width = before[2:]
    if before[0] * before[1] < _MIN_CHANNELS or min(height, width) < 2 or max(height, width) > _MAX_SIDE:
        return None
    after = context.result.shape
    if after is None or not context.same_dims(after[:2], before[:2]):
        return None
    growth = 4 * (height**2 + width**2)
    context.require_budget(growth)
    if read_weight(context, table) is None:
        return None

    sizes = operand(node, 3)
    new_height = new("Gather", sizes, ints([2]))
    new_width = new("Gather", sizes, ints([3]))
    rows = _resized_identity(context, height, new("Concat", ints([1, 1]), new_height, ints([height]), axis=0))
    columns = _resized_identity(context, width, new("Concat", ints([1, 1, width]), new_width, axis=0))
    result = new("MatMul", new("MatMul", rows, table), columns)
    return Plan({node.outputs[0]: result}, growth=growth)


def _is_plain_cubic(context: RewriteContext) -> bool:
    """Return whether the node is a cubic Resize that is given the size of each of four axes."""
    attributes = context.node.attributes
    sizes = optional_operand(context.node, 3)
    if attributes.get_string("mode") != "cubic" or sizes is None or context[sizes].shape != (4,):
        return False
    if "axes" in attributes or attributes.get_string("keep_aspect_ratio_policy", "stretch") != "stretch":
        return False
    return attributes.get_string("coordinate_transformation_mode", "half_pixel") in _ALIGNED_MODES


def _resized_identity(context: RewriteContext, side: int, sizes: Planned) -> Planned:
    """Plan the current Resize on an identity matrix."""
    identity = np.eye(side, dtype=np.float32).reshape(1, 1, side, side)
    return cloned(context.node, [identity, *context.node.inputs[1:3], sizes], ())


RULES = [interpolate_by_matmuls]

"""A group norm or an instance norm that is spelled out, as Keras and Flax do with the channels last."""

from __future__ import annotations

import numpy as np

from symdims._rewriter.context import RewriteContext, on
from symdims._rewriter.plan import Declined, Plan, new
from symdims.fusions._norm_spellings import LAST_BUT_ONE, Normalized, recognize

_MAX_RANK = 5  # of TensorRT


def group_axis(context: RewriteContext, found: Normalized) -> int | None:
    """The only axis besides the first that is not normalized, unless a layer norm serves better."""
    dims = context[found.x].shape or ()
    kept = [axis for axis in range(len(dims)) if axis not in found.axes]
    if not found.centered or len(dims) > _MAX_RANK or len(kept) != 2 or kept[0] != 0 or kept[1] == 1:
        return None
    return None if len(dims) == 3 and isinstance(dims[1], int) else kept[1]


@on("Div", "Mul", "Add", after=LAST_BUT_ONE)
def fuse_group_norm(context: RewriteContext) -> Plan | None:
    found = recognize(context)
    if found is None or (axis := group_axis(context, found)) is None:
        return None
    context.require_float(found.x)
    dims, dtype = context.dims(found.x), context[found.x].dtype
    groups = dims[axis]
    if not isinstance(groups, int) or groups < 1:
        raise Declined("the number of groups is not fixed")
    if not all(context.table.at_least(dims[each], 1) for each in found.axes):  # ONNX Runtime would crash
        raise Declined("a normalized axis may be empty")
    assert dtype is not None
    perm = [0, axis, *found.axes]
    neutral = np.ones(groups, dtype.numpy()), np.zeros(groups, dtype.numpy())
    fused = new("InstanceNormalization", new("Transpose", found.x, perm=perm), *neutral, epsilon=found.epsilon)
    result = new("Transpose", fused, perm=np.argsort(perm).tolist())
    for op, weight in (("Mul", found.scale), ("Add", found.shift)):
        result = result if weight is None else new(op, result, weight)
    return Plan({found.result: result}, fused=fused)

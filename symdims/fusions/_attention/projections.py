"""Let MultiHeadAttention add the biases of its projections, which its CPU kernel does while it parts the heads."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from symdims._rewriter.context import RewriteContext, on, optional_operand, sole_user
from symdims._rewriter.plan import Plan, new
from symdims.fusions._attention.emit import MULTI_HEAD
from symdims.fusions._matching import without_bias

_BIAS, _PAST = 3, 6


@on(MULTI_HEAD)
def take_biases(context: RewriteContext) -> Plan | None:
    """Not with a cache, or with heads that are apart already: the kernel then leaves out some of the bias."""
    node = context.node
    if not context.target.projection_biases or len(node.outputs) > 1 or optional_operand(node, _BIAS):
        return None
    if any(node.inputs[_PAST:]) or len(node.inputs) < _BIAS:
        return None
    products, biases = [], []
    for value in node.inputs[:_BIAS]:
        if value is None or len(context[value].shape or ()) != 3 or sole_user(value) is not node:
            return None
        if (parts := without_bias(context, value)) is None or (bias := context.array(parts[1], np.inf)) is None:
            return None
        products.append(parts[0])
        biases.append(bias)
    attributes: dict[str, Any] = dict(node.attributes)
    fused = new(MULTI_HEAD, *products, np.concatenate(biases), *node.inputs[_BIAS + 1 :], **attributes)
    return context.replace(replace(fused, restates=node))

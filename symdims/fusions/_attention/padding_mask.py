"""Give MultiHeadAttention its key padding mask in place of a bias that only hides keys.

The kernel adds `mask_filter_value` to the scores where that mask is 0, so no tensor of
[batch, heads, queries, keys] is built. A row of zeros gets the very bias that it had.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from symdims._ops import MOVES
from symdims._ops.tensor import INTEGER_RANGES, DataType
from symdims._rewriter.clone_node import cloned
from symdims._rewriter.context import GraphFacts, RewriteContext, input_of, on, operand, optional_operand
from symdims._rewriter.matching import known_rank, match_binary
from symdims._rewriter.plan import Operand, Plan, new
from symdims._rewriter.value_ranges import as_two_valued, uniform
from symdims.fusions._attention.emit import MULTI_HEAD
from symdims.fusions._attention.masks import ABSORBING, complemented

_KEY_MASK, _BIAS = 4, 5  # These are inputs of MultiHeadAttention.


class _KeyMask(NamedTuple):
    """A bias has the same effect as `Where(is_kept, 0, fill)`, once each row's keys are multiplied by a factor."""

    is_kept: Operand  # [batch, keys], booleans.
    fill: float
    key_factor: Operand | None = None  # [batch, 1]


@on(MULTI_HEAD)
def use_key_padding_mask(context: RewriteContext) -> Plan | None:
    """Rewrite `MultiHeadAttention(q, k, v, bias=Expand(b))`, where `b` is of [batch, 1, 1, keys]."""
    node = context.node
    has_cache = len(node.outputs) > 1 or any(node.inputs[_BIAS + 1 :])
    if not context.target.key_padding_mask or has_cache or optional_operand(node, _KEY_MASK):
        return None
    expanded = optional_operand(node, _BIAS)
    bias = input_of(expanded, "Expand")
    if bias is None or context[bias].dtype is not DataType.FLOAT:
        return None
    if node.attributes.get_int("unidirectional", 0):
        return None
    if bias.graph is not node.graph:
        return None  # Each subgraph would compute the mask again.
    query, key = operand(node, 0), optional_operand(node, 1)
    if key is None or known_rank(context[query]) != 3 or known_rank(context[key]) not in (3, 4):
        return None
    batch, length, _ = context.dims(query)
    # ONNX Runtime 1.20 misreads the mask unless there are as many queries as keys.
    if not context.same_dims(bias, (batch, 1, 1, length)) or not context.table.equal(context.dims(key)[-2], length):
        return None
    mask = _of_condition(context, bias) or _of_integers(context, bias)
    if mask is None:
        return None

    inputs: list[Operand | None] = list(node.inputs[:_KEY_MASK])
    if mask.key_factor is not None:
        # The kernel adds the keys' bias after the factor. That leaves a row's keys equal, which is enough.
        further_axes = list(range(2, context[key].rank))
        inputs[1] = new("Mul", key, new("Unsqueeze", mask.key_factor, axes=further_axes))
    inputs.append(new("Cast", mask.is_kept, to=DataType.INT32.value))
    return context.replace(cloned(node, inputs, (), {"mask_filter_value": mask.fill}))


def _of_condition(context: GraphFacts, bias: ir.Value) -> _KeyMask | None:
    """Describe a bias that holds only 0 and one finite negative number."""
    two_valued = as_two_valued(context, bias)
    if two_valued is None:
        return None
    fill, highest = sorted([two_valued.if_false, two_valued.if_true])
    if highest != 0 or not -math.inf < fill < 0:
        return None
    return _KeyMask(new("Equal", new("Squeeze", bias, axes=[1, 2]), np.array(0, np.float32)), fill)


def _of_integers(context: GraphFacts, bias: ir.Value) -> _KeyMask | None:
    """Describe `(1 - mask) * lowest`, for a mask that may hold any integers.

    Only the keys with the row's highest bias get weight. If that bias is not 0, it absorbs their
    scores, so that they get equal weights, as equal keys do. If it is infinite, the row is NaN.
    """
    for factor, multiple in match_binary(bias, "Mul"):
        fill = uniform(context, factor)
        if fill is not None and -math.inf < fill <= ABSORBING and _holds_whole_numbers(context, multiple):
            by_key = new("Squeeze", bias, axes=[1, 2])
            highest = new("ReduceMax", by_key, axes=[1])
            zero = np.array(0, np.float32)
            is_zero = new("Cast", new("Equal", highest, zero), to=DataType.FLOAT.value)
            key_factor = new("Add", is_zero, new("Sub", highest, highest))
            return _KeyMask(new("Equal", by_key, highest), fill, key_factor)
    return None


def _holds_whole_numbers(context: GraphFacts, value: ir.Value) -> bool:
    if context[value].dtype in INTEGER_RANGES:
        return True
    source = input_of(value, *MOVES, "Cast")
    if source is not None:
        return _holds_whole_numbers(context, source)
    keep = complemented(context, value)
    return keep is not None and _holds_whole_numbers(context, keep)

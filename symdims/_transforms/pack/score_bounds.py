"""Bound an attention's scores by its weights, whatever the model's inputs are.

A mask that lowers a score by 10,000 hides a key only if no score is that large. A norm gives vectors of
a bounded length, a projection stretches them by at most its largest singular value, and a score is at
most the product of the lengths of a query and a key.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from symdims._graph.walks import op_name
from symdims._ops.slicing import cuts
from symdims._rewriter.context import GraphFacts, operand, operands, optional_operand, producer
from symdims._rewriter.matching import operand_orders
from symdims._rewriter.value_ranges import RangeAnalysis

_NORMS = ("LayerNormalization", "SimplifiedLayerNormalization", "RMSNormalization")
_PROJECTION_BIASES = 3  # This is an input of MultiHeadAttention.
_PAST_INPUTS = {"com.microsoft.MultiHeadAttention": 6, "Attention": 4}
_ROUNDING = 1.01


def largest_score(context: GraphFacts, attention: ir.Node) -> float:
    """Return a bound of the scaled scores' magnitudes before any mask, which may be infinite."""
    is_multi_head = attention.op_type == "MultiHeadAttention"
    past_input = _PAST_INPUTS.get(op_name(attention))
    if past_input is None or any(attention.inputs[past_input:]):
        return math.inf
    heads = attention.attributes.get_int("num_heads" if is_multi_head else "q_num_heads")
    query, key = operand(attention, 0), operand(attention, 1)
    width = context.dims(query)[-1]
    if not heads or not isinstance(width, int) or context.dims(key)[2:] != (width,) or context[query].rank != 3:
        return math.inf
    query_lengths = _lengths(context, query, heads)
    key_lengths = _lengths(context, key, heads)

    biases = optional_operand(attention, _PROJECTION_BIASES) if is_multi_head else None
    if biases is not None:
        array = _weights(context, biases)
        if array is None:
            return math.inf
        query_lengths += _lengths_by_head(array[:width], heads)
        key_lengths += _lengths_by_head(array[width : 2 * width], heads)
    scale = attention.attributes.get_float("scale", 0.0) or math.sqrt(heads / width)
    with np.errstate(invalid="ignore"):
        largest = abs(scale) * _ROUNDING * float(np.max(query_lengths * key_lengths))
    return math.inf if math.isnan(largest) else largest


def _lengths(context: GraphFacts, value: ir.Value, heads: int) -> NDArray[Any]:
    """Bound, for each head, the Euclidean length of its part of the last axis."""
    unbounded = np.full(heads, math.inf)
    node = producer(value, "Add", "Mul", "MatMul")
    if node is None:
        return unbounded
    if node.op_type == "MatMul":
        return _lengths_after_projection(context, node, heads)
    width = context.dims(value)[-1]
    for varying, other in operand_orders(node):
        if (context[varying].shape or ())[-1:] != (width,) or context.stored(varying):
            continue
        if node.op_type == "Mul":
            factor = RangeAnalysis(context).range_of(other)
            if factor.is_finite and factor.magnitude > 0:
                return np.asarray(_lengths(context, varying, heads) * factor.magnitude)
        else:
            bias = _weights(context, other)
            if bias is not None and bias.shape == (width,):
                return np.asarray(_lengths(context, varying, heads) + _lengths_by_head(bias, heads))
    return unbounded


def _lengths_after_projection(context: GraphFacts, matmul: ir.Node, heads: int) -> NDArray[Any]:
    """Bound `(normalized * scale + shift) @ weight`. The mean square of `normalized` is at most 1."""
    unbounded = np.full(heads, math.inf)
    source, stored_weight = operands(matmul)
    source = _before_picks(context, source)
    norm = producer(source, *_NORMS)
    if norm is None or source is not norm.outputs[0] or context[source].shape is None:
        return unbounded
    if norm.attributes.get_int("axis", -1) not in (-1, context[source].rank - 1):
        return unbounded
    weight = _weights(context, stored_weight)
    if weight is None or weight.ndim != 2 or norm.attributes.get_float("epsilon", 0.0) < 0:
        return unbounded
    size = len(weight)
    scale = _weights(context, operand(norm, 1))
    stored_shift = optional_operand(norm, 2)
    shift = np.zeros(size) if stored_shift is None else _weights(context, stored_shift)
    if scale is None or shift is None or scale.shape != (size,) or shift.shape != (size,):
        return unbounded

    by_head = (scale[:, None] * weight).reshape(size, heads, -1).transpose(1, 0, 2)
    squares = np.linalg.eigvalsh(by_head.transpose(0, 2, 1) @ by_head)[:, -1]
    return np.asarray(np.sqrt(size * np.abs(squares)) + _lengths_by_head(shift @ weight, heads))


def _before_picks(context: GraphFacts, value: ir.Value) -> ir.Value:
    """If `value` holds some whole vectors of another tensor, as `h[:, :1]` does, return that tensor."""
    node = producer(value, "Gather", "Slice")
    if node is None or not context[operand(node, 0)].shape:
        return value
    source = operand(node, 0)
    rank = context[source].rank
    if node.op_type == "Gather":
        axes = [node.attributes.get_int("axis", 0)]
    else:
        axes = [cut.axis for cut in context.decode(cuts, node) or ()]
    if axes and all(axis % rank != rank - 1 for axis in axes):
        return source
    return value


def _lengths_by_head(vector: NDArray[Any], heads: int) -> NDArray[Any]:
    return np.asarray(np.linalg.norm(vector.reshape(heads, -1), axis=1))


def _weights(context: GraphFacts, value: ir.Value) -> NDArray[np.float64] | None:
    """Return a constant's elements, if they are all finite."""
    array = context.array(value, math.inf)
    if array is None or not np.isfinite(array).all():
        return None
    return array.astype(np.float64)

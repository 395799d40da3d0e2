"""Spell out the standard Attention and RotaryEmbedding, as ONNX Runtime computes them.

Their function bodies differ from one release of onnx to the next. That of Attention also averages the
values of a row that is masked with the lowest float, where ONNX Runtime gives zeros.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from symdims._graph.walks import is_used
from symdims._ops.tensor import TRACKED_FLOATS, DataType
from symdims._rewriter.context import RewriteContext, operand, optional_operand
from symdims._rewriter.plan import Declined, Operand, ints, new
from symdims._rewriter.size_planner import sizes_of
from symdims._transforms.operands import dims_of, dtype_of, fixed_size, number_like

_SWAP_HEADS = [0, 2, 1, 3]


class _SplitHeads(NamedTuple):
    """The tensor has the dims `[batch, heads, positions, size]`."""

    tensor: Operand
    heads: int
    size: int


def attention(context: RewriteContext) -> Sequence[Operand]:
    """Attention is `Softmax(q*scale @ k' + bias) @ v`, with the past before `k` and `v`."""
    node = context.node
    x = operand(node, 0)
    if optional_operand(node, 6) is not None or any(map(is_used, node.outputs[3:])):
        raise Declined("symdims cannot spell out its input nonpad_kv_seqlen or its output qk_matmul_output")
    if dtype_of(context, x) not in TRACKED_FLOATS or context[x].dtype is not context[operand(node, 2)].dtype:
        raise Declined("symdims cannot spell it out for these element types")
    query = _split_heads(context, x, "q_num_heads")
    key = _with_past(_split_heads(context, operand(node, 1), "kv_num_heads"), optional_operand(node, 4))
    value = _with_past(_split_heads(context, operand(node, 2), "kv_num_heads"), optional_operand(node, 5))

    scale = node.attributes.get_float("scale", 1 / math.sqrt(query.size))
    scaled = new("Mul", query.tensor, number_like(context, x, scale))
    scores = new("MatMul", scaled, new("Transpose", _repeated(key, query.heads), perm=[0, 1, 3, 2]))
    soft_cap = node.attributes.get_float("softcap", 0.0)
    if soft_cap > 0:
        cap = number_like(context, x, soft_cap)
        scores = new("Mul", new("Tanh", new("Div", scores, cap)), cap)
    bias = _bias(context, query.tensor, key.tensor)
    if bias is not None:
        scores = new("Add", scores, bias)
    y = new("MatMul", new("Softmax", scores, axis=-1), _repeated(value, query.heads))
    if optional_operand(node, 3) is not None:
        lowest = number_like(context, x, float(np.finfo(dtype_of(context, x).numpy()).min))
        sees_nothing = new("LessOrEqual", new("ReduceMax", bias, axes=[-1]), lowest)
        y = new("Where", sees_nothing, number_like(context, x, 0), y)
    if len(dims_of(context, x)) == 3:
        y = new("Reshape", new("Transpose", y, perm=_SWAP_HEADS), ints([0, 0, query.heads * value.size]))
    return [y, key.tensor, value.tensor]


def _split_heads(context: RewriteContext, x: ir.Value, count_attribute: str) -> _SplitHeads:
    width = fixed_size(context, x, -1)
    if len(dims_of(context, x)) == 4:
        return _SplitHeads(x, fixed_size(context, x, 1), width)
    count = context.node.attributes.get_int(count_attribute, 0)
    if count < 1:
        raise Declined(f"it lacks the attribute {count_attribute}")
    split = new("Reshape", x, ints([0, 0, count, width // count]))
    return _SplitHeads(new("Transpose", split, perm=_SWAP_HEADS), count, width // count)


def _with_past(split: _SplitHeads, past: ir.Value | None) -> _SplitHeads:
    if past is None:
        return split
    return split._replace(tensor=new("Concat", past, split.tensor, axis=2))


def _repeated(split: _SplitHeads, count: int) -> Operand:
    """Repeat each head for its group of query heads."""
    if split.heads == count:
        return split.tensor
    groups = new("Expand", new("Unsqueeze", split.tensor, axes=[2]), ints([1, 1, count // split.heads, 1, 1]))
    return new("Reshape", groups, ints([0, count, -1, split.size]))


def _bias(context: RewriteContext, query: Operand, key: Operand) -> Operand | None:
    """Plan what the mask and `is_causal` add to the scores."""
    node = context.node
    zero = number_like(context, operand(node, 0), 0)
    hidden = number_like(context, operand(node, 0), -np.inf)
    mask = optional_operand(node, 3)
    bias: Operand | None = mask
    if mask is not None and dtype_of(context, mask) is DataType.BOOL:
        bias = new("Where", mask, zero, hidden)
    if not node.attributes.get_int("is_causal"):
        return bias
    rows = new("Range", ints(0), sizes_of(query, 2), ints(1))
    past = optional_operand(node, 4)
    if past is not None:
        # Unlike the spec, ONNX Runtime shows a single query all the new keys.
        if not context.table.equal(dims_of(context, operand(node, 0))[-2], dims_of(context, operand(node, 1))[-2]):
            raise Declined("it is causal and has a cache, but its queries and new keys are not proved equally many")
        rows = new("Add", rows, sizes_of(past, 2))
    columns = new("Range", ints(0), sizes_of(key, 2), ints(1))
    is_later = new("Greater", columns, new("Unsqueeze", rows, axes=[1]))
    return new("Where", is_later, hidden, zero if bias is None else bias)


def rotary_embedding(context: RewriteContext) -> Sequence[Operand]:
    """Each pair `(a, b)` of features becomes `(a*cos - b*sin, a*sin + b*cos)`."""
    node = context.node
    x = operand(node, 0)
    split = _split_heads(context, x, "num_heads")
    width = node.attributes.get_int("rotary_embedding_dim", 0) or split.size
    half = width // 2
    positions = optional_operand(node, 3)

    def features(source: Operand, start: int, end: int, step: int = 1) -> Operand:
        return new("Slice", source, starts=[start], ends=[end], axes=[3], steps=[step])

    def angles(table: Operand) -> Operand:
        if positions is not None:
            table = new("Gather", table, positions)
        return features(new("Unsqueeze", table, axes=[1]), 0, half)

    cos, sin = angles(operand(node, 1)), angles(operand(node, 2))
    is_interleaved = node.attributes.get_int("interleaved")
    if is_interleaved:
        a, b = features(split.tensor, 0, width, 2), features(split.tensor, 1, width, 2)
    else:
        a, b = features(split.tensor, 0, half), features(split.tensor, half, width)
    real = new("Sub", new("Mul", a, cos), new("Mul", b, sin))
    imaginary = new("Add", new("Mul", a, sin), new("Mul", b, cos))
    parts = [real, imaginary]
    if is_interleaved:
        pairs = new("Concat", *(new("Unsqueeze", part, axes=[4]) for part in parts), axis=4)
        parts = [new("Reshape", pairs, ints([0, 0, 0, width]))]
    y = new("Concat", *parts, axis=3)
    if width < split.size:
        y = new("Concat", y, features(split.tensor, width, split.size), axis=3)
    if len(dims_of(context, x)) == 3:
        y = new("Reshape", new("Transpose", y, perm=_SWAP_HEADS), ints([0, 0, split.heads * split.size]))
    return [y]

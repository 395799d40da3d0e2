"""The multiply-adds of the attention operators, and what their kernels hold. Masked positions count."""

from __future__ import annotations

from symdims._algebra.expr import Dim, product
from symdims._inference.costs import bytes_of, has_recent_kernels, macs, scratch, without_products
from symdims._inference.ops.contrib import MICROSOFT
from symdims._inference.rules import Op
from symdims._inference.table import Source
from symdims._inference.tensor import DataType, Tensor

_FLOAT_BYTES = 4

without_products("MRotaryEmbedding GemmaRotaryEmbedding RemovePadding RestorePadding RelativePositionBias", MICROSOFT)


def _keys(q: Tensor, k: Tensor | None, past: Tensor | None) -> Dim:
    """How many each query meets. Packed keys have their length second, like the queries."""
    new = q.dims[1] if k is None else k.dims[2 if k.rank == 4 else 1]
    return new if past is None else past.dims[-2] + new


def _buffers(y: Tensor, heads: Dim, rows: Dim, keys: Dim, *, masked: bool) -> list[Dim]:
    """A mask for all heads, the scores, and the result before its heads are merged."""
    return [_FLOAT_BYTES * count for count in (rows * keys * masked, heads * rows * keys, y.size)]


def _copies(*operands: Tensor | None) -> list[Dim]:
    return [_FLOAT_BYTES * x.size for x in operands if x is not None and x.rank != 4]


@scratch("Attention")
def attention_scratch(
    op: Op, y: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, past: Tensor | None
) -> list[Dim]:
    heads, keys = q.dims[1] if q.rank == 4 else op.attr("q_num_heads"), _keys(q, k, past)
    is_copied = mask is not None and (mask.dtype is DataType.BOOL or op.attr("is_causal"))
    masks = [bytes_of(q, mask.size if mask and is_copied else q.dims[-2] * keys * op.attr("is_causal", 0))]
    return masks + _buffers(y, heads, q.dims[0] * q.dims[-2], keys, masked=False)


@macs("MultiHeadAttention", domain=MICROSOFT)
def multi_head_macs(op: Op, y: Tensor, q: Tensor, k: Tensor | None, *rest: Tensor | None) -> Dim:
    """A cache that is filled in place counts at its capacity."""
    past, _, length = (*rest[4:7], None, None, None)[:3]
    keys = past.dims[2] if past is not None and length is not None else _keys(q, k, past)
    return (y.size + (y if k is None else q).size) * keys


@scratch("MultiHeadAttention", domain=MICROSOFT)
def multi_head_scratch(op: Op, y: Tensor, q: Tensor, k: Tensor | None, *rest: Tensor | None) -> list[Dim]:
    """Without any mask or cache, the kernel works in blocks and never holds all scores."""
    v, _, padding, bias, past = (*rest, *[None] * 5)[:5]
    masked = padding is not None or bool(op.attr("unidirectional"))
    if not masked and bias is None and past is None and op.output_count == 1:
        return _copies(q, k, v)
    return _copies(q, k, v) + _buffers(y, op.attr("num_heads"), product(q.dims[:2]), _keys(q, k, past), masked=masked)


def _projected(op: Op, x: Tensor, weight: Tensor, rest: tuple[Tensor | None, ...]) -> tuple[Dim, Dim, Dim]:
    """The rows, the width of queries, keys and values together, and the number of keys."""
    position = 6 if op.type == "QAttention" else 2
    past = rest[position] if len(rest) > position else None
    is_shared = past is not None and op.attr("past_present_share_buffer")
    return product(x.dims[:2]), weight.dims[1], past.dims[3] if past and is_shared else _keys(x, None, past)


@macs("Attention", "QAttention", "DecoderMaskedSelfAttention", domain=MICROSOFT)
def projected_macs(op: Op, y: Tensor, x: Tensor, weight: Tensor, *rest: Tensor | None) -> Dim:
    rows, width, keys = _projected(op, x, weight, rest)
    return rows * weight.size + rows * ((width + y.dims[2]) // 2) * keys


@scratch("Attention", "QAttention", domain=MICROSOFT)
def projected_scratch(op: Op, y: Tensor, x: Tensor, weight: Tensor, *rest: Tensor | None) -> list[Dim]:
    rows, width, keys = _projected(op, x, weight, rest)
    return [_FLOAT_BYTES * rows * width, *_buffers(y, op.attr("num_heads"), rows, keys, masked=True)]


def _group_keys(op: Op, q: Tensor, k: Tensor | None, rest: tuple[Tensor | None, ...]) -> Dim:
    """Where the total length is fed, the cache counts as full."""
    _, past, _, _, total = rest[:5]
    given = total.symbolic_ints if total is not None else None
    return given[0] if given and op.table.source(given[0]) is Source.INPUT else _keys(q, k, past)


@macs("GroupQueryAttention", domain=MICROSOFT)
def group_query_macs(op: Op, y: Tensor, q: Tensor, k: Tensor | None, *rest: Tensor | None) -> Dim:
    return 2 * y.size * _group_keys(op, q, k, rest)


@scratch("GroupQueryAttention", domain=MICROSOFT)
def group_query_scratch(op: Op, y: Tensor, q: Tensor, k: Tensor | None, *rest: Tensor | None) -> list[Dim]:
    """Recent kernels work in blocks, if the Softmax is a plain one."""
    is_plain = not (op.attr("softcap") or op.attr("smooth_softmax", 0) > 0 or any(rest[9:]) or op.output_count > 3)
    scores = _FLOAT_BYTES * op.attr("num_heads") * product(q.dims[:2]) * _group_keys(op, q, k, rest)
    in_blocks = has_recent_kernels() and is_plain and q.dtype is DataType.FLOAT
    return [*_copies(q, k, rest[0]), *_copies(q, k) * op.attr("do_rotary", 0), 0 if in_blocks else scores]


@macs("DecoderMaskedMultiHeadAttention", domain=MICROSOFT)
def decoder_macs(op: Op, y: Tensor, q: Tensor, k: Tensor | None, *rest: Tensor | None) -> Dim:
    """The cache counts at its capacity."""
    past = rest[3] if len(rest) > 3 else None
    return 2 * y.size * (_keys(q, k, None) if past is None else past.dims[2])


@macs("PackedMultiHeadAttention", domain=MICROSOFT)
def packed_multi_head_macs(op: Op, y: Tensor, q: Tensor, k: Tensor | None, v: Tensor, _: Tensor, at: Tensor) -> Dim:
    return (y.size + (y if k is None else q).size) * at.dims[1]


@macs("PackedAttention", domain=MICROSOFT)
def packed_macs(op: Op, y: Tensor, x: Tensor, weight: Tensor, bias: Tensor, offsets: Tensor) -> Dim:
    return x.dims[0] * (weight.size + (weight.dims[1] + y.dims[1]) // 2 * offsets.dims[1])


@macs("FlexAttention", domain="ai.onnx.preview")
def flex_macs(op: Op, y: Tensor, q: Tensor, k: Tensor) -> Dim:
    return (q.size + y.size) * k.dims[2]


@macs("GatedRelativePositionBias", domain=MICROSOFT)
def gated_bias_macs(op: Op, y: Tensor, q: Tensor, bias: Tensor, positions: Tensor, weight: Tensor) -> Dim:
    return q.size * weight.dims[1]

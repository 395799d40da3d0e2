"""Attention and rotary embeddings."""

from __future__ import annotations

from symdims._algebra.expr import Dim
from symdims._inference.axes import Terms, axis_map, equation
from symdims._inference.ops.attention_costs import multi_head_macs, projected_macs
from symdims._inference.ops.contrib import MICROSOFT, contrib
from symdims._inference.ops.creation import sizes_in
from symdims._inference.rules import Invalid, Op, rule
from symdims._inference.tensor import DataType, Tensor, Unknown

LAST_ATTENTION_KERNEL = 24  # the last opset for which ONNX Runtime has one


def _by_head(x: Tensor, heads: int | None) -> tuple[Dim, ...]:
    """The batch, heads, length and head size of a tensor that has its heads either apart or side by side."""
    if x.rank == 4:
        return x.dims
    if x.rank != 3 or not heads:
        raise Invalid(f"it cannot find the heads of a tensor of rank {x.rank}")
    batch, length, hidden = x.dims
    return batch, heads, length, hidden // heads


def _same_batch(op: Op, *inputs: Tensor | None) -> None:
    """No attention kernel broadcasts its queries, keys or values."""
    op.equal(*(x.dims[0] for x in inputs if x is not None and x.shape is not None))


@rule("Attention")
def attention(op: Op, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, past_key: Tensor | None) -> list[Tensor]:
    batch, heads, length, _ = _by_head(q, op.attr("q_num_heads"))
    _, kv_heads, new, key_size = _by_head(k, op.attr("kv_num_heads"))
    _, _, values, value_size = _by_head(v, op.attr("kv_num_heads"))
    total = new if past_key is None else past_key.dims[2] + new
    if op.version <= LAST_ATTENTION_KERNEL and q.dtype in (DataType.FLOAT, DataType.FLOAT16):
        _same_batch(op, q, k, v, past_key)
        op.equal(new, values)
    else:  # ONNX Runtime runs the operator's function body, which broadcasts
        masked = () if mask is None else (*mask.dims[:-1], 1)
        batch, heads, length, _ = op.broadcast(
            (batch, heads, length, 1), *[(x.dims[0], 1, 1, 1) for x in (k, v)], masked
        )
    return [
        q.with_dims([batch, heads, length, value_size] if q.rank == 4 else [batch, length, heads * value_size]),
        k.with_dims([k.dims[0], kv_heads, total, key_size]),
        v.with_dims([v.dims[0], kv_heads, total, value_size]),
        q.with_dims([batch, heads, length, total]),
    ]


@contrib("MultiHeadAttention")
def multi_head_attention(
    op: Op,
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    bias: Tensor | None,
    padding: Tensor | None,
    mask: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    past_length: Tensor | None,
) -> list[Tensor]:
    heads = op.attr("num_heads")
    batch, length = q.dims[:2]
    vague = [Tensor(q.dtype)] * 2
    if k is None or v is None:  # packed into one tensor
        return [q.with_dims([batch, length, q.dims[2] * q.dims[4] if q.rank == 5 else q.dims[2]]), *vague]
    _same_batch(op, q, k, v, past_key)
    _, _, new, value_size = _by_head(v, heads)
    y = q.with_dims([batch, length, v.dims[2] if v.rank == 3 else v.dims[1] * value_size])
    if past_length is not None and past_key is not None and past_value is not None:  # the caches are filled in place
        return [y, past_key.like(), past_value.like()]
    if past_length is not None or (past_key is not None and past_key.shape is None):
        return [y, *vague]
    total = new if past_key is None else past_key.dims[2] + new
    if mask is not None and mask.shape is not None:
        op.equal(total, mask.dims[-1])
    return [
        y,
        q.with_dims([batch, heads, total, q.dims[2] // heads]),
        q.with_dims([batch, heads, total, value_size]),
        Tensor(None).with_dims([batch, heads, length, total]),
    ]


def _projected_width(op: Op, weight: Tensor) -> Dim:
    sizes: tuple[int, ...] = op.attr("qkv_hidden_sizes", ())
    return sizes[2] if sizes else weight.dims[1] // 3


def _projected_attention(op: Op, x: Tensor, weight: Tensor, past: Tensor | None) -> list[list[Dim]]:
    batch, length, _ = x.dims
    heads = op.attr("num_heads")
    hidden = _projected_width(op, weight)
    total = length
    if past is not None:
        total = past.dims[3] if op.attr("past_present_share_buffer", 0) else past.dims[3] + length
    return [[batch, length, hidden], [2, batch, heads, total, hidden // heads]]


@contrib("Attention")
def attention_with_weights(
    op: Op, x: Tensor, weight: Tensor, bias: Tensor | None, padding: Tensor | None, past: Tensor | None
) -> list[Tensor]:
    return [x.with_dims(dims) for dims in _projected_attention(op, x, weight, past)]


@contrib("QAttention", dtypes=(3,))
def quantized_attention(op: Op, x: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, *rest: Tensor) -> list[Tensor]:
    past = rest[4] if len(rest) > 4 else None
    return [scale.with_dims(dims) for dims in _projected_attention(op, x, weight, past)]


@contrib("GroupQueryAttention")
def group_query_attention(
    op: Op,
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    lengths: Tensor,
    total_length: Tensor,
) -> list[Tensor]:
    heads, kv_heads = op.attr("num_heads"), op.attr("kv_num_heads")
    cache = q if past_key is None else past_key
    if q.shape is None or cache.shape is None:
        return [Tensor(q.dtype) if k is None else q.like(), *[Tensor(cache.dtype)] * 2, Tensor(q.dtype)]
    batch, length, hidden = q.dims
    _same_batch(op, q, k, v, past_key)
    size = hidden // (heads + 2 * kv_heads if k is None else heads)
    total = total_length.symbolic_ints[0] if total_length.symbolic_ints else Unknown()
    capacity: Dim | Unknown = total
    if past_key is not None:  # a cache that is longer than needed keeps its length
        past = past_key.dims[2]
        capacity = Unknown(past) if isinstance(total, Unknown) else op.max(past, total)
        if op.attr("sliding_window_cache", 0):
            capacity = past
    stored_size = size
    if past_key is not None:
        stored_size = past_key.dims[3] if op.attr("kv_cache_bit_width") else op.equal(size, past_key.dims[3])
    present = cache.with_dims([batch, kv_heads, capacity, stored_size])
    y = q.with_dims([batch, length, heads * size if k is None else hidden])
    return [y, present, present, q.with_dims([batch, heads, length, total])]


@rule("RotaryEmbedding")
@contrib("RotaryEmbedding", "MRotaryEmbedding")
def rotary_embedding(op: Op, x: Tensor) -> Tensor:
    return x.like()


@rule("FlexAttention", domain="ai.onnx.preview")
def flex_attention(op: Op, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return q.with_dims([*q.dims[:3], v.dims[3]])


@contrib("SparseAttention", "PagedAttention", dtypes=(0, 3, 4))
def attention_in_place(op: Op, q: Tensor, k: Tensor | None, v: Tensor | None, *rest: Tensor | None) -> list[Tensor]:
    """The caches are updated in place."""
    heads, hidden = op.attr("num_heads"), q.dims[-1]
    if op.attr("v_head_size"):
        hidden = heads * op.attr("v_head_size")
    elif k is None:
        hidden = hidden // (heads + 2 * op.attr("kv_num_heads")) * heads
    return [q.with_dims([*q.dims[:-1], hidden]), *(cache.like() for cache in rest[:2] if cache is not None)]


@contrib("DecoderMaskedMultiHeadAttention")
def decoder_attention(op: Op, q: Tensor, k: Tensor | None, *rest: Tensor | None) -> list[Tensor]:
    y = q.like() if k is not None else q.with_dims([*q.dims[:2], q.dims[2] // 3])
    caches = [cache.like() for cache in rest[3:5] if cache is not None and op.attr("past_present_share_buffer", 0)]
    return [y, *(caches or [Tensor(q.dtype)] * 2)]


@contrib("DecoderMaskedSelfAttention")
def decoder_self_attention(op: Op, x: Tensor, weight: Tensor, bias: Tensor, mask: Tensor, past: Tensor) -> list[Tensor]:
    return attention_with_weights(op, x, weight, bias, mask, past)


@contrib("DecoderAttention")
def cached_attention(op: Op, q: Tensor) -> list[Tensor]:
    """The length comes first here. Flags that are fed at run time settle how long the caches become."""
    _, batch, hidden = q.dims
    heads = op.attr("num_heads")
    cache = q.with_dims([batch, heads, Unknown(), hidden // heads])
    return [q.like(), cache, cache]


@contrib("QOrderedAttention")
def ordered_attention(op: Op, x: Tensor) -> Tensor:
    sizes = op.attr("qkv_hidden_sizes")
    return x.with_dims([*x.dims[:2], sizes[2] if sizes else Unknown()])


@contrib("GemmaRotaryEmbedding", dtypes=(1,))
def gemma_rotary_embedding(op: Op, angles: Tensor, q: Tensor, turned: Tensor, k: Tensor) -> list[Tensor]:
    return [q.like(), k.like()]


@contrib("PackedAttention")
def packed_attention(op: Op, x: Tensor, weight: Tensor) -> Tensor:
    return x.with_dims([x.dims[0], _projected_width(op, weight)])


@contrib("PackedMultiHeadAttention")
def packed_multi_head_attention(op: Op, q: Tensor, k: Tensor | None, v: Tensor | None) -> Tensor:
    return q.with_dims([q.dims[0], q.dims[1] * q.dims[3] if v is None else v.dims[1]])


@contrib("RemovePadding", dtypes=(0, DataType.INT32))
def remove_padding(op: Op, x: Tensor) -> list[Tensor]:
    batch, length, hidden = x.dims
    counts = [Tensor(DataType.INT32, dims) for dims in ((batch, length), (batch + 1,), (1,))]
    return [x.with_dims([Unknown(0, batch * length), hidden]), *counts]


@contrib("RestorePadding")
def restore_padding(op: Op, x: Tensor, offsets: Tensor) -> Tensor:
    return x.with_dims([*offsets.dims, x.dims[1]])


@contrib("RelativePositionBias")
def relative_position_bias(op: Op, table: Tensor, query_length: Tensor, key_length: Tensor) -> Tensor:
    return table.with_dims([1, table.dims[1], *sizes_in(query_length), *sizes_in(key_length)])


@contrib("GatedRelativePositionBias")
def gated_position_bias(op: Op, q: Tensor, *rest: Tensor | None) -> Tensor:
    offsets = rest[5] if len(rest) > 5 else None
    batch, length = (offsets or q).dims[:2]
    return q.with_dims([batch, op.attr("num_heads"), length, length])


@axis_map("Attention")
def attention_axes(op: Op, y: Tensor, q: Tensor, k: Tensor, v: Tensor, _: Tensor | None, past: Tensor | None) -> Terms:
    keys = k.dims[-2] + (0 if past is None else past.dims[2])
    s, t = "_" if op.attr("is_causal") else "s", "t" if past is None and op.output_count == 1 else "_"
    queries, values = (f"b_{s}_", f"b_{t}_") if q.rank == 4 else (f"b{s}_", f"b{t}_")
    text = f"{queries},{values},{values},b_{s}{t},b*,b*->{queries},b*,b*,b_{s}_"
    return equation(text, macs=(q.size + y.size) * keys, gate=3)


@axis_map("MultiHeadAttention", domain=MICROSOFT)
def multi_head_axes(
    op: Op, y: Tensor, q: Tensor, k: Tensor | None, v: Tensor | None, *rest: Tensor | None
) -> Terms | None:
    _, padding, _, past = (*rest, *[None] * 4)[:4]
    if k is None or v is None:
        return None
    s, t = "_" if op.attr("unidirectional") else "s", "t" if past is None and op.output_count == 1 else "_"
    values = f"b_{t}_" if k.rank == 4 else f"b{t}_"
    padded = f"b{s}_" if padding is not None and padding.rank == 3 else "b*"
    text = f"b{s}_,{values},{values},,{padded},b_{s}{t},b*,b*->b{s}_,b*,b*,b_{s}_"
    return equation(text, macs=multi_head_macs(op, y, q, k, v, *rest), gate=5)


@axis_map("RotaryEmbedding")
def rotary_axes(op: Op, y: Tensor, x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None) -> Terms:
    own = "bhs_" if x.rank == 4 else "bs_"
    return equation(f"{own},bs_,bs_->{own}" if positions is None else f"{own},,,bs->{own}")


@axis_map("RotaryEmbedding", domain=MICROSOFT)
def contrib_rotary_axes(op: Op, y: Tensor, x: Tensor, positions: Tensor) -> Terms | None:
    """A single position is where every row starts."""
    own = "b_s_" if x.rank == 4 else "bs_"
    is_listed = positions.rank == 2 and all(map(op.table.equal, positions.dims, (x.dims[0], x.dims[-2])))
    return equation(f"{own},bs->{own}" if is_listed else "b*->b*") if is_listed or positions.size == 1 else None


@axis_map("Attention", domain=MICROSOFT)
def projecting_attention_axes(op: Op, y: Tensor, x: Tensor, weight: Tensor, *rest: Tensor | None) -> Terms | None:
    _, mask, past = (*rest, None, None, None)[:3]
    if past is not None or op.output_count > 1 or (mask is not None and not op.table.equal(mask.dims[0], x.dims[0])):
        return None
    return equation("b*,,,b*,,b*->b*", macs=projected_macs(op, y, x, weight, *rest))

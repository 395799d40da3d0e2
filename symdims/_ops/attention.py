"""These are the rules of attention and rotary embeddings. Their multiply-adds count masked positions too."""

from __future__ import annotations

from symdims._algebra.expr import Dim, Expr, product
from symdims._inference.table import SymbolSource
from symdims._ops.axis_maps import AxisSpec, equation
from symdims._ops.creation import sizes_in
from symdims._ops.op import Invalid, Op
from symdims._ops.registry import ANY, FLAG, MICROSOFT, Trait, axis_map, contrib, form, macs, nth, rule
from symdims._ops.tensor import DataType, Tensor, Unknown

LAST_ATTENTION_KERNEL = 24  # ONNX Runtime has a kernel for the standard Attention up to this opset.


def _by_head(x: Tensor, heads: int | None) -> tuple[Dim, ...]:
    """Return the batch, heads, length and head size, whether the heads have an axis or lie side by side."""
    if x.rank == 4:
        return x.dims
    if x.rank != 3 or not heads:
        raise Invalid(f"it cannot find the heads of a tensor of rank {x.rank}")
    batch, length, hidden = x.dims
    return batch, heads, length, hidden // heads


def _same_batch(op: Op, *inputs: Tensor | None) -> None:
    """Demand one batch size, since no attention kernel broadcasts its queries, keys or values."""
    op.equal(*(x.dims[0] for x in inputs if x is not None and x.shape is not None))


def _keys(q: Tensor, k: Tensor | None, past: Tensor | None) -> Dim:
    """Count the keys that each query meets. Packed keys have their length second, like the queries."""
    new = q.dims[1] if k is None else k.dims[2 if k.rank == 4 else 1]
    return new if past is None else past.dims[-2] + new


def _position_labels(op: Op, causal: str, past: Tensor | None) -> tuple[str, str]:
    """Label the positions of the queries and the keys. A causal mask mixes the former, and a cache the latter."""
    queries = "_" if op.attr(causal) else "s"
    keys = "t" if past is None and op.output_count == 1 else "_"
    return queries, keys


@rule(
    "Attention",
    known=form(
        4,
        scale=ANY,
        is_causal=FLAG,
        q_num_heads=ANY,
        kv_num_heads=ANY,
        softcap=ANY,
        softmax_precision=ANY,
        qk_matmul_output_mode=ANY,
    ),
)
def attention(op: Op, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, past_key: Tensor | None) -> list[Tensor]:
    batch, heads, length, _ = _by_head(q, op.attr("q_num_heads"))
    _, kv_heads, new, key_size = _by_head(k, op.attr("kv_num_heads"))
    _, _, values, value_size = _by_head(v, op.attr("kv_num_heads"))
    total = new if past_key is None else past_key.dims[2] + new
    if op.version <= LAST_ATTENTION_KERNEL and q.dtype in (DataType.FLOAT, DataType.FLOAT16):
        _same_batch(op, q, k, v, past_key)
        op.equal(new, values)
    else:  # ONNX Runtime runs the operator's function body, which broadcasts
        shapes = [(batch, heads, length), (k.dims[0], 1, 1), (v.dims[0], 1, 1)]
        batch, heads, length = op.broadcast(*shapes, mask.dims[:-1] if mask else ())
    y = q.with_dims([batch, length, heads * value_size])
    if q.rank == 4:
        y = q.with_dims([batch, heads, length, value_size])
    return [
        y,
        k.with_dims([k.dims[0], kv_heads, total, key_size]),
        v.with_dims([v.dims[0], kv_heads, total, value_size]),
        q.with_dims([batch, heads, length, total]),
    ]


@axis_map("Attention")
def attention_axes(
    op: Op, y: Tensor, q: Tensor, k: Tensor, v: Tensor, _: Tensor | None, past: Tensor | None
) -> AxisSpec:
    s, t = _position_labels(op, "is_causal", past)
    queries, values = f"b{s}_", f"b{t}_"
    if q.rank == 4:
        queries, values = f"b_{s}_", f"b_{t}_"
    text = f"{queries},{values},{values},b_{s}{t},b*,b*->{queries},b*,b*,b_{s}_"
    return equation(text, macs=(q.size + y.size) * _keys(q, k, past), gate=3)


@contrib("MultiHeadAttention", known=form(8, num_heads=ANY, scale=ANY, unidirectional=FLAG, mask_filter_value=ANY))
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
    if k is None or v is None:  # They are packed into one tensor.
        width = q.dims[2] * q.dims[4] if q.rank == 5 else q.dims[2]
        return [q.with_dims([batch, length, width]), *vague]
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


@axis_map("MultiHeadAttention", domain=MICROSOFT)
def multi_head_axes(
    op: Op, y: Tensor, q: Tensor, k: Tensor | None, v: Tensor | None, *rest: Tensor | None
) -> AxisSpec | None:
    if k is None or v is None:
        return None
    padding, past = nth(rest, 1), nth(rest, 3)
    s, t = _position_labels(op, "unidirectional", past)
    values = f"b_{t}_" if k.rank == 4 else f"b{t}_"
    padded = f"b{s}_" if padding is not None and padding.rank == 3 else "b*"
    text = f"b{s}_,{values},{values},,{padded},b_{s}{t},b*,b*->b{s}_,b*,b*,b_{s}_"
    return equation(text, macs=multi_head_macs(op, y, q, k, v, *rest), gate=5)


@macs("MultiHeadAttention", domain=MICROSOFT)
def multi_head_macs(op: Op, y: Tensor, q: Tensor, k: Tensor | None, *rest: Tensor | None) -> Dim:
    """A cache that is filled in place counts at its capacity."""
    past, length = nth(rest, 4), nth(rest, 6)
    keys = past.dims[2] if past is not None and length is not None else _keys(q, k, past)
    return (y.size + (y if k is None else q).size) * keys


def _projected_width(op: Op, weight: Tensor) -> Dim:
    """Return the width of the values, and so of the result, where the node projects them itself."""
    sizes: tuple[int, ...] = op.attr("qkv_hidden_sizes", ())
    return sizes[2] if sizes else weight.dims[1] // 3


def _projected_keys(op: Op, x: Tensor, past: Tensor | None) -> Dim:
    """Count the keys of a node that projects its input itself. A shared buffer counts at its capacity."""
    if past is None:
        return x.dims[1]
    if op.attr("past_present_share_buffer"):
        return past.dims[3]
    return past.dims[3] + x.dims[1]


def _projected_attention(op: Op, x: Tensor, weight: Tensor, past: Tensor | None) -> list[list[Dim]]:
    """Return the dims of the result and of the cache, where the node projects its input itself."""
    batch, length, _ = x.dims
    heads = op.attr("num_heads")
    hidden = _projected_width(op, weight)
    return [[batch, length, hidden], [2, batch, heads, _projected_keys(op, x, past), hidden // heads]]


@contrib("Attention", "DecoderMaskedSelfAttention")
def attention_with_weights(
    op: Op, x: Tensor, weight: Tensor, bias: Tensor | None, padding: Tensor | None, past: Tensor | None
) -> list[Tensor]:
    return [x.with_dims(dims) for dims in _projected_attention(op, x, weight, past)]


@contrib("QAttention", dtypes=(3,))
def quantized_attention(op: Op, x: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, *rest: Tensor) -> list[Tensor]:
    return [scale.with_dims(dims) for dims in _projected_attention(op, x, weight, past=nth(rest, 4))]


@axis_map("Attention", domain=MICROSOFT)
def projecting_attention_axes(op: Op, y: Tensor, x: Tensor, weight: Tensor, *rest: Tensor | None) -> AxisSpec | None:
    mask, past = nth(rest, 1), nth(rest, 2)
    if past is not None or op.output_count > 1:
        return None
    if mask is not None and not op.table.equal(mask.dims[0], x.dims[0]):
        return None
    return equation("b*,,,b*,,b*->b*", macs=projected_macs(op, y, x, weight, *rest))


@macs("Attention", "QAttention", "DecoderMaskedSelfAttention", domain=MICROSOFT)
def projected_macs(op: Op, y: Tensor, x: Tensor, weight: Tensor, *rest: Tensor | None) -> Dim:
    past = nth(rest, 6 if op.type == "QAttention" else 2)
    per_key = (weight.dims[1] + y.dims[2]) // 2  # This is the width of the keys plus that of the values.
    return product(x.dims[:2]) * (weight.size + per_key * _projected_keys(op, x, past))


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
    size = hidden // heads
    if k is None:  # The queries, keys and values are packed into one tensor.
        size = hidden // (heads + 2 * kv_heads)
        hidden = heads * size
    total = capacity = total_length.as_size
    if past_key is not None:
        # A cache that is longer than needed keeps its length.
        capacity = past = past_key.dims[2]
        if not op.attr("sliding_window_cache", 0):
            capacity = Unknown(past) if isinstance(total, Unknown) else op.max(past, total)
        size = past_key.dims[3] if op.attr("kv_cache_bit_width") else op.equal(size, past_key.dims[3])
    present = cache.with_dims([batch, kv_heads, capacity, size])
    return [q.with_dims([batch, length, hidden]), present, present, q.with_dims([batch, heads, length, total])]


@macs("GroupQueryAttention", domain=MICROSOFT)
def group_query_macs(op: Op, y: Tensor, q: Tensor, k: Tensor | None, *rest: Tensor | None) -> Dim:
    _, past, _, _, total = rest[:5]
    keys = total and total.as_size
    if not isinstance(keys, int | Expr) or op.table.source(keys) is not SymbolSource.INPUT:
        keys = _keys(q, k, past)  # The total length is fed, so the cache counts as full.
    return 2 * y.size * keys


@rule("RotaryEmbedding", known=form(4, interleaved=FLAG, num_heads=ANY, rotary_embedding_dim=ANY))
@contrib("RotaryEmbedding", known=form(4, interleaved=FLAG, num_heads=ANY, rotary_embedding_dim=ANY, scale=ANY))
@contrib("MRotaryEmbedding", traits=Trait.NO_MACS)
def rotary_embedding(op: Op, x: Tensor) -> Tensor:
    return x.like()


@axis_map("RotaryEmbedding")
def rotary_axes(op: Op, y: Tensor, x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None) -> AxisSpec:
    own = "bhs_" if x.rank == 4 else "bs_"
    return equation(f"{own},bs_,bs_->{own}" if positions is None else f"{own},,,bs->{own}")


@axis_map("RotaryEmbedding", domain=MICROSOFT)
def contrib_rotary_axes(op: Op, y: Tensor, x: Tensor, positions: Tensor) -> AxisSpec | None:
    own = "b_s_" if x.rank == 4 else "bs_"
    if positions.rank == 2 and all(map(op.table.equal, positions.dims, (x.dims[0], x.dims[-2]))):
        return equation(f"{own},bs->{own}")
    if positions.size == 1:  # Every row starts at that position.
        return equation("b*->b*")
    return None


@rule("FlexAttention", domain="ai.onnx.preview")
def flex_attention(op: Op, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return q.with_dims([*q.dims[:3], v.dims[3]])


@macs("FlexAttention", domain="ai.onnx.preview")
def flex_macs(op: Op, y: Tensor, q: Tensor, k: Tensor) -> Dim:
    return (q.size + y.size) * k.dims[2]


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
    y = q.like()
    if k is None:
        y = q.with_dims([*q.dims[:2], q.dims[2] // 3])
    caches = [cache.like() for cache in rest[3:5] if cache is not None]
    if not caches or not op.attr("past_present_share_buffer", 0):
        caches = [Tensor(q.dtype)] * 2
    return [y, *caches]


@macs("DecoderMaskedMultiHeadAttention", domain=MICROSOFT)
def decoder_macs(op: Op, y: Tensor, q: Tensor, k: Tensor | None, *rest: Tensor | None) -> Dim:
    """The cache counts at its capacity."""
    past = nth(rest, 3)
    return 2 * y.size * (_keys(q, k, None) if past is None else past.dims[2])


@contrib("DecoderAttention")
def cached_attention(op: Op, q: Tensor) -> list[Tensor]:
    """The length comes first here. Flags that are fed at run time determine how long the caches become."""
    _, batch, hidden = q.dims
    heads = op.attr("num_heads")
    cache = q.with_dims([batch, heads, Unknown(), hidden // heads])
    return [q.like(), cache, cache]


@contrib("QOrderedAttention")
def ordered_attention(op: Op, x: Tensor) -> Tensor:
    sizes = op.attr("qkv_hidden_sizes")
    return x.with_dims([*x.dims[:2], sizes[2] if sizes else Unknown()])


@contrib("GemmaRotaryEmbedding", dtypes=(1,), traits=Trait.NO_MACS)
def gemma_rotary_embedding(op: Op, angles: Tensor, q: Tensor, rotated: Tensor, k: Tensor) -> list[Tensor]:
    return [q.like(), k.like()]


@contrib("PackedAttention")
def packed_attention(op: Op, x: Tensor, weight: Tensor) -> Tensor:
    return x.with_dims([x.dims[0], _projected_width(op, weight)])


@macs("PackedAttention", domain=MICROSOFT)
def packed_macs(op: Op, y: Tensor, x: Tensor, weight: Tensor, bias: Tensor, offsets: Tensor) -> Dim:
    return x.dims[0] * (weight.size + (weight.dims[1] + y.dims[1]) // 2 * offsets.dims[1])


@contrib("PackedMultiHeadAttention")
def packed_multi_head_attention(op: Op, q: Tensor, k: Tensor | None, v: Tensor | None) -> Tensor:
    return q.with_dims([q.dims[0], q.dims[1] * q.dims[3] if v is None else v.dims[1]])


@macs("PackedMultiHeadAttention", domain=MICROSOFT)
def packed_multi_head_macs(op: Op, y: Tensor, q: Tensor, k: Tensor | None, v: Tensor, _: Tensor, at: Tensor) -> Dim:
    return (y.size + (y if k is None else q).size) * at.dims[1]


@contrib("RemovePadding", dtypes=(0, DataType.INT32), traits=Trait.NO_MACS)
def remove_padding(op: Op, x: Tensor) -> list[Tensor]:
    batch, length, hidden = x.dims
    counts = [Tensor(DataType.INT32, dims) for dims in ((batch, length), (batch + 1,), (1,))]
    return [x.with_dims([Unknown(0, batch * length), hidden]), *counts]


@contrib("RestorePadding", traits=Trait.NO_MACS)
def restore_padding(op: Op, x: Tensor, offsets: Tensor) -> Tensor:
    return x.with_dims([*offsets.dims, x.dims[1]])


@contrib("RelativePositionBias", traits=Trait.NO_MACS)
def relative_position_bias(op: Op, table: Tensor, query_length: Tensor, key_length: Tensor) -> Tensor:
    return table.with_dims([1, table.dims[1], *sizes_in(query_length), *sizes_in(key_length)])


@contrib("GatedRelativePositionBias")
def gated_position_bias(op: Op, q: Tensor, *rest: Tensor | None) -> Tensor:
    offsets = nth(rest, 5)
    batch, length = (offsets or q).dims[:2]
    return q.with_dims([batch, op.attr("num_heads"), length, length])


@macs("GatedRelativePositionBias", domain=MICROSOFT)
def gated_bias_macs(op: Op, y: Tensor, q: Tensor, bias: Tensor, positions: Tensor, weight: Tensor) -> Dim:
    return q.size * weight.dims[1]

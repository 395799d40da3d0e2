"""The patterns of docs/attention.md."""

import numpy as np

from tests.patterns.builder import END, pattern

SIZE = 4


def keep(rng, shape):
    """Some rows are masked completely."""
    return (rng.random(shape) < 0.7) & (rng.random([*shape[:-1], 1]) < 0.7)


def swapped(g, x, rank=4):
    return g.Transpose(x, perm=[*range(rank - 2), rank - 1, rank - 2])


def split_heads(g, x, heads):
    computed = g.chance(0.4)
    target = g.vector(g.size(x, 0), g.size(x, 1), heads, SIZE) if computed else [0, 0, heads, g.mostly(SIZE, -1)]
    return g.Transpose(g.Reshape(x, target), perm=[0, 2, 1, 3])


def merge_heads(g, x, heads):
    return g.Reshape(g.Transpose(x, perm=[0, 2, 1, 3]), [0, 0, heads * SIZE]) if g.chance(0.7) else x


def repeat_heads(g, x, heads, group):
    if group == 1:
        return x
    axis = g.mostly(2, 1)  # 1 repeats them in another order
    copies = [group if each == axis else 1 for each in range(5)]
    repeated = g.op(g.pick("Expand", "Tile"), g.Unsqueeze(x, axes=[axis]), copies)
    return g.Reshape(repeated, g.vector(g.size(x, 0), heads * group, g.size(x, 2), SIZE))


def operands(g, sources=("heads", "hidden", "layers", "packed")):
    """Query, key and value as [batch, heads, length, size]; the heads, the key length, and the cache's outputs."""
    few, group = g.pick((2, 1), (2, 1), (2, 2), (1, 3), (1, 1))
    counts, source = [few * group, few, few], g.pick(*sources)
    length = "seq" if source in ("layers", "packed") else g.pick("seq", "keys")
    dims = list(zip(["batch", *[g.mostly("batch", 1, "other")] * 2], counts, ["seq", length, length]))
    if source == "heads":
        q, k, v = (g.input(*each, SIZE) for each in dims)
    elif source == "hidden":
        q, k, v = (split_heads(g, g.input(batch, n, heads * SIZE), heads) for batch, heads, n in dims)
    elif source == "packed":
        widths = [heads * SIZE for heads in counts]
        packed = g.input("batch", "seq", 8) @ g.weight(8, sum(widths)) + g.weight(sum(widths))
        q, k, v = (split_heads(g, y, n) for y, n in zip(g.Split(packed, split=widths, axis=2, outputs=3), counts))
    else:
        x, biased = g.input("batch", "seq", 8), g.chance(0.7)
        layers = [x @ g.weight(8, heads * SIZE) for heads in counts]
        q, k, v = (split_heads(g, y + g.weight(n * SIZE) if biased else y, n) for y, n in zip(layers, counts))
    present = []
    if g.chance(0.4):
        k, v = present = [g.Concat(g.input(dims[1][0], few, "past", SIZE), new, axis=2) for new in (k, v)]
        length = f"past + {length}"
    if few > 1 or g.chance(0.5):
        k, v = (repeat_heads(g, each, few, group) for each in (k, v))
    return q, k, v, few * group, length, present if g.chance(0.8) else []


def fill(g):
    g.loudest = 3.0  # scores are taken to be far smaller than the fill
    lowest = float(np.finfo(g.dtype).min)
    return g.pick(lowest, lowest, -np.inf, -1e4, *([] if g.dtype == np.float16 else [-1e9, -1e6]))


def mask_dims(g, heads, length):
    batch = g.mostly("batch", "masks")
    return g.pick([batch, 1, "seq", length], [batch, 1, 1, length], ["seq", length], [1, heads, "seq", length])


def causal(g, scores):
    rows, columns = (g.Range(0, g.Gather(g.Shape(scores), axis), 1) for axis in (-2, -1))
    return g.Less(columns, g.Unsqueeze(rows, axes=[1]) + g.mostly(1, 0))


def additive_mask(g, dims):
    low = fill(g)
    if g.chance(0.5):
        return g.input(*dims, draw=lambda rng, shape: np.where(keep(rng, shape), 0, low))
    if g.chance(0.5) or low == -np.inf:
        return g.Where(g.input(*dims, dtype=bool, draw=keep), 0.0, low)
    return (1.0 - g.cast(g.input(*dims, dtype=np.int64, draw=keep), g.dtype)) * low


def multiplied(g, scores, dims):
    mask = g.input(*dims, dtype=g.pick(bool, bool, np.int64), draw=keep)
    kept, low = g.cast(mask, g.dtype), g.mostly(fill(g), -3.0)
    other = g.mostly(lambda: kept, lambda: g.cast(g.input(*dims, dtype=bool, draw=keep), g.dtype))()
    return scores * kept + (1.0 - other) * low if g.chance(0.5) else scores * kept - (1.0 - other) * -low


def masked(g, scores, dims):
    return g.pick(
        lambda: scores + additive_mask(g, dims),
        lambda: g.Sum(scores, additive_mask(g, dims)),
        lambda: scores + g.input(*dims),
        lambda: scores - g.input(*dims),
        lambda: scores + g.input(*dims) + additive_mask(g, dims),
        lambda: g.Where(causal(g, scores), scores, fill(g)),
        lambda: g.Where(g.input(*dims, dtype=bool, draw=keep), scores, fill(g)),
        lambda: g.Where(g.Not(g.input(*dims, dtype=bool, draw=keep)), fill(g), scores),
        lambda: multiplied(g, scores, dims),
        lambda: g.Max(scores + additive_mask(g, dims), float(np.finfo(g.dtype).min)),
    )()


def softmax(g, scores):
    if g.chance(0.15):
        scores -= g.ReduceMax(scores, axes=[-1])
    if g.dtype != np.float32 and g.chance(0.4):
        weights = g.cast(g.Softmax(g.cast(scores, np.float32), axis=3), g.dtype)
    else:
        weights = g.Softmax(scores, axis=g.pick(3, -1))
    weights = g.Where(g.IsNaN(weights), 0.0, weights) if g.chance(0.3) else weights
    return g.Dropout(weights) if g.chance(0.1) else weights


@pattern(makes="MultiHeadAttention Attention", weight=7)
def attention(g):
    q, k, v, heads, length, present = operands(g)
    scaled, scale = g.pick("operands", "scores", "scores", "scores", "masked", None), g.mostly(0.5, 0.3, 3.0, -0.5)
    q, k = (q * scale, k * scale) if scaled == "operands" else (q, k)
    einsum = g.chance(0.15)
    scores = g.Einsum(q, k, equation="bhqd,bhkd->bhqk") if einsum else q @ swapped(g, k)
    if scaled == "scores":
        scores = scores * g.mostly(scale, g.weight(heads, 1, 1)) if g.chance(0.5) else scores / (1 / scale)
    scores = g.mostly(lambda: scores, lambda: scores, lambda: g.Tanh(scores) * 2.0, lambda: g.Min(scores, 1.0))()
    for _ in range(g.pick(0, 1, 1, 1, 2)):
        scores = masked(g, scores, mask_dims(g, heads, length))
    weights = softmax(g, scores * scale if scaled == "masked" else scores)
    if einsum:
        mixed = g.Einsum(weights, v, equation="bhqk,bhkd->bhqd")
    else:
        mixed = weights @ v if g.chance(0.85) else swapped(g, swapped(g, v) @ swapped(g, weights))
    return [merge_heads(g, mixed, heads), *present]


@pattern(makes="MultiHeadAttention Attention")
def attention_without_heads(g):
    lead = g.pick(["batch"], [], ["batch", "windows", 2])
    q, k, v = g.input(*lead, "seq", SIZE), g.input(*lead, "keys", SIZE), g.input(*lead, "keys", g.mostly(SIZE, 6))
    rank = len(lead) + 2
    outer, g.dtype = g.dtype, g.pick(g.dtype, np.float32)
    q, k = (x if g.dtype == outer else g.cast(x, g.dtype) for x in (q, k))
    scores = q @ swapped(g, k, rank) * 0.5
    scores = masked(g, scores, [*lead[g.pick(0, 1) :], "seq", "keys"]) if g.chance(0.6) else scores
    weights = g.Softmax(scores, axis=rank - 1)
    weights, g.dtype = weights if g.dtype == outer else g.cast(weights, outer), outer
    return weights @ v


@pattern(makes="MultiHeadAttention Attention")
def attention_with_heads_in_batch(g):
    q, k, v, heads, length, present = operands(g)
    batch, seq, keys = g.size(q, 0), g.size(q, 2), g.size(k, 2)
    q, k, v = (g.Reshape(x, g.vector(g.size(x, 0) * g.size(x, 1), g.size(x, 2), SIZE)) for x in (q, k, v))
    scores = q * 0.5 @ swapped(g, k, 3)
    if g.chance(0.6):
        scores = masked(g, g.Reshape(scores, g.vector(batch, heads, seq, keys)), mask_dims(g, heads, length))
        scores = g.Reshape(scores, g.vector(batch * [heads], seq, keys))
    mixed = g.Reshape(g.Softmax(scores, axis=2) @ v, g.vector(*g.mostly([batch, heads], [heads, batch]), seq, SIZE))
    return [merge_heads(g, mixed, heads), *present]


@pattern(makes="MultiHeadAttention Attention", weight=2)
def attention_masked_afterwards(g):
    q, k, v, heads, length, present = operands(g)
    scores, dims = q @ swapped(g, k) * 0.5, mask_dims(g, heads, length)
    mask, is_renormalised = g.input(*dims, dtype=bool, draw=keep), g.chance(0.3)
    scores = g.mostly(lambda: scores, lambda: masked(g, scores, dims), lambda: scores + g.weight(heads, 1, 1))()
    if not is_renormalised:
        scores = g.Where(mask, scores, fill(g)) if g.chance(0.6) else scores + g.Where(mask, 0.0, fill(g))
    weights = softmax(g, scores)
    mask = g.mostly(lambda: mask, lambda: g.Not(mask), lambda: g.input(*dims, dtype=bool, draw=keep))()
    weights = weights * g.cast(mask, g.dtype) if g.chance(0.5) else g.Where(g.Not(mask), g.mostly(0.0, 1.0), weights)
    if is_renormalised:
        total = g.ReduceSum(weights, axes=[g.mostly(3, 2)])
        is_open = g.Greater(total, g.mostly(0.0, 0.5))
        weights = weights / g.Where(is_open, total, g.mostly(1.0, 0.0))
        weights = g.Where(is_open, weights, g.mostly(0.0, 1.0)) if g.chance(0.7) else weights
    return [merge_heads(g, weights @ v, heads), *present]


@pattern(makes="MultiHeadAttention Attention")
def attention_with_sinks(g):
    q, k, v, heads, length, present = operands(g)
    scores = q @ swapped(g, k) * 0.5
    scores = masked(g, scores, mask_dims(g, heads, length)) if g.chance(0.7) else scores
    sinks = g.Expand(g.weight(1, heads, 1, 1), g.vector(g.size(q, 0), 1, g.size(q, 2), 1))
    weights = softmax(g, g.Concat(*g.mostly([scores, sinks], [sinks, scores]), axis=g.pick(3, -1)))
    return [merge_heads(g, g.cut(weights, *g.mostly((0, -1), (1, END))) @ v, heads), *present]


@pattern(makes="MultiHeadAttention Attention", weight=2)
def attention_by_einsum(g):
    few, group, order = g.pick(1, 2), g.pick(1, 2, 3), g.pick("btkgs", "bkgts", "bgkts", "bskgt", "kgbts")
    q, k, v = g.input("batch", "seq", few, group, SIZE), *(g.input("batch", "keys", few, SIZE) for _ in range(2))
    scores = g.Einsum(q * 0.5, k, equation=f"btkgh,bskh->{order}")
    if g.chance(0.5):
        moved = "".join(g.random.sample(order, len(order)))
        scores, order = g.Transpose(scores, perm=[order.index(label) for label in moved]), moved
    dims = {"b": "batch", "t": g.pick("seq", 1), "s": "keys", "k": g.pick(1, few), "g": g.pick(1, group)}
    if g.chance(0.7):
        mask = g.input(*[dims[label] for label in order], dtype=bool, draw=keep)
        scores = g.Where(mask, scores, fill(g))
    weights = g.Softmax(scores, axis=order.index(g.mostly("s", "t", "g")))
    return g.Einsum(weights, v, equation=f"{order},bskh->{g.pick('btkgh', 'bkgth')}")


@pattern(makes="Softmax")
def attention_softmax_spelled_out(g):
    x, axis = g.input("batch", "seq", "seq"), g.pick(1, 2, 2)
    peak = g.Unsqueeze(g.ReduceMax(x, axes=[g.mostly(axis, 1)], keepdims=0), axes=[g.mostly(axis, 1, 2)])
    peak = g.Max(peak, g.mostly(-np.inf, 200.0)) if g.chance(0.5) else peak
    if g.chance(0.4):
        x, peak, axis = swapped(g, x, 3), g.mostly(swapped(g, peak, 3), peak), 3 - axis
    powers = g.Exp(x - peak)
    return powers / g.ReduceSum(powers, axes=[g.mostly(axis, 0, 1)])


@pattern(drops="Transpose Expand Tile", weight=3)
def standard_attention(g):
    g.opset = max(g.opset, g.pick(23, 24, 25))
    q, k, v, heads, length, present = operands(g, g.mostly(["hidden", "layers", "packed"], ["heads"]))
    dims = g.pick(["batch", 1, "seq", length], ["seq", length])
    mask = g.pick(lambda: None, lambda: g.input(*dims, dtype=bool, draw=keep), lambda: additive_mask(g, dims))()
    extras = {
        "is_causal": 1,
        "scale": 0.3,
        "softcap": 2.0,
        "softmax_precision": g.pick(1, 10, 11),
        "left_window_size": g.pick(0, 1),
        "right_window_size": g.pick(0, 1),
    }
    chosen = {key: value for key, value in extras.items() if g.chance(0.2)}
    if g.chance(0.1):
        chosen["nonpad_kv_seqlen"] = g.input("batch", dtype=np.int64, draw=lambda rng, shape: rng.integers(1, 3, shape))
    return [merge_heads(g, g.Attention(q, k, v, mask, **chosen), heads), *present]

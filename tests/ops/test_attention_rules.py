"""Attention, rotary embeddings, and the fused operators around them."""

import itertools

import numpy as np
import pytest

import symdims
from tests.ops.operator_cases import Case, table
from tests.support import feed, parse, session

QKV = "float[a,s,16] q, float[b,t,16] k, float[c,u,24] v"
PAST = "float[b,2,p,8] pk, float[b,2,p,12] pv"
GROUPED = "float[b,2,p,8] pk, float[b,2,p,8] pv, int32[b] lengths, float[t] mask"
TOTAL = "n = Size(mask) \n total = Cast<to=6>(n) \n"
LENGTHS = {"lengths": lambda b, t, **_: [t - 1] * b}
TABLES = {"cos": (16, 4), "sin": (16, 4)}
EMBEDDINGS = {"words": (5, 8), "places": (16, 8), "gamma": (8,), "beta": (8,)}


@table(
    Case(QKV, "y = Attention<q_num_heads=2, kv_num_heads=2>(q, k, v)", 23),
    Case(
        f"float[b,s,32] q, float[b,t,16] k, float[b,t,24] v, {PAST}",
        "y, nk, nv, qk = Attention<q_num_heads=4, kv_num_heads=2>(q, k, v, , pk, pv)",
        23,
    ),
    Case("float[b,4,s,d] q, float[b,2,t,d] k, float[b,2,t,e] v", "y, nk, nv, qk = Attention(q, k, v)", 24),
    Case(QKV, "y, nk, nv = @MultiHeadAttention<num_heads=2>(q, k, v)"),
    Case(
        "float[a,s,16] q, float[b,t,16] k, float[c,2,p,8] past",
        "y, nk, nv = @MultiHeadAttention<num_heads=2>(q, k, k, , , , past, past)",
    ),
    Case(
        "float[b,s,16] q, float[b,2,t,8] k, float[1,1,s,m] mask",
        "y = @MultiHeadAttention<num_heads=2>(q, k, k, , , mask)",
    ),
    Case("float[b,s,5] x", "y = @Attention<num_heads=2, qkv_hidden_sizes=[8,8,6]>(x, w, c)", w=(5, 22), c=(22,)),
    Case(
        "float[b,s,5] x, float[2,b,2,p,4] past",
        "y, present = @Attention<num_heads=2>(x, w, c, , past)",
        w=(5, 24),
        c=(24,),
    ),
    Case(
        "uint8[b,s,5] x, float[2,b,2,p,4] past",
        "y, present = @QAttention<num_heads=2>(x, w, c, one, one, , , , past)",
        w=np.ones((5, 24), "u1"),
        c=(24,),
        one=(),
        nonzero="b",
    ),
    Case(
        f"float[b,s,32] q, float[b,s,16] k, float[b,s,16] v, {GROUPED}",
        TOTAL + "y, nk, nv = @GroupQueryAttention<num_heads=4, kv_num_heads=2>(q, k, v, pk, pv, lengths, total)",
        nonzero="b",
        values=LENGTHS,
    ),
    Case(
        f"float[b,s,64] q, {GROUPED}",
        TOTAL + "y, nk, nv, qk = @GroupQueryAttention<num_heads=4, kv_num_heads=2, qk_output=1>"
        "(q, , , pk, pv, lengths, total)",
        nonzero="b",
        values=LENGTHS,
    ),
    Case(
        "float[b,s,64] q, int32[b] lengths, float[t] mask",
        TOTAL + "y, nk, nv = @GroupQueryAttention<num_heads=4, kv_num_heads=2>(q, , , , , lengths, total)",
        nonzero="b",
        values=LENGTHS,
    ),
    Case(
        "float[b,s,16] q, float[b,t,16] k, float[b,2,p,8] past, float[b,1,s,m] mask",
        "y, nk, nv = @MultiHeadAttention<num_heads=2>(q, k, k, , , mask, past, past)",
        also=[{"b": b, "s": 2, "t": 2, "p": p, "m": p + 2} for b, p in ((1, 0), (2, 3))],
    ),
    Case(
        "float[b,1,16] q, float[b,2,p,8] past",
        "y, nk, nv = @DecoderMaskedMultiHeadAttention<num_heads=2, past_present_share_buffer=1>"
        "(q, q, q, , , past, past, used)",
        used=np.int32([2]),
    ),
    Case("float[b,2,s,8] x, int64[b,s] at", "y = RotaryEmbedding(x, cos, sin, at)", 23, **TABLES),
    Case("float[b,s,16] x, int64[b,s] at", "y = @RotaryEmbedding(x, at, cos, sin)", **TABLES),
    Case(
        "float[b,s,8] x, float[c,t,8] skip",
        "y, mean, deviation, total = @SkipLayerNormalization(x, skip, gamma)",
        nonzero="c",
        gamma=(8,),
    ),
    Case(
        "float[s,8] x, float[s,8] skip",
        'y, "", "", total = @SkipSimplifiedLayerNormalization(x, skip, gamma)',
        gamma=(8,),
    ),
    Case(
        "int32[b,s] ids",
        "y, index, total = @EmbedLayerNormalization(ids, , words, places, , gamma, beta, ids)",
        **EMBEDDINGS,
    ),
    Case(
        "float[b,s,16] x, int64[3,b,s] at",
        "y = @MRotaryEmbedding<num_heads=2, mrope_section=[2,1,1]>(x, at, cos, sin)",
        **TABLES,
    ),
    Case(
        "float[n,16] x, float[n,2] router",
        'y = @QMoE<k=1, expert_weight_bits=8, activation_type="swiglu", swiglu_fusion=1>'
        "(x, router, up, up_scales, , down, down_scales)",
        up=np.ones((2, 32, 16), "u1"),
        up_scales=(2, 32),
        down=np.ones((2, 16, 16), "u1"),
        down_scales=(2, 16),
    ),
    Case("float[b,s,8] x", "y = @BiasGelu(x, bias)", bias=(8,)),
    *(Case("float[b,s] x", f"y = @{name}(x)") for name in ("Gelu", "FastGelu", "QuickGelu", "ScaledSiLU", "Trilu")),
    Case("float[b,s,8] x, float[b,s,1] gate", "y = @GatedAdd(x, x, gate)"),
    Case("float[b,s,8] x", "y = @GatedRMSNorm(x, scale, x)", scale=(8,)),
    Case("float[b,s,8] x", "y = @BranchwiseRMSNorm<num_branches=2>(x, scale)", scale=(8,)),
    Case("float[b,s,2] x", "decay, beta = @LinearAttentionGate(x, c, c, x)", c=(2,)),
    Case(
        "float[n,8] x, float[n,2] router",
        'y = @MoE<k=1, activation_type="relu">(x, router, up, , down)',
        up=(2, 8, 8),
        down=(2, 8, 8),
    ),
)
def test_rule_agrees_with_onnx_runtime(case):
    case.check()


@pytest.mark.parametrize("past", [0, 3])
def test_a_grouped_cache_must_have_the_size_of_a_head(past):
    model = parse("""g (float[1,1,16] q, float[1,2,p,d] c, int32[1] lengths, int32 total) => (float[1,1,16] y) {
        y, k, v = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=2>(q, q, q, c, c, lengths, total) }""")
    analysis, numbers = symdims.analyze(model), {"lengths": np.int32([past]), "total": np.array(past + 1, np.int32)}
    for size in (4, 8, 16):
        try:
            runs = bool(session(model).run(None, feed(model, p=past, d=size) | numbers))
        except Exception:
            runs = False
        assert runs == (size == 8) == (not analysis.violations({"d": size}))


@pytest.mark.parametrize("op", ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
@pytest.mark.parametrize("skip", ["c,t,e", "t,e"])
def test_a_skip_must_have_the_last_two_dims(op, skip):
    text = f"g (float[b,s,4] x, float[{skip}] k) => (float[b,s,4] y) {{ y = com.microsoft.{op}(x, k, w) }}"
    analysis = symdims.analyze(model := parse(text, w=(4,)))
    for b, s, t, e in itertools.product((0, 2), (0, 1, 3), (0, 1, 3), (1, 4)):
        try:
            runs = bool(session(model).run(None, feed(model, b=b, s=s, c=b, t=t, e=e)))
        except Exception:
            runs = False
        assert runs == (not analysis.violations({"b": b, "s": s, "t": t, "e": e})), (b, s, t, e)

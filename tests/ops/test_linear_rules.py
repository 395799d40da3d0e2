"""Matrix products, Einsum, normalizations and recurrent operators."""

import numpy as np

from tests.ops.operator_cases import Case, table


@table(
    Case("float[a,m,k] x, float[b,j,n] w", "y = MatMul(x, w)"),
    Case("float[k] x, float[b,j,n] w", "y = MatMul(x, w)"),
    Case("float[k,m] x, float[n,j] w, float[c] bias", "y = Gemm<transA=1, transB=1>(x, w, bias)"),
    Case("float[m,k] x, float[n,j] w, float[c] bias", 'y = @FusedGemm<transB=1, activation="Relu">(x, w, bias)'),
    Case("float[a,k,m] x, float[b,n,j] w", "y = @FusedMatMul<transA=1, transB=1>(x, w)"),
    Case("float[m,a,2,k] x, float[n,b,2,j] w", "y = @FusedMatMul<transBatchA=1, transBatchB=1, transB=1>(x, w)"),
    Case("float[k] x, float[n,j] w", "y = @TransposeMatMul<transA=1, transB=1>(x, w)"),
    Case("float[m,k] x, float[n,k] w", 'y = @CDist<metric="euclidean">(x, w)'),
    Case("float[b,m,n] x", "y = Det(x)"),
    Case("float[b,n,n] x", "y = @Inverse(x)"),
    Case("float[a,m,k] x, float[b,j,n] w", 'y = Einsum<equation="bik, bkj -> bij">(x, w)'),
    Case("float[a,c,m,k] x, float[b,d,j] w", 'y = Einsum<equation="...ik,...k">(x, w)'),
    Case("float[a,m,n] x", 'y = Einsum<equation="...ii->...i">(x)'),
    Case("float[a,b,c] x", 'y = Einsum<equation="cab">(x)'),
    Case("float[a] x, float[b] w, float[c] v", 'y = Einsum<equation="i,i,j->">(x, w, v)'),
    Case("float[n,c,w] x, float[d] scale", "y = InstanceNormalization(x, scale, scale)"),
    Case("float[n,c,w] x, float[d] s", "y = BatchNormalization(x, s, s, s, s)"),
    Case("float[b,s,h] x, float[g] scale", "y, mean, deviation = LayerNormalization(x, scale)"),
    Case("float[b,s,h] x, float[s,h] scale", "y = RMSNormalization<axis=1>(x, scale)", 23),
    Case("float[b,s] x", "y = Softmax(x)"),
    Case("float[b,s] x", "y = BitCast<to=6>(x)", 26),
    Case("float[s,b,i] x", "y, h = RNN<hidden_size=3>(x, w, r)", w=(1, 3, 4), r=(1, 3, 3)),
    Case(
        "float[s,b,i] x, float[2,c,3] h0",
        'y, h = GRU<hidden_size=3, direction="bidirectional">(x, w, r, , , h0)',
        w=(2, 9, 4),
        r=(2, 9, 3),
        nonzero="s",
    ),
    Case(
        "float[s,b,i] x, int32[c] lengths",
        "y, h, cell = LSTM<hidden_size=3>(x, w, r, , lengths)",
        w=(1, 12, 4),
        r=(1, 12, 3),
    ),
    Case(
        "float[s,b,4] x",
        "y, h, cell = @DynamicQuantizeLSTM<hidden_size=3>(x, w, r, , , , , , scale, zero, scale, zero)",
        w=np.ones((1, 4, 12), "u1"),
        r=np.ones((1, 3, 12), "u1"),
        scale=(1,),
        zero=np.zeros(1, "u1"),
        nonzero="b",
    ),
    Case("float[b,3,s] x", "y, state = @CausalConvWithState<dilation=2>(x, w)", w=(3, 1, 4)),
    Case("float[b,3,s] x, float[b,3,3] past", "y, state = @CausalConvWithState(x, w, , past)", w=(3, 1, 4)),
    Case("float[b,3,s] x", "y, state = CausalConvWithState(x, w)", 27, w=(3, 1, 4)),
    Case(
        "float[b,s,16] q, float[b,s,8] k, float[b,s,6] v",
        'y, state = @LinearAttention<q_num_heads=4, kv_num_heads=2, update_rule="linear">(q, k, v)',
    ),
    Case(
        "float[b,s,4] q, float[b,s,8] k, float[b,s,6] v",
        'y, state = @LinearAttention<q_num_heads=1, kv_num_heads=2, update_rule="linear">(q, k, v)',
    ),
    Case(
        "float[b,s,16] q, float[b,s,8] k, float[b,s,6] v",
        'y, state = LinearAttention<q_num_heads=4, kv_num_heads=2, update_rule="linear">(q, k, v)',
        27,
    ),
    Case(
        "float[b,s,2,8] q, float[b,s,4,6] v, float[b,4,6,8] past",
        'y, state = @GatedDeltaNet<update_rule="linear">(q, q, v, , , , past)',
    ),
    Case("float[s,56] q, float[1,4,6,8] past", 'y, state = @GatedDeltaNet<update_rule="linear">(q, , , , , , past)'),
    Case(
        "float[s,2,8] q, float[s,4,6] v, int32[3] offsets",
        'y, state = @GatedDeltaNet<update_rule="linear">(q, q, v, offsets)',
        values={"offsets": lambda s: [0, 1, s]},
    ),
)
def test_rule_agrees_with_onnx_runtime(case):
    case.check()

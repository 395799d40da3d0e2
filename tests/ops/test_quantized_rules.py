"""Quantized operators, and the variants of convolution and pooling."""

import numpy as np

from tests.ops.operator_cases import Case, table

UNIT = {"s": np.float32(1), "z": np.uint8(0)}
KERNEL = np.ones((2, 4, 3, 2), "u1")


@table(
    Case("float[a,b] x", "y = QuantizeLinear(x, s)", s=()),
    Case("float[a,b] x", "y = QuantizeLinear<output_dtype=3>(x, s)", s=()),
    Case("float[a,b] x", "y = @QuantizeLinear(x, s, z)", s=(), z=np.int16(0)),
    Case("int8[a,b] x", "y = DequantizeLinear(x, s)", s=np.float16(1)),
    Case("uint8[a,b] x", "y = @DequantizeLinear(x, s, z)", **UNIT),
    Case("float[a,b] x", "y, scale, zero = DynamicQuantizeLinear(x)"),
    Case("uint8[a,m,k] x, int8[j,n] w", "y = MatMulInteger(x, w)"),
    Case("int16[m,k] x, int16[j,n] w", "y = @MatMulInteger16(x, w)"),
    Case("uint8[a,m,k] x, uint8[b,j,n] w", "y = QLinearMatMul(x, s, z, w, s, z, s, z)", **UNIT),
    Case("float[a,m,k] x, uint8[j,n] w", "y = @DynamicQuantizeMatMul(x, w, s, z)", **UNIT),
    Case("uint8[a,m,k] x, uint8[j,n] w", "y = @MatMulIntegerToFloat(x, w, s, s, z, z)", **UNIT),
    Case(
        'float[a,m,"4*k"] x, float[k] unused',
        "y = @MatMulNBits<K=16, N=3, bits=4, block_size=16>(x, w, scales)",
        w=np.ones((3, 1, 8), "u1"),
        scales=(3,),
    ),
    Case(
        "float[a,m,16] x",
        "y = @MatMulBnb4<K=16, N=3, quant_type=1, block_size=16>(x, w, scales)",
        w=np.ones(24, "u1"),
        scales=(3,),
    ),
    Case("uint8[m,k] x, uint8[n,j] w", "y = @QGemm<transB=1>(x, s, z, w, s, z)", **UNIT),
    Case("uint8[k,m] x, uint8[j,n] w", "y = @QGemm<transA=1>(x, s, z, w, s, z, , s, z)", **UNIT),
    *(
        Case(
            "int64[b,t] ids",
            f"y = @GatherBlockQuantized<bits={bits}, block_size=16>(w, ids, scales)",
            w=np.ones((5, 4 * bits), "u1"),
            scales=(5, 2),
        )
        for bits in (2, 4, 8)
    ),
    *(
        Case("uint8[a,b] x, uint8[c] w", f"y = @{name}(x, s, z, w, s, z, s, z)", **UNIT)
        for name in ("QLinearAdd", "QLinearMul")
    ),
    *(
        Case("uint8[a,b] x", f"y = @{name}(x, s, z, s, z)", **UNIT)
        for name in ("QLinearSigmoid", "QLinearLeakyRelu", "QLinearSoftmax<opset=13>")
    ),
    Case("bool[a,1] flags, uint8[b] x, uint8[c] w", "y = @QLinearWhere(flags, x, s, z, w, s, z, s, z)", **UNIT),
    Case("uint8[a,m] x, uint8[a,n] w", "y = @QLinearConcat<axis=1>(s, z, x, s, z, w, s, z)", **UNIT),
    Case(
        "int32[b,t] ids",
        "y, index = @QEmbedLayerNormalization(ids, , w, w, , g, g, ids, s, s, , s, s, z, z, , z, z)",
        w=np.ones((9, 8), "u1"),
        g=np.ones(8, "u1"),
        **UNIT,
    ),
    Case("uint8[n,c,h,w] x", "y = ConvInteger<strides=[2,1]>(x, k)", k=KERNEL),
    Case("uint8[n,c,h,w] x", "y = QLinearConv<pads=[1,0,1,0]>(x, s, z, k, s, z, s, z)", k=KERNEL, **UNIT),
    Case(
        "uint8[n,h,w,c] x", "y = @QLinearConv<channels_last=1, strides=[2,2]>(x, s, z, k, s, z, s, z)", k=KERNEL, **UNIT
    ),
    Case(
        "float[n,c,h,w] x",
        'y = @FusedConv<activation="Relu", auto_pad="SAME_UPPER", strides=[2,3]>(x, k)',
        k=(2, 4, 3, 2),
    ),
    Case("uint8[n,h,w,c] x", "y = @NhwcMaxPool<kernel_shape=[3,2], strides=[2,2], ceil_mode=1>(x)"),
    Case("uint8[n,h,w,c] x", "y = @NhwcMaxPool<kernel_shape=[3,2], strides=[3,2], pads=[1,0,1,0]>(x)"),
    Case("uint8[n,c,h,w] x", "y = @QLinearAveragePool<kernel_shape=[3,2], strides=[2,2]>(x, s, z, s, z)", **UNIT),
    Case(
        "uint8[n,h,w,c] x",
        "y = @QLinearAveragePool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1, channels_last=1>(x, s, z, s, z)",
        **UNIT,
    ),
    Case("uint8[n,c,h,w] x", "y = @QLinearGlobalAveragePool(x, s, z, s, z)", **UNIT),
    Case("uint8[n,h,w,c] x", "y = @QLinearGlobalAveragePool<channels_last=1>(x, s, z, s, z)", **UNIT),
)
def test_rule_agrees_with_onnx_runtime(case):
    case.check()

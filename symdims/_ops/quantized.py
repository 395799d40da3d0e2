"""These are the rules of quantization, and of the operators on quantized tensors."""

from __future__ import annotations

from symdims._algebra.expr import Dim, ceil_div
from symdims._ops.axis_maps import AxisSpec, apart_from, equation, mixing
from symdims._ops.creation import sizes_in
from symdims._ops.layout import concat
from symdims._ops.linear import gemm, matmul_dims, matmul_terms
from symdims._ops.op import Invalid, Op
from symdims._ops.registry import ANY, MICROSOFT, Trait, axis_map, contrib, form, macs, nth, rule
from symdims._ops.tensor import DataType, Tensor, Unknown


def _output_dtype(op: Op, default: DataType | None) -> DataType | None:
    return DataType(op.attr("output_dtype")) if op.attr("output_dtype") else default


@rule("QuantizeLinear")
@contrib("QuantizeLinear", traits=Trait.NO_MACS)
def quantize(op: Op, x: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    return Tensor(_output_dtype(op, DataType.UINT8 if zero is None else zero.dtype), x.shape)


@rule("DequantizeLinear", known=form(3, axis=ANY, block_size=ANY, output_dtype=ANY))
@contrib("DequantizeLinear", traits=Trait.NO_MACS)
def dequantize(op: Op, x: Tensor, scale: Tensor) -> Tensor:
    return Tensor(_output_dtype(op, scale.dtype), x.shape)


@axis_map("QuantizeLinear", "DequantizeLinear")
@axis_map("QuantizeLinear", "DequantizeLinear", domain=MICROSOFT)
def quantize_axes(op: Op, y: Tensor, x: Tensor, scale: Tensor) -> AxisSpec | None:
    if op.attr("block_size"):
        return None
    own = "" if scale.size == 1 else [op.axis(x, 1) - x.rank]
    return AxisSpec(["...", own, own], ["..."])


@rule("DynamicQuantizeLinear", traits=Trait.NO_MACS)
def dynamic_quantize(op: Op, x: Tensor) -> list[Tensor]:
    return [x.like(DataType.UINT8), Tensor(DataType.FLOAT, ()), Tensor(DataType.UINT8, ())]


@rule("DequantizePacked", traits=Trait.NO_MACS)
def dequantize_packed(op: Op) -> Tensor:
    return Tensor(_output_dtype(op, DataType.FLOAT), op.attr("shape"))


@rule("Pack", traits=Trait.NO_MACS)
def pack(op: Op, x: Tensor) -> Tensor:
    dtype, axis = DataType(op.attr("output_type", DataType.UINT8)), op.axis(x, -1)
    group = op.attr("group_size", 1)
    if not 1 <= group < 64:
        raise Invalid(f"a group of {group} codes does not fit 64 bits")
    bits = op.attr("bits") or (op.attr("radix") ** group - 1).bit_length()
    words = ceil_div(ceil_div(x.dims[axis], group) * bits, dtype.bitwidth)
    return x.with_dims(x.dims_with(axis, words), dtype)


@rule("Unpack", traits=Trait.NO_MACS)
def unpack(op: Op, x: Tensor, count: Tensor) -> Tensor:
    axis = op.axis(x, -1)
    return x.with_dims([*x.dims[:axis], *sizes_in(count), *x.dims[axis + 1 :]], DataType.UINT8)


def _matmul(op: Op, a: Tensor, b: Tensor, dtype: DataType | None) -> Tensor:
    if a.shape is None or b.shape is None:
        return Tensor(dtype)
    return Tensor(dtype, matmul_dims(op, a.dims, b.dims))


def _gemm(op: Op, a: Tensor, b: Tensor, dtype: DataType | None) -> Tensor:
    if a.shape is None or b.shape is None:
        return Tensor(dtype)
    return Tensor(dtype, gemm(op, a, b, None).shape)


@rule("MatMulInteger", known=form(4))
@contrib("MatMulInteger16")
def matmul_integer(op: Op, a: Tensor, b: Tensor) -> Tensor:
    return _matmul(op, a, b, DataType.UINT32 if a.dtype is b.dtype is DataType.UINT16 else DataType.INT32)


@axis_map("MatMulInteger")
def matmul_integer_axes(
    op: Op, y: Tensor, a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None
) -> AxisSpec | None:
    is_plain = (a_zero is None or a_zero.size == 1) and (b_zero is None or b_zero.rank < 2)
    return matmul_terms(y, a, b, "{},{},,n") if is_plain else None


@rule("QLinearMatMul")
def qlinear_matmul(op: Op, *inputs: Tensor) -> Tensor:
    return _matmul(op, inputs[0], inputs[3], inputs[7].dtype)


@axis_map("QLinearMatMul")
def quantized_matmul_axes(
    op: Op, y: Tensor, a: Tensor, a_scale: Tensor, _: Tensor, b: Tensor, b_scale: Tensor
) -> AxisSpec | None:
    return matmul_terms(y, a, b, "{},,,{},n,n") if a_scale.size == 1 and b_scale.rank < 2 else None


@contrib("DynamicQuantizeMatMul", "MatMulIntegerToFloat")
def matmul_to_float(op: Op, a: Tensor, b: Tensor, scale: Tensor) -> Tensor:
    return _matmul(op, a, b, scale.dtype)


@contrib("MatMulNBits", known=form(6, K=ANY, N=ANY, accuracy_level=ANY, bits=ANY, block_size=ANY))
@contrib("MatMulBnb4")
def matmul_packed(op: Op, a: Tensor) -> Tensor:
    weight = (op.attr("K"), op.attr("N"))
    return a.with_dims(matmul_dims(op, a.dims, weight if op.attr("transB", 1) else weight[::-1]))


@axis_map("MatMulNBits", domain=MICROSOFT)
def matmul_packed_axes(op: Op, y: Tensor, a: Tensor) -> AxisSpec:
    return equation("..._->..._", macs=y.size * a.dims[-1])


@contrib("MatMulNBitsMlp")
def packed_mlp(op: Op, a: Tensor) -> list[Tensor]:
    return [a.with_dims([*a.dims[:-1], op.attr("N")]), a.like()]


@contrib("MatMulNBitsQkv")
def packed_projections(op: Op, a: Tensor) -> list[Tensor]:
    return [*(a.with_dims([*a.dims[:-1], op.attr(width)]) for width in ("Nq", "Nkv", "Nkv")), a.like()]


@macs("MatMulNBitsMlp", "MatMulNBitsQkv", domain=MICROSOFT)
def packed_layers_macs(op: Op, y: Tensor, a: Tensor) -> Dim:
    return a.size * int(2 * op.attr("N", 0) + op.attr("Nq", 0) + 2 * op.attr("Nkv", 0))


@contrib("MatMulBlockQuantizedFp4Weight", "MatMulBlockQuantizedFp8Weight")
def matmul_by_rows(op: Op, a: Tensor, weight: Tensor) -> Tensor:
    return a.with_dims([*a.dims[:-1], weight.dims[0]])


@contrib("MatMulFpQ4")
def matmul_blob(op: Op, a: Tensor, blob: Tensor, shape: Tensor) -> Tensor:
    dims = shape.symbolic_ints
    return a.with_dims([*a.dims[:-1], Unknown()] if dims is None else matmul_dims(op, a.dims, dims))


@contrib("GemmFloat8")
def gemm_float8(op: Op, a: Tensor, b: Tensor) -> Tensor:
    return _gemm(op, a, b, DataType(op.attr("dtype", DataType.FLOAT)))


@contrib("QuantizeWithOrder", traits=Trait.NO_MACS)
def quantize_with_order(op: Op, x: Tensor) -> Tensor:
    return x.like(DataType.INT8)


@contrib("DequantizeWithOrder", traits=Trait.NO_MACS)
def dequantize_with_order(op: Op, x: Tensor) -> Tensor:
    return x.like(DataType(op.attr("to")))


@contrib("QOrderedMatMul")
def ordered_matmul(op: Op, a: Tensor, scale: Tensor, b: Tensor) -> Tensor:
    """The order of a matrix says how it is stored, and leaves its dims as they are."""
    return _matmul(op, a, b, a.dtype)


@contrib("QGemm")
def quantized_gemm(op: Op, *inputs: Tensor) -> Tensor:
    zero = nth(inputs, 8)
    return _gemm(op, inputs[0], inputs[3], DataType.FLOAT if zero is None else zero.dtype)


@axis_map("QGemm", domain=MICROSOFT)
def quantized_gemm_axes(op: Op, y: Tensor, a: Tensor) -> AxisSpec | None:
    return None if op.attr("transA") else equation("m_,,,,,,m_->m_", macs=y.size * a.dims[1])


@macs("QGemm", domain=MICROSOFT)
def quantized_gemm_macs(op: Op, y: Tensor, a: Tensor) -> Dim:
    return y.size * a.dims[0 if op.attr("transA") else -1]


@contrib("GatherBlockQuantized", dtypes=(2,), traits=Trait.NO_MACS)
def gather_quantized(op: Op, data: Tensor, indices: Tensor, scales: Tensor) -> Tensor:
    (axis,) = op.axes([op.attr("gather_axis", 0)], data)
    dims = [*data.dims[:axis], *indices.dims, *data.dims[axis + 1 :]]
    if data.dtype is None:
        return scales.with_dims([*dims[:-1], Unknown()])
    if data.dtype is DataType.UINT8:  # each byte holds several numbers
        dims[-1] *= 8 // op.attr("bits", 4)
    return scales.with_dims(dims)


@contrib("QLinearAdd", "QLinearMul", traits=Trait.NO_MACS)
def qlinear_binary(op: Op, a: Tensor, a_scale: Tensor, a_zero: Tensor | None, b: Tensor) -> Tensor:
    return a.with_dims(op.broadcast(a.dims, b.dims))


@axis_map("QLinearAdd", "QLinearMul", domain=MICROSOFT)
def quantized_pair_axes(op: Op, y: Tensor) -> AxisSpec:
    return equation("...,,,...->...")


@contrib("QLinearLeakyRelu", "QLinearSigmoid", "QLinearSoftmax", traits=Trait.NO_MACS)
@contrib("QOrderedGelu", "QOrderedLayerNormalization", traits=Trait.NO_MACS)
@contrib("QOrderedLongformerAttention")
def qlinear_unary(op: Op, x: Tensor) -> Tensor:
    return x.like()


@axis_map("QLinearLeakyRelu", "QLinearSigmoid", domain=MICROSOFT)
def quantized_activation_axes(op: Op, y: Tensor) -> AxisSpec:
    return equation("...->...")


@axis_map("QLinearSoftmax", domain=MICROSOFT)
def quantized_softmax_axes(op: Op, y: Tensor, x: Tensor) -> AxisSpec:
    axis = op.axis(x, -1)
    return mixing([axis] if op.attr("opset", 1) >= 13 else range(axis, x.rank), x)


@contrib("QLinearWhere", dtypes=(1,), traits=Trait.NO_MACS)
def qlinear_where(op: Op, condition: Tensor, x: Tensor, x_scale: Tensor, x_zero: Tensor, y: Tensor) -> Tensor:
    return x.with_dims(op.broadcast(condition.dims, x.dims, y.dims))


@contrib("QLinearConcat", dtypes=(1,), traits=Trait.NO_MACS)
def qlinear_concat(op: Op, scale: Tensor, zero: Tensor, *triples: Tensor) -> Tensor:
    return concat(op, *(part.like() for part in triples[::3]))


@axis_map("QLinearConcat", domain=MICROSOFT)
def quantized_concat_axes(op: Op, y: Tensor, *inputs: Tensor) -> AxisSpec:
    labels = apart_from([op.axis(y)], y.rank)
    return AxisSpec([labels if index % 3 == 2 else "" for index in range(len(inputs))], [labels])


@contrib("QEmbedLayerNormalization", dtypes=(DataType.FLOAT, DataType.INT32), traits=Trait.NO_MACS)
def quantized_embedding(op: Op, ids: Tensor, segments: Tensor | None, words: Tensor) -> list[Tensor]:
    return [ids.with_dims([*ids.dims, words.dims[1]], DataType.FLOAT), ids.with_dims(ids.dims[:1], DataType.INT32)]

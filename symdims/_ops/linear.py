"""These are the rules of MatMul, Gemm and their fused forms."""

from __future__ import annotations

from symdims._algebra.expr import Dim
from symdims._ops.axis_maps import AxisSpec, equation
from symdims._ops.op import Invalid, Op
from symdims._ops.registry import ANY, MICROSOFT, axis_map, contrib, form, macs, rule
from symdims._ops.tensor import Tensor, Unknown


def matmul_dims(op: Op, a: tuple[Dim, ...], b: tuple[Dim, ...]) -> tuple[Dim, ...]:
    if not a or not b:
        raise Invalid("it multiplies a scalar")
    if len(b) == 1:
        op.equal(a[-1], b[0])
        return a[:-1]
    op.equal(a[-1], b[-2])
    return op.broadcast(a[:-2], b[:-2]) + a[-2:-1] + b[-1:]


def _transposed(dims: tuple[Dim, ...], matrix: int, batch: int = 0) -> tuple[Dim, ...]:
    """Apply the `trans` and `transBatch` attributes of an operand to its dims."""
    if len(dims) < 2:
        return dims
    if batch:  # the first axis moves behind the batch axes
        dims = (*dims[1:-1], dims[0], dims[-1])
    return (*dims[:-2], dims[-1], dims[-2]) if matrix else dims


@rule("MatMul")
@contrib("GemmFastGelu")
def matmul(op: Op, a: Tensor, b: Tensor) -> Tensor:
    return a.with_dims(matmul_dims(op, a.dims, b.dims), b.dtype)


def matmul_terms(y: Tensor, a: Tensor, b: Tensor, text: str = "{},{}") -> AxisSpec:
    """Label the axes of a MatMul, whose two operands stand in `text` among the node's others."""
    rows = "m" if a.rank > 1 else ""
    columns = "n" if b.rank > 1 else ""
    operands = text.format(f"...{rows}k", f"...k{columns}")
    return equation(f"{operands}->...{rows}{columns}", macs=y.size * a.dims[-1])


@macs("GroupedMatMul", "MatMulInteger", "QLinearMatMul")
@macs("MatMulInteger16", "DynamicQuantizeMatMul", "MatMulIntegerToFloat", "QOrderedMatMul", domain=MICROSOFT)
@macs("MatMulBnb4", "MatMulFpQ4", "MatMulBlockQuantizedFp4Weight", "MatMulBlockQuantizedFp8Weight", domain=MICROSOFT)
def matmul_macs(op: Op, y: Tensor, a: Tensor) -> Dim:
    return y.size * a.dims[-1]


@axis_map("MatMul")
def matmul_axes(op: Op, y: Tensor, a: Tensor, b: Tensor) -> AxisSpec:
    return matmul_terms(y, a, b)


@rule("Gemm", known=form(3, alpha=ANY, beta=ANY, transA=ANY, transB=ANY))
@contrib("FusedGemm")
def gemm(op: Op, a: Tensor, b: Tensor, c: Tensor | None) -> Tensor:
    if a.shape is None and op.version < 29:
        return a.with_dims([Unknown(), b.dims[0 if op.attr("transB", 0) else 1]], b.dtype)
    if b.rank != 2 or (op.version < 29 and a.rank not in (1, 2)):
        raise Invalid("its operands are not matrices")
    left = a.dims if op.version >= 29 else (1, *a.dims)[-2:]  # ONNX Runtime takes a vector for one row
    dims = matmul_dims(op, _transposed(left, op.attr("transA", 0)), _transposed(b.dims, op.attr("transB", 0)))
    if c is not None and c.shape is not None:
        op.broadcast_to(c.shape, dims)
    return a.with_dims(dims, b.dtype)


@axis_map("Gemm")
def gemm_axes(op: Op, y: Tensor, a: Tensor, b: Tensor) -> AxisSpec | None:
    if a.rank != 2:
        return None
    left = "km" if op.attr("transA") else "mk"
    right = "nk" if op.attr("transB") else "kn"
    return equation(f"{left},{right},mn->mn", macs=gemm_macs(op, y, a, b))


@macs("Gemm")
@macs("FusedGemm", "GemmFloat8", domain=MICROSOFT)
def gemm_macs(op: Op, y: Tensor, a: Tensor, b: Tensor) -> Dim:
    return y.size * b.dims[-1 if op.attr("transB") else -2]


@contrib("FusedMatMul", "FusedMatMulActivation", "TransposeMatMul")
def fused_matmul(op: Op, a: Tensor, b: Tensor) -> Tensor:
    left = _transposed(a.dims, op.attr("transA", 0), op.attr("transBatchA", 0))
    right = _transposed(b.dims, op.attr("transB", 0), op.attr("transBatchB", 0))
    return a.with_dims(matmul_dims(op, left, right), b.dtype)


@macs("FusedMatMul", "FusedMatMulActivation", "TransposeMatMul", "GemmFastGelu", "CDist", domain=MICROSOFT)
def fused_matmul_macs(op: Op, y: Tensor, a: Tensor) -> Dim:
    return y.size * _transposed(a.dims, op.attr("transA", 0), op.attr("transBatchA", 0))[-1]


@rule("GroupedMatMul")
def grouped_matmul(op: Op, x: Tensor, weights: Tensor, groups: Tensor) -> Tensor:
    return x.with_dims([x.dims[0], groups.dims[1], weights.dims[1 if op.attr("transB", 0) else 2]])


@contrib("CDist")
def distances(op: Op, a: Tensor, b: Tensor) -> Tensor:
    return a.with_dims([a.dims[0], b.dims[0]])


@rule("Det")
def determinant(op: Op, x: Tensor) -> Tensor:
    op.equal(x.dims[-2], x.dims[-1])
    return x.with_dims(x.dims[:-2])


@axis_map("Det")
def determinant_axes(op: Op, y: Tensor) -> AxisSpec:
    return equation("...__->...")


@macs("Det", "DFT", "STFT")
def uncounted(op: Op) -> None:
    """How much work these are depends on the kernel's algorithm. Their axis maps would count none."""

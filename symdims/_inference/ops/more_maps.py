"""Axis maps of operators that treat each row of a batch by itself."""

from __future__ import annotations

from symdims._algebra.expr import product
from symdims._inference.axes import Terms, apart_from, axis_map, equation
from symdims._inference.ops.contrib import MICROSOFT
from symdims._inference.ops.linear import product_terms
from symdims._inference.ops.quantized import quantize_axes
from symdims._inference.ops.windows import resize_axes
from symdims._inference.rules import Op
from symdims._inference.tensor import Tensor

_ML = "ai.onnx.ml"

# --- quantized

axis_map("QuantizeLinear", "DequantizeLinear", domain=MICROSOFT)(quantize_axes)


@axis_map("ConvInteger", "QLinearConv")
def quantized_conv_axes(op: Op, y: Tensor, *inputs: Tensor) -> Terms:
    weight = inputs[1 if op.type == "ConvInteger" else 3]
    return equation("b*->b*", macs=y.size * product(weight.dims[1:]))


@axis_map("QLinearMatMul")
def quantized_matmul_axes(
    op: Op, y: Tensor, a: Tensor, a_scale: Tensor, _: Tensor, b: Tensor, b_scale: Tensor
) -> Terms | None:
    return product_terms(y, a, b, "{},,,{},n,n") if a_scale.size == 1 and b_scale.rank < 2 else None


@axis_map("QGemm", domain=MICROSOFT)
def quantized_gemm_axes(op: Op, y: Tensor, a: Tensor) -> Terms | None:
    return None if op.attr("transA") else equation("m_,,,,,,m_->m_", macs=y.size * a.dims[1])


@axis_map("QLinearAdd", "QLinearMul", domain=MICROSOFT)
def quantized_pair_axes(op: Op, y: Tensor) -> Terms:
    return equation("...,,,...->...")


@axis_map("QLinearLeakyRelu", "QLinearSigmoid", domain=MICROSOFT)
def quantized_activation_axes(op: Op, y: Tensor) -> Terms:
    return equation("...->...")


@axis_map("QLinearSoftmax", domain=MICROSOFT)
def quantized_softmax_axes(op: Op, y: Tensor, x: Tensor) -> Terms:
    axis = op.axis(x, -1)
    labels = apart_from([axis] if op.attr("opset", 1) >= 13 else range(axis, x.rank), x.rank)
    return Terms([labels], [labels])


@axis_map("QLinearConcat", domain=MICROSOFT)
def quantized_concat_axes(op: Op, y: Tensor, *inputs: Tensor) -> Terms:
    labels = apart_from([op.axis(y)], y.rank)
    return Terms([labels if index % 3 == 2 else "" for index in range(len(inputs))], [labels])


@axis_map("QLinearAveragePool", "QLinearGlobalAveragePool", domain=MICROSOFT)
def quantized_pool_axes(op: Op, y: Tensor) -> Terms:
    return equation("b*->b*")


# --- attention


@axis_map("Attention", domain=MICROSOFT)
def projecting_attention_axes(op: Op, y: Tensor, x: Tensor, weight: Tensor, *rest: Tensor | None) -> Terms | None:
    _, mask, past = (*rest, None, None, None)[:3]
    if past is not None or op.output_count > 1 or (mask is not None and not op.table.equal(mask.dims[0], x.dims[0])):
        return None
    macs = product(x.dims[:2]) * (weight.size + x.dims[1] * (weight.dims[1] + y.dims[2]) // 2)
    return equation("b*,,,b*,,b*->b*", macs=macs)


@axis_map("EmbedLayerNormalization", domain=MICROSOFT)
def embedding_axes(op: Op, y: Tensor) -> Terms:
    return equation("b_,b_,,,,,,b_,b_->b*", checks=True)


# --- selection, signal, images


@axis_map("OneHot")
def one_hot_axes(op: Op, y: Tensor, indices: Tensor) -> Terms:
    own, axis = list(range(indices.rank)), op.axis(y, -1)
    return Terms([own], [[*own[:axis], None, *own[axis:]]])


@axis_map("ReverseSequence")
def reverse_axes(op: Op, y: Tensor) -> Terms:
    own = "_b..." if op.attr("batch_axis", 1) else "b_..."
    return equation(f"{own},b->{own}", checks=True)


@axis_map("STFT")
def frames_axes(op: Op, y: Tensor) -> Terms:
    return equation("b*->b*")


@axis_map("Resize", "Upsample")
def any_resize_axes(op: Op, y: Tensor, x: Tensor, *inputs: Tensor | None) -> Terms | None:
    """The forms that `resize_axes` leaves out still keep the images apart."""
    if op.type == "Resize" and (terms := resize_axes(op, y, x, *inputs)) is not None:
        return terms
    mode, named = op.attr("coordinate_transformation_mode", ""), op.attr("axes")
    if mode == "tf_crop_and_resize" or (mode.startswith("tf_") and op.attr("nearest_mode") != "floor"):
        return None
    if named:
        return None if 0 in op.axes(named, x) else equation("b*->b*")
    given = [each for each in inputs if each is not None and each.shape != (0,)]
    factors = op.attr("scales") or (given[-1].elements if given else None)
    if len(inputs) == 3 and given and given[-1] is inputs[2]:
        is_plain = op.attr("keep_aspect_ratio_policy", "stretch") == "stretch"
        return equation("b*->b*", target=3) if is_plain else None
    return equation("b*->b*") if factors and factors[0] == 1 else None


# --- classical


@axis_map("Binarizer", "LabelEncoder", domain=_ML)
def per_value_axes(op: Op, y: Tensor) -> Terms:
    return equation("...->...")


@axis_map("Imputer", "Normalizer", "Scaler", "OneHotEncoder", "LinearClassifier", "LinearRegressor", domain=_ML)
@axis_map("SVMClassifier", "SVMRegressor", "TreeEnsembleClassifier", "TreeEnsembleRegressor", domain=_ML)
@axis_map("ArrayFeatureExtractor", domain=_ML)
def per_sample_axes(op: Op, y: Tensor, x: Tensor) -> Terms | None:
    """A vector is the features of one sample."""
    return equation("b*->b*", checks=True) if x.rank > 1 else None

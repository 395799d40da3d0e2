"""These are the rules of the classical machine learning operators of ai.onnx.ml."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from symdims._algebra.expr import Dim, product
from symdims._ops.axis_maps import AxisSpec, equation
from symdims._ops.op import Op
from symdims._ops.registry import Trait, axis_map, macs, rule
from symdims._ops.tensor import UNKNOWN, DataType, Tensor, TensorSequence, Unknown

_ML = "ai.onnx.ml"
_FLOAT, _INT64, _STRING = DataType.FLOAT, DataType.INT64, DataType.STRING
_OPPOSITE: dict[DataType | None, DataType] = {_STRING: _INT64, _INT64: _STRING}


def _rows(x: Tensor) -> Dim | Unknown:
    """Count the samples. A vector is one sample."""
    if x.shape is None:
        return Unknown()
    return x.dims[0] if x.rank > 1 else 1


def _labels(op: Op) -> Sequence[Any]:
    return op.attr("classlabels_strings") or op.attr("classlabels_ints") or op.attr("classlabels_int64s") or ()


def _classified(op: Op, x: Tensor, scores: int) -> list[Tensor]:
    """Return a label and `scores` scores for each row."""
    rows = _rows(x)
    label_dtype = _STRING if op.attr("classlabels_strings") else _INT64
    return [x.with_dims([rows], label_dtype), x.with_dims([rows, scores], _FLOAT)]


@rule("Binarizer", "Imputer", domain=_ML, traits=Trait.NO_MACS)
def same_type(op: Op, x: Tensor) -> Tensor:
    return x.like()


@rule("Normalizer", "Scaler", domain=_ML, traits=Trait.NO_MACS)
def to_float(op: Op, x: Tensor) -> Tensor:
    return x.like(_FLOAT)


@rule("CategoryMapper", "LabelEncoder", domain=_ML, traits=Trait.NO_MACS)
def encode(op: Op, x: Tensor) -> Tensor:
    if op.attr("values_tensor") is not None:
        return x.like(op.attr("values_tensor").dtype)
    for name, dtype in (("values_floats", _FLOAT), ("values_int64s", _INT64), ("values_strings", _STRING)):
        if op.attr(name):
            return x.like(dtype)
    return Tensor(_OPPOSITE.get(x.dtype), x.shape)


@rule("OneHotEncoder", domain=_ML, traits=Trait.NO_MACS)
def one_hot_encoder(op: Op, x: Tensor) -> Tensor:
    return x.with_dims([*x.dims, len(op.attr("cats_int64s") or op.attr("cats_strings"))], _FLOAT)


@rule("ArrayFeatureExtractor", domain=_ML, traits=Trait.NO_MACS)
def extract_features(op: Op, x: Tensor, indices: Tensor) -> Tensor:
    """ONNX Runtime makes a vector one row."""
    return x.with_dims([*(x.dims[:-1] or (1,)), indices.size])


@rule("FeatureVectorizer", domain=_ML, traits=Trait.NO_MACS)
def join_features(op: Op, first: Tensor) -> Tensor:
    return first.with_dims([_rows(first), sum(op.attr("inputdimensions"))], _FLOAT)


@rule("ZipMap", domain=_ML, traits=Trait.NO_MACS)
def zip_map(op: Op, x: Tensor) -> TensorSequence:
    """The result has one map for each row."""
    rows = _rows(x)
    if x.shape:
        op.equal(x.dims[-1], len(_labels(op)))
    return TensorSequence(None, None if isinstance(rows, Unknown) else rows, UNKNOWN)


@rule("CastMap", domain=_ML, traits=Trait.NO_MACS)
def cast_map(op: Op) -> Tensor:
    dtype = {"TO_FLOAT": _FLOAT, "TO_INT64": _INT64, "TO_STRING": _STRING}.get(op.attr("cast_to", "TO_FLOAT"))
    width = op.attr("max_map", 1) if op.attr("map_form") == "SPARSE" else Unknown()
    return Tensor(dtype).with_dims([1, width])


@rule("DictVectorizer", domain=_ML, traits=Trait.NO_MACS)
def vectorize_dict(op: Op, entries: Tensor) -> Tensor:
    return entries.with_dims([1, len(op.attr("string_vocabulary") or op.attr("int64_vocabulary", ()))])


@rule("LinearRegressor", "SVMRegressor", domain=_ML)
@rule("TreeEnsemble", "TreeEnsembleRegressor", domain=_ML, traits=Trait.NO_MACS)
def regress(op: Op, x: Tensor) -> Tensor:
    targets = op.attr("n_targets") or op.attr("targets", 1)
    return x.with_dims([_rows(x), targets], None if op.type == "TreeEnsemble" else _FLOAT)


@rule("LinearClassifier", domain=_ML)
def linear_classifier(op: Op, x: Tensor) -> list[Tensor]:
    """One set of coefficients for two labels still gives two scores."""
    count = len(op.attr("intercepts", _labels(op)))
    return _classified(op, x, 2 if count == 1 and len(_labels(op)) == 2 else count)


@rule("SVMClassifier", domain=_ML)
def svm_classifier(op: Op, x: Tensor) -> list[Tensor]:
    """Support vectors without probabilities give a score for each pair of classes."""
    count = len(_labels(op)) or 1
    if sum(op.attr("vectors_per_class", ())) and not op.attr("prob_a"):
        count = max(math.comb(count, 2), 2)
    return _classified(op, x, count)


@rule("TreeEnsembleClassifier", domain=_ML, traits=Trait.NO_MACS)
def tree_classifier(op: Op, x: Tensor) -> list[Tensor]:
    return _classified(op, x, len(_labels(op)))


@macs("LinearClassifier", "LinearRegressor", "SVMClassifier", "SVMRegressor", domain=_ML)
def coefficients_macs(op: Op, y: Tensor, x: Tensor) -> Dim:
    """Each row meets each coefficient and each support vector once."""
    return product(x.dims[:-1]) * (len(op.attr("coefficients", ())) + len(op.attr("support_vectors", ())))


@axis_map("Binarizer", "LabelEncoder", domain=_ML)
def per_value_axes(op: Op, y: Tensor) -> AxisSpec:
    return equation("...->...")


@axis_map("Imputer", "Normalizer", "Scaler", "OneHotEncoder", "LinearClassifier", "LinearRegressor", domain=_ML)
@axis_map("SVMClassifier", "SVMRegressor", "TreeEnsembleClassifier", "TreeEnsembleRegressor", domain=_ML)
@axis_map("ArrayFeatureExtractor", domain=_ML)
def per_sample_axes(op: Op, y: Tensor, x: Tensor) -> AxisSpec | None:
    """A vector is the features of one sample."""
    return equation("b*->b*", checks=True) if x.rank > 1 else None

"""Several fusions share these matchers."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx_ir as ir

from symdims._rewriter.context import RewriteContext, input_of, operand, producer
from symdims._rewriter.matching import ValuePair, clip_bounds, match_binary, match_with_scalar


def match_with_number(context: RewriteContext, value: ir.Value | None, op: str, number: float) -> ir.Value | None:
    """Return `x` if `value` is `op(x, number)`."""
    for x, found in match_with_scalar(context, value, op):
        if found == number:
            return x
    return None


def without_bias(context: RewriteContext, value: ir.Value) -> ValuePair | None:
    """Match `x + bias`, where `x` has the shape of the sum and `bias` is a vector along its last axis."""
    dims = context[value].shape
    for x, bias in match_binary(value, "Add"):
        if dims and context.same_dims(bias, dims[-1:]) and context.same_dims(x, dims):
            return x, bias
    return None


def match_relu(context: RewriteContext, value: ir.Value, ceiling: float = math.inf) -> ir.Value | None:
    """Return `x` if `value` is `min(max(x, 0), ceiling)`, written with Clip, Min, Max or Relu."""
    clip = producer(value, "Clip")
    if clip:
        return operand(clip, 0) if clip_bounds(context, clip) == (0, ceiling) else None
    relu = match_with_number(context, value, "Min", ceiling)
    if relu is None and ceiling == math.inf:
        relu = value
    return input_of(relu, "Relu") or match_with_number(context, relu, "Max", 0)


def numpy_dtype(context: RewriteContext, value: ir.Value) -> np.dtype[Any]:
    """Return the element type of `value`, which must be known, for a new constant."""
    dtype = context[value].dtype
    assert dtype is not None
    return dtype.numpy()

"""Compute one node from arrays as ONNX Runtime does, where no runtime has reason to differ."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from symdims._graph.walks import is_used
from symdims._ops import RESHAPES
from symdims._ops.arithmetic import EXACT_ON_FLOATS
from symdims._ops.registry import kind
from symdims._ops.tensor import INTEGER_RANGES, DataType, Tensor
from symdims._rewriter.steps import MOVING
from symdims._simplify.kernels import KERNELS

Array: TypeAlias = NDArray[Any]

_CASTS = ("Cast", "CastLike")
_UFUNCS = {op: EXACT_ON_FLOATS[op] for op in ("Add", "Sub", "Mul", "Div", "Neg", "Sqrt")}
# On integers these may overflow. Of the second kind, only the first input is data.
_COMBINING = ("Add", "Einsum", "Gemm", "MatMul", "Mul", "Pow", "Sub")
_ACCUMULATING = ("Abs", "CumProd", "CumSum", "Neg", "ReduceL1", "ReduceProd", "ReduceSum", "ReduceSumSquare")
_EXACT_IN_FLOAT32 = 2**24
_EXACT_IN_INT32 = 2**31 - 1
_OLDEST_KERNELS, _NEWEST_OF_ALL_RUNTIMES, _IR_VERSION = 7, 21, 8


def evaluate(node: ir.Node, inputs: list[Any], first: Tensor, opset: int) -> list[Array] | None:
    """The outputs that are used. `first` is what is known of the first. An input that the node leaves out is None."""
    op = node.op_type
    is_move = op in MOVING and node.attributes.get_string("reduction", "none") == "none"
    # ONNX Runtime computes a chain of float16 nodes in float32, and so rounds none of the results in between.
    rounds = first.dtype is DataType.FLOAT16 and not is_move
    try:
        with np.errstate(all="raise", under="ignore"):
            if _scatters_twice(node, inputs) or not (is_move or _is_well_defined(op, inputs, first.dtype)):
                return None
            if rounds:
                inputs = [x.astype(np.float32) if x is not None and x.dtype == np.float16 else x for x in inputs]
            results = _compute(node, inputs, first, opset)
            if results is None or is_move:
                return results
            if first.dtype in INTEGER_RANGES and _overflows(node, inputs, first, opset, results[0]):
                return None
            if rounds:
                exact = inputs[:1] if op in _CASTS else results
                results = [x.astype(np.float16) if x.dtype == np.float32 else x for x in results]
                # In float64, since NumPy 1 compares a scalar in the other operand's type.
                if not all(np.array_equal(x.astype(float), y) for x, y in zip(results, exact)):
                    return None
    except Exception:  # an overflow, or a malformed node, which stays for the runtime to judge
        return None
    is_lost = not all(map(_is_finite, results)) and all(map(_is_finite, inputs))
    return None if is_lost or any(map(_has_nan, results)) else results


def _compute(node: ir.Node, inputs: list[Any], first: Tensor, opset: int) -> list[Array] | None:
    if (result := _by_numpy(node, inputs, first)) is not None:
        return [np.asarray(result, order="C")]
    return _by_runtime(node, inputs, opset)


def _by_numpy(node: ir.Node, inputs: list[Any], first: Tensor) -> Any:
    """Most folds are of these kinds, and starting ONNX Runtime takes longer than optimizing a small model."""
    op, data = kind(node), inputs[0]
    if first.dtype is None or first.static is None:
        return None
    if op in _UFUNCS and (data.dtype.kind == "f" or op not in ("Div", "Sqrt")):
        return _UFUNCS[op](*inputs)
    if op in _CASTS:
        return data.astype(first.dtype.numpy())
    if op == "Concat":
        return np.concatenate(inputs, node.attributes["axis"].as_int())
    if op in RESHAPES:
        return data.reshape(first.static)
    if op == "Expand":
        return np.broadcast_to(data, first.static)
    if op == "Gather":
        return data.take(inputs[1], node.attributes.get_int("axis", 0))
    if op == "Transpose":
        return data.transpose(node.attributes.get_ints("perm") or None)
    return None


def _by_runtime(node: ir.Node, inputs: list[Any], opset: int) -> list[Array] | None:
    if opset > _NEWEST_OF_ALL_RUNTIMES:  # the installed one may know the operator's own version, and lack this one
        opset = onnx.defs.get_schema(node.op_type, opset).since_version
    names = ["" if array is None else f"in{index}" for index, array in enumerate(inputs)]
    outputs = [f"out{index}" if output.name else "" for index, output in enumerate(node.outputs)]
    feeds = {name: array for name, array in zip(names, inputs) if name}
    version = max(opset, _OLDEST_KERNELS)
    model = onnx.ModelProto(ir_version=_IR_VERSION, opset_import=[onnx.helper.make_opsetid("", version)])
    proto = model.graph.node.add(op_type=node.op_type, input=names, output=outputs)
    proto.attribute.extend(map(ir.serde.serialize_attribute, node.attributes.values()))
    for name, array in feeds.items():
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, DataType.from_numpy(array.dtype), None))
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name, x in zip(outputs, node.outputs) if is_used(x))
    return KERNELS.run(model.SerializeToString(), feeds)


def _overflows(node: ir.Node, inputs: list[Any], first: Tensor, opset: int, result: Array) -> bool:
    """Whether arithmetic on integers gives something else in double."""
    count = len(inputs) if node.op_type in _COMBINING else int(node.op_type in _ACCUMULATING)
    if not count:
        return False
    wide = _compute(
        node, [None if x is None else x.astype(float) for x in inputs[:count]] + inputs[count:], first, opset
    )
    return wide is None or not np.array_equal(result, wide[0])


def _is_finite(array: Array | None) -> bool:
    return array is None or array.dtype.kind != "f" or bool(np.isfinite(array).all())


def _has_nan(array: Array) -> bool:
    return array.dtype.kind == "f" and bool(np.isnan(array).any())


def _is_within(array: Array, low: int, high: int) -> bool:
    return not array.size or (low <= array.min().item() and array.max().item() <= high)


def _scatters_twice(node: ir.Node, inputs: list[Any]) -> bool:
    """Which of two updates wins is left open, and so is the order of a sum."""
    if not node.op_type.startswith("Scatter"):
        return False
    shape, indices = inputs[0].shape, inputs[1]
    if node.op_type == "ScatterND":
        places: Sequence[Array] = list(np.moveaxis(indices, -1, 0))
    else:
        places = list(np.indices(indices.shape, sparse=True))
        places[node.attributes.get_int("axis", 0)] = indices
    flat = np.ravel_multi_index(tuple(places), shape[: len(places)], mode="wrap")
    return bool(np.unique(flat).size < np.size(flat))


def _is_well_defined(op: str, inputs: list[Any], dtype: DataType | None) -> bool:
    first, given = inputs[0], [array for array in inputs if array is not None]
    if dtype is DataType.BFLOAT16 or any(array.dtype.kind not in "biuf" or _has_nan(array) for array in given):
        return False
    if op in ("Div", "Mod") and not inputs[1].all():
        return False
    if first.dtype.kind != "f":  # some of ONNX Runtime's integer kernels pass through narrower types
        return op in _CASTS or all(_is_within(array, -_EXACT_IN_INT32, _EXACT_IN_INT32) for array in given)
    if op in _CASTS and dtype in INTEGER_RANGES and dtype is not DataType.BOOL:
        return _is_within(first, *INTEGER_RANGES[dtype])
    if op == "Range":  # ONNX Runtime adds the step again and again
        return all(number == int(number) and abs(number) < _EXACT_IN_FLOAT32 for number in given)
    return True

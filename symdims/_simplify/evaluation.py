"""Compute one node from arrays, where the result is sure to be ONNX Runtime's."""

from __future__ import annotations

import operator
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from symdims._inference.ops.arithmetic import EXACT_ON_FLOATS
from symdims._inference.ops.layout import MOVES, RESHAPES
from symdims._inference.tensor import INTEGER_RANGES, DataType, Tensor

Array: TypeAlias = NDArray[Any]

_TAKE_FLOATS = "Ceil Cos Exp Floor Log MatMul Pow Reciprocal Round Sigmoid Sin Sqrt Tanh"
_TAKE_NUMBERS = """Abs Add And Cast Clip CumSum Div Equal Greater GreaterOrEqual Less LessOrEqual Max Min Mod Mul Neg
    Not Or Range ReduceMax ReduceMin ReduceSum Relu Sign Sub Trilu Xor"""
_MOVING = frozenset([*MOVES, "Concat", "ConstantOfShape", "ScatterND", "Where"]) - {"Identity", "GatherElements"}
_ON_FLOATS = frozenset(_TAKE_FLOATS.split())
EVALUATED = _MOVING | _ON_FLOATS | frozenset(_TAKE_NUMBERS.split())

_UFUNCS = {op: EXACT_ON_FLOATS[op] for op in ("Add", "Sub", "Mul", "Div", "Neg", "Sqrt")} | {"Pow": operator.pow}
_EXACT_IN_FLOAT32 = 2**24
_EXACT_IN_INT32 = 2**31 - 1


def evaluate(node: ir.Node, inputs: list[Any], first: Tensor, opset: int) -> list[Array] | None:
    """`first` is what is known of the first output. An input that the node leaves out is None."""
    # ONNX Runtime computes a chain of float16 nodes in float32, and so rounds none of the results in between.
    rounds = first.dtype is DataType.FLOAT16 and node.op_type not in _MOVING
    try:
        with np.errstate(all="raise", under="ignore"):
            if not _is_well_defined(node, inputs):
                return None
            if rounds:
                inputs = [x.astype(np.float32) if x is not None and x.dtype == np.float16 else x for x in inputs]
            results = _by_numpy(node, inputs, first.static or ()) or _by_reference(node, inputs, opset)
            arrays = [np.array(result, np.float16 if rounds else None, order="C") for result in results]
    except Exception:  # the reference has no error type of its own; the node stays, for the runtime to judge
        return None
    # In float64, since NumPy 1 compares a scalar in the other operand's type.
    if rounds and not np.array_equal(arrays[0].astype(float), inputs[0] if node.op_type == "Cast" else results[0]):
        return None
    if node.op_type not in _MOVING and not all(map(_is_finite, arrays)) and all(map(_is_finite, inputs)):
        return None
    return arrays


def _by_numpy(node: ir.Node, inputs: list[Any], shape: tuple[int, ...]) -> list[Array] | None:
    """Most folds are of these kinds, and loading the reference takes longer than optimizing a small model."""
    data = inputs[0]
    if node.op_type in _UFUNCS and data.dtype.kind == "f":
        return [np.asarray(_UFUNCS[node.op_type](*inputs), data.dtype)]
    if node.op_type == "Cast":
        return [data.astype(DataType(node.attributes["to"].as_int()).numpy())]
    if node.op_type == "Concat":
        return [np.concatenate(inputs, node.attributes["axis"].as_int())]
    if node.op_type in RESHAPES:
        return [data.reshape(shape)]
    if node.op_type == "Expand":
        return [np.broadcast_to(data, shape)]
    if node.op_type == "Transpose":
        return [data.transpose(node.attributes.get_ints("perm") or None)]
    return None


def _by_reference(node: ir.Node, inputs: list[Any], opset: int) -> list[Any]:
    from onnx.reference import ReferenceEvaluator

    names = ["" if array is None else f"in{index}" for index, array in enumerate(inputs)]
    outputs = [f"out{index}" for index in range(len(node.outputs))]
    proto = onnx.helper.make_node(node.op_type, names, outputs)
    proto.attribute.extend(map(ir.serde.serialize_attribute, node.attributes.values()))
    feeds = {name: array for name, array in zip(names, inputs) if name}
    return list(ReferenceEvaluator(onnx.GraphProto(node=[proto]), opsets={"": opset}).run(outputs, feeds))


def _is_finite(array: Array | None) -> bool:
    return array is None or array.dtype.kind != "f" or bool(np.isfinite(array).all())


def _is_well_defined(node: ir.Node, inputs: list[Any]) -> bool:
    op_type, first = node.op_type, inputs[0]
    if op_type == "ScatterND":  # which of two updates wins is left open
        places = (inputs[1] % first.shape[: inputs[1].shape[-1]]).reshape(-1, inputs[1].shape[-1])
        are_distinct = len(set(map(tuple, places.tolist()))) == len(places)
        return are_distinct and node.attributes.get_string("reduction", "none") == "none"
    if op_type == "Slice":  # backward, numpy clamps the bounds in another way
        return len(inputs) < 5 or inputs[4] is None or bool((inputs[4] > 0).all())
    if op_type in _MOVING:
        return True
    if op_type in ("Div", "Mod") and not inputs[1].all():
        return False
    if op_type == "ReduceSum" and (first.itemsize < 4 or abs(first.astype(float)).sum() > _EXACT_IN_INT32):
        return False
    given = [array for array in inputs if array is not None]
    if first.dtype.kind != "f":
        # Some of ONNX Runtime's integer kernels pass through narrower types.
        is_moderate = all(np.all(abs(array.astype(float)) <= _EXACT_IN_INT32) for array in given)
        return op_type not in _ON_FLOATS and (is_moderate or op_type == "Cast")
    if any(np.isnan(array).any() for array in given):
        return False
    if op_type == "Cast":
        low, high = INTEGER_RANGES.get(DataType(node.attributes.get_int("to", 0)), (0, 1))
        return high == 1 or not first.size or low <= float(first.min()) <= float(first.max()) <= high
    if op_type == "Range":  # ONNX Runtime adds the step again and again
        return all(number == int(number) and abs(number) < _EXACT_IN_FLOAT32 for number in given)
    return True

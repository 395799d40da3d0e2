"""Compute the nodes whose inputs are all constant, with onnx's reference operators."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from symdims.inference.tensor import INTEGER_RANGES, TRACKED_FLOATS, Tensor
from symdims.rewriting.editor import Editor, is_used

MAX_ELEMENTS = 2**20  # of each input and result
MAX_EXTERNAL_ELEMENTS = 2**14  # larger weights stay on disk
MAX_GROWTH = 2**14  # bytes that one fold may add to the model

# The operators on which the reference agrees with ONNX Runtime, given the checks below.
_ANY_TYPE = """Abs Add And Cast Clip Concat ConstantOfShape CumSum Div Equal Expand Flatten Gather GatherND Greater
    GreaterOrEqual IsInf IsNaN Less LessOrEqual Max Min Mod Mul Neg Not Or Range ReduceMax ReduceMin Relu Reshape Sign
    Slice Split Squeeze Sub Tile Transpose Trilu Unsqueeze Where Xor"""
_FLOAT_ONLY = "Ceil Cos Exp Floor Log MatMul Pow Reciprocal Round Sigmoid Sin Softmax Sqrt Tanh"
_MOVING = "Concat ConstantOfShape Expand Flatten Gather Reshape Slice Split Squeeze Tile Transpose Unsqueeze Where"
FOLDED = frozenset(f"{_ANY_TYPE} {_FLOAT_ONLY}".split())
_NEEDS_FLOATS, _KEEPS_ELEMENTS = frozenset(_FLOAT_ONLY.split()), frozenset(_MOVING.split())

Array = NDArray[Any]


def fold(editor: Editor, node: ir.Node) -> bool:
    """Tells whether the node is gone."""
    if node.op_type not in FOLDED:
        return False
    stored: dict[ir.Value, ir.TensorProtocol] = {}
    for value in node.inputs:
        if value is not None:
            if (tensor := editor.stored(value)) is None:
                return False
            stored[value] = tensor
    expected = [editor[output] for output in node.outputs]
    if not all(map(_is_plain, [*expected, *(editor[value] for value in stored)])):
        return False
    if not _is_affordable(node, stored, expected):
        return False
    results = _evaluate(node, [value and editor.array(value, MAX_ELEMENTS) for value in node.inputs], editor.opset)
    if results is None or not all(map(_fits, results, expected)):
        return False
    for output, array in zip(node.outputs, results):
        if is_used(output):
            editor.replace(output, editor.constant(array))
    return True


def _is_plain(tensor: Tensor) -> bool:
    is_numpy_type = tensor.dtype in INTEGER_RANGES or tensor.dtype in TRACKED_FLOATS
    return is_numpy_type and tensor.static is not None and math.prod(tensor.static) <= MAX_ELEMENTS


def _is_affordable(node: ir.Node, stored: dict[ir.Value, ir.TensorProtocol], results: list[Tensor]) -> bool:
    if any(isinstance(t, ir.ExternalTensor) and t.size > MAX_EXTERNAL_ELEMENTS for t in stored.values()):
        return False
    added = sum(math.prod(result.static or ()) * result.dtype.itemsize for result in results if result.dtype)
    freed = sum(t.nbytes for value, t in stored.items() if all(use.node is node for use in value.uses()))
    return added <= freed + MAX_GROWTH


def _fits(array: Array, expected: Tensor) -> bool:
    return expected.dtype is not None and array.dtype == expected.dtype.numpy() and array.shape == expected.shape


def _evaluate(node: ir.Node, inputs: list[Any], opset: int) -> list[Array] | None:
    from onnx.reference import ReferenceEvaluator

    if not _is_well_defined(node, inputs, opset):
        return None
    names = ["" if array is None else f"in{index}" for index, array in enumerate(inputs)]
    outputs = [f"out{index}" for index in range(len(node.outputs))]
    proto = onnx.helper.make_node(node.op_type, names, outputs)
    proto.attribute.extend(ir.serde.serialize_attribute(attribute) for attribute in node.attributes.values())
    graph = onnx.GraphProto(node=[proto])
    feeds = {name: array for name, array in zip(names, inputs) if name}
    try:
        # ONNX Runtime widens float16, so it need not overflow where the reference does.
        with np.errstate(all="raise", under="ignore"):
            results = ReferenceEvaluator(graph, opsets={"": opset}).run(outputs, feeds)
    except Exception:  # the reference has no error type of its own; the node stays for the runtime to judge
        return None
    arrays = [np.asarray(result, order="C") for result in results]
    if node.op_type not in _KEEPS_ELEMENTS and all(map(_is_finite, feeds.values())):
        return arrays if all(map(_is_finite, arrays)) else None
    return arrays


def _is_finite(array: Array) -> bool:
    return array.dtype.kind != "f" or bool(np.isfinite(array).all())


def _is_well_defined(node: ir.Node, inputs: list[Any], opset: int) -> bool:
    first, op_type = inputs[0], node.op_type
    is_float = first.dtype.kind == "f"
    if op_type == "Softmax" and opset < 13:  # the reference does not flatten
        return False
    if op_type == "Cast" and is_float and first.size:
        low, high = INTEGER_RANGES.get(ir.DataType(node.attributes.get_int("to", 0)), (0, 1))
        return high == 1 or low <= float(first.min()) <= float(first.max()) <= high
    if op_type in ("Div", "Mod") and not inputs[1].all():
        return False
    if op_type == "Range":  # ONNX Runtime adds the step again and again
        return not is_float or all(number == int(number) and abs(number) < 2**24 for number in inputs)
    if op_type not in _KEEPS_ELEMENTS and op_type != "IsNaN" and op_type not in ("Cast", "Trilu"):
        if any(array is not None and array.dtype.kind == "f" and np.isnan(array).any() for array in inputs):
            return False
    return is_float or op_type not in _NEEDS_FLOATS

"""This module computes one node from arrays as ONNX Runtime does, where no runtime has reason to differ."""

from __future__ import annotations

import atexit
import os
import sys
import threading
from pathlib import Path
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
from symdims._ort.child.process import Child, Ended, NotStarted, Refused
from symdims._rewriter.matching import axis_of
from symdims._rewriter.sensitive_values import MOVING
from symdims._simplify.matching import overwrites

Array: TypeAlias = NDArray[Any]

MAX_SECONDS = 60.0

_CASTS = ("Cast", "CastLike")
# On integers these may overflow. Of the second kind, only the first input is data.
_COMBINING = ("Add", "Einsum", "Gemm", "MatMul", "Mul", "Pow", "Sub")
_ACCUMULATING = ("Abs", "CumProd", "CumSum", "Neg", "ReduceL1", "ReduceProd", "ReduceSum", "ReduceSumSquare")
_EXACT_IN_FLOAT32 = 2**24
_EXACT_IN_INT32 = 2**31 - 1
# Every supported ONNX Runtime has kernels for the opsets between these two.
_OLDEST_OPSET = 7
_NEWEST_OPSET = 21
_IR_VERSION = 8


class _KernelRunner:
    """One child process runs the small models of this whole process, and keeps nothing between them."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        # The child works in our own folder, so that it does not hold on to the caller's.
        self._child = Child(Path(__file__).parent)

    def run(self, model: bytes, feeds: dict[str, Any]) -> list[Any] | None:
        """Return the outputs, or None if the model does not run."""
        with self._lock:
            try:
                return list(self._child.ask(("evaluate", model, feeds), MAX_SECONDS))
            except (NotStarted, Refused, Ended):
                return None

    def stop(self) -> None:
        self._child.stop()


KERNELS = _KernelRunner()
atexit.register(KERNELS.stop)
if sys.platform != "win32":
    os.register_at_fork(after_in_child=KERNELS.reset)


def evaluate(node: ir.Node, inputs: list[Any], first: Tensor, opset: int) -> list[Array] | None:
    """Return the node's used outputs, or None if the node must stay for the user's runtime to judge.

    `first` is what is known of the first output. An input that the node leaves out is None.
    """
    try:
        with np.errstate(all="raise", under="ignore"):
            if _scatters_twice(node, inputs):
                return None
            if node.op_type in MOVING and overwrites(node):
                return _compute(node, inputs, first, opset)
            if not _is_well_defined(node.op_type, inputs, first.dtype):
                return None
            if first.dtype is DataType.FLOAT16:
                results = _compute_float16(node, inputs, first, opset)
            else:
                results = _compute(node, inputs, first, opset)
            if results is None:
                return None
            if first.dtype in INTEGER_RANGES and _overflows(node, inputs, first, opset, results[0]):
                return None
    except Exception:  # the arithmetic overflows, or the node is malformed
        return None
    if any(map(_has_nan, results)):
        return None
    if not all(map(_is_finite, results)) and all(map(_is_finite, inputs)):
        return None
    return results


def _compute_float16(node: ir.Node, inputs: list[Any], first: Tensor, opset: int) -> list[Array] | None:
    """Compute in float32, and return the results only if float16 holds them exactly.

    ONNX Runtime computes a chain of float16 nodes in float32, and rounds no result in between.
    """
    inputs = [_converted(array, np.float16, np.float32) for array in inputs]
    results = _compute(node, inputs, first, opset)
    if results is None:
        return None
    rounded = [_converted(array, np.float32, np.float16) for array in results]
    exact = inputs[:1] if node.op_type in _CASTS else results
    for array, wanted in zip(rounded, exact):
        # Compare in float64, since NumPy 1 compares a scalar in the other operand's type.
        if not np.array_equal(array.astype(float), wanted):
            return None
    return rounded


def _converted(array: Any, old: type, new: type) -> Any:
    """Convert the array to the type `new` if it has the type `old`."""
    if array is not None and array.dtype == old:
        return array.astype(new)
    return array


def _compute(node: ir.Node, inputs: list[Any], first: Tensor, opset: int) -> list[Array] | None:
    # Starting ONNX Runtime takes longer than optimizing a small model, so try NumPy first.
    result = _by_numpy(node, inputs, first)
    if result is None:
        return _by_runtime(node, inputs, opset)
    return [np.asarray(result, order="C")]


def _by_numpy(node: ir.Node, inputs: list[Any], first: Tensor) -> Any:
    """Compute the most common operators, and return None for the others."""
    op = kind(node)
    data = inputs[0]
    if first.dtype is None or first.static is None:
        return None
    if op in ("Add", "Sub", "Mul", "Neg") or (op in ("Div", "Sqrt") and data.dtype.kind == "f"):
        return EXACT_ON_FLOATS[node.op_type](*inputs)
    if op in _CASTS:
        return data.astype(first.dtype.numpy())
    if op == "Concat":
        return np.concatenate(inputs, axis_of(node))
    if op in RESHAPES:
        return data.reshape(first.static)
    if op == "Expand":
        return np.broadcast_to(data, first.static)
    if op == "Gather":
        return data.take(inputs[1], axis_of(node))
    if op == "Transpose":
        return data.transpose(node.attributes.get_ints("perm") or None)
    return None


def _by_runtime(node: ir.Node, inputs: list[Any], opset: int) -> list[Array] | None:
    """Run a model of this one node in ONNX Runtime."""
    if opset > _NEWEST_OPSET:
        # The installed runtime may know the operator's own version, and lack this opset.
        opset = onnx.defs.get_schema(node.op_type, opset).since_version
    model = onnx.ModelProto(ir_version=_IR_VERSION)
    model.opset_import.add(domain="", version=max(opset, _OLDEST_OPSET))
    proto = model.graph.node.add(op_type=node.op_type)
    proto.attribute.extend(map(ir.serde.serialize_attribute, node.attributes.values()))
    feeds = {}
    for index, array in enumerate(inputs):
        name = ""
        if array is not None:
            name = f"in{index}"
            feeds[name] = array
            dtype = DataType.from_numpy(array.dtype)
            model.graph.input.append(onnx.helper.make_tensor_value_info(name, dtype, None))
        proto.input.append(name)
    for index, output in enumerate(node.outputs):
        name = f"out{index}" if output.name else ""
        proto.output.append(name)
        if is_used(output):
            model.graph.output.add(name=name)
    return KERNELS.run(model.SerializeToString(), feeds)


def _overflows(node: ir.Node, inputs: list[Any], first: Tensor, opset: int, result: Array) -> bool:
    """Return whether arithmetic on integers gives another result in float64."""
    if node.op_type in _COMBINING:
        wide_inputs = [None if array is None else array.astype(float) for array in inputs]
    elif node.op_type in _ACCUMULATING:
        wide_inputs = [inputs[0].astype(float), *inputs[1:]]
    else:
        return False
    wide = _compute(node, wide_inputs, first, opset)
    return wide is None or not np.array_equal(result, wide[0])


def _is_finite(array: Array | None) -> bool:
    return array is None or array.dtype.kind != "f" or bool(np.isfinite(array).all())


def _has_nan(array: Array) -> bool:
    return array.dtype.kind == "f" and bool(np.isnan(array).any())


def _is_within(array: Array, low: int, high: int) -> bool:
    return not array.size or (low <= array.min().item() and array.max().item() <= high)


def _scatters_twice(node: ir.Node, inputs: list[Any]) -> bool:
    """Return whether a Scatter updates one element twice. ONNX leaves the order of the updates open."""
    if not node.op_type.startswith("Scatter"):
        return False
    data, indices, _ = inputs
    if node.op_type == "ScatterND":
        coordinates = list(np.moveaxis(indices, -1, 0))
    else:
        coordinates = list(np.indices(indices.shape, sparse=True))
        coordinates[axis_of(node)] = indices
    flat = np.ravel_multi_index(tuple(coordinates), data.shape[: len(coordinates)], mode="wrap")
    return bool(np.unique(flat).size < np.size(flat))


def _is_well_defined(op: str, inputs: list[Any], dtype: DataType | None) -> bool:
    """Return whether all runtimes should agree on the result for these inputs."""
    first = inputs[0]
    given = [array for array in inputs if array is not None]
    if dtype is DataType.BFLOAT16:
        return False
    if any(array.dtype.kind not in "biuf" or _has_nan(array) for array in given):
        return False
    if op in ("Div", "Mod") and not inputs[1].all():
        return False
    if first.dtype.kind != "f":
        if op in _CASTS:
            return True
        # Some of ONNX Runtime's integer kernels pass through narrower types.
        return all(_is_within(array, -_EXACT_IN_INT32, _EXACT_IN_INT32) for array in given)
    if op in _CASTS and dtype in INTEGER_RANGES and dtype is not DataType.BOOL:
        return _is_within(first, *INTEGER_RANGES[dtype])
    if op == "Range":
        # ONNX Runtime adds the step again and again, which only whole numbers survive exactly.
        return all(number == int(number) and abs(number) < _EXACT_IN_FLOAT32 for number in given)
    return True

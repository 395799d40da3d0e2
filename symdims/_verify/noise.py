"""Measure how far the original's outputs move when its arithmetic rounds differently."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx.helper import make_node

from symdims._graphs import defined_values
from symdims._inference.result import Inference
from symdims._verify.copies import Copies
from symdims._verify.feeds import Feed
from symdims._verify.protos import PREFIX, bodies, strip_shapes
from symdims._verify.runtime import Failed, Runtime

# Relative, and some tens of times what reordering a sum does to a float32: a value that a rewrite tips over
# a rounding step or a tie is then tipped by one of two opposite disturbances too.
_AMPLITUDES = {ir.DataType.FLOAT: 4e-6, ir.DataType.FLOAT16: 1e-3}
_STRENGTHS = (1.0, -1.0, 0.5, -0.5, 2.0, -2.0)
_FREQUENCY = 54321.0
_STRENGTH = f"{PREFIX}strength"
_MIN_DATA_SIZE = 5  # A smaller input may hold a scale from which a size is computed.
# Operators whose results are never sizes, counts or masks, which must stay exact.
_INEXACT = re.compile("MatMul$|Gemm|Conv|Einsum|Norm|Softmax|Attention|ReduceMean|Erf|Gelu|Tanh|Sigmoid|LSTM|GRU|RNN")


def disturbed_rounds(
    shapes: Inference, copies: Copies, runtime: Runtime, feeds: Sequence[Feed]
) -> Iterator[list[list[Any] | Failed]]:
    """Each round runs all feeds under another disturbance."""
    path = _disturbed_copy(shapes, copies)
    for strength in _STRENGTHS:
        setting = {_STRENGTH: np.array(strength, np.float32)}
        disturbed = [{name: _disturbed_input(array, strength) for name, array in feed.items()} for feed in feeds]
        yield runtime.run_all(path, [feed | setting for feed in disturbed])


def _disturbed_input(array: Any, strength: float) -> Any:
    if not isinstance(array, np.ndarray) or array.dtype not in (np.float32, np.float16) or array.size < _MIN_DATA_SIZE:
        return array
    if np.array_equal(array, np.round(array)):  # A mask, or counts.
        return array
    amplitude = strength * _AMPLITUDES[ir.DataType.from_numpy(array.dtype)]
    return (array * (1 + amplitude * np.random.default_rng(0).uniform(-1, 1, array.shape))).astype(array.dtype)


def _disturbed_copy(shapes: Inference, copies: Copies) -> Path:
    dtypes = {value.name: shapes[value].dtype for value in defined_values(shapes.model.graph)}
    count = 0
    with copies.edited(path := copies.whole.with_name("disturbed.onnx")) as proto:
        strip_shapes(proto)
        proto.graph.input.append(onnx.helper.make_tensor_value_info(_STRENGTH, onnx.TensorProto.FLOAT, []))
        for body in reversed(list(bodies(proto.graph))):  # Inner ones first, since a node is copied with its subgraphs.
            nodes = []
            for node in body.node:
                nodes.append(node)
                dtype = dtypes.get(node.output[0]) if node.output else None
                if dtype in _AMPLITUDES and _INEXACT.search(node.op_type):
                    count += 1
                    name, node.output[0] = node.output[0], f"{PREFIX}{count}"
                    nodes += _disturbance(node.output[0], name, dtype)
            replaced = len(body.node)
            body.node.extend(nodes)
            del body.node[:replaced]
    return path


def _disturbance(source: str, result: str, dtype: ir.DataType) -> list[onnx.NodeProto]:
    """`x + x*amplitude*strength*sin(x*frequency)`: erratic, yet equal for equal values, as rounding is."""
    nodes: list[onnx.NodeProto] = []

    def add(op_type: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(make_node(op_type, inputs, [f"{source}/{len(nodes)}"], **attributes))
        return f"{source}/{len(nodes) - 1}"

    def constant(number: float) -> str:
        return add("Constant", value=onnx.numpy_helper.from_array(np.array(number, np.float32)))

    x = add("Cast", source, to=onnx.TensorProto.FLOAT)
    wave = add("Sin", add("Mul", x, constant(_FREQUENCY)))
    share = add("Mul", wave, add("Mul", _STRENGTH, constant(_AMPLITUDES[dtype])))
    disturbed = add("Add", x, add("Mul", x, share))
    return [*nodes, make_node("Cast", [disturbed], [result], to=int(dtype))]

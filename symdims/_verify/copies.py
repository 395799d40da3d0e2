"""Write scratch copies of a model for ONNX Runtime, and edit their protos."""

from __future__ import annotations

import contextlib
import tempfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TypeAlias

import numpy as np
import onnx
import onnx_ir as ir

from symdims._cost.model import weight_bytes
from symdims._files.writing import DataWriter, Writer
from symdims._graph.protos import Body, bodies
from symdims._graph.walks import all_nodes, model_nodes
from symdims._ops import RANDOM
from symdims._verify.result import Unverifiable

PREFIX = "symdims.verify/"  # Of the values that are added.
PLAIN_TYPES = {*range(onnx.TensorProto.FLOAT, onnx.TensorProto.UINT64 + 1)}  # Shape and Slice take these in any opset.
_MAX_INLINE_BYTES = 2**24  # More weights go in a data file, which is written once and not with every edit.

BodyKey: TypeAlias = tuple[str, ...]  # A subgraph's attribute, then its node's outputs. It is the same in every copy.


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield a temporary folder for copies. If it cannot be removed afterwards, that is no error."""
    try:
        with tempfile.TemporaryDirectory(prefix="symdims-", ignore_cleanup_errors=True) as name:
            yield Path(name)
    except OSError as error:
        raise Unverifiable(f"cannot write a temporary copy: {error.strerror or error}") from error


class Copies:
    """Each copy is edited for one purpose. They share one data file."""

    def __init__(self, model: ir.Model, folder: Path) -> None:
        self.model = model
        self.whole = Path(tempfile.mkdtemp(dir=folder)).resolve() / "model.onnx"
        # The child looks data up from the root, so external data stays where it is.
        root = Path(self.whole.anchor)
        data = DataWriter(self.whole.with_name("model.onnx.data"), reuse_data_in=root, base=root)
        Writer(model).write_with(self.whole, data.store, external=weight_bytes(model) > _MAX_INLINE_BYTES)
        self.random = {  # The operator of each random node, by the name of its output.
            node.outputs[0].name: node.op_type
            for node in model_nodes(model)
            if _is_random(node.op_type, len(node.inputs))
        }
        if self.random:
            with self.edited(self.whole) as proto:
                _seed(proto)

    @contextlib.contextmanager
    def edited(self, path: Path) -> Iterator[onnx.ModelProto]:
        proto = onnx.ModelProto.FromString(self.whole.read_bytes())
        yield proto
        path.write_bytes(proto.SerializeToString())

    @cached_property
    def bare(self) -> Path:
        """This copy declares no shapes, so that none can affect its results."""
        return self.variant("bare")

    def variant(self, name: str, *edits: Callable[[onnx.ModelProto], None]) -> Path:
        """Write a bare copy with further edits."""
        path = self.whole.with_name(f"{name}.onnx")
        with self.edited(path) as proto:
            for edit in (strip_shapes, *edits):
                edit(proto)
        return path


def _is_random(op_type: str, input_count: int) -> bool:
    return op_type in RANDOM or (op_type == "Dropout" and input_count == 3)


def _seed(proto: onnx.ModelProto) -> None:
    """Seed by output name, so that a node draws the same numbers in both models, and two nodes draw different ones."""
    for node in nodes(proto):
        if _is_random(node.op_type, len(node.input)) and all(each.name != "seed" for each in node.attribute):
            seed = zlib.crc32(node.output[0].encode()) % 2**24
            attribute = onnx.helper.make_attribute("seed", seed if node.op_type == "Dropout" else float(seed))
            node.attribute.append(attribute)


def nodes(proto: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    return (node for body in bodies(proto.graph, *proto.functions) for node in body.node)


def body_keys(graph: ir.Graph) -> dict[ir.Graph, BodyKey]:
    keys = {}
    for node in all_nodes(graph):
        for attribute in node.attributes.values():
            if attribute.type is ir.AttributeType.GRAPH:
                keys[attribute.value] = (attribute.name, *(value.name or "" for value in node.outputs))
    return keys


def constant_node(name: str, numbers: Sequence[int]) -> onnx.NodeProto:
    value = onnx.numpy_helper.from_array(np.array(numbers, np.int64))
    return onnx.helper.make_node("Constant", [], [name], value=value)


def replace_nodes(body: Body, new: Sequence[onnx.NodeProto]) -> None:
    """`new` may hold nodes of `body`, which must be copied before they are deleted."""
    replaced = len(body.node)
    body.node.extend(new)
    del body.node[:replaced]


def strip_shapes(proto: onnx.ModelProto) -> None:
    """Forget the declared shapes of computed values.

    A Loop's body keeps those of its outputs, from which ONNX Runtime makes the result of zero iterations.
    """
    declared = list(proto.graph.output)
    for body in bodies(proto.graph, *proto.functions):
        declared += body.value_info
        for node in body.node:
            if node.op_type != "Loop":
                declared += [info for each in node.attribute if each.HasField("g") for info in each.g.output]
    for info in declared:
        if info.type.HasField("tensor_type"):
            info.type.tensor_type.ClearField("shape")

"""Scratch copies of a model for ONNX Runtime, edited for one purpose each. They share one data file."""

from __future__ import annotations

import contextlib
import tempfile
import zlib
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path

import onnx
import onnx_ir as ir

from symdims._cost.meter import weight_bytes
from symdims._files.writing import Writer
from symdims._graphs import all_nodes
from symdims._inference.ops.creation import RANDOM
from symdims._verify.protos import nodes, strip_shapes

_MAX_INLINE_BYTES = 2**24  # More weights go in a data file, which is written once and not with every edit.


class Copies:
    def __init__(self, model: ir.Model, folder: Path) -> None:
        self.model = model
        self.whole = Path(tempfile.mkdtemp(dir=folder)) / "model.onnx"
        # Data is copied: ONNX Runtime refuses a symlink to it, and onnx a file that has a hard link.
        Writer(model).write(self.whole, "model.onnx.data", external=weight_bytes(model) > _MAX_INLINE_BYTES)
        graphs = [model.graph, *(function.graph for function in model.functions.values())]
        self.random = {  # The operator of each random node, by the name of its output.
            node.outputs[0].name: node.op_type
            for graph in graphs
            for node in all_nodes(graph)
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
        """A copy whose results no declared shape can affect."""
        return self.variant("bare")

    def variant(self, name: str, *edits: Callable[[onnx.ModelProto], None]) -> Path:
        """A bare copy with further edits."""
        with self.edited(path := self.whole.with_name(f"{name}.onnx")) as proto:
            for edit in (strip_shapes, *edits):
                edit(proto)
        return path


def _is_random(op_type: str, input_count: int) -> bool:
    return op_type in RANDOM or (op_type == "Dropout" and input_count == 3)


def _seed(proto: onnx.ModelProto) -> None:
    """By output name: a node draws the same numbers in both models, and two nodes draw different ones."""
    for node in nodes(proto):
        if _is_random(node.op_type, len(node.input)) and all(each.name != "seed" for each in node.attribute):
            seed = zlib.crc32(node.output[0].encode()) % 2**24
            attribute = onnx.helper.make_attribute("seed", seed if node.op_type == "Dropout" else float(seed))
            node.attribute.append(attribute)

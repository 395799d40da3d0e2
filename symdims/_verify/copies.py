"""Scratch copies of a model for ONNX Runtime, edited for one purpose each. They share one data file."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import onnx
import onnx_ir as ir

from symdims._files import runnable_copy

_RANDOM = {"Bernoulli", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
PREFIX = "symdims.verify/"  # Of the values that are added.


class Copies:
    def __init__(self, model: ir.Model, folder: Path) -> None:
        self.whole = runnable_copy(model, folder)
        roots = [model.graph, *model.functions.values()]
        nodes = (node for root in roots for node in ir.traversal.RecursiveGraphIterator(root))
        self.random = {
            node.outputs[0].name: node.op_type
            for node in nodes
            if _is_random(node.op_type, len(node.inputs)) and "seed" not in node.attributes
        }
        if self.random:
            with self.edited(self.whole) as proto:
                _seed(proto)

    @contextlib.contextmanager
    def edited(self, path: Path) -> Iterator[onnx.ModelProto]:
        proto = onnx.ModelProto.FromString(self.whole.read_bytes())
        yield proto
        path.write_bytes(proto.SerializeToString())

    def bare(self, probed: Sequence[str] = ()) -> Path:
        """A copy that claims no shapes, and has the real shapes of the values in `probed` as further outputs."""
        with self.edited(path := self.whole.with_name("bare.onnx")) as proto:
            strip(proto)
            for number, name in enumerate(probed):
                proto.graph.node.append(onnx.helper.make_node("Shape", [name], [f"{PREFIX}{number}"]))
                proto.graph.output.add(name=f"{PREFIX}{number}")
        return path


def strip(proto: onnx.ModelProto) -> None:
    """A Loop's body keeps its output shapes, from which ONNX Runtime makes the result of zero turns."""
    loop_bodies = {id(graph): graph for node in _nodes(proto) if node.op_type == "Loop" for graph in _subgraphs(node)}
    for body in bodies(proto.graph, *proto.functions):
        declared = list(body.value_info)
        if isinstance(body, onnx.GraphProto) and id(body) not in loop_bodies:
            declared += body.output
        for info in declared:
            if info.type.HasField("tensor_type"):
                info.type.tensor_type.ClearField("shape")


def bodies(*roots: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.GraphProto | onnx.FunctionProto]:
    pending = list(roots)
    while pending:
        yield (body := pending.pop())
        pending += [graph for node in body.node for graph in _subgraphs(node)]


def _nodes(proto: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    return (node for body in bodies(proto.graph, *proto.functions) for node in body.node)


def _subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def _is_random(op_type: str, input_count: int) -> bool:
    return op_type in _RANDOM or (op_type == "Dropout" and input_count == 3)


def _seed(proto: onnx.ModelProto) -> None:
    """By output name: a node draws the same numbers in both models, and two nodes draw different ones."""
    for node in _nodes(proto):
        if _is_random(node.op_type, len(node.input)) and all(each.name != "seed" for each in node.attribute):
            seed = zlib.crc32(node.output[0].encode()) % 2**24
            node.attribute.append(
                onnx.helper.make_attribute("seed", seed if node.op_type == "Dropout" else float(seed))
            )

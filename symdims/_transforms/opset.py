"""Convert a model to another opset with onnx's converter, which never sees the weights."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator

import onnx
import onnx_ir as ir

from symdims._errors import SymdimsError
from symdims._graph.walks import all_nodes, op_name
from symdims._inference.annotate import annotate
from symdims._inference.annotations import Annotations
from symdims._inference.assumptions import UserAssumptions
from symdims._inference.result import Inference
from symdims._report.records import node_ref
from symdims._rewriter.constants import read
from symdims._rewriter.plan_builder import ALLOWZERO_OPSET
from symdims._transforms.opset_hazards import load_time_objections

_MAX_SHOWN_BYTES = 1024  # the converter may need an operand's contents
_RUNTIME_NORMS = ("LayerNormalization", "SimplifiedLayerNormalization")  # ONNX Runtime has them in every opset
_OLD_RESIZE = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
_PASSED_THROUGH = "symdims.unconverted"


def convert(model: ir.Model, opset: int) -> None:
    """The model must be sorted, and have no functions."""
    if (current := model.opset_imports.get("", opset)) == opset:
        return
    weights: defaultdict[Hashable, deque[ir.TensorProtocol]] = defaultdict(deque)  # sibling graphs may share a name

    def hidden(name: str | None, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if tensor.dtype is ir.DataType.STRING or tensor.nbytes <= _MAX_SHOWN_BYTES:
            return ir.Tensor(read(tensor), name=name) if isinstance(tensor, ir.ExternalTensor) else tensor
        weights[name, tensor.dtype, tensor.shape.numpy()].append(tensor)
        return ir.ExternalTensor("hidden", 0, 0, tensor.dtype, shape=ir.Shape(tensor.shape.numpy()), name=name or "")

    def restored(name: str | None, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        return (weights[name, tensor.dtype, tensor.shape.numpy()] or deque([tensor])).popleft()

    light = model.clone()
    inferred = Inference(light, UserAssumptions(allow_empty=True))
    annotate(Annotations(inferred))  # without ranks, it flattens each Softmax
    for node in all_nodes(light.graph):
        if _is_misconverted(inferred, node, current, opset):
            raise SymdimsError(f"cannot convert {node_ref(node)} to opset {opset}: it would compute something else")
        if not node.domain and node.op_type in _RUNTIME_NORMS and not onnx.defs.has(node.op_type, current):
            node.domain, light.opset_imports[_PASSED_THROUGH] = _PASSED_THROUGH, 1
    _map_tensors(light, hidden)
    proto = ir.to_proto(light)
    if isinstance(converted := _converted(proto, opset), str):
        count = bisect_left(range(len(light.graph)), True, key=lambda n: bool(_objection(proto, n + 1, opset)))
        what = node_ref(light.graph[count]) if count < len(light.graph) else "the model"
        reason = _objection(proto, count + 1, opset) or converted
        raise SymdimsError(f"cannot convert {what} to opset {opset}: {reason}")
    result = ir.from_proto(converted)
    _map_tensors(result, restored)
    if result.opset_imports.pop(_PASSED_THROUGH, None):
        for node in all_nodes(result.graph):
            node.domain = node.domain.removeprefix(_PASSED_THROUGH)
    _restore_declarations(model.graph, result.graph)
    for node, reason in load_time_objections(model, result):
        raise SymdimsError(f"cannot convert {node_ref(node)} to opset {opset}: {reason}")
    model.graph = result.graph
    model.ir_version = max(model.ir_version, onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)]))


def _is_misconverted(inferred: Inference, node: ir.Node, old: int, new: int) -> bool:
    """The changes of meaning that the converter overlooks."""
    op, inputs = op_name(node), [inferred[value] for value in node.inputs if value is not None]
    if op in ("Softmax", "LogSoftmax", "Hardmax") and new < 13 <= old:
        return node.attributes.get_int("axis", -1) not in (-1, len(inputs[0].shape or ()) - 1) or (
            "axis" not in node.attributes and len(inputs[0].shape or ()) != 2
        )
    if op == "Resize" and old < 11 <= new and node.attributes.get_string("mode", "nearest") == "nearest":
        scales = inputs[-1].elements or [0]  # it used to round up when shrinking
        return not all(isinstance(scale, int | float) and scale >= 1 for scale in scales)
    if op in ("Clip", "Pad") and old < 11 <= new:  # their attributes become inputs of float32, whatever the data is
        has_numbers = op == "Pad" or bool(node.attributes)
        is_constant = node.attributes.get_string("mode", "constant") == "constant"
        return has_numbers and is_constant and inputs[0].dtype not in (None, ir.DataType.FLOAT)
    if op == "Attention":
        return (old < 25) != (new < 25)  # from 25, ONNX Runtime treats a fully masked row and an empty axis otherwise
    if op == "Scan":
        return (old < 9) != (new < 9)  # at opset 8 its inputs have a batch axis
    return op == "GroupNormalization" and (old < 21) != (new < 21)


def _converted(proto: onnx.ModelProto, opset: int) -> onnx.ModelProto | str:
    """Or else the reason, without the place in onnx's source that it starts with."""
    try:
        return onnx.version_converter.convert_version(proto, opset)
    except Exception as error:  # it has several error types
        return " ".join(str(error).rpartition("failed: ")[2].split())


def _objection(proto: onnx.ModelProto, count: int, opset: int) -> str | None:
    """To the first `count` nodes."""
    start = onnx.ModelProto()
    start.CopyFrom(proto)
    del start.graph.node[count:], start.graph.output[:]
    return result if isinstance(result := _converted(start, opset), str) else None


def _map_tensors(model: ir.Model, change: Callable[[str | None, ir.TensorProtocol], ir.TensorProtocol]) -> None:
    for graph in model.graphs():
        for value in graph.initializers.values():
            if value.const_value is not None:
                value.const_value = change(value.name, value.const_value)
        for node in graph:
            for name, attribute in list(node.attributes.items()):
                if attribute.type is ir.AttributeType.TENSOR:
                    node.attributes[name] = ir.AttrTensor(name, change(node.outputs[0].name, attribute.value))


def _values_by_path(graph: ir.Graph, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], ir.Value]]:
    """Yield each value with a key that conversion keeps. A name is not enough, since two branches may share one."""
    for value in (*graph.inputs, *graph.initializers.values()):
        yield (*path, value.name or ""), value
    for node in graph:
        for value in node.outputs:
            yield (*path, value.name or ""), value
        for name, attribute in node.attributes.items():
            if attribute.type is ir.AttributeType.GRAPH:
                owner = " ".join(value.name or "" for value in node.outputs)
                yield from _values_by_path(attribute.as_graph(), (*path, owner, name))


def _restore_declarations(old: ir.Graph, new: ir.Graph) -> None:
    """The converter drops metadata, and adds what onnx's inference finds, which is not always true."""
    new.doc_string = old.doc_string
    new.metadata_props.update(old.metadata_props)
    twins = dict(_values_by_path(old))
    for path, value in _values_by_path(new):
        twin = twins.get(path)
        if not value.is_initializer():
            value.shape = None if twin is None else twin.shape
        if twin is not None:
            value.doc_string = twin.doc_string
            value.type = twin.type or value.type if value.graph is new else value.type  # with its denotation
            value.meta.update(twin.meta)  # with its quantization annotation
            value.metadata_props.update(twin.metadata_props)
            if (node := value.producer()) and (former := twin.producer()):
                node.metadata_props.update(former.metadata_props)
                if node.op_type == "Resize" and old.opset_imports[""] < 11 <= new.opset_imports[""]:
                    for name, text in _OLD_RESIZE.items():  # some versions of the converter leave them out
                        node.attributes.add(ir.AttrString(name, text))
                if node.op_type == "Reshape" != former.op_type and new.opset_imports[""] >= ALLOWZERO_OPSET:
                    node.attributes.add(ir.AttrInt64("allowzero", 1))  # it restores a shape, which may hold a 0

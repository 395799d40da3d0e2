"""Convert a model to another opset with onnx's converter, and mend its mistakes."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator

import numpy as np
import onnx
import onnx_ir as ir

from symdims._errors import SymdimsError
from symdims._graph.walks import all_nodes, given_inputs, op_name, subgraphs
from symdims._inference.annotate import annotate
from symdims._inference.annotations import Annotations
from symdims._inference.assumptions import UserAssumptions
from symdims._inference.result import Inference
from symdims._ort.hazards import hidden_shapes
from symdims._rewriter.constants import read
from symdims._rewriter.matching import known_rank
from symdims._rewriter.plan import new
from symdims._rewriter.plan_builder import ALLOWZERO_OPSET
from symdims._transforms.node_writer import NodeWriter
from symdims._transforms.opset.hazards import load_time_objections
from symdims._transforms.opset.older_forms import with_zeros_of
from symdims._transforms.opset.schemas import form_fault, refusal, schema_of

_MAX_VISIBLE_BYTES = 1024  # The converter may need the contents of a small operand.
# ONNX Runtime has these in every opset. The converter passes them through only in another domain.
_RUNTIME_NORMS = ("LayerNormalization", "SimplifiedLayerNormalization")
_UNCONVERTED_DOMAIN = "symdims.unconverted"
_ERF_OPSET = 9
_LARGEST = float(np.finfo(np.float32).max)
# These attributes became inputs in opset 11, in this order.
_OLD_DEFAULTS = {"Clip": {"min": -_LARGEST, "max": _LARGEST}, "Pad": {"pads": 0.0, "value": 0.0}}


def convert(model: ir.Model, opset: int) -> None:
    """Convert `model` to `opset`, or refuse before any change. It must be sorted and have no functions."""
    old_opset = model.opset_imports.get("", opset)
    if old_opset == opset:
        return
    clone = model.clone()
    inferred = Inference(clone, UserAssumptions(allow_empty=True))
    annotate(Annotations(inferred, hidden_shapes(inferred)))  # Without ranks, the converter flattens each Softmax.
    writer = NodeWriter(clone.graph, old_opset, "opset")
    for node in all_nodes(clone.graph):
        if _is_misconverted(inferred, node, old_opset, opset):
            raise refusal(node, opset, f"{node.op_type} computes something else there than at opset {old_opset}")
        if op_name(node) == "com.microsoft.Gelu" and opset < _ERF_OPSET <= old_opset:
            if inferred[node.outputs[0]].dtype is not ir.DataType.FLOAT:
                raise refusal(node, opset, f"ONNX Runtime runs this type with an Erf, which needs opset {_ERF_OPSET}")
        if op_name(node) == "Hardmax" and old_opset < 13 <= opset:
            _flatten_hardmax(inferred, node, writer)
        is_converted = old_opset < 11 <= opset and _move_numbers_to_inputs(inferred, node, writer)
        if is_converted or (op_name(node) in _RUNTIME_NORMS and not onnx.defs.has(node.op_type, old_opset)):
            node.domain = _UNCONVERTED_DOMAIN
            clone.opset_imports[_UNCONVERTED_DOMAIN] = 1

    result = _convert_without_weights(clone, opset)
    if result.opset_imports.pop(_UNCONVERTED_DOMAIN, None):
        for node in all_nodes(result.graph):
            node.domain = node.domain.removeprefix(_UNCONVERTED_DOMAIN)
    _restore_declarations(model.graph, result.graph)
    for node, reason in load_time_objections(model, result):
        raise refusal(node, opset, reason)
    model.graph = result.graph
    least_ir_version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    model.ir_version = max(model.ir_version, least_ir_version)


def _move_numbers_to_inputs(inferred: Inference, node: ir.Node, writer: NodeWriter) -> bool:
    """Give an old Clip or Pad its form of opset 11, in which the converter would make every number a float32."""
    op = op_name(node)
    if op not in _OLD_DEFAULTS or (op == "Pad" and "pads" not in node.attributes):
        return False
    dtype = inferred[given_inputs(node)[0]].dtype
    if dtype in (None, ir.DataType.FLOAT):
        return False
    node.resize_inputs(3)
    for position, (name, default) in enumerate(_OLD_DEFAULTS[op].items(), 1):
        attribute = node.attributes.pop(name, None)
        numbers = np.array(attribute.value if attribute else default)
        with np.errstate(over="ignore"):
            numbers = numbers.astype(np.int64 if name == "pads" else dtype.numpy())
        node.replace_input_with(position, writer.value(numbers))
    return True


def _flatten_hardmax(inferred: Inference, node: ir.Node, writer: NodeWriter) -> None:
    """An old Hardmax works on all axes from `axis` on. Not every release of the converter knows that."""
    (x,) = given_inputs(node)
    axis = node.attributes.get_int("axis", 1)
    if axis == -1 or axis == known_rank(inferred[x]) - 1:
        return
    marks = writer.write(new("Hardmax", new("Flatten", x, axis=axis), axis=1), before=node)
    shape = writer.write(new("Shape", x), before=node)
    node.op_type = "Reshape"
    node.attributes.clear()
    node.resize_inputs(2)
    node.replace_input_with(0, marks)
    node.replace_input_with(1, shape)


def _is_misconverted(inferred: Inference, node: ir.Node, old: int, new: int) -> bool:
    """Return True if the node's meaning changes between the opsets in a way that the converter overlooks."""
    op = op_name(node)
    attributes = node.attributes
    inputs = [inferred[value] for value in given_inputs(node)]

    def crosses(opset: int) -> bool:
        return (old < opset) != (new < opset)

    if op == "Resize" and old < 11 <= new and attributes.get_string("mode", "nearest") == "nearest":
        # Before opset 11 it rounds up when it shrinks. Unknown scales may shrink.
        scales = inputs[-1].elements
        return not scales or not all(isinstance(scale, int | float) and scale >= 1 for scale in scales)
    if op == "Attention":
        return crosses(25)  # ONNX Runtime changes how it treats a fully masked row and an empty axis.
    if op == "Scan":
        return crosses(9)  # At opset 8 its inputs have a batch axis.
    if op == "GroupNormalization":
        return crosses(21)  # Its weights are per group before, and per channel from then on.
    return False


def _convert_without_weights(model: ir.Model, opset: int) -> ir.Model:
    """Run the converter with placeholders for the weights, so that they are neither loaded nor copied."""
    # Sibling graphs may use the same name, so each key has a queue.
    weights: defaultdict[Hashable, deque[ir.TensorProtocol]] = defaultdict(deque)

    def hide(name: str | None, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if tensor.dtype is not ir.DataType.STRING and tensor.nbytes > _MAX_VISIBLE_BYTES:
            shape = tensor.shape.numpy()
            weights[name, tensor.dtype, shape].append(tensor)
            return ir.ExternalTensor("hidden", 0, 0, tensor.dtype, shape=ir.Shape(shape), name=name or "")
        if isinstance(tensor, ir.ExternalTensor):
            return ir.Tensor(read(tensor), name=name)
        return tensor

    def restore(name: str | None, tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        hidden = weights[name, tensor.dtype, tensor.shape.numpy()]
        return hidden.popleft() if hidden else tensor

    _map_tensors(model, hide)
    proto = ir.to_proto(model)
    try:
        converted = onnx.version_converter.convert_version(proto, opset)
    except Exception as error:  # The converter has several error types.
        # It does not name the node, so we search for the first one at which it fails.
        nodes = model.graph
        index = bisect_left(range(len(nodes)), True, key=lambda last: _fails_up_to(proto, last, opset))
        if index == len(nodes):
            raise SymdimsError(f"cannot convert the model to opset {opset}: onnx's converter refuses it") from error
        reason = _why_unconvertible(nodes[index], model.opset_imports[""], opset)
        raise refusal(nodes[index], opset, reason) from error
    result = ir.from_proto(converted)
    _map_tensors(result, restore)
    return result


def _fails_up_to(proto: onnx.ModelProto, last: int, opset: int) -> bool:
    """Return whether the converter fails on the nodes up to index `last`."""
    prefix = onnx.ModelProto()
    prefix.CopyFrom(proto)
    del prefix.graph.node[last + 1 :]
    del prefix.graph.output[:]
    try:
        onnx.version_converter.convert_version(prefix, opset)
    except Exception:
        return True
    return False


def _why_unconvertible(node: ir.Node, old: int, new: int) -> str:
    """Name the cause in our words, since the converter's messages speak of its own adapters."""
    if not node.domain and schema_of(node, old) is None:
        return f"{node.op_type} is no standard operator at the model's opset {old}"
    if subgraphs(node):
        return f"onnx cannot convert it, or a node inside it, from opset {old}"
    fault = form_fault(node, new) if new < old else None
    return fault or f"onnx cannot convert this form of {node.op_type} from opset {old}"


def _map_tensors(model: ir.Model, change: Callable[[str | None, ir.TensorProtocol], ir.TensorProtocol]) -> None:
    """Replace each initializer and each tensor attribute by `change(name, tensor)`."""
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
    """Copy back the metadata that the converter drops, and the shapes and types that it overwrites."""
    new.doc_string = old.doc_string
    new.metadata_props.update(old.metadata_props)
    originals = dict(_values_by_path(old))
    for path, value in _values_by_path(new):
        original = originals.get(path)
        # The converter adds the shapes that onnx infers, which are not always true.
        if not value.is_initializer():
            value.shape = original.shape if original else None
        if original is None:
            continue
        value.doc_string = original.doc_string
        if original.type and (value.graph is new or value.type is None):
            value.type = original.type  # The type holds the denotation.
        value.meta.update(original.meta)  # This holds the quantization annotation.
        value.metadata_props.update(original.metadata_props)
        node, old_node = value.producer(), original.producer()
        if node and old_node:
            node.metadata_props.update(old_node.metadata_props)
            _keep_meaning(node, old_node, old, new)


def _keep_meaning(node: ir.Node, old_node: ir.Node, old: ir.Graph, new: ir.Graph) -> None:
    """Add what a converted node needs to compute the same as before."""
    old_opset, opset = old.opset_imports[""], new.opset_imports[""]
    if node.op_type == "Resize" and old_opset < 11 <= opset:
        # Some versions of the converter leave these out.
        node.attributes.add(ir.AttrString("coordinate_transformation_mode", "asymmetric"))
        node.attributes.add(ir.AttrString("nearest_mode", "floor"))
    if node.op_type == "Reshape" and old_node.op_type != "Reshape" and old_opset < 13 <= opset:
        # It restores the shape of a flattened Softmax, which may hold a 0.
        if opset >= ALLOWZERO_OPSET:
            node.attributes.add(ir.AttrInt64("allowzero", 1))
        else:
            x, shape = given_inputs(node)
            node.replace_input_with(0, NodeWriter(new, opset, "opset").write(with_zeros_of(x, shape), before=node))

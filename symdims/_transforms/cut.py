"""Make inner tensors the inputs of a model, and drop what only led to them."""

from __future__ import annotations

import difflib
from collections.abc import Sequence

import onnx_ir as ir
from onnx_ir.passes import common

from symdims._algebra.parser import names_only
from symdims._errors import SymdimsError
from symdims._graph.walks import is_used
from symdims._inference.annotations import Annotations, WithheldShapes
from symdims._inference.assumptions import Metadata, UserAssumptions
from symdims._inference.input_dims import InputDims
from symdims._inference.result import Inference
from symdims._ops.tensor import Tensor
from symdims._rewriter.names import NameGenerator
from symdims._transforms.records.cut import CutRecord


def cut(model: ir.Model, names: Sequence[str]) -> None:
    """Apply the cut and record it. The new inputs follow those of the old ones that are still read."""
    graph = model.graph
    metadata = Metadata.read(model)
    done = {name for record in metadata.changes if isinstance(record, CutRecord) for name in record.inputs}
    values = dict.fromkeys(_tensor_named(graph, name) for name in names if name.strip() not in done)
    if not values:  # A second run finds the tensors among the inputs.
        return
    annotations = Annotations(Inference(model, UserAssumptions()), WithheldShapes(set(), {}, {}))
    inputs = [_as_input(annotations, value) for value in values]

    generator = NameGenerator(graph)
    was_read = [value for value in graph.inputs if is_used(value)]
    for value, new_input in zip(values, inputs):
        value.name = generator.fresh("cut")  # Its node may stay for the sake of another result.
        ir.convenience.replace_all_uses_with(value, new_input)
    graph.inputs.extend(inputs)
    common.RemoveUnusedNodesPass()(model)
    for value in inputs:
        if not is_used(value):
            raise SymdimsError(f"cannot cut at {value.name!r}: no output would depend on it")
    dropped = [value for value in was_read if not is_used(value)]
    for value in dropped:
        graph.inputs.remove(value)
        graph.initializers.pop(value.name or "", None)

    dims = InputDims(model).meanings
    metadata.assumptions = [(basis, text) for basis, text in metadata.assumptions if names_only(text, dims)]
    metadata.changes.append(CutRecord.of(inputs, dropped))
    metadata.write(model)


def is_computed(graph: ir.Graph, name: str) -> bool:
    """Return whether a node of the main graph computes a tensor of this name."""
    return any(value.name in (name, name.strip()) for node in graph for value in node.outputs)


def _tensor_named(graph: ir.Graph, name: str) -> ir.Value:
    computed = {value.name: value for node in graph for value in node.outputs if value.name}
    if name not in computed:
        name = name.strip()
    if name in computed and not computed[name].is_graph_output():
        return computed[name]
    nodes = [node for node in graph if node.name == name]
    if name in computed:
        reason = "it is an output; keep only the others"
    elif any(value.name == name for value in graph.inputs):
        reason = "it is an input already"
    elif name in graph.initializers:
        reason = "it is a weight"
    elif nodes:
        reason = f"that is a node, whose result is {nodes[0].outputs[0].name!r}"
    else:
        reason = "no node of the main graph computes it"
        nearest = difflib.get_close_matches(name, computed, 3, 0.6)
        if nearest:
            reason += f"; the nearest names are {', '.join(map(repr, nearest))}"
    raise SymdimsError(f"cannot cut at {name!r}: {reason}")


def _as_input(annotations: Annotations, value: ir.Value) -> ir.Value:
    """Return an input with the name of `value`, and with the dims that an inspection shows for it."""
    tensor = annotations.inferred[value]
    dims = annotations.formulas(value)
    if not isinstance(tensor, Tensor) or tensor.dtype is None or dims is None:
        raise SymdimsError(f"cannot cut at {value.name!r}: it is no tensor of known type and rank")
    return ir.val(value.name, tensor.dtype, dims)

"""Let the original take the inner tensors that `cut` has made inputs. This shares no code with `cut`."""

from __future__ import annotations

import re
from collections.abc import Sequence

import onnx_ir as ir

from symdims._graph.walks import read_by
from symdims._inference.assumptions import Metadata, UserAssumptions
from symdims._inference.input_dims import InputDims
from symdims._inference.result import Inference
from symdims._pipeline import snapshot
from symdims._transforms.records.base import NoReference
from symdims._transforms.records.cut import CutRecord


def with_inner_inputs(original: ir.Model, rewritten: ir.Model) -> ir.Model:
    """Return a copy of `original` with the inputs of the cuts that `rewritten` records, or else itself.

    Only the nodes that lack an input afterwards are removed.
    """
    given = {value.name for value in original.graph.inputs}
    records = Metadata.read(rewritten).changes_of(CutRecord)
    earlier = Metadata.read(original).changes
    records = [record for record in records if record not in earlier and given.isdisjoint(record.inputs)]
    if not records:
        return original
    model = snapshot(original)
    for record in records:
        _feed(model, record)
        _drop(model.graph, record.dropped)

    # What the original assumed of the dims that are gone cannot be read any more.
    metadata = Metadata.read(model)
    lost = InputDims(original).meanings.keys() - InputDims(model).meanings.keys()
    metadata.assumptions = [each for each in metadata.assumptions if not any(_names(each[1], dim) for dim in lost)]
    metadata.write(model)
    return model


def _names(condition: str, dim: str) -> bool:
    return re.search(rf"(?<!\w){re.escape(dim)}(?!\w)", condition) is not None


def _feed(model: ir.Model, record: CutRecord) -> None:
    inferred = Inference(model, UserAssumptions(allow_empty=True))
    computed = {value.name: value for node in model.graph for value in node.outputs}
    for name, dims in record.inputs.items():
        if name not in computed:
            raise NoReference(f"the original has no tensor {name!r}, at which the other model was cut")
        fed = ir.val(name, inferred[computed[name]].dtype, dims)
        computed[name].name = f"symdims.verify/unread/{name}"
        for node, index in computed[name].uses():
            node.replace_input_with(index, fed)
        model.graph.inputs.append(fed)


def _drop(graph: ir.Graph, names: Sequence[str]) -> None:
    lost = {value for value in graph.inputs if value.name in names}
    for value in lost:
        graph.inputs.remove(value)
    stranded = []
    for node in graph:
        if not lost.isdisjoint(read_by(node)):
            stranded.append(node)
            lost.update(node.outputs)
    for value in lost.intersection(graph.outputs):
        graph.outputs.remove(value)
    graph.remove(stranded)

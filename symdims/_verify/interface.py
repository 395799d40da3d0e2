"""Read the two models, and compare their inputs and outputs."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TypeAlias

import onnx
import onnx_ir as ir

from symdims import _files
from symdims._conversion import to_ir
from symdims._errors import SymdimsError
from symdims._files.formats import read_proto
from symdims._verify.inputs.feeds import required_inputs

ModelSource: TypeAlias = "ir.Model | onnx.ModelProto | str | os.PathLike[str]"


def as_model(source: ModelSource) -> ir.Model:
    """The IR has one shape for an input that is also an output. Here it is the input's, which callers are held to."""
    if isinstance(source, ir.Model):
        return source
    if not isinstance(source, onnx.ModelProto | str | os.PathLike):
        raise SymdimsError(f"a model must be an ir.Model, a ModelProto or a path, not {type(source).__name__}")
    model = to_ir(source) if isinstance(source, onnx.ModelProto) else _files.load(source)
    if passed := {value.name: value for value in model.graph.inputs if value.is_graph_output()}:
        proto = source if isinstance(source, onnx.ModelProto) else read_proto(Path(source))
        for info in proto.graph.input:
            if info.name in passed:
                passed[info.name].shape = ir.serde.deserialize_type_proto_for_shape(info.type)
    return model


def interface_change(old: ir.Model, new: ir.Model) -> str | None:
    pairs = {
        "inputs": (required_inputs(old.graph), required_inputs(new.graph)),
        "outputs": (list(old.graph.outputs), list(new.graph.outputs)),
    }
    for kind, (before, after) in pairs.items():
        expected, actual = [value.name for value in before], [value.name for value in after]
        if expected != actual:
            return f"the rewritten model's {kind} are {actual} instead of {expected}"
    kept = {value.name for value in new.graph.inputs}
    if old.ir_version > 3 and (lost := [value.name for value in old.graph.inputs if value.name not in kept]):
        return f"the rewritten model lacks the input {lost[0]!r}, whose default a caller may override"
    return None

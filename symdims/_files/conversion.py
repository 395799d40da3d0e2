"""Accept an `ir.Model`, a `ModelProto` or a path."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TypeAlias, TypeVar, overload

import onnx
import onnx_ir as ir

from symdims._errors import SymdimsError
from symdims._files.collector import pausing_collector
from symdims._files.formats import has_maps, hide_maps, restore_maps
from symdims._files.loading import load
from symdims._files.sparse import densify, has_sparse_tensors
from symdims._graph import validation as _validation
from symdims._graph.tensor_slots import tensor_slots

Model = TypeVar("Model", ir.Model, onnx.ModelProto)
ModelPath: TypeAlias = "str | os.PathLike[str]"
ModelSource: TypeAlias = "ir.Model | onnx.ModelProto | ModelPath"


def to_ir(model: ModelSource) -> ir.Model:
    """Return an `ir.Model` itself, or one that shares a proto's tensors. A file's external data stays on disk."""
    if isinstance(model, ir.Model):
        return model
    if isinstance(model, str | os.PathLike):
        return load(model)
    if not isinstance(model, onnx.ModelProto):
        raise SymdimsError(f"a model must be an ir.Model, a ModelProto or a path, not {type(model).__name__}")
    if has_maps(model.graph) or has_sparse_tensors(model):
        model = copied(model)
        densify(model)
        hide_maps(model.graph)
    return _validation.from_proto(model)


@overload
def changed(model: Model, change: Callable[[ir.Model], object]) -> Model: ...
@overload
def changed(model: ModelPath, change: Callable[[ir.Model], object]) -> onnx.ModelProto: ...
@pausing_collector
def changed(model: ModelSource, change: Callable[[ir.Model], object]) -> ir.Model | onnx.ModelProto:
    """An `ir.Model` is changed in place and returned. A proto or a path gives a new proto."""
    converted = to_ir(model)
    change(converted)
    return returned_for(model, converted)


def returned_for(given: ModelSource, result: ir.Model) -> ir.Model | onnx.ModelProto:
    """Return `result` in the form that the caller who passed `given` expects."""
    if isinstance(given, ir.Model):
        return result
    if not isinstance(given, onnx.ModelProto):
        # A proto does not know its folder, so it must hold its weights to be saved or run anywhere.
        for slot in list(tensor_slots(result)):
            if isinstance(slot.tensor, ir.ExternalTensor):
                slot.put(*ir.external_data.convert_tensors_from_external([slot.tensor]))
    proto = ir.serde.serialize_model(result)
    restore_maps(proto.graph)
    return proto


def copied(proto: onnx.ModelProto) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(proto)
    return copy

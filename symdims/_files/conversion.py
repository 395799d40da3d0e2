"""Accept an `ir.Model`, a `ModelProto` or a path."""

from __future__ import annotations

import gc
import os
import threading
from collections.abc import Callable
from contextlib import ContextDecorator
from typing import TypeAlias, TypeVar, overload

import onnx
import onnx_ir as ir

from symdims._errors import SymdimsError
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


class _CollectorPause(ContextDecorator):
    """A graph is many small objects that stay alive, and searching them for garbage takes up to a third of the time.

    The collector belongs to the process, so the first of overlapping calls notes its state and the last restores it.
    """

    def __init__(self) -> None:
        self._lock, self._calls, self._was_enabled = threading.Lock(), 0, False

    def __enter__(self) -> None:
        with self._lock:
            self._was_enabled = self._was_enabled if self._calls else gc.isenabled()
            self._calls += 1
            gc.disable()

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._calls -= 1
            if self._was_enabled and not self._calls:
                gc.enable()


pausing_collector = _CollectorPause()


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

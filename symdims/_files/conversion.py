"""Accept both `ir.Model` and `ModelProto`."""

from __future__ import annotations

import gc
import threading
from collections.abc import Callable
from contextlib import ContextDecorator
from typing import TypeVar

import onnx
import onnx_ir as ir

from symdims._errors import SymdimsError
from symdims._files.formats import has_maps, hide_maps, restore_maps
from symdims._files.sparse import densify, has_sparse_tensors
from symdims._graph import validation as _validation

Model = TypeVar("Model", ir.Model, onnx.ModelProto)


def to_ir(model: ir.Model | onnx.ModelProto) -> ir.Model:
    """An `ir.Model` itself; for a proto, a model that shares its tensors."""
    if isinstance(model, ir.Model):
        return model
    if not isinstance(model, onnx.ModelProto):
        raise SymdimsError(f"expected an onnx_ir.Model or an onnx.ModelProto, not {type(model).__name__}")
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


@pausing_collector
def changed(model: Model, change: Callable[[ir.Model], object]) -> Model:
    """An `ir.Model` is changed in place and returned; a proto gives a new proto."""
    converted = to_ir(model)
    change(converted)
    if isinstance(model, ir.Model):
        return model
    result = ir.serde.serialize_model(converted)
    if has_maps(model.graph):
        restore_maps(result.graph)
    return result


def copied(proto: onnx.ModelProto) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(proto)
    return copy

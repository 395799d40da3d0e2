"""The functions that most users call."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

import onnx
import onnx_ir as ir

from symdims import _validation
from symdims.fusions.driver import Fuser
from symdims.inference.premises import Premises
from symdims.inference.spelling import Spelling
from symdims.passes import _pipeline
from symdims.passes._annotate import annotate
from symdims.simplify import simplify

Model = TypeVar("Model", ir.Model, onnx.ModelProto)


def infer(
    model: Model, *, assume: Iterable[str] = (), dims: Mapping[str, int] | None = None, allow_empty: bool = False
) -> Model:
    def run(model: ir.Model) -> None:
        shapes, _ = _pipeline.shapes_for_writing(model, Premises.of(assume, dims, allow_empty))
        annotate(shapes, Spelling(shapes))

    return _changed(model, run)


def optimize(
    model: Model,
    *,
    target: str = "ort",
    assume: Iterable[str] = (),
    dims: Mapping[str, int] | None = None,
    skip: Iterable[str] = (),
    allow_empty: bool = False,
) -> Model:
    def run(model: ir.Model) -> None:
        fuser = Fuser(target, skip)
        shapes, _ = _pipeline.shapes_for_writing(model, Premises.of(assume, dims, allow_empty))
        _pipeline.rewrite(shapes, [simplify, fuser.run, simplify])

    return _changed(model, run)


def _changed(model: Model, change: Callable[[ir.Model], object]) -> Model:
    if isinstance(model, ir.Model):
        change(model)
        return model
    copy = _validation.from_proto(model)
    change(copy)
    return ir.to_proto(copy)

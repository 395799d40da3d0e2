from __future__ import annotations

from collections.abc import Iterable, Mapping

import onnx_ir as ir

from symdims._inference.annotations import Annotations
from symdims._inference.premises import Premises
from symdims._reporting.describe import describe
from symdims.passes._annotate import annotate
from symdims.passes._pipeline import infer_for_writing
from symdims.passes._result import PassResult, ReportingPass


class InferShapesPass(ReportingPass):
    """Write the dtype and dims of every value, and change no node. The arguments are those of `symdims.infer`."""

    def __init__(
        self,
        *,
        assume: Iterable[str] = (),
        dims: Mapping[str, int] | None = None,
        allow_empty: bool = False,
        plain_names: bool = False,
    ) -> None:
        super().__init__()
        self._premises = Premises.of(assume, dims, allow_empty)
        self._plain_names = plain_names

    def call(self, model: ir.Model) -> PassResult:
        shapes, reordered = infer_for_writing(model, self._premises)
        annotated = Annotations(shapes, plain=self._plain_names)
        report = describe(annotated)
        return PassResult(model, annotate(annotated) or reordered, report)

from __future__ import annotations

from collections.abc import Iterable, Mapping

import onnx_ir as ir

from symdims.inference.merge import Merged
from symdims.inference.premises import Premises
from symdims.passes._annotate import annotate
from symdims.passes._pipeline import infer_for_writing
from symdims.passes._result import PassResult, ReportingPass
from symdims.reporting.describe import describe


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
        merged = Merged(shapes, plain=self._plain_names)
        report = describe(merged)
        return PassResult(model, annotate(merged) or reordered, report)

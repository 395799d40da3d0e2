from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from symdims._report.records import Report


@dataclass
class PassResult(ir.passes.PassResult):
    """onnx-ir's result, with what the pass found and did."""

    report: Report


class ReportingPass(ir.passes.InPlacePass):
    def __call__(self, model_or_result: ir.Model | ir.passes.PassResult, /) -> PassResult:
        result = super().__call__(model_or_result)
        assert isinstance(result, PassResult)
        return result

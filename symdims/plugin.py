"""This module serves users of onnxscript's optimizer and rewriter, which have no plugin hook of their own."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import onnx
import onnx_ir as ir
from onnxscript import optimizer
from onnxscript.rewriter import pattern

from symdims._api import infer
from symdims._errors import SymdimsError
from symdims._files.conversion import Model, changed, copied
from symdims._pipeline import infer_for_writing, rewrite
from symdims._rewriter.options import Options
from symdims.passes import OptimizePass

__all__ = ["optimize", "rules"]


def optimize(model: Model, **onnxscript_options: Any) -> Model:
    """Run `onnxscript.optimizer.optimize` with symdims' dims in place before and after it."""

    def run(model: ir.Model) -> None:
        if onnxscript_options.get("inline", True) and model.functions:
            optimizer.inline(infer(model))  # Then the functions' values get dims too.
        optimizer.optimize(infer(model), **onnxscript_options)
        options = Options()
        inferred, _ = infer_for_writing(model, options)
        rewrite(inferred, options, stages=())  # This only guards and annotates.

    if isinstance(model, onnx.ModelProto):
        return changed(copied(model), run)  # onnxscript renames tensors, which the proto would share.
    return changed(model, run)


class _Rules(pattern.RewriteRuleSet):
    """A rule set is the one public thing that onnxscript's rewriter hands a whole model to."""

    def __init__(self) -> None:
        self.remove_unused_nodes = False

    def __repr__(self) -> str:
        return "symdims.plugin.rules"

    def __iter__(self) -> Iterator[pattern.RewriteRule]:
        raise SymdimsError("symdims.plugin.rules would do nothing in a list: pass it to rewrite() by itself")

    def apply_to_model(self, model: ir.Model, *, verbose: int | None = None, tracer: Any = None) -> int:
        if tracer is not None:  # A tracer asks for a dry run.
            return 0
        result = OptimizePass()(model)
        return max(sum(fused.count for fused in result.report.fusions), int(result.modified))


rules: pattern.RewriteRuleSet = _Rules()
"""These rules are `symdims.optimize` with its defaults, for `onnxscript.rewriter.rewrite` and `RewritePass`."""

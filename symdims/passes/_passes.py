"""The passes that infer. Those that change nodes also inline functions, and leave the model fully annotated."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir
from typing_extensions import Unpack

from symdims._graph import validation as _validation
from symdims._inference.annotate import annotate
from symdims._inference.annotations import Annotations
from symdims._options import InferOptions, OptimizeOptions, SimplifyOptions, options_of, takes
from symdims._pipeline import ALL_STAGES, annotations_of, infer_for_rewriting, infer_for_writing, rewrite
from symdims._report.describe import count_nodes, describe, with_rewrites
from symdims._rewriter.options import Options
from symdims._rewriter.worklist import Stage
from symdims._simplify import LAST_SIMPLIFICATIONS, SIMPLIFICATIONS
from symdims.fusions._rules import FUSIONS
from symdims.passes._result import PassResult, ReportingPass


class InferShapesPass(ReportingPass):
    """Write the dtype and dims of every value, and change no node. The arguments are those of `symdims.infer`."""

    @takes(InferOptions)
    def __init__(self, **options: Unpack[InferOptions]) -> None:
        self._context = options_of(**options)

    def call(self, model: ir.Model) -> PassResult:
        inferred, reordered = infer_for_writing(model, self._context)
        annotations = annotations_of(inferred, self._context)
        report = describe(annotations, count_nodes(model))
        return PassResult(model, annotate(annotations) or reordered, report)


class _RewritingPass(ReportingPass):
    _stages: Sequence[Stage]
    _context: Options

    def call(self, model: ir.Model) -> PassResult:
        _validation.check(model)
        nodes = count_nodes(model)
        with infer_for_rewriting(model, self._context) as (inferred, reordered):
            report = describe(Annotations(inferred), nodes)
            after, log, modified = rewrite(inferred, self._context, self._stages)
        target = self._context.target.name if FUSIONS in self._stages else None
        return PassResult(model, modified or reordered, with_rewrites(report, after, log, target))


class SimplifyShapesPass(_RewritingPass):
    """Remove shape arithmetic and needless layout operators. The arguments are those of `symdims.optimize`."""

    _stages = (*SIMPLIFICATIONS, *LAST_SIMPLIFICATIONS)

    @takes(SimplifyOptions)
    def __init__(self, **options: Unpack[SimplifyOptions]) -> None:
        self._context = options_of(**options)


class FusePass(_RewritingPass):
    """Fuse norms, activations, rotary embeddings and attention. The arguments are those of `symdims.optimize`."""

    _stages: Sequence[Stage] = (FUSIONS,)

    @takes(OptimizeOptions)
    def __init__(self, **options: Unpack[OptimizeOptions]) -> None:
        self._context = options_of(**options)


class OptimizePass(FusePass):
    """Simplify and fuse: `symdims.optimize` as a pass."""

    _stages = ALL_STAGES

"""The passes that change nodes. Each also inlines functions and leaves the model fully annotated."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import onnx_ir as ir

from symdims._inference.annotations import Annotations
from symdims._inference.premises import Premises
from symdims._reporting.describe import describe, with_rewrites
from symdims._simplify import simplify
from symdims.fusions._driver import Fuser
from symdims.passes._pipeline import Steps, all_steps, infer_for_writing, rewrite
from symdims.passes._result import PassResult, ReportingPass


class SimplifyShapesPass(ReportingPass):
    """Remove shape arithmetic and needless layout operators. The arguments are those of `symdims.optimize`."""

    def __init__(
        self, *, assume: Iterable[str] = (), dims: Mapping[str, int] | None = None, allow_empty: bool = False
    ) -> None:
        super().__init__()
        self._premises = Premises.of(assume, dims, allow_empty)

    def call(self, model: ir.Model) -> PassResult:
        return _run(model, self._premises, [simplify], None)


class FusePass(ReportingPass):
    """Fuse norms, activations, rotary embeddings and attention. The arguments are those of `symdims.optimize`."""

    def __init__(
        self,
        *,
        target: str = "ort",
        assume: Iterable[str] = (),
        dims: Mapping[str, int] | None = None,
        skip: Iterable[str] = (),
        allow_empty: bool = False,
    ) -> None:
        super().__init__()
        self._premises = Premises.of(assume, dims, allow_empty)
        self._target, self._skip = target, (skip,) if isinstance(skip, str) else tuple(skip)
        Fuser(self._target, self._skip)  # refuses a wrong name now, not when the pass is called

    def call(self, model: ir.Model) -> PassResult:
        fuser = Fuser(self._target, self._skip)
        return _run(model, self._premises, self._steps(fuser), fuser)

    def _steps(self, fuser: Fuser) -> Steps:
        return [fuser.run]


class OptimizePass(FusePass):
    """Simplify and fuse: `symdims.optimize` as a pass."""

    def _steps(self, fuser: Fuser) -> Steps:
        return all_steps(fuser)


def _run(model: ir.Model, premises: Premises, steps: Steps, fuser: Fuser | None) -> PassResult:
    shapes, reordered = infer_for_writing(model, premises)
    report = describe(Annotations(shapes))
    after, modified = rewrite(shapes, steps)
    return PassResult(model, modified or reordered, with_rewrites(report, after, fuser))

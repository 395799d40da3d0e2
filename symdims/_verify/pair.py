"""The two models of a verification."""

from __future__ import annotations

from collections.abc import Iterable

import onnx_ir as ir

from symdims._graphs import defined_values
from symdims._inference.result import Inference
from symdims._verify.copies import Copies
from symdims._verify.runtime import Runtime
from symdims._verify.tolerance import Tolerances


class Pair:
    """Both models, ready to run in `runtime`. `shapes` is what is known of the original."""

    def __init__(self, shapes: Inference, original: Copies, rewritten: Copies, runtime: Runtime) -> None:
        self.shapes, self.original, self.rewritten, self.runtime = shapes, original, rewritten, runtime
        self._tolerances = Tolerances(shapes)
        self.has_float16 = any(shapes[v].dtype is ir.DataType.FLOAT16 for v in defined_values(shapes.model.graph))

    def tolerances(self, values: Iterable[ir.Value]) -> list[tuple[str, float]]:
        return [(value.name or "", self._tolerances[value]) for value in values]

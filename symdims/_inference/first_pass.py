"""Infer a model in one pass, so that each node is seen as a runtime would come to it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from symdims._inference.assumptions import Metadata, UserAssumptions
from symdims._inference.result import Inference
from symdims._ops.tensor import Tensor

InputShapes = Mapping[str, Sequence[int]]


class FirstPass(Inference):
    """Each shape and each demand here rests only on the pins and on the nodes before it.

    A full inference knows that the operands of a Concat are equal, and gives both `h//8`. Here they are still
    `h//8` and `2*(h//16)`. Sizes that the model refuses raise nothing, and show as `conflicts`.
    """

    def __init__(self, model: ir.Model, pins: UserAssumptions, shapes: InputShapes | None = None) -> None:
        """The `shapes` of real inputs take the place of what those declare."""
        self._shapes = shapes or {}
        super().__init__(model, UserAssumptions(dims=pins.dims, allow_empty=pins.allow_empty))

    def _infer(self) -> None:
        engine = self._start_engine(Metadata(), set())
        for value, info in engine.inputs.infos.items():
            shape = self._shapes.get(value.name or "")
            if shape is not None and isinstance(info, Tensor):
                engine.inputs.infos[value] = info.with_dims(shape)
        engine.enter_inputs()
        engine.walk(self.model.graph, engine.frame, engine.scope)

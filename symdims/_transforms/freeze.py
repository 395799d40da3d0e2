"""This transform makes constants of the initializers that a caller could override."""

from __future__ import annotations

import onnx_ir as ir


def freeze(model: ir.Model) -> None:
    """Remove the initializers from the model's list of inputs."""
    for value in list(model.graph.inputs):
        if value.is_initializer():
            model.graph.inputs.remove(value)
    # Before IR version 4, every initializer had to be an input.
    model.ir_version = max(model.ir_version, 4)

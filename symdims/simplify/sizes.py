"""Compute each distinct size and shape vector once, from the earliest value that has it."""

from __future__ import annotations

from symdims.algebra.expr import Dim
from symdims.inference.tensor import DataType, Tensor
from symdims.rewriting.editor import Editor


def held_sizes(tensor: Tensor) -> tuple[Dim, ...] | None:
    """The elements of an int64 scalar or vector, if all are known and some are not constant."""
    if tensor.elements is None or tensor.dtype is not DataType.INT64 or tensor.rank > 1 or tensor.ints is not None:
        return None
    return tensor.sizes


def share_sizes(editor: Editor) -> None:
    pass

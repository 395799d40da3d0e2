"""What a fusion is, and how it declines."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, TypeAlias

import onnx_ir as ir

from symdims._algebra.expr import Dim
from symdims._rewriting.editor import Editor
from symdims._rewriting.site import Site

Target: TypeAlias = Literal["ort", "cpu", "onnx"]
MICROSOFT = "com.microsoft"
KERNEL_FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16)


class Declined(Exception):
    """A near miss: the pattern is there, but a condition is not proved. Raise it before changing anything.

    `reason` is a fixed phrase, so that misses group by it. `unequal` holds the dims that would have to be equal.
    """

    def __init__(self, reason: str, *unequal: tuple[Dim, Dim]) -> None:
        super().__init__(reason)
        self.reason, self.unequal = reason, unequal


class FusionSite(Site):
    def __init__(self, editor: Editor, node: ir.Node, target: Target) -> None:
        super().__init__(editor, node)
        self.target = target

    def at(self, node: ir.Node) -> FusionSite:
        """A site that inserts its nodes before `node` instead."""
        return FusionSite(self.editor, node, self.target)

    def require_float(self, value: ir.Value) -> None:
        """The fused kernels compute in float32, which would cost a float64 model its accuracy."""
        if self[value].dtype not in KERNEL_FLOATS:
            raise Declined("the element type is not float32 or float16")

    def require_dims(self, value: ir.Value) -> tuple[Dim, ...]:
        if (dims := self[value].shape) is None:
            raise Declined("the rank is unknown")
        return dims

    def require_equal(self, reason: str, *pairs: tuple[Dim, Dim]) -> None:
        if unequal := [pair for pair in pairs if not self.table.equal(*pair)]:
            raise Declined(reason, *unequal)


@dataclass(frozen=True)
class Fusion:
    """`apply` is tried on each node whose type is in `anchors`. It returns the fused node, or None for no match."""

    name: str  # what `skip=` takes
    anchors: tuple[str, ...]
    apply: Callable[[FusionSite], ir.Node | None]

"""The local rewrites, by the type of node that they start from."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeAlias

import onnx_ir as ir

from symdims._rewriting.site import Site

Rewrite: TypeAlias = Callable[[Site], ir.Value | None]

REWRITES: dict[str, list[Rewrite]] = {}


def rewrite(*op_types: str) -> Callable[[Rewrite], Rewrite]:
    """Register a function that returns what replaces the first output of `site.node`.

    It returns None if it does not apply, or if it has made its edits itself.
    """

    def register(function: Rewrite) -> Rewrite:
        for op_type in op_types:
            REWRITES.setdefault(op_type, []).append(function)
        return function

    return register

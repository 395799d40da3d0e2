"""Concat and Split: drop the chunks of zero width, and the nodes that are left with one chunk."""

from __future__ import annotations

import onnx_ir as ir

from symdims.rewriting.site import Site, operand
from symdims.simplify.registry import rewrite


@rewrite("Concat")
def drop_empty_parts(site: Site) -> ir.Value | None:
    node = site.node
    axis = node.attributes.get_int("axis", 1)
    parts = [operand(node, index) for index in range(len(node.inputs))]
    kept = [part for part in parts if not _is_empty(site, part, axis)] or parts
    if len(kept) == 1:
        return kept[0]
    return None if len(kept) == len(parts) else site.add("Concat", *kept, axis=axis)


def _is_empty(site: Site, value: ir.Value, axis: int) -> bool:
    shape = site[value].shape
    return shape is not None and -len(shape) <= axis < len(shape) and shape[axis] == 0

"""Concat and Split: drop the chunks of zero width, and cut nothing out of what was just joined."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from symdims._rewriting.editor import is_used
from symdims._rewriting.site import Site, operand, optional_operand, producer, sole_user
from symdims._simplify.registry import rewrite
from symdims._simplify.sizes import holds_sizes
from symdims._simplify.slices import Cut, cuts_of, sliced

_MAX_PARTS = 64  # merging a longer chain link by link would take quadratic time


@rewrite("Concat")
def drop_empty_parts(site: Site) -> ir.Value | None:
    node = site.node
    axis = node.attributes.get_int("axis", 1)
    parts = [operand(node, index) for index in range(len(node.inputs))]
    kept = [part for part in parts if not _is_empty(site, part, axis)] or parts
    if len(kept) == 1:
        return kept[0]
    return None if len(kept) == len(parts) else site.add("Concat", *kept, axis=axis)


@rewrite("Concat")
def absorb_inner_concats(site: Site) -> ir.Value | None:
    node, result = site.node, site[site.node.outputs[0]]
    if not result.shape or holds_sizes(result):
        return None
    axis = node.attributes.get_int("axis", 1)
    parts: list[ir.Value | None] = []
    for part in node.inputs:
        inner = producer(part, "Concat")
        is_absorbed = inner is not None and sole_user(inner.outputs[0]) and node.inputs.count(part) == 1
        if inner is not None and is_absorbed and (inner.attributes.get_int("axis", 1) - axis) % result.rank == 0:
            parts += inner.inputs
        else:
            parts.append(part)
    return site.add("Concat", *parts, axis=axis) if len(node.inputs) < len(parts) <= _MAX_PARTS else None


@rewrite("Split")
def undo_concat(site: Site) -> None:
    node = site.node
    axis = node.attributes.get_int("axis", 0)
    parts = _parts_along(site, operand(node, 0), axis)
    if len(parts) == len(node.outputs):
        if all(site.same_dims(site[part].shape, site[chunk].shape) for part, chunk in zip(parts, node.outputs)):
            for part, chunk in zip(parts, node.outputs):
                if is_used(chunk):
                    site.editor.replace(chunk, part)


@rewrite("Slice")
def take_part(site: Site) -> ir.Value | None:
    """A slice that cuts one part out of a Concat again."""
    data, result = operand(site.node, 0), site[site.node.outputs[0]]
    cuts = None if producer(data, "Concat") is None else cuts_of(site, site.node)
    if not cuts or len(cuts) > 1 or cuts[0].step != 1:
        return None
    axis, start, _, _ = cuts[0]
    if isinstance(start, int) and start < 0:
        start = start + site[data].dims[axis]
    if not site.table.at_least(start, 0):
        return None
    for part in _parts_along(site, data, axis):
        if site.same_dim(start, 0) and site.same_dims(site[part].shape, result.shape):
            return part
        start = start - site[part].dims[axis]
    return None


def _parts_along(site: Site, value: ir.Value, axis: int) -> list[ir.Value]:
    """What a Concat on this axis has made `value` of, if their ranks are known."""
    concat, shape = producer(value, "Concat"), site[value].shape
    if concat is None or not shape or (concat.attributes.get_int("axis", 1) - axis) % len(shape):
        return []
    parts = [operand(concat, index) for index in range(len(concat.inputs))]
    return parts if len(parts) <= _MAX_PARTS and all(site[part].shape for part in parts) else []


@rewrite("Split")
def drop_empty_chunks(site: Site) -> None:
    node, editor, data = site.node, site.editor, operand(site.node, 0)
    axis = node.attributes.get_int("axis", 0)
    kept = [index for index, chunk in enumerate(node.outputs) if not _is_empty(site, chunk, axis)]
    if len(kept) == len(node.outputs) > 1 or any(site[value].shape is None for value in (data, *node.outputs)):
        return
    chunks = [data] if len(kept) < 2 else _split_into(site, kept, axis)
    if chunks is None:
        return
    new = dict(zip(kept, chunks))
    for index, old in enumerate(node.outputs):
        if is_used(old):
            editor.replace(old, new.get(index) or sliced(site, data, [Cut(axis % site[data].rank, 0, 0, 1)]))


def _split_into(site: Site, kept: list[int], axis: int) -> Sequence[ir.Value] | None:
    node, data = site.node, operand(site.node, 0)
    widths = [site[node.outputs[index]].dims[axis] for index in kept]
    numbers = [width for width in widths if isinstance(width, int)]
    if len(numbers) == len(widths):
        return split(site, data, axis, numbers)
    if (given := optional_operand(node, 1)) is None:
        return None
    sizes = site.add("Gather", given, site.ints(kept))
    return site.add_node("Split", data, sizes, outputs=len(kept), axis=axis).outputs


def split(site: Site, data: ir.Value, axis: int, widths: list[int]) -> Sequence[ir.Value]:
    """Insert a Split in the form of the model's opset."""
    if site.editor.opset < 13:
        return site.add_node("Split", data, outputs=len(widths), axis=axis, split=widths).outputs
    return site.add_node("Split", data, site.ints(widths), outputs=len(widths), axis=axis).outputs


def _is_empty(site: Site, value: ir.Value, axis: int) -> bool:
    shape = site[value].shape
    return shape is not None and -len(shape) <= axis < len(shape) and shape[axis] == 0

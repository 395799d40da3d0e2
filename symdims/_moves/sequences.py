"""Where a tensor has the positions of a sequence, and which tensors have those of the same one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeAlias

import onnx_ir as ir

from symdims._inference.axes import AxisMap, Factor, Slot, factor_of
from symdims._rewriting.site import Site

Positions: TypeAlias = tuple[ir.Value, Factor]


class Tokens(NamedTuple):
    """Two factors of a tensor that stand for the mask's axes. Where the mask says padding, the tensor may be wrong."""

    rows: Factor | None  # None in a batch of 1
    positions: Factor


class Layout(NamedTuple):
    """How the leading axes of a tensor hold the tokens."""

    rows: int  # 0 if they come before the positions, else 1
    is_merged: bool  # into one axis


def layouts(site: Site, mask: ir.Value, value: ir.Value) -> dict[Tokens, Layout]:
    """All that its sizes allow."""
    (batch, length), dims = site.dims(mask), site.dims(value) if site[value].shape else ()
    found: dict[Tokens, Layout] = {}
    for is_merged in (False, True):
        for rows, leading in enumerate([(batch, length), (length, batch)]):
            if dims[:1] == (batch * length,) if is_merged else dims[:2] == leading:
                apart = (*leading, *dims[2 - is_merged :])
                tokens = Tokens(None if batch == 1 else factor_of(apart, rows), factor_of(apart, 1 - rows))
                found.setdefault(tokens, Layout(rows, is_merged))
    return found


def dependence(site: Site, node: ir.Node) -> AxisMap | None:
    """Its map. A rotary embedding that counts the positions itself cannot be cut along them, yet it mixes none."""
    axes = site.axes(node)
    if axes is None or node.op_type != "RotaryEmbedding" or any(axes.inputs[1:]):
        return axes
    dims = site.dims(node.outputs[0])
    slot: Slot = {axis: factor_of(dims, axis) for axis in reversed(range(len(dims) - 1))}
    return AxisMap([slot, *axes.inputs[1:]], [slot], axes.terms)


def same_sequence(site: Site, masked: Iterable[Positions]) -> set[Positions]:
    """What is computed, position by position, from the data that the `masked` tensors are computed from.

    A second text, or a decoder's queries, may be just as long.
    """
    graph = site.editor.model.graph
    data = set(graph.inputs)  # two sequences may share what is made of sizes and weights, such as position embeddings
    for node in graph:
        if node.op_type not in ("Shape", "Size") and not data.isdisjoint(node.inputs):
            data.update(node.outputs)

    def sources(value: ir.Value, factor: Factor) -> Iterator[Positions]:
        node = value.producer()
        axes = node and dependence(site, node)
        if node and axes and (followed := axes.follow(axes.outputs[value.index() or 0], factor)):
            yield from ((x, part) for x, part in zip(node.inputs, followed.inputs) if x in data and x and part)

    def results(value: ir.Value, factor: Factor) -> Iterator[Positions]:
        for node, index in value.uses():
            axes = dependence(site, node) if node.graph is graph else None
            if axes and (followed := axes.follow(axes.inputs[index], factor)):
                yield from ((x, part) for x, part in zip(node.outputs, followed.outputs) if part)

    return _closure(_closure(masked, sources), results)


def _closure(start: Iterable[Positions], step: Callable[[ir.Value, Factor], Iterable[Positions]]) -> set[Positions]:
    found = set(start)
    waiting = list(found)
    while waiting:
        fresh = set(step(*waiting.pop())) - found
        found |= fresh
        waiting += fresh
    return found

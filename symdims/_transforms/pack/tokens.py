"""Say where a tensor holds the positions of a sequence, and which tensors hold those of the same one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

import onnx_ir as ir

from symdims._graph.walks import computed_from, reachable
from symdims._ops.axis_maps import AxisMap, Factor, TensorFactors, factor_of
from symdims._rewriter.context import GraphFacts

PositionAxis: TypeAlias = tuple[ir.Value, Factor]


class Tokens(NamedTuple):
    """These two factors of a tensor stand for the mask's axes. `rows` is None in a batch of 1."""

    rows: Factor | None
    positions: Factor


class TokenAxes(NamedTuple):
    """These two axes of a tensor stand for the mask's axes. `rows` is None in a batch of 1."""

    rows: int | None
    positions: int


class TokenLayout(NamedTuple):
    """The leading axes of a tensor are [batch, length] or [length, batch], or these merged into one."""

    is_length_first: bool
    is_merged: bool

    @property
    def rank(self) -> int:
        """The number of leading axes that hold the tokens."""
        return 1 if self.is_merged else 2


def possible_layouts(context: GraphFacts, mask: ir.Value, value: ir.Value) -> dict[Tokens, TokenLayout]:
    """Return each way in which the leading axes of `value` can hold the tokens, judged by sizes alone."""
    if not context[value].shape:
        return {}
    batch, length = context.dims(mask)
    dims = context.dims(value)
    found: dict[Tokens, TokenLayout] = {}
    for is_merged in (False, True):
        for row_axis, leading in enumerate([(batch, length), (length, batch)]):
            layout = TokenLayout(is_length_first=row_axis == 1, is_merged=is_merged)
            wanted = (batch * length,) if is_merged else leading
            if dims[: layout.rank] != wanted:
                continue
            unmerged = (*leading, *dims[layout.rank :])
            rows = None if batch == 1 else factor_of(unmerged, row_axis)
            found.setdefault(Tokens(rows, factor_of(unmerged, 1 - row_axis)), layout)
    return found


def whole_axes(context: GraphFacts, value: ir.Value, tokens: Tokens) -> TokenAxes | None:
    """Return the axes that hold the tokens, or None if a factor is only a part of an axis."""
    dims = context.dims(value)
    axis_of = {factor_of(dims, axis): axis for axis in range(len(dims))}
    if tokens.positions not in axis_of:
        return None
    if tokens.rows is None:
        return TokenAxes(None, axis_of[tokens.positions])
    if tokens.rows not in axis_of:
        return None
    return TokenAxes(axis_of[tokens.rows], axis_of[tokens.positions])


def dependence_map(context: GraphFacts, node: ir.Node) -> AxisMap | None:
    """Return an axis map that says which positions each position of the result depends on.

    This is the node's own map, except for a RotaryEmbedding that counts the positions itself. Such a
    node cannot be cut along them, yet it mixes none.
    """
    axes = context.axes(node)
    if axes is None or node.op_type != "RotaryEmbedding" or any(axes.inputs[1:]):
        return axes
    dims = context.dims(node.outputs[0])
    slot: TensorFactors = {axis: factor_of(dims, axis) for axis in reversed(range(len(dims) - 1))}
    return AxisMap([slot, *axes.inputs[1:]], [slot], axes.spec)


def same_sequence(context: GraphFacts, masked: Iterable[PositionAxis]) -> set[PositionAxis]:
    """Return all that is computed, position by position, from the same data as the `masked` tensors.

    Sizes cannot tell this, since a second text or a decoder's queries may be just as long.
    """
    graph = context.model.graph
    # Two sequences may share what is made of sizes and weights, such as position embeddings.
    data = computed_from(graph, graph.inputs)

    def sources(axis: PositionAxis) -> Iterator[PositionAxis]:
        value, factor = axis
        node = value.producer()
        if node is None:
            return
        axes = dependence_map(context, node)
        if axes is None:
            return
        followed = axes.follow(axes.outputs[value.index() or 0], factor)
        if followed is None:
            return
        for source, part in zip(node.inputs, followed.inputs):
            if source is not None and source in data and part is not None:
                yield source, part

    def results(axis: PositionAxis) -> Iterator[PositionAxis]:
        value, factor = axis
        for node, index in value.uses():
            if node.graph is not graph:
                continue
            axes = dependence_map(context, node)
            if axes is None:
                continue
            followed = axes.follow(axes.inputs[index], factor)
            if followed is None:
                continue
            for result, part in zip(node.outputs, followed.outputs):
                if part is not None:
                    yield result, part

    return set(reachable(reachable(masked, sources), results))

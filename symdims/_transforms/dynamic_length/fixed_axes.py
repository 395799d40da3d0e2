"""List the constants with which a node cuts or pads a fixed axis.

A model may take `scores[:, :n]` from an axis that is not free. The export then shows only the number.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import onnx_ir as ir

from symdims._algebra.expr import Dim, product
from symdims._ops.slicing import cuts
from symdims._rewriter.context import operand, optional_operand
from symdims._rewriter.matching import axis_of
from symdims._transforms.dynamic_length.walk import LengthWalk


class AxisConstant(NamedTuple):
    """This number is a position or a count on an axis of a node's first input."""

    source: ir.Value | None  # None stands for an attribute.
    number: int
    axis: int


def constants_on_fixed_axes(walk: LengthWalk, node: ir.Node) -> Iterator[AxisConstant]:
    """Yield the bounds, indices, part sizes and pads of the axes that are not free."""
    if node.domain or node.op_type not in _READERS:
        return
    before = walk.dims(operand(node, 0))
    if not before or (node, 1) in walk.found.constants:  # Indices that a later node needs have been rebuilt.
        return
    rebuilt = walk.found.results.get(node, {})
    for source, number, axis in _READERS[node.op_type](walk, node):
        if isinstance(number, int) and axis not in rebuilt and not walk.found.is_free(before[axis]):
            yield AxisConstant(source, abs(number), axis)


def takes_equal_parts(walk: LengthWalk, node: ir.Node) -> bool:
    """Return whether the node and its siblings divide all of their input evenly, as into heads or gates."""
    source, part = operand(node, 0), walk.old_dims(node.outputs[0])
    count = 0
    for sibling in source.consumers():
        if sibling.op_type == node.op_type:
            count += sum(walk.old_dims(value) == part for value in sibling.outputs)
    return count * product(part) == product(walk.old_dims(source))


_Numbers: TypeAlias = "Iterator[tuple[ir.Value | None, Dim | None, int]]"


def _slice(walk: LengthWalk, node: ir.Node) -> _Numbers:
    for cut in walk.old.decode(cuts, node) or ():
        for index, number in ((1, cut.start), (2, cut.end), (4, cut.step)):
            yield optional_operand(node, index), number, cut.axis


def _gather(walk: LengthWalk, node: ir.Node) -> _Numbers:
    indices = walk[operand(node, 1)].ints
    if indices is not None and len(indices) == 1:  # Several indices make a new axis, which is checked as such.
        yield operand(node, 1), indices[0], axis_of(node)


def _split(walk: LengthWalk, node: ir.Node) -> _Numbers:
    for size in _listed(walk, node, "split"):
        yield optional_operand(node, 1), size, axis_of(node)


def _top_k(walk: LengthWalk, node: ir.Node) -> _Numbers:
    for count in _listed(walk, node, "k"):
        yield optional_operand(node, 1), count, node.attributes.get_int("axis", -1)


def _pad(walk: LengthWalk, node: ir.Node) -> _Numbers:
    amounts = _listed(walk, node, "pads")
    named = optional_operand(node, 3)
    axes = range(len(amounts) // 2) if named is None else walk[named].ints
    for amount, axis in zip(amounts, itertools.cycle(axes or ())):
        yield optional_operand(node, 1), amount, axis


def _listed(walk: LengthWalk, node: ir.Node, attribute: str) -> Sequence[int]:
    """Return the integers of the second input, which older opsets have as this attribute."""
    value = optional_operand(node, 1)
    if value is not None:
        return walk[value].ints or ()
    if attribute in node.attributes:
        return list(np.ravel(node.attributes[attribute].value).tolist())
    return ()


_READERS = {"Slice": _slice, "Gather": _gather, "Split": _split, "TopK": _top_k, "Pad": _pad}

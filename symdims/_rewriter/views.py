"""A view follows a tensor back through layout operators.

Each axis is held as factors of the source, each with a size and a stride. If `x` is [b, s, 12 * 64],
its heads are the factor (12, 64), and a factor with the stride 0 repeats.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain
from typing import NamedTuple, TypeAlias

import onnx_ir as ir

from symdims._algebra.expr import REMEMBERED, Dim, exact_quotient, product
from symdims._ops.axis_maps import Factor, factor_of
from symdims._rewriter.context import GraphFacts, operand

MAX_STEPS = 16  # No walk along a chain is longer, so that the work for one match is bounded.


Axis: TypeAlias = tuple[Factor, ...]  # The outermost factor is first. An axis of size 1 has none.
Layout: TypeAlias = tuple[Axis, ...]


class View(NamedTuple):
    """A view holds every element of `source`, under other axes."""

    source: ir.Value
    axes: Layout


def dense(dims: Sequence[Dim]) -> Layout:
    """Return the layout of a tensor as it is stored."""
    return tuple(() if dim == 1 else (factor_of(dims, i),) for i, dim in enumerate(dims))


def repeated(size: Dim) -> Axis:
    """Return an axis that repeats its source `size` times."""
    if size == 1:
        return ()
    return (Factor(size, 0),)


def size_of(axis: Axis) -> Dim:
    return product(factor.size for factor in axis)


def is_repeated(axis: Axis) -> bool:
    return all(factor.stride == 0 for factor in axis)


def joined(axes: Iterable[Axis]) -> Axis:
    """Merge these axes into one, in as few factors as possible."""
    result: list[Factor] = []
    for factor in chain.from_iterable(axes):
        if result and result[-1].stride == factor.size * factor.stride:
            factor = Factor(result.pop().size * factor.size, factor.stride)
        result.append(factor)
    return tuple(result)


@lru_cache(REMEMBERED)
def divided(axis: Axis, inner_size: Dim) -> tuple[Axis, Axis] | None:
    """Split `axis` into two, of which the second has `inner_size`, if its factors allow that."""
    outer = list(joined([axis]))
    inner: list[Factor] = []
    while inner_size != 1:
        if not outer:
            return None
        size, stride = outer.pop()
        missing = exact_quotient(inner_size, size)
        if missing is None:  # The cut goes through this factor.
            spare = exact_quotient(size, inner_size)
            if spare is None:
                return None
            return (*outer, Factor(spare, stride * inner_size)), (Factor(inner_size, stride), *inner)
        inner.insert(0, Factor(size, stride))
        inner_size = missing
    return tuple(outer), tuple(inner)


def is_in_order(axes: Layout) -> bool:
    """Return whether a Reshape of the source is enough to give these axes."""
    whole = joined(axes)
    return not whole or (len(whole) == 1 and whole[0].stride == 1)


@lru_cache(REMEMBERED)
def composed(outer: Layout, inner: Layout) -> Layout | None:
    """Return `outer`, which views the view `inner` of a source, as a view of that source."""
    whole = joined(inner)
    axes = []
    for axis in outer:
        parts = [_part_of(whole, factor) for factor in joined([axis])]
        if None in parts:
            return None
        axes.append(joined(filter(None, parts)))
    return tuple(axes)


def _part_of(whole: Axis, factor: Factor) -> Axis | None:
    if factor.stride == 0:
        return (factor,)
    above = divided(whole, factor.stride)
    if above is None:
        return None
    own = divided(above[0], factor.size)
    return own and own[1]


def traced(facts: GraphFacts, view: View) -> Iterator[View]:
    """Yield `view`, and then the same elements as a view of each earlier value."""
    yield view
    for _ in range(MAX_STEPS):
        earlier = step_back(facts, view)
        if earlier is None:
            return
        yield earlier
        view = earlier


def step_back(facts: GraphFacts, view: View) -> View | None:
    """Return the view as one of the previous value, if the node between only moves or repeats elements."""
    node = view.source.producer()
    if node is None:
        return None
    axes = facts.axes(node)
    if axes is None or not axes.spec.moves:
        return None
    source = axes.inputs[0]
    (result,) = axes.outputs
    if product(factor.size for factor in result.values()) != product(facts.dims(view.source)):
        return None  # It is not known whether an axis is repeated.
    inner: Layout = ()
    for label, (size, _) in result.items():
        if size != 1:
            stride = source[label].stride if label in source else 0
            inner = ((Factor(size, stride),), *inner)
    earlier = view.axes if is_in_order(inner) else composed(view.axes, inner)
    if earlier is None:
        return None
    return View(operand(node, 0), earlier)


def broadcast_layout(dims: Sequence[Dim], target: Sequence[Dim]) -> Layout:
    """Return the layout of `dims` broadcast to `target`. Each must be 1 or equal to its counterpart."""
    padded = ((),) * (len(target) - len(dims)) + dense(dims)
    return tuple(axis or repeated(wanted) for axis, wanted in zip(padded, target))


def as_view_of(facts: GraphFacts, value: ir.Value, earlier: ir.Value, axes: Layout) -> Layout | None:
    """Return `value` as a view of a source, if it only rearranges `earlier`, which is the view `axes`."""
    if product(facts.dims(value)) != product(facts.dims(earlier)):
        return None
    for view in traced(facts, View(value, dense(facts.dims(value)))):
        if view.source is earlier:
            return composed(view.axes, axes)
    return None

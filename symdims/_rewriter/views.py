"""Follow a tensor back through layout operators, holding each axis as (size, stride) factors of the source."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeAlias

import onnx_ir as ir

from symdims._algebra.expr import REMEMBERED, Dim, exact_quotient, product
from symdims._ops.axis_maps import Factor, factor_of
from symdims._rewriter.context import GraphFacts, operand

MAX_STEPS = 16  # of any walk along a chain, so that the work for one block is bounded


Axis: TypeAlias = tuple[Factor, ...]  # outermost first; an axis of size 1 has none
Layout: TypeAlias = tuple[Axis, ...]


class View(NamedTuple):
    """Every element of `source`, under other axes."""

    source: ir.Value
    axes: Layout


def dense(dims: Sequence[Dim]) -> Layout:
    """The layout of a tensor as it is stored."""
    return tuple(() if dim == 1 else (factor_of(dims, i),) for i, dim in enumerate(dims))


def repeated(size: Dim) -> Axis:
    return () if size == 1 else (Factor(size, 0),)


def size_of(axis: Axis) -> Dim:
    return product(factor.size for factor in axis)


def is_repeated(axis: Axis) -> bool:
    return all(factor.stride == 0 for factor in axis)


def joined(axes: Iterable[Axis]) -> Axis:
    """These axes as one, in as few factors as possible."""
    result: list[Factor] = []
    for factor in (factor for axis in axes for factor in axis):
        if result and result[-1].stride == factor.size * factor.stride:
            factor = Factor(result.pop().size * factor.size, factor.stride)
        result.append(factor)
    return tuple(result)


@lru_cache(REMEMBERED)
def divided(axis: Axis, inner_size: Dim) -> tuple[Axis, Axis] | None:
    """`axis` as two, of which the second has `inner_size`."""
    outer, inner = list(joined([axis])), list[Factor]()
    while inner_size != 1:
        if not outer:
            return None
        size, stride = outer.pop()
        if (missing := exact_quotient(inner_size, size)) is not None:
            inner.insert(0, Factor(size, stride))
            inner_size = missing
        elif (spare := exact_quotient(size, inner_size)) is not None:
            return (*outer, Factor(spare, stride * inner_size)), (Factor(inner_size, stride), *inner)
        else:
            return None
    return tuple(outer), tuple(inner)


def is_in_order(axes: Layout) -> bool:
    """Whether a Reshape of the source is enough to give these axes."""
    whole = joined(axes)
    return not whole or (len(whole) == 1 and whole[0].stride == 1)


@lru_cache(REMEMBERED)
def composed(outer: Layout, inner: Layout) -> Layout | None:
    """`outer` views a tensor that is itself the view `inner` of a source. Returns it as a view of that source."""
    whole = joined(inner)
    axes = []
    for axis in outer:
        parts = [_part_of(whole, factor) for factor in joined([axis])]
        if None in parts:
            return None
        axes.append(joined(part for part in parts if part is not None))
    return tuple(axes)


def _part_of(whole: Axis, factor: Factor) -> Axis | None:
    if factor.stride == 0:
        return (factor,)
    above = divided(whole, factor.stride)
    own = None if above is None else divided(above[0], factor.size)
    return None if own is None else own[1]


def traced(facts: GraphFacts, view: View) -> Iterator[View]:
    """`view`, then the same elements as a view of each earlier value."""
    yield view
    for _ in range(MAX_STEPS):
        if (earlier := step_back(facts, view)) is None:
            return
        yield (view := earlier)


def step_back(facts: GraphFacts, view: View) -> View | None:
    """Through a node that only moves or repeats elements."""
    node = view.source.producer()
    if node is None or (axes := facts.axes(node)) is None or not axes.terms.moves:
        return None
    (source, *_), (result,) = axes.inputs, axes.outputs
    if product(factor.size for factor in result.values()) != product(facts.dims(view.source)):
        return None  # an axis may be repeated, or may not
    steps = [Factor(size, source[label].stride if label in source else 0) for label, (size, _) in result.items()]
    inner = tuple((factor,) for factor in reversed(steps) if factor.size != 1)
    earlier = view.axes if is_in_order(inner) else composed(view.axes, inner)
    return None if earlier is None else View(operand(node, 0), earlier)


def broadcast_layout(dims: Sequence[Dim], target: Sequence[Dim]) -> Layout:
    """Each of `dims` must be 1 or equal to its counterpart."""
    padded = ((),) * (len(target) - len(dims)) + dense(dims)
    return tuple(axis or repeated(wanted) for axis, wanted in zip(padded, target))


def as_view_of(facts: GraphFacts, value: ir.Value, earlier: ir.Value, axes: Layout) -> Layout | None:
    """`value`, if it only rearranges `earlier`, as a view of what `earlier` is the view `axes` of."""
    if product(facts.dims(value)) != product(facts.dims(earlier)):
        return None
    view = next((each for each in traced(facts, View(value, dense(facts.dims(value)))) if each.source is earlier), None)
    return None if view is None else composed(view.axes, axes)

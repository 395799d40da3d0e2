"""Find the input dims that are declared dynamic, although the model's nodes take only one size."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import onnx_ir as ir

from symdims._algebra.condition import at_least, equals
from symdims._algebra.expr import Expr, symbol
from symdims._algebra.prover import has_many_cases
from symdims._inference.facts import Basis, Fact
from symdims._inference.result import Inference
from symdims._inference.table import EquivalenceTable
from symdims._sizes.solver import input_table, names_of
from symdims._sizes.wishes import input_shape, name_of

_NARROW = 1.5  # The largest size of a pinned dim is less than this many times its smallest.


class PinnedDim(NamedTuple):
    """From `node` on, the model only runs if the dim on these `axes` of its inputs has this `size`."""

    size: int
    smallest: int  # Behind a stride, the traced size may be any from this one up to `size`.
    node: ir.Node
    axes: list[tuple[str, int]]


def pinned_dims(inferred: Inference) -> dict[str, PinnedDim]:
    """Return the pinned dims by name.

    A stride before the node lets a few neighbouring sizes through, as in `19 <= seq <= 20`. That counts as
    a pin to the largest of them.
    """
    axes: dict[str, list[tuple[str, int]]] = {}
    for value in inferred.model.graph.inputs:
        for axis, dim in enumerate(input_shape(inferred, value) or ()):
            name = name_of(dim)
            if name in inferred.input_dims:
                axes.setdefault(name, []).append((value.name or "", axis))

    table = input_table(list(axes))
    for name in axes:  # An empty input passes most nodes, and is not what a dim is dynamic for.
        table.learn((at_least(symbol(name), 1),))
    pinned: dict[str, PinnedDim] = {}
    for fact in inferred.facts:
        if fact.basis is not Basis.DEMANDED or fact.node is None or not names_of(fact.condition) <= axes.keys():
            continue
        if any(has_many_cases(relation.dim) for relation in fact.condition):
            continue  # A broadcast of many dims is slow to learn, and seldom pins one.
        table.learn(fact.condition)
        for name in axes:
            sizes = _few_sizes(table, name)
            if sizes is not None:
                first_node = pinned[name].node if name in pinned else fact.node
                pinned[name] = PinnedDim(sizes[-1], sizes[0], first_node, axes[name])
    return pinned


def _few_sizes(table: EquivalenceTable, name: str) -> range | None:
    """Return the sizes that the table leaves for a dim. A 1 that only passes by broadcasting does not count."""
    _, high = table.bounds(table.simplify(symbol(name)))
    if high == math.inf:
        return None
    is_broadcast = high > 2 and table.given(equals(symbol(name), 2)) is None
    if is_broadcast:
        table = table.given(at_least(symbol(name), 2)) or table
    low, high = table.bounds(table.simplify(symbol(name)))
    return range(int(low), int(high) + 1) if low <= high < _NARROW * low else None


def pinned_product(inferred: Inference, names: Collection[str]) -> Fact | None:
    """Find a Reshape's demand such as `height*width == 35`, which pins one of `names` together with another dim."""
    for fact in inferred.facts:
        if fact.basis is not Basis.DEMANDED or fact.node is None or fact.node.op_type != "Reshape":
            continue
        for relation in fact.condition:
            dim, used = relation.dim, names_of((relation,))
            if not relation.exact or not isinstance(dim, Expr) or len(used) < 2 or used.isdisjoint(names):
                continue
            if all(coefficient * dim.constant < 0 for _, coefficient in dim.terms):
                return replace(fact, condition=(relation,))
    return None

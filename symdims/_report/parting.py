"""This module traces the two sizes that clash at a node back to where they parted."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import NamedTuple

import onnx_ir as ir

from symdims._algebra.condition import Condition, condition_symbols
from symdims._algebra.expr import Dim, Expr, symbols
from symdims._algebra.printer import show
from symdims._graph.walks import given_inputs
from symdims._inference.first_pass import FirstPass
from symdims._inference.result import Inference
from symdims._ops.registry import Trait, operator_of
from symdims._ops.tensor import Real
from symdims._report.records import Parting, SizeStep, optional_ref
from symdims._sizes.solver import size_at

_MAX_RANK = 8  # More elements than this are no shape.


class _HeldSize(NamedTuple):
    """A value has this size as a dim or as an element. `position` counts from the back, as broadcasting does."""

    value: ir.Value
    position: int
    dim: Dim
    is_element: bool


def parting_sizes(
    node: ir.Node, demand: Condition, symbolic: FirstPass, inferred: Inference, sizes: Mapping[str, int]
) -> Parting | None:
    """Return the steps that lead from the inputs to the sizes at which `node` fails its `demand`."""
    held = []
    for value in given_inputs(node):
        held += [each for each in _held_by(value, symbolic) if size_at(each.dim, sizes) is not None]

    # Two sizes clash if they differ here, and are equal wherever the model runs, or must broadcast.
    broadcasts = Trait.BROADCASTS in operator_of(node).traits
    clashes = []
    for a, b in itertools.combinations(held, 2):
        numbers = {size_at(a.dim, sizes), size_at(b.dim, sizes)}
        if len(numbers) == 1 or a.value is b.value:
            continue
        if broadcasts:
            is_clash = a.position == b.position and 1 not in numbers and not (a.is_element or b.is_element)
        else:
            is_clash = inferred.table(node.graph).equal(a.dim, b.dim)
        if is_clash:
            clashes.append((a, b))
    if clashes:
        a, b = min(clashes, key=lambda pair: abs(pair[0].position - pair[1].position))
        first, second = _history(a, symbolic, sizes), _history(b, symbolic, sizes)
        count = 0
        while count < min(len(first), len(second)) and first[count] == second[count]:
            count += 1
        return Parting(first[:count], first[count:], second[count:])

    # Otherwise one size is too small or too large.
    for each in held:
        if symbols(each.dim) & condition_symbols(demand):
            return Parting(_history(each, symbolic, sizes), (), ())
    return None


def _held_by(value: ir.Value, symbolic: FirstPass) -> list[_HeldSize]:
    """Return the dims of a value, and the elements if it is a vector of sizes."""
    tensor = symbolic[value]
    held = []
    elements = tensor.elements or tensor.extremes or ()
    for entries, is_element in ((tensor.shape or (), False), (elements, True)):
        if len(entries) <= _MAX_RANK:
            for position, entry in enumerate(entries, -len(entries)):
                if isinstance(entry, Real):
                    entry = entry.numerator
                if isinstance(entry, int | Expr):
                    held.append(_HeldSize(value, position, entry, is_element))
    return held


def _history(size: _HeldSize, symbolic: FirstPass, sizes: Mapping[str, int]) -> tuple[SizeStep, ...]:
    """Trace where this size changed, from an input on. A fixed size has only one entry."""
    steps: list[SizeStep] = []
    current: _HeldSize | None = size
    while current is not None:
        number = size_at(current.dim, sizes)
        if number is None:
            break
        if steps and steps[-1].size == number:
            steps.pop()  # The later node only handed the size on.
        value = current.value
        if isinstance(current.dim, int):
            steps.append(SizeStep(number, None, value.name or "", None))
        else:
            steps.append(SizeStep(number, show(current.dim), value.name or "", optional_ref(value.producer())))
        current = _source(current, symbolic)
    return tuple(reversed(steps))


def _source(size: _HeldSize, symbolic: FirstPass) -> _HeldSize | None:
    """Return the operand's size that `size` is computed from, or the most alike of several."""
    node = size.value.producer()
    names = symbols(size.dim)
    if node is None or not names:
        return None
    sources = []
    for value in given_inputs(node):
        sources += [each for each in _held_by(value, symbolic) if symbols(each.dim) & names]

    def difference(source: _HeldSize) -> tuple[int, bool, bool, int]:
        """The path of the data tells more than arithmetic on its sizes."""
        distance = abs(source.position - size.position)
        return len(symbols(source.dim) ^ names), source.is_element, source.dim != size.dim, distance

    return min(sources, key=difference, default=None)

"""Compute the bounds of all windows of a call together, as one vector.

With strides and delays, each layer has bounds such as `Max(8*count + 8*seq - 20, 0)`. Computed one
by one, those of a vocoder take a thousand nodes, and shape inference takes minutes to follow them.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from symdims._algebra.expr import Atom, Dim, Kind, Monomial, all_atoms, all_terms, rebuild, size, symbols, term
from symdims._rewriter.plan import Operand, ints, new
from symdims._rewriter.size_planner import plan_operation
from symdims._transforms.node_writer import NodeWriter
from symdims._transforms.stream.sizes import SizeBuilder

_LONGEST_INLINE = 3  # A formula with more names and operations goes into the schedule.
_OPERATORS = {Kind.MIN: "Min", Kind.MAX: "Max", Kind.FLOOR_DIV: "Div"}


class _Operation(NamedTuple):
    op: str
    left: Dim
    right: Dim


class ScheduledSizes(SizeBuilder):
    """A long formula of the `progress` of the stream gets a placeholder, which `complete` connects."""

    def __init__(self, writer: NodeWriter, progress: Iterable[Dim]) -> None:
        super().__init__()
        self._writer = writer
        self._progress = {atom for dim in progress for atom in symbols(dim)}
        self._waiting: dict[Dim, ir.Value] = {}

    def size(self, dim: Dim) -> Operand:
        if size(dim) <= _LONGEST_INLINE or self._progress.isdisjoint(symbols(dim)):
            return super().size(dim)
        kinds = {atom.kind for atom in all_atoms(dim) if atom.args}
        if not kinds or not kinds <= _OPERATORS.keys():
            return super().size(dim)
        if dim not in self._waiting:
            for atom in symbols(dim):
                super().size(atom.dim)  # This raises if no input tells the size.
            self._waiting[dim] = self._writer.write(new("Identity", ints([0])))
        return self._waiting[dim]

    def complete(self, live: Container[ir.Value]) -> list[ir.Value]:
        """Compute the formulas whose placeholders are `live`, and return the new values."""
        wanted = {dim: value for dim, value in self._waiting.items() if value in live}
        self._waiting.clear()
        if not wanted:
            return []
        parts = new("Split", self._vector(list(wanted)), split=[1] * len(wanted), outputs=len(wanted))
        sources = [self._writer.write(part) for part in parts.outputs]
        for placeholder, source in zip(wanted.values(), sources):
            node = placeholder.producer()
            assert node is not None
            node.replace_input_with(0, source)
        return sources

    def _vector(self, formulas: Sequence[Dim]) -> Operand:
        """Compute the terms of the formulas level by level. Each level appends its terms to `known`."""
        depths: dict[Monomial, int] = {(): 0}
        for formula in formulas:
            _find_depths(formula, depths)
        order = [monomial for monomial, depth in depths.items() if depth == 0]
        known: Operand = new("Concat", *(self.size(term(monomial)) for monomial in order), axis=0)
        for level in range(1, max(depths.values()) + 1):
            operations = {monomial: _operation(monomial) for monomial in depths if depths[monomial] == level}
            results = []
            for op in sorted({operation.op for operation in operations.values()}):
                chosen = {monomial: each for monomial, each in operations.items() if each.op == op}
                left = _sums([each.left for each in chosen.values()], known, order)
                right = _sums([each.right for each in chosen.values()], known, order)
                results.append(plan_operation(Kind.FLOOR_DIV, [left, right]) if op == "Div" else new(op, left, right))
                order += chosen
            known = new("Concat", known, *results, axis=0)
        return _sums(formulas, known, order)


def _operation(monomial: Monomial) -> _Operation:
    """Return the last step in computing a term that is not a plain name."""
    atom: Atom = monomial[0]
    if len(monomial) > 1:
        return _Operation("Mul", atom.dim, term(monomial[1:]))
    first, *others = atom.args
    return _Operation(_OPERATORS[atom.kind], first, others[0] if len(others) == 1 else rebuild(atom.kind, others))


def _find_depths(formula: Dim, depths: dict[Monomial, int]) -> int:
    """Note for each term of a formula how many operations deep it is, and return the most."""
    deepest = 0
    for monomial, _ in all_terms(formula):
        if monomial not in depths and len(monomial) == 1 and not monomial[0].args:
            depths[monomial] = 0
        elif monomial not in depths:
            _, left, right = _operation(monomial)
            depths[monomial] = 1 + max(_find_depths(left, depths), _find_depths(right, depths))
        deepest = max(deepest, depths[monomial])
    return deepest


def _sums(formulas: Sequence[Dim], known: Operand, order: Sequence[Monomial]) -> Operand:
    """Return a vector of the formulas. Each is a row of coefficients times the terms that it has."""
    if all(isinstance(formula, int) for formula in formulas):
        return ints(formulas)
    places = {monomial: index for index, monomial in enumerate(order)}
    width = max(len(all_terms(formula)) for formula in formulas)
    coefficients = np.zeros((len(formulas), 1, width), np.int64)
    indices = np.zeros((len(formulas), width, 1), np.int64)
    for row, formula in enumerate(formulas):
        for column, (monomial, coefficient) in enumerate(all_terms(formula)):
            coefficients[row, 0, column] = coefficient
            indices[row, column, 0] = places[monomial]
    return new("Reshape", new("MatMul", coefficients, new("Gather", known, indices)), ints([-1]))

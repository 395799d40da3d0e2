"""This module bounds an amount that depends on data by a formula of the input dims."""

from __future__ import annotations

import itertools
from collections import defaultdict
from functools import cached_property

import onnx_ir as ir

from symdims._algebra.expr import (
    Atom,
    Dim,
    Expr,
    Kind,
    Monomial,
    all_terms,
    exact_quotient,
    map_atoms,
    maximum,
    minimum,
    polynomial,
    private_symbol,
    product,
    split,
    symbols,
)
from symdims._cost.units import TYPICAL_SIZE
from symdims._graph.walks import all_nodes, defined_values, op_name
from symdims._inference.result import Inference
from symdims._inference.table import EquivalenceTable, SymbolSource
from symdims._ops.tensor import TensorSequence

_Terms = dict[Monomial, int]

_NO_LIMIT = 2**31 - 1  # A bound from here on only stands for the range of a type.
_MAX_CONTENDERS = 32  # One Max has at most this many operands.
_MAX_LIMITS = 4  # This many limits of one name are followed.


class UpperBounds:
    """Replaces each size that depends on data by its bound. One without a bound keeps its name."""

    def __init__(self, inferred: Inference, graph: ir.Graph, caller: UpperBounds | None = None) -> None:
        """If `graph` is the body of a function, `caller` has the bounds around the call."""
        self._inferred = inferred
        self._graph = graph
        self._caller = caller
        self._upper: dict[tuple[Dim, ir.Graph | None], tuple[Dim, bool]] = {}
        self._open: set[Atom] = set()  # The limits of these names are being looked for.
        self._unknown_counts: dict[tuple[UpperBounds, ir.Node], Expr] = caller._unknown_counts if caller else {}

    def depends_on_data(self, dim: Dim) -> bool:
        ranks = self._inferred.table().ranks
        return any(name not in ranks or ranks[name][0] is not SymbolSource.INPUT for name in symbols(dim))

    def upper(self, dim: Dim, graph: ir.Graph | None) -> tuple[Dim, bool]:
        """Return a bound of `dim`, an amount inside `graph`, and whether it may exceed `dim`."""
        if isinstance(dim, int):
            return dim, False
        if (dim, graph) not in self._upper:
            table = self._inferred.table(graph)
            simple = table.simplify(dim)
            if self.depends_on_data(simple):
                for dims_product, count in self._element_counts[graph]:
                    factor = exact_quotient(simple, dims_product)
                    if factor is not None:
                        simple = factor * count
            self._upper[dim, graph] = self._extreme(simple, table, up=True), self.depends_on_data(simple)
        return self._upper[dim, graph]

    def iterations(self, node: ir.Node) -> tuple[Dim, bool]:
        """Return how often a Loop, Scan or SequenceMap runs its body, and whether it may be less."""
        count = self._exact_iterations(node)
        if count is not None:
            return self.upper(count, node.graph)
        if op_name(node) == "Loop" and node.inputs[0]:
            trip_count = self._inferred[node.inputs[0]].fill
            if isinstance(trip_count, int | Expr):
                most, _ = self.upper(trip_count, node.graph)
                if self._is_useful(most):
                    return maximum(most, 0), True
        unknown = private_symbol(f"turns{len(self._unknown_counts)}")
        return self._unknown_counts.setdefault((self, node), unknown), True

    def _is_useful(self, bound: Dim) -> bool:
        if isinstance(bound, int):
            return bound < _NO_LIMIT
        return not self.depends_on_data(bound)

    def _exact_iterations(self, node: ir.Node) -> Dim | None:
        inferred = self._inferred
        if op_name(node) == "Loop":
            return inferred.scope(node.attributes["body"].as_graph()).iterations
        is_scan = op_name(node) == "Scan"
        value = node.inputs[-1 if is_scan else 0]
        info = value and inferred.info(value)
        if isinstance(info, TensorSequence):
            return info.length
        if not is_scan or not info or not info.shape:
            return None
        if inferred.model.opset_imports[""] < 9:  # Such a Scan has a batch axis.
            return product(info.shape[:2])
        axes: tuple[int, ...] = inferred.decode(lambda op, *_: op.attr("scan_input_axes"), node) or (0,)
        return info.shape[axes[-1]]

    def _extreme(self, dim: Dim, table: EquivalenceTable, *, up: bool) -> Dim:
        """Bound `dim` from above if `up` is set, and from below otherwise."""
        if not self.depends_on_data(dim):
            return dim
        result: Dim = 0
        for monomial, factor in all_terms(dim):
            if len(monomial) > 1 and any(table.bounds(atom.dim)[0] < 0 for atom in monomial):
                result += factor * product(atom.dim for atom in monomial)  # It is not monotonic.
            else:
                result += factor * product(self._of_atom(atom, table, up=up == (factor > 0)) for atom in monomial)
        return result

    def _of_atom(self, atom: Atom, table: EquivalenceTable, *, up: bool) -> Dim:
        if not self.depends_on_data(atom.dim):
            return atom.dim
        if not atom.args:
            if up:
                return self._limit(atom, table)
            low, _ = table.bounds(atom.dim)
            return int(low) if low > -_NO_LIMIT else atom.dim
        args = [self._extreme(arg, table, up=up) for arg in atom.args]
        if atom.kind is Kind.FLOOR_DIV:
            if not isinstance(atom.args[1], int) and min(table.bounds(arg)[0] for arg in atom.args) < 0:
                return atom.dim
            return args[0] // maximum(self._extreme(atom.args[1], table, up=not up), 1)
        if up and atom.kind is Kind.MIN:  # Any one operand bounds a Min from above.
            bounded = [arg for arg in args if not self.depends_on_data(arg)]
            return minimum(*(bounded or args))
        if up or atom.kind is Kind.MAX:
            return maximum(*args)
        return minimum(*args)

    def _limit(self, name: Atom, table: EquivalenceTable) -> Dim:
        """Return the most that a name can be, by the table's inequalities and the course of a Loop."""
        if name in self._open:
            return name.dim
        limits = list(self._loop_limits.get(name, ()))
        for terms in table.floors_by_atom.get(name, ()):
            factor, rest = split(Expr(terms, -table.floors[terms]), name)
            if isinstance(factor, int) and factor < 0:
                limits.append(rest // -factor)
        self._open.add(name)
        found = [self._extreme(table.simplify(limit), table, up=True) for limit in limits[:_MAX_LIMITS]]
        self._open.remove(name)
        _, high = table.bounds(name.dim)
        found.append(int(min(high, _NO_LIMIT)))
        useful = list(filter(self._is_useful, found))
        if not useful:
            return name.dim
        return table.simplify(minimum(*useful))

    @cached_property
    def _element_counts(self) -> dict[ir.Graph | None, list[tuple[Dim, Dim]]]:
        """This holds, by graph, the products of unknown dims that follow from a tensor's known element count."""
        counts: dict[ir.Graph | None, list[tuple[Dim, Dim]]] = defaultdict(list)
        for value in defined_values(self._graph):
            x = self._inferred[value]
            if not x.shape or x.numel is None:
                continue
            dims = list(map(self._inferred.table(value.graph).simplify, x.dims))
            unknown = list(filter(self.depends_on_data, dims))
            known = product(itertools.filterfalse(self.depends_on_data, dims))
            if unknown and known != 0:
                counts[value.graph].append((product(unknown), x.numel // maximum(known, 1)))
        return counts

    @cached_property
    def _loop_limits(self) -> dict[Atom, list[Dim]]:
        """This gives upper limits of the names that vary from one iteration to the next."""
        inferred = self._inferred
        limits = dict(self._caller._loop_limits) if self._caller else {}

        def add(name: object, limit: Dim) -> None:
            if isinstance(name, Expr) and name.atom and not symbols(name) & symbols(limit):
                limits.setdefault(name.atom, []).append(limit)

        for node in all_nodes(self._graph):
            if op_name(node) != "Loop":
                continue
            for body in inferred.live_subgraphs(node):
                count = inferred.scope(body).iterations
                if count is not None:
                    add(inferred[body.inputs[0]].fill, count - 1)
                # A carried size with a final formula lies between its first and its last.
                for values in zip(body.inputs[2:], node.inputs[2:], node.outputs):
                    shapes = [(value and inferred[value].shape) or () for value in values]
                    for inner, first, last in zip(*shapes):
                        add(inner, maximum(first, last))
        return limits


def largest(amounts: list[Dim], table: EquivalenceTable) -> tuple[Dim, bool]:
    """Return the maximum of `amounts`, and whether it is only a bound because they are too many.

    An amount that another covers term by term is left out of the formula.
    """
    lows = {}
    for amount in amounts:
        if isinstance(amount, Expr):
            for atom in amount.atoms:
                lows[atom], _ = table.bounds(atom.dim)
    if not lows:
        return maximum(0, *amounts), False
    signed = {atom for atom, low in lows.items() if low < 0}

    def terms_of(amount: Dim) -> _Terms:
        """Count each size that is at least 1 from there, so that `2*n` is seen to cover `n + 1`."""
        return dict(all_terms(map_atoms(amount, lambda atom: atom.dim + int(lows[atom] >= 1))))

    def covers(a: _Terms, b: _Terms) -> bool:
        for monomial in a | b:
            gap = a.get(monomial, 0) - b.get(monomial, 0)
            if gap < 0 or (gap > 0 and not signed.isdisjoint(monomial)):
                return False
        return True

    kept: dict[Dim, _Terms] = {}
    is_bound = False
    for amount in reversed(amounts):  # A cache grows, so the late ones cover most.
        terms = terms_of(amount)
        if any(covers(other, terms) for other in kept.values()):
            continue
        kept = {each: other for each, other in kept.items() if not covers(terms, other)}
        if len(kept) >= _MAX_CONTENDERS and not signed:
            # Raise this amount until it covers the one that is nearest to it.
            nearest = min(kept, key=lambda each: _excess(terms, kept[each]))
            del kept[nearest]
            more = {monomial: factor for monomial, factor in all_terms(nearest - amount) if factor > 0}
            constant = more.pop((), 0)
            amount += polynomial(more, constant)
            terms = terms_of(amount)
            is_bound = True
        kept[amount] = terms
    return maximum(*kept), is_bound


def _excess(a: _Terms, b: _Terms) -> int:
    """Return what the terms in which `a` is larger add to `b`, at typical sizes."""
    excess = 0
    for monomial, factor in a.items():
        excess += max(factor - b.get(monomial, 0), 0) * TYPICAL_SIZE ** len(monomial)
    return excess

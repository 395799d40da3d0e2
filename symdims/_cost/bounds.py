"""Restate an amount in the input dims alone, as an upper bound where it depends on data."""

from __future__ import annotations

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
from symdims._inference.table import EquivalenceTable, Source
from symdims._ops.tensor import Sequence

_NO_LIMIT = 2**31 - 1  # a bound from here on only stands for the range of a type
_MAX_CONTENDERS = 32  # operands of one Max


class UpperBounds:
    """A size for which no bound is known keeps its name."""

    def __init__(self, inferred: Inference, graph: ir.Graph, caller: UpperBounds | None = None) -> None:
        self._inferred, self._graph, self._caller = inferred, graph, caller
        self._upper: dict[tuple[Dim, ir.Graph | None], tuple[Dim, bool]] = {}
        self._open: set[Atom] = set()  # names whose limit is being looked for
        self._unknown_turns: dict[tuple[UpperBounds, ir.Node], Expr] = caller._unknown_turns if caller else {}

    def depends_on_data(self, dim: Dim) -> bool:
        ranks = self._inferred.table().ranks
        return any(name not in ranks or ranks[name][0] is not Source.INPUT for name in symbols(dim))

    def upper(self, dim: Dim, graph: ir.Graph | None) -> tuple[Dim, bool]:
        """At least `dim`, which is an amount inside `graph`; and whether that may be more than `dim`."""
        if isinstance(dim, int):
            return dim, False
        if (dim, graph) not in self._upper:
            simple = (table := self._inferred.table(graph)).simplify(dim)
            for spread, count in self._counts.get(graph, ()) if self.depends_on_data(simple) else ():
                if (factor := exact_quotient(simple, spread)) is not None:
                    simple = factor * count
            self._upper[dim, graph] = self._extreme(simple, table, up=True), self.depends_on_data(simple)
        return self._upper[dim, graph]

    def turns(self, node: ir.Node) -> tuple[Dim, bool]:
        """How often a Loop, Scan or SequenceMap runs its body; and whether it may do so less often."""
        if (count := self._exact_turns(node)) is not None:
            return self.upper(count, node.graph)
        limit = self._inferred[node.inputs[0]].fill if op_name(node) == "Loop" and node.inputs[0] else None
        if isinstance(limit, int | Expr) and not self.depends_on_data(most := self.upper(limit, node.graph)[0]):
            if not isinstance(most, int) or most < _NO_LIMIT:
                return maximum(most, 0), True
        return self._unknown_turns.setdefault((self, node), private_symbol(f"turns{len(self._unknown_turns)}")), True

    def _exact_turns(self, node: ir.Node) -> Dim | None:
        inferred = self._inferred
        if op_name(node) == "Loop":
            return inferred.scope(node.attributes["body"].as_graph()).turns
        is_scan = op_name(node) == "Scan"
        value = node.inputs[-1 if is_scan else 0]
        info = value and inferred.info(value)
        if isinstance(info, Sequence):
            return info.length
        if not is_scan or not info or not info.shape:
            return None
        if inferred.model.opset_imports[""] < 9:  # it has a batch axis
            return product(info.shape[:2])
        axes: tuple[int, ...] = inferred.decode(lambda op, *_: op.attr("scan_input_axes"), node) or (0,)
        return info.shape[axes[-1]]

    def _extreme(self, dim: Dim, table: EquivalenceTable, *, up: bool) -> Dim:
        if not self.depends_on_data(dim):
            return dim
        result: Dim = 0
        for monomial, factor in all_terms(dim):
            if len(monomial) > 1 and any(table.bounds(atom.dim)[0] < 0 for atom in monomial):
                result += factor * product(atom.dim for atom in monomial)  # such a product is not monotonic
            else:
                result += factor * product(self._of_atom(atom, table, up=up == (factor > 0)) for atom in monomial)
        return result

    def _of_atom(self, atom: Atom, table: EquivalenceTable, *, up: bool) -> Dim:
        if not self.depends_on_data(atom.dim):
            return atom.dim
        if not atom.args:
            low = table.bounds(atom.dim)[0]
            return self._limit(atom, table) if up else int(low) if low > -_NO_LIMIT else atom.dim
        args = [self._extreme(arg, table, up=up) for arg in atom.args]
        if atom.kind is Kind.FLOOR_DIV:
            if not isinstance(atom.args[1], int) and min(table.bounds(arg)[0] for arg in atom.args) < 0:
                return atom.dim
            return args[0] // maximum(self._extreme(atom.args[1], table, up=not up), 1)
        if atom.kind is Kind.MIN:
            return minimum(*([arg for arg in args if not self.depends_on_data(arg)] or args) if up else args)
        return maximum(*args) if up or atom.kind is Kind.MAX else minimum(*args)

    def _limit(self, name: Atom, table: EquivalenceTable) -> Dim:
        """The most that a name can be, by the inequalities of the table and by the course of a loop."""
        if name in self._open:
            return name.dim
        limits = list(self._loop_limits.get(name, ()))
        for terms in table.floors_by_atom.get(name, ()):
            factor, rest = split(Expr(terms, -table.floors[terms]), name)
            if isinstance(factor, int) and factor < 0:
                limits.append(rest // -factor)
        self._open.add(name)
        found = [self._extreme(table.simplify(limit), table, up=True) for limit in limits[:4]]
        self._open.remove(name)
        found += [int(high)] if (high := table.bounds(name.dim)[1]) < _NO_LIMIT else []
        useful = [f for f in found if not self.depends_on_data(f) and not (isinstance(f, int) and f >= _NO_LIMIT)]
        return table.simplify(minimum(*useful)) if useful else name.dim

    @cached_property
    def _counts(self) -> dict[ir.Graph | None, list[tuple[Dim, Dim]]]:
        """The product of the dims that depend on data, and what it comes to, where the count of elements is known."""
        counts: dict[ir.Graph | None, list[tuple[Dim, Dim]]] = {}
        for value in defined_values(self._graph):
            if (x := self._inferred[value]).shape and x.numel is not None:
                dims = [*map(self._inferred.table(value.graph).simplify, x.dims)]
                known = product(dim for dim in dims if not self.depends_on_data(dim))
                if known != 0 and (spread := [dim for dim in dims if self.depends_on_data(dim)]):
                    counts.setdefault(value.graph, []).append((product(spread), x.numel // maximum(known, 1)))
        return counts

    @cached_property
    def _loop_limits(self) -> dict[Atom, list[Dim]]:
        """A turn's number is below the count. A carried size with a final formula lies between its first and last."""
        inferred, limits = self._inferred, dict(self._caller._loop_limits if self._caller else {})
        for node in all_nodes(self._graph):
            for body in inferred.live_subgraphs(node) if op_name(node) == "Loop" else ():
                pairs: list[tuple[object, Dim]] = []
                if (turns := inferred.scope(body).turns) is not None:
                    pairs.append((inferred[body.inputs[0]].fill, turns - 1))
                for values in zip(body.inputs[2:], node.inputs[2:], node.outputs):
                    columns = zip(*((value and inferred[value].shape) or () for value in values))
                    pairs += [(entry, maximum(first, last)) for entry, first, last in columns]
                for name, limit in pairs:
                    if isinstance(name, Expr) and name.atom and not symbols(name) & symbols(limit):
                        limits.setdefault(name.atom, []).append(limit)
        return limits


def largest(amounts: list[Dim], table: EquivalenceTable) -> tuple[Dim, bool]:
    """Their maximum, without those that another covers term by term; and whether some had to be merged into a bound."""
    if not any(isinstance(amount, Expr) for amount in amounts):
        return maximum(0, *amounts), False
    lows = {atom: table.bounds(atom.dim)[0] for each in amounts if isinstance(each, Expr) for atom in each.atoms}
    signed = {atom for atom, low in lows.items() if low < 0}

    def terms_of(amount: Dim) -> dict[Monomial, int]:
        """With each size that is at least 1 counted from there, so that `2*n` is seen to cover `n + 1`."""
        return dict(all_terms(map_atoms(amount, lambda atom: atom.dim + (lows[atom] >= 1))))

    def covers(a: dict[Monomial, int], b: dict[Monomial, int]) -> bool:
        gaps = ((monomial, a.get(monomial, 0) - b.get(monomial, 0)) for monomial in a | b)
        return all(gap == 0 or (gap > 0 and signed.isdisjoint(monomial)) for monomial, gap in gaps)

    kept: dict[Dim, dict[Monomial, int]] = {}
    is_bound = False
    for amount in reversed(amounts):  # a cache grows, so the late ones cover most
        terms = terms_of(amount)
        if any(covers(other, terms) for other in kept.values()):
            continue
        kept = {each: other for each, other in kept.items() if not covers(terms, other)}
        if len(kept) >= _MAX_CONTENDERS and not signed:
            del kept[nearest := min(kept, key=lambda each: _excess(terms, kept[each]))]
            more = {monomial: factor for monomial, factor in all_terms(nearest - amount) if factor > 0}
            constant = more.pop((), 0)
            amount, is_bound = amount + polynomial(more, constant), True
            terms = terms_of(amount)
        kept[amount] = terms
    return maximum(*kept), is_bound


def _excess(a: dict[Monomial, int], b: dict[Monomial, int]) -> int:
    """What the terms in which `a` is larger add to `b`, at typical sizes."""
    return sum(
        max(factor - b.get(monomial, 0), 0) * int(TYPICAL_SIZE ** len(monomial)) for monomial, factor in a.items()
    )

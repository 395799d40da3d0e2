"""A scope holds one graph's table, and adds facts to it on behalf of nodes."""

from __future__ import annotations

from collections.abc import Hashable
from functools import lru_cache
from typing import Any

import onnx_ir as ir

from symdims._algebra.condition import Condition, Relation, at_least, show_condition, without_broadcast
from symdims._algebra.expr import REMEMBERED, Atom, Dim, Expr, Kind, all_terms, split, substitute, symbols
from symdims._inference.facts import Basis, Fact, ShapeConflict
from symdims._inference.table import EquivalenceTable, LearnOutcome, SymbolSource

_ORDINARY_SIZE = 16
_HEADROOM = 256  # At ordinary sizes, a dim must be this many times below a limit to be assumed to fit.
_MAX_CASE_PRODUCTS = 8


class Scope:
    """A scope has what holds whenever one graph runs: its table, its facts, and the nodes that cannot run.

    If a Reshape in a branch needs `n % 2 == 0`, the branch's scope knows that, and the main graph's does not.
    Only `demand`, `conflict`, `record` and the `assume` methods change a scope.
    """

    def __init__(
        self, table: EquivalenceTable, allow_empty: bool, tested: set[Atom], parent: Scope | None = None, depth: int = 0
    ) -> None:
        self.table = table
        self.allow_empty = allow_empty
        self.tested = tested  # the names that the model itself tests for 0; shared by all scopes
        self.parent = parent
        self.depth = depth
        self.iterations: Dim | None = None  # how often a loop body runs, where that is known
        self.last_indices: dict[Atom, Dim] = {}  # the greatest iteration number of each enclosing loop
        if parent is not None:
            self.last_indices.update(parent.last_indices)
        self.facts: dict[tuple[Basis, Condition], Fact] = {}
        self.conflicts: dict[ir.Value, ShapeConflict] = {}
        self._memo: dict[Hashable, Any] = {}
        self._memo_version = table.version

    def branch(self) -> Scope:
        """Return the scope of a subgraph that may not run. Its facts stay inside it."""
        return Scope(self.table.fork(), self.allow_empty, self.tested, self, self.depth + 1)

    def dead_branch(self) -> Scope:
        """Return the scope of a subgraph that never runs, and so is worth no assumption."""
        return Scope(self.table.fork(), True, set(), depth=self.depth + 1)

    @property
    def memo(self) -> dict[Hashable, Any]:
        """This cache is emptied whenever the table learns something."""
        if self._memo_version != self.table.version:
            self._memo = {}
            self._memo_version = self.table.version
        return self._memo

    def demand(self, condition: Condition, node: ir.Node, unchecked_if_empty: tuple[Dim, ...] = ()) -> bool:
        """Note that `node` only runs if `condition` holds. Return False if it cannot hold."""
        if any(_is_tangled(dim) for dim, _ in condition):
            return True
        undecided = self.table.tightened(condition)
        if undecided is None:
            return True
        readable = undecided
        if len(undecided) == 1:
            cases = without_broadcast(undecided[0])
            if len(cases) > 1:
                readable = self.table.tightened(cases) or undecided
        outcome = self.table.learn(undecided)
        if outcome is LearnOutcome.NEW:
            self.record(Fact(Basis.DEMANDED, readable, node, unchecked_if_empty))
        elif outcome is LearnOutcome.FALSE:
            self.conflict(node, f"it needs {show_condition(condition)}, which cannot hold")
        return outcome is not LearnOutcome.FALSE

    def conflict(self, node: ir.Node, message: str) -> None:
        """Note that `node` cannot run, and why."""
        for value in node.outputs[:1]:
            self.conflicts.setdefault(value, ShapeConflict(value, message))

    def record(self, fact: Fact) -> None:
        """Keep a fact. An assumption, unlike a demand, concerns the user even if it is made inside a branch."""
        self.facts.setdefault((fact.basis, fact.condition), fact)
        if self.parent is not None and fact.basis is not Basis.DEMANDED:
            self.parent.record(fact)

    def nonempty_condition(self, dim: Dim) -> Condition | None:
        """Return `dim >= 1`, if that may be assumed because only an empty input could break it."""
        dim = self.table.simplify(dim)
        if self.allow_empty or isinstance(dim, int) or self.table.source(dim) is not SymbolSource.INPUT:
            return None
        relation = at_least(dim, 1).reduced()
        if not self.tested.isdisjoint(dim.symbols) or self.table.given(relation) is None:
            return None
        outermost = self
        while outermost.parent is not None:
            outermost = outermost.parent
        nonempty = _without_empty(outermost.table, dim)
        if nonempty is None or not nonempty.at_least(dim, 1):
            return None
        return (relation,)

    def assume(self, condition: Condition, node: ir.Node) -> None:
        """Take what `nonempty_condition` gave as true, in this scope alone."""
        self.table.learn(condition)
        basis = Basis.NONEMPTY if self.parent is None else Basis.BRANCH
        self.record(Fact(basis, condition, node))

    def note_test(self, relation: Relation) -> None:
        """Note that the model asks whether `relation` holds, so that no assumption of ours answers for it."""
        if not isinstance(relation.dim, Expr) or not _is_about_emptiness(relation):
            return
        names, table = relation.dim.symbols, self.table
        self.tested.update(names)
        # An input dim that the table has replaced by these names is tested too.
        for name in table.replacements:
            is_plain_name = not name.args
            is_input = is_plain_name and table.source(name.dim) is SymbolSource.INPUT
            if is_input and names & symbols(table.simplify(name.dim)):
                self.tested.add(name)

    def assume_fits(self, dim: Dim, limit: int, node: ir.Node) -> bool:
        """Return whether `abs(dim) <= limit` is proved, or now assumed because ordinary sizes stay far below it."""
        dim = self.table.simplify(dim)
        low, high = self.table.bounds(dim)
        if -limit <= low and high <= limit:
            return True
        # A dim that is linear in an iteration number is bounded by its values in the first and last iteration.
        for number in self.last_indices.keys() & symbols(dim):
            assert isinstance(dim, Expr)
            step, first = split(dim, number)
            if isinstance(step, int) and self.last_indices.keys().isdisjoint(symbols(first)):
                last = first + step * self.last_indices[number]
                if self.assume_fits(first, limit, node) and self.assume_fits(last, limit, node):
                    return True
        if isinstance(dim, int) or self.table.source(dim) is SymbolSource.ELEMENT or not _stays_small(dim, limit):
            return False
        for bounded, end in ((dim, high), (-dim, -low)):
            if end > limit:
                self.record(Fact(Basis.FITS, (at_least(limit, bounded),), node))
        return True


def _without_empty(table: EquivalenceTable, dim: Expr) -> EquivalenceTable | None:
    """Return a fork of `table` in which no symbol of `dim` is 0, or None if that cannot be."""
    names = sorted(dim.symbols, key=lambda name: name.key)
    return table.given(*(at_least(name.dim, 1) for name in names))


@lru_cache(REMEMBERED)
def _is_about_emptiness(relation: Relation) -> bool:
    """Return whether `relation` is decided once no symbol is 0, and not otherwise."""
    assert isinstance(relation.dim, Expr)
    table = EquivalenceTable()
    if table.decide(relation) is not None:
        return False
    nonempty = _without_empty(table, relation.dim)
    return nonempty is not None and nonempty.decide(relation) is not None


def _stays_small(dim: Expr, limit: int) -> bool:
    """Return whether `dim` is far below `limit` at ordinary sizes."""
    ordinary = {name.name: _ORDINARY_SIZE for name in dim.symbols}
    # Each symbol is the larger one once, so that terms cannot cancel by luck.
    for larger in ordinary:
        try:
            value = substitute(dim, ordinary | {larger: 2 * _ORDINARY_SIZE})
        except ZeroDivisionError:
            return False
        if not isinstance(value, int) or abs(value) * _HEADROOM > limit:
            return False
    return True


def _is_tangled(dim: Dim) -> bool:
    """Return whether `dim` sums many products with a Min or Max. Such a fact decides nothing, and slows each proof."""
    count = 0
    for monomial, _ in all_terms(dim):
        if len(monomial) > 1 and any(atom.kind in (Kind.MIN, Kind.MAX) for atom in monomial):
            count += 1
    return count > _MAX_CASE_PRODUCTS

"""One graph's table, with the means to add facts to it on behalf of a node."""

from __future__ import annotations

from collections.abc import Hashable
from functools import lru_cache
from typing import Any

import onnx_ir as ir

from symdims._algebra.condition import Condition, Relation, at_least, show_condition, without_broadcast
from symdims._algebra.expr import REMEMBERED, Atom, Dim, Expr, Kind, split, substitute, symbols
from symdims._inference.facts import Basis, Fact, ShapeConflict
from symdims._inference.table import EquivalenceTable, Learned, Source

_ORDINARY_SIZE, _HEADROOM = 16, 256
_MAX_CASE_PRODUCTS = 8


class Scope:
    """What holds whenever one graph runs: its table, each fact with its reason, and the nodes that cannot run.

    Only `demand`, `conflict`, `record` and the `assume` methods change it.
    """

    def __init__(
        self, table: EquivalenceTable, allow_empty: bool, tested: set[Atom], parent: Scope | None = None, depth: int = 0
    ) -> None:
        self.table = table
        self.allow_empty = allow_empty
        self.tested = tested  # the names that the model itself tests for 0; shared by all scopes
        self.parent = parent
        self.depth = depth
        self.turns: Dim | None = None  # of a loop body: how often it runs, where that is known
        self.last_turns: dict[Atom, Dim] = dict(parent.last_turns) if parent else {}  # the most that a turn's number is
        self.facts: dict[tuple[Basis, Condition], Fact] = {}
        self.conflicts: dict[ir.Value, ShapeConflict] = {}
        self._memo: dict[Hashable, Any] = {}
        self._memo_version = table.version

    def branch(self) -> Scope:
        """The scope of a subgraph that may not run. Its facts stay inside it."""
        return Scope(self.table.fork(), self.allow_empty, self.tested, self, self.depth + 1)

    def dead_branch(self) -> Scope:
        """The scope of a subgraph that never runs, and so is worth no assumption."""
        return Scope(self.table.fork(), True, set(), depth=self.depth + 1)

    @property
    def memo(self) -> dict[Hashable, Any]:
        """Answers that hold until the table learns something."""
        if self._memo_version != self.table.version:
            self._memo, self._memo_version = {}, self.table.version
        return self._memo

    def demand(self, condition: Condition, node: ir.Node, unchecked_if_empty: tuple[Dim, ...] = ()) -> bool:
        """Note that `node` only runs if `condition` holds. False if it cannot hold."""
        if any(_is_tangled(dim) for dim, _ in condition):
            return True
        undecided = self.table.tightened(condition)
        if undecided is None:
            return True
        readable = undecided
        if len(undecided) == 1 and len(cases := without_broadcast(undecided[0])) > 1:
            readable = self.table.tightened(cases) or undecided
        outcome = self.table.learn(undecided)
        if outcome is Learned.NEW:
            self.record(Fact(Basis.DEMANDED, readable, node, unchecked_if_empty))
        elif outcome is Learned.FALSE:
            self.conflict(node, f"it needs {show_condition(condition)}, which cannot hold")
        return outcome is not Learned.FALSE

    def conflict(self, node: ir.Node, message: str) -> None:
        for value in node.outputs[:1]:
            self.conflicts.setdefault(value, ShapeConflict(value, message))

    def record(self, fact: Fact) -> None:
        """Assumptions, unlike demands, concern the user even when they are made inside a branch."""
        self.facts.setdefault((fact.basis, fact.condition), fact)
        if self.parent is not None and fact.basis is not Basis.DEMANDED:
            self.parent.record(fact)

    def nonempty_condition(self, dim: Dim) -> Condition | None:
        """`dim >= 1`, if that may be assumed because only an empty input could break it."""
        dim = self.table.simplify(dim)
        if self.allow_empty or isinstance(dim, int) or self.table.source(dim) is not Source.INPUT:
            return None
        relation = at_least(dim, 1).reduced()
        if not self.tested.isdisjoint(dim.symbols) or self.table.given(relation) is None:
            return None
        outermost = self
        while outermost.parent is not None:
            outermost = outermost.parent
        filled = _without_empty(outermost.table, dim)
        return (relation,) if filled is not None and filled.at_least(dim, 1) else None

    def assume(self, condition: Condition, node: ir.Node) -> None:
        """Take what `nonempty_condition` gave as true, in this scope alone."""
        self.table.learn(condition)
        self.record(Fact(Basis.NONEMPTY if self.parent is None else Basis.BRANCH, condition, node))

    def note_test(self, relation: Relation) -> None:
        """The model asks whether `relation` holds. No assumption of ours may answer for it, under any equal name."""
        if isinstance(relation.dim, Expr) and _is_about_emptiness(relation):
            names, table = relation.dim.symbols, self.table
            inputs = (name for name in table.replacements if not name.args and table.source(name.dim) is Source.INPUT)
            self.tested.update(names, [name for name in inputs if names & symbols(table.simplify(name.dim))])

    def assume_fits(self, dim: Dim, limit: int, node: ir.Node) -> bool:
        """Whether `abs(dim) <= limit`: proved, or now assumed because ordinary sizes stay far below it."""
        dim = self.table.simplify(dim)
        low, high = self.table.bounds(dim)
        if -limit <= low and high <= limit:
            return True
        for number in self.last_turns.keys() & symbols(dim):
            assert isinstance(dim, Expr)
            step, first = split(dim, number)
            if isinstance(step, int) and self.last_turns.keys().isdisjoint(symbols(first)):  # then its ends bound it
                last = first + step * self.last_turns[number]
                if self.assume_fits(first, limit, node) and self.assume_fits(last, limit, node):
                    return True
        if isinstance(dim, int) or self.table.source(dim) is Source.ELEMENT or not _stays_small(dim, limit):
            return False
        for bounded, end in ((dim, high), (-dim, -low)):
            if end > limit:
                self.record(Fact(Basis.FITS, (at_least(limit, bounded),), node))
        return True


def _without_empty(table: EquivalenceTable, dim: Expr) -> EquivalenceTable | None:
    return table.given(*(at_least(name.dim, 1) for name in sorted(dim.symbols, key=lambda name: name.key)))


@lru_cache(REMEMBERED)
def _is_about_emptiness(relation: Relation) -> bool:
    """Whether it is decided once no name is 0, and not otherwise."""
    assert isinstance(relation.dim, Expr)
    table = EquivalenceTable()
    if table.decide(relation) is not None:
        return False
    return (filled := _without_empty(table, relation.dim)) is not None and filled.decide(relation) is not None


def _stays_small(dim: Expr, limit: int) -> bool:
    """Each name in turn is the larger one, so that terms cannot cancel by luck."""
    names = [name.name for name in dim.symbols]
    for larger in names:
        try:
            value = substitute(dim, {name: _ORDINARY_SIZE * (1 + (name == larger)) for name in names})
        except ZeroDivisionError:
            return False
        if not isinstance(value, int) or abs(value) * _HEADROOM > limit:
            return False
    return True


def _is_tangled(dim: Dim) -> bool:
    """A sum of many products with a Min or Max. As a fact it decides nothing, and slows every later proof."""
    products = [] if isinstance(dim, int) else [monomial for monomial, _ in dim.terms if len(monomial) > 1]
    return sum(any(atom.kind in (Kind.MIN, Kind.MAX) for atom in each) for each in products) > _MAX_CASE_PRODUCTS

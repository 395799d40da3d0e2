"""The equivalence table holds everything that is known about the dims in one scope."""

from __future__ import annotations

import math
from dataclasses import replace
from enum import Enum, IntEnum
from typing import Any

from symdims._algebra.condition import Condition, Relation, at_least, condition_symbols, equals
from symdims._algebra.domain import Domain
from symdims._algebra.expr import Atom, Dim, Expr, Kind, Terms, all_atoms, lone_atoms, product, split, symbols
from symdims._algebra.factoring import factors
from symdims._algebra.prover import Prover


class SymbolSource(IntEnum):
    """A symbol comes from one of these. It is never replaced by a symbol from a later source."""

    INPUT = 0
    SIZE = 1  # of a computed tensor, where no formula is known
    ELEMENT = 2  # a number inside a tensor that only exists at run time


class LearnOutcome(Enum):
    """This is what a table finds when it is told a condition."""

    KNOWN = "already followed"
    NEW = "is new"
    FALSE = "contradicts the table"


class EquivalenceTable(Prover):
    """An equivalence table holds the facts about the dims of one graph. They only grow, and only through `learn`.

    Of two names that are equal, the one that was registered first stays: after `learn(total == past + seq)`,
    `simplify(total)` is `past + seq`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.ranks: dict[Atom, tuple[SymbolSource, int]] = {}  # shared with forks
        self.version = 0  # grows with each fact that can change an answer
        self._narrowings: dict[Atom, tuple[Condition, ...]] = {}
        self._alternatives: set[frozenset[Relation]] = set()
        self._unsolved: list[Expr] = []  # known to be 0, but with no name to replace

    def fork(self) -> EquivalenceTable:
        """Return a table for a branch or a hypothesis. It starts from these facts, and its own stay with it."""
        fork = EquivalenceTable()
        fork.ranks = self.ranks
        fork.domains, fork.replacements = dict(self.domains), dict(self.replacements)
        fork.floors, fork.floors_by_atom = dict(self.floors), dict(self.floors_by_atom)
        fork._narrowings, fork._alternatives = dict(self._narrowings), set(self._alternatives)
        return fork

    def given(self, *relations: Relation) -> EquivalenceTable | None:
        """Return a fork in which `relations` hold, or None if they cannot."""
        fork = self.fork()
        for relation in relations:
            if fork.learn((relation,)) is LearnOutcome.FALSE:
                return None
        return fork

    def register(self, name: Expr, source: SymbolSource, low: float = 0, high: float = math.inf) -> None:
        """Introduce a symbol with its range. A known symbol stays as it is."""
        assert name.atom is not None
        self.ranks.setdefault(name.atom, (source, len(self.ranks)))
        if name.atom not in self.domains:
            self.domains[name.atom] = Domain(low, high)

    def source(self, dim: Dim) -> SymbolSource:
        """Return the latest source among the symbols in `dim`."""
        return max(map(self.ranks.__getitem__, symbols(dim)), default=(SymbolSource.INPUT,))[0]

    def open_relations(self, condition: Condition) -> Condition | None:
        """Return the alternatives of `condition` that are undecided, or None if one of them is proved."""
        undecided = []
        for dim, exact in condition:
            relation = Relation(self.simplify(dim), exact).reduced(lambda case: self.at_least(case, 1))
            verdict = self.decide(relation)
            if verdict:
                return None
            if verdict is None:
                undecided.append(relation)
        return tuple(dict.fromkeys(undecided))

    def tightened(self, condition: Condition) -> Condition | None:
        """Return the open relations, each simplified for the case that the inequalities among them fail."""
        undecided = self.open_relations(condition)
        if not undecided or len(undecided) == 1 or self._is_known_choice(undecided):
            return undecided
        for inequality in undecided:
            if not inequality.exact and inequality in undecided and len(undecided) > 1:
                otherwise = self.given(at_least(-1, inequality.dim))
                if otherwise is None:
                    return None
                others = otherwise.open_relations(tuple(each for each in undecided if each != inequality))
                if others is None:
                    return None
                undecided = (inequality, *others)
        return undecided

    def learn(self, condition: Condition) -> LearnOutcome:
        """Take `condition` as true from now on, unless it is provably false."""
        undecided = self.open_relations(condition)
        if undecided is None or self._is_known_choice(undecided):
            return LearnOutcome.KNOWN
        if not undecided:
            return LearnOutcome.FALSE
        names = condition_symbols(undecided)
        if len(names) == 1:
            outcome = self._narrow(next(iter(names)), undecided)
            if outcome is not None:
                return outcome
        if len(undecided) > 1:
            self._alternatives.add(frozenset(undecided))
        else:
            ((dim, exact),) = undecided
            assert isinstance(dim, Expr)
            if exact:
                self._learn_zero(dim)
            else:
                self._learn_nonnegative(dim)
        return LearnOutcome.NEW

    def solve_again(self) -> None:
        """Retry the unsolved equalities, since later facts may have made one plain enough to replace a symbol."""
        for known in self._unsolved[:]:
            dim, exact = Relation(self.simplify(known), True).reduced()
            if exact and isinstance(dim, Expr):
                atom = self._atom_to_replace(dim)
                if atom is not None and not atom.args:
                    self._learn_zero(dim)

    def _is_known_choice(self, condition: Condition) -> bool:
        """Return whether these alternatives, or all but one of them, were learned before."""
        relations = frozenset(condition)
        for relation in condition:
            if relations - {relation} in self._alternatives:
                return True
        return relations in self._alternatives

    def _changed(self) -> None:
        self.version += 1
        self.forget_answers()

    def _narrow(self, name: Atom, condition: Condition) -> LearnOutcome | None:
        """Learn a condition on one symbol as its domain. Return None if a domain cannot express it."""
        old = self.domain(name)
        new = _interval(old, condition) or old.restricted(condition)
        if new is None:
            return None
        if new.low > new.high:
            return LearnOutcome.FALSE
        if new == old:
            return LearnOutcome.KNOWN
        self.domains[name] = new
        self._narrowings[name] = (*self._narrowings.get(name, ()), condition)
        self._changed()
        return LearnOutcome.NEW

    def _learn_nonnegative(self, dim: Expr) -> None:
        # `Min(a, b) >= c` says the same of each operand, and so does `Max(a, b) <= c`.
        for atom, coefficient in lone_atoms(dim):
            if atom.kind is (Kind.MIN if coefficient > 0 else Kind.MAX):
                for arg in atom.args:
                    self.learn((at_least(dim + coefficient * (arg - atom.dim), 0),))
                return
        # A product of sizes is at least 1 only if each of them is.
        parts = factors(dim + 1)
        if len(parts) > 1 and all(self.at_least(part, 0) for part in parts):
            for part in parts:
                self.learn((at_least(part, 1),))
            if self.at_least(dim, 0):
                return
        self._set_floor(dim)

    def _set_floor(self, dim: Expr) -> None:
        """Store `dim >= 0` as a lower bound on the sum of its terms."""
        if dim.terms not in self.floors:
            for atom in dim.atoms:
                self.floors_by_atom[atom] = (*self.floors_by_atom.get(atom, ()), dim.terms)
        if self.floors.get(dim.terms, -math.inf) < -dim.constant:
            self.floors[dim.terms] = -dim.constant
            self._changed()

    def _learn_zero(self, dim: Expr) -> None:
        """Learn `dim == 0` by replacing one of its atoms, or else as two inequalities."""
        # A factor that cannot be 0 is divided out.
        parts = factors(dim)
        possible = [part for part in parts if not self.differ(part, 0)]
        if len(possible) < len(parts) and product(possible) not in (dim, -dim):
            self.learn((equals(product(possible), 0),))
            return
        atom = self._atom_to_replace(dim)
        if atom is None or atom.args:
            self._unsolved.append(dim)
            self.learn((at_least(dim, 0),))
            self.learn((at_least(0, dim),))
        if atom is not None and self.simplify(atom.dim) == atom.dim:
            factor, rest = split(dim, atom)
            self._replace(atom, -factor * rest)

    def _atom_to_replace(self, dim: Expr) -> Atom | None:
        """Return the atom to solve `dim == 0` for. Earlier symbols stay, but a sum is preferred to a difference."""
        occurrences = all_atoms(dim)

        def eagerness(atom: Atom) -> tuple[Any, ...]:
            factor, rest = split(dim, atom)
            latest = max(self.ranks[name] for name in atom.symbols)
            is_extreme = atom.kind > Kind.FLOOR_DIV
            is_fresh_name = not atom.args and latest[0] > SymbolSource.INPUT
            is_sum = self.bounds(-factor * rest)[0] >= 0
            return is_extreme, is_fresh_name, not atom.args, is_sum, latest, atom.key

        def is_solvable(atom: Atom) -> bool:
            is_linear = occurrences.count(atom) == 1 and split(dim, atom)[0] in (1, -1)
            return is_linear and self.source(atom.dim) == self.source(dim)

        return max(filter(is_solvable, dim.atoms), key=eagerness, default=None)

    def _replace(self, atom: Atom, dim: Dim) -> None:
        """Replace `atom` by `dim` everywhere, and learn for `dim` what was known about the atom."""
        known = [] if atom.args else self._known_about(atom)
        for stale in [old for old in self.replacements if atom in old.symbols]:
            known.append((equals(stale.dim, self.replacements.pop(stale)),))
        self.replacements[atom] = dim
        self._changed()
        for condition in known:
            self.learn(condition)

    def _known_about(self, name: Atom) -> list[Condition]:
        """Return the symbol's range, its gaps, and the inequalities that mention it."""
        domain = self.domain(name)
        known: list[Condition] = []
        if domain.low > -math.inf:
            known.append((at_least(name.dim, int(domain.low)),))
        if domain.high < math.inf:
            known.append((at_least(int(domain.high), name.dim),))
        known += self._narrowings.get(name, ())
        sums: list[Terms] = []
        for atom, related in self.floors_by_atom.items():
            if name in atom.symbols:
                sums += related
        for terms in dict.fromkeys(sums):
            known.append((at_least(Expr(terms, 0), self.floors[terms]),))
        return known


def _interval(domain: Domain, condition: Condition) -> Domain | None:
    """Return `domain` narrowed by a plain comparison with a number, however large. Return None for other conditions."""
    dim, exact = condition[0]
    if len(condition) > 1 or domain.has_gaps or isinstance(dim, int) or len(dim.terms) > 1:
        return None
    (atom, *others), sign = dim.terms[0]
    if others or atom.args:
        return None
    limit = -sign * dim.constant
    if exact or sign > 0:
        domain = replace(domain, low=max(domain.low, limit))
    if exact or sign < 0:
        domain = replace(domain, high=min(domain.high, limit))
    return domain

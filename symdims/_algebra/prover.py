"""Simplify formulas and prove statements about them, given what is known.

Every answer is one-sided: False means "not proved", never "proved false".
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TypeAlias

from symdims._algebra.condition import Relation
from symdims._algebra.domain import Domain
from symdims._algebra.expr import (
    Atom,
    Dim,
    Expr,
    Kind,
    Monomial,
    Terms,
    lone_atoms,
    map_atoms,
    opposite,
    polynomial,
    rebuild,
    size,
    split,
    total,
)
from symdims._algebra.factoring import factors

Bounds: TypeAlias = tuple[float, float]  # integers, or infinite

_SEARCH_DEPTH, _SEARCH_STEPS = 6, 100  # of one proof
_MAX_FACTS_TRIED = 8
_MAX_CASES = 16  # operands of a Broadcast that a proof takes in turn
_MAX_TERMS_SHORTENED = 16  # each term gives forms as long as the sum
_ANY_SIZE, _ANY_VALUE = Domain(), Domain(-math.inf)


class Prover:
    """Ranges of names, replacements and lower bounds of sums, and what follows from them.

    Asking changes no fact. Answers are remembered, so whoever adds one calls `forget_answers`.
    """

    def __init__(self) -> None:
        self.domains: dict[Atom, Domain] = {}
        self.replacements: dict[Atom, Dim] = {}
        self.floors: dict[Terms, int] = {}  # sums with a known lower bound
        self.floors_by_atom: dict[Atom, tuple[Terms, ...]] = {}
        self._steps_left = 0
        self.forget_answers()

    def forget_answers(self) -> None:
        self._simplified: dict[Expr, Dim] = {}
        self._bounds: dict[Expr, Bounds] = {}
        self._nonnegative: dict[tuple[Expr, int], bool] = {}
        self._canonical: dict[Atom, Dim] = {}
        self._equal: dict[tuple[Dim, Dim], bool] = {}
        self._decided: dict[Relation, bool | None] = {}

    def domain(self, name: Atom) -> Domain:
        return self.domains.get(name) or (_ANY_SIZE if name.kind is Kind.SIZE else _ANY_VALUE)

    def equal(self, a: Dim, b: Dim) -> bool:
        if a == b or type(a) is type(b) is int:
            return a == b
        if (a, b) not in self._equal:
            self._equal[a, b] = self._is_zero(self.simplify(a - b))
        return self._equal[a, b]

    def _is_zero(self, difference: Dim) -> bool:
        if isinstance(difference, int):
            return difference == 0
        low, high = self.bounds(difference)
        if low > 0 or high < 0:
            return False
        return self.canonical(difference) == 0 or (self._prove(difference) and self._prove(-difference))

    def at_least(self, a: Dim, b: Dim) -> bool:
        return self._prove(self.simplify(a - b))

    def differ(self, a: Dim, b: Dim) -> bool:
        difference = self.simplify(a - b)
        if isinstance(difference, int):
            return difference != 0
        if difference.constant % math.gcd(*(c for _, c in difference.terms)):
            return True
        if len(difference.symbols) == 1:
            (name,) = difference.symbols
            if self.bounds(difference)[0] <= 0 <= self.bounds(difference)[1]:
                if difference.size == 1 and self._is_interval(name):
                    return False  # a line that crosses 0, and does so at a whole number
                where = self.domain(name).restricted((Relation(difference, True),))
                if where is not None:
                    return where.low > where.high
        return self._prove(difference - 1) or self._prove(-difference - 1)

    def _is_interval(self, name: Atom) -> bool:
        return not self.domain(name).has_gaps and name not in self.floors_by_atom

    def decide(self, relation: Relation) -> bool | None:
        """True or False where either is proved."""
        if relation not in self._decided:
            self._decided[relation] = self._decide(relation)
        return self._decided[relation]

    def _decide(self, relation: Relation) -> bool | None:
        if relation.exact:
            return True if self.equal(relation.dim, 0) else False if self.differ(relation.dim, 0) else None
        return True if self.at_least(relation.dim, 0) else False if self.at_least(-1, relation.dim) else None

    def simplify(self, dim: Dim) -> Dim:
        """`dim` in terms of representatives, with every decided Min, Max and division gone."""
        if isinstance(dim, int):
            return dim
        if (known := self._simplified.get(dim)) is not None:
            return known
        self._simplified[dim] = dim  # ends a cycle of replacements
        if (atom := dim.atom) is not None:
            result = self._simplify_atom(atom)
        else:
            result = self._shortened(map_atoms(dim, lambda atom: self.simplify(atom.dim)))
        if isinstance(result, Expr):
            low, high = self.bounds(result)
            result = int(low) if low == high else result
        self._simplified[dim] = result
        return result

    def _simplify_atom(self, atom: Atom) -> Dim:
        if atom in self.replacements:
            return self.simplify(self.replacements[atom])
        if not atom.args:
            return atom.dim
        kind, args = atom.kind, [self.simplify(arg) for arg in atom.args]
        if kind is Kind.FLOOR_DIV:
            dividend, divisor = args
            if divisor == 0:  # only where nothing runs
                return atom.dim
            if isinstance(divisor, Expr) and self._prove(dividend) and self._prove(divisor - dividend - 1):
                return 0
        elif kind is Kind.BROADCAST:
            if decisive := [arg for arg in args if self.differ(arg, 1)]:
                return decisive[0]
            if all(self._prove(arg - 1) for arg in args):
                kind = Kind.MAX
        if kind in (Kind.MIN, Kind.MAX):
            args = self._contenders(kind, args)
        result = rebuild(kind, args)
        return result if result == atom.dim else self.simplify(result)

    def _contenders(self, kind: Kind, args: list[Dim]) -> list[Dim]:
        """The operands of a Min or Max, without those that the others always beat."""
        sign = 1 if kind is Kind.MIN else -1
        for index in reversed(range(len(args))):
            others = args[:index] + args[index + 1 :]
            rivals = [*others, rebuild(kind, others)] if len(others) > 1 else others
            if any(self._prove(sign * (args[index] - rival)) for rival in rivals):
                args = others
        return args

    def _shortened(self, dim: Dim) -> Dim:
        """A sum as one operation, where its terms cancel there: `n - Max(n - 3, 0)` is `Min(n, 3)`."""
        if isinstance(dim, int) or not 1 < len(dim.terms) <= _MAX_TERMS_SHORTENED:
            return dim
        shorter = (form for form in self._other_forms(dim) if size(form) < dim.size)
        return dim if (form := next(shorter, None)) is None else self.simplify(form)

    def _other_forms(self, dim: Expr) -> Iterator[Dim]:
        operations = lone_atoms(dim)
        if (
            operations
            and len(dim.symbols) == 1
            and (quotient := self.domain(*dim.symbols).as_quotient(dim)) is not None
        ):
            yield quotient
        for atom, coefficient in operations:
            if atom.kind in (Kind.MIN, Kind.MAX):
                rest = dim - coefficient * atom.dim
                if len(atom.args) == 2:  # the lesser and the greater add up to both
                    yield rest + coefficient * (total(atom.args) - rebuild(opposite(atom.kind), list(atom.args)))
                kind = atom.kind if coefficient > 0 else opposite(atom.kind)
                yield rebuild(kind, [coefficient * arg + rest for arg in atom.args])

    def canonical(self, dim: Dim) -> Dim:
        """A form for comparing, not for reading: sizes that come in blocks are multiples of the block count."""
        return map_atoms(self.simplify(dim), self._canonical_atom)

    def _canonical_atom(self, atom: Atom) -> Dim:
        if atom not in self._canonical:
            result: Dim | None = None
            if len(atom.symbols) == 1:
                result = self.domain(next(iter(atom.symbols))).in_blocks(atom)
            elif (args := [map_atoms(arg, self._canonical_atom) for arg in atom.args])[1] != 0:
                result = rebuild(atom.kind, args)
            self._canonical[atom] = atom.dim if result is None else result
        return self._canonical[atom]

    def bounds(self, dim: Dim) -> Bounds:
        if isinstance(dim, int):
            return dim, dim
        if (known := self._bounds.get(dim)) is not None:
            return known
        if dim.constant:
            low, high = self.bounds(dim + -dim.constant)
            low, high = low + dim.constant, high + dim.constant
        else:
            low, high = self._atom_bounds(dim.atom) if dim.atom else self._sum_bounds(dim)
            if self.floors:
                low = max(low, self.floors.get(dim.terms, -math.inf))
                high = min(high, -self.floors.get(tuple((m, -c) for m, c in dim.terms), -math.inf))
        self._bounds[dim] = low, high
        return low, high

    def _sum_bounds(self, dim: Expr) -> Bounds:
        """Terms of one name are bounded together, because they move together."""
        groups: dict[frozenset[Atom], dict[Monomial, int]] = {}
        for monomial, coefficient in dim.terms:
            groups.setdefault(frozenset().union(*(atom.symbols for atom in monomial)), {})[monomial] = coefficient
        low: float = 0
        high: float = 0
        for names, terms in groups.items():
            part = polynomial(terms)
            assert isinstance(part, Expr)
            together = self.domain(*names).extremes(part) if len(names) == 1 and len(terms) > 1 else None
            for least, most in [together] if together else [self._term_bounds(*term) for term in terms.items()]:
                low, high = low + least, high + most
        if len(groups) > 1 and len(dim.terms[0][0]) > 1 and len(parts := factors(dim)) > 1:
            least, most = _product_bounds([self.bounds(part) for part in parts])
            low, high = max(low, least), min(high, most)
        return low, high

    def _term_bounds(self, monomial: Monomial, coefficient: int) -> Bounds:
        return _product_bounds([(coefficient, coefficient), *(self.bounds(atom.dim) for atom in monomial)])

    def _atom_bounds(self, atom: Atom) -> Bounds:
        if not atom.args:
            domain = self.domain(atom)
            return domain.low, domain.high
        lows, highs = zip(*map(self.bounds, atom.args))
        if atom.kind is Kind.MIN:
            return min(lows), min(highs)
        if atom.kind is Kind.MAX:
            return max(lows), max(highs)
        if atom.kind is Kind.BROADCAST:
            return max(lows) if min(lows) >= 1 else 0, max(highs)
        if lows[1] < 0:
            return -math.inf, math.inf
        least, most = max(lows[1], 1), max(highs[1], 1)  # a zero divisor stops the model
        return (
            _divided(lows[0], most if lows[0] >= 0 else least),
            _divided(highs[0], least if highs[0] >= 0 else most),
        )

    def _prove(self, dim: Dim, depth: int = _SEARCH_DEPTH) -> bool:
        """Whether `dim >= 0` follows."""
        if isinstance(dim, int):
            return dim >= 0
        low, high = self.bounds(dim)
        if low >= 0 or high < 0 or not depth:
            return low >= 0
        if (dim, depth) not in self._nonnegative:
            self._steps_left = _SEARCH_STEPS if depth == _SEARCH_DEPTH else self._steps_left - 1
            if self._steps_left <= 0:
                return False
            self._nonnegative[dim, depth] = self._search(dim, depth - 1)
        return self._nonnegative[dim, depth]

    def _search(self, dim: Expr, depth: int) -> bool:
        if self._follows_from_floor(dim, depth):
            return True
        if len(dim.terms[0][0]) > 1 and len(parts := factors(dim)) > 1:
            if isinstance(parts[0], int):
                parts = [parts[0] * parts[1], *parts[2:]]
            if len(parts) > 1 and all(self._prove(part, depth) for part in parts):
                return True
        # Cases lose nothing, so they go before steps that only estimate.
        estimates = []
        for atom in sorted((atom for atom in dim.atoms if atom.args), key=lambda atom: -atom.size):
            if has_many_cases(atom.dim):
                continue
            factor, rest = split(dim, atom)
            low, high = self.bounds(factor)
            sign = 1 if low >= 0 else -1 if high <= 0 else 0
            if atom.kind is not Kind.FLOOR_DIV:
                cases = [factor * arg + rest for arg in atom.args]
                if atom.kind is Kind.BROADCAST or sign != (1 if atom.kind is Kind.MAX else -1):
                    return all(self._prove(case, depth) for case in cases)
                estimates.append([*cases, total(cases) + len(cases) - 1])  # a maximum is at least the mean
            elif sign and isinstance(divisor := atom.args[1], int):
                scaled = atom.args[0] - (divisor - 1 if sign > 0 else 0)
                estimates.append([factor * scaled + divisor * rest + divisor - 1])
            elif isinstance(factor, Expr) and (factor + atom.args[1]) == 0 and self._prove(atom.args[1], 0):
                estimates.append([rest - atom.args[0]])  # a remainder is not negative
        return bool(estimates) and any(self._prove(estimate, depth) for estimate in estimates[0])

    def _follows_from_floor(self, dim: Expr, depth: int) -> bool:
        """Subtract a known inequality that cancels one of the terms."""
        own = dict(dim.terms)
        related = dict.fromkeys(terms for atom in dim.atoms for terms in self.floors_by_atom.get(atom, ()))
        for terms in list(related)[-_MAX_FACTS_TRIED:]:
            times = next((own[m] // c for m, c in terms if m in own and own[m] % c == 0 and own[m] // c > 0), 0)
            if times and self._prove(dim - times * Expr(terms, -self.floors[terms]), min(depth, 2) // 2):
                return True
        return False


def has_many_cases(dim: Dim) -> bool:
    return isinstance(dim, Expr) and any(a.kind is Kind.BROADCAST and len(a.args) > _MAX_CASES for a in dim.atoms)


def _product_bounds(parts: list[Bounds]) -> Bounds:
    low, high = parts[0]
    for part in parts[1:]:
        ends = [a * b if a and b else 0 for a in (low, high) for b in part]
        low, high = min(ends), max(ends)
    return low, high


def _divided(dividend: float, divisor: float) -> float:
    if dividend in (math.inf, -math.inf):
        return dividend
    return dividend // divisor if divisor != math.inf else 0 if dividend >= 0 else -1

"""Simplify formulas and prove statements about them, given what is known.

Every answer is one-sided: False means "not proved", never "proved false".
"""

from __future__ import annotations

import itertools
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
    common_factor,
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

_SEARCH_DEPTH, _SEARCH_STEPS = 6, 100  # These limit one proof.
_MAX_FACTS_TRIED = 8
_MAX_CASES = 16  # A proof goes through the operands of a broadcast if it has no more than this.
_MAX_TERMS_SHORTENED = 16  # Shortening a sum takes time quadratic in its terms.
_ANY_SIZE, _ANY_VALUE = Domain(), Domain(-math.inf)


class Prover:
    """Holds the ranges of names, replacements and lower bounds of sums, and proves what follows from them.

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
        """Return True if `a == b` is proved."""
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
        """Return True if `a >= b` is proved."""
        return self._prove(self.simplify(a - b))

    def differ(self, a: Dim, b: Dim) -> bool:
        """Return True if `a != b` is proved."""
        difference = self.simplify(a - b)
        if isinstance(difference, int):
            return difference != 0
        if difference.constant % common_factor(difference.terms):  # 2*n + 1 is never 0.
            return True
        low, high = self.bounds(difference)
        if len(difference.symbols) == 1 and low <= 0 <= high:
            (name,) = difference.symbols
            if difference.size == 1 and self._is_interval(name):
                return False  # It is a line that crosses 0, and does so at a whole number.
            zeros = self.domain(name).restricted((Relation(difference, True),))
            if zeros is not None:
                return zeros.low > zeros.high
        return self._prove(difference - 1) or self._prove(-difference - 1)

    def _is_interval(self, name: Atom) -> bool:
        return not self.domain(name).has_gaps and name not in self.floors_by_atom

    def decide(self, relation: Relation) -> bool | None:
        """Return True or False if either is proved, and None otherwise."""
        if relation not in self._decided:
            self._decided[relation] = self._decide(relation)
        return self._decided[relation]

    def _decide(self, relation: Relation) -> bool | None:
        dim, exact = relation
        if self.equal(dim, 0) if exact else self.at_least(dim, 0):
            return True
        if self.differ(dim, 0) if exact else self.at_least(-1, dim):
            return False
        return None

    def simplify(self, dim: Dim) -> Dim:
        """Write `dim` in terms of representatives, without the Min, Max and divisions that are decided."""
        if isinstance(dim, int):
            return dim
        if dim in self._simplified:
            return self._simplified[dim]
        self._simplified[dim] = dim  # This ends a cycle of replacements.
        if dim.atom is not None:
            result = self._simplify_atom(dim.atom)
        else:
            result = self._shortened(map_atoms(dim, lambda atom: self.simplify(atom.dim)))
        low, high = self.bounds(result)
        if low == high:
            result = int(low)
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
            if divisor == 0:  # This only happens in a branch that cannot run.
                return atom.dim
            if isinstance(divisor, Expr) and self._prove(dividend) and self._prove(divisor - dividend - 1):
                return 0
        elif kind is Kind.BROADCAST:
            for arg in args:
                if self.differ(arg, 1):
                    return arg
            if all(self._prove(arg - 1) for arg in args):
                kind = Kind.MAX
        if kind in (Kind.MIN, Kind.MAX):
            args = self._contenders(kind, args)
        result = rebuild(kind, args)
        if result == atom.dim:
            return result
        return self.simplify(result)

    def _contenders(self, kind: Kind, args: list[Dim]) -> list[Dim]:
        """Drop the operands of a Min or Max that the others always beat."""
        sign = 1 if kind is Kind.MIN else -1
        for index in reversed(range(len(args))):
            others = args[:index] + args[index + 1 :]
            rivals = list(others)
            if len(others) > 1:
                rivals.append(rebuild(kind, others))
            if any(self._prove(sign * (args[index] - rival)) for rival in rivals):
                args = others
        return args

    def _shortened(self, dim: Dim) -> Dim:
        """Write a sum as one operation if its terms cancel there: `n - Max(n - 3, 0)` is `Min(n, 3)`."""
        if isinstance(dim, Expr) and 1 < len(dim.terms) <= _MAX_TERMS_SHORTENED:
            for form in self._other_forms(dim):
                if size(form) < dim.size:
                    return self.simplify(form)
        return dim

    def _other_forms(self, dim: Expr) -> Iterator[Dim]:
        operations = lone_atoms(dim)
        if operations and len(dim.symbols) == 1:
            quotient = self.domain(*dim.symbols).as_quotient(dim)
            if quotient is not None:
                yield quotient
        for atom, coefficient in operations:
            if atom.kind in (Kind.MIN, Kind.MAX):
                rest = dim - coefficient * atom.dim
                if len(atom.args) == 2:  # Min(a, b) is a + b - Max(a, b).
                    yield rest + coefficient * (total(atom.args) - rebuild(opposite(atom.kind), list(atom.args)))
                kind = atom.kind if coefficient > 0 else opposite(atom.kind)
                yield rebuild(kind, [coefficient * arg + rest for arg in atom.args])

    def canonical(self, dim: Dim) -> Dim:
        """Return a form for comparing, in which a size that comes in blocks is a multiple of the block count."""
        return map_atoms(self.simplify(dim), self._canonical_atom)

    def _canonical_atom(self, atom: Atom) -> Dim:
        if atom not in self._canonical:
            result: Dim | None = None
            if len(atom.symbols) == 1:
                result = self.domain(*atom.symbols).in_blocks(atom)
            else:
                args = [map_atoms(arg, self._canonical_atom) for arg in atom.args]
                if args[1] != 0:  # It may be a divisor.
                    result = rebuild(atom.kind, args)
            self._canonical[atom] = atom.dim if result is None else result
        return self._canonical[atom]

    def bounds(self, dim: Dim) -> Bounds:
        """Return numbers between which `dim` lies. They may be infinite, and `dim` need not reach them."""
        if isinstance(dim, int):
            return dim, dim
        if dim in self._bounds:
            return self._bounds[dim]
        if dim.constant:
            low, high = self.bounds(dim + -dim.constant)
            low, high = low + dim.constant, high + dim.constant
        else:
            low, high = self._atom_bounds(dim.atom) if dim.atom else self._sum_bounds(dim)
            if self.floors:
                negated = tuple([(monomial, -coefficient) for monomial, coefficient in dim.terms])
                low = max(low, self.floors.get(dim.terms, -math.inf))
                high = min(high, -self.floors.get(negated, -math.inf))
        self._bounds[dim] = low, high
        return low, high

    def _sum_bounds(self, dim: Expr) -> Bounds:
        """Bound a sum. The terms of one name are bounded together, because they move together."""
        groups: dict[frozenset[Atom], dict[Monomial, int]] = {}
        for monomial, coefficient in dim.terms:
            names = frozenset().union(*[atom.symbols for atom in monomial])
            groups.setdefault(names, {})[monomial] = coefficient
        parts: list[Bounds] = []
        for names, terms in groups.items():
            together = None
            if len(names) == 1 and len(terms) > 1:
                together = self.domain(*names).extremes(polynomial(terms))
            if together is None:
                parts += [self._term_bounds(*term) for term in terms.items()]
            else:
                parts.append(together)
        lows, highs = zip(*parts)
        low, high = sum(lows), sum(highs)
        if len(groups) > 1 and _is_product(dim):  # a*b - a is not negative if b >= 1.
            least, most = _product_bounds([self.bounds(factor) for factor in factors(dim)])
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
            if min(lows) < 1:  # 0 and 1 broadcast to 0.
                return 0, max(highs)
            return max(lows), max(highs)
        if lows[1] < 0:  # The divisor may have either sign.
            return -math.inf, math.inf
        least, most = max(lows[1], 1), max(highs[1], 1)  # A divisor of 0 stops the model.
        low = min(_divided(lows[0], least), _divided(lows[0], most))
        high = max(_divided(highs[0], least), _divided(highs[0], most))
        return low, high

    def _prove(self, dim: Dim, depth: int = _SEARCH_DEPTH) -> bool:
        """Return True if `dim >= 0` follows, by its bounds or by a search of limited depth."""
        if isinstance(dim, int):
            return dim >= 0
        low, high = self.bounds(dim)
        if low >= 0 or high < 0 or not depth:
            return low >= 0
        if (dim, depth) not in self._nonnegative:
            self._steps_left -= 1
            if depth == _SEARCH_DEPTH:  # A new proof begins.
                self._steps_left = _SEARCH_STEPS
            if self._steps_left <= 0:
                return False
            self._nonnegative[dim, depth] = self._search(dim, depth - 1)
        return self._nonnegative[dim, depth]

    def _search(self, dim: Expr, depth: int) -> bool:
        """Try to prove `dim >= 0` from a known inequality, from its factors, or by removing one operation."""
        if self._follows_from_floor(dim, depth):
            return True
        if _is_product(dim):
            parts = factors(dim)
            if isinstance(parts[0], int):
                parts = [parts[0] * parts[1], *parts[2:]]
            if len(parts) > 1 and all(self._prove(part, depth) for part in parts):
                return True
        # Splitting into cases loses nothing, so it goes before the steps that only give a lower estimate.
        estimates = []
        for atom in sorted(dim.atoms, key=lambda atom: -atom.size):
            if not atom.args or has_many_cases(atom.dim):
                continue
            factor, rest = split(dim, atom)
            low, high = self.bounds(factor)
            grows, falls = low >= 0, low < 0 and high <= 0  # They tell how `dim` moves with the atom.
            if atom.kind is not Kind.FLOOR_DIV:
                cases = [factor * arg + rest for arg in atom.args]
                is_maximum = (atom.kind is Kind.MAX and grows) or (atom.kind is Kind.MIN and falls)
                if not is_maximum:
                    return all(self._prove(case, depth) for case in cases)
                estimates.append([*cases, total(cases) + len(cases) - 1])  # A maximum is at least the mean.
                continue
            dividend, divisor = atom.args
            if (grows or falls) and isinstance(divisor, int):
                # divisor*(dividend//divisor) lies between dividend - (divisor - 1) and dividend.
                if grows:
                    dividend -= divisor - 1
                estimates.append([factor * dividend + divisor * rest + divisor - 1])
            elif isinstance(factor, Expr) and factor + divisor == 0 and self._prove(divisor, 0):
                estimates.append([rest - dividend])  # A remainder is not negative.
        return bool(estimates) and any(self._prove(estimate, depth) for estimate in estimates[0])

    def _follows_from_floor(self, dim: Expr, depth: int) -> bool:
        """Try to prove `dim >= 0` by subtracting a known inequality that cancels one of its terms."""
        own = dict(dim.terms)
        # The latest facts are the likeliest to help.
        related: dict[Terms, None] = {}
        for atom in dim.atoms:
            related.update(dict.fromkeys(self.floors_by_atom.get(atom, ())[-_MAX_FACTS_TRIED:]))
        for terms in list(related)[-_MAX_FACTS_TRIED:]:
            for monomial, coefficient in terms:
                times, remainder = divmod(own.get(monomial, 0), coefficient)
                if times > 0 and remainder == 0:
                    if self._prove(dim - times * Expr(terms, -self.floors[terms]), min(depth, 2) // 2):
                        return True
                    break
        return False


def has_many_cases(dim: Dim) -> bool:
    """Tell whether `dim` has a broadcast with too many operands for a proof to go through."""
    return isinstance(dim, Expr) and any(a.kind is Kind.BROADCAST and len(a.args) > _MAX_CASES for a in dim.atoms)


def _is_product(dim: Expr) -> bool:
    leading, _ = dim.terms[0]
    return len(leading) > 1 and len(factors(dim)) > 1


def _product_bounds(parts: list[Bounds]) -> Bounds:
    low, high = parts[0]
    for part in parts[1:]:
        # Zero times infinity must be 0.
        ends = [a * b if a and b else 0 for a, b in itertools.product((low, high), part)]
        low, high = min(ends), max(ends)
    return low, high


def _divided(dividend: float, divisor: float) -> float:
    """Divide two bounds and round down. Either may be infinite."""
    if dividend in (math.inf, -math.inf):
        return dividend
    if divisor == math.inf:  # Python would give a float, and round the integers that are added to it.
        return 0 if dividend >= 0 else -1
    return dividend // divisor

"""Integer polynomials over atoms, in normal form from construction.

Expressions are interned, so `==` is identity and implies equal values. Constants are plain `int`.
A remainder is stored as `a - b*(a//b)`, which lets it cancel against the division it came with.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterable, Mapping
from enum import IntEnum
from functools import lru_cache
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

Dim: TypeAlias = "int | Expr"
Monomial: TypeAlias = "tuple[Atom, ...]"
Terms: TypeAlias = "tuple[tuple[Monomial, int], ...]"

MAX_SIZE = 80  # names and operations in a formula that is worth keeping
_MAX_PRODUCT_TERMS = MAX_SIZE * MAX_SIZE
_INTERNING = threading.RLock()
REMEMBERED = 4096  # results of each costly operation: a model repeats the same few formulas


class TooLarge(ArithmeticError):
    """A product with too many terms to write out."""


class Kind(IntEnum):
    SIZE = 0  # a name for a non-negative integer
    VALUE = 1  # a name for any integer
    FLOOR_DIV = 2
    MIN = 3
    MAX = 4
    BROADCAST = 5  # of sizes that are each 1 or equal to the result


class Atom:
    """A name, or an operation that is no polynomial."""

    __slots__ = ("__weakref__", "args", "dim", "key", "kind", "name", "size", "symbols")
    _interned: WeakValueDictionary[object, Atom] = WeakValueDictionary()  # noqa: RUF012

    kind: Kind
    name: str
    args: tuple[Dim, ...]
    symbols: frozenset[Atom]
    size: int
    key: tuple[Any, ...]  # a total order that is the same on every run
    dim: Expr

    def __new__(cls, kind: Kind, args: tuple[Dim, ...] = (), name: str = "") -> Atom:
        self = cls._interned.get((kind, args, name))
        if self is None:
            self = object.__new__(cls)
            self.kind, self.args, self.name = kind, args, name
            self.symbols = frozenset().union(*map(symbols, args)) if args else frozenset([self])
            self.size = 1 + sum(map(size, args))
            first_name = min(symbol.name for symbol in self.symbols)
            self.key = (first_name, kind, tuple(map(sort_key, args)))
            self.dim = Expr((((self,), 1),), 0)
            with _INTERNING:  # other threads see it only now that it is filled, and the first to get here wins
                self = cls._interned.setdefault((kind, args, name), self)
        return self


class Expr:
    """`constant` plus a non-empty sum of `terms`, each a product of atoms with a coefficient."""

    __slots__ = ("__weakref__", "atom", "atoms", "constant", "size", "symbols", "terms")
    _interned: WeakValueDictionary[object, Expr] = WeakValueDictionary()  # noqa: RUF012

    terms: Terms
    constant: int
    symbols: frozenset[Atom]
    size: int
    atoms: tuple[Atom, ...]  # the outermost ones, in a fixed order
    atom: Atom | None  # the atom that this expression is, if it is nothing more

    def __new__(cls, terms: Terms, constant: int) -> Expr:
        self = cls._interned.get((terms, constant))
        if self is None:
            self = object.__new__(cls)
            self.terms, self.constant = terms, constant
            atoms = [atom for monomial, _ in terms for atom in monomial]
            self.atoms = tuple(dict.fromkeys(atoms))
            self.symbols = atoms[0].symbols.union(*[atom.symbols for atom in atoms[1:]])
            widest = max(abs(constant), *[abs(coefficient) for _, coefficient in terms])
            self.size = sum([atom.size for atom in atoms]) + size(widest)
            self.atom = atoms[0] if len(atoms) == terms[0][1] == 1 and not constant else None
            with _INTERNING:
                self = cls._interned.setdefault((terms, constant), self)
        return self

    def __add__(self, other: Dim) -> Dim:
        if isinstance(other, int):
            return _shift(self, other) if other else self
        return _add(self, other)

    def __mul__(self, other: Dim) -> Dim:
        return self if other == 1 else _multiply(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return 0 if other is self else _subtract(self, other)

    def __rsub__(self, other: int) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return floor_div(self, other)

    def __rfloordiv__(self, other: int) -> Dim:
        return floor_div(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - other * (self // other)

    def __rmod__(self, other: int) -> Dim:
        return other - self * (other // self)

    def __bool__(self) -> bool:
        raise TypeError("a formula is neither true nor false")

    def __repr__(self) -> str:
        from symdims._algebra.printer import show

        return show(self)


@lru_cache(REMEMBERED, typed=True)
def _shift(a: Expr, b: int) -> Expr:
    return Expr(a.terms, a.constant + b)


@lru_cache(REMEMBERED)
def _add(a: Expr, b: Expr) -> Dim:
    terms = dict(a.terms)
    for monomial, coefficient in b.terms:
        terms[monomial] = terms.get(monomial, 0) + coefficient
    return polynomial(terms, a.constant + b.constant)


@lru_cache(REMEMBERED, typed=True)
def _subtract(a: Expr, b: Dim) -> Dim:
    return a + -b


@lru_cache(REMEMBERED, typed=True)
def _multiply(a: Expr, b: Dim) -> Dim:
    if isinstance(b, int):
        return Expr(tuple([(m, c * b) for m, c in a.terms]), a.constant * b) if b else 0
    if len(a.terms) * len(b.terms) > _MAX_PRODUCT_TERMS:
        raise TooLarge
    terms: dict[Monomial, int] = {}
    for left, x in all_terms(a):
        for right, y in all_terms(b):
            monomial = tuple(sorted(left + right, key=_atom_key))
            terms[monomial] = terms.get(monomial, 0) + x * y
    return polynomial(terms, terms.pop((), 0))


def symbol(name: str, *, signed: bool = False) -> Expr:
    return Atom(Kind.VALUE if signed else Kind.SIZE, name=name).dim


def symbols(dim: Dim) -> frozenset[Atom]:
    return frozenset() if isinstance(dim, int) else dim.symbols


def size(dim: Dim) -> int:
    """How long `dim` is. A number beyond int64 counts as too long by itself."""
    if isinstance(dim, int):
        return 0 if dim.bit_length() < 64 else MAX_SIZE + 1
    return dim.size


@lru_cache(REMEMBERED, typed=True)
def sort_key(dim: Dim) -> tuple[Any, ...]:
    if isinstance(dim, int):
        return (1, (), dim)
    return (0, tuple((_monomial_key(m), c) for m, c in dim.terms), dim.constant)


def all_terms(dim: Dim) -> Terms:
    """The terms of `dim`, its constant among them as the empty product."""
    terms, constant = ((), dim) if isinstance(dim, int) else (dim.terms, dim.constant)
    return (*terms, ((), constant)) if constant else terms


def polynomial(terms: Mapping[Monomial, int], constant: int = 0) -> Dim:
    kept = [term for term in terms.items() if term[1]]
    if len(kept) > 1:
        kept.sort(key=lambda term: _monomial_key(term[0]))
    return Expr(tuple(kept), constant) if kept else constant


def term(monomial: Monomial, coefficient: int = 1) -> Dim:
    return Expr(((monomial, coefficient),), 0) if monomial else coefficient


def total(dims: Iterable[Dim]) -> Dim:
    constant, formulas = 0, []
    for dim in dims:
        if isinstance(dim, int):
            constant += dim
        else:
            formulas.append(dim)
    if len(formulas) < 3:
        return sum(formulas) + constant
    terms: dict[Monomial, int] = {}  # in one go: each partial sum would be sorted and interned
    for formula in formulas:
        constant += formula.constant
        for monomial, coefficient in formula.terms:
            terms[monomial] = terms.get(monomial, 0) + coefficient
    return polynomial(terms, constant)


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def split(dim: Expr, atom: Atom) -> tuple[Dim, Dim]:
    """`(factor, rest)` with `dim == factor*atom + rest`."""
    factor = {without(m, atom): c for m, c in dim.terms if atom in m}
    rest = {m: c for m, c in dim.terms if atom not in m}
    return polynomial(factor, factor.pop((), 0)), polynomial(rest, dim.constant)


def lone_atoms(dim: Expr) -> list[tuple[Atom, int]]:
    """The operations that form a term by themselves, each with its coefficient."""
    return [(m[0], c) for m, c in dim.terms if len(m) == 1 and m[0].args]


def without(monomial: Monomial, atom: Atom) -> Monomial:
    index = monomial.index(atom)
    return monomial[:index] + monomial[index + 1 :]


@lru_cache(REMEMBERED)
def exact_quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    """The polynomial `q` with `dividend == q*divisor`, if there is one."""
    if divisor == 0:
        return None
    lead, lead_coefficient = all_terms(divisor)[0]
    quotient: Dim = 0
    while dividend != 0:
        monomial, coefficient = all_terms(dividend)[0]
        for atom in lead:
            if atom not in monomial:
                return None
            monomial = without(monomial, atom)
        if coefficient % lead_coefficient:
            return None
        step = term(monomial, coefficient // lead_coefficient)
        quotient, dividend = quotient + step, dividend - step * divisor
    return quotient


@lru_cache(REMEMBERED, typed=True)
def floor_div(dividend: Dim, divisor: Dim) -> Dim:
    if isinstance(divisor, Expr):
        if (quotient := exact_quotient(dividend, divisor)) is not None:
            return quotient
        common = math.gcd(*(c for _, c in all_terms(dividend) + all_terms(divisor)))
        dividend, divisor = floor_div(dividend, common), floor_div(divisor, common)
        return Atom(Kind.FLOOR_DIV, (dividend, divisor)).dim
    if isinstance(dividend, int):
        return dividend // divisor
    if divisor < 0:
        return floor_div(-dividend, -divisor)
    if divisor == 1:
        return dividend
    whole = {m: c // divisor if c > 0 else -(-c // divisor) for m, c in dividend.terms}
    rest = polynomial({m: c - whole[m] * divisor for m, c in dividend.terms}, dividend.constant % divisor)
    return polynomial(whole, dividend.constant // divisor) + _proper_fraction(rest, divisor)


def _proper_fraction(dividend: Dim, divisor: int) -> Dim:
    """`dividend//divisor`, where every coefficient is smaller than the divisor."""
    if isinstance(dividend, int):
        return 0
    if dividend.terms[0][1] < 0:
        return -floor_div(divisor - 1 - dividend, divisor)
    common = math.gcd(divisor, *(c for _, c in dividend.terms))
    if common > 1:
        reduced = Expr(tuple((m, c // common) for m, c in dividend.terms), dividend.constant // common)
        return floor_div(reduced, divisor // common)
    (first, *others), coefficient = dividend.terms[0]
    if len(dividend.terms) == 1 and not others:
        if first.kind in (Kind.MIN, Kind.MAX):
            return rebuild(first.kind, [(coefficient * arg + dividend.constant) // divisor for arg in first.args])
        if first.kind is Kind.FLOOR_DIV and coefficient == 1 and isinstance(inner := first.args[1], int):
            return floor_div(first.args[0] + dividend.constant * inner, inner * divisor)
    return Atom(Kind.FLOOR_DIV, (dividend, divisor)).dim


def ceil_div(dividend: Dim, divisor: Dim) -> Dim:
    """For a positive divisor."""
    return (dividend + divisor - 1) // divisor


def minimum(*dims: Dim) -> Dim:
    return _extreme(Kind.MIN, dims)


def maximum(*dims: Dim) -> Dim:
    return _extreme(Kind.MAX, dims)


@lru_cache(REMEMBERED)
def _extreme(kind: Kind, dims: tuple[Dim, ...]) -> Dim:
    pick = min if kind is Kind.MIN else max
    offsets: dict[Terms, int] = {}
    for dim in dims:
        for arg in _operands(kind, dim):
            terms, constant = ((), arg) if isinstance(arg, int) else (arg.terms, arg.constant)
            offsets[terms] = pick(constant, offsets.get(terms, constant))
    args = sorted((Expr(terms, c) if terms else c for terms, c in offsets.items()), key=sort_key)
    first = args[0]
    if len(args) == 1 or isinstance(first, int):
        return first
    if all(terms[0][1] < 0 for terms in offsets if terms):
        return -_extreme(opposite(kind), tuple([-arg for arg in args]))
    common = math.gcd(*(c for arg in args for _, c in all_terms(arg - first.constant)))
    return common * Atom(kind, tuple((arg - first.constant) // common for arg in args)).dim + first.constant


def opposite(kind: Kind) -> Kind:
    return Kind.MAX if kind is Kind.MIN else Kind.MIN


def _operands(kind: Kind, dim: Dim) -> list[Dim]:
    """The operands of `dim` if it is itself an extreme of this kind, scaled or shifted."""
    if isinstance(dim, Expr) and len(dim.terms) == 1:
        (atom, *others), coefficient = dim.terms[0]
        if not others and atom.kind is (kind if coefficient > 0 else opposite(kind)):
            return [coefficient * arg + dim.constant for arg in atom.args]
    return [dim]


def broadcast(*dims: Dim) -> Dim:
    """The common size of `dims`. Unlike a maximum, it is 0 for 0 and 1."""
    args: set[Dim] = set()
    for dim in dims:
        if isinstance(dim, int):
            if dim != 1:
                return dim
        else:
            args.update(dim.atom.args if dim.atom and dim.atom.kind is Kind.BROADCAST else [dim])
    if len(args) < 2:
        return args.pop() if args else 1
    return Atom(Kind.BROADCAST, tuple(sorted(args, key=sort_key))).dim


def indicator(dim: Dim) -> Dim:
    """1 where `dim >= 0`, else 0."""
    return minimum(maximum(dim + 1, 0), 1)


def rebuild(kind: Kind, args: list[Dim]) -> Dim:
    if kind is Kind.FLOOR_DIV:
        return floor_div(*args)
    return broadcast(*args) if kind is Kind.BROADCAST else _extreme(kind, tuple(args))


def map_atoms(dim: Dim, change: Callable[[Atom], Dim]) -> Dim:
    """`dim` with each outermost atom replaced."""
    if isinstance(dim, int):
        return dim
    changed = {atom: change(atom) for atom in dim.atoms}
    if all(isinstance(new, Expr) and new.atom is atom for atom, new in changed.items()):
        return dim
    return total(c * product(changed[atom] for atom in m) for m, c in dim.terms) + dim.constant


def substitute(dim: Dim, values: Mapping[str, Dim]) -> Dim:
    """`dim` with names replaced. It is an `int` once all are; a zero divisor raises ZeroDivisionError."""

    def change(atom: Atom) -> Dim:
        if atom.args:
            return rebuild(atom.kind, [map_atoms(arg, change) for arg in atom.args])
        return values.get(atom.name, atom.dim)

    return map_atoms(dim, change)


def all_atoms(dim: Dim) -> list[Atom]:
    """The atoms of `dim` at any depth, each before those inside it."""
    outer = () if isinstance(dim, int) else dim.atoms
    return [found for atom in outer for found in (atom, *(a for arg in atom.args for a in all_atoms(arg)))]


def _atom_key(atom: Atom) -> tuple[Any, ...]:
    return atom.key


def _monomial_key(monomial: Monomial) -> tuple[Any, ...]:
    """Highest degree first: polynomial division needs an order that multiplication preserves."""
    return (-len(monomial), *[atom.key for atom in monomial])

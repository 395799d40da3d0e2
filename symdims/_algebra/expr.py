"""A dim is an `int`, or an integer polynomial over names, floor divisions, minima and maxima.

Expressions are put in normal form as they are built, and interned. So `==` is identity and implies equal values:
`(h + 1)//2` and `(h - 1)//2 + 1` are one object.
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

MAX_SIZE = 80  # A formula with more names and operations is not worth keeping.
_MAX_PRODUCT_TERMS = MAX_SIZE * MAX_SIZE
_INTERNING = threading.RLock()
REMEMBERED = 4096  # Each costly operation caches this many results, since a model repeats its formulas.


class TooLarge(ArithmeticError):
    """A product has too many terms to write out."""


class Kind(IntEnum):
    """An atom is one of these."""

    SIZE = 0  # a name for a non-negative integer
    VALUE = 1  # a name for any integer
    FLOOR_DIV = 2
    MIN = 3
    MAX = 4
    BROADCAST = 5  # of sizes that are each 1 or equal to the result


class _PrivateName(str):
    """The name of a private symbol equals no plain string, so a lookup by name cannot take it for a model's dim."""

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _PrivateName) and str.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return not self == other


class Atom:
    """An atom is a name, or an operation that no polynomial can express, such as `Min(a, b)`."""

    __slots__ = ("__weakref__", "args", "dim", "is_private", "key", "kind", "name", "size", "symbols")
    _interned: WeakValueDictionary[object, Atom] = WeakValueDictionary()  # noqa: RUF012

    kind: Kind
    name: str
    is_private: bool  # True for a name that symdims made up, and that users never see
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
            self.is_private = isinstance(name, _PrivateName)
            self.symbols = frozenset([self])
            if args:
                self.symbols = frozenset().union(*map(symbols, args))
            self.size = 1 + sum(map(size, args))
            first_name = min((symbol.is_private, symbol.name) for symbol in self.symbols)
            self.key = (*first_name, kind, tuple(map(sort_key, args)))
            self.dim = Expr((((self,), 1),), 0)
            with _INTERNING:  # other threads see it only now that it is filled, and the first to get here wins
                self = cls._interned.setdefault((kind, args, name), self)
        return self


class Expr:
    """An expression is `constant` plus one or more `terms`, each a product of atoms with a coefficient."""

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
            self.atom = None
            if len(atoms) == 1 and terms[0][1] == 1 and constant == 0:
                self.atom = atoms[0]
            with _INTERNING:
                self = cls._interned.setdefault((terms, constant), self)
        return self

    def __add__(self, other: Dim) -> Dim:
        if other == 0:
            return self
        if isinstance(other, int):
            return _shift(self, other)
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
    if b == 0:
        return 0
    if isinstance(b, int):
        return Expr(tuple([(monomial, factor * b) for monomial, factor in a.terms]), a.constant * b)
    if len(a.terms) * len(b.terms) > _MAX_PRODUCT_TERMS:
        raise TooLarge
    terms: dict[Monomial, int] = {}
    for left, x in all_terms(a):
        for right, y in all_terms(b):
            monomial = tuple(sorted(left + right, key=_atom_key))
            terms[monomial] = terms.get(monomial, 0) + x * y
    return polynomial(terms)


def symbol(name: str, *, signed: bool = False) -> Expr:
    """Return the dim that is just `name`. It stands for a size, or for any integer if it is `signed`."""
    return Atom(Kind.VALUE if signed else Kind.SIZE, name=name).dim


def private_symbol(label: str, *, signed: bool = False) -> Expr:
    """Return a symbol that differs from every dim of a model, whatever its name. It prints as `?`."""
    return symbol(_PrivateName(label), signed=signed)


def symbols(dim: Dim) -> frozenset[Atom]:
    """Return the names that occur in `dim`."""
    return frozenset() if isinstance(dim, int) else dim.symbols


def size(dim: Dim) -> int:
    """Count the names and operations in `dim`. A number beyond int64 counts as too long by itself."""
    if isinstance(dim, int):
        return 0 if dim.bit_length() < 64 else MAX_SIZE + 1
    return dim.size


@lru_cache(REMEMBERED, typed=True)
def sort_key(dim: Dim) -> tuple[Any, ...]:
    """Order dims in the same way on every run, with numbers last."""
    if isinstance(dim, int):
        return (1, (), dim)
    return (0, tuple((_monomial_key(m), c) for m, c in dim.terms), dim.constant)


def all_terms(dim: Dim) -> Terms:
    """Return the terms of `dim`. A constant other than 0 comes last, as the empty product."""
    terms, constant = terms_and_constant(dim)
    if constant == 0:
        return terms
    return (*terms, ((), constant))


def terms_and_constant(dim: Dim) -> tuple[Terms, int]:
    if isinstance(dim, int):
        return (), dim
    return dim.terms, dim.constant


def polynomial(terms: Mapping[Monomial, int], constant: int = 0) -> Dim:
    """Build a dim from the coefficient of each product of atoms. The empty product adds to the constant."""
    constant += terms.get((), 0)
    kept = [(monomial, factor) for monomial, factor in terms.items() if monomial and factor]
    if not kept:
        return constant
    if len(kept) > 1:
        kept.sort(key=lambda term: _monomial_key(term[0]))
    return Expr(tuple(kept), constant)


def common_factor(terms: Terms) -> int:
    """Return the greatest common divisor of the coefficients."""
    return math.gcd(*[coefficient for _, coefficient in terms])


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
    # Add the terms in one go, since each partial sum would be sorted and interned.
    terms: dict[Monomial, int] = {}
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
    """Return `(factor, rest)` with `dim == factor*atom + rest`."""
    factor, rest = {}, {}
    for monomial, coefficient in dim.terms:
        if atom in monomial:
            factor[without(monomial, atom)] = coefficient
        else:
            rest[monomial] = coefficient
    return polynomial(factor), polynomial(rest, dim.constant)


def lone_atoms(dim: Expr) -> list[tuple[Atom, int]]:
    """Return the operations that form a term by themselves, each with its coefficient."""
    return [(m[0], c) for m, c in dim.terms if len(m) == 1 and m[0].args]


def without(monomial: Monomial, atom: Atom) -> Monomial:
    """Remove one occurrence of `atom` from a product."""
    index = monomial.index(atom)
    return monomial[:index] + monomial[index + 1 :]


@lru_cache(REMEMBERED)
def exact_quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    """Return the polynomial `q` with `dividend == q*divisor`, or None if long division leaves a remainder."""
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
        quotient += step
        dividend -= step * divisor
    return quotient


@lru_cache(REMEMBERED, typed=True)
def floor_div(dividend: Dim, divisor: Dim) -> Dim:
    """Divide and round down. Whatever divides exactly moves out of the division."""
    if isinstance(divisor, Expr):
        quotient = exact_quotient(dividend, divisor)
        if quotient is not None:
            return quotient
        common = common_factor(all_terms(dividend) + all_terms(divisor))
        return Atom(Kind.FLOOR_DIV, (floor_div(dividend, common), floor_div(divisor, common))).dim
    if isinstance(dividend, int):
        return dividend // divisor
    if divisor < 0:
        return floor_div(-dividend, -divisor)
    if divisor == 1:
        return dividend
    # (5*n + 7)//2 is 2*n + 3 + (n + 1)//2. A coefficient is rounded toward 0, so that the rest keeps its sign.
    whole, rest = {}, {}
    for monomial, coefficient in dividend.terms:
        whole[monomial] = coefficient // divisor if coefficient > 0 else -(-coefficient // divisor)
        rest[monomial] = coefficient - whole[monomial] * divisor
    fraction = _proper_fraction(polynomial(rest, dividend.constant % divisor), divisor)
    return polynomial(whole, dividend.constant // divisor) + fraction


def _proper_fraction(dividend: Dim, divisor: int) -> Dim:
    """Return `dividend//divisor`, where every coefficient is smaller than the divisor."""
    if isinstance(dividend, int):
        return 0
    monomial, coefficient = dividend.terms[0]
    if coefficient < 0:
        return -floor_div(divisor - 1 - dividend, divisor)
    common = math.gcd(divisor, common_factor(dividend.terms))
    if common > 1:
        return floor_div(floor_div(dividend, common), divisor // common)
    if len(dividend.terms) == 1 and len(monomial) == 1:
        atom = monomial[0]
        if atom.kind in (Kind.MIN, Kind.MAX):  # Min(a, b)//2 is Min(a//2, b//2).
            return rebuild(atom.kind, [(coefficient * arg + dividend.constant) // divisor for arg in atom.args])
        if atom.kind is Kind.FLOOR_DIV and coefficient == 1:  # (n//2 + 1)//3 is (n + 2)//6.
            inner_dividend, inner_divisor = atom.args
            if isinstance(inner_divisor, int):
                return floor_div(inner_dividend + dividend.constant * inner_divisor, inner_divisor * divisor)
    return Atom(Kind.FLOOR_DIV, (dividend, divisor)).dim


def ceil_div(dividend: Dim, divisor: Dim) -> Dim:
    """Divide and round up. The divisor must be positive."""
    return (dividend + divisor - 1) // divisor


def minimum(*dims: Dim) -> Dim:
    return _extreme(Kind.MIN, dims)


def maximum(*dims: Dim) -> Dim:
    return _extreme(Kind.MAX, dims)


@lru_cache(REMEMBERED)
def _extreme(kind: Kind, dims: tuple[Dim, ...]) -> Dim:
    """Build a Min or a Max in normal form."""
    # Of the operands that differ only by a constant, one always wins.
    pick = min if kind is Kind.MIN else max
    constants: dict[Terms, int] = {}
    for dim in dims:
        for arg in _operands(kind, dim):
            terms, constant = terms_and_constant(arg)
            constants[terms] = pick(constant, constants.get(terms, constant))
    args = sorted((polynomial(dict(terms), constant) for terms, constant in constants.items()), key=sort_key)
    first = args[0]
    if len(args) == 1 or isinstance(first, int):
        return first
    # Move the sign, the offset and the common factor out: Max(2 - 2*n, 0) is 2 - 2*Min(n, 1).
    if all(terms[0][1] < 0 for terms in constants if terms):
        return -_extreme(opposite(kind), tuple([-arg for arg in args]))
    shifted = [arg - first.constant for arg in args]
    common = math.gcd(*[common_factor(all_terms(arg)) for arg in shifted])
    return common * Atom(kind, tuple([arg // common for arg in shifted])).dim + first.constant


def opposite(kind: Kind) -> Kind:
    return Kind.MAX if kind is Kind.MIN else Kind.MIN


def _operands(kind: Kind, dim: Dim) -> list[Dim]:
    """Return the operands of `dim` if it is itself a Min or Max of this kind, scaled or shifted."""
    if isinstance(dim, Expr) and len(dim.terms) == 1:
        monomial, coefficient = dim.terms[0]
        if coefficient < 0:
            kind = opposite(kind)
        if len(monomial) == 1 and monomial[0].kind is kind:
            return [coefficient * arg + dim.constant for arg in monomial[0].args]
    return [dim]


def broadcast(*dims: Dim) -> Dim:
    """Return the size to which `dims` broadcast. Unlike a maximum, it is 0 for 0 and 1."""
    args: set[Dim] = set()
    for dim in dims:
        if isinstance(dim, int):
            if dim != 1:
                return dim
        elif dim.atom and dim.atom.kind is Kind.BROADCAST:
            args.update(dim.atom.args)
        else:
            args.add(dim)
    if len(args) < 2:
        return next(iter(args), 1)
    return Atom(Kind.BROADCAST, tuple(sorted(args, key=sort_key))).dim


def indicator(dim: Dim) -> Dim:
    """Return a formula that is 1 where `dim >= 0`, and 0 elsewhere."""
    return minimum(maximum(dim + 1, 0), 1)


def rebuild(kind: Kind, args: list[Dim]) -> Dim:
    """Apply the operation of an atom to other operands."""
    if kind is Kind.FLOOR_DIV:
        return floor_div(*args)
    if kind is Kind.BROADCAST:
        return broadcast(*args)
    return _extreme(kind, tuple(args))


def map_atoms(dim: Dim, change: Callable[[Atom], Dim]) -> Dim:
    """Replace each outermost atom of `dim` by what `change` gives for it."""
    if isinstance(dim, int):
        return dim
    changed = {atom: change(atom) for atom in dim.atoms}
    if all(isinstance(new, Expr) and new.atom is atom for atom, new in changed.items()):
        return dim
    terms = [coefficient * product(map(changed.__getitem__, monomial)) for monomial, coefficient in dim.terms]
    return total(terms) + dim.constant


def substitute(dim: Dim, values: Mapping[str, Dim]) -> Dim:
    """Replace names in `dim`. The result is an `int` once all are, and a zero divisor raises ZeroDivisionError."""

    def change(atom: Atom) -> Dim:
        if atom.args:
            return rebuild(atom.kind, [map_atoms(arg, change) for arg in atom.args])
        return values.get(atom.name, atom.dim)

    return map_atoms(dim, change)


def all_atoms(dim: Dim) -> list[Atom]:
    """Return the atoms of `dim` at any depth, each before those inside it."""
    found = []
    if isinstance(dim, Expr):
        for atom in dim.atoms:
            found.append(atom)
            for arg in atom.args:
                found += all_atoms(arg)
    return found


def _atom_key(atom: Atom) -> tuple[Any, ...]:
    return atom.key


def _monomial_key(monomial: Monomial) -> tuple[Any, ...]:
    """Put the highest degree first, since polynomial division needs an order that multiplication preserves."""
    return (-len(monomial), *[atom.key for atom in monomial])

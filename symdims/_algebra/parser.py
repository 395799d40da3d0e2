"""Read formulas and conditions. The text is data: it is tokenized, never evaluated."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Collection
from operator import add, floordiv, mod, mul, sub

from symdims._algebra.condition import Condition, at_least, condition_symbols, equals
from symdims._algebra.expr import MAX_SIZE, Dim, maximum, minimum, size, symbol
from symdims._algebra.printer import PLAIN_NAME

_MAX_DEPTH = 50
_MAX_EXPONENT = 8
_ARITHMETIC: dict[str, Callable[[Dim, Dim], Dim]] = {"+": add, "-": sub, "*": mul, "//": floordiv, "%": mod}
_COMPARISONS: dict[str, Callable[[Dim, Dim], Condition]] = {
    "==": lambda a, b: (equals(a, b),),
    "!=": lambda a, b: (at_least(a, b + 1), at_least(b, a + 1)),
    ">=": lambda a, b: (at_least(a, b),),
    "<=": lambda a, b: (at_least(b, a),),
    ">": lambda a, b: (at_least(a, b + 1),),
    "<": lambda a, b: (at_least(b, a + 1),),
}


class ParseError(ValueError):
    """The text is no formula. The message completes a sentence about it."""


def parse(text: str, names: Collection[str] = ()) -> Dim:
    """Read the formula in `text`. Each of `names` is read as one name, however oddly it is spelled."""
    parser = _FormulaParser(text, names)
    dim = parser.sum()
    parser.expect("")
    return dim


def parse_conditions(text: str, names: Collection[str] = ()) -> list[Condition]:
    """Read comparisons, which may be chained or joined by `or`, as conditions that must all hold."""
    parser = _FormulaParser(text, names)
    conditions = parser.chain()
    while parser.take("or"):
        other = parser.chain()
        if len(conditions) * len(other) > MAX_SIZE:
            raise ParseError("it is too long")
        conditions = [a + b for a, b in itertools.product(conditions, other)]
    parser.expect("")
    return conditions


def names_in_conditions(text: str, names: Collection[str]) -> set[str] | None:
    """Return the names that the comparisons in `text` use, or None if it cannot be read."""
    try:
        conditions = parse_conditions(text, names)
    except (ParseError, ZeroDivisionError):
        return None
    return {atom.name for condition in conditions for atom in condition_symbols(condition)}


def names_only(text: str, names: Collection[str]) -> bool:
    """Return whether `text` holds comparisons of these names alone."""
    used = names_in_conditions(text, names)
    return used is not None and used.issubset(names)


class _FormulaParser:
    """Parses by recursive descent, with one method for each level of precedence."""

    def __init__(self, text: str, names: Collection[str]) -> None:
        # A name such as "onnx::Gather_0" is one token. The longest goes first, since one may begin with another.
        odd = [name for name in names if name in text and not PLAIN_NAME.fullmatch(name)]
        odd.sort(key=len, reverse=True)
        choices = [rf"{re.escape(name)}(?![\w.])" for name in odd]
        pattern = "|".join([*choices, PLAIN_NAME.pattern, r"[0-9]+|//|\*\*|[=!<>]=|\S"])
        self._tokens = ["", *reversed(re.findall(pattern, text))]  # It is a stack, and "" is the end.
        self._odd = odd
        self._depth = 0

    def take(self, *wanted: str) -> str | None:
        """Consume and return the next token if it is one of these."""
        if self._tokens[-1] in wanted:
            return self._tokens.pop()
        return None

    def expect(self, wanted: str) -> None:
        if self.take(wanted) is None:
            raise self._unexpected(repr(wanted) if wanted else "the end")

    def chain(self) -> list[Condition]:
        """Read `a <= b < c` as a condition for each comparison."""
        conditions = []
        left = self.sum()
        while operator := self.take(*_COMPARISONS):
            right = self.sum()
            conditions.append(_COMPARISONS[operator](left, right))
            left = right
        if not conditions:
            raise self._unexpected("one of " + " ".join(_COMPARISONS))
        return conditions

    def sum(self) -> Dim:
        dim = self._product()
        while operator := self.take("+", "-"):
            dim = _checked(_ARITHMETIC[operator](dim, self._product()))
        return dim

    def _product(self) -> Dim:
        dim = self._signed()
        while operator := self.take("*", "//", "%"):
            right = self._signed()
            if operator != "*" and right == 0:
                raise ParseError("it divides by zero")
            dim = _checked(_ARITHMETIC[operator](dim, right))
        return dim

    def _signed(self) -> Dim:
        self._depth += 1
        if self._depth > _MAX_DEPTH:
            raise ParseError("it is nested too deeply")
        dim = -self._signed() if self.take("-") else self._power()
        self._depth -= 1
        return dim

    def _power(self) -> Dim:
        base = self._unit()
        if not self.take("**"):
            return base
        exponent = self._signed()
        if not isinstance(exponent, int) or not 0 <= exponent <= _MAX_EXPONENT:
            raise ParseError(f"an exponent must be a number from 0 to {_MAX_EXPONENT}")
        dim: Dim = 1
        for _ in range(exponent):
            dim = _checked(dim * base)
        return dim

    def _unit(self) -> Dim:
        """Read a name, a number, a call, or a formula in parentheses."""
        token = self._tokens[-1]
        if token in self._odd:
            return symbol(self._tokens.pop())
        if self.take("("):
            dim = self.sum()
            self.expect(")")
            return dim
        if token.isascii() and token.isdigit():
            if len(token) > 19:
                raise ParseError("it is too long")
            return _checked(int(self._tokens.pop()))
        if not PLAIN_NAME.fullmatch(token):
            raise self._unexpected("a name or a number")
        self._tokens.pop()
        if self.take("("):
            return _checked(self._call(token))
        return symbol(token)

    def _call(self, function: str) -> Dim:
        args = [self.sum()]
        while self.take(","):
            args.append(self.sum())
        self.expect(")")
        match function.lower(), args:
            case "min", _:
                return minimum(*args)
            case "max", _:
                return maximum(*args)
            case "mod" | "pythonmod", [a, b] if b != 0:
                return a % b
            case "floordiv", [a, b] if b != 0:
                return a // b
        raise ParseError(f"{function!r} with these arguments is not a known function")

    def _unexpected(self, wanted: str) -> ParseError:
        found = self._tokens[-1]
        return ParseError(f"expected {wanted}, found {repr(found[:40]) if found else 'the end'}")


def _checked(dim: Dim) -> Dim:
    if size(dim) > MAX_SIZE:
        raise ParseError("it is too long")
    return dim

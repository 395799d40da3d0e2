"""Evaluate a dim as any of the tools spells it, without symdims' own parser."""

from __future__ import annotations

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping
from fractions import Fraction
from functools import cache
from typing import Any

_BINARY: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
}
_CALLS: dict[str, Callable[..., Any]] = {
    "floor": math.floor,
    "floortoint": math.floor,
    "ceil": math.ceil,
    "ceiling": math.ceil,
    "ceiltoint": math.ceil,
    "trunctoint": math.trunc,
    "max": max,
    "min": min,
    "abs": abs,
    "sign": lambda x: (x > 0) - (x < 0),
    "mod": operator.mod,
    "pythonmod": operator.mod,
    "floordiv": operator.floordiv,
    "inttruediv": operator.truediv,
}


@cache
def _parse(text: str) -> ast.expr:
    return ast.parse(text.strip(), mode="eval").body


def _value(node: ast.expr, sizes: Mapping[str, int]) -> Fraction:
    match node:
        case ast.Constant(value=int() | float() as number):
            return Fraction(number)
        case ast.Name(id=name):
            return Fraction(sizes[name])
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -_value(operand, sizes)
        case ast.BinOp(left=left, op=op, right=right):
            a, b = _value(left, sizes), _value(right, sizes)
            if isinstance(op, ast.Pow) and abs(b) > 64:
                raise KeyError("exponent")
            return Fraction(_BINARY[type(op)](a, b))
        case ast.Call(func=ast.Name(id=name), args=args):
            return Fraction(_CALLS[name.lower()](*(_value(arg, sizes) for arg in args)))
    raise KeyError(type(node).__name__)


def evaluate(text: str, sizes: Mapping[str, int]) -> Fraction | None:
    """Return the value of a dim expression, or None where `sizes` does not determine it."""
    if text in sizes:
        return Fraction(sizes[text])
    odd = sorted((n for n in sizes if not n.isidentifier() and n in text), key=len, reverse=True)
    if odd:
        sizes = dict(sizes)
        for index, name in enumerate(odd):
            text = re.sub(rf"(?<![\w.]){re.escape(name)}(?![\w.])", f"_odd{index}", text)
            sizes[f"_odd{index}"] = sizes[name]
    try:
        return _value(_parse(text), sizes)
    except (KeyError, SyntaxError, TypeError, ZeroDivisionError, RecursionError):
        return None

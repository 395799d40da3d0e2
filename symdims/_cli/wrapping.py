"""Break lines between the items of a list, and inside a shape or a formula only as a last resort."""

from __future__ import annotations

import re
from collections.abc import Iterator

from rich.cells import cell_len

# The best first: after a clause; then after an item, or before an alternative or a shape.
_GOOD_BREAKS = [re.compile(pattern) for pattern in ("(?<=;) ", r"(?<=[,:]) | (?=or \S+ [-+%=<>!]|-> |= \(|is \[)")]
# Beside an operator, unless a term of a cost such as "+ 6.8M * seq" follows; or before a count or a unit.
_BAD_BREAK = re.compile(r"(?<=[-+*%=<>]) | (?!\+ \S+( \w?B)? \* )(?=[-+*%=<>]|x\d|[kMGT]?B\b)")
# A flag with its value, or several in a row, must stay on one line to be pasted.
_VALUE = r"""(?!--)(?:'[^']*'|"[^"]*"|[^\s'"])+"""
_FLAG = rf"--[a-z][a-z-]*(?: {_VALUE})?"
_FLAGS = re.compile(rf"(?<!\S){_FLAG}(?: {_FLAG})*")


def wrapped(text: str, width: int, hang: int = 0) -> Iterator[str]:
    """Later lines are indented by `hang` more than the first. A long word stays whole, so that it can be copied."""
    margin = " " * (len(text) - len(text.lstrip(" ")) + hang)
    depth = 0
    while cell_len(text) > width:
        breaks = list(_breaks(text, depth, width))
        if not breaks:
            break
        _, position, depth = max(breaks)
        yield text[:position]
        text = margin + text[position:].lstrip(" ")
    yield text


def _breaks(text: str, depth: int, width: int) -> Iterator[tuple[tuple[int, ...], int, int]]:
    """Yield each space at which the line may end: its merit, its position, and how many brackets are open there."""
    flags = [range(*match.span()) for match in _FLAGS.finditer(text)]
    found = False
    for position, character in enumerate(text):
        if character in "([":
            depth += 1
        elif character in ")]":
            depth = max(depth - 1, 0)
        ends_a_word = character == " " and position > 0 and text[position - 1] != " "
        if not ends_a_word or any(position in span for span in flags):
            continue
        if found and cell_len(text[:position]) > width:
            return
        found = True
        is_tolerable = not _BAD_BREAK.match(text, position)
        leaves_no_stub = 3 * position > width
        yield (is_tolerable, leaves_no_stub, -depth, -_rank(text, position)), position, depth


def _rank(text: str, position: int) -> int:
    for rank, pattern in enumerate(_GOOD_BREAKS):
        if pattern.match(text, position):
            return rank
    return len(_GOOD_BREAKS)

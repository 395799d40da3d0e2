"""Break lines between the items of a list, and inside a shape or a formula only as a last resort."""

from __future__ import annotations

import re
from collections.abc import Iterator

from rich.cells import cell_len

# The best first: after a clause; then after an item, or before an alternative or a shape.
_GOOD_BREAKS = [re.compile(pattern) for pattern in ("(?<=;) ", r"(?<=[,:]) | (?=or \S+ [-+%=<>!]|-> |= \(|is \[)")]
_BAD_BREAK = re.compile(r"(?<=[-+%=<>]) | (?=[-+%=<>]|x\d)")  # Beside an operator, or before a count.


def wrapped(text: str, width: int, hang: int = 0) -> Iterator[str]:
    """Later lines are indented by `hang` more than the first. A long word stays whole, so that it can be copied."""
    margin = " " * (len(text) - len(text.lstrip(" ")) + hang)
    depth = 0
    while cell_len(text) > width and (breaks := list(_breaks(text, depth, width))):
        _, position, depth = max(breaks)
        yield text[:position]
        text = margin + text[position:].lstrip(" ")
    yield text


def _breaks(text: str, depth: int, width: int) -> Iterator[tuple[tuple[int, ...], int, int]]:
    """Each space at which the line may end: its merit, its position, and how many brackets are open there."""
    found = False
    for position, character in enumerate(text):
        depth = max(depth + (character in "([") - (character in ")]"), 0)
        if character == " " and position and text[position - 1] != " ":
            if found and cell_len(text[:position]) > width:
                return
            found = True
            rank = next((i for i, good in enumerate(_GOOD_BREAKS) if good.match(text, position)), len(_GOOD_BREAKS))
            leaves_no_stub = 3 * position > width
            yield (not _BAD_BREAK.match(text, position), leaves_no_stub, -depth, -rank), position, depth

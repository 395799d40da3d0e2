"""Read the values of flags as people type them."""

from __future__ import annotations

import os
import re
from argparse import ArgumentTypeError
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import TypeVar

from symdims._algebra.printer import PLAIN_NAME
from symdims._transforms.dynamic import EVERY_INPUT

_Item = TypeVar("_Item")

_BYTE_SIZE = re.compile(r"(\d{1,19}(?:\.\d{0,19})?|\.\d{1,19})\s*(?:([kmgt])(i)?)?b?", re.IGNORECASE | re.ASCII)
_AXIS = re.compile(r"(.+):(-?[0-9]{1,9})=(.+)", re.DOTALL)


def split_list(text: str) -> list[str]:
    """Split a text at the commas that are outside brackets. Empty items are dropped."""
    items = [""]
    depth = 0
    for character in text:
        if character in "([":
            depth += 1
        elif character in ")]":
            depth -= 1
        if character == "," and depth == 0:
            items.append("")
        else:
            items[-1] += character
    if len(items) == 1:
        return items
    return [item.strip() for item in items if item.strip()] or [text]


def list_of(parse: Callable[[str], _Item]) -> Callable[[str], list[_Item]]:
    """Return a parser for a comma list of what `parse` reads."""

    def parse_list(text: str) -> list[_Item]:
        first, *others = split_list(text)
        try:
            items = [parse(first)]
        except ArgumentTypeError:
            if not others or "=" in first:
                raise
            return [parse(text)]  # The comma is part of a name, as in "a,b=1".
        return items + [parse(item) for item in others]

    return parse_list


def byte_size(text: str) -> int:
    """Read `4096`, `500m`, `1.5MB` or `4 GiB`, in any case. A unit is a power of 1000, or with an `i` of 1024."""
    match = _BYTE_SIZE.fullmatch(text.strip())
    if match is None or ("." in match[1] and not match[2]):
        raise ArgumentTypeError(f"expected a size such as 4096, 500kB or 4GiB, not {text!r}")
    number, prefix, is_binary = match.groups()
    if prefix is None:
        return int(number)
    base = 1024 if is_binary else 1000
    power = "kmgt".index(prefix.lower()) + 1
    return int(Fraction(number) * base**power)


def dim(text: str) -> tuple[str, int | str]:
    """Read `batch=1` or `seq=tokens`."""
    name, given = _name_and_value(text)
    if name and _is_size(given):
        return name, int(given)
    if name and PLAIN_NAME.fullmatch(given):
        return name, given
    raise ArgumentTypeError(f"expected NAME=SIZE, such as batch=1, or NAME=NEW_NAME, not {text!r}")


def dim_range(text: str) -> tuple[str, tuple[int, ...]]:
    """Read `batch=1:8:32`. One number stands for all three."""
    name, given = _name_and_value(text)
    parts = [part.strip() for part in given.split(":")]
    if len(parts) == 1:
        parts *= 3
    if not name or len(parts) != 3 or not all(_is_size(part) for part in parts):
        raise ArgumentTypeError(f"expected NAME=LEAST:USUAL:MOST, such as batch=1:8:32, not {text!r}")
    sizes = [int(part) for part in parts]
    if sizes != sorted(sizes):
        raise ArgumentTypeError(f"expected least <= usual <= most, not {text!r}")
    return name, tuple(sizes)


def axis(text: str) -> tuple[str, int, str]:
    """Read `input_ids:1=seq`, or a name alone for axis 0 of every input."""
    if PLAIN_NAME.fullmatch(text):
        return EVERY_INPUT, 0, text
    match = _AXIS.fullmatch(text)
    if match is None:
        raise ArgumentTypeError(f"expected NAME, such as batch, or INPUT:AXIS=NAME, not {text!r}")
    return match[1], int(match[2]), match[3]


def path(text: str) -> Path:
    """Read a path. A shell leaves `~` alone in quotes and after `--flag=`."""
    if not text:  # An unset shell variable must not mean the current folder.
        raise ArgumentTypeError("a path cannot be empty")
    return Path(os.path.expanduser(text))


def file_path(text: str) -> Path:
    if ends_in_slash(text):
        raise ArgumentTypeError(f"expected a file, not the folder {text!r}")
    return path(text)


def ends_in_slash(text: str) -> bool:
    return text.endswith(("/", os.sep))


def _name_and_value(text: str) -> tuple[str, str]:
    name, _, value = text.rpartition("=")
    return name.strip(), value.strip()


def _is_size(text: str) -> bool:
    return text.isascii() and text.isdigit() and len(text) < 19

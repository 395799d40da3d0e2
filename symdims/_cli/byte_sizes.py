"""Read a number of bytes as people type it."""

from __future__ import annotations

import argparse
import re
from fractions import Fraction

_SIZE = re.compile(r"(\d{1,19}(?:\.\d{0,19})?|\.\d{1,19})\s*(?:([kmgt])(i)?)?b?", re.IGNORECASE | re.ASCII)


def byte_size(text: str) -> int:
    """`4096`, `500m`, `1.5MB` or `4 GiB`, in any case. A unit is a power of 1000, or with an `i` of 1024."""
    match = _SIZE.fullmatch(text.strip())
    if match is None or ("." in match[1] and not match[2]):
        raise argparse.ArgumentTypeError(f"expected a size such as 4096, 500kB or 4GiB, not {text!r}")
    power = "kmgt".index(match[2].lower()) + 1 if match[2] else 0
    return int(Fraction(match[1]) * (1024 if match[3] else 1000) ** power)

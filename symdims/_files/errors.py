"""Turn what goes wrong with a file into one line that names the file."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from symdims._errors import SymdimsError


@contextlib.contextmanager
def reporting(action: str, path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SymdimsError) as error:
        cause = getattr(error, "strerror", None) or error
        raise SymdimsError(" ".join(f"cannot {action} {path}: {cause}".splitlines())) from error

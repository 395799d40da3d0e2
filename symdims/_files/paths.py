"""Compare paths, and check that one can take the output."""

import contextlib
import os
import re
import stat
import tempfile
from collections.abc import Iterable
from pathlib import Path

from symdims._errors import SymdimsError
from symdims._files.errors import reporting

_DESCRIPTOR_FOLDER = re.compile("/dev/fd|/proc/.+/fd")
_MAX_LINKS = 40


def real(path: Path) -> Path:
    """Follow all links. Unlike `resolve`, this does not raise on a loop of them."""
    return Path(os.path.realpath(path))


def is_same(first: Path, second: Path) -> bool:
    """True if both paths name one file, through links or on a file system that ignores case.

    If neither exists yet, names that differ only in case count as the same, because they may turn out to be.
    """
    exist = os.path.exists(first), os.path.exists(second)
    if any(exist):
        return all(exist) and os.path.samefile(first, second)
    first, second = real(first), real(second)
    if first == first.parent:  # It is a drive that does not exist.
        return first == second
    return first.name.casefold() == second.name.casefold() and is_same(first.parent, second.parent)


def is_among(path: Path, others: Iterable[Path]) -> bool:
    """True if `path` names the same file as one of `others`."""
    return any(is_same(path, each) for each in others)


def is_inside(path: Path, folder: Path) -> bool:
    """True if `path` is `folder` or lies below it, once links are followed."""
    path = real(path)
    return is_among(folder, (path, *path.parents))


def check_target(path: str | os.PathLike[str]) -> None:
    """Raise SymdimsError if a model cannot be saved at `path`. Missing folders are fine: saving makes them."""
    path = Path(path)
    with reporting("write", path):
        folder = nearest_existing_parent(path)
        if not folder.is_dir():
            raise SymdimsError(f"{folder} is not a directory")
        if path.is_dir() or path.name == "..":
            raise SymdimsError("it is a directory")
        if path.suffix.lower() == ".ort":
            raise SymdimsError("ONNX Runtime would take it for its own .ort format; use .onnx")
        if _names_a_descriptor(path):
            raise SymdimsError("it is a stream, not a regular file")
        with contextlib.suppress(FileNotFoundError):
            mode = path.lstat().st_mode
            if not stat.S_ISREG(mode) and (not stat.S_ISLNK(mode) or (path.exists() and not path.is_file())):
                raise SymdimsError("it is not a regular file")
            if stat.S_ISREG(mode) and not os.access(path, os.W_OK):
                raise SymdimsError("the file is read-only")
        tempfile.TemporaryFile(dir=folder).close()


def _names_a_descriptor(path: Path) -> bool:
    """When output is redirected, /dev/stdout looks like any link to a file, and root could replace it."""
    for _ in range(_MAX_LINKS):
        if _DESCRIPTOR_FOLDER.fullmatch(os.path.realpath(path.parent)):
            return True
        if not os.path.islink(path):
            break
        path = path.parent / path.readlink()
    return False


def nearest_existing_parent(path: Path) -> Path:
    return next((parent for parent in path.parents if os.path.lexists(parent)), path.parent)

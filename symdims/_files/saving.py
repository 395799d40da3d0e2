"""Save a model: decide which files may be replaced and what the data file is called."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import onnx_ir as ir

from symdims._errors import SymdimsError
from symdims._files.errors import reporting
from symdims._files.loading import data_paths, data_used_by
from symdims._files.paths import check_target, is_same
from symdims._files.staging import staged
from symdims._files.writing import Writer


def save(model: ir.Model, path: str | os.PathLike[str], *, source: Path | None) -> None:
    """Write the model atomically. The data files of `source`, the path that it was loaded from, are never changed."""
    path = Path(path)
    check_target(path)
    with reporting("write", path):
        writer = Writer(model)
        source_data = data_paths(source) if source else set()  # The model may no longer use all of these.
        protected = _identities(source_data | writer.data_paths)
        if _identities([path]) & protected:
            raise SymdimsError("it holds the input's external data")
        protected |= _identities([source] if source else [])
        obsolete = {file for file in _earlier_data(path) if not _identities([file]) & protected}
        with staged(path, obsolete) as draft:
            writer.write(
                draft,
                _data_name(path, obsolete),
                external=bool(source_data),
                reuse_data_in=path.parent.resolve() if source and is_same(path, source) else None,
            )


def save_text(text: str, path: Path) -> None:
    """Write a text file atomically."""
    with reporting("write", path), staged(path, set()) as draft:
        draft.write_text(text, encoding="utf-8")


def is_data_name(file: Path, model: Path) -> bool:
    """Whether `save` may choose `file` for the external data of a model at `model`."""
    is_named_after = re.fullmatch(re.escape(model.name) + r"(\.\d+)?\.data", file.name, re.IGNORECASE)
    return bool(is_named_after) and is_same(file.parent, model.parent)


def _identities(paths: Iterable[Path]) -> set[tuple[int, int]]:
    """Identify files in a way that sees through links and case-insensitive names."""
    statuses = [path.stat() for path in paths if os.path.exists(path)]
    return {(status.st_dev, status.st_ino) for status in statuses}


def _earlier_data(path: Path) -> set[Path]:
    """Return the data files that may go with the model now at `path`: those named after it that it alone uses."""
    if not path.is_file():
        return set()
    siblings = [file for file in path.parent.iterdir() if not is_same(file, path)]
    named_after = {file for file in siblings if is_data_name(file, path) and file.is_file()}
    if not named_after:
        return set()
    shared = _identities(data_used_by(siblings))
    return {file for file in named_after & data_paths(path) if not _identities([file]) & shared}


def data_names(model: Path) -> Iterator[Path]:
    """Yield the names for a new data file of a model, best first."""
    yield model.with_name(f"{model.name}.data")
    for number in itertools.count(1):
        yield model.with_name(f"{model.name}.{number}.data")


def _data_name(path: Path, obsolete: set[Path]) -> str:
    return next(file.name for file in data_names(path) if file in obsolete or not os.path.lexists(file))

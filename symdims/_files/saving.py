"""Save a model: decide which files may be replaced and what the data file is called."""

import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import onnx_ir as ir

from symdims._errors import SymdimsError
from symdims._files.errors import reporting
from symdims._files.formats import is_model
from symdims._files.loading import data_paths, data_used_by, load, total_size
from symdims._files.paths import check_target, is_among, is_same
from symdims._files.staging import staged
from symdims._files.writing import Writer


class FileBytes(NamedTuple):
    """These are the sizes of the source and of what was written, each with its data files."""

    before: int
    after: int


def save(
    model: ir.Model, path: str | os.PathLike[str], *, source: Path | None, once: ir.Model | None = None
) -> FileBytes:
    """Write the model atomically, and together with it the `once` model of a step model.

    The data files of `source`, the path that it was loaded from, are never changed.
    """
    path = Path(path)
    models = {path: model} if once is None else {path: model, once_path(path): once}
    for target in models:
        check_target(target)
    with reporting("write", path):
        writers = {target: Writer(each) for target, each in models.items()}
        source_data = data_paths(source) if source else set()  # The model may no longer use all of these.
        protected = source_data.union(*(writer.data_paths for writer in writers.values()))
        if any(is_among(target, protected) for target in models):
            raise SymdimsError("it holds the input's external data")
        source_files = [source, *source_data] if source else []
        bytes_before = total_size(source_files)
        protected.update(source_files)
        obsolete = {file for target in models for file in _earlier_data(target) if not is_among(file, protected)}
        if once is not None and os.path.lexists(once_path(path)):
            _check_replaceable(once_path(path), protected)
            obsolete.add(once_path(path))
        with staged(path, obsolete) as draft:
            for target, writer in writers.items():
                writer.write(
                    draft.with_name(target.name),
                    _data_name(target, obsolete),
                    external=bool(source_data),
                    reuse_data_in=path.parent.resolve() if source and is_same(path, source) else None,
                )
    written = list(writers)
    for target, writer in writers.items():
        if source_data or writer.needs_data_file:  # To search any other file would take long, and find nothing.
            written += data_paths(target)
    return FileBytes(bytes_before, total_size(written))


def once_path(step: Path) -> Path:
    """Return where the once model of a step model lies: "step.onnx" has "step.once.onnx"."""
    return step.with_name(f"{step.stem}.once{step.suffix}")


def _check_replaceable(path: Path, protected: set[Path]) -> None:
    """The user has not named this file, so it is only replaced if it is the once model of an earlier run."""
    is_earlier = is_model(path) and all((value.name or "").startswith("once.") for value in load(path).graph.outputs)
    if not is_earlier or is_among(path, protected):
        raise SymdimsError(f"its once model would replace {path}; choose another OUTPUT")


def save_text(text: str, path: Path) -> None:
    """Write a text file atomically."""
    with reporting("write", path), staged(path, set()) as draft:
        draft.write_text(text, encoding="utf-8")


def is_data_name(file: Path, model: Path) -> bool:
    """Return whether `save` may choose `file` for the external data of a model at `model`."""
    is_named_after = re.fullmatch(re.escape(model.name) + r"(\.\d+)?\.data", file.name, re.IGNORECASE)
    return bool(is_named_after) and is_same(file.parent, model.parent)


def _earlier_data(path: Path) -> set[Path]:
    """Return the data files that may go with the model now at `path`: those named after it that it alone uses."""
    if not path.is_file():
        return set()
    siblings = [file for file in path.parent.iterdir() if not is_same(file, path)]
    named_after = {file for file in siblings if is_data_name(file, path) and file.is_file()}
    if not named_after:
        return set()
    shared = data_used_by(siblings)
    return {file for file in named_after & data_paths(path) if not is_among(file, shared)}


def data_names(model: Path) -> Iterator[Path]:
    """Yield the names for a new data file of a model, best first."""
    yield model.with_name(f"{model.name}.data")
    for number in itertools.count(1):
        yield model.with_name(f"{model.name}.{number}.data")


def _data_name(path: Path, obsolete: set[Path]) -> str:
    return next(file.name for file in data_names(path) if file in obsolete or not os.path.lexists(file))

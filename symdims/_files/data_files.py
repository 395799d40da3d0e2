"""Locate a model's external data, and check that it is whole and belongs to the model."""

import os
from pathlib import Path
from typing import NamedTuple

import onnx

from symdims._errors import SymdimsError
from symdims._files.formats import read_proto
from symdims._files.paths import is_same, real
from symdims._files.signatures import LFS_POINTER, identify
from symdims._files.stored_tensors import byte_size, check_size, stored_tensors


class _DataFile(NamedTuple):
    folder: Path
    location: str  # Relative to the folder, and free of symlinks.
    size: int


class DataFiles:
    """The external data of the model at one path."""

    def __init__(self, model_path: Path) -> None:
        # As in ONNX Runtime, data may also lie beside the file that a symlinked model points to: a hub cache's blobs.
        self._folders = real(model_path.parent), real(model_path).parent
        self._files: dict[str, _DataFile] = {}
        self.folder_of: dict[str, Path] = {}  # By the location that `resolve` left in a tensor.

    def resolve(self, tensor: onnx.TensorProto) -> None:
        """Check an external tensor and point it at the real file, as onnx_ir does not follow links out of a folder."""
        entries = _entries(tensor)
        location = entries.get("location", "")
        try:
            offset, length = int(entries.get("offset", 0)), int(entries.get("length", 0))
        except ValueError:
            offset = length = -1
        if offset < 0 or length < 0 or not _is_path(location):
            raise SymdimsError(f"tensor {tensor.name!r} has invalid external data entries: {entries}")
        if location not in self._files:
            self._files[location] = self._find(location)
        file, needed = self._files[location], byte_size(tensor)
        check_size(tensor, length or needed, needed, "bytes")
        if offset + needed > file.size:
            raise SymdimsError(
                f"data file {location!r} is truncated: it has {file.size} bytes, "
                f"but tensor {tensor.name!r} ends at {offset + needed}"
            )
        if self.folder_of.setdefault(file.location, file.folder) != file.folder:
            raise SymdimsError(f"two different data files are named {file.location!r}")
        del tensor.external_data[:]
        for key, value in ("location", file.location), ("offset", offset), ("length", needed):
            tensor.external_data.add(key=key, value=str(value))

    def admits(self, path: Path) -> bool:
        """True if the model may keep data in this file."""
        return self._folder_with(real(path)) is not None

    def _folder_with(self, real_path: Path) -> Path | None:
        """Return the admitted folder that holds a file, spelled as in the file's path."""
        for folder in self._folders:
            for parent in real_path.parents:
                if is_same(parent, folder):
                    return parent
        return None

    def _find(self, location: str) -> _DataFile:
        path = real(self._folders[0] / location)
        folder = self._folder_with(path)
        spelled = Path(os.path.normpath(location))
        if folder is None or spelled.anchor or ".." in spelled.parts:
            raise SymdimsError(f"data file {location!r} must be a relative path that stays inside the model's folder")
        try:
            if not path.is_file():
                raise SymdimsError(f"data file {location!r} is missing")
            status, kind = path.stat(), identify(path)
        except OSError as error:
            raise SymdimsError(f"data file {location!r}: {error.strerror}") from error
        if kind == LFS_POINTER:
            raise SymdimsError(f"data file {location!r} is {kind}")
        if status.st_nlink > 1:
            raise SymdimsError(f"data file {location!r} has several hard links, which onnx refuses; use a copy of it")
        return _DataFile(folder, path.relative_to(folder).as_posix(), status.st_size)


def data_paths(model_path: Path) -> set[Path]:
    """Return the data files that a model file refers to: none if it is missing or is not a model."""
    try:
        proto = read_proto(model_path)
    except (OSError, SymdimsError):
        return set()
    external = (tensor for tensor in stored_tensors(proto) if tensor.data_location == tensor.EXTERNAL)
    locations = {_entries(tensor).get("location") for tensor in external}
    return {model_path.parent / location for location in locations if location and _is_path(location)}


def stored_bytes(model_path: Path) -> int | None:
    """Return the size of a model file with its data files. None for a pipe, which cannot be read again."""
    if not model_path.is_file():
        return None
    return sum(path.stat().st_size for path in (model_path, *data_paths(model_path)) if path.is_file())


def _entries(tensor: onnx.TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def _is_path(location: object) -> bool:
    return isinstance(location, str) and location != "" and "\0" not in location  # Invalid UTF-8 arrives as bytes.

"""Load a model file, and check that its tensors and its external data are whole and belong to it."""

import contextlib
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import onnx
import onnx_ir as ir

from symdims._errors import SymdimsError
from symdims._files.collector import pausing_collector
from symdims._files.errors import reporting
from symdims._files.formats import (
    IR_VERSION_TAG,
    LFS_POINTER,
    has_model_suffix,
    hide_maps,
    identify,
    mapped,
    read_proto,
)
from symdims._files.paths import is_same, real
from symdims._files.sparse import densify
from symdims._graph.protos import bodies_with_attributes
from symdims._graph.tensor_slots import tensor_slots
from symdims._graph.validation import from_proto

_MAX_GRAPH_BYTES = 10**8  # A larger model file is taken to hold its own weights.
_MAX_QUICK_BYTES = 10**6  # A smaller one is parsed in no time.
_TENSOR, _TENSORS = onnx.AttributeProto.TENSOR, onnx.AttributeProto.TENSORS
_DATA_TYPES = {int(dtype): dtype for dtype in ir.DataType if dtype != ir.DataType.UNDEFINED}


@pausing_collector
def load(path: str | os.PathLike[str]) -> ir.Model:
    """Read a binary or text model. External data is checked but stays on disk; the graph's structure is not checked."""
    path = Path(path)
    with reporting("read", path):
        proto = read_proto(path)
        data = DataFiles(path)
        for tensor in stored_tensors(proto):
            if tensor.data_location == tensor.EXTERNAL:
                data.resolve(tensor)
            else:
                check_contents(tensor)
        densify(proto)
        hide_maps(proto.graph)
        model = from_proto(proto)
    if data.folder_of:
        for slot in tensor_slots(model):
            if isinstance(slot.tensor, ir.ExternalTensor):
                slot.tensor.base_dir = data.folder_of[os.fspath(slot.tensor.location)]
    return model


class _DataFile(NamedTuple):
    folder: Path
    location: str  # Relative to the folder, and free of symlinks.
    size: int


class DataFiles:
    """This class finds and checks the external data of the model at one path."""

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
        if not _mentions_location(model_path):
            return set()
        proto = read_proto(model_path)
    except (OSError, SymdimsError):
        return set()
    external = (tensor for tensor in stored_tensors(proto) if tensor.data_location == tensor.EXTERNAL)
    locations = {_entries(tensor).get("location") for tensor in external}
    return {model_path.parent / location for location in locations if location and _is_path(location)}


def _mentions_location(path: Path) -> bool:
    """Search a file for the key that every external tensor has, which is far quicker than parsing its weights."""
    if not path.is_file() or path.stat().st_size <= _MAX_QUICK_BYTES:
        return True
    with mapped(path) as content:
        return content.find(b"location") >= 0


def data_used_by(files: Iterable[Path]) -> list[Path]:
    """Return the data files of those `files` that are models, under whatever name, such as model.onnx.bak."""
    used: list[Path] = []
    for path in files:
        with contextlib.suppress(OSError):
            if not path.is_file() or path.stat().st_size > _MAX_GRAPH_BYTES:
                continue
            with path.open("rb") as file:
                may_be_binary_model = file.read(1) == IR_VERSION_TAG
            if may_be_binary_model or has_model_suffix(path):
                used += data_paths(path)
    return used


def stored_bytes(model_path: Path) -> int:
    """Return the size of a model file with its data files."""
    return total_size([model_path, *data_paths(model_path)])


def total_size(files: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in files if path.is_file())


def _entries(tensor: onnx.TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def _is_path(location: object) -> bool:
    return isinstance(location, str) and location != "" and "\0" not in location  # Invalid UTF-8 arrives as bytes.


def stored_tensors(proto: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Yield the initializers and tensor attributes of all graphs and functions."""
    for body, attributes in bodies_with_attributes(proto.graph, *proto.functions):
        if isinstance(body, onnx.GraphProto):
            yield from body.initializer
        for attribute in attributes:
            kind = attribute.type
            if kind == _TENSOR and not attribute.ref_attr_name:
                yield attribute.t
            elif kind == _TENSORS:
                yield from attribute.tensors


def check_contents(tensor: onnx.TensorProto) -> None:
    """Check a tensor that is stored in the model file itself."""
    if tensor.HasField("raw_data"):
        check_size(tensor, len(tensor.raw_data), byte_size(tensor), "bytes")
        return
    dtype, count = _type_and_count(tensor)
    if dtype in (ir.DataType.COMPLEX64, ir.DataType.COMPLEX128):
        count *= 2
    elif dtype != ir.DataType.STRING and dtype.bitwidth <= 4:  # Packed, one byte to an entry.
        count = byte_size(tensor)
    check_size(tensor, len(getattr(tensor, onnx.helper.tensor_dtype_to_field(dtype))), count, "values")


def check_size(tensor: onnx.TensorProto, found: int, needed: int, unit: str) -> None:
    if found != needed:
        raise SymdimsError(f"tensor {tensor.name!r} has {found} {unit}, but its shape {tensor.dims} needs {needed}")


def byte_size(tensor: onnx.TensorProto) -> int:
    dtype, count = _type_and_count(tensor)
    if dtype == ir.DataType.STRING:
        raise SymdimsError(f"tensor {tensor.name!r} holds strings, which cannot be stored as raw bytes")
    return (count * dtype.bitwidth + 7) // 8


def _type_and_count(tensor: onnx.TensorProto) -> tuple[ir.DataType, int]:
    if tensor.data_type not in _DATA_TYPES:
        raise SymdimsError(f"tensor {tensor.name!r} has the unknown data type {tensor.data_type}")
    dims = tensor.dims[:]
    if min(dims, default=0) < 0:
        raise SymdimsError(f"tensor {tensor.name!r} has a negative size in its shape {dims}")
    return _DATA_TYPES[tensor.data_type], math.prod(dims)

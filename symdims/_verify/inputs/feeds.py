"""Read and check the inputs that a user brings."""

from __future__ import annotations

import os
import re
import zipfile
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from symdims._errors import SymdimsError
from symdims._inference.declared import declared_dims, is_sequence

Feed: TypeAlias = dict[str, Any]  # An array for each input; a list of arrays for a sequence.

_NUMBERED = re.compile(r"([0-9]{1,9})(?::|(?==))(.+)", re.DOTALL)  # The "=" of an output stays in its key.
_OUTPUT_KEY = re.compile(r"0?=(.+)", re.DOTALL)
_INPUT_FILE = re.compile(r"input_[0-9]+\.pb")
UNKNOWN: Any = object()  # Stands for an expected output that nobody knows.


class NumberedFeed(dict[str, NDArray[Any]]):
    """These arrays come from `input_0.pb` and on. Their order counts, if their names are not the model's."""


def read_feeds(path: str | os.PathLike[str]) -> list[dict[str, NDArray[Any]]]:
    """Read an .npz file, a folder of `input_0.pb` files, or a folder of such folders."""
    try:
        if os.path.isdir(path):
            return _read_test_data(Path(path))
        if Path(path).suffix == ".pb":
            return [_read_tensors([Path(path)])]
        return _read_npz(path)
    except (OSError, ValueError, EOFError, MemoryError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise SymdimsError(f"cannot read {os.fspath(path)}: {getattr(error, 'strerror', None) or error}") from error


def _read_test_data(folder: Path) -> list[dict[str, NDArray[Any]]]:
    """Read the test data that comes with ONNX models, as in `test_data_set_0/input_0.pb`."""
    feeds: list[dict[str, NDArray[Any]]] = []
    for place in [folder, *sorted(filter(Path.is_dir, folder.iterdir()), key=_by_number)]:
        files = [path for path in place.iterdir() if _INPUT_FILE.fullmatch(path.name)]
        if files:
            feeds.append(_read_tensors(sorted(files, key=_by_number)))
    if not feeds:
        raise ValueError("neither it nor a folder in it holds an input_0.pb")
    return feeds


def _by_number(path: Path) -> tuple[int, str]:
    return len(path.name), path.name  # This puts input_2.pb before input_10.pb.


def _read_tensors(files: Sequence[Path]) -> NumberedFeed:
    feed = NumberedFeed()
    for path in files:
        try:
            tensor = onnx.TensorProto.FromString(path.read_bytes())
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                raise ValueError("its data is in another file")
            array = onnx.numpy_helper.to_array(tensor)
        except (DecodeError, TypeError, KeyError, ValueError) as error:
            raise ValueError(f"{path.name} does not hold a whole tensor") from error
        feed[tensor.name if tensor.name and tensor.name not in feed else path.name] = array
    return feed


def _read_npz(path: str | os.PathLike[str]) -> list[dict[str, NDArray[Any]]]:
    """Read an .npz file. Its keys are input names or, for several feeds, "<k>:<input name>".

    An expected output has the key "<k>=<output name>", which becomes "=<output name>" in its feed.
    """
    arrays = _read_arrays(path)
    matches = list(filter(None, map(_NUMBERED.fullmatch, arrays)))
    if len(matches) < len(arrays):
        return [arrays]
    feeds: dict[int, dict[str, NDArray[Any]]] = {}
    for match in matches:
        feeds.setdefault(int(match[1]), {})[match[2]] = arrays[match[0]]
    return [feeds[number] for number in sorted(feeds)]


def _read_arrays(path: str | os.PathLike[str]) -> dict[str, NDArray[Any]]:
    with open(path, "rb") as file:
        if file.read(2) != b"PK":
            raise ValueError("it is not an .npz file; write one with numpy.savez")
        file.seek(0)
        with np.load(file, allow_pickle=False) as archive:
            arrays = {key: _read_array(archive, key) for key in archive}
    if not arrays:
        raise ValueError("it holds no arrays")
    return arrays


def _read_array(archive: Mapping[str, Any], key: str) -> NDArray[Any]:
    try:
        array = archive[key]
    except ValueError as error:
        cause = "holds Python objects, which are never unpickled" if "pickle" in str(error) else "is damaged"
        raise ValueError(f"{key!r} {cause}") from error
    if not isinstance(array, np.ndarray):
        raise ValueError(f"{key!r} is not an array")
    return array


def as_list(feeds: Any) -> list[Mapping[str, Any]]:
    several = list(feeds) if isinstance(feeds, Iterable) and not isinstance(feeds, Mapping) else [feeds]
    if not several or not all(isinstance(feed, Mapping) for feed in several):
        raise SymdimsError("feeds must be a mapping of input names to arrays, or a non-empty sequence of them")
    return several


def checked_feeds(graph: ir.Graph, several: Sequence[Mapping[str, Any]]) -> list[Feed]:
    checked = []
    for number, feed in enumerate(several):
        try:
            checked.append(_checked_feed(graph, feed))
        except SymdimsError as error:
            raise bad_feed(number, len(several), str(error)) from None
    return checked


def given_outputs(graph: ir.Graph, several: Sequence[Mapping[str, Any]]) -> list[list[Any]]:
    """Return, for each feed, what its keys "=NAME" say of the outputs of `graph`, with `UNKNOWN` for the rest."""
    outputs = {value.name: value for value in graph.outputs}
    found = []
    for number, feed in enumerate(several):
        expected = {}
        for key, name in _output_keys(graph, feed).items():
            if name not in outputs:
                listing = ", ".join(map(repr, outputs))
                raise bad_feed(number, len(several), f"{name!r} is not an output; the outputs are {listing}")
            expected[name] = _as_output(outputs[name], feed[key])
        found.append([expected.get(value.name or "", UNKNOWN) for value in graph.outputs])
    return found


def _output_keys(graph: ir.Graph, feed: Mapping[str, Any]) -> dict[str, str]:
    inputs = {value.name for value in graph.inputs}
    matches = [_OUTPUT_KEY.fullmatch(key) for key in feed if isinstance(key, str) and key not in inputs]
    return {match[0]: match[1] for match in matches if match}


def _as_output(value: ir.Value, given: Any) -> Any:
    """Another framework may have saved the same numbers in a wider type."""
    if is_sequence(value.type):
        return [np.asarray(item) for item in given]
    array = np.asarray(given)
    if value.dtype is ir.DataType.STRING:
        return array.astype(str).astype(object)
    if value.dtype is not None and array.dtype.kind == value.dtype.numpy().kind:
        return array.astype(value.dtype.numpy())
    return array


def bad_feed(number: int, count: int, cause: str) -> SymdimsError:
    return SymdimsError(f"cannot use {f'feed {number}' if count > 1 else 'the given inputs'}: {cause}")


def required_inputs(graph: ir.Graph) -> list[ir.Value]:
    return [value for value in graph.inputs if value.const_value is None]


def array_shapes(feed: Feed) -> dict[str, tuple[int, ...]]:
    """Return the shape of each input that is a tensor."""
    return {name: array.shape for name, array in feed.items() if isinstance(array, np.ndarray)}


def lacks_numpy_type(value: ir.Value) -> bool:
    return value.dtype is not None and value.dtype >= ir.DataType.BFLOAT16


def _checked_feed(graph: ir.Graph, feed: Mapping[str, Any]) -> Feed:
    inputs = {value.name: value for value in graph.inputs}
    required = required_inputs(graph)
    if isinstance(feed, NumberedFeed) and inputs.keys().isdisjoint(feed):
        if len(feed) != len(required):
            raise SymdimsError(f"the number of input files is {len(feed)}, but the model takes {len(required)}")
        feed = {value.name or "": array for value, array in zip(required, feed.values())}
    output_keys = _output_keys(graph, feed)
    feed = {key: given for key, given in feed.items() if key not in output_keys}
    listing = f"the inputs are {', '.join(repr(value.name) for value in required)}"
    for name in feed:
        if name not in inputs:
            raise SymdimsError(f"{name!r} is not an input; {listing}")
    for value in required:
        if value.name not in feed and not isinstance(value.type, ir.OptionalType):
            raise SymdimsError(f"input {value.name!r} is missing")
    return {name: _checked_value(inputs[name], given) for name, given in feed.items()}


def _checked_value(value: ir.Value, given: Any) -> Any:
    if given is None and isinstance(value.type, ir.OptionalType):
        return None
    if is_sequence(value.type) and isinstance(given, Iterable):
        return [_checked_array(value, item) for item in given]
    return _checked_array(value, given)


def _checked_array(value: ir.Value, given: Any) -> NDArray[Any]:
    try:
        array = np.asarray(given)
    except (ValueError, TypeError, RuntimeError) as error:
        raise SymdimsError(f"input {value.name!r} is not an array") from error
    if value.dtype is ir.DataType.STRING and array.dtype.kind in "UO":
        array = array.astype(str).astype(object)
    elif value.dtype is not None and array.dtype != value.dtype.numpy():
        raise SymdimsError(f"input {value.name!r} is {array.dtype}, but the model takes {value.dtype.numpy()}")
    dims = declared_dims(value)
    if dims is None:
        return array
    taken = f"[{', '.join('?' if dim is None else str(dim) for dim in dims)}]"
    if len(dims) != array.ndim:
        raise SymdimsError(f"input {value.name!r} has rank {array.ndim}, but the model takes rank {len(dims)}: {taken}")
    if any(isinstance(dim, int) and dim != size for dim, size in zip(dims, array.shape)):
        raise SymdimsError(f"input {value.name!r} has shape {list(array.shape)}, but the model takes {taken}")
    return array

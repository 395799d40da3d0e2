"""This module reads, compares and adds constants, with only a few large ones in memory at a time."""

from __future__ import annotations

import hashlib
import io
import os
import tempfile
import threading
import weakref
from collections.abc import Hashable
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from symdims._rewriter.names import NameGenerator

Contents: TypeAlias = NDArray[Any] | ir.TensorProtocol

SMALL_BYTES = 1024
UNREADABLE = (OSError, ValueError)  # External data that is missing or misplaced raises these.
_SAMPLE_BYTES = 256
_MAX_HELD_BYTES = 2**16


def read(tensor: ir.TensorProtocol) -> NDArray[Any]:
    """Return the tensor's elements, and leave no file open."""
    if isinstance(tensor, ir.ExternalTensor) and tensor.dtype.bitwidth >= 8:
        # `numpy()` would map the file, and hold a descriptor for each tensor.
        buffer = io.BytesIO()
        tensor.tofile(buffer)
        return np.frombuffer(buffer.getvalue(), tensor.dtype.numpy()).reshape(tensor.shape.numpy())
    return tensor.numpy()


def sharing_key(contents: Contents) -> Hashable:
    """Return a key that is equal for small tensors that are the same bit for bit, or None for others."""
    if isinstance(contents, np.ndarray):
        if contents.nbytes > SMALL_BYTES:
            return None
        return contents.dtype, contents.shape, contents.tobytes()
    dtype = contents.dtype
    if dtype is ir.DataType.STRING or contents.nbytes > SMALL_BYTES:
        return None
    if dtype.bitwidth < 8:
        if isinstance(contents, ir.ExternalTensor):  # `read` would map its file.
            return None
    elif type(contents) is ir.serde.TensorProtoTensor and contents.raw.raw_data:
        # This is several times faster than to go through an array.
        return dtype.numpy(), tuple(contents.raw.dims), contents.raw.raw_data
    try:
        return sharing_key(read(contents))
    except UNREADABLE:
        return None


def named(contents: Contents, name: str) -> ir.TensorProtocol:
    """Return another tensor on the same data, since a stored one may belong to the caller's proto."""
    if isinstance(contents, np.ndarray):
        return ir.Tensor(contents, name=name)
    shape = ir.Shape(contents.shape.numpy())
    if isinstance(contents, ir.ExternalTensor):
        place = (contents.location, contents.offset, contents.length)
        return ir.ExternalTensor(*place, contents.dtype, shape=shape, name=name, base_dir=contents.base_dir)
    if contents.dtype is ir.DataType.STRING:
        return ir.StringTensor(contents.numpy(), shape=shape, name=name)
    return ir.LazyTensor(lambda: contents, contents.dtype, shape, name=name)


def add_initializer(graph: ir.Graph, contents: Contents, name: str) -> ir.Value:
    """Give `graph` a new initializer, and return it."""
    tensor = named(contents, name)
    shape = ir.Shape(tensor.shape.numpy(), frozen=True)
    value = ir.Value(name=name, type=ir.TensorType(tensor.dtype), shape=shape, const_value=tensor)
    graph.register_initializer(value)
    return value


class ConstantPool:
    """The pool finds initializers that are equal bit for bit, so that the model holds each once."""

    def __init__(self, graph: ir.Graph, names: NameGenerator, storage: Storage) -> None:
        self._graph = graph
        self._names = names
        self._storage = storage
        self._keys = storage.keys
        self._shared: dict[Hashable, ir.Value] = {}

    def add(self, contents: Contents) -> ir.Value:
        """Return an initializer of the main graph that holds `contents`."""
        # Most are small, and then their key takes no tensor.
        key = sharing_key(contents) or self._key(named(contents, ""))
        value = self._find(key)
        if value is None or value.graph is not self._graph:
            value = add_initializer(self._graph, contents, self._names.fresh("const"))
            self._keys[value] = key
            self._shared[key] = value
        return value

    def is_first(self, initializer: ir.Value) -> bool:
        """Return whether `initializer` is already known to stand for all that are equal to it."""
        return self._shared.get(self._keys.get(initializer)) is initializer

    def first_equal(self, initializer: ir.Value, tensor: ir.TensorProtocol) -> ir.Value:
        """Return the first initializer that holds `tensor` of all that were asked about, in any graph."""
        if initializer not in self._keys:
            self._keys[initializer] = self._key(tensor)
        key = self._keys[initializer]
        first = self._shared[key] = self._find(key) or initializer
        return first

    def _key(self, tensor: ir.TensorProtocol) -> Hashable:
        if tensor.dtype is ir.DataType.STRING:
            return None
        return sharing_key(tensor) or self._storage.identity(tensor)

    def _find(self, key: Hashable) -> ir.Value | None:
        value = self._shared.get(key)
        if key is not None and value and value.is_initializer():
            return value
        return None


class Storage:
    """The storage lasts for all rounds of a run, so that no weight is hashed or examined twice."""

    def __init__(self) -> None:
        self.keys: dict[ir.Value, Hashable] = {}  # Equal initializers have equal keys.
        self.is_learned: dict[ir.Value, bool] = {}
        # The keys here are the first few descriptions of a tensor.
        self._firsts: dict[Hashable, ir.TensorProtocol] = {}
        # Each entry holds its tensor, so that no other tensor gets the same id.
        self._described: dict[tuple[int, int], tuple[Hashable, ir.TensorProtocol]] = {}
        self._is_external = False
        self._scratch: _ScratchFile | None = None

    def read(self, tensor: ir.TensorProtocol) -> NDArray[Any] | None:
        """Return the elements, or None if they are missing, as in a proto loaded without its data."""
        self._is_external |= isinstance(tensor, ir.ExternalTensor)
        try:
            return read(tensor)
        except UNREADABLE:
            return None

    def hold(self, array: NDArray[Any]) -> Contents:
        """Keep a new weight until the model is saved. If the old ones are on disk, it waits there too."""
        if not self._is_external or array.nbytes <= _MAX_HELD_BYTES:
            return array
        try:
            self._scratch = self._scratch or _ScratchFile()
            return self._scratch.add(array)
        except OSError:
            return array

    def identity(self, tensor: ir.TensorProtocol) -> Hashable:
        """Return a key that is equal for tensors that are the same bit for bit.

        We compare type and shape, then a sample, then a hash, each only if the last could not tell.
        """
        key: Hashable = ()
        first = None
        for depth in range(len(_DESCRIPTIONS)):
            if first is not None:
                self._firsts.setdefault((key, self._describe(first, depth)), first)
            key = key, self._describe(tensor, depth)
            first = self._firsts.setdefault(key, tensor)
            if first is tensor:
                break
        return id(first)

    def _describe(self, tensor: ir.TensorProtocol, depth: int) -> Hashable:
        key = id(tensor), depth
        if key not in self._described:
            try:
                description = _DESCRIPTIONS[depth](tensor)
            except UNREADABLE:
                description = object()  # This is equal to nothing.
            self._described[key] = description, tensor
        return self._described[key][0]


def _type_and_shape(tensor: ir.TensorProtocol) -> Hashable:
    return tensor.dtype, tensor.shape.numpy()


def _sample(tensor: ir.TensorProtocol) -> Hashable:
    """Return a few bytes from the middle, since tables often start with zeros."""
    start = tensor.nbytes // 2
    count = min(_SAMPLE_BYTES, tensor.nbytes - start)
    if not isinstance(tensor, ir.ExternalTensor):
        return tensor.tobytes()[start : start + count]
    place = tensor.location, (tensor.offset or 0) + start, count
    part = ir.ExternalTensor(*place, ir.DataType.UINT8, shape=ir.Shape([count]), name="", base_dir=tensor.base_dir)
    return read(part).tobytes()


def _digest(tensor: ir.TensorProtocol) -> Hashable:
    digest = hashlib.sha256()
    if isinstance(tensor, ir.ExternalTensor):
        tensor.tofile(SimpleNamespace(write=digest.update))  # This reads in chunks.
    else:
        digest.update(tensor.tobytes())
    return digest.digest()


_DESCRIPTIONS = (_type_and_shape, _sample, _digest)


class _ScratchFile:
    """This temporary file has no name, and is deleted with the last tensor that is in it."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def add(self, array: NDArray[Any]) -> ir.TensorProtocol:
        with self._lock:
            offset = self._file.seek(0, os.SEEK_END)
            self._file.write(array.reshape(-1).view(np.uint8).data)
            self._file.flush()
        # `load` must not refer to the array, which would then stay in memory.
        dtype, shape, count = array.dtype, array.shape, array.nbytes

        def load() -> ir.TensorProtocol:
            with self._lock:
                self._file.seek(offset)
                return ir.Tensor(np.frombuffer(self._file.read(count), dtype).reshape(shape))

        return ir.LazyTensor(load, ir.DataType.from_numpy(dtype), ir.Shape(shape))

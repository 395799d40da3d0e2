"""Compare and replace weights with only a few of them in memory."""

from __future__ import annotations

import hashlib
import os
import tempfile
import threading
import weakref
from collections.abc import Hashable
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from symdims._rewriter.constants import UNREADABLE, read

_SAMPLE_BYTES = 256
_MAX_HELD_BYTES = 2**16


class Storage:
    """Lasts for a run, so that no tensor is hashed twice."""

    def __init__(self) -> None:
        self._firsts: dict[Hashable, ir.TensorProtocol] = {}  # by a prefix of their descriptions
        self._described: dict[tuple[int, int], tuple[Hashable, ir.TensorProtocol]] = {}  # the tensor keeps its id taken
        self._is_external = False
        self._scratch: _ScratchFile | None = None

    def read(self, tensor: ir.TensorProtocol) -> NDArray[Any] | None:
        """None if the data is not there, as for a proto that was loaded without it."""
        self._is_external |= isinstance(tensor, ir.ExternalTensor)
        try:
            return read(tensor)
        except UNREADABLE:
            return None

    def hold(self, array: NDArray[Any]) -> NDArray[Any] | ir.TensorProtocol:
        """A new weight. Where the old ones are on disk, it waits on disk too."""
        if not self._is_external or array.nbytes <= _MAX_HELD_BYTES:
            return array
        try:
            self._scratch = self._scratch or _ScratchFile()
            return self._scratch.add(array)
        except OSError:
            return array

    def identity(self, tensor: ir.TensorProtocol) -> Hashable:
        """Equal for tensors that are the same bit for bit. Each test is only made if the cheaper ones cannot tell."""
        key: Hashable = ()
        first = None
        for depth in range(len(_DESCRIPTIONS)):
            if first is not None:
                self._firsts.setdefault((key, self._describe(first, depth)), first)
            key = key, self._describe(tensor, depth)
            if (first := self._firsts.setdefault(key, tensor)) is tensor:
                break
        return id(first)

    def _describe(self, tensor: ir.TensorProtocol, depth: int) -> Hashable:
        if (id(tensor), depth) not in self._described:
            try:
                description = _DESCRIPTIONS[depth](tensor)
            except UNREADABLE:
                description = object()
            self._described[id(tensor), depth] = description, tensor
        return self._described[id(tensor), depth][0]


def _form(tensor: ir.TensorProtocol) -> Hashable:
    return tensor.dtype, tensor.shape.numpy()


def _sample(tensor: ir.TensorProtocol) -> Hashable:
    """From the middle, since tables often start with zeros."""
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
        tensor.tofile(SimpleNamespace(write=digest.update))  # in chunks
    else:
        digest.update(tensor.tobytes())
    return digest.digest()


_DESCRIPTIONS = (_form, _sample, _digest)


class _ScratchFile:
    """A temporary file without a name, which goes with the last tensor that is in it."""

    def __init__(self) -> None:
        self._file, self._lock = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def add(self, array: NDArray[Any]) -> ir.TensorProtocol:
        with self._lock:
            offset = self._file.seek(0, os.SEEK_END)
            self._file.write(array.reshape(-1).view(np.uint8).data)
            self._file.flush()
        dtype, shape, count = array.dtype, array.shape, array.nbytes

        def load() -> ir.TensorProtocol:
            with self._lock:
                self._file.seek(offset)
                return ir.Tensor(np.frombuffer(self._file.read(count), dtype).reshape(shape))

        return ir.LazyTensor(load, ir.DataType.from_numpy(dtype), ir.Shape(shape))

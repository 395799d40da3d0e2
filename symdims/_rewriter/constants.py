"""Read stored tensors without harming them, and hold each new constant once."""

from __future__ import annotations

import io
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from symdims._rewriter.names import Names

SMALL_BYTES = 1024
UNREADABLE = (OSError, ValueError)  # what external data raises that is missing or misplaced


class ConstantPool:
    """The initializers of the main graph, of which those that are equal bit for bit are one."""

    def __init__(
        self,
        graph: ir.Graph,
        names: Names,
        identity: Callable[[ir.TensorProtocol], Hashable],
        earlier: ConstantPool | None = None,
    ) -> None:
        """`identity` tells large tensors apart."""
        self._graph, self._names, self._identity = graph, names, identity
        self._shared: dict[Hashable, ir.Value] = {}
        self._keys: dict[ir.Value, Hashable] = earlier._keys if earlier else {}

    def add(self, contents: NDArray[Any] | ir.TensorProtocol) -> ir.Value:
        key = sharing_key(contents) or self._key(named(contents, ""))  # most are small, and then need no tensor
        if (value := self._find(key)) is None or value.graph is not self._graph:
            tensor = named(contents, self._names.fresh("const"))
            shape = ir.Shape(tensor.shape.numpy(), frozen=True)
            value = ir.Value(name=tensor.name, type=ir.TensorType(tensor.dtype), shape=shape, const_value=tensor)
            self._graph.register_initializer(value)
            self._keys[value], self._shared[key] = key, value
        return value

    def is_first(self, initializer: ir.Value) -> bool:
        return self._shared.get(self._keys.get(initializer)) is initializer

    def first_equal(self, initializer: ir.Value, tensor: ir.TensorProtocol) -> ir.Value:
        """The first that was asked about of all that hold `tensor`, in whichever graph."""
        if initializer not in self._keys:
            self._keys[initializer] = self._key(tensor)
        key = self._keys[initializer]
        first = self._shared[key] = self._find(key) or initializer
        return first

    def _key(self, tensor: ir.TensorProtocol) -> Hashable:
        return None if tensor.dtype is ir.DataType.STRING else sharing_key(tensor) or self._identity(tensor)

    def _find(self, key: Hashable) -> ir.Value | None:
        return value if key is not None and (value := self._shared.get(key)) and value.is_initializer() else None


def read(tensor: ir.TensorProtocol) -> NDArray[Any]:
    if isinstance(tensor, ir.ExternalTensor) and tensor.dtype.bitwidth >= 8:
        buffer = io.BytesIO()  # mapping the file instead would hold a descriptor for each tensor
        tensor.tofile(buffer)
        return np.frombuffer(buffer.getvalue(), tensor.dtype.numpy()).reshape(tensor.shape.numpy())
    return tensor.numpy()


def sharing_key(contents: NDArray[Any] | ir.TensorProtocol) -> Hashable:
    """Equal for tensors that are the same bit for bit; None for all but small ones."""
    if isinstance(contents, np.ndarray):
        return (contents.dtype, contents.shape, contents.tobytes()) if contents.nbytes <= SMALL_BYTES else None
    if (dtype := contents.dtype) is ir.DataType.STRING or contents.nbytes > SMALL_BYTES:
        return None
    if type(contents) is ir.serde.TensorProtoTensor and dtype.bitwidth >= 8 and (data := contents.raw.raw_data):
        return dtype.numpy(), tuple(contents.raw.dims), data  # several times faster than through an array
    if dtype.bitwidth < 8 and isinstance(contents, ir.ExternalTensor):  # `read` would map its file
        return None
    try:
        return sharing_key(read(contents))
    except UNREADABLE:
        return None


def named(contents: NDArray[Any] | ir.TensorProtocol, name: str) -> ir.TensorProtocol:
    """Another tensor on the same data, since a stored one may belong to the caller's proto."""
    if isinstance(contents, np.ndarray):
        return ir.Tensor(contents, name=name)
    shape = ir.Shape(contents.shape.numpy())
    if isinstance(contents, ir.ExternalTensor):
        place = (contents.location, contents.offset, contents.length)
        return ir.ExternalTensor(*place, contents.dtype, shape=shape, name=name, base_dir=contents.base_dir)
    if contents.dtype is ir.DataType.STRING:
        return ir.StringTensor(contents.numpy(), shape=shape, name=name)
    return ir.LazyTensor(lambda: contents, contents.dtype, shape, name=name)

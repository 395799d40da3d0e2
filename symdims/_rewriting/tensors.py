"""Read, compare and rename stored tensors without harming them."""

from __future__ import annotations

import io
from collections.abc import Hashable
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

MAX_SHARED_BYTES = 1024


def read(tensor: ir.TensorProtocol) -> NDArray[Any]:
    if isinstance(tensor, ir.ExternalTensor) and tensor.dtype.bitwidth >= 8:
        buffer = io.BytesIO()  # mapping the file instead would hold a descriptor for each tensor
        tensor.tofile(buffer)
        return np.frombuffer(buffer.getvalue(), tensor.dtype.numpy()).reshape(tensor.shape.numpy())
    return tensor.numpy()


def from_array(array: NDArray[Any], name: str) -> ir.TensorProtocol:
    return ir.Tensor(array, name=name) if array.dtype.kind in "biuf" else ir.tensor(array, name=name)


def sharing_key(array: NDArray[Any]) -> Hashable:
    """Equal for arrays that are the same bit for bit; None for one that is not worth comparing."""
    if array.nbytes > MAX_SHARED_BYTES or array.dtype.kind in "OSU":
        return None
    return array.dtype, array.shape, array.tobytes()


def renamed(tensor: ir.TensorProtocol, name: str) -> ir.TensorProtocol:
    """Another tensor on the same data, since `tensor` may belong to the caller's proto."""
    shape = ir.Shape(tensor.shape.numpy())
    if isinstance(tensor, ir.ExternalTensor):
        place = (tensor.location, tensor.offset, tensor.length)
        return ir.ExternalTensor(*place, tensor.dtype, shape=shape, name=name, base_dir=tensor.base_dir)
    if tensor.dtype is ir.DataType.STRING:
        return ir.StringTensor(tensor.numpy(), shape=shape, name=name)
    return ir.LazyTensor(lambda: tensor, tensor.dtype, shape, name=name)

"""Write a model file and stream its weights to a data file."""

import contextlib
import io
import os
from collections import Counter
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx_ir as ir

from symdims._errors import SymdimsError
from symdims._files.formats import encode, format_of, restore_maps
from symdims._files.large_models import write_binary
from symdims._graph.tensor_slots import TensorSlot, tensor_slots

MAX_INLINE_BYTES = 2 * 10**9  # This leaves room for the graph under protobuf's limit of 2 GiB.
MIN_EXTERNAL_BYTES = 1024  # Shape inference cannot read external data, so axes and shapes must stay inline.
_LARGE_BYTES = 2**18  # A weight of this size does not go through protobuf.

# A store puts a tensor into a data file, and returns the location and the offset.
Store = Callable[[ir.TensorProtocol], tuple[str, int]]


class Writer:
    """A writer saves one model, and leaves it as it was."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._slots = list(tensor_slots(model))
        self.tensors = [slot.tensor for slot in self._slots]
        self.data_paths = {Path(tensor.path) for tensor in self.tensors if isinstance(tensor, ir.ExternalTensor)}
        self.needs_data_file = bool(self.data_paths) or sum(each.nbytes for each in self.tensors) > MAX_INLINE_BYTES

    def write(self, path: Path, data_name: str, *, external: bool = False, reuse_data_in: Path | None = None) -> None:
        """Create `path` and, if `external` is set or the model needs one, a data file beside it.

        Tensors that already lie in files under `reuse_data_in` are referred to there, not copied.
        """
        data_writer = DataWriter(path.with_name(data_name), reuse_data_in)
        self.write_with(path, data_writer.store, external=external)

    def write_with(self, path: Path, store: Store, *, external: bool) -> None:
        """Do as `write` does, but let `store` decide where the data goes."""
        external = external or self.needs_data_file
        large = {} if external or format_of(path) != "protobuf" else self._large_weights()
        large_tensors = set(map(id, large.values()))
        with contextlib.ExitStack() as cleanup:
            for slot in self._slots:
                try:
                    if id(slot.tensor) in large_tensors:
                        stand_in = _with_content(slot.tensor, None)
                    else:
                        stand_in = _stand_in(slot, store if external else None)
                except (FileNotFoundError, ValueError) as error:
                    raise SymdimsError(f"tensor {slot.tensor.name!r} is unreadable: {error}") from error
                if stand_in is not slot.tensor:
                    cleanup.callback(slot.put, slot.tensor)
                    slot.put(stand_in)
            try:
                proto = ir.serde.serialize_model(self._model)
            except ir.serde.SerdeError as error:
                raise SymdimsError(f"the model cannot be serialized: {_root_cause(error)}") from error
        restore_maps(proto.graph)
        if large:
            with path.open("wb") as file:
                write_binary(proto, large, file)
        else:
            path.write_bytes(encode(proto, path))

    def _large_weights(self) -> dict[str, ir.TensorProtocol]:
        """Return the large initializers of the main graph, but for those whose tensor is also used elsewhere."""
        uses = Counter(map(id, self.tensors))
        large = {}
        for name, value in self._model.graph.initializers.items():
            tensor = value.const_value
            if tensor is not None and tensor.dtype != ir.DataType.STRING and tensor.nbytes >= _LARGE_BYTES:
                if uses[id(tensor)] == 1:
                    large[name] = tensor
        return large


class DataWriter:
    """This appends tensors to a data file, which it creates for the first one."""

    def __init__(self, path: Path, reuse_data_in: Path | None, base: Path | None = None) -> None:
        """Locations are relative to `base`, by default the folder of `path`."""
        self._path = path
        self._location = path.relative_to(base or path.parent).as_posix()
        self._reuse_data_in = reuse_data_in
        self._offsets: dict[Hashable, int] = {}  # Tied weights are written once.

    def store(self, tensor: ir.TensorProtocol) -> tuple[str, int]:
        """Return the location and offset at which the saved model will find the tensor."""
        key: Hashable = id(tensor)
        if isinstance(tensor, ir.ExternalTensor):
            file = Path(tensor.path).resolve()
            if self._reuse_data_in and file.is_relative_to(self._reuse_data_in):
                return file.relative_to(self._reuse_data_in).as_posix(), tensor.offset or 0
            key = tensor.path, tensor.offset, tensor.nbytes
        if key not in self._offsets:
            if not self._offsets:
                self._path.write_bytes(b"")
            self._offsets[key] = append(tensor, self._path)
        return self._location, self._offsets[key]


def append(tensor: ir.TensorProtocol, path: Path) -> int:
    """Add a tensor to a data file, and return its offset."""
    # With this alignment, a large tensor can be memory-mapped on any system.
    alignment = 2**16 if tensor.nbytes >= 2**20 else 64
    # We avoid mode "a", in which the kernel refuses to copy between files.
    with path.open("r+b" if path.exists() else "wb") as file:
        end = file.seek(0, os.SEEK_END)
        file.write(bytes(-end % alignment))
        offset = file.tell()
        _copy(tensor, file)
    return offset


def _stand_in(slot: TensorSlot, store: Store | None) -> ir.TensorProtocol:
    """Return the tensor to serialize in a slot's place."""
    tensor = slot.tensor
    if tensor.dtype == ir.DataType.STRING:
        return tensor
    is_external = isinstance(tensor, ir.ExternalTensor)
    if store and (slot.is_weight or is_external) and tensor.nbytes >= MIN_EXTERNAL_BYTES:
        location, offset = store(tensor)
        shape = ir.Shape(tensor.shape.numpy())
        name = tensor.name or ""
        stand_in = ir.ExternalTensor(
            location, offset, tensor.nbytes, tensor.dtype, shape=shape, name=name, doc_string=tensor.doc_string
        )
        stand_in.metadata_props.update(tensor.metadata_props)
        return stand_in
    if is_external or tensor.metadata_props:  # onnx_ir would write a loaded tensor's metadata twice.
        content = io.BytesIO()
        _copy(tensor, content)
        return _with_content(tensor, content.getvalue())
    return tensor


def _with_content(tensor: ir.TensorProtocol, content: bytes | None) -> ir.TensorProtocol:
    proto = onnx.TensorProto(
        name=tensor.name,
        doc_string=tensor.doc_string or None,
        data_type=tensor.dtype,
        dims=tensor.shape.numpy(),
        raw_data=content,
    )
    stand_in = ir.serde.TensorProtoTensor(proto)
    stand_in.metadata_props.update(tensor.metadata_props)
    return stand_in


def _copy(tensor: ir.TensorProtocol, file: BinaryIO) -> None:
    if hasattr(tensor, "tofile"):
        tensor.tofile(file)  # This streams external data, where tobytes() would map it into memory.
    else:
        file.write(tensor.tobytes())


def _root_cause(error: BaseException) -> BaseException:
    while error.__cause__:
        error = error.__cause__
    return error

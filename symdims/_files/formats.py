"""Convert between a ModelProto and the binary and text formats, and recognise files that are no model."""

import codecs
import mmap
import re
import stat
from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError, EncodeError

from symdims._errors import SymdimsError
from symdims._graph.validation import TOO_DEEP
from symdims._graph.walks import MAP_DOMAIN

MODEL_SUFFIXES = (".onnx", ".onnxtxt", ".onnxtext")  # No other kind of file has one of these.
IR_VERSION_TAG = b"\x08"  # Writers of binary models put this field first.
LFS_POINTER = "a Git LFS pointer; fetch the real file with `git lfs pull`"

_SIGNATURES = {
    rb"version https://git-lfs": LFS_POINTER,
    rb"PK\x03\x04": "a zip archive, such as a PyTorch checkpoint, not an ONNX model",
    rb"\x80[\x02-\x05]": "a pickle, such as a PyTorch checkpoint, not an ONNX model",
    rb".{4}\0{4}\{": "a safetensors checkpoint, not an ONNX model",
    rb"GGUF": "a GGUF checkpoint, not an ONNX model",
    rb".{4}ORTM": "in ONNX Runtime's .ort format; use the ONNX model that it was made from",
    rb".{4}TFL3": "a TensorFlow Lite model, not an ONNX model",
    rb"\x89HDF": "an HDF5 file, such as a Keras checkpoint, not an ONNX model",
    rb"\x1f\x8b": "a gzip archive; unpack it first",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html|head)": "an HTML page, not an ONNX model; download the raw file",
}


def read_proto(path: Path) -> onnx.ModelProto:
    """Parse a model file, leaving its external data alone."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise SymdimsError("it is a directory" if path.is_dir() else "it is not a regular file")
    if not status.st_size:
        raise SymdimsError("the file is empty")
    kind = identify(path)
    if kind is not None:
        raise SymdimsError(f"it is {kind}")
    if status.st_size > onnx.checker.MAXIMUM_PROTOBUF:
        raise SymdimsError("it is over 2 GiB, which no ONNX model file can be; is it the external data?")
    try:
        with mapped(path) as content, memoryview(content) as view:
            return _parse_binary(view)  # Whatever the extension says: text never passes for a binary model.
    except SymdimsError:
        if format_of(path) == "protobuf":
            raise
    return _parse_text(path.read_bytes(), format_of(path))


def mapped(path: Path) -> mmap.mmap:
    """Map a file into memory, since to read it would copy its weights once more."""
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)  # Some file systems refuse a shared map.


def is_model(path: Path) -> bool:
    """True if the file can be parsed as a model."""
    try:
        return bool(read_proto(path).HasField("graph"))
    except (OSError, SymdimsError):
        return False


def has_model_suffix(path: Path) -> bool:
    """True if the extension is that of any format for models."""
    suffix = path.suffix.lower()
    return suffix in MODEL_SUFFIXES or onnx.serialization.registry.get_format_from_file_extension(suffix) is not None


def encode(proto: onnx.ModelProto, path: Path) -> bytes:
    """Serialize a model in the format that the extension of `path` names."""
    file_format = format_of(path)
    try:
        content: bytes = onnx.serialization.registry.get(file_format).serialize_proto(proto)
        if file_format == "onnxtxt":  # Its printer writes some tensors in a way that its parser rejects.
            onnx.parser.parse_model(content.decode())
    except (EncodeError, ValueError, onnx.parser.ParseError) as error:
        raise SymdimsError(f"the {file_format} format cannot hold this model: {_summary(error)}") from error
    return content


def format_of(path: Path) -> str:
    return onnx.serialization.registry.get_format_from_file_extension(path.suffix.lower()) or "protobuf"


def _parse_binary(content: memoryview) -> onnx.ModelProto:
    proto = onnx.ModelProto()
    try:
        proto.ParseFromString(content)
    except DecodeError as error:
        if "alloc" in str(error).lower():
            raise MemoryError from error
        if "MaxDepth" in str(error):
            raise SymdimsError(TOO_DEEP) from error
    else:
        if proto.HasField("graph"):
            return proto
    if content[:1] == IR_VERSION_TAG:
        raise SymdimsError("the model is truncated or corrupt")
    raise SymdimsError("it is not a binary ONNX model (a text model needs an extension such as .onnxtxt or .textproto)")


def _parse_text(content: bytes, text_format: str) -> onnx.ModelProto:
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # What PowerShell's ">" writes.
    try:
        text = content.decode("utf-16" if is_utf16 else "utf-8-sig").replace("\r\n", "\n")
        if text_format == "onnxtxt":  # The registry's parser warns on every call.
            return onnx.parser.parse_model(text)
        return onnx.serialization.registry.get(text_format).deserialize_proto(text, onnx.ModelProto())
    except MemoryError:
        raise
    except Exception as error:  # Each parser has errors of its own.
        raise SymdimsError(f"it is not a valid {text_format} model: {_summary(error)}") from error


def _summary(error: Exception) -> str:
    detail = error.args[0] if error.args else None
    text = detail.decode(errors="replace") if isinstance(detail, bytes) else str(error)
    text = " ".join(text.split())
    return text if len(text) <= 200 else f"{text[:120]} ... {text[-80:]}"


def identify(path: Path) -> str | None:
    """Say what the file is, if its first bytes show that it is not an ONNX model."""
    with path.open("rb") as file:
        head = file.read(256)
    for signature, kind in _SIGNATURES.items():
        if re.match(signature, head, re.DOTALL):
            return kind
    return None


def has_maps(graph: onnx.GraphProto) -> bool:
    return any(element.HasField("map_type") for element in _element_types(graph))


def hide_maps(graph: onnx.GraphProto) -> None:
    """Disguise map types, such as ZipMap's output, as opaque types, because onnx_ir has no maps."""
    for element in _element_types(graph):
        if element.HasField("map_type"):
            element.opaque_type.name = element.map_type.SerializeToString().hex()
            element.opaque_type.domain = MAP_DOMAIN


def restore_maps(graph: onnx.GraphProto) -> None:
    for element in _element_types(graph):
        if element.HasField("opaque_type") and element.opaque_type.domain == MAP_DOMAIN:
            element.map_type.CopyFrom(onnx.TypeProto.Map.FromString(bytes.fromhex(element.opaque_type.name)))


def _element_types(graph: onnx.GraphProto) -> Iterator[onnx.TypeProto]:
    for value in *graph.input, *graph.output, *graph.value_info:
        element = value.type
        while element.WhichOneof("value") in ("sequence_type", "optional_type"):
            element = getattr(element, element.WhichOneof("value")).elem_type
        yield element

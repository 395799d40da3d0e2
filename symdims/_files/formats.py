"""Convert between a ModelProto and the binary and text formats."""

import codecs
import stat
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError, EncodeError

from symdims._errors import SymdimsError
from symdims._files.signatures import identify
from symdims._validation import TOO_DEEP

MODEL_SUFFIXES = (".onnx", ".onnxtxt", ".onnxtext")  # No other kind of file has one of these.


def read_proto(path: Path) -> onnx.ModelProto:
    """Parse a model file, leaving its external data alone."""
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):
        raise SymdimsError("it is a directory" if path.is_dir() else "it is not a regular file")
    if not status.st_size:
        raise SymdimsError("the file is empty")
    if kind := identify(path):
        raise SymdimsError(f"it is {kind}")
    if status.st_size > onnx.checker.MAXIMUM_PROTOBUF:
        raise SymdimsError("it is over 2 GiB, which no ONNX model file can be; is it the external data?")
    content = path.read_bytes()
    try:
        return _parse_binary(content)  # Whatever the extension says: text never passes for a binary model.
    except SymdimsError:
        if (text_format := _format_of(path)) == "protobuf":
            raise
    return _parse_text(content, text_format)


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
    file_format = _format_of(path)
    try:
        content: bytes = onnx.serialization.registry.get(file_format).serialize_proto(proto)
        if file_format == "onnxtxt":  # Its printer writes some tensors in a way that its parser rejects.
            onnx.parser.parse_model(content.decode())
    except (EncodeError, ValueError, onnx.parser.ParseError) as error:
        raise SymdimsError(f"the {file_format} format cannot hold this model: {_summary(error)}") from error
    return content


def _format_of(path: Path) -> str:
    return onnx.serialization.registry.get_format_from_file_extension(path.suffix.lower()) or "protobuf"


def _parse_binary(content: bytes) -> onnx.ModelProto:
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
    if content.startswith(b"\x08"):  # The tag of ir_version, which writers put first.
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
    text = " ".join((detail.decode(errors="replace") if isinstance(detail, bytes) else str(error)).split())
    return text if len(text) <= 200 else f"{text[:120]} ... {text[-80:]}"

"""Recognise files that people mistake for ONNX models."""

import re
from pathlib import Path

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


def identify(path: Path) -> str | None:
    """Say what the file is, if its first bytes show that it is not an ONNX model."""
    with path.open("rb") as file:
        head = file.read(256)
    return next((kind for signature, kind in _SIGNATURES.items() if re.match(signature, head, re.DOTALL)), None)

"""Give every dim of an ONNX model a true name, then use the names to optimize it."""

from symdims._api import infer, optimize
from symdims._errors import SymdimsError

__all__ = ["SymdimsError", "infer", "optimize"]

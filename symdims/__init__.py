"""Give every dim of an ONNX model a true name, then use the names to optimize it.

Public are the names below and those that `symdims.passes` and `symdims.plugin` export. The rest is internal.
"""

import importlib
from typing import TYPE_CHECKING

from symdims import passes
from symdims._analysis import Analysis
from symdims._api import analyze, infer, optimize, register_op
from symdims._errors import SymdimsError
from symdims._reporting.records import Report
from symdims._verify import Verification, verify
from symdims._version import __version__

__all__ = [
    "Analysis",
    "Report",
    "SymdimsError",
    "Verification",
    "__version__",
    "analyze",
    "infer",
    "optimize",
    "passes",
    "plugin",
    "register_op",
    "verify",
]

if TYPE_CHECKING:
    from symdims import plugin
else:

    def __getattr__(name: str) -> object:
        if name == "plugin":  # it imports onnxscript, which takes a second
            return importlib.import_module("symdims.plugin")
        raise AttributeError(f"module 'symdims' has no attribute {name!r}")

"""Give every dim of an ONNX model a true name, then use the names to optimize it.

Public are the names below and those that `symdims.passes` and `symdims.plugin` export. The rest is internal.
"""

import importlib
from typing import TYPE_CHECKING

from symdims._errors import SymdimsError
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
    "stream",
    "verify",
]

if TYPE_CHECKING:
    from symdims import passes, plugin
    from symdims._analysis import Analysis
    from symdims._api import analyze, infer, optimize, register_op, stream
    from symdims._report.records import Report
    from symdims._verify import Verification, verify
else:
    # These are imported at first use, so that the command is ready for Ctrl-C before onnx loads.
    _SUBMODULES = ("passes", "plugin")
    _DEFINED_IN = {
        "Analysis": "symdims._analysis",
        "Report": "symdims._report.records",
        "Verification": "symdims._verify",
        "analyze": "symdims._api",
        "infer": "symdims._api",
        "optimize": "symdims._api",
        "register_op": "symdims._api",
        "stream": "symdims._api",
        "verify": "symdims._verify",
    }

    def __getattr__(name: str) -> object:
        if name in _SUBMODULES:
            return importlib.import_module(f"symdims.{name}")
        if name in _DEFINED_IN:
            return getattr(importlib.import_module(_DEFINED_IN[name]), name)
        raise AttributeError(f"module 'symdims' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})

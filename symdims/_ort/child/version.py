"""Tell which ONNX Runtime is installed, without importing it."""

import functools
import importlib.util
import re
from pathlib import Path

_VERSION = re.compile(rb"""^__version__ = ["'](\d+)\.(\d+)""", re.MULTILINE)


@functools.cache
def runtime_version() -> tuple[int, int]:
    """Return the major and minor version, or (0, 0) if they are unknown.

    An import would start the runtime's telemetry in the caller's process. Package metadata is no help,
    because the module comes in distributions of many names, such as onnxruntime-gpu.
    """
    spec = importlib.util.find_spec("onnxruntime")
    if spec is None or spec.origin is None or not Path(spec.origin).is_file():
        return 0, 0
    match = _VERSION.search(Path(spec.origin).read_bytes())
    if match is None:
        return 0, 0
    return int(match[1]), int(match[2])

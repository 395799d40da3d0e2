"""Describe the machine and the versions."""

from __future__ import annotations

import os
import platform
import re
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import symdims

_PACKAGES = [
    "onnx",
    "onnxruntime",
    "onnx-ir",
    "onnxscript",
    "onnx-shape-inference",
    "onnxslim",
    "onnxsim",
    "torch",
    "transformers",
]


def describe() -> str:
    versions = [f"Python {platform.python_version()}", f"symdims {symdims.__version__}"]
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    return f"{_processor()}, {os.cpu_count()} logical cores, {platform.system()}. {', '.join(versions)}."


def _processor() -> str:
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.machine()

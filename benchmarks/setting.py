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
_VECTOR_FLAGS = {"avx512f": "AVX-512", "avx2": "AVX2"}  # the widest first


def describe() -> str:
    versions = [f"Python {platform.python_version()}", f"symdims {symdims.__version__}"]
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    return f"{_processor()}, {os.cpu_count()} logical cores, {platform.system()}. {', '.join(versions)}."


def _processor() -> str:
    """The vector width is named too, since ONNX Runtime picks its kernels by it."""
    facts = Path("/proc/cpuinfo").read_text()
    name = re.search(r"model name\s*: (.+)", facts)
    vectors = [f"with {title}" for flag, title in _VECTOR_FLAGS.items() if flag in facts.split()]
    return " ".join([name[1] if name else platform.machine(), *vectors[:1]])

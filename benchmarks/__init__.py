"""Compare symdims with its peers: `python -m benchmarks`. docs/benchmarks.md has the method and the results."""

import os

# This comes before any module imports ONNX Runtime, and the tools' processes inherit it.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

"""pytest reads this before any test module imports ONNX Runtime, whose telemetry is on by default."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

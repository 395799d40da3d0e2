import os

# This comes before any test or generator imports ONNX Runtime, whose telemetry is on by default.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

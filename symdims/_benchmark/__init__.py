"""This package measures the time and the memory that ONNX Runtime takes for a model."""

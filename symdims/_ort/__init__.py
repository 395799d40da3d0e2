"""The faults of the optimizer that ONNX Runtime runs at load, and the guards against them."""

"""Give every dim of an ONNX model a true name, then use the names to optimize it."""

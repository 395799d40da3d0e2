"""This package runs ONNX Runtime in a child process, which may crash or hang without harm."""

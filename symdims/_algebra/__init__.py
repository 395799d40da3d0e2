"""This package has integer expressions over names, and proofs about them. It knows nothing of ONNX."""

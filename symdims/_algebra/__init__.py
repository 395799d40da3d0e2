"""Integer expressions over names, and proofs about them. Internal; knows nothing of ONNX."""

"""This package holds what symdims knows about ONNX Runtime: its targets, its faults, and the guards against them.

`faults` lists the fusions that go wrong at load, and `guards` applies that list. `hazards` and `respellings` deal
with onnx's shape inference, which the runtime also runs at load. `child` runs models in another process.
"""

"""These classes are `onnx_ir` passes. Each changes the model in place, and its result carries a report."""

from symdims.passes._passes import FusePass, InferShapesPass, NameDimsPass, OptimizePass, PassResult, SimplifyShapesPass

__all__ = ["FusePass", "InferShapesPass", "NameDimsPass", "OptimizePass", "PassResult", "SimplifyShapesPass"]

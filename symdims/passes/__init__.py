"""symdims as `onnx_ir.passes` classes. Each changes the model in place, and its result carries a report."""

from symdims.passes._infer_shapes import InferShapesPass
from symdims.passes._name_dims import NameDimsPass
from symdims.passes._result import PassResult
from symdims.passes._rewrite import FusePass, OptimizePass, SimplifyShapesPass

__all__ = ["FusePass", "InferShapesPass", "NameDimsPass", "OptimizePass", "PassResult", "SimplifyShapesPass"]

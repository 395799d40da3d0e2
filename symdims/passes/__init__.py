"""symdims as `onnx_ir.passes` classes. Each changes the model in place, and its result carries a report."""

from symdims.passes._name_dims import NameDimsPass
from symdims.passes._passes import FusePass, InferShapesPass, OptimizePass, SimplifyShapesPass
from symdims.passes._result import PassResult

__all__ = ["FusePass", "InferShapesPass", "NameDimsPass", "OptimizePass", "PassResult", "SimplifyShapesPass"]

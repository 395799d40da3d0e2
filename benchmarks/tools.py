"""symdims and its peers behind one signature. Each loader does its imports, so that they are not timed."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial

import onnx
import onnx.reference.ops  # several tools import it on first use
import onnx_ir as ir
import sympy.tensor.tensor  # noqa: F401  (SymPy imports it on first use)

Tool = Callable[[onnx.ModelProto, str], onnx.ModelProto]  # takes a model and its name
Loader = Callable[[], Tool]

FLOOR = "onnx-ir round trip"
CONTROL = "original again"

# By the first word of a model's name. The rest get the optimizer's default, "bert".
_ORT_MODEL_TYPES = {"bart": "bart", "clip": "clip", "gpt2": "gpt2", "unet": "unet"}
_ORT_MODEL_TYPES |= dict.fromkeys(["llama", "qwen2", "smollm2"], "gpt2")


def is_symdims(tool: str) -> bool:
    return tool.startswith("symdims")


def _on_ir(change: Callable[[ir.Model], object]) -> Tool:
    def run(proto: onnx.ModelProto, _: str) -> onnx.ModelProto:
        model = ir.from_proto(proto)
        change(model)
        return ir.to_proto(model)

    return run


def _round_trip() -> Tool:
    return _on_ir(lambda model: None)


def _symdims_infer() -> Tool:
    from symdims import infer

    return lambda model, _: infer(model)


def _symdims_optimize(target: str) -> Tool:
    from symdims import optimize

    return lambda model, _: optimize(model, target=target)


def _onnx() -> Tool:
    return lambda model, _: onnx.shape_inference.infer_shapes(model, data_prop=True)


def _ort_symbolic() -> Tool:
    from onnxruntime.tools.symbolic_shape_infer import SymbolicShapeInference

    return lambda model, _: SymbolicShapeInference.infer_shapes(model, auto_merge=True)


def _onnx_shape_inference() -> Tool:
    import onnx_shape_inference

    onnx_shape_inference.registry.collect()
    return _on_ir(onnx_shape_inference.infer_symbolic_shapes)


def _onnxscript() -> Tool:
    from onnxscript.rewriter.ort_fusions import optimize_for_ort

    return _on_ir(optimize_for_ort)


def _ort_transformers() -> Tool:
    from onnxruntime.transformers.optimizer import optimize_model

    def run(model: onnx.ModelProto, name: str) -> onnx.ModelProto:
        model_type = _ORT_MODEL_TYPES.get(re.split(r"[-.]", name)[0], "bert")
        optimizer = optimize_model(model, model_type, opt_level=0)
        optimizer.topological_sort()  # as its own saving does
        result: onnx.ModelProto = optimizer.model
        return result

    return run


def _onnxslim() -> Tool:
    import onnxslim

    return lambda model, _: onnxslim.slim(model)


def _onnxsim() -> Tool:
    import onnxsim

    return lambda model, _: onnxsim.simplify(model)[0]


INFER: dict[str, Loader] = {
    "symdims": _symdims_infer,
    "onnx": _onnx,
    "ORT symbolic_shape_infer": _ort_symbolic,
    "onnx-shape-inference": _onnx_shape_inference,
    FLOOR: _round_trip,
}
_OPTIMIZERS: dict[str, Loader] = {
    "onnxscript": _onnxscript,
    "ORT transformers": _ort_transformers,
    "onnxslim": _onnxslim,
    "onnxsim": _onnxsim,
}
OPTIMIZE: dict[str, Loader] = {"symdims": partial(_symdims_optimize, "ort"), **_OPTIMIZERS, FLOOR: _round_trip}
LATENCY: dict[str, Loader] = {
    "symdims cpu": partial(_symdims_optimize, "cpu"),
    "symdims ort": partial(_symdims_optimize, "ort"),
    **_OPTIMIZERS,
    CONTROL: lambda: lambda model, _: model,  # shows the noise
}
SERVING: dict[str, Loader] = {name: load for name, load in LATENCY.items() if name != "symdims ort"}

"""These are the functions that most users call."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import overload

import onnx
import onnx_ir as ir
from typing_extensions import Unpack

from symdims._analysis import Analysis
from symdims._files.collector import pausing_collector
from symdims._files.conversion import Model, ModelPath, ModelSource, changed, returned_for, to_ir
from symdims._inference.annotate import annotate
from symdims._inference.result import Inference
from symdims._ops.registry import Function, rule
from symdims._options import InferOptions, OptimizeOptions, options_of, takes
from symdims._pipeline import (
    ALL_STAGES,
    annotations_of,
    infer_for_rewriting,
    infer_for_writing,
    rewrite,
    snapshot,
)
from symdims._streaming import streamed

_CALLER = 6  # So many frames lie between a warning in `optimize` and the line that called it.


@overload
def infer(model: Model, **keywords: Unpack[InferOptions]) -> Model: ...
@overload
def infer(model: ModelPath, **keywords: Unpack[InferOptions]) -> onnx.ModelProto: ...
@takes(InferOptions)
def infer(model: ModelSource, **keywords: Unpack[InferOptions]) -> ir.Model | onnx.ModelProto:
    """Write the dtype and dims of every value, and change no node.

    Args:
        model: An `ir.Model` is changed in place and returned. A `ModelProto` gives a new one.
            So does a path, whose external data is read into the proto.
        assume: Conditions on the input dims that every input will meet, such as "total == past + seq".
        dims: Input dims to pin to a size, or to rename. Two dims that get one name are taken to be equal.
        allow_empty: Never assume that an input dim is at least 1.
        plain_names: Write identifiers in place of formulas, and keep the formulas in the model's metadata.

    Raises:
        SymdimsError: The model is malformed, or an argument does not fit it. The model is left as it was.
    """
    options = options_of(**keywords)

    def run(converted: ir.Model) -> None:
        inferred, _ = infer_for_writing(converted, options)
        annotate(annotations_of(inferred, options))

    return changed(model, run)


@overload
def optimize(model: Model, **keywords: Unpack[OptimizeOptions]) -> Model: ...
@overload
def optimize(model: ModelPath, **keywords: Unpack[OptimizeOptions]) -> onnx.ModelProto: ...
@takes(OptimizeOptions)
def optimize(model: ModelSource, **keywords: Unpack[OptimizeOptions]) -> ir.Model | onnx.ModelProto:
    """Infer, remove shape arithmetic and fuse. The other arguments and the errors are those of `infer`.

    Args:
        target: "ort" for ONNX Runtime's fused operators, "cpu" for what is fastest on its CPU provider, or
            "onnx" for standard operators only.
        skip: Names of fusions and of families of simplifications to turn off.
        opset: Convert the model to this opset, which may be newer or older. The fusions are those of that opset.
        freeze: Make constants of the initializers that are listed as inputs.
        fold_limit: The bytes that folding may add to the model. By default 1 MiB or 1% of the weights, if that is more.
        keep: The outputs that stay, and which part of each, such as "logits[:, -1:]" or "present.*".
        cut: Inner tensors that become inputs, with their inferred dims. What only led to them is dropped.
        pack: Do not compute padded positions, which become 0 in the outputs.
        dynamic_axes: Fixed axes of the inputs to make dynamic, as for `torch.onnx.export`: {"x": {0: "batch"}}.
    """
    options = options_of(**keywords)

    def run(converted: ir.Model) -> None:
        inferring: AbstractContextManager[tuple[Inference, bool]]
        if converted is model:
            inferring = infer_for_rewriting(converted, options)
        else:  # The caller's proto or file is not changed, so it needs no backup.
            inferring = nullcontext(infer_for_writing(converted, options))
        with inferring as (inferred, _):
            _, log, _ = rewrite(inferred, options, ALL_STAGES)
        if log.unfinished is not None:
            warnings.warn(f"symdims: {log.unfinished.message}", RuntimeWarning, stacklevel=_CALLER)

    return changed(model, run)


@overload
def stream(model: Model, dim: str, **keywords: Unpack[OptimizeOptions]) -> tuple[Model | None, Model]: ...
@overload
def stream(
    model: ModelPath, dim: str, **keywords: Unpack[OptimizeOptions]
) -> tuple[onnx.ModelProto | None, onnx.ModelProto]: ...
@takes(OptimizeOptions)
def stream(model: ModelSource, dim: str, **keywords: Unpack[OptimizeOptions]) -> tuple[object, object]:
    """Make a model that takes the input dim `dim` piece by piece, and computes no position twice.

    It returns `(once, step)`, both optimized, and leaves `model` as it is. `once` computes what depends
    only on the other inputs, and is None if there is nothing. The keywords are those of `optimize`.

    Raises:
        SymdimsError: A node may read later positions or the total length. The message names it.
    """
    once, step, _, _ = streamed(to_ir(model), dim, options_of(**keywords))
    if once is None:
        return None, returned_for(model, step)
    return returned_for(model, once), returned_for(model, step)


@takes(OptimizeOptions)
@pausing_collector
def analyze(model: ModelSource, **keywords: Unpack[OptimizeOptions]) -> Analysis:
    """Infer without changing `model`, and return the facts to query. The arguments are those of `optimize`."""
    return Analysis(snapshot(to_ir(model)), options_of(**keywords))


def register_op(domain: str, op_type: str) -> Callable[[Function], Function]:
    """Decorate `function(op, *inputs)` to make it the shape rule of an operator, in this process.

    It returns the node's output, or a tuple of them, and must depend on nothing but its arguments.
    """
    if domain == "ai.onnx":
        domain = ""
    return rule(op_type, domain=domain)

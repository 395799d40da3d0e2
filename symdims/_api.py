"""The functions that most users call."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

import onnx
import onnx_ir as ir

from symdims._analysis import Analysis
from symdims._conversion import Model, changed, to_ir
from symdims._inference.annotations import Annotations
from symdims._inference.premises import Premises
from symdims._inference.rules import Function, rule
from symdims.fusions._driver import Fuser
from symdims.passes._annotate import annotate
from symdims.passes._pipeline import all_steps, infer_for_writing, rewrite, snapshot


def infer(
    model: Model,
    *,
    assume: Iterable[str] = (),
    dims: Mapping[str, int] | None = None,
    allow_empty: bool = False,
    plain_names: bool = False,
) -> Model:
    """Write the dtype and dims of every value, and change no node.

    Args:
        model: An `ir.Model` is changed in place and returned. A `ModelProto` gives a new one.
        assume: Conditions on the input dims that every input will meet, such as "total == past + seq".
        dims: Input dims to pin to a size.
        allow_empty: Never assume that an input dim is at least 1.
        plain_names: Write identifiers in place of formulas, and keep the formulas in the model's metadata.

    Raises:
        SymdimsError: The model is malformed, or an argument does not fit it. The model is left as it was.
    """
    premises = Premises.of(assume, dims, allow_empty)
    return changed(model, lambda m: annotate(Annotations(infer_for_writing(m, premises)[0], plain=plain_names)))


def optimize(
    model: Model,
    *,
    target: str = "ort",
    assume: Iterable[str] = (),
    dims: Mapping[str, int] | None = None,
    skip: Iterable[str] = (),
    allow_empty: bool = False,
) -> Model:
    """Infer, remove shape arithmetic and fuse. The other arguments and the errors are those of `infer`.

    Args:
        target: "ort" for ONNX Runtime's fused operators, "cpu" for what is fastest on its CPU provider, or
            "onnx" for standard operators only.
        skip: Names of fusions to turn off.
    """
    premises, steps = Premises.of(assume, dims, allow_empty), all_steps(Fuser(target, skip))
    return changed(model, lambda m: rewrite(infer_for_writing(m, premises)[0], steps))


def analyze(
    model: ir.Model | onnx.ModelProto,
    *,
    target: str = "ort",
    assume: Iterable[str] = (),
    dims: Mapping[str, int] | None = None,
    skip: Iterable[str] = (),
    allow_empty: bool = False,
) -> Analysis:
    """Infer without changing `model`, and return the facts to query. The arguments are those of `optimize`."""
    return Analysis(snapshot(to_ir(model)), Premises.of(assume, dims, allow_empty), Fuser(target, skip))


def register_op(domain: str, op_type: str) -> Callable[[Function], Function]:
    """Decorate `function(op, *inputs)` to make it the shape rule of an operator, in this process.

    It returns the node's output, or a tuple of them, and must depend on nothing but its arguments.
    """
    return rule(op_type, domain="" if domain == "ai.onnx" else domain)

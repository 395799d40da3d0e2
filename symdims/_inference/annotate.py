"""Write inferred types and shapes, and the assumptions behind them, into a model."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import onnx_ir as ir

from symdims._algebra.condition import Relation, condition_symbols, show_condition
from symdims._algebra.expr import substitute
from symdims._graph.optionals import optionals_in
from symdims._graph.walks import defined_values
from symdims._inference.annotations import Annotations, Spelled
from symdims._inference.facts import Basis
from symdims._inference.fed_axes import corrected_ranks
from symdims._inference.result import Inference
from symdims._ops.tensor import Tensor


def annotate(annotations: Annotations) -> bool:
    """Returns whether the model changed."""
    inferred, model = annotations.inferred, annotations.inferred.model
    changed = record_assumptions(inferred, annotations.spelling.formulas)
    built: dict[Spelled, ir.Shape] = {}
    optionals = optionals_in(model.graph)  # they must not be declared tensors
    for output, rank in corrected_ranks(inferred).items():
        output.shape, changed = ir.Shape([None] * rank), True
    for value in defined_values(model.graph):
        if not value.name or (value.const_value is not None and not value.is_graph_input()):
            continue
        if not inferred.has_walked(value.graph):
            continue  # the operator that owns this subgraph may read its declarations
        info, old = inferred.info(value), value.shape
        is_tensor = isinstance(info, Tensor) and isinstance(value.type, ir.TensorType | None) and value not in optionals
        if is_tensor and info.dtype is not None and value.dtype != info.dtype:
            value.type, changed = ir.TensorType(info.dtype), True
        if annotations.hazards.keeps_declaration(value):
            continue
        dims = annotations.shapes.get(value) if is_tensor else None
        if dims is None or value.type is None:  # a shape cannot be saved without a type
            if value.graph is not model.graph:
                changed |= _withdraw_claim(value, keep_rank=value.is_graph_input())
            elif not value.is_graph_input():
                changed |= _withdraw_claim(value, keep_rank=value.is_graph_output())
        elif old is None:
            if dims not in built:
                built[dims] = ir.Shape(dims, frozen=True)  # frozen, so safe to share
            value.shape, changed = built[dims], True
        elif old.dims != dims:
            value.shape, changed = with_dims(old, dims), True
    return forget_function_shapes(model) or changed


def forget_function_shapes(model: ir.Model) -> bool:
    """Each call of a function has its own shapes, and inlining would copy one set of names to all."""
    changed = False
    for function in model.functions.values():
        for value in defined_values(function.graph):
            if value.const_value is None:
                is_body_input = value.is_graph_input() and value.graph is not function.graph
                changed |= _withdraw_claim(value, keep_rank=is_body_input)
    return changed


def with_dims(old: ir.Shape, dims: tuple[int | str | None, ...]) -> ir.Shape:
    """A new shape, since values may share the old one, with the old denotations."""
    denotations = [old.get_denotation(axis) for axis in range(len(old))] if len(old) == len(dims) else None
    return ir.Shape(dims, denotations=denotations)


def _withdraw_claim(value: ir.Value, *, keep_rank: bool) -> bool:
    """Remove a declared shape that nothing supports.

    onnx's checker needs the rank of the model's outputs, and ONNX Runtime that of a loop body's inputs.
    """
    if value.shape is None or (keep_rank and all(dim == ir.SymbolicDim(None) for dim in value.shape.dims)):
        return False
    value.shape = with_dims(value.shape, (None,) * len(value.shape)) if keep_rank else None
    return True


def record_assumptions(inferred: Inference, formulas: dict[str, str]) -> bool:
    """Add this run's assumptions to those in the model's metadata. Returns whether that changed it."""
    assumptions = list(dict.fromkeys(_assumptions(inferred)))
    return dataclasses.replace(inferred.metadata, assumptions=assumptions, formulas=formulas).write(inferred.model)


def _assumptions(inferred: Inference) -> Iterator[tuple[Basis, str]]:
    pins = inferred.user_assumptions.dims
    if not pins:  # a model may still rest on an assumption after the node that needed it is gone
        yield from inferred.metadata.assumptions
    for fact in inferred.facts:
        if fact.basis is not Basis.DEMANDED:
            condition = tuple(Relation(substitute(dim, pins), exact) for dim, exact in fact.condition)
            names = condition_symbols(condition)
            if names and all(name.name in inferred.input_dims for name in names):
                yield fact.basis, show_condition(condition)

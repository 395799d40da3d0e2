"""Write inferred types and shapes, and the assumptions behind them, into a model."""

from __future__ import annotations

import dataclasses

import onnx_ir as ir

from symdims._algebra.condition import Relation, condition_symbols, show_condition
from symdims._algebra.expr import substitute
from symdims._graph.optionals import optionals_in
from symdims._graph.walks import all_nodes, defined_values, op_name, sources_within, subgraphs
from symdims._inference.annotations import Annotations, WrittenShape
from symdims._inference.facts import Basis
from symdims._inference.output_ranks import correct_output_ranks
from symdims._inference.result import Inference
from symdims._ops.tensor import Tensor


def annotate(annotations: Annotations) -> bool:
    """Write `annotations` into their model, and return whether that changed it."""
    inferred = annotations.inferred
    main = inferred.model.graph
    changed = record_assumptions(inferred, annotations.namer.formulas)
    changed |= correct_output_ranks(inferred)
    shared: dict[WrittenShape, ir.Shape] = {}
    optionals = optionals_in(main)  # These must not be declared as tensors.
    for value in defined_values(main):
        if not value.name or (value.const_value is not None and not value.is_graph_input()):
            continue
        if not inferred.has_walked(value.graph):
            continue  # The operator that owns this subgraph may read its declarations.
        info = inferred.info(value)
        may_be_tensor = value.type is None or isinstance(value.type, ir.TensorType)
        is_tensor = may_be_tensor and isinstance(info, Tensor) and value not in optionals
        if is_tensor and info.dtype is not None and value.dtype != info.dtype:
            value.type = ir.TensorType(info.dtype)
            changed = True
        if value in annotations.withheld.untouched:
            continue
        dims = annotations.shapes.get(value)
        if dims is None or not is_tensor or value.type is None:  # A shape cannot be saved without a type.
            if value.graph is not main:
                changed |= _remove_shape(value, keep_rank=value.is_graph_input())
            elif not value.is_graph_input():
                changed |= _remove_shape(value, keep_rank=value.is_graph_output())
        elif value.shape is None:
            if dims not in shared:
                shared[dims] = ir.Shape(dims, frozen=True)
            value.shape = shared[dims]
            changed = True
        elif value.shape.dims != dims:
            value.shape = with_dims(value.shape, dims)
            changed = True
    return forget_function_shapes(inferred.model) or changed


def forget_function_shapes(model: ir.Model) -> bool:
    """Remove the shapes inside the model's functions, and return whether there were any.

    Each call of a function has its own shapes, and inlining would copy one set of names to all.
    What leads to a Loop's scan output keeps its rank and numbers, which are its shape after no iteration.
    """
    changed = False
    for function in model.functions.values():
        scan_sources = _scan_sources(function.graph)
        for value in defined_values(function.graph):
            if value in scan_sources:
                changed |= _remove_names(value)
            elif value.const_value is None:
                is_body_input = value.is_graph_input() and value.graph is not function.graph
                changed |= _remove_shape(value, keep_rank=is_body_input)
    return changed


def _scan_sources(graph: ir.Graph) -> set[ir.Value]:
    """Return the inputs and outputs of subgraphs that lead to a Loop's scan outputs.

    Inside a function, ONNX Runtime reads no other declaration.
    """
    found: set[ir.Value] = set()
    for node in all_nodes(graph):
        if op_name(node) == "Loop":
            for body in subgraphs(node):
                found.update(sources_within(body, body.outputs[len(node.inputs) - 1 :]))
    return {value for value in found if value.is_graph_input() or value.is_graph_output()}


def _remove_names(value: ir.Value) -> bool:
    """Leave only the rank and the numbers of a declared shape, and return whether that changed it."""
    old = value.shape
    if old is not None:
        value.shape = with_dims(old, tuple(dim if isinstance(dim, int) else None for dim in old))
    return value.shape != old


def with_dims(old: ir.Shape, dims: tuple[int | str | None, ...]) -> ir.Shape:
    """Return a shape with the denotations of `old`. It is a new object, since values may share the old one."""
    if len(old) != len(dims):
        return ir.Shape(dims)
    return ir.Shape(dims, denotations=list(map(old.get_denotation, range(len(old)))))


def _remove_shape(value: ir.Value, *, keep_rank: bool) -> bool:
    """Remove a declared shape that nothing supports, and return whether that changed it.

    onnx's checker needs the rank of the model's outputs, and ONNX Runtime that of a loop body's inputs.
    """
    if value.shape is None or (keep_rank and all(dim == ir.SymbolicDim(None) for dim in value.shape)):
        return False
    value.shape = with_dims(value.shape, (None,) * len(value.shape)) if keep_rank else None
    return True


def record_assumptions(inferred: Inference, formulas: dict[str, str]) -> bool:
    """Add this run's assumptions to those in the model's metadata, and return whether that changed it."""
    pins = inferred.user_assumptions.dims
    assumptions = []
    if not pins:  # A model may still rest on an assumption after the node that needed it is gone.
        assumptions += inferred.metadata.assumptions
    for fact in inferred.facts:
        if fact.basis is not Basis.DEMANDED:
            condition = tuple(Relation(substitute(dim, pins), exact) for dim, exact in fact.condition)
            names = condition_symbols(condition)
            if names and all(name.name in inferred.input_dims for name in names):
                assumptions.append((fact.basis, show_condition(condition)))
    metadata = dataclasses.replace(inferred.metadata, assumptions=list(dict.fromkeys(assumptions)), formulas=formulas)
    return metadata.write(inferred.model)

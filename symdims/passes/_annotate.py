"""Write inferred types and shapes into a model."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from symdims.algebra.condition import Relation, condition_symbols, show_condition
from symdims.algebra.expr import substitute
from symdims.inference.facts import Basis
from symdims.inference.names import defined_values, subgraphs
from symdims.inference.premises import Stored
from symdims.inference.shapes import Shapes
from symdims.inference.spelling import Spelled, Spelling
from symdims.inference.tensor import Tensor


def annotate(shapes: Shapes, spelling: Spelling) -> bool:
    """Returns whether the model changed."""
    model = shapes.model
    changed = record_assumptions(shapes, spelling.formulas)
    built: dict[Spelled, ir.Shape] = {}
    outputs = set(model.graph.outputs)
    for value in defined_values(model.graph):
        if not value.name or (value.const_value is not None and not value.is_graph_input()):
            continue
        info, old = shapes.info(value), value.shape
        if (value.type is not None and not isinstance(value.type, ir.TensorType)) or _is_optional(value):
            spelled = None  # the tensors of a sequence may differ, and an optional may hold none
        else:
            spelled = spelling.shapes.get(value)
            if isinstance(info, Tensor) and info.dtype is not None and value.dtype != info.dtype:
                value.type, changed = ir.TensorType(info.dtype), True
        if spelled is None:
            if old is not None and value not in outputs and not (value.is_graph_input() and value.graph is model.graph):
                value.shape, changed = None, True
            elif old is not None and value in outputs and not value.is_graph_input() and isinstance(info, Tensor):
                changed |= _forget_dims(value)
        elif value.type is None:
            continue  # a shape cannot be saved without a type
        elif old is None:
            if spelled not in built:
                built[spelled] = ir.Shape(spelled, frozen=True)  # frozen, so safe to share
            value.shape, changed = built[spelled], True
        elif old.dims != spelled:
            value.shape, changed = with_dims(old, spelled), True
    for function in model.functions.values():  # each call has its own shapes
        for value in defined_values(function):
            if value.shape is not None and value.const_value is None:
                value.shape, changed = None, True
    return changed


def with_dims(old: ir.Shape, dims: tuple[int | str | None, ...]) -> ir.Shape:
    """A new shape, since values may share the old one, with the old denotations."""
    denotations = [old.get_denotation(axis) for axis in range(len(old))] if len(old) == len(dims) else None
    return ir.Shape(dims, denotations=denotations)


def _forget_dims(output: ir.Value) -> bool:
    """An output whose rank may vary keeps the declared rank, which onnx's checker requires, but no claim."""
    assert output.shape is not None
    if all(dim == ir.SymbolicDim(None) for dim in output.shape.dims):
        return False
    output.shape = with_dims(output.shape, (None,) * len(output.shape))
    return True


def _is_optional(value: ir.Value) -> bool:
    node = value.producer()
    if node is None or node.op_type not in ("Optional", "Identity", "If", "Loop"):
        return False
    if node.op_type == "Optional":
        return True
    sources = [value for value in node.inputs if value is not None] if node.op_type == "Identity" else []
    for graph in subgraphs(node):
        sources.append(graph.outputs[(value.index() or 0) + (node.op_type == "Loop")])
    return any(
        isinstance(source.type, ir.OptionalType) or (source.type is None and _is_optional(source)) for source in sources
    )


def record_assumptions(shapes: Shapes, formulas: dict[str, str] | None = None) -> bool:
    """Add this run's assumptions to those in the model's metadata. Returns whether that changed it."""
    return Stored(list(dict.fromkeys(_assumptions(shapes))), formulas or {}).write(shapes.model)


def _assumptions(shapes: Shapes) -> Iterator[tuple[Basis, str]]:
    pins = shapes.premises.dims
    # A model may still rest on an assumption after the node that needed it is gone.
    for basis, text in shapes.stored.assumptions:
        if basis is not Basis.USER and not pins:
            yield basis, text
    for fact in shapes.facts:
        if fact.basis is not Basis.DEMANDED:
            condition = tuple(Relation(substitute(dim, pins), exact) for dim, exact in fact.condition)
            names = condition_symbols(condition)
            if names and all(name.name in shapes.input_dims for name in names):
                yield fact.basis, show_condition(condition)

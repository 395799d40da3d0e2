"""The steps that the passes share."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir
from onnx_ir.passes import common

from symdims import _validation
from symdims.inference.names import defined_values
from symdims.inference.premises import Premises
from symdims.inference.shapes import Shapes
from symdims.inference.spelling import Spelling
from symdims.passes._annotate import annotate, record_assumptions
from symdims.rewriting.editor import Editor

_MAX_ROUNDS = 10


def read_only_shapes(model: ir.Model, premises: Premises) -> Shapes:
    """Of `model` itself, or of a sorted copy if its nodes are out of order."""
    if not _validation.check(model):
        model = ir.from_proto(ir.to_proto(model))
        _sort(model)
    return Shapes(model, premises)


def shapes_for_writing(model: ir.Model, premises: Premises) -> tuple[Shapes, bool]:
    """Every refusal comes before the first change. Also tells whether the model had to be sorted."""
    if _validation.check(model):
        return Shapes(model, premises), False
    order = [(graph, list(graph)) for graph in _graphs(model)]
    _sort(model)
    try:
        return Shapes(model, premises), True
    except BaseException:
        for graph, nodes in order:
            graph.extend(nodes)
        raise


def rewrite(before: Shapes, steps: Sequence[Callable[[Editor], None]]) -> tuple[Shapes, bool]:
    """Run `steps` until a fresh inference gives them nothing more to do, so that a second run changes nothing."""
    model, shapes = before.model, before
    modified = False
    if before.from_declaration:  # a declaration may use an alias whose value is about to go
        modified = annotate(before, Spelling(before))
    if _prepare(model):
        shapes, modified = Shapes(model, before.premises), True
    for _ in range(_MAX_ROUNDS):
        editor = Editor(shapes)
        for step in steps:
            step(editor)
        if not editor.edits:
            break
        record_assumptions(shapes)
        shapes, modified = Shapes(model, before.premises), True
    return shapes, annotate(shapes, Spelling(shapes)) or modified


def _prepare(model: ir.Model) -> bool:
    """Inline functions, and let initializers be constants without being inputs."""
    modified = bool(model.functions)
    if model.functions:
        for function in model.functions.values():  # the inliner would copy these names to every call
            for value in defined_values(function):
                value.shape = None if value.const_value is None else value.shape
        common.InlinePass()(model)
        common.RemoveUnusedFunctionsPass()(model)
        common.RemoveUnusedOpsetsPass()(model)
    if model.ir_version < 4:
        common.RemoveInitializersFromInputsPass()(model)
        model.ir_version, modified = 4, True
    return modified


def _graphs(model: ir.Model) -> list[ir.Graph]:
    roots = [model.graph, *(function.graph for function in model.functions.values())]
    return [graph for root in roots for graph in (root, *root.subgraphs())]


def _sort(model: ir.Model) -> None:
    common.TopologicalSortPass()(model)

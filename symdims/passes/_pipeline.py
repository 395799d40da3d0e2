"""The steps that the passes share."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir
from onnx_ir.passes import common

from symdims import _validation
from symdims._inference.annotations import Annotations
from symdims._inference.premises import Premises
from symdims._inference.result import Inference
from symdims._rewriting.editor import Editor
from symdims._simplify import simplify
from symdims.fusions._driver import Fuser
from symdims.passes._annotate import annotate, forget_function_shapes, record_assumptions

Steps = Sequence[Callable[[Editor], None]]

_MAX_ROUNDS = 10


def snapshot(model: ir.Model) -> ir.Model:
    """A checked and sorted copy that shares the weights."""
    old_order = _sort(model)
    try:
        return model.clone()
    finally:
        _restore(old_order)


def read_only_shapes(model: ir.Model, premises: Premises) -> Inference:
    """Of `model` itself, or of a sorted copy if its nodes are out of order."""
    return Inference(model if _validation.check(model) else snapshot(model), premises)


def infer_for_writing(model: ir.Model, premises: Premises) -> tuple[Inference, bool]:
    """Whatever symdims refuses, it refuses here, before any change. Also tells whether nodes had to be sorted."""
    old_order = _sort(model)
    try:
        return Inference(model, premises), bool(old_order)
    except BaseException:
        _restore(old_order)
        raise


def all_steps(fuser: Fuser) -> Steps:
    return simplify, fuser.run, simplify


def rewrite(before: Inference, steps: Steps) -> tuple[Annotations, bool]:
    """Run `steps` until a fresh inference gives them nothing more to do, so that a second run changes nothing.

    Then annotate the model. Also tells whether it changed.
    """
    model, shapes = before.model, before
    # A declaration may use an alias whose value is about to go.
    modified = bool(before.from_declaration) and annotate(Annotations(before))
    if _prepare(model):
        shapes, modified = Inference(model, before.premises), True
    for _ in range(_MAX_ROUNDS):
        editor = Editor(shapes)
        for step in steps:
            step(editor)
        if not editor.edits:
            break
        record_assumptions(shapes, shapes.metadata.formulas)
        shapes, modified = Inference(model, before.premises), True
    after = Annotations(shapes)
    return after, annotate(after) or modified


def _prepare(model: ir.Model) -> bool:
    """Inline functions, and let initializers be constants without being inputs."""
    modified = bool(model.functions)
    if model.functions:
        forget_function_shapes(model)
        common.InlinePass()(model)
        model.functions.clear()
        common.RemoveUnusedOpsetsPass()(model)
    if model.ir_version < 4:
        common.RemoveInitializersFromInputsPass()(model)
        model.ir_version, modified = 4, True
    return modified


def _sort(model: ir.Model) -> dict[ir.Graph, list[ir.Node]]:
    """Check `model`. If its nodes are out of order, sort them and return the order they had."""
    if _validation.check(model):
        return {}
    roots = [model.graph, *(function.graph for function in model.functions.values())]
    old_order = {graph: list(graph) for root in roots for graph in (root, *root.subgraphs())}
    common.TopologicalSortPass()(model)
    return old_order


def _restore(order: dict[ir.Graph, list[ir.Node]]) -> None:
    for graph, nodes in order.items():
        graph.extend(nodes)

"""The steps that the passes share."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import onnx_ir as ir
from onnx_ir.passes import common

from symdims import _validation
from symdims._graphs import defined_values
from symdims._inference.annotations import Annotations
from symdims._inference.hazards import Hazards
from symdims._inference.premises import Premises
from symdims._inference.result import Inference
from symdims._moves import MOVES
from symdims._ort.guards import GUARDS, withheld_shapes
from symdims._rewriting.context import Context
from symdims._rewriting.editor import Editor
from symdims._rewriting.functions import inline_functions
from symdims._rewriting.shadowing import rename_shadowing
from symdims._rewriting.worklist import Log, Stage, names_in, settle
from symdims._simplify import LAST_SIMPLIFICATIONS, SIMPLIFICATIONS
from symdims._transforms.dynamic.apply import free
from symdims._transforms.dynamic.request import resolve
from symdims._transforms.keep import keep
from symdims._transforms.pack.apply import pack
from symdims.fusions._rules import FUSIONS
from symdims.passes._annotate import annotate, forget_function_shapes, record_assumptions
from symdims.passes._interface import freeze, rename
from symdims.passes._opset import convert

ALL_STAGES = (*SIMPLIFICATIONS, FUSIONS, MOVES, *LAST_SIMPLIFICATIONS)
FIRST_OPSET = 7  # older operators broadcast by other rules


def snapshot(model: ir.Model) -> ir.Model:
    """Return a checked and sorted copy that shares the weights."""
    old_order = _sort(model)
    try:
        return model.clone()
    finally:
        _restore(old_order)


def read_only_shapes(model: ir.Model, premises: Premises) -> Inference:
    """Infer `model` itself, or a sorted copy if its nodes are out of order."""
    return Inference(model if _validation.check(model) else snapshot(model), premises)


def adapt(model: ir.Model, context: Context) -> bool:
    """Give a checked and sorted model the interface and the opset that the user asked for. Tells whether it changed."""
    before = len(model.graph.inputs), model.opset_imports.get("")
    if context.opset is not None and context.opset != before[1]:
        convert(prepared(model), context.opset)
    if context.freeze:
        freeze(model)
    if context.keep:
        keep(model, context.keep, allow_empty=context.premises.allow_empty)
    request = resolve(model, context.dynamic_axes)
    if request.sizes:
        free(prepared(model), request, allow_empty=context.premises.allow_empty)
    if context.renames:
        rename(model, context.renames)
    after = len(model.graph.inputs), model.opset_imports.get("")
    return bool(request.sizes or context.renames or context.keep) or before != after


def infer_for_writing(model: ir.Model, context: Context) -> tuple[Inference, bool]:
    """Adapt and infer the model, or refuse before any change. Also tells whether the model had to change."""
    if context.renames or context.freeze or context.keep or context.dynamic_axes or context.opset is not None:
        trial = snapshot(model)
        adapt(trial, context)
        Inference(trial, context.premises)
    old_order = _sort(model)
    try:
        is_adapted = adapt(model, context)
        return Inference(model, context.premises), is_adapted or bool(old_order)
    except BaseException:
        _restore(old_order)
        raise


@contextmanager
def infer_for_rewriting(model: ir.Model, context: Context) -> Iterator[tuple[Inference, bool]]:
    """As `infer_for_writing`. If the block then raises, the model gets back all that it had at the start.

    A rewrite can meet a fault that no earlier check has seen. The nodes and values are then equal copies.
    """
    backup = snapshot(model)
    inferred = infer_for_writing(model, context)
    try:
        yield inferred
    except BaseException:
        model.graph = backup.graph
        model.ir_version = backup.ir_version
        model.functions.clear()
        model.functions.update(backup.functions)
        model.metadata_props.clear()
        model.metadata_props.update(backup.metadata_props)
        raise


def annotations_of(inferred: Inference, context: Context) -> Annotations:
    return Annotations(inferred, plain=context.plain_names, withheld=withheld_shapes(inferred))


def rewrite(inferred: Inference, context: Context, stages: Sequence[Stage]) -> tuple[Annotations, Log, bool]:
    """Run `stages` until a fresh inference gives them nothing more to do, so that a second run changes nothing.

    Then guard the model against its runtime, and annotate it. Also tells whether it changed.
    """
    model, premises = inferred.model, context.premises
    # What the user said, a declaration that uses an alias, and a fresh name go into the model before a node goes.
    is_special = premises.dims or premises.assume or inferred.from_declaration or inferred.origins
    modified = bool(is_special) and annotate(Annotations(inferred, plain=context.plain_names))
    premises = Premises(allow_empty=premises.allow_empty)
    is_prepared = bool(stages) and _prepare(model)
    is_renamed = rename_shadowing(model.graph)
    if is_prepared or is_renamed:
        inferred, modified = Inference(model, premises), True
    log = Log(context.edits_per_node * sum(1 for _ in defined_values(model.graph)))
    inlines = "branches" in names_in(stages) and "branches" not in context.skip
    editor = None
    while True:
        editor = Editor(inferred, context, Hazards(inferred, live_only=inlines).frozen, editor)
        log.misses.clear()
        settle(editor, stages if editor.opset >= FIRST_OPSET else (), log)
        if not editor.edits and context.pack:
            pack(editor, log)
        if not editor.edits:
            break
        log.edits_left -= len(editor.positions)  # rules may also undo each other once a round
        record_assumptions(inferred, inferred.metadata.formulas)
        rename_shadowing(model.graph)
        inferred, modified = Inference(model, premises), True
    editor.budget.record(inferred.metadata)
    log.edits_left = len(editor.positions)
    settle(editor, [GUARDS] if editor.opset >= FIRST_OPSET else (), log)
    after = annotations_of(inferred, context)
    return after, log, annotate(after) or modified or bool(editor.edits)


def prepared(model: ir.Model) -> ir.Model:
    """Return the same model, without functions and with one value for each name."""
    _prepare(model)
    rename_shadowing(model.graph)
    return model


def _prepare(model: ir.Model) -> bool:
    """Inline functions, and let initializers be constants without being inputs."""
    modified = bool(model.functions)
    if model.functions:
        forget_function_shapes(model)
        inline_functions(model)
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

"""The functions, the passes and the command line share these steps: check, transform, infer, rewrite."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

import onnx_ir as ir
from onnx_ir.passes import common

from symdims._errors import SymdimsError
from symdims._graph import validation
from symdims._graph.walks import defined_values
from symdims._inference.annotate import annotate, record_assumptions
from symdims._inference.annotations import Annotations
from symdims._inference.assumptions import UserAssumptions
from symdims._inference.result import Inference
from symdims._ort.guards import GUARDS, withheld_shapes
from symdims._ort.hazards import Hazards, hidden_shapes
from symdims._ort.local_weights import localize_conv_weights
from symdims._report.failure import SizesRefused, first_failure
from symdims._rewriter.editor import Editor
from symdims._rewriter.functions import inline_functions
from symdims._rewriter.options import Options
from symdims._rewriter.shadowing import rename_shadowing
from symdims._rewriter.worklist import Log, Stage, names_in, run_to_fixpoint
from symdims._simplify import LAST_SIMPLIFICATIONS, SIMPLIFICATIONS
from symdims._simplify.moves import MOVES
from symdims._transforms.cut import cut
from symdims._transforms.dynamic.apply import free
from symdims._transforms.dynamic.request import resolve
from symdims._transforms.freeze import freeze
from symdims._transforms.keep import keep
from symdims._transforms.opset.converter import convert
from symdims._transforms.opset.downgrade import downgrade
from symdims._transforms.pack.apply import pack
from symdims._transforms.rename import rename
from symdims.fusions._rules import AFTER_PACKING, FUSIONS

ALL_STAGES = (*SIMPLIFICATIONS, FUSIONS, MOVES, *LAST_SIMPLIFICATIONS)
PADDING = "padding"  # This is the name by which to skip the packing that needs no flag.
SKIPPABLE = (*names_in(ALL_STAGES), PADDING)
FIRST_OPSET = 7  # Older operators broadcast by other rules.


def snapshot(model: ir.Model) -> ir.Model:
    """Return a checked and sorted copy that shares the weights."""
    old_order = _sort(model)
    try:
        return model.clone()
    finally:
        _restore(old_order)


def read_only_shapes(model: ir.Model, user_assumptions: UserAssumptions) -> Inference:
    """Infer `model` itself, or a sorted copy if its nodes are out of order."""
    if not validation.check(model):
        model = snapshot(model)
    return Inference(model, user_assumptions)


def infer_as_stated(model: ir.Model, user_assumptions: UserAssumptions) -> Inference:
    """Infer a sorted model. If it refuses the pins, the error names the first node that cannot run at them."""
    try:
        return Inference(model, user_assumptions)
    except SymdimsError:
        failure = None
        if user_assumptions.dims:
            with suppress(SymdimsError):  # The pins are not at fault, or not for a node's sake.
                failure = first_failure(Inference(model, replace(user_assumptions, dims={})), user_assumptions.dims)
        if failure is None or failure.node is None:
            raise
        pins = ", ".join(repr(f"{name}={size}") for name, size in user_assumptions.dims.items())
        raise SizesRefused(f"{pins} contradicts the model", failure) from None


def apply_transforms(model: ir.Model, options: Options) -> bool:
    """Give a checked and sorted model the interface and opset of `options`. Return whether it changed."""
    input_count = len(model.graph.inputs)
    opset = model.opset_imports.get("")
    allow_empty = options.user_assumptions.allow_empty
    if options.freeze:  # This comes first, since the conversion checks what the runtime will know at load.
        freeze(model)
    if options.opset is not None and options.opset > (opset or 0):  # An older one waits for `rewrite`.
        inline_functions(model)
        convert(model, options.opset)
    if options.keep:
        keep(model, options.keep, allow_empty=allow_empty)
    if options.cut:
        cut(model, options.cut)
    request = resolve(model, options.dynamic_axes)
    if request.sizes:
        inline_functions(model)
        free(model, request, allow_empty=allow_empty)
    if options.renames:
        rename(model, options.renames)
    if request.sizes or options.renames or options.keep or options.cut:
        return True
    return len(model.graph.inputs) != input_count or model.opset_imports.get("") != opset


def infer_for_writing(model: ir.Model, options: Options) -> tuple[Inference, bool]:
    """Transform and infer the model, or refuse before any change. Also return whether it changed."""
    changes_interface = options.renames or options.freeze or options.keep or options.cut or options.dynamic_axes
    if changes_interface or options.opset is not None:
        # A transform may refuse halfway, so it is tried on a copy first.
        trial = snapshot(model)
        apply_transforms(trial, options)
        infer_as_stated(trial, options.user_assumptions)
    old_order = _sort(model)
    try:
        is_transformed = apply_transforms(model, options)
        return infer_as_stated(model, options.user_assumptions), is_transformed or bool(old_order)
    except BaseException:
        _restore(old_order)
        raise


@contextmanager
def infer_for_rewriting(model: ir.Model, options: Options) -> Iterator[tuple[Inference, bool]]:
    """Do what `infer_for_writing` does, and restore the model if the `with` block raises.

    A rewrite can meet a fault that no earlier check has seen. The nodes and values are then equal copies.
    """
    backup = snapshot(model)
    inferred = infer_for_writing(model, options)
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


def annotations_of(inferred: Inference, options: Options) -> Annotations:
    """Return the shapes to write, without those on which ONNX Runtime would go wrong."""
    return Annotations(inferred, withheld_shapes(inferred), plain=options.plain_names)


def rewrite(inferred: Inference, options: Options, stages: Sequence[Stage]) -> tuple[Annotations, Log, bool]:
    """Run `stages` until a fresh inference gives them nothing more to do, so that a second run changes nothing.

    Then guard the model against its runtime, and annotate it. Return the annotations, the log, and
    whether the model changed.
    """
    model = inferred.model
    user_assumptions = options.user_assumptions
    modified = False
    # A later inference could not find these again once nodes are gone, so the model must hold them.
    if user_assumptions.dims or user_assumptions.assume or inferred.from_declaration or inferred.origins:
        modified = annotate(Annotations(inferred, hidden_shapes(inferred), plain=options.plain_names))
    user_assumptions = UserAssumptions(allow_empty=user_assumptions.allow_empty)

    is_prepared = inline_functions(model) if stages else rename_shadowing(model.graph)
    if is_prepared:
        inferred = Inference(model, user_assumptions)
        modified = True

    log = Log(options.edits_per_node * len(list(defined_values(model.graph))))
    if options.opset is not None and options.opset < model.opset_imports.get("", 0):
        # What simplifying removes needs no older form. The fusions wait, since they depend on the opset.
        editor, _ = _run_rounds(inferred, replace(options, pack=False), SIMPLIFICATIONS, log)
        downgrade(editor.inferred, options, options.opset)
        inferred = Inference(model, user_assumptions)
        log = Log(options.edits_per_node * len(list(defined_values(model.graph))))
        modified = True
    editor, is_edited = _run_rounds(inferred, options, stages, log)

    log.edits_left = len(editor.positions)
    _run_if_supported(editor, [GUARDS], log)
    if stages and options.target.blocked_convolutions:
        modified |= localize_conv_weights(model)
    after = annotations_of(editor.inferred, options)
    return after, log, annotate(after) or modified or is_edited or bool(editor.edits)


def _run_rounds(inferred: Inference, options: Options, stages: Sequence[Stage], log: Log) -> tuple[Editor, bool]:
    """Rewrite and infer until a round changes nothing. Return its editor, and whether an earlier one did."""
    model = inferred.model
    user_assumptions = UserAssumptions(allow_empty=options.user_assumptions.allow_empty)
    modified = False
    inlines = "branches" in names_in(stages) and "branches" not in options.skip
    packs_by_default = options.target.skips_padding and MOVES in stages and PADDING not in options.skip
    editor = None
    while True:
        editor = Editor(inferred, options, Hazards(inferred, live_only=inlines).frozen, editor)
        log.misses.clear()
        _run_if_supported(editor, stages, log)
        if not editor.edits and (options.pack or packs_by_default):
            pack(editor, log)
        if not editor.edits and FUSIONS in stages:
            _run_if_supported(editor, [AFTER_PACKING], log)
        if not editor.edits:
            break
        log.edits_left -= len(editor.positions)  # Rules may also undo each other once a round.
        record_assumptions(inferred, inferred.metadata.formulas)
        rename_shadowing(model.graph)
        inferred = Inference(model, user_assumptions)
        modified = True
    editor.budget.record(inferred.metadata)
    return editor, modified


def _run_if_supported(editor: Editor, stages: Sequence[Stage], log: Log) -> None:
    if editor.opset >= FIRST_OPSET:
        run_to_fixpoint(editor, stages, log)


def _sort(model: ir.Model) -> dict[ir.Graph, list[ir.Node]]:
    """Check `model`. If its nodes are out of order, sort them and return the order they had."""
    if validation.check(model):
        return {}
    old_order = {}
    for root in (model.graph, *(function.graph for function in model.functions.values())):
        for graph in (root, *root.subgraphs()):
            old_order[graph] = list(graph)
    common.TopologicalSortPass()(model)
    return old_order


def _restore(order: dict[ir.Graph, list[ir.Node]]) -> None:
    for graph, nodes in order.items():
        graph.extend(nodes)  # This moves each node to the end.

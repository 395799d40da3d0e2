"""This module holds the steps of `stream`: simplify, derive the reach, split, and optimize both parts."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import onnx_ir as ir

from symdims._algebra.condition import at_least, condition_symbols, show_condition
from symdims._algebra.expr import Atom, symbol, symbols
from symdims._cost.model import CostModel
from symdims._errors import SymdimsError
from symdims._inference.annotations import Annotations
from symdims._inference.assumptions import UserAssumptions, list_dims
from symdims._inference.facts import NONEMPTY_BASES
from symdims._inference.result import Inference
from symdims._ops.registry import is_barrier
from symdims._pipeline import ALL_STAGES, PADDING, apply_transforms, rewrite, snapshot
from symdims._report.costs import cache_per_token
from symdims._rewriter.context import GraphFacts
from symdims._rewriter.editor import Editor
from symdims._rewriter.functions import inline_functions
from symdims._rewriter.options import Options
from symdims._rewriter.worklist import Log
from symdims._simplify import SIMPLIFICATIONS
from symdims._transforms.opset.converter import convert
from symdims._transforms.records.stream import StreamRecord
from symdims._transforms.stream.apply import FIRST_STREAM_OPSET, split
from symdims._transforms.stream.biases import count_bias_from_the_start
from symdims._transforms.stream.reach import Reach
from symdims._transforms.stream.recurrences import drop_zero_state
from symdims._transforms.stream.timeline import NotStreamable
from symdims.fusions._attention.softmax import respell_softmax

# These give attention and recurrences the forms in which they can be proved causal.
_RESPELLINGS = {"stream": [respell_softmax, count_bias_from_the_start, drop_zero_state]}


class Streamed(NamedTuple):
    once: ir.Model | None
    step: ir.Model
    annotations: Annotations  # These two are the step's.
    log: Log


def streamed(original: ir.Model, dim: str, options: Options) -> Streamed:
    """Return new models that share the weights of `original`, which is only read."""
    if not isinstance(dim, str):
        raise SymdimsError(f'the dim to stream is a name, such as "seq", not {dim!r}')
    step = snapshot(original)
    apply_transforms(step, options)
    try:
        once = split(_reach(step, dim, options))
    except SymdimsError as error:
        raise SymdimsError(f"cannot stream {dim!r}: {error}") from None

    # The models now hold the pins and the assumptions.
    allow_empty = options.user_assumptions.allow_empty
    options = dataclasses.replace(options, user_assumptions=UserAssumptions(allow_empty=allow_empty))
    options = dataclasses.replace(options, skip=options.skip | {PADDING})  # A step's mask is that of one piece.
    if once is not None:
        rewrite(Inference(once, options.user_assumptions), options, ALL_STAGES)
    return Streamed(once, *_optimized_step(step, options))


def _reach(model: ir.Model, dim: str, options: Options) -> Reach:
    """Simplify the model, which removes most of an exporter's idioms, and derive the reach."""
    given = options.user_assumptions
    if options.pack:
        raise SymdimsError("a packed model joins the positions of all rows, so ask for one of the two")
    if dim in given.dims:
        raise SymdimsError(f"it is pinned to {given.dims[dim]}")
    before = Inference(model, given)
    if dim not in before.input_dims:
        raise SymdimsError(f"it is not an input dim; {list_dims(before.input_dims)}")
    if before.metadata.changes_of(StreamRecord):
        raise SymdimsError("this is a step model already")
    if options.opset is not None and options.opset < FIRST_STREAM_OPSET:
        raise SymdimsError(f"a step model needs opset {FIRST_STREAM_OPSET} or later")
    if model.opset_imports.get("", FIRST_STREAM_OPSET) < FIRST_STREAM_OPSET:
        inline_functions(model)
        convert(model, FIRST_STREAM_OPSET)

    is_nonempty = show_condition((at_least(symbol(dim), 1),))
    assumptions = dataclasses.replace(given, assume=(*given.assume, is_nonempty))
    plain = dataclasses.replace(options, user_assumptions=assumptions, plain_names=False)
    annotations, _, _ = rewrite(Inference(model, assumptions), plain, (*SIMPLIFICATIONS, _RESPELLINGS))
    _open_barriers(model.graph)
    inferred = Inference(model, UserAssumptions(allow_empty=given.allow_empty))
    reach = Reach(GraphFacts(Editor(inferred, plain)), dim)
    try:
        reach.derive()
    except NotStreamable:
        if cache_per_token(CostModel(inferred), annotations) is not None:
            raise SymdimsError("the model has a cache already") from None
        raise
    return reach


def _open_barriers(graph: ir.Graph) -> None:
    """Turn each guard's barrier into an Identity, which a proof sees through. Both results are guarded anew."""
    for node in filter(is_barrier, graph):
        node.op_type = "Identity"
        node.attributes.clear()


def _optimized_step(step: ir.Model, options: Options) -> tuple[ir.Model, Annotations, Log]:
    """Optimize the step model.

    The first state is empty. If a rewrite has assumed otherwise, start again and assume nothing.
    """
    inferred = Inference(step.clone(), options.user_assumptions)
    annotations, log, _ = rewrite(inferred, options, ALL_STAGES)
    if _assumes_state(annotations.inferred):
        options = dataclasses.replace(options, user_assumptions=UserAssumptions(allow_empty=True))
        annotations, log, _ = rewrite(Inference(step, options.user_assumptions), options, ALL_STAGES)
    return annotations.inferred.model, annotations, log


def _assumes_state(inferred: Inference) -> bool:
    state_dims: set[Atom] = set()
    other_dims: set[Atom] = set()
    for value in inferred.model.graph.inputs:
        dims = state_dims if (value.name or "").startswith("past.") else other_dims
        dims.update(atom for dim in inferred[value].shape or () for atom in symbols(dim))
    for fact in inferred.facts:
        names = condition_symbols(fact.condition)
        if fact.basis in NONEMPTY_BASES and names & (state_dims - other_dims):
            return True
    return False

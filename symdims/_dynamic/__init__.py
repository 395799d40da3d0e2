"""Make axes of a fixed-size model dynamic."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import onnx_ir as ir
from onnx_ir.passes import common

from symdims._algebra.condition import evaluate, show_condition
from symdims._algebra.expr import symbol
from symdims._dynamic.batch import free_batch, refuse_baked_batch, refuse_measured_batch
from symdims._dynamic.lengths import free_lengths
from symdims._dynamic.preparing import BEFORE_BATCH, BEFORE_LENGTHS, simplified
from symdims._dynamic.request import Request
from symdims._dynamic.sketch import Refused, title
from symdims._dynamic.walk import with_names
from symdims._inference.facts import Basis
from symdims._inference.premises import Metadata
from symdims._inference.result import Inference
from symdims._rewriting.plan import Declined
from symdims._transforms.records.dynamic import DynamicRecord, FreedBatch, FreedDim

_MANY = 1009
FIRST_OPSET = 8  # for Expand


def free(model: ir.Model, request: Request) -> None:
    """`model` is sorted and has no functions. A refusal leaves it half changed."""
    with _freeing(*request.sizes):
        if model.opset_imports.get("", FIRST_OPSET) < FIRST_OPSET:
            raise Refused(f"that takes opset {FIRST_OPSET}: ask for a newer opset too")
    guesses: list[str] = []
    if request.lengths:
        with _freeing(*request.lengths):
            guesses = _free_lengths(model, request)
    batches = []
    for name in request.batches:
        with _freeing(name):
            blocks, outputs = _free_batch(model, request, name)
        batches.append(FreedBatch(name, request.sizes[name], _input_axes(model, request, name), blocks, outputs))
    lengths = [FreedDim(name, size, _input_axes(model, request, name)) for name, size in request.lengths.items()]
    stored = Metadata.read(model)
    stored.changes.append(DynamicRecord(tuple(batches), tuple(lengths), tuple(guesses)))
    stored.write(model)


def _input_axes(model: ir.Model, request: Request, name: str) -> dict[str, list[int]]:
    inputs = {value.name for value in model.graph.inputs}
    return {value: list(own) for value, own in request.only(name).items() if value in inputs}


@contextmanager
def _freeing(*names: str) -> Iterator[None]:
    try:
        yield
    except Refused as refusal:
        raise Refused(f"cannot free {' and '.join(map(repr, names))}: {refusal}", refusal.needs) from None
    except Declined as declined:  # at an input or an output, where there is no node to name
        raise Refused(f"cannot free {' and '.join(map(repr, names))}: {declined.reason}") from None


def _free_lengths(model: ir.Model, request: Request) -> list[str]:
    for name, size in request.lengths.items():
        if size < 2:
            raise Refused(f"{name!r} was exported at {size}, where a length cannot be told from a broadcast")
    walk = free_lengths(simplified(model, BEFORE_LENGTHS), request.only(*request.lengths), request.lengths)
    facts = [fact for fact in walk.inferred.facts if fact.basis in (Basis.EXPORT, Basis.NONEMPTY)]
    model.graph = walk.model.graph
    _finish(model, [(fact.basis, show_condition(fact.condition)) for fact in facts])
    return walk.guesses


def _free_batch(model: ir.Model, request: Request, name: str) -> tuple[dict[str, int], dict[str, int]]:
    names, graph = request.only(name), model.graph
    if any(len(axes) > 1 for axes in names.values()) or request.batches[name] == 0:
        raise Refused("a batch has at least one row, and is one axis of each input")
    refuse_measured_batch(model, names, name)
    site = simplified(model, BEFORE_BATCH)
    refuse_baked_batch(site, request.batches[name])
    axes, wanted = ({x: min(names[x.name]) for x in each if x.name in names} for each in (graph.inputs, graph.outputs))
    blocks, outputs = free_batch(site, symbol(name), axes, wanted)
    with_names(model, names)
    _finish(model, [(Basis.NONEMPTY, f"{name} >= 1")])
    after = Inference(model)  # a map that promised too much would show here
    pinning = (fact.node for fact in after.facts if fact.node and evaluate(fact.condition, {name: _MANY}) is False)
    if node := next(pinning, None) if isinstance(after.table().simplify(symbol(name)), int) else None:
        raise Refused(f"{title(node)} only runs at one batch")
    return blocks, outputs


def _finish(model: ir.Model, assumptions: Sequence[tuple[Basis, str]]) -> None:
    common.RemoveUnusedNodesPass()(model)
    stored = Metadata.read(model)
    stored.assumptions = list(dict.fromkeys([*stored.assumptions, *assumptions]))
    stored.write(model)

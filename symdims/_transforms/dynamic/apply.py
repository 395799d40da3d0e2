"""Make axes of a fixed-size model dynamic: first the lengths, and then each batch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import onnx_ir as ir
from onnx_ir.passes import common

from symdims._algebra.condition import evaluate, show_condition
from symdims._algebra.expr import symbol
from symdims._inference.assumptions import Metadata
from symdims._inference.facts import Basis
from symdims._inference.result import Inference
from symdims._rewriter.plan import Declined
from symdims._transforms.dynamic.building import CannotFree, describe, name_axes
from symdims._transforms.dynamic.preparing import BEFORE_BATCH, BEFORE_LENGTHS, simplified
from symdims._transforms.dynamic.request import AxesRequest
from symdims._transforms.dynamic_batch.traversal import free_batch, refuse_baked_batch, refuse_measured_batch
from symdims._transforms.dynamic_length.propagation import free_lengths
from symdims._transforms.records.dynamic import DynamicRecord, FreedBatch, FreedDim

FIRST_OPSET = 8  # The new nodes include Expand.
_LARGE_BATCH = 1009


def free(model: ir.Model, request: AxesRequest, *, allow_empty: bool = False) -> None:
    """Free the requested axes of a sorted model without functions. A refusal leaves it half changed."""
    with _freeing(*request.sizes):
        if model.opset_imports.get("", FIRST_OPSET) < FIRST_OPSET:
            raise CannotFree(f"that takes opset {FIRST_OPSET}: ask for a newer opset too")
    fix_axes(model, request)
    # The export shows nothing about a size of 0. With `allow_empty`, that is a limit and no assumption.
    basis = Basis.EXPORT if allow_empty else Basis.NONEMPTY
    guesses: tuple[str, ...] = ()
    if request.lengths:
        with _freeing(*request.lengths):
            guesses = _free_lengths(model, request, basis)
    batches = []
    for name in request.batches:
        with _freeing(name):
            batches.append(_free_batch(model, request, name, basis))
    lengths = [FreedDim(name, size, _input_axes(model, request, name)) for name, size in request.lengths.items()]
    stored = Metadata.read(model)
    stored.changes.append(DynamicRecord(tuple(batches), tuple(lengths), guesses))
    stored.write(model)


def fix_axes(model: ir.Model, request: AxesRequest) -> None:
    """Declare the exported size on the axes to free. A pinned dim then is like any other fixed one."""
    for value in model.graph.inputs:
        for axis, name in request.names.get(value.name or "", {}).items():
            if value.shape is not None:
                value.shape = value.shape.copy()
                value.shape[axis] = request.sizes[name]


def _input_axes(model: ir.Model, request: AxesRequest, name: str) -> dict[str, list[int]]:
    inputs = {value.name for value in model.graph.inputs}
    return {value: list(axes) for value, axes in request.only(name).items() if value in inputs}


@contextmanager
def _freeing(*names: str) -> Iterator[None]:
    """Start the message of a refusal with the names that cannot be freed."""
    start = f"cannot free {' and '.join(map(repr, names))}"
    try:
        yield
    except CannotFree as refusal:
        raise CannotFree(f"{start}: {refusal}", refusal.needs) from None
    except Declined as declined:  # This happens at an input or an output, where there is no node to name.
        raise CannotFree(f"{start}: {declined.reason}") from None


def _free_lengths(model: ir.Model, request: AxesRequest, nonempty_basis: Basis) -> tuple[str, ...]:
    """Free all lengths together, and return what was guessed."""
    for name, size in request.lengths.items():
        if size < 2:
            raise CannotFree(f"{name!r} was exported at {size}, where a length cannot be told from a broadcast")
    context = simplified(model, BEFORE_LENGTHS)
    walk = free_lengths(context, request.only(*request.lengths), request.lengths, request.smallest)
    model.graph = walk.model.graph
    bases = {Basis.EXPORT: Basis.EXPORT, Basis.NONEMPTY: nonempty_basis}
    facts = [fact for fact in walk.inferred.facts if fact.basis in bases]
    _finish(model, [(bases[fact.basis], show_condition(fact.condition)) for fact in facts])
    return tuple(dict.fromkeys(walk.guesses))


def _free_batch(model: ir.Model, request: AxesRequest, name: str, nonempty_basis: Basis) -> FreedBatch:
    names, size = request.only(name), request.batches[name]
    if size == 0 or any(len(axes) > 1 for axes in names.values()):
        raise CannotFree("a batch has at least one row, and is one axis of each input")
    refuse_measured_batch(model, names, name)
    context = simplified(model, BEFORE_BATCH)
    refuse_baked_batch(context, size)
    axes = {value: min(own) for value, own in names.items()}
    blocks, output_axes = free_batch(context, size, symbol(name), axes)
    name_axes(model, names)
    _finish(model, [(nonempty_basis, f"{name} >= 1")])

    # If an axis map has promised too much, some node now pins the batch.
    inferred = Inference(model)
    if isinstance(inferred.table().simplify(symbol(name)), int):
        for fact in inferred.facts:
            if fact.node and evaluate(fact.condition, {name: _LARGE_BATCH}) is False:
                raise CannotFree(f"{describe(fact.node)} only runs at one batch")
    return FreedBatch(name, size, _input_axes(model, request, name), blocks, output_axes)


def _finish(model: ir.Model, assumptions: Sequence[tuple[Basis, str]]) -> None:
    """Remove the nodes that were replaced, and store the assumptions in the model."""
    common.RemoveUnusedNodesPass()(model)
    stored = Metadata.read(model)
    stored.assumptions = list(dict.fromkeys([*stored.assumptions, *assumptions]))
    stored.write(model)

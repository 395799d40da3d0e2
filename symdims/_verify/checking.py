"""This module holds the steps of a verification, in order."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from symdims._errors import SymdimsError
from symdims._files.conversion import ModelSource, to_ir
from symdims._files.formats import read_proto
from symdims._graph import validation as _validation
from symdims._inference.assumptions import UserAssumptions, checked_sizes
from symdims._inference.declared import declared_dims
from symdims._inference.result import Inference
from symdims._pipeline import read_only_shapes, snapshot
from symdims._transforms.records.base import NoReference, Record
from symdims._transforms.records.dynamic import DynamicRecord
from symdims._verify.comparison.expectations import TrialMaker
from symdims._verify.comparison.pair import ModelPair, Transforms
from symdims._verify.copies import Copies, scratch_folder
from symdims._verify.inner_inputs import with_inner_inputs
from symdims._verify.inputs.budget import Budget, Memory
from symdims._verify.inputs.feeds import as_list, checked_feeds, given_outputs, required_inputs
from symdims._verify.inputs.input_space import InputSpace
from symdims._verify.inputs.trials import given_sizes
from symdims._verify.pieces import StreamedModels, stream_record
from symdims._verify.result import Gaps, Unverifiable, Verification
from symdims._verify.runtime import Runtime
from symdims._verify.streams import compare_pieces, lengths_to_cut
from symdims._verify.verdict import Comparison


def verify(
    original: ModelSource,
    rewritten: ModelSource | tuple[ModelSource | None, ModelSource],
    feeds: Mapping[str, Any] | Iterable[Mapping[str, Any]] | None = None,
    *,
    dims: Mapping[str, int] | None = None,
) -> Verification:
    """Run both models in ONNX Runtime, compare their outputs, and check the dims that `rewritten` declares.

    Args:
        original: An `ir.Model`, a `ModelProto` or a path. It is left unchanged.
        rewritten: The same, made by symdims or by any other tool. It may be the `(once, step)` of
            `stream`, which then runs on each input in several ways of cutting it.
        feeds: A mapping of input names to arrays, or a sequence of such mappings. The key "=NAME" holds what
            the output NAME must be. Without feeds, inputs are made up at several sizes.
        dims: The input dims that were pinned on purpose. Any other that `rewritten` fixes is then a mismatch.

    Raises:
        SymdimsError: A model cannot be read, or the original does not accept the feeds.
    """
    budget = Budget() if feeds is None else None
    old = _as_model(original)
    streamed = None
    if isinstance(rewritten, tuple | list) and len(rewritten) == 2:
        once, step = rewritten
        streamed = StreamedModels(None if once is None else _as_model(once), _as_model(step))
    else:
        new = _as_model(rewritten)
        if stream_record(new) and not stream_record(old):
            streamed = StreamedModels(None, new)
    if streamed is not None:
        new = streamed.as_one_model(old)
    if not _validation.check(new):
        new = snapshot(new)  # This sorts the nodes.
    try:
        old = with_inner_inputs(old, new)
        transforms = Transforms(old, new)
    except NoReference as reason:
        return Verification("not verified", str(reason))
    change = _interface_change(old, new, transforms.outputs)
    if change:
        return Verification("mismatch", change)

    old = _with_freed_axes_fixed(old, transforms.records)
    pins = None
    if dims is not None:
        freed = {name for record in transforms.records for name in record.new_dims()}
        pins = {name: size for name, size in checked_sizes(dims).items() if name not in freed}
    space = InputSpace(read_only_shapes(_with_outputs_of(old, new), UserAssumptions()), new, pins)
    try:
        result = _compare(space, new, transforms, feeds, budget, streamed)
    except Unverifiable as reason:
        return Verification("not verified", str(reason))
    if result and dims is None and space.fixed:
        taken = ", ".join(dict.fromkeys(f"{axis.old}={axis.new}" for axis in space.fixed))
        return dataclasses.replace(result, message=f"{result.message}; the rewritten model takes only {taken}")
    return result


def _with_freed_axes_fixed(old: ir.Model, records: Sequence[Record]) -> ir.Model:
    """A dim that was dynamic in name only is declared with the one size at which the original is a reference."""
    fixed = old
    for record in records:
        if not isinstance(record, DynamicRecord):
            continue
        for dim in (*record.batches, *record.lengths):
            for index, value in enumerate(old.graph.inputs):
                declared = declared_dims(fixed.graph.inputs[index]) or []
                axes = [axis for axis in dim.axes.get(value.name or "", ()) if axis < len(declared)]
                if all(isinstance(declared[axis], int) for axis in axes):
                    continue
                if fixed is old:
                    fixed = snapshot(old)
                sizes = [dim.size if axis in axes else each for axis, each in enumerate(declared)]
                fixed.graph.inputs[index].shape = ir.Shape(sizes)
    return fixed


def _compare(
    space: InputSpace,
    new: ir.Model,
    transforms: Transforms,
    feeds: Any,
    budget: Budget | None,
    streamed: StreamedModels | None,
) -> Verification:
    """Run both models on the given feeds, or on made-up ones, and return the verdict."""
    old = space.shapes.model
    narrowing = space.narrowing()
    if narrowing:
        return Verification("mismatch", narrowing)
    try:
        new_shapes = Inference(new, UserAssumptions(allow_empty=True))
    except SymdimsError:
        new_shapes = None  # ONNX Runtime will say why.
    # After a transform, the rewritten model may take feeds that the original does not.
    fed_space = InputSpace(new_shapes, new) if transforms.records and new_shapes else space
    given = []
    if feeds is not None:
        feeds = as_list(feeds)
        checked = checked_feeds(fed_space.shapes.model.graph, feeds)
        given_sizes(fed_space, checked)  # This refuses a feed that breaks an assumption.
        given = list(zip(checked, given_outputs(new.graph, feeds)))

    with scratch_folder() as folder, Runtime(folder, modest=not given) as runtime:
        memory = Memory(space.shapes, modest=not given)
        copies = Copies(old, folder), Copies(new, folder)
        pair = ModelPair(*copies, space.shapes, new_shapes, transforms, runtime)
        gaps = Gaps()
        maker = TrialMaker(pair, space, fed_space, memory, gaps)
        lengths = [] if streamed is None else lengths_to_cut(streamed, space)
        trials = maker.given(given) if budget is None else maker.made_up(budget, lengths)
        if streamed is not None:
            return compare_pieces(streamed, pair, trials, space, budget, gaps)
        return Comparison(pair, trials, space, memory, budget, gaps).verdict()


def _as_model(source: ModelSource) -> ir.Model:
    if isinstance(source, ir.Model):
        return source
    model = to_ir(source)
    # The IR has one shape for an input that is also an output. Take the input's, which callers are held to.
    passed_on = {value.name: value for value in model.graph.inputs if value.is_graph_output()}
    if passed_on:
        proto = source if isinstance(source, onnx.ModelProto) else read_proto(Path(source))
        for info in proto.graph.input:
            if info.name in passed_on:
                passed_on[info.name].shape = ir.serde.deserialize_type_proto_for_shape(info.type)
    return model


def _interface_change(old: ir.Model, new: ir.Model, wanted_outputs: list[str]) -> str | None:
    wanted_inputs = [value.name for value in required_inputs(old.graph)]
    inputs = [value.name for value in required_inputs(new.graph)]
    if inputs != wanted_inputs:
        return f"the rewritten model's inputs are {inputs} instead of {wanted_inputs}"
    outputs = [value.name for value in new.graph.outputs]
    if outputs != wanted_outputs:
        return f"the rewritten model's outputs are {outputs} instead of {wanted_outputs}"
    kept = {value.name for value in new.graph.inputs}
    lost = [value.name for value in old.graph.inputs if value.name not in kept]
    if lost and old.ir_version > 3:
        return f"the rewritten model lacks the input {lost[0]!r}, whose default a caller may override"
    return None


def _with_outputs_of(old: ir.Model, new: ir.Model) -> ir.Model:
    """Return `old` with its tensors of these names as outputs. No node changes."""
    if [value.name for value in old.graph.outputs] == [value.name for value in new.graph.outputs]:
        return old
    old = snapshot(old)
    by_name = {value.name: value for node in old.graph for value in node.outputs}
    by_name |= {value.name: value for value in old.graph.outputs}
    old.graph.outputs.clear()
    for output in new.graph.outputs:
        value = by_name[output.name]
        value.type = value.type or output.type
        old.graph.outputs.append(value)
    return old

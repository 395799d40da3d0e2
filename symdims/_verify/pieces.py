"""Call a step model piece by piece, as its user would. Verification and the benchmark share this."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from symdims._algebra.condition import at_least, show_condition
from symdims._algebra.expr import symbol
from symdims._errors import SymdimsError
from symdims._inference.assumptions import Metadata, declared_shapes
from symdims._inference.facts import Basis
from symdims._transforms.records.cut import CutRecord
from symdims._transforms.records.stream import StreamRecord
from symdims._verify.inputs.feeds import Feed, array_shapes

RunModel = Callable[[Feed], list[Any]]


def stream_record(model: ir.Model) -> StreamRecord | None:
    """Return the record of a step model, or None for any other model."""
    records = Metadata.read(model).changes_of(StreamRecord)
    return records[-1] if records else None


class StreamedModels:
    """These are the two results of `stream`."""

    def __init__(self, once: ir.Model | None, step: ir.Model) -> None:
        record = stream_record(step)
        if record is None:
            raise SymdimsError("the second of the two models is no step model that `stream` has made")
        self.once = once
        self.step = step
        self.record = record

    def as_one_model(self, original: ir.Model) -> ir.Model:
        """Return a model that cannot run, with the inputs, outputs and assumptions that both have together."""
        step = self.step.graph
        given = {value.name for value in self.once.graph.outputs} if self.once else set()
        given.update(f"past.{name}" for name in self.record.state)
        if self.record.looks_ahead:
            given.add("last")
        taken = {value.name: value for value in (self.once.graph.inputs if self.once else ())}
        taken.update({value.name: value for value in step.inputs if value.name not in given})
        cuts = Metadata.read(self.step).changes_of(CutRecord)
        dropped = {name for record in cuts for name in record.dropped}
        originals = {value.name: value for value in original.graph.inputs if value.name not in dropped}
        for name in taken.keys() - originals.keys():
            if str(name).startswith("once."):
                raise SymdimsError(f"the step model takes {name!r}, so give its once model too")
        inputs = [_like(value) for value in (originals | taken).values()]
        outputs = [_like(value) for value in step.outputs if value.name in self.record.output_axes]
        node = ir.node("Stream", inputs, domain="symdims", outputs=outputs)
        graph = ir.Graph(inputs, outputs, nodes=[node], opset_imports={**step.opset_imports, "symdims": 1})
        for value in inputs:
            if value.const_value is not None:
                graph.register_initializer(value)
        model = ir.Model(graph, ir_version=self.step.ir_version)

        # The step's own assumptions about the dim are about one piece, and must hold for each.
        metadata = Metadata.read(self.step)
        is_nonempty = show_condition((at_least(symbol(self.record.dim), 1),))
        metadata.assumptions += Metadata.read(self.once).assumptions if self.once else []
        metadata.assumptions += [(Basis.USER, text) for text in (*self.record.constraints, is_nonempty)]
        metadata.write(model)
        return model

    def length(self, feed: Feed) -> int:
        name, axis = next(iter(self.record.inputs.items()))
        return int(feed[name].shape[axis])

    def piece(self, feed: Feed, start: int, end: int) -> Feed:
        """Return `feed` with only these positions of the streamed inputs."""
        axes = self.record.inputs
        return feed | {name: feed[name].take(range(start, end), axis) for name, axis in axes.items()}

    def once_feed(self, feed: Feed) -> Feed:
        assert self.once is not None
        return _taken_by(self.once, feed)

    def with_once(self, feed: Feed, run_once: RunModel) -> Feed:
        """Return `feed` together with the outputs of the once model."""
        if self.once is None:
            return feed
        return feed | _by_name(self.once, run_once(self.once_feed(feed)))

    def calls(self, feed: Feed, ends: Sequence[int], run_step: RunModel) -> Iterator[tuple[Feed, Feed]]:
        """Yield the inputs and the outputs of each call. `feed` comes from `with_once`."""
        state = self._first_state(feed)
        for start, end in zip([0, *ends], ends):
            is_last = np.array(end == self.length(feed))
            inputs = _taken_by(self.step, {"last": is_last} | self.piece(feed, start, end) | state)
            outputs = _by_name(self.step, run_step(inputs))
            state = {f"past.{name}": outputs[f"present.{name}"] for name in self.record.state}
            yield inputs, outputs

    def joined(self, feed: Feed, ends: Sequence[int], run_step: RunModel) -> Feed:
        """Return the outputs for the whole input, when it is cut into pieces that end at `ends`."""
        parts: dict[str, list[Any]] = {name: [] for name in self.record.output_axes}
        for _, outputs in self.calls(feed, ends, run_step):
            for name, found in parts.items():
                found.append(outputs[name])
        axes = self.record.output_axes
        return {
            name: parts[name][-1] if axis is None else np.concatenate(parts[name], axis) for name, axis in axes.items()
        }

    def _first_state(self, feed: Feed) -> Feed:
        declared = declared_shapes(self.step.graph.inputs)
        sizes: dict[int | str | None, int] = {}
        shapes = array_shapes(feed)
        for name, dims in declared.items():
            sizes.update(zip(dims, shapes.get(name, ())))
        state = {}
        for value in self.step.graph.inputs:
            name = value.name or ""
            if name.startswith("past.") and name not in feed and value.dtype is not None:
                shape = [dim if isinstance(dim, int) else sizes.get(dim, 0) for dim in declared[name]]
                state[name] = np.zeros(shape, value.dtype.numpy())
        return state


def _like(value: ir.Value) -> ir.Value:
    return ir.Value(name=value.name, type=value.type, shape=value.shape, const_value=value.const_value)


def _taken_by(model: ir.Model, feed: Feed) -> Feed:
    return {value.name: feed[value.name] for value in model.graph.inputs if value.name and value.name in feed}


def _by_name(model: ir.Model, outputs: Sequence[Any]) -> Feed:
    return {value.name or "": output for value, output in zip(model.graph.outputs, outputs)}

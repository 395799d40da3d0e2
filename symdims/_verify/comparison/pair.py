"""This module holds the two models of a verification, and derives what the second must give."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx_ir as ir

from symdims._graph.walks import defined_values
from symdims._inference.assumptions import Metadata, declared_shapes
from symdims._inference.result import Inference
from symdims._transforms.records import composed
from symdims._transforms.records.base import NoReference, Record, Run, Shapes
from symdims._verify.comparison.differences import Tolerances
from symdims._verify.copies import Copies
from symdims._verify.inputs.feeds import Feed, array_shapes
from symdims._verify.runtime import Failed, Runtime


class Transforms:
    """The transforms that lie between two models. There may be none."""

    def __init__(self, original: ir.Model, rewritten: ir.Model) -> None:
        before = Metadata.read(original).changes
        after = Metadata.read(rewritten).changes
        self.records: list[Record] = []
        if after[: len(before)] == before:
            self.records = after[len(before) :]
        self._old_outputs = [value.name or "" for value in original.graph.outputs]
        self._inner = [value.name for node in original.graph for value in node.outputs if value.name]
        self.outputs = list(self._applied_to(dict).outputs)  # The names that the rewritten model must have.

    def expected(self, feed: Feed, run: Callable[[Feed], list[Any]]) -> list[Any]:
        """Return what the rewritten model must give. `run` gives the original's tensors named in `outputs`.

        Any further results of `run` are passed on. Raises `Failed` if the original cannot say.
        """
        further: list[Any] = []

        def by_name(feed: Feed) -> dict[str, Any]:
            results = run(feed)
            further[:] = results[len(self.outputs) :]
            return dict(zip(self.outputs, results))

        try:
            tensors = self._applied_to(by_name)(feed)
        except NoReference as reason:
            raise Failed(str(reason)) from None
        return [tensors[name] for name in self.outputs] + further

    def _applied_to(self, compute: Callable[[Feed], dict[str, Any]]) -> Run:
        return composed(self.records, Run(compute, self._old_outputs, self._inner))


@dataclass
class ModelPair:
    """Both models are ready to run. The original's outputs are the tensors that the rewritten one's come from."""

    original: Copies
    rewritten: Copies
    shapes: Inference  # Of the original.
    rewritten_shapes: Inference | None  # None if inference refuses the model.
    transforms: Transforms
    runtime: Runtime

    @cached_property
    def tolerances(self) -> Tolerances:
        return Tolerances(self.shapes)

    @cached_property
    def has_float16(self) -> bool:
        values = defined_values(self.shapes.model.graph)
        return any(self.shapes[value].dtype is ir.DataType.FLOAT16 for value in values)

    @cached_property
    def declared_inputs(self) -> Shapes:
        """The rewritten model declares these shapes for its inputs."""
        return declared_shapes(self.rewritten.model.graph.inputs)

    def unconfirmed(self, compared: Sequence[Feed]) -> Iterator[tuple[Record, str]]:
        """Yield each transform that is still in doubt once the outputs match for these feeds, and why."""
        for record in self.transforms.records:
            doubt = record.unconfirmed(compared, self.declared_inputs)
            if doubt:
                yield record, doubt

    def original_takes(self, feed: Feed) -> bool:
        return _has_fixed_sizes(feed, declared_shapes(self.original.model.graph.inputs))

    def rewritten_takes(self, feed: Feed) -> bool:
        return _has_fixed_sizes(feed, self.declared_inputs)

    def expected_runs(self, path: Path, feeds: Sequence[Feed], **options: bool) -> list[list[Any] | Failed]:
        """Return what the rewritten model must give for each feed, by the copy of the original at `path`."""
        return self.runtime.run_all(path, feeds, through=self.transforms.expected, **options)


def _has_fixed_sizes(feed: Feed, inputs: Shapes) -> bool:
    """True if `feed` has the sizes that `inputs` declare as numbers."""
    for name, shape in array_shapes(feed).items():
        for dim, size in zip(inputs.get(name, ()), shape):
            if isinstance(dim, int) and dim != size:
                return False
    return True

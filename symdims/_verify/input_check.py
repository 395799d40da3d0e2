"""Check whether a model takes the user's inputs: first by their shapes, and then by running it."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from symdims._algebra.expr import symbols
from symdims._cost.model import CostModel
from symdims._graph.walks import all_nodes
from symdims._inference.annotations import Annotations
from symdims._inference.assumptions import UserAssumptions
from symdims._inference.first_pass import FirstPass
from symdims._inference.result import Inference
from symdims._ort.hazards import hidden_shapes
from symdims._report.costs import cost_of
from symdims._report.describe import port_of
from symdims._report.failure import first_failure, real_operands, sizes_of
from symdims._report.records import Failure, InputCheck, node_ref
from symdims._rewriter.functions import inlined_copy
from symdims._sizes.solver import size_at
from symdims._verify.copies import Copies, scratch_folder
from symdims._verify.inputs.feeds import Feed, array_shapes, checked_feeds
from symdims._verify.result import Unverifiable
from symdims._verify.runtime import Failed, Runtime

_NUMBERED_NODE = re.compile(r"\w+ node\. Name:'[^']*#(\d+)'\s*")


def check_inputs(inferred: Inference, feeds: Sequence[Mapping[str, Any]]) -> list[InputCheck]:
    """Say for each feed why it fails, or what it gives and costs."""
    checked = checked_feeds(inferred.model.graph, feeds)
    with scratch_folder() as folder, Runtime(folder) as runtime:
        return list(map(_InputChecker(inferred, runtime).check, checked))


def _sizes_from_data(real: FirstPass, arrays: Sequence[Any]) -> dict[str, int]:
    """Read the sizes that depend on data off the real outputs: 3072 for `256*n` shows that n is 12."""
    sizes = {}
    for value, array in zip(real.model.graph.outputs, arrays):
        if not isinstance(array, np.ndarray):
            continue
        for dim, size in zip(real[value].shape or (), array.shape):
            for name in symbols(dim):
                factor = size_at(dim, {name.name: 1})
                if factor and dim == factor * name.dim:
                    sizes[name.name] = size // factor
    return sizes


class _InputChecker:
    """It loads the model when the first feed gets as far as a run."""

    def __init__(self, inferred: Inference, runtime: Runtime) -> None:
        self._inferred = inferred
        self._runtime = runtime
        self._model = inlined_copy(inferred.model)
        self._nodes = all_nodes(self._model.graph)

    def check(self, feed: Feed) -> InputCheck:
        shapes = array_shapes(feed)
        sizes = sizes_of(self._inferred, shapes)
        failure = first_failure(self._inferred, sizes, shapes)
        if failure is not None:
            return InputCheck(sizes, failure)

        real = FirstPass(self._model, UserAssumptions(), shapes)
        annotations = Annotations(real, hidden_shapes(real))
        outputs = tuple(port_of(value, annotations) for value in self._model.graph.outputs)
        fits = InputCheck(sizes, None, outputs, cost_of(CostModel(real), annotations))
        # No shape shows an index past a table, a limit inside a branch, or a size that depends on data.
        if self._load_error is not None:
            return replace(fits, not_run=self._load_error)
        try:
            arrays = self._runtime.run(feed, seconds=math.inf)
        except Unverifiable as error:
            return replace(fits, not_run=str(error))
        except Failed as error:
            return InputCheck(sizes, self._failure(str(error), real))
        ports = []
        for port, array in zip(outputs, arrays):
            ports.append(replace(port, shape=array.shape) if isinstance(array, np.ndarray) else port)
        costs = CostModel(real).at(_sizes_from_data(real, arrays))
        return replace(fits, outputs=tuple(ports), cost=cost_of(costs, annotations))

    @cached_property
    def _load_error(self) -> str | None:
        """Load a copy whose nodes are numbered, since the runtime's errors name them. Return why that fails."""
        numbered = self._model.clone()
        for number, node in enumerate(all_nodes(numbered.graph)):
            node.name = f"#{number}"
        try:
            self._runtime.open(Copies(numbered, self._runtime.folder).bare)
        except (Failed, Unverifiable) as error:
            message = re.sub(r"#(\d+)", self._name_of, str(error))
            return f"ONNX Runtime does not load the model: {message}"
        return None

    def _name_of(self, number: re.Match[str]) -> str:
        index = int(number[1])
        return node_ref(self._nodes[index]).name if index < len(self._nodes) else number[0]

    def _failure(self, message: str, real: FirstPass) -> Failure:
        """Read ONNX Runtime's error. It names an If or a Loop first, and the node that failed in it last."""
        matches = list(_NUMBERED_NODE.finditer(message))
        if not matches:
            return Failure(reason=message)
        node = self._nodes[int(matches[-1][1])]
        return Failure(node_ref(node), message[matches[-1].end() :], real_operands(node, real, self._inferred))

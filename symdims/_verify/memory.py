"""Tell from the inferred shapes whether a run will fit in memory."""

from __future__ import annotations

import math
import os
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache

import onnx_ir as ir

from symdims._algebra.expr import Dim
from symdims._files.tensor_slots import tensor_slots
from symdims._graphs import subgraphs
from symdims._inference.result import Inference
from symdims._verify.result import Unverifiable
from symdims._verify.space import Sizes, size_at

_MODEST_BYTES = 400 * 10**6
_PER_WEIGHT_BYTE = 4
_ASSUMED_MACHINE_BYTES = 16 * 10**9


class Memory:
    """A check that nobody asked for stays in proportion to the model. A user's inputs may take half the machine."""

    def __init__(self, shapes: Inference, *, modest: bool) -> None:
        self._shapes = shapes
        self._estimate: Callable[..., _Estimate] = cache(lambda *sizes: _Estimate(shapes, dict(sizes)))
        self._computed = [value for node in shapes.model.graph.all_nodes() for value in node.outputs]
        self._weights = weights = weight_bytes(shapes.model)
        self._budget = _machine_bytes() // 2 - weights
        if self._budget <= 0:
            raise Unverifiable(f"the model is too large: its weights take {_amount(weights)}, over half the memory")
        if modest:
            self._budget = min(self._budget, max(_MODEST_BYTES, _PER_WEIGHT_BYTE * weights))

    def work(self, sizes: Sizes) -> int:
        """The bytes that a run reads as weights or computes, by which runs are ranked."""
        return self._weights + self._estimate(*sizes.items()).total(self._computed)

    def objection(self, sizes: Sizes, kept: Iterable[ir.Value] = ()) -> str | None:
        """Why a run does not fit, if it also has to keep these values to its end."""
        estimate = self._estimate(*sizes.items())
        needed = estimate.peak(self._shapes.model.graph) + estimate.total(kept)
        if needed <= self._budget:
            return None
        return f"the model is too large: a run needs about {_amount(needed)}, and the limit is {_amount(self._budget)}"


class _Estimate:
    def __init__(self, shapes: Inference, sizes: Sizes) -> None:
        self._shapes, self._sizes = shapes, sizes
        self._size = cache(self._least_size)

    def total(self, values: Iterable[ir.Value]) -> int:
        return sum(map(self._bytes, values))

    def peak(self, graph: ir.Graph) -> int:
        """The most bytes alive at once, if each tensor is freed after its last use."""
        uses = Counter(value for node in graph for value in node.inputs)
        alive = peak = sum(self._bytes(value) for value in graph.inputs if value.const_value is None)
        for node in graph:
            alive += sum(map(self._bytes, node.outputs))
            peak = max(peak, alive + max(map(self.peak, subgraphs(node)), default=0))
            uses.subtract(node.inputs)
            for value in {*node.inputs, *node.outputs}:
                if value and not uses[value] and not value.is_graph_output():
                    if (producer := value.producer()) is not None and producer.graph is graph:
                        alive -= self._bytes(value)
        return peak

    def _bytes(self, value: ir.Value) -> int:
        tensor = self._shapes[value]
        if tensor.shape is None:
            return 0
        width = 32 if tensor.dtype in (None, ir.DataType.STRING) else tensor.dtype.bitwidth
        return math.prod(map(self._size, tensor.shape)) * width // 8

    def _least_size(self, dim: Dim) -> int:
        size = size_at(dim, self._sizes)
        return 1 if size is None else max(size, 0)


def weight_bytes(model: ir.Model) -> int:
    return sum(slot.tensor.nbytes for slot in tensor_slots(model))


def _machine_bytes() -> int:
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError, OSError):
        return _ASSUMED_MACHINE_BYTES


def _amount(count: int) -> str:
    return f"{count // 10**6:,} MB" if count < 10**10 else f"{count // 10**9:,} GB"

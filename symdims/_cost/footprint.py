"""The resident memory that running a model on ONNX Runtime's CPU provider takes, with a margin."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache, cached_property, partial

import onnx_ir as ir

from symdims._algebra.expr import Expr
from symdims._cost.heap import Heap
from symdims._cost.loaded import as_loaded
from symdims._cost.meter import Meter, list_bytes, weight_bytes, weight_lists
from symdims._cost.session import Runs, buffer_plan
from symdims._errors import SymdimsError
from symdims._graphs import all_nodes, defined_values
from symdims._inference.premises import Premises

_RUNTIME_BYTES, _BYTES_PER_NODE = 28 << 20, 8 << 10  # the library's own pages, and a session's records
_BYTES_PER_KEY = 96
_WEIGHT_MARGIN, _BUFFER_MARGIN = 1.03, 1.05
_PACKING = (
    "MatMul",
    "Gemm",
    "Attention",
    "LSTM",
    "GRU",
    "QLinearConv",
    "ConvTranspose",
)  # they repack weights


class Footprint:
    def __init__(self, meter: Meter) -> None:
        self._original = meter
        self._values = {value.name: value for value in defined_values(meter.inferred.model.graph)}
        self._plan = cache(buffer_plan)

    @cached_property
    def _loaded(self) -> Meter:
        inferred = self._original.inferred
        return Meter(as_loaded(inferred.model, Premises(allow_empty=inferred.premises.allow_empty)))

    @cached_property
    def fixed(self) -> int:
        """What does not depend on sizes. The runtime keeps a packed copy of a weight that other kernels also read."""
        model = self._loaded.inferred.model
        weights = [value for graph in model.graphs() for value in graph.initializers.values()]
        shared = sum(v.const_value.nbytes * _further_copies(v) for v in weights if v.const_value is not None)
        nodes = sum(_BYTES_PER_NODE + _attribute_copies(node) for node in all_nodes(model.graph))
        return _RUNTIME_BYTES + nodes + int(_WEIGHT_MARGIN * (weight_bytes(model) + shared))

    def at(self, sizes: Mapping[str, int]) -> int:
        original = self._original.at(sizes)
        loaded = self._loaded.at(self._translated(original))

        def size(value: ir.Value) -> int:
            """By the runtime's graph, or else by the value of that name in the model."""
            for meter, known in ((loaded, value), (original, self._values.get(value.name))):
                meter.uncounted.clear()
                if known is not None and isinstance(count := meter.bytes(known), int) and not meter.uncounted:
                    return count
            raise SymdimsError(f"cannot tell what fits: the input dims give no bound for the size of {value.name!r}")

        graph, heap = loaded.inferred.model.graph, Heap(loaded, size)
        inputs = sum(size(value) + heap.held(value) for value in graph.inputs if not value.is_initializer())
        runs = Runs(loaded, partial(self._plan, loaded.inferred), size)
        return self.fixed + inputs + int(_BUFFER_MARGIN * (runs.resident() + heap.peak(graph)))

    def _translated(self, original: Meter) -> dict[str, int]:
        """The sizes under the names of the runtime's graph, which may differ where the model has none."""
        inferred, sizes = self._loaded.inferred, {}
        for value in inferred.model.graph.inputs:
            old = original.inferred[self._values[value.name]].shape if value.name in self._values else None
            for dim, known in zip(inferred[value].shape or (), map(original.sized, old or ())):
                if isinstance(dim, Expr) and dim.atom and not dim.atom.args and isinstance(known, int):
                    sizes[dim.atom.name] = known
        return sizes


def _further_copies(weight: ir.Value) -> int:
    packers = [use.idx > 0 and any(word in use.node.op_type for word in _PACKING) for use in weight.uses()]
    return sum(packers) - all(packers) if any(packers) else 0


def _attribute_copies(node: ir.Node) -> int:
    """Data in attributes is held three times over. A kernel that looks up keys also puts them in a hash table."""
    tensors = [each.value for each in node.attributes.values() if each.type is ir.AttributeType.TENSOR]
    lists = weight_lists(node)
    counts = [len(each.value) for each in lists] + [tensor.size for tensor in tensors]
    keys = sum(counts) if any(word in node.op_type for word in ("Encoder", "Mapper", "Vectorizer")) else 0
    return 2 * (sum(map(list_bytes, lists)) + sum(tensor.nbytes for tensor in tensors)) + _BYTES_PER_KEY * keys

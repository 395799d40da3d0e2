"""The memory that a run on ONNX Runtime's CPU provider takes beside the buffers in its arena."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from symdims._algebra.expr import Dim
from symdims._cost.meter import Meter, lifetimes
from symdims._errors import SymdimsError
from symdims._graphs import op_name
from symdims._inference.costs import STRING_BYTES, bytes_of
from symdims._inference.tensor import Sequence, Tensor

# The second of each pair is for the Python object of an input or an output. A text has up to 31 bytes.
_PER_ITEM = 640, 240  # a tensor in a list, with the arena's least chunk
_PER_TEXT = 48, 88
_PER_MAP, _PER_ENTRY = 256, 176
_TRAIL = 3  # times its last size, for the chunks that a growing buffer has left behind


class Heap:
    def __init__(self, meter: Meter, size: Callable[[ir.Value], int]) -> None:
        self._meter, self._size = meter, size

    def peak(self, graph: ir.Graph) -> int:
        return _most(graph, self.held, self._during)

    def held(self, value: ir.Value) -> int:
        """The small objects that a value is made of."""
        info, node = self._meter.inferred.info(value), value.producer()
        is_port = value.graph is self._meter.inferred.model.graph and (node is None or value.is_graph_output())
        texts = self._size(value) // STRING_BYTES if info.dtype is ir.DataType.STRING else 0
        items = self._items(info, value) if isinstance(info, Sequence) else 0
        if node is not None and node.op_type == "ZipMap":
            key = sum(_PER_TEXT) if "classlabels_strings" in node.attributes else 0
            return items * _PER_MAP + self._size(value) // 4 * (_PER_ENTRY + key)
        copies = texts * STRING_BYTES if is_port and node is None else 0  # each run converts the input anew
        return copies + texts * sum(_PER_TEXT[: 1 + is_port]) + items * sum(_PER_ITEM[: 1 + is_port])

    def _items(self, sequence: Sequence, value: ir.Value) -> int:
        """Where the length has no bound, each element may be an item."""
        count = 0 if sequence.length is None else self._meter.bounded(sequence.length, value.graph)
        count = count if isinstance(count, int) else self._size(value) // bytes_of(Tensor(sequence.dtype), 1)
        assert isinstance(count, int)
        return count

    def _during(self, node: ir.Node) -> int:
        """A loop keeps a tensor for each turn and scan output. A result stands in for an unknown size."""
        meter, bodies = self._meter, self._meter.branches(node)
        inner = max(map(self.peak, bodies), default=0)
        if op_name(node) != "Loop":
            return inner + (own if isinstance(own := meter.heap(node), int) else self._size(node.outputs[0]))
        scanned = node.outputs[len(node.inputs[2:]) :]
        kept = _PER_ITEM[0] * sum(self._count(meter.bounds.turns(node)[0], value) for value in scanned)
        return inner + kept + _TRAIL * sum(_most(body, self._if_varying) for body in bodies)

    def _if_varying(self, value: ir.Value) -> int:
        varies = any(map(self._meter.bounds.depends_on_data, self._meter.inferred[value].shape or ()))
        return self._size(value) if varies else 0

    def _count(self, amount: Dim, value: ir.Value) -> int:
        if isinstance(count := self._meter.bounded(amount, value.graph), int):
            return count
        raise SymdimsError(f"cannot tell what fits: the input dims give no bound for the length of {value.name!r}")


def _most(graph: ir.Graph, held: Callable[[ir.Value], int], during: Callable[[ir.Node], int] = lambda _: 0) -> int:
    alive = most = 0
    for node, made, freed in lifetimes(graph):
        alive += sum(map(held, made))
        most = max(most, alive + during(node))
        alive -= sum(map(held, freed))
    return most

"""The memory that a session of ONNX Runtime's CPU provider takes to run a graph that it has already optimized."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence

import onnx_ir as ir

from symdims._cost.arena import Arena, Event, block_size
from symdims._cost.meter import Meter, lifetimes
from symdims._graphs import op_name
from symdims._inference.costs import has_recent_kernels
from symdims._inference.declared import declared_dims
from symdims._inference.result import Inference

_VIEWS = {"Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity"}
_OVERWRITES = {  # the input whose buffer a kernel may write its result to
    **dict.fromkeys(("Relu", "LeakyRelu", "Elu", "Selu", "Celu", "Sigmoid", "HardSigmoid", "Tanh", "Softplus"), 0),
    **dict.fromkeys(("Softsign", "Clip", "Cast", "Trilu", "ScatterND", "ScatterElements"), 0),
    **dict.fromkeys(("com.microsoft.nchwc.Conv", "com.microsoft.FusedConv"), 3),
}
_TRIALS, _FIRST_REGIONS = 24, (1 << 20, 1 << 20, 1 << 24)

Step = tuple[ir.Node, list[ir.Value], list[ir.Value]]


def buffer_plan(inferred: Inference, graph: ir.Graph) -> list[Step]:
    """Like `lifetimes`, but of buffers, each of which goes by its first value.

    The runtime hands a buffer on to a later value that it knows to have the same shape, and holds it in between.
    """

    known = _known_shapes(inferred, graph)
    overwrites = _OVERWRITES | ({"Softmax": 0, "LogSoftmax": 0} if has_recent_kernels() else {})

    def kind_of(value: ir.Value) -> Hashable:
        dims, dtype = known.get(value) or declared_dims(value), inferred[value].dtype
        if dims is None or None in dims or dtype is None or dtype is ir.DataType.STRING:
            return value
        return dtype.bitwidth, *dims

    steps = list(lifetimes(graph))
    buffers: dict[ir.Value, ir.Value] = {}
    tenants = Counter[ir.Value]()
    vacant: defaultdict[Hashable, list[ir.Value]] = defaultdict(list)
    last: dict[ir.Value, ir.Node] = {}
    for node, made, freed in steps:
        for value in made:
            name, kind = op_name(node), kind_of(value)
            source = dict(enumerate(node.inputs)).get(0 if name in _VIEWS else overwrites.get(name, -1))
            if value.is_graph_output():
                buffer = value
            elif source and name in _VIEWS:
                buffer = buffers.get(source, source)
            elif source in freed and source and tenants[buffers[source]] == 1 and kind_of(source) == kind:
                buffer = buffers[source]
            else:
                buffer = vacant[kind].pop() if vacant[kind] else value
            buffers[value] = buffer
            if buffer not in buffers:  # an input, a weight or an outer value, which is never vacant
                tenants[buffer] += 1
            tenants[buffer] += 1
        for value in freed:
            tenants[buffer := buffers[value]] -= 1
            if not tenants[buffer]:
                vacant[kind_of(buffer)].append(buffer)
                last[buffer] = node
    ends = defaultdict(list)
    for buffer, node in last.items():
        ends[node].append(buffer)
    return [(node, [value for value in made if buffers[value] is value], ends[node]) for node, made, _ in steps]


def _known_shapes(inferred: Inference, graph: ir.Graph) -> dict[ir.Value, Sequence[object] | None]:
    """The runtime declares no shapes for the values that it adds. One that keeps an operand's has what that has.

    Of a standard operator, it may have inferred all.
    """
    known: dict[ir.Value, Sequence[object] | None] = {}
    for node in graph:
        for value in node.outputs:
            alike = (x for x in node.inputs if x and inferred[x].shape == inferred[value].shape)
            if value.shape is None and (source := next(alike, None)):
                known[value] = known.get(source) or declared_dims(source)
            elif value.shape is None and not node.domain:
                known[value] = [dim if isinstance(dim, int) else str(dim) for dim in inferred[value].shape or ()]
    return known


class Runs:
    """The allocations of a session's first run, and of a later one at the same sizes."""

    def __init__(self, meter: Meter, plan: Callable[[ir.Graph], list[Step]], size: Callable[[ir.Value], int]) -> None:
        self._meter, self._plan, self._size = meter, plan, size
        graph = meter.inferred.model.graph
        self._both = [*self._events(graph, patterned=False), *self._events(graph, patterned=True)]

    def resident(self) -> int:
        """A little more or less decides whether a buffer fits a region, so this is the worst of several alignments."""
        worst = 0
        for trial in range(_TRIALS):
            arena, scale = Arena(_FIRST_REGIONS[trial % len(_FIRST_REGIONS)]), 2 ** (trial / _TRIALS - 0.5)
            arena.play((key, int(size * scale)) for key, size in self._both)
            worst = max(worst, int(arena.resident / scale))
        return worst

    def _events(self, graph: ir.Graph, *, patterned: bool) -> Iterator[Event]:
        """With a pattern, one block holds every buffer but the outputs and the scratch."""
        steps = self._plan(graph)
        inner = {value for _, _, freed in steps for value in freed}
        order = (value for _, made, freed in steps for value in (*made, *freed) if value in inner)
        block: list[Event] = [(graph, block_size(map(self._buffer, order)))] if patterned else []
        yield from block
        for node, made, freed in steps:
            yield from (self._buffer(value) for value in made if not (patterned and value in inner))
            yield from (scratch := [((node, index), size) for index, size in enumerate(self._scratch(node))])
            for branch in self._meter.branches(node):
                yield from self._events(branch, patterned=patterned)
                yield from () if op_name(node) == "If" or patterned else self._events(branch, patterned=True)
            yield from scratch
            yield from () if patterned else map(self._buffer, freed)
        yield from block
        yield from (self._buffer(value) for _, made, _ in steps for value in made if value not in inner)

    def _scratch(self, node: ir.Node) -> list[int]:
        """A loop holds the results of its turns until it joins them. A result stands in for an unknown size."""
        if op_name(node) in ("Loop", "Scan"):
            return [self._size(value) for value in node.outputs if value.name]
        return [size if isinstance(size, int) else self._size(node.outputs[0]) for size in self._meter.scratch(node)]

    def _buffer(self, value: ir.Value) -> Event:
        return value, self._size(value)

"""Build the nodes of the step model beside the original's, with the state that they need."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from symdims._algebra.expr import Dim, exact_quotient, maximum, minimum, private_symbol, symbol
from symdims._algebra.printer import show
from symdims._errors import SymdimsError
from symdims._graph.walks import op_name
from symdims._ops.tensor import DataType
from symdims._rewriter.context import operand, optional_operand
from symdims._rewriter.matching import copy_node, padded
from symdims._rewriter.plan import Operand, Planned, ints, new
from symdims._transforms.node_writer import NodeWriter
from symdims._transforms.stream.buffers import Signal, is_never_empty, positions_to_keep
from symdims._transforms.stream.layouts import cache_layout, is_recomputed, own_layout
from symdims._transforms.stream.reach import Reach
from symdims._transforms.stream.schedule import ScheduledSizes
from symdims._transforms.stream.timeline import Clock, Span, Spans
from symdims._transforms.stream.trends import is_at_most

COUNT = private_symbol("count")  # The input positions of all earlier calls.
LAST = private_symbol("last")  # It is 1 in the last call, and 0 before.
# These kernels fail on an empty tensor, and frames may be their rows or channels.
# The recurrent ones end the process, and so does TopK in ONNX Runtime 1.20.
_NEED_ROWS = (
    *("LSTM", "GRU", "RNN", "TopK"),
    *("Attention", "MultiHeadAttention", "ConvTranspose", "InstanceNormalization", "GroupNormalization", "DFT"),
    *("MaxPool", "AveragePool", "LpPool", "GlobalMaxPool", "GlobalAveragePool", "GlobalLpPool"),
)


@dataclass
class State:
    """A state is one tensor that a call hands to the next. It starts as zeros, and a dim of its own starts at 0."""

    name: str
    past: ir.Value
    present: Operand | None = None  # Whoever asks for a state sets this.


class StepBuilder:
    """In the step's formulas, the streamed dim is the length of the piece."""

    def __init__(self, reach: Reach) -> None:
        self.reach = reach
        self.facts = reach.facts
        self.writer = NodeWriter(self.facts.model.graph, self.facts.opset, "stream")
        self.sizes = ScheduledSizes(self.writer, [COUNT, LAST])
        self.states: list[State] = []
        self.last = ir.val("last", DataType.BOOL, [])
        count = self.writer.write(new("Identity", ints([0])))
        self._count_reader = self.facts.model.graph[-1]  # `outputs` gives it its source, once all states are known.
        self._values: dict[tuple[ir.Value, Spans], ir.Value] = {}
        self.latest: dict[tuple[Operand, int], Operand] = {}  # The states that hold the end of a tensor.
        self._past_dims: dict[Clock, Dim] = {}
        self._serials: Counter[str] = Counter()
        self._dim_names = set(self.facts.inferred.input_dims)
        for value in reach.inputs:
            self.sizes.measure(value, self.facts.dims(value))
            self._values[value, (Span(reach.clock),)] = value
        self.sizes.define(COUNT, count)
        self.sizes.define(LAST, new("Unsqueeze", new("Cast", self.last, to=int(DataType.INT64)), axes=[0]))

    def bounds(self, span: Span) -> tuple[Dim, Dim]:
        """Return the first position of a span and the one behind it, as formulas for `sizes`."""
        at = self.reach.at
        length, ready = span.clock
        total = COUNT + self.reach.dim
        end = at(ready, total)
        if not is_at_most(length, ready, self.reach.dim):  # The last call flushes the rest.
            end += LAST * (at(length, total) - end)
        if span.with_past:
            return 0, end
        start = at(ready, COUNT)
        if at(ready, 0) != 0:  # Nothing has been given out before the first call.
            start *= minimum(COUNT, 1)
        return start, end

    def length(self, span: Span) -> Dim:
        start, end = self.bounds(span)
        return end - start

    def positions(self, span: Span) -> Operand:
        """Return the numbers of the positions in a span."""
        return self.sizes.counted(*self.bounds(span))

    def dims(self, value: ir.Value, spans: Spans) -> list[Dim]:
        """Return the dims of these spans of `value`."""
        dims = list(self.facts.dims(value))
        axes = self.reach.timelines[value].axes
        places = [self.reach.place(value, axis)[0] for axis in axes]
        for place, axis in zip(places, axes):
            rest = exact_quotient(dims[place], axis.factor.size)
            assert rest is not None
            dims[place] = rest
        for place, span in zip(places, spans, strict=True):
            dims[place] *= self.length(span)
        return dims

    def own_spans(self, value: ir.Value) -> Spans:
        return tuple(Span(axis.clock) for axis in self.reach.timelines[value].axes)

    def piece(self, value: ir.Value) -> ir.Value:
        """Return the positions of `value` that this call makes final."""
        return self.read(value, *self.own_spans(value))

    def read(self, value: ir.Value, *spans: Span) -> ir.Value:
        """Return these spans of `value`. A span's clock may be later than the tensor's own."""
        if (value, spans) in self._values:
            return self._values[value, spans]
        timeline = self.reach.timelines[value]
        if timeline.is_positional or len(spans) != 1 or spans == self.own_spans(value):
            self._follow_recipe(value, spans)
        elif not spans[0].with_past:
            self._values[value, spans] = self.writer.write(self._delayed(value, spans[0]))
        elif is_recomputed(self.facts, value):
            self._follow_recipe(value, spans)
        else:
            self._values[value, spans] = self.writer.write(self._with_past(value, spans[0].clock))
        return self._values[value, spans]

    def computed_for(self, value: ir.Value, spans: Spans) -> ir.Value:
        """Have the node of `value` compute these spans in the place of its own."""
        if (value, spans) not in self._values:
            self._follow_recipe(value, spans)
        return self._values[value, spans]

    def rebuilt(self, node: ir.Node, inputs: Sequence[Operand | None], spans: Spans) -> Sequence[Operand]:
        """Return the results of `node` on other operands, with any shape that it is told made to fit."""
        result, first = node.outputs[0], inputs[0]
        reads_length = any(map(self.reach.is_length, node.inputs))
        if node.op_type in ("Reshape", "Squeeze") and first is not None and (spans or reads_length):
            return [self.sizes.reshape(first, self.dims(result, spans))]
        if node.op_type in ("Expand", "Tile") and reads_length:
            inputs = [first, self.sizes.vector(self._repeats(node, spans))]
        if node.op_type == "Resize" and reads_length:
            inputs = [*inputs[:3], self.sizes.vector(self.dims(result, spans))]
        if not all(is_never_empty(self.reach, span.clock) for span in spans):
            if node.op_type in _NEED_ROWS and len(spans) == 1 and not self.reach.links(node).mixed:
                return self._on_one_at_least(node, inputs, spans[0])
            if node.op_type == "Einsum" or (node.op_type == "MatMul" and self._may_broadcast_time(node)):
                return [self._multiplied_even_if_empty(node, inputs, spans)]
            if node.op_type.startswith(("Reduce", "Arg")):
                return self._with_axes_from_front(node, inputs).outputs
        return copy_node(node, *inputs).outputs

    def state(self, stem: str, dtype: DataType | None, dims: Sequence[Dim]) -> State:
        """Add a state. Each dim is a number, an input dim, or comes from `new_dim`."""
        for dim in dims:
            if not isinstance(dim, int) and show(dim) not in self._dim_names:
                raise SymdimsError(f"its state would have the dim {show(dim)}, which is no dim of an input")
        name = self.numbered(stem)
        shape = [dim if isinstance(dim, int) else show(dim) for dim in dims]
        self.states.append(State(name, ir.val(f"past.{name}", dtype, shape)))
        return self.states[-1]

    def renumber(self, states: Sequence[State]) -> None:
        """Close the gaps that the states which nothing reads have left in the names of these."""
        self._serials.clear()
        for state in states:
            state.name = self.numbered(state.name.rpartition(".")[0])
            state.past.name = f"past.{state.name}"

    def numbered(self, stem: str) -> str:
        """Return a name such as "key.0", with the next number for this stem."""
        self._serials[stem] += 1
        return f"{stem}.{self._serials[stem] - 1}"

    def new_dim(self, stem: str) -> Dim:
        """Return a dim that the original lacks, for a state whose length changes."""
        name, serial = stem, 1
        while name in self._dim_names:
            serial += 1
            name = f"{stem}_{serial}"
        self._dim_names.add(name)
        return symbol(name)

    def outputs(self) -> list[ir.Value]:
        """Build all that the original's outputs need, and return what the step gives for each."""
        for value, timeline in self.reach.timelines.items():
            if len(timeline.axes) < 2:  # In this order, no recursion goes deep.
                self.piece(value)
        outputs = []
        for value in self.reach.outputs:
            result: Operand = value
            if value in self.reach.timelines:
                result = self.piece(value)
            elif self.reach.is_length(value):
                result = self._length_so_far(value)
            outputs.append(self.writer.write(new("Identity", result)))
        self._count_reader.replace_input_with(0, self.writer.write(self._count_source()))
        return outputs

    def _length_so_far(self, value: ir.Value) -> Operand:
        tensor = self.facts[value]
        if tensor.symbolic_ints is None:
            raise SymdimsError(f"the output {value.name!r} depends on the total length")
        return self.sizes.tensor(tensor, [self.reach.at(dim, COUNT + self.reach.dim) for dim in tensor.symbolic_ints])

    def _count_source(self) -> Operand:
        """Read the count off a state that grows with the input, or else keep it as a state of its own."""
        if self.reach.clock in self._past_dims:
            return self.sizes.size(self._past_dims[self.reach.clock])
        state = self.state("count", DataType.INT64, [1])
        state.present = self.sizes.size(COUNT + self.reach.dim)
        return state.past

    def _follow_recipe(self, value: ir.Value, spans: Spans) -> None:
        node = value.producer()
        assert node is not None
        for output, result in zip(node.outputs, self.reach.recipes[node].build(self, spans)):
            self._values.setdefault((output, spans), self.writer.write(result))

    def _with_axes_from_front(self, node: ir.Node, inputs: Sequence[Operand | None]) -> Planned:
        """Plan a reduction without negative axes, which ONNX Runtime 1.20 ignores if the tensor is empty."""
        rank = self.facts[operand(node, 0)].rank
        attributes: dict[str, Any] = dict(node.attributes)
        if "axis" in attributes:
            attributes["axis"] = attributes["axis"].as_int() % rank
        if node.attributes.get_ints("axes"):
            attributes["axes"] = [axis % rank for axis in attributes["axes"].as_ints()]
        given = optional_operand(node, 1)
        axes = given and self.facts[given].ints
        if axes:
            inputs = [inputs[0], ints([axis % rank for axis in axes])]
        return new(op_name(node), *inputs, outputs=len(node.outputs), **attributes)

    def _on_one_at_least(self, node: ir.Node, inputs: Sequence[Operand | None], span: Span) -> list[Operand]:
        """Run a parallel node on one position of zeros if the span is empty, and drop that from its results."""
        length = self.length(span)
        at_least_one = maximum(length, 1)
        operands = list(inputs)
        for index, (value, piece) in enumerate(zip(node.inputs, inputs)):
            if value in self.reach.timelines and piece is not None:
                stored = own_layout(self.reach, value, "rows")
                signal = Signal.of(self, value, stored.axis, span.clock)
                signal = signal._replace(piece=stored.arrange(self.sizes, piece, length), dims=stored.dims(0))
                operands[index] = stored.restore(self.sizes, signal.nonempty(), at_least_one)
        results: list[Operand] = list(copy_node(node, *operands).outputs)
        for index, value in enumerate(node.outputs):
            if value in self.reach.timelines:
                stored = own_layout(self.reach, value, "rows")
                rows = stored.arrange(self.sizes, results[index], at_least_one)
                due = new("Slice", rows, ints([0]), self.sizes.size(length), ints([stored.axis]))
                results[index] = stored.restore(self.sizes, due, length)
        return results

    def _time_axes(self, value: ir.Value) -> list[int]:
        return sorted({self.reach.place(value, axis)[0] for axis in self.reach.timelines[value].axes})

    def _may_broadcast_time(self, node: ir.Node) -> bool:
        """Return whether the kernel of a MatMul may take time for a batch axis along which it repeats an operand."""
        left, right = (self.facts[operand(node, index)].rank for index in (0, 1))
        result = node.outputs[0]
        if min(left, right) == 1:
            return True
        return right > 2 and self._time_axes(result)[0] < self.facts[result].rank - 2

    def _multiplied_even_if_empty(self, node: ir.Node, inputs: Sequence[Operand | None], spans: Spans) -> Operand:
        """Add a position of zeros to each time axis if a span is empty, and drop it from the result.

        On an empty tensor, Einsum may end the process, and the MatMul of ONNX Runtime 1.20 cannot broadcast.
        """
        spare = maximum(0, *(1 - self.length(span) for span in spans))
        operands = list(inputs)
        for index, value in enumerate(node.inputs):
            if value in self.reach.timelines:
                rank = self.facts[value].rank
                behind = [spare if axis in self._time_axes(value) else 0 for axis in range(rank)]
                operands[index] = new("Pad", inputs[index], self.sizes.vector([0] * rank + behind))
        multiplied = copy_node(node, *operands)
        axes = self._time_axes(node.outputs[0])
        dims = self.dims(node.outputs[0], spans)
        ends = self.sizes.vector([dims[axis] for axis in axes])
        return new("Slice", multiplied, ints([0] * len(axes)), ends, ints(axes))

    def _repeats(self, node: ir.Node, spans: Spans) -> list[Dim]:
        """Return the second input of an Expand or a Tile. Along a time axis, it repeats a single position."""
        after = self.facts.dims(node.outputs[0])
        before = padded(self.facts.dims(operand(node, 0)), len(after))
        repeats = []
        for old, result, wanted in zip(before, after, self.dims(node.outputs[0], spans)):
            times = wanted if old == 1 else exact_quotient(result, old)
            repeats.append(1 if times is None else times)
        return repeats

    def _with_past(self, value: ir.Value, clock: Clock) -> Operand:
        if clock not in self._past_dims:
            self._past_dims[clock] = self.new_dim(f"past_{self.reach.name}")
        stored = cache_layout(self.reach, value)
        dims = stored.dims(self._past_dims[clock])
        piece = stored.arrange(self.sizes, self.read(value, Span(clock)), self.length(Span(clock)))
        state = self.state(stored.stem, self.facts[value].dtype, dims)
        self.sizes.measure(state.past, dims)
        joined = new("Concat", state.past, piece, axis=stored.axis)
        state.present = joined
        return stored.restore(self.sizes, joined, self.length(Span(clock, with_past=True)))

    def _delayed(self, value: ir.Value, span: Span) -> Operand:
        """Return `value` over a span that lags behind its own.

        The shorter branch of a residual waits in a state until the longer one has caught up.
        """
        (own,) = self.own_spans(value)
        keep = positions_to_keep(self.reach, own.clock, span.clock.ready, lambda position: position)
        dtype = self.facts[value].dtype
        if keep is None or dtype is None:
            raise SymdimsError(f"{value.name!r} would have to wait for a time that has no known bound")
        stored = own_layout(self.reach, value, "waiting")
        piece = stored.arrange(self.sizes, self.piece(value), self.length(own))
        signal = Signal(self, piece, dtype, stored.dims(0), stored.axis, own.clock)
        given = signal.window(*self.bounds(span), keep, stored.stem)
        return stored.restore(self.sizes, given, self.length(span))

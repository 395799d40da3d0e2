"""Make the once model and the step model out of the original. Neither is optimized yet."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Container, Mapping, Sequence

import onnx_ir as ir
from onnx_ir.passes import common

from symdims._algebra.expr import Dim, symbols
from symdims._algebra.printer import show
from symdims._errors import SymdimsError
from symdims._graph.walks import defined_values, nested_nodes, read_by
from symdims._inference.assumptions import Metadata
from symdims._ops.tensor import UNKNOWN, Tensor
from symdims._rewriter.plan import Operand, new
from symdims._transforms.node_writer import NodeWriter
from symdims._transforms.stream.describe import record_of, speaks_of
from symdims._transforms.stream.once import Handover, find_handovers, whole_inputs
from symdims._transforms.stream.reach import Reach
from symdims._transforms.stream.sizes import SizeBuilder
from symdims._transforms.stream.step import State, StepBuilder

FIRST_STREAM_OPSET = 14  # From here on, Reshape can make an empty tensor.


def split(reach: Reach) -> ir.Model | None:
    """Turn the model of `reach` into the step model, and return the once model if there is any."""
    facts = reach.facts
    model = facts.model
    graph = model.graph
    tensors = {value.name: facts[value] for value in defined_values(graph)}
    handovers = find_handovers(reach)
    original = model.clone()

    step = StepBuilder(reach)
    read_whole = [value for value in whole_inputs(reach) if any(map(reach.recipes.get, value.consumers()))]
    for value in (*read_whole, *handovers, *whole_inputs(reach)):
        step.sizes.measure(value, [facts.table.simplify(dim) for dim in facts[value].shape or ()])
    results = step.outputs()
    pruner = _Pruner(step.writer, step.sizes, lambda value: tensors.get(value.name, UNKNOWN), handovers)
    pruner.keep(results)
    states = _live_states(step, pruner)
    step.renumber(states)
    for value in pruner.live:
        if value in reach.timelines and value not in reach.inputs:
            raise SymdimsError(f"a step would need a size that only the whole of {value.name!r} tells")

    handovers = {value: handover for value, handover in handovers.items() if value in pruner.live}
    given = _take_over(step, handovers)
    record = record_of(reach, states, looks_ahead=step.last in pruner.live)
    inputs = [value for value in graph.inputs if value in reach.inputs or value in pruner.live]
    inputs += [*given.values(), *(state.past for state in states)]
    if step.last in pruner.live:
        inputs.append(step.last)
    outputs = [(old.name, result, facts[old]) for old, result in zip(reach.outputs, results)]
    for state in states:
        assert state.present is not None and state.past.shape is not None
        present = step.writer.write(new("Identity", state.present))
        outputs.append((f"present.{state.name}", present, Tensor(state.past.dtype, (0,) * len(state.past.shape))))
    _set_interface(model, step.writer, inputs, outputs)

    metadata = Metadata.read(model)
    assumptions = [each for each in metadata.assumptions if not speaks_of(reach, each[1])]
    Metadata(assumptions, changes=[*metadata.changes, record]).write(model)
    if not handovers:
        return None
    names = {value.name: given[value].name for value in handovers}
    _make_once(reach, original, tensors, {value.name: each for value, each in handovers.items()}, names)
    Metadata(assumptions).write(original)
    return original


@dataclasses.dataclass
class _Pruner:
    """Collects the values that some results need. On the way, it has each size computed anew.

    The original reads a size off whichever tensor has it, and that may be in the other model.
    """

    writer: NodeWriter
    sizes: SizeBuilder
    tensor_of: Callable[[ir.Value], Tensor]
    given: Container[ir.Value] = ()
    live: set[ir.Value] = dataclasses.field(default_factory=set)

    def keep(self, results: Sequence[ir.Value]) -> None:
        pending = list(results)
        while pending:
            value = pending.pop()
            node = value.producer()
            is_new = value not in self.live
            self.live.add(value)
            if node is None or not is_new or value in self.given:
                continue
            for reader in (node, *nested_nodes(node)):
                for index, read in enumerate(reader.inputs):
                    if read is not None and read.graph is self.writer.graph:
                        reader.replace_input_with(index, self._anew(read))
            pending += [read for read in read_by(node) if read.graph in (self.writer.graph, None)]

    def _anew(self, value: ir.Value) -> ir.Value:
        tensor = self.tensor_of(value)
        elements = tensor.symbolic_ints
        if not elements or value.producer() is None or not all(map(self.sizes.knows, elements)):
            return value
        return self.writer.write(self.sizes.tensor(tensor, elements))


def _live_states(step: StepBuilder, pruner: _Pruner) -> list[State]:
    """Return the states that the results read, or that such a state is computed from."""
    while True:
        live = [state for state in step.states if state.past in pruner.live]
        pruner.keep([step.writer.write(state.present) for state in live if state.present is not None])
        pruner.keep(step.sizes.complete(pruner.live))
        if len(live) == sum(state.past in pruner.live for state in step.states):
            return live


def _take_over(step: StepBuilder, handovers: Mapping[ir.Value, Handover]) -> dict[ir.Value, ir.Value]:
    """Let the step read a new input in the place of each tensor that is computed once."""
    facts = step.facts
    streamed = {dim for value in step.reach.inputs for dim in facts.dims(value)}
    names: dict[Dim, Dim] = {}

    def declared(dim: Dim) -> int | str:
        if isinstance(dim, int):
            return dim
        is_input_dim = show(dim) in facts.inferred.input_dims
        if not is_input_dim and not all(atom.dim in streamed for atom in symbols(dim)):
            if dim not in names:
                names[dim] = step.new_dim("once_length")
            dim = names[dim]
        return show(dim)

    given = {}
    for value, (stem, layout, length) in handovers.items():
        if facts[value].dtype is None or facts[value].shape is None:
            raise SymdimsError(f"the step would take {value.name!r}, which is no tensor of known type and rank")
        dims = facts.dims(value) if layout is None else layout.dims(length)
        given[value] = ir.val(step.numbered(f"once.{stem}"), facts[value].dtype, [*map(declared, dims)])
        restored: Operand = given[value]
        if layout is not None:
            restored = layout.restore(_measuring(given[value], dims), given[value], length)
        replacement = step.writer.write(restored)
        for node, index in value.uses():
            node.replace_input_with(index, replacement)
    return given


def _make_once(
    reach: Reach,
    model: ir.Model,
    tensors: Mapping[str | None, Tensor],
    handovers: Mapping[str | None, Handover],
    names: Mapping[str | None, str | None],
) -> None:
    """Cut a copy of the original down to the tensors that are handed over, under their new `names`."""
    simplify = reach.facts.table.simplify
    graph = model.graph
    values = {value.name: value for value in defined_values(graph)}
    writer = NodeWriter(graph, reach.facts.opset, "stream")
    streamed = {values[value.name] for value in reach.inputs}
    sizes = SizeBuilder()
    for value in graph.inputs:
        if value not in streamed:
            sizes.measure(value, [*map(simplify, tensors[value.name].shape or ())])

    outputs = []
    for name, (_, layout, length) in handovers.items():
        tensor = tensors[name]
        result: Operand = values[name]
        if layout is not None:
            result = layout.arrange(_measuring(result, [*map(simplify, tensor.dims)]), result, length)
            tensor = tensor.with_dims(layout.dims(length))
        outputs.append((names[name], writer.write(new("Identity", result)), tensor))
    pruner = _Pruner(writer, sizes, lambda value: tensors.get(value.name, UNKNOWN))
    pruner.keep([value for _, value, _ in outputs])
    if not pruner.live.isdisjoint(streamed):
        raise SymdimsError("what could be computed once needs a size that only a streamed input tells")
    _set_interface(model, writer, [value for value in graph.inputs if value in pruner.live], outputs)


def _measuring(x: Operand, dims: Sequence[Dim]) -> SizeBuilder:
    sizes = SizeBuilder()
    sizes.measure(x, dims)
    return sizes


def _set_interface(
    model: ir.Model,
    writer: NodeWriter,
    inputs: Sequence[ir.Value],
    outputs: Collection[tuple[str | None, ir.Value, Tensor]],
) -> None:
    """Give the model these inputs and outputs, and drop the nodes and weights that they do not need."""
    graph = model.graph
    taken = [value.name for value in inputs] + [name for name, _, _ in outputs]
    for name in taken:
        if taken.count(name) > 1:
            raise SymdimsError(f"the step would have two inputs or outputs named {name!r}")
    graph.outputs.clear()
    graph.inputs.clear()
    for value in list(defined_values(graph)):
        if value.name in taken and value not in inputs:
            value.name = writer.names.fresh("inner")
    graph.inputs.extend(inputs)
    for name, value, like in outputs:
        value.name = name
        value.type = None if like.dtype is None else ir.TensorType(like.dtype)
        value.shape = None if like.shape is None else ir.Shape([None] * like.rank)
        graph.outputs.append(value)
    graph.sort()
    common.RemoveUnusedNodesPass()(model)

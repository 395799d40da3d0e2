"""These rules stream the operators that hand a value from each position to the next."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from symdims._algebra.expr import Dim
from symdims._graph.walks import is_used
from symdims._rewriter.context import RewriteContext, on, operand, optional_operand
from symdims._rewriter.matching import copy_node
from symdims._rewriter.plan import END, Operand, Plan, ints, new
from symdims._transforms.stream.buffers import FixedState, Signal, is_never_empty
from symdims._transforms.stream.reach import Reach, stream_rule
from symdims._transforms.stream.signals import sole_signal
from symdims._transforms.stream.step import COUNT, StepBuilder
from symdims._transforms.stream.timeline import NotStreamable, Recipe, Spans, Timeline

_LENGTHS, _FIRST_STATE = 4, 5  # These are positions among the inputs of a recurrent operator.


@stream_rule("CumSum")
def running_sum(reach: Reach, node: ir.Node) -> Recipe | None:
    """The sum so far is put before the piece, so the additions keep their order."""
    x, axis, clock = sole_signal(reach, node)
    if reach.facts[operand(node, 1)].fill not in (axis, axis - reach.facts[x].rank):
        return None
    if node.attributes.get_int("reverse"):
        raise NotStreamable(node, f"sums from the end of {reach.name}")

    def build(step: StepBuilder, spans: Spans) -> Sequence[Operand]:
        signal = Signal.of(step, x, axis, clock)
        state = FixedState(step, "sum", signal.dtype, signal.with_length(1))
        sums = new("CumSum", new("Concat", state.past, signal.piece, axis=axis), ints(axis))
        state.hand_on(signal.cut(sums, -1, END))
        if node.attributes.get_int("exclusive"):
            return [signal.cut(sums, 0, -1)]
        return [signal.cut(sums, 1, END)]

    return Recipe([reach.along(node.outputs[0], axis, clock.ready)], build)


@stream_rule("LSTM", "GRU", "RNN")
def recur(reach: Reach, node: ir.Node) -> Recipe | None:
    """The hidden values, and an LSTM's cell, are the state."""
    x, axis, clock = sole_signal(reach, node)
    if axis != 0:
        return None
    if (node.attributes.get_string("direction") or "forward") != "forward":
        raise NotStreamable(node, f"runs backward from the end of {reach.name}")
    lengths = optional_operand(node, _LENGTHS)
    if lengths is not None and reach.facts[lengths].fill != clock.length:
        raise NotStreamable(node, "is told the total length of each row")
    stems = ["hidden", "cell"] if node.op_type == "LSTM" else ["hidden"]
    state_dims = [1, reach.facts.dims(x)[1], reach.facts.dims(operand(node, 2))[2]]

    def build(step: StepBuilder, spans: Spans) -> Sequence[Operand]:
        signal = Signal.of(step, x, axis, clock)
        states = [FixedState(step, stem, signal.dtype, state_dims) for stem in stems]
        initial = []
        for index, state in enumerate(states, _FIRST_STATE):
            given = optional_operand(node, index)
            if given is None or reach.facts[given].fill == 0:
                initial.append(state.past)
            else:
                initial.append(new("Where", _is_zero(step, COUNT), given, state.past))
        weights = [optional_operand(node, index) for index in range(1, _LENGTHS)]
        peepholes = node.inputs[_FIRST_STATE + 2 :]
        inputs = (signal.nonempty(), *weights, None, *initial, *peepholes)
        outputs = replace(copy_node(node, *inputs), output_count=1 + len(states)).outputs

        y: Operand = outputs[0]
        final: list[Operand] = [*outputs[1:]]
        if not is_never_empty(reach, clock):  # Undo the position that stood in for none.
            first, behind = signal.bounds
            y = signal.cut(y, 0, behind - first)
            final = [new("Where", _is_zero(step, behind - first), *pair) for pair in zip(initial, final)]
        for state, present in zip(states, final):
            state.hand_on(present)
        return [y, *final]

    all_steps = reach.along(node.outputs[0], 0, clock.ready) if node.outputs[0].name else Timeline(())
    return Recipe([all_steps, *(Timeline(()) for _ in stems)], build)


@on("LSTM", "GRU", "RNN")
def drop_zero_state(context: RewriteContext) -> Plan | None:
    """Leave out an initial state of zeros. Where each frame is a row of the batch, its size depends on the length."""
    node = context.node
    inputs = list(node.inputs)
    for index in (_FIRST_STATE, _FIRST_STATE + 1):
        given = optional_operand(node, index)
        if given is not None and context[given].fill == 0:
            inputs[index] = None
    if inputs == list(node.inputs):
        return None
    results = replace(copy_node(node, *inputs), clone_of=node).outputs
    return Plan({old: result for old, result in zip(node.outputs, results) if is_used(old)})


def _is_zero(step: StepBuilder, count: Dim) -> Operand:
    return new("Equal", step.sizes.size(count), ints([0]))

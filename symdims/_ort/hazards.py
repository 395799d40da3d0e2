"""What must stay hidden from the runtime.

At load, ONNX Runtime runs onnx's shape inference, and acts on it. True knowledge can so break a model that worked:

- A branch that never runs may hold a node that could not, as in `Squeeze(x) if x.shape[1] == 1 else x`.
- onnx and the kernel disagree about some sizes.
- It folds a Cast of a constant to float16, and so rounds what it would otherwise pass on in float32.
- A Loop that makes no turn gives its outputs whatever sizes onnx has found for them.

So what leads to such a node stays as opaque to onnx as it is: it is not rewritten, and its numbers are written as text.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

import numpy as np
import onnx_ir as ir

from symdims._algebra.expr import Dim
from symdims._graph.walks import all_nodes, op_name, subgraphs
from symdims._inference.result import Inference
from symdims._ops import ELEMENTWISE, MOVES
from symdims._ops.op import Op
from symdims._ops.registry import is_barrier
from symdims._ops.resizing import resize_operands
from symdims._ops.slicing import cuts
from symdims._ops.tensor import INTEGER_RANGES, Tensor

_PLAIN = """ArgMax ArgMin BatchNormalization CastLike Clip Concat Constant ConstantOfShape CumSum DequantizeLinear
    Dropout DynamicQuantizeLinear Gemm GlobalAveragePool GridSample If InstanceNormalization IsInf IsNaN
    LayerNormalization LogSoftmax Loop MatMul MatMulInteger NonZero Pad QuantizeLinear RMSNormalization ReduceL2
    ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum RotaryEmbedding Scan ScatterElements ScatterND SequenceMap Shape
    SimplifiedLayerNormalization Size Softmax TopK Trilu"""
# Attention is here since onnx errs only about sizes that it does not know, which no rewrite changes.
_AGREED = frozenset([*_PLAIN.split(), *ELEMENTWISE, *MOVES, "Attention"])
# Of the Slices with computed bounds that would replace these, onnx would know less.
_CLEARER_THAN_SLICES = ("GatherND", "ScatterElements", "ScatterND")
_LARGE = 2**24  # below it, a float32 holds every integer
_EXACT_SCALES = {0.25, 0.5, 1, 2, 4, 8, 16}
_BRANCHES_MAY_DIFFER = 11  # before this opset, onnx demands that they give one shape


def _is_padded_by_rule(op: Op, *_: Tensor) -> bool:
    return bool(op.attr("ceil_mode") or op.attr("output_shape")) or op.attr("auto_pad", "NOTSET") != "NOTSET"


def _has_odd_steps(op: Op, x: Tensor, *bounds: Tensor | None) -> bool:
    """Other than forward, or backward over all of an axis."""
    return not all(
        (isinstance(step, int) and 0 < step < _LARGE)
        or ((start, step) == (-1, -1) and _is_far_back(end) and x.dims[axis] != 0)
        for axis, start, end, step in cuts(op, x, *bounds) or ()
    )


def _is_far_back(end: Dim | None) -> bool:
    return isinstance(end, int) and end < -_LARGE


def _rounds_sizes(op: Op, x: Tensor, *inputs: Tensor | None) -> bool:
    _, scales, sizes = resize_operands(op, inputs)
    if op.attr("axes") or op.attr("keep_aspect_ratio_policy", "stretch") != "stretch":
        return True
    if scales is None or sizes is not None:
        return (scales is None) == (sizes is None)
    is_small = x.shape is not None and all(dim < _LARGE for dim in x.shape if isinstance(dim, int))
    return not is_small or not scales.elements or not set(scales.elements) <= _EXACT_SCALES


def _has_zero_and_rest(op: Op, x: Tensor, to: Tensor) -> bool:
    return bool(op.attr("allowzero")) and {0, -1} <= set(to.elements or ())


def _takes_vector(op: Op, a: Tensor, *_: Tensor) -> bool:
    return a.rank == 1


def _counts_in_floats(op: Op, start: Tensor, *_: Tensor) -> bool:
    return start.dtype not in INTEGER_RANGES


# Asking onnx is slow, the first time most of all, so for the common operators these say when it is worth it.
_MAY_DISAGREE: dict[str, Callable[..., bool]] = {
    "Slice": _has_odd_steps,
    "Resize": _rounds_sizes,
    "Reshape": _has_zero_and_rest,
    "Range": _counts_in_floats,
    "Gemm": _takes_vector,
    **dict.fromkeys(("Conv", "ConvTranspose", "MaxPool", "AveragePool"), _is_padded_by_rule),
}
_REFUSE_ZERO, _CASTS = ("Div", "Mod", "Expand"), ("Cast", "CastLike")
_HARMLESS = _AGREED.difference(_MAY_DISAGREE, _REFUSE_ZERO, _CASTS, ("If", "Loop"))


class Hazards:
    """Of the `hidden` values onnx must learn nothing more. `frozen` also holds the results of the fragile nodes."""

    def __init__(
        self,
        inferred: Inference,
        hidden_ranks: Iterable[ir.Value] = (),
        hidden_sizes: Iterable[ir.Value] = (),
        *,
        live_only: bool = False,
    ) -> None:
        """The caller may name further values to hide.

        With `live_only`, branches that are known never to run are left out, for a caller that removes them.
        """
        self._inferred = inferred
        self.hidden: dict[ir.Value, bool] = {}  # with whether even its rank must not be declared
        self.frozen: set[ir.Value] = set()
        self._walked = list(self._nodes(main := inferred.model.graph, live_only))
        self._hide(hidden_ranks, with_rank=True)
        self._hide(hidden_sizes, with_rank=False)
        for node in self._walked:
            if is_barrier(node):
                self.frozen.update(node.outputs)
            if (op := op_name(node)) in _HARMLESS and node.graph is main:
                continue
            if op == "Loop":
                self._hide(stacked := self._stacked_without_turn(node), with_rank=True)
                inside = (each for body in subgraphs(node) for each in all_nodes(body)) if stacked else ()
                self.frozen.update(each.outputs[0] for each in inside if each.op_type in _CLEARER_THAN_SLICES)
            elif node.op_type == "If" and inferred.decode(lambda op, _: op.version < _BRANCHES_MAY_DIFFER, node):
                self._hide_differences(node)
            elif inferred.fails_in_branch(node) or self._is_misjudged(node):
                self._protect(node)
        self.frozen.update(self.hidden)

    @cached_property
    def _foldable(self) -> set[ir.Value]:
        """The values that are constant once sizes are, although inference may not know to what."""
        found: set[ir.Value] = set()
        for node in self._walked:
            if all(value is None or value in found or _is_constant(self._inferred, value) for value in node.inputs):
                found.update(node.outputs)
        return found

    def keeps_declaration(self, value: ir.Value) -> bool:
        """Whether no shape at all can be declared: its rank is hidden, or onnx has another in mind."""
        if value not in self.hidden:
            return False
        # Values that share a buffer are chosen by their shapes, as onnx completes them. An output has its own.
        is_output = value.is_graph_output() and value.graph is self._inferred.model.graph
        return self.hidden[value] or (value.shape is None and self._is_seen_wrongly(value) and not is_output)

    def spared_numbers(self, value: ir.Value) -> list[bool]:
        """For each axis of a hidden value, whether onnx knows its size already."""
        seen, dims = self._inferred.seen_by_onnx(value) or [], self._inferred[value].dims
        return [seen[axis : axis + 1] == [dim] for axis, dim in enumerate(dims)]

    def _nodes(self, graph: ir.Graph, live_only: bool) -> Iterator[ir.Node]:
        inner = self._inferred.live_subgraphs if live_only else self._inferred.walked_subgraphs
        for node in graph:
            yield node
            for subgraph in inner(node):
                yield from self._nodes(subgraph, live_only)

    def _stacked_without_turn(self, loop: ir.Node) -> list[ir.Value]:
        inferred, first = self._inferred, len(loop.inputs) - 2
        pairs = (pair for body in subgraphs(loop) for pair in zip(loop.outputs[first:], body.outputs[1 + first :]))
        table = inferred.table(loop.graph)
        return [item for whole, item in pairs if not (dims := inferred[whole].shape) or not table.at_least(dims[0], 1)]

    def _hide_differences(self, node: ir.Node) -> None:
        for pair in zip(*(branch.outputs for branch in subgraphs(node))):
            first, second = (self._inferred[value].shape for value in pair)
            if first != second:
                self._hide(pair, with_rank=True)  # from a rank, onnx may derive a size, such as a weight's
                self._protect(node)

    def _is_misjudged(self, node: ir.Node) -> bool:
        inferred, op = self._inferred, op_name(node)
        if _is_refused_once_ranks_are_known(inferred, node):
            return True
        if op in _REFUSE_ZERO:
            # The runtime refuses a constant divisor of 0, and drops an Expand to 0 as if it did nothing.
            second = inferred[value := node.inputs[-1] or node.outputs[0]]
            may_be_zero = second.ints is None and node.graph is not inferred.model.graph and value in self._foldable
            return second.dtype in INTEGER_RANGES and (0 in (second.elements or ()) or second.fill == 0 or may_be_zero)
        if op in _CASTS and inferred[node.outputs[0]].dtype is ir.DataType.FLOAT16:
            return any(map(_is_rounded_in_float16, _numbers(inferred[node.inputs[0] or node.outputs[0]])))
        if node.domain or (op in _AGREED and op not in _MAY_DISAGREE):
            return False
        is_worth_asking = op not in _MAY_DISAGREE or inferred.decode(_MAY_DISAGREE[op], node)
        return bool(is_worth_asking) and inferred.onnx_disagrees(node)

    def _protect(self, node: ir.Node) -> None:
        """Where onnx has gone wrong already, so it has for all that follows."""
        # onnx may find sizes for a node that cannot run, and we know none to hold against them.
        cannot_run = self._inferred.fails_in_branch(node)
        pending = [node]
        while pending:
            if self.frozen.isdisjoint((node := pending.pop()).outputs):
                self.frozen.update(node.outputs)
                is_refused = _is_refused_once_ranks_are_known(self._inferred, node)
                self._hide(node.inputs, with_rank=is_refused or self._inferred.onnx_refuses_ranks(node))
                for value in node.outputs:
                    if self._is_seen_wrongly(value) or (cannot_run and self._is_seen_only_by_onnx(value)):
                        self.hidden.setdefault(value, False)
                        pending += value.consumers()

    def _is_seen_only_by_onnx(self, value: ir.Value) -> bool:
        return self._inferred[value].shape is None and self._inferred.seen_by_onnx(value) is not None

    def _is_seen_wrongly(self, value: ir.Value) -> bool:
        pairs = zip(self._inferred.seen_by_onnx(value) or (), self._inferred[value].shape or ())
        return any(seen is not None and seen != dim for seen, dim in pairs)

    def _hide(self, values: Iterable[ir.Value | None], *, with_rank: bool) -> None:
        """These, and all that they come from, back to the values of which onnx knows as much as we do."""
        inferred, pending = self._inferred, list(values)
        while pending:
            value = pending.pop()
            if value is None or value.is_initializer() or inferred.stored(value) or value.graph is None:
                continue
            tensor, seen = inferred[value], inferred.seen_by_onnx(value)
            hides_rank = with_rank and seen is None
            says_more = seen is None or value in self._foldable or _says_more(tensor, seen)
            if self.hidden.get(value, -1) >= hides_rank or not says_more:
                continue
            self.hidden[value] = hides_rank
            if (node := value.producer()) is None:  # a body's input, or one of the model without a rank
                node = next(
                    (owner for owner in all_nodes(inferred.model.graph) if value.graph in subgraphs(owner)), None
                )
            if node is not None:
                inner = [each for graph in subgraphs(node) for each in all_nodes(graph)]
                pending += [each for reader in (node, *inner) for each in reader.inputs]
                pending += [each for graph in subgraphs(node) for each in graph.outputs]


def _is_refused_once_ranks_are_known(inferred: Inference, node: ir.Node) -> bool:
    """True for a node that the runtime may accept at load only while it lacks the ranks that lead to it."""
    if op_name(node) in ("Div", "Mod") and node.inputs[-1] is not None:
        # With ranks, it drops idle nodes and folds Reshape targets, and so may find a divisor to be 0.
        divisor = inferred[node.inputs[-1]]
        return divisor.dtype in INTEGER_RANGES and 0 in (divisor.elements or ())
    if op_name(node) == "Expand" and node.inputs[-1] is not None:
        target = inferred[node.inputs[-1]]
        return target.shape is not None and target.rank != 1
    if op_name(node) == "Resize" and len(node.inputs) == 4 and node.inputs[2] is not None:
        # In a body, onnx does not see that the scales of an outer node are empty.
        producer = node.inputs[2].producer()
        return producer is not None and producer.graph is not node.graph and inferred[node.inputs[2]].shape == (0,)
    return False


def _numbers(tensor: Tensor) -> list[float]:
    return [element for element in (*(tensor.elements or ()), tensor.fill) if isinstance(element, int | float)]


def _is_constant(inferred: Inference, value: ir.Value) -> bool:
    return value.is_initializer() or inferred[value].ints is not None


def _is_rounded_in_float16(number: float) -> bool:
    with np.errstate(over="ignore"):
        return float(np.float16(number)) != number


def _says_more(tensor: Tensor, seen: list[int | None]) -> bool:
    has_contents = tensor.elements == () or bool(_numbers(tensor))
    return has_contents or any(isinstance(dim, int) and size is None for dim, size in zip(tensor.shape or (), seen))

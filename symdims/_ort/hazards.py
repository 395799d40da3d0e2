"""Some correct shapes make ONNX Runtime reject or miscompute a model. We neither annotate nor rewrite those values.

At load, ONNX Runtime runs onnx's shape inference and acts on it. True knowledge can so break a model that worked:

- A branch that never runs may hold a node that could not, as in `Squeeze(x) if x.shape[1] == 1 else x`.
- onnx and the kernel disagree about some sizes.
- The runtime folds a Cast of a constant to float16, and so rounds what it would otherwise pass on in float32.
- A Loop with no iteration gives its outputs whatever sizes its body declares or onnx finds for them.

Whatever leads to such a node stays as opaque to onnx as it is. It is not rewritten, and its sizes are written as text.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property

import numpy as np
import onnx_ir as ir

from symdims._graph.walks import all_nodes, given_inputs, nested_nodes, op_name, read_by, sources_within, subgraphs
from symdims._inference.annotations import WithheldShapes
from symdims._inference.declared import declares_more
from symdims._inference.fallback import infer_with_onnx, is_malformed
from symdims._inference.result import Inference
from symdims._ops import ELEMENTWISE, MOVES
from symdims._ops.op import Op
from symdims._ops.registry import OPAQUE, is_barrier, kind
from symdims._ops.resizing import resize_operands
from symdims._ops.slicing import cuts
from symdims._ops.tensor import INTEGER_RANGES, VARIES, Tensor

_LARGE = 2**24  # Below this, a float32 holds every integer.
_EXACT_SCALES = {0.25, 0.5, 1, 2, 4, 8, 16}
_BRANCHES_MAY_DIFFER = 11  # Before this opset, onnx requires both branches of an If to give one shape.
# If a rewrite replaced these by Slices with computed bounds, onnx would know less.
_CLEARER_THAN_SLICES = ("GatherND", "ScatterElements", "ScatterND")


def _has_implicit_padding(op: Op, *_: Tensor) -> bool:
    return bool(op.attr("ceil_mode") or op.attr("output_shape")) or op.attr("auto_pad", "NOTSET") != "NOTSET"


def _has_unusual_steps(op: Op, x: Tensor, *bounds: Tensor | None) -> bool:
    """Return True unless the Slice goes forward on each axis, or reverses all of it."""
    for axis, start, end, step in cuts(op, x, *bounds) or ():
        if isinstance(step, int) and 0 < step < _LARGE:
            continue
        reverses_axis = start == step == -1 and isinstance(end, int) and end < -_LARGE
        if not reverses_axis or x.dims[axis] == 0:
            return True
    return False


def _rounds_sizes(op: Op, x: Tensor, *inputs: Tensor | None) -> bool:
    """Return True unless the Resize gets its sizes from an input, or from scales that multiply exactly."""
    _, scales, sizes = resize_operands(op, inputs)
    if op.attr("axes") or op.attr("keep_aspect_ratio_policy", "stretch") != "stretch":
        return True
    if scales is None:
        return sizes is None
    if sizes is not None:
        return False
    if x.shape is None or any(isinstance(dim, int) and dim >= _LARGE for dim in x.shape):
        return True
    return not scales.elements or not _EXACT_SCALES.issuperset(scales.elements)


def _has_zero_and_minus_one(op: Op, x: Tensor, target: Tensor) -> bool:
    return bool(op.attr("allowzero")) and {0, -1}.issubset(target.elements or ())


# Asking onnx is slow, the first time most of all. For the common operators, these say when it is worth it.
_MAY_DISAGREE: dict[str, Callable[..., bool]] = {
    "Slice": _has_unusual_steps,
    "Resize": _rounds_sizes,
    "Reshape": _has_zero_and_minus_one,
    "Range": lambda op, start, *_: start.dtype not in INTEGER_RANGES,
    "Gemm": lambda op, a, *_: a.rank == 1,
    **dict.fromkeys(("Conv", "ConvTranspose", "MaxPool", "AveragePool"), _has_implicit_padding),
}
# Attention is listed since onnx errs only about sizes that it does not know, which no rewrite changes.
_OTHERS_AGREED = """ArgMax ArgMin Attention BatchNormalization CastLike Clip Concat Constant ConstantOfShape CumSum
    DequantizeLinear Dropout DynamicQuantizeLinear GlobalAveragePool GridSample If InstanceNormalization IsInf IsNaN
    LayerNormalization LogSoftmax Loop MatMul MatMulInteger NonZero Pad QuantizeLinear RMSNormalization ReduceL2
    ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum RotaryEmbedding Scan ScatterElements ScatterND SequenceMap Shape
    SimplifiedLayerNormalization Size Softmax TopK Trilu"""
_ALWAYS_AGREED = {*_OTHERS_AGREED.split(), *ELEMENTWISE, *MOVES}.difference(_MAY_DISAGREE)
_MISHANDLE_ZERO = ("Div", "Mod", "Expand")
_CASTS = ("Cast", "CastLike")
_HARMLESS = _ALWAYS_AGREED.difference(_MISHANDLE_ZERO, _CASTS, ("If", "Loop"))


def onnx_disagrees(inferred: Inference, node: ir.Node) -> bool:
    """Return whether onnx, told every number that we know, would reject `node` or find another size."""
    decoded, inputs = inferred.decoded(node), inferred.input_infos(node)
    outputs = infer_with_onnx(decoded, inputs, shapes=True, trusting=True)
    if not outputs:
        return is_malformed(decoded, inputs)
    for theirs, value in zip(outputs, node.outputs):
        if isinstance(theirs, Tensor) and _contradicts(theirs.shape, inferred[value]):
            return True
    return False


def _contradicts(sizes: Iterable[object] | None, tensor: Tensor) -> bool:
    """Return whether one of the numbers that onnx has found differs from our dim on that axis."""
    pairs = zip(sizes or (), tensor.shape or ())
    return any(isinstance(size, int) and size != dim for size, dim in pairs)


def fails_in_branch(inferred: Inference, node: ir.Node) -> bool:
    """Return whether `node` cannot run, and is in a subgraph that need not run."""
    main, scope = inferred.scope(), inferred.scope(node.graph)
    if scope is main:
        return False
    decoded, inputs = inferred.decoded(node), inferred.input_infos(node)
    key = (is_malformed, decoded.signature, *inputs)
    if key not in main.memo:  # Asking onnx is slow.
        main.memo[key] = not subgraphs(node) and is_malformed(decoded, inputs)
    return main.memo[key] or not scope.conflicts.keys().isdisjoint(node.outputs[:1])


def _may_fail_in_branch(inferred: Inference, node: ir.Node) -> bool:
    """Return whether `node` lies in a branch and may fail there.

    A standard node that we do not understand counts too: onnx infers on from it, where we cannot follow.
    """
    is_in_branch = node.graph is not inferred.model.graph
    if is_in_branch and not node.domain and not subgraphs(node) and kind(node) == OPAQUE:
        has_ranks = all(inferred[value].shape is not None for value in given_inputs(node))
        if has_ranks and all(inferred[value].shape is None for value in node.outputs):
            return True
    return fails_in_branch(inferred, node)


def onnx_rejects_ranks(inferred: Inference, node: ir.Node) -> bool:
    """Return whether the ranks of its inputs alone make onnx reject `node`."""
    inputs = []
    for value in node.inputs:
        tensor = None if value is None else inferred[value]
        if tensor and tensor.shape and tensor.elements is None:
            tensor = tensor.with_dims([VARIES] * tensor.rank)
        inputs.append(tensor)
    return is_malformed(inferred.decoded(node), inputs)


def _runtime_rejects_ranks(inferred: Inference, node: ir.Node) -> bool:
    """Return whether the runtime may accept `node` at load only while it lacks the ranks that lead to it."""
    op = op_name(node)
    if op in _MISHANDLE_ZERO and node.inputs[-1] is not None:
        last = inferred[node.inputs[-1]]
        if op == "Expand":
            return last.shape is not None and last.rank != 1
        # With ranks, it drops idle nodes and folds Reshape targets, and so may find a divisor to be 0.
        return 0 in (last.symbolic_ints or ())
    if op == "Resize" and len(node.inputs) == 4 and node.inputs[2] is not None:
        # In a body, onnx does not see that the scales from an outer node are empty.
        scales = node.inputs[2]
        return scales.producer() is not None and scales.graph is not node.graph and inferred[scales].shape == (0,)
    return False


def items_of_possibly_empty_stacks(inferred: Inference, loop: ir.Node) -> list[ir.Value]:
    """Return the body's outputs that the Loop stacks, unless it is proved to make an iteration."""
    carried_count = len(loop.inputs) - 2
    items = []
    for body in subgraphs(loop):
        for stacked, item in zip(loop.outputs[carried_count:], body.outputs[1 + carried_count :]):
            dims = inferred[stacked].shape
            may_be_empty = not dims or not inferred.table(loop.graph).at_least(dims[0], 1)
            if may_be_empty and not _is_only_reshaped(inferred, stacked):
                items.append(item)
    return items


def _is_only_reshaped(inferred: Inference, value: ir.Value) -> bool:
    """Return whether only the number of the value's elements matters, since its one reader sets all its sizes."""
    readers = value.consumers()
    if value.is_graph_output() or len(readers) != 1 or op_name(readers[0]) != "Reshape":
        return False
    target = readers[0].inputs[-1]
    if target is None or target is value:
        return False
    sizes = inferred[target].ints
    return sizes is not None and 0 not in sizes


class Hazards:
    """These values of one model must stay as they are, for the runtime's sake.

    onnx must learn nothing more about a `hidden` value. No rewrite may touch a `frozen` one: those are the
    hidden values and the outputs of the endangered nodes. If a dead branch squeezes an axis of `x` that we
    know to be 3, then `x` is hidden, and the Squeeze's output is frozen.

    The caller may name further values to hide. One that removes dead branches passes `live_only`.
    """

    def __init__(
        self,
        inferred: Inference,
        hidden_ranks: Iterable[ir.Value] = (),
        hidden_sizes: Iterable[ir.Value] = (),
        *,
        live_only: bool = False,
    ) -> None:
        self._inferred = inferred
        self.hidden: dict[ir.Value, bool] = {}  # True where even the rank must not be declared
        self.frozen: set[ir.Value] = set()
        main = inferred.model.graph
        self._nodes = list(inferred.nodes(main, live_only=live_only))
        self._hide(hidden_ranks, with_rank=True)
        self._hide(hidden_sizes, with_rank=False)
        for node in self._nodes:
            if is_barrier(node):
                self.frozen.update(node.outputs)
            op = op_name(node)
            if op in _HARMLESS and node.graph is main:
                continue
            if op == "Loop":
                self._hide_scan_outputs(node)
            elif node.op_type == "If" and inferred.decoded(node).version < _BRANCHES_MAY_DIFFER:
                will_be_inlined = live_only and inferred.taken_branch(node) is not None
                if not will_be_inlined:
                    self._hide_branch_differences(node)
            elif _may_fail_in_branch(inferred, node) or self._is_misjudged(node):
                self._protect(node)
        self.frozen.update(self.hidden)

    @cached_property
    def _foldable(self) -> set[ir.Value]:
        """These values are constant once the sizes are, although inference may not know their elements."""
        found: set[ir.Value] = set()

        def is_constant(value: ir.Value) -> bool:
            return value in found or value.is_initializer() or self._inferred[value].ints is not None

        for node in self._nodes:
            if all(map(is_constant, given_inputs(node))):
                found.update(node.outputs)
        return found

    def _hide_scan_outputs(self, loop: ir.Node) -> None:
        """Hide the shapes from which the runtime would size the scan outputs of a Loop with no iteration."""
        items = items_of_possibly_empty_stacks(self._inferred, loop)
        if items:
            self._hide(items, with_rank=True)
            for node in nested_nodes(loop):
                if node.op_type in _CLEARER_THAN_SLICES:
                    self.frozen.add(node.outputs[0])
            self._keep_unproved_declarations(loop, items)

    def _keep_unproved_declarations(self, loop: ir.Node, items: list[ir.Value]) -> None:
        """A false shape in the body sizes the empty outputs too, so all that leads to them stays as declared."""
        inferred = self._inferred
        sources = sources_within(loop.attributes["body"].as_graph(), items)
        tensors = [value for value in sources if isinstance(inferred.info(value), Tensor)]
        if any(declares_more(value, inferred[value]) for value in tensors):
            self._hide(read_by(loop), with_rank=True)
            self.hidden.update(dict.fromkeys(sources, True))
            self._protect(loop)

    def _hide_branch_differences(self, node: ir.Node) -> None:
        """Hide the outputs whose shapes differ between the branches of an old If."""
        for first, second in zip(*(branch.outputs for branch in subgraphs(node))):
            if self._inferred[first].shape != self._inferred[second].shape:
                # From a rank, onnx may derive a size, such as a weight's.
                self._hide([first, second], with_rank=True)
                self._protect(node)

    def _is_misjudged(self, node: ir.Node) -> bool:
        """Return whether the runtime would mishandle `node` if it knew what we know."""
        inferred, op = self._inferred, op_name(node)
        if _runtime_rejects_ranks(inferred, node):
            return True
        if op == "If":
            # The runtime refuses a constant condition that is no single flag, even where the If never runs.
            dims = inferred[given_inputs(node)[0]].static
            if dims is not None and math.prod(dims) != 1:
                return True
        if op in _MISHANDLE_ZERO:
            # The runtime refuses a constant divisor of 0, and drops an Expand to 0 as if it did nothing.
            value = node.inputs[-1] or node.outputs[0]
            tensor = inferred[value]
            may_fold_to_zero = (
                tensor.ints is None and node.graph is not inferred.model.graph and value in self._foldable
            )
            return tensor.dtype in INTEGER_RANGES and (0 in _numbers(tensor) or may_fold_to_zero)
        if op in _CASTS and inferred[node.outputs[0]].dtype is ir.DataType.FLOAT16:
            numbers = _numbers(inferred[node.inputs[0] or node.outputs[0]])
            with np.errstate(over="ignore"):
                return any(float(np.float16(number)) != number for number in numbers)
        if node.domain or op in _ALWAYS_AGREED:
            return False
        if op in _MAY_DISAGREE and not inferred.decode(_MAY_DISAGREE[op], node):
            return False
        return onnx_disagrees(inferred, node)

    def _protect(self, start: ir.Node) -> None:
        """Freeze this node, and each later node whose shape onnx infers wrongly because of it."""
        inferred = self._inferred
        cannot_run = _may_fail_in_branch(inferred, start)
        pending = [start]
        while pending:
            node = pending.pop()
            if not self.frozen.isdisjoint(node.outputs):
                continue
            self.frozen.update(node.outputs)
            with_rank = _runtime_rejects_ranks(inferred, node) or onnx_rejects_ranks(inferred, node)
            self._hide(node.inputs, with_rank=with_rank)
            for value in node.outputs:
                seen, tensor = inferred.shapes_at_load.get(value), inferred[value]
                # onnx may find sizes for a node that cannot run, and we know none to compare them with.
                is_unchecked = cannot_run and tensor.shape is None and seen is not None
                if is_unchecked or _contradicts(seen, tensor):
                    self.hidden.setdefault(value, False)
                    pending += value.consumers()

    def _hide(self, values: Iterable[ir.Value | None], *, with_rank: bool) -> None:
        """Hide `values` and their sources, back to the values of which onnx knows as much as we do."""
        inferred, pending = self._inferred, list(values)
        while pending:
            value = pending.pop()
            if value is None or value.is_initializer() or inferred.stored(value) or value.graph is None:
                continue
            seen = inferred.shapes_at_load.get(value)
            if seen is not None and value not in self._foldable and not _says_more(inferred[value], seen):
                continue
            hides_rank = with_rank and seen is None
            if value in self.hidden and (self.hidden[value] or not hides_rank):
                continue
            self.hidden[value] = hides_rank
            node = value.producer() or self._owner(value.graph)
            if node is not None:
                for reader in (node, *nested_nodes(node)):
                    pending += reader.inputs
                for graph in subgraphs(node):
                    pending.extend(graph.outputs)

    def _owner(self, graph: object) -> ir.Node | None:
        """Return the node of which `graph` is a subgraph."""
        for node in all_nodes(self._inferred.model.graph):
            if graph in subgraphs(node):
                return node
        return None


def hidden_shapes(
    inferred: Inference,
    ranks: Iterable[ir.Value] = (),
    sizes: Iterable[ir.Value] = (),
    renamed: Mapping[ir.Value, int] | None = None,
) -> WithheldShapes:
    """Return what annotation must withhold because of the hazards, and of what the caller adds to them."""
    withheld = WithheldShapes(set(), {}, renamed or {})
    for value, hides_rank in Hazards(inferred, ranks, sizes).hidden.items():
        seen = withheld.known_sizes[value] = inferred.shapes_at_load.get(value, [])
        # Values that share a buffer are chosen by their shapes, as onnx completes them. An output has its own.
        is_output = value.is_graph_output() and value.graph is inferred.model.graph
        if hides_rank or (value.shape is None and _contradicts(seen, inferred[value]) and not is_output):
            withheld.untouched.add(value)
    return withheld


def _numbers(tensor: Tensor) -> list[float]:
    """Return the constant numbers that the tensor is known to hold."""
    elements = (*(tensor.elements or ()), tensor.fill)
    return [element for element in elements if isinstance(element, int | float)]


def _says_more(tensor: Tensor, seen: list[int | None]) -> bool:
    """Return whether we know an element or a size of the tensor that onnx may not."""
    if tensor.elements == () or _numbers(tensor):
        return True
    return any(isinstance(dim, int) and size is None for dim, size in zip(tensor.shape or (), seen))

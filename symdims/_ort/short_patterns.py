"""The fusions of two or three nodes that omit a check. Each function looks back from the last node."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import onnx_ir as ir

from symdims._algebra.expr import Expr
from symdims._graph.walks import op_name
from symdims._ops import ELEMENTWISE, MOVES
from symdims._ops.registry import is_barrier
from symdims._ops.tensor import INTEGER_RANGES, TRACKED_FLOATS
from symdims._ort.loaded_graph import FaultMatch, LoadedGraph
from symdims._rewriter.context import operand, operands, optional_operand, producer
from symdims._rewriter.plan import Input
from symdims._transforms.records.stream import StreamRecord

ARITHMETIC = ("Add", "Sub", "Mul", "Div")
# ONNX Runtime can move a Transpose below these.
_PASS_TRANSPOSES = frozenset(
    [*ELEMENTWISE, *MOVES, "Cast", "Clip", "Concat", "Dropout", "LogSoftmax", "Pad", "Resize", "Softmax"]
    + [f"Reduce{kind}" for kind in ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum")]
    + ["ReduceSumSquare"]
)
# The fusions around these absorb the arithmetic next to them.
_ABSORB_ARITHMETIC = ("MatMul", "MatMulInteger", "Erf", "Tanh", "Sigmoid")
_ABSORBED_STEPS = 4


def transposed_times_vector(graph: LoadedGraph, matmul: ir.Node) -> FaultMatch | None:
    return _transposed_input(matmul) if graph.rank(operand(matmul, 1)) == 1 else None


def cast_of_transposed_batch(graph: LoadedGraph, matmul: ir.Node) -> FaultMatch | None:
    """Match `Cast(Transpose(x)) @ w`, where the Transpose moves the batch and the ranks may differ."""
    ranks = {graph.rank(value) for value in operands(matmul)}
    if len(ranks) == 1 and None not in ranks:
        return None
    for position, value in enumerate(operands(matmul)):
        chain = _before_scaling(graph, value)
        dtypes = {graph[each].dtype for each in chain}
        # The CPU provider puts a Cast of its own before a float16 MatMul.
        has_cast = len(dtypes) > 1 or ir.DataType.FLOAT16 in dtypes
        if has_cast and any(map(_is_transposed_batch, chain)):
            return FaultMatch(Input(matmul, position))
    return None


def _before_scaling(graph: LoadedGraph, value: ir.Value) -> list[ir.Value]:
    """Return the values that may take the place of a MatMul's operand, once the MatMul has taken in its scale."""
    chain = graph.stand_ins(value)
    scaling = producer(chain[-1], "Mul", "Div")
    if scaling is not None:
        for x, scale in (operands(scaling), operands(scaling)[::-1]):
            if graph[scale].static is not None and graph[scale].size == 1 and graph.is_constant(scale):
                return chain + _before_scaling(graph, x)
    return chain


def _is_transposed_batch(value: ir.Value) -> bool:
    """Return whether a Transpose has moved the first axis to one of the last two places, and no other."""
    transpose = producer(value, "Transpose")
    if transpose is None:
        return False
    perm = list(transpose.attributes.get_ints("perm", ()))
    others = [axis for axis in perm if axis != 0]
    return len(perm) >= 3 and 0 in perm[-2:] and others == sorted(others)


def transposed_before_axes(graph: LoadedGraph, node: ir.Node) -> FaultMatch | None:
    """Match a Pad or a Resize that names its axes."""
    has_axes = optional_operand(node, 3) is not None if node.op_type == "Pad" else "axes" in node.attributes
    return _transposed_input(node) if has_axes else None


def _transposed_input(node: ir.Node) -> FaultMatch | None:
    """Match if the runtime can move a Transpose down to the first input of `node`."""
    reached = [operand(node, 0)]
    seen = set(reached)
    for value in reached:
        source = value.producer()
        if source is None or is_barrier(source) or op_name(source) not in _PASS_TRANSPOSES:
            continue
        if source.op_type == "Transpose":
            return FaultMatch(Input(node, 0), needs_ranks=tuple(reached[1:]))
        earlier = [each for each in source.inputs if each is not None and each not in seen]
        seen.update(earlier)
        reached += earlier
    return None


def gather_of_negative_range(graph: LoadedGraph, gather: ir.Node) -> FaultMatch | None:
    steps = graph.producer(operand(gather, 1), "Range")
    if steps is None:
        return None
    # A step that goes beyond a position table must fail. A Slice would give fewer rows, and one row broadcasts.
    if graph.inferred.metadata.changes_of(StreamRecord):
        return FaultMatch(Input(gather, 1))
    table = graph.inferred.table(gather.graph)
    for bound in operands(steps)[:2]:
        least, _ = graph[bound].span or (None, None)
        if not isinstance(least, int | Expr) or not table.at_least(least, 0):
            return FaultMatch(Input(gather, 1))
    return None


def times_inexact_reciprocal(graph: LoadedGraph, mul: ir.Node) -> FaultMatch | None:
    for position, value in enumerate(operands(mul)):
        division = graph.producer(value, "Div")
        if division is None:
            continue
        one, divisor = operands(division)
        if not graph.is_one(one):
            continue
        if graph[one].dtype in INTEGER_RANGES or graph[one].rank > (graph.rank(divisor) or 0):
            return FaultMatch(Input(mul, position))
    return None


def absorbed_operand_raises_rank(graph: LoadedGraph, node: ir.Node) -> FaultMatch | None:
    """Match `x * c` or `x + c`, where a number or a vector `c` has more axes than `x`."""
    for position, (x, other) in enumerate((operands(node), operands(node)[::-1])):
        rank, static = graph.rank(x), graph[other].static
        if rank is None or static is None or len(static) <= rank or set(static[:-1]) - {1}:
            continue
        if graph[x].dtype not in TRACKED_FLOATS or graph.is_constant(x):
            continue
        if _is_near_fusion(node, ir.Node.predecessors) or _is_near_fusion(node, ir.Node.successors):
            return FaultMatch(Input(node, position), needs_ranks=(x,))
    return None


def _is_near_fusion(start: ir.Node, neighbors: Callable[[ir.Node], Iterable[ir.Node]]) -> bool:
    level = {start}
    for _ in range(_ABSORBED_STEPS):
        found: set[ir.Node] = set()
        for node in level:
            found.update(neighbors(node))
        if any(op_name(node) in _ABSORB_ARITHMETIC for node in found):
            return True
        level = {node for node in found if op_name(node) in (*ARITHMETIC, "Cast", "Identity")}
    return False


def silu_in_float64(graph: LoadedGraph, mul: ir.Node) -> FaultMatch | None:
    if graph[mul.outputs[0]].dtype is not ir.DataType.DOUBLE:
        return None
    for position, value in enumerate(operands(mul)):
        if graph.producer(value, "Sigmoid") is not None:
            return FaultMatch(Input(mul, position))
    return None


def relu_before_clip(graph: LoadedGraph, clip: ir.Node) -> FaultMatch | None:
    """Match a Relu that gives a bound of the Clip, or an input that is not float32 or float16."""
    for position, value in enumerate(clip.inputs):
        if value is None or graph.producer(value, "Relu") is None:
            continue
        if position > 0 or graph[value].dtype not in (ir.DataType.FLOAT, ir.DataType.FLOAT16):
            return FaultMatch(Input(clip, position))
    return None


def padded_weights(graph: LoadedGraph, conv: ir.Node) -> FaultMatch | None:
    return None if graph.producer(operand(conv, 1), "Pad") is None else FaultMatch(Input(conv, 1))


def quantized_twice(graph: LoadedGraph, quantizer: ir.Node) -> FaultMatch | None:
    """Match a quantizer behind a pair with another scale or zero point, each of them one number."""
    dequantizer = graph.producer(quantizer.inputs[0], "DequantizeLinear")
    if dequantizer is None or graph.producer(dequantizer.inputs[0], "QuantizeLinear") is None:
        return None
    first = [graph.inferred.stored(value) for value in operands(dequantizer)[1:]]
    second = [graph.inferred.stored(value) for value in operands(quantizer)[1:]]
    numbers = [tensor.tobytes() for tensor in first + second if tensor is not None and tensor.size == 1]
    if len(numbers) != 4 or numbers[:2] == numbers[2:]:
        return None
    return FaultMatch(Input(quantizer, 0))


def zeros_before_pool(graph: LoadedGraph, pool: ir.Node) -> FaultMatch | None:
    """A pool ignores its own padding, which is only as good as zeros for the maximum of a Relu."""
    pad = graph.producer(pool.inputs[0], "Pad")
    if pad is None or pad.attributes.get_string("mode", "constant") != "constant":
        return None
    fill = optional_operand(pad, 2)
    number = pad.attributes.get_float("value") if fill is None else graph[fill].fill
    if isinstance(number, int | float) and number != 0:
        return None
    given = optional_operand(pad, 1)
    if given is not None and not graph.is_constant(given):
        return None
    pads = pad.attributes.get_ints("pads") if given is None else graph[given].ints
    is_maximum_of_relu = pool.op_type == "MaxPool" and producer(pad.inputs[0], "Relu") is not None
    if pads and is_maximum_of_relu and _keeps_windows(pool, max(pads)):
        return None
    return FaultMatch(Input(pool, 0))


def _keeps_windows(pool: ir.Node, padding: int) -> bool:
    """Return whether the pool has the same windows with so much more padding, and data in each."""
    kernel, pads, strides, dilations = (
        pool.attributes.get_ints(name) or [default]
        for name, default in (("kernel_shape", 1), ("pads", 0), ("strides", 1), ("dilations", 1))
    )
    if max(dilations) > 1 or (pool.attributes.get_int("ceil_mode") and max(strides) > 1):
        return False
    return padding + max(pads) < min(kernel)


def batch_norm_of_other_axis(graph: LoadedGraph, norm: ir.Node) -> FaultMatch | None:
    """The fusion scales the columns of the weights, which are the channels only of an unmoved matrix."""
    x = operand(norm, 0)
    matmul = graph.producer(x, "MatMul", reshaped=True)
    if matmul is None or (graph.origin(x) is matmul.outputs[0] and graph.rank(x) == 2):
        return None
    return FaultMatch(Input(norm, 0))


def broadcast_to_constant_zero(graph: LoadedGraph, node: ir.Node) -> FaultMatch | None:
    """Match an Expand or arithmetic whose constant operand makes an axis of the other one empty."""
    positions = (0,) if node.op_type == "Expand" else (0, 1)
    for position in positions:
        edge = Input(node, position)
        if emptied_axes(graph, edge):
            return FaultMatch(edge)
    return None


def emptied_axes(graph: LoadedGraph, edge: Input) -> list[int]:
    """Return the axes of an operand that are broadcast to a constant 0."""
    x, other = operand(*edge), operand(edge.node, 1 - edge.position)
    sizes = graph[other].elements if edge.node.op_type == "Expand" else graph[other].static
    if sizes is None or 0 not in sizes:
        return []
    if edge.node.op_type != "Expand" and not graph.is_constant(other):
        return []
    dims = graph[x].shape or ()
    aligned = zip(reversed(range(len(dims))), reversed(sizes))
    return [axis for axis, size in aligned if size == 0 and dims[axis] != 0]

"""Find the values whose last bit, or whose sign of zero, decides a result.

A discontinuous node turns the smallest change of a float into a large one: a comparison, a
rounding, an ArgMax. In `Conv(mask, ones) / 25 == 1` the sums are exact and lie right on the
discontinuity, so any other rounding changes the result.

A layer with learned weights ends the danger. Its sums lie on a discontinuity only by accident, and
every kernel rounds them in its own way. So we protect the nodes back to the nearest such layer,
and a network keeps its fusions.
"""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Collection, Iterable

import numpy as np
import onnx_ir as ir

from symdims._graph.walks import op_name, reachable, subgraphs
from symdims._inference.result import Inference
from symdims._ops import MOVES
from symdims._ops.tensor import INTEGER_RANGES, DataType
from symdims._rewriter.constants import UNREADABLE, read
from symdims._rewriter.legality import PlannedNodes, plain_value
from symdims._rewriter.plan import Input, Output, Plan, Planned
from symdims._rewriter.signs import Sign, sign_of

_FLOATS = frozenset([DataType.FLOAT, DataType.DOUBLE, DataType.FLOAT16, DataType.BFLOAT16])

_PLACING = """Compress Concat ConstantOfShape DepthToSpace OneHot Pad ReverseSequence Scatter ScatterElements ScatterND
    SpaceToDepth Trilu Where"""
MOVING = frozenset([*MOVES, *_PLACING.split()])
_ROUNDED_ALIKE = """Abs Add ArgMax ArgMin Cast CastLike Ceil Clip ConcatFromSequence CumSum Div Equal EyeLike Floor
    Greater GreaterOrEqual Hardmax IsInf IsNaN Less LessOrEqual Max MaxPool Min Mod Mul Neg NonZero Pow Range Reciprocal
    ReduceMax ReduceMin Relu Round SequenceAt SequenceConstruct Shape Sign Size SplitToSequence Sqrt Sub TopK"""
# Every kernel gives the same bits for these. The last bit of any other operator is the kernel's own.
EXACT = MOVING | frozenset(_ROUNDED_ALIKE.split())

# These jump at each whole number, or wherever two values are equal.
_JUMP_OFTEN = frozenset(["Cast", "CastLike", "Ceil", "Equal", "Floor", "Mod", "Round", "Unique"])
_CHOOSING = """Binarizer Ceil Floor Hardmax Mod OneHot Range Round Shrink Sign ThresholdedRelu TreeEnsemble
    TreeEnsembleRegressor Unique"""
_BOUNDED_DOMAIN = ("Acos", "Acosh", "Asin", "Atanh")  # They give NaN beyond 1.
# Any node that makes integers of floats is discontinuous too.
_DISCONTINUOUS = frozenset([*_CHOOSING.split(), *_BOUNDED_DOMAIN])
_IGNORE_LAST_BIT = frozenset(["Dropout", "EyeLike", "IsInf", "IsNaN", "SequenceLength", "Shape", "Size"])
# These have a pole, or the end of their domain, where this operand is 0.
_SINGULAR_OPERAND = {"Div": 1, "Log": 0, "Pow": 0, "Reciprocal": 0, "Sqrt": 0}
_KEEP_ZERO = frozenset([*MOVES, "Abs", "Cast", "Clip", "Div", "Max", "Min", "Mul", "Neg", "Pow", "Relu", "Sqrt"])

_LAYER = re.compile("Attention|Conv|Einsum|Gemm|GRU|LSTM|MatMul|MoE|RNN")
_WEIGHT_VIEWS = frozenset([*MOVES, "Cast", "DequantizeLinear"])
_SATURATING = frozenset(["Clip", "HardSigmoid"])
_LAST_BIT = "the result is rounded or compared, where its last bit decides"
_MAX_SEARCHED = 64  # We look at so many values before a discontinuous node.
_SAMPLE_SIZE = 256
_LEAST_DISTINCT = 12


class SensitiveValues:
    """This knows which values must keep their last bit, and which must keep the sign of a zero."""

    def __init__(self, inferred: Inference, nodes: Collection[ir.Node], learned: dict[ir.Value, bool]) -> None:
        """`learned` caches which values are learned weights, from one round to the next."""
        self._inferred = inferred
        self._learned = learned
        self._owners: dict[ir.Graph, ir.Node] = {}
        self.keep_last_bit: set[ir.Value] = set()
        self.keep_zero_sign: set[ir.Value] = set()
        for node in nodes:
            self._owners.update(dict.fromkeys(inferred.walked_subgraphs(node), node))
        for node in nodes:
            self.add(node)

    def add(self, node: ir.Node) -> None:
        """Protect what `node` reads, if it is discontinuous."""
        self._mark(self.keep_last_bit, self._sensitive_operands(node))
        self._mark(self.keep_zero_sign, self._divisors(node))

    def inherit(self, old: ir.Value | None, new: ir.Value) -> None:
        """Protect `new`, which takes the place of `old`, in the same way."""
        for marked in (self.keep_last_bit, self.keep_zero_sign):
            if old in marked:
                self._mark(marked, [new])

    def objection(self, plan: Plan, changed: list[ir.Value], nodes: PlannedNodes) -> str | None:
        """Return why `plan`, which recomputes `changed`, could move a value across a discontinuity."""
        if plan.is_verbatim:
            return None
        if self._moves_float16_rounding(plan):
            return _LAST_BIT
        changed = list(changed)
        rounds = False
        for planned, (dtype, *_) in nodes.output_dtypes.items():
            if _has_own_last_bit(planned):
                if dtype not in INTEGER_RANGES:
                    rounds = True
                    if planned.clone_of:
                        changed += planned.clone_of.outputs
                elif planned.op == "Resize":
                    return "another kernel would round the interpolated integers differently"
        if rounds and not self.keep_last_bit.isdisjoint(changed):
            return _LAST_BIT
        if (rounds or plan.may_flip_zero) and not self.keep_zero_sign.isdisjoint(changed):
            return "the result is a divisor, where the sign of a zero decides"
        return None

    def _moves_float16_rounding(self, plan: Plan) -> bool:
        """ONNX Runtime computes float16 nodes in float32, and rounds only between some, such as at a Transpose.

        So even a node that does nothing has to stay. A constant is no such change, since it is only made if exact.
        """
        for old, replacement in plan.replacements.items():
            value = old.value if isinstance(old, Input) else old
            if value not in self.keep_last_bit or self._inferred[value].dtype is not DataType.FLOAT16:
                continue
            if isinstance(replacement, Planned | Output):
                return True
            if isinstance(replacement, ir.Value) and not replacement.is_initializer():
                return True
        return False

    def _sensitive_operands(self, node: ir.Node) -> list[ir.Value]:
        operands = self._operands_at_jump(node)
        # A threshold or a ranking is no danger to what a learned layer has computed.
        if node.op_type not in _JUMP_OFTEN and any(map(self._comes_from_learned_layer, operands)):
            return []
        return operands

    def _operands_at_jump(self, node: ir.Node) -> list[ir.Value]:
        op = node.op_type
        if op_name(node) in _SINGULAR_OPERAND:
            return self._difference_at_pole(node)
        if op in _IGNORE_LAST_BIT:
            return []
        if op in ("Resize", "RoiAlign") or (op == "GridSample" and node.attributes.get_string("mode") == "nearest"):
            return self._floats(node.inputs[1:])  # Coordinates and scales are rounded.
        if op in _DISCONTINUOUS:
            return self._floats(node.inputs)
        for output in node.outputs:
            dtype = self._inferred.info(output).dtype
            if dtype is not None and dtype not in _FLOATS and output.name and not subgraphs(node):
                return self._floats(node.inputs)
        return []

    def _difference_at_pole(self, node: ir.Node) -> list[ir.Value]:
        """In `Sqrt(1 - mean)`, a last bit decides between 0 and NaN."""
        operand = node.inputs[_SINGULAR_OPERAND[node.op_type]]
        if self._is_whole_power(node):
            return []
        for value in reachable(self._floats([operand]), self._zero_sources):
            if self._is_difference(value):
                return self._floats([operand])
        return []

    def _zero_sources(self, value: ir.Value) -> list[ir.Value]:
        """Return the operands whose 0 makes `value` 0."""
        node = value.producer()
        if node is None or node.op_type not in _KEEP_ZERO or sign_of(self._inferred, value) is Sign.POSITIVE:
            return []
        if node.op_type in ("Mul", "Max", "Min"):
            return self._floats(node.inputs)
        return self._floats(node.inputs[:1])

    def _is_difference(self, value: ir.Value) -> bool:
        """Return whether a Sub computes `value`, or an Add of something negated."""
        node = value.producer()
        if node is None or node.op_type != "Add":
            return node is not None and node.op_type == "Sub"
        for term in self._floats(node.inputs):
            number = self._inferred[term].fill
            source = term.producer()
            if (isinstance(number, float) and number < 0) or (source is not None and source.op_type == "Neg"):
                return True
        return False

    def _divisors(self, node: ir.Node) -> list[ir.Value]:
        """Return the operands whose sign of zero becomes the sign of an infinity."""
        op = op_name(node)
        if op == "Div":
            return self._floats(node.inputs[1:])
        if op in ("Reciprocal", "BitCast") or (op == "Pow" and not self._is_whole_power(node)):
            return self._floats(node.inputs[:1])
        return []

    def _is_whole_power(self, node: ir.Node) -> bool:
        if node.op_type != "Pow" or node.inputs[1] is None:
            return False
        exponent = self._inferred[node.inputs[1]].fill
        return isinstance(exponent, int | float) and exponent >= 0 and exponent % 1 == 0

    def _floats(self, values: Iterable[ir.Value | None]) -> list[ir.Value]:
        """Return the values that may be floats, as one of unknown type may."""
        floats = []
        for value in filter(None, values):
            dtype = self._inferred.info(value).dtype
            if dtype is None or dtype in _FLOATS:
                floats.append(value)
        return floats

    def _mark(self, marked: set[ir.Value], values: list[ir.Value]) -> None:
        """Add `values` and what they are computed from, back to the nearest learned layers."""
        pending = list(values)
        while pending:
            value = pending.pop()
            if value in marked:
                continue
            if marked is self.keep_zero_sign and sign_of(self._inferred, value) >= Sign.UNSIGNED:
                continue  # It is never -0.0, whatever it is computed from.
            marked.add(value)
            pending += self._floats(self._sources(value))

    def _sources(self, value: ir.Value) -> list[ir.Value | None]:
        node = value.producer()
        if node is None and value.is_graph_input() and value.graph in self._owners:
            # A loop's body reads the loop's inputs and its own outputs.
            node = self._owners[value.graph]
        if node is None or node.op_type == "DynamicQuantizeLinear" or self._is_learned_layer(node):
            return []
        sources = list(node.inputs)
        for graph in subgraphs(node):
            sources.extend(graph.outputs)
        return sources

    def _comes_from_learned_layer(self, value: ir.Value) -> bool:
        """Return whether a learned layer lies shortly before `value`, and nothing between them rounds."""
        pending = deque([value])
        for _ in range(_MAX_SEARCHED):
            if not pending:
                break
            node = pending.popleft().producer()
            if node is None or node.op_type in _SATURATING or node.op_type in _DISCONTINUOUS:
                continue
            is_embedding = node.op_type in ("DequantizeLinear", "Gather") and self._is_learned(node.inputs[0])
            if is_embedding or self._is_learned_layer(node):
                return True
            # A Cast turns the sums of a quantized layer, such as MatMulInteger, into floats.
            if node.op_type == "Cast" and any(map(self._is_learned_layer, node.predecessors())):
                return True
            is_fixed_filter = _LAYER.search(node.op_type) and self._has_weight(node)
            if node.op_type == "Concat":
                pending += self._floats(node.inputs[:1])
            elif not is_fixed_filter:
                pending += self._floats(node.inputs)
        return False

    def _has_weight(self, node: ir.Node) -> bool:
        return any(self._weight_behind(value) is not None for value in node.inputs[:2])

    def _is_learned_layer(self, node: ir.Node) -> bool:
        return _LAYER.search(node.op_type) is not None and any(map(self._is_learned, node.inputs))

    def _weight_behind(self, value: ir.Value | None) -> ir.TensorProtocol | None:
        """Return the stored matrix or kernel of which `value` is a view, if there is one."""
        while value is not None:
            stored = value.const_value if value.is_initializer() else self._inferred.stored(value)
            if stored is not None:
                return stored if len(stored.shape) > 1 else None
            node = value.producer()
            if node is None or node.op_type not in _WEIGHT_VIEWS:
                break
            value = node.inputs[0]
        return None

    def _is_learned(self, value: ir.Value | None) -> bool:
        if value is None:
            return False
        if value not in self._learned:
            weight = self._weight_behind(value)
            self._learned[value] = weight is not None and _looks_learned(weight)
        return self._learned[value]


def _has_own_last_bit(planned: Planned) -> bool:
    """Return whether kernels may differ in the last bit of this node's result."""
    if planned.op == "Resize":
        return bool(plain_value(planned.attributes.get("mode", "nearest")) != "nearest")
    return planned.op not in EXACT


def _looks_learned(weight: ir.TensorProtocol) -> bool:
    """Learned weights have both signs and many irregular sizes. Those of a box, Gauss or Sobel filter do not."""
    if weight.size < _LEAST_DISTINCT or weight.dtype is DataType.STRING:
        return False
    try:
        numbers = read(weight).reshape(-1)
    except UNREADABLE:
        return True  # Only a large tensor is stored in external data.
    # Trained layers have dead channels, so the sample comes from all over. The stride is odd to miss no column.
    stride = numbers.size // (16 * _SAMPLE_SIZE) | 1
    sample = numbers[::stride].astype(float)
    sample = sample[np.isfinite(sample) & (sample != 0)]
    sample = sample[:: max(sample.size // _SAMPLE_SIZE, 1)]
    distinct = np.unique(np.abs(sample)).size
    if weight.dtype not in _FLOATS and weight.dtype.bitwidth <= 8:  # It is quantized.
        return distinct >= min(_LEAST_DISTINCT, weight.dtype.bitwidth)
    if weight.dtype in INTEGER_RANGES or not (sample * 256 % 1).any():
        return False
    return distinct >= max(_LEAST_DISTINCT, sample.size // 2 + 1) and sample.min() < 0 < sample.max()

"""Replace the nodes whose inputs are all constant, within limits that keep the file and the work small."""

from __future__ import annotations

import math
from collections import deque

import onnx_ir as ir

from symdims._inference.tensor import INTEGER_RANGES, TRACKED_FLOATS, Tensor
from symdims._rewriting.plan import Plan
from symdims._rewriting.site import Site, on
from symdims._simplify.evaluation import EVALUATED, Array, evaluate

MAX_ELEMENTS = 2**20  # of each input and result
MAX_EXTERNAL_ELEMENTS = 2**14  # larger weights stay on disk

# The last bit of these is each runtime's own.
_APPROXIMATED = frozenset(["Cos", "Exp", "Log", "MatMul", "ReduceSum", "Sigmoid", "Sin", "Tanh"])
_STEPS = frozenset(["Ceil", "Floor", "Mod", "Round", "Sign"])
_MAX_READERS = 32


@on(*EVALUATED)
def fold(site: Site) -> Plan | None:
    node = site.node
    stored: dict[ir.Value, ir.TensorProtocol] = {}
    for value in node.inputs:
        if value is not None:
            if (tensor := site.stored(value)) is None:
                return None
            stored[value] = tensor
    expected = [site[output] for output in node.outputs]
    if not all(map(_is_plain, [*expected, *(site[value] for value in stored)])):
        return None
    if not _is_affordable(site, stored, expected):
        return None
    if node.op_type in _APPROXIMATED and expected[0].dtype in TRACKED_FLOATS and _meets_step(site):
        return None
    inputs = [value and site.array(value, MAX_ELEMENTS) for value in node.inputs]
    results = evaluate(node, inputs, expected[0], site.opset)
    return Plan(dict(zip(node.outputs, results))) if results and all(map(_fits, results, expected)) else None


def _is_plain(tensor: Tensor) -> bool:
    is_numpy_type = tensor.dtype in INTEGER_RANGES or tensor.dtype in TRACKED_FLOATS
    return is_numpy_type and tensor.static is not None and math.prod(tensor.static) <= MAX_ELEMENTS


def _is_affordable(site: Site, stored: dict[ir.Value, ir.TensorProtocol], results: list[Tensor]) -> bool:
    if any(isinstance(t, ir.ExternalTensor) and t.size > MAX_EXTERNAL_ELEMENTS for t in stored.values()):
        return False
    added = sum(math.prod(result.static or ()) * result.dtype.itemsize for result in results if result.dtype)
    freed = sum(t.nbytes for value, t in stored.items() if all(use.node is site.node for use in value.uses()))
    return added <= freed + site.editor.context.fold_growth


def _meets_step(site: Site) -> bool:
    """Whether the result is soon rounded or compared, as in `floor(log(n) / log(2))`, where the last bit decides."""
    pending = deque(site.node.outputs[0].consumers())
    for _ in range(_MAX_READERS):
        if not pending:
            break
        if (reader := pending.popleft()).op_type in EVALUATED:
            if reader.op_type in _STEPS or site[reader.outputs[0]].dtype in INTEGER_RANGES:
                return True
            pending += (user for output in reader.outputs for user in output.consumers())
    return False


def _fits(array: Array, expected: Tensor) -> bool:
    return expected.dtype is not None and array.dtype == expected.dtype.numpy() and array.shape == expected.shape


RULES = [fold]

"""Simplify alone, and hold the result against ONNX Runtime."""

import onnx

from symdims.fusions._rules import FUSIONS
from tests.support import check_optimization, op_counts, parse

NO_FUSIONS = list(FUSIONS)
SIZES = ({"a": 2, "b": 3}, {"a": 1, "b": 1}, {"a": 5, "b": 4}, {"a": 0, "b": 2}, {"a": 3, "b": 0})
FILLED = SIZES[:3]


def simplified(model, sizes=SIZES, **options):
    """Checks outputs, claims, idempotence and validity. Nothing may be assumed about empty inputs."""
    result = check_optimization(model, *sizes, **{"skip": NO_FUSIONS, "allow_empty": True} | options)
    onnx.checker.check_model(result, full_check=True)
    return result


def ops_left(text, sizes=SIZES, opset=21, **weights):
    """The operators that remain, subgraphs included, in alphabetical order."""
    return " ".join(sorted(op_counts(simplified(parse(text, opset, **weights), sizes)).elements()))


def constant(model, name):
    (tensor,) = [tensor for tensor in model.graph.initializer if tensor.name == name]
    return onnx.numpy_helper.to_array(tensor).tolist()

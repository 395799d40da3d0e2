"""The feeds that ONNX Runtime 1.20 cannot run, or computes otherwise than 1.32. Tests leave out only these."""

import re

import numpy as np
import pytest

from tests.support import IS_RUNTIME_OLD, op_counts, session

# An axis of size 0 kills the process in these kernels, or leaves their output unset.
KILLED_BY_EMPTY_AXIS = {
    "DecoderMaskedMultiHeadAttention",
    "DFT",
    "DynamicQuantizeLSTM",
    "Einsum",
    "FusedMatMul",
    "GroupQueryAttention",
    "GRU",
    "LSTM",
    "MultiHeadAttention",
    "OneHot",
    "QLinearSoftmax",
    "RNN",
}
# These read past their weights if the input's last axis has another size.
RECURRENT = {"DynamicQuantizeLSTM", "GRU", "LSTM", "RNN"}
MISSING_OPERATOR = (
    "is not a registered function|Could not find an implementation|This is an invalid model|is_onesided and"
)


def session_or_skip(model):
    """Load a test's own model. The test is skipped if an older runtime lacks an operator, or one of its inputs."""
    try:
        return session(model)
    except Exception as error:
        if IS_RUNTIME_OLD and re.search(MISSING_OPERATOR, str(error)):
            pytest.skip(f"this ONNX Runtime lacks this form of {model.graph.node[-1].op_type}")
        raise


def is_unsafe(model, feed):
    """True if the installed runtime may crash, or read out of bounds, in the last node of `model`."""
    if not IS_RUNTIME_OLD:
        return False
    node = model.graph.node[-1]
    if node.op_type in KILLED_BY_EMPTY_AXIS and any(not np.size(array) for array in feed.values()):
        return True
    if node.op_type in RECURRENT:
        weight = next(tensor for tensor in model.graph.initializer if tensor.name == node.input[1])
        width = weight.dims[1 if node.op_type == "DynamicQuantizeLSTM" else 2]
        return feed[node.input[0]].shape[-1] != width
    return False


def has_no_query_for_old_attention(model, sizes):
    """True if an empty batch or sequence would kill the installed runtime in the model's MultiHeadAttention."""
    return IS_RUNTIME_OLD and op_counts(model)["MultiHeadAttention"] and 0 in (sizes.get("batch"), sizes.get("seq"))


def gives_another_shape(node, values):
    """True if the installed runtime's kernel gives another shape than 1.32's, which symdims follows."""
    if not IS_RUNTIME_OLD or not node.input or not isinstance(values.get(node.input[0]), np.ndarray):
        return False
    x, y = values[node.input[0]], values[node.output[0]]
    if node.op_type.startswith(("Reduce", "Arg")):
        return not x.size  # it does not reduce an axis that is counted from the end
    if node.op_type.endswith("Pool"):
        rounds_up = any(attribute.name == "ceil_mode" and attribute.i for attribute in node.attribute)
        return not x.size or not y.size or (rounds_up and node.domain == "")  # it differs on windows that do not fit
    if node.op_type == "Slice" and len(node.input) == 5:
        starts, axes, steps = (values[node.input[position]] for position in (1, 3, 4))
        return any(step < 0 and start < -x.shape[axis] for start, axis, step in zip(starts, axes, steps))
    return False

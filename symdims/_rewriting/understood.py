"""The attributes and inputs that the rules understand. A node with any other is opaque, so a new opset is safe."""

from __future__ import annotations

import onnx_ir as ir

from symdims._graphs import op_name
from symdims._inference.hazards import is_barrier
from symdims._inference.ops.elementwise import VARIADIC
from symdims._rewriting.target import SKIP_LAYER_NORM, SKIP_RMS_NORM

OPAQUE = None  # the kind of such a node

# The operators, the most inputs that they may have, and their attributes. "flag?" is 0 or 1; "name=1" is only that.
# An operator that is not listed may have two inputs and no attribute.
_FORMS = [
    ((*VARIADIC, "SequenceConstruct"), None, ""),
    (("Where", "Range"), 3, ""),
    (("Concat",), None, "axis"),
    (("Flatten", "Gather", "GatherElements", "Softmax"), 2, "axis"),
    (("Squeeze", "Unsqueeze"), 2, "axes"),
    (("Reshape",), 2, "allowzero?"),
    (("Transpose",), 1, "perm"),
    (("Slice",), 5, "starts ends axes"),
    (("Split",), 2, "axis split num_outputs"),
    (("Pad",), 4, "mode pads value"),
    (("GatherND",), 2, "batch_dims"),
    (("ScatterND",), 3, "reduction"),
    (("ScatterElements",), 3, "axis reduction"),
    (("Cast", "CastLike"), 2, "to saturate round_mode"),
    (("Constant",), 0, "value value_int value_ints value_float value_floats value_string value_strings"),
    (("ConstantOfShape",), 1, "value"),
    (("Shape",), 1, "start end"),
    (("Clip",), 3, "min max"),
    (("CumSum",), 2, "exclusive? reverse?"),
    (("Trilu",), 2, "upper?"),
    (("Mod",), 2, "fmod?"),
    (("Dropout",), 3, "ratio seed"),
    (
        ("ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum", "ReduceL2", "ReduceProd", "ReduceSumSquare"),
        2,
        "axes keepdims? noop_with_empty_axes?",
    ),
    (("MaxPool", "AveragePool"), 1, "kernel_shape strides pads dilations ceil_mode? count_include_pad? storage_order"),
    (("Conv",), 3, "auto_pad dilations group kernel_shape pads strides"),
    (("ConvTranspose",), 3, "auto_pad dilations group kernel_shape pads strides output_padding output_shape"),
    (("BatchNormalization",), 5, "epsilon momentum training_mode=0 spatial=1"),
    (("InstanceNormalization",), 3, "epsilon"),
    (
        ("Resize",),
        4,
        "antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside extrapolation_value "
        "keep_aspect_ratio_policy mode nearest_mode",
    ),
    (("Einsum",), None, "equation"),
    (("Gemm",), 3, "alpha beta transA transB"),
    (("Gelu",), 1, "approximate"),
    (("LayerNormalization",), 3, "axis epsilon stash_type=1"),
    (("RMSNormalization", "SimplifiedLayerNormalization"), 2, "axis epsilon stash_type=1"),
    ((SKIP_LAYER_NORM,), 5, "epsilon"),
    ((SKIP_RMS_NORM,), 4, "epsilon"),
    (("Attention",), 4, "scale is_causal? q_num_heads kv_num_heads softcap softmax_precision qk_matmul_output_mode"),
    (("com.microsoft.MultiHeadAttention",), 8, "num_heads scale unidirectional? mask_filter_value"),
    (("RotaryEmbedding",), 4, "interleaved? num_heads rotary_embedding_dim"),
    (("com.microsoft.RotaryEmbedding",), 4, "interleaved? num_heads rotary_embedding_dim scale"),
    (("com.microsoft.QuickGelu", "Celu", "Elu", "LeakyRelu", "Swish", "ThresholdedRelu"), 1, "alpha"),
    (("HardSigmoid",), 1, "alpha beta"),
    (("Selu",), 1, "alpha gamma"),
    (("LogSoftmax", "Hardmax"), 1, "axis"),
    (("LpNormalization",), 1, "axis p"),
    (("ArgMax", "ArgMin"), 1, "axis keepdims? select_last_index?"),
    (("TopK",), 2, "axis k largest? sorted=1"),
    (("ScatterElements",), 3, "axis reduction"),
    (("GridSample",), 2, "align_corners? mode padding_mode"),
    (("DepthToSpace", "SpaceToDepth"), 1, "blocksize mode"),
    (("GroupNormalization",), 3, "epsilon num_groups stash_type=1"),
    (("LRN",), 1, "alpha beta bias size"),
    (("RNN", "GRU", "LSTM"), 8, "activations direction hidden_size layout=0 linear_before_reset? input_forget? clip"),
    (("MatMulInteger",), 4, ""),
    (("com.microsoft.MatMulNBits",), 6, "K N accuracy_level bits block_size"),
    (("If",), 1, "then_branch else_branch"),
    (("Loop",), None, "body"),
    (("SequenceEmpty",), 0, "dtype"),
    (("SequenceInsert",), 3, ""),
    (("SplitToSequence",), 2, "axis keepdims?"),
    (("ConcatFromSequence",), 1, "axis new_axis?"),
    (("DequantizeLinear",), 3, "axis block_size output_dtype"),
]


def _allowed(word: str) -> tuple[str, tuple[int, ...] | None]:
    name, _, only = word.rstrip("?").partition("=")
    return name, (int(only),) if only else (0, 1) if word.endswith("?") else None


_PLAIN: tuple[int | None, dict[str, tuple[int, ...] | None]] = (2, {})
_UNDERSTOOD = {op: (inputs, dict(map(_allowed, words.split()))) for ops, inputs, words in _FORMS for op in ops}


def kind(node: ir.Node | None) -> str | None:
    """The operator of `node`, as rules match it; None if it has anything that they do not understand."""
    if node is None or is_barrier(node):
        return None
    most, attributes = _UNDERSTOOD.get(op := op_name(node), _PLAIN)
    for name, attribute in node.attributes.data.items():
        if name not in attributes or ((values := attributes[name]) is not None and attribute.value not in values):
            return None
    return None if most is not None and len(node.inputs) > most and any(node.inputs[most:]) else op

"""Which operators have rules, and the rules that ONNX Runtime's CPU provider cannot run from a line of text."""

import re
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest
from onnx.reference import ReferenceEvaluator

import symdims
from symdims._inference.control_flow import CONTROL_FLOW
from symdims._inference.result import Inference
from symdims._ops.registry import OPERATORS, Operator
from tests.ops.operator_cases import model_of
from tests.support import assert_claims_hold, evaluate, feed, parse, shapes, stripped

WITHOUT_RULE = {"Gradient"}  # it works on a whole graph
NEWEST_OPSET = 29
DOCS = Path(__file__).parents[2] / "docs" / "operators.md"

RULES = {key for key, record in OPERATORS.items() if record.shape_rule}


def test_every_standard_operator_has_a_rule():
    schemas = [s for s in onnx.defs.get_all_schemas_with_history() if s.since_version <= NEWEST_OPSET]
    assert {s.name for s in schemas if (s.domain, s.name) not in {*RULES, *CONTROL_FLOW}} == WITHOUT_RULE


def test_the_docs_name_every_contrib_operator():
    words = set(re.findall(r"\w+", DOCS.read_text()))
    assert {name for domain, name in RULES if domain == "com.microsoft"} <= words


def test_the_example_in_the_docs_prints_what_it_says(monkeypatch, capsys):
    monkeypatch.setitem(OPERATORS, ("acme", "PairUp"), Operator())  # so that the rule is gone afterwards
    example = re.search(r"```python\n(.*?)```", DOCS.read_text(), re.DOTALL)[1]
    exec(example, {})
    assert capsys.readouterr().out == example.rsplit("# ", 1)[1]


@pytest.mark.parametrize(
    ("inputs", "node", "weights"),
    [
        *(("float[a,b] x", f"y = {name}(x)", {}) for name in ("Expm1", "Log1p", "LogCumSumExp")),
        *(("float[a,b] x", f"y = {name}(x, x)", {}) for name in ("GeGLU", "SwiGLU")),
        ("float[b] x, float[b,a] w", "y = Gemm(x, w)", {}),
        ("float[2,b,a] x, float[3,b] w", "y = Gemm<transA=1, transB=1>(x, w)", {}),
        ("float[a,4] x, int64[a,b] groups", "y = GroupedMatMul<transB=1>(x, w, groups)", {"w": (2, 3, 4)}),
        ("uint8[a,b] x", "y = Pack<bits=3>(x)", {}),
        ("uint8[a,b] x", "y = Pack<radix=3, group_size=5, axis=0, output_type=12>(x)", {}),
        ("uint8[a,2] x", "y = Unpack<bits=3>(x, count)", {"count": 5}),
        ("uint8[36] x", 'y = DequantizePacked<format="gguf:q4_0", shape=[2,32], output_dtype=10>(x)', {}),
        ("float[a,b,4] x", "y, h = GRU<hidden_size=3, layout=1>(x, w, r)", {"w": (1, 9, 4), "r": (1, 9, 3)}),
        ("float[1,2,a,4] q, float[1,2,b,4] k, float[1,2,b,6] v", "y = ai.onnx.preview.FlexAttention(q, k, v)", {}),
        ("float[a,b] x", "z = Abs(x) \n y, h = ai.onnx.preview.training.Adagrad(r, t, x, x, z)", {"r": (), "t": 1}),
    ],
)
def test_rule_agrees_with_the_reference_implementation(inputs, node, weights):
    model = model_of(inputs, node, NEWEST_OPSET, **weights)
    inferred = symdims.infer(model)
    for sizes in ({"a": 1, "b": 1}, {"a": 3, "b": 11}, {"a": 23, "b": 2}):
        for output, result in zip(inferred.graph.output, ReferenceEvaluator(model).run(None, feed(model, **sizes))):
            assert [evaluate(str(dim), sizes) for dim in shapes(inferred)[output.name]] == list(result.shape)
            assert output.type.tensor_type.elem_type == onnx.helper.np_dtype_to_tensor_dtype(result.dtype)


@pytest.mark.parametrize(
    ("inputs", "node", "expected"),
    [
        ("float[n,h,w,8] x, float[8] g", "y = @GroupNorm<groups=2, activation=0>(x, g, g)", ["n", "h", "w", 8]),
        ("float[n,8] x, float[8] g", "y = @BiasSplitGelu(x, g)", ["n", 4]),
        ("float[n,8] x, float[8,3] w", "y = @GemmFastGelu(x, w)", ["n", 3]),
        ("float[n,h,9,4] x, float[2,1,3,4] k", "y = @NhwcConv(x, k)", ["n", "h", 7, 2]),
        ("float[n,h,9,4] x, float[2,4,1,3] k", "y = @NhwcFusedConv(x, k)", ["n", "h", 7, 2]),
        ("float[n,5] x, float[5,24] w", "y = @PackedAttention<num_heads=2>(x, w)", ["n", 8]),
        ("float[n,2,3,4] x", "y = @PackedMultiHeadAttention<num_heads=2>(x)", ["n", 8]),
        (
            "float[n,32] x, float[p,16,1,8] c",
            "y = @PagedAttention<num_heads=2, kv_num_heads=1>(x, , , c, c)",
            ["n", 16],
        ),
        (
            "float[b,s,8] x, int32[b] counts",
            "packed, offsets = @RemovePadding(x, counts) \n y = @RestorePadding(packed, offsets)",
            ["b", "s", 8],
        ),
        ("float[b,s,16] q, float[9] c", "y = @SparseAttention<num_heads=2>(q, q, q, c, c)", ["b", "s", 16]),
        ("float[32,2] t, float[s] x", "n = Size(x) \n y = @RelativePositionBias(t, n, n)", [1, 2, "s", "s"]),
        ("float[b,s,8] q", "y = @GatedRelativePositionBias<num_heads=2>(q)", ["b", 2, "s", "s"]),
    ],
)
def test_rule_follows_its_schema(inputs, node, expected):
    assert shapes(symdims.infer(model_of(inputs, node)))["y"] == expected


def test_a_model_saved_by_onnx_runtime_has_blocked_channels(tmp_path):
    model = parse(
        """g (float[n,16,h,w] x) => (y, z) {
            a = Conv<strides=[2,2]>(x, k)
            b = MaxPool<kernel_shape=[2,2]>(a)
            c = Resize<mode="nearest", coordinate_transformation_mode="asymmetric", nearest_mode="floor">(b, , scales)
            y = AveragePool<kernel_shape=[2,2], strides=[2,2]>(c)
            z = GlobalAveragePool(c)
        }""",
        k=(32, 16, 3, 3),
        scales=np.float32([1, 1, 2, 3]),
    )
    options = ort.SessionOptions()
    options.log_severity_level, options.optimized_model_filepath = 4, str(tmp_path / "saved.onnx")
    ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    saved = stripped(onnx.load(tmp_path / "saved.onnx"))
    if not any(node.domain.endswith("nchwc") for node in saved.graph.node):
        pytest.skip("ONNX Runtime has no blocked layout for this processor")
    feeds = [feed(model, n=n, h=h, w=w) for n, h, w in ((1, 5, 6), (2, 12, 9))]
    assert_claims_hold(symdims.infer(saved), feeds, exact=True)


@pytest.mark.parametrize(
    ("node", "dtypes"),
    [
        ("y, nk, nv = @MultiHeadAttention<num_heads=2>(x, x, x)", ["FLOAT16"] * 3),
        ("y, nk = @GroupQueryAttention<num_heads=2, kv_num_heads=1>(x, x, x, q, q, ids, ids)", ["FLOAT16", "UINT8"]),
        ("y, index, total = @EmbedLayerNormalization(ids, , x, x, , x, x)", ["FLOAT16", "INT32", "FLOAT16"]),
        ("y = @MatMulNBits<K=16, N=3, block_size=16>(x, q, x)", ["FLOAT16"]),
        ("y = @MatMulIntegerToFloat(q, q, x, x)", ["FLOAT16"]),
        ("y = @GatherBlockQuantized(q, ids, x)", ["FLOAT16"]),
        ("y = @QGemm(q, x, q, q, x, q)", ["FLOAT"]),
        ("y = @QLinearConcat<axis=0>(x, q, q, x, q)", ["UINT8"]),
        ("y = @QLinearConv(q, x, q, q, x, q, x, q)", ["UINT8"]),
        ("y, nk, nv = Attention(x, x, x)", ["FLOAT16"] * 3),
    ],
)
def test_dtypes_need_no_rank(node, dtypes):
    known = Inference(ir.from_proto(model_of("float16[] x, uint8[] q, int32[] ids", node, 23)))
    assert not known.conflicts
    assert [known[value].dtype.name for value in known.model.graph.outputs] == dtypes


@pytest.mark.parametrize(
    ("inputs", "node"),
    [("float[n,m] x", "y = DFT<axis=0>(x)"), ("float[n,2,3] x", 'y = Einsum<equation="ij->i">(x)')],
)
def test_an_input_of_the_wrong_rank_gives_a_dtype_alone(inputs, node):
    known = Inference(ir.from_proto(model_of(inputs, node, 17)))
    assert known[known.model.graph.outputs[0]][:2] == (ir.DataType.FLOAT, None)


def test_an_image_has_a_size_that_depends_on_data():
    height, width, channels = shapes(symdims.infer(model_of("uint8[n] x", "y = ImageDecoder(x)")))["y"]
    assert len({"n", height, width}) == 3
    assert channels == 3


def test_gemm_gives_a_matrix_whatever_it_is_given():
    model = model_of("float[] x", "y = Gemm<transB=1>(x, w)", w=(3, 2))
    inferred = symdims.infer(model)
    assert shapes(inferred)["y"][1:] == [3]
    assert_claims_hold(inferred, [{"x": np.ones((rows, 2), np.float32)} for rows in (0, 1, 5)])

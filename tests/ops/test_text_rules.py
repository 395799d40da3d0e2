"""Maps, tokens and generated text, and the remaining operators of ONNX Runtime."""

import numpy as np
import onnx
import pytest

import symdims
from tests.ops.operator_cases import Case, model_of, table
from tests.support import assert_claims_hold, feed, parse, session, shapes

TOKENIZER = 'y = @Tokenizer<mark=0, mincharnum=1, pad_value="#", tokenexp="[a-z]+">(x)'


@table(
    Case("float[a,b] x", "y = @UnfoldTensor<size=3, step=2>(x)"),
    Case("float[a,b] x", "y = @UnfoldTensor<size=2, dim=0>(x)"),
    Case("float[a,b] x", "y = @DynamicTimeWarping(x)", exact=False),
    Case("float[n,2,h,w] x", "y = Crop<border=[1,2,0,1]>(x)", 9),
    Case("float[n,2,h,w] x", "y = Crop<border=[1,0,0,1], scale=[2,3]>(x)", 9),
    Case("float[n,2,h,w] x", "y = ImageScaler<scale=2.0, bias=[1.0, 2.0]>(x)", 9),
    Case("float[a,b] x", "y = Affine<alpha=2.0, beta=1.0>(x)", 9),
    Case("float[b,s,2,8] q, float[b,s,4,6] v", 'y, state = @GatedDeltaNet<update_rule="linear">(q, q, v)'),
    Case(
        "float[b,1,8] q, float[b,2,6,4] past, int32[1] length",
        "y, key, value = @MultiHeadAttention<num_heads=2>(q, q, q, , , , past, past, length)",
        values={"length": lambda b: [3]},
        nonzero="b",
    ),
)
def test_rule_agrees_with_onnx_runtime(case):
    case.check()


def test_tokens_get_an_axis_unless_the_input_may_be_empty():
    model = model_of("string[n] x", TOKENIZER)
    feeds = [{"x": np.array(texts, object)} for texts in (["a b c", "d"], [""], [])]
    assert shapes(symdims.infer(model))["y"] == ["n", "tokenizer_0"]
    assert_claims_hold(symdims.infer(model), feeds[:2])
    assert_claims_hold(symdims.infer(model, allow_empty=True), feeds)


@pytest.mark.parametrize(
    ("values", "node", "dims"),
    [
        ("float", "DictVectorizer<int64_vocabulary=[1,5,7]>", [1, 3]),
        ("float", 'CastMap<map_form="SPARSE", max_map=9, cast_to="TO_INT64">', [1, 9]),
        ("float", "CastMap", [1, "castmap_0"]),
    ],
)
def test_a_map_becomes_one_row(values, node, dims):
    model = parse(f"g (map(int64, {values}) x) => (y) {{ r = ai.onnx.ml.{node}(x)  y = Identity(r) }}")
    inferred = symdims.infer(model)
    (result,) = session(model).run(None, {"x": {1: 0.5, 5: 2.0}})
    assert shapes(inferred)["y"] == dims
    assert all(isinstance(dim, str) or dim == size for dim, size in zip(dims, result.shape, strict=True))
    assert inferred.graph.output[0].type.tensor_type.elem_type == onnx.helper.np_dtype_to_tensor_dtype(result.dtype)
    assert inferred.graph.input == model.graph.input


def test_a_zip_map_needs_a_column_for_each_label():
    text = """g (float[n,k] x) => (seq(map(int64, float)) z, y) {
        y = Neg(x)  z = ai.onnx.ml.ZipMap<classlabels_int64s=[3,4]>(y) }"""
    inferred = symdims.infer(model := parse(text))
    assert shapes(inferred)["y"] == ["n", 2]
    assert inferred.graph.output[0] == model.graph.output[0]
    assert len(session(inferred).run(None, feed(model, n=3, k=2))[0]) == 3
    with pytest.raises(Exception, match="features"):
        session(model).run(None, feed(model, n=3, k=4))


# The smallest decoder that the searches take: one layer, one head of size 2, and 5 words.
DECODER = """decoder = gpt (int32[B,S] input_ids, int32[B,S] position_ids, int32[B,T] attention_mask,
        float[2,B,1,P,2] past_0) => (float[B,S,5] logits, float[2,B,1,T,2] present_0) {
    logits = Gather(words, input_ids)  k = Gather(keys, input_ids)  u = Unsqueeze(k, axes)  kv = Concat<axis=0>(u, u)
    present_0 = Concat<axis=3>(past_0, kv) }"""


@pytest.mark.parametrize(
    ("node", "inputs", "dims"),
    [
        ("y = com.microsoft.GreedySearch", "", {"y": ["b", 7]}),
        ("y = com.microsoft.Sampling", "", {"y": ["b", 7]}),
        ("y, z = com.microsoft.BeamSearch", ", two, three, two, penalty", {"y": ["b", 2, 7], "z": ["b", 2]}),
    ],
)
def test_generated_sequences_are_as_long_as_they_may_be(node, inputs, dims):
    outputs = ", ".join(dims)
    text = f"g (int32[b,s] x) => ({outputs}) {{ {node}<eos_token_id=4, pad_token_id=4, {DECODER}>(x, seven{inputs}) }}"
    numbers = {name: np.int32([n]) for name, n in (("two", 2), ("three", 3), ("seven", 7))}
    model = parse(text, 17, penalty=np.float32([1]), words=(5, 5), keys=(5, 2), axes=[0, 2], **numbers)
    found = shapes(inferred := symdims.infer(model))
    assert {name: found[name] for name in dims} == dims
    for batch, length in ((1, 1), (3, 4)):
        results = session(inferred).run(None, feed(model, b=batch, s=length))
        assert [result.shape for result in results] == [(batch, *each[1:]) for each in dims.values()]


@pytest.mark.parametrize(
    ("inputs", "node", "expected"),
    [
        ("float[n,8] x", "y = @SwiGLU(x)", ["n", 4]),
        ("float[n,8] x", "y = @SwiGLU(x, x)", ["n", 8]),
        ("float[n,8] x, float[3,8] w", "y = @GemmFloat8<transB=1>(x, w)", ["n", 3]),
        ("float[b,n,8] x, uint8[3,4] w", "y = @MatMulBlockQuantizedFp4Weight(x, w)", ["b", "n", 3]),
        ("float[n,8] x, uint8[9] w, float[8,3] like", "s = Shape(like) \n y = @MatMulFpQ4(x, w, s)", ["n", 3]),
        ("float[n,8] x", "y = @MatMulNBitsMlp<K=8, N=5>(x)", ["n", 5]),
        ("float[n,8] x", "q, k, y = @MatMulNBitsQkv<K=8, Nq=6, Nkv=2>(x)", ["n", 2]),
        ("int8[b,n,8] x, float s, int8[8,3] w", "y = @QOrderedMatMul(x, s, w)", ["b", "n", 3]),
        ("int8[b,n,8] x", "y = @QOrderedAttention<qkv_hidden_sizes=[4,4,6]>(x)", ["b", "n", 6]),
        ("float[n,b,8] x", "y, k, v = @DecoderAttention<num_heads=2>(x, x)", ["n", "b", 8]),
        (
            "float[b,1,8] x, float[8,24] w, float[2,b,2,m,4] past",
            "r, y = @DecoderMaskedSelfAttention<num_heads=2, past_present_share_buffer=1>(x, w, , , past)",
            [2, "b", 2, "m", 4],
        ),
        ("float[b,n,4] e, float16[b,2,n,4] q", "r, y = @GemmaRotaryEmbedding(e, q, q, q, q)", ["b", 2, "n", 4]),
        ("float[b,n,4] x", "count, y = EfficientNMS_TRT<max_output_boxes=9>(x, x)", ["b", 9, 4]),
    ],
)
def test_rule_follows_its_schema(inputs, node, expected):
    assert shapes(symdims.infer(model_of(inputs, node)))["y"] == expected

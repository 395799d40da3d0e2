"""Folded operators, held against ONNX Runtime."""

import threading

import numpy as np
import onnx
import pytest

import symdims
from symdims._simplify import evaluation
from tests.simplify.support import NO_FUSIONS
from tests.support import assert_same_outputs, op_counts, parse

RNG = np.random.default_rng(0)
# Too large for inference to know their elements.
FLOATS = RNG.uniform(-9, 9, (2, 12, 12)).astype(np.float32)
INTS = RNG.integers(1, 9, (2, 12, 12)) * RNG.choice([-1, 1], (2, 12, 12))
CONSTANTS = {
    "f": FLOATS[0],
    "g": FLOATS[1],
    "positive": abs(FLOATS[0]),
    "halves": np.round(FLOATS[0] * 2) / 2,
    "i": INTS[0],
    "j": INTS[1],
    "p": INTS[0] > 0,
    "q": INTS[1] > 0,
    "zero": 0,
    "one": 1,
    "many": 200,
    "at": [1],
    "to": [-2],
    "back": [-1],
    "far": [-99],
    "twice": [2, 1],
    "shape": [2, 12, 12],
    "flat": [0, 3, -1],
    "rows": [[1], [-1]],
    "repeated": [[11], [-1]],
    "lines": FLOATS[1, :2],
    "low": np.float32(-1),
    "high": np.float32(30),
    "step": np.float32(0.1),
    "unit": np.float32(1),
    "huge": FLOATS[0] * 1e30,
    "nan": np.where(INTS[0] > 0, np.nan, FLOATS[0]),
    "half": (FLOATS[0] * 1000).astype(np.float16),
    "wide": INTS[0] * 2**40,
    "bytes": (INTS[0] * 14).astype(np.int8),
    "powers": abs(INTS[1]),
    "image": FLOATS[None],
    "kernel": FLOATS[:, None, :3, :3],
    "sizes": [1, 2, 7, 20],
    "margins": [1, 0, 2, 3],
    "order": np.argsort(FLOATS[0]),
    "lowest": np.full((12, 12), -(2**31), np.int32),
    "minus": np.int32(-1),
    "infinite": np.where(INTS[0] > 0, np.inf, FLOATS[0]),
}
FOLDED = """Abs(i) Add(f,g) Add(i,j) And(p,q) Cast<to=7>(f) Cast<to=9>(f) Cast<to=2>(i) Cast<to=10>(i) Ceil(f)
    Clip(f,low,high) Concat<axis=-1>(f,g) ConstantOfShape(shape) Cos(f) CumSum(i,one)
    CumSum<exclusive=1,reverse=1>(f,zero) Div(f,g) Div(i,j) Equal(i,j) Exp(f) Expand(f,shape) Flatten<axis=0>(f)
    Floor(f) Gather<axis=1>(f,rows) GatherND(f,rows) Greater(f,g) GreaterOrEqual(i,j) Less(f,g) LessOrEqual(i,j)
    Log(positive) MatMul(f,g) Max(f,g,low) Min(i,j) Mod(i,j) Mod<fmod=1>(i,j) Mod<fmod=1>(f,g) Mul(f,g) Neg(f) Not(p)
    Or(p,q) Pow(positive,low) Pow(f,one) Range(zero,many,one) Range(low,high,unit) Reciprocal(f) ReduceMax(f,at)
    ReduceMin<keepdims=0>(f,at) Relu(f) Reshape(f,flat) Round(halves) ScatterND(f,rows,lines) Sigmoid(f) Sign(f) Sin(f)
    Slice(f,at,to) Split<num_outputs=1>(f) Sqrt(positive) Squeeze(f) Sub(f,g) Tanh(f) Tile(f,twice) Transpose(f)
    Trilu<upper=0>(f,one) Unsqueeze(f,back) Where(p,f,g) Xor(p,q)
    ReduceSum(i,at) ReduceSum<keepdims=0>(positive,back) Slice(f,far,far,at,back) Slice(f,back,far,at,back)
    ScatterND<reduction="add">(f,rows,lines) ScatterElements<axis=1>(f,order,g) GatherElements<axis=1>(f,order) Erf(f)
    Einsum<equation="ij,kj->ik">(f,g) Gemm<transB=1>(f,g) Softmax(f) EyeLike(f) Pad<mode="reflect">(f,margins) ArgMax(f)
    Conv<group=2>(image,kernel) Resize<mode="cubic">(image,"","",sizes) GlobalAveragePool(image) ReduceL2(f,at)
    NonZero(p) Unique(i) Pow(i,powers) Mul(i,j) Pad(half,margins) Neg(half) CastLike(i,f)
    Add(infinite,f) Transpose(nan)"""
DECLINED = """Cast<to=10>(f)
    Cast<to=6>(huge) Cast<to=10>(huge) Log(f) Max(nan,f) Mul(half,half) Pow(i,j) Range(low,high,step)
    ScatterND(f,repeated,lines) ScatterND<reduction="add">(f,repeated,lines) ScatterElements(f,powers,g) Max(wide,j)
    ReduceSum(wide,at) Mul(bytes,bytes) Div(lowest,minus) Mod(lowest,minus) Exp(huge) Sin(half) Sin(infinite)
    Gather(f,far) QuantizeLinear(f,step) DequantizeLinear(bytes,step) Bernoulli(positive)"""


def model_of(call):
    used = call[call.index("(") + 1 : -1].split(",")
    model = parse(f"g () => (y) {{ y = {call} }}", **{name: CONSTANTS[name] for name in used if name != '""'})
    return onnx.shape_inference.infer_shapes(model, data_prop=True)


@pytest.mark.parametrize("call", FOLDED.split())
def test_a_fold_gives_what_onnx_runtime_gives(call):
    model = model_of(call)
    result = symdims.optimize(model, skip=NO_FUSIONS)
    assert op_counts(result) == {"Identity": 1}
    assert_same_outputs(model, result, [{}], 1e-5)


@pytest.mark.parametrize("call", DECLINED.split())
def test_no_fold_where_runtimes_may_differ(call):
    model = model_of(call)
    assert op_counts(symdims.optimize(model, skip=NO_FUSIONS)) == op_counts(model)


def test_the_outputs_of_a_node_are_folded_as_far_as_they_are_used():
    model = parse("g () => (int64[12,1] y) { unused, y = TopK(f, at) }", f=FLOATS[0], at=[1])
    assert_same_outputs(model, result := symdims.optimize(model), [{}])
    assert op_counts(result) == {"Identity": 1}


def test_what_comes_before_a_node_that_stays_is_folded():
    text = "g () => (float[12,12,12] y) { e = Expand(f, shape)  n = Neg(e)  l = Log(n)  y = Abs(l) }"
    result = symdims.optimize(parse(text, f=FLOATS[0], shape=[12, 1, 1]))
    assert op_counts(result) == {"Log": 1, "Abs": 1}


def test_a_runtime_that_dies_leaves_the_node_and_is_started_again(monkeypatch):
    model = model_of("Softmax(f)")
    evaluation.KERNELS.stop()
    with monkeypatch.context() as patch:
        patch.setattr(evaluation, "MAX_SECONDS", 0)
        assert op_counts(symdims.optimize(model)) == {"Softmax": 1}
    assert op_counts(symdims.optimize(model)) == {"Identity": 1}


def test_threads_get_their_own_results():
    models, results = [model_of(f"{op}(f)") for op in ("Sin", "Cos", "Erf", "Tanh") * 3], {}
    threads = [threading.Thread(target=lambda i=i: results.update({i: symdims.optimize(models[i])})) for i in range(12)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [results[index] for index in range(12)] == [symdims.optimize(model) for model in models]

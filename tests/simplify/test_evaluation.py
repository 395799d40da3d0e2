"""Every operator that is folded, held against ONNX Runtime."""

import numpy as np
import onnx
import pytest

import symdims
from symdims._simplify.evaluation import EVALUATED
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
    ReduceSum(i,at) ReduceSum<keepdims=0>(positive,back)"""
DECLINED = """Cast<to=10>(f)
    Cast<to=6>(huge) Cast<to=10>(huge) Log(f) Max(nan,f) Mul(half,half) Pow(i,j) Range(low,high,step)
    ScatterND(f,repeated,lines) ScatterND<reduction="add">(f,rows,lines) Slice(f,far,far,at,back) Max(wide,j)
    ReduceSum(wide,at)"""


def model_of(call):
    used = call[call.index("(") + 1 : -1].split(",")
    model = parse(f"g () => (y) {{ y = {call} }}", **{name: CONSTANTS[name] for name in used})
    return onnx.shape_inference.infer_shapes(model, data_prop=True)


@pytest.mark.parametrize("call", FOLDED.split())
def test_a_fold_gives_what_onnx_runtime_gives(call):
    model = model_of(call)
    result = symdims.optimize(model, skip=NO_FUSIONS)
    assert op_counts(result) == {"Identity": 1}
    assert_same_outputs(model, result, [{}], 1e-5)


def test_each_folded_operator_is_tested():
    assert {call.replace("<", "(").split("(")[0] for call in FOLDED.split()} == EVALUATED


@pytest.mark.parametrize("call", DECLINED.split())
def test_no_fold_where_runtimes_may_differ(call):
    model = model_of(call)
    assert op_counts(symdims.optimize(model, skip=NO_FUSIONS)) == op_counts(model)

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import symdims
from symdims._rewriting.context import Context
from symdims._simplify.folding import MAX_EXTERNAL_ELEMENTS
from tests.simplify.support import NO_FUSIONS, ops_left, simplified
from tests.support import op_counts, parse


def test_constant_nodes_become_shared_initializers():
    result = simplified(
        parse("""g (float[a,b] x) => (float[a,b] y) {
            two = Constant<value=float {2}>()  again = Constant<value_float=2.0>()
            m = Mul(x, two)  n = Add(m, again)  y = Div(n, stored) }""", stored=np.float32(2), unused=(3,))
    )  # fmt: skip
    assert [node.op_type for node in result.graph.node] == ["Mul", "Add", "Div"]
    assert len(result.graph.initializer) == 1


def test_zero_and_negative_zero_are_not_shared():
    text = "g (float[a] x) => (float[a] y, float[a] z) { y = Div(x, plus)  z = Div(x, minus) }"
    assert ops_left(text, plus=np.float32(0), minus=np.float32(-0.0)) == "Div Div"


def test_a_large_constant_is_lifted_without_renaming_the_callers_tensor():
    model = parse("g (float[a,600] x) => (float[a,600] y) { w = Constant<value=float[1] {0}>()  y = Mul(x, w) }")
    model.graph.node[0].attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(np.arange(600, dtype="f"), "own"))
    before = model.SerializeToString()
    assert op_counts(simplified(model)) == {"Mul": 1}
    assert model.SerializeToString() == before


def test_a_constant_output_keeps_its_name():
    text = (
        'g (float[a,3] x) => (int64[1] n, string[1] s) { n = Shape<start=1>(x)  s = Constant<value_strings=["s"]>() }'
    )
    assert ops_left(text) == "Constant Identity"


def test_an_overridable_initializer_is_neither_folded_nor_dropped():
    text = "g (float[a,2] x, float[2] w, float[2] spare) => (float[a,2] y) { n = Neg(w)  y = Add(x, n) }"
    result = simplified(parse(text, w=(2,), spare=(2,)))
    assert op_counts(result) == {"Neg": 1, "Add": 1}
    assert [tensor.name for tensor in result.graph.initializer] == ["w", "spare"]


def test_a_transposed_weight_is_folded():
    text = "g (float[a,100] x) => (float[a,90] y) { t = Transpose(w)  y = MatMul(x, t) }"
    assert ops_left(text, w=(90, 100)) == "MatMul"


def test_a_large_weight_that_stays_in_use_is_not_copied():
    text = "g (float[a,100] x) => (float[a,100] y) { t = Transpose(w)  m = MatMul(x, t)  y = MatMul(m, w) }"
    assert ops_left(text, w=(90, 100)) == "MatMul MatMul Transpose"


@pytest.mark.parametrize(
    ("length", "left"), [(Context.fold_growth // 8, "Identity"), (Context.fold_growth // 4, "Range")]
)
def test_a_fold_may_add_only_so_much(length, left):
    text = "g (float[a] x) => (int64[?] y) { y = Range(zero, n, one) }"
    assert ops_left(text, zero=0, n=length, one=1) == left


def test_compressed_weights_stay_compressed():
    text = """g (float[a,100] x) => (float[a,100] y) {
        d = DequantizeLinear(q, scale)  c = Cast<to=1>(half)  m = Add(c, d)  y = MatMul(x, m) }"""
    weights = {"q": np.ones((100, 100), np.int8), "scale": np.float32(0.01), "half": np.eye(100, dtype=np.float16)}
    assert ops_left(text, **weights) == "Add Cast DequantizeLinear MatMul"


def test_large_external_weights_are_not_read(tmp_path):
    text = "g (float[a,2] x) => (float[a,?] y) { t = Transpose(w)  y = MatMul(x, t) }"
    onnx.save(parse(text, w=(MAX_EXTERNAL_ELEMENTS, 2)), tmp_path / "m.onnx", save_as_external_data=True, location="w")
    model = symdims.optimize(ir.load(tmp_path / "m.onnx"), skip=NO_FUSIONS)
    assert isinstance(model.graph.initializers["w"].const_value, ir.ExternalTensor)


def test_random_operators_are_neither_folded_nor_merged():
    model = parse("g () => (float[2] y) { p = RandomUniformLike(w)  q = RandomUniformLike(w)  y = Sub(p, q) }", w=(2,))
    assert op_counts(symdims.optimize(model)) == {"RandomUniformLike": 2, "Sub": 1}


def test_common_subexpressions_and_dead_code():
    text = """g (float[a,b] x, float[a,b] z) => (float[a,b] y, float[a,b] same) {
        p = Mul(x, z)  q = Mul(z, x)  dead = Sin(p)  y = Tanh(p)  same = Tanh(q) }"""
    assert ops_left(text) == "Identity Mul Tanh"


@pytest.mark.parametrize(
    ("pair", "left"),
    [
        ("p = Sub(x, z)  q = Sub(z, x)", "Add Sub Sub"),
        ("p = Elu<alpha=1.0>(x)  q = Elu<alpha=2.0>(x)", "Add Elu Elu"),
        ("p = Softmax<axis=0>(x)  q = Softmax<axis=1>(x)", "Add Softmax Softmax"),
    ],
)
def test_near_duplicates_stay(pair, left):
    assert ops_left(f"g (float[a,b] x, float[a,b] z) => (float[a,b] y) {{ {pair}  y = Add(p, q) }}") == left


@pytest.mark.parametrize("step", ["r = Floor(q)", "n = Cast<to=7>(q)  r = Cast<to=1>(n)"])
@pytest.mark.parametrize(
    ("curve", "numbers"),
    [
        ("l = Log(numbers)  q = Div(l, ln2)", 2.0 ** np.arange(-15, 15)),
        ("l = Log(numbers)  d = Log(two)  q = Div(l, d)", 2.0 ** np.arange(16)),
        ("q = Exp(numbers)", np.log(np.arange(1, 200))),
    ],
)
def test_an_approximation_is_not_folded_before_it_is_rounded(curve, numbers, step):
    text = f"g (float x) => (float[?] y) {{ {curve}  {step}  y = Add(r, x) }}"
    simplified(parse(text, numbers=np.float32(numbers), ln2=np.float32(np.log(2)), two=np.float32(2)), [{}])

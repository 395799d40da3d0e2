import numpy as np
import onnx
import pytest

import symdims
from tests.simplify.support import ops_left, simplified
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


def test_compressed_weights_stay_compressed():
    text = """g (float[a,100] x) => (float[a,100] y) {
        d = DequantizeLinear(q, scale)  c = Cast<to=1>(half)  m = Add(c, d)  y = MatMul(x, m) }"""
    weights = {"q": np.ones((100, 100), np.int8), "scale": np.float32(0.01), "half": np.eye(100, dtype=np.float16)}
    assert ops_left(text, **weights) == "Add Cast DequantizeLinear MatMul"


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16, np.float16])
@pytest.mark.parametrize("cast", ["Cast<to=1>(t)", "CastLike(t, scale)"])
def test_small_narrow_weights_are_moved_but_not_widened(dtype, cast):
    text = f"g (float[a,6] x) => (float[a,5] y) {{ t = Transpose(w)  c = {cast}  m = Mul(c, scale)  y = MatMul(x, m) }}"
    result = simplified(parse(text, w=np.arange(30, dtype=dtype).reshape(5, 6), scale=np.float32(0.5)))
    assert "Transpose" not in op_counts(result)
    assert [t.data_type for t in result.graph.initializer if t.dims] == [
        onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    ]


WEIGHT = np.random.default_rng(0).normal(size=(40, 40)).astype(np.float32)


def changed_at(index):
    other = WEIGHT.copy()
    other.flat[index] += 1
    return other


@pytest.mark.parametrize(
    ("other", "count"), [(WEIGHT, 1), (WEIGHT[None], 2), (changed_at(0), 2), (changed_at(800), 2), (changed_at(-1), 2)]
)
def test_equal_weights_are_stored_once(other, count):
    text = "g (float[a,b,40] x) => (float[a,b,40] y) { p = MatMul(x, w)  q = Tanh(p)  y = MatMul(q, v) }"
    assert len(simplified(parse(text, w=WEIGHT, v=other)).graph.initializer) == count


def test_a_folded_weight_is_shared_with_its_equal():
    text = "g (float[a,40] x) => (float[a,40] y) { p = MatMul(x, w)  q = Tanh(p)  t = Transpose(v)  y = MatMul(q, t) }"
    assert len(simplified(parse(text, w=WEIGHT, v=WEIGHT.T)).graph.initializer) == 1


@pytest.mark.parametrize(("other", "stored"), [(WEIGHT, [1, 0, 0]), (changed_at(0), [0, 1, 1])])
def test_branches_share_equal_weights(other, stored):
    model = parse("""g (float[a,40] x, bool c) => (float[a,40] y) { y = If(c) <
        then_branch = t () => (float[a,40] p) { p = MatMul(x, w) },
        else_branch = e () => (float[a,40] q) { n = Tanh(x)  q = MatMul(n, w) }> }""")
    for branch, weight in zip(model.graph.node[0].attribute, (WEIGHT, other)):
        branch.g.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    graph = simplified(model, [{"a": 2, "c": True}, {"a": 3, "c": False}]).graph
    assert [len(each.initializer) for each in (graph, *(branch.g for branch in graph.node[0].attribute))] == stored


def test_an_overridable_weight_is_not_shared():
    text = "g (float[a,40] x, float[40,40] v) => (float[a,40] y) { p = MatMul(x, w)  y = MatMul(p, v) }"
    assert len(simplified(parse(text, w=WEIGHT, v=WEIGHT)).graph.initializer) == 2


@pytest.mark.parametrize(("op", "count"), [("MatMul", 2), ("Mul", 1)])
def test_each_reader_of_a_quantized_weight_keeps_what_the_runtime_needs(op, count):
    text = f"""g (float[40,40] x) => (float[40,40] y) {{
        d = DequantizeLinear(w, scale)  e = DequantizeLinear(v, scale)  p = {op}(x, d)  y = {op}(p, e) }}"""
    result = symdims.optimize(parse(text, w=WEIGHT.astype(np.int8), v=WEIGHT.astype(np.int8), scale=np.float32(0.1)))
    assert op_counts(result)["DequantizeLinear"] == 2
    assert sum(bool(tensor.dims) for tensor in result.graph.initializer) == count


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

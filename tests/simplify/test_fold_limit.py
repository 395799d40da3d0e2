"""What folding may add to a model, and how much of it is in memory."""

import tracemalloc

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import symdims
from symdims import _files
from symdims.passes import OptimizePass, SimplifyShapesPass
from tests.simplify.support import simplified
from tests.support import assert_same_outputs, feed, op_counts, parse

ONCE = [{"a": 1}]


def stored_bytes(model):
    return sum(onnx.numpy_helper.to_array(tensor).nbytes for tensor in model.graph.initializer)


def ramps(*lengths, **weights):
    """One output of 8 bytes an element for each length."""
    outputs = ", ".join(f"int64[?] y{i}" for i in range(len(lengths)))
    body = "  ".join(f"y{i} = Range(zero, n{i}, one)" for i in range(len(lengths)))
    body += "  z = Mul(x, w)" if weights else "  z = Neg(x)"
    ends = {f"n{i}": length for i, length in enumerate(lengths)}
    return parse(f"g (float[a] x) => ({outputs}, float[?] z) {{ {body} }}", zero=0, one=1, **ends, **weights)


@pytest.mark.parametrize(("limit", "left"), [(0, 4), (8000, 3), (20000, 2), (30000, 1), (40000, 0), (None, 0)])
def test_one_limit_holds_for_the_whole_model_and_for_a_second_run(limit, left):
    model = ramps(1003, 1002, 1001, 999)
    result = simplified(model, ONCE, fold_limit=limit)
    assert op_counts(result)["Range"] == left
    assert limit is None or stored_bytes(result) <= stored_bytes(model) + limit
    assert any("folded_bytes" in entry.value for entry in result.metadata_props) == (0 < left < 4)


def test_a_higher_limit_goes_on_from_an_earlier_run():
    result = symdims.optimize(ramps(1003, 1002, 1001, 1000), fold_limit=20000)
    assert op_counts(symdims.optimize(result, fold_limit=30000))["Range"] == 1


@pytest.mark.parametrize(
    ("weights", "length", "left"), [(1, 130_000, 0), (1, 132_000, 1), (2**25, 160_000, 0), (2**25, 170_000, 1)]
)
def test_the_default_is_a_mebibyte_or_a_hundredth_of_the_weights(weights, length, left):
    model = ir.from_proto(ramps(length, w=(1,)))
    value = model.graph.initializers["w"]
    value.const_value = ir.Tensor(np.broadcast_to(np.float32(2), [weights]))
    value.shape = value.const_value.shape
    assert sum(node.op_type == "Range" for node in symdims.optimize(model).graph) == left


@pytest.mark.parametrize("run", [OptimizePass, SimplifyShapesPass])
def test_the_passes_take_the_limit(run):
    for limit, op in ((0, "Range"), (8000, "Identity")):
        assert run(fold_limit=limit)(ir.from_proto(ramps(1000))).model.graph[0].op_type == op


@pytest.mark.parametrize("limit", [-1, 1.5, "1MB", True])
def test_a_limit_is_a_number_of_bytes(limit):
    with pytest.raises(symdims.SymdimsError, match="fold limit"):
        symdims.optimize(ramps(1), fold_limit=limit)


def test_a_chain_is_judged_by_its_end():
    text = """g (float[a,1000] x) => (float[a,1000] y) {
        t = Unsqueeze(w, last)  square = Sub(w, t)  far = ReduceMax(square, last)  r = Squeeze(far)  y = Mul(x, r) }"""
    assert op_counts(simplified(parse(text, w=(1000,), last=[-1]), fold_limit=0)) == {"Mul": 1}


def test_a_chain_is_folded_up_to_the_node_that_is_too_large():
    text = """g (float[a] x) => (float[?,?] y) {
        r = Range(zero, n, one)  f = Cast<to=1>(r)  s = Sqrt(f)  y = Expand(s, shape) }"""
    result = simplified(parse(text, zero=0, n=1000, one=1, shape=[1000, 1]), ONCE)
    assert op_counts(result) == {"Expand": 1}


@pytest.mark.parametrize(("limit", "left"), [(50_000, "ConstantOfShape Identity"), (70_000, "Identity Identity")])
def test_a_fill_only_gets_what_better_folds_leave(limit, left):
    text = "g () => (float[?] y, int64[?] z) { y = ConstantOfShape(shape)  z = Range(zero, n, one) }"
    result = simplified(parse(text, shape=[5000], zero=0, n=5000, one=1), ONCE, fold_limit=limit)
    assert sorted(op_counts(result).elements()) == left.split()


@pytest.mark.parametrize(("limit", "left"), [(0, 1), (None, 0)])
def test_a_weight_that_stays_in_use_is_only_copied_within_the_limit(limit, left):
    text = "g (float[a,100] x) => (float[a,100] y) { t = Transpose(w)  m = MatMul(x, t)  y = MatMul(m, w) }"
    assert op_counts(simplified(parse(text, w=(90, 100)), fold_limit=limit))["Transpose"] == left


def test_the_parts_of_a_weight_cost_nothing_together():
    text = """g (float[a,50] x) => (float[a,50] y) {
        p = Slice(w, zero, half)  q = Slice(w, half, all)  m = MatMul(x, p)  y = MatMul(m, q) }"""
    model = parse(text, w=(100, 50), zero=[0], half=[50], all=[100])
    assert op_counts(simplified(model, fold_limit=0)) == {"MatMul": 2}


def layers(path, count, width):
    """Each weight is transposed and then scaled. The last is the first again."""
    steps = (
        f"t{i} = Transpose(w{i})  g{i} = Gemm(h{i}, t{i})  m{i} = Mul(g{i}, s)  h{i + 1} = Tanh(m{i})"
        for i in range(count)
    )
    weights = {
        f"w{i}": np.random.default_rng(i % (count - 1)).random((width, width), np.float32) - 0.5 for i in range(count)
    }
    text = f"g (float[a,{width}] h0) => (float[a,{width}] h{count}) {{ {'  '.join(steps)} }}"
    onnx.save(parse(text, s=np.float32(0.1), **weights), path, save_as_external_data=True, location="data")
    return onnx.load(path)


def test_external_weights_are_rewritten_a_few_at_a_time(tmp_path):
    count, width = 24, 512
    original = layers(tmp_path / "in.onnx", count, width)
    tracemalloc.start()
    try:
        model = symdims.optimize(_files.load(tmp_path / "in.onnx"), fold_limit=2**21)
        _files.save(model, tmp_path / "out.onnx", source=tmp_path / "in.onnx")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    result = onnx.load(tmp_path / "out.onnx")
    assert op_counts(result) == {"Gemm": count, "Tanh": count}
    assert stored_bytes(result) == (count - 1) * width * width * 4
    assert peak < 8 * width * width * 4
    assert_same_outputs(original, result, [feed(original, a=2)])


def test_weights_that_were_not_loaded_stay_as_they_are(tmp_path):
    layers(tmp_path / "in.onnx", 3, 32)
    model = onnx.load(tmp_path / "in.onnx", load_external_data=False)
    result = symdims.optimize(model)
    assert op_counts(result) == op_counts(model)
    assert [tensor.name for tensor in result.graph.initializer] == [tensor.name for tensor in model.graph.initializer]

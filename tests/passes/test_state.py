"""A run depends on its arguments alone."""

import gc
import inspect
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx_ir as ir
import pytest

import symdims
from symdims._ops.registry import OPERATORS, Operator
from symdims.passes import FusePass, InferShapesPass, OptimizePass, SimplifyShapesPass
from tests.support import parse, session, shapes

CUSTOM = "g (float[b,4] x) => (float[?,?] y) <float[b,4] t> { t = local.Mine(x)  u = Identity(t)  y = Relu(u) }"


@pytest.fixture
def register(monkeypatch):
    monkeypatch.setitem(OPERATORS, ("local", "Mine"), Operator())  # so that the rule is removed afterwards
    return symdims.register_op("local", "Mine")


@pytest.mark.parametrize("kind", [SimplifyShapesPass, FusePass, OptimizePass])
def test_a_pin_is_applied_once(kind):
    result = kind(dims={"b": 2})(ir.from_proto(parse(CUSTOM)))
    assert shapes(ir.to_proto(result.model))["y"] == [2, 4]


def test_the_report_and_the_model_agree_on_fresh_names():
    text = "g (float[n] x) => (int64[?,?] y) { spare = NonZero(x)  r = Relu(x)  y = NonZero(r) }"
    for model in (parse(text), parse("g (float[n] x) => (int64[?,?] y) { y = NonZero(x) }")):
        result = OptimizePass()(ir.from_proto(model))
        assert shapes(ir.to_proto(result.model))["y"] == list(result.report.outputs[0].shape)
    assert result.report.outputs[0].shape == (1, "nonzero_0")


def test_the_keywords_show_in_the_signature_and_no_other_is_taken():
    assert list(inspect.signature(symdims.infer).parameters) == [
        "model",
        "assume",
        "dims",
        "allow_empty",
        "plain_names",
    ]
    assert inspect.signature(OptimizePass).parameters["target"].default == "ort"
    with pytest.raises(TypeError, match="target"):
        symdims.infer(parse(CUSTOM), target="cpu")


def test_threads_give_the_results_of_one():
    def model(name):
        steps = " ".join(
            f"p{i} = Pad(t{i}, pads)  t{i + 1} = MaxPool<kernel_shape=[2,2], strides=[2,1]>(p{i})" for i in range(6)
        )
        text = f"g (float[1,1,h{name},w{name}] t0) => (float[?,?] y) {{ {steps}  y = Flatten(t6) }}"
        return parse(text, pads=[0, 0, 1, 2, 0, 0, 3, 4])

    models = [model(index // 4) for index in range(48)]  # each formula is new, and four threads want it at once
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(symdims.optimize, models))
    finally:
        sys.setswitchinterval(interval)
    assert results == list(map(symdims.optimize, models))


def test_the_collector_comes_back_after_overlapping_calls(register):
    """The first call ends while the second still runs."""
    first_in, second_in, first_out, seen = threading.Event(), threading.Event(), threading.Event(), []

    @register
    def wait(op, x):
        if x.rank == 1:
            first_in.set()
            second_in.wait(10)
        else:
            second_in.set()
            first_out.wait(10)
            seen.append(gc.isenabled())
        return x

    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(symdims.infer, parse("g (float[n] x) => (float[?] y) { y = local.Mine(x) }"))
        first_in.wait(10)
        second = pool.submit(symdims.infer, parse(CUSTOM))
        first.result()
        first_out.set()
        second.result()
    assert (seen, gc.isenabled()) == ([False], True)


@pytest.mark.rule_bug
@pytest.mark.parametrize("dims", [None, {"b": 2}])
def test_a_bug_in_a_rule_is_neither_the_models_nor_the_users_fault(register, dims):
    @register
    def broken(op, x):
        op.equal(x.dims[0], 7)
        return x.dims[5]

    result = InferShapesPass(dims=dims)(ir.from_proto(parse(CUSTOM)))
    (failure,) = result.report.rule_failures
    assert (failure.node.op_type, "IndexError" in failure.message) == ("Mine", True)
    assert not result.report.conflicts + result.report.constraints
    assert shapes(ir.to_proto(result.model))["y"] == [2 if dims else "b", 4]
    assert symdims.Report.from_json(result.report.to_json()) == result.report


def test_a_malformed_node_that_trips_its_rule_is_a_conflict():
    model = parse("g (float[n,4] x) => (float[?,?] y) { y = DepthToSpace<blocksize=2>(x) }")
    report = InferShapesPass()(ir.from_proto(model)).report
    assert ([each.node.op_type for each in report.conflicts], report.rule_failures) == (["DepthToSpace"], ())


@pytest.mark.parametrize("kind", [InferShapesPass, SimplifyShapesPass, FusePass, OptimizePass])
def test_a_pass_can_be_sent_to_another_process(kind):
    model = ir.from_proto(parse("g (float[b,4] x) => (float[?,?] y) { y = Relu(x) }"))
    pickle.loads(pickle.dumps(kind()))(model)
    assert model.graph.outputs[0].shape == ir.Shape(["b", 4])


def test_a_small_string_constant_can_be_saved():
    original = parse(
        """g (int64[n] i) => (string[?] y) { names = Constant<value_strings=["a", "b"]>()  y = Gather(names, i) }"""
    )
    feeds = {"i": np.array([1, 0])}
    assert session(symdims.optimize(original)).run(None, feeds)[0].tolist() == ["b", "a"]


@pytest.mark.parametrize("node", ["Transpose(x, x)", "Dropout(x, x, x, x)", "LayerNormalization<axis=1.0>(x, x)"])
def test_a_malformed_node_stays(node):
    original = parse(f"g (float[b,4] x) => (float[?,?] y) {{ t = {node}  y = Relu(t) }}")
    assert len(symdims.optimize(original).graph.node) == 2

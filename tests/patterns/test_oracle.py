"""The oracle notices faults that are planted by hand, and excuses no more than it must."""

import numpy as np
import pytest

from tests.patterns.cases import Case, load_case, save_case
from tests.patterns.oracle import OVERFLOW, RAGGED, Judge, Outcome, excessive_excuses
from tests.patterns.reference import Reference
from tests.patterns.runtime import Worker
from tests.support import parse

X = np.arange(1, 7, dtype=np.float32).reshape(2, 3)
CONSTANTS = {"zero": 0, "last": -1, "off": np.float32(1.0005)}


@pytest.fixture(scope="module")
def worker():
    worker = Worker()
    yield worker
    worker.close()


def case_from(model, feed, padding=None):
    """It has the same feed three times, since a freed batch is tried with one, two and three sets of rows."""
    dtype = feed["x"].dtype.name
    return Case(model, model, [feed] * 3, [{}] * 3, [False] * 3, dtype, ["x"], [], "", [], padding or {})


@np.errstate(all="ignore")
def judge(arguments):
    case, result, options = arguments
    reference, outcome = Reference(case, options.get("keep", ()), options.get("freeze", False)), Outcome()
    faults = list(Judge(reference, result, "the result", options | {"target": "ort"}, outcome).faults())
    return faults, outcome.excuses


def graph(nodes, inputs="float[b,3] x"):
    return parse(f"g ({inputs}) => (float[] y) {{ {nodes} }}", **CONSTANTS)


@pytest.mark.parametrize(
    ("options", "original", "right", "wrong"),
    [
        ({}, "y = Neg(x)", "y = Neg(x)", "n = Neg(x)  y = Mul(n, off)"),
        ({"keep": ["y[:, -1]"]}, "y = Abs(x)", "y = Gather<axis=1>(x, last)", "y = Gather<axis=1>(x, zero)"),
        (
            {"dynamic_axes": {"x": {0: "batch"}}},
            "y = Abs(x)",
            "y = Abs(x)",
            "y = CumSum(x, zero)",
        ),
    ],
)
def test_a_planted_fault_is_noticed(worker, options, original, right, wrong):
    case = case_from(graph(original), {"x": X[:1]})
    assert worker.run(judge, (case, graph(right), options)) == ([], set())
    faults, _ = worker.run(judge, (case, graph(wrong), options))
    assert faults[0].startswith("differs")


def test_freezing_takes_the_default_and_removes_the_input(worker):
    original = graph("y = Mul(x, off)", "float[b,3] x, float off")
    case = case_from(original, {"x": X, "off": np.array(2, np.float32)})
    assert worker.run(judge, (case, graph("y = Mul(x, off)"), {"freeze": True})) == ([], set())
    assert worker.run(judge, (case, graph("y = Add(x, x)"), {"freeze": True}))[0][0].startswith("differs")
    assert worker.run(judge, (case, original, {"freeze": True}))[0][0].startswith("has the inputs")


@pytest.mark.parametrize(
    ("options", "padding", "is_right"), [({"pack": True}, 0, True), ({"pack": True}, 1, False), ({}, 0, False)]
)
def test_only_packing_may_give_zeros_and_only_at_padded_positions(worker, options, padding, is_right):
    inputs = "float[b,3] x, float[b,3] mask"
    feed = {"x": X, "mask": np.float32([[1, 1, 0], [0, 1, 1]])}
    case = case_from(graph("y = Abs(x)", inputs), feed, {"mask": padding})
    faults, _ = worker.run(judge, (case, graph("y = Mul(x, mask)", inputs), options))
    assert (not faults) == is_right


def test_an_overflow_excuses_only_its_own_elements(worker):
    """The If makes ONNX Runtime round the square to float16, where that of 300 is infinite."""
    header = "g (float16[2] x, bool c) => (float16[2] y)"
    squared = "g1 () => (float16[2] a) { a = Mul(x, x) }"
    original = parse(f"{header} {{ s = If<then_branch={squared}, else_branch={squared}>(c)  y = Div(s, s) }}")
    case = case_from(original, {"x": np.float16([300, 2]), "c": np.array(True)})

    def giving(values):
        return parse(f"{header} {{ y = Identity(k) }}", k=np.float16(values))

    assert worker.run(judge, (case, giving([5, 1]), {})) == ([], {OVERFLOW})
    assert worker.run(judge, (case, giving([1, 5]), {}))[0][0].startswith("differs")


def test_an_excuse_has_a_ceiling():
    plain, excused = Outcome(), Outcome(excuses={RAGGED})
    assert excessive_excuses([plain] * 999 + [excused]) == {}
    assert excessive_excuses([plain] * 950 + [excused] * 50) == {RAGGED: 50}


def test_a_saved_case_is_loaded_whole(tmp_path):
    case = case_from(graph("y = Abs(x)"), {"x": X})
    case.source = graph("y = Neg(x)")
    case.calls = [["optimize", {"dynamic_axes": {"x": {0: "batch"}}}]]
    save_case(case, tmp_path, "name")
    loaded = load_case(tmp_path, "name")
    np.testing.assert_equal(vars(loaded), vars(case))

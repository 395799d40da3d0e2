"""The ranges must hold whatever ONNX Runtime computes."""

import itertools
import math

import numpy as np
import onnx_ir as ir
import pytest

from symdims._inference.result import Inference
from symdims._rewriter.context import GraphFacts
from symdims._rewriter.editor import Editor
from symdims._rewriter.options import Options
from symdims._rewriter.value_ranges import UNBOUNDED, RangeAnalysis, ValueRange, as_two_valued, transfer
from tests.support import parse, session

FLOAT, BOOL = ir.DataType.FLOAT, ir.DataType.BOOL
ENDS = np.float32([-np.inf, -3e38, -2.5, 0, 1, 7, 3e38, np.inf])
CONSTANTS = {"one": np.float32(1), "low": np.float32(-1e4), "ninf": np.float32(-np.inf), "zero": np.float32(0)}


def analysed(body):
    used = {name: number for name, number in CONSTANTS.items() if name in body}
    model = ir.from_proto(parse(f"g (bool[n] keep, float[n] x) => (float[n] y) {{ {body} }}", **used))
    return GraphFacts(Editor(Inference(model), Options())), model.graph


@pytest.mark.parametrize(
    "op_type", ["Add", "Sub", "Mul", "Div", "Min", "Max", "Neg", "Abs", "Less", "Equal", "GreaterOrEqual"]
)
def test_a_transfer_holds_every_result(op_type):
    names = ["a"] if op_type in ("Neg", "Abs") else ["a", "b"]
    dtype = BOOL if op_type in ("Less", "Equal", "GreaterOrEqual") else FLOAT
    inputs = ", ".join(f"float[n] {name}" for name in names)
    runtime = session(parse(f"g ({inputs}) => ({dtype.name.lower()}[n] y) {{ y = {op_type}({', '.join(names)}) }}"))
    intervals = list(itertools.combinations_with_replacement(ENDS.tolist(), 2))
    bounded = 0
    for ends in itertools.product(intervals, repeat=len(names)):
        found = transfer(op_type, dtype, [ValueRange(*each) for each in ends])
        if found is None:
            continue
        grids = np.meshgrid(*(ENDS[(low <= ENDS) & (high >= ENDS)] for low, high in ends))
        (results,) = runtime.run(None, {name: grid.ravel() for name, grid in zip(names, grids)})
        results = results[~np.isnan(results)]
        assert ((found.low <= results) & (results <= found.high)).all(), ends
        bounded += found.is_finite
    assert bounded


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("k = Cast<to=1>(keep) d = Sub(one, k) y = Mul(d, low)", (-1e4, 0)),
        ("y = Where(keep, zero, ninf)", (-math.inf, 0)),
        # Each of these may be NaN.
        ("k = Cast<to=1>(keep) y = Mul(k, ninf)", UNBOUNDED),
        ("y = Mul(x, zero)", UNBOUNDED),
        ("m = Max(x, zero) y = Min(m, one)", UNBOUNDED),
    ],
)
def test_a_finite_range_rules_out_nan(body, expected):
    facts, graph = analysed(body)
    assert RangeAnalysis(facts).range_of(graph.outputs[0]) == expected


def test_a_caller_may_state_a_range():
    facts, graph = analysed("y = Mul(x, low)")
    stated = {graph.inputs[1]: ValueRange(-1, 2)}
    assert RangeAnalysis(facts, stated.get).range_of(graph.outputs[0]) == (-2e4, 1e4)


def test_a_mask_of_two_numbers_is_traced_to_its_condition():
    facts, graph = analysed("k = Cast<to=1>(keep) d = Sub(one, k) y = Mul(d, low)")
    assert as_two_valued(facts, graph.outputs[0]) == (graph.inputs[0], -1e4, 0)
    facts, graph = analysed("d = Sub(one, x) y = Mul(d, low)")
    assert as_two_valued(facts, graph.outputs[0]) is None


@pytest.mark.parametrize(
    ("start", "step", "comparison", "expected"),
    [
        (0, 1, "GreaterOrEqual", (1, 1)),
        (0, 2, "Less", (0, 0)),
        (0, 1, "Greater", (0, 1)),
        (-1, 1, "GreaterOrEqual", (0, 1)),
        (0, -1, "GreaterOrEqual", (0, 1)),
    ],
)
def test_a_rising_range_is_at_least_its_start(start, step, comparison, expected):
    body = f"r = Range(start, end, step) u = Unsqueeze(r, axes) y = {comparison}(u, nought)"
    constants = {"start": np.int64(start), "step": np.int64(step), "nought": np.int64(0), "axes": np.int64([0])}
    proto = parse(f"g (int64 end) => (bool[1, n] y) {{ {body} }}", **constants)
    (results,) = session(proto).run(None, {"end": np.array(3 * step, np.int64)})
    assert (results.min(), results.max()) == expected
    model = ir.from_proto(proto)
    facts = GraphFacts(Editor(Inference(model), Options()))
    assert RangeAnalysis(facts).range_of(model.graph.outputs[0]) == expected

"""The editor refuses a node that its opset forbids, whichever rule plans it."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import symdims
from symdims._inference.result import Inference
from symdims._rewriter.editor import Editor
from symdims._rewriter.options import Options
from symdims._rewriter.plan import Plan, new
from tests.support import check_optimization, op_counts, parse


@pytest.mark.parametrize(
    ("opset", "make", "fault"),
    [
        (10, lambda x: new("Round", x), "Round does not exist"),
        (13, lambda x: new("Reshape", x, np.array([-1]), allowzero=1), "Reshape has no attribute allowzero"),
        (10, lambda x: new("Clip", x, x, x), "Clip does not take 3 inputs"),
        (10, lambda x: new("Unsqueeze", x, axes=[-1]), "Unsqueeze takes no negative axis"),
        (21, lambda x: new("Sqrt", new("Abs", new("Cast", x, to=7))), "Sqrt does not take int64"),
        (11, lambda x: new("Unsqueeze", new("Round", x), axes=[-1]), None),
        (11, lambda x: new("LayerNormalization", x, x), None),
    ],
)
def test_a_planned_node_is_held_to_its_schema(opset, make, fault):
    model = ir.from_proto(parse("g (float[n] x) => (float[n] y) { y = Neg(x) }", opset))
    plan = Plan({model.graph.outputs[0]: make(model.graph.inputs[0])})
    assert Editor(Inference(model), Options()).objection(plan) == (fault and f"{fault} at opset {opset}")


def test_an_einsum_of_int8_stays():
    model = parse('g (int8[a,3] x, int8[3,2] w) => (int8[a,2] y) { y = Einsum<equation="ij,jk->ik">(x, w) }')
    result = symdims.optimize(model, target="onnx")
    onnx.checker.check_model(result, full_check=True)
    assert op_counts(result) == {"Einsum": 1}


def test_a_stacked_part_is_taken_at_opset_9():
    text = "g (float[n,3,1] a, float[n,3,1] b) => (float[n,3] y) { c = Concat<axis=2>(a, b) y = Gather<axis=-1>(c, i) }"
    result = check_optimization(parse(text, 9, i=1), {"n": 2}, target="onnx")
    onnx.checker.check_model(result, full_check=True)
    assert op_counts(result) == {"Squeeze": 1}


def test_a_scan_of_opset_8_is_not_converted():
    text = """g (float[n,3] h, float[n,t,3] x) => (float[?,?] y) {
        y = Scan<num_scan_inputs=1, body = b (float[3] s, float[3] e) => (float[3] z) { z = Add(s, e) }>(, h, x) }"""
    with pytest.raises(symdims.SymdimsError, match="cannot convert Scan"):
        symdims.optimize(parse(text, 8), opset=13)

"""How the screens state the multiply-adds."""

import onnx

from tests.support import TESTDATA, parse


def test_a_dim_that_is_a_sum_keeps_its_parentheses(run):
    onnx.save(parse('g (float["a + c",b,8] x) => (float[?,?,4] y) { y = MatMul(x, w) }', w=(8, 4)), "in.onnx")
    assert "multiply-adds: 32 * (a + c)*b" in run("in.onnx")[1]


def test_work_that_depends_on_the_padding_is_a_bound(run):
    assert "now at most" in run(TESTDATA / "corpus/bert.ts.onnx", "out.onnx", "--pack", "--no-verify")[1]

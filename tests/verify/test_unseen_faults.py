"""A fault that the ordinary outputs would not show is either found or named as unchecked."""

import numpy as np
import pytest

from symdims import verify
from tests.support import parse
from tests.verify.support import assert_mismatch, scalars

# No made-up input makes this true.
RARELY = "t = Sin(x) s = ReduceMean<keepdims=0>(t) rare = Greater(s, limit)"
BODIES = {
    "If": """y = If(rare) <then_branch = a () => (float[n,8] p) { p = @(x) },
                           else_branch = b () => (float[n,8] q) { q = Abs(x) }>""",
    "Loop": """y = Loop(two, rare, x) <body = a (int64 i, bool c, float[n,8] v) => (bool d, float[n,8] p) {
                   d = Identity(c) p = @(v) }>""",
    "If in Loop": """y = Loop(two, "", x) <body = a (int64 i, bool c, float[n,8] v) => (bool d, float[n,8] r) {
        d = Identity(c) r = If(rare) <then_branch = a () => (float[n,8] p) { p = @(v) },
                                      else_branch = b () => (float[n,8] q) { q = Abs(v) }> }>""",
}


def verify_with(text, right, wrong, **weights):
    return verify(parse(text.replace("@", right), **weights), parse(text.replace("@", wrong), **weights))


@pytest.mark.parametrize("op", BODIES)
def test_a_changed_body_that_never_ran_is_not_verified(op):
    text = f"g (float[n,8] x) => (float[n,8] y) {{ {RARELY} {BODIES[op]} }}"
    weights = {"limit": np.float32(1), "two": np.array(2)}
    result = verify_with(text, "Relu", "Neg", **weights)
    assert result.status == "not verified" and "Neg 'p'" in result.message and "never ran" in result.message
    assert verify_with(text, "Relu", "Relu", **weights)


@pytest.mark.parametrize("silent", ["k = Greater(u, one) f = Reshape(k, flat) c = Compress(x, f)", "c = Log(u)"])
def test_a_change_that_only_reaches_an_empty_or_nan_output_is_not_verified(silent):
    text = f"""g (float[n,8] x) => (float[] y, float[n,8] z) {{
        z = Abs(x) t = Sin(x) u = Sub(t, two) {silent} y = @(c) }}"""
    weights = {"flat": np.array([-1]), **scalars(one=1, two=2)}
    result = verify_with(text, "Tanh", "Neg", **weights)
    assert result.status == "not verified" and "'y' was always empty or NaN" in result.message
    assert verify_with(text, "Tanh", "Tanh", **weights)


def test_a_branch_that_only_an_early_iteration_takes_counts_as_run():
    body = BODIES["If in Loop"].replace("d = Identity(c)", "d = Identity(c) rare = Equal(i, zero)")
    text = f"g (float[n,8] x) => (float[n,8] y) {{ {body} }}"
    assert verify_with(text, "Neg", "Abs", zero=np.array(0), two=np.array(2))  # The last iteration takes Abs anyway.


def test_an_output_that_is_always_zero_shows_nothing_without_shared_tensors():
    text = "g (float[n,8] x) => (float[n,8] y) { @ }"
    right, wrong = "p = Sin(x) q = Sub(p, one) y = Relu(q)", "u = Cos(x) v = Sub(u, one) y = Relu(v)"
    result = verify_with(text, right, wrong, **scalars(one=1))
    assert result.status == "not verified" and "'y' was always 0" in result.message


@pytest.mark.parametrize("test", ["IsNaN", "IsInf"])
def test_an_input_gets_the_values_that_the_model_tests_for(test):
    text = f"g (float[n,8] x) => (float[n,8] y) {{ is_bad = {test}(x) y = @ }}"
    assert_mismatch(verify_with(text, "Where(is_bad, zero, x)", "Identity(x)", **scalars(zero=0)), "in 'x'")


def test_wrong_scores_show_beside_large_boxes():
    text = """g (float[b,n,8] x) => (float[b,n,10] y) {
        p = MatMul(x, w) s = Sigmoid(p) boxes = Mul(s, side)
        q = MatMul(x, u) t = Tanh(q) r = @(t) logits = Add(r, bias) scores = Sigmoid(logits)
        y = Concat<axis=2>(boxes, scores) }"""
    assert_mismatch(verify_with(text, "Identity", "Neg", w=(8, 4), u=(8, 6), **scalars(side=640, bias=-9)), "'r'")


def test_a_fault_shows_behind_a_class_that_always_wins():
    text = """g (float[n,8] x) => (int64[n] y) {
        p = MatMul(x, w) r = @(p) t = Tanh(r) q = Add(t, bias) y = ArgMax<axis=1, keepdims=0>(q) }"""
    assert_mismatch(verify_with(text, "Identity", "Neg", w=(8, 4), bias=np.float32([0, 0, 5, 0])), "'r'")


def test_the_last_row_of_a_table_is_looked_up():
    text = "g (int64[b,n] x) => (float[b,n,4] y) { i = @ y = Gather(table, i) }"
    assert_mismatch(verify_with(text, "Identity(x)", "Mod(x, rows)", table=(30000, 4), rows=np.array(29999)))

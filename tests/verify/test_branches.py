"""An assumption of one branch or loop body says nothing about the inputs on which that does not run."""

import json

import numpy as np
import pytest

import symdims
from symdims import SymdimsError, verify
from tests.support import parse
from tests.verify.support import assert_mismatch

# Inference assumes `n >= 1` for this, as a 0 in a Reshape's target copies a dim.
NEEDS_ROWS = "p = Transpose(x) q = MatMul(x, p) s = Shape(q) f = Flatten<axis=0>(q) t = Reshape(f, s)"


def choosing(then, otherwise, tail="y = Neg(h)", test="c = Identity(flag)"):
    return parse(
        f"""g (float[n,4] x, bool flag) => (float[?,?] y) {{ {test}
        h = If(c) <then_branch = a () => (float[?,?] t) {{ {then} }},
            else_branch = b () => (float[?,?] e) {{ {otherwise} }}> {tail} }}""",
        zero=0,
        one=1,
    )


def assuming(model):
    data = {"format": 2, "assumptions": [{"basis": "branch", "condition": "n >= 1"}], "formulas": {}}
    model.metadata_props.add(key="symdims", value=json.dumps(data))
    return model


def wrong_if_empty(result, operand):
    """An Identity, but for giving one row where there is none."""
    return f"""{result}s = Shape({operand}) {result}m = Max({result}s, one) {result}z = ConstantOfShape({result}m)
        {result}c = Concat<axis=0>({operand}, {result}z) {result}o = Mul({result}m, zero)
        {result} = Slice({result}c, {result}o, {result}m)"""


def test_an_optimized_model_is_run_empty_where_the_branch_is_not_taken():
    model = choosing(NEEDS_ROWS, "e = Abs(x)")
    optimized = symdims.optimize(model)
    assert '"branch"' in optimized.metadata_props[0].value
    assert (result := verify(model, optimized)) and {"n": 0} in result.sizes


@pytest.mark.parametrize(
    "fault", [(wrong_if_empty("e", "x"), "y = Identity(h)"), ("e = Identity(x)", wrong_if_empty("y", "h"))]
)
def test_a_fault_at_0_outside_the_branch(fault):
    right = choosing(NEEDS_ROWS, "e = Identity(x)", "y = Identity(h)")
    assert_mismatch(verify(right, assuming(choosing(NEEDS_ROWS, *fault))), "n=0", "has shape")


def test_a_lost_case_for_empty_inputs():
    test = "d = Shape(x) n = Gather(d, zero) c = Greater(n, zero)"
    right = choosing("t = Neg(x)", wrong_if_empty("e", "x"), test=test)
    assert_mismatch(verify(right, assuming(choosing("t = Neg(x)", "e = Neg(x)", test=test))), "n=0")


def looping(body, turns):
    return parse(
        f"""g (float[n,4] x) => (float[?,?] y) {{ y = Loop(turns, , x) <body = b (int64 i, bool go, float[?,?] v)
            => (bool on, float[?,?] w) {{ on = Identity(go) {body} }}> }}""",
        zero=0,
        one=1,
        turns=turns,
    )


@pytest.mark.parametrize(("turns", "least"), [(0, 0), (2, 1)])
def test_a_body_is_spared_only_the_sizes_at_which_it_runs(turns, least):
    result = verify(looping("w = Identity(x)", turns), assuming(looping(wrong_if_empty("w", "x"), turns)))
    assert result and min(each["n"] for each in result.sizes) == least


def test_given_inputs_are_refused_only_where_the_branch_runs():
    model = choosing(NEEDS_ROWS, "e = Abs(x)")
    rewritten, empty = symdims.optimize(model), np.zeros((0, 4), np.float32)
    feeds = [{"x": empty, "flag": np.array(False)}, {"x": np.ones((2, 4), np.float32), "flag": np.array(True)}]
    assert verify(model, rewritten, feeds)
    with pytest.raises(SymdimsError, match="assumes n >= 1 in a branch"):
        verify(model, rewritten, {"x": empty, "flag": np.array(True)})

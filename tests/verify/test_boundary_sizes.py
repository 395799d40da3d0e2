"""Faults that only show at sizes which the models themselves point to."""

import numpy as np
import onnx
import pytest

import symdims
from symdims import SymdimsError, verify
from symdims._cli.command import main
from tests.support import parse
from tests.verify.support import assert_mismatch, said, unary

SIZES = "s = Shape(x) b = Gather(s, zero) n = Gather(s, one) "


def branching(condition, taken, **numbers):
    choice = f"""y = If(c) <then_branch = t () => (float[?,?,8] u) {{ {taken} }},
        else_branch = e () => (float[?,?,8] v) {{ v = Relu(x) }}>"""
    return unary(f"{SIZES} {condition} {choice}", zero=0, one=1, **numbers)


@pytest.mark.parametrize(
    ("condition", "numbers", "holds"),
    [
        ("c = Greater(n, k)", {"k": 300}, lambda batch, seq: seq > 300),
        ("c = Less(k, b)", {"k": 40}, lambda batch, seq: batch > 40),
        ("c = Equal(n, k)", {"k": 777}, lambda batch, seq: seq == 777),
        ("m = Mul(b, n) c = Greater(m, k)", {"k": 5000}, lambda batch, seq: batch * seq > 5000),
        ("m = Mod(n, k) c = Equal(m, zero)", {"k": 48}, lambda batch, seq: seq % 48 == 0),
        ("f = Cast<to=1>(n) c = Greater(f, k)", {"k": np.float32(300.5)}, lambda batch, seq: seq > 300),
        (
            "p = Greater(n, k) q = Greater(b, j) c = And(p, q)",
            {"k": 300, "j": 9},
            lambda batch, seq: seq > 300 and batch > 9,
        ),
    ],
)
def test_a_wrong_branch_at_rare_sizes(condition, numbers, holds):
    right, wrong = (branching(condition, f"u = {op}(x)", **numbers) for op in ("Neg", "Abs"))
    assert_mismatch(result := verify(right, wrong), "differs")
    assert holds(**result.sizes[0])


def test_a_right_branch_is_verified_on_both_sides():
    model = branching("c = Greater(n, k)", "u = Neg(x)", k=300)
    result = verify(model, symdims.optimize(model))
    assert result and {300, 301} <= {sizes["seq"] for sizes in result.sizes}


def test_a_branch_that_only_the_rewrite_has():
    assert_mismatch(verify(unary("y = Relu(x)"), branching("c = Greater(n, k)", "u = Abs(x)", k=300)), "seq=301")


def test_a_comparison_that_is_off_by_one():
    right, wrong = (branching(f"c = {op}(n, k)", "u = Neg(x)", k=300) for op in ("Greater", "GreaterOrEqual"))
    assert_mismatch(verify(right, wrong), "seq=300")


def test_a_wrong_branch_inside_another():
    inner = """d = Greater(b, j) u = If(d) <then_branch = tt () => (float[?,?,8] w) {{ w = {}(x) }},
        else_branch = te () => (float[?,?,8] z) {{ z = Neg(x) }}>"""
    right, wrong = (branching("c = Greater(n, k)", inner.format(op), k=300, j=9) for op in ("Neg", "Abs"))
    assert_mismatch(verify(right, wrong), "batch=10, seq=301")


@pytest.mark.parametrize(("op", "wrong"), [("Mod", "Identity(r)"), ("Div", "Sub(r, r)")])
def test_positions_that_wrap_around(op, wrong):
    text = SIZES + "r = Range(zero, n, one) p = {} f = Cast<to=1>(p) u = Unsqueeze(f, last) y = Add(x, u)"
    right, wrong = (unary(text.format(each), zero=0, one=1, k=300, last=[1]) for each in (f"{op}(r, k)", wrong))
    assert_mismatch(verify(right, wrong), "seq=301")


def test_a_lost_window_over_positions():
    positions = SIZES + "r = Range(zero, n, one) c = Less(r, k) f = Cast<to=1>(c) m = Unsqueeze(f, last) y = Mul(x, m)"
    assert_mismatch(verify(unary(positions, zero=0, one=1, k=512, last=[1]), unary("y = Identity(x)")), "seq=513")


def test_a_lost_limit_on_a_length():
    cut = unary("y = Slice(x, start, end, axes)", start=[0], end=[2000], axes=[1])
    assert_mismatch(verify(cut, unary("y = Identity(x)")), "seq=2001", "has shape")


def test_a_rewrite_that_refuses_long_inputs():
    table = "s = Shape<start=1, end=2>(x) t = Slice(zeros, start, s) y = Add(x, t)"
    wrong = unary(table, zeros=np.zeros((400, 8), np.float32), start=[0])
    assert_mismatch(verify(unary("y = Identity(x)"), wrong), "seq=401", "fails")


@pytest.mark.parametrize(
    ("formula", "size"), [("Max(seq, 1)", 0), ("seq + 1 - Min(batch, 1)", 5), ("Min(seq, 900)", 901)]
)
def test_a_formula_that_is_false_at_one_end(formula, size):
    wrong = unary("y = Neg(x)", f'float[batch,"{formula}",8]')
    assert_mismatch(verify(unary("y = Neg(x)"), wrong), "is declared as", f"seq={size}")


def test_a_result_that_is_wrong_only_at_size_0():
    reshape = "s = Shape(x) t = Transpose<perm=[1,0,2]>(x) y = Reshape<allowzero={}>(t, s)"
    assert_mismatch(verify(unary(reshape.format(1)), unary(reshape.format(0))), "=0")


def test_no_dim_is_0_against_a_stored_assumption():
    model = unary("y = Neg(x)", 'float[batch,"Max(seq, 1)",8]')
    assumed = '{"format":1,"assumptions":[{"basis":"nonempty","condition":"seq >= 1"}],"formulas":{}}'
    model.metadata_props.add(key="symdims", value=assumed)
    result = verify(unary("y = Neg(x)"), model)
    assert (
        result and min(each["seq"] for each in result.sizes) == 1 and min(each["batch"] for each in result.sizes) == 0
    )


def test_an_edge_that_does_not_fit_is_named():
    square = "t = Transpose<perm=[0,2,1]>(x) p = MatMul(x, t) u = MatMul(p, x)"
    model = branching("c = Greater(n, k)", square, k=50_000)
    result = verify(model, model)
    assert result and "memory left out" in said(result) and "50001" in said(result)


def passing_on(batch):
    return parse(f"g (float[{batch},2] x) => (float[1,2] x, float[?,?] y) {{ y = Relu(x) }}")


def test_a_narrowed_input(tmp_path):
    onnx.save(passing_on("batch"), tmp_path / "model.onnx")
    for original in (passing_on("batch"), tmp_path / "model.onnx"):
        result = verify(original, passing_on(1), dims={})
        assert result.status == "mismatch" and "fixes axis 0 of input 'x' to 1" in result.message
    assert verify(passing_on("batch"), passing_on(1), dims={"batch": 1})
    assert verify(passing_on("batch"), passing_on(1)).message.endswith("the rewritten model takes only batch=1")
    assert max(each["batch"] for each in verify(passing_on("batch"), passing_on("batch"), dims={}).sizes) > 1
    with pytest.raises(SymdimsError, match="'bach' is not an input dim"):
        verify(passing_on("batch"), passing_on(1), dims={"bach": 1})


def test_two_input_dims_that_became_one():
    apart, tied = (parse(f"g (float[a,{name}] x) => (float[?,?] y) {{ y = Neg(x) }}") for name in "ba")
    assert_mismatch(verify(apart, tied), "'x' is declared as [a, a]")


def test_the_command_line_accepts_only_the_pins_that_it_was_given(tmp_path, monkeypatch, capsys):
    onnx.save(unary("y = Neg(x)"), source := tmp_path / "model.onnx")
    arguments = [str(source), str(tmp_path / "out.onnx")]
    assert main([*arguments, "--dim", "batch=1"]) == main([*arguments, "--assume", "batch == 1"]) == 0

    def narrowing(**options):
        return symdims.passes.OptimizePass(**options | {"dims": {"batch": 1}})

    monkeypatch.setattr("symdims._cli.steps.OptimizePass", narrowing)
    assert main(arguments) == 1
    assert "fixes axis 0" in capsys.readouterr().err

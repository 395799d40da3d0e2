"""Renaming dims, converting the opset and freezing initializers."""

import json

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import symdims
from symdims._cli.command import main
from symdims.passes import OptimizePass
from tests.support import assert_same_outputs, feed, load, op_counts, parse, shapes, stored_feeds

PAIR = (
    "g (float[unk__0,4] x, float[unk__1,4] z, float[?] w) => (float[?,?] y) { t = Add(x, z) y = Concat<axis=0>(t, x) }"
)
NORM = (
    "g (float[b,s,4] x, float[b,s,4] r, float[4] g) => (float[?,?,?] y) { t = Add(x, r) y = LayerNormalization(t, g) }"
)


def assumptions(model):
    return [(a["basis"], a["condition"]) for e in model.metadata_props for a in json.loads(e.value)["assumptions"]]


@pytest.mark.parametrize("rewrite", [symdims.infer, symdims.optimize])
def test_two_dims_with_one_name_are_equal_by_the_users_word(rewrite):
    result = rewrite(parse(PAIR), dims={"unk__0": "batch", "unk__1": "batch", "w_dim_0": "n"})
    assert [shapes(result)[name] for name in "xzwy"] == [["batch", 4], ["batch", 4], ["n"], ["2*batch", 4]]
    assert assumptions(result) == [("user", "unk__0 == unk__1")]
    assert rewrite(result) == result


def test_formulas_and_assumptions_follow_a_rename():
    text = 'g (float[a] x, float[b] z, float["a + b"] w) => (float["2*a"] y) { y = Concat<axis=0>(x, x) }'
    assumed = symdims.infer(parse(text), assume=["a <= 8"])
    result = symdims.infer(assumed, dims={"a": "b", "b": "a", "a + b": "total"})
    assert [shapes(result)[name] for name in "xzwy"] == [["b"], ["a"], ["total"], ["2*b"]]
    analysis = symdims.analyze(result)
    assert analysis.equal("total", "a + b")
    assert analysis.violations({"b": 9}) and not analysis.violations({"a": 9})


@pytest.mark.parametrize("name", ["unk__0", "batch"])
def test_a_new_assumption_may_use_either_name(name):
    analysis = symdims.analyze(parse(PAIR), dims={"unk__0": "batch"}, assume=[f"2 <= {name} <= 8"])
    assert [len(analysis.violations({"batch": size})) for size in (1, 2, 9)] == [1, 0, 1]


@pytest.mark.parametrize("dims", [{"nope": "batch"}, {"unk__0": "batch", "nope": 1}, {"unk__0": "a + b"}])
def test_a_bad_rename_changes_nothing(dims):
    model = ir.from_proto(parse(PAIR))
    before = ir.to_proto(model)
    with pytest.raises(symdims.SymdimsError, match=r"nope|a \+ b"):
        symdims.optimize(model, dims=dims)
    assert ir.to_proto(model) == before


def test_frozen_initializers_are_constants():
    text = "g (float[b,4] x, float one) => (float[?,?] y) { t = Mul(x, one) y = Relu(t) }"
    model = parse(text, one=np.float32(1))
    assert OptimizePass()(ir.from_proto(model)).report.overridable == 1
    assert op_counts(symdims.optimize(model)) == {"Mul": 1, "Relu": 1}
    result = symdims.optimize(model, freeze=True)
    assert (op_counts(result), [each.name for each in result.graph.input]) == ({"Relu": 1}, ["x"])


def test_the_command_line_hints_at_freeze_and_verifies_the_new_interface(tmp_path, capsys):
    onnx.save(parse(NORM, g=(4,)), source := tmp_path / "in.onnx")
    assert main([str(source), str(tmp_path / "a.onnx")]) == 0
    assert "--freeze" in capsys.readouterr().out
    assert main([str(source), str(tmp_path / "b.onnx"), "--freeze", "--dim", "b=batch", "--dim", "s=3"]) == 0
    shown = capsys.readouterr().out
    assert "--freeze" not in shown and "verified" in shown and "not verified" not in shown
    assert shapes(onnx.load(tmp_path / "b.onnx"))["y"] == ["batch", 3, 4]


def test_an_old_export_gets_standard_attention(tmp_path):
    model = load("corpus/bert.ts")
    onnx.helper.set_model_props(model, {"author": "someone"})
    onnx.save(load("corpus/bert.ts"), tmp_path / "in.onnx", save_as_external_data=True, size_threshold=512)
    result = symdims.optimize(model, target="onnx", opset=23)
    assert (op_counts(result)["Attention"], result.metadata_props[0].value) == (2, "someone")
    assert (result.graph.input, result.opset_import[0].version) == (model.graph.input, 23)
    onnx.checker.check_model(result, full_check=True)
    assert_same_outputs(model, result, stored_feeds("corpus/bert.ts"))
    lazy = symdims.optimize(ir.load(tmp_path / "in.onnx"), target="onnx", opset=23)
    assert any(isinstance(value.const_value, ir.ExternalTensor) for value in lazy.graph.initializers.values())
    ir.external_data.load_to_model(lazy)
    assert_same_outputs(model, ir.to_proto(lazy), stored_feeds("corpus/bert.ts"))


def test_branches_are_converted_too():
    text = """g (float[n,1] x, bool c) => (float[?] y) {
        y = If(c) <then_branch = a () => (float[?] t) { t = Squeeze<axes=[1]>(x) },
                   else_branch = b () => (float[?] u) { u = ReduceSum<axes=[1], keepdims=0>(x) }> }"""
    model = parse(text, 11)
    assert_same_outputs(model, symdims.optimize(model, opset=18), [feed(model, n=3, c=c) for c in (True, False)])


@pytest.mark.parametrize(("opset", "message"), [(16, "cannot convert Col2Im y"), (999, "from 7 to")])
def test_what_cannot_be_converted_is_named(opset, message):
    text = "g (float[b,4,4] x, int64[2] s) => (float[?,?,?,?] y) { t = Identity(x) y = Col2Im(t, s, s) }"
    model = ir.from_proto(parse(text, 18))
    before = ir.to_proto(model)
    with pytest.raises(symdims.SymdimsError, match=message):
        symdims.optimize(model, opset=opset)
    assert ir.to_proto(model) == before


@pytest.mark.parametrize(("axis", "flattens"), [(2, 0), (1, 1)])
def test_an_old_softmax_is_only_flattened_where_it_must_be(axis, flattens):
    text = f"""g (float[b,s,4] x) => (float[?,?,?] y) {{
        n = Shape(x) m = Abs(n) r = Reshape(x, m) y = Softmax<axis={axis}>(r) }}"""
    result = symdims.optimize(model := parse(text, 11), opset=18, skip=["reshapes"])
    assert op_counts(result)["Flatten"] == flattens
    assert_same_outputs(model, result, [feed(model, b=2, s=s) for s in (0, 3)])


def test_an_old_merge_does_not_bind_the_dims_that_later_get_its_names():
    text = "g (float[a] x, float[b] z, float[c] w) => (float[?] y) { y = Concat<axis=0>(x, z, w) }"
    merged = symdims.infer(parse(text), dims={"a": "n", "b": "n"})
    assert not symdims.analyze(merged, dims={"n": "a", "c": "b"}).equal("a", "b")


def test_a_new_name_does_not_capture_a_declared_one():
    text = "g (float[a] x) => (float[?] y) <float[n] z> { z = local.Mine(x) y = Neg(z) }"
    assert symdims.analyze(parse(text), dims={"a": "n"}).shape("y") != ("n",)


@pytest.mark.parametrize(
    ("node", "old", "new", "is_refused"),
    [
        ("Resize(x, less)", 10, 23, True),
        ("Resize(x, more)", 10, 21, False),
        ('Upsample<mode="linear">(x, more)', 9, 21, False),
        ('Resize<mode="linear">(x, more)', 10, 21, False),
        ('Resize<mode="linear">(x, less)', 10, 21, False),
        ("Softmax<axis=1>(x)", 13, 11, False),
        ("Softmax<axis=3>(x)", 13, 11, False),
        ("GroupNormalization<num_groups=1>(x, one, one)", 18, 21, True),
        ("SimplifiedLayerNormalization(x, g)", 14, 21, False),
        ("LayerNormalization(x, g)", 14, 21, False),
    ],
)
def test_a_conversion_keeps_the_outputs_or_is_refused(node, old, new, is_refused):
    scales = {"less": np.float32([1, 1, 0.6, 0.6]), "more": np.float32([1, 1, 2.5, 1.5])}
    model = parse(f"g (float[b,2,5,5] x) => (float[?,?,?,?] y) {{ y = {node} }}", old, g=(5,), one=(1,), **scales)
    if is_refused:
        with pytest.raises(symdims.SymdimsError, match=r"cannot convert \w+ y"):
            symdims.optimize(model, opset=new)
    else:
        assert_same_outputs(model, symdims.optimize(model, opset=new), [feed(model, b=2)])


def test_a_result_that_is_too_new_for_the_runtime_is_no_mismatch():
    model = parse("g (float[b] x) => (float[?] y) { y = Neg(x) }")
    newer = parse("g (float[b] x) => (float[?] y) { y = Neg(x) }", onnx.defs.onnx_opset_version() + 1)
    assert symdims.verify(model, newer).status == "not verified"

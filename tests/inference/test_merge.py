"""Declared shapes as the second source, and one spelling for each dim."""

import json

import pytest

import symdims
from tests.support import check_inference, check_optimization, parse, shapes


def test_a_losing_name_is_replaced_inside_formulas_too_but_stays_on_its_input():
    model = parse("""g (float[n,2] a, float[m,2] b) => (float[?,?] y, float[?,?] z) {
        y = Concat<axis=0>(b, b)
        z = Concat<axis=1>(a, b) }""")
    found = check_inference(model, {"n": 3, "m": 3}, {"n": 1, "m": 1})
    assert (found["y"], found["b"]) == (["2*n", 2], ["m", 2])


def test_an_input_name_wins_over_a_formula_that_is_proved_equal():
    model = parse("""g (float[b,total] mask, float[b,past] cache, float[b,seq] x) => (float[?,?] y) {
        all = Concat<axis=1>(cache, x)
        y = Concat<axis=0>(all, mask) }""")
    found = check_inference(model, {"b": 2, "total": 5, "past": 3, "seq": 2}, {"b": 1, "total": 1, "past": 0, "seq": 1})
    assert found["all"] == ["b", "total"]


def test_an_input_formula_keeps_its_spelling_everywhere():
    model = parse('g (float[s] x, float[p] c, float["s+p"] m) => (float[?] y) { y = Concat<axis=0>(c, x) }')
    assert shapes(symdims.infer(model))["y"] == ["s+p"]


@pytest.mark.parametrize("declared", ["[7,2]", "[n]", "[n,3]", '["n + 1",2]', "[m,2]"])
def test_a_false_declaration_is_replaced_and_reported(declared):
    model = parse(f"g (float[n,2] x, float[m] w) => (float[?,?] y) <float{declared} h> {{ h = Relu(x) y = Neg(h) }}")
    assert shapes(symdims.infer(model))["h"] == ["n", 2]
    (correction,) = symdims.analyze(model).report.corrections
    assert (correction.value, correction.derived) == ("h", ("n", 2))


def test_a_true_formula_in_another_spelling_is_no_correction():
    model = parse('g (float[n] x) => (float[?] y) <float["n+n"] h> { h = Concat<axis=0>(x, x) y = Neg(h) }')
    assert not symdims.analyze(model).report.corrections


@pytest.mark.parametrize("pinned", ["3", "n"])
def test_a_declaration_does_not_pin_a_data_dependent_dim(pinned):
    model = parse(f"g (float[n] x) => (int64[1,{pinned}] y) {{ y = NonZero(x) }}")
    assert shapes(symdims.infer(model))["y"] == [1, "nonzero_0"]


def test_one_declared_name_for_two_sizes_goes_to_the_first():
    model = parse("g (float[n] x, float[n] w) => (int64[1,k] y, int64[1,k] z) { y = NonZero(x) z = NonZero(w) }")
    found = shapes(symdims.infer(model))
    assert (found["y"], found["z"]) == ([1, "k"], [1, "nonzero_0"])


def test_the_authors_output_name_stays_in_place_of_a_formula():
    model = parse("g (float[n] x) => (float[twice] y) { h = Concat<axis=0>(x, x) y = Neg(h) }")
    found = shapes(symdims.infer(model))
    assert (found["h"], found["y"]) == (["2*n"], ["twice"])


def test_a_declaration_fills_in_behind_a_custom_op_and_is_marked():
    model = parse("""g (float[batch,4] x) => (float[?,?] y) <float[s0,4] h, float[s0,width] c> {
        h = Relu(x)
        c = local.Mystery(h)
        y = Concat<axis=1>(c, c) }""")
    result = symdims.infer(model)
    assert shapes(result)["y"] == ["batch", "2*width"]
    assert symdims.analyze(model).report.declared_only == ("c",)
    assert symdims.infer(result) == result


def test_a_conflict_names_the_value_and_does_not_stop_the_run():
    model = parse("g (float[n,3] a, float[4,2] b) => (float[?,?] y) { p = MatMul(a, b) y = Relu(p) }")
    (conflict,) = symdims.analyze(model).report.conflicts
    assert (conflict.value, conflict.message) == ("p", "3 and 4 must be equal")
    assert shapes(symdims.infer(model))["y"] == ["n", 2]


def test_a_rank_that_varies_is_not_taken_from_a_declaration():
    model = parse(
        "g (float[n,3] x) => (float[?] y) <float[n,3] s, int64[1] k = {-1}> { s = Squeeze(x) y = Reshape(s, k) }"
    )
    assert check_inference(model, {"n": 1}, {"n": 2}, exact=False).get("s") is None


def test_plain_names_keep_their_formulas_in_the_metadata_and_can_be_undone():
    model = parse("""g (float[s] x, float[p] c, float["p + s"] m) => (float[?] y, float[?] z) {
        y = Concat<axis=0>(c, x)
        z = Concat<axis=0>(m, x) }""")
    plain = symdims.infer(model, plain_names=True)
    found = shapes(plain)
    assert (found["m"], found["y"], found["z"]) == (["dim_0"], ["dim_0"], ["dim_1"])
    assert json.loads(plain.metadata_props[0].value)["formulas"] == {"dim_0": "p + s", "dim_1": "p + 2*s"}
    assert symdims.infer(plain, plain_names=True) == plain
    assert symdims.infer(plain) == symdims.infer(model)


def optimum_decoder(new_tokens):
    model = parse(f"""g (float[past_sequence_length] cache, float[{new_tokens}] x, float[total] mask) => (float[?] y) {{
        all = Concat<axis=0>(cache, x)
        y = Add(all, mask) }}""")
    model.graph.input[2].type.tensor_type.shape.dim[0].dim_param = "past_sequence_length + 1"
    return model


def test_the_false_length_that_optimum_gives_a_mask_is_replaced():
    model = optimum_decoder("sequence_length")
    prompt = {"past_sequence_length": 2, "sequence_length": 3, "mask": [0.0] * 5}
    dims = check_inference(model, prompt)
    assert dims["mask"] == ["mask_dim_0"]
    analysis = symdims.analyze(model)
    assert analysis.violations({"past_sequence_length": 2, "sequence_length": 3, "mask_dim_0": 5}) == []
    assert [correction.value for correction in analysis.report.corrections] == ["mask"]
    check_optimization(model, prompt)


def test_that_length_is_kept_where_there_is_one_new_token():
    dims = check_inference(optimum_decoder(1), {"past_sequence_length": 2})
    assert dims["mask"] == dims["y"] == ["past_sequence_length + 1"]


def test_a_name_from_a_later_value_appears_in_earlier_formulas_on_the_first_run():
    model = parse(
        "g (float[1] x, int64[1] k) => (float[?] y, float[?] z) { y = Slice(x, zero, k) z = ConstantOfShape(k) }",
        zero=[0],
    )
    assert check_inference(model, {"k": [0]}, {"k": [3]}, exact=False)["y"] == ["Min(constantofshape_0, 1)"]
    assert symdims.infer(inferred := symdims.infer(model)) == inferred


def doubled(formula):
    model = parse("g (float[b,height] x) => (float[b,?] y) { r = Concat<axis=1>(x, x) y = Neg(r) }")
    model.graph.output[0].type.tensor_type.shape.dim[1].dim_param = formula
    return model


@pytest.mark.parametrize(
    ("declared", "options", "written"),
    [
        ("height * 2", {}, "height * 2"),
        ("height + height", {"dims": {"b": 3}}, "height + height"),
        ("height * 3", {}, "2*height"),
        ("width * 2", {}, "2*height"),
        ("height * 2", {"dims": {"height": 3}}, 6),
        ("height * 2 + b - 3", {"dims": {"b": 3}}, "2*height"),
    ],
)
def test_an_output_keeps_a_true_formula_of_the_input_dims_as_spelled(declared, options, written):
    result = check_optimization(doubled(declared), {"b": 3, "height": 3}, **options)
    assert shapes(result)["y"][1] == written
    assert shapes(symdims.infer(doubled(declared), **options))["y"][1] == written


@pytest.mark.parametrize(
    ("node", "axes", "declared", "rank"),
    [
        ("ReduceSum<keepdims=0>", [1], "n,1,1,5", 3),
        ("ReduceMax<keepdims=0>", [1, 2], "n,1,1,5", 2),
        ("Squeeze", [1, 2], "n,1,1,5", 2),
        ("Squeeze", [1, 1], "n,1,5", 3),
    ],
)
def test_a_stale_rank_behind_fed_axes_is_corrected(node, axes, declared, rank):
    text = (
        f"g (float[n,1,1,5] x, int64[{len(axes)}] axes) => (float[{declared}] y) {{ r = {node}(x, axes) y = Neg(r) }}"
    )
    assert len(check_inference(parse(text), {"n": 2, "axes": axes}, exact=False)["y"]) == rank

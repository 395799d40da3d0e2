"""Every model in testdata/cases gives the answers in its header."""

import functools
import re

import pytest

import symdims
from tests.support import (
    TESTDATA,
    assert_claims_hold,
    assert_same_outputs,
    computed_tensors,
    evaluate,
    load,
    op_counts,
    shapes,
    stored_feeds,
    stripped,
)

CASES = sorted(str(path.relative_to(TESTDATA).with_suffix("")) for path in TESTDATA.glob("cases/**/*.onnxtxt"))

# Values that a header gives a size for, but that no formula of input dims describes.
WITHOUT_FORMULA = {
    "core_fresh_names_main_graph": {"hits"},
    "core_fresh_names_subgraph": {"hits", "y"},
    "core_scalar_inputs_are_not_sizes": {"a", "twin", "b", "c"},
    "core_scalar_two_pow_40": {"absorbed"},
    "core_scalar_max_of_empty": {"y"},
    "if_branches_give_different_sizes": {"y"},
    "nonzero_counts_are_distinct": {"pos", "neg", "picked", "both"},
    "overridable_initializer_sets_shape": {"y", "z"},
    "resize_scale_float32_product": {"y"},
    "resize_scales_partly_constant": {"y"},
    "sequence_unbind_scalar_split": {"y"},
    "squeeze_without_axes_rank_varies": {"q"},
}


def header(case):
    return "\n".join(line for line in (TESTDATA / f"{case}.onnxtxt").read_text().splitlines() if line.startswith("#"))


def options(case):
    return {"allow_empty": "/empty/" in case}


@functools.cache
def inferred(name):
    return shapes(symdims.infer(load(f"cases/{name}")))


@pytest.mark.parametrize("keep", [False, True], ids=["stripped", "annotated"])
@pytest.mark.parametrize("case", CASES)
def test_no_claim_is_false_and_a_second_run_changes_nothing(case, keep):
    model = load(case)
    result = symdims.infer(model if keep else stripped(model), **options(case))
    assert_claims_hold(result, stored_feeds(case))
    assert symdims.infer(result, **options(case)) == result


@pytest.mark.parametrize("case", CASES)
def test_sizes_in_the_header_are_formulas_of_input_dims(case):
    model, feeds = load(case), stored_feeds(case)
    claims = shapes(symdims.infer(stripped(model), **options(case)))
    stated = set(re.findall(r"^# ([a-z]\w*): \[", header(case), re.MULTILINE))
    assert stated
    for inputs, tensors in zip(feeds, computed_tensors(model, feeds)):
        sizes = {dim: n for name, array in inputs.items() for dim, n in zip(claims[name], array.shape)}
        sizes = {dim: n for dim, n in sizes.items() if isinstance(dim, str)}
        for name in stated - WITHOUT_FORMULA.get(case.rpartition("/")[2], set()):
            values = [evaluate(dim, sizes) if isinstance(dim, str) else dim for dim in claims[name]]
            assert values == list(tensors[name].shape), name


@pytest.mark.parametrize("target", ["ort", "cpu", "onnx"])
@pytest.mark.parametrize("case", CASES)
def test_optimized_model_matches_and_has_the_operators_in_the_header(case, target):
    model, feeds = load(case), stored_feeds(case)
    result = symdims.optimize(model, target=target, **options(case))
    assert_same_outputs(model, result, feeds, tolerance=1e-9 if "float64" in case else 1e-4)
    assert_claims_hold(result, feeds)
    assert symdims.optimize(result, target=target, **options(case)) == result
    for negated, operators in re.findall(r"should (not )?contain (.*)\.", header(case)):
        found = any(op_counts(result)[operator] for operator in re.split(", | or ", operators))
        if negated or target == "ort":
            assert found == (not negated)


@pytest.mark.parametrize(
    ("case", "value", "dims"),
    [
        ("core_two_names_proved_by_ops", "cat", ["n", "k + 2"]),
        ("core_two_names_proved_by_ops", "z", [2]),
        ("core_two_names_value_info_alias", "h", ["batch", "seq", 4]),
        ("core_two_names_value_info_alias", "y", ["batch", "seq", 4]),
        ("core_skipln_batch_from_minus_one", "skip", ["batch", "seq", 4]),
        ("core_embedding_frozen_value_info", "emb", ["batch", "seq", 2]),
        ("core_scalar_narrow_casts_wrap", "via_u8", ["n % 256"]),
        ("core_scalar_neg_floordiv_mod", "floor", ["(seq + 1)//2"]),
        ("core_spatial_shapes_concat", "level", ["batch", 2, "h1*w1"]),
        ("output_dim_name_false_after_stride", "y", ["batch", 2, "(time + 1)//2"]),
        ("slice_table_by_seq_is_clamped", "y", ["batch", "Min(seq, 5)", 2]),
        ("slice_last_k_when_k_is_zero", "inner", ["Max(n - 3, 0)"]),
        ("core_fresh_names_main_graph", "late", ["unk__1"]),
        ("resize_scales_partly_constant", "y", ["batch", 2, "resize_0", "resize_1"]),
    ],
)
def test_spelling(case, value, dims):
    assert inferred(case)[value] == dims


@pytest.mark.parametrize(
    ("case", "equivalences"),
    [
        ("core_two_names_proved_by_ops", {"m": "n", "j": "k"}),
        ("core_two_names_value_info_alias", {"s77": "batch", "rows": "batch", "s27": "seq", "cols": "seq"}),
    ],
)
def test_equivalences(case, equivalences):
    assert symdims.analyze(load(f"cases/{case}")).report.equivalences == equivalences


@pytest.mark.parametrize("case", ["core_fresh_names_main_graph", "core_fresh_names_subgraph"])
def test_fresh_names_avoid_every_name_in_the_model(case):
    found = inferred(case)
    fresh = [found["hits"][1], *found["x"], *found["w"]]
    assert len(set(fresh)) == 3
    assert not set(fresh) & set(re.findall(r"\w+", (TESTDATA / f"cases/{case}.onnxtxt").read_text()))


def test_what_follows_a_data_dependent_size_is_a_formula_of_its_name():
    found = inferred("nonzero_counts_are_distinct")
    (_, p), (_, q) = found["pos"], found["neg"]
    assert p != q
    assert found["picked"] == [p]
    assert found["both"] == [1, f"{p} + {q}"]


def test_two_ranges_over_one_scalar_share_a_name():
    found = inferred("core_scalar_inputs_are_not_sizes")
    assert found["a"] == found["twin"] != found["b"]
    assert found["a"][0].isidentifier()

"""Assumptions, pins and the metadata that stores them."""

import json

import onnx
import pytest

import symdims
from tests.support import check_optimization, load, op_counts, parse, shapes

MASKED = """g (float[past] cache, float[seq] x, float[total] mask) => (float[?] y) {
    all = Concat<axis=0>(cache, x)
    y = Add(all, mask) }"""
HALVED = """g (float[n] x) => (float[?] y) <int64[1] zero = {0}, int64[1] end = {512}, int64[1] two = {2}> {
    half = Slice(x, zero, end, zero, two)
    y = Concat<axis=0>(half, half) }"""

# As releases wrote them. Every later one must read them.
FORMAT_1 = '{"format": 1, "assumptions": [{"basis": "user", "condition": "total == past + seq"}], "formulas": {}}'
FORMAT_2 = '{"format": 2, "assumptions": [{"basis": "branch", "condition": "past >= 1"}], "formulas": {}}'


def assumptions(text):
    return json.loads(text)["assumptions"]


def with_metadata(text):
    model = parse(MASKED)
    onnx.helper.set_model_props(model, {"symdims": text})
    return model


def test_an_assumption_is_used_stored_and_honoured_by_a_later_run():
    result = symdims.infer(parse(MASKED), assume=["total == past + seq"])
    assert shapes(result)["y"] == ["total"] != shapes(symdims.infer(parse(MASKED)))["y"]
    assert assumptions(result.metadata_props[0].value) == assumptions(FORMAT_1)
    assert symdims.infer(result) == result


def test_format_1_opens():
    assert symdims.analyze(with_metadata(FORMAT_1)).equal("total", "past + seq")


@pytest.mark.parametrize(
    ("text", "message"), [("{", "damaged"), ("[]", "damaged"), ('{"format": 1}', "damaged"), ('{"format": 5}', "newer")]
)
def test_unreadable_metadata_is_refused(text, message):
    with pytest.raises(symdims.SymdimsError, match=message):
        symdims.infer(with_metadata(text))


def test_bounds_and_divisibility():
    assert shapes(symdims.infer(parse(HALVED), assume=["1 <= n <= 512", "n % 2 == 0"]))["y"] == ["n"]


def test_an_assumption_unlocks_a_fusion():
    model = parse(
        """g (float[b,s,4] x, float[b,t,4] skip) => (float[?,?,?] y) {
            sum = Add(x, skip)
            y = LayerNormalization(sum, w) }""",
        w=(4,),
    )
    (miss,) = symdims.analyze(model).report.near_misses
    assert miss.assume == ("s == t",)
    result = check_optimization(model, {"b": 2, "s": 3, "t": 3}, assume=miss.assume)
    assert op_counts(result)["SkipLayerNormalization"] == 1


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("bert.ts", {"assume": ["seq > 64"]}, "'seq > 64' contradicts the model.*the input dims are 'batch', 'seq'"),
        ("bert.ts", {"dims": {"seq": 100}}, "'seq=100' contradicts the model.*seq <= 64"),
        ("bert.ts", {"dims": ["seq"]}, "sizes are a mapping"),
        ("bert.ts", {"assume": ["seq > 9", "seq < 3"]}, "no sizes satisfy it"),
        ("bert.ts", {"assume": ["seq > 9"], "dims": {"seq": 4}}, "no sizes satisfy it"),
        ("torch_encoder.ts", {"dims": {"seq": 8}}, "contradicts the model"),
        ("d_fine.ts", {"assume": ["height % 32 == 8"]}, "contradicts the model"),
        ("llama.ts", {"assume": ["total < past + seq", "total > 1"]}, "contradicts the model"),
    ],
)
def test_a_contradiction_is_an_error(name, options, message):
    with pytest.raises(symdims.SymdimsError, match=message):
        symdims.infer(load(f"corpus/{name}"), **options)


def test_pins_reach_the_inputs_and_the_stored_assumptions():
    result = symdims.infer(with_metadata(FORMAT_1), dims={"seq": 1})
    assert shapes(result)["x"] == [1]
    assert json.loads(result.metadata_props[0].value)["assumptions"] == [
        {"basis": "user", "condition": "total == past + 1"}
    ]


def test_our_own_assumption_is_recorded_and_dropped_with_allow_empty():
    model = load("cases/empty/reshape_computed_zero_copies_dim")
    result = symdims.infer(model)
    assert shapes(result)["y"] == ["m", "n"]
    assert json.loads(result.metadata_props[0].value)["assumptions"] == [{"basis": "nonempty", "condition": "m >= 1"}]
    assert not symdims.infer(model, allow_empty=True).metadata_props


def test_a_pinned_dim_is_a_number_for_the_nodes_that_read_an_input():
    model = parse("""g (float[a,b,2] x) => (float[?,?,?] y) { t = Transpose<perm=[1,0,2]>(x) y = Sin(t) }""")
    pins = {"a": 1, "b": 1}
    assert op_counts(check_optimization(model, pins, dims=pins)) == {"Sin": 1}


def test_format_2_opens_and_an_assumption_of_a_branch_decides_nothing_outside():
    model = with_metadata(FORMAT_2)
    assert not symdims.analyze(model).equal("Min(past, 1)", 1)
    assert assumptions(symdims.infer(model).metadata_props[0].value) == assumptions(FORMAT_2)

"""The sizes and values that are made up."""

import numpy as np
import pytest

import symdims
from symdims._algebra.parser import parse_conditions
from symdims._graph.validation import from_proto
from symdims._inference.result import Inference
from symdims._sizes.solver import Solver
from symdims._verify import verify
from symdims._verify.inputs.input_space import InputSpace
from symdims._verify.inputs.values import SCENARIOS, Values
from tests.support import load, parse


def made_up(model):
    space = InputSpace(Inference(from_proto(model)), from_proto(model))
    values = Values(space)
    for scenario in SCENARIOS:
        candidate = next(space.search.candidates(scenario.wishes))
        yield candidate.sizes, values.feed(candidate, scenario)


def solve(*texts, **wishes):
    return Solver(list(wishes), [each for text in texts for each in parse_conditions(text)]).solve(wishes)


def test_sizes_of_a_decoder():
    runs = list(made_up(load("corpus/llama.ts")))
    sizes = [each for each, _ in runs]
    assert any(len(set(each.values())) == len(each) for each in sizes)
    assert any(each["past"] == 0 for each in sizes) and any(each["seq"] == 1 < each["past"] for each in sizes)
    assert any(each["batch"] > each["seq"] > 1 for each in sizes) and any(each["batch"] == 1 for each in sizes)
    assert sum(each["total"] == each["past"] + each["seq"] for each in sizes) >= len(sizes) - 1
    for each, feed in runs:
        assert feed["position_ids"][0].tolist() == list(range(each["past"], each["past"] + each["seq"]))
        assert feed["attention_mask"].any(axis=1).all()
    masks = [feed["attention_mask"] for _, feed in runs]
    assert any(not mask[:, 0].all() for mask in masks) and any(not mask[:, -1].all() for mask in masks)
    assert any(mask.all() for mask in masks)


def test_a_cache_is_known_by_the_names_that_exporters_give_it():
    model = parse(
        """g (float[b,sequence_length,16] q, float[b,1,past_sequence_length,kv_cache_dim] past, int32[b] a, int32 t)
            => (float[?,?,?] y, float[b,1,?,kv_cache_dim] present) {
            y, present, v = com.microsoft.GroupQueryAttention<num_heads=1, kv_num_heads=1>(q, q, q, past, past, a, t)
            }"""
    )
    sizes = [each for each, _ in made_up(model)]
    assert {each["kv_cache_dim"] for each in sizes} == {16} and any(each["past_sequence_length"] == 0 for each in sizes)


def test_indices_cover_the_smallest_table_that_they_reach():
    model = parse(
        """g (int64[batch,seq] ids) => (float[?,?,?,4] y) {
            u = Unsqueeze(ids, zero) i = Cast<to=6>(u) a = Gather(small, i) b = Gather(large, u) y = Add(a, b) }""",
        zero=[0],
        small=(7, 4),
        large=(90, 4),
    )
    assert {int(i) for _, feed in made_up(model) for i in feed["ids"].flat} == set(range(7))


def test_lengths_and_sample_rates():
    model = parse("g (float[batch,time] x, int64[batch] x_lengths, int64 sr) => (float[?,?] y) { y = Neg(x) }")
    runs = list(made_up(model))
    assert all(feed["x_lengths"].max() == sizes["time"] and feed["x_lengths"].min() > 0 for sizes, feed in runs)
    assert {int(feed["sr"]) for _, feed in runs} == {8000, 16000}


def test_the_solver_keeps_to_the_conditions():
    assert solve("h % 32 == 0", "w % 32 == 0", h=67, w=70) == {"h": 64, "w": 96}
    assert solve("total == past + seq", total=50, past=0, seq=3) == {"total": 3, "past": 0, "seq": 3}
    assert solve("n >= 3000", n=5)["n"] > 3000
    assert solve("n == 1 or n == 3000", n=5) == {"n": 3000}
    assert solve("n <= 16", n=34)["n"] < 16
    found = solve("(h//16)*(w//16) == 24", batch=2, h=67, w=83)
    assert found["batch"] == 2 and (found["h"] // 16) * (found["w"] // 16) == 24
    assert solve("(h//14)*(w//14) == 1369", h=67, w=83) == {"h": 518, "w": 518}
    assert solve("(h//16)*(w//16) == 196 or (h//16)*(w//16) == 1", h=67, w=83) == {"h": 224, "w": 224}
    assert solve("a*a == 2*b*b + 1", "a <= 2", "b >= 1", a=1, b=1) is None


def test_pins_and_stored_assumptions_are_kept_to():
    model = parse("g (float[batch,?] x, float[a,b] z) => (float[?,?] y, float[?,?] w) { y = Neg(x) w = Neg(z) }")
    result = verify(model, symdims.optimize(model, dims={"batch": 6}, assume=["b == 2*a", "x_dim_0 % 7 == 0"]))
    assert result and len(result.sizes) > 3
    assert all(s["batch"] == 6 and s["b"] == 2 * s["a"] and s["x_dim_0"] % 7 == 0 for s in result.sizes)


def test_customary_sizes_are_tried_where_the_facts_say_nothing():
    model = parse(
        """g (float[batch,samples] x) => (float[?,?] y) { c = IsNaN(k) y = If(c) <
            then_branch = a () => (float[?,?] t) { t = Neg(x) },
            else_branch = b () => (float[?,?] e) { e = MatMul(x, w) }> }""",
        k=np.float32(1),
        w=(512, 2),
    )
    result = verify(model, model)
    assert result and {sizes["samples"] for sizes in result.sizes} == {512}


def test_sequences_strings_and_optionals():
    model = parse(
        """g (seq(float[n,2]) items, string[m] words, optional(float[k]) extra)
            => (seq(float[?,2]) a, string[m] b, float[k] c) {
            a = Identity(items) b = Identity(words) c = OptionalGetElement(extra) }"""
    )
    assert verify(model, model)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("g (float[] x) => (float[] y) { y = Neg(x) }", "input 'x' has no declared shape"),
        ("g (float[6] x, int64[2] s) => (float[?,?] y) { t = Mul(s, k) y = Reshape(x, t) }", "no input was found"),
        ("g (float[n] x) => (bfloat16[n] y) { y = Cast<to=16>(x) }", "'y' is bfloat16"),
    ],
)
def test_without_an_input_that_runs_the_reason_is_given(text, words):
    model = parse(text, k=[7, 7])
    result = verify(model, model)
    assert result.status == "not verified" and words in result.message
    assert "onnxruntime" not in result.message and "\n" not in result.message


@pytest.mark.parametrize("count", [2 * 10**8, 10**12])
def test_a_run_that_will_not_fit_is_skipped(count):
    model = parse("g (int64[n] i) => (float[n] y) { big = ConstantOfShape(size) y = Gather(big, i) }", size=[count])
    result = verify(model, model)
    assert result.status == "not verified" and "too large" in result.message


def test_the_sizes_that_fit_are_still_used():
    model = parse(
        "g (float[n] x) => (float y) { s = Shape(x) t = Mul(s, s) c = Mul(t, t) m = Mul(c, k) "
        "big = ConstantOfShape(m) y = ReduceMax<keepdims=0>(big) }",
        k=[1000],
    )
    result = verify(model, model)
    assert result and 1 < max(sizes["n"] for sizes in result.sizes) < 19

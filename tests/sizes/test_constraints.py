"""Constraints are short, and agree with ONNX Runtime."""

import itertools

import pytest

import symdims
from tests.support import feed, load, parse, session

PYRAMID = """g (float[1,1,h] x) => (float[?,?,?] y) <float[3] twice = {1, 1, 2}> {
    fine = Conv<strides=[4], pads=[1,1]>(x, w)
    coarse = Conv<strides=[2], pads=[1,1]>(fine, w)
    up = Resize(coarse, "", twice)
    y = %s(up, fine) }"""


def runs(runner, model, **sizes):
    try:
        runner.run(None, feed(model, **sizes))
    except Exception:
        return False
    return True


def conditions(model):
    return [constraint.condition for constraint in symdims.analyze(model).constraints]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("bert.ts", "seq <= 64"),
        ("torch_encoder.ts", "seq == 7"),
        ("gpt2.ts", "past + seq <= 64"),
        ("d_fine.ts", "height % 32 == 0 or height % 32 >= 25"),
    ],
)
def test_constraints_are_in_their_simplest_form_with_their_node(name, expected):
    (constraint,) = (c for c in symdims.analyze(load(f"corpus/{name}")).constraints if c.condition == expected)
    assert constraint.node.name in {node.name for node in load(f"corpus/{name}").graph.node}


@pytest.mark.parametrize(
    ("join", "expected"),
    [
        ("Concat<axis=1>", ["h >= 5", "h % 8 == 0 or h % 8 >= 5"]),
        ("Add", ["h >= 1", "h % 8 == 0 or h % 8 >= 5 or h <= 4"]),
    ],
)
def test_periodic_constraints_agree_with_onnx_runtime(join, expected):
    model = parse(PYRAMID % join, w=(1, 1, 3))
    analysis, runner = symdims.analyze(model), session(model)
    assert conditions(model) == expected
    assert [not analysis.violations({"h": h}) for h in range(40)] == [runs(runner, model, h=h) for h in range(40)]


def test_violations_agree_with_onnx_runtime_on_bert():
    model = load("corpus/bert.ts")
    analysis, runner = symdims.analyze(model), session(model)
    for seq in range(1, 70):
        assert (not analysis.violations({"batch": 2, "seq": seq})) == runs(runner, model, batch=2, seq=seq)


@pytest.mark.parametrize("name", ["llama.ts", "llama.dynamo", "gpt2.ts"])
def test_violations_never_reject_a_size_that_runs(name):
    model = load(f"corpus/{name}")
    analysis, runner = symdims.analyze(model), session(model)
    rejected = 0
    for numbers in itertools.product([0, 2], [0, 1, 3], [0, 1, 2, 3, 5], [0, 2]):
        sizes = dict(zip(["batch", "seq", "total", "past"], numbers))
        if analysis.violations(sizes):
            rejected += 1
            assert not runs(runner, model, **sizes), sizes
    assert rejected


def test_an_empty_concat_input_that_onnx_runtime_lets_pass_is_no_violation():
    model = parse("g (float[n,k] a, float[m,2] b) => (float[?,?] y) { y = Concat<axis=1>(a, b) }")
    analysis = symdims.analyze(model)
    assert runs(session(model), model, n=2, k=0, m=3)
    assert not analysis.violations({"n": 2, "k": 0, "m": 3})
    assert [str(broken) for broken in analysis.violations({"n": 2, "k": 1, "m": 3})] == ["m == n"]


def test_violations_include_what_the_user_stated_and_skip_what_is_not_given():
    analysis = symdims.analyze(load("corpus/bert.ts"), assume=["seq % 2 == 0"], dims={"batch": 1})
    assert [str(broken) for broken in analysis.violations({"batch": 2, "seq": 3})] == ["seq % 2 == 0", "batch == 1"]
    assert analysis.violations({}) == []


def test_constraints_leave_out_what_follows_from_the_remainders():
    assert [c for c in conditions(load("corpus/rf_detr.ts")) if "height" in c] == [
        "height >= 16",
        "height % 16 <= 7",
        "(height//8)*(width//8) >= 10",
    ]


@pytest.mark.parametrize(("name", "assumed"), [("llama.ts", []), ("llama.dynamo", ["past + seq >= 1"])])
def test_what_the_model_demands_is_not_also_an_assumption(name, assumed):
    assert [str(each) for each in symdims.analyze(load(f"corpus/{name}")).report.assumptions] == assumed


def positions_from_mask(rest):
    text = f"""g (float[past] cache, float[total,4] mask, float[seq,4] x) => (float[?,?] y) {{
        p = Shape(cache) new = Slice(mask, p, far) h = Add(x, new) {rest} }}"""
    return parse(text, far=[2**62], last=[-1], w=(4, 4), g=(4,))


def test_an_equality_replaces_the_constraints_that_it_implies():
    rest = """all = Shape<end=1>(x) sum = Add(all, p) at = Sub(sum, one) row = Gather(mask, at)
        t = Concat<axis=0>(all, last) r = Reshape(h, t) m = MatMul(r, w) y = Add(m, row)"""
    model = positions_from_mask("one = Constant<value_ints=[1]>() " + rest)
    joint = [each.condition for each in symdims.analyze(model).constraints if "total" in each.condition]
    assert joint == ["total == past + seq"]
    assert runs(session(model), model, past=2, seq=3, total=5)
    assert not runs(session(model), model, past=2, seq=1, total=5)


def test_the_suggested_assumption_is_the_plain_one():
    (miss,) = symdims.analyze(positions_from_mask("y = LayerNormalization(h, g)")).report.near_misses
    assert miss.assume == ("total == past + seq",)

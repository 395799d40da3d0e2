import numpy as np
import pytest

import symdims
from tests.simplify.support import FILLED, ops_left
from tests.support import op_counts, parse

LOOP = """g (float[a,2] x, int64 fed, bool flag) => (float[?,?] y, float[?,?,?] all) {{
    y, all = Loop({limit}, yes, x) <body = turn (int64 i, bool go, float[?,?] v)
        => (bool on, float[?,?] w, float[?,?] item) <float[2] k = {{2, 3}}> {{
        on = {on}  p, q = Split<axis=1, num_outputs=2>(v)  f = Cast<to=1>(i)
        s = {step}  w = Mul(s, k)  item = Sin(p) }}> }}"""
SIZES = [size | {"fed": 2} for size in FILLED]


@pytest.mark.parametrize(
    ("limit", "on", "is_unrolled"),
    [
        ("three", "Identity(go)", True),
        ("many", "Less(i, three)", True),
        ("many", "Identity(go)", False),
        ("fed", "Identity(go)", False),
        ("three", "Identity(flag)", False),
    ],
)
def test_a_loop_is_unrolled_if_its_turns_are_few_and_known(limit, on, is_unrolled):
    left = ops_left(LOOP.format(limit=limit, on=on, step="Add(p, f)"), SIZES, three=3, many=17, yes=True)
    assert ("Loop" not in left) == is_unrolled


def test_a_seeded_generator_is_not_copied():
    text = LOOP.format(limit="three", on="Identity(go)", step="RandomUniformLike<seed=1.0>(p)")
    assert op_counts(symdims.optimize(parse(text, three=3, yes=True)))["Loop"] == 1


def test_a_loop_without_a_turn_hands_on_its_input():
    text = """g (float[a,b] x) => (float[?,?] y) {
        r = Loop(none, yes, x) <body = turn (int64 i, bool go, float[?,?] v) => (bool on, float[?,?] w) {
            on = Identity(go)  w = Sin(v) }>
        y = Cos(r) }"""
    assert ops_left(text, none=0, yes=True) == "Cos"


def test_the_weight_of_a_body_is_stored_once():
    text = """g (float[a,32] x) => (float[?,?] y) {
        y = Loop(four, yes, x) <body = turn (int64 i, bool go, float[?,?] v) => (bool on, float[?,?] w) {
            on = Identity(go)  p = MatMul(v, k)  w = Tanh(p) }> }"""
    model = parse(text, four=4, yes=True, k=(32, 32))
    model.graph.node[0].attribute[0].g.initializer.append(model.graph.initializer.pop())
    result = symdims.optimize(model)
    assert (op_counts(result)["MatMul"], len(result.graph.initializer)) == (4, 1)


@pytest.mark.parametrize(("handed_on", "is_folded"), [("Identity(k)", True), ("Abs(k)", False)])
def test_a_carried_constant_is_folded(handed_on, is_folded):
    text = f"""g (float[a,b] x) => (float[?,?] y) {{
        size = Size(x)  n = Add(size, one)
        y, last = Loop(n, yes, x, c) <body = turn (int64 i, bool go, float[?,?] v, float k)
            => (bool on, float[?,?] w, float next) {{
            on = Identity(go)  m = Neg(k)  w = Add(v, m)  next = {handed_on} }}> }}"""
    assert ("Neg" not in ops_left(text, yes=True, one=1, c=np.float32(-2))) == is_folded


@pytest.mark.parametrize(("limit", "size"), [("two", "number"), ("many", "n")], ids=["unrolled", "handed on"])
def test_the_runtime_does_not_drop_an_expand_whose_size_has_become_a_constant_0(limit, size):
    text = f"""g (float[a,1] x) => (seq(float[?,?]) y) {{
        start = SequenceEmpty()
        y, last = Loop({limit}, yes, start, none) <body = turn (int64 i, bool go, seq(float[?,?]) v, int64[1] n)
            => (bool on, seq(float[?,?]) w, int64[1] same) {{
            on = Identity(go)  same = Identity(n)  number = Unsqueeze(i, axes)
            s = Sin(x)  e = Expand(s, {size})  w = SequenceInsert(v, e) }}> }}"""
    left = ops_left(text, FILLED, two=2, many=17, yes=True, none=[0], axes=[0])
    assert ("Loop" in left) == (limit == "many")

"""Every part of symdims agrees on which facts bind the input sizes."""

import json

import pytest

import symdims
from symdims._cli.ranges import profile_of
from symdims._graph.validation import from_proto
from symdims._inference.result import Inference
from symdims._report.records import Assumption
from symdims._sizes.search import typical_sizes
from symdims._verify.inputs.input_space import InputSpace
from tests.support import feed, parse, session

PLAIN = "g (float[n] x) => (float[n] y) { y = Relu(x) }"
# The size passes through float32, which holds whole numbers up to 2^24.
THROUGH_FLOAT = """g (float[n] x) => (float[?] y) {
    s = Shape(x) f = Cast<to=1>(s) i = Cast<to=7>(f) y = ConstantOfShape(i) }"""
# Reshape reads a 0 as "copy this dim", so the branch has the shape [n, m] only if n >= 1.
IN_BRANCH = """g (float[m,n] x, bool c) => (float[?,?] y) {
    y = If(c) <
        then_branch = a () => (float[?,?] r) {
            n = Shape<start=1>(x) rest = Constant<value_ints=[-1]>() to = Concat<axis=0>(n, rest) r = Reshape(x, to) },
        else_branch = b () => (float[?,?] t) { t = Transpose(x) }> }"""


def inference(model):
    return Inference(from_proto(model))


def exported_up_to_16():
    model = parse(PLAIN)
    stored = {"format": 3, "assumptions": [{"basis": "export", "condition": "n <= 16"}], "formulas": {}}
    model.metadata_props.add(key="symdims", value=json.dumps(stored))
    return model


def test_the_range_of_a_number_type_binds_but_is_no_violation():
    model = parse(THROUGH_FLOAT)
    analysis = symdims.analyze(model)
    assert not analysis.violations({"n": 2**24 + 1})
    advice = r"n <= 16777216; the nearest valid size is n=16777216 \(below\)"
    with pytest.raises(symdims.SymdimsError, match=advice):
        analysis.shapes({"n": 2**24 + 1})
    with pytest.raises(symdims.SymdimsError, match=advice):
        profile_of(inference(model), {"n": (1, 2, 2**24 + 1)})


def test_a_range_keeps_to_what_the_result_assumes():
    profile = profile_of(inference(parse(PLAIN)), {"n": (0, 2, 2**24 + 1)})
    profile.check([Assumption("n >= 1", "branch", None)])
    with pytest.raises(symdims.SymdimsError, match=r"false for the most sizes of --range$"):
        profile.check([Assumption("n <= 16777216", "fits", None)])


def test_the_range_of_a_number_type_ties_no_dim():
    model = parse("""g (float[a] x, float[b] z) => (float[?] y) {
        s = Shape(x) t = Shape(z) d = Sub(s, t) f = Cast<to=1>(d) i = Cast<to=7>(f)
        size = Abs(i) y = ConstantOfShape(size) }""")
    assert "fits" in {each.basis for each in symdims.analyze(model).report.assumptions}
    with pytest.raises(symdims.SymdimsError, match="every free dim needs a range"):
        profile_of(inference(model), {"b": (1, 2, 3)})


def test_a_branch_binds_the_formulas_but_not_the_inputs():
    model = parse(IN_BRANCH)
    analysis = symdims.analyze(model)
    assert [(each.condition, each.basis) for each in analysis.report.assumptions] == [("n >= 1", "branch")]
    inputs = feed(model, m=2, n=0)
    inputs["c"][...] = False
    assert session(model).run(None, inputs)[0].shape == (0, 2)
    assert not analysis.violations({"m": 2, "n": 0})
    assert profile_of(inference(model), {"m": (2, 2, 2), "n": (0, 1, 2)}).sizes["min"]["n"] == 0
    with pytest.raises(symdims.SymdimsError, match=r"n >= 1; the nearest valid size is n=1 \(above\)"):
        analysis.shapes({"m": 2, "n": 0})


def test_the_limit_of_an_export_binds_everywhere():
    model = exported_up_to_16()
    assert [str(each) for each in symdims.analyze(model).violations({"n": 17})] == ["n <= 16"]
    assert typical_sizes(inference(model)) == {"n": 16}
    with pytest.raises(symdims.SymdimsError, match="it needs n <= 16"):
        profile_of(inference(model), {"n": (1, 2, 17)})
    # It binds verification even if the other model has lost the metadata.
    space = InputSpace(inference(model), from_proto(parse(PLAIN)))
    assert next(space.search.typical()).sizes == {"n": 16}

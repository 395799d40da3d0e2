"""The inspection and the summary say only what a user can act on."""

import onnx

import symdims
from symdims._cli.screens import summary
from symdims._report.records import Constraint, Port, Report
from tests.support import load, parse


def test_the_summary_does_not_speak_of_an_empty_first_input():
    inputs = Port("ids", "int64", ("batch", "seq")), Port("cache", "float", ("batch", "past"))
    conditions = ["batch >= 1", "seq >= 1 or batch == 0", "seq <= 64 or batch == 0", "past >= 1"]
    report = Report(inputs=inputs, constraints=tuple(Constraint(text, None) for text in conditions))
    assert [field.text for field in summary("", report) if field.label == "Needs"] == ["seq <= 64; past >= 1"]


def test_only_names_that_a_person_chose_are_listed_as_equal(run):
    onnx.save(parse("g (float[n,m] x) => (float[rows,Reluy_dim_1] y) { y = Relu(x) }"), "in.onnx")
    out = run("in.onnx")[1]
    assert "rows = n" in out and "Reluy_dim_1" not in out


def test_a_hint_is_for_a_length_that_the_model_takes():
    """The model takes 64 tokens at most. All its work but that of attention is on single tokens."""
    analysis = symdims.analyze(load("corpus/bert.ts"))
    (hint,) = analysis.report.hints
    linear = 2 * (4 * 64 * 64 + 2 * 64 * 80) * 64
    assert round(hint.share, 2) == round(linear / analysis.cost({"batch": 1, "seq": 64}).macs, 2)

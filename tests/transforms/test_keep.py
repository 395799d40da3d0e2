"""`keep` names the outputs that stay, and NumPy says which part of each."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import symdims
from symdims._cli.command import main
from tests.support import assert_claims_hold, computed_tensors, feed, load, parse, session, shapes, stored_feeds

TEXT = """g (float[b,s,4] x, float[b] spare) => (float[b,s,4] logits, float[b,s,4] "present.0",
    float[b,s,4] "present.1", float[b,s,4] "a[0]", float[b,s,4] a, float[b,s,4] "*:0") {
    hidden = Tanh(x) logits = MatMul(hidden, w) "present.0" = Neg(x) "present.1" = Abs(x)
    "a[0]" = Exp(x) a = Sin(x) "*:0" = Cos(x) }"""


@pytest.fixture
def model():
    return parse(TEXT, w=(4, 4))


def names(values):
    return [value.name for value in values]


@pytest.mark.parametrize(
    ("text", "index"),
    [
        ("[:, -1:]", np.s_[:, -1:]),
        ("[:,0]", np.s_[:, 0]),
        (" [ ... , 1 : 3 ] ", np.s_[..., 1:3]),
        ("[-1, ..., ::2]", np.s_[-1, ..., ::2]),
        ("[0, 0, +1,]", np.s_[0, 0, 1]),
        ("[:, ::-1]", np.s_[:, ::-1]),
        ("[:, -4::-2]", np.s_[:, -4::-2]),
        ("[:, 9:1:-1, :-9]", np.s_[:, 9:1:-1, :-9]),
        ("[:, 2:]", np.s_[:, 2:]),
        ("[...]", np.s_[...]),
    ],
)
def test_an_index_means_what_it_does_in_numpy(model, text, index):
    result = symdims.optimize(model, keep=[f"logits{text}"])
    assert (names(result.graph.input), names(result.graph.output)) == (["x", "spare"], ["logits"])
    feeds = [feed(model, b=b, s=s) for b, s in ((2, 5), (1, 1), (3, 2))]
    for inputs in feeds:
        (expected,) = session(model).run(["logits"], inputs)
        (actual,) = session(result, True).run(None, inputs)
        assert (actual.shape, actual.dtype) == (expected[index].shape, expected.dtype)
        np.testing.assert_allclose(actual, expected[index], 1e-5, 1e-6)
    assert_claims_hold(result, feeds)
    onnx.checker.check_model(result, full_check=True)


@pytest.mark.parametrize(
    ("keep", "outputs"),
    [
        (["present.*", "logits"], {"logits": 3, "present.0": 3, "present.1": 3}),
        (["present.?[:, 0]", "present.1"], {"present.0": 2, "present.1": 3}),
        (["a[0]"], {"a[0]": 3}),
        (["a[0][0]", "a[1]"], {"a[0]": 2, "a": 2}),
        (["*:0"], {"*:0": 3}),
        (["hidden[0]", "a", "a"], {"a": 3, "hidden": 2}),
        ("hid*", {"hidden": 3}),
    ],
)
def test_names_and_globs(model, keep, outputs):
    result = symdims.optimize(model, keep=keep)
    arrays = session(result).run(None, feed(model, b=2, s=3))
    assert [*zip(names(result.graph.output), map(np.ndim, arrays))] == [*outputs.items()]
    assert symdims.verify(model, result, feed(model, b=2, s=3))


@pytest.mark.parametrize(
    ("keep", "message"),
    [
        (["logit[:, 0]"], "the nearest names are 'logits'"),
        (["past.*"], "no tensor matches"),
        (["x"], "no node of the main graph computes 'x'"),
        (["logits[__import__('os')]"], "not an integer, a slice"),
        (["logits[1.5]"], "not an integer, a slice"),
        (["logits[]"], "not an integer, a slice"),
        (["logits[0, 0, 0, 0]"], "only 3 axes"),
        (["logits[..., 4]"], "only 4 positions"),
        (["logits[..., 0, ...]"], "at most one"),
        (["logits[::0]"], "step cannot be 0"),
        (["logits[0]", "logits[1]"], "can be only one output"),
        ([], "one or more names"),
        ([3], "one or more names"),
    ],
)
def test_a_bad_request_is_refused_and_changes_nothing(model, keep, message):
    converted = ir.from_proto(model)
    before = ir.to_proto(converted)
    with pytest.raises(symdims.SymdimsError, match=message):
        symdims.optimize(converted, keep=keep)
    assert ir.to_proto(converted) == before


@pytest.mark.parametrize("index", ["[:, -1:]", "[:, :1]", "[..., 0:1, :]"])
def test_a_single_position_is_declared_as_the_number_1(model, index):
    assert shapes(symdims.optimize(model, keep=f"logits{index}"))["logits"] == ["b", 1, 4]
    result = symdims.optimize(model, keep=f"logits{index}", allow_empty=True)
    assert_claims_hold(result, [feed(model, b=2, s=0), feed(model, b=2, s=3)])


def test_verification_sees_another_part(model):
    first, last = (symdims.optimize(model, keep=f"logits[:, {index}]") for index in (0, -1))
    assert symdims.verify(model, last)
    last.metadata_props[0].CopyFrom(first.metadata_props[0])
    assert symdims.verify(model, last).status == "mismatch"


@pytest.mark.parametrize("target", ["ort", "cpu", "onnx"])
def test_a_decoder_computes_the_last_logits_alone(target):
    model, feeds = load("corpus/llama.dynamo"), stored_feeds("corpus/llama.dynamo")
    result = symdims.optimize(model, keep=["logits[:, -1:]", "present*"], target=target)
    for inputs, tensors in zip(feeds, computed_tensors(result, feeds)):
        expected = session(model).run(None, inputs)
        for actual, wanted in zip(session(result, True).run(None, inputs), [expected[0][:, -1:], *expected[1:]]):
            np.testing.assert_allclose(actual, wanted, 1e-4, 1e-4)
        assert shapes(result)["logits"][1] == 1
        lengths = [tensors[node.output[0]].shape[-2] for node in result.graph.node if node.op_type == "MatMul"]
        assert lengths[-5:] == [1] * 5


def test_the_command_verifies_and_inspection_hints(tmp_path, capsys):
    onnx.save(load("corpus/llama.dynamo"), source := str(tmp_path / "in.onnx"))
    assert main([source]) == 0
    assert "--keep 'logits[:, -1:]' --keep '*'" in capsys.readouterr().out
    assert main([source, result := str(tmp_path / "out.onnx"), "--keep", "logits[:, -1:]", "--keep", "*"]) == 0
    out = capsys.readouterr().out
    assert "Kept     logits[:, -1:]; *" in out
    assert "verified: outputs match" in out
    assert main([result]) == 0
    assert "--keep" not in capsys.readouterr().out


def test_a_second_run_does_not_take_a_part_of_the_part(model):
    result = symdims.optimize(model, keep=["logits[:, 0]"])
    assert symdims.optimize(result, keep=["logits[:, 0]"]) == result


@pytest.mark.parametrize("options", [{"keep": "pooler_output"}, {"pack": True}])
def test_the_report_counts_fused_nodes_that_have_moved(options):
    model = load("corpus/bert.ts")
    assert set(symdims.analyze(model, **options).report.fusions) == set(symdims.analyze(model).report.fusions)

"""A model that is cut at inner tensors gives, for their values, the original's outputs."""

import json

import numpy as np
import onnx
import pytest

import symdims
from symdims._cli.command import main
from tests.support import computed_tensors, feed, op_counts, parse
from tests.transforms.stream.support import interface, run


def voice():
    """The number of frames depends on the data, as it does behind a duration predictor."""
    text = """g (float[batch,4,words] text, float[1] pace, float[1] gain) => (float[?,?,?] y, float[?,?,?] scaled) {
        scaled = Mul(text, pace)
        [count] longest = ReduceMax<keepdims=0>(scaled)
        size = Abs(longest) limit = Add(size, three) steps = Range(zero, limit, one)
        summary = ReduceMean(scaled, time) frames = Mul(summary, steps)
        up = ConvTranspose<strides=[2], pads=[1,1]>(frames, w) y = Mul(up, gain) }"""
    numbers = {"zero": np.float32(0), "one": np.float32(1), "three": np.float32(3)}
    return parse(text, 18, time=[2], w=(4, 1, 4), **numbers)


def test_inner_tensors_become_inputs_with_their_dims():
    model = voice()
    result = symdims.optimize(voice(), cut=["frames"], keep=["y"])
    assert interface(result) == {"gain": (1,), "frames": ("batch", 4, "range_0")}
    assert "Range" not in op_counts(result)
    inputs = feed(model, batch=2, words=5)
    (tensors,) = computed_tensors(model, [inputs])
    np.testing.assert_allclose(run(result, inputs | tensors)()["y"], tensors["y"], atol=1e-5)
    assert symdims.verify(model, result)


def test_an_input_that_another_output_needs_stays():
    result = symdims.optimize(voice(), cut="frames")
    assert list(interface(result)) == ["text", "pace", "gain", "frames"]
    assert symdims.verify(voice(), result)


def test_a_second_run_changes_nothing():
    result = symdims.optimize(voice(), cut="frames", keep="y")
    again = symdims.optimize(onnx.ModelProto.FromString(result.SerializeToString()), cut="frames", keep="y")
    assert again == result


def test_verification_finds_a_wrong_result():
    result = symdims.optimize(voice(), cut="frames", keep="y")
    next(node for node in result.graph.node if node.op_type == "Mul").op_type = "Add"
    assert symdims.verify(voice(), result).status == "mismatch"


def test_one_of_several_results_and_an_assumption_that_goes():
    text = """g (float[n,4] x, float[m] z) => (float[?,?] y) {
        s = ReduceSum(z) t = Add(x, s) a, b = Split<axis=1, num_outputs=2>(t) u = Relu(b) y = Sub(a, u) }"""
    model = symdims.optimize(parse(text), assume=["m <= 9", "n <= 9"])
    assert list(interface(symdims.optimize(parse(text), cut="b"))) == ["x", "z", "b"]
    result = symdims.optimize(onnx.ModelProto.FromString(model.SerializeToString()), cut="t")
    stored = json.loads(next(each.value for each in result.metadata_props if each.key == "symdims"))
    assert [each["condition"] for each in stored["assumptions"] if each["basis"] == "user"] == ["n <= 9"]
    assert stored["changes"] == [{"cut": {"inputs": {"t": ["n", 4]}, "dropped": ["x", "z"]}}]
    assert symdims.verify(model, result)


@pytest.mark.parametrize(
    ("names", "reason"),
    [
        (["frame"], "the nearest names are 'frames'"),
        (["text"], "an input already"),
        (["y"], "it is an output"),
        (["w"], "it is a weight"),
        (["count"], "whose result is 'longest'"),
        (["steps", "frames"], "'steps': no output would depend on it"),
    ],
)
def test_refusals_leave_the_model_as_it_was(names, reason):
    model = voice()
    with pytest.raises(symdims.SymdimsError, match=reason):
        symdims.optimize(model, cut=names)
    assert model == voice()


def test_the_command_cuts_renames_and_streams(tmp_path, capsys):
    onnx.save(voice(), tmp_path / "voice.onnx")
    flags = ["--keep", "y", "--cut", "frames", "--dim", "range_0=length", "--stream", "length"]
    assert main([str(tmp_path / "voice.onnx"), str(tmp_path / "step.onnx"), *flags]) == 0
    shown = capsys.readouterr().out
    assert "Cut at" in shown and "verified: the pieces match" in shown
    assert interface(onnx.load(tmp_path / "step.onnx"))["frames"] == ("batch", 4, "length")


def test_a_step_of_a_cut_model_is_verified_against_the_whole_original():
    streamed = symdims.stream(voice(), "length", keep="y", cut="frames", dims={"range_0": "length"})
    assert symdims.verify(voice(), streamed)

"""Which sizes `--fit` tries, and of which model."""

import numpy as np
import onnx
import pytest

import symdims
from symdims._cli.command import main
from tests.benchmark.measure import about
from tests.support import TESTDATA, feed, load, parse, session

IMAGE = "g (float[h,w] x) => (float[h,w] y) { y = Relu(x) }"
FRAMES = "g (float[n] x) => (float[?,48000] y) <int64[2] to = {-1, 48000}> { y = Reshape(x, to) }"
HEAD = "g (float[s,8] x) => (float[s,512] y) { y = MatMul(x, w) }"


@pytest.mark.parametrize(
    ("assume", "height"),
    [
        (["h == w", "h*w <= 1000000"], 1000),
        (["h == w", "h*w <= 1000000", "h % 96 == 0"], 960),
        (["9*w == 16*h", "w <= 2000"], 1125),
        (["w == 1", "h == 16000 or h == 48000 or h == 160000"], 160000),
        (["w == 1", "h*h <= 10000000000000"], 3162277),
    ],
)
def test_a_limit_is_found_exactly_however_it_is_stated(assume, height):
    assert symdims.analyze(parse(IMAGE), assume=assume).largest("h", memory=4e9) == height


def test_valid_sizes_may_lie_far_apart():
    analysis = symdims.analyze(model := parse(FRAMES))
    samples = analysis.largest("n", memory=100e6)
    assert 5e6 < samples < 25e6
    assert session(model).run(None, feed(model, n=samples))[0].shape[1] == 48000
    for ask in (analysis.cost, lambda sizes: symdims.infer(model, dims=sizes)):
        with pytest.raises(symdims.SymdimsError, match=r"n=96000 \(below\) or n=144000 \(above\)"):
            ask({"n": 100000})
    assert {"n": 48000} in symdims.verify(model, symdims.optimize(model)).sizes


@pytest.mark.parametrize("pinned", [False, True])
def test_the_cache_follows_the_mask(pinned):
    sizes = {"seq": 2, "total": 100}
    analysis = symdims.analyze(model := load("corpus/llama.ts"), dims=sizes if pinned else None)
    batch = analysis.largest("batch", {} if pinned else sizes, memory=40e6)
    assert batch == about(symdims.analyze(model).largest("batch", sizes | {"past": 98}, memory=40e6))


def test_a_flag_that_rewrites_asks_about_the_result(tmp_path, capsys):
    given, kept = str(tmp_path / "in.onnx"), str(tmp_path / "out.onnx")
    onnx.save(parse(HEAD, w=np.ones((8, 512), "f4")), given)
    assert main([given, kept, "--keep", "y[-1:]", "--no-verify"]) == 0
    assert "1 node, now 2" in capsys.readouterr().out
    answers = []
    for arguments in ([given], [given, "--keep", "y[-1:]"], [kept]):
        assert main([*arguments, "--fit", "40MB", "-q"]) == 0
        answers.append(int(capsys.readouterr().out.removeprefix("Fits").strip().removeprefix("s=")))
    assert 10 * answers[0] < answers[1] == about(answers[2])


@pytest.mark.parametrize("flags", [["--pack"], ["--keep", "last_hidden_state[:, 0]"], ["--target", "ort"]])
def test_the_result_keeps_the_limit_of_its_positions(flags, tmp_path, capsys):
    given, written = [str(TESTDATA / "corpus/bert.dynamo.onnx"), "--dim", "batch=1", *flags], str(tmp_path / "out.onnx")
    assert main([*given, written, "--no-verify", "-q"]) == 0
    for arguments in (given, [written]):
        assert main([*arguments, "--fit", "300MB", "-q"]) == 0
        assert "seq=64" in capsys.readouterr().out


def test_a_sequence_has_no_more_items_than_elements():
    model = parse("""g (float[b,4] x, int64 s) => (float[?,4] y) {
        r = SplitToSequence(x, s)  y = ConcatFromSequence<axis=0>(r) }""")
    assert 10_000 < symdims.analyze(model).largest("b", memory=300e6) < 300e6 / 640


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["GB"], "quote a value"),
        (["--benchmark"], "leave out --benchmark"),
        (["--range", "seq=1"], "leave out --range"),
    ],
)
def test_other_questions_are_refused(arguments, cause, capsys):
    assert main([str(TESTDATA / "corpus/bert.ts.onnx"), "--fit", "4", *arguments]) == 2
    assert cause in capsys.readouterr().err

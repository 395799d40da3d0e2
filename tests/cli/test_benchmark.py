"""No test depends on how long anything takes."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

from symdims._benchmark import timing
from symdims._benchmark.speedups import Speedup
from symdims._cli.benchmark import Benchmark, Timing
from tests.support import TESTDATA, parse

BERT, GPT2 = (TESTDATA / f"corpus/{name}.ts.onnx" for name in ("bert", "gpt2"))
PRODUCT = "g (float[n,32] x) => (float[n,32] y) { y = MatMul(x, w) }"


@pytest.mark.parametrize(
    ("after", "noise", "finding"),
    [
        (0.8, 0.05, "faster: 1.25x the original's speed (1.19 to 1.31 with noise)"),
        (0.8, 0.30, "no gain: 1.25x is within the noise (0.96 to 1.62)"),
        (1.25, 0.05, "slower: 0.80x the original's speed (0.76 to 0.84 with noise)"),
    ],
)
def test_wording(after, noise, finding):
    found = Benchmark([Timing({"n": 4}, 0.25, Speedup(1.0, after, noise, 5), {"Conv": 0.995, "Add": 0.005})])
    now = "800 ms" if after < 1 else "1.25 s"
    assert [field.text for field in found.fields()] == [
        f"{finding}; at n=4, 25% padding",
        f"1.00 s before, {now} now, spent in Conv 100%",
    ]
    assert any("noise is high" in field.text for field in found.method()) == (noise > 0.1)


@pytest.fixture
def timed(run, monkeypatch):
    """Runs the command with two short loads, and returns its screen and the benchmark of its report."""
    monkeypatch.setattr(timing, "LOADS", range(2, 3))
    monkeypatch.setattr(timing, "ROUNDS_SECONDS", 0)

    def timed(*args):
        status, out, err = run(*args, "--benchmark", "--no-verify", "--report", "report.json")
        assert (status, err) == (0, "")
        report = json.loads(Path("report.json").read_text())
        return out, report.get("benchmark", report)

    return timed


@pytest.fixture
def fed(monkeypatch):
    """Runs both models once in place of timing them, and keeps the names of their outputs."""
    outputs = []

    def speedups(original, others, feeds, folder):
        outputs.extend([each.name for each in onnx.load(path).graph.output] for path in (original, *others))
        return [[Speedup(2.0, 1.0, 0.02, 5)] * len(feeds)]

    monkeypatch.setattr(timing, "speedups", speedups)
    return outputs


def test_in_place_with_external_data(timed, tmp_path):
    onnx.save(parse(PRODUCT, w=(32, 32)), "in.onnx", save_as_external_data=True, location="weights")
    out, found = timed("in.onnx", "in.onnx", "--dim", "n=3")
    (only,) = found["timings"]
    assert (only["sizes"], only["loads"]) == ({"n": 3}, 2)
    assert only["interval"][0] < only["seconds_before"] / only["seconds_after"] < only["interval"][1]
    assert set(only["operators"]) <= {"MatMul"}
    assert f"Speed    {only['verdict']}: " in out


@pytest.mark.parametrize(
    ("options", "sizes"),
    [
        ([], [(1, 64, 64, 0), (1, 1, 64, 63)]),  # it takes 64 positions
        (["--dim", "seq=2", "--dim", "past=9"], [(1, 2, 11, 9)]),
        (["--range", "batch=1:2:3", "--range", "seq=4", "--range", "past=0:5:9"], [(2, 4, 9, 5)]),
    ],
)
def test_the_sizes_of_a_decoder(timed, fed, tmp_path, options, sizes):
    _, found = timed(GPT2, *options)
    assert [each["sizes"] for each in found["timings"]] == [
        dict(zip(("batch", "seq", "total", "past"), s)) for s in sizes
    ]
    assert [path.name for path in tmp_path.iterdir()] == ["report.json"]


def test_keep_is_timed_against_all_outputs_and_under_new_names(timed, fed):
    _, found = timed(GPT2, "--keep", "logits[:, -1:]", "--dim", "seq=tokens", "--dim", "tokens=3")
    assert (len(fed[0]), fed[1]) == (5, ["logits"])
    assert {each["sizes"]["tokens"] for each in found["timings"]} == {3}


def test_pack_is_timed_on_a_padded_batch(timed, fed):
    out, found = timed(BERT, "--pack")
    assert [(each["sizes"]["batch"], each["padding"]) for each in found["timings"]] == [(8, 0.28125)]
    assert "28% padding" in out


def test_own_inputs_and_a_text_model(timed, fed):
    Path("in.onnxtxt").write_text(onnx.printer.to_text(parse("g (float[n] x) => (float[n] y) { y = Neg(x) }")))
    np.savez("feeds.npz", **{f"{n}:x": np.ones(n, np.float32) for n in (2, 7)})
    out, found = timed("in.onnxtxt", "--inputs", "feeds.npz")
    assert [each["sizes"] for each in found["timings"]] == [{"n": 2}, {"n": 7}]
    assert "your inputs" in out


def test_made_up_sizes_stay_in_proportion(timed, fed):
    text = "g (float[1,1,h,w] x) => (float[?,?] y) { f = Flatten(x) t = Transpose(f) y = MatMul(t, f) }"
    onnx.save(parse(text), "in.onnx")
    assert timed("in.onnx")[1]["timings"][0]["sizes"] == {"h": 16, "w": 16}  # 224 would take 10 GB


def test_a_freed_batch_is_timed_at_the_size_of_the_original_alone(timed, fed):
    onnx.save(parse("g (float[1,4] x) => (float[1,4] y) { y = Relu(x) }"), "in.onnx")
    assert len(timed("in.onnx", "--dynamic", "batch")[1]["timings"]) == 1
    assert "takes only 1 on axis 0 of 'x'" in timed("in.onnx", "--dynamic", "batch", "--dim", "batch=8")[1]["error"]


def test_what_cannot_be_timed_is_still_written(timed, tmp_path):
    onnx.save(parse("g (float[n] x) => (float[n] y) { y = local.Mystery(x) }"), "in.onnx")
    out, found = timed("in.onnx", "out.onnx", "-q")
    assert out.startswith("Speed    not timed: ")
    assert "Mystery" in found["error"]
    assert (tmp_path / "out.onnx").exists()


@pytest.mark.parametrize("output", [[], ["out"]])
def test_each_model_of_a_folder_is_timed(timed, fed, tmp_path, output):
    (tmp_path / "in").mkdir()
    onnx.save(parse(PRODUCT, w=(32, 32)), "in/a.onnx")
    shutil.copy("in/a.onnx", "in/b.onnx")
    out, report = timed("in", *output)
    assert (out.count("faster: 2.00x"), out.count("Timed")) == (2, 1)
    assert [len(each["report"]["benchmark"]["timings"]) for each in report["models"].values()] == [1, 1]
    assert (tmp_path / "out").exists() == bool(output)

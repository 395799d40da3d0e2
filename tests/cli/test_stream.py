"""`--stream` writes a step model and its once model, together or not at all."""

import json
import os
import shutil
from pathlib import Path

import onnx
import pytest

import symdims
from tests.support import TESTDATA

WHISPER = TESTDATA / "causal/whisper.dynamo.onnx"
STREAM = ("--stream", "seq")


def names(folder="."):
    return sorted(os.listdir(folder))


def test_both_files_are_written_and_described(run):
    status, out, _ = run(WHISPER, "step.onnx", *STREAM, "--report", "report.json")
    assert status == 0
    assert names() == ["report.json", "step.once.onnx", "step.onnx"]
    for text in "512 B * batch per position", "In total seq <= 64", "verified", "step.onnx and step.once.onnx":
        assert text in " ".join(out.split())
    assert symdims.Report.from_json(Path("report.json").read_text()).streaming.bytes_per_position == "512*batch"
    assert run(WHISPER, "--compare", "step.onnx")[0] == 0


def test_external_data_is_split_and_replaced(run):
    onnx.save(onnx.load(WHISPER), "in.onnx", save_as_external_data=True, location="in.data")
    for _ in range(2):
        assert run("in.onnx", "out/step.onnx", *STREAM, "--no-verify")[0] == 0
        assert names("out") == ["step.once.onnx", "step.once.onnx.data", "step.onnx", "step.onnx.data"]
    assert symdims.verify("in.onnx", ("out/step.once.onnx", "out/step.onnx"))


def test_a_failed_write_leaves_the_old_pair(run, monkeypatch):
    run(WHISPER, "step.onnx", *STREAM, "--no-verify")
    before = {name: Path(name).read_bytes() for name in names()}
    replace = os.replace

    def fail_on_the_new_step(source, target):
        if Path(source).parent.name == "new" and Path(target).name == "step.onnx":
            raise OSError(28, "No space left on device")
        replace(source, target)

    monkeypatch.setattr(os, "replace", fail_on_the_new_step)
    assert run(WHISPER, "step.onnx", *STREAM, "--no-verify", "--dim", "batch=1")[0] == 2
    assert {name: Path(name).read_bytes() for name in names()} == before


def test_no_other_file_is_taken_for_an_earlier_once_model(run):
    shutil.copy(WHISPER, "step.once.onnx")
    status, _, err = run(WHISPER, "step.onnx", *STREAM, "--no-verify")
    assert status == 2
    assert "would replace step.once.onnx" in err
    assert names() == ["step.once.onnx"]


def test_a_refusal_names_the_node_and_writes_nothing(run):
    status, _, err = run(TESTDATA / "causal/not_weak.ts.onnx", "step.onnx", *STREAM)
    assert status == 2
    assert "blocks.0/Softmax" in err
    assert not names()


@pytest.mark.parametrize("flags", [[], ["out.onnx", "--pack"], ["out.onnx", "--infer-only"], ["--compare", WHISPER]])
def test_flags_that_do_not_go_with_it(run, flags):
    assert run(WHISPER, *flags, *STREAM)[0] == 2


def test_in_a_folder_it_applies_to_the_models_that_have_the_dim(run):
    os.mkdir("in")
    onnx.save(onnx.load(WHISPER), "in/decoder.onnx", save_as_external_data=True, location="decoder.onnx_data")
    shutil.copy(TESTDATA / "corpus/det_head.ts.onnx", "in/encoder.onnx")
    for _ in range(2):
        status, out, _ = run("in", "out", *STREAM, "--no-verify")
        assert status == 0
        assert names("out") == ["decoder.once.onnx", "decoder.onnx", "decoder.onnx_data", "encoder.onnx"]
    assert "--stream seq" in out
    assert symdims.verify("in/decoder.onnx", ("out/decoder.once.onnx", "out/decoder.onnx"))
    assert "none of the models has it" in run("in", "other", "--stream", "time")[2]


def test_the_benchmark_times_a_whole_sequence_both_ways(run):
    status, out, _ = run(WHISPER, *STREAM, "--benchmark", "--no-verify", "--report", "report.json")
    assert status == 0
    assert "on each prefix" in out
    (timing,) = json.loads(Path("report.json").read_text())["benchmark"]["sequences"]
    assert (timing["length"], timing["piece"]) == (64, 1)
    assert min(timing["streamed"], timing["prefixes"], timing["whole"]) > 0

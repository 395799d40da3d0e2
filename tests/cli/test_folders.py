import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import onnx
import pytest

import symdims
from symdims._cli import steps
from symdims._rewriter.context import on
from symdims.fusions._rules import FUSIONS
from tests.support import op_counts, parse, shapes

pytestmark = pytest.mark.usefixtures("folder")
FILES = {"config.json", "encoder.onnx", "onnx/decoder.onnx", "onnx/decoder.onnx_data"}


@pytest.fixture
def folder(run):
    Path("in/onnx").mkdir(parents=True)
    Path("in/config.json").write_text("{}")
    encoder = parse("g (float[batch,frames] x) => (float[?,?] y) { a = Identity(x) y = Neg(a) }")
    text = "g (float[batch,seq,32] h) => (float[?,?,?] logits) { a = Identity(h) logits = MatMul(a, w) }"
    onnx.save(encoder, "in/encoder.onnx")
    decoder = parse(text, w=(32, 32), unused=(32, 32))
    onnx.save(decoder, "in/onnx/decoder.onnx", save_as_external_data=True, location="decoder.onnx_data")


def contents(root):
    return {p.relative_to(root).as_posix(): p.read_bytes() for p in Path(root).rglob("*") if p.is_file()}


def records():
    return json.loads(Path("r.json").read_text())["models"]


def test_every_model_is_optimized_and_the_rest_is_copied(run):
    before = contents("in")
    status, out, err = run("in/", "new/out/")
    assert (status, err) == (0, "")
    assert [line.split() for line in out.splitlines()[:3]] == [
        ["Model", "Nodes", "After", "Fused", "Result"],
        ["encoder.onnx", "2", "1", "0", "verified"],
        ["onnx/decoder.onnx", "2", "1", "0", "verified"],
    ]
    assert "\x1b" not in out
    after = contents("new/out")
    assert (set(after), after["config.json"], len(after["onnx/decoder.onnx_data"])) == (FILES, b"{}", 32 * 32 * 4)
    assert op_counts(onnx.load("new/out/onnx/decoder.onnx")) == {"MatMul": 1}
    assert contents("in") == before
    assert sorted(os.listdir()) == ["in", "new"]


def test_inspection_writes_nothing_and_says_who_has_which_dim(run):
    status, out, _ = run("in")
    assert status == 0
    assert "frames (in encoder.onnx)" in out
    assert "batch\n" in out
    assert os.listdir() == ["in"]


def crash(context):
    raise KeyError("oops")


@pytest.mark.parametrize(
    ("rule", "verdict"), [(lambda context: context.replace(context.node.inputs[0]), "mismatch"), (crash, "failed")]
)
def test_a_model_that_goes_wrong_is_copied_with_its_data(run, monkeypatch, rule, verdict):
    monkeypatch.setitem(FUSIONS, "gelu", [on("MatMul")(rule)])
    status, out, err = run("in", "out", "--report", "r.json", "-q")
    assert (status, out) == (1, "")
    assert err.startswith("symdims: onnx/decoder.onnx is unchanged: ")
    assert {name for name, old in contents("in").items() if contents("out")[name] != old} == {"encoder.onnx"}
    assert [record["status"] for record in records().values()] == ["verified", verdict]


def test_an_unreadable_model_keeps_the_data_that_is_named_after_it(run):
    Path("in/onnx/decoder.onnx").write_text("version https://git-lfs.github.com/spec/v1")
    for arguments in (["in"], ["in", "out", "--no-verify", "--dim", "batch=1"]):
        status, _, err = run(*arguments)
        assert status == 1
        assert "Git LFS" in err
    assert contents("out/onnx") == contents("in/onnx")


def test_options_apply_to_the_models_that_have_their_dims(run):
    dims = ["--dim", "seq=n", "--dim", "n=4", "--dim", "batch=b"]
    status, out, _ = run("in", "out", *dims, "--assume", "frames <= 9 * batch", "--assume", "b <= 8")
    assert status == 0
    assert "--dim n=4 (in encoder.onnx)" in out
    encoder, decoder = onnx.load("out/encoder.onnx"), onnx.load("out/onnx/decoder.onnx")
    assert (shapes(encoder)["x"], shapes(decoder)["h"]) == (["b", "frames"], ["b", 4, 32])
    counts = [model.metadata_props[0].value.count('"user"') for model in (encoder, decoder)]
    assert counts == [2, 1]


def test_a_name_that_another_dim_has_taken_means_that_dim(run):
    swap = ["--dim", "seq=frames", "--dim", "frames=seq"]
    assert run("in", *swap, "--assume", "seq <= 8", "--report", "r.json")[0] == 0
    assert ["--assume 'seq <= 8'" in record["unused_options"] for record in records().values()] == [False, True]


def test_inputs_go_to_the_models_that_take_them(run):
    np.savez("feeds.npz", x=np.ones((5, 6), np.float32))
    assert run("in", "out", "--inputs", "feeds.npz", "--report", "r.json")[0] == 0
    encoder, decoder = records().values()
    assert symdims.Report.from_json(json.dumps(encoder["report"])).verification.sizes == ({"batch": 5, "frames": 6},)
    assert (decoder["status"], decoder["unused_options"]) == ("verified", ["--inputs"])
    with pytest.raises(symdims.SymdimsError):
        symdims.Report.from_json(Path("r.json").read_text())


def test_explain_shows_the_models_that_have_the_name(run):
    status, out, _ = run("in", "--explain", "logits")
    assert status == 0
    assert out.startswith("onnx/decoder.onnx\nlogits")
    assert "encoder" not in out


def test_quiet_still_says_what_is_not_verified(run):
    onnx.save(parse("g (float[n] x) => (float[n] y) { y = local.Mystery(x) }"), "in/encoder.onnx")
    status, out, err = run("in", "out", "-q")
    assert (status, out) == (0, "")
    assert err.startswith("symdims: encoder.onnx: not verified")


@pytest.mark.parametrize(("output", "report"), [("out", "out/r.json"), ("in", "in/r.json")])
def test_a_second_run_gives_the_same_folder(run, output, report):
    for _ in range(2):
        assert run("in", output, "--no-verify", "--report", report)[0] == 0
        assert set(contents(output)) - {"r.json"} == FILES
        assert op_counts(onnx.load(f"{output}/onnx/decoder.onnx")) == {"MatMul": 1}


def test_models_in_a_folder_of_the_input_are_not_overwritten(run):
    assert run("in", "in/out", "--no-verify")[0] == 0
    before = contents("in")
    assert set(contents("in/out")) == FILES
    assert (run("in", "in/out", "--no-verify", "--target", "cpu")[0], contents("in")) == (2, before)


@pytest.mark.parametrize("output", ["out", "earlier", "in"])
@pytest.mark.parametrize(("number", "expected"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_an_interruption_changes_nothing(run, monkeypatch, output, number, expected):
    shutil.copytree("in", "earlier")
    before, rewritten = (contents("."), sorted(Path().rglob("*"))), steps.rewritten

    def interrupting(job, *others):
        if job.options.model.name == "decoder.onnx":
            signal.raise_signal(number)
        return rewritten(job, *others)

    monkeypatch.setattr(steps, "rewritten", interrupting)
    try:
        status = run("in", output, "--no-verify")[0]
    except SystemExit as stop:
        status = stop.code
    assert status == expected
    assert (contents("."), sorted(Path().rglob("*"))) == before


@pytest.mark.skipif(os.name == "nt", reason="no such file names")
def test_a_terminal_gets_progress_and_names_are_never_markup(run, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("FORCE_COLOR", "1")  # for rich before 14
    monkeypatch.setenv("TERM", "xterm")
    os.rename("in/encoder.onnx", "in/[red]:smile:\x1b[2J.onnx")
    status, out, err = run("in", "out", "--no-verify")
    assert status == 0
    assert "[red]:smile:\\x1b[2J.onnx" in out
    assert "1/2 Optimizing [red]:smile:\\x1b[2J.onnx" in err
    assert "\x1b[2J" not in out + err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["empty", "out"], "holds no .onnx file"),
        (["missing/", "out/"], "cannot read missing"),
        (["in", ""], "cannot be empty"),
        (["in", "out.onnx"], "a name for a model"),
        (["in", "feeds.npz"], "not a folder"),
        (["in", "notes"], "it holds mine.txt"),
        (["in", "."], "files of the input"),
        (["in", "out", "--dim", "depth=1"], "'batch', 'frames', 'seq'"),
        (["in", "out", "--dim", "depth=d"], "cannot rename 'depth'"),
        (["in", "out", "--assume", "seq == frames"], "none of the models has all"),
        (["in", "out", "--assume", "seq =="], "cannot read the assumption"),
        (["in", "out", "--skip", "everything"], "the fusions are"),
        (["in", "out", "--inputs", "feeds.npz"], "none of the models takes"),
        (["in", "--explain", "nothing"], "none of the models has"),
        (["in", "--report", "in/config.json"], "would overwrite"),
        (["in", "out", "--report", "out/onnx/decoder.onnx_data"], "would overwrite"),
        (["in", "out", "--report", "out"], "would overwrite"),
    ],
)
def test_a_refusal_is_one_line_and_writes_nothing(run, arguments, cause):
    os.mkdir("empty")
    os.mkdir("notes")
    Path("notes/mine.txt").write_text("mine")
    np.savez("feeds.npz", z=np.ones(1))
    before = sorted(Path().rglob("*"))
    status, out, err = run(*arguments)
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert cause in err
    assert sorted(Path().rglob("*")) == before


@pytest.mark.parametrize("output", ["in", "out"])
def test_a_backup_that_shares_a_data_file_keeps_its_weights(run, output):
    shutil.copy("in/onnx/decoder.onnx", "in/onnx/decoder.onnx.bak")
    before = onnx.load("in/onnx/decoder.onnx.bak")
    assert run("in", output)[0] == 0
    assert onnx.load(f"{output}/onnx/decoder.onnx.bak") == before
    assert op_counts(onnx.load(f"{output}/onnx/decoder.onnx")) == {"MatMul": 1}

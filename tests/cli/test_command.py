import io
import json
import re
import subprocess
import sys

import numpy as np
import onnx
import pytest

import symdims
from symdims._cli import terminal
from symdims._cli.command import main
from symdims._cli.flags import make_parser
from symdims._ort.targets import TARGETS
from symdims._rewriter.context import on
from symdims.fusions._rules import FUSIONS
from tests.support import TESTDATA, load, op_counts, parse, shapes

BERT = TESTDATA / "corpus/bert.ts.onnx"
SMALL = TESTDATA / "cases/core_skipln_batch_from_minus_one.onnxtxt"


def test_optimizes_verifies_and_writes(run):
    status, out, err = run(BERT, "out.onnx")
    assert (status, err) == (0, "")
    assert "verified" in out
    assert "not verified" not in out
    assert "--target cpu" in out
    assert "seq <= 64" in out
    assert op_counts(onnx.load("out.onnx"))["SkipLayerNormalization"] >= 4


def test_inspection_is_one_plain_screen_and_writes_nothing(run, tmp_path):
    status, out, _ = run(TESTDATA / "corpus/llama.ts.onnx")
    assert status == 0
    assert "past + seq" in out
    assert "\x1b" not in out
    assert len(out.splitlines()) <= 40
    assert max(map(len, out.splitlines())) <= 80
    assert not list(tmp_path.iterdir())


def test_a_near_miss_names_its_dims_and_the_assumption_that_unlocks_it(run):
    _, out, _ = run(TESTDATA / "cases/skipln_unnamed_dims_hide_broadcast.onnxtxt")
    assert "is not proved equal to" in out
    assert "--assume 'skip_dim_1 == x_dim_1'" in out
    assert "is a broadcast with b" in out


def test_the_sums_of_the_cpu_target_are_not_listed_as_fusions(run):
    _, out, _ = run(BERT, "--target", "cpu")
    assert "Gelu x2" in out
    assert "Sum" not in out


def test_a_size_without_a_formula_is_explained_wherever_it_is_shown(run):
    text = """g (float[n] x, int64 count) => (float[?,4] y, int64[2] hidden) {
        zero = Constant<value = int64 {0}>()
        one = Constant<value = int64 {1}>()
        positions = Range(zero, count, one)
        positions_float = Cast<to=1>(positions)
        rows = Einsum<equation="i,j->ij">(positions_float, row)
        y = MatMul(rows, w)
        found = NonZero(x)
        hidden = Shape(found)
    }"""
    onnx.save(parse(text, row=(4,), w=(4, 4)), "in.onnx")
    for args in ["in.onnx"], ["in.onnx", "out.onnx", "--no-verify"]:
        out = run(*args)[1]
        assert "decided at run time by Range positions" in out
        assert "nonzero_0" not in out


def test_the_report_cannot_replace_the_weights(run, tmp_path):
    model = parse("g (float[n,32] x) => (float[n,32] y) { y = MatMul(x, w) }", w=(32, 32))
    onnx.save(model, "in.onnx", save_as_external_data=True, location="weights")
    assert run("in.onnx", "--report", "weights")[0] == 2
    assert (tmp_path / "weights").stat().st_size == 32 * 32 * 4


def test_a_mismatch_writes_nothing_and_exits_with_1(run, tmp_path, monkeypatch):
    spoil = on("MatMul")(lambda context: context.replace(context.node.inputs[0]))
    monkeypatch.setitem(FUSIONS, "gelu", [spoil])
    status, _, err = run(SMALL, "out.onnx")
    assert status == 1
    assert "mismatch" in err
    assert "batch" in err
    assert not list(tmp_path.iterdir())


def test_a_custom_op_is_written_unverified_and_says_so_even_when_quiet(run, tmp_path):
    onnx.save(parse("g (float[n] x) => (float[n] y) { y = local.Mystery(x) }"), "in.onnx")
    status, out, err = run("in.onnx", "out.onnx", "-q")
    assert (status, out) == (0, "")
    assert "not verified" in err
    assert (tmp_path / "out.onnx").exists()


def test_own_inputs(run):
    np.savez("feeds.npz", x=np.ones((5, 6, 4), np.float32))
    assert run(SMALL, "out.onnx", "--inputs", "feeds.npz", "--report", "r.json")[0] == 0
    with open("r.json") as file:
        assert json.load(file)["verification"]["sizes"] == [{"batch": 5, "seq": 6}]


def test_infer_only_with_plain_names_and_a_pin(run):
    assert run(SMALL, "out.onnx", "--infer-only", "--plain-names", "--dim", "batch=2")[0] == 0
    result = onnx.load("out.onnx")
    assert op_counts(result) == op_counts(load("cases/core_skipln_batch_from_minus_one"))
    assert (shapes(result)["x"], shapes(result)["rows"]) == ([2, "seq", 4], ["dim_0", 4])


def test_skip_target_and_assume_reach_the_optimizer(run):
    assert (
        run(BERT, "out.onnx", "--no-verify", "--skip", "attention", "--target", "cpu", "--assume", "seq >= 2")[0] == 0
    )
    result = onnx.load("out.onnx")
    assert (op_counts(result)["Softmax"], op_counts(result)["SkipLayerNormalization"]) == (2, 0)
    assert "seq >= 2" in result.metadata_props[0].value


def test_report_and_explain(run, tmp_path):
    status, out, _ = run(SMALL, "--explain", "rows", "--report", "report.json")
    assert status == 0
    assert "batch*seq: Reshape rows, from batch, seq" in out
    written = symdims.Report.from_json((tmp_path / "report.json").read_text())
    assert written == symdims.analyze(load("cases/core_skipln_batch_from_minus_one")).report


def test_names_are_never_markup_or_terminal_codes(run):
    model = parse("g (float[n] x) => (float[?] y) { y = Relu(x) }")
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "[/bold]:smile:\x1b[2J\n"
    onnx.save(model, "in.onnx")
    for arguments in ([], ["--explain", "y"]):
        _, out, _ = run("in.onnx", *arguments)
        assert "[/bold]:smile:\\x1b[2J\\n" in out


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing.onnx", "out.onnx"], "missing.onnx"),
        ([BERT, "out.onnx", "--dim", "batch"], "NAME=SIZE"),
        ([BERT, "out.onnx", "--dim", "batch=1", "--dim", "batch=2"], "two sizes"),
        ([BERT, "out.onnx", "--assume", "seq > 100"], "contradicts the model"),
        ([BERT, "out.onnx", "--skip", "everything"], "the fusions are"),
        ([BERT, "out.onnx", "--inputs", "missing.npz"], "missing.npz"),
        ([BERT, "out.onnx", "--report", "out.onnx"], "would overwrite"),
        ([BERT, "out.onnx", "--explain", "seq"], "leave out OUTPUT"),
        ([BERT, "--explain", "nothing"], "no value, dim or node"),
        ([BERT, "--infer-only"], "needs an OUTPUT"),
        ([BERT, "out.onnx", "--infer-only", "--target", "cpu"], "changes no node"),
        ([BERT, "folder/"], "not the folder"),
        ([BERT, "out.onnx", "--report", "out.onnx.data"], "would overwrite"),
        ([BERT, "out.onnx", "--report", "out.onnx.1.data"], "would overwrite"),
        ([BERT, "--frobnicate"], "unrecognized"),
    ],
)
def test_a_refusal_is_one_line_with_status_2(run, tmp_path, arguments, cause):
    status, out, err = run(*arguments)
    assert (status, out) == (2, "")
    assert cause in err
    assert len(err.splitlines()) == 1
    assert not list(tmp_path.iterdir())


def test_a_reader_that_stops_early_does_not_change_the_status():
    command = [sys.executable, "-m", "symdims", SMALL]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=TESTDATA.parent) as process:
        process.stdout.close()
    assert process.returncode == 0


@pytest.mark.parametrize(("flag", "expected"), [("--help", "examples:"), ("--version", symdims.__version__)])
def test_help_and_version_import_nothing_of_onnx(flag, expected):
    command = [sys.executable, "-X", "importtime", "-m", "symdims", flag]
    done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=TESTDATA.parent)
    assert expected in done.stdout
    assert "symdims._cli" in done.stderr
    assert not re.search(r"\| +(onnx|numpy|rich)", done.stderr)


def test_the_flag_takes_every_target():
    assert f"--target {{{','.join(TARGETS)}}}" in make_parser().format_help()


def test_long_work_shows_its_counts_and_time(monkeypatch, tmp_path):
    screen = io.StringIO()
    screen.isatty = lambda: True
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(terminal, "_LONG_SECONDS", 0)
    assert main([str(TESTDATA / "corpus/bert.ts.onnx"), str(tmp_path / "out.onnx")]) == 0
    assert re.search(r"Optimizing: [1-9]\d* rewrites, \d+ s", screen.getvalue())
    assert re.search(r"Verifying: [1-9]\d* runs, \d+ s", screen.getvalue())


def test_suggested_flags_can_be_pasted_from_a_narrow_screen(run, monkeypatch):
    monkeypatch.setenv("COLUMNS", "30")
    assert "--keep 'logits[:, -1:]' --keep '*'" in run(TESTDATA / "corpus/llama.ts.onnx")[1]

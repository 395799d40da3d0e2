"""Trouble with the machine gives one line, and never the status of a mismatch."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import onnx
import pytest

from symdims import _files
from symdims._cli import steps
from symdims._errors import SymdimsError
from tests.support import TESTDATA, parse

posix_only = pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals and descriptors")


@pytest.fixture(autouse=True)
def model(run):
    onnx.save(parse("g (float[n] x) => (float[n] y) { a = Identity(x) y = Neg(a) }"), "m.onnx")


def program(*words, first_on_path=(), **options):
    path = os.pathsep.join(map(str, [*first_on_path, TESTDATA.parent]))
    command = [sys.executable, "-m", "symdims", *words]
    return subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, stderr=subprocess.PIPE, text=True, **options)


def raising(error):
    def fail(*args, **kwargs):
        raise error

    return fail


@pytest.mark.parametrize(
    ("error", "expected", "said"),
    [(MemoryError(), 2, "out of memory"), (OSError(28, "No space"), 2, "No space"), (KeyError("oops"), 3, "a bug")],
)
def test_an_error_is_no_mismatch(run, monkeypatch, error, expected, said):
    monkeypatch.setattr(steps, "OptimizePass", raising(error))
    status, _, err = run("m.onnx", "o.onnx")
    assert (status, "Traceback" in err) == (expected, expected == 3)
    assert said in err.splitlines()[-1]


def test_the_status_tells_whether_the_model_was_written_before_the_report_failed(run, monkeypatch):
    monkeypatch.setattr(_files, "save_text", raising(SymdimsError("cannot write r.json")))
    assert run("m.onnx", "--report", "r.json")[0] == 2
    status, _, err = run("m.onnx", "o.onnx", "--no-verify", "--report", "r.json")
    assert (status, err) == (3, "symdims: o.onnx was written, but cannot write r.json\n")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a full device")
def test_a_full_stdout_does_not_cost_the_result():
    with open("/dev/full", "w") as full:
        done = program("m.onnx", "o.onnx", "--no-verify", stdout=full)
    assert (done.returncode, len(done.stderr.splitlines()), Path("o.onnx").exists()) == (3, 1, True)


@posix_only
def test_closed_streams_are_no_error():
    done = program("m.onnx", "o.onnx", preexec_fn=lambda: os.closerange(0, 2))
    assert (done.returncode, done.stderr, Path("o.onnx").exists()) == (0, "", True)


@posix_only
@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("import signal; signal.raise_signal(signal.SIGINT)", (-signal.SIGINT, "")),
        ("raise MemoryError", (2, "symdims: cannot start: out of memory\n")),
    ],
)
def test_trouble_while_importing(tmp_path, statement, expected):
    Path("site").mkdir()
    Path("site/onnx.py").write_text(statement)
    done = program("m.onnx", first_on_path=[tmp_path / "site"])
    assert (done.returncode, done.stderr) == expected


@posix_only
@pytest.mark.parametrize(("handler", "expected"), [(signal.SIG_DFL, 129), (signal.SIG_IGN, 0)], ids=["closed", "nohup"])
def test_a_closed_terminal_leaves_no_temporary_file(run, monkeypatch, tmp_path, handler, expected):
    rewritten = steps.rewritten

    def hanging_up(*args):
        with tempfile.TemporaryDirectory(prefix="symdims-", dir=tmp_path):
            signal.raise_signal(signal.SIGHUP)
        return rewritten(*args)

    monkeypatch.setattr(steps, "rewritten", hanging_up)
    previous = signal.signal(signal.SIGHUP, handler)
    try:
        status = run("m.onnx", "o.onnx", "--no-verify")[0]
    except SystemExit as stop:
        status = stop.code
    finally:
        assert signal.signal(signal.SIGHUP, previous) == handler
    assert status == expected
    assert not list(tmp_path.glob("symdims-*"))

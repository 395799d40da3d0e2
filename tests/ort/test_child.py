"""The child process, with a stand-in for ONNX Runtime that does what a test needs."""

import os
import select
import signal
import subprocess
import sys
from types import SimpleNamespace

import onnxruntime
import pytest

from symdims._ort.child import process
from symdims._ort.child.process import Child, Ended
from symdims._ort.child.version import runtime_version
from tests.support import TESTDATA

STAND_IN = """
import os, threading, types
GraphOptimizationLevel = types.SimpleNamespace(ORT_DISABLE_ALL=0)
ExecutionOrder = types.SimpleNamespace(PRIORITY_BASED=0)
class SessionOptions:
    def add_session_config_entry(self, *args): pass
class InferenceSession:
    def __init__(self, *args, **kwargs): pass
    def run(self, outputs, expression): return eval(expression)
"""


def evaluate(child, expression, seconds=60):
    return child.ask(("evaluate", b"", expression), seconds)


@pytest.fixture
def child(tmp_path, monkeypatch):
    (tmp_path / "onnxruntime.py").write_text(STAND_IN)
    monkeypatch.syspath_prepend(tmp_path)
    child = Child(tmp_path)
    yield child
    child.stop()


@pytest.mark.parametrize(("setting", "seen"), [(None, "1"), ("0", "0")])
def test_telemetry_is_off_unless_the_user_has_chosen(child, monkeypatch, setting, seen):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    if setting is not None:
        monkeypatch.setenv("ORT_DISABLE_TELEMETRY", setting)
    assert evaluate(child, "os.environ['ORT_DISABLE_TELEMETRY']") == seen
    assert os.environ.get("ORT_DISABLE_TELEMETRY") == setting


def test_the_library_leaves_the_callers_process_alone():
    script = """if True:
        import os, sys, onnx, symdims
        model, environment = onnx.load("testdata/corpus/llama.ts.onnx"), dict(os.environ)
        symdims.analyze(model).report
        assert symdims.verify(model, symdims.optimize(model))
        assert "onnxruntime" not in sys.modules and os.environ == environment
    """
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    subprocess.run([sys.executable, "-c", script], cwd=TESTDATA.parent, env=environment, check=True)


def test_the_version_is_that_of_the_module():
    assert ".".join(map(str, runtime_version())) == onnxruntime.__version__.rpartition(".")[0]


@pytest.mark.parametrize("arguments", ["'loaded', flush=True", "'loaded', end='', flush=True", "'x' * 99999"])
def test_python_may_print_as_it_starts(child, tmp_path, monkeypatch, arguments):
    (tmp_path / "sitecustomize.py").write_text(f"print({arguments})")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert evaluate(child, "print('more', flush=True) or 5") == 5


@pytest.mark.skipif(os.name == "nt", reason="a working folder cannot be removed")
def test_the_working_folder_may_be_gone(child, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", ["", *sys.path])
    (tmp_path / "gone").mkdir()
    monkeypatch.chdir(tmp_path / "gone")
    (tmp_path / "gone").rmdir()
    assert evaluate(child, "5") == 5


def test_a_hang_is_told_from_a_crash_and_the_next_request_works(child):
    for expression, seconds, timed_out in ("threading.Event().wait()", 0.3, True), ("os._exit(7)", 60, False):
        with pytest.raises(Ended) as end:
            evaluate(child, expression, seconds)
        assert end.value.timed_out == timed_out
    assert (end.value.code, evaluate(child, "5")) == (7, 5)


def test_a_suspension_is_no_hang(child, monkeypatch):
    """The clock jumps by an hour between the first two readings, as after Ctrl-Z and fg."""
    readings = iter([0.0])
    monkeypatch.setattr(process, "time", SimpleNamespace(monotonic=lambda: next(readings, 3600.0)))
    assert evaluate(child, "threading.Event().wait(0.7) or 5") == 5
    assert child.busy_seconds <= 1


@pytest.mark.skipif(os.name == "nt", reason="needs a named pipe")
def test_a_busy_child_ends_with_its_killed_parent(child, tmp_path):
    os.mkfifo(tmp_path / "alive")
    busy = "(pipe := open('alive', 'w'), print(os.getpid(), file=pipe, flush=True), threading.Event().wait())"
    script = f"from symdims._ort.child.process import Child; Child('.').ask(('evaluate', b'', {busy!r}), 600)"
    environment = os.environ | {"PYTHONPATH": str(TESTDATA.parent)}
    parent = subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, env=environment)
    with open(tmp_path / "alive") as pipe:
        pid = int(pipe.readline())
        parent.kill()
        parent.wait()
        has_ended = select.select([pipe], [], [], 30)[0]  # The pipe closes when the child ends.
        if not has_ended:
            os.kill(pid, signal.SIGKILL)
    assert has_ended

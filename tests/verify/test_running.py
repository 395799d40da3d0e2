"""Files, the child process, and what is left behind."""

import errno
import platform
import tempfile
import threading

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import symdims
from symdims import SymdimsError, _files
from symdims._verify import runtime, verify
from symdims._verify.comparison.judging import Noise
from symdims._verify.copies import Copies
from tests.support import parse

DENSE = "g (float[n,32] x) => (float[n,32] y) { y = MatMul(x, w) }"


def test_models_come_in_any_form_and_stay_unchanged(tmp_path, monkeypatch, capfd):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    proto = parse(DENSE, w=(32, 32))
    before = proto.SerializeToString()
    onnx.save(parse(DENSE, w=(32, 32)), tmp_path / "a.onnx", save_as_external_data=True, location="a.data")
    onnx.save(proto, tmp_path / "b.textproto")
    model = _files.load(tmp_path / "a.onnx")
    serialized = ir.to_proto(model)
    assert verify(tmp_path / "a.onnx", proto)
    assert verify(str(tmp_path / "b.textproto"), model)
    assert proto.SerializeToString() == before and ir.to_proto(model) == serialized
    assert not list(scratch.iterdir())
    assert capfd.readouterr() == ("", "")


def test_what_is_no_model_is_refused(tmp_path):
    with pytest.raises(SymdimsError, match="not bytes"):
        verify(b"", parse(DENSE, w=(32, 32)))
    with pytest.raises(SymdimsError, match=r"missing\.onnx"):
        verify(parse(DENSE, w=(32, 32)), tmp_path / "missing.onnx")


PLAIN = "g (float[n] x) => (float[n] y) { y = Identity(x) }"
ENDLESS = """g (float[n] x) => (float[n] y) <int64 turns = {4611686018427387904}> {
    y = Loop(turns, "", x) <body = b (int64 i, bool c, float[n] v) => (bool d, float[n] w) {
        d = Identity(c) w = Neg(v) }> }"""


@pytest.mark.skipif(platform.system() == "Windows", reason="needs a POSIX signal")
def test_a_crash_is_reported_and_the_next_run_works(tmp_path):
    onnx.save(parse(ENDLESS.replace("(float[n] x)", "(float[n] x, int64 turns)")), tmp_path / "model.onnx")
    feed = {"x": np.ones(3, np.float32)}
    with runtime.Runtime(tmp_path) as running:
        running.open(tmp_path / "model.onnx")
        threading.Timer(0.5, running._child._process.terminate).start()
        with pytest.raises(runtime.Failed, match=r"crashed \(signal 15\)"):
            running.run(feed)
        np.testing.assert_equal(running.run(feed | {"turns": np.array(1)}), [-feed["x"]])


def test_a_run_that_hangs_is_stopped(monkeypatch):
    monkeypatch.setattr(runtime, "RUN_SECONDS", 1.0)
    assert str(verify(parse(ENDLESS), parse(PLAIN))).startswith("not verified: the original does not finish")
    result = verify(parse(PLAIN), parse(ENDLESS))
    assert result.status == "mismatch" and "stopped after" in result.message


def test_the_whole_check_has_a_time_limit_unless_the_inputs_are_given(monkeypatch):
    monkeypatch.setattr(runtime, "TOTAL_SECONDS", 2.0)
    assert str(verify(parse(ENDLESS), parse(PLAIN))).startswith("not verified: the check was stopped after 2 s")
    monkeypatch.setattr(runtime, "TOTAL_SECONDS", 0.0)
    assert verify(parse(PLAIN), parse(PLAIN), {"x": np.ones(3, np.float32)})


def test_a_difference_stays_a_mismatch_when_time_runs_out(monkeypatch):
    measure = Noise.measure_more

    def late(self, number):
        self._pair.runtime._total_seconds = 0.0
        return measure(self, number)

    monkeypatch.setattr(Noise, "measure_more", late)
    assert verify(parse(PLAIN), parse(PLAIN.replace("Identity", "Neg"))).status == "mismatch"


def test_a_folder_that_cannot_be_removed_hides_no_mismatch(tmp_path, monkeypatch):
    def busy(path, **options):
        raise OSError(errno.EBUSY, "Device or resource busy")

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr("os.rmdir", busy)
    assert verify(parse(PLAIN), parse(PLAIN.replace("Identity", "Neg"))).status == "mismatch"


def test_external_data_is_read_where_it_is(tmp_path):
    model = parse("g (float[n,512] x) => (float[n,512] y) { y = MatMul(x, w) }", w=(512, 512))
    (tmp_path / "models").mkdir()
    onnx.save(model, path := tmp_path / "models/m.onnx", save_as_external_data=True, location="weights")
    copies = Copies(_files.load(path), tmp_path)
    assert [file.name for file in copies.whole.parent.iterdir()] == ["model.onnx"]
    assert symdims.verify(path, symdims.optimize(_files.load(path)))

"""The largest size that fits, against the memory that ONNX Runtime really takes."""

import json
import sys
from types import SimpleNamespace

import onnx
import psutil
import pytest

import symdims
from symdims._cli.command import main
from tests.benchmark.measure import about, share_of_budget
from tests.support import parse

MB = 1 << 20
SCORES = """g (float[b,s,8] x) => (float[b,s,8] y) {
    k = Transpose<perm=[0,2,1]>(x)  scores = MatMul(x, k)  p = Softmax(scores)  y = MatMul(p, x) }"""
FUSED = """g (float[b,s,8] x) => (float[b,s,8] y) {
    y = com.microsoft.MultiHeadAttention<num_heads=2, unidirectional=1>(x, x, x) }"""
CONVS = """g (float[b,3,s,s] x) => (float[b,3,s,s] y) {
    c = Conv<pads=[1,1,1,1]>(x, w)  r = Relu(c)  y = Conv(r, v) }"""
CACHE = """g (float[seq,64] x, float[past,64] p, float[total] m) => (float[t,64] y) { y = Concat<axis=0>(p, x) }"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("text", [SCORES, FUSED, CONVS], ids=["scores", "fused", "convs"])
def test_the_real_peak_is_within_the_budget_and_near_it(text, tmp_path):
    model = parse(text, **{"w": (32, 3, 3, 3), "v": (3, 32, 1, 1)} if text is CONVS else {})
    share = share_of_budget(model, "b", {"s": 256}, 250 * MB, tmp_path)
    assert 0.7 <= share <= 1


def test_constraints_and_errors():
    analysis = symdims.analyze(parse(SCORES), assume=["s % 32 == 0", "s <= 2000"])
    assert analysis.largest("s", {"b": 1}, memory=1 << 40) == 1984
    assert (length := analysis.largest("s", {"b": 64}, memory=200 * MB)) % 32 == 0 and 32 < length < 640
    for name, sizes, memory, message in [
        ("b", {"s": 32}, MB, "nothing fits in 1.05 MB: b=1 needs"),
        ("b", {}, 1 << 30, "without the size of s"),
        ("b", {"s": 33}, 1 << 30, "these sizes break"),
        ("b", {"s": 32, "b": 2}, 1 << 30, "cannot vary"),
        ("q", {}, 1 << 30, "not an input dim"),
        ("b", {"s": 32}, "4GB", "number of bytes"),
    ]:
        with pytest.raises(symdims.SymdimsError, match=message):
            analysis.largest(name, sizes, memory=memory)


def test_tied_dims_follow():
    analysis = symdims.analyze(parse(CACHE), assume=["total == past + seq"])
    past = analysis.largest("past", {"seq": 7}, memory=100 * MB)
    assert 10 * MB < 2 * 256 * past < 100 * MB
    assert analysis.largest("total", {"seq": 7}, memory=100 * MB) == about(past + 7)
    assert [analysis.largest(name, {"total": 90}, memory=100 * MB) for name in ("past", "seq")] == [90, 90]
    loose = symdims.analyze(parse(CACHE), assume=["total >= past + seq"])
    assert loose.largest("past", {"seq": 7}, memory=100 * MB) == about(past)


def test_a_size_without_a_bound_is_refused():
    model = parse("g (float[b] x, int64[1] n) => (float[k] y) { y = Tile(x, n) }")
    with pytest.raises(symdims.SymdimsError, match="no bound for the size of 'y'"):
        symdims.analyze(model).largest("b", memory=1 << 30)


def test_a_fed_shape_keeps_the_count_of_elements():
    text = "g (float[b,64] x, int64[3] k) => (y) {{ t = {}  y = MatMul(t, w) }}"
    fed, fixed = (parse(text.format(t), w=(64, 256), a=[0]) for t in ("Reshape(x, k)", "Unsqueeze(x, a)"))
    measured = symdims.analyze(fixed).largest("b", memory=99 * MB)
    with pytest.warns(UserWarning, match="extrapolated"):  # No shape that is made up fits the elements.
        assert measured / 10 < symdims.analyze(fed).largest("b", memory=99 * MB) <= measured


def test_a_model_that_the_runtime_refuses_is_no_fault_of_the_disk():
    model = parse("g (float[b] x) => (float[b] y) { y = local.Foo(x) }")
    with pytest.raises(symdims.SymdimsError, match=r"^cannot tell what fits: ONNX Runtime does not load.*Foo"):
        symdims.analyze(model).largest("b", memory=1 << 30)


def test_a_budget_beyond_the_machine_is_extrapolated(tmp_path, capsys, monkeypatch):
    onnx.save(parse(SCORES), path := tmp_path / "m.onnx")
    measured = symdims.analyze(parse(SCORES)).largest("b", {"s": 256}, memory=600 * MB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=400 * MB))
    assert main([str(path), "--dim", "s=256", "--fit", "600MiB", "--report", str(tmp_path / "r.json")]) == 0
    fit = json.loads((tmp_path / "r.json").read_text())["fit"]
    assert not fit["measured"] and "extrapolated" in capsys.readouterr().out
    assert 0.6 * measured < fit["size"] <= measured


@pytest.mark.filterwarnings("error")
def test_a_batch_of_large_items_is_measured_too(tmp_path):
    model = parse("g (float[b,5000000] x) => (float[b,5000000] y) { y = Relu(x) }")
    assert 0.6 <= share_of_budget(model, "b", {}, 250 * MB, tmp_path) <= 1


def test_scores_that_the_formula_lacks_are_measured(tmp_path):
    assert 0.6 <= share_of_budget(parse(FUSED), "s", {"b": 1}, 150 * MB, tmp_path) <= 1


def test_room_is_left_for_a_size_that_depends_on_data(tmp_path):
    """Only some made-up values are between 0 and 1, and all of the real ones are."""
    model = parse("""g (float[n] x) => (int64[4,?] y) <float zero = {0}, int64[3] a = {0, 1, 2}> {
        f = Floor(x)  c = Equal(f, zero)  u = Unsqueeze(c, a)  y = NonZero(u) }""")
    assert share_of_budget(model, "n", {}, 150 * MB, tmp_path) <= 1


def test_the_command_line(tmp_path, capsys):
    onnx.save(parse(SCORES), path := tmp_path / "m.onnx")
    assert main([str(path), "--dim", "s=256", "--fit", "0.5 GiB", "--report", str(tmp_path / "r.json")]) == 0
    fit, screen = json.loads((tmp_path / "r.json").read_text())["fit"], capsys.readouterr().out
    assert f"b={fit['size']}, with s=256" in screen and "CPU provider" in screen
    assert fit["measured"] and 0.8 * fit["memory"] < fit["needed"] <= fit["memory"] == 512 * MB
    assert main([str(path), "--fit", "1g"]) == 2
    assert "all but one of b, s" in capsys.readouterr().err
    assert main([str(path), str(tmp_path / "o.onnx"), "--fit", "1g"]) == 2
    assert main([str(path), str(tmp_path / "o.onnx"), "--no-verify"]) == 0
    screen = capsys.readouterr().out
    assert "16 * b*s^2 multiply-adds" in screen and f"{path.stat().st_size} B, now" in screen

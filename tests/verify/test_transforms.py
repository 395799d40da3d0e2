"""A transformed model is held against what its records say of the original, or against given outputs."""

import json

import numpy as np
import onnx
import pytest

import symdims
from symdims import SymdimsError, verify
from symdims._cli.command import main
from symdims._rewriter.plan import new
from symdims._transforms import keep
from symdims._transforms.pack import apply as pack
from tests.support import feed, parse, session
from tests.verify.support import assert_mismatch, said

ENCODER = """f = Cast<to=1>(m) g = Sub(one, f) n = Mul(g, low) bias = Unsqueeze(n, a1)
    q = MatMul(x, w) k = MatMul(x, v) t = Transpose<perm=[0,2,1]>(k) d = MatMul(q, t) e = Add(d, bias)
    p = Softmax(e) o = MatMul(p, k) u = MatMul(o, v) h = Add(u, x)"""
BATCH = {"x": [0], "m": [0]}


def encoder(batch="b"):
    weights = {"w": (8, 8), "v": (8, 8), "a1": [1], "low": np.float32(-1e4), "one": np.float32(1)}
    return parse(f"g (float[{batch},s,8] x, int64[{batch},s] m) => (float[{batch},s,8] h) {{ {ENCODER} }}", **weights)


def positioned(length):
    """Adds a table of positions, as an export at this length does."""
    table = np.random.default_rng(0).normal(size=(7, 4)).astype(np.float32)[:length]
    text = f"g (float[1,{length},4] x) => (float[1,{length},4] y) {{ a = Add(x, table) y = Softmax<axis=1>(a) }}"
    return parse(text, table=table)


def records(model):
    return json.loads(model.metadata_props[-1].value)["changes"]


def test_a_fault_in_keep_is_caught(monkeypatch):
    part = keep._part
    monkeypatch.setattr(keep, "_part", lambda index, rank, x: part((slice(None), slice(0, 1)), rank, x))
    assert_mismatch(verify(encoder(), symdims.optimize(encoder(), keep="h[:, -1:]")), "output 'h' differs")


def test_a_fault_in_reading_the_request_is_caught(monkeypatch):
    number = keep._number
    monkeypatch.setattr(keep, "_number", lambda text: number(text.replace("-", "")))
    assert_mismatch(verify(encoder(), symdims.optimize(encoder(), keep="h[..., -2]")), "output 'h' differs")


def test_a_fault_in_pack_is_caught(monkeypatch):
    monkeypatch.setattr(pack, "_filled", lambda *arguments: new("Identity", arguments[-1]))
    assert_mismatch(verify(encoder(), symdims.optimize(encoder(), pack=True)), "output 'h' differs")


def test_a_fault_in_freeing_the_batch_is_caught(monkeypatch):
    """The rows come out in reverse, which is right at the exported batch."""
    free = symdims._pipeline.free

    def faulty(model, request, **options):
        free(model, request, **options)
        keep.keep(model, ["h[::-1]"])
        stored = json.loads(model.metadata_props["symdims"])
        model.metadata_props["symdims"] = json.dumps(stored | {"changes": stored["changes"][:-1]})

    monkeypatch.setattr("symdims._pipeline.free", faulty)
    assert_mismatch(verify(encoder(1), symdims.optimize(encoder(1), dynamic_axes=BATCH)), "batch=3", "'h' differs")


@pytest.mark.parametrize("keeps", [None, ["h[:, 0]", "q"]])
@pytest.mark.parametrize("exported", [1, 2])
def test_transforms_compose(exported, keeps):
    model = encoder(exported)
    result = symdims.optimize(model, dynamic_axes=BATCH, pack=True, **({"keep": keeps} if keeps else {}))
    assert [key for record in records(result) for key in record] == ["keep"] * bool(keeps) + ["dynamic", "pack"]
    verdict = verify(model, result)
    assert verdict and {1, 2, 3} == {sizes["batch"] for sizes in verdict.sizes}, verdict


def test_transforms_of_several_runs_compose_in_their_order():
    model = encoder(1)
    freed = symdims.optimize(model, dynamic_axes=BATCH)
    result = symdims.optimize(symdims.optimize(freed, pack=True), keep="h[-1]")
    assert verify(model, result)
    assert verify(freed, result)


def test_a_released_record_lacks_the_batch_axes_of_the_outputs():
    result = symdims.optimize(encoder(1), dynamic_axes=BATCH)
    batch = {"name": "batch", "size": 1, "axes": BATCH, "blocks": {}}
    changes = [{"dynamic": {"batches": [batch], "lengths": []}}]
    result.metadata_props[-1].value = json.dumps({"format": 3, "assumptions": [], "formulas": {}, "changes": changes})
    assert {"batch": 3} in [{"batch": sizes["batch"]} for sizes in verify(encoder(1), result).sizes]


@pytest.mark.parametrize("change", [{"keep": 3}, {"dynamic": {}}, {"pack": []}, {"unknown": 1}, {}, 7])
def test_a_damaged_record_is_refused(change):
    model = encoder()
    data = {"format": 3, "assumptions": [], "formulas": {}, "changes": [change]}
    model.metadata_props.add(key="symdims", value=json.dumps(data))
    with pytest.raises(SymdimsError, match="damaged"):
        verify(encoder(), model)


@pytest.fixture
def freed():
    return symdims.optimize(positioned(7), dynamic_axes={"x": {1: "seq"}})


def with_output(length):
    inputs = feed(positioned(length))
    return inputs | {"=y": session(positioned(length)).run(None, inputs)[0]}


def test_a_freed_length_is_not_verified_and_lists_its_guesses(freed):
    (guess,) = records(freed)[0]["dynamic"]["guesses"]
    for feeds in (None, feed(positioned(4)), with_output(7)):
        verdict = verify(positioned(7), freed, feeds)
        assert verdict.status == "not verified" and "only takes seq=7" in verdict.message and guess in verdict.message
    assert "runs and its declared dims are true" in said(verify(positioned(7), freed))


def test_given_outputs_verify_a_freed_length(freed):
    right = with_output(4)
    assert verify(positioned(7), freed, right).sizes == ({"seq": 4},)
    assert verify(positioned(7), freed, right | {"=y": right["=y"].astype(np.float64)})
    wrong = right | {"=y": right["=y"] * np.float32(1.001)}
    assert_mismatch(verify(positioned(7), freed, [right, wrong]), "seq=4 with the given outputs, output 'y' differs")
    with pytest.raises(SymdimsError, match="'z' is not an output; the outputs are 'y'"):
        verify(positioned(7), freed, right | {"=z": right["=y"]})


def test_the_command_reads_expected_outputs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(positioned(7), "in.onnx")
    feeds = with_output(3), with_output(5)
    arrays = {f"{k}:x": each["x"] for k, each in enumerate(feeds)}
    np.savez("feeds.npz", **arrays, **{f"{k}=y": each["=y"] for k, each in enumerate(feeds)})
    assert main(["in.onnx", "out.onnx", "--dynamic", "x:1=seq", "--inputs", "feeds.npz", "--report", "r.json"]) == 0
    assert " verified: outputs match up to seq=5;" in capsys.readouterr().out
    report = symdims.Report.from_json((tmp_path / "r.json").read_text())
    assert report.verification.details[0] == "2 of 2 runs agree"

"""--dynamic, and how its result is verified."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import symdims
from tests.support import parse, shapes

NODES = "a = Add(x, table) f = Reshape(a, s) g = Gemm(f, w) r = Reshape(g, t) y = Softmax(r)"


def fixed(batch=1, name="x"):
    targets = {"s": np.array([-1, 4]), "t": np.array([batch, 7, 4])}
    model = parse(f"g (float[{batch},7,4] x) => (y) {{ {NODES} }}", table=(7, 4), w=(4, 4), **targets)
    model.graph.input[0].name = model.graph.node[0].input[0] = name
    return symdims.infer(model)


def said(text):
    return " ".join(text.split())


def test_the_batch_and_a_length_of_an_input_with_a_colon(run):
    onnx.save(fixed(name="x:0"), "in.onnx")
    status, out, _ = run("in.onnx", "out.onnx", "--dynamic", "batch", "--dynamic", "x:0:1=seq")
    assert status == 0 and shapes(onnx.load("out.onnx"))["y"] == ["batch", "seq", 4]
    for text in ("seq <= 7", "not verified: the original only takes seq=7"):
        assert text in said(out)


@pytest.mark.parametrize(("dim", "size"), [("batch=8", 8), ("batch=n", "n")])
def test_a_freed_dim_can_be_pinned_or_renamed(run, dim, size):
    onnx.save(fixed(2), "in.onnx")
    status, out, _ = run("in.onnx", "out.onnx", "--dynamic", "batch", "--dim", dim)
    assert status == 0 and "verified: outputs match" in said(out) and "not verified" not in out
    assert shapes(onnx.load("out.onnx"))["y"] == [size, 7, 4]


def test_inspection_tells_what_could_be_freed(run):
    onnx.save(fixed(), "in.onnx")
    _, out, _ = run("in.onnx", "--report", "report.json")
    assert said(out).endswith("could be freed --dynamic batch --dynamic x:1=length, if length <= 7")
    data = json.loads(Path("report.json").read_text())
    assert symdims.Report.from_json(json.dumps(data)).freeable[0].axes == ("x:0=batch",)
    del data["freeable"]
    assert symdims.Report.from_json(json.dumps(data)).freeable == ()


def test_each_model_of_a_folder_gets_the_axes_that_it_has(run):
    Path("in").mkdir()
    onnx.save(fixed(), "in/a.onnx")
    onnx.save(fixed(name="z"), "in/b.onnx")
    assert run("in", "out", "--dynamic", "batch", "--dynamic", "z:1=seq", "--dim", "batch=3", "--no-verify")[0] == 0
    assert [shapes(onnx.load(f"out/{name}.onnx"))["y"] for name in "ab"] == [[3, 7, 4], [3, "seq", 4]]
    assert "none of the models has such an input" in said(run("in", "other", "--dynamic", "q:0=batch")[2])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["x=batch"], "expected NAME, such as batch, or INPUT:AXIS=NAME"),
        (["q:0=batch"], "the inputs are 'x'"),
        (["x:0=a", "--dynamic", "x:0=b"], "two names for one axis"),
        (["batch", "--infer-only"], "leave out --dynamic"),
    ],
)
def test_a_bad_flag_writes_nothing(run, flags, message):
    onnx.save(fixed(), "in.onnx")
    status, _, error = run("in.onnx", "out.onnx", "--dynamic", *flags)
    assert status == 2 and message in said(error) and not Path("out.onnx").exists()


def test_verify_finds_rows_that_are_only_right_at_the_exported_batch():
    model = fixed()
    result = symdims.optimize(model, dynamic_axes={"x": [0]})
    feeds = {"x": np.random.default_rng(0).normal(size=(5, 7, 4)).astype(np.float32)}
    assert symdims.verify(model, result, feeds).sizes == ({"batch": 5},)
    result.graph.node[-1].output[0] = "right"
    result.graph.initializer.append(onnx.numpy_helper.from_array(np.array(0), "first"))
    result.graph.node.append(onnx.helper.make_node("CumSum", ["right", "first"], ["y"]))
    verdict = symdims.verify(model, result)
    assert verdict.status == "mismatch" and "at batch=3, output 'y'" in verdict.message

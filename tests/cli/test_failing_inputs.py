"""`--inputs` without an output, and `--dim`, say why the model does not take an input."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import symdims
from tests.support import TESTDATA, feed, parse, session

UNET = """g (float[batch,1,height,4] x) => (y) {
    half = MaxPool<kernel_shape=[2,1], strides=[2,1]>(x)
    quarter = MaxPool<kernel_shape=[2,1], strides=[2,1]>(half)
    up = ConvTranspose<strides=[2,1]>(quarter, w)
    inner = Concat<axis=3>(half, up)
    top = ConvTranspose<strides=[2,1]>(inner, w)
    y = Concat<axis=3>(x, top) }"""
LOOKUP = "g (int64[batch,seq] ids, float[batch,seq,1] mask) => (y) { rows = Gather(table, ids) y = Mul(rows, mask) }"


def said(text):
    return " ".join(text.split())


@pytest.fixture
def unet(run):
    model = parse(UNET, w=(1, 1, 2, 1))
    onnx.save(model, "in.onnx")
    return model


@pytest.fixture
def lookup(run):
    model = parse(LOOKUP, table=(9, 4))
    onnx.save(model, "in.onnx")
    return model


def test_a_failing_input_and_a_pin_get_the_same_answer(run, unet):
    np.savez("frame.npz", **feed(unet, batch=1, height=18))
    with pytest.raises(Exception, match="Concat"):
        session(unet).run(None, dict(np.load("frame.npz")))
    status, out, err = run("in.onnx", "--inputs", "frame.npz")
    assert status == 2 and err.count("\n") == 1 and "no model was written" not in err
    assert said(out) == said("""Input fails at batch=1, height=18
        Node Concat inner: 9 and 8 must be equal
        Takes half: float[1, 1, 9, 4] up: float[1, 1, 8, 4]
        Because height is 18 MaxPool half makes 9
            on one path, MaxPool quarter makes 4 ConvTranspose up makes 8
            on the other, it stays 9
        Needs height % 4 == 0
        Try the nearest valid sizes are height=16 (below) or height=20 (above)""")
    status, pinned, _ = run("in.onnx", "--dim", "batch=1,height=18")
    assert status == 2 and out.endswith(pinned) and pinned.startswith("Node")
    assert "half: float[batch, 1, 9, 4]" in run("in.onnx", "out.onnx", "--dim", "height=18")[1]
    assert not Path("out.onnx").exists()


@pytest.mark.parametrize("name", ["/Concat", ""])
def test_explaining_a_node_shows_its_own_demand(unet, name):
    unet.graph.node[3].name = name
    text = symdims.analyze(unet).explain(name or "inner")
    assert "takes up: [batch, 1, 2*Max(height//4, 1), 4]" in text
    assert "it only runs if height//2 == 2*Max(height//4, 1)" in text


def test_a_fitting_input_gets_real_shapes_and_the_cost(run):
    model = parse("g (float[n,4] x) => (y, z) { y = MatMul(x, w) z = NonZero(x) }", w=(4, 3))
    onnx.save(model, "in.onnx")
    np.savez("x.npz", x=np.eye(5, 4, dtype=np.float32))
    status, out, _ = run("in.onnx", "--inputs", "x.npz")
    assert status == 0
    assert "runs at n=5 Gives y: float[5, 3] z: int64[2, 4] Cost 60 multiply-adds" in said(out)


def test_the_cost_counts_a_size_that_only_the_run_shows(run):
    text = """g (int64 n) => (y) <int64 zero = {0}, int64 one = {1}, int64[1] axis = {1}, int64[1] flat = {-1}> {
        steps = Range(zero, n, one) floats = Cast<to=1>(steps) column = Unsqueeze(floats, axis)
        wide = MatMul(column, w) y = Reshape(wide, flat) }"""
    onnx.save(parse(text, w=(1, 3)), "in.onnx")
    np.savez("n.npz", n=np.array(5))
    assert "Gives y: float[15] Cost at most 15 multiply-adds" in said(run("in.onnx", "--inputs", "n.npz")[1])


def test_a_size_that_the_exporter_pinned_by_mistake_gets_the_flag_that_frees_it(run):
    path = str(TESTDATA / "corpus/torch_encoder.ts.onnx")
    status, out, _ = run(path, "--dim", "seq=9")
    assert status == 2 and "Needs seq == 7" in said(out) and "free it with --dynamic seq" in said(out)


def test_an_index_past_a_table_is_found_by_a_run(run, lookup):
    np.savez("good.npz", **feed(lookup, batch=1, seq=2))
    np.savez("bad.npz", **feed(lookup, batch=1, seq=2, ids=np.array([[1, 30]])))
    status, out, err = run("in.onnx", "--inputs", "good.npz", "--inputs", "bad.npz", "--report", "report.json")
    assert status == 2 and "feed 1 fails: Gather 'rows' cannot run" in err
    assert "Feed 0 runs" in said(out) and "idx=30" in out and "table: float[9, 4]" in out
    good, bad = symdims.Report.from_json(Path("report.json").read_text()).input_checks
    assert (good.outputs[0].shape, bad.failure.node.name) == ((1, 2, 4), "rows")


def test_axes_of_one_name_that_differ_are_named(lookup):
    arrays = feed(lookup, batch=1, seq=2) | {"mask": np.ones((1, 3, 1), np.float32)}
    (check,) = symdims.analyze(lookup).check_inputs(arrays)
    assert str(check.failure.node) == "Mul y"
    assert check.failure.conditions == ("axis 1 of mask to be seq, which is 2 on other axes, and not 3",)


def test_an_assumption_is_held_against_the_input(lookup):
    for options in ({"assume": ["seq <= 4"]}, {"dims": {"seq": 4}}):
        (check,) = symdims.analyze(lookup, **options).check_inputs(feed(lookup, batch=1, seq=5))
        assert check.failure.node is None and "seq=4 (below)" in check.failure.nearest


def test_a_node_in_a_function_or_a_branch_is_named():
    text = """g (float[n] x, bool c) => (y) { a = local.Pairs(x)
        y = If(c)<then_branch = t () => (float[?,?] u) { u = Reshape(x, threes) },
                  else_branch = e () => (float[?,?] v) { v = Neg(a) }> }
        <domain: "local", opset_import: ["": 21]>
        Pairs (p) => (q) { two = Constant<value=int64[2]{-1, 2}>() q = Reshape(p, two) }"""
    model = parse(text, threes=np.array([-1, 3]))
    feeds = [{"x": np.ones(n, np.float32), "c": np.array(c)} for n, c in ((3, False), (4, True), (4, False))]
    odd, in_branch, fitting = symdims.analyze(model).check_inputs(feeds)
    assert (odd.failure.node.op_type, odd.failure.conditions) == ("Reshape", ("n % 2 == 0",))
    assert (str(in_branch.failure.node), in_branch.failure.operands[0].shape) == ("Reshape u", (4,))
    assert fitting.failure is None


def test_a_model_that_does_not_load_is_not_said_to_run(run):
    onnx.save(parse("g (float[n] x) => (y) { y = local.Unknown(x) }"), "in.onnx")
    np.savez("x.npz", x=np.ones(2, np.float32))
    status, out, _ = run("in.onnx", "--inputs", "x.npz")
    assert status == 0 and "has valid shapes at n=2, but was not run" in said(out)


@pytest.mark.parametrize("names", [("", ""), ("a", "b"), ("mask", "ids")])
def test_folders_of_tensor_files(run, lookup, names):
    for number, seq in ((2, 3), (10, 5)):
        arrays = feed(lookup, batch=1, seq=seq)
        Path(f"data/test_data_set_{number}").mkdir(parents=True)
        for index, (name, default) in enumerate(zip(names, arrays)):
            tensor = onnx.numpy_helper.from_array(arrays.get(name, arrays[default]), name)
            onnx.save_tensor(tensor, f"data/test_data_set_{number}/input_{index}.pb")
    text = said(run("in.onnx", "--inputs", "data")[1])
    assert "Feed 0 runs at batch=1, seq=3" in text and "Feed 1 runs at batch=1, seq=5" in text
    status, out, _ = run("in.onnx", "out.onnx", "--inputs", "data/test_data_set_2")
    assert status == 0 and "verified: outputs match at batch=1, seq=3" in said(out)


def test_bad_tensor_files_are_refused(run, lookup):
    Path("data").mkdir()
    assert "holds an input_0.pb" in run("in.onnx", "--inputs", "data")[2]
    for content in (b"", b"not a tensor"):
        Path("data/input_0.pb").write_bytes(content)
        assert "input_0.pb does not hold a whole tensor" in run("in.onnx", "--inputs", "data")[2]
    onnx.save_tensor(onnx.numpy_helper.from_array(np.ones((1, 2), np.int64)), "data/input_0.pb")
    assert "the number of input files is 1, but the model takes 2" in run("in.onnx", "--inputs", "data")[2]


def test_each_model_of_a_folder_checks_the_inputs_that_it_takes(run, unet):
    Path("in").mkdir()
    onnx.save(unet, "in/unet.onnx")
    onnx.save(parse(LOOKUP, table=(9, 4)), "in/lookup.onnx")
    np.savez("frame.npz", **feed(unet, batch=1, height=18))
    status, out, _ = run("in", "--inputs", "frame.npz", "--report", "report.json")
    assert status == 2 and "Needs height % 4 == 0" in said(out)
    models = json.loads(Path("report.json").read_text())["models"]
    assert {name: each["status"] for name, each in models.items()} == {
        "unet.onnx": "failed",
        "lookup.onnx": "inspected",
    }


def test_a_failing_input_is_explained_when_optimizing_too(run, unet, tmp_path):
    np.savez("frame.npz", **feed(unet, batch=1, height=18))
    status, out, err = run("in.onnx", "out.onnx", "--inputs", "frame.npz")
    assert status == 2 and "the input fails: Concat 'inner'" in err
    assert "Node Concat inner: 9 and 8 must be equal" in said(out)
    assert not (tmp_path / "out.onnx").exists()

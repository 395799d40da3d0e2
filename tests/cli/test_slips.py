"""Commands as people mistype them lose no file."""

import json
import os
from pathlib import Path

import numpy as np
import onnx
import pytest

from symdims import _files
from tests.support import parse, shapes

MODEL = "g (float[batch,seq] x) => (float[batch,seq] y, float[batch,seq] z) { a = Identity(x) y = Relu(a) z = Neg(a) }"
UNVERIFIABLE = "g (float[n] x) => (float[n] y) { a = Identity(x) y = local.Mystery(a) }"


@pytest.fixture(autouse=True)
def files(run):
    Path("in").mkdir()
    for path in "m.onnx", "in/m.onnx":
        onnx.save(parse(MODEL), path)
    np.savez("real.npz", x=np.ones((1, 2), np.float32))
    for name in "notes.txt", "notes.onnx":
        Path(name).write_text("mine")
    Path("config.json").write_text("{}")


def contents():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def outputs(path):
    return [each.name for each in onnx.load(path).graph.output]


@pytest.mark.parametrize(
    ("command", "advice"),
    [
        ("m.onnx real.npz", "--inputs real.npz"),
        ("m.onnx --benchmark new.npz", "--inputs new.npz"),
        ("m.onnx notes.txt", "is no model"),
        ("m.onnx notes.onnx", "is no model"),
        ("m.onnx config.json", "is no model"),
        ("m.onnx seq=128", "--dim seq=128"),
        ("m.onnx --dim batch=1 seq=128", "--dim seq=128"),
        ("m.onnx --dim=batch=1, seq=128", "--dim seq=128"),
        ("m.onnx o.onnx --dim batch=1 seq=128", "--dim seq=128"),
        ("--dim batch=1 seq=128 m.onnx", "--dim seq=128"),
        ("in --dim batch=1 seq=128", "--dim seq=128"),
        ("in --skip gelu rotary", "--skip rotary"),
        ("m.onnx --range batch=1:2:3 seq=4", "--range seq=4"),
        ("m.onnx --keep y z", "--keep z"),
        ("m.onnx --fold-limit 4 MB", "--fold-limit '4 MB'"),
        ("m.onnx --assume seq <=8", "--assume 'seq <=8'"),
        ("m.onnx --inputs real.npz notes.txt", "takes one value"),
        ("m.onnx --pack True", "takes no value"),
        ("m.onnx --report real.npz", "no report"),
        ("m.onnx --report config.json", "no report"),
        ("m.onnx --report o.onnx", "a name for a model"),
        ("m.onnx o.bin --report O.BIN", "would overwrite"),
        ("m.onnx o.onnx --report O.onnx.DATA", "would overwrite"),
        ("in out --report notes.txt", "no report"),
        ("m.onnx --dim batch=1,seq", "not 'seq'"),
    ],
)
def test_a_slip_is_refused_with_what_was_meant(run, command, advice):
    before = contents()
    status, out, err = run(*command.split())
    assert (status, out, len(err.splitlines())) == (2, "", 1)
    assert advice in err
    assert contents() == before


@pytest.mark.parametrize(
    ("command", "written"),
    [
        ("m.onnx --dim batch=1 o.ONNX", "o.ONNX"),
        ("m.onnx --skip gelu o.textproto", "o.textproto"),
        ("m.onnx odd --dim batch=1", "odd"),
        ("--dim batch=1 m.onnx odd", "odd"),
        ("m.onnx -q odd", "odd"),
        ("in --target cpu out", "out/m.onnx"),
        ("in --skip gelu out/", "out/m.onnx"),
    ],
)
def test_an_output_may_stand_elsewhere_if_it_is_plainly_one(run, command, written):
    assert run(*command.split(), "--no-verify")[0] == 0
    assert len(_files.load(written).graph) == 2


def test_empty_files_earlier_models_and_earlier_reports_are_replaced(run):
    for name in "o", "r":
        Path(name).touch()
    for size in 1, 2:
        assert run("m.onnx", "o", "--report", "r", "--no-verify", "--dim", f"batch={size}")[0] == 0
        assert shapes(onnx.load("o"))["x"][0] == json.loads(Path("r").read_text())["inputs"][0]["shape"][0] == size
    assert "--report r" in run("m.onnx", "r")[2]


@pytest.mark.parametrize(
    ("listed", "repeated"),
    [
        (["--dim", "batch=1, seq=8,"], ["--dim", "batch=1", "--dim", "seq=8"]),
        (["--skip", "gelu,rotary"], ["--skip", "gelu", "--skip", "rotary"]),
        (["--keep", "y[:, :1],z"], ["--keep", "y[:, :1]", "--keep", "z"]),
        (["--assume", "Min(seq, 9) == seq, batch <= 2"], ["--assume", "Min(seq, 9) == seq", "--assume", "batch <= 2"]),
        (["--range", "batch=1:2:3,seq=4"], ["--range", "batch=1:2:3", "--range", "seq=4"]),
    ],
)
def test_a_comma_list_is_the_flag_repeated(run, listed, repeated):
    results = []
    for flags in listed, repeated:
        status, out, _ = run("m.onnx", "o.onnx", "--no-verify", *flags)
        results.append((status, out, Path("o.onnx").read_bytes()))
    assert results[0] == results[1]
    assert status == 0


def test_a_comma_inside_a_name_of_the_model_separates_nothing(run):
    model = parse(MODEL)
    model.graph.node[2].output[0] = model.graph.output[1].name = "y,a"
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "h,w"
    onnx.save(model, "m.onnx")
    assert run("m.onnx", "o.onnx", "--no-verify", "--keep", "y,a", "--dim", "h,w=3")[0] == 0
    assert (outputs("o.onnx"), shapes(onnx.load("o.onnx"))["x"]) == (["y,a"], ["batch", 3])


def test_a_tilde_is_the_home_folder(run, tmp_path, monkeypatch):
    for variable in "HOME", "USERPROFILE":
        monkeypatch.setenv(variable, str(tmp_path))
    monkeypatch.chdir("in")
    assert run("~/m.onnx", "~/o.onnx", "--inputs=~/real.npz", "--report=~/r.json")[0] == 0
    assert run("~/m.onnx", "--compare=~/o.onnx", "--inputs=~/real.npz")[0] == 0
    assert (tmp_path / "r.json").exists()
    assert os.listdir() == ["m.onnx"]


@pytest.mark.parametrize(("paths", "expected"), [(["in/m.onnx", "in/../in/m.onnx"], 2), (["in", "in/"], 1)])
def test_only_no_verify_lets_an_unverified_result_replace_the_input(run, paths, expected):
    onnx.save(parse(UNVERIFIABLE), "in/m.onnx")
    before = contents()
    status, _, err = run(*paths)
    assert (status, contents()) == (expected, before)
    assert "not verified" in err
    assert "--no-verify" in err
    assert run(*paths, "--no-verify")[0] == 0
    assert len(onnx.load("in/m.onnx").graph.node) == 1


def test_keep_applies_to_the_models_of_a_folder_that_have_the_tensor(run):
    onnx.save(parse("g (float[n] x) => (float[n] other) { other = Neg(x) }"), "in/other.onnx")
    status, out, _ = run("in", "out", "--keep", "y[:, :1]", "--no-verify")
    assert (status, outputs("out/m.onnx"), outputs("out/other.onnx")) == (0, ["y"], ["other"])
    assert "--keep 'y[:, :1]' (in other.onnx)" in out
    assert "none of the models" in run("in", "out", "--keep", "nothing")[2]


@pytest.mark.parametrize(
    ("link", "target", "location"),
    [("w", "../private/note", "w"), (".h", "../private", ".h/note"), ("h", "../private", "h/note")],
)
def test_data_that_is_refused_is_not_copied(run, link, target, location):
    Path("private").mkdir()
    Path("private/note").write_text("mine" * 1024)
    os.symlink(target, f"in/{link}")
    os.symlink("../private/note", "in/alias")
    model = parse("g (float[1024] x) => (float[1024] y) { y = Add(x, w) }")
    weight = model.graph.initializer.add(name="w", data_type=1, dims=[1024], data_location=1)
    weight.external_data.add(key="location", value=location)
    Path("in/bad.onnx").write_bytes(model.SerializeToString())
    status, out, err = run("in", "out", "--no-verify")
    assert (status, "stays inside" in err, "outside the folder" in " ".join(out.split())) == (1, True, True)
    assert sorted(path.name for path in Path("out").rglob("*") if path.is_file()) == ["bad.onnx", "m.onnx"]

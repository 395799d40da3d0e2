import os
import pickle

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from packaging.version import Version

from symdims._errors import SymdimsError
from symdims._files import load, save

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


def assert_refused(path, cause):
    with pytest.raises(SymdimsError, match=cause) as raised:
        load(path)
    assert str(path) in str(raised.value)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize("name", ["MODEL.ONNX", "model", "model.json", "模型 1.bin"])
def test_binary_under_any_name(tmp_path, write_model, name):
    assert len(load(write_model(tmp_path / name)).graph) == 5


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["m.onnxtxt", "m.TEXTPROTO", "m.json"])
def test_text_with_bom_and_crlf(tmp_path, write_model, run, name, encoding):
    source, text = write_model(tmp_path / "in.onnx"), tmp_path / name
    save(load(source), text, source=source)
    text.write_text(text.read_text("utf-8"), encoding, newline="\r\n")
    save(load(text), tmp_path / "out.onnx", source=text)
    assert run(tmp_path / "out.onnx") == 1111


def test_external_data_stays_on_disk_and_survives_a_change_of_directory(tmp_path, write_model, monkeypatch):
    write_model(tmp_path / "in/m.onnx", "weights")
    monkeypatch.chdir(tmp_path / "in")
    tensor = load("m.onnx").graph.initializers["top"].const_value
    monkeypatch.chdir(tmp_path)
    assert isinstance(tensor, ir.ExternalTensor)
    assert tensor.raw is None
    assert tensor.numpy().sum() == 256


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("m.onnx", b"", "empty"),
        ("m.onnx", LFS, "Git LFS"),
        ("m.onnx", b"PK\x03\x04....", "PyTorch"),
        ("m.onnx", pickle.dumps({}), "PyTorch"),
        ("m.onnx", b'\x0a\0\0\0\0\0\0\0{"a": {}} ', "safetensors"),
        ("m.onnx", b"GGUF\x03", "GGUF"),
        ("m.onnx", b"\x14\0\0\0ORTM", r"\.ort format"),
        ("m.onnx", b"\n<!DOCTYPE html>", "HTML"),
        ("m.onnx", b"\x08\x0a", "truncated"),
        ("m.onnx", b"\x08\x0a\x3a\x40abc", "truncated"),
        ("m.onnx", b"ir_version: 9", "not a binary ONNX model"),
        ("m.onnxtxt", b"g (\n\n", "not a valid onnxtxt"),
        ("m.json", b'{"hidden_size": 8}', "not a valid json"),
        ("m.textproto", b"\xff\x00", "not a valid textproto"),
        ("m.json", b"{}", "no graph"),
    ],
)
def test_bad_content(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    assert_refused(tmp_path / name, cause)


def test_not_a_file(tmp_path):
    assert_refused(tmp_path, "is a directory")
    assert_refused(tmp_path / "m.onnx", "No such file")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data.unlink(), "'weights' is missing"),
        (lambda data: os.truncate(data, data.stat().st_size - 1), "'weights' is truncated"),
        (lambda data: data.write_bytes(LFS), "'weights' is a Git LFS"),
        (lambda data: data.symlink_to(data.rename(data.parent.parent / "elsewhere")), "inside the model's folder"),
        (lambda data: os.link(data, data.with_name("twin")), "has several hard links"),
    ],
)
def test_bad_data(tmp_path, write_model, damage, cause):
    path = write_model(tmp_path / "in/m.onnx", "weights")
    damage(path.with_name("weights"))
    assert_refused(path, cause)


@pytest.mark.parametrize("location", ["../weights", "{}/weights", "{}/in/weights"])
def test_data_outside_the_folder(tmp_path, write_model, location):
    assert_refused(write_model(tmp_path / "in/m.onnx", location.format(tmp_path)), "inside the model's folder")


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [("length", "8", "has 8 bytes"), ("offset", "-1", "invalid ext"), ("offset", "x", "invalid ext")],
)
def test_bad_external_entry(tmp_path, write_model, key, value, cause):
    path = write_model(tmp_path / "m.onnx", "weights")
    proto = onnx.load(path, load_external_data=False)
    next(entry for entry in proto.graph.initializer[0].external_data if entry.key == key).value = value
    path.write_bytes(proto.SerializeToString())
    assert_refused(path, cause)


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("dtype", ["FLOAT", "FLOAT16", "INT4", "UINT2", "FLOAT6E2M3", "COMPLEX64", "BOOL", "UINT32"])
def test_contents_must_fit_the_shape(tmp_path, dtype, raw):
    dtype = ir.DataType[dtype]
    if dtype.bitwidth < 8 and Version(onnx.__version__) < Version("1.23"):
        pytest.skip("this onnx cannot write such a tensor")
    values = np.ones(5, dtype.numpy())
    tensor = onnx.numpy_helper.from_array(values, "w") if raw else onnx.helper.make_tensor("w", dtype, [5], values)
    proto = onnx.ModelProto(ir_version=10, graph=onnx.GraphProto(initializer=[tensor]))
    onnx.save(proto, path := tmp_path / "m.onnx")
    assert load(path).graph.initializers["w"].shape == [5]
    proto.graph.initializer[0].dims[0] = 9
    onnx.save(proto, path)
    assert_refused(path, r"tensor 'w' has .* shape \[9\] needs")

import errno
import os
import signal

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from symdims import _files
from symdims._errors import SymdimsError
from symdims._files import check_target, load, save, writing
from symdims._files.signals import unwinding_on_signals
from tests.support import parse, session


def contents(folder):
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


def convert(source, target):
    save(load(source), target, source=source)
    return target


@pytest.mark.parametrize("locations", [(), ("weights",), ("a", "b", "c", "d")])
def test_data_is_external_if_it_was(tmp_path, write_model, run, locations):
    target = convert(write_model(tmp_path / "in/m.onnx", *locations), tmp_path / "new/folder/out.onnx")
    assert run(target) == 1111
    assert set(contents(target.parent)) == ({"out.onnx", "out.onnx.data"} if locations else {"out.onnx"})


def test_a_large_model_switches_to_external_data_and_stays_unchanged(tmp_path, write_model, run, monkeypatch):
    monkeypatch.setattr(writing, "MAX_INLINE_BYTES", 4000)
    model = load(write_model(tmp_path / "m.onnx"))
    before = ir.to_proto(model)
    save(model, tmp_path / "out.onnx", source=None)
    assert (tmp_path / "out.onnx.data").stat().st_size == 4096
    assert run(tmp_path / "out.onnx") == 1111
    assert ir.to_proto(model) == before


def test_data_of_dropped_tensors_is_safe(tmp_path, write_model, run):
    source = write_model(tmp_path / "m.onnx", "out.onnx.data", "b", "c", "d")
    before = contents(tmp_path)
    (tmp_path / "out.onnx").write_bytes(source.read_bytes())  # An earlier output that uses the same files.
    model = load(source)
    model.graph.initializers["top"].const_value = ir.tensor(np.full(256, 2, "float32"))
    for _ in range(3):
        save(model, tmp_path / "out.onnx", source=source)
    assert before.items() <= contents(tmp_path).items()
    assert contents(tmp_path).keys() - before.keys() == {"out.onnx", "out.onnx.1.data"}
    assert run(tmp_path / "out.onnx") == 1112
    with pytest.raises(SymdimsError, match="input's external data"):
        save(model, tmp_path / "out.onnx.data", source=source)


def test_an_earlier_output_is_replaced_with_its_data(tmp_path, write_model, run):
    target = tmp_path / "out/m.onnx"
    for scale in 1, 2:
        convert(write_model(tmp_path / f"{scale}/m.onnx", "weights", scale=scale), target)
        assert run(target) == 1111 * scale
        assert set(contents(target.parent)) == {"m.onnx", "m.onnx.data"}
    convert(write_model(tmp_path / "inline.onnx"), target)
    assert set(contents(target.parent)) == {"m.onnx"}


def test_a_renamed_output_keeps_its_data(tmp_path, write_model, run):
    kept = convert(write_model(tmp_path / "1/m.onnx", "weights"), tmp_path / "out.onnx").rename(tmp_path / "kept.onnx")
    convert(write_model(tmp_path / "2/m.onnx", "weights", scale=2), tmp_path / "out.onnx")
    assert run(kept) == 1111


def test_in_place(tmp_path, write_model, run):
    path = write_model(tmp_path / "m.onnx", "m.onnx.data")
    data = contents(tmp_path)["m.onnx.data"]
    model = load(path)
    model.graph.initializers["top"].const_value = ir.tensor(np.full(256, 2, "float32"))
    save(model, path, source=path)
    assert run(convert(path, path)) == 1112
    assert set(contents(tmp_path)) == {"m.onnx", "m.onnx.data", "m.onnx.1.data"}
    assert contents(tmp_path)["m.onnx.data"] == data


def test_hub_cache(tmp_path, hub_model, run):
    blobs = contents(tmp_path / "blobs")
    assert run(convert(hub_model, tmp_path / "out.onnx")) == 1111
    for _ in range(2):
        assert run(convert(hub_model, hub_model)) == 1111
    assert contents(tmp_path / "blobs") == blobs
    assert set(contents(hub_model.parent)) == {"model.onnx", "model.onnx.data", "model.onnx.1.data"}


def test_tied_weights_are_written_once(tmp_path, write_model):
    model = load(source := write_model(tmp_path / "m.onnx", "weights"))
    twin = load(source).graph.initializers["top"].const_value
    model.graph.register_initializer(ir.Value(name="twin", const_value=twin))
    save(model, tmp_path / "out.onnx", source=source)
    assert (tmp_path / "out.onnx.data").stat().st_size == 4096


def disk_full():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def interfere(monkeypatch, function, call, action):
    real, calls = getattr(os, function), []

    def wrapper(*args):
        calls.append(args)
        if len(calls) == call:
            action()
        return real(*args)

    monkeypatch.setattr(os, function, wrapper)


@pytest.mark.parametrize(
    ("function", "call", "action", "error"),
    [
        ("fsync", 2, disk_full, SymdimsError),
        ("fsync", 1, lambda: signal.raise_signal(signal.SIGTERM), SystemExit),
        ("fsync", 1, lambda: signal.default_int_handler(signal.SIGINT, None), KeyboardInterrupt),
        *[("replace", call, disk_full, SymdimsError) for call in (1, 2, 3, 4)],
    ],
)
def test_a_failure_changes_nothing(tmp_path, write_model, monkeypatch, function, call, action, error):
    target = convert(write_model(tmp_path / "1/m.onnx", "weights"), tmp_path / "out.onnx")
    source = write_model(tmp_path / "2/m.onnx", "weights", scale=2)
    before = contents(tmp_path)
    interfere(monkeypatch, function, call, action)
    with pytest.raises(error), unwinding_on_signals():
        convert(source, target)
    assert contents(tmp_path) == before
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_signal_waits_for_the_renames(tmp_path, write_model, run, monkeypatch):
    target = convert(write_model(tmp_path / "1/m.onnx", "weights"), tmp_path / "out/m.onnx")
    interfere(monkeypatch, "replace", 3, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit), unwinding_on_signals():
        convert(write_model(tmp_path / "2/m.onnx", "weights", scale=2), target)
    assert run(target) == 2222
    assert set(contents(target.parent)) == {"m.onnx", "m.onnx.data"}


def test_permissions_follow_the_umask(tmp_path, write_model):
    previous = os.umask(0o027)
    try:
        convert(write_model(tmp_path / "m.onnx", "weights"), tmp_path / "out/m.onnx")
    finally:
        os.umask(previous)
    assert {file.stat().st_mode & 0o777 for file in (tmp_path / "out").iterdir()} == {0o640}


@pytest.mark.skipif(not os.path.isdir("/dev/fd"), reason="needs links to file descriptors")
def test_a_link_to_a_redirected_stream_is_not_replaced(tmp_path):
    with (tmp_path / "log").open("w") as file:
        (tmp_path / "stdout").symlink_to(f"/dev/fd/{file.fileno()}")
        with pytest.raises(SymdimsError, match="a stream"):
            check_target(tmp_path / "stdout")
    (tmp_path / "link").symlink_to("log")
    check_target(tmp_path / "link")


def test_check_target(tmp_path):
    (tmp_path / "file").touch()
    check_target(tmp_path / "file")
    check_target(tmp_path / "new/folder/m.onnx")
    for name, cause in ("file/a/m.onnx", "not a directory"), (".", "is a directory"), ("m" * 300, "too long"):
        with pytest.raises(SymdimsError, match=cause):
            check_target(tmp_path / name)
    assert set(contents(tmp_path)) == {"file"}


@pytest.mark.parametrize("ir_version", [3, 10])
def test_nothing_is_lost(tmp_path, ir_version):
    proto = onnx.parser.parse_model(f"""
        <ir_version: {ir_version}, opset_import: ["": 18, "ai.onnx.ml": 1], producer_name: "p", model_version: 3,
         doc_string: "é", metadata_props: ["licence": "MIT"]>
        g (float[n, 2] x, optional(seq(float[m])) o, map(string, float) d, float[2] w, string[1] s)
            => (seq(map(int64, float)) y) {{
            [add] a = Add(x, w)
            [zip] y = ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1]>(a)
        }}""")
    graph = proto.graph
    graph.initializer.append(onnx.numpy_helper.from_array(np.ones(2, "float32"), "w"))
    graph.initializer.append(onnx.numpy_helper.from_array(np.array(["text"]), "s"))
    graph.node[0].ClearField("domain")
    graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    graph.quantization_annotation.add(tensor_name="a").quant_parameter_tensor_names.add(key="SCALE_TENSOR", value="w")
    for part in graph, graph.node[0], graph.input[0], graph.initializer[0]:
        part.doc_string = "notes"
        part.metadata_props.add(key="key", value="value")
    onnx.save(proto, tmp_path / "m.onnx")
    assert onnx.load(convert(tmp_path / "m.onnx", tmp_path / "out.onnx")) == proto


@pytest.mark.parametrize("name", ["m.textproto", "m.json"])
def test_text_with_external_data(tmp_path, write_model, run, name):
    text = convert(write_model(tmp_path / "in.onnx", "weights"), tmp_path / name)
    assert "data_location" in text.read_text()
    assert run(convert(text, tmp_path / "out.onnx")) == 1111


def test_text_that_cannot_be_read_back_is_refused(tmp_path, write_model):
    model = load(write_model(tmp_path / "m.onnx"))
    model.graph.initializers["top"].const_value = ir.tensor(np.ones(2, "complex64"))
    with pytest.raises(SymdimsError, match="onnxtxt format cannot hold"):
        save(model, tmp_path / "new/m.onnxtxt", source=None)
    assert set(contents(tmp_path)) == {"m.onnx"}


def test_a_copy_of_the_earlier_output_keeps_its_data(tmp_path, write_model, run):
    source = write_model(tmp_path / "in/model.onnx", "weights", scale=2)
    output = write_model(tmp_path / "out.onnx", "out.onnx.data")
    backup = tmp_path / "out.onnx.bak"
    backup.write_bytes(output.read_bytes())
    save(load(source), output, source=source)
    assert (run(output), run(backup)) == (2222, 1111)


def test_large_weights_are_written_as_protobuf_would(tmp_path):
    weights = {"w": np.arange(2**17, dtype="f4"), "half": np.ones(2**18 + 1, "f2"), "small": np.ones(3, "f4")}
    proto = parse("g (float[n] x) => (float[n] y) { y = Add(x, w) }", **weights)
    proto.graph.initializer[0].doc_string = "a weight"
    proto.graph.initializer[0].metadata_props.add(key="kind", value="large")
    proto.metadata_props.add(key="author", value="somebody")
    onnx.save(proto, tmp_path / "in.onnx")
    _files.save(_files.load(tmp_path / "in.onnx"), tmp_path / "out.onnx", source=None)
    written = onnx.load(tmp_path / "out.onnx")
    assert list(written.graph.initializer) == list(proto.graph.initializer)
    assert written.metadata_props == proto.metadata_props
    assert session(written).run(None, {"x": weights["w"]})[0][-1] == 2 * weights["w"][-1]

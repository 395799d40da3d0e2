import errno
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest

from symdims._errors import SymdimsError
from symdims._files import load, saving_folder, writing
from symdims._files.folders import Folder


def contents(folder):
    return {p.relative_to(folder).as_posix(): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def changed(path):
    """With one weight replaced, so that the model gives 1112 for 1111."""
    model = load(path)
    model.graph.initializers["top"].const_value = ir.tensor(np.full(256, 2, "float32"), name="top")
    return model


def convert(source, target, failing=(), change=changed):
    folder, errors = Folder(source, without=[target]), {}
    with saving_folder(folder, target) as draft:
        for group in folder.groups():
            errors |= draft.write({name: None if name.name in failing else change(source / name) for name in group}, {})
        _, left_out = draft.copy_rest()
    return {name.as_posix() for name in (*left_out, *errors)}


@pytest.fixture
def source(tmp_path):
    return tmp_path / "in"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def twins(source, write_model):
    shutil.copy(write_model(source / "a.onnx", "weights"), source / "b.onnx")


@pytest.mark.parametrize("names", [["m.onnx.data"], ["m.onnx_data", "m.onnx_data_1"], ["w/a", "w/b", "c", "d"]])
def test_each_data_file_keeps_its_name_and_its_share(source, out, write_model, run, names):
    (source / "w").mkdir(parents=True)
    write_model(source / "m.onnx", *names)
    convert(source, out)
    sizes = {name: len(data) for name, data in contents(out).items() if name != "m.onnx"}
    assert sizes == dict.fromkeys(names, 4096 // len(names))
    assert run(out / "m.onnx") == 1112


def test_a_data_file_that_loses_its_tensors_stays_for_the_loader(source, out, tmp_path, write_model):
    def without_top(path):
        model = load(path)
        model.graph.initializers["top"].const_value = ir.tensor(np.ones(1, "float32"), name="top")
        return model

    write_model(source / "m.onnx", "m.onnx_data", *["m.onnx_data_1"] * 3)
    convert(source, out, change=without_top)
    convert(out, tmp_path / "again", change=load)
    assert contents(tmp_path / "again")["m.onnx_data"] == b""


def test_shared_data_is_written_once(source, out, twins, run):
    convert(source, out)
    assert len(contents(out)["weights"]) == 4096
    assert (run(out / "a.onnx"), run(out / "b.onnx")) == (1112, 1112)


@pytest.mark.parametrize("target", ["out", "in"])
def test_a_failed_model_keeps_the_data_that_it_shares(source, tmp_path, twins, run, target):
    before = contents(source)
    convert(source, out := tmp_path / target, failing=["b.onnx"])
    after = contents(out)
    assert (set(after), after["b.onnx"]) == (set(before), before["b.onnx"])
    assert after["weights"].startswith(before["weights"])
    assert (run(out / "a.onnx"), run(out / "b.onnx")) == (1112, 1111)


def test_so_does_a_model_that_cannot_be_written(source, out, twins, run, monkeypatch):
    def encode(proto, path):
        if path.name == "b.onnx":
            raise SymdimsError("too large")
        return proto.SerializeToString()

    monkeypatch.setattr(writing, "encode", encode)
    assert convert(source, out) == {"b.onnx"}
    assert (run(out / "a.onnx"), run(out / "b.onnx")) == (1112, 1111)


def test_a_checkpoint_that_serves_as_data_stays_as_it_is(source, out, write_model, run):
    write_model(source / "m.onnx", "m.safetensors")
    convert(source, out)
    assert contents(out)["m.safetensors"] == contents(source)["m.safetensors"]
    assert run(out / "m.onnx") == 1112


def test_a_hub_snapshot_becomes_plain_files_and_the_blobs_stay(hub_model, tmp_path, run):
    blobs = contents(tmp_path / "blobs")
    for target in tmp_path / "out", hub_model.parent:
        convert(hub_model.parent, target)
        assert {(p.name, p.is_symlink()) for p in target.iterdir()} == {
            ("model.onnx", False),
            ("model.onnx.data", False),
        }
        assert run(target / "model.onnx") == 1112
    assert contents(tmp_path / "blobs") == blobs


def test_the_blobs_of_rewritten_models_are_not_copied(hub_model, tmp_path, out):
    assert convert(tmp_path, out) == {"blobs/0", "blobs/1"}


def test_what_is_left_out(source, out, write_model):
    write_model(source / "m.onnx")
    for name in ".git/lfs", "m.onnx_data", "gone.onnx.data", ".gitattributes", "._m.onnx", "run.sh", "sub/vocab":
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text("x")
    (source / "run.sh").chmod(0o555)
    (source / "empty").mkdir()
    for link, target in ("broken", "nothing"), ("loop", "loop"), ("sub/up", ".."), ("linked", "sub"):
        (source / link).symlink_to(target)
    os.mkfifo(source / "pipe")
    left_out = {".git", "m.onnx_data", "gone.onnx.data", "broken", "loop", "sub/up", "linked/up", "pipe"}
    assert convert(source, out) == left_out
    assert set(contents(out)) == {"m.onnx", ".gitattributes", "._m.onnx", "run.sh", "sub/vocab", "linked/vocab"}
    assert (out / "empty").is_dir()
    assert (out / "run.sh").stat().st_mode & 0o700 == 0o700


def test_an_earlier_result_is_replaced_with_its_data(source, out, write_model, run):
    write_model(source / "m.onnx", "m.onnx_data")
    write_model(out / "m.onnx", "old_weights", scale=5)
    write_model(out / ".git/kept")
    convert(source, out)
    assert set(contents(out)) == {"m.onnx", "m.onnx_data", ".git/kept"}
    assert run(out / "m.onnx") == 1112


def test_an_output_that_the_input_links_to_is_refused(source, out, write_model):
    source.mkdir()
    (source / "m.onnx").symlink_to(write_model(out / "m.onnx"))
    with pytest.raises(SymdimsError, match="files of the input"):
        convert(source, out)


def test_nothing_is_written_through_a_linked_folder(source, tmp_path, write_model):
    source.mkdir()
    (source / "sub").symlink_to(write_model(tmp_path / "elsewhere/m.onnx").parent)
    with pytest.raises(SymdimsError, match="is a link"):
        convert(source, source)


@pytest.mark.parametrize("step", range(6))
def test_a_failing_rename_restores_the_folder(source, twins, monkeypatch, step):
    before, replace, calls = contents(source), os.replace, []

    def failing(*paths):
        calls.append(paths)
        if len(calls) == step + 1:
            raise OSError(errno.ENOSPC, "No space left on device")
        replace(*paths)

    monkeypatch.setattr(os, "replace", failing)
    with pytest.raises(SymdimsError, match="No space left"):
        convert(source, source)
    assert contents(source) == before


def test_a_signal_waits_for_the_renames_which_never_pair_a_model_with_other_data(source, twins, run, monkeypatch):
    replace, moved = os.replace, []

    def interrupted(*paths):
        moved.append(Path(paths[0]).suffix)
        signal.raise_signal(signal.SIGINT)
        replace(*paths)

    monkeypatch.setattr(os, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        convert(source, source)
    assert moved == [".onnx", ".onnx", "", "", ".onnx", ".onnx"]
    assert (run(source / "a.onnx"), run(source / "b.onnx")) == (1112, 1112)

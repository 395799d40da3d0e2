"""Write the counterpart of a folder, wholly or not at all."""

import contextlib
import itertools
import os
import shutil
import stat
import tempfile
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

import onnx_ir as ir

from symdims._errors import SymdimsError
from symdims._files.errors import reporting
from symdims._files.folder_data import SharedData
from symdims._files.folders import DATA_NAME, Folder, is_hidden
from symdims._files.formats import MODEL_SUFFIXES
from symdims._files.paths import is_inside, is_same, nearest_existing_parent, real
from symdims._files.staging import staged_folder

_CHECKPOINTS = (".safetensors", ".gguf")  # Data files that other programs read too, and that have a layout to keep.


@contextlib.contextmanager
def saving_folder(source: Folder, target: Path, *, without: Collection[Path] = ()) -> Iterator["FolderDraft"]:
    """Yield a draft that becomes `target` on success. The files `without` may be in `target`, and are left alone."""
    in_place = is_same(target, source.root)
    with reporting("write", target):
        _check_folder(source, target)
        obsolete = [] if in_place else _earlier_result(source, target, without)
    with contextlib.ExitStack() as stack:
        with reporting("write", target):
            root = stack.enter_context(staged_folder(real(target), obsolete, MODEL_SUFFIXES))
        yield FolderDraft(source, root, target, in_place)
        with reporting("write", target):
            stack.close()


def _check_folder(source: Folder, target: Path) -> None:
    existing = nearest_existing_parent(target / "file")
    if not existing.is_dir():
        raise SymdimsError(f"{'it' if existing == target else existing} is not a folder, and the input is one")
    if target.suffix.lower() in MODEL_SUFFIXES and not target.is_dir():
        raise SymdimsError("that is a name for a model, and the input is a folder")
    tempfile.TemporaryFile(dir=existing).close()
    files = [*source.files, *source.data_files()]
    for folder in sorted({*source.folders, *(file.parent for file in files)} - {Path()}):
        if (path := target / folder).is_symlink() or (path.exists() and not path.is_dir()):
            raise SymdimsError(f"{path} is a link or a file, where the result has a folder")
    for file in files:
        if (path := target / file).is_dir():
            raise SymdimsError(f"{path} is a folder, where the result has a file")
    for path in (target / model for model in source.models):
        if path.is_file() and not path.is_symlink() and not os.access(path, os.W_OK):
            raise SymdimsError(f"{path} is read-only")


def _earlier_result(source: Folder, target: Path, without: Collection[Path]) -> list[Path]:
    """The files to replace. Others are not ours to delete, and a loader could take them for part of the result."""
    if not target.exists():
        return []
    inside = real(target)
    if any(is_inside(source.root / file, target) for file in (Path(), *source.files)):
        raise SymdimsError("it holds files of the input")
    earlier = Folder(target, without)
    if earlier.models and is_inside(target, source.root):  # they could as well be variants of the input's
        raise SymdimsError("it lies inside the input and holds models; remove it, or choose a new folder")
    ours = {*source.files, *(file for model in source.models for file in earlier.models.get(model, ()))}
    if foreign := [file for file in earlier.files if file not in ours and not is_hidden(file)]:
        raise SymdimsError(f"it holds {foreign[0]}, which the input does not; choose a new or empty folder")
    return [file for file in earlier.files if file in ours and real(target / file.parent) == inside / file.parent]


class FolderDraft:
    def __init__(self, source: Folder, root: Path, target: Path, in_place: bool) -> None:
        self._source, self._root, self._target, self._in_place = source, root, target, in_place
        self._unchanged: list[Path] = []

    def write(self, group: Mapping[Path, ir.Model | None]) -> dict[Path, str]:
        """Write one of the source's groups, and copy its models that are None. Returns why others were copied too."""
        data = self._source.models
        files = {file for model in group for file in data[model]}
        unchanged = [path for path, model in group.items() if model is None]
        sealed = {file for file in files if file.suffix.lower() in _CHECKPOINTS}
        copied = sealed.union(*(data[model] for model in unchanged))
        for file in *unchanged, *copied:
            self._copy(file)
        shared = SharedData({self._root / file for file in copied}, {self._root / file for file in sealed})
        with reporting("write", self._target):
            for path, model in group.items():
                if model is None:
                    continue
                sources = {self._place(file): self._source.root / file for file in data[path]}
                try:
                    shared.write(model, self._place(path), sources, self._spare(path))
                except SymdimsError as error:  # Its original needs the old data, so the group starts again.
                    for file in {*files, *group}:
                        (self._root / file).unlink(missing_ok=True)
                    for each in group:
                        self._spare(each).unlink(missing_ok=True)
                    return {path: f"cannot write it: {error}", **self.write({**group, path: None})}
            for file in files:
                if DATA_NAME.fullmatch(file.name):  # A loader may ask for it although no tensor is left in it.
                    self._place(file).touch()
        self._unchanged += unchanged
        return {}

    def copy_rest(self) -> tuple[list[Path], dict[Path, str]]:
        """Returns the files that were copied, and why others were left out."""
        if self._in_place:
            return [], {}
        with reporting("write", self._target):
            files, stale = self._source.rest(self._unchanged)
            for folder in self._source.folders:
                (self._root / folder).mkdir(parents=True, exist_ok=True)
        for file in files:
            self._copy(file)
        return files, dict.fromkeys(stale, "weights that no model of the result uses") | self._source.left_out

    def _copy(self, file: Path) -> None:
        with reporting("copy", source := self._source.root / file):
            shutil.copyfile(source, copy := self._place(file))
            if source.stat().st_mode & stat.S_IXUSR:  # Otherwise the umask decides: a cache's blobs are read-only.
                mode = copy.stat().st_mode
                copy.chmod(mode | (mode & 0o444) >> 2)

    def _place(self, file: Path) -> Path:
        (self._root / file).parent.mkdir(parents=True, exist_ok=True)
        return self._root / file

    def _spare(self, model: Path) -> Path:
        names = (model.with_name(f"{model.name}.{n}.data" if n else f"{model.name}.data") for n in itertools.count())
        return self._root / next(name for name in names if not os.path.lexists(self._source.root / name))

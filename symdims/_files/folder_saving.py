"""Write the counterpart of a folder, wholly or not at all.

Its data files keep their names, since loaders ask for them by name.
"""

import contextlib
import hashlib
import os
import shutil
import stat
import tempfile
from collections.abc import Collection, Hashable, Iterator, Mapping
from pathlib import Path

import onnx_ir as ir

from symdims._errors import SymdimsError
from symdims._files.errors import reporting
from symdims._files.folders import DATA_NAME, Folder, is_hidden
from symdims._files.formats import MODEL_SUFFIXES, is_model
from symdims._files.loading import load
from symdims._files.paths import is_inside, is_same, nearest_existing_parent, real
from symdims._files.saving import data_names, once_path
from symdims._files.staging import staged_folder
from symdims._files.writing import Writer, append

_CHECKPOINTS = (".safetensors", ".gguf")  # Data files that other programs read too, and that have a layout to keep.
_CHUNK_BYTES = 2**20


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
        path = target / folder
        if path.is_symlink() or (path.exists() and not path.is_dir()):
            raise SymdimsError(f"{path} is a link or a file, where the result has a folder")
    for file in files:
        if (target / file).is_dir():
            raise SymdimsError(f"{target / file} is a folder, where the result has a file")
    for path in (target / model for model in source.models):
        if path.is_file() and not path.is_symlink() and not os.access(path, os.W_OK):
            raise SymdimsError(f"{path} is read-only")


def _earlier_result(source: Folder, target: Path, without: Collection[Path]) -> list[Path]:
    """Return the files to replace. Others are not ours to delete, and a loader could mistake them for ours."""
    if not target.exists():
        return []
    inside = real(target)
    if any(is_inside(source.root / file, target) for file in (Path(), *source.files)):
        raise SymdimsError("it holds files of the input")
    earlier = Folder(target, without)
    if earlier.models and is_inside(target, source.root):  # they could as well be variants of the input's
        raise SymdimsError("it lies inside the input and holds models; remove it, or choose a new folder")
    models = [*source.models, *(once_path(model) for model in source.models if _has_once(target / model))]
    ours = {*source.files, *models, *(file for model in models for file in earlier.models.get(model, ()))}
    foreign = [file for file in earlier.files if file not in ours and not is_hidden(file)]
    if foreign:
        raise SymdimsError(f"it holds {foreign[0]}, which the input does not; choose a new or empty folder")
    return [file for file in earlier.files if file in ours and real(target / file.parent) == inside / file.parent]


def _has_once(path: Path) -> bool:
    """Return whether `path` holds a step model that reads from the once model beside it."""
    if not (once_path(path).is_file() and is_model(path)):
        return False
    return any((value.name or "").startswith("once.") for value in load(path).graph.inputs)


class FolderDraft:
    """The result while it is being written, in a hidden folder."""

    def __init__(self, source: Folder, root: Path, target: Path, in_place: bool) -> None:
        self._source, self._root, self._target, self._in_place = source, root, target, in_place
        self._unchanged: list[Path] = []

    def write(self, group: Mapping[Path, ir.Model | None], once: Mapping[Path, ir.Model]) -> dict[Path, str]:
        """Write one of the source's groups, and copy its models that are None. Returns why others were copied too.

        `once` has the once model for each step model that needs one.
        """
        data = self._source.models
        files = {file for model in group for file in data[model]}
        unchanged = [path for path, model in group.items() if model is None]
        sealed = {file for file in files if file.suffix.lower() in _CHECKPOINTS}
        copied = sealed.union(files & self._source.frozen_data, *(data[model] for model in unchanged))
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
                    if path in once:
                        shared.write(once[path], self._place(once_path(path)), sources, self._spare(once_path(path)))
                except SymdimsError as error:  # Its original needs the old data, so the group starts again.
                    written = [*group, *map(once_path, once)]
                    for file in {*files, *written}:
                        (self._root / file).unlink(missing_ok=True)
                    for each in written:
                        self._spare(each).unlink(missing_ok=True)
                    return {path: f"cannot write it: {error}", **self.write({**group, path: None}, once)}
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
        source = self._source.root / file
        with reporting("copy", source):
            copy = self._place(file)
            shutil.copyfile(source, copy)
            if source.stat().st_mode & stat.S_IXUSR:  # Otherwise the umask decides: a cache's blobs are read-only.
                mode = copy.stat().st_mode
                copy.chmod(mode | (mode & 0o444) >> 2)

    def _place(self, file: Path) -> Path:
        (self._root / file).parent.mkdir(parents=True, exist_ok=True)
        return self._root / file

    def _spare(self, model: Path) -> Path:
        """Return a free name for the new tensors of a model that has no data file to take them."""
        return self._root / next(name for name in data_names(model) if not os.path.lexists(self._source.root / name))


class SharedData:
    """The data files of a group of models. What they have in common is written once."""

    def __init__(self, copied: Collection[Path], sealed: Collection[Path]) -> None:
        """The `copied` files have their old contents at the old offsets. To the `sealed` ones nothing may be added."""
        self._copied, self._sealed = copied, sealed
        self._offsets: dict[tuple[Path, Hashable], int] = {}

    def write(self, model: ir.Model, path: Path, sources: Mapping[Path, Path], spare: Path) -> None:
        """`sources` has the original of each data file. `spare` takes new tensors if none of these can."""
        writer = Writer(model)
        successors = {real(source): file for file, source in sorted(sources.items(), reverse=True)}
        # Files are split to stay under a browser's limit, so a new tensor goes where dropped ones left most room.
        room = {}
        for file, source in sorted(sources.items()):
            if file not in self._sealed:
                room[file] = 0 if file in self._copied else source.stat().st_size

        def home_of(tensor: ir.TensorProtocol) -> Path | None:
            """Return the new counterpart of the file that a tensor came from."""
            if not isinstance(tensor, ir.ExternalTensor):
                return None
            return successors.get(real(Path(tensor.path)))

        for tensor in writer.tensors:
            home = home_of(tensor)
            if home in room:
                room[home] -= tensor.nbytes

        def store(tensor: ir.TensorProtocol) -> tuple[str, int]:
            file = home_of(tensor)
            if file is not None and isinstance(tensor, ir.ExternalTensor):
                offset = self._carry_over(tensor, file)
            else:
                file = max(room, key=room.__getitem__, default=spare)
                room[file] = room.get(file, 0) - tensor.nbytes
                offset = self._add(tensor, file)
            return file.relative_to(path.parent).as_posix(), offset

        writer.write_with(path, store, external=bool(sources))

    def _carry_over(self, tensor: ir.ExternalTensor, file: Path) -> int:
        if file in self._copied:
            return tensor.offset or 0
        key = file, (tensor.offset, tensor.nbytes)
        if key not in self._offsets:
            self._offsets[key] = append(tensor, file)
        return self._offsets[key]

    def _add(self, tensor: ir.TensorProtocol, file: Path) -> int:
        """Models that share weights also derive equal tensors from them, which only their contents show."""
        end = file.stat().st_size if file.exists() else 0
        offset = append(tensor, file)
        digest = hashlib.sha256()
        with file.open("rb") as stream:
            stream.seek(offset)
            while chunk := stream.read(_CHUNK_BYTES):
                digest.update(chunk)
        first = self._offsets.setdefault((file, digest.digest()), offset)
        if first != offset:
            os.truncate(file, end)
        return first

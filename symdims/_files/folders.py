"""List a folder: its models, the data files of each, and the rest."""

import os
import re
from collections.abc import Collection
from pathlib import Path

from symdims._files.errors import reporting
from symdims._files.formats import MODEL_SUFFIXES
from symdims._files.loading import DataFiles, data_paths, data_used_by
from symdims._files.paths import is_among, is_inside, is_same, real

DATA_NAME = re.compile(r".+\.onnx(\.\d+)?[._]data(_\d+)?", re.IGNORECASE | re.DOTALL)


class Folder:
    """All paths but `root` are relative to it. A link counts as what it points to, as a hub cache has only links."""

    def __init__(self, root: Path, without: Collection[Path] = ()) -> None:
        self.root = root
        self.folders: list[Path] = []
        self.files: list[Path] = []
        self.left_out: dict[Path, str] = {}  # With the reason.
        self._without = [path for path in without if not is_same(path, root)]
        self._walk(Path(), [root])
        named = [file for file in self.files if file.suffix.lower() in MODEL_SUFFIXES and not is_hidden(file)]
        referred = {model: self._data_of(model) for model in named}
        all_data = set().union(*referred.values())
        self.models: dict[Path, set[Path]] = {}  # Each has its data files.
        for model, files in referred.items():
            if model not in all_data:
                self.models[model] = {file for file in files if self._may_hold_data(file, model)}
        self._leave_out_refused(all_data - self.data_files())
        self.frozen_data = self._data_of_other_models()  # Its tensors must keep their offsets.

    def data_files(self) -> set[Path]:
        return set().union(*self.models.values())

    def groups(self) -> list[list[Path]]:
        """Return the models in groups. Those that share a data file are in the same group."""
        groups: list[list[Path]] = []
        for model, files in self.models.items():
            merged = [model]
            for group in list(groups):
                if any(files & self.models[other] for other in group):
                    groups.remove(group)
                    merged += group
            groups.append(sorted(merged))
        return sorted(groups)

    def rest(self, unchanged: Collection[Path]) -> tuple[list[Path], list[Path]]:
        """Return the files that belong to no model: those to copy, and those with weights that nothing would read."""
        used = {*self.models, *self.data_files()}
        link_targets = {real(self.root / file) for file in used}
        to_copy, stale = [], []
        for file in self.files:
            if file in used:
                continue
            path = self.root / file
            # A damaged model cannot name its data, so whatever is named after it stays.
            may_be_needed = file in self.frozen_data or any(str(file).startswith(str(model)) for model in unchanged)
            # An empty data file is there because a loader asks for it.
            is_data = DATA_NAME.fullmatch(file.name) and path.stat().st_size > 0
            is_link_target = real(path) in link_targets and not path.is_symlink()
            if (is_data or is_link_target) and not may_be_needed:
                stale.append(file)
            else:
                to_copy.append(file)
        return to_copy, stale

    def _data_of_other_models(self) -> set[Path]:
        """Return the files that hold the data of a model that is only copied, such as model.onnx.bak."""
        own = {real(self.root / file) for file in (*self.models, *self.data_files())}
        others = [self.root / file for file in self.files if real(self.root / file) not in own]
        used = data_used_by(others)
        return {file for file in self.files if is_among(self.root / file, used)}

    def _walk(self, folder: Path, ancestors: list[Path]) -> None:
        with reporting("read", self.root / folder):
            entries = sorted(os.listdir(self.root / folder))
        for entry in (folder / name for name in entries):
            path = self.root / entry
            if is_among(path, self._without):
                continue
            if os.path.isfile(path):
                self.files.append(entry)
            elif not os.path.isdir(path):
                self.left_out[entry] = "not a regular file" if os.path.exists(path) else "a broken link"
            elif is_hidden(entry):  # .git holds the old weights, and .cache describes them.
                self.left_out[entry] = "a hidden folder"
            elif any(is_inside(ancestor, path) for ancestor in ancestors):
                self.left_out[entry] = "a link to a folder that holds it"
            else:
                self.folders.append(entry)
                self._walk(entry, [*ancestors, path])

    def _may_hold_data(self, file: Path, model: Path) -> bool:
        path = self.root / file
        return is_inside(path, self.root) or DataFiles(self.root / model).admits(path)

    def _leave_out_refused(self, refused: Collection[Path]) -> None:
        """Loading refuses data from outside, so it must not reach the output as a copy either, under any name."""
        needed = {*self.models, *self.data_files()}
        for file in *refused, *self.files:
            if file not in needed and any(is_same(self.root / file, self.root / each) for each in refused):
                self.left_out[file] = "data that lies outside the folder"
        self.files = [file for file in self.files if file not in self.left_out]

    def _data_of(self, model: Path) -> set[Path]:
        """Return the existing data files that a model names by a path within the folder. Loading refuses others."""
        path = self.root / model
        files = set()
        for data in data_paths(path):
            if not data.is_relative_to(path.parent):
                continue
            file = Path(os.path.normpath(model.parent / data.relative_to(path.parent)))
            if not file.anchor and ".." not in file.parts and os.path.isfile(self.root / file):
                files.add(file)
        return files


def is_hidden(path: Path) -> bool:
    return path.name.startswith(".")

"""Replace a model and its data, or the files of a folder, together or not at all."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from symdims._files.paths import nearest_existing_parent
from symdims._files.signals import uninterrupted


@contextlib.contextmanager
def staged(target: Path, obsolete: Iterable[Path]) -> Iterator[Path]:
    """Yield a path to write in place of `target`. On success, it and its siblings replace `target` and `obsolete`."""
    with _scratch(nearest_existing_parent(target)) as (new, old):
        model = new / target.name
        yield model
        data = [file for file in new.iterdir() if file.name != target.name]
        moves = [(file, old / file.name) for file in obsolete]
        if moves and os.path.lexists(target):
            # The old model goes first, so that not even a power cut can pair it with the new data.
            moves.insert(0, (target, old / target.name))
        for file in (*data, model):
            _flush_to_disk(file)
            moves.append((file, target.with_name(file.name)))
        with uninterrupted():
            target.parent.mkdir(parents=True, exist_ok=True)
            _move_all(moves)


@contextlib.contextmanager
def staged_folder(target: Path, obsolete: Iterable[Path], model_suffixes: Collection[str]) -> Iterator[Path]:
    """Yield a folder to fill. On success, its files replace their namesakes in `target`, and `obsolete` there."""

    def models_last(path: Path) -> tuple[bool, Path]:
        return path.suffix.lower() in model_suffixes, path

    with _scratch(nearest_existing_parent(target / "file")) as (new, old):
        yield new
        files = []
        merged = set()  # These folders exist in the target already.
        others = []
        for path in (new, *new.rglob("*")):
            entry = path.relative_to(new)
            if path.is_file():
                _flush_to_disk(path)
                files.append(entry)
                others.append(entry)
            elif (target / entry).is_dir():
                # It is not swapped: it may be a mount point or the shell's folder, or hold a .git.
                merged.add(entry)
            else:
                others.append(entry)

        # The old models go first and the new ones come last, so that not even a power cut pairs a
        # model with the wrong data.
        moves = []
        for file in sorted({*obsolete, *files}, key=models_last, reverse=True):
            if os.path.lexists(target / file):
                (old / file).parent.mkdir(parents=True, exist_ok=True)
                moves.append((target / file, old / file))
        for entry in sorted(others, key=models_last):
            if entry.parent in merged:  # Anything deeper moves with its folder.
                moves.append((new / entry, target / entry))
        if not merged:  # The target does not exist yet.
            moves = [(new, target)]
        with uninterrupted():
            target.parent.mkdir(parents=True, exist_ok=True)
            _move_all(moves)


@contextlib.contextmanager
def _scratch(parent: Path) -> Iterator[tuple[Path, Path]]:
    """Yield folders for the new and the old files. They lie in `parent`, as renaming needs the same file system."""
    scratch = parent / f".symdims-{uuid.uuid4().hex}"
    new, old = scratch / "new", scratch / "old"
    try:
        new.mkdir(parents=True)
        old.mkdir()
        yield new, old
    finally:
        with uninterrupted():
            shutil.rmtree(scratch, ignore_errors=True)


def _flush_to_disk(path: Path) -> None:
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def _move_all(moves: list[tuple[Path, Path]]) -> None:
    """Make all the moves. If one fails, undo those before it."""
    with contextlib.ExitStack() as undo:
        for source, destination in moves:
            os.replace(source, destination)
            undo.callback(os.replace, destination, source)
        undo.pop_all()

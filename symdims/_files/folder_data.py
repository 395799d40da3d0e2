"""Write models whose data files keep their names, since loaders ask for them by name."""

import hashlib
import os
from collections.abc import Collection, Hashable, Mapping
from pathlib import Path

import onnx_ir as ir

from symdims._files.paths import real
from symdims._files.writing import Writer, append

_CHUNK_BYTES = 2**20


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
        room = {file: source.stat().st_size for file, source in sorted(sources.items()) if file not in self._sealed}
        room |= dict.fromkeys(room.keys() & self._copied, 0)
        homes = {id(t): successors.get(real(Path(t.path))) for t in writer.tensors if isinstance(t, ir.ExternalTensor)}
        for tensor in writer.tensors:
            if (home := homes.get(id(tensor))) in room:
                room[home] -= tensor.nbytes

        def store(tensor: ir.TensorProtocol) -> tuple[str, int]:
            if isinstance(tensor, ir.ExternalTensor) and (file := homes[id(tensor)]):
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
        if (key := (file, (tensor.offset, tensor.nbytes))) not in self._offsets:
            self._offsets[key] = append(tensor, file)
        return self._offsets[key]

    def _add(self, tensor: ir.TensorProtocol, file: Path) -> int:
        """Models that share weights also derive equal tensors from them, which only their contents show."""
        end = file.stat().st_size if file.exists() else 0
        offset, digest = append(tensor, file), hashlib.sha256()
        with file.open("rb") as stream:
            stream.seek(offset)
            while chunk := stream.read(_CHUNK_BYTES):
                digest.update(chunk)
        if (first := self._offsets.setdefault((file, digest.digest()), offset)) != offset:
            os.truncate(file, end)
        return first

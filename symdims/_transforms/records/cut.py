"""A cut model must give what the original's nodes compute when they are fed the inner tensors."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from symdims._transforms.records.base import Record, Run, Tensors

if TYPE_CHECKING:
    import onnx_ir as ir


@dataclass(frozen=True)
class CutRecord(Record):
    """Verification first gives the original these inputs, so its runs are the reference as they are."""

    KEY = "cut"

    inputs: Mapping[str, tuple[int | str, ...]]  # The inner tensors, with their dims before any renaming.
    dropped: tuple[str, ...]  # The inputs that only led to them.

    @classmethod
    def of(cls, inputs: Sequence[ir.Value], dropped: Sequence[ir.Value]) -> CutRecord:
        dims = {value.name or "": _dims(value.shape or ()) for value in inputs}
        return cls(dims, tuple(value.name or "" for value in dropped))

    @classmethod
    def from_json(cls, data: Any) -> CutRecord:
        return cls({name: _dims(dims) for name, dims in data["inputs"].items()}, tuple(map(str, data["dropped"])))

    def to_json(self) -> Any:
        return dataclasses.asdict(self)

    def expected(self, feed: Tensors, run: Run) -> Tensors:
        return run(feed)


def _dims(dims: Any) -> tuple[int | str, ...]:
    return tuple(dim if isinstance(dim, int) else str(dim) for dim in dims)

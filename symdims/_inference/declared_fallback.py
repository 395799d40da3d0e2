"""Where no rule can tell a shape, believe what the model declares."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from symdims._algebra.expr import Dim
from symdims._inference.declared import declared_dims, is_own_name, read_formula
from symdims._inference.names import declared_dim
from symdims._ops.tensor import Info, Tensor, Unknown


class DeclaredFallback:
    def __init__(self, input_dims: Mapping[str, Dim]) -> None:
        self.filled: dict[ir.Value, None] = {}  # the values whose declared shape was needed
        self._input_dims = input_dims
        self._meanings = dict(input_dims)
        self.unread: list[tuple[ir.Value, Info]] = []  # inferred since the last gap; most models have none

    def start_round(self) -> None:
        self._meanings, self.unread = dict(self._input_dims), []

    def _note_aliases(self, value: ir.Value, info: Info) -> None:
        """Learn what a declared name stands for, since a later declaration may fill a gap with it."""
        declared = value.shape
        if declared is None or not isinstance(info, Tensor) or info.shape is None or len(declared) != info.rank:
            return
        for stated, dim in zip(declared.dims, info.shape):
            if not isinstance(stated, int) and stated.value not in self._meanings:
                text = declared_dim(stated)
                if isinstance(text, str) and is_own_name(text, self._input_dims):
                    self._meanings[text] = dim

    def fill(self, value: ir.Value, tensor: Tensor) -> Tensor:
        declared = declared_dims(value)
        if declared is None or (tensor.shape is not None and len(declared) != tensor.rank):
            return tensor
        for earlier in self.unread:
            self._note_aliases(*earlier)
        self.unread.clear()
        derived = [Unknown() for _ in declared] if tensor.shape is None else tensor.open_dims
        dims = [self._believed(dim, stated) for dim, stated in zip(derived, declared)]
        if tensor.shape is not None and dims == list(derived):
            return tensor
        self.filled[value] = None
        return tensor.with_dims(dims)

    def _believed(self, dim: Dim | Unknown, stated: int | str | None) -> Dim | Unknown:
        if not isinstance(dim, Unknown) or dim.high is not None or stated is None:
            return dim
        meaning = stated if isinstance(stated, int) else read_formula(stated, self._meanings)
        return dim if meaning is None else meaning

"""Read the dims of a model's inputs, in which all other dims are expressed."""

from __future__ import annotations

import re

import onnx
import onnx_ir as ir

from symdims._algebra.expr import Dim, Expr, symbol
from symdims._algebra.printer import PLAIN_NAME
from symdims._graph.walks import MAP_DOMAIN
from symdims._inference.assumptions import Metadata
from symdims._inference.declared import NamePool, constant_of, declared_dims, declared_dtype, is_sequence, read_formula
from symdims._ops.tensor import VARIES, DataType, Info, Tensor, TensorSequence, Unknown

_ONE_NEW_TOKEN = re.compile(r"past_(\w+) \+ 1")


class InputDims:
    """The declared dims of the main graph's inputs, which are trusted.

    For the inputs `x: [n, ?]` and `y: ["2*n"]`, the `meanings` are `n`, a fresh symbol `x_dim_0`, and the
    formula `2*n`.
    """

    def __init__(self, model: ir.Model) -> None:
        self.meanings: dict[str, Dim] = {}  # by name, in order of appearance
        self.infos: dict[ir.Value, Info] = {}
        self._pool = NamePool(model)
        self._formulas = Metadata.read(model).formulas
        values = [value for value in model.graph.inputs if constant_of(value, model.ir_version) is None]
        self._names: set[int | str | None] = set()
        for value in values:
            self._names.update(declared_dims(value) or ())
        self._symbols: dict[str, Dim] = {}  # the names that a formula may use
        for name in self._names.difference(self._formulas):
            if isinstance(name, str) and PLAIN_NAME.fullmatch(name):
                self._symbols[name] = symbol(name)

        for value in values:
            tensor = Tensor(declared_dtype(value) or _dtype_in_map(value))
            declared = declared_dims(value)
            if declared is not None:
                tensor = tensor.with_dims(self._dim(value, dim) for dim in declared)
            self.infos[value] = TensorSequence(tensor.dtype, None, tensor) if is_sequence(value.type) else tensor

    def _dim(self, value: ir.Value, declared: int | str | None) -> Dim | Unknown:
        if isinstance(declared, int):
            return declared
        if declared is None and is_sequence(value.type):
            return VARIES
        if declared is None or self._is_misnamed_mask(declared):
            declared = self._pool.fresh(f"{value.name}_dim")
        if declared not in self.meanings:
            formula = read_formula(self._formulas.get(declared, declared), self._symbols)
            self.meanings[declared] = formula if isinstance(formula, Expr) else symbol(declared)
        return self.meanings[declared]

    def _is_misnamed_mask(self, name: str) -> bool:
        """Optimum names a mask's length `past_sequence_length + 1`, however many tokens `sequence_length` counts."""
        match = _ONE_NEW_TOKEN.fullmatch(name)
        return match is not None and match[1] in self._names


def _dtype_in_map(value: ir.Value) -> DataType | None:
    """Return the dtype of a map's values. Loading has disguised the map as an opaque type."""
    if not isinstance(value.type, ir.OpaqueType) or value.type.domain != MAP_DOMAIN:
        return None
    map_type = onnx.TypeProto.Map.FromString(bytes.fromhex(value.type.name or ""))
    return DataType(map_type.value_type.tensor_type.elem_type) or None

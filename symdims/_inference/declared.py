"""Read the types and shapes that a model declares."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

import onnx
import onnx_ir as ir

from symdims._algebra.expr import Dim, Expr, substitute, symbol, symbols
from symdims._algebra.parser import ParseError, parse
from symdims._algebra.printer import PLAIN_NAME
from symdims._graph.walks import MAP_DOMAIN
from symdims._inference.assumptions import Metadata
from symdims._inference.names import NamePool, declared_dim
from symdims._inference.table import EquivalenceTable, Source
from symdims._ops.tensor import VARIES, DataType, Info, Sequence, Tensor

_FORMULA_SIGN = re.compile(r"[()+*%,]|//| [-/] |[-/]\d+$")
_ONE_NEW_TOKEN = re.compile(r"past_(\w+) \+ 1")


def declared_dims(value: ir.Value) -> list[int | str | None] | None:
    return None if value.shape is None else [declared_dim(dim) for dim in value.shape.dims]


def declared_dtype(value: ir.Value) -> DataType | None:
    return None if value.dtype is DataType.UNDEFINED else value.dtype


def is_sequence(value_type: ir.TypeProtocol | None) -> bool:
    content = value_type.elem_type if isinstance(value_type, ir.OptionalType) else value_type
    return isinstance(content, ir.SequenceType)


def constant_of(value: ir.Value, ir_version: int) -> ir.TensorProtocol | None:
    """An initializer's tensor, unless a caller may override it. IR 3 lists every initializer as an input."""
    return value.const_value if ir_version < 4 or not value.is_graph_input() else None


def is_own_name(text: str, input_names: Collection[str]) -> bool:
    """Whether `text` names a dim in its own right: it is neither an input dim nor a formula."""
    if text in input_names or text.isdecimal():
        return False
    if PLAIN_NAME.fullmatch(text):
        return True
    return not _FORMULA_SIGN.search(text) and not any(word in input_names for word in re.split("[-/ ]", text))


def read_formula(text: str, meanings: Mapping[str, Dim]) -> Dim | None:
    """What `text` says, if it is one of the names in `meanings` or a formula of them."""
    if text in meanings:
        return meanings[text]
    try:
        formula = parse(text, meanings)
        return substitute(formula, meanings) if all(name.name in meanings for name in symbols(formula)) else None
    except (ParseError, ZeroDivisionError):
        return None


class InputDims:
    """The dims of the main graph's inputs. They are trusted, and registered first."""

    def __init__(self, model: ir.Model, pool: NamePool, table: EquivalenceTable) -> None:
        values = [value for value in model.graph.inputs if constant_of(value, model.ir_version) is None]
        texts = dict.fromkeys(dim for value in values for dim in declared_dims(value) or () if isinstance(dim, str))
        formulas = Metadata.read(model).formulas
        plain: dict[str, Dim] = {t: symbol(t) for t in texts if PLAIN_NAME.fullmatch(t) and t not in formulas}
        self.meanings: dict[str, Dim] = {}  # by name, in order of appearance
        self.infos: dict[ir.Value, Info] = {}
        for value in values:
            dims: list[Dim] = []
            for dim in declared_dims(value) or ():
                if dim is None and is_sequence(value.type):
                    dims.append(VARIES)  # type: ignore[arg-type]
                elif isinstance(dim, int):
                    dims.append(dim)
                else:
                    text = dim if dim and not _is_misnamed_mask(dim, texts) else pool.fresh(f"{value.name}_dim")
                    if text not in self.meanings:
                        formula = read_formula(formulas.get(text, text), plain)
                        self.meanings[text] = formula if isinstance(formula, Expr) else symbol(text)
                    dims.append(self.meanings[text])
            tensor = Tensor(declared_dtype(value) or _dtype_in_map(value), None if value.shape is None else tuple(dims))
            self.infos[value] = Sequence(tensor.dtype, None, tensor) if is_sequence(value.type) else tensor
        for text, meaning in self.meanings.items():
            if meaning == symbol(text):
                table.register(symbol(text), Source.INPUT)


def _dtype_in_map(value: ir.Value) -> DataType | None:
    """That of the values of a map, which loading has disguised as an opaque type."""
    if not isinstance(value.type, ir.OpaqueType) or value.type.domain != MAP_DOMAIN:
        return None
    code = onnx.TypeProto.Map.FromString(bytes.fromhex(value.type.name or "")).value_type.tensor_type.elem_type
    return DataType(code) if code else None


def _is_misnamed_mask(text: str, input_names: Collection[str]) -> bool:
    """Optimum names a mask's length `past_sequence_length + 1`, however many tokens `sequence_length` counts."""
    match = _ONE_NEW_TOKEN.fullmatch(text)
    return match is not None and match[1] in input_names

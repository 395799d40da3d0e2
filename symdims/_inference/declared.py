"""Read the types, shapes and dim names that a model declares."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping

import onnx_ir as ir

from symdims._algebra.expr import Dim, substitute, symbols
from symdims._algebra.parser import ParseError, parse
from symdims._algebra.printer import PLAIN_NAME
from symdims._graph.walks import defined_values
from symdims._ops.tensor import DataType, Info, Tensor, Unknown

DeclaredDim = int | str | None

_PLACEHOLDERS = frozenset([None, "", "?", "None", "-1"])
_WORD = re.compile(r"\w+")
_FORMULA_SIGN = re.compile(r"[()+*%,]|//| [-/] |[-/]\d+$")


def declared_dim(dim: int | ir.SymbolicDim) -> DeclaredDim:
    """Return the number or name that `dim` states, or None for each of the ways to write "unknown"."""
    if isinstance(dim, int):
        return dim if dim >= 0 else None
    return None if dim.value in _PLACEHOLDERS else dim.value


def declared_dims(value: ir.Value) -> list[DeclaredDim] | None:
    if value.shape is None:
        return None
    return list(map(declared_dim, value.shape.dims))


def declared_dtype(value: ir.Value) -> DataType | None:
    return None if value.dtype is DataType.UNDEFINED else value.dtype


def declares_more(value: ir.Value, tensor: Tensor) -> bool:
    """Return whether `value` declares a rank or a number that is not proved of `tensor`."""
    declared = declared_dims(value)
    if declared is None:
        return False
    if tensor.shape is None or len(declared) != tensor.rank:
        return True
    return any(isinstance(size, int) and size != dim for size, dim in zip(declared, tensor.shape))


def is_sequence(value_type: ir.TypeProtocol | None) -> bool:
    """Return whether this is the type of a sequence, or of an optional one."""
    if isinstance(value_type, ir.OptionalType):
        value_type = value_type.elem_type
    return isinstance(value_type, ir.SequenceType)


def constant_of(value: ir.Value, ir_version: int) -> ir.TensorProtocol | None:
    """Return an initializer's tensor, unless a caller may override it."""
    # IR version 3 lists every initializer as an input.
    if ir_version >= 4 and value.is_graph_input():
        return None
    return value.const_value


def is_own_name(text: str, input_names: Collection[str]) -> bool:
    """Return whether `text` names a dim in its own right: it is neither an input dim nor a formula."""
    if text in input_names or text.isdecimal():
        return False
    if PLAIN_NAME.fullmatch(text):
        return True
    return not _FORMULA_SIGN.search(text) and set(re.split("[-/ ]", text)).isdisjoint(input_names)


def read_formula(text: str, meanings: Mapping[str, Dim]) -> Dim | None:
    """Return the dim that `text` stands for, if it is one of the names in `meanings` or a formula of them."""
    if text in meanings:
        return meanings[text]
    try:
        formula = parse(text, meanings)
        if all(name.name in meanings for name in symbols(formula)):
            return substitute(formula, meanings)
    except (ParseError, ZeroDivisionError):
        pass
    return None


class NamePool:
    """Hands out names that no dim of `model` has or mentions. The model is read when the first is needed."""

    def __init__(self, model: ir.Model, reserved: Iterable[str] = ()) -> None:
        self._model = model
        self._reserved = list(reserved)
        self._taken: set[str] | None = None
        self._counts: Counter[str] = Counter()

    def fresh(self, stem: str) -> str:
        """Return an unused identifier that starts with `stem`, such as `nonzero_0`."""
        if self._taken is None:
            self._taken = self._names_in_use()
        stem = re.sub(r"\W+|^(?=\d)", "_", stem[-40:], flags=re.ASCII)
        while (name := f"{stem}_{self._counts[stem]}") in self._taken:
            self._counts[stem] += 1
        self._taken.add(name)
        return name

    def _names_in_use(self) -> set[str]:
        texts = set(self._reserved)
        for graph in (self._model.graph, *(function.graph for function in self._model.functions.values())):
            for value in defined_values(graph):
                for dim in value.shape or ():
                    if not isinstance(dim, int) and dim.value:
                        texts.add(dim.value)
        return texts.union(*map(_WORD.findall, texts))


class DeclaredFallback:
    """Believes the model's declared shape where no rule can tell one.

    A declaration may use a name that an earlier one introduced. If a value inferred as `[2*n]` declares
    `["k"]`, then a custom operator's output that declares `["k"]` is `[2*n]` too.
    """

    def __init__(self, input_dims: Mapping[str, Dim]) -> None:
        self.believed: dict[ir.Value, None] = {}  # the values whose declared shape was needed, in order
        self._input_dims = input_dims
        self.start_round()

    def start_round(self) -> None:
        self._meanings = dict(self._input_dims)
        # The names on these values are only read once a declaration is needed, which in most models is never.
        self.unread: list[tuple[ir.Value, Info]] = []

    def complete(self, value: ir.Value, tensor: Tensor) -> Tensor:
        """Return `tensor`, with what `value` declares in place of an unknown rank or unknown dims."""
        declared = declared_dims(value)
        if declared is None or (tensor.shape is not None and len(declared) != tensor.rank):
            return tensor
        for earlier in self.unread:
            self._learn_names(*earlier)
        self.unread.clear()
        dims = []
        for axis, stated in enumerate(declared):
            dim = Unknown() if tensor.shape is None else tensor.open_dims[axis]
            if isinstance(dim, Unknown) and dim.high is None:
                meaning = read_formula(stated, self._meanings) if isinstance(stated, str) else stated
                if meaning is not None:
                    dim = meaning
            dims.append(dim)
        if tuple(dims) == tensor.shape:
            return tensor
        self.believed[value] = None
        return tensor.with_dims(dims)

    def _learn_names(self, value: ir.Value, info: Info) -> None:
        declared = declared_dims(value)
        if declared is None or not isinstance(info, Tensor) or info.shape is None or len(declared) != info.rank:
            return
        for name, dim in zip(declared, info.shape):
            if isinstance(name, str) and name not in self._meanings and is_own_name(name, self._input_dims):
                self._meanings[name] = dim

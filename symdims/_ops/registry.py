"""One record for each operator holds all that symdims knows about it.

The module of an operator's family fills the record, with decorators that stand side by side:

    @rule("LpNormalization", known=form(1, axis=ANY, p=ANY))
    def lp_normalization(op, x): ...

    @axis_map("LpNormalization")
    def lp_normalization_axes(op, y, x): ...
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from enum import Flag, auto
from typing import Any, NamedTuple, TypeVar

import onnx_ir as ir

from symdims._graph.walks import op_name
from symdims._ops.op import Op
from symdims._ops.tensor import DataType, Info, Tensor, UnknownRank

Function = TypeVar("Function", bound=Callable[..., Any])

MICROSOFT = "com.microsoft"
OPAQUE = None  # This is the `kind` of a node that no rewrite may match.
ANY, FLAG = None, (0, 1)  # An attribute may have any value, or only 0 and 1. A node may have any number of inputs.


class Trait(Flag):
    """A trait is a property that rewrites or the cost model rely on."""

    NONE = 0
    NO_MACS = auto()  # It does no multiply-adds. Only an operator without an axis map has to say so.
    ELEMENTWISE = auto()
    BROADCASTS = auto()  # It is element-wise, and has several operands.
    VARIADIC = auto()
    COMMUTATIVE = auto()
    MOVES = auto()  # Each element of the result is one of the first input.
    KEEPS_ORDER = auto()  # The result has the elements of the first input, in their order.
    RESHAPES = auto()
    REPEATS = auto()
    RANDOM = auto()


class KnownForm(NamedTuple):
    """The rewrites understand these inputs and attributes. They leave any other node alone, so a new opset is safe."""

    max_inputs: int | None
    attributes: Mapping[str, Container[int] | None]


def form(max_inputs: int | None = 2, /, **attributes: Container[int] | None) -> KnownForm:
    """Describe a known form by the values that each attribute may have."""
    return KnownForm(max_inputs, attributes)


class OpFunction:
    """Calls `function(op, *inputs)` with as many inputs as it takes, and None for those that a node leaves out."""

    def __init__(self, function: Callable[..., Any]) -> None:
        kinds = [parameter.kind for parameter in inspect.signature(function).parameters.values()]
        self._function = function
        self._arity = sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds) - 1
        self._is_variadic = inspect.Parameter.VAR_POSITIONAL in kinds

    def __call__(self, op: Op, inputs: Sequence[Info | None]) -> Any:
        if not self._is_variadic:
            inputs = inputs[: self._arity]
        missing = [None] * (self._arity - len(inputs))
        return self._function(op, *inputs, *missing)


@dataclass
class Operator:
    """This is the record of one operator. The defaults claim nothing, and so are always safe."""

    shape_rule: OpFunction | None = None
    axis_map: OpFunction | None = None
    macs: OpFunction | None = None  # If there is none, the axis map gives the multiply-adds.
    known: KnownForm = form()  # noqa: RUF009
    traits: Trait = Trait.NONE


OPERATORS: dict[tuple[str, str], Operator] = {}
_UNLISTED = Operator()


def operator_of(node: ir.Node) -> Operator:
    return OPERATORS.get((node.domain, node.op_type), _UNLISTED)


def having(trait: Trait) -> tuple[str, ...]:
    """Return the standard operators that have `trait`."""
    return tuple(op_type for (domain, op_type), record in OPERATORS.items() if trait in record.traits and not domain)


def is_barrier(node: ir.Node) -> bool:
    """Return whether a guard put `node` in the way of a faulty fusion. It does nothing, but must stay."""
    return node.op_type == "Concat" and len(node.inputs) == 1 and (node.name or "").startswith("symdims/guard/")


def kind(node: ir.Node | None) -> str | None:
    """Return the operator of `node` as rewrites match it, or OPAQUE if the node is not of the known form."""
    if node is None or is_barrier(node):
        return OPAQUE
    max_inputs, attributes = operator_of(node).known
    for name, attribute in node.attributes.data.items():
        values = attributes.get(name, ())
        if values is not ANY and attribute.value not in values:
            return OPAQUE
    if max_inputs is not ANY and any(node.inputs[max_inputs:]):
        return OPAQUE
    return op_name(node)


def declare(
    *op_types: str, domain: str = "", known: KnownForm | None = None, traits: Trait = Trait.NONE
) -> list[Operator]:
    """Add a known form or traits to the records of these operators, and return the records."""
    records = [OPERATORS.setdefault((domain, op_type), Operator()) for op_type in op_types]
    for record in records:
        record.known = known or record.known
        record.traits |= traits
    return records


def _setting(field: str, records: list[Operator]) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        wrapped = OpFunction(function)
        for record in records:
            setattr(record, field, wrapped)
        return function

    return register


def rule(*op_types: str, **facts: Any) -> Callable[[Function], Function]:
    """Register the shape rule `function(op, *inputs)`, which returns the output or a sequence of outputs.

    The keywords are those of `declare`. The function must be pure, because the engine reuses its answer for nodes
    with equal attributes and inputs.
    """
    return _setting("shape_rule", declare(*op_types, **facts))


def contrib(
    *op_types: str, dtypes: tuple[int | DataType, ...] = (0,), domain: str = MICROSOFT, **facts: Any
) -> Callable[[Function], Function]:
    """Register the shape rule of one of ONNX Runtime's own operators.

    onnx cannot be asked about these, so `dtypes` types the outputs if the rule needs a rank that is unknown. Each
    entry is a dtype, or the position of the input that has it. The last one also serves further outputs.
    """

    def register(function: Function) -> Function:
        @functools.wraps(function)
        def typed(op: Op, *inputs: Any) -> Any:
            try:
                return function(op, *inputs)
            except UnknownRank:
                sources = (dtypes + dtypes[-1:] * op.output_count)[: op.output_count]
                return [Tensor(each if isinstance(each, DataType) else inputs[each].dtype) for each in sources]

        rule(*op_types, domain=domain, **facts)(typed)
        return function

    return register


def axis_map(*op_types: str, domain: str = "") -> Callable[[Function], Function]:
    """Register `function(op, first_output, *inputs)`, which returns `AxisSpec`, or None if the node mixes all axes."""
    return _setting("axis_map", declare(*op_types, domain=domain))


def macs(*op_types: str, domain: str = "") -> Callable[[Function], Function]:
    """Register `function(op, first_output, *inputs)`, which counts multiply-adds where no axis map always does."""
    return _setting("macs", declare(*op_types, domain=domain))


def nth(inputs: Sequence[Tensor | None], index: int) -> Tensor | None:
    """Return an optional input, or None if the node has fewer."""
    return inputs[index] if index < len(inputs) else None

"""Check the nodes of a plan against their schemas, before any of them is built."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir

from symdims._inference.result import Inference
from symdims._ops.tensor import DataType
from symdims._ort.targets import Target
from symdims._rewriter.plan import Operand, Output, Plan, Planned, in_form_of_opset

# The schemas say this only in words: before opset 11, these operators count their axes from the front alone.
_NEGATIVE_AXES_OPSET = 11
_AXES_FROM_FRONT = {"Flatten": "axis", "Squeeze": "axes", "Unsqueeze": "axes"}


class _Parameter(NamedTuple):
    type_variable: str
    dtypes: frozenset[DataType]  # of the tensors that it takes
    takes_sequences: bool


class _Signature(NamedTuple):
    """The part of an operator's schema that is checked. To ask onnx for it each time would be slow."""

    inputs: list[_Parameter]
    outputs: list[_Parameter]
    input_counts: range
    attributes: frozenset[str]


class PlannedNodes:
    """The new nodes of one plan, with the element type of each one's first output."""

    def __init__(self, plan: Plan, inferred: Inference, opset: int, target: Target) -> None:
        self._inferred, self._opset, self._target = inferred, opset, target
        self._outputs: dict[Planned, list[DataType | None]] = {}
        self.violation: str | None = None  # the first thing that the opset forbids
        # A plan can be as deep as a whole network, which is too deep for recursion.
        pending = _nodes_among(plan.replacements.values())
        while pending:
            planned = pending[-1]
            unchecked = [source for source in _nodes_among(planned.inputs) if source not in self._outputs]
            if unchecked:
                pending += unchecked
            elif pending.pop() not in self._outputs:
                self._outputs[planned] = self._check(planned)

    def __iter__(self) -> Iterator[tuple[Planned, DataType | None]]:
        return ((planned, dtypes[0]) for planned, dtypes in self._outputs.items())

    def _dtype_of(self, operand: Operand | None) -> DataType | None:
        if operand is None:
            return None
        if isinstance(operand, Planned):
            return self._outputs[operand][0]
        if isinstance(operand, Output):
            return self._outputs[operand.node][operand.position]
        if isinstance(operand, ir.Value):
            return self._inferred[operand].dtype
        dtype = operand.dtype
        return dtype if isinstance(dtype, DataType) else DataType.from_numpy(dtype)

    def _check(self, planned: Planned) -> list[DataType | None]:
        """Note a violation, and return the element types of the outputs."""
        operands, attributes = in_form_of_opset(planned, self._opset)
        attributes = {name: plain_value(value) for name, value in attributes.items()}
        dtypes = [self._dtype_of(operand) for operand in operands]
        signature = None if "." in planned.op else _signature(planned.op, self._opset)
        if signature is None:
            is_fused = self._opset in self._target.operators.get(planned.op, ())
            if not ("." in planned.op or planned.restates or is_fused):
                self._note(planned, "does not exist")
            return [None] * planned.output_count

        if len(operands) not in signature.input_counts:
            self._note(planned, f"does not take {len(operands)} inputs")
        for name in attributes.keys() - signature.attributes:
            self._note(planned, f"has no attribute {name}")
        if self._opset < _NEGATIVE_AXES_OPSET and _has_negative_axis(planned.op, attributes):
            self._note(planned, "takes no negative axis")

        bound: dict[str, DataType] = {}
        for position, dtype in enumerate(dtypes if signature.inputs else ()):
            parameter = _at(signature.inputs, position)
            if dtype is not None:
                bound.setdefault(parameter.type_variable, dtype)
                if dtype not in parameter.dtypes and not parameter.takes_sequences:
                    self._note(planned, f"does not take {dtype.name.lower()}")
        if planned.op == "Cast":
            return [DataType(attributes["to"])]
        return [_output_dtype(_at(signature.outputs, position), bound) for position in range(planned.output_count)]

    def _note(self, planned: Planned, fault: str) -> None:
        self.violation = self.violation or f"{planned.op} {fault} at opset {self._opset}"


def _nodes_among(operands: Iterable[Operand | None]) -> list[Planned]:
    nodes = []
    for operand in operands:
        if isinstance(operand, Planned):
            nodes.append(operand)
        elif isinstance(operand, Output):
            nodes.append(operand.node)
    return nodes


def plain_value(attribute: Any) -> Any:
    """A plan may hold an attribute's value, or the attribute of an old node."""
    return attribute.value if isinstance(attribute, ir.Attr) else attribute


def _at(parameters: Sequence[_Parameter], position: int) -> _Parameter:
    """The last parameter may be variadic."""
    return parameters[min(position, len(parameters) - 1)]


def _output_dtype(parameter: _Parameter, bound: Mapping[str, DataType]) -> DataType | None:
    if len(parameter.dtypes) == 1:
        return next(iter(parameter.dtypes))
    return bound.get(parameter.type_variable)


def _has_negative_axis(op: str, attributes: Mapping[str, Any]) -> bool:
    axes = attributes.get(_AXES_FROM_FRONT.get(op, ""), ())
    if isinstance(axes, int):
        return axes < 0
    return any(axis < 0 for axis in axes)


@cache
def _signature(op: str, opset: int) -> _Signature | None:
    if not onnx.defs.has(op, opset):
        return None
    schema = onnx.defs.get_schema(op, opset)
    return _Signature(
        inputs=[_parameter(formal) for formal in schema.inputs],
        outputs=[_parameter(formal) for formal in schema.outputs],
        input_counts=range(schema.min_input, schema.max_input + 1),
        attributes=frozenset(schema.attributes),
    )


def _parameter(formal: onnx.defs.OpSchema.FormalParameter) -> _Parameter:
    types = formal.types
    dtypes = frozenset(dtype for dtype in DataType if f"tensor({dtype.name.lower()})" in types)
    return _Parameter(formal.type_str, dtypes, takes_sequences=not dtypes)

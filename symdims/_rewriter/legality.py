"""Check the nodes of a plan against their schemas, before any of them is built."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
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
    """This is a formal input or output of an operator."""

    type_variable: str
    dtypes: frozenset[DataType]  # This is empty if it takes no tensors, but sequences.


class _Signature(NamedTuple):
    """This is the part of a schema that we check. To ask onnx for it each time would be slow."""

    inputs: list[_Parameter]
    outputs: list[_Parameter]
    input_counts: range
    attributes: frozenset[str]


class PlannedNodes:
    """This finds the element types of a plan's new nodes, and the first thing that the opset forbids."""

    def __init__(self, plan: Plan, inferred: Inference, opset: int, target: Target) -> None:
        self._inferred = inferred
        self._opset = opset
        self._target = target
        self.output_dtypes: dict[Planned, list[DataType | None]] = {}
        self.violation: str | None = None
        # A plan can be as deep as a whole network, which is too deep for recursion.
        pending = _nodes_among(plan.replacements.values())
        while pending:
            planned = pending[-1]
            unchecked = [source for source in _nodes_among(planned.inputs) if source not in self.output_dtypes]
            if unchecked:
                pending += unchecked
            elif pending.pop() not in self.output_dtypes:
                self.output_dtypes[planned] = self._check(planned)

    def _dtype_of(self, operand: Operand | None) -> DataType | None:
        if operand is None:
            return None
        if isinstance(operand, Planned):
            return self.output_dtypes[operand][0]
        if isinstance(operand, Output):
            return self.output_dtypes[operand.node][operand.position]
        if isinstance(operand, ir.Value):
            return self._inferred[operand].dtype
        if isinstance(operand.dtype, DataType):
            return operand.dtype
        return DataType.from_numpy(operand.dtype)

    def _check(self, planned: Planned) -> list[DataType | None]:
        """Note a violation, and return the element types of the outputs."""
        operands, attributes = in_form_of_opset(planned, self._opset)
        signature = _signature(planned.op, self._opset)
        if signature is None:
            is_fused = self._opset in self._target.operators.get(planned.op, ())
            if not ("." in planned.op or planned.clone_of or is_fused):
                self._note(planned, "does not exist")
            return [None] * planned.output_count

        if len(operands) not in signature.input_counts:
            self._note(planned, f"does not take {len(operands)} inputs")
        for name in attributes.keys() - signature.attributes:
            self._note(planned, f"has no attribute {name}")
        if self._opset < _NEGATIVE_AXES_OPSET and _has_negative_axis(planned.op, attributes):
            self._note(planned, "takes no negative axis")

        bound: dict[str, DataType] = {}
        for position, dtype in enumerate(map(self._dtype_of, operands)):
            if dtype is not None and signature.inputs:
                parameter = _at(signature.inputs, position)
                bound.setdefault(parameter.type_variable, dtype)
                if dtype not in parameter.dtypes and parameter.dtypes:
                    self._note(planned, f"does not take {dtype.name.lower()}")
        if planned.op == "Cast":
            return [DataType(plain_value(attributes["to"]))]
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
    if isinstance(attribute, ir.Attr):
        return attribute.value
    return attribute


def _at(parameters: Sequence[_Parameter], position: int) -> _Parameter:
    """The last parameter may be variadic."""
    return parameters[min(position, len(parameters) - 1)]


def _output_dtype(parameter: _Parameter, bound: Mapping[str, DataType]) -> DataType | None:
    if len(parameter.dtypes) == 1:
        return next(iter(parameter.dtypes))
    return bound.get(parameter.type_variable)


def _has_negative_axis(op: str, attributes: Mapping[str, Any]) -> bool:
    axes = plain_value(attributes.get(_AXES_FROM_FRONT.get(op, ""), ()))
    if isinstance(axes, int):
        return axes < 0
    return any(axis < 0 for axis in axes)


@cache
def _signature(op: str, opset: int) -> _Signature | None:
    if not onnx.defs.has(op, opset):  # This holds for every operator with a domain.
        return None
    schema = onnx.defs.get_schema(op, opset)
    return _Signature(
        inputs=list(map(_parameter, schema.inputs)),
        outputs=list(map(_parameter, schema.outputs)),
        input_counts=range(schema.min_input, schema.max_input + 1),
        attributes=frozenset(schema.attributes),
    )


def _parameter(formal: onnx.defs.OpSchema.FormalParameter) -> _Parameter:
    types = formal.types
    dtypes = frozenset(dtype for dtype in DataType if f"tensor({dtype.name.lower()})" in types)
    return _Parameter(formal.type_str, dtypes)

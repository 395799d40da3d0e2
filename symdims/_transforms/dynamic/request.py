"""Check which axes the user wants freed, and tell the batches from the lengths."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple, TypeAlias

import onnx_ir as ir

from symdims._algebra.printer import PLAIN_NAME
from symdims._errors import SymdimsError
from symdims._inference.declared import declared_dims

DynamicAxes: TypeAlias = "Mapping[str, Mapping[int, str] | Sequence[int]]"
AxisNames: TypeAlias = dict[str, dict[int, str]]  # For example, {"x": {0: "batch"}}.
EVERY_INPUT = ""  # No value has this name, so the command line's `--dynamic batch` can use it.
_LENGTH = re.compile("seq|len|time|step|frame|token|sample|past|total|height|width|^[sthw]$", re.IGNORECASE)
_EXAMPLE = '{"x": {0: "batch"}}'


class AxesRequest(NamedTuple):
    """The axes to free in one model, and the exported size of each name."""

    names: AxisNames
    batches: dict[str, int]
    lengths: dict[str, int]

    @property
    def sizes(self) -> dict[str, int]:
        return self.batches | self.lengths

    def only(self, *wanted: str) -> AxisNames:
        """Return the axes that have one of the `wanted` names."""
        found: AxisNames = {}
        for value, axes in self.names.items():
            for axis, name in axes.items():
                if name in wanted:
                    found.setdefault(value, {})[axis] = name
        return found


def checked_axes(dynamic_axes: Any) -> AxisNames:
    """Check the user's argument and name each axis. In a list, axis 0 is the batch."""
    if not isinstance(dynamic_axes, Mapping):
        raise SymdimsError(f"dynamic_axes is a mapping such as {_EXAMPLE}, not {type(dynamic_axes).__name__}")
    names: AxisNames = {}
    for value, axes in dynamic_axes.items():
        if not isinstance(value, str) or not isinstance(axes, Mapping | list | tuple):
            raise SymdimsError(f"dynamic_axes maps names to axes, as in {_EXAMPLE}, and not {value!r} to {axes!r}")
        for axis in axes:
            if isinstance(axis, bool) or not isinstance(axis, Integral):
                raise SymdimsError(f"{axis!r} is no axis of {value!r}: an axis is a whole number")
            name = "batch"
            if isinstance(axes, Mapping):
                name = axes[axis]
            elif axis:
                name = re.sub(r"\W|^(?=\d)", "_", f"{value}_dim_{axis}", flags=re.ASCII)
            if not isinstance(name, str) or not PLAIN_NAME.fullmatch(name) or name == "None":
                raise SymdimsError(f"axis {axis} of {value!r} cannot be called {name!r}: use a name such as 'batch'")
            names.setdefault(value, {})[int(axis)] = name
    return names


def resolve(model: ir.Model, asked: Mapping[str, Mapping[int, str]]) -> AxesRequest:
    """Look the axes up in the model. An axis that is dynamic already stays as it is."""
    inputs = {value.name or "": value for value in model.graph.inputs if not value.is_initializer()}
    values = {value.name or "": value for value in model.graph.outputs} | inputs
    if asked.get(EVERY_INPUT):
        asked = _for_every_input(asked, inputs)
    names: AxisNames = {}
    sizes: dict[str, int] = {}
    places: dict[str, str] = {}  # Messages say where each name was first used.
    for name, axes in asked.items():
        if name not in values:
            raise SymdimsError(f"cannot free an axis of {name!r}: the inputs are {', '.join(map(repr, inputs))}")
        dims = declared_dims(values[name])
        if dims is None and name not in inputs:
            names[name] = {axis: dim_name for axis, dim_name in axes.items() if axis >= 0}
            continue
        for axis, dim_name in axes.items():
            place = f"axis {axis} of {name!r}"
            if dims is None:
                raise SymdimsError(f"cannot free {place}: its rank is not declared")
            if not -len(dims) <= axis < len(dims):
                raise SymdimsError(f"cannot free {place}: it has {len(dims)} axes")
            if name in inputs:
                size = dims[axis]
                if not isinstance(size, int):
                    continue
                first_place = places.setdefault(dim_name, place)
                if sizes.setdefault(dim_name, size) != size:
                    raise SymdimsError(
                        f"{dim_name!r} cannot name both {first_place}, of size {sizes[dim_name]}, "
                        f"and {place}, of size {size}"
                    )
            names.setdefault(name, {})[axis % len(dims)] = dim_name
    if asked and inputs.keys().isdisjoint(asked):
        raise SymdimsError(f"cannot free an axis of the output {min(asked)!r} alone: name the inputs' axes too")
    for name, place in places.items():
        if any(name in (declared_dims(value) or ()) for value in inputs.values()):
            raise SymdimsError(f"cannot free {place} as {name!r}: a dynamic axis has that name; choose another")

    batch_names = [name for name in sizes if "batch" in name.lower()]
    if not batch_names:
        leading = [axes[0] for name, axes in names.items() if name in inputs and 0 in axes]
        batch_names = [name for name in leading if not _LENGTH.search(name)]
    batches = {name: sizes[name] for name in batch_names}
    lengths = {name: size for name, size in sizes.items() if name not in batches}
    return AxesRequest(names, batches, lengths)


def _for_every_input(asked: Mapping[str, Mapping[int, str]], inputs: Mapping[str, ir.Value]) -> AxisNames:
    """Give the shared axes to each tensor input that does not use their names elsewhere."""
    spread = {name: dict(axes) for name, axes in asked.items()}
    shared = spread.pop(EVERY_INPUT)
    for name, value in inputs.items():
        own = spread.get(name, {})
        if value.shape and isinstance(value.type, ir.TensorType) and set(shared.values()).isdisjoint(own.values()):
            spread[name] = shared | own
    return spread

"""Which axes the user wants freed."""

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
Names: TypeAlias = dict[str, dict[int, str]]  # of some axes of some inputs and outputs
EVERY_INPUT = ""  # no value has this name; the command line's `--dynamic batch` uses it
_LENGTH = re.compile("seq|len|time|step|frame|token|sample|past|total|height|width|^[sthw]$", re.IGNORECASE)


class Request(NamedTuple):
    names: Names
    batches: dict[str, int]  # the exported size of each
    lengths: dict[str, int]

    @property
    def sizes(self) -> dict[str, int]:
        return self.batches | self.lengths

    def only(self, *wanted: str) -> Names:
        found = {value: {axis: n for axis, n in axes.items() if n in wanted} for value, axes in self.names.items()}
        return {value: axes for value, axes in found.items() if axes}


def checked_axes(dynamic_axes: Any) -> Names:
    """In one form. An axis in a list is the batch if it is the first, and else gets a name of its own."""
    example = '{"x": {0: "batch"}}'
    if not isinstance(dynamic_axes, Mapping):
        raise SymdimsError(f"dynamic_axes is a mapping such as {example}, not {type(dynamic_axes).__name__}")
    names: Names = {}
    for value, axes in dynamic_axes.items():
        if not isinstance(value, str) or not isinstance(axes, Mapping | list | tuple):
            raise SymdimsError(f"dynamic_axes maps names to axes, as in {example}, and not {value!r} to {axes!r}")
        for axis in axes:
            if isinstance(axis, bool) or not isinstance(axis, Integral):
                raise SymdimsError(f"{axis!r} is no axis of {value!r}: an axis is a whole number")
            own = re.sub(r"\W|^(?=\d)", "_", f"{value}_dim_{axis}", flags=re.ASCII)
            name = axes[axis] if isinstance(axes, Mapping) else own if axis else "batch"
            if not isinstance(name, str) or not PLAIN_NAME.fullmatch(name) or name == "None":
                raise SymdimsError(f"axis {axis} of {value!r} cannot be called {name!r}: use a name such as 'batch'")
            names.setdefault(value, {})[int(axis)] = name
    return names


def resolve(model: ir.Model, asked: Mapping[str, Mapping[int, str]]) -> Request:
    """An axis that is dynamic already stays as it is."""
    inputs = {value.name or "": value for value in model.graph.inputs if not value.is_initializer()}
    values = {value.name or "": value for value in model.graph.outputs} | inputs
    if shared := asked.get(EVERY_INPUT):
        tensors = [name for name, value in inputs.items() if value.shape and isinstance(value.type, ir.TensorType)]
        own = {name: axes for name, axes in asked.items() if name != EVERY_INPUT}
        unnamed = [name for name in tensors if set(shared.values()).isdisjoint(own.get(name, {}).values())]
        asked = own | {name: {**shared, **own.get(name, {})} for name in unnamed}
    names: Names = {}
    sizes: dict[str, tuple[int, str]] = {}
    for name, axes in asked.items():
        if name not in values:
            raise SymdimsError(f"cannot free an axis of {name!r}: the inputs are {', '.join(map(repr, inputs))}")
        dims = declared_dims(values[name])
        for axis, dim_name in axes.items():
            if dims is None and name not in inputs:
                names.setdefault(name, {}).update({axis: dim_name} if axis >= 0 else {})
                continue
            if dims is None or not -len(dims) <= axis < len(dims):
                rank = "its rank is not declared" if dims is None else f"it has {len(dims)} axes"
                raise SymdimsError(f"cannot free axis {axis} of {name!r}: {rank}")
            size, place = dims[axis], f"axis {axis} of {name!r}"
            if name in inputs and not isinstance(size, int):
                continue
            names.setdefault(name, {})[axis % len(dims)] = dim_name
            if name in inputs and isinstance(size, int) and sizes.setdefault(dim_name, (size, place))[0] != size:
                other, where = sizes[dim_name]
                both = f"{where}, of size {other}, and {place}, of size {size}"
                raise SymdimsError(f"{dim_name!r} cannot name both {both}")
    taken = {dim for value in inputs.values() for dim in declared_dims(value) or ()}
    if clash := next((name for name in sizes if name in taken), None):
        raise SymdimsError(f"cannot free {sizes[clash][1]} as {clash!r}: a dynamic axis has that name; choose another")
    batches = [name for name in sizes if "batch" in name.lower()]
    leading = (axes[0] for name, axes in names.items() if name in inputs and 0 in axes)
    batches = batches or [name for name in dict.fromkeys(leading) if not _LENGTH.search(name)]
    return Request(
        names,
        {name: sizes[name][0] for name in batches},
        {name: size for name, (size, _) in sizes.items() if name not in batches},
    )

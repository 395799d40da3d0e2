"""Check which axes the user wants freed, and tell the batches from the lengths."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple, TypeAlias

import onnx_ir as ir

from symdims._algebra.condition import show_condition
from symdims._algebra.printer import PLAIN_NAME
from symdims._errors import SymdimsError
from symdims._inference.declared import declared_dims
from symdims._inference.result import Inference
from symdims._transforms.dynamic import EVERY_INPUT
from symdims._transforms.dynamic.pinned import PinnedDim, pinned_dims, pinned_product

DynamicAxes: TypeAlias = "Mapping[str, Mapping[int, str] | Sequence[int]]"
AxisNames: TypeAlias = dict[str, dict[int, str]]  # For example, {"x": {0: "batch"}}.
_LENGTH = re.compile("seq|len|time|step|frame|token|sample|past|total|height|width|^[sthw]$", re.IGNORECASE)
_EXAMPLE = '{"x": {0: "batch"}}'


class AxesRequest(NamedTuple):
    """A request lists the axes to free in one model, and the exported size of each name."""

    names: AxisNames
    batches: dict[str, int]
    lengths: dict[str, int]
    smallest: dict[str, int]  # A pinned dim may have been traced at any size from this one on.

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
    """Look the axes up in the model. An axis that is dynamic already stays as it is, unless nodes pin it."""
    inputs = {value.name or "": value for value in model.graph.inputs if not value.is_initializer()}
    values = {value.name or "": value for value in model.graph.outputs} | inputs
    pinned = _pinned_among(model, asked)
    if asked.get(EVERY_INPUT):
        asked = _with_bare_names_placed(asked, inputs, pinned)
    unpinned: list[str] = []  # The freed axes give up these names.
    names: AxisNames = {}
    sizes: dict[str, int] = {}
    smallest: dict[str, int] = {}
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
                for old_name, pin in pinned.items():
                    if (name, axis % len(dims)) in pin.axes:
                        size = pin.size
                        smallest[dim_name] = pin.smallest
                        unpinned.append(old_name)
                        for other_input, other_axis in pin.axes:
                            names.setdefault(other_input, {})[other_axis] = dim_name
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
        if name not in unpinned and any(name in (declared_dims(value) or ()) for value in inputs.values()):
            raise SymdimsError(f"cannot free {place} as {name!r}: a dynamic axis has that name; choose another")

    batch_names = [name for name in sizes if "batch" in name.lower()]
    if not batch_names:
        leading = [axes[0] for name, axes in names.items() if name in inputs and 0 in axes]
        batch_names = [name for name in leading if not _LENGTH.search(name)]
        # An exporter pins lengths far more often than batches, and PyTorch's attention has the length first.
        batch_names = [name for name in batch_names if name not in unpinned or sizes[name] == 1]
    batches = {name: sizes[name] for name in batch_names}
    lengths = {name: size for name, size in sizes.items() if name not in batches}
    return AxesRequest(names, batches, lengths, smallest)


def _pinned_among(model: ir.Model, asked: Mapping[str, Mapping[int, str]]) -> dict[str, PinnedDim]:
    """Return the model's pinned dims. Inference is spared if no axis that is asked for is dynamic."""
    dynamic: set[str | None] = set()
    for value in model.graph.inputs:
        dims = declared_dims(value) or []
        for axis, dim in enumerate(dims):
            is_named = dim in asked.get(EVERY_INPUT, {}).values()
            is_asked = not {axis, axis - len(dims)}.isdisjoint(asked.get(value.name or "", ()))
            if not isinstance(dim, int) and (is_named or is_asked or (axis == 0 and EVERY_INPUT in asked)):
                dynamic.add(dim)
    if not dynamic:
        return {}
    inferred = Inference(model)
    pinned = pinned_dims(inferred)
    product = pinned_product(inferred, [name for name in dynamic if name and name not in pinned])
    if product is not None and product.node is not None:
        raise SymdimsError(
            f"Reshape {product.node.name or product.node.outputs[0].name!r} needs {show_condition(product.condition)}, "
            "which does not tell the exported sizes: first write them in with --infer-only and --dim, then free them"
        )
    return pinned


def _with_bare_names_placed(
    asked: Mapping[str, Mapping[int, str]], inputs: Mapping[str, ir.Value], pinned: Mapping[str, PinnedDim]
) -> AxisNames:
    """Give each name that came without an axis to the dim that has it, or else to axis 0 of every input."""
    placed = {name: dict(axes) for name, axes in asked.items()}
    shapes = {}
    for name, value in inputs.items():
        if value.shape and isinstance(value.type, ir.TensorType):
            shapes[name] = declared_dims(value) or []
    leading = []
    for dim_name in placed.pop(EVERY_INPUT).values():
        if dim_name in pinned:
            name, axis = pinned[dim_name].axes[0]
            placed.setdefault(name, {}).setdefault(axis, dim_name)
        elif not any(dim_name in dims[1:] for dims in shapes.values()):
            leading.append(dim_name)
    if len(leading) > 1:
        raise SymdimsError(
            f"{' and '.join(map(repr, leading))} cannot share axis 0, which a name alone stands for; "
            f"did you mean {_likely_flags(leading, shapes)}?"
        )
    for dim_name in leading:
        for name in shapes:
            own = placed.get(name, {})
            if dim_name not in own.values():
                placed[name] = {0: dim_name} | own
    return placed


def _likely_flags(dim_names: Sequence[str], shapes: Mapping[str, Sequence[int | str | None]]) -> str:
    """Spell the flags that put the batch on axis 0, and the other names on the axes where lengths usually are."""
    batches = [name for name in dim_names if "batch" in name.lower()]
    batches += [name for name in dim_names if not _LENGTH.search(name)]
    flags = batches[:1]
    lengths = [name for name in dim_names if name not in flags]
    sizes: dict[str, int | str | None] = {}
    for name, dims in shapes.items():
        has_channels_first = len(dims) > 2 and dims[1] in range(5)
        first_axis = 2 if has_channels_first else 1
        for axis, dim_name in zip(range(first_axis, len(dims)), lengths):
            if sizes.setdefault(dim_name, dims[axis]) == dims[axis]:
                flags.append(f"{name}:{axis}={dim_name}")
    flags += [f"INPUT:AXIS={name}" for name in lengths if name not in sizes]
    return " ".join(f"--dynamic {shlex.quote(flag)}" for flag in flags)

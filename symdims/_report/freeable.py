"""This module finds out which fixed axes could be made dynamic, by trying it on a copy."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence

import onnx_ir as ir

from symdims._algebra.condition import show_condition
from symdims._algebra.printer import PLAIN_NAME
from symdims._errors import SymdimsError
from symdims._inference.declared import declared_dims
from symdims._inference.facts import Basis
from symdims._inference.result import Inference
from symdims._report.records import BakedDim, Freeable, node_ref
from symdims._rewriter.functions import inlined_copy
from symdims._sizes.valid_sizes import conditions_of
from symdims._transforms.dynamic.apply import FIRST_OPSET, fix_axes, free
from symdims._transforms.dynamic.building import CannotFree
from symdims._transforms.dynamic.pinned import PinnedDim, pinned_dims
from symdims._transforms.dynamic.preparing import BEFORE_LENGTHS, simplified
from symdims._transforms.dynamic.request import AxisNames, resolve
from symdims._transforms.dynamic_length.propagation import free_lengths

AxisGroup = list[tuple[str, int]]  # These axes of inputs would share a name.
InputShapes = Mapping[str, Sequence[int | str | None]]
_MAX_TRIES = 8


def freeable_axes(model: ir.Model) -> Iterator[Freeable]:
    """Yield the batch, even if it is refused. If all sizes are fixed, also yield the lengths that are not."""
    shapes = {}
    for value in model.graph.inputs:
        dims = declared_dims(value)
        if dims and isinstance(value.type, ir.TensorType) and not value.is_initializer():
            shapes[value.name or ""] = dims
    leading = {dims[0] for dims in shapes.values()}
    has_batch = len(leading) == 1 and isinstance(leading.pop(), int) and max(map(len, shapes.values())) > 1
    if has_batch:
        axes = {name: {0: "batch"} for name in shapes}
        reason = None
        try:
            free(inlined_copy(model), resolve(model, axes))
        except SymdimsError as refusal:
            reason = str(refusal).partition(": ")[2]
        yield Freeable(_as_flags(axes), (), reason)

    # Axes of one size share a name, but two of them in one input, as in a square image, do not.
    groups: dict[tuple[int, int], AxisGroup] = {}
    first_axis = int(has_batch)
    for name, dims in shapes.items():
        for axis, dim in enumerate(dims):
            if not isinstance(dim, int):
                return
            if axis >= first_axis and dim > 1:
                repeat = dims[first_axis:axis].count(dim)
                groups.setdefault((dim, repeat), []).append((name, axis))
    if groups and model.opset_imports.get("", 0) >= FIRST_OPSET:
        yield from _freeable_lengths(model, shapes, list(groups.values()))


def baked_dims(inferred: Inference) -> list[BakedDim]:
    """Return the dims that are pinned by mistake: only Reshape targets hold their size, and can be rebuilt.

    If weights or any other data have that size, the pin may be by design.
    """
    pinned = pinned_dims(inferred)
    pinned = {name: pin for name, pin in pinned.items() if name not in inferred.user_assumptions.dims}
    if not any(pin.node.op_type == "Reshape" for pin in pinned.values()):
        return []
    # One dim may need another to be free, and one that is pinned by design must not hide the others.
    if len(pinned) > 1 and _frees_without_data(inferred.model, pinned):
        names = list(pinned)
    else:
        names = [name for name, pin in pinned.items() if _frees_without_data(inferred.model, {name: pin})]
    baked = []
    for name in names:
        pin = pinned[name]
        flag = name if PLAIN_NAME.fullmatch(name) else _as_flags(_axes_of({name: pin}))[0]
        baked.append(BakedDim(name, pin.size, node_ref(pin.node), flag))
    return baked


def _axes_of(pinned: Mapping[str, PinnedDim]) -> AxisNames:
    """Name one axis of each dim. The dim's own name may be any text, which `--dynamic` does not take."""
    axes: AxisNames = {}
    for name, pin in pinned.items():
        input_name, axis = pin.axes[0]
        axes.setdefault(input_name, {})[axis] = re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII)
    return axes


def _frees_without_data(model: ir.Model, pinned: Mapping[str, PinnedDim]) -> bool:
    """Return whether the dims can be freed on a copy, with no constant extended or cut, and no new limit."""
    model = inlined_copy(model)
    try:
        request = resolve(model, _axes_of(pinned))
        if request.batches or not request.lengths:
            free(model, request)
            return bool(request.batches) and not request.lengths
        if min(request.lengths.values()) < 2 or model.opset_imports.get("", 0) < FIRST_OPSET:
            return False
        fix_axes(model, request)
        walk = free_lengths(simplified(model, BEFORE_LENGTHS), request.names, request.lengths, request.smallest)
    except SymdimsError:
        return False
    still_pinned = pinned_dims(walk.inferred).keys() & request.lengths.keys()
    return not walk.found.constants and not still_pinned


def _freeable_lengths(model: ir.Model, shapes: InputShapes, groups: list[AxisGroup]) -> Iterator[Freeable]:
    """Try each group by itself, and again with any other that it turns out to need."""
    context = simplified(inlined_copy(model), BEFORE_LENGTHS)
    tries = [[group] for group in groups]
    done: list[AxisGroup] = []
    for _ in range(_MAX_TRIES):
        while tries and tries[0][0] in done:
            del tries[0]
        if not tries:
            break
        chosen = tries.pop(0)
        known = done + [group for group in chosen if group not in done]
        axes: AxisNames = {}
        for group in chosen:
            for name, axis in group:
                axes.setdefault(name, {})[axis] = _suggested_name(group, shapes, known.index(group))
        try:
            facts = free_lengths(context, axes, resolve(model, axes).sizes, {}).inferred.facts
        except CannotFree as refusal:
            tries[:0] = [[*chosen, group] for group in groups if refusal.needs in group and group not in chosen]
        else:
            done = known
            limits = tuple(map(show_condition, conditions_of(facts, {Basis.EXPORT})))
            yield Freeable(_as_flags(axes), limits, None)


def _suggested_name(group: AxisGroup, shapes: InputShapes, index: int) -> str:
    name, axis = group[0]
    is_image = len(shapes[name]) == 4 and shapes[name][1] in range(5)
    if is_image and axis > 1:
        return ("height", "width")[axis - 2]
    if index:
        return f"length{index + 1}"
    return "length"


def _as_flags(axes: AxisNames) -> tuple[str, ...]:
    flags = []
    for name, own in axes.items():
        for axis, dim in own.items():
            flags.append(f"{name}:{axis}={dim}")
    return tuple(flags)

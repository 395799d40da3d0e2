"""Which axes of a fixed-size model could be freed. Each answer is found by freeing them in a copy."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import onnx_ir as ir

from symdims._algebra.condition import show_condition
from symdims._dynamic import FIRST_OPSET, free
from symdims._dynamic.lengths import free_lengths
from symdims._dynamic.preparing import BEFORE_LENGTHS, simplified
from symdims._dynamic.request import Names, resolve
from symdims._dynamic.sketch import Refused
from symdims._errors import SymdimsError
from symdims._inference.declared import declared_dims
from symdims._inference.facts import Basis
from symdims._reporting.records import Freeable

Group = list[tuple[str, int]]  # axes of inputs that would share a name
Shapes = Mapping[str, Sequence[int | str | None]]
_MAX_TRIES = 8


def candidates(model: ir.Model) -> Iterator[Freeable]:
    """The batch, with the reason if it is refused. Then, if all sizes are fixed, the lengths that are not refused."""
    tensors = [x for x in model.graph.inputs if isinstance(x.type, ir.TensorType) and not x.is_initializer()]
    shapes = {value.name or "": dims for value in tensors if (dims := declared_dims(value))}
    leading = {dims[0] for dims in shapes.values()}
    has_batch = len(leading) == 1 and isinstance(min(leading), int) and any(len(dims) > 1 for dims in shapes.values())  # type: ignore[type-var]
    if has_batch:
        axes = {name: {0: "batch"} for name in shapes}
        try:
            free(copy := model.clone(), resolve(copy, axes))
            yield Freeable(_listed(axes), (), None)
        except SymdimsError as refusal:
            yield Freeable(_listed(axes), (), str(refusal).partition(": ")[2])
    is_fixed = all(isinstance(dim, int) for dims in shapes.values() for dim in dims)
    if not is_fixed or model.opset_imports.get("", 0) < FIRST_OPSET:
        return
    groups: dict[tuple[object, int], Group] = {}
    for name, dims in shapes.items():
        seen: Counter[object] = Counter()
        for axis, dim in list(enumerate(dims))[has_batch:]:
            seen[dim] += 1
            groups.setdefault((dim, seen[dim]), []).append((name, axis))
    pending = [group for (size, _), group in groups.items() if size not in (0, 1)]
    yield from _lengths(model, shapes, pending) if pending else ()


def _lengths(model: ir.Model, shapes: Shapes, groups: list[Group]) -> Iterator[Freeable]:
    """Each group by itself, and again with any other that it turns out to need."""
    site = simplified(model.clone(), BEFORE_LENGTHS)
    tries, done = [[group] for group in groups], list[Group]()
    for _ in range(_MAX_TRIES):
        if not (tries := [chosen for chosen in tries if chosen[0] not in done]):
            break
        chosen = tries.pop(0)
        known = [*done, *(group for group in chosen if group not in done)]
        axes: Names = {}
        for group in chosen:
            for name, axis in group:
                axes.setdefault(name, {})[axis] = _name(group, shapes, known.index(group))
        try:
            facts = free_lengths(site, axes, resolve(model, axes).sizes).inferred.facts
        except Refused as refusal:
            tries[:0] = [[*chosen, group] for group in groups if refusal.needs in group and group not in chosen]
        else:
            done = known
            limits = (show_condition(fact.condition) for fact in facts if fact.basis is Basis.EXPORT)
            yield Freeable(_listed(axes), tuple(limits), None)


def _name(group: Group, shapes: Shapes, index: int) -> str:
    name, axis = group[0]
    if len(shapes[name]) == 4 and isinstance(channels := shapes[name][1], int) and channels <= 4 and axis > 1:
        return ("height", "width")[axis - 2]
    return "length" if index == 0 else f"length{index + 1}"


def _listed(axes: Names) -> tuple[str, ...]:
    return tuple(f"{name}:{axis}={dim}" for name, own in axes.items() for axis, dim in own.items())

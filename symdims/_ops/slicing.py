"""These are the rules of the operators that cut a tensor or extend it at its ends."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from symdims._algebra.condition import at_least, equals
from symdims._algebra.expr import Dim, all_terms, ceil_div, indicator, term, total
from symdims._ops.axis_maps import AxisSpec, along, mixing
from symdims._ops.creation import sign_of_step, sizes_in
from symdims._ops.op import Invalid, Op
from symdims._ops.registry import ANY, Trait, axis_map, form, rule
from symdims._ops.tensor import DataType, Tensor, Unknown, from_array, ramp_of

_FAR = 2**62  # no size comes near
_INT32_MAX = 2**31 - 1
TO_THE_END = (_INT32_MAX, 2**63 - 1)


def slice_bounds(op: Op, length: Dim, start: Dim, end: Dim, step: Dim) -> tuple[Dim, Dim]:
    """Return the first index and the number of elements, clamped as ONNX Runtime does."""
    if op.table.at_least(step, 1):
        first = op.max(from_front(op, length, start), 0)
        cropped = _cropped_by(op, end)
        last = op.min(from_front(op, length, end), length) if cropped is None else length - cropped
        return op.min(first, length), ceil_div(op.max(last - first, 0), step)
    first = op.min(op.max(from_front(op, length, start), 0), length - 1)
    # ONNX Runtime reads the largest integer as "to the end", backward too.
    last = -1 if end in TO_THE_END else op.max(from_front(op, length, end), -1)
    return first, ceil_div(op.max(first - last, 0), -step)


def _cropped_by(op: Op, end: Dim) -> Dim | None:
    """Read `n` from an end of `-n if n else INT32_MAX`, which is how tf2onnx crops by an amount that may be 0."""
    if isinstance(end, int):
        return 0 if end == _INT32_MAX else None
    flag = total(term(monomial) * round(number / _INT32_MAX) for monomial, number in all_terms(end))
    if op.table.bounds(flag) != (0, 1):
        return None
    amount = flag * _INT32_MAX - end
    is_crop = op.table.at_least(amount + flag, 1) and op.implies(1 - flag, 0, amount)
    return amount if is_crop else None


def from_front(op: Op, length: Dim, index: Dim) -> Dim:
    """Count an index from the front, where a negative one counts from the back."""
    if isinstance(index, int) and abs(index) >= _FAR:
        return length if index > 0 else -1
    if op.table.at_least(index, 0):
        return index
    return index + length * op.table.simplify(indicator(-1 - index))


class Cut(NamedTuple):
    """A cut says what a Slice does to one axis. None stands for a number that is not known."""

    axis: int
    start: Dim | None
    end: Dim | None
    step: Dim | None = 1


def cuts(op: Op, x: Tensor, *bounds: Tensor | None) -> list[Cut] | None:
    """Read a Slice in the form of any opset, or return None if its axes are not known."""
    if op.version < 10:
        axes = op.attr("axes", range(len(op.attr("starts"))))
        return list(map(Cut, op.axes(axes, x), op.attr("starts"), op.attr("ends")))
    starts, ends, named, steps = (*bounds, None, None)[:4]
    assert starts is not None and ends is not None
    axes = None
    if named is not None:
        axes = named.ints
    elif isinstance(starts.size, int):
        axes = range(starts.size)
    if axes is None:
        return None
    columns = [each.symbolic_ints or itertools.repeat(None) for each in (starts, ends, steps) if each is not None]
    return list(map(Cut, op.axes(axes, x), *columns))


@rule("Slice", known=form(5, starts=ANY, ends=ANY, axes=ANY), traits=Trait.MOVES)
def slice_(op: Op, x: Tensor, *bounds: Tensor | None) -> Tensor:
    made = cuts(op, x, *bounds)
    if made is None:
        return x.part(Unknown(0, dim) for dim in x.dims)
    dims: list[Dim | Unknown] = list(x.dims)
    array = x.array
    for axis, start, end, step in made:
        if step == 0:
            raise Invalid("its step is 0")
        if start is None or end is None or step is None or not sign_of_step(op, step):
            dims[axis], array = Unknown(0, x.dims[axis]), None
            continue
        first, count = slice_bounds(op, x.dims[axis], start, end, step)
        dims[axis] = count
        origin, unit = x.ramp or (0, None)
        if isinstance(unit, int) and isinstance(step, int):
            return ramp_of(x.dtype, origin + first * unit, step * unit, op.table.simplify(count), step * unit > 0)
        if array is not None and isinstance(first, int) and isinstance(count, int) and isinstance(step, int):
            array = array.take([first + index * step for index in range(count)], axis)
        else:
            array = None
    if tuple(dims) == x.dims and all(cut.step == 1 for cut in made):
        return x
    return x.part(dims) if array is None else from_array(x.dtype, array)


@axis_map("Slice")
def slice_axes(op: Op, y: Tensor, x: Tensor, *bounds: Tensor | None) -> AxisSpec | None:
    made = cuts(op, x, *bounds)
    if made is None:
        return None

    def renumber(to: Sequence[int], rank: int) -> Mapping[str | int, Any] | None:
        is_int64 = all(bound is None or bound.dtype is DataType.INT64 for bound in bounds)
        return {3 if bounds else "axes": [to[cut.axis] for cut in made]} if is_int64 else None

    return mixing([cut.axis for cut in made], x, renumber=renumber)


@rule("Split", known=form(axis=ANY, split=ANY, num_outputs=ANY), traits=Trait.MOVES)
def split(op: Op, x: Tensor, split: Tensor | None) -> list[Tensor]:
    axis, count = op.axis(x), op.output_count
    length = x.dims[axis]
    sizes: Sequence[Dim] | None = op.attr("split")
    if split is not None and split.shape != (0,):
        sizes = split.symbolic_ints
        if sizes is None:
            return [x.part(x.dims_with(axis, Unknown(0, length))) for _ in range(count)]
    if sizes is None and op.attr("num_outputs"):  # The last chunk may be shorter.
        chunk = ceil_div(length, count)
        sizes = [chunk] * (count - 1) + [length - chunk * (count - 1)]
    elif sizes is None:
        sizes = [length // count] * count
    for size in sizes:
        op.require_at_least(size, 0)
    op.equal(length, total(sizes))
    return pieces(x, axis, sizes)


@axis_map("Split")
def split_axes(op: Op, y: Tensor, x: Tensor) -> AxisSpec:
    return along(op.axis(x), x)


def pieces(x: Tensor, axis: int, sizes: Sequence[Dim]) -> list[Tensor]:
    """Cut `x` along `axis` into parts of these sizes."""
    numbers = [size for size in sizes if isinstance(size, int)]
    array = x.array
    if array is not None and numbers and len(numbers) == len(sizes):
        cuts = list(itertools.accumulate(numbers[:-1]))
        return [from_array(x.dtype, part) for part in np.split(array, cuts, axis)]
    return [x.part(x.dims_with(axis, size)) for size in sizes]


def _padded_axes(op: Op, x: Tensor, axes: Tensor | None) -> Sequence[int] | None:
    """Return the axes that the pads refer to, or None if they are not known."""
    if axes is None:
        return range(x.rank)
    return None if axes.ints is None else op.axes(axes.ints, x)


@rule("Pad", known=form(4, mode=ANY, pads=ANY, value=ANY))
def pad(op: Op, x: Tensor, pads: Tensor | None, value: Tensor | None, axes: Tensor | None) -> Tensor:
    padded = _padded_axes(op, x, axes)
    if padded is None:
        return x.with_dims(Unknown() for _ in x.dims)
    amounts: Sequence[Dim | Unknown] = op.attr("pads") if pads is None else sizes_in(pads)
    if len(amounts) != 2 * len(padded):
        raise Invalid(f"it has {len(amounts)} pads for {len(padded)} axes")
    dims: list[Dim | Unknown] = list(x.dims)
    widths: dict[int, tuple[Dim, Dim]] = {}
    for axis, before, after in zip(padded, amounts, amounts[len(padded) :]):
        if isinstance(before, Unknown) or isinstance(after, Unknown):
            dims[axis] = Unknown()
        else:
            widths[axis] = before, after
            dims[axis] = length = x.dims[axis] + before + after
            op.require_at_least(length, 0)
    result = x.with_dims(dims)
    if op.attr("mode") == "reflect" and len(widths) == len(padded):
        _require_room_to_reflect(op, x, widths, result)
    fill = 0 if value is None else value.fill
    if x.symbolic_ints is None or fill is None or op.attr("mode", "constant") != "constant":
        return result
    return _padded_elements(x, widths, result.filled(fill)) or result


def _require_room_to_reflect(op: Op, x: Tensor, widths: Mapping[int, tuple[Dim, Dim]], result: Tensor) -> None:
    """Demand that each axis is longer than its padding. An empty result is not checked."""
    empty = [equals(dim, 0) for dim in result.dims]
    for axis, amounts in widths.items():
        for amount in amounts:
            if op.table.at_least(amount, 1):
                op.require(at_least(x.dims[axis], amount + 1), *empty)


def _padded_elements(x: Tensor, widths: Mapping[int, tuple[Dim, Dim]], background: Tensor) -> Tensor | None:
    """Write the elements of `x` into `background`, if both are known."""
    inner, outer = x.array, background.array
    if inner is None or outer is None or not x.rank:
        return None
    window = []
    for axis, length in enumerate(inner.shape):
        before, after = widths.get(axis, (0, 0))
        if not isinstance(before, int) or not isinstance(after, int) or min(before, after) < 0:
            return None
        window.append(slice(before, before + length))
    outer[tuple(window)] = inner
    return from_array(x.dtype, outer)


@axis_map("Pad")
def pad_axes(
    op: Op, y: Tensor, x: Tensor, pads: Tensor | None, _: Tensor | None, axes: Tensor | None
) -> AxisSpec | None:
    amounts = op.attr("pads") if pads is None else pads.symbolic_ints
    padded = _padded_axes(op, x, axes)
    if amounts is None or padded is None:
        return None
    widths = {axis: pair for axis, *pair in zip(padded, amounts, amounts[len(padded) :]) if pair != [0, 0]}

    def renumber(to: Sequence[int], rank: int) -> Mapping[str | int, Any] | None:
        if axes is not None:
            return {3: [to[axis] for axis in padded]}
        moved = {to[axis]: pair for axis, pair in widths.items()}
        befores, afters = zip(*[moved.get(axis, (0, 0)) for axis in range(rank)])
        if pads is None:
            return {"pads": [*befores, *afters]}
        return {1: [*befores, *afters]} if pads.ints else None

    return mixing(widths, x, renumber=renumber)

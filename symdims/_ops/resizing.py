"""These are the rules of Resize, with the sizes that ONNX Runtime computes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from symdims._algebra.expr import Dim
from symdims._ops import arithmetic, reals
from symdims._ops.axis_maps import AxisSpec, equation, mixing
from symdims._ops.creation import sizes_in
from symdims._ops.op import Op
from symdims._ops.registry import ANY, Trait, axis_map, form, rule
from symdims._ops.tensor import DataType, Element, Real, Tensor, Unknown


def resize_operands(op: Op, inputs: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Return the region, the scales and the sizes. One that is empty or left out is None."""
    given = inputs if op.type == "Resize" and op.version >= 11 else (None, *inputs)
    return [None if each is None or each.shape == (0,) else each for each in (*given, None, None, None)[:3]]


@rule("Upsample", traits=Trait.NO_MACS)
@rule(
    "Resize",
    known=form(
        4,
        antialias=ANY,
        axes=ANY,
        coordinate_transformation_mode=ANY,
        cubic_coeff_a=ANY,
        exclude_outside=ANY,
        extrapolation_value=ANY,
        keep_aspect_ratio_policy=ANY,
        mode=ANY,
        nearest_mode=ANY,
    ),
)
def resize(op: Op, x: Tensor, *inputs: Tensor | None) -> Tensor:
    _, scales, sizes = resize_operands(op, inputs)
    axes = op.axes(op.attr("axes") or range(x.rank), x)
    old = x.with_dims(x.dims[axis] for axis in axes)
    new: Sequence[Dim | Unknown] = [Unknown() for _ in axes]
    factors = op.attr("scales") if scales is None else scales.elements
    policy = op.attr("keep_aspect_ratio_policy", "stretch")
    if sizes is not None:
        if policy == "stretch":
            new = sizes_in(sizes)
            for size in sizes.symbolic_ints or ():
                op.require_at_least(size, 0)
        elif sizes.ints and old.static and all(old.static):
            ratios = np.array(sizes.ints, np.float32) / np.array(old.static, np.float32)
            ratio = ratios.min() if policy == "not_larger" else ratios.max()
            new = [int(float(ratio * np.float32(length)) + 0.5) for length in old.static]
    elif factors:
        new = [_scaled(op, length, factor) for length, factor in zip(old.dims, factors, strict=True)]
    elif scales is not None and scales.columns:  # The scales that are known still determine their axes.
        new = known = []
        for length, span in zip(old.dims, scales.columns):
            known.append(_scaled(op, length, span[0]) if span and span[0] == span[1] else Unknown())
    changed = dict(zip(axes, new, strict=True))
    return x.with_dims(changed.get(axis, dim) for axis, dim in enumerate(x.dims))


def _scaled(op: Op, length: Dim, factor: Element) -> Dim | Unknown:
    """Multiply in float32, as the kernel does: 10 * 0.7 is 7 there, and just below it in double."""
    if factor == 1:
        return length
    if isinstance(length, int) and isinstance(factor, float):
        return int(np.float32(length) * np.float32(factor))
    exact = arithmetic.compute(op, "Mul", DataType.FLOAT, Real(length, 1, ()), factor)
    result = reals.to_integer(op, exact) if isinstance(exact, Real) else None
    return Unknown(key=("Resize", length, factor)) if result is None else result


@axis_map("Resize", "Upsample")
def resize_axes(op: Op, y: Tensor, x: Tensor, *inputs: Tensor | None) -> AxisSpec | None:
    roi, scales, sizes = resize_operands(op, inputs)
    mode, named = op.attr("coordinate_transformation_mode", ""), op.attr("axes")
    if mode == "tf_crop_and_resize" or (mode.startswith("tf_") and op.attr("nearest_mode") != "floor"):
        return None  # these shift an axis that keeps its size too
    if named:
        return None if 0 in op.axes(named, x) else equation("b*->b*")
    if sizes is not None:
        if op.attr("keep_aspect_ratio_policy", "stretch") != "stretch":
            return None
        resized = [axis for axis in range(x.rank) if not op.table.equal(x.dims[axis], y.dims[axis])]
        return mixing(resized, x, target=3)
    factors = op.attr("scales") if scales is None else scales.elements
    if factors is None:
        return None
    resized = [axis for axis, factor in enumerate(factors) if factor != 1]

    def renumber(to: Sequence[int], rank: int) -> Mapping[str | int, Any] | None:
        """The kernels interpolate along the last two of four axes."""
        moved = [dict(zip(to, factors)).get(axis, 1.0) for axis in range(rank)]
        is_plain = all(isinstance(factor, float) for factor in moved) and roi is None and op.type == "Resize"
        if not is_plain or rank != 4 or moved[:2] != [1, 1]:
            return None
        return {2 if op.version >= 11 else 1: moved}

    return mixing(resized, x, renumber=renumber)

"""These matchers recognize a rotation of pairs of columns: `(a, b) -> (a*cos - b*sin, b*cos + a*sin)`."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from symdims._ops import KEEP_ORDER
from symdims._rewriter.context import RewriteContext, input_of, operand, operands
from symdims._rewriter.matching import ValuePair, match_binary, next_node
from symdims.fusions._rotary.columns import (
    ColumnMap,
    earlier_values,
    join_pairs,
    negative_axis,
    split_pairs,
    trace_columns,
)

_MAX_STEPS = 8
_MAX_CONCAT_INPUTS = 4


class Rotation(NamedTuple):
    """`result` is `x` with its first `width` columns rotated in pairs."""

    x: ir.Value
    cos: ir.Value
    sin: ir.Value
    result: ir.Value
    width: int
    interleaved: bool  # A pair is columns 2i and 2i + 1. Otherwise it is i and i + width/2.
    full_width_tables: bool  # cos and sin have an entry for each column, and not for each pair.
    # If no value holds both halves side by side, `x` is the first half and this is the second.
    second_half: ir.Value | None = None
    # `result` may have further columns before and after the rotated ones.
    before: tuple[ir.Value, ...] = ()
    after: tuple[ir.Value, ...] = ()


def match_rotation(context: RewriteContext) -> Rotation | None:
    """Return the rotation that ends in the context's Add or Concat."""
    if context.node.op_type == "Add":
        return _match_rotate_half(context)
    return _match_two_halves(context)


def _match_rotate_half(context: RewriteContext) -> Rotation | None:
    """Match `x*cos + rotate_half(x)*sin`, where `rotate_half` turns each pair `(a, b)` into `(-b, a)`."""
    result = context.node.outputs[0]
    for (x, cos), (rotated, sin) in _match_two_muls(result, "Add"):
        columns = trace_columns(context, x)
        if columns is None or columns.numbers.size % 2 or not context.same_dims(rotated, x):
            continue
        for interleaved in (False, True):
            a, b = split_pairs(columns.numbers, interleaved)
            expected = columns.with_numbers(join_pairs(-b, a, interleaved))
            if expected.describes(context, rotated):
                rotation = Rotation(x, cos, sin, result, columns.numbers.size, interleaved, full_width_tables=True)
                return _extend_over_next_concat(context, rotation, columns) or rotation
    return None


def _match_two_halves(context: RewriteContext) -> Rotation | None:
    """Match `Concat(a*cos - b*sin, b*cos + a*sin)`, or the two stacked and then flattened."""
    concat = context.node
    if len(concat.inputs) > _MAX_CONCAT_INPUTS or negative_axis(context, concat) != -1:
        return None
    stack = _match_stack(context, concat)
    interleaved = stack is not None
    *parts, result = stack or (*operands(concat), concat.outputs[0])
    for start, (first, second) in enumerate(pairwise(parts)):
        before = tuple(parts[:start])
        after = tuple(parts[start + 2 :])
        sums = list(_match_two_muls(second, "Add"))
        for (a, cos), (b, sin) in _match_two_muls(first, "Sub"):
            if ((b, cos), (a, sin)) not in sums:
                continue
            columns = _paired_columns(context, a, b, interleaved)
            if columns is None:
                continue
            rotation = Rotation(a, cos, sin, result, columns.numbers.size, interleaved, full_width_tables=False)

            # A partial rotation is best, since it also replaces the Slices and the Concat.
            partial = None
            if not before and not after:
                partial = _extend_over_next_concat(context, rotation, columns)
            elif not before and len(after) == 1:
                partial = _extend_over(context, rotation, columns, concat)
            if partial:
                return partial
            rotation = rotation._replace(before=before, after=after)
            x = _find_whole(context, a, columns)
            if x:
                return rotation._replace(x=x)
            if not interleaved:
                return rotation._replace(second_half=b)
    return None


def _match_two_muls(value: ir.Value, op: str) -> Iterator[tuple[ValuePair, ValuePair]]:
    """Yield each `((a, b), (c, d))` for which `value` is `op(a*b, c*d)`."""
    for left, right in match_binary(value, op):
        yield from product(match_binary(left, "Mul"), match_binary(right, "Mul"))


def _match_stack(context: RewriteContext, concat: ir.Node) -> tuple[ir.Value, ...] | None:
    """Return `(a, b, result)` if `result = Reshape(Concat(a[..., None], b[..., None]))` interleaves them."""
    flatten = next_node(concat.outputs[0], "Reshape")
    if flatten is None or len(concat.inputs) != 2:
        return None
    halves = []
    for unsqueezed in operands(concat):
        half = input_of(unsqueezed, *KEEP_ORDER)
        if half is None or context[half].shape is None:
            return None
        if not context.same_dims(unsqueezed, (*context[half].dims, 1)):
            return None
        halves.append(half)
    dims = context[halves[0]].dims
    result = flatten.outputs[0]
    if dims and context.same_dims(result, (*dims[:-1], 2 * dims[-1])):
        return *halves, result
    return None


def _paired_columns(context: RewriteContext, a: ir.Value, b: ir.Value, interleaved: bool) -> ColumnMap | None:
    """Return the columns of a tensor whose pairs are `(a, b)`, if both have the same source."""
    first = trace_columns(context, a)
    second = trace_columns(context, b)
    if first and second and first.shares_source(second) and context.same_dims(b, a):
        return first.with_numbers(join_pairs(first.numbers, second.numbers, interleaved))
    return None


def _extend_over_next_concat(context: RewriteContext, rotation: Rotation, columns: ColumnMap) -> Rotation | None:
    """Return a partial rotation if only `Concat(result, rest)` reads the result."""
    concat = next_node(rotation.result, "Concat")
    if concat is None or len(concat.inputs) != 2 or concat.inputs[0] is not rotation.result:
        return None
    if negative_axis(context, concat) != -1:
        return None
    return _extend_over(context, rotation, columns, concat)


def _extend_over(context: RewriteContext, rotation: Rotation, columns: ColumnMap, concat: ir.Node) -> Rotation | None:
    """Return a partial rotation if the last input of `concat` holds the columns that were left out."""
    rest = trace_columns(context, operand(concat, -1))
    if rest is None or not rest.shares_source(columns):
        return None
    all_columns = columns.with_numbers(np.concatenate([columns.numbers, rest.numbers]))
    x = _find_whole(context, rotation.x, all_columns)
    if x is None:
        return None
    return rotation._replace(x=x, result=concat.outputs[0])


def _find_whole(context: RewriteContext, part: ir.Value, columns: ColumnMap) -> ir.Value | None:
    """Return a value from which `part` was cut and which holds exactly these columns."""
    dims = (*context[part].dims[:-1], columns.numbers.size)
    for value in earlier_values(part, columns.source, _MAX_STEPS):
        if context.same_dims(value, dims) and columns.describes(context, value):
            return value
    return None

"""Recognize a rotation of pairs of lanes."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from symdims._ops import KEEP_ORDER
from symdims._rewriter.context import RewriteContext, operand, operands, producer
from symdims.fusions._lanes import Lanes, axis_from_back, trace, unpaired
from symdims.fusions._matching import both_orders, next_node

_MAX_STEPS = 8
_MAX_PARTS = 4


class Rotation(NamedTuple):
    x: ir.Value
    cos: ir.Value
    sin: ir.Value
    result: ir.Value
    width: int  # how many lanes of `x`, from the front, are rotated
    interleaved: bool
    doubled: bool  # the tables have a column for each lane, not for each pair
    partner: ir.Value | None = None  # where no value has both halves side by side: the second, and `x` is the first
    before: tuple[ir.Value, ...] = ()  # further lanes of `result`, around the rotated ones
    after: tuple[ir.Value, ...] = ()


def recognize(context: RewriteContext) -> Rotation | None:
    """The rotation that the site's Add or Concat completes."""
    return next(_with_turned_copy(context) if context.node.op_type == "Add" else _pair_by_pair(context), None)


def _with_turned_copy(context: RewriteContext) -> Iterator[Rotation]:
    """`x*cos + turned(x)*sin`, where `turned` makes `(-b, a)` of each pair `(a, b)`."""
    result = context.node.outputs[0]
    for (x, cos), (turned, sin) in _products(context.node):
        lanes = trace(context, x)
        if lanes is None or lanes.picks.size % 2 or not context.same_dims(turned, context[x].dims):
            continue
        for interleaved in (False, True):
            a, b = unpaired(lanes.picks, interleaved)
            if lanes.picking(_paired(-b, a, interleaved)).matches(trace(context, turned)):
                rotation = Rotation(x, cos, sin, result, lanes.picks.size, interleaved, doubled=True)
                yield _widened(context, rotation, lanes) or rotation


def _pair_by_pair(context: RewriteContext) -> Iterator[Rotation]:
    """`a*cos - b*sin` and `b*cos + a*sin`, side by side or stacked and flattened."""
    concat = context.node
    if len(concat.inputs) > _MAX_PARTS or axis_from_back(context, concat) != -1:
        return
    stack = _stack(context, concat)
    *parts, result = stack or (*operands(concat), concat.outputs[0])
    for start, (first, second) in enumerate(pairwise(parts)):
        sums = list(_products(producer(second, "Add")))
        for (a, cos), (b, sin) in _products(producer(first, "Sub")):
            if ((b, cos), (a, sin)) not in sums or (lanes := _paired_lanes(context, a, b, bool(stack))) is None:
                continue
            rotation = Rotation(a, cos, sin, result, lanes.picks.size, bool(stack), doubled=False)
            before, after = tuple(parts[:start]), tuple(parts[start + 2 :])
            if not before and len(after) < 2:
                if (
                    whole := _with_rest(context, rotation, lanes, concat)
                    if after
                    else _widened(context, rotation, lanes)
                ):
                    yield whole
            if x := _holder(context, a, lanes):
                yield rotation._replace(x=x, before=before, after=after)
            if not stack:
                yield rotation._replace(partner=b, before=before, after=after)


def _stack(context: RewriteContext, concat: ir.Node) -> tuple[ir.Value, ir.Value, ir.Value] | None:
    """Two values that `concat` stacks on a new last axis, and the Reshape of that which interleaves their lanes."""
    flatten = next_node(concat.outputs[0], "Reshape")
    if flatten is None or len(concat.inputs) != 2:
        return None
    first, second = (_unstacked(context, operand(concat, index)) for index in (0, 1))
    if first is None or second is None or not (dims := context[first].dims):
        return None
    result = flatten.outputs[0]
    return (first, second, result) if context.same_dims(result, (*dims[:-1], 2 * dims[-1])) else None


def _paired_lanes(context: RewriteContext, a: ir.Value, b: ir.Value, interleaved: bool) -> Lanes | None:
    lanes, others = trace(context, a), trace(context, b)
    if lanes is None or others is None or not lanes.shares_source(others) or not context.same_dims(b, context[a].dims):
        return None
    return lanes.picking(_paired(lanes.picks, others.picks, interleaved))


def _products(node: ir.Node | None) -> Iterator[tuple[tuple[ir.Value, ir.Value], tuple[ir.Value, ir.Value]]]:
    """Each way to read the operands of an Add or Sub as two products."""
    orders = both_orders(node)
    for left, right in orders if node and node.op_type == "Add" else orders[:1]:
        yield from product(both_orders(producer(left, "Mul")), both_orders(producer(right, "Mul")))


def _unstacked(context: RewriteContext, value: ir.Value) -> ir.Value | None:
    """`value` without the last axis of size 1 that was just given to it."""
    node = producer(value, *KEEP_ORDER)
    dims = None if node is None else context[operand(node, 0)].shape
    return operand(node, 0) if node and dims is not None and context.same_dims(value, (*dims, 1)) else None


def _widened(context: RewriteContext, rotation: Rotation, lanes: Lanes) -> Rotation | None:
    """The partial rotation, if the lanes that were left out are put back behind the result."""
    concat = next_node(rotation.result, "Concat")
    if concat is None or len(concat.inputs) != 2 or concat.inputs[0] is not rotation.result:
        return None
    return _with_rest(context, rotation, lanes, concat) if axis_from_back(context, concat) == -1 else None


def _with_rest(context: RewriteContext, rotation: Rotation, lanes: Lanes, concat: ir.Node) -> Rotation | None:
    rest = trace(context, operand(concat, -1))
    if rest is None or not rest.shares_source(lanes):
        return None
    x = _holder(context, rotation.x, lanes.picking(np.concatenate([lanes.picks, rest.picks])))
    return None if x is None else rotation._replace(x=x, result=concat.outputs[0])


def _holder(context: RewriteContext, part: ir.Value, lanes: Lanes) -> ir.Value | None:
    """The value that `part` was cut from which has exactly these lanes."""
    dims, value = (*context[part].dims[:-1], lanes.picks.size), part
    for _ in range(_MAX_STEPS):
        if value is lanes.source or (node := value.producer()) is None or not node.inputs:
            return None
        value = operand(node, 0)
        if context.same_dims(value, dims) and lanes.matches(trace(context, value)):
            return value
    return None


def _paired(a: NDArray[np.int64], b: NDArray[np.int64], interleaved: bool) -> NDArray[np.int64]:
    return np.stack([a, b], -1 if interleaved else 0).ravel()

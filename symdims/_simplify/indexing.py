"""Gathers and scatters that are needless, mostly because their indices name every element in order."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from symdims._algebra.expr import Dim
from symdims._rewriting.plan import Plan
from symdims._rewriting.site import Site, on, operand, operands, producer
from symdims._rewriting.understood import kind
from symdims._simplify.order import MAX_CHAIN, keeps_order, same_count
from symdims._simplify.reshapes import reshaped_by_constants

_MAX_INDICES = 2**16  # of a constant that is worth comparing


@on("Gather")
def drop_gather(site: Site) -> Plan | None:
    data, indices = operand(site.node, 0), operand(site.node, 1)
    shape = site[indices].shape
    if shape is None or len(shape) != 1 or not site.same_dims(data, site.result.shape):
        return None
    return site.replace(data if _counts_along(site, indices, 0) else None)


@on("GatherND")
def reshape_gather(site: Site) -> Plan | None:
    node = site.node
    result = site[node.outputs[0]].shape
    if result is None or node.attributes.get_int("batch_dims") or not _lists_all_in_order(site):
        return None
    data = operand(node, 0)
    return site.replace(data if site.same_dims(data, result) else reshaped_by_constants(site, data, result))


@on("ScatterND")
def take_updates(site: Site) -> Plan | None:
    node = site.node
    if node.attributes.get_string("reduction", "none") != "none":
        return None
    updates = operand(node, 2)
    same_shape = site.same_dims(updates, operand(node, 0))
    return site.replace(updates if same_shape and _lists_all_in_order(site) else None)


@on("ScatterND")
def skip_overwritten(site: Site) -> Plan | None:
    """TorchScript writes `x[i] /= y` as the same assignment twice."""
    node, earlier = site.node, producer(site.node.inputs[0], "ScatterND")
    if earlier is not None and earlier.inputs[1] is node.inputs[1]:
        if node.attributes.get_string("reduction", "none") == "none":
            return site.replace_input(0, operand(earlier, 0))
    return None


def _lists_all_in_order(site: Site) -> bool:
    """Whether the node's index tuples run once through the leading axes of its data."""
    indices = operand(site.node, 1)
    data, shape = site[operand(site.node, 0)].shape, site[indices].shape
    if data is None or not shape or not isinstance(depth := shape[-1], int) or not 0 < depth <= len(data):
        return False
    if not same_count(site, shape[:-1], data[:depth]):
        return False
    if (array := site.array(indices, _MAX_INDICES)) is not None:
        lengths = [dim for dim in data[:depth] if isinstance(dim, int)]
        places = array.reshape(-1, depth).T
        return len(lengths) == depth and np.array_equal(places, np.indices(lengths).reshape(depth, -1))
    concat = producer(indices, "Concat")
    if concat is None and depth > 1:
        return False
    columns = [indices] if depth == 1 or concat is None else operands(concat)
    if len(columns) != depth or not all(site.same_dims(column, (*shape[:-1], 1)) for column in columns):
        return False
    return all(_counts_as(site, column, site[operand(site.node, 0)].dims, axis) for axis, column in enumerate(columns))


def _counts_as(site: Site, value: ir.Value, dims: tuple[Dim, ...], axis: int, steps: int = MAX_CHAIN) -> bool:
    """Whether `value`, read in order as a tensor of `dims`, holds each element's own index along `axis`."""
    own = site[value].shape
    if own is None or dims[axis] == 1:
        return dims[axis] == 1 and site[value].fill == 0
    return any(
        site.table.equal(dim, dims[axis])
        and same_count(site, own[:index], dims[:axis])
        and _counts_along(site, value, index, steps)
        for index, dim in enumerate(own)
    )


def _counts_along(site: Site, value: ir.Value, axis: int, steps: int = MAX_CHAIN) -> bool:
    """Whether each element of `value` is its own index along `axis`."""
    tensor, node = site[value], value.producer()
    if (array := site.array(value, _MAX_INDICES)) is not None:
        return bool((np.moveaxis(array, axis, -1) == np.arange(array.shape[axis])).all())
    if node is None or not kind(node) or not steps:
        return False
    if node.op_type == "Range":
        return site[operand(node, 0)].fill == 0 and site[operand(node, 2)].fill == 1
    if node.op_type == "Expand":
        source, from_end = operand(node, 0), axis - tensor.rank
        before = site[source].shape
        if before is None or len(before) < -from_end or not site.table.equal(before[from_end], tensor.dims[axis]):
            return False
        return _counts_along(site, source, len(before) + from_end, steps - 1)
    return keeps_order(site, node) and _counts_as(site, operand(node, 0), tensor.dims, axis, steps - 1)


RULES = [drop_gather, reshape_gather, take_updates, skip_overwritten]

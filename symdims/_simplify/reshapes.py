"""These rules drop and merge reshapes and Transposes, and give each Reshape a constant target."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import islice
from typing import cast

import onnx_ir as ir

from symdims._algebra.expr import Dim
from symdims._ops import ELEMENTWISE, RESHAPES
from symdims._ops.layout import permutation
from symdims._ops.tensor import TRACKED_FLOATS
from symdims._rewriter.context import RewriteContext, input_of, on, operand, operands, producer, sole_user
from symdims._rewriter.matching import copy_node, known_rank, padded
from symdims._rewriter.permutations import composed_perm, transposed
from symdims._rewriter.plan import Operand, Plan, Planned, ints, new
from symdims._rewriter.plan_builder import added_ones, constant_target
from symdims._rewriter.views import View, dense, traced
from symdims._simplify.matching import (
    MAX_CHAIN,
    SOMETIMES_RESHAPES,
    are_numbers,
    holds_sizes,
    is_read_only_by,
    keeps_order,
    same_count,
)

_MAX_ELEMENTWISE_NODES = 16


@on(*RESHAPES, *SOMETIMES_RESHAPES)
def merge_reshapes(context: RewriteContext) -> Plan | None:
    """Rewrite `Reshape(Unsqueeze(x), s) -> Reshape(x, constant)`, or to `x` if that has the shape.

    The chain may hold any nodes that keep the order of the elements. The earliest source is best.
    """
    node = context.node
    dims = context.result.shape
    if dims is None or not keeps_order(context, node):
        return None
    sources = [operand(node, 0)]  # the earliest first
    while len(sources) < MAX_CHAIN:
        inner = sources[0].producer()
        if inner is None or not keeps_order(context, inner):
            break
        sources.insert(0, operand(inner, 0))
    for source in sources:
        if context.same_dims(source, dims):
            return context.replace(source)
    if holds_sizes(context.result):
        return None
    has_computed_target = node.op_type in ("Reshape", "Expand") and context[operand(node, 1)].ints is None
    if not has_computed_target:
        sources.pop()  # from its own input, the node is as good as it gets
    for source in sources:
        reshaped = _reshape_by_constants(context, source, context[source].shape, dims)
        if reshaped is None:
            continue
        # To give a Reshape another target takes half as long as to make a new one.
        if reshaped.op == node.op_type == "Reshape" and source is node.inputs[0]:
            if not node.attributes.get_int("allowzero"):
                return context.replace_input(1, cast("Operand", reshaped.inputs[1]))
        return context.replace(reshaped)
    if node.op_type == "Reshape" and sources and sources[0] is not node.inputs[0]:
        return context.replace(_reshape_by_same_target(context, sources[0]))
    return None


def with_dims(context: RewriteContext, x: Operand, before: Sequence[Dim], dims: Sequence[Dim]) -> Operand | None:
    """Reshape `x` from `before` to `dims`, or return None if that needs a computed target."""
    if context.same_dims(tuple(before), tuple(dims)):
        return x
    return _reshape_by_constants(context, x, before, dims)


def _reshape_by_constants(
    context: RewriteContext, source: Operand, before: Sequence[Dim] | None, dims: Sequence[Dim]
) -> Planned | None:
    """Return an Unsqueeze, Squeeze, Reshape or Flatten that gives `dims` from constants alone."""
    if before is not None:
        axes = added_ones(context.table, before, dims)
        if axes:
            return new("Unsqueeze", source, axes=axes)
        axes = added_ones(context.table, dims, before)
        if axes:
            return new("Squeeze", source, axes=axes)
    target = constant_target(context.table, before or (), dims)
    if target is not None:
        return new("Reshape", source, ints(target))
    # Before opset 9, Flatten takes only floats.
    if before and len(dims) == 2 and (context.opset >= 9 or context.result.dtype in TRACKED_FLOATS):
        for axis in range(1, len(before)):
            if same_count(context, before[:axis], dims[:1]) and same_count(context, before[axis:], dims[1:]):
                return new("Flatten", source, axis=axis)
    return None


def _reshape_by_same_target(context: RewriteContext, source: ir.Value) -> Planned | None:
    """Apply the node's target to `source`, unless a 0 in it could copy a dim of the input."""
    target = operand(context.node, 1)
    entries = context[target].symbolic_ints
    if entries is None:
        return None
    if all(context.table.differ(entry, 0) for entry in entries):
        return new("Reshape", source, target)
    if context.opset >= 14 and context.same_dims(entries, context.result.shape):
        return new("Reshape", source, target, allowzero=1)
    return None


@on(*RESHAPES, after=ELEMENTWISE)
def reshape_once(context: RewriteContext) -> Plan | None:
    """Rewrite `Reshape(Add(Reshape(x), bias)) -> Reshape(Add(x, Reshape(bias)))`.

    Any element-wise nodes may stand for the Add. The bias is then folded.
    """
    last = operand(context.node, 0)
    after = context.result.shape
    if after is None or context[last].shape is None or holds_sizes(context.result):
        return None
    nodes = _elementwise_region(context, last)
    if not nodes:
        return None
    for user in context.node.outputs[0].consumers():
        if len(after) == 2 and user.op_type in ("Gemm", "MatMul"):
            return None  # `multiply_unflattened` needs the dims that this would lose

    # The region's inputs are reshapes, which are skipped, and others, which are broadcast.
    inner = context.dims(last)
    sources: dict[ir.Value, ir.Value] = {}
    others = []
    for node in nodes:
        for value in operands(node):
            source = input_of(value, *RESHAPES)
            if source and context.same_dims(value, inner):
                sources[value] = source
            elif value.producer() not in nodes:
                others.append(value)
    if not sources:
        return None
    first = next(iter(sources.values()))
    if not all(context.same_dims(source, first) for source in sources.values()):
        return None
    before = context.dims(first)
    frees_reshape = any(is_read_only_by(value, nodes) for value in sources)
    if not frees_reshape and not context.same_dims(before, after):
        return None  # as many Reshapes would remain

    new_values: dict[ir.Value, Operand | None] = {**sources}
    for value in others:
        new_values[value] = _rebroadcast(context, value, inner, before)
        if new_values[value] is None:
            return None
    for node in reversed(nodes):
        result = copy_node(node, *map(new_values.get, operands(node)))
        new_values[node.outputs[0]] = result
    return context.replace(with_dims(context, result, before, after))


def _elementwise_region(context: RewriteContext, last: ir.Value) -> list[ir.Node]:
    """Return the element-wise nodes of one shape that only serve to compute `last`, readers first."""
    nodes = [context.node]
    pending = [last]
    while pending and len(nodes) <= _MAX_ELEMENTWISE_NODES:
        value = pending.pop()
        node = producer(value, *ELEMENTWISE)
        if not node or node in nodes or node.graph is not context.node.graph:
            continue
        if is_read_only_by(value, nodes) and context.same_dims(value, last):
            nodes.append(node)
            pending += operands(node)
    return nodes[1:]


def _rebroadcast(
    context: RewriteContext, value: ir.Value, old: tuple[Dim, ...], dims: tuple[Dim, ...]
) -> Operand | None:
    """Reshape `value` so that broadcasting it to `dims` gives the same elements as to `old`."""
    own = context[value].static
    if own is None or 0 in own:
        return None
    spanned = own
    while spanned[:1] == (1,):
        spanned = spanned[1:]
    if not context.same_dims(spanned, old[len(old) - len(spanned) :]):
        return None
    for start in reversed(range(len(dims) + 1)):
        trailing = dims[start:]
        if not are_numbers(trailing) or not same_count(context, trailing, spanned):
            continue
        if len(own) <= len(dims) and padded(trailing, len(own)) == own:
            return value
        if context.stored(value) is None:  # only a constant is reshaped for free
            return None
        return new("Reshape", value, ints(trailing))
    return None


@on("Transpose")
def merge_transposes(context: RewriteContext) -> Plan | None:
    """Rewrite `Transpose(Transpose(x)) -> Transpose(x)`, or to `x` if no axis moves."""
    source = operand(context.node, 0)
    perm = context.decode(permutation)
    if perm is None:
        return None
    inner = producer(source, "Transpose")
    if inner:
        first = context.decode(permutation, inner)
        if first is not None and len(first) == len(perm):
            return context.replace(transposed(operand(inner, 0), composed_perm(first, perm)))
    if perm == sorted(perm):
        return context.replace(source)
    return None


@on(*RESHAPES, after=["Transpose"])
def transpose_without_reshaping(context: RewriteContext) -> Plan | None:
    """Rewrite `Reshape(Transpose(Reshape(x))) -> Transpose(x)` if axes are merged and split again."""
    middle = operand(context.node, 0)
    source = input_of(input_of(middle, "Transpose"), *RESHAPES)
    if not source or not sole_user(middle):
        return None
    result = context.node.outputs[0]
    if not context.result.shape or known_rank(context[source]) != context.result.rank:
        return None
    if Counter(context.dims(source)) != Counter(context.dims(result)):
        return None
    for view in islice(traced(context, View(result, dense(context.dims(result)))), 4):
        if view.source is source:
            break
    else:
        return None
    # Each axis of the result must be one axis of the source, with the same size and stride.
    unused: list[object] = [*dense(context.dims(source))]
    perm = []
    for wanted in view.axes:
        if wanted not in unused:
            return None
        perm.append(unused.index(wanted))
        unused[perm[-1]] = None
    return context.replace(transposed(source, perm))


TRANSPOSE_RULES = [merge_transposes, transpose_without_reshaping]

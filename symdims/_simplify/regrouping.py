"""Reshapes that meet across element-wise nodes become one, or none."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from symdims._algebra.expr import Dim
from symdims._ops import ELEMENTWISE, RESHAPES
from symdims._rewriter.context import RewriteContext, on, operand, operands, producer
from symdims._rewriter.plan import Operand, Plan, ints, new
from symdims._simplify.matching import padded, same_count
from symdims._simplify.reshapes import with_dims
from symdims._simplify.sizes import holds_sizes

_MAX_NODES = 16


@on(*RESHAPES, after=ELEMENTWISE)
def reshape_once(context: RewriteContext) -> Plan | None:
    """`Reshape(Add(Reshape(x), bias))` is `Reshape(Add(x, reshaped bias))`."""
    last, after = operand(context.node, 0), context.result.shape
    if (
        after is None
        or context[last].shape is None
        or holds_sizes(context.result)
        or not (nodes := _run_before(context, last))
    ):
        return None
    if len(after) == 2 and any(user.op_type in ("Gemm", "MatMul") for user in context.node.outputs[0].consumers()):
        return None  # the product is to take the dims that this would lose
    inner, computed = context.dims(last), {node.outputs[0] for node in nodes}
    read = [value for node in nodes for value in operands(node) if value not in computed]
    reshapes = {
        value: node for value in read if (node := producer(value, *RESHAPES)) and context.same_dims(value, inner)
    }
    new_values: dict[ir.Value, Operand | None] = {value: operand(node, 0) for value, node in reshapes.items()}
    sources = [operand(node, 0) for node in reshapes.values()]
    if not sources or not all(context.same_dims(source, sources[0]) for source in sources):
        return None
    before = context.dims(sources[0])
    if not context.same_dims(before, after) and not any(_is_read_only_by(value, nodes) for value in reshapes):
        return None
    new_values |= {value: _regrouped(context, value, inner, before) for value in read if value not in reshapes}
    if any(value is None for value in new_values.values()):
        return None
    for node in reversed(nodes):
        attributes = {name: attribute.value for name, attribute in node.attributes.items()}
        result = new(node.op_type, *(new_values[value] for value in operands(node)), **attributes)
        new_values[node.outputs[0]] = result
    return context.replace(with_dims(context, result, before, after))


def _run_before(context: RewriteContext, last: ir.Value) -> list[ir.Node]:
    """The element-wise nodes of one shape that serve only to compute `last` for the site's node, readers first."""
    nodes, pending = [context.node], [last]
    while pending and len(nodes) <= _MAX_NODES:
        node = producer(value := pending.pop(), *ELEMENTWISE)
        if node and node not in nodes and node.graph is context.node.graph and _is_read_only_by(value, nodes):
            if context.same_dims(value, last):
                nodes.append(node)
                pending += operands(node)
    return nodes[1:]


def _is_read_only_by(value: ir.Value, nodes: list[ir.Node]) -> bool:
    return not value.is_graph_output() and all(user in nodes for user, _ in value.uses())


def _regrouped(context: RewriteContext, value: ir.Value, old: Sequence[Dim], dims: Sequence[Dim]) -> Operand | None:
    """`value`, which is broadcast to `old`, such that it gives the same elements when it is broadcast to `dims`."""
    own = context[value].static
    if own is None or 0 in own:
        return None
    spanned = list(own[next((axis for axis, size in enumerate(own) if size != 1), len(own)) :])
    if not context.same_dims(tuple(spanned), tuple(old[len(old) - len(spanned) :])):
        return None
    for start in reversed(range(len(dims) + 1)):
        if all(isinstance(dim, int) for dim in dims[start:]) and same_count(context, dims[start:], spanned):
            if len(own) <= len(dims) and padded(dims[start:], len(own)) == own:
                return value
            return None if context.stored(value) is None else new("Reshape", value, ints(dims[start:]))
    return None


RULES = [reshape_once]

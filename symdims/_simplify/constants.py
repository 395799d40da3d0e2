"""Drop what nothing uses or never runs, and hold each constant once, as an initializer of the main graph."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from symdims._graph.walks import is_used
from symdims._ops.tensor import MAX_INTEGER_ELEMENTS
from symdims._rewriter.constants import SMALL_BYTES
from symdims._rewriter.context import RewriteContext, on
from symdims._rewriter.editor import Editor
from symdims._rewriter.plan import Operand, Plan


def share_initializers(editor: Editor) -> Iterator[Plan]:
    """Drop the unused ones, and keep the first of those that are equal. Two branches share one of the main graph."""
    main = editor.model.graph
    for value in [value for graph in (main, *editor.outer) for value in graph.initializers.values()]:
        if editor.constants.is_first(value) and value.uses():
            continue
        if (stored := editor.inferred.stored(value)) is None or value.is_graph_output():
            continue
        if not value.uses():
            yield Plan({value: None})
        elif (
            not _is_packed_at_load(value, stored)
            and (first := editor.constants.first_equal(value, stored)) is not value
        ):
            is_visible = first.graph is main or first.graph is value.graph
            yield Plan({value: first} if is_visible else dict.fromkeys((first, value), stored))


def lift_constants(editor: Editor) -> Iterator[Plan]:
    """What `replace_known` would do for each Constant node, in one plan. An export may be a third of those."""
    kinds = editor.kinds
    sites = (
        RewriteContext(editor, node)
        for node in editor.positions
        if kinds[node] == "Constant" and not editor.is_frozen(node)
    )
    if known := {value: contents for context in sites for value, contents in _known(context).items()}:
        yield Plan(known)


def _is_packed_at_load(value: ir.Value, stored: ir.TensorProtocol) -> bool:
    """ONNX Runtime makes a MatMulNBits of a quantized weight. If that is shared, it declines or fails to load."""
    decoders = (user for user, _ in value.uses() if user.op_type == "DequantizeLinear")
    readers = (reader for decoder in decoders for reader in decoder.successors())
    return any(reader.op_type in ("MatMul", "Gemm") for reader in readers) and stored.nbytes > SMALL_BYTES


@on()
def drop_unused(context: RewriteContext) -> Plan | None:
    outputs = context.node.outputs
    return Plan(dict.fromkeys(outputs)) if outputs and not any(map(is_used, outputs)) else None


@on()
def replace_known(context: RewriteContext) -> Plan | None:
    return Plan(known) if (known := _known(context)) else None


def _known(context: RewriteContext) -> dict[ir.Value, Operand]:
    """The outputs that the model stores, or that inference has computed."""
    known: dict[ir.Value, Operand] = {}
    op_type = context.node.op_type
    for output in context.node.outputs if op_type != "Identity" else ():  # that only stays to name an output
        if ((tensor := context[output]).elements is not None or op_type == "Constant") and is_used(output):
            array = None if tensor.dtype is ir.DataType.STRING else context.array(output, MAX_INTEGER_ELEMENTS)
            if (contents := context.stored(output) if array is None else array) is not None:
                known[output] = contents
    return known


@on("If")
def inline_decided_branch(context: RewriteContext) -> Plan | None:
    if (branch := context.editor.inferred.taken_branch(context.node)) is None:
        return None
    lifted = {value: value.const_value for value in branch.initializers.values()}
    return Plan({**dict(zip(context.node.outputs, branch.outputs)), **lifted}, inlined=branch)

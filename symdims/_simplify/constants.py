"""Hold each constant once, as an initializer of the main graph."""

from __future__ import annotations

import onnx_ir as ir

from symdims._rewriting.editor import Editor, is_used
from symdims._rewriting.tensors import MAX_SHARED_BYTES, read


def share_initializers(editor: Editor) -> None:
    """Drop the unused ones, and keep the first of small ones that are equal."""
    for value in list(editor.model.graph.initializers.values()):
        stored = editor.stored(value)
        if stored is None or value.is_graph_output():
            continue
        if not value.uses():
            editor.prune(value)
        elif _is_small(stored) and (first := editor.shared(value, read(stored))) is not value:
            editor.replace(value, first)


def replace_known(editor: Editor, node: ir.Node) -> bool:
    """Replace the outputs that the model stores or that inference has computed. Tells whether the node is gone."""
    if node.op_type == "Identity":  # it only stays where it makes a graph output
        return False
    for output in node.outputs:
        if node.op_type == "Constant" or (editor[output].elements is not None and is_used(output)):
            if (constant := as_initializer(editor, output)) is not None:
                editor.replace(output, constant)
    return node.graph is None


def as_initializer(editor: Editor, value: ir.Value) -> ir.Value | None:
    """An initializer of the main graph that equals `value`, if that is stored or known."""
    if (known := editor.known(value)) is not None or (stored := editor.stored(value)) is None:
        return known
    return editor.constant(read(stored)) if _is_small(stored) else editor.initializer(stored)


def _is_small(tensor: ir.TensorProtocol) -> bool:
    return tensor.dtype is not ir.DataType.STRING and tensor.dtype.bitwidth >= 8 and tensor.nbytes <= MAX_SHARED_BYTES

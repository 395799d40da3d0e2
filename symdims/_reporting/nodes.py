from __future__ import annotations

import re

import onnx_ir as ir

from symdims._reporting.records import NodeRef


def node_ref(node: ir.Node) -> NodeRef:
    """onnx-ir makes up a name for a node that has none, but only its output can be found in the user's file."""
    made_up = not node.name or re.fullmatch(rf"node_{re.escape(node.op_type)}_\d+", node.name)
    return NodeRef(node.op_type, (node.outputs[0].name if made_up and node.outputs else node.name) or "")

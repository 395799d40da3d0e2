"""Name the rewrite that made a tensor. A rewrite calls each node that it adds `symdims/<rule>/<OpType>_<n>`."""

from __future__ import annotations

import re
from collections.abc import Iterable

import onnx_ir as ir

from symdims._verify.lineage import ancestors
from symdims._verify.shared import Shared

_RULE = re.compile(r"(?<![\w/])symdims/(\w[\w.-]*)/\w+", re.ASCII)
_UNSKIPPABLE = "guard"


def maker(name: str, shared: Shared) -> str:
    """The rewrites between `name` and the shared tensors before it, nearest first."""
    known = {value.name for value in shared.values}
    tensor = shared.counterparts[name]

    def is_private(value: ir.Value) -> bool:
        return value.name not in known or value.graph is not tensor.graph

    own = (value for value in ancestors([tensor], is_private) if value is tensor or is_private(value))
    nodes = [node for value in own if (node := value.producer()) is not None]
    found = advice(node.name or "" for node in nodes)
    return found or f"; no rewrite has named a node there, so look at what its {nodes[0].op_type} reads"


def advice(texts: Iterable[str]) -> str:
    """About the added nodes that `texts` name; empty if there is none."""
    rules = list(dict.fromkeys(rule for text in texts for rule in _RULE.findall(text)))
    if not rules:
        return ""
    flags = " ".join(f"--skip {rule}" for rule in rules if rule != _UNSKIPPABLE)
    remedy = f"which {flags} avoids" if flags else "which cannot be skipped"
    return f"; it was made by the rewrite {' or '.join(rules)}, {remedy}"

"""Name the rewrite that made a tensor. A rewrite calls each node that it adds `symdims/<rule>/<OpType>_<n>`."""

from __future__ import annotations

import re
from collections.abc import Container, Iterable

import onnx_ir as ir

from symdims._verify.lineage import ancestors

_RULE = re.compile(r"(?<![\w/])symdims/(\w[\w.-]*)/\w+", re.ASCII)
_UNSKIPPABLE = "guard"


def maker(tensor: ir.Value, shared: Container[ir.Value]) -> str:
    """About the rewrites between `tensor` and the shared tensors before it, nearest first."""
    feeding = ancestors([tensor], lambda value: value not in shared)
    nodes = (value.producer() for value in feeding if value is tensor or value not in shared)
    return advice(node.name or "" for node in nodes if node is not None) or ", where no rewrite has added a node"


def advice(texts: Iterable[str]) -> str:
    """About the added nodes that `texts` name; empty if there is none."""
    rules = list(dict.fromkeys(rule for text in texts for rule in _RULE.findall(text)))
    if not rules:
        return ""
    flags = " ".join(f"--skip {rule}" for rule in rules if rule != _UNSKIPPABLE)
    remedy = f"which {flags} avoids" if flags else "which cannot be skipped"
    return f", made by the rewrite {' or '.join(rules)}, {remedy}"

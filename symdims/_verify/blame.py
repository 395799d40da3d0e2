"""Name the rewrite that made a tensor. A rewrite calls each node that it adds `symdims/<rule>/<OpType>_<n>`."""

from __future__ import annotations

import re
from collections.abc import Container, Iterable

import onnx_ir as ir

from symdims._graphs import all_nodes
from symdims._rewriting.worklist import GUARD
from symdims._verify.lineage import ancestors

_RULE = re.compile(r"(?<![\w/])symdims/(\w[\w.-]*)/\w+", re.ASCII)


def maker(tensor: ir.Value, shared: Container[ir.Value], original: ir.Model) -> str:
    """About the rewrites between `tensor` and the shared tensors before it, nearest first."""
    feeding = ancestors([tensor], lambda value: value not in shared)
    nodes = (value.producer() for value in feeding if value is tensor or value not in shared)
    return advice((node.name or "" for node in nodes if node), original) or ", where no rewrite has added a node"


def advice(texts: Iterable[str], original: ir.Model) -> str:
    """About the added nodes that `texts` name; empty if there is none. An earlier run added those of `original`."""
    old = {node.name for node in all_nodes(original.graph)}
    rules = list(dict.fromkeys(match[1] for text in texts for match in _RULE.finditer(text) if match[0] not in old))
    if not rules:
        return ""
    flags = " ".join(f"--skip {rule}" for rule in rules if rule != GUARD)
    remedy = f"which {flags} avoids" if flags else "which cannot be skipped"
    return f", made by the rewrite {' or '.join(rules)}, {remedy}"

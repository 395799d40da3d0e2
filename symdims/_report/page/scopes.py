"""This module finds the module of the source program that each node came from."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TypeVar

import onnx_ir as ir

ScopePath = tuple[str, ...]
Place = TypeVar("Place")

_TORCH_SCOPES = "pkg.torch.onnx.name_scopes"  # It holds a text such as "['', 'net', 'net.fc', 'linear']".
_NO_MODULE = "_empty_nn_module_stack_from_metadata_hook"  # PyTorch says so of nodes that it adds itself.
_MAX_DEPTH = 16
_LEAST_NAMED_SHARE = 0.1  # Fewer scopes are accidents of naming, and say nothing of the other nodes.


def scope_paths(nodes: Sequence[ir.Node]) -> dict[ir.Node, ScopePath]:
    """Return a path such as `("encoder", "layers.0")` for each node. It is empty at the top level."""
    paths = {}
    for node in nodes:
        path = _stated_path(node)
        if path is not None:
            paths[node] = path[:_MAX_DEPTH]
    if len(paths) < _LEAST_NAMED_SHARE * len(nodes):
        paths.clear()
    spread_to_neighbours(paths, nodes)
    return {node: paths.get(node, ()) for node in nodes}


def spread_to_neighbours(places: dict[ir.Node, Place], nodes: Sequence[ir.Node]) -> None:
    """Give each node that has no place that of a reader, or else that of an operand's producer."""
    for node in reversed(nodes):
        _adopt(places, node, node.successors())
    for node in nodes:
        _adopt(places, node, node.predecessors())


def _adopt(places: dict[ir.Node, Place], node: ir.Node, neighbours: Sequence[ir.Node]) -> None:
    for neighbour in neighbours:
        if neighbour in places:
            places.setdefault(node, places[neighbour])
            return


def _stated_path(node: ir.Node) -> ScopePath | None:
    modules = re.findall(r"'([^']*)'", node.metadata_props.get(_TORCH_SCOPES, ""))
    if modules and _NO_MODULE not in modules:
        path = []
        for outer, module in zip(["", *modules], modules[:-1]):  # The last names the operator.
            if module:
                path.append(module.removeprefix(f"{outer}."))
        return tuple(path)
    for name in (node.name, *(value.name for value in node.outputs)):
        if name and "/" in name and not name.startswith("symdims/"):
            first, _, _ = name.partition(";")  # TensorFlow joins the names of nodes that it has merged.
            return tuple(filter(None, first.split("/")[:-1]))
    return None

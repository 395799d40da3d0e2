"""This module arranges a graph as a tree of blocks, in which repeated layers are folded."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import onnx_ir as ir

from symdims._algebra.expr import Dim
from symdims._cost.model import CostModel
from symdims._graph.walks import op_name, subgraphs
from symdims._ops.tensor import INTEGER_RANGES
from symdims._report.page.scopes import ScopePath, scope_paths
from symdims._report.records import node_ref

_MAX_PERIOD = 64  # A layer that repeats has at most this many blocks.
_MAX_LABEL_PARTS = 3
_LEAST_RUNS = 4  # Fewer like MatMuls in a row are more likely a query, a key and a value than layers.


@dataclass(eq=False)
class Block:
    """A block is a part of one graph. It opens into its `children`, or without those into its `nodes`.

    A "scope" is a module of the source program, and a "run" holds nodes that lie between such modules.
    A "repeat" has a child for each repetition, and a "control" node has one for each of its subgraphs.
    """

    kind: Literal["scope", "run", "repeat", "control"]
    label: str
    nodes: list[ir.Node]  # These include the children's, other than those in subgraphs.
    children: list[Block] = field(default_factory=list)


class BlockTree:
    """Builds the blocks of one graph.

    Blocks count as repetitions if their names differ only in numbers, they have the same multiply-adds
    node for node, and they give the same shape. So a first layer that also prepares a mask is one of them.
    Amounts are compared at the sizes of `costs`, since a broadcast can lengthen the formulas in each layer.
    """

    def __init__(self, graph: ir.Graph, costs: CostModel) -> None:
        self._costs = costs
        self._inferred = costs.inferred
        self._nodes = [node for node in graph if op_name(node) != "Constant"]
        self._positions = {node: index for index, node in enumerate(self._nodes)}
        self._paths: dict[ir.Node, ScopePath] = scope_paths(self._nodes)

    def root(self, label: str) -> Block:
        children = self._children(self._nodes, 0)
        if len(children) == 1 and children[0].kind == "scope" and children[0].children:
            children = children[0].children
        return Block("scope", label, self._nodes, children)

    def _scope(self, label: str, nodes: list[ir.Node], depth: int) -> Block:
        children = self._children(nodes, depth)
        if len(children) == 1:
            (only,) = children
            if only.kind == "run":
                return Block("scope", label, nodes)
            if only.kind == "scope":
                # TorchScript names the items of a Sequential after it, as in "stem/stem.0".
                joined = only.label if only.label.startswith(f"{label}.") else f"{label}/{only.label}"
                return Block("scope", joined, nodes, only.children)
        return Block("scope", label, nodes, children)

    def _children(self, nodes: list[ir.Node], depth: int) -> list[Block]:
        """Split the nodes of one scope. An inner scope stands where its last node does."""
        inner: dict[str, list[ir.Node]] = {}
        for node in nodes:
            if len(self._paths[node]) > depth:
                inner.setdefault(self._paths[node][depth], []).append(node)
        blocks: list[Block] = []
        loose: list[ir.Node] = []
        for node in nodes:
            if len(self._paths[node]) <= depth:
                loose.append(node)
                continue
            name = self._paths[node][depth]
            if node is inner[name][-1]:
                blocks += self._runs(loose)
                blocks.append(self._scope(name, inner[name], depth + 1))
                loose = []
        blocks += self._runs(loose)
        return self._folded(blocks)

    def _runs(self, nodes: list[ir.Node]) -> Iterator[Block]:
        """Cut nodes without a scope before each that has multiply-adds, and around control flow."""
        runs: list[list[ir.Node]] = []
        for node in nodes:
            if not runs or self._costs.node_macs(node) != 0 or _has_graphs(node) or _has_graphs(runs[-1][0]):
                runs.append([])
            runs[-1].append(node)
        for run in runs:
            if _has_graphs(run[0]):
                yield self._control(run[0])
            else:
                yield Block("run", self._operators(run), run)

    def _control(self, node: ir.Node) -> Block:
        names = {id(attribute.value): name for name, attribute in node.attributes.items()}
        children = []
        for graph in self._inferred.walked_subgraphs(node):
            children.append(BlockTree(graph, self._costs).root(names.get(id(graph), "subgraph")))
        return Block("control", str(node_ref(node)), [node], children)

    def _operators(self, nodes: list[ir.Node]) -> str:
        """Name nodes by their first operators, of which size arithmetic says the least."""
        telling = [node for node in nodes if not self._computes_sizes(node)]
        if not telling:
            return "size arithmetic"
        return _abridged([node.op_type for node in telling])

    def _computes_sizes(self, node: ir.Node) -> bool:
        for value in node.outputs:
            tensor = self._inferred[value]
            if tensor.elements is None or tensor.dtype not in INTEGER_RANGES:
                return False
        return True

    def _folded(self, blocks: list[Block]) -> list[Block]:
        """Replace each series of repetitions by one block."""
        # Runs without multiply-adds differ from layer to layer, so each goes with the block before it.
        units: list[list[Block]] = []
        for block in blocks:
            if not units or not self._is_glue(block):
                units.append([])
            units[-1].append(block)
        numbers: dict[Hashable, int] = {}
        signatures = [numbers.setdefault(self._signature(unit[0]), len(numbers)) for unit in units]

        folded: list[Block] = []
        done = 0
        for start, period, count in _repetitions(signatures):
            if period == 1 and count < _LEAST_RUNS and units[start][0].kind == "run":
                continue
            folded += itertools.chain(*units[done:start])
            done = start + period * count
            members = [[*itertools.chain(*units[at : at + period])] for at in range(start, done, period)]
            after = []
            if self._is_glue(members[-1][-1]) and not self._is_glue(members[0][-1]):
                after.append(members[-1].pop())
            folded += [self._repeat(members), *after]
        folded += itertools.chain(*units[done:])
        return folded

    def _is_glue(self, block: Block) -> bool:
        return block.kind == "run" and self._costs.macs(block.nodes) == 0

    def _signature(self, block: Block) -> Hashable:
        work = Counter((node.op_type, self._costs.node_macs(node)) for node in block.nodes)
        heavy = frozenset((key, count) for key, count in work.items() if key[1] != 0)
        if block.kind == "run":
            return heavy, tuple(map(self._sizes, block.nodes[0].outputs))
        result = main_result(block, self._costs)
        shape = None if result is None else self._sizes(result)
        return _stem(block.label), heavy or self._operators(block.nodes), shape

    def _sizes(self, value: ir.Value) -> tuple[Dim, ...]:
        return tuple(map(self._costs.sized, self._inferred[value].shape or ()))

    def _repeat(self, members: list[list[Block]]) -> Block:
        children = []
        for number, blocks in enumerate(members, 1):
            if len(blocks) == 1:
                children.append(blocks[0])
            else:
                children.append(Block("scope", f"repetition {number}", self._nodes_of(blocks), blocks))
        first = members[0]
        stems = [_stem(block.label) for block in first if block.kind != "run"]
        if len(first) == 1 and not stems:
            stems = [first[0].label]
        label = _abridged(stems) or "layer"
        return Block("repeat", label, self._nodes_of(children), children)

    def _nodes_of(self, blocks: list[Block]) -> list[ir.Node]:
        nodes = itertools.chain(*(block.nodes for block in blocks))
        return sorted(nodes, key=self._positions.__getitem__)


def main_result(block: Block, costs: CostModel) -> ir.Value | None:
    """Return the last value that leaves `block`. A tensor of data goes before a vector of sizes."""
    inside = set(block.nodes)
    fallback = None
    for node in reversed(block.nodes):
        for value in node.outputs:
            if value.is_graph_output() or not inside.issuperset(value.consumers()):
                if costs.inferred[value].elements is None:
                    return value
                fallback = fallback or value
    return fallback


def _repetitions(signatures: Sequence[int]) -> list[tuple[int, int, int]]:
    """Return the start, period and count of disjoint series, in order. Those that fold the most win."""
    found = []
    for period in range(1, min(_MAX_PERIOD, len(signatures) // 2) + 1):
        start = 0
        matches = (a == b for a, b in zip(signatures, signatures[period:]))
        for is_match, group in itertools.groupby(matches):
            length = len(list(group))
            if is_match and length >= period:
                found.append((start, period, length // period + 1))
            start += length
    chosen = []
    taken: set[int] = set()
    for start, period, count in sorted(found, key=lambda series: series[1] * (1 - series[2])):
        covered = range(start, start + period * count)
        if taken.isdisjoint(covered):
            taken.update(covered)
            chosen.append((start, period, count))
    return sorted(chosen)


def _has_graphs(node: ir.Node) -> bool:
    return bool(list(subgraphs(node)))


def _stem(label: str) -> str:
    """Drop the numbers that count modules: `layers.3` and `dense_7` become `layers` and `dense`."""
    return re.sub(r"[._]\d+(?=/|$)|^\d+$", "", label) or "layer"


def _abridged(names: list[str]) -> str:
    distinct = list(dict.fromkeys(names))
    text = ", ".join(distinct[:_MAX_LABEL_PARTS])
    if len(distinct) > _MAX_LABEL_PARTS:
        text += ", …"
    return text

"""Fold chains of nodes on constants. Each is judged by what it leaves in the model, and the best go first."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Iterator

import onnx_ir as ir

from symdims._graph.walks import is_used
from symdims._ops import REPEATS
from symdims._rewriter.constants import SMALL_BYTES
from symdims._rewriter.editor import Editor
from symdims._rewriter.plan import Plan
from symdims._simplify.folding import ends, folded, given, growth, is_foldable, size_in_bytes

_MAX_EARLY_REPEAT_BYTES = 2**14


def fold_chains(editor: Editor) -> Iterator[Plan]:
    """All but those that end by repeating a few numbers, which says more and takes less room as a node."""

    def is_bloat(node: ir.Node) -> bool:
        return node.op_type in (*REPEATS, "ConstantOfShape") and _bytes_of(editor, node) > _MAX_EARLY_REPEAT_BYTES

    return _cheapest_first(editor, _without_ends(_foldable(editor), is_bloat))


def fold_repeats(editor: Editor) -> Iterator[Plan]:
    """With what is left of the budget."""
    return _cheapest_first(editor, _foldable(editor))


def _cheapest_first(editor: Editor, nodes: list[ir.Node]) -> Iterator[Plan]:
    """By the bytes added for each node that goes. A chain that cannot be folded whole is tried again, cut short."""
    heap: list[tuple[float, int, list[ir.Node]]] = []
    serials = itertools.count()
    while True:
        for chain in _chains(editor, nodes):
            heapq.heappush(heap, (growth(editor, chain) / len(chain), next(serials), chain))
        if not heap:
            return
        chain, nodes = heapq.heappop(heap)[2], []
        if editor.budget.allows(growth(editor, chain)) and (plan := folded(editor, chain)) is not None:
            yield plan
        elif editor.unfoldable.isdisjoint(chain):
            nodes = _without_largest_ends(editor, chain)
        else:
            nodes = [node for node in chain if node not in editor.unfoldable]  # which holds their successors too


def _foldable(editor: Editor) -> list[ir.Node]:
    nodes, computed = [], set[ir.Value]()
    for node in sorted(editor.positions, key=editor.positions.__getitem__):
        if is_foldable(editor, node, computed):
            nodes.append(node)
            computed.update(node.outputs)
    return nodes


def _bytes_of(editor: Editor, node: ir.Node) -> int:
    return sum(size_in_bytes(editor[value]) for value in node.outputs if is_used(value))


def _without_largest_ends(editor: Editor, chain: list[ir.Node]) -> list[ir.Node]:
    inside = set(chain)
    largest = max((_bytes_of(editor, node) for node in chain if any(ends(node, inside))), default=None)
    return [] if largest is None else _without_ends(chain, lambda node: _bytes_of(editor, node) >= largest)


def _without_ends(nodes: list[ir.Node], is_unwanted: Callable[[ir.Node], bool]) -> list[ir.Node]:
    """Leave out the unwanted nodes whose results would be stored, and those that need them."""
    inside = set(nodes)
    for node in reversed(nodes):
        if is_unwanted(node) and any(ends(node, inside)):
            pending = [node]
            while pending:
                if (each := pending.pop()) in inside:
                    inside.remove(each)
                    pending += each.successors()
    return [node for node in nodes if node in inside]


def _chains(editor: Editor, nodes: list[ir.Node]) -> list[list[ir.Node]]:
    """Group the nodes that share a computed value or a weight, which only goes if all of its readers do."""
    leaders: dict[ir.Node | ir.Value, ir.Node | ir.Value] = {}

    def leader(member: ir.Node | ir.Value) -> ir.Node | ir.Value:
        while (above := leaders.setdefault(member, member)) is not member:
            leaders[member], member = leaders[above], above
        return member

    for node in nodes:
        for value in given(node):
            if editor.inferred.stored(value) is None:
                leaders[leader(value.producer() or value)] = leader(node)
            elif size_in_bytes(editor[value]) > SMALL_BYTES:
                leaders[leader(value)] = leader(node)
    chains: dict[ir.Node | ir.Value, list[ir.Node]] = {}
    for node in nodes:
        chains.setdefault(leader(node), []).append(node)
    return list(chains.values())

"""Constant folding replaces nodes on constants by their results, within the fold limit.

A fold that costs next to nothing is made at once. The other nodes are grouped into chains. Each
chain is judged by the bytes that it leaves in the model, and the cheapest go first.
"""

from __future__ import annotations

import heapq
import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from typing import cast

import onnx_ir as ir

from symdims._graph.walks import given_inputs, is_used, reachable, subgraphs
from symdims._ops import RANDOM, REPEATS
from symdims._ops.tensor import INTEGER_RANGES, MAX_FLOAT_ELEMENTS, TRACKED_FLOATS, DataType, Tensor
from symdims._rewriter.constants import SMALL_BYTES
from symdims._rewriter.context import GraphFacts, RewriteContext, on
from symdims._rewriter.editor import Editor
from symdims._rewriter.plan import Plan
from symdims._rewriter.sensitive_values import EXACT
from symdims._simplify.evaluation import Array, evaluate
from symdims._simplify.matching import is_read_only_by

MAX_INPUT_BYTES = 2**30  # the inputs of one node
_MAX_NEW_BYTES = 2**26  # its results may exceed its inputs by this, or by a higher fold limit
_MAX_SEARCHED_BYTES = 2**22  # the inputs of a node whose result's size is not known beforehand
_MAX_EARLY_REPEAT_BYTES = 2**14

_DTYPES = frozenset([*INTEGER_RANGES, *TRACKED_FLOATS, DataType.BFLOAT16])
# An Identity only stays to name an output.
_NEVER_FOLDED = frozenset([*RANDOM, "Dropout", "Constant", "Identity"])
_QUANTIZED = re.compile("[Qq]uantizeLinear|QLinear|Integer$")
_SEARCHES = ("Compress", "NonMaxSuppression", "NonZero", "Unique")


@on()
def fold(context: RewriteContext) -> Plan | None:
    """Rewrite `Op(constants) -> constant` if that adds few bytes, so that other rules can build on it."""
    node = context.node
    if not _is_foldable(context, node, ()):
        return None
    for value in given_inputs(node):
        # As part of a chain, a large tensor is read once for all of its readers.
        if size_in_bytes(context[value]) > _MAX_SEARCHED_BYTES and len(value.uses()) > 1:
            return None
    added = _growth(context, [node])
    if added > SMALL_BYTES:
        return None
    context.require_budget(added)
    return _fold_nodes(context, [node])


def fold_chains(editor: Editor) -> Iterator[Plan]:
    """Fold the chains, but for a last node that repeats a few numbers many times.

    Such a node tells the other rules more than its result would, and takes less room.
    """
    facts = GraphFacts(editor)
    nodes = _foldable_nodes(facts)
    repeats = set()
    for node in nodes:
        is_repeat = node.op_type in (*REPEATS, "ConstantOfShape")
        if is_repeat and _result_bytes(facts, node) > _MAX_EARLY_REPEAT_BYTES:
            repeats.add(node)
    return _fold_cheapest_first(editor, _without_last(nodes, repeats))


def fold_repeats(editor: Editor) -> Iterator[Plan]:
    """Fold what `fold_chains` has left, with the rest of the budget."""
    return _fold_cheapest_first(editor, _foldable_nodes(GraphFacts(editor)))


def _fold_cheapest_first(editor: Editor, nodes: list[ir.Node]) -> Iterator[Plan]:
    """Fold chains in the order of the bytes added for each node that goes.

    A chain that cannot be folded whole is cut short and queued again.
    """
    facts = GraphFacts(editor)
    heap: list[tuple[float, int, list[ir.Node]]] = []
    tie_breakers = itertools.count()

    def queue(nodes: list[ir.Node]) -> None:
        for chain in _chains(facts, nodes):
            cost = _growth(facts, chain) / len(chain)
            heapq.heappush(heap, (cost, next(tie_breakers), chain))

    queue(nodes)
    while heap:
        _, _, chain = heapq.heappop(heap)
        if editor.budget.allows(_growth(facts, chain)):
            plan = _fold_nodes(facts, chain)
            if plan:
                yield plan
                continue
        else:
            editor.budget.note_refusal()
        # The successors of a node that failed have failed too.
        rest = [node for node in chain if node not in _failed(facts)]
        if rest == chain:
            rest = _without_largest_results(facts, chain)
        queue(rest)


def _failed(facts: GraphFacts) -> set[ir.Node]:
    """Return the nodes that could not be computed. They are not tried again in this round."""
    return cast("set[ir.Node]", facts.memo.setdefault("unfoldable", set()))


def _foldable_nodes(facts: GraphFacts) -> list[ir.Node]:
    """Return the nodes that may be folded and depend only on constants, in their order."""
    nodes = []
    computed: set[ir.Value] = set()
    for node in facts.in_order(facts.positions):
        if _is_foldable(facts, node, computed):
            nodes.append(node)
            computed.update(node.outputs)
    return nodes


def _is_foldable(facts: GraphFacts, node: ir.Node, computed: Container[ir.Value]) -> bool:
    """Return whether `node` may be folded, given that the values in `computed` are folded with it."""
    for value in node.inputs:
        if value is not None and value not in computed and facts.stored(value) is None:
            return False
    op = node.op_type
    if node.domain or op in _NEVER_FOLDED or _QUANTIZED.search(op) or subgraphs(node):
        return False
    inputs = [facts[value] for value in given_inputs(node)]
    results = [facts[value] for value in node.outputs if is_used(value)]
    if not inputs or not results or node in _failed(facts) or facts.is_frozen(node):
        return False
    if any(tensor.dtype not in _DTYPES for tensor in inputs + results):
        return False
    if op in _SEARCHES:
        sized, max_read = inputs, _MAX_SEARCHED_BYTES
    else:
        sized, max_read = inputs + results, MAX_INPUT_BYTES
    read = sum(map(size_in_bytes, inputs))
    if read > max_read or any(tensor.static is None for tensor in sized):
        return False
    if _result_bytes(facts, node) - read > max(_MAX_NEW_BYTES, facts.options.fold_limit or 0):
        return False
    if _widens_weight(inputs[0], results[0]):
        return False
    # In `floor(log(n) / log(2))` the last bit decides, and the user's runtime has to give it.
    return op in EXACT or not facts.keeps_last_bit(node)


def _widens_weight(source: Tensor, result: Tensor) -> bool:
    """Return whether the fold would widen a weight that is stored in 8 or 16 bits to keep the file small."""
    assert source.dtype is not None and result.dtype is not None
    is_narrow = source.dtype is not DataType.BOOL and source.dtype.itemsize <= 2
    is_wider = result.dtype.itemsize > source.dtype.itemsize and size_in_bytes(result) > size_in_bytes(source)
    return is_narrow and is_wider and math.prod(source.static or ()) > MAX_FLOAT_ELEMENTS


def size_in_bytes(tensor: Tensor) -> int:
    """Return the tensor's size in bytes, or 0 if it is not known."""
    if tensor.dtype is None or tensor.static is None:
        return 0
    return math.prod(tensor.static) * tensor.dtype.bitwidth // 8


def _result_bytes(facts: GraphFacts, node: ir.Node) -> int:
    return sum(size_in_bytes(facts[value]) for value in node.outputs if is_used(value))


def _stored_outputs(node: ir.Node, inside: Container[ir.Node]) -> list[ir.Value]:
    """Return the node's outputs that become initializers if the nodes `inside` are folded."""
    return [value for value in node.outputs if not is_read_only_by(value, inside)]


def _growth(facts: GraphFacts, nodes: list[ir.Node]) -> int:
    """Return the bytes that folding all of `nodes` adds. Values between them do not count."""
    inside = set(nodes)
    added = 0
    inputs = []
    for node in nodes:
        inputs += given_inputs(node)
        for value in _stored_outputs(node, inside):
            added += size_in_bytes(facts[value])
    return added - freed_bytes(facts, inside, inputs)


def freed_bytes(facts: GraphFacts, nodes: Collection[ir.Node], values: Iterable[ir.Value]) -> int:
    """Return the bytes of the constants among `values` that nothing but `nodes` reads."""
    freed = 0
    for value in set(values):
        stored = facts.stored(value)
        if stored is not None and is_read_only_by(value, nodes):
            freed += stored.nbytes
    return freed


def _fold_nodes(facts: GraphFacts, nodes: Sequence[ir.Node]) -> Plan | None:
    """Compute `nodes` in their order. If one of them fails, there is no plan."""
    inside = set(nodes)
    reads_left = Counter(itertools.chain.from_iterable(map(given_inputs, nodes)))
    added = -freed_bytes(facts, inside, reads_left)
    arrays: dict[ir.Value | None, Array | None] = {}
    results = {}
    has_failed = False
    for node in nodes:
        for value in given_inputs(node):
            stored = facts.stored(value)
            if value not in arrays and stored is not None:
                arrays[value] = facts.storage.read(stored)
        outputs = _compute_outputs(facts, node, arrays)
        if not outputs:
            # Go on all the same, to find every node that fails in one pass.
            _failed(facts).add(node)
            has_failed = True
        for value, array in outputs.items():
            if not has_failed and not is_read_only_by(value, inside):
                results[value] = facts.storage.hold(array)
                added += array.nbytes
            if reads_left[value]:
                arrays[value] = array
        # Free each array after its last reader.
        for value in given_inputs(node):
            reads_left[value] -= 1
            if not reads_left[value]:
                arrays.pop(value, None)
    if has_failed or not results:
        return None
    return Plan(results, growth=added)


def _compute_outputs(
    facts: GraphFacts, node: ir.Node, arrays: dict[ir.Value | None, Array | None]
) -> dict[ir.Value, Array]:
    """Return the node's used outputs. They are empty if it fails, or disagrees with inference."""
    if any(arrays.get(value) is None for value in given_inputs(node)):
        return {}
    inputs = [arrays.get(value) for value in node.inputs]
    results = evaluate(node, inputs, facts[node.outputs[0]], facts.opset)
    outputs = dict(zip(filter(is_used, node.outputs), results or ()))
    for value, array in outputs.items():
        expected = facts[value]
        if (
            expected.dtype is None
            or array.dtype != expected.dtype.numpy()
            or expected.static not in (None, array.shape)
        ):
            return {}
    return outputs


def _without_largest_results(facts: GraphFacts, chain: list[ir.Node]) -> list[ir.Node]:
    """Cut the chain short before the largest results that it would store."""
    inside = set(chain)
    sizes = [_result_bytes(facts, node) for node in chain if _stored_outputs(node, inside)]
    if not sizes:
        return []
    largest = max(sizes)
    return _without_last(chain, {node for node in chain if _result_bytes(facts, node) >= largest})


def _without_last(nodes: list[ir.Node], unwanted: set[ir.Node]) -> list[ir.Node]:
    """Leave out the unwanted nodes whose results would be stored, and the nodes that need them."""
    inside = set(nodes)
    for node in reversed(nodes):
        if node in unwanted and _stored_outputs(node, inside):
            dependents = list(reachable([node], lambda each: inside.intersection(each.successors())))
            inside.difference_update(dependents)
    return [node for node in nodes if node in inside]


def _chains(facts: GraphFacts, nodes: list[ir.Node]) -> Iterable[list[ir.Node]]:
    """Group the nodes that share a computed value or a weight, which only goes if all of its readers do."""
    parents: dict[object, object] = {}  # a union-find forest of nodes and weights

    def root(member: object) -> object:
        while parents.setdefault(member, member) is not member:
            parent = parents[member]
            parents[member] = parents[parent]
            member = parent
        return member

    for node in nodes:
        for value in given_inputs(node):
            if facts.stored(value) is None:
                parents[root(value.producer() or value)] = root(node)
            elif size_in_bytes(facts[value]) > SMALL_BYTES:
                parents[root(value)] = root(node)
    chains: dict[object, list[ir.Node]] = {}
    for node in nodes:
        chains.setdefault(root(node), []).append(node)
    return chains.values()

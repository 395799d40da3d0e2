"""The editor commits plans to a model whose shapes are known."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence, Set
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import onnx_ir as ir

from symdims._graph.optionals import optionals_in
from symdims._graph.quantized_groups import feeds_quantizer, is_dequantized
from symdims._graph.walks import is_used, subgraphs
from symdims._inference.result import Inference
from symdims._ops.registry import kind
from symdims._ops.tensor import UNKNOWN, Tensor
from symdims._rewriter.budget import FoldBudget
from symdims._rewriter.constants import ConstantPool, Storage
from symdims._rewriter.legality import PlannedNodes
from symdims._rewriter.names import NameGenerator
from symdims._rewriter.node_builder import NodeBuilder
from symdims._rewriter.options import Options
from symdims._rewriter.plan import GUARD, NEVER_MERGED, Input, Operand, Plan, new, node_of
from symdims._rewriter.sensitive_values import SensitiveValues

# After a change two nodes above them, so many readers are visited again. More wait for the next round.
_MAX_READERS = 16


class _TensorCache(dict[ir.Value, Tensor]):
    """This dict asks inference about each value once."""

    def __init__(self, inferred: Inference) -> None:
        self._inferred = inferred

    def __missing__(self, value: ir.Value) -> Tensor:
        tensor = self[value] = self._inferred[value]
        return tensor


class Editor:
    """Rules change a model only through `commit`, which leaves it sorted, inferred and without dead nodes.

    An editor serves one round, that is, one inference. Rules see it through `GraphFacts`.
    """

    def __init__(
        self,
        inferred: Inference,
        options: Options,
        frozen: Set[ir.Value] = frozenset(),
        earlier: Editor | None = None,
    ) -> None:
        """No plan may change the `frozen` values. `earlier` is the editor of the previous round."""
        self.inferred = inferred
        self.options = options
        self.model = model = inferred.model
        self.opset = model.opset_imports.get("") or model.opset_imports.get("ai.onnx", 1)
        self.edits = 0
        self.memo: dict[Hashable, Any] = {}
        self.frozen = frozen
        self._names = NameGenerator(model.graph)
        self._removed: list[ir.Node] | None = None
        self._last_uses: dict[ir.Value, Sequence[tuple[ir.Node, int]]] = {}

        # Each node that may run has a position, and the positions sort in the order of execution.
        self.positions: dict[ir.Node, tuple[float, ...]] = {}
        self.outer: dict[ir.Graph, ir.Graph | None] = {}
        self._number(model.graph)
        # This lists every node, and then each one to which a commit may have given a new match.
        self.touched = list(self.positions)

        # No tensor can stand in for an optional, so rules learn nothing about one.
        self._optionals = optionals_in(model.graph)
        self.tensors = _TensorCache(inferred)
        self.tensors.update(dict.fromkeys(filter(None, self._optionals), UNKNOWN))

        if earlier:
            self.budget: FoldBudget = earlier.budget
            self.storage: Storage = earlier.storage
            self.kind: Callable[[ir.Node], str | None] = earlier.kind
        else:
            self.budget = FoldBudget(model, options.fold_limit)
            self.storage = Storage()
            self.kind = cache(kind)  # No edit changes a node's kind.
        self.sensitive = SensitiveValues(inferred, self.positions, self.storage.is_learned)
        self.constants = ConstantPool(model.graph, self._names, self.storage)
        self._builder = NodeBuilder(self.opset, self._names, self.constants.add)
        self.built = self._builder.built  # These are the nodes that the last commit made.

    def __getitem__(self, value: ir.Value) -> Tensor:
        return self.tensors[value]

    def _number(self, graph: ir.Graph) -> None:
        for node in graph:
            for subgraph in self.inferred.live_subgraphs(node):
                self.outer[subgraph] = graph
                self._number(subgraph)
            self.positions[node] = (len(self.positions), math.inf)

    def objection(self, plan: Plan) -> str | None:
        """Return the reason why `plan` may not be committed, if there is one. Every rule is checked."""
        if not self.budget.allows(plan.growth):
            return "the model would grow by more than the fold limit"
        changed: list[ir.Value] = []
        for old, replacement in plan.replacements.items():
            if replacement is None:
                continue
            if isinstance(old, Input):
                changed += old.node.outputs
            elif isinstance(replacement, ir.Value) and _is_quantized_result(old):
                return "a quantized group would lose its operator"
            else:
                changed.append(old)
        if not self.frozen.isdisjoint(changed):
            return "the runtime must learn no more about these sizes"
        nodes = PlannedNodes(plan, self.inferred, self.opset, self.options.target)
        return nodes.violation or self.sensitive.objection(plan, changed, nodes)

    def commit(self, plan: Plan, rule: str) -> None:
        """Carry out `plan`. New nodes are named after `rule`, and a new value after the one it replaces."""
        anchor = plan.anchor
        self.built.clear()
        self.budget.spend(plan.growth)
        if anchor is not None:
            for condition in plan.assumptions:
                self.inferred.scope(anchor.graph).assume(condition, anchor)
            if plan.inlined is not None:
                self._inline(plan.inlined, anchor)

        values = {}
        for old, replacement in plan.replacements.items():
            if replacement is not None:
                values[old] = self._build(replacement, self._insertion_point(anchor, old), rule)

        new_nodes = set(self.built.values())
        renamed = set()
        lost: list[ir.Value | None] = []
        for old, value in values.items():
            if isinstance(old, Input):
                lost.append(old.value)
                self.sensitive.inherit(old.value, value)
                self._redirect([old], value)
            else:
                self.sensitive.inherit(old, value)
                # A new node may read the value that it replaces.
                self._redirect([use for use in old.uses() if use.node not in new_nodes], value)
                takes_name = value.producer() in new_nodes and value not in renamed
                self._replace(old, value, rule, takes_name=takes_name)
                renamed.add(value)

        for each in (*plan.replacements, *values.values()):
            if isinstance(each, ir.Value) and not is_used(each):
                lost.append(each)
        self._prune(lost)

    def change_output(self, value: ir.Value, change: Callable[[ir.Value], Operand], rule: str) -> None:
        """Let the model return `change(value)` under the name of `value`, which a node must compute."""
        graph = self.model.graph
        result = ir.Value(name=value.name)
        value.name = self._names.fresh("whole")
        copy = ir.node("Identity", [value], outputs=[result])
        graph.append(copy)
        self.positions[copy] = (max(self.positions.values())[0] + 1, math.inf)
        _replace_output(graph, value, result)
        self.commit(Plan({result: change(value)}), rule)

    def _insertion_point(self, anchor: ir.Node | None, key: Input | ir.Value) -> ir.Node | None:
        """Return the later of two nodes: the plan's anchor, and the node of what is replaced (`key`)."""
        own = node_of(key)
        if anchor is None or own is None or own.graph is not anchor.graph or own is anchor:
            return anchor
        return max(anchor, own, key=self.positions.__getitem__)

    def _build(self, x: Operand, anchor: ir.Node | None, rule: str) -> ir.Value:
        may_read = None
        if rule != GUARD and "duplicates" not in self.options.skip:
            may_read = partial(self._may_read, anchor)
        return self._builder.value(x, rule, partial(self._add_node, anchor), may_read)

    def _may_read(self, anchor: ir.Node | None, node: ir.Node) -> bool:
        """Return whether new nodes before `anchor` may read `node` in place of an equal one."""
        if anchor is None or node.graph is not anchor.graph or node.op_type in NEVER_MERGED:
            return False
        result = node.outputs[0]
        if result.is_graph_output() or self.tensors[result].dtype is ir.DataType.FLOAT16:
            return False  # ONNX Runtime rounds a float16 or not, depending on who reads it.
        return self.positions[node] < self.positions[anchor]

    def _add_node(self, anchor: ir.Node | None, node: ir.Node) -> None:
        assert anchor is not None
        if node.domain:
            self.model.opset_imports.setdefault(node.domain, 1)
        self._insert(node, anchor)
        self.inferred.update(node)
        self.sensitive.add(node)

    def _insert(self, node: ir.Node, anchor: ir.Node) -> None:
        assert anchor.graph is not None
        anchor.graph.insert_before(anchor, node)
        self.edits += 1
        # This sorts just before the anchor, and after all that was put there earlier.
        self.positions[node] = (*self.positions[anchor][:-1], self.edits, math.inf)
        self.touched.append(node)

    def _inline(self, graph: ir.Graph, anchor: ir.Node) -> None:
        """Move the nodes of a subgraph in front of `anchor`."""
        graph.outputs.clear()
        for node in list(graph):
            self._names.make_unique(node, *node.outputs)
            # ONNX Runtime's fusions of the main graph crash on an empty last input.
            while node.inputs and node.inputs[-1] is None:
                node.resize_inputs(len(node.inputs) - 1)
            graph.remove(node)
            self._insert(node, anchor)
            for subgraph in subgraphs(node):
                if subgraph in self.outer:
                    self.outer[subgraph] = anchor.graph

    def _redirect(self, uses: Iterable[tuple[ir.Node, int]], value: ir.Value) -> None:
        for node, index in uses:
            node.replace_input_with(index, value)
            self.edits += 1
            self.touched += (node, *node.successors())

    def _replace(self, old: ir.Value, value: ir.Value, rule: str, *, takes_name: bool) -> None:
        """Give `value` the place of `old` among the graph's outputs, and its name."""
        if old.is_graph_output():
            producer, graph = old.producer(), old.graph
            assert producer is not None and graph is not None
            # An output must be a value of its own, which a node of that graph computes.
            is_own = value.producer() is not None and value.graph is graph and not value.is_graph_output()
            # A frozen value must not take on the output's declared shape.
            if not is_own or (value in self.frozen and graph is self.model.graph):
                if producer.op_type == "Identity" and producer.inputs[0] is value:
                    return  # That Identity is there already.
                copy = new("Identity", value)
                value = self._build(copy, producer, rule)
                del self.built[copy]
                if old in self._optionals:
                    self._optionals.add(value)
                    self.tensors[value] = UNKNOWN
            value.type = old.type
            value.shape = old.shape
            value.doc_string = old.doc_string
            value.metadata_props.update(old.metadata_props)
            _replace_output(graph, old, value)
            self.edits += 1
            takes_name = True
        if takes_name and old.name:
            value.name, old.name = old.name, self._names.fresh("replaced")

    def _prune(self, pending: list[ir.Value | None]) -> None:
        """These values have lost a reader. If it was the last, remove whatever only served them."""
        while pending:
            value = pending.pop()
            if value is None:
                continue
            node = value.producer()
            if node is None and not value.is_initializer():
                continue
            uses = self._two_uses(value)
            if uses or value.is_graph_output():
                # Many rules ask for a sole reader, so they may match now.
                if node is not None and len(uses) == 1:
                    ((reader, _),) = uses
                    self.touched += (node, reader)
                    # A node that all layers share comes here again for each duplicate that goes.
                    if sum(len(output.uses()) for output in reader.outputs) <= _MAX_READERS:
                        self.touched += reader.successors()
            elif node is None:
                if value.is_initializer() and not value.is_graph_input():
                    assert value.graph is not None and value.name is not None
                    del value.graph.initializers[value.name]
                    self.edits += 1
            elif node.graph is not None and not any(map(is_used, node.outputs)):
                pending += self._detach(node)
                self._remove(node, node.graph)
                self.edits += 1

    def _two_uses(self, value: ir.Value) -> Sequence[tuple[ir.Node, int]]:
        """Return two uses of `value`, or all if it has fewer.

        onnx-ir copies all uses to answer, and what every layer shares has thousands. So we ask again
        only when one of the two is gone.
        """
        uses = self._last_uses.get(value, ())
        if len(uses) < 2 or any(node.inputs[index] is not value for node, index in uses):
            uses = self._last_uses[value] = tuple(value.uses())[-2:]
        return uses

    def _remove(self, node: ir.Node, graph: ir.Graph) -> None:
        if self._removed is None or graph is not self.model.graph:
            graph.remove([node])
        else:
            node.graph = None
            self._removed.append(node)

    @contextmanager
    def removing_at_once(self) -> Iterator[None]:
        """Let dead nodes stay in the main graph's list until the block ends. Nothing may iterate over it meanwhile.

        onnx-ir reads all outputs of a graph for each removal, and a decoder with a cache has hundreds.
        """
        removed = self._removed = []
        try:
            yield
        finally:
            self._removed = None
            for node in removed:
                node.graph = self.model.graph
            self.model.graph.remove(removed)

    def _detach(self, node: ir.Node) -> list[ir.Value | None]:
        """Make `node` and its subgraphs read nothing, and return what they read from outside."""
        used = list(node.inputs)
        self.positions.pop(node, None)
        for index in range(len(used)):
            node.replace_input_with(index, None)
        for graph in subgraphs(node):
            self.outer.pop(graph, None)
            for inner in graph:
                used += [value for value in self._detach(inner) if value and value.graph is not graph]
        return used


def _replace_output(graph: ir.Graph, old: ir.Value, value: ir.Value) -> None:
    """Replace `old` wherever the graph lists it as an output, which may be several times."""
    while old.is_graph_output():
        graph.outputs[graph.outputs.index(old)] = value


def _is_quantized_result(value: ir.Value) -> bool:
    """Return whether the operator in the middle of a quantized group computes `value`."""
    node = value.producer()
    return node is not None and feeds_quantizer(value) and any(map(is_dequantized, node.inputs))

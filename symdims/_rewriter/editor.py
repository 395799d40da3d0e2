"""Commit plans to a model whose shapes are known."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Set
from typing import Any

import numpy as np
import onnx_ir as ir

from symdims._graph.optionals import optionals_in
from symdims._graph.walks import is_used, subgraphs
from symdims._inference.result import Inference
from symdims._ops.registry import kind
from symdims._ops.tensor import UNKNOWN, Tensor
from symdims._rewriter.budget import FoldBudget
from symdims._rewriter.constants import ConstantPool
from symdims._rewriter.legality import PlannedNodes
from symdims._rewriter.names import Names
from symdims._rewriter.onnx_ir_workarounds import remove_node, set_input
from symdims._rewriter.options import Options
from symdims._rewriter.plan import Input, Operand, Output, Plan, Planned, in_form_of_opset, new
from symdims._rewriter.steps import Steps
from symdims._rewriter.storage import Storage

_MAX_READERS = 16  # that are visited again for a change two nodes above them; more wait for the next round
_PLANNED = (Planned, Output)


def _attribute(name: str, value: Any) -> ir.Attr:
    """onnx-ir is slow to tell a list of integers from a tensor."""
    if isinstance(value, list | tuple) and value and all(type(each) is int for each in value):
        return ir.AttrInt64s(name, value)
    return ir.convenience.convert_attribute(name, value)


def _is_quantized_core(value: ir.Value | Input) -> bool:
    if isinstance(value, Input) or (node := value.producer()) is None:
        return False
    is_quantized = "QuantizeLinear" in [user.op_type for user, _ in value.uses()]
    return is_quantized and any(source.op_type == "DequantizeLinear" for source in node.predecessors())


class _Tensors(dict[ir.Value, Tensor]):
    """What is known of each value as a tensor. No tensor can stand in for an optional, so nothing of one."""

    def __init__(self, inferred: Inference, optionals: Set[ir.Value | None]) -> None:
        self._inferred, self._optionals = inferred, optionals

    def __missing__(self, value: ir.Value) -> Tensor:
        tensor = self[value] = UNKNOWN if value in self._optionals else self._inferred[value]
        return tensor


class _Kinds(dict[ir.Node, str | None]):
    def __missing__(self, node: ir.Node) -> str | None:
        found = self[node] = kind(node)
        return found


class Editor:
    """All that rules do to a model goes through `commit`, which leaves it sorted, inferred and free of what died."""

    def __init__(
        self, inferred: Inference, options: Options, frozen: Set[ir.Value] = frozenset(), earlier: Editor | None = None
    ) -> None:
        """`earlier` is the editor of the run's last round."""
        self.inferred, self.options, self.model = inferred, options, inferred.model
        self.opset = self.model.opset_imports.get("") or self.model.opset_imports.get("ai.onnx", 1)
        self._names = Names(self.model.graph)
        self.budget: FoldBudget = earlier.budget if earlier else FoldBudget(self.model, options.fold_limit)
        self.storage: Storage = earlier.storage if earlier else Storage()
        self.unfoldable: set[ir.Node] = set()  # computing them has failed
        self.constants: ConstantPool = ConstantPool(
            self.model.graph, self._names, self.storage.identity, earlier.constants if earlier else None
        )
        self.edits, self._frozen = 0, frozen
        self.built: dict[Planned, ir.Node] = {}  # by the last commit
        self.computed: dict[Hashable, ir.Node] = {}  # an index of the nodes seen so far, for finding duplicates
        self.memo: dict[Hashable, Any] = {}
        self.positions: dict[ir.Node, tuple[float, ...]] = {}  # of the nodes that may run; they sort in order
        self.outer: dict[ir.Graph, ir.Graph | None] = {}  # the graph around each subgraph that may run
        self._number(self.model.graph)
        self.touched = list(self.positions)  # every node, then each one to which a commit may have given a new match
        self._optionals = optionals_in(self.model.graph)
        self.kinds: _Kinds = earlier.kinds if earlier else _Kinds()  # no edit changes a node's kind
        self.tensors = _Tensors(inferred, self._optionals)
        self.steps: Steps = Steps(inferred, self.positions, earlier.steps if earlier else None)

    def __getitem__(self, value: ir.Value) -> Tensor:
        return self.tensors[value]

    def _number(self, graph: ir.Graph) -> None:
        for node in graph:
            for subgraph in self.inferred.live_subgraphs(node):
                self.outer[subgraph] = graph
                self._number(subgraph)
            self.positions[node] = (len(self.positions), math.inf)

    def is_frozen(self, node: ir.Node) -> bool:
        return not self._frozen.isdisjoint(node.outputs)

    def objection(self, plan: Plan) -> str | None:
        """Return the reason why `plan` may not be committed, if there is one. These checks hold for every rule."""
        if not self.budget.allows(plan.growth):
            return "the model would grow by more than the fold limit"
        changed: list[ir.Value] = []
        for old, replacement in plan.replacements.items():
            if isinstance(replacement, ir.Value) and _is_quantized_core(old):
                return "a quantized group would lose its operator"
            if replacement is not None:
                changed += old.node.outputs if isinstance(old, Input) else [old]
        if not self._frozen.isdisjoint(changed):
            return "the runtime must learn no more about these sizes"
        nodes = PlannedNodes(plan, self.inferred, self.opset, self.options.target)
        return nodes.violation or self.steps.objection(plan, changed, nodes)

    def forbids(self, plan: Plan) -> bool:
        return self.objection(plan) is not None

    def commit(self, plan: Plan, rule: str) -> None:
        """New nodes are named after `rule`, and a new value takes the name of the one that it replaces."""
        anchor = plan.anchor
        self.built = {}
        self.budget.spend(plan.growth)
        if anchor is not None:
            for condition in plan.assumptions:
                self.inferred.scope(anchor.graph).assume(condition, anchor)
            if plan.inlined is not None:
                self._inline(plan.inlined, anchor)
        planned = ((old, x) for old, x in plan.replacements.items() if x is not None)
        values = {old: self._build(x, self._later(anchor, old), rule) for old, x in planned}
        unnamed = {output for node in self.built.values() for output in node.outputs}
        lost: list[ir.Value | None] = []
        fresh = set(self.built.values())
        for old, value in values.items():
            if isinstance(old, Input):
                lost.append(old.node.inputs[old.position])
                self.steps.inherit(lost[-1], value)
                self._redirect([old], value)
            else:
                self.steps.inherit(old, value)
                self._redirect([use for use in old.uses() if use.node not in fresh], value)
                self._replace(old, value, rule, takes_name=value in unnamed)
                unnamed.discard(value)
        mentioned = [each for each in (*plan.replacements, *values.values()) if isinstance(each, ir.Value)]
        self._prune(lost + [value for value in mentioned if not is_used(value)])

    def change_output(self, value: ir.Value, change: Callable[[ir.Value], Operand], rule: str) -> None:
        """An output of the model, which a node computes, becomes `change(value)` and keeps its name."""
        graph, name = self.model.graph, value.name
        value.name = self._names.fresh("whole")
        graph.append(copy := ir.node("Identity", [value], outputs=[ir.Value(name=name)]))
        self.positions[copy] = (max(self.positions.values())[0] + 1, math.inf)
        for index in [index for index, output in enumerate(graph.outputs) if output is value]:
            graph.outputs[index] = copy.outputs[0]
        self.commit(Plan({copy.outputs[0]: change(value)}), rule)

    def _later(self, anchor: ir.Node | None, key: Input | ir.Value) -> ir.Node | None:
        own = key.node if isinstance(key, Input) else key.producer()
        if anchor is None or own is None or own.graph is not anchor.graph or own is anchor:
            return anchor
        return max(anchor, own, key=self.positions.__getitem__)

    def _build(self, x: Operand, anchor: ir.Node | None, rule: str) -> ir.Value:
        if not isinstance(x, _PLANNED):
            return x if not isinstance(x, np.ndarray) and isinstance(x, ir.Value) else self.constants.add(x)
        planned, position = x if isinstance(x, Output) else (x, 0)
        if planned not in self.built:
            assert anchor is not None
            operands, attributes = in_form_of_opset(planned, self.opset)
            inputs = [None if each is None else self._build(each, anchor, rule) for each in operands]
            domain, _, op_type = planned.op.rpartition(".")
            outputs = [ir.Value(name="") for _ in range(planned.output_count)]
            for output, old in zip(outputs, planned.restates.outputs if planned.restates else ()):
                output.name = old.name and self._names.fresh(op_type.lower())
            name = self._names.fresh(f"symdims/{rule}/{op_type}")
            stated = [_attribute(*each) for each in attributes.items()]
            node = self.built[planned] = ir.Node(domain, op_type, inputs, stated, outputs=outputs, name=name)
            if domain:
                self.model.opset_imports.setdefault(domain, 1)
            self._insert(node, anchor)
            self.inferred.update(node)
            self.steps.add(node)
        output = self.built[planned].outputs[position]
        output.name = output.name or self._names.fresh(self.built[planned].op_type.lower())
        return output

    def _insert(self, node: ir.Node, anchor: ir.Node) -> None:
        assert anchor.graph is not None
        anchor.graph.insert_before(anchor, node)
        self.edits += 1
        self.positions[node] = (*self.positions[anchor][:-1], self.edits, math.inf)
        self.touched.append(node)

    def _inline(self, graph: ir.Graph, anchor: ir.Node) -> None:
        graph.outputs.clear()
        for node in list(graph):
            self._names.make_unique(node, *node.outputs)
            while node.inputs and node.inputs[-1] is None:  # ONNX Runtime's fusions of the main graph crash on these
                node.resize_inputs(len(node.inputs) - 1)
            graph.remove(node)
            self._insert(node, anchor)
            self.outer.update((each, anchor.graph) for each in subgraphs(node) if each in self.outer)

    def _redirect(self, uses: Iterable[tuple[ir.Node, int]], value: ir.Value) -> None:
        for node, index in uses:
            set_input(node, index, value)
            self.edits += 1
            self.touched += (node, *node.successors())

    def _replace(self, old: ir.Value, value: ir.Value, rule: str, *, takes_name: bool) -> None:
        producer, graph = old.producer(), old.graph
        if old.is_graph_output():
            assert producer is not None and graph is not None
            if value.producer() is None or value.graph is not graph or value.is_graph_output():
                if producer.op_type == "Identity" and producer.inputs[0] is value:
                    return  # it is there for the output's name
                copy = new("Identity", value)
                value = self._build(copy, producer, rule)
                del self.built[copy]
                if old in self._optionals:
                    self._optionals.add(value)
            value.type, value.shape, value.doc_string = old.type, old.shape, old.doc_string
            value.metadata_props.update(old.metadata_props)
            while old.is_graph_output():
                graph.outputs[graph.outputs.index(old)] = value
            self.edits, takes_name = self.edits + 1, True
        if takes_name and old.name:
            value.name, old.name = old.name, self._names.fresh("replaced")

    def _prune(self, pending: list[ir.Value | None]) -> None:
        """These values have lost a reader. If it was the last, remove whatever only served to compute them."""
        while pending:
            if (value := pending.pop()) is None:
                continue
            node = value.producer()
            if (uses := value.uses()) or value.is_graph_output():
                if node is not None and len(uses) == 1:  # many rules ask for a sole reader
                    ((user, _),) = uses
                    # A node that all layers share is here again for each duplicate of it that goes.
                    is_shared = sum(len(output.uses()) for output in user.outputs) > _MAX_READERS
                    self.touched += (node, user, *(() if is_shared else user.successors()))
            elif node is None:
                if value.is_initializer() and not value.is_graph_input():
                    assert value.graph is not None and value.name is not None
                    del value.graph.initializers[value.name]
                    self.edits += 1
            elif node.graph is not None and not any(map(is_used, node.outputs)):
                pending += self._detach(node)
                remove_node(node.graph, node)
                self.edits += 1

    def _detach(self, node: ir.Node) -> list[ir.Value | None]:
        """Make `node` and its subgraphs use nothing. Returns what they used from outside."""
        used = list(node.inputs)
        self.positions.pop(node, None)
        for index in range(len(used)):
            set_input(node, index, None)
        for graph in subgraphs(node):
            self.outer.pop(graph, None)
            used += [value for inner in graph for value in self._detach(inner) if value and value.graph is not graph]
        return used

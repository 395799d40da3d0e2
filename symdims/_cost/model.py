"""Add up the multiply-adds and the bytes of a graph."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import onnx_ir as ir

from symdims._algebra.expr import MAX_SIZE, Dim, Expr, TooLarge, size, substitute, total
from symdims._cost.bounds import UpperBounds, largest
from symdims._graph.tensor_slots import tensor_slots
from symdims._graph.walks import all_nodes, op_name, subgraphs
from symdims._inference.result import Inference
from symdims._ops.registry import OpFunction, Trait, operator_of
from symdims._ops.tensor import DataType, Sequence, Tensor, Unknown

_STRING_BYTES = 32
_ITEM_BYTES = {ir.AttributeType.FLOATS: 4, ir.AttributeType.INTS: 8, ir.AttributeType.STRINGS: 0}


class CostModel:
    """Gives formulas, or numbers where `sizes` settle them. It notes what it had to bound or to leave out."""

    def __init__(self, inferred: Inference, bounds: UpperBounds | None = None) -> None:
        self.inferred, self.bounds = inferred, bounds or UpperBounds(inferred, inferred.model.graph)
        self._calls: dict[ir.Node, CostModel] = {}
        self._formulas: dict[ir.Value | ir.Node, Dim | None] = {}  # of bytes and of multiply-adds, for all sizes
        self._begin({}, least=False)

    def at(self, sizes: Mapping[str, Dim], *, least: bool = False) -> CostModel:
        """A meter with nothing noted yet. With `least`, each size that stays open is taken as 1, and not bounded."""
        meter = copy.copy(self)
        meter._begin(sizes, least)
        return meter

    def afresh(self) -> CostModel:
        return self.at(self._sizes, least=self._least)

    def _begin(self, sizes: Mapping[str, Dim], least: bool) -> None:
        self._sizes, self._least, self._sized = sizes, least, dict[Dim, Dim]()
        self.is_bound = False
        self.uncounted: dict[ir.Node, None] = {}

    def sized(self, amount: Dim) -> Dim:
        if isinstance(amount, int) or not (self._sizes or self._least):
            return amount
        if amount not in self._sized:
            try:
                result = substitute(amount, self._sizes)
                if self._least and isinstance(result, Expr):
                    result = substitute(result, {name.name: 1 for name in result.symbols})
            except ZeroDivisionError:  # in a branch that these sizes do not take
                result = 0
            self._sized[amount] = max(result, 0) if isinstance(result, int) else result
        return self._sized[amount]

    def macs(self, nodes: Iterable[ir.Node]) -> Dim:
        return total(map(self.node_macs, nodes))

    def node_macs(self, node: ir.Node) -> Dim:
        if (called := self._in_call(node, CostModel.macs)) is not None:
            return called
        if branches := self.branches(node):
            once = self._largest(map(self.macs, branches))
            if op_name(node) == "If" or once == 0:
                return once
            turns, may_be_fewer = self.bounds.turns(node)
            self.is_bound |= may_be_fewer
            return once * self.sized(turns)
        if node not in self._formulas:
            self._formulas[node] = self._macs_formula(node)
        return self._read(self._formulas[node], node, node.graph)

    def bytes(self, value: ir.Value) -> Dim:
        if value not in self._formulas:
            self._formulas[value] = self._bytes_formula(value)
        formula = self._formulas[value]
        return self._read(formula, value.producer() or next(iter(value.consumers()), None), value.graph)

    def bounded(self, amount: Dim, graph: ir.Graph | None) -> Dim:
        """At least `amount`, which holds inside `graph`, at these sizes."""
        if not self._least:
            amount, is_bound = self.bounds.upper(amount, graph)
            self.is_bound |= is_bound
        return self.sized(amount)

    def peak(self, graph: ir.Graph) -> Dim:
        """The most bytes alive at once, weights aside, if the nodes run in order and free what they read last."""
        inputs = total(self.bytes(value) for value in graph.inputs if not value.is_initializer())
        if size(inputs) > MAX_SIZE:  # too long to be a part of every moment
            return inputs + self._largest(self._moments(graph, 0))
        return self._largest(self._moments(graph, inputs))

    def branches(self, node: ir.Node) -> list[ir.Graph]:
        """The subgraphs that may run at these sizes."""
        graphs = self.inferred.live_subgraphs(node)
        if len(graphs) > 1 and (condition := node.inputs[0]) is not None:
            flag = self.inferred[condition].fill
            if isinstance(flag, Expr) and not self.bounds.depends_on_data(flag):
                if isinstance(taken := self._read(flag, node, node.graph), int):
                    return [node.attributes["then_branch" if taken else "else_branch"].as_graph()]
            self.is_bound = True
        return graphs

    def _moments(self, graph: ir.Graph, alive: Dim) -> Iterator[Dim]:
        for node, made, freed in lifetimes(graph):
            if (called := self._in_call(node, lambda meter, body: meter._largest(meter._moments(body, 0)))) is not None:
                yield alive + called
            alive += total(map(self.bytes, made))
            inner = self._largest(map(self.peak, self.branches(node)))
            self.is_bound |= inner != 0  # the results of a subgraph are counted inside it and outside
            if freed or inner != 0:
                yield alive + inner
            alive -= total(map(self.bytes, freed))
        yield alive

    def _in_call(self, node: ir.Node, measure: Callable[[CostModel, ir.Graph], Dim]) -> Dim | None:
        """An amount of the body, if `node` calls one of the model's functions."""
        if (inside := self.inferred.inside(node)) is None:
            return None
        body = inside.model.functions[node.op_identifier()].graph
        if node not in self._calls:
            self._calls[node] = CostModel(inside, UpperBounds(inside, body, self.bounds))
        meter = self._calls[node].at(self._sizes, least=self._least)
        amount = measure(meter, body)
        self.is_bound |= meter.is_bound
        self.uncounted |= meter.uncounted
        return amount

    def _largest(self, amounts: Iterable[Dim]) -> Dim:
        result, is_bound = largest(list(dict.fromkeys(amounts)), self.inferred.table())
        self.is_bound |= is_bound
        return result

    def _read(self, amount: Dim | None, node: ir.Node | None, graph: ir.Graph | None) -> Dim:
        if amount is None:
            self.uncounted.update({} if node is None else {node: None})
            return 0
        return self.bounded(amount, graph)

    def _macs_formula(self, node: ir.Node) -> Dim | None:
        """Return the multiply-adds of `node`, or None if they are unknown."""
        operator = operator_of(node)
        if operator.macs is not None:
            return self._ask(operator.macs, node, None)  # type: ignore[no-any-return]
        if operator.axis_map is not None:
            terms = self._ask(operator.axis_map, node, False)
            if terms is False:
                return None
            return terms.macs if terms else 0
        return 0 if Trait.NO_MACS in operator.traits else None

    def _ask(self, rule: OpFunction, node: ir.Node, otherwise: Any) -> Any:
        inferred = self.inferred
        if node in inferred.rule_failures or node.outputs[0] in inferred.scope(node.graph).conflicts:
            return otherwise
        try:
            answer = inferred.decode(lambda op, *inputs: [rule(op, [inferred[node.outputs[0]], *inputs])], node)
        except (IndexError, AttributeError, ValueError, TooLarge):  # a rank or an input that no kernel takes
            return otherwise
        return otherwise if answer is None else answer[0]

    def _bytes_formula(self, value: ir.Value) -> Dim | None:
        info = self.inferred.info(value)
        try:
            if not isinstance(info, Sequence):
                return _bytes_of(info) if info.has_size else None
            if info.items is not None and all(item.has_size for item in info.items):
                return total(map(_bytes_of, info.items))
            if (node := value.producer()) and node.op_type == "ZipMap" and node.inputs[0]:
                return self._bytes_formula(node.inputs[0])
            if (item := info.common) is None:
                return 0
            if info.length is None or item.shape is None:
                return None
            dims = list(item.open_dims)
            if info.chunks is not None:
                dims[info.chunks[0]] = info.chunks[2]
            if any(isinstance(dim, Unknown) for dim in dims):
                return None
            return _bytes_of(item.with_dims(dims)) * (info.length if info.chunks is None else 1)
        except TooLarge:
            return None


def _bytes_of(x: Tensor) -> Dim:
    bits = 8 * _STRING_BYTES if x.dtype is DataType.STRING else (x.dtype or DataType.DOUBLE).bitwidth
    return (x.size * bits + 7) // 8


def lifetimes(graph: ir.Graph) -> Iterator[tuple[ir.Node, list[ir.Value], list[ir.Value]]]:
    """Each node, the values that it makes, and the computed values that nothing needs after it."""
    nodes = [node for node in graph if op_name(node) != "Constant"]
    last: dict[ir.Value, ir.Node] = {}
    for node in nodes:
        last.update({value: node for value in _reads(node) if value in last})
        last.update({value: node for value in node.outputs if value.name and not value.is_graph_output()})
    freed: dict[ir.Node, list[ir.Value]] = {}
    for value, node in last.items():
        freed.setdefault(node, []).append(value)
    for node in nodes:
        yield node, [value for value in node.outputs if value.name], freed.get(node, [])


def _reads(node: ir.Node) -> Iterator[ir.Value]:
    yield from filter(None, node.inputs)
    for graph in subgraphs(node):
        yield from (value for inner in graph for value in _reads(inner))


def weight_bytes(model: ir.Model) -> int:
    graphs = (model.graph, *(function.graph for function in model.functions.values()))
    lists = (each for graph in graphs for node in all_nodes(graph) for each in weight_lists(node))
    return sum(slot.tensor.nbytes for slot in tensor_slots(model)) + sum(map(list_bytes, lists))


def weight_lists(node: ir.Node) -> list[ir.Attr]:
    """The lists that hold a node's data. Those of other operators are settings, such as strides."""
    has_data = node.domain == "ai.onnx.ml" or op_name(node) in ("Constant", "TfIdfVectorizer")
    return [each for each in node.attributes.values() if each.type in _ITEM_BYTES and each.value] if has_data else []


def list_bytes(attribute: ir.Attr) -> int:
    if attribute.type is ir.AttributeType.STRINGS:
        return sum(len(text.encode() if isinstance(text, str) else text) for text in attribute.value)
    return len(attribute.value) * _ITEM_BYTES[attribute.type]

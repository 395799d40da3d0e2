"""This module adds up the multiply-adds and the bytes of a graph."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import onnx_ir as ir

from symdims._algebra.expr import MAX_SIZE, Dim, Expr, TooLarge, size, substitute, symbols, total
from symdims._cost.bounds import UpperBounds, largest
from symdims._graph.tensor_slots import tensor_slots
from symdims._graph.walks import model_nodes, op_name, read_by
from symdims._inference.result import Inference
from symdims._ops.op import Op
from symdims._ops.registry import Trait, operator_of
from symdims._ops.tensor import DataType, Tensor, TensorSequence, Unknown

_STRING_BYTES = 32
_ITEM_BYTES = {ir.AttributeType.FLOATS: 4, ir.AttributeType.INTS: 8}


class CostModel:
    """Gives amounts as formulas, or as numbers where the sizes given to `at` determine them.

    While it counts, it notes in `is_bound` whether an amount is only an upper bound, and in
    `uncounted` the nodes that it had to leave out.
    """

    def __init__(self, inferred: Inference, bounds: UpperBounds | None = None) -> None:
        self.inferred = inferred
        self._bounds = bounds or UpperBounds(inferred, inferred.model.graph)
        self._calls: dict[ir.Node, CostModel] = {}
        # These are a value's bytes and a node's multiply-adds. Copies for other sizes share them.
        self._formulas: dict[ir.Value | ir.Node, Dim | None] = {}
        self._begin({}, least=False)

    def at(self, sizes: Mapping[str, Dim], *, least: bool = False) -> CostModel:
        """Return a copy for `sizes`. With `least`, a size that stays open is 1, and not its bound."""
        other = copy.copy(self)
        other._begin(sizes, least)
        return other

    def afresh(self) -> CostModel:
        """Return a copy for the same sizes, which has noted nothing yet."""
        return self.at(self._sizes, least=self._least)

    def _begin(self, sizes: Mapping[str, Dim], least: bool) -> None:
        self._sizes = sizes
        self._least = least
        self._sized: dict[Dim, Dim] = {}
        self.is_bound = False
        self.uncounted: dict[ir.Node, None] = {}

    def sized(self, amount: Dim) -> Dim:
        """Put the sizes into the formula `amount`."""
        if isinstance(amount, int) or not (self._sizes or self._least):
            return amount
        if amount not in self._sized:
            try:
                result = substitute(amount, self._sizes)
                if self._least:
                    result = substitute(result, {name.name: 1 for name in symbols(result)})
            except ZeroDivisionError:  # The amount is from a branch that these sizes do not take.
                result = 0
            if isinstance(result, int):
                result = max(result, 0)
            self._sized[amount] = result
        return self._sized[amount]

    def macs(self, nodes: Iterable[ir.Node]) -> Dim:
        return total(map(self.node_macs, nodes))

    def node_macs(self, node: ir.Node) -> Dim:
        """Return the multiply-adds of `node`, with those in its subgraphs or its function."""
        in_call = self._in_call(node, CostModel.macs)
        if in_call is not None:
            return in_call
        branches = self._branches(node)
        if branches:
            once = self._largest(map(self.macs, branches))
            if op_name(node) == "If" or once == 0:
                return once
            iterations, may_be_fewer = self._bounds.iterations(node)
            self.is_bound |= may_be_fewer
            return once * self.sized(iterations)
        if node not in self._formulas:
            self._formulas[node] = self._macs_formula(node)
        return self._counted(self._formulas[node], node, node.graph)

    def bytes(self, value: ir.Value) -> Dim:
        if value not in self._formulas:
            self._formulas[value] = self._bytes_formula(value)
        node = value.producer() or next(iter(value.consumers()), None)
        return self._counted(self._formulas[value], node, value.graph)

    def peak(self, graph: ir.Graph) -> Dim:
        """Return the most bytes that are alive at once, weights aside, if the nodes run in order."""
        inputs = total(self.bytes(value) for value in graph.inputs if not value.is_initializer())
        if size(inputs) > MAX_SIZE:  # The formula is too long to repeat at every node.
            return inputs + self._largest(self._live_bytes(graph, 0))
        return self._largest(self._live_bytes(graph, inputs))

    def _branches(self, node: ir.Node) -> list[ir.Graph]:
        """Return the subgraphs that may run at these sizes."""
        graphs = self.inferred.live_subgraphs(node)
        if len(graphs) > 1 and node.inputs[0] is not None:
            flag = self.inferred[node.inputs[0]].fill
            if isinstance(flag, Expr) and not self._bounds.depends_on_data(flag):
                taken = self._counted(flag, node, node.graph)
                if isinstance(taken, int):
                    return [node.attributes["then_branch" if taken else "else_branch"].as_graph()]
            self.is_bound = True
        return graphs

    def _live_bytes(self, graph: ir.Graph, alive: Dim) -> Iterator[Dim]:
        """Yield the live bytes at each point that may be the peak. `alive` is what is there before."""
        for node, freed in _freed_after(graph).items():
            in_call = self._in_call(node, lambda costs, body: costs._largest(costs._live_bytes(body, 0)))
            if in_call is not None:
                yield alive + in_call
            alive += total(self.bytes(value) for value in node.outputs if value.name)
            inner = self._largest(map(self.peak, self._branches(node)))
            self.is_bound |= inner != 0  # The results of a subgraph are counted inside and outside it.
            if freed or inner != 0:
                yield alive + inner
            alive -= total(map(self.bytes, freed))
        yield alive

    def _in_call(self, node: ir.Node, count: Callable[[CostModel, ir.Graph], Dim]) -> Dim | None:
        """If `node` calls one of the model's functions, apply `count` to its body."""
        inside = self.inferred.inside(node)
        if inside is None:
            return None
        body = inside.model.functions[node.op_identifier()].graph
        if node not in self._calls:
            self._calls[node] = CostModel(inside, UpperBounds(inside, body, self._bounds))
        costs = self._calls[node].at(self._sizes, least=self._least)
        amount = count(costs, body)
        self.is_bound |= costs.is_bound
        self.uncounted |= costs.uncounted
        return amount

    def _largest(self, amounts: Iterable[Dim]) -> Dim:
        result, is_bound = largest(list(dict.fromkeys(amounts)), self.inferred.table())
        self.is_bound |= is_bound
        return result

    def _counted(self, amount: Dim | None, node: ir.Node | None, graph: ir.Graph | None) -> Dim:
        """Bound `amount`, which holds inside `graph`, at these sizes. An unknown one counts as 0."""
        if amount is None:
            if node is not None:
                self.uncounted[node] = None
            return 0
        if not self._least:
            amount, is_bound = self._bounds.upper(amount, graph)
            self.is_bound |= is_bound
        return self.sized(amount)

    def _macs_formula(self, node: ir.Node) -> Dim | None:
        """Return the multiply-adds of `node`, or None if they are unknown."""
        operator = operator_of(node)
        rule = operator.macs or operator.axis_map
        if rule is None:
            return 0 if Trait.NO_MACS in operator.traits else None
        inferred = self.inferred
        if node in inferred.rule_failures or node.outputs[0] in inferred.scope(node.graph).conflicts:
            return None

        def count(op: Op, *inputs: Tensor) -> Any:
            answer = rule(op, [inferred[node.outputs[0]], *inputs])
            if operator.macs is not None:
                return answer
            return answer.macs if answer else 0

        try:
            return inferred.decode(count, node)
        except (IndexError, AttributeError, ValueError, TooLarge):  # No kernel takes such inputs.
            return None

    def _bytes_formula(self, value: ir.Value) -> Dim | None:
        """Return the bytes of a tensor or a sequence, or None if they are unknown."""
        info = self.inferred.info(value)
        try:
            if not isinstance(info, TensorSequence):
                return _bytes_of(info) if info.has_size else None
            if info.items is not None and all(item.has_size for item in info.items):
                return total(map(_bytes_of, info.items))
            node = value.producer()
            if node and node.op_type == "ZipMap" and node.inputs[0]:
                return self._bytes_formula(node.inputs[0])
            item = info.common
            if item is None:
                return 0
            if info.length is None or item.shape is None:
                return None
            dims = list(item.open_dims)
            count = info.length
            if info.chunks is not None:  # The items are parts of one tensor.
                count = 1
                dims[info.chunks[0]] = info.chunks[2]
            if any(isinstance(dim, Unknown) for dim in dims):
                return None
            return _bytes_of(item.with_dims(dims)) * count
        except TooLarge:
            return None


def _bytes_of(x: Tensor) -> Dim:
    if x.dtype is DataType.STRING:
        return x.size * _STRING_BYTES
    bits = (x.dtype or DataType.DOUBLE).bitwidth
    return (x.size * bits + 7) // 8


def _freed_after(graph: ir.Graph) -> dict[ir.Node, list[ir.Value]]:
    """Map each node but the Constants, in order, to the computed values that it is last to need."""
    freed: dict[ir.Node, list[ir.Value]] = {}
    last: dict[ir.Value, ir.Node] = {}
    for node in graph:
        if op_name(node) == "Constant":
            continue
        freed[node] = []
        for value in read_by(node):
            if value in last:
                last[value] = node
        for value in node.outputs:
            if value.name and not value.is_graph_output():
                last[value] = node
    for value, node in last.items():
        freed[node].append(value)
    return freed


def weight_bytes(model: ir.Model) -> int:
    """Count the bytes of the stored tensors, and of the attribute lists that hold data."""
    count = sum(slot.tensor.nbytes for slot in tensor_slots(model))
    for node in model_nodes(model):
        # The lists of other operators are settings, such as strides.
        if node.domain == "ai.onnx.ml" or op_name(node) in ("Constant", "TfIdfVectorizer"):
            count += sum(map(_list_bytes, node.attributes.values()))
    return count


def _list_bytes(attribute: ir.Attr) -> int:
    if attribute.type is ir.AttributeType.STRINGS and attribute.value:
        return sum(len(text.encode() if isinstance(text, str) else text) for text in attribute.value)
    if attribute.type in _ITEM_BYTES and attribute.value:
        return len(attribute.value) * _ITEM_BYTES[attribute.type]
    return 0

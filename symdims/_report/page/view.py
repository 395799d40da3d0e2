"""This module gathers what the page's script shows of one model, as JSON data.

Formulas, shapes, values and nodes each have a list, and are referred to by their index in it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import onnx_ir as ir

from symdims._algebra.condition import condition_symbols, show_condition
from symdims._algebra.expr import Dim, symbol, symbols
from symdims._algebra.printer import show
from symdims._cost.model import CostModel, weight_bytes
from symdims._cost.units import TYPICAL_SIZE
from symdims._graph.walks import given_inputs, op_name
from symdims._inference.annotations import Annotations
from symdims._inference.facts import Basis
from symdims._inference.result import Inference
from symdims._ort.hazards import hidden_shapes
from symdims._report.page.blocks import Block, BlockTree, main_result
from symdims._report.page.formulas import FormulaTable
from symdims._report.page.scopes import spread_to_neighbours
from symdims._report.records import node_ref, optional_ref
from symdims._sizes.constraints import simplest_constraints
from symdims._sizes.search import typical_sizes

Data = dict[str, Any]


def model_view(original: Inference, result: Inference | None, first_sizes: Mapping[str, int]) -> Data:
    """Describe a model, and beside it the `result` of optimizing it, if that has the same input dims.

    The page opens at `first_sizes`, and at typical sizes for the dims that those leave out.
    """
    formulas = FormulaTable()
    before = _ModelSide(original, formulas)
    after = None
    if result is not None and result.input_dims.keys() <= original.input_dims.keys():
        after = _ModelSide(result, formulas)
    graph = original.model.graph
    typical = typical_sizes(original)
    root = BlockTree(graph, before.costs.at(typical, least=True)).root("")
    return {
        "root": _BlockWriter(before, after, root).write(root),
        "inputs": [before.value(value) for value in graph.inputs if not value.is_initializer()],
        "outputs": list(map(before.value, graph.outputs)),
        "before": before.data(),
        "after": after and after.data(),
        "fields": [*_input_fields(original, typical, first_sizes, formulas), *_data_fields(before)],
        "checks": list(_checks(before, after)),
        "constraints": list(_constraints(original, formulas)),
        "formulas": formulas.entries,
    }


class _ModelSide:
    """Lists the nodes, values and shapes of one model, be it the original or the result."""

    def __init__(self, inferred: Inference, formulas: FormulaTable) -> None:
        self.inferred = inferred
        self.formulas = formulas
        self.annotations = Annotations(inferred, hidden_shapes(inferred))
        self.costs = CostModel(inferred)
        graph = inferred.model.graph
        nodes = [node for node in inferred.nodes(graph, live_only=False) if op_name(node) != "Constant"]
        self.nodes = {node: index for index, node in enumerate(nodes)}
        self._values: dict[ir.Value, int] = {}
        self._shapes: dict[tuple[str, tuple[tuple[str, int], ...] | None], int] = {}
        self._work = self.costs.afresh()
        self._memory = self.costs.afresh()
        self.macs = self._work.macs(graph)
        self.peak = self._memory.peak(graph)

    def node(self, node: ir.Node | None) -> int | None:
        return None if node is None else self.nodes.get(node)

    def value(self, value: ir.Value) -> int:
        return self._values.setdefault(value, len(self._values))

    def formula(self, dim: Dim) -> int:
        return self.formulas.index(self.annotations.namer.renamed(dim))

    def data(self) -> Data:
        """Return the lists. Call this once every value that the page shows has its index."""
        nodes = list(map(self._node, self.nodes))
        values = [{"name": value.name, "shape": self._shape(value)} for value in self._values]
        return {
            "nodes": nodes,
            "values": values,
            "shapes": [{"dtype": dtype, "dims": dims} for dtype, dims in self._shapes],
            "macs": {"formula": self.formula(self.macs), "isBound": self._work.is_bound},
            "peak": {"formula": self.formula(self.peak), "isBound": self._memory.is_bound},
            "weights": {"formula": self.formula(weight_bytes(self.inferred.model)), "isBound": False},
        }

    def _node(self, node: ir.Node) -> Data:
        return {
            "op": node.op_type,
            "name": node_ref(node).name,
            "runtimeName": node.name,  # The errors of ONNX Runtime quote it, so the search must find it.
            "inputs": list(map(self.value, given_inputs(node))),
            "outputs": [self.value(value) for value in node.outputs if value.name],
        }

    def _shape(self, value: ir.Value) -> int:
        """Return the index of a shape, in which each dim has its text and its formula."""
        dtype = self.inferred.info(value).dtype
        texts = self.annotations.formulas(value)
        dims = None
        if texts is not None:
            table = self.inferred.table(value.graph)
            formulas = [self.formula(table.simplify(dim)) for dim in self.inferred[value].dims]
            dims = tuple(zip(map(str, texts), formulas))
        key = ("" if dtype is None else dtype.name.lower(), dims)
        return self._shapes.setdefault(key, len(self._shapes))


class _BlockWriter:
    """Writes the blocks of the original, each with the nodes of the result that stand in its place."""

    def __init__(self, before: _ModelSide, after: _ModelSide | None, root: Block) -> None:
        self._before = before
        self._after = after
        self._successors: dict[Block, list[ir.Node]] = defaultdict(list)
        if after is not None:
            self._place(after, root)

    def _place(self, after: _ModelSide, root: Block) -> None:
        """Assign each node of the rewritten model to a block of the original.

        A node that stays keeps its name, and a new one gives a value of the nodes that it replaces.
        """
        by_value: dict[str | None, Block] = {}
        by_node: dict[str | None, Block] = {}
        for block in _with_own_nodes(root):
            for node in block.nodes:
                by_node[node.name] = block
                by_value.update((value.name, block) for value in node.outputs if value.name)
        places = {}
        for node in after.nodes:
            candidates = [by_node.get(node.name) if node.name else None]
            candidates += [by_value.get(value.name) for value in node.outputs]
            known = list(filter(None, candidates))
            if known:
                places[node] = known[0]
        spread_to_neighbours(places, list(after.nodes))
        first = next(_with_own_nodes(root))
        for node in after.nodes:
            self._successors[places.get(node, first)].append(node)

    def write(self, block: Block) -> Data:
        before = self._before
        result = main_result(block, before.costs)
        data: Data = {
            "kind": block.kind,
            "label": block.label,
            "result": None if result is None else before.value(result),
            "macs": before.formula(before.costs.macs(block.nodes)),
            "children": list(map(self.write, block.children)),
            "before": [],
            "after": [],
        }
        if _has_own_nodes(block):
            data["before"] = [before.nodes[node] for node in block.nodes]
        if self._after is not None:
            data["after"] = [self._after.nodes[node] for node in self._successors[block]]
        return data


def _has_own_nodes(block: Block) -> bool:
    return block.kind == "control" or not block.children


def _with_own_nodes(block: Block) -> Iterator[Block]:
    if _has_own_nodes(block):
        yield block
    for child in block.children:
        yield from _with_own_nodes(child)


def _input_fields(
    inferred: Inference, typical: Mapping[str, int], first_sizes: Mapping[str, int], formulas: FormulaTable
) -> Iterator[Data]:
    """Yield a field for each input dim. One that the others determine follows them, unless it is given."""
    for name, meaning in inferred.input_dims.items():
        if meaning != symbol(name):
            continue
        field: Data = {"name": name, "size": str(typical.get(name, 1))}
        tie = inferred.table().simplify(meaning)
        if name in inferred.user_assumptions.dims:
            field.update(size=str(inferred.user_assumptions.dims[name]), isPinned=True, note="pinned")
        elif tie != meaning:
            verb = "must be" if isinstance(tie, int) else "follows"
            field.update(size="", follows=formulas.index(tie), note=f"{verb} {show(tie)}")
        if name in first_sizes and name not in inferred.user_assumptions.dims:
            field["size"] = str(first_sizes[name])
        yield field


def _data_fields(side: _ModelSide) -> Iterator[Data]:
    """Yield a field for each size that the cost depends on, and that only a run can tell."""
    inferred = side.inferred
    for atom in sorted(symbols(side.macs) | symbols(side.peak), key=lambda atom: atom.key):
        (public,) = symbols(side.annotations.namer.renamed(atom.dim))
        if atom in inferred.origins and not public.is_private:
            origin = inferred.origins[atom].value
            source = optional_ref(origin.producer()) or origin.name
            note = f"a guess: {source} decides it at run time"
            yield {"name": public.name, "size": str(TYPICAL_SIZE), "note": note}


def _checks(before: _ModelSide, after: _ModelSide | None) -> Iterator[Data]:
    """Yield the conditions on the input dims in the order found, so that the first false one is the cause."""
    formulas = before.formulas
    facts = before.inferred.facts
    if after is not None:
        facts += [fact for fact in after.inferred.facts if fact.basis is not Basis.DEMANDED]
    for fact in facts:
        if any(atom.is_private for atom in condition_symbols(fact.condition)):
            continue
        yield {
            "text": show_condition(fact.condition),
            "anyOf": formulas.relations(fact.condition),
            "basis": fact.basis.value,
            "uncheckedIfEmpty": list(map(formulas.index, fact.unchecked_if_empty)),
            "node": before.node(fact.node),
        }
    for conflict in before.inferred.conflicts:
        node = conflict.value.producer()
        yield {"text": conflict.message, "anyOf": [], "basis": "conflict", "node": before.node(node)}


def _constraints(inferred: Inference, formulas: FormulaTable) -> Iterator[Data]:
    """Yield the simplest form of what the nodes demand together."""
    for constraint, conditions in simplest_constraints(inferred.facts, inferred.input_dims).items():
        yield {"text": constraint.condition, "allOf": list(map(formulas.relations, conditions))}

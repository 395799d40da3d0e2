"""Assumptions that bind only the inputs on which some branch or loop body runs.

Whether a body runs can depend on values, so the original itself is made to fail where it runs against an assumption.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import onnx_ir as ir
from onnx.helper import make_node

from symdims._algebra.condition import Condition, condition_symbols, evaluate
from symdims._algebra.expr import symbols
from symdims._graphs import all_nodes, subgraphs
from symdims._inference.facts import Basis
from symdims._inference.result import Inference
from symdims._verify.copies import PREFIX, nodes
from symdims._verify.inputs.feeds import Feed


class BranchAssumptions:
    def __init__(self, shapes: Inference, conditions: Sequence[Condition]) -> None:
        """`shapes` is what is known of the original."""
        self.conditions = conditions
        self._numbers: dict[tuple[str, ...], list[int]] = {}  # Of those that bind a body, by the body's place.
        self._everywhere: list[int] = []
        places = {
            body: (attribute.name, *(value.name or "" for value in node.outputs))
            for node in all_nodes(shapes.model.graph)
            for attribute in node.attributes.values()
            for body in subgraphs(node)
            if body is attribute.value
        }
        for number, condition in enumerate(conditions):
            # The metadata does not name the body. Inference finds its own assumptions again, but not a rewrite's.
            owners = [body for body in places if _assumes(shapes, body, condition)]
            owners = owners or [body for body in places if _may_assume(shapes, body, condition)]
            for body in owners:
                self._numbers.setdefault(places[body], []).append(number)
            if not owners:
                self._everywhere.append(number)

    def broken(self, sizes: Mapping[str, int]) -> list[Condition]:
        return [condition for condition in self.conditions if evaluate(condition, sizes) is False]

    def inputs(self, broken: Sequence[Condition]) -> Feed:
        """The further inputs of an `enforcing` copy, which then fails where it needs one of `broken`."""
        return {_index(n): np.array(condition in broken, np.int64) for n, condition in enumerate(self.conditions)}

    def enforcing(self, proto: onnx.ModelProto) -> None:
        """Each body looks up an index in a table of one row. ONNX Runtime, unoptimized, runs nodes that none reads."""
        bodies = [(proto.graph, self._everywhere)]
        for node in nodes(proto):
            bodies += [(each.g, self._numbers.get((each.name, *node.output), [])) for each in node.attribute]
        row = onnx.numpy_helper.from_array(np.zeros(1, np.float32))
        for count, (body, number) in enumerate((body, number) for body, numbers in bodies for number in numbers):
            table = f"{PREFIX}table{count}"
            body.node.append(make_node("Constant", [], [table], value=row))
            body.node.append(make_node("Gather", [table, _index(number)], [f"{table}/row"]))
        for number in range(len(self.conditions)):
            proto.graph.input.append(onnx.helper.make_tensor_value_info(_index(number), onnx.TensorProto.INT64, []))


def _index(number: int) -> str:
    return f"{PREFIX}broken{number}"


def _assumes(shapes: Inference, body: ir.Graph, condition: Condition) -> bool:
    scope = shapes.scope(body)
    has_assumed = any(fact.basis is Basis.BRANCH for fact in scope.facts.values())
    return has_assumed and any(scope.table.decide(relation) for relation in condition)


def _may_assume(shapes: Inference, body: ir.Graph, condition: Condition) -> bool:
    """Whether `body` reads tensors with these dims, and is not there for the very case that `condition` excludes."""
    dims = {dim for node in body for value in node.inputs if value is not None for dim in shapes[value].shape or ()}
    is_open = any(shapes.table(body).decide(relation) is not False for relation in condition)
    return is_open and any(name in symbols(dim) for dim in dims for name in condition_symbols(condition))

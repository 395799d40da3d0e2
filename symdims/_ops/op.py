"""The registry of shape rules, and what a rule is handed besides its input tensors."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import onnx_ir as ir

from symdims._algebra.condition import Relation, at_least, equals
from symdims._algebra.expr import Dim, broadcast, maximum, minimum
from symdims._algebra.printer import show
from symdims._algebra.prover import has_many_cases
from symdims._inference.scope import Scope
from symdims._ops.tensor import Tensor, TensorSequence, Unknown

Inputs = list[Tensor | TensorSequence | None]  # None for one that the node leaves out


class Invalid(Exception):
    """The node cannot run as written."""


class Op:
    """A node as its rule sees it: attributes, opset version, and the table to ask and tell."""

    def __init__(self, node: ir.Node, attributes: Mapping[str, Any], version: int, scope: Scope) -> None:
        self._node, self._attributes, self._scope = node, attributes, scope
        self.type = node.op_type
        self.version = version
        self.output_count = len(node.outputs)
        self.table = scope.table

    def attr(self, name: str, default: Any = None) -> Any:
        """An attribute: a number, a str, a Tensor, or a tuple of those."""
        return self._attributes.get(name, default)

    def axis(self, tensor: Tensor | int, default: int = 0) -> int:
        """The `axis` attribute counted from the front, for a tensor or a rank."""
        return self.axes([self.attr("axis", default)], tensor)[0]

    def axes(self, axes: Iterable[int], tensor: Tensor | int) -> list[int]:
        rank = tensor if isinstance(tensor, int) else tensor.rank
        result = []
        for axis in axes:
            if not -rank <= axis < rank:
                raise Invalid(f"axis {axis} is out of range for rank {rank}")
            result.append(axis % rank)
        return result

    def require(self, *alternatives: Relation) -> None:
        """Note that the node only runs if one of `alternatives` holds."""
        self._scope.demand(alternatives, self._node)

    def require_at_least(self, a: Dim, b: Dim) -> None:
        if not (type(a) is type(b) is int and a >= b):
            self.require(at_least(a, b))

    def equal(self, first: Dim, *others: Dim, unchecked_if_empty: tuple[Dim, ...] = ()) -> Dim:
        """Note that the node only runs if these dims are equal, and return their common value."""
        for other in others:
            if other != first:
                if self.table.differ(first, other):
                    self._scope.conflict(self._node, f"{show(first)} and {show(other)} must be equal")
                else:
                    self._scope.demand((equals(first, other),), self._node, unchecked_if_empty)
        return first

    def broadcast(self, *shapes: tuple[Dim, ...]) -> tuple[Dim, ...]:
        """The shape that `shapes` broadcast to, noting that they must be compatible."""
        result = shapes[0]
        for shape in shapes[1:]:
            if shape != result:
                pairs = itertools.zip_longest(reversed(result), reversed(shape), fillvalue=1)
                result = tuple([self._broadcast_pair(a, b) for a, b in pairs])[::-1]
        return result

    def _broadcast_pair(self, a: Dim, b: Dim) -> Dim:
        if a == b or b == 1:
            return a
        if a == 1:
            return b
        table = self.table
        if all(table.differ(x, y) for x, y in ((a, b), (a, 1), (b, 1))):
            self._scope.conflict(self._node, f"{show(a)} and {show(b)} do not broadcast")
            return a
        both = broadcast(a, b)
        if both not in (a, b) or isinstance(both, int):
            self.require(equals(a, b), equals(a, 1), equals(b, 1))
        if has_many_cases(both):
            return table.simplify(both)
        if table.equal(a, b):
            return b if isinstance(b, int) else a
        for kept, other in ((a, b), (b, a)):
            if self.implies(kept, 1, other):
                return kept
        return table.simplify(both)

    def broadcast_to(self, shape: tuple[Dim, ...], target: tuple[Dim, ...]) -> None:
        """Note that `shape` must broadcast to `target` without widening it."""
        for own, wanted in zip(reversed(shape), reversed(target)):
            if own != wanted and own != 1:
                self.require(equals(own, wanted), equals(own, 1))

    def min(self, *dims: Dim) -> Dim:
        return self.table.simplify(minimum(*dims))

    def max(self, *dims: Dim) -> Dim:
        return self.table.simplify(maximum(*dims))

    def unknown(self, low: Dim = 0, high: Dim | None = None) -> Unknown:
        """A size that depends on data, from `low` to `high`. Use one object for dims that are equal."""
        return Unknown(low, high)

    def implies(self, a: Dim, value: int, b: Dim) -> bool:
        """Whether `a == value` forces `b == value`."""
        memo, key = self._scope.memo, ("implies", a, value, b)
        if key not in memo:
            memo[key] = (case := self.table.given(equals(a, value))) is None or case.equal(b, value)
        return bool(memo[key])

    def note_test(self, relation: Relation) -> None:
        self._scope.note_test(relation)

    def assume_nonempty(self, dim: Dim) -> bool:
        """Whether `dim >= 1`: proved, or now assumed and recorded, because only an empty input could break it."""
        if self.table.at_least(dim, 1):
            return True
        if (condition := self._scope.nonempty_condition(dim)) is not None:
            self._scope.assume(condition, self._node)
        return condition is not None

    def assume_fits(self, dim: Dim, limit: int) -> bool:
        """Whether `abs(dim) <= limit`: proved, or now assumed and recorded."""
        return self._scope.assume_fits(dim, limit, self._node)

"""A shape rule is handed an `Op` besides its input tensors."""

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
    """A shape rule sees a node as this: its attributes, its opset version, and the table to ask and to tell.

    A rule returns the outputs, and tells the `Op` what the kernel checks. That of MatMul calls `op.equal` on the
    two inner dims, and from then on the whole graph knows that they are equal.
    """

    def __init__(self, node: ir.Node, attributes: Mapping[str, Any], version: int, scope: Scope) -> None:
        self._node, self._attributes, self._scope = node, attributes, scope
        self.type = node.op_type
        self.version = version
        self.output_count = len(node.outputs)
        self.table = scope.table

    def attr(self, name: str, default: Any = None) -> Any:
        """Return an attribute as a number, a str, a Tensor, or a tuple of those."""
        return self._attributes.get(name, default)

    def axis(self, tensor: Tensor | int, default: int = 0) -> int:
        """Return the `axis` attribute counted from the front, for a tensor or a rank."""
        return self.axes([self.attr("axis", default)], tensor)[0]

    def axes(self, axes: Iterable[int], tensor: Tensor | int) -> list[int]:
        """Return `axes` counted from the front, for a tensor or a rank."""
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
        """Note that the node only runs if `a >= b`."""
        if not self.table.at_least(a, b):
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
        """Return the shape that `shapes` broadcast to, and note that they must be compatible."""
        result = shapes[0]
        for shape in shapes[1:]:
            if shape != result:
                pairs = itertools.zip_longest(reversed(result), reversed(shape), fillvalue=1)
                result = tuple(itertools.starmap(self._broadcast_pair, pairs))[::-1]
        return result

    def _broadcast_pair(self, a: Dim, b: Dim) -> Dim:
        if a == b or b == 1:
            return a
        if a == 1:
            return b
        table = self.table
        if table.differ(a, b) and table.differ(a, 1) and table.differ(b, 1):
            self._scope.conflict(self._node, f"{show(a)} and {show(b)} do not broadcast")
            return a
        both = broadcast(a, b)
        if both not in (a, b) or isinstance(both, int):
            self.require(equals(a, b), equals(a, 1), equals(b, 1))
        if has_many_cases(both):  # The proofs below would be slow.
            return table.simplify(both)
        if table.equal(a, b):
            return b if isinstance(b, int) else a
        # A size that is only 1 if the other is 1 too is never widened.
        if self.implies(a, 1, b):
            return a
        if self.implies(b, 1, a):
            return b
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
        """Return a size that depends on data, from `low` to `high`. Use one object for dims that are equal."""
        return Unknown(low, high)

    def implies(self, a: Dim, value: int, b: Dim) -> bool:
        """Return whether `a == value` forces `b == value`."""
        memo, key = self._scope.memo, ("implies", a, value, b)
        if key not in memo:
            case = self.table.given(equals(a, value))
            memo[key] = case is None or case.equal(b, value)
        return bool(memo[key])

    def note_test(self, relation: Relation) -> None:
        """Note that the model itself asks whether `relation` holds, so that we must not assume it."""
        self._scope.note_test(relation)

    def assume_nonempty(self, dim: Dim) -> bool:
        """Return whether `dim >= 1` is proved, or now assumed because only an empty input could break it."""
        if self.table.at_least(dim, 1):
            return True
        condition = self._scope.nonempty_condition(dim)
        if condition is None:
            return False
        self._scope.assume(condition, self._node)
        return True

    def assume_fits(self, dim: Dim, limit: int) -> bool:
        """Return whether `abs(dim) <= limit` is proved, or now assumed and recorded."""
        return self._scope.assume_fits(dim, limit, self._node)

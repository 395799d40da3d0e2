"""Infer If and SequenceMap, and list the operators whose shape rules walk subgraphs."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import onnx_ir as ir

from symdims._algebra.condition import equals
from symdims._algebra.expr import Dim, Expr, Kind, all_atoms, maximum, minimum
from symdims._inference.loops import loop, scan
from symdims._inference.subgraph_walker import SubgraphWalker
from symdims._ops.op import Op
from symdims._ops.registry import ANY, declare, form
from symdims._ops.sequences import merged
from symdims._ops.tensor import Info, Tensor, TensorSequence, Unknown


def _if(op: Op, walker: SubgraphWalker, condition: Tensor) -> list[Info]:
    """Infer an If. Its outputs are those of one branch if the condition is decided, and else what both share."""
    flag = None
    if isinstance(condition.fill, int | Expr):
        flag = op.table.simplify(condition.fill)
    if isinstance(flag, int):
        return _take_branch(op, walker, flag)

    join = _BranchJoin(walker, flag)
    then_outputs = walker.walk(op.attr("then_branch"), join.then_scope)
    else_outputs = walker.walk(op.attr("else_branch"), join.else_scope)
    # An exported `x.squeeze(1)` gives a rank for each branch, and the next nodes may accept only one.
    if flag is not None and any(map(_differ_in_rank, then_outputs, else_outputs)):
        else_fails = walker.breaks_next_nodes(else_outputs, join.else_scope)
        then_fails = walker.breaks_next_nodes(then_outputs, join.then_scope)
        if else_fails != then_fails:
            needed = int(else_fails)
            op.require(equals(flag, needed))
            if op.table.equal(flag, needed):
                return _take_branch(op, walker, needed)
    return list(map(join.info, then_outputs, else_outputs))


def _take_branch(op: Op, walker: SubgraphWalker, flag: int) -> list[Info]:
    """Infer both branches, and return the outputs of the one that runs."""
    branches = op.attr("else_branch"), op.attr("then_branch")
    walker.walk(branches[1 - flag], walker.scope.dead_branch())
    return walker.walk(branches[flag], walker.scope)


def _differ_in_rank(a: Info, b: Info) -> bool:
    return isinstance(a, Tensor) and isinstance(b, Tensor) and None not in (a.shape, b.shape) and a.rank != b.rank


def _has_broadcast(dim: Dim) -> bool:
    """The table takes the operands of a broadcast to be compatible, which only holds in its own branch."""
    return any(atom.kind is Kind.BROADCAST for atom in all_atoms(dim))


class _BranchJoin:
    """This class derives what holds after an If, whichever branch runs.

    In each method, `a` is from the then branch and `b` from else.

    `flag` is the condition as a formula that is 0 or 1, if it has one. For `n if n > 4 else 4`, the joined dim
    is `Max(n, 4)`.
    """

    def __init__(self, walker: SubgraphWalker, flag: Dim | None) -> None:
        self._is_outer, self._flag = walker.is_outer, flag
        self.else_scope, self.then_scope = walker.scope.branch(), walker.scope.branch()
        self._if_false, self._if_true = self.else_scope.table, self.then_scope.table
        if flag is not None:
            self._if_false.learn((equals(flag, 0),))
            self._if_true.learn((equals(flag, 1),))
        self._unknowns: dict[tuple[Dim, Dim], Unknown] = {}

    def info(self, a: Info, b: Info) -> Info:
        """Return what holds of a value that is either `a` or `b`."""
        dtype = b.dtype if a.dtype is None else a.dtype
        if isinstance(a, TensorSequence) and isinstance(b, TensorSequence):
            length = None
            if a.length is not None and b.length is not None:
                length = self._formula(a.length, b.length)
            # Each is listed twice, so that its dims are checked even where the other sequence is empty.
            common = merged([a.common, b.common] * 2, lambda x, y: x == y and self._formula(x, y) == x)
            return TensorSequence(dtype, length, common)
        if isinstance(a, TensorSequence) or isinstance(b, TensorSequence):
            return TensorSequence(dtype, None, Tensor(dtype))
        if a.shape is None or b.shape is None or a.rank != b.rank:
            if a.has_size and b.has_size:
                return Tensor(dtype, numel=self._formula(a.size, b.size))
            return Tensor(dtype)

        result = a.with_dims(map(self._dim, a.dims, b.dims), dtype)
        if a.symbolic_ints is not None and b.symbolic_ints is not None and a.shape == b.shape:
            elements = tuple(map(self._formula, a.symbolic_ints, b.symbolic_ints))
            if None not in elements:
                return result._replace(elements=elements)  # type: ignore[arg-type]
        if isinstance(a.fill, int | Expr) and isinstance(b.fill, int | Expr):
            return result.filled(self._formula(a.fill, b.fill))
        return result

    def _dim(self, a: Dim, b: Dim) -> Dim | Unknown:
        formula = self._formula(a, b)
        if formula is not None:
            return formula
        # Two sizes that are equal in each branch share one unknown.
        for (other_a, other_b), unknown in self._unknowns.items():
            if self._if_true.equal(a, other_a) and self._if_false.equal(b, other_b):
                return unknown
        return self._unknowns.setdefault((a, b), Unknown())

    def _formula(self, a: Dim, b: Dim) -> Dim | None:
        """Return a formula of the outer graph that is `a` if the condition holds, and `b` if not."""
        for kept, other, other_table in ((a, b, self._if_false), (b, a, self._if_true)):
            if self._is_outer(kept) and (a == b or not _has_broadcast(kept)) and other_table.equal(kept, other):
                return kept
        if self._flag is None or not self._is_outer(a) or not self._is_outer(b):
            return None
        if not _has_broadcast(a) and not _has_broadcast(b):
            if self._if_true.at_least(a, b) and self._if_false.at_least(b, a):
                return maximum(a, b)
            if self._if_true.at_least(b, a) and self._if_false.at_least(a, b):
                return minimum(a, b)
        return b + self._flag * (a - b)


def _sequence_map(op: Op, walker: SubgraphWalker, first: TensorSequence, *others: Info) -> list[Info]:
    """Infer a SequenceMap from one walk of its body, on any item of each sequence."""
    body: ir.Graph = op.attr("body")
    inner = walker.scope.branch()
    items = []
    for value, info in zip(body.inputs, (first, *others)):
        if isinstance(info, TensorSequence):
            info = walker.with_symbols(value, info.common or Tensor(info.dtype), inner)
        items.append(info)
    length = first.length if isinstance(first, TensorSequence) else None
    outputs = walker.walk(body, inner, items)
    return [TensorSequence(y.dtype, length, walker.outer_part(y)) for y in outputs]


declare("If", known=form(1, then_branch=ANY, else_branch=ANY))
declare("Loop", known=form(ANY, body=ANY))
CONTROL_FLOW: dict[tuple[str, str], Callable[..., Iterable[Info]]] = {
    ("", "If"): _if,
    ("", "Loop"): loop,
    ("", "Scan"): scan,
    ("", "SequenceMap"): _sequence_map,
}

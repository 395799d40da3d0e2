"""A plan builder puts new nodes together: views of tensors, and sizes that are read at run time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import onnx_ir as ir

from symdims._algebra.condition import Condition
from symdims._algebra.expr import Atom, Dim, Kind, exact_quotient, product
from symdims._inference.table import EquivalenceTable
from symdims._ops.axis_maps import Factor
from symdims._rewriter.context import GraphFacts
from symdims._rewriter.plan import Declined, Operand, Planned, ints, new
from symdims._rewriter.size_planner import SizePlanner, plan_operation, plan_polynomial, sizes_of
from symdims._rewriter.views import Axis, Layout, joined, size_of

ALLOWZERO_OPSET = 14
EXPAND_OPSET = 8
_INTEGER_MAX_OPSET = 12


class PlanBuilder(SizePlanner):
    """A builder plans nodes that know their dims, and collects the assumptions that they need.

    Any method may raise Declined. The assumptions stay in the builder's own table until the plan
    is committed.
    """

    def __init__(self, facts: GraphFacts, measurable: Iterable[ir.Value] = (), *, any_formula: bool = False) -> None:
        """Sizes are read off the model's inputs, or else off the `measurable` values.

        A fusion must not add much, so it declines a size that takes more than two operations.
        With `any_formula`, a size may take any number.
        """
        self.context = facts
        self.table = facts.table
        self.assumptions: tuple[Condition, ...] = ()
        self._any_formula = any_formula
        self._holders: dict[Dim, tuple[Operand, int]] = {}  # This tensor has the dim on this axis.
        for value in (*facts.model.graph.inputs, *measurable):
            self.measure(value, facts[value].shape or ())

    def measure(self, x: Operand, dims: Sequence[Dim]) -> None:
        """Let sizes be read off `x` too."""
        for axis, dim in enumerate(map(self.context.table.simplify, dims)):
            if not isinstance(dim, int):
                self._holders.setdefault(dim, (x, axis))

    @contextmanager
    def inside(self) -> Iterator[None]:
        """Forget afterwards what was measured in a subgraph, since it cannot be read outside."""
        holders = dict(self._holders)
        yield
        self._holders = holders

    def assume_nonempty(self, *dims: Dim) -> bool:
        """Return whether all `dims` are at least 1, if need be by new assumptions. It adds all or none."""
        table = self.table
        assumptions = self.assumptions
        for dim in dims:
            if table.at_least(dim, 1):
                continue
            condition = self.context.scope.nonempty_condition(dim)
            if condition is None:
                return False
            narrower = table.given(*condition)
            if narrower is None:
                return False
            table = narrower
            assumptions += (condition,)
        self.table = table
        self.assumptions = assumptions
        return True

    def dims(self, x: Operand) -> tuple[Dim, ...]:
        """Return the dims of a planned node, an array or a value."""
        if isinstance(x, Planned):
            assert x.dims is not None
            return x.dims
        if isinstance(x, np.ndarray):
            return x.shape
        assert isinstance(x, ir.Value)
        return self.context.dims(x)

    def broadcast(self, op: str, *inputs: Operand, to: int | None = None) -> Planned:
        """Plan an element-wise node. Each input is a scalar or of full rank, with dims that are 1 or equal."""
        shapes = filter(None, map(self.dims, inputs))
        dims = []
        for column in zip(*shapes, strict=True):
            dims.append(next((dim for dim in column if dim != 1), 1))
        return new(op, *inputs, dims=dims, to=to)

    def reduce_max(self, x: Operand) -> Planned:
        """Plan a ReduceMax that leaves the last axis with size 1."""
        leading = self.dims(x)[:-1]
        return new("ReduceMax", x, dims=(*leading, 1), axes=[len(leading)])

    def arranged(self, source: Operand, axes: Layout) -> Operand:
        """Plan the tensor that this view of `source` stands for."""
        merged = [joined([axis]) for axis in axes]
        factors: list[Factor] = []
        for axis in merged:
            factors += axis or [Factor(1, 0)]

        wanted = _unrepeated(factors)
        stored = in_stored_order(wanted)
        if stored != wanted:
            source = self.reshape(source, [factor.size for factor in stored])
            source = self.transposed(source, list(map(stored.index, wanted)))

        dims = list(map(size_of, axes))
        if _is_tiling(merged):
            once = [size_of(tuple(_unrepeated(axis))) for axis in merged]
            times = [product(size for size, stride in axis if stride == 0) for axis in merged]
            return new("Tile", self.reshape(source, once), self.vector(times), dims=dims)
        if any(stride == 0 and size != 1 for size, stride in factors):
            source = self.reshape(source, [1 if stride == 0 else size for size, stride in factors])
            source = self.expand(source, [factor.size for factor in factors])
        return self.reshape(source, dims)

    def transposed(self, x: Operand, perm: list[int]) -> Operand:
        """Plan a Transpose, unless it would leave every axis in its place."""
        if perm == sorted(perm):
            return x
        return new("Transpose", x, dims=[self.dims(x)[axis] for axis in perm], perm=perm)

    def first_along(self, x: Operand, axis: int) -> Operand:
        """Cut an axis down to its first position."""
        dims = list(self.dims(x))
        if dims[axis] == 1:
            return x
        dims[axis] = 1
        return new("Slice", x, dims=dims, starts=[0], ends=[1], axes=[axis])

    def expand(self, x: Operand, dims: Sequence[Dim]) -> Operand:
        """Plan an Expand to `dims`, which are as many as `x` has."""
        if self.dims(x) == tuple(dims):
            return x
        return new("Expand", x, self.vector(expand_target(self.dims(x), dims)), dims=dims)

    def reshape(self, x: Operand, dims: Sequence[Dim]) -> Operand:
        """Plan the cheapest node that gives `x` these dims."""
        own = self.dims(x)
        if own == tuple(dims):
            return x
        if isinstance(x, Planned) and x.op == "Reshape" and x.inputs[0] is not None:
            return self.reshape(x.inputs[0], dims)

        # A constant target can hold neither these dims, nor a 0 that copies them from `x`.
        computed = [dim for i, dim in enumerate(dims) if not isinstance(dim, int) and own[i : i + 1] != (dim,)]
        if computed:
            axes = added_ones(self.table, own, dims)
            if axes:
                return new("Unsqueeze", x, dims=dims, axes=axes)
        target = constant_target(self.table, own, dims)
        if target is not None:
            return new("Reshape", x, ints(target), dims=dims)

        # A computed size that turns out to be 0 would copy the input's dim.
        if not all(self.table.at_least(dim, 1) for dim in computed):
            if self.context.opset >= ALLOWZERO_OPSET:
                return new("Reshape", x, self.vector(dims), dims=dims, allowzero=1)
            if not self.assume_nonempty(*computed):
                raise Declined("a size may be 0, which Reshape cannot express before opset 14")
        # We write no 0 that copies: ONNX Runtime would turn a lone computed size into -1, even beside that.
        return new("Reshape", x, self.vector(dims), dims=dims)

    def positions(self, dims: Sequence[Dim], axis: int, start: Dim = 0) -> Operand:
        """Plan a tensor that counts along one axis, and broadcasts to `dims`."""
        length = dims[axis]
        shape: list[Dim] = [1] * len(dims)
        shape[axis] = length
        return self.reshape(self.counted(start, start + length), shape)

    def size(self, dim: Dim) -> Operand:
        size = self._short_formula(dim, operations=0 if self._any_formula else 2)
        if size is not None:
            return size
        if not self._any_formula:
            raise Declined("no tensor holds a size that the fused operator needs")
        return plan_polynomial(dim, self._atom)

    def _atom(self, atom: Atom) -> Operand:
        held = self._short_formula(atom.dim, operations=0)
        if held is not None:
            return held
        if atom.kind not in (Kind.FLOOR_DIV, Kind.MIN, Kind.MAX):
            raise Declined("one of its sizes depends on data, and no tensor before it holds that size")
        parts = list(map(self.size, atom.args))
        if atom.kind is Kind.FLOOR_DIV and self.table.at_least(atom.args[0], 0):
            return new("Div", *parts)
        if atom.kind is not Kind.FLOOR_DIV and self.context.opset < _INTEGER_MAX_OPSET:
            raise Declined("its sizes take a Min or Max of integers, and so opset 12: ask for a newer opset too")
        return plan_operation(atom.kind, parts)

    def _short_formula(self, dim: Dim, operations: int) -> Operand | None:
        """Plan `dim` in at most so many sums, products and quotients of sizes that tensors have."""
        if isinstance(dim, int):
            return ints([dim])
        if dim in self._holders:
            value, axis = self._holders[dim]
            return sizes_of(value, [axis])

        atom = dim.atom
        if atom and atom.kind in (Kind.MAX, Kind.BROADCAST) and self.context.opset >= _INTEGER_MAX_OPSET:
            parts = [self._short_formula(each, operations) for each in atom.args]
            if all(part is not None for part in parts):
                return plan_operation(atom.kind, parts)

        for operations_left in range(operations):  # The shortest formula is found first.
            for held in self._holders:
                divisor = exact_quotient(held, dim)
                if isinstance(divisor, int):
                    return new("Div", self.size(held), ints([divisor]))
                for op_type, rest in (("Mul", exact_quotient(dim, held)), ("Add", dim - held)):
                    if rest is None:
                        continue
                    other = self._short_formula(rest, operations_left)
                    if other is not None:
                        return new(op_type, self.size(held), other)
        return None


def _unrepeated(factors: Iterable[Factor]) -> list[Factor]:
    return [factor for factor in factors if factor.stride != 0]


def _is_tiling(axes: Iterable[Axis]) -> bool:
    """Return whether some axes have several factors, and repeat in their outermost one alone."""
    repeating: set[int] = set()
    for axis in axes:
        if len(axis) > 1:
            repeating.update(index for index, factor in enumerate(axis) if factor.stride == 0)
    return repeating == {0}


def expand_target(before: Sequence[Dim], dims: Sequence[Dim]) -> list[Dim]:
    """Return the shape input of an Expand. A dim that stays is given as 1, and need not be computed."""
    return [1 if own == dim else dim for own, dim in zip(before, dims)]


def added_ones(table: EquivalenceTable, short: Sequence[Dim], long: Sequence[Dim]) -> list[int] | None:
    """Return the axes of an Unsqueeze that makes `long` of `short`, if there is one."""
    count = len(long) - len(short)
    if not 0 < count <= long.count(1):
        return None
    axes: list[int] = []
    for axis, dim in enumerate(long):
        matched = axis - len(axes)
        if matched == len(short) or not table.equal(dim, short[matched]):
            if dim != 1:
                return None
            axes.append(axis)
    if len(axes) != count:
        return None
    return axes


def constant_target(table: EquivalenceTable, before: Sequence[Dim], dims: Sequence[Dim]) -> list[int] | None:
    """Return a constant target with which Reshape makes `dims` of `before`, if there is one."""
    target = []
    for axis, dim in enumerate(dims):
        if isinstance(dim, int) and dim > 0:
            target.append(dim)
        elif axis < len(before) and table.equal(dim, before[axis]):
            target.append(0)  # This copies the input's dim.
        else:
            target.append(-1)
    if -1 not in target:
        return target
    # Reshape can work out one dim, but only if the others are not 0.
    if target.count(-1) == 1 and all(entry or table.at_least(dim, 1) for entry, dim in zip(target, dims)):
        return target
    return None


def in_stored_order(factors: list[Factor]) -> list[Factor]:
    """Sort the factors as they lie in memory, the outermost first, or decline if they leave gaps."""
    by_stride = {factor.stride: factor for factor in factors}
    stored: list[Factor] = []
    stride: Dim = 1
    while stride in by_stride:
        stored.insert(0, by_stride.pop(stride))
        stride *= stored[0].size
    if len(stored) != len(factors):
        raise Declined("the layout of an operand cannot be followed")
    return stored

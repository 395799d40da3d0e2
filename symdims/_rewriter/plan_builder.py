"""Put a plan together step by step: views, sizes and assumptions. Any step may still decline."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce

import numpy as np
import onnx_ir as ir

from symdims._algebra.condition import Condition
from symdims._algebra.expr import Atom, Dim, Kind, all_terms, exact_quotient
from symdims._inference.table import EquivalenceTable
from symdims._ops.axis_maps import Factor
from symdims._rewriter.context import GraphFacts
from symdims._rewriter.plan import Declined, Operand, Planned, ints, new
from symdims._rewriter.views import Layout, joined, size_of

ALLOWZERO_OPSET, EXPAND_OPSET = 14, 8
_INTEGER_MAX_OPSET = 12
_COMMON_SIZES = (Kind.MAX, Kind.BROADCAST)


class PlanBuilder:
    """Planned nodes that know their dims, and the assumptions that they need, in a table of the draft's own."""

    def __init__(self, facts: GraphFacts, measurable: Iterable[ir.Value] = (), *, any_formula: bool = False) -> None:
        """Sizes are read off the model's inputs, or else off the `measurable` values."""
        self.context, self.table = facts, facts.table
        self._any_formula = any_formula
        self.assumptions: tuple[Condition, ...] = ()
        self._holders: dict[Dim, tuple[Operand, int]] = {}
        for value in (*facts.model.graph.inputs, *measurable):
            self.measure(value, facts[value].shape or ())

    def measure(self, x: Operand, dims: Sequence[Dim]) -> None:
        """Let sizes be read off `x` too."""
        for axis, dim in enumerate(dims):
            if not isinstance(dim := self.context.table.simplify(dim), int):
                self._holders.setdefault(dim, (x, axis))

    def assume_nonempty(self, *dims: Dim) -> bool:
        """Whether all are at least 1, if need be by assumptions that the plan will carry. Takes all or none."""
        table, assumptions = self.table, self.assumptions
        for dim in dims:
            if not table.at_least(dim, 1):
                condition = self.context.scope.nonempty_condition(dim)
                if condition is None or (narrower := table.given(*condition)) is None:
                    return False
                table, assumptions = narrower, (*assumptions, condition)
        self.table, self.assumptions = table, assumptions
        return True

    def dims(self, x: Operand) -> tuple[Dim, ...]:
        if isinstance(x, Planned):
            assert x.dims is not None
            return x.dims
        assert isinstance(x, ir.Value | np.ndarray)
        return self.context.dims(x) if isinstance(x, ir.Value) else x.shape

    def broadcast(self, op: str, *inputs: Operand, to: int | None = None) -> Planned:
        """Each input is a scalar or of full rank, and on each axis they are 1 or equal."""
        columns = zip(*[dims for x in inputs if (dims := self.dims(x))], strict=True)
        return new(op, *inputs, dims=[next((dim for dim in column if dim != 1), 1) for column in columns], to=to)

    def reduce_max(self, x: Operand) -> Planned:
        """Over the last axis, which is kept."""
        leading = self.dims(x)[:-1]
        return new("ReduceMax", x, dims=(*leading, 1), axes=[len(leading)])

    def arranged(self, source: Operand, axes: Layout) -> Operand:
        """The tensor that this view of `source` stands for."""
        factors = [factor for axis in axes for factor in joined([axis]) or (Factor(1, 0),)]
        wanted = [factor for factor in factors if factor.stride != 0]
        if (stored := in_stored_order(wanted)) != wanted:
            source = self.reshape(source, [factor.size for factor in stored])
            order = [stored.index(factor) for factor in wanted]
            source = new("Transpose", source, dims=[factor.size for factor in wanted], perm=order)
        parts = [joined([axis]) for axis in axes]
        if {i for axis in parts if axis[1:] for i, factor in enumerate(axis) if factor.stride == 0} == {0}:
            once = [tuple(factor for factor in axis if factor.stride != 0) for axis in parts]
            times = [size_of(tuple(factor for factor in axis if factor.stride == 0)) for axis in parts]
            source = self.reshape(source, [size_of(axis) for axis in once])
            return new("Tile", source, self.vector(times), dims=[size_of(axis) for axis in axes])
        if any(factor.stride == 0 and factor.size != 1 for factor in factors):
            source = self.reshape(source, [1 if factor.stride == 0 else factor.size for factor in factors])
            source = self.expand(source, [factor.size for factor in factors])
        return self.reshape(source, [size_of(axis) for axis in axes])

    def expand(self, x: Operand, dims: Sequence[Dim]) -> Operand:
        """To `dims`, which are as many as `x` has."""
        if self.dims(x) == tuple(dims):
            return x
        target = [1 if own == dim else dim for own, dim in zip(self.dims(x), dims, strict=True)]
        return new("Expand", x, self.vector(target), dims=dims)

    def reshape(self, x: Operand, dims: Sequence[Dim]) -> Operand:
        own = self.dims(x)
        if own == tuple(dims):
            return x
        if isinstance(x, Planned) and x.op == "Reshape" and x.inputs[0] is not None:
            return self.reshape(x.inputs[0], dims)
        computed = [dim for i, dim in enumerate(dims) if not isinstance(dim, int) and own[i : i + 1] != (dim,)]
        if computed and (axes := added_ones(self.table, own, dims)):
            return new("Unsqueeze", x, dims=dims, axes=axes)
        if (target := constant_target(self.table, own, dims)) is not None:
            return new("Reshape", x, ints(target), dims=dims)
        if not all(self.table.at_least(dim, 1) for dim in computed):  # a computed 0 would copy the input's dim
            if self.context.opset >= ALLOWZERO_OPSET:
                return new("Reshape", x, self.vector(dims), dims=dims, allowzero=1)
            if not self.assume_nonempty(*computed):
                raise Declined("a size may be 0, which Reshape cannot express before opset 14")
        # No entry is a 0 that copies: ONNX Runtime would turn a lone computed one into -1, even beside that.
        return new("Reshape", x, self.vector(dims), dims=dims)

    def vector(self, dims: Sequence[Dim]) -> Operand:
        is_constant = all(isinstance(dim, int) for dim in dims)
        return ints(dims) if is_constant else new("Concat", *map(self._size, dims), axis=0)

    @contextmanager
    def inside(self) -> Iterator[None]:
        """Forget afterwards what was measured in a subgraph, since it cannot be read outside."""
        holders = dict(self._holders)
        yield
        self._holders = holders

    def first_along(self, x: Operand, axis: int) -> Operand:
        """Cut an axis down to its first position."""
        dims = list(self.dims(x))
        if dims[axis] == 1:
            return x
        dims[axis] = 1
        return new("Slice", x, dims=dims, starts=[0], ends=[1], axes=[axis])

    def transposed(self, x: Operand, perm: list[int]) -> Operand:
        if perm == sorted(perm):
            return x
        return new("Transpose", x, dims=[self.dims(x)[axis] for axis in perm], perm=perm)

    def scalar(self, dim: Dim) -> Operand:
        if isinstance(dim, int):
            return ints(dim)
        return new("Squeeze", self._size(dim), dims=(), axes=[0])

    def positions(self, dims: Sequence[Dim], axis: int, start: Dim = 0) -> Operand:
        """Return a tensor that counts along one axis, and broadcasts to `dims`."""
        counted = new("Range", self.scalar(start), self.scalar(start + dims[axis]), ints(1), dims=[dims[axis]])
        return self.reshape(counted, [dim if i == axis else 1 for i, dim in enumerate(dims)])

    def _formula(self, dim: Dim) -> Operand:
        """Compute a dim as a sum of products."""
        held = self._computed(dim, steps=0)
        if held is not None:
            return held
        terms = []
        for atoms, coefficient in all_terms(dim):
            factors = list(map(self._atom, atoms))
            if coefficient != 1 or not atoms:
                factors.append(ints([coefficient]))
            terms.append(reduce(partial(new, "Mul"), factors))
        return reduce(partial(new, "Add"), terms)

    def _atom(self, atom: Atom) -> Operand:
        held = self._computed(atom.dim, steps=0)
        if held is not None:
            return held
        if atom.kind not in (Kind.FLOOR_DIV, Kind.MIN, Kind.MAX):
            raise Declined("one of its sizes depends on data, and no tensor before it holds that size")
        parts = list(map(self._size, atom.args))
        if atom.kind is Kind.FLOOR_DIV:
            dividend, divisor = parts
            if not self.table.at_least(atom.args[0], 0):  # Div would round a negative number up.
                dividend = new("Sub", dividend, new("Mod", *parts))
            return new("Div", dividend, divisor)
        if self.context.opset < 12:
            raise Declined("its sizes take a Min or Max of integers, and so opset 12: ask for a newer opset too")
        return new("Min" if atom.kind is Kind.MIN else "Max", *parts)

    def _size(self, dim: Dim) -> Operand:
        if self._any_formula:
            return self._formula(dim)
        if (size := self._computed(dim, steps=2)) is None:
            raise Declined("no tensor holds a size that the fused operator needs")
        return size

    def _computed(self, dim: Dim, steps: int) -> Operand | None:
        """A vector that holds `dim`, in at most `steps` operations on sizes that tensors have."""
        if isinstance(dim, int):
            return ints([dim])
        if dim in self._holders:
            value, axis = self._holders[dim]
            return new("Gather", new("Shape", value), ints([axis]))
        if dim.atom is not None and dim.atom.kind in _COMMON_SIZES and self.context.opset >= _INTEGER_MAX_OPSET:
            parts = [self._computed(each, steps) for each in dim.atom.args]
            if all(part is not None for part in parts):
                largest = new("Max", *parts)
                return largest if dim.atom.kind is Kind.MAX else new("Mul", largest, new("Min", *parts, ints([1])))
        for budget in range(steps):
            for held in self._holders:
                if isinstance(times := exact_quotient(held, dim), int):
                    return new("Div", self._size(held), ints([times]))
                for op_type, rest in (("Mul", exact_quotient(dim, held)), ("Add", dim - held)):
                    if rest is not None and (other := self._computed(rest, budget)) is not None:
                        return new(op_type, self._size(held), other)
        return None


def added_ones(table: EquivalenceTable, short: Sequence[Dim], long: Sequence[Dim]) -> list[int] | None:
    """The axes of `long` that make it out of `short`, if all are of size 1."""
    if long.count(1) < len(long) - len(short) or len(long) <= len(short):
        return None
    axes: list[int] = []
    for axis, dim in enumerate(long):
        matched = axis - len(axes)
        if matched == len(short) or not table.equal(dim, short[matched]):
            if dim != 1:
                return None
            axes.append(axis)
    return axes if len(axes) == len(long) - len(short) else None


def constant_target(table: EquivalenceTable, before: Sequence[Dim], dims: Sequence[Dim]) -> list[int] | None:
    """For a Reshape. 0 copies a dim, and -1 stands for one more, but only where the others cannot be 0."""
    target = []
    for axis, dim in enumerate(dims):
        if isinstance(dim, int) and dim > 0:
            target.append(dim)
        else:
            target.append(0 if axis < len(before) and table.equal(dim, before[axis]) else -1)
    if -1 not in target:
        return target
    others_filled = all(entry or table.at_least(dim, 1) for entry, dim in zip(target, dims))
    return target if target.count(-1) == 1 and others_filled else None


def in_stored_order(factors: list[Factor]) -> list[Factor]:
    by_stride = {factor.stride: factor for factor in factors}
    stored: list[Factor] = []
    stride: Dim = 1
    while stride in by_stride:
        stored.insert(0, by_stride.pop(stride))
        stride *= stored[0].size
    if len(stored) != len(factors):
        raise Declined("the layout of an operand cannot be followed")
    return stored

"""Infer the outputs of Loop and Scan, by induction over their iterations."""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from symdims._algebra.condition import at_least, equals
from symdims._algebra.expr import Dim, Expr, maximum, minimum, split, substitute, symbols
from symdims._inference.subgraph_walker import SubgraphWalker
from symdims._ops.integers import is_modest
from symdims._ops.op import Invalid, Op
from symdims._ops.sequences import merged
from symdims._ops.tensor import VARIES, DataType, Element, Info, Tensor, TensorSequence, Unknown

_NO_LIMIT = 2**62  # Exporters give a while loop the largest integer as its trip count.
_MAX_COUNT = 2**31  # A counter below this is too far from the limits of int64 to wrap.
_MAX_DEPTH = 2  # A deeper body is spared the further walks, or nesting would cost exponential time.


def loop(
    op: Op, walker: SubgraphWalker, trip_count: Tensor | None = None, condition: Tensor | None = None, *initial: Info
) -> list[Info]:
    """Infer a Loop: first its carried values, then its scan outputs."""
    body: ir.Graph = op.attr("body")
    if len(body.inputs) != 2 + len(initial):
        raise Invalid("its body takes another number of inputs than it is given")
    limit = None
    if trip_count is not None and isinstance(trip_count.fill, int | Expr):
        limit = op.max(trip_count.fill, 0)
    starts = 1 if condition is None else condition.fill

    induction = _LoopInduction(walker, body, limit, initial)
    count: Dim | Unknown = Unknown(0, limit)
    if trip_count is None or limit is not None:
        count = induction.iteration_count(starts, limit)
    if not isinstance(count, Unknown):
        induction.scope.iterations = count
    results = list(initial) if count == 0 else induction.final_values(count)

    is_entered = starts == 1 and (trip_count is None or (limit is not None and op.table.at_least(limit, 1)))
    for value, item in zip(body.outputs[1 + len(initial) :], induction.scan_items):
        stacked = _stacked(walker, item, count)
        if not is_entered and (isinstance(count, Unknown) or not op.table.at_least(count, 1)):
            stacked = _allow_no_iteration(op, walker, stacked, value)
        results.append(stacked)
    return results


def _allow_no_iteration(op: Op, walker: SubgraphWalker, stacked: Tensor, item: ir.Value) -> Tensor:
    """After no iteration, ONNX Runtime gives the sizes that it knew of an item at load, and 0 for the others."""
    sizes_at_load = walker.engine.shapes_at_load.get(item, [])
    if stacked.shape is None or len(sizes_at_load) != stacked.rank - 1:
        return Tensor(stacked.dtype)
    count, *sizes = stacked.open_dims
    # The runtime believes a false declaration, or forgets a size or a rank on which onnx disagrees with it.
    unproved = walker.unproved_declarations(op.attr("body"), item)
    for value, tensor in unproved.items():
        if tensor.shape is not None and tensor.rank != len(value.shape or ()):
            return Tensor(stacked.dtype)
    if unproved:
        return stacked.with_dims([count, *(Unknown() for _ in sizes)])

    dims = [count]
    for size, known in zip(sizes, sizes_at_load):
        if isinstance(size, Expr) and known is None and not isinstance(count, Unknown):
            dims.append(size * op.min(count, 1))
        elif size == known:
            dims.append(size)
        elif isinstance(size, int) and known is None:  # The runtime may know more numbers than onnx alone does.
            dims.append(Unknown(0, size))
        else:
            dims.append(Unknown())
    return stacked.with_dims(dims)


class _CarriedValue(NamedTuple):
    """This is known of one value that a Loop carries."""

    invariant: Info  # holds in every iteration, and has VARIES where a dim may change
    initial: Info  # before the loop
    before: Info  # on entry to an iteration
    after: Info  # at the end of that iteration

    def numbers(self) -> list[tuple[Dim, Dim, Dim]]:
        """Return each element as (initial, before, after), if all are known and too small to wrap."""
        initial, before, after = map(_integers, self[1:])
        if self.initial.dtype is not DataType.INT64 or not (initial and before and after):
            return []
        if not all(is_modest(number, _MAX_COUNT) for number in initial + after):
            return []
        return list(zip(initial, before, after))

    def counter_steps(self) -> list[int]:
        """Guess the fixed number that an iteration adds to each element. Return nothing if one has none."""
        _, initial, before, after = self
        if not (isinstance(initial, Tensor) and isinstance(before, Tensor) and isinstance(after, Tensor)):
            return []
        if initial.dtype not in (DataType.INT32, DataType.INT64) or not initial.shape == before.shape == after.shape:
            return []
        steps = []
        for start, old, new in zip(_integers(initial), _integers(before), _integers(after)):
            # On entry each element is a symbol, so the step is what the iteration makes of 0.
            try:
                step = substitute(new, {name.name: 0 for name in symbols(old)})
            except ZeroDivisionError:
                return []
            if not isinstance(step, int) or not symbols(new) or not is_modest(start + abs(step), _MAX_COUNT):
                return []
            steps.append(step)
        return steps


def _integers(info: Info) -> tuple[Dim, ...]:
    """Return the elements of an integer tensor, or nothing if they are not known."""
    if isinstance(info, Tensor):
        return info.symbolic_ints or ()
    return ()


class _LoopInduction:
    """This class derives what holds in any iteration of a Loop.

    A first induction finds the carried dims that never change. Each other dim gets a symbol for its size on
    entry. If an iteration adds a fixed amount to that symbol, the dim has a formula after the loop: a body
    that appends one row to `[n, 4]` ends with `[n + iterations, 4]`.

    A carried integer that seems to grow in the same way is a counter. It is taken to be
    `initial + step*index`, which a second induction confirms.
    """

    def __init__(self, walker: SubgraphWalker, body: ir.Graph, limit: Dim | None, initial: tuple[Info, ...]) -> None:
        self._walker, self._body, self._limit, self._initial = walker, body, limit, initial
        # The first invariant is that of the condition.
        invariants = [_implicit_input(body.inputs[1], DataType.BOOL), *map(_without_elements, initial)]
        earlier = walker.engine.invariants.get(body)
        if walker.scope.depth >= _MAX_DEPTH and earlier is not None:
            invariants = list(map(self._loosened, invariants, earlier))

        counters: dict[int, list[int]] = {}  # the steps, by position among the carried values
        has_guessed = False
        while True:
            entry, outputs = self._walk_body(invariants, counters)
            wider = [self._widened(*each) for each in zip(invariants, outputs[: len(invariants)], strict=True)]
            if wider != invariants:
                invariants, counters = wider, {}
                continue
            self._carried = list(map(_CarriedValue, invariants[1:], initial, entry, outputs[1:]))
            kept = self._confirmed(counters) if has_guessed else self._guessed_counters()
            if kept == counters:
                break
            counters, has_guessed = kept, True
        walker.engine.invariants[body] = invariants
        self.scan_items = outputs[len(invariants) :]
        self._continues = outputs[0].fill if isinstance(outputs[0], Tensor) else None

    def _walk_body(self, invariants: list[Info], counters: dict[int, list[int]]) -> tuple[list[Info], list[Info]]:
        """Infer one iteration in a new scope. Return the carried values on entry, and the body's outputs."""
        walker, inputs = self._walker, self._body.inputs
        scope = self.scope = walker.scope.branch()
        index = self._index = walker.size_symbol(inputs[0], 0, scope)
        if self._limit is not None:
            scope.table.learn((at_least(self._limit, index + 1),))
            scope.last_indices.update(dict.fromkeys(index.symbols, self._limit - 1))
        entry = []
        for value, invariant in zip(inputs[1:], invariants):
            entry.append(walker.with_symbols(value, invariant, scope))
        condition = entry.pop(0)
        assert isinstance(condition, Tensor)
        for position, steps in counters.items():
            entry[position] = self._counter_at(index, position, steps)
        number = _implicit_input(inputs[0], DataType.INT64).filled(index)
        return entry, walker.walk(self._body, scope, [number, condition.filled(1), *entry])

    def _counter_at(self, index: Dim, position: int, steps: list[int]) -> Info:
        initial = self._initial[position]
        assert isinstance(initial, Tensor)
        elements = tuple(start + index * step for start, step in zip(_integers(initial), steps))
        return Tensor(initial.dtype, initial.shape, elements)

    def _guessed_counters(self) -> dict[int, list[int]]:
        if self.scope.depth > _MAX_DEPTH:
            return {}
        counters = {}
        for position, carried in enumerate(self._carried):
            steps = carried.counter_steps()
            if steps:
                counters[position] = steps
        return counters

    def _confirmed(self, counters: dict[int, list[int]]) -> dict[int, list[int]]:
        """Return the counters that end the iteration at their value for the next index."""
        confirmed = {}
        for position, steps in counters.items():
            found = _integers(self._carried[position].after)
            expected = _integers(self._counter_at(self._index + 1, position, steps))
            if found and all(map(self.scope.table.equal, found, expected)):
                confirmed[position] = steps
        return confirmed

    def _loosened(self, invariant: Info, earlier: Info) -> Info:
        """Drop what failed the induction in an earlier walk. Each level of nesting would else double the walks."""
        if isinstance(invariant, TensorSequence) and isinstance(earlier, TensorSequence) and earlier.common is not None:
            common = invariant.common or self._walker.outer_part(earlier.common)._replace(dtype=invariant.dtype)
            return invariant._replace(common=_varying_like(common, earlier.common))
        if isinstance(invariant, Tensor) and isinstance(earlier, Tensor):
            return _varying_like(invariant, earlier)
        return invariant

    def _widened(self, invariant: Info, after: Info) -> Info:
        """Return the part of `invariant` that still holds after an iteration."""
        if isinstance(invariant, TensorSequence):
            later = after.common if isinstance(after, TensorSequence) else Tensor(invariant.dtype)
            items = [invariant.common, later and self._walker.outer_part(later)]
            return invariant._replace(common=merged(items, self.scope.table.equal))
        if isinstance(after, TensorSequence):
            return Tensor(invariant.dtype)
        return merged([invariant, after], self.scope.table.equal) or invariant

    def iteration_count(self, starts: Element | None, limit: Dim | None) -> Dim | Unknown:
        """Return the number of iterations, which is known if `limit` or a test of a counter ends the loop."""
        if not isinstance(starts, int | Expr):
            return Unknown(0, limit)
        if self._continues == 1 and limit is not None:
            return starts * limit
        last = self._last_index_to_continue()
        if last is None:
            return Unknown(0, limit)
        table = self._walker.scope.table
        count = starts * maximum(last + 2, 1)
        # The formula is shorter if the same test also comes before the first iteration.
        shorter = maximum(last + 2, 0)
        skipped, entered = table.given(equals(starts, 0)), table.given(equals(starts, 1))
        if (skipped is None or skipped.equal(shorter, 0)) and (entered is None or entered.at_least(last, -1)):
            count = shorter
        if limit is not None and not table.at_least(limit, _NO_LIMIT):
            count = minimum(count, limit)
        return table.simplify(count)

    def _last_index_to_continue(self) -> Dim | None:
        """Return the `n` for which the body's condition is `index <= n`."""
        if not isinstance(self._continues, Expr) or self._index.atom is None:
            return None
        is_outer = self._walker.is_outer
        counters: dict[str, Dim] = {}
        for carried in self._carried:
            match carried:
                case Tensor(shape=tuple()), Tensor() as x, Tensor() as y, Tensor() as z:
                    for initial, before, after in [*zip(x.dims, y.dims, z.dims), *carried.numbers()]:
                        growth = self.scope.table.simplify(after - before)
                        if isinstance(before, Expr) and before.atom and not before.atom.args:
                            if not is_outer(before) and is_outer(growth):
                                counters[before.atom.name] = initial + self._index * growth
        slack, exact = at_least(substitute(self._continues, counters), 1).reduced()
        if exact or isinstance(slack, int):
            return None
        factor, rest = split(slack, self._index.atom)
        if isinstance(factor, int) and factor < 0 and is_outer(rest):
            return rest // -factor
        return None

    def final_values(self, count: Dim | Unknown) -> list[Info]:
        """Return the carried values after `count` iterations."""
        results = []
        for carried in self._carried:
            result = carried.invariant
            match carried:
                case TensorSequence() as sequence, TensorSequence() as a, TensorSequence() as b, TensorSequence() as c:
                    length = self._final(count, a.length, b.length, c.length)
                    result = sequence._replace(length=None if isinstance(length, Unknown) else length)
                case Tensor(shape=tuple()) as tensor, Tensor() as x, Tensor() as y, Tensor() as z:
                    dims = []
                    for dim, *history in zip(tensor.open_dims, x.dims, y.dims, z.dims):
                        dims.append(self._final(count, *history) if dim is VARIES else dim)
                    result = tensor.with_dims(dims)
                    numbers = tuple(self._final(count, *history) for history in carried.numbers())
                    if numbers and Unknown not in map(type, numbers):
                        result = result._replace(elements=numbers)  # type: ignore[arg-type]
            results.append(result)
        return results

    def _final(self, count: Dim | Unknown, initial: Dim | None, before: Dim | None, after: Dim | None) -> Dim | Unknown:
        """Return the last value of a size or number that each iteration takes from `before` to `after`."""
        if initial is None or before is None or after is None:
            return Unknown()
        growth = self.scope.table.simplify(after - before)
        if isinstance(count, Unknown):
            return initial if growth == 0 else Unknown()
        if self._walker.is_outer(growth):
            return initial + count * growth
        if self._walker.is_outer(after):  # Every iteration ends with the same value.
            return initial + self._walker.scope.table.simplify(minimum(count, 1)) * (after - initial)
        return Unknown()


def _varying_like(tensor: Tensor, other: Tensor) -> Tensor:
    """Return `tensor` with VARIES on each axis where `other` has it."""
    if other.shape is None:
        return Tensor(tensor.dtype)
    if tensor.shape is None or tensor.rank != other.rank:
        return tensor
    dims = list(tensor.open_dims)
    for axis, dim in enumerate(other.open_dims):
        if dim is VARIES:
            dims[axis] = VARIES
    return tensor.with_dims(dims)


def _implicit_input(value: ir.Value, dtype: DataType) -> Tensor:
    """ONNX Runtime passes the iteration number and the first condition as vectors if the body declares them so."""
    return Tensor(dtype, (1,) if value.shape else ())


def _without_elements(info: Info) -> Info:
    if isinstance(info, Tensor):
        return info.like()
    return TensorSequence(info.dtype, None, info.common)


def _stacked(walker: SubgraphWalker, item: Info, count: Dim | Unknown, axis: int = 0) -> Tensor:
    """Return the scan output that stacks `item` from each iteration, provided that there is one."""
    if isinstance(item, TensorSequence) or item.shape is None:
        return Tensor(item.dtype)
    dims = [dim if walker.is_outer(dim) else Unknown() for dim in item.dims]
    dims.insert(axis % (len(dims) + 1), count)
    return item.with_dims(dims)


def scan(op: Op, walker: SubgraphWalker, *inputs: Tensor) -> list[Tensor]:
    """Infer a Scan. Before opset 9 it takes sequence lengths first, and has a batch axis on everything."""
    if op.version >= 9:
        return _scan_without_batch(op, walker, list(inputs))
    batch = inputs[1].dims[0]
    results = _scan_without_batch(op, walker, [x.with_dims(x.dims[1:]) for x in inputs[1:]])
    for index, y in enumerate(results):
        if y.shape is not None:
            results[index] = y.with_dims([batch, *y.dims])
    return results


def _scan_without_batch(op: Op, walker: SubgraphWalker, inputs: list[Tensor]) -> list[Tensor]:
    """The states of a Scan must keep their shapes, unlike those of a Loop, so it needs no induction."""
    body: ir.Graph = op.attr("body")
    state_count = len(inputs) - op.attr("num_scan_inputs")
    states = list(map(Tensor.like, inputs[:state_count]))
    scanned = inputs[state_count:]
    lengths, slices = [], []
    for x, axis in zip(scanned, op.attr("scan_input_axes", [0] * len(scanned))):
        dims = list(x.dims)
        lengths.append(dims.pop(op.axes([axis], x)[0]))
        slices.append(x.with_dims(dims))
    count = op.equal(*lengths)

    inner = walker.scope.branch()
    entry = [walker.with_symbols(value, x, inner) for value, x in zip(body.inputs, states + slices)]
    items = walker.walk(body, inner, entry)[state_count:]
    is_entered = items and op.assume_nonempty(count)
    for item, axis in zip(items, op.attr("scan_output_axes", [0] * len(items))):
        if not is_entered and isinstance(item, Tensor) and item.shape:
            item = item.with_dims([VARIES] * item.rank)
        states.append(_stacked(walker, item, count, axis))
    return states

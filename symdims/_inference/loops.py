"""Loop and Scan."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from symdims._algebra.condition import at_least, equals
from symdims._algebra.expr import Dim, Expr, maximum, minimum, split, substitute
from symdims._inference.counters import MAX_COUNT, LoopCounter
from symdims._inference.scope import Scope
from symdims._inference.subgraph_walker import SubgraphWalker
from symdims._ops.integers import is_modest
from symdims._ops.op import Invalid, Op
from symdims._ops.sequences import merged
from symdims._ops.tensor import VARIES, DataType, Element, Info, Sequence, Tensor, Unknown

_NO_LIMIT = 2**62  # exporters give a while loop the largest integer as its limit
_MAX_DEPTH = 2  # a deeper body is spared the further walks, or nesting would cost exponential time


def loop(
    op: Op, walker: SubgraphWalker, limit: Tensor | None = None, go: Tensor | None = None, *initial: Info
) -> list[Info]:
    body: ir.Graph = op.attr("body")
    if len(body.inputs) != 2 + len(initial):
        raise Invalid("its body takes another number of inputs than it is given")
    most = op.max(limit.fill, 0) if limit is not None and isinstance(limit.fill, int | Expr) else None
    turn = _Iteration(walker, body, most, initial)
    starts = go is None or go.fill == 1
    turns = turn.count(1 if go is None else go.fill, most, is_limited=limit is not None)
    turn.scope.turns = None if isinstance(turns, Unknown) else turns
    results = list(initial) if turns == 0 else turn.finals(turns)
    if not turn.scanned:
        return results
    runs = starts and (limit is None or (most is not None and op.table.at_least(most, 1)))
    runs = runs or (not isinstance(turns, Unknown) and op.table.at_least(turns, 1))
    stacked = [_stacked(walker, y, turns) for y in turn.scanned]
    if runs:
        return [*results, *stacked]
    seen = [walker.seen_by_onnx(value) for value in body.outputs[1 + len(initial) :]]
    return results + [_perhaps_without_turn(op, *each) for each in zip(stacked, seen)]


def _perhaps_without_turn(op: Op, stacked: Tensor, seen: list[int | None] | None) -> Tensor:
    """After no turn at all, ONNX Runtime gives the sizes that it knew of an item at load, and 0 for the others."""
    if stacked.shape is None or len(seen or ()) != stacked.rank - 1:
        return Tensor(stacked.dtype)
    turns, *sizes = stacked.open_dims
    dims = [turns]
    for size, known in zip(sizes, seen or ()):
        if isinstance(size, Expr) and known is None and not isinstance(turns, Unknown):
            dims.append(size * op.min(turns, 1))
        else:  # it may know more numbers than onnx alone does
            dims.append(size if size == known else Unknown())
    return stacked.with_dims(dims)


class _Iteration:
    """What holds in any turn of a loop.

    Induction finds the carried dims that never change. Each other one gets a name for its size on entry;
    if a turn adds a fixed amount to that, it has a formula after the loop. A carried number that seems to grow
    so is then taken to be a formula of the turn's number, which a second induction confirms.
    """

    def __init__(self, walker: SubgraphWalker, body: ir.Graph, most: Dim | None, initial: tuple[Info, ...]) -> None:
        self._walker = walker
        general = [_counter(body.inputs[1], DataType.BOOL), *map(_without_elements, initial)]
        if walker.scope.depth >= _MAX_DEPTH and body in walker.invariants:
            general = [self._loosened(*each) for each in zip(general, walker.invariants[body])]
        counters: dict[int, LoopCounter] | None = None  # by position; None until the dims are settled
        while True:
            inner = walker.scope.branch()
            number = walker.name(body.inputs[0], 0, inner)
            if most is not None:
                inner.table.learn((at_least(most, number + 1),))
                inner.last_turns.update(dict.fromkeys(number.symbols, most - 1))
            go, *entry = (walker.named(value, info, inner) for value, info in zip(body.inputs[1:], general))
            assert isinstance(go, Tensor)
            for index, counted in (counters or {}).items():
                entry[index] = counted.at(number)
            counter = _counter(body.inputs[0], DataType.INT64).filled(number)
            outputs = walker.walk(body, inner, [counter, go.filled(1), *entry])
            wider = [self._widened(*each, inner) for each in zip(general, outputs[: len(general)], strict=True)]
            if wider != general:
                general, counters = wider, counters and {}
                continue
            if counters is None:
                guesses = map(LoopCounter.guess, initial, entry, outputs[1:]) if inner.depth <= _MAX_DEPTH else ()
                kept, counters = {index: each for index, each in enumerate(guesses) if each}, {}
            else:
                kept = {i: each for i, each in counters.items() if each.is_at(number + 1, outputs[1 + i], inner.table)}
            if kept == counters:
                break
            counters = kept
        walker.invariants[body] = general
        self.scope, self._table = inner, inner.table
        self._number = number
        self._carried = list(zip(general[1:], initial, entry, outputs[1:]))
        self.scanned = outputs[len(general) :]
        self._goes_on = outputs[0].fill if isinstance(outputs[0], Tensor) else None

    def count(self, starts: Element | None, most: Dim | None, *, is_limited: bool) -> Dim | Unknown:
        """The number of turns, where `most` or a comparison with a counter ends the loop."""
        if not isinstance(starts, int | Expr) or (is_limited and most is None):
            return Unknown(0, most)
        if self._goes_on == 1 and most is not None:
            return starts * most
        if (last := self._last_to_go_on()) is None:
            return Unknown(0, most)
        table = self._walker.scope.table
        turns, shorter = starts * maximum(last + 2, 1), maximum(last + 2, 0)
        skipped, entered = table.given(equals(starts, 0)), table.given(equals(starts, 1))
        if (skipped is None or skipped.equal(shorter, 0)) and (entered is None or entered.at_least(last, -1)):
            turns = shorter  # the same test comes before the first turn
        return table.simplify(turns if most is None or table.at_least(most, _NO_LIMIT) else minimum(turns, most))

    def _last_to_go_on(self) -> Dim | None:
        """The `n` for which the body's condition is `number <= n`."""
        if not isinstance(self._goes_on, Expr) or self._number.atom is None:
            return None
        counters: dict[str, Dim] = {}
        for first, entry, result in self._quantities():
            growth = self._table.simplify(result - entry)
            if isinstance(entry, Expr) and entry.atom and not entry.atom.args and not self._walker.is_outer(entry):
                if self._walker.is_outer(growth):
                    counters[entry.atom.name] = first + self._number * growth
        slack, exact = at_least(substitute(self._goes_on, counters), 1).reduced()
        if exact or isinstance(slack, int):
            return None
        factor, rest = split(slack, self._number.atom)
        return rest // -factor if isinstance(factor, int) and factor < 0 and self._walker.is_outer(rest) else None

    def _quantities(self) -> Iterator[tuple[Dim, Dim, Dim]]:
        """Each carried size or number: before the loop, on entry to a turn, and after that turn."""
        for general, first, entry, result in self._carried:
            if isinstance(first, Tensor) and isinstance(entry, Tensor) and isinstance(result, Tensor):
                if isinstance(general, Tensor) and general.shape is not None:
                    yield from zip(first.dims, entry.dims, result.dims)
                    yield from _numbers(first, entry, result)

    def _loosened(self, general: Info, earlier: Info) -> Info:
        """Start the induction without what failed it in an earlier walk. Each level would else double the walks."""
        if isinstance(general, Sequence) and isinstance(earlier, Sequence) and earlier.common is not None:
            common = general.common or self._walker.outer_part(earlier.common)._replace(dtype=general.dtype)
            return general._replace(common=_varying_like(common, earlier.common))
        if isinstance(general, Tensor) and isinstance(earlier, Tensor):
            return _varying_like(general, earlier)
        return general

    def _widened(self, general: Info, result: Info, inner: Scope) -> Info:
        if isinstance(general, Sequence):
            later = result.common if isinstance(result, Sequence) else Tensor(general.dtype)
            items = [general.common, later and self._walker.outer_part(later)]
            return general._replace(common=merged(items, inner.table.equal))
        if isinstance(result, Sequence):
            return Tensor(general.dtype)
        return merged([general, result], inner.table.equal) or general

    def finals(self, turns: Dim | Unknown) -> list[Info]:
        """The carried values after the last turn."""
        finals: list[Info] = []
        for general, first, entry, result in self._carried:
            match general, first, entry, result:
                case Sequence() as sequence, Sequence(length=a), Sequence(length=b), Sequence(length=c):
                    length = self._final(a, b, c, turns)
                    finals.append(sequence._replace(length=None if isinstance(length, Unknown) else length))
                case Tensor(shape=tuple()) as tensor, Tensor() as x, Tensor() as y, Tensor() as z:
                    columns = zip(tensor.open_dims, x.dims, y.dims, z.dims)
                    dims = [self._final(a, b, c, turns) if dim is VARIES else dim for dim, a, b, c in columns]
                    numbers = tuple(self._final(*each, turns) for each in _numbers(x, y, z))
                    is_known = numbers and not any(isinstance(number, Unknown) for number in numbers)
                    finals.append(tensor.with_dims(dims)._replace(elements=numbers if is_known else None))  # type: ignore[arg-type]
                case _:
                    finals.append(general)
        return finals

    def _final(self, first: Dim | None, entry: Dim | None, result: Dim | None, turns: Dim | Unknown) -> Dim | Unknown:
        if first is None or entry is None or result is None:
            return Unknown()
        growth = self._table.simplify(result - entry)
        if isinstance(turns, Unknown):
            return first if growth == 0 else Unknown()
        if self._walker.is_outer(growth):
            return first + turns * growth
        if self._walker.is_outer(result):
            return first + self._walker.scope.table.simplify(minimum(turns, 1)) * (result - first)
        return Unknown()


def _varying_like(tensor: Tensor, other: Tensor) -> Tensor:
    if other.shape is None:
        return Tensor(tensor.dtype)
    if tensor.shape is None or tensor.rank != other.rank:
        return tensor
    return tensor.with_dims(VARIES if old is VARIES else dim for dim, old in zip(tensor.open_dims, other.open_dims))


def _numbers(first: Tensor, entry: Tensor, result: Tensor) -> list[tuple[Dim, Dim, Dim]]:
    """The elements of a carried tensor, if they are known and too far from the limits of int64 to wrap."""
    if first.dtype is not DataType.INT64 or not (first.symbolic_ints and entry.symbolic_ints and result.symbolic_ints):
        return []
    if not all(is_modest(number, MAX_COUNT) for number in (*first.symbolic_ints, *result.symbolic_ints)):
        return []
    return list(zip(first.symbolic_ints, entry.symbolic_ints, result.symbolic_ints))


def _counter(value: ir.Value, dtype: DataType) -> Tensor:
    """ONNX Runtime passes the turn's number and the first condition as vectors if the body declares them so."""
    return Tensor(dtype, (1,) if value.shape is not None and len(value.shape) else ())


def _without_elements(info: Info) -> Info:
    return info.like() if isinstance(info, Tensor) else Sequence(info.dtype, None, info.common)


def _stacked(walker: SubgraphWalker, output: Info, turns: Dim | Unknown, axis: int = 0) -> Tensor:
    """One output of every turn, if there is a turn."""
    if isinstance(output, Sequence) or output.shape is None:
        return Tensor(output.dtype)
    dims: list[Dim | Unknown] = [dim if walker.is_outer(dim) else Unknown() for dim in output.dims]
    dims.insert(axis % (len(dims) + 1), turns)
    return output.with_dims(dims)


def scan(op: Op, walker: SubgraphWalker, *inputs: Tensor) -> list[Info]:
    if op.version >= 9:
        return [*_scan(op, walker, list(inputs))]
    # The first version has sequence lengths, and a batch axis on everything.
    batch = inputs[1].dims[0]
    results = _scan(op, walker, [x.with_dims(x.dims[1:]) for x in inputs[1:]])
    return [y if y.shape is None else y.with_dims([batch, *y.dims]) for y in results]


def _scan(op: Op, walker: SubgraphWalker, inputs: list[Tensor]) -> list[Tensor]:
    """Unlike a loop's, these states must keep their shapes."""
    body: ir.Graph = op.attr("body")
    count = len(inputs) - op.attr("num_scan_inputs")
    states, scanned = [x.like() for x in inputs[:count]], inputs[count:]
    axes = [op.axes([axis], x)[0] for x, axis in zip(scanned, op.attr("scan_input_axes", [0] * len(scanned)))]
    turns = op.equal(*(x.dims[axis] for x, axis in zip(scanned, axes)))
    slices = [x.with_dims(x.dims[:axis] + x.dims[axis + 1 :]) for x, axis in zip(scanned, axes)]
    inner = walker.scope.branch()
    entry = [walker.named(value, x, inner) for value, x in zip(body.inputs, states + slices)]
    outputs = walker.walk(body, inner, entry)[count:]
    runs = bool(outputs) and op.assume_nonempty(turns)
    items = [y if runs or not isinstance(y, Tensor) or not y.shape else y.with_dims([VARIES] * y.rank) for y in outputs]
    output_axes = op.attr("scan_output_axes", [0] * len(outputs))
    return states + [_stacked(walker, y, turns, axis) for y, axis in zip(items, output_axes)]

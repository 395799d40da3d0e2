"""If, Loop, Scan and SequenceMap. Unlike rules, these walk subgraphs, so they see the engine."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeAlias

import onnx_ir as ir

from symdims.algebra.condition import at_least, equals
from symdims.algebra.expr import Dim, Expr, Kind, all_atoms, minimum, symbols
from symdims.inference.facts import Origin
from symdims.inference.ops.sequences import merged
from symdims.inference.rules import Invalid, Op
from symdims.inference.scope import Scope
from symdims.inference.step import Frame
from symdims.inference.table import Source
from symdims.inference.tensor import UNKNOWN, DataType, Info, Sequence, Tensor, Unknown

if TYPE_CHECKING:
    from symdims.inference.engine import Engine

Inputs: TypeAlias = "list[Any]"
_TRUE = Tensor(DataType.BOOL, (), (1,))


def _if(engine: Engine, op: Op, node: ir.Node, inputs: Inputs, frame: Frame, scope: Scope) -> list[Info]:
    flag: Dim | None = inputs[0].fill
    flag = None if flag is None else scope.table.simplify(flag)
    results, scopes = [], []
    for name, taken in (("then_branch", 1), ("else_branch", 0)):
        inner = scope if flag == taken else scope.branch()
        if isinstance(flag, Expr):
            inner.table.learn((equals(flag, taken),))
        walk = engine.walk if inner is scope else engine.walk_until_stable
        results.append(walk(op.attr(name), frame, inner))
        scopes.append(inner)
    if isinstance(flag, int):
        return results[1 - flag]
    then_table, else_table = (inner.table for inner in scopes)

    def either(a: Dim, b: Dim) -> Dim | Unknown:
        for kept, other, table in ((a, b, else_table), (b, a, then_table)):
            if _is_outer(kept, scope) and table.equal(kept, other):
                return kept
        if flag is not None and all(scope.table.source(dim) is Source.INPUT for dim in (flag, a, b)):
            if not any(map(_may_divide_by_zero, (a, b))):
                return b + flag * (a - b)
        return Unknown()

    return [_join(a, b, either) for a, b in zip(*results)]


def _is_outer(dim: Dim, scope: Scope) -> bool:
    """Whether `dim` means something in `scope`, whichever subgraphs run."""
    return all(name in scope.table.domains for name in symbols(dim)) and not _may_divide_by_zero(dim)


def _may_divide_by_zero(dim: Dim) -> bool:
    return any(atom.kind is Kind.FLOOR_DIV and isinstance(atom.args[1], Expr) for atom in all_atoms(dim))


def _join(a: Info, b: Info, either: Callable[[Dim, Dim], Dim | Unknown]) -> Info:
    """What holds of a value that is one of `a` and `b`."""
    dtype = b.dtype if a.dtype is None else a.dtype
    if isinstance(a, Sequence) or isinstance(b, Sequence):
        if not (isinstance(a, Sequence) and isinstance(b, Sequence)):
            return Sequence(dtype, None, Tensor(dtype))
        length = None if a.length is None or b.length is None else either(a.length, b.length)
        common = merged([a.common, b.common], lambda x, y: x == y and either(x, y) == x)
        return Sequence(dtype, None if isinstance(length, Unknown) else length, common)
    if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
        return Tensor(dtype)
    result = Tensor(dtype).with_dims(map(either, a.shape, b.shape))
    if a.sizes is not None and b.sizes is not None and a.shape == b.shape:
        elements = [either(x, y) for x, y in zip(a.sizes, b.sizes)]
        if not any(isinstance(element, Unknown) for element in elements):
            return result._replace(elements=tuple(elements))  # type: ignore[arg-type]
    return result


class _Iteration:
    """A body that runs several times and hands `carried` values from each turn to the next.

    First find, by induction, which carried dims never change. Each other one gets a name for its size on
    entry to a turn; if the turn adds a fixed amount to that, it has a formula.
    """

    def __init__(
        self, engine: Engine, body: ir.Graph, frame: Frame, scope: Scope, carried: slice, results: slice
    ) -> None:
        self.engine, self.body, self.frame, self.scope = engine, body, frame, scope
        self.values, self.results = body.inputs[carried], results

    def run(self, initial: list[Info], bind_others: Callable[[Scope], None]) -> list[Info]:
        """Walk the body; afterwards `entry` describes the carried values at the start of any turn."""
        self.initial = initial
        general = [_without_elements(info) for info in initial]
        while True:
            self.inner = self.scope.branch()
            bind_others(self.inner)
            self.entry = [self._named(value, info) for value, info in zip(self.values, general)]
            self.frame.infos.update(zip(self.values, self.entry))
            outputs = self.engine.walk_until_stable(self.body, self.frame, self.inner)
            wider = [self._widened(*each) for each in zip(general, outputs[self.results])]
            if wider == general:
                self.general, self.exit = general, outputs[self.results]
                return outputs
            general = wider

    def _named(self, value: ir.Value, info: Info) -> Info:
        def name(index: int) -> Dim:
            key = (id(self.frame), value, index)
            return self.engine.fresh.size(key, Origin(value, index, False), self.inner.table)

        if isinstance(info, Sequence):
            return info._replace(length=name(-1))
        if info.shape is None:
            return info
        tensor = info.with_dims(name(axis) if dim is _CHANGES else dim for axis, dim in enumerate(_raw(info)))
        return self.engine.fresh.with_elements(tensor, (id(self.frame), value), value, self.inner.table)

    def _widened(self, general: Info, result: Info) -> Info:
        if isinstance(general, Sequence):
            later = result.common if isinstance(result, Sequence) else Tensor(general.dtype)
            if later is not None and later.shape is not None:
                later = merged([later, later], lambda dim, _: _is_outer(dim, self.scope))
            return general._replace(common=merged([general.common, later], self.inner.table.equal))
        if general.shape is None or isinstance(result, Sequence) or result.shape is None or general.rank != result.rank:
            return Tensor(general.dtype)
        return general.with_dims(
            old if not isinstance(old, Unknown) and self.inner.table.equal(old, new) else _CHANGES
            for old, new in zip(_raw(general), result.shape)
        )

    def finals(self, turns: Dim | Unknown) -> list[Info]:
        """The carried values after the last turn."""

        def final(first: Dim | None, entry: Dim | None, result: Dim | None) -> Dim | Unknown:
            if first is None or entry is None or result is None or isinstance(turns, Unknown):
                return Unknown()
            if _is_outer(growth := self.inner.table.simplify(result - entry), self.scope):
                return first + turns * growth
            if _is_outer(result, self.scope):
                return first + self.scope.table.simplify(minimum(turns, 1)) * (result - first)
            return Unknown()

        finals: list[Info] = []
        for first, general, entry, result in zip(self.initial, self.general, self.entry, self.exit):
            if isinstance(first, Sequence) and isinstance(general, Sequence) and isinstance(entry, Sequence):
                length = final(first.length, entry.length, result.length if isinstance(result, Sequence) else None)
                finals.append(general._replace(length=None if isinstance(length, Unknown) else length))
            elif isinstance(general, Tensor) and general.shape is not None:
                assert isinstance(first, Tensor) and isinstance(entry, Tensor) and isinstance(result, Tensor)
                columns = zip(_raw(general), first.dims, entry.dims, result.dims)
                finals.append(general.with_dims(final(*dims) if dim is _CHANGES else dim for dim, *dims in columns))
            else:
                finals.append(general)
        return finals

    def stacked(self, output: Info, turns: Dim | Unknown, runs: bool, axis: int = 0) -> Tensor:
        """One output of every turn. With no turn at all, ONNX Runtime guesses its other dims."""
        if isinstance(output, Sequence) or output.shape is None:
            return Tensor(output.dtype)
        dims: list[Dim | Unknown] = [dim if _is_outer(dim, self.scope) and runs else Unknown() for dim in output.shape]
        dims.insert(axis % (len(dims) + 1), turns)
        return output.with_dims(dims)


_CHANGES = Unknown()


def _raw(tensor: Tensor) -> Iterable[Dim | Unknown]:
    return tensor.dims


def _without_elements(info: Info) -> Info:
    return info.like() if isinstance(info, Tensor) else Sequence(info.dtype, None, info.common)


def _loop(engine: Engine, op: Op, node: ir.Node, inputs: Inputs, frame: Frame, scope: Scope) -> list[Info]:
    limit, go = [*inputs, None, None][:2]
    initial = inputs[2:]
    body: ir.Graph = op.attr("body")
    most: Dim | None = None if limit is None or limit.fill is None else op.max(limit.fill, 0)
    if len(body.inputs) != 2 + len(initial):
        raise Invalid("its body takes another number of inputs than it is given")

    def bind(inner: Scope) -> None:
        turn = engine.fresh.size((id(frame), body.inputs[0], 0), Origin(body.inputs[0], 0, False), inner.table)
        if most is not None:
            inner.table.learn((at_least(most, turn + 1),))
        elements: tuple[Dim, Dim] = (turn, 1)
        for value, element, dtype in zip(body.inputs, elements, (DataType.INT64, DataType.BOOL)):
            shape = (1,) if value.shape is not None and len(value.shape) == 1 else ()
            frame.infos[value] = Tensor(dtype, shape, (element,))

    iteration = _Iteration(engine, body, frame, scope, slice(2, None), slice(1, 1 + len(initial)))
    outputs = iteration.run(initial, bind)
    runs_to_the_end = (go or _TRUE).fill == 1 and isinstance(outputs[0], Tensor) and outputs[0].fill == 1
    turns = most if most is not None and runs_to_the_end else Unknown(0, most)
    starts = (go or _TRUE).fill == 1 and (
        limit is None or (most is not None and len(outputs) > 1 + len(initial) and op.nonempty(most))
    )
    return iteration.finals(turns) + [
        iteration.stacked(output, turns, starts) for output in outputs[1 + len(initial) :]
    ]


def _scan(engine: Engine, op: Op, node: ir.Node, inputs: Inputs, frame: Frame, scope: Scope) -> list[Info]:
    body: ir.Graph = op.attr("body")
    batched = op.version < 9  # the first version has a batch axis on everything, and sequence lengths
    inputs = inputs[batched:]
    batch = inputs[0].dims[:batched]
    inputs = [tensor.with_dims(tensor.dims[batched:]) for tensor in inputs]
    count = len(inputs) - op.attr("num_scan_inputs")
    scanned: list[Tensor] = inputs[count:]
    axes = [op.axes([axis], x)[0] for x, axis in zip(scanned, op.attr("scan_input_axes", [0] * len(scanned)))]
    turns = op.equal(*(x.dims[axis] for x, axis in zip(scanned, axes)))

    def bind(_: Scope) -> None:
        for value, x, axis in zip(body.inputs[count:], scanned, axes):
            frame.infos[value] = x.with_dims(x.dims[:axis] + x.dims[axis + 1 :])

    iteration = _Iteration(engine, body, frame, scope, slice(count), slice(count))
    outputs = iteration.run(inputs[:count], bind)[count:]
    output_axes = op.attr("scan_output_axes", [0] * len(outputs))
    starts = bool(outputs) and op.nonempty(turns)
    results = iteration.finals(turns) + [
        iteration.stacked(y, turns, starts, axis) for y, axis in zip(outputs, output_axes)
    ]
    return [y.with_dims(batch + y.dims) if isinstance(y, Tensor) and y.shape is not None else y for y in results]


def _sequence_map(engine: Engine, op: Op, node: ir.Node, inputs: Inputs, frame: Frame, scope: Scope) -> list[Info]:
    body: ir.Graph = op.attr("body")
    inner = scope.branch()
    for value, info in zip(body.inputs, inputs):
        item: Tensor = (info.common or Tensor(info.dtype)) if isinstance(info, Sequence) else info
        if item.shape is not None:
            item = item.with_dims(
                engine.fresh.size((id(frame), value, axis), Origin(value, axis, False), inner.table)
                if isinstance(dim, Unknown)
                else dim
                for axis, dim in enumerate(_raw(item))
            )
        frame.infos[value] = item
    outputs = [y if isinstance(y, Tensor) else UNKNOWN for y in engine.walk_until_stable(body, frame, inner)]
    return [Sequence(y.dtype, inputs[0].length, merged([y, y], lambda dim, _: _is_outer(dim, scope))) for y in outputs]


CONTROL_FLOW: dict[tuple[str, str], Callable[[Engine, Op, ir.Node, Inputs, Frame, Scope], list[Info]]] = {
    ("", "If"): _if,
    ("", "Loop"): _loop,
    ("", "Scan"): _scan,
    ("", "SequenceMap"): _sequence_map,
}

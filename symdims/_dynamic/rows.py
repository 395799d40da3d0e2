"""Where the batch lies in each value, and how to give a value the batch in another place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from symdims._algebra.condition import at_least
from symdims._algebra.expr import Dim, exact_quotient, product
from symdims._dynamic.sketch import Builder, Refused, Sketch, title
from symdims._dynamic.steps import Steps
from symdims._inference.axes import Factor
from symdims._moves.restating import with_dims
from symdims._rewriting.plan import Declined, Operand, new
from symdims._rewriting.site import Site

MIXES = "it works across the axis that holds the batch, so rows may mix"


class Place(NamedTuple):
    """An axis that is `outer` times the batch times `inner`."""

    axis: int
    outer: Dim = 1
    inner: Dim = 1


class Rows(NamedTuple):
    """A value of the original for every row. In memory, `x` is [outer, batch, inner], whatever its dims are."""

    x: Operand
    outer: Dim
    inner: Dim
    axis: int | None  # the original's axis that most likely has the batch
    is_sure: bool = False  # the graph shows that it does
    numbered_by: str | None = None  # a constant that tells the rows apart, which only an index may do


class Batch:
    """The values that have the batch. A batch of 1 may lie anywhere, and so may be moved to where a node takes it."""

    def __init__(self, site: Site, old: int, size: Dim) -> None:
        self.site, self.old, self.size = site, old, size
        self.sketch = Sketch(site, ())
        self.sketch.table = site.table.given(at_least(size, 1)) or site.table
        self.rows: dict[ir.Value, Rows] = {}
        self.builder = Builder(site.editor.model, site.opset)
        self.sizes: dict[ir.Value, ir.Value] = {}  # what stands for the result of each Shape
        self.steps = Steps(site, lambda value: bool(self.rows[value].numbered_by) if value in self.rows else None)

    def dims(self, value: ir.Value) -> tuple[Dim, ...]:
        if self.site[value].shape is None:
            raise Declined(f"the rank of {value.name!r} is unknown")
        return self.site.dims(value)

    def note(self, value: ir.Value, rows: Rows) -> None:
        self.rows[value] = rows
        self.sketch.measure(self.builder.value(rows.x), self.sketch.dims(rows.x))

    def take(self, value: ir.Value, place: Place, *, is_sure: bool = False) -> None:
        """`value` itself gets the batch, from the caller or from a body."""
        rows = self.rows_at(new("Identity", value), self.dims(value), place)
        self.note(value, rows._replace(is_sure=is_sure))

    def give(self, graph: ir.Graph, places: Sequence[Place | None]) -> None:
        """Give each output of `graph` the batch at its place, if it has one."""
        made: dict[tuple[ir.Value, Place], ir.Value] = {}
        for index, (value, place) in enumerate(zip(list(graph.outputs), places)):
            if place is None:
                continue
            if constant := self.numbering(value, place):
                raise differs_by_row(constant)
            if (value, place) not in made or graph is not self.site.editor.model.graph:
                result = self.builder.value(new("Identity", self.arranged(value, self.dims(value), place)))
                if value.graph is graph and value.producer() is not None:
                    result.name, value.name = value.name, self.builder.names.fresh("replaced")
                result.type, result.doc_string = value.type, value.doc_string
                result.shape = ir.Shape([None] * len(self.dims(value)))
                result.metadata_props.update(value.metadata_props)
                made[value, place] = result
            self.builder.insert_before(graph)
            graph.outputs[index] = made[value, place]

    def grown(self, dims: Sequence[Dim], place: Place) -> tuple[Dim, ...]:
        return (*dims[: place.axis], place.outer * self.size * place.inner, *dims[place.axis + 1 :])

    def rows_at(self, x: Operand, dims: Sequence[Dim], place: Place) -> Rows:
        """Of an `x` that has the original's `dims`, with the batch at `place`."""
        x = with_dims(x, self.grown(dims, place))
        return Rows(x, product(dims[: place.axis]) * place.outer, factor_at(dims, place, 1).stride, place.axis)

    def places(self, value: ir.Value) -> list[Place]:
        """Those that only take a Reshape, the likeliest first."""
        dims, rows, found = self.dims(value), self.rows[value], []
        for axis, dim in enumerate(dims):
            outer = exact_quotient(rows.outer, product(dims[:axis]))
            inner = exact_quotient(rows.inner, product(dims[axis + 1 :]))
            if outer is not None and (rest := exact_quotient(dim, outer * self.old)) is not None:
                found.append(Place(axis, outer, rest))
            elif inner is not None and (rest := exact_quotient(dim, inner * self.old)) is not None:
                found.append(Place(axis, rest, inner))
        return sorted(found, key=lambda at: (at.axis != rows.axis, dims[at.axis] != self.old, at.outer != 1))

    def is_at(self, value: ir.Value, dims: Sequence[Dim], place: Place) -> bool:
        rows, equal = self.rows[value], self.site.table.equal
        outer = product(dims[: place.axis]) * place.outer
        return equal(rows.outer, outer) or equal(rows.inner, factor_at(dims, place, 1).stride)

    def arranged(self, value: ir.Value, dims: Sequence[Dim], place: Place) -> Operand:
        """`value`, read under `dims`, with the batch at `place`. An axis of size 1 is repeated to fill the place."""
        sketch, (axis, outer, inner) = self.sketch, place
        front, back = [*dims[:axis], *[outer] * (outer != 1)], [*[inner] * (inner != 1), *dims[axis + 1 :]]
        if value not in self.rows:
            x = self._repeated(value, dims, place, front, back)
        elif dims[axis] == 1 and outer * inner != 1:
            single = self.arranged(value, dims, Place(axis))
            ones = [*dims[:axis], *[1] * (outer != 1), self.size, *[1] * (inner != 1), *dims[axis + 1 :]]
            x = sketch.expand(sketch.reshape(single, ones), [*front, self.size, *back])
        elif self.is_at(value, dims, place):
            x = self.rows[value].x
        elif self.old == 1:
            x = self._moved(self.rows[value], product(front), product(back))
        else:
            raise Declined(MIXES)
        return sketch.reshape(x, self.grown(dims, place))

    def in_front(self, value: ir.Value, rank: int = 0) -> Operand:
        """With a batch of 1 as a further first axis, before at least `rank` others."""
        dims = self.dims(value)
        return self.arranged(value, (*[1] * (1 + max(rank - len(dims), 0)), *dims), Place(0))

    def _moved(self, rows: Rows, outer: Dim, inner: Dim) -> Operand:
        if (passed := exact_quotient(outer, rows.outer)) is not None:
            view = [rows.outer, self.size, passed, inner]
        elif (passed := exact_quotient(rows.outer, outer)) is not None:
            view = [outer, passed, self.size, rows.inner]
        else:
            return self._moved(Rows(self._moved(rows, 1, outer * inner), 1, outer * inner, None), outer, inner)
        return self.sketch.transposed(self.sketch.reshape(rows.x, view), [0, 2, 1, 3])

    def _repeated(
        self, value: ir.Value, dims: Sequence[Dim], place: Place, front: list[Dim], back: list[Dim]
    ) -> Operand:
        sketch, whole = self.sketch, [*front, self.size, *back]
        steps = (0,) if self.old == 1 else self.steps.of(value, factor_at(dims, place, self.old))
        if steps is None:
            raise differs_by_row(title(self.steps.culprit or value))
        first = sketch.sliced(sketch.reshape(value, [*front, self.old, *back]), len(front), 0, 1)
        if not any(step != 0 for step in steps):
            return sketch.expand(first, whole)
        offsets = new("Mul", sketch.positions(whole, len(front)), sketch.vector(steps))
        dtype = self.site[value].dtype
        return new("Add", first, offsets if dtype is ir.DataType.INT64 else new("Cast", offsets, to=dtype), dims=whole)

    def numbering(self, value: ir.Value, place: Place) -> str | None:
        """The constant that makes `value` differ from row to row, if one does."""
        if value in self.rows or self.old == 1:
            return self.rows[value].numbered_by if value in self.rows else None
        steps = self.steps.of(value, factor_at(self.dims(value), place, self.old))
        return title(value) if steps is None or np.any([step != 0 for step in steps]) else None


def factor_at(dims: Sequence[Dim], place: Place, size: int) -> Factor:
    return Factor(size, place.inner * product(dims[place.axis + 1 :]))


def differs_by_row(what: str) -> Refused:
    advice = "free its batch too" if what.startswith("the input") else "the graph does not show further rows"
    return Refused(f"{what} differs from row to row: {advice}")

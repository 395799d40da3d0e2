"""One spelling for each dim, and the merge of inferred dims with declared ones."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import onnx_ir as ir

from symdims.algebra.expr import Atom, Dim, Expr, size, substitute, symbol
from symdims.algebra.printer import PLAIN_NAME, show
from symdims.inference.declared import declared_dims, is_own_name, read_formula
from symdims.inference.names import subgraphs
from symdims.inference.shapes import Shapes
from symdims.inference.table import Source, Table
from symdims.inference.tensor import Tensor

Spelled = tuple[int | str, ...]


@dataclass(frozen=True)
class Correction:
    """A declared shape that does not follow from the model."""

    value: ir.Value
    declared: tuple[int | str | None, ...]
    derived: Spelled


class Spelling:
    """First wins: a number, else an input dim's name, else the shortest formula among those proved equal.

    A size without a formula takes the first name of its own that the model declares for it, or a fresh one.
    """

    def __init__(self, shapes: Shapes, *, plain: bool = False) -> None:
        self.shapes: dict[ir.Value, Spelled] = {}  # for every tensor of known rank, initializers aside
        self.aliases: dict[str, str | int] = {}  # the names that lost, each with its representative
        self.corrections: list[Correction] = []
        self.fresh: dict[str, Dim] = {}  # the names that are no formula of input dims
        self.formulas: dict[str, str] = {}  # with `plain`: the formula that each identifier replaces
        self.meanings: dict[str, Dim] = dict(shapes.input_dims)  # of every name in use, aliases included

        self._inferred, self._plain = shapes, plain
        self._names: dict[str, Dim] = {}  # provisional name -> final one
        self._texts: dict[Dim, str] = {}
        self._classes: dict[tuple[Table, Hashable], list[list[Dim]]] = {}
        self._members: dict[tuple[Table, Dim], list[Dim]] = {}
        self._spelled: dict[tuple[Table, tuple[Dim, ...]], Spelled] = {}
        self._plain_names: dict[str, str] = {}

        graph, table = shapes.model.graph, shapes.table()
        computed = list(self._computed(graph))
        for text, meaning in shapes.input_dims.items():
            self._texts.setdefault(self._class_of(meaning, table)[0], text)
        for scope_table, dims in dict.fromkeys((scope_table, dims) for _, scope_table, dims in computed):
            for dim in dims:
                self._class_of(dim, scope_table)
        for value in graph.inputs:
            self._spell_input(value)
        self._adopt_output_names(graph, table)
        for value, scope_table, dims in computed:
            self._spell_value(value, scope_table, dims)
        for text, meaning in shapes.input_dims.items():
            if (winner := self.text(meaning)) != text and text not in shapes.premises.dims:
                self.aliases[text] = winner

    def text(self, dim: Dim, table: Table | None = None, declared: int | str | None = None) -> int | str:
        """How `dim` is written. A size that has no name yet adopts the `declared` one, if that is free."""
        table = table or self._inferred.table()
        members = self._class_of(dim, table)
        first = members[0]
        if isinstance(first, int):
            return first
        if first not in self._texts:
            best = min(members, key=size)
            assert isinstance(best, Expr)
            if any(self._is_provisional(name) and name.name not in self._names for name in best.symbols):
                self._texts[first] = self._name(best, declared)
            else:
                self._texts[first] = self._plain_or(show(substitute(best, self._names)))
                self.meanings.setdefault(self._texts[first], best)
        return self._texts[first]

    def _computed(self, graph: ir.Graph) -> Iterator[tuple[ir.Value, Table, tuple[Dim, ...]]]:
        shapes = self._inferred
        table = shapes.table(graph)
        for node in graph:
            for subgraph in subgraphs(node):
                if shapes.has_walked(subgraph):
                    inner = shapes.table(subgraph)
                    yield from ((v, inner, dims) for v in subgraph.inputs if (dims := shapes[v].shape) is not None)
                    yield from self._computed(subgraph)
            for value in node.outputs:
                if (dims := shapes[value].shape) is not None:
                    yield value, table, dims

    def _class_of(self, dim: Dim, table: Table) -> list[Dim]:
        """The dims seen so far that are proved equal to `dim`."""
        if isinstance(dim, int):
            return [dim]
        if (table, dim) not in self._members:
            simple = table.simplify(dim)
            classes = self._classes.setdefault((table, _fingerprint(simple, table)), [])
            members = next((members for members in classes if table.equal(members[0], simple)), None)
            if members is None:
                classes.append(members := [])
            members.append(simple)
            self._members[table, dim] = members
        return self._members[table, dim]

    def _is_provisional(self, name: Atom) -> bool:
        return self._inferred.table().ranks[name][0] is not Source.INPUT

    def _is_free(self, declared: int | str | None) -> bool:
        return (
            isinstance(declared, str)
            and declared not in self.meanings
            and is_own_name(declared, self._inferred.input_dims)
        )

    def _name(self, dim: Expr, declared: int | str | None) -> str:
        if isinstance(declared, str) and self._is_free(declared):
            name = declared
        else:
            unnamed = min((name for name in dim.symbols if self._is_provisional(name)), key=lambda name: name.key)
            producer = self._inferred.origins[unnamed].value.producer()
            name = self._inferred.pool.fresh(producer.op_type.lower() if producer else "turn")
        if dim.atom is not None and not dim.atom.args:
            self._names[dim.atom.name] = symbol(name)
        self.fresh[name] = self.meanings[name] = dim
        return name

    def _plain_or(self, formula: str) -> str:
        if not self._plain or PLAIN_NAME.fullmatch(formula) or formula in self.meanings:
            return formula
        if formula not in self._plain_names:
            earlier = (name for name, text in self._inferred.stored.formulas.items() if text == formula)
            name = next(filter(self._is_free, earlier), None) or self._inferred.pool.fresh("dim")
            self._plain_names[formula], self.formulas[name] = name, formula
        return self._plain_names[formula]

    def _spell_input(self, value: ir.Value) -> None:
        """An input keeps its names, even one that lost: callers and free dimension overrides use them."""
        info, declared = self._inferred.info(value), declared_dims(value)
        if isinstance(info, Tensor) and info.shape is not None and declared is not None:
            pins = self._inferred.premises.dims
            spelled = [show(dim) if stated is None else stated for stated, dim in zip(declared, info.shape)]
            pinned = [
                pins.get(text, substitute(dim, pins)) if isinstance(text, str) else text
                for text, dim in zip(spelled, info.shape)
            ]
            self.shapes[value] = tuple(
                new if isinstance(new, int) else text if new == dim else show(new)
                for text, dim, new in zip(spelled, info.shape, pinned)
            )

    def _adopt_output_names(self, graph: ir.Graph, table: Table) -> None:
        """The names on the outputs were collected before those inside, so they come first."""
        for value in graph.outputs:
            dims, declared = self._inferred[value].shape, declared_dims(value)
            if dims is not None and declared is not None and len(dims) == len(declared):
                for dim, stated in zip(map(table.simplify, dims), declared):
                    if isinstance(dim, Expr) and dim.atom and not dim.atom.args and self._is_free(stated):
                        self.text(dim, table, stated)

    def _spell_value(self, value: ir.Value, table: Table, dims: tuple[Dim, ...]) -> None:
        declared = declared_dims(value)
        comparable = declared is not None and len(declared) == len(dims)
        spelled = self._spelled.get((table, dims))
        if spelled is None:
            hints = declared if declared is not None and comparable else [None] * len(dims)
            spelled = self._spelled[table, dims] = tuple(
                [self.text(dim, table, hint) for dim, hint in zip(dims, hints)]
            )
        self.shapes[value] = spelled
        if declared is None or tuple(declared) == spelled:
            return
        verdicts = [self._agrees(*each, table) for each in zip(declared, dims, spelled)] if comparable else [False]
        if not all(verdicts):
            self.corrections.append(Correction(value, tuple(declared), spelled))
        if comparable and value.is_graph_output() and value.graph is self._inferred.model.graph:
            self.shapes[value] = tuple(
                stated if agrees and self._stays_on_output(stated, own) and stated is not None else own
                for stated, own, agrees in zip(declared, spelled, verdicts)
            )

    def _agrees(self, stated: int | str | None, dim: Dim, own: int | str, table: Table) -> bool:
        """Whether a declared dim is consistent with the inferred one. A new name becomes its alias."""
        if stated is None or stated == own:
            return True
        if isinstance(stated, int):
            return False
        if self._is_free(stated):
            self.meanings[stated], self.aliases[stated] = dim, own
            return True
        meaning = read_formula(stated, self.meanings)
        return meaning is None or table.equal(meaning, dim)

    def _stays_on_output(self, stated: int | str | None, own: int | str) -> bool:
        """The author's name for an output dim says more than a compound formula or a fresh name does."""
        inputs = self._inferred.input_dims
        return isinstance(stated, str) and isinstance(own, str) and own not in inputs and is_own_name(stated, inputs)


def _fingerprint(dim: Dim, table: Table) -> Hashable:
    """Cheap, and the same for dims that the table can prove equal in practice."""
    if isinstance(dim, int):
        return dim
    sample = {}
    for name in dim.symbols:
        domain = table.domain(name)
        size = int(min(max(domain.low, domain.start, 5040), domain.high))
        sample[name.name] = size + (domain.residues[0] - size) % domain.period if domain.residues else size
    try:
        return dim.symbols, substitute(dim, sample)
    except ZeroDivisionError:
        return dim

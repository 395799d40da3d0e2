"""Merge the inferred shapes with those that the model declares."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from symdims._algebra.expr import Dim, Expr, substitute
from symdims._algebra.printer import show
from symdims._inference.declared import declared_dims, is_own_name, read_formula
from symdims._inference.dim_names import Spelling
from symdims._inference.result import Inference
from symdims._inference.table import EquivalenceTable
from symdims._ops.tensor import Tensor
from symdims._ort.hazards import Hazards

Spelled = tuple[int | str, ...]


@dataclass(frozen=True)
class Mismatch:
    """A declared shape that does not follow from the model."""

    value: ir.Value
    declared: tuple[int | str | None, ...]
    derived: Spelled


@dataclass(frozen=True)
class Withheld:
    """The shapes that would set off a faulty fusion of ONNX Runtime."""

    # The dims of these are written in so many parentheses, and the runtime finds them equal to no others.
    renamed: Mapping[ir.Value, int] = field(default_factory=dict)
    ranks: Sequence[ir.Value] = ()  # no shape is declared for these
    sizes: Sequence[ir.Value] = ()  # their numbers are written as text


class Annotations:
    """The shape to write for each value, with the declared names that lost and the declarations that were false."""

    def __init__(self, inferred: Inference, *, plain: bool = False, withheld: Withheld | None = None) -> None:
        withheld = withheld or Withheld()
        self.inferred, self.withheld, self._plain = inferred, withheld.renamed, plain
        self.shapes: dict[ir.Value, Spelled] = {}  # for every tensor of known rank, constants' initializers aside
        self.aliases: dict[str, int | str] = {}  # each name that lost, with its representative
        self.mismatches: list[Mismatch] = []
        self._spelled: dict[tuple[EquivalenceTable, tuple[Dim, ...]], Spelled] = {}
        self._formulas: dict[str, Dim | None] = {}  # one that is not understood may be once more names are known
        self.hazards = Hazards(inferred, withheld.ranks, withheld.sizes)

        graph = inferred.model.graph
        computed = list(self._computed(graph))
        distinct = dict.fromkeys((table, dims) for _, table, dims in computed)
        self.spelling = Spelling(inferred, ((table, dim) for table, dims in distinct for dim in dims), plain=plain)
        for text, meaning in inferred.input_dims.items():
            if (winner := self.spelling.text(meaning)) != self.spelling.of_input(text):
                if text not in inferred.user_assumptions.dims:
                    self.aliases[text] = winner
        for value in graph.inputs:
            self._merge_input(value)
        for value in graph.outputs:  # their names were collected before those inside, so they come first
            self._offer_names(value)
        if inferred.origins:
            for value, table, dims in computed:  # named first, they can appear in the formulas of earlier values
                if not self.hazards.keeps_declaration(value):
                    self._name_unknowns(value, table, dims)
        for value, table, dims in computed:
            self._merge(value, table, dims)

    def formulas(self, value: ir.Value) -> Spelled | None:
        """The shape of `value`, with formulas even where an output keeps its author's names."""
        dims = self.inferred[value].shape
        if value.is_graph_input() and value in self.shapes:
            return self.shapes[value]
        return None if dims is None else tuple(self.spelling.text(d, self.inferred.table(value.graph)) for d in dims)

    def _computed(self, graph: ir.Graph) -> Iterator[tuple[ir.Value, EquivalenceTable, tuple[Dim, ...]]]:
        inferred = self.inferred
        table = inferred.table(graph)
        for node in graph:
            for subgraph in inferred.walked_subgraphs(node):
                inner = inferred.table(subgraph)
                yield from ((v, inner, dims) for v in subgraph.inputs if (dims := inferred[v].shape) is not None)
                yield from self._computed(subgraph)
            for value in node.outputs:
                if (dims := inferred[value].shape) is not None:
                    yield value, table, dims

    def _merge_input(self, value: ir.Value) -> None:
        info, declared = self.inferred.info(value), declared_dims(value)
        if isinstance(info, Tensor) and info.shape is not None and declared is not None:
            self.shapes[value] = tuple(map(self._input_dim, declared, info.shape))
            if value in self.hazards.hidden:  # for a pin
                self.shapes[value] = self._as_text(value, self.shapes[value])
            if any(isinstance(dim, str) and dim not in self.inferred.input_dims for dim in declared):
                self.mismatches.append(Mismatch(value, tuple(declared), self.shapes[value]))

    def _input_dim(self, declared: int | str | None, dim: Dim) -> int | str:
        pins = self.inferred.user_assumptions.dims
        if isinstance(dim, int):
            return dim
        text = declared if isinstance(declared, str) and declared in self.inferred.input_dims else show(dim)
        pinned = pins.get(text, substitute(dim, pins))
        return pinned if isinstance(pinned, int) else self.spelling.of_input(text) if pinned == dim else show(pinned)

    def _offer_names(self, output: ir.Value) -> None:
        dims, declared = self.inferred[output].shape, declared_dims(output)
        if dims is not None and declared is not None and len(dims) == len(declared):
            for dim, stated in zip(map(self.inferred.table().simplify, dims), declared):
                is_name = isinstance(dim, Expr) and dim.atom is not None and not dim.atom.args
                if is_name and isinstance(stated, str) and self.spelling.is_free(stated):
                    self.spelling.text(dim, declared=stated)

    def _name_unknowns(self, value: ir.Value, table: EquivalenceTable, dims: tuple[Dim, ...]) -> None:
        for axis, dim in enumerate(dims):
            if isinstance(dim, Expr) and dim.atom in self.inferred.origins:
                declared = declared_dims(value) or ()
                self.spelling.text(dim, table, declared[axis] if len(declared) == len(dims) else None)

    def _merge(self, value: ir.Value, table: EquivalenceTable, dims: tuple[Dim, ...]) -> None:
        declared = declared_dims(value)
        same_rank = declared if declared is not None and len(declared) == len(dims) else None
        spelled = self._spelled.get((table, dims))
        if spelled is None:
            offered = same_rank or [None] * len(dims)
            spelled = self._spelled[table, dims] = tuple(self.spelling.text(d, table, o) for d, o in zip(dims, offered))
        if value in self.withheld:  # a shape that is left out altogether, it would derive again
            spelled = tuple(self._in_parentheses(dim, self.withheld[value]) for dim in spelled)
        if value in self.hazards.hidden:
            spelled = self._as_text(value, spelled)
        self.shapes[value] = spelled
        if declared is None or tuple(declared) == spelled:
            return
        agreements = [self._agrees(*each, table) for each in zip(same_rank or (), dims, spelled)]
        if same_rank is None or not all(agreements):
            self.mismatches.append(Mismatch(value, tuple(declared), spelled))
        if same_rank is not None and value.is_graph_output() and value.graph is self.inferred.model.graph:
            self.shapes[value] = tuple(
                self._on_output(value, stated, own) if agrees else own
                for stated, own, agrees in zip(same_rank, spelled, agreements)
            )

    def _in_parentheses(self, dim: int | str, count: int) -> int | str:
        return dim if isinstance(dim, int) else self.spelling.identifier("(" * count + dim + ")" * count)

    def _as_text(self, value: ir.Value, spelled: Spelled) -> Spelled:
        pairs = zip(spelled, self.hazards.spared_numbers(value))
        return tuple(d if known or isinstance(d, str) else self.spelling.identifier(str(d)) for d, known in pairs)

    def _agrees(self, stated: int | str | None, dim: Dim, own: int | str, table: EquivalenceTable) -> bool:
        """Whether a declared dim is consistent with the inferred one. A new name becomes its alias."""
        if stated is None or str(stated) == str(own):
            return True
        if isinstance(stated, int):
            return table.simplify(dim) == stated
        if self.spelling.is_free(stated):
            self.spelling.meanings[stated], self.aliases[stated] = dim, own
            return True
        if (meaning := self._formulas.get(stated)) is None:
            meaning = self._formulas[stated] = read_formula(stated, self.spelling.meanings)
        return meaning is None or table.equal(meaning, dim)

    def _on_output(self, value: ir.Value, stated: int | str | None, own: int | str) -> int | str:
        """Choose between the author's spelling of an output dim, which is not false, and ours.

        The author's name says more than a compound formula or a fresh name does. The author's formula stays because
        other tools evaluate it, and Optimum reads `height * 2` but not `2*height`.
        """
        inputs = self.inferred.input_dims
        if not isinstance(stated, str) or isinstance(own, int) or stated in self.inferred.metadata.formulas:
            return own
        if is_own_name(stated, inputs):
            return own if own in inputs else stated
        if self._plain or value in self.withheld or stated in inputs:
            return own
        remaining = {name: dim for name, dim in inputs.items() if name not in self.inferred.user_assumptions.dims}
        return stated if isinstance(read_formula(stated, remaining), Expr) else own

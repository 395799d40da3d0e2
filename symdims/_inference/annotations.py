"""Merge the inferred shapes with those that the model declares, and so decide what to write."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import onnx_ir as ir

from symdims._algebra.expr import Dim, Expr, substitute
from symdims._algebra.printer import show
from symdims._inference.declared import DeclaredDim, declared_dims, is_own_name, read_formula
from symdims._inference.dim_names import DimNamer
from symdims._inference.result import Inference
from symdims._inference.table import EquivalenceTable

WrittenShape = tuple[int | str, ...]


class ShapeMismatch(NamedTuple):
    """A declared shape does not follow from the model."""

    value: ir.Value
    declared: tuple[DeclaredDim, ...]
    derived: WrittenShape


class WithheldShapes(NamedTuple):
    """These shapes are true but must not be declared, because ONNX Runtime would mishandle them. `_ort` finds it."""

    # These keep whatever shape they declare.
    untouched: set[ir.Value]
    # These declare as numbers only the sizes that the runtime knows already. The others are written as text.
    known_sizes: dict[ir.Value, list[int | None]]
    # The dims of these get so many parentheses, so that the runtime finds them equal to no others.
    renamed: Mapping[ir.Value, int]


class _ShapedValue(NamedTuple):
    """This value has a known rank and is no input of the model. It comes with the table of its graph."""

    value: ir.Value
    table: EquivalenceTable
    dims: tuple[Dim, ...]


class Annotations:
    """Annotations hold the shape to write for each value.

    Building it changes nothing; `annotate` writes it into the model.

    If the model declares `[n, "unk__3"]` for a value that we infer as `[n, 2*m]`, then its shape here is
    `("n", "2*m")`, and `unk__3` is an alias of `2*m`. Had it declared `[n, 7]`, that would be a mismatch.
    """

    def __init__(self, inferred: Inference, withheld: WithheldShapes, *, plain: bool = False) -> None:
        self.inferred, self.withheld, self._plain = inferred, withheld, plain
        self.shapes: dict[ir.Value, WrittenShape] = {}  # for each tensor of known rank that is no stored constant
        self.aliases: dict[str, int | str] = {}  # each name that is replaced, with what replaces it
        self.mismatches: list[ShapeMismatch] = []
        self._written: dict[tuple[EquivalenceTable, tuple[Dim, ...]], WrittenShape] = {}
        self._formulas: dict[str, Dim | None] = {}

        graph = inferred.model.graph
        computed = list(self._computed(graph))
        self.namer = DimNamer(inferred, dict.fromkeys((table, dims) for _, table, dims in computed), plain=plain)
        for name, meaning in inferred.input_dims.items():
            preferred = self.namer.text(meaning)
            if preferred != self.namer.input_name(name) and name not in inferred.user_assumptions.dims:
                self.aliases[name] = preferred
        for value in graph.inputs:
            self._merge_input(value)
        # The names on the outputs take precedence over those inside the graph.
        for value in graph.outputs:
            self._adopt_output_names(value)
        # Sizes without a formula are named next, so that the formulas of earlier values can use them.
        if inferred.origins:
            for each in computed:
                self._name_unknowns(*each)
        for each in computed:
            self._merge(*each)

    def formulas(self, value: ir.Value) -> WrittenShape | None:
        """Return the shape of `value`, with formulas even where an output keeps its author's names."""
        if value.is_graph_input() and value in self.shapes:
            return self.shapes[value]
        dims = self.inferred[value].shape
        if dims is None:
            return None
        table = self.inferred.table(value.graph)
        return tuple(self.namer.text(dim, table) for dim in dims)

    def _computed(self, graph: ir.Graph) -> Iterator[_ShapedValue]:
        """Yield the values of known rank, with those of a subgraph before the outputs of its node."""
        table = self.inferred.table(graph)
        for node in graph:
            for subgraph in self.inferred.walked_subgraphs(node):
                for value in subgraph.inputs:
                    dims = self.inferred[value].shape
                    if dims is not None:
                        yield _ShapedValue(value, self.inferred.table(subgraph), dims)
                yield from self._computed(subgraph)
            for value in node.outputs:
                dims = self.inferred[value].shape
                if dims is not None:
                    yield _ShapedValue(value, table, dims)

    def _merge_input(self, value: ir.Value) -> None:
        dims, declared = self.inferred[value].shape, declared_dims(value)
        if dims is None or declared is None:
            return
        # A pinned dim becomes a number, which may have to be withheld.
        self.shapes[value] = self._withhold_sizes(value, tuple(map(self._input_dim, declared, dims)))
        if any(isinstance(dim, str) and dim not in self.inferred.input_dims for dim in declared):
            self.mismatches.append(ShapeMismatch(value, tuple(declared), self.shapes[value]))

    def _input_dim(self, declared: DeclaredDim, dim: Dim) -> int | str:
        """Return how an input's dim is written: under its own name, unless a pin changes it."""
        if isinstance(dim, int):
            return dim
        name = show(dim)
        if isinstance(declared, str) and declared in self.inferred.input_dims:
            name = declared
        pins = self.inferred.user_assumptions.dims
        pinned = pins.get(name, substitute(dim, pins))
        if isinstance(pinned, int):
            return pinned
        if pinned == dim:
            return self.namer.input_name(name)
        return show(pinned)

    def _adopt_output_names(self, output: ir.Value) -> None:
        """Let each dim of an output that is a lone symbol take the name that the output declares for it."""
        dims = self.inferred[output].shape or ()
        for dim, declared in zip(dims, _declared_at_rank(output, dims)):
            dim = self.inferred.table().simplify(dim)
            is_symbol = isinstance(dim, Expr) and dim.atom is not None and not dim.atom.args
            if is_symbol and isinstance(declared, str) and self.namer.is_free(declared):
                self.namer.text(dim, declared=declared)

    def _name_unknowns(self, value: ir.Value, table: EquivalenceTable, dims: tuple[Dim, ...]) -> None:
        if value in self.withheld.untouched:
            return
        for axis, dim in enumerate(dims):
            if isinstance(dim, Expr) and dim.atom in self.inferred.origins:
                self.namer.text(dim, table, _declared_at_rank(value, dims)[axis])

    def _merge(self, value: ir.Value, table: EquivalenceTable, dims: tuple[Dim, ...]) -> None:
        written = self._written.get((table, dims))
        if written is None:
            pairs = zip(dims, _declared_at_rank(value, dims))
            written = self._written[table, dims] = tuple(self.namer.text(dim, table, name) for dim, name in pairs)
        # To leave the shape out would not do, since the runtime would derive it again.
        if value in self.withheld.renamed:
            written = tuple(self._in_parentheses(dim, self.withheld.renamed[value]) for dim in written)
        written = self.shapes[value] = self._withhold_sizes(value, written)

        declared = declared_dims(value)
        if declared is None or tuple(declared) == written:
            return
        is_output = value.is_graph_output() and value.graph is self.inferred.model.graph
        is_consistent = len(declared) == len(dims)
        if is_consistent:
            merged = []
            for theirs, dim, ours in zip(declared, dims, written):
                if not self._agrees(theirs, dim, ours, table):
                    is_consistent = False
                elif is_output:
                    ours = self._output_dim(value, theirs, ours)
                merged.append(ours)
            self.shapes[value] = tuple(merged)
        if not is_consistent and value not in self.withheld.untouched:
            self.mismatches.append(ShapeMismatch(value, tuple(declared), written))

    def _in_parentheses(self, dim: int | str, count: int) -> int | str:
        if isinstance(dim, int):
            return dim
        return self.namer.identifier("(" * count + dim + ")" * count)

    def _withhold_sizes(self, value: ir.Value, written: WrittenShape) -> WrittenShape:
        """Write as text each number of `value` that the runtime must not learn."""
        known = self.withheld.known_sizes.get(value)
        if known is None:
            return written
        dims = list(written)
        for axis, (size, dim) in enumerate(zip(written, self.inferred[value].dims)):
            if isinstance(size, int) and dim not in known[axis : axis + 1]:
                dims[axis] = self.namer.identifier(str(size))
        return tuple(dims)

    def _agrees(self, declared: DeclaredDim, dim: Dim, ours: int | str, table: EquivalenceTable) -> bool:
        """Return whether a declared dim is consistent with the inferred one. A new name becomes its alias."""
        if declared is None or str(declared) == str(ours):
            return True
        if isinstance(declared, int):
            return table.simplify(dim) == declared
        if self.namer.is_free(declared):
            self.namer.meanings[declared] = dim
            self.aliases[declared] = ours
            return True
        meaning = self._formulas.get(declared)
        if meaning is None:  # A formula that made no sense before may do so now that more names are known.
            meaning = self._formulas[declared] = read_formula(declared, self.namer.meanings)
        return meaning is None or table.equal(meaning, dim)

    def _output_dim(self, value: ir.Value, declared: DeclaredDim, ours: int | str) -> int | str:
        """Choose between the author's text for an output dim, which is not false, and ours.

        The author's name says more than a compound formula or a fresh name does. The author's formula stays
        because other tools evaluate it, and Optimum reads `height * 2` but not `2*height`.
        """
        inputs = self.inferred.input_dims
        if not isinstance(declared, str) or isinstance(ours, int) or declared in self.inferred.metadata.formulas:
            return ours
        if is_own_name(declared, inputs):
            return ours if ours in inputs else declared
        if self._plain or value in self.withheld.renamed or declared in inputs:
            return ours
        unpinned = dict(inputs)
        for name in self.inferred.user_assumptions.dims:
            del unpinned[name]
        if isinstance(read_formula(declared, unpinned), Expr):
            return declared
        return ours


def _declared_at_rank(value: ir.Value, dims: tuple[Dim, ...]) -> list[DeclaredDim]:
    """Return what `value` declares for each of `dims`. A declaration of another rank says nothing."""
    declared = declared_dims(value)
    if declared is None or len(declared) != len(dims):
        return [None] * len(dims)
    return declared

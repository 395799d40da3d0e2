"""This module traces a size back to the nodes that computed it."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

import onnx_ir as ir

from symdims._algebra.condition import condition_symbols, show_condition
from symdims._algebra.expr import Dim, Expr, symbols
from symdims._algebra.printer import show
from symdims._errors import SymdimsError
from symdims._graph.walks import all_nodes, defined_values, given_inputs, subgraphs
from symdims._inference.annotations import Annotations
from symdims._inference.declared import declared_dims, read_formula
from symdims._inference.facts import Basis
from symdims._inference.first_pass import FirstPass
from symdims._ops.tensor import Real
from symdims._report.records import node_ref
from symdims._sizes.constraints import Constraints
from symdims._sizes.solver import names_in, names_of

_MAX_STEPS = 24


def explain(name: str, annotated: Annotations, constraints: Constraints) -> str:
    """Explain a value, a dim or a node: a heading, then a line for each step from the inputs on."""
    graph = annotated.inferred.model.graph
    values = {value.name or "": value for value in defined_values(graph)}
    nodes = {node_ref(node).name: node for node in all_nodes(graph)}
    tracer = _Tracer(annotated, constraints)
    name = _whole_name(name, {*values, *nodes})
    if name in values:
        lines = list(tracer.explain_value(values[name]))
        # A node without a name goes by that of its output, so this is the only way to ask about it.
        if name in nodes and tracer.hides_demand(nodes[name]):
            lines += tracer.explain_node(nodes[name])
        else:
            lines += tracer.constraints_of(values[name].producer())
        return _joined(lines)
    if name in nodes and name not in annotated.namer.meanings:
        return _joined(tracer.explain_node(nodes[name]))
    dim = read_dim(name, annotated)
    if dim is not None and not name.isdigit():
        return _joined(tracer.explain_dim(name, dim))
    message = f"the model has no value, dim or node named {name!r}"
    close = difflib.get_close_matches(name, {*annotated.namer.meanings, *values, *nodes}, 3)
    if close:
        message += f"; did you mean {' or '.join(map(repr, close))}?"
    raise SymdimsError(message)


def _whole_name(name: str, names: Collection[str]) -> str:
    """Complete a name that a screen has cut short, as in ".../query/MatMul", if only one ends that way."""
    if name in names or not name.startswith("..."):
        return name
    matches = [each for each in names if each.endswith(name.removeprefix("..."))]
    return matches[0] if len(matches) == 1 else name


def read_dim(text: str, annotated: Annotations) -> Dim | None:
    """Read a name, a formula, or an identifier that `--plain-names` wrote for one."""
    return read_formula(annotated.inferred.metadata.formulas.get(text, text), annotated.namer.meanings)


def _joined(lines: Iterable[str]) -> str:
    return "\n".join(line.replace("\n", "\\n") for line in lines)  # A name may hold anything.


class _Size(NamedTuple):
    """A value carries this size, as a dim or as an element."""

    value: ir.Value
    dim: Expr
    text: str


class _Tracer:
    """Writes the lines of an explanation. Two sizes count as one if they have the same text."""

    def __init__(self, annotated: Annotations, constraints: Constraints) -> None:
        self.annotated = annotated
        self.inferred = annotated.inferred
        self.constraints = constraints
        self.order = {value: index for index, value in enumerate(defined_values(self.inferred.model.graph))}

    def explain_value(self, value: ir.Value) -> Iterator[str]:
        node = value.producer()
        if value.is_graph_input():
            source = "an input"
        elif node is None:
            source = "a constant"
        else:
            source = f"from {node_ref(node)}"
        if self.inferred[value].shape is None:
            yield f"{value.name} ({source}) has no known rank"
            yield f"  {self._why_unranked(value)}"
            return
        yield f"{value.name} ({source}) is {self._shape(value)}"
        yield from self._steps(self._dims_of(value))
        for name, meaning in self.inferred.input_dims.items():
            size = self.annotated.aliases.get(name)
            if isinstance(size, int) and size in (self.annotated.formulas(value) or ()):
                yield from self._constraints_on(meaning)
        if value in self.inferred.from_declaration:
            yield "  No rule derives this shape: it is what the model declares."

    def explain_node(self, node: ir.Node) -> Iterator[str]:
        """A node that demands something is shown as the nodes before it leave its operands."""
        demands = self._demands_of(node)
        yield str(node_ref(node))
        for value in given_inputs(node):
            shape = self._first_shape(value) if demands else self._shape(value)
            yield f"  takes {value.name}: {shape}"
        for value in node.outputs:
            if value.name:
                yield f"  gives {value.name}: {self._shape(value)}"
        simplest = [str(each) for each in self.constraints if each.node == node_ref(node)]
        for demand in demands:
            if demand not in simplest:
                yield f"  it only runs if {demand}"
        for condition in simplest:
            yield f"  so the model needs {condition}"

    @cached_property
    def _first_pass(self) -> FirstPass:
        return FirstPass(self.inferred.model, self.inferred.user_assumptions)

    def hides_demand(self, node: ir.Node) -> bool:
        """True if the node's demand has changed how its operands are spelled, so that they seem to fit anyway."""
        is_respelled = any(self._first_shape(value) != self._shape(value) for value in given_inputs(node))
        return is_respelled and bool(self._demands_of(node))

    def _first_shape(self, value: ir.Value) -> str:
        dims = self._first_pass[value].shape
        if dims is None or not all(names_in(dim) <= self.inferred.input_dims.keys() for dim in dims):
            return self._shape(value)
        return f"[{', '.join(map(show, dims))}]"

    def _demands_of(self, node: ir.Node) -> list[str]:
        """Return what `node` demands of the input dims, beyond what the nodes before it do."""
        demands = []
        for fact in self._first_pass.facts:
            is_visible = names_of(fact.condition) <= self.inferred.input_dims.keys()
            if fact.node is node and fact.basis is Basis.DEMANDED and is_visible:
                demands.append(show_condition(fact.condition))
        return demands

    def explain_dim(self, name: str, dim: Dim) -> Iterator[str]:
        text = self._text(dim, None)
        is_input = name in self.inferred.input_dims
        if text != name:
            yield f"{name} is the same as {text}"
            yield from self._equalities_on(dim) if is_input else self._declaration_of(name)
        elif is_input:
            yield f"{name} is an input dim"
        else:
            yield f"{name} comes from"
        first = self._find(text, self.order)
        if first is not None:
            yield from self._steps([first])
        elif text == name and not is_input:
            yield "  no node: no value has this size"
        if text == name and is_input:
            yield from self._constraints_on(dim)

    def _equalities_on(self, dim: Dim) -> Iterator[str]:
        for fact in self.inferred.facts:
            if len(fact.condition) == 1 and fact.condition[0].exact and symbols(dim) & symbols(fact.condition[0].dim):
                cause = "it is assumed" if fact.node is None else f"{node_ref(fact.node)} demands"
                yield f"  because {cause} that {fact.condition[0]}"

    def _declaration_of(self, name: str) -> Iterator[str]:
        for value in self.order:
            declared = declared_dims(value) or []
            if name in declared:
                yield f"  because the model gives that name to axis {declared.index(name)} of {value.name}"
                return

    def _constraints_on(self, dim: Dim) -> Iterator[str]:
        for constraint, conditions in self.constraints.items():
            if any(symbols(dim) & condition_symbols(each) for each in conditions):
                yield f"  {constraint.node or 'the fixed-size export'} demands that {constraint}"

    def constraints_of(self, node: ir.Node | None) -> Iterator[str]:
        for constraint in self.constraints:
            if node is not None and constraint.node == node_ref(node):
                yield f"  {constraint.node} demands that {constraint}"

    def _steps(self, pending: list[_Size]) -> list[str]:
        """Write a line for each of these sizes, and for each size that they are computed from."""
        sources: dict[_Size, list[_Size]] = {}
        seen = set()
        while pending:
            size = pending.pop()
            if size.text not in seen:
                seen.add(size.text)
                size = self._at_origin(size)
                sources[size] = self._sources(size)
                pending += sources[size]
        lines = []
        previous = ""
        for size in sorted(sources, key=self._sort_key):
            texts = list(dict.fromkeys(source.text for source in sources[size]))
            lines.append(f"  {size.text}: {self._cause(size, texts, previous)}")
            previous = size.text
        if len(lines) > _MAX_STEPS + 2:
            half = _MAX_STEPS // 2
            lines[half:-half] = [f"  ... {len(lines) - 2 * half} more steps ..."]
        return lines

    def _sort_key(self, size: _Size) -> tuple[int, list[tuple[int, str]], int]:
        """The chain of one dim stays together, before the sizes that combine it with another."""
        positions = {name: index for index, name in enumerate(self.inferred.input_dims)}
        names = sorted((positions.get(name, len(positions)), name) for name in names_in(size.dim))
        return len(names), names, self.order.get(size.value, 0)

    def _sources(self, size: _Size) -> list[_Size]:
        """Find what `size` is computed from. Elements only count where dims do not account for it."""
        names = size.dim.symbols
        for sizes_of in (self._dims_of, self._carried):
            sources = []
            missing = set(names)
            for value in _inputs(size.value):
                for source in sizes_of(value):
                    if source.dim.symbols & names:
                        sources.append(source)
                        missing -= source.dim.symbols
            if not missing:
                break
        return sources

    def _at_origin(self, size: _Size) -> _Size:
        """Go back over the nodes that only hand a size on."""
        while True:
            earlier = self._find(size.text, _inputs(size.value))
            if earlier is None:
                return size
            size = size._replace(value=earlier.value)

    def _find(self, text: str, values: Iterable[ir.Value]) -> _Size | None:
        """Find the first of `values` that carries the size `text`."""
        for value in values:
            for size in self._carried(value):
                if size.text == text:
                    return size
        return None

    def _cause(self, size: _Size, sources: list[str], previous: str) -> str:
        """Name what gives `size`. A source that is on the `previous` line goes without saying."""
        value = size.value
        node = value.producer()
        if node is None:
            for axis, dim in enumerate(self.inferred[value].shape or ()):
                if self._text(dim, value.graph) == self._text(size.dim, value.graph):
                    return f"axis {axis} of input {value.name}"
            return f"input {value.name}"
        if sources == [previous]:
            return str(node_ref(node))
        if sources:
            return f"{node_ref(node)}, from {', '.join(sources)}"
        for name in size.dim.symbols & self.inferred.origins.keys():
            if self.inferred.origins[name].declarable:
                return f"{node_ref(node)}, for which no rule gives a size"
        return f"{node_ref(node)}, where it depends on data"

    def _why_unranked(self, value: ir.Value) -> str:
        """Go back to the first value without a rank, and say why it has none."""
        while True:
            unranked = [each for each in _inputs(value) if self.inferred[each].shape is None]
            if not unranked:
                break
            value = unranked[0]
        node = value.producer()
        if node is None:
            return f"Input {value.name} declares no tensor shape."
        for conflict in self.inferred.conflicts:
            if conflict.value.producer() is node:
                return f"It is lost at {node_ref(node)}: {conflict.message}."
        return f"It is lost at {node_ref(node)}: the rank varies, or the operator has no rule."

    def _shape(self, value: ir.Value) -> str:
        dims = self.annotated.formulas(value)
        if dims is None:
            return "unknown rank"
        return f"[{', '.join(map(str, dims))}]"

    def _dims_of(self, value: ir.Value) -> list[_Size]:
        return self._named(self.inferred[value].shape or (), value)

    def _carried(self, value: ir.Value) -> list[_Size]:
        """Return the sizes that `value` holds, as dims or as elements."""
        tensor = self.inferred[value]
        return self._dims_of(value) + self._named(tensor.elements or tensor.extremes or (), value)

    def _named(self, entries: Iterable[object], value: ir.Value) -> list[_Size]:
        """Keep the `entries` of `value` that are formulas in names which the user can see."""
        spelling = self.annotated.namer
        sizes = []
        for entry in entries:
            if isinstance(entry, Real):
                entry = entry.numerator
            if not isinstance(entry, Expr):
                continue
            dim = self.inferred.table(value.graph).simplify(entry)
            if not isinstance(dim, Expr):
                continue
            if dim in spelling.fresh.values() or not symbols(spelling.renamed(dim)) & self.inferred.origins.keys():
                sizes.append(_Size(value, dim, self._text(dim, value.graph)))
        return sizes

    def _text(self, dim: Dim, graph: ir.Graph | None) -> str:
        return str(self.annotated.namer.text(dim, self.inferred.table(graph)))


def _inputs(value: ir.Value) -> list[ir.Value]:
    """Return the inputs of the node that makes `value`, and the results of its subgraphs."""
    node = value.producer()
    if node is None:
        return []
    values = given_inputs(node)
    for graph in subgraphs(node):
        values.extend(graph.outputs)
    return values

"""Trace a size back to the nodes that computed it."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import onnx_ir as ir

from symdims._algebra.condition import condition_symbols
from symdims._algebra.expr import Dim, Expr, symbols
from symdims._errors import SymdimsError
from symdims._graph.walks import all_nodes, defined_values, subgraphs
from symdims._inference.annotations import Annotations
from symdims._inference.declared import declared_dims, read_formula
from symdims._ops.tensor import Real
from symdims._report.records import node_ref
from symdims._sizes.constraints import Constraints

_MAX_STEPS = 24


def explain(name: str, annotated: Annotations, constraints: Constraints) -> str:
    """For a value, a dim or a node: a heading, then one line for each step from the inputs on."""
    graph = annotated.inferred.model.graph
    values = {value.name or "": value for value in defined_values(graph)}
    nodes = {node_ref(node).name: node for node in all_nodes(graph)}
    tracer = _Tracer(annotated, constraints)
    if name in values:
        return _joined(tracer.explain_value(values[name]))
    if name in nodes and name not in annotated.spelling.meanings:
        return _joined(tracer.explain_node(nodes[name]))
    if (dim := read_dim(name, annotated)) is not None and not name.isdigit():
        return _joined(tracer.explain_dim(name, dim))
    close = difflib.get_close_matches(name, {*annotated.spelling.meanings, *values, *nodes}, 3)
    hint = f"; did you mean {' or '.join(map(repr, close))}?" if close else ""
    raise SymdimsError(f"the model has no value, dim or node named {name!r}{hint}")


def read_dim(text: str, annotated: Annotations) -> Dim | None:
    """A name or a formula, or an identifier that `--plain-names` wrote for one."""
    return read_formula(annotated.inferred.metadata.formulas.get(text, text), annotated.spelling.meanings)


def _joined(lines: Iterator[str]) -> str:
    return "\n".join(line.replace("\n", "\\n") for line in lines)  # a name may hold anything


class _Derivation(NamedTuple):
    value: ir.Value  # the first to carry the size
    dim: Expr
    sources: list[str]


class _Tracer:
    def __init__(self, annotated: Annotations, constraints: Constraints) -> None:
        self.annotated = annotated
        self.inferred = annotated.inferred
        self.constraints = constraints
        self.order = {value: index for index, value in enumerate(defined_values(self.inferred.model.graph))}

    def explain_value(self, value: ir.Value) -> Iterator[str]:
        dims = self.inferred[value].shape
        node = value.producer()
        source = "an input" if value.is_graph_input() else "a constant" if node is None else f"from {node_ref(node)}"
        if dims is None:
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
        if node is not None:
            yield from self._constraints_of(node)

    def explain_node(self, node: ir.Node) -> Iterator[str]:
        yield str(node_ref(node))
        for verb, values in (("takes", node.inputs), ("gives", node.outputs)):
            yield from (f"  {verb} {v.name}: {self._shape(v)}" for v in values if v is not None and v.name)
        yield from self._constraints_of(node)

    def explain_dim(self, name: str, dim: Dim) -> Iterator[str]:
        text = self._text(dim, None)
        is_input = name in self.inferred.input_dims
        if text != name:
            yield f"{name} is the same as {text}"
            yield from self._equalities_on(dim) if is_input else self._declaration_of(name)
        else:
            yield f"{name} is an input dim" if is_input else f"{name} comes from"
        carriers = ((v, own) for v in self.order for own in self._carried(v) if self._text(own, v) == text)
        if (first := next(carriers, None)) is not None:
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
            if name in (declared := declared_dims(value) or []):
                yield f"  because the model gives that name to axis {declared.index(name)} of {value.name}"
                return

    def _constraints_on(self, dim: Dim) -> Iterator[str]:
        for constraint, conditions in self.constraints.items():
            if any(symbols(dim) & condition_symbols(each) for each in conditions):
                yield f"  {constraint.node or 'the fixed-size export'} demands that {constraint}"

    def _constraints_of(self, node: ir.Node) -> Iterator[str]:
        for constraint in self.constraints:
            if constraint.node == node_ref(node):
                yield f"  {constraint.node} demands that {constraint}"

    def _steps(self, pending: list[tuple[ir.Value, Expr]]) -> Iterator[str]:
        steps: dict[str, _Derivation] = {}
        while pending:
            value, dim = pending.pop()
            text = self._text(dim, value)
            if text not in steps:
                value = self._first_carrier(value, text)
                sources = self._sources(value, dim)
                steps[text] = _Derivation(value, dim, list(dict.fromkeys(self._text(own, v) for v, own in sources)))
                pending += sources
        texts = sorted(steps, key=lambda text: self._place(steps[text]))
        lines = [f"  {text}: {self._cause(steps[text], previous)}" for previous, text in zip(["", *texts], texts)]
        if len(lines) > _MAX_STEPS + 2:
            half = _MAX_STEPS // 2
            lines[half:-half] = [f"  ... {len(lines) - 2 * half} more steps ..."]
        yield from lines

    def _place(self, step: _Derivation) -> tuple[int, list[tuple[int, str]], int]:
        """The chain of one dim stays together, and comes before the sizes that combine it with another."""
        inputs = list(self.inferred.input_dims)
        names = sorted((inputs.index(n.name) if n.name in inputs else len(inputs), n.name) for n in step.dim.symbols)
        return len(names), names, self.order.get(step.value, 0)

    def _sources(self, value: ir.Value, dim: Expr) -> list[tuple[ir.Value, Expr]]:
        """The inputs' own dims where those account for `dim`, which leaves out the shape arithmetic beside them."""
        dims = [(v, own) for source in _inputs(value) for v, own in self._dims_of(source) if own.symbols & dim.symbols]
        if dim.symbols <= {name for _, own in dims for name in own.symbols}:
            return dims
        return [(v, own) for v in _inputs(value) for own in self._carried(v) if own.symbols & dim.symbols]

    def _first_carrier(self, value: ir.Value, text: str) -> ir.Value:
        """Skip the nodes that only hand a size on."""
        while True:
            earlier = (v for v in _inputs(value) for own in self._carried(v) if self._text(own, v) == text)
            if (found := next(earlier, None)) is None:
                return value
            value = found

    def _cause(self, step: _Derivation, previous: str) -> str:
        value, dim, sources = step
        node = value.producer()
        if node is None:
            texts = [self._text(own, value) for own in self.inferred[value].shape or ()]
            text = self._text(dim, value)
            return f"axis {texts.index(text)} of input {value.name}" if text in texts else f"input {value.name}"
        if sources:
            return str(node_ref(node)) if sources == [previous] else f"{node_ref(node)}, from {', '.join(sources)}"
        declarable = any(self.inferred.origins[n].declarable for n in dim.symbols if n in self.inferred.origins)
        return f"{node_ref(node)}, {'for which no rule gives a size' if declarable else 'where it depends on data'}"

    def _why_unranked(self, value: ir.Value) -> str:
        while (earlier := next((v for v in _inputs(value) if self.inferred[v].shape is None), None)) is not None:
            value = earlier
        if (node := value.producer()) is None:
            return f"Input {value.name} declares no tensor shape."
        conflict = next((c.message for c in self.inferred.conflicts if c.value.producer() is node), None)
        return f"It is lost at {node_ref(node)}: {conflict or 'the rank varies, or the operator has no rule'}."

    def _shape(self, value: ir.Value) -> str:
        dims = self.annotated.formulas(value)
        return "unknown rank" if dims is None else f"[{', '.join(map(str, dims))}]"

    def _dims_of(self, value: ir.Value) -> list[tuple[ir.Value, Expr]]:
        return [(value, dim) for dim in self._named(self.inferred[value].shape or (), value)]

    def _carried(self, value: ir.Value) -> list[Expr]:
        """The sizes that `value` holds, as dims or as elements."""
        tensor = self.inferred[value]
        elements = [e.numerator if isinstance(e, Real) else e for e in tensor.elements or tensor.extremes or ()]
        return self._named((*(tensor.shape or ()), *elements), value)

    def _named(self, sizes: Iterable[object], value: ir.Value) -> list[Expr]:
        table = self.inferred.table(value.graph)
        dims = [table.simplify(size) for size in sizes if isinstance(size, Expr)]
        return [dim for dim in dims if isinstance(dim, Expr) and self._is_named(dim)]

    def _is_named(self, dim: Expr) -> bool:
        spelling = self.annotated.spelling
        return dim in spelling.fresh.values() or not symbols(spelling.renamed(dim)) & self.inferred.origins.keys()

    def _text(self, dim: Dim, value: ir.Value | None) -> str:
        return str(self.annotated.spelling.text(dim, self.inferred.table(None if value is None else value.graph)))


def _inputs(value: ir.Value) -> list[ir.Value]:
    node = value.producer()
    if node is None:
        return []
    return [v for v in (*node.inputs, *(out for graph in subgraphs(node) for out in graph.outputs)) if v is not None]

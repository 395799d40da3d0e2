"""Trace a size back to the nodes that computed it."""

from __future__ import annotations

import difflib
from collections.abc import Iterator

import onnx_ir as ir

from symdims._errors import SymdimsError
from symdims.algebra.expr import Dim, Expr, symbols
from symdims.inference.declared import read_formula
from symdims.inference.merge import Merged
from symdims.inference.names import defined_values, subgraphs
from symdims.inference.tensor import Real
from symdims.reporting.nodes import node_ref

_MAX_STEPS = 14


def explain(name: str, merged: Merged) -> str:
    """For a value or a dim: a heading, then one line for each step from the inputs on."""
    inferred = merged.inferred
    values = {value.name or "": value for value in defined_values(inferred.model.graph)}
    tracer = _Tracer(merged)
    if name in values:
        return _joined(tracer.explain_value(values[name]))
    dim = read_formula(name, merged.spelling.meanings)
    if dim is None:
        close = difflib.get_close_matches(name, [*merged.spelling.meanings, *values], 3)
        hint = f"; did you mean {' or '.join(map(repr, close))}?" if close else ""
        raise SymdimsError(f"the model has no value or dim named {name!r}{hint}")
    return _joined(tracer.explain_dim(name, dim))


def _joined(lines: Iterator[str]) -> str:
    return "\n".join(line.replace("\n", "\\n") for line in lines)  # a name may hold anything


class _Tracer:
    def __init__(self, merged: Merged) -> None:
        self.merged, self.inferred = merged, merged.inferred
        self.order = {value: index for index, value in enumerate(defined_values(self.inferred.model.graph))}

    def explain_value(self, value: ir.Value) -> Iterator[str]:
        dims = self.inferred[value].shape
        node = value.producer()
        source = "an input" if value.is_graph_input() else "a constant" if node is None else f"from {node_ref(node)}"
        if dims is None:
            yield f"{value.name} ({source}) has no known rank"
            yield f"  {self._why_unranked(value)}"
            return
        yield f"{value.name} ({source}) is [{', '.join(map(str, self.merged.formulas(value) or ()))}]"
        yield from self._steps([(value, dim) for dim in dims if isinstance(dim, Expr)])
        if value in self.inferred.from_declaration:
            yield "  No rule derives this shape: it is what the model declares."

    def explain_dim(self, name: str, dim: Dim) -> Iterator[str]:
        text = self._text(dim, None)
        yield name if text == name else f"{name} is the same as {text}"
        if name in self.inferred.input_dims and text != name:
            for fact in self.inferred.facts:
                if any(symbols(dim) & symbols(relation.dim) for relation in fact.condition):
                    if len(fact.condition) == 1 and fact.condition[0].exact:
                        cause = "it is assumed" if fact.node is None else f"{node_ref(fact.node)} demands"
                        yield f"  because {cause} that {fact.condition[0]}"
        carriers = ((v, own) for v in self.order for own in self._carried(v) if self._text(own, v) == text)
        if (first := next(carriers, None)) is not None:
            yield from self._steps([first])

    def _steps(self, pending: list[tuple[ir.Value, Expr]]) -> Iterator[str]:
        steps: dict[str, tuple[int, str]] = {}
        while pending:
            value, dim = pending.pop()
            text = self._text(dim, value)
            if text not in steps:
                value = self._first_carrier(value, text)
                sources = [(v, own) for v in _inputs(value) for own in self._carried(v) if self._feeds(own, dim)]
                steps[text] = (self.order.get(value, 0), f"  {text}: {self._cause(value, dim, sources)}")
                pending += sources
        lines = [line for _, line in sorted(steps.values())]
        if len(lines) > _MAX_STEPS + 2:
            half = _MAX_STEPS // 2
            lines[half:-half] = [f"  ... {len(lines) - 2 * half} more steps ..."]
        yield from lines

    def _first_carrier(self, value: ir.Value, text: str) -> ir.Value:
        """Skip the nodes that only hand a size on."""
        while True:
            earlier = (v for v in _inputs(value) for own in self._carried(v) if self._text(own, v) == text)
            if (found := next(earlier, None)) is None:
                return value
            value = found

    def _cause(self, value: ir.Value, dim: Expr, sources: list[tuple[ir.Value, Expr]]) -> str:
        node = value.producer()
        if node is None:
            texts = [self._text(own, value) for own in self.inferred[value].shape or ()]
            text = self._text(dim, value)
            return f"axis {texts.index(text)} of input {value.name}" if text in texts else f"input {value.name}"
        if sources:
            return f"{node_ref(node)}, from {', '.join(dict.fromkeys(self._text(own, v) for v, own in sources))}"
        declarable = any(self.inferred.origins[n].declarable for n in dim.symbols if n in self.inferred.origins)
        return f"{node_ref(node)}, {'for which no rule gives a size' if declarable else 'where it depends on data'}"

    def _why_unranked(self, value: ir.Value) -> str:
        while (earlier := next((v for v in _inputs(value) if self.inferred[v].shape is None), None)) is not None:
            value = earlier
        if (node := value.producer()) is None:
            return f"Input {value.name} declares no tensor shape."
        conflict = next((c.message for c in self.inferred.conflicts if c.value.producer() is node), None)
        return f"It is lost at {node_ref(node)}: {conflict or 'the rank varies, or the operator has no rule'}."

    def _carried(self, value: ir.Value) -> list[Expr]:
        """The sizes that `value` holds, as dims or as elements."""
        tensor = self.inferred[value]
        elements = [e.numerator if isinstance(e, Real) else e for e in tensor.elements or tensor.extremes or ()]
        table = self.inferred.table(value.graph)
        sizes = [table.simplify(dim) for dim in (*(tensor.shape or ()), *elements) if isinstance(dim, Expr)]
        return [dim for dim in sizes if isinstance(dim, Expr) and self._is_named(dim)]

    def _is_named(self, dim: Expr) -> bool:
        spelling = self.merged.spelling
        return dim in spelling.fresh.values() or not symbols(spelling.renamed(dim)) & self.inferred.origins.keys()

    def _feeds(self, source: Expr, dim: Expr) -> bool:
        return bool(source.symbols & dim.symbols)

    def _text(self, dim: Dim, value: ir.Value | None) -> str:
        return str(self.merged.spelling.text(dim, self.inferred.table(None if value is None else value.graph)))


def _inputs(value: ir.Value) -> list[ir.Value]:
    node = value.producer()
    if node is None:
        return []
    return [v for v in (*node.inputs, *(out for graph in subgraphs(node) for out in graph.outputs)) if v is not None]

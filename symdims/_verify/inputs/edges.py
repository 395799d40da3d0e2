"""The sizes at which a model changes what it does: both sides of each comparison, Min and Max."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from fractions import Fraction

import onnx_ir as ir

from symdims._algebra.condition import Relation, at_least, equals
from symdims._algebra.expr import Dim, Expr, TooLarge, symbols
from symdims._graphs import subgraphs
from symdims._inference.declared import declared_dims, read_formula
from symdims._inference.facts import Basis
from symdims._inference.result import Inference
from symdims._inference.tensor import INTEGER_RANGES, Element, Real, Tensor
from symdims._sizes.search import Region, differences
from symdims._verify.inputs.space import Space

COMPARING = {"Clip", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max", "Min"}
_MAX_DENOMINATOR = 1000


def regions(space: Space, rewritten: Inference | None) -> list[Region]:
    """Of both models, in the original's input dims. Those that the original is known to reject are left out."""
    found = dict.fromkeys(_of_model(space.shapes))
    found |= dict.fromkeys((relation,) for condition in space.search.demanded for relation in condition)
    if rewritten is not None:
        meanings = space.meanings_of(rewritten)
        own = dict.fromkeys([*_of_model(rewritten), *_refused(rewritten)])
        found |= dict.fromkeys(side for each in own if (side := _translated(space, each, meanings)))
    table, names = space.shapes.table(), set(space.names)
    open_sides = (
        tuple(Relation(table.simplify(dim), exact) for dim, exact in side)
        for side in found
        if all(name.name in names for dim, _ in side for name in symbols(dim))
    )
    return [side for side in dict.fromkeys(open_sides) if all(table.decide(each) is not False for each in side)]


def _of_model(shapes: Inference) -> Iterator[Region]:
    return _of_graph(shapes, shapes.model.graph, ())


def _of_graph(shapes: Inference, graph: ir.Graph, path: Region) -> Iterator[Region]:
    """`path` holds wherever `graph` runs."""
    formulas: dict[Dim | None, None] = {}
    compared: dict[Dim, None] = {}
    declared: dict[int | str | None, None] = {}
    for node in graph:
        for value in node.outputs:
            tensor = shapes[value]
            formulas |= dict.fromkeys([*(tensor.shape or ()), *(_ratio(each)[0] for each in _known_elements(tensor))])
            declared |= dict.fromkeys(declared_dims(value) or ())
        operands = [shapes[value] for value in node.inputs if value is not None]
        if node.op_type in COMPARING or _wraps(node, operands):
            for other in operands[1:]:
                compared |= dict.fromkeys(_gaps(operands[0], other))
        flag = operands[0].fill if node.op_type == "If" and operands else None
        for body in subgraphs(node):
            inner = path
            if isinstance(flag, Expr):
                yield (inner := (*path, equals(flag, int(body is node.attributes["then_branch"].value))))
            yield from _of_graph(shapes, body, inner)
    texts = (shapes.metadata.formulas.get(text, text) for text in declared if isinstance(text, str))
    formulas |= dict.fromkeys(read_formula(text, shapes.input_dims) for text in texts)
    compared |= dict.fromkeys(each for dim in formulas if isinstance(dim, Expr) for each in differences(dim))
    for dim in compared:
        if isinstance(dim, Expr):
            yield from ((*path, relation) for relation in (at_least(dim, 1), equals(dim, 0), at_least(-1, dim)))


def _wraps(node: ir.Node, operands: list[Tensor]) -> bool:
    """Below the divisor, a remainder changes nothing, and a quotient of positions is always 0."""
    if node.op_type == "Div" and operands:
        return operands[0].dtype in INTEGER_RANGES and operands[0].extremes is not None
    return node.op_type == "Mod"


def _refused(shapes: Inference) -> Iterator[Region]:
    """Sizes on which the rewritten model cannot run are a fault if the original can."""
    for fact in shapes.facts:
        if fact.basis is Basis.DEMANDED:
            opposites = [[at_least(-1, dim), *[at_least(dim, 1)] * exact] for dim, exact in fact.condition]
            yield from itertools.product(*opposites)


def _known_elements(tensor: Tensor) -> Iterable[Element]:
    return dict.fromkeys(tensor.elements or tensor.extremes or ())


def _gaps(a: Tensor, b: Tensor) -> Iterator[Dim]:
    """Formulas with the sign of an element of `a` less one of `b`. Among them are the ends of a range."""
    pairs: Iterable[tuple[Element, Element]]
    if a.elements and b.elements and a.shape == b.shape:
        pairs = zip(a.elements, b.elements)
    else:
        pairs = itertools.product(a.span or _known_elements(a), b.span or _known_elements(b))
    for left, right in pairs:
        (p, q), (r, s) = _ratio(left), _ratio(right)
        try:
            yield p * s - r * q
        except TooLarge:
            continue


def _ratio(element: Element) -> tuple[Dim, Dim]:
    if isinstance(element, Real):
        return element.numerator, element.denominator
    if not isinstance(element, float):
        return element, 1
    if not math.isfinite(element):
        return 1, 0
    return Fraction(element).limit_denominator(_MAX_DENOMINATOR).as_integer_ratio()


def _translated(space: Space, region: Region, meanings: Mapping[str, Dim]) -> Region:
    """The result is empty if the region is not one of the original's input dims."""
    relations = []
    for dim, exact in region:
        translated = space.translated(dim, meanings)
        if translated is None:
            return ()
        relations.append(Relation(translated, exact))
    return tuple(relations)

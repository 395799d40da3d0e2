"""This module finds the sizes at which a model changes what it does.

Each comparison, Min, Max or Mod of sizes or positions gives three regions: below, at and above it.
So does each branch of an If on sizes, and each size that only the rewritten model refuses.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator
from fractions import Fraction

import onnx_ir as ir

from symdims._algebra.condition import Relation, at_least, equals
from symdims._algebra.expr import Dim, Expr, TooLarge
from symdims._graph.walks import given_inputs, subgraphs
from symdims._inference.declared import declared_dims, read_formula
from symdims._inference.facts import Basis
from symdims._inference.result import Inference
from symdims._ops.tensor import INTEGER_RANGES, Element, Real, Tensor
from symdims._sizes.search import Region, differences
from symdims._sizes.solver import names_of
from symdims._verify.inputs.input_space import InputSpace, translated

COMPARING = {"Clip", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Max", "Min"}
_MAX_DENOMINATOR = 1000


def regions(space: InputSpace, rewritten: Inference | None) -> Iterator[Region]:
    """Yield the regions of both models in the original's input dims, but none that it is known to reject."""
    found = list(_regions_in(space.shapes, space.shapes.model.graph, ()))
    for condition in space.search.demanded:
        found += [(relation,) for relation in condition]
    if rewritten is not None:
        meanings = space.meanings_of(rewritten)
        own = [*_regions_in(rewritten, rewritten.model.graph, ()), *_refused(rewritten)]
        found += [translated(region, meanings) for region in dict.fromkeys(own)]
    table = space.shapes.table()
    for region in dict.fromkeys(found):
        if region and names_of(region) <= set(space.search.names):
            simple = tuple(Relation(table.simplify(dim), exact) for dim, exact in region)
            if all(table.decide(relation) is not False for relation in simple):
                yield simple


def _regions_in(shapes: Inference, graph: ir.Graph, path: Region) -> Iterator[Region]:
    """`path` holds wherever `graph` runs."""
    formulas: list[Dim | None] = []
    compared: list[Dim] = []
    declared: list[int | str | None] = []
    for node in graph:
        for value in node.outputs:
            formulas += shapes[value].shape or ()
            formulas += [_ratio(each)[0] for each in _known_elements(shapes[value])]
            declared += declared_dims(value) or ()
        operands = [shapes[value] for value in given_inputs(node)]
        if node.op_type in COMPARING or _wraps(node, operands):
            for other in operands[1:]:
                compared += _gaps(operands[0], other)
        for body in subgraphs(node):
            inner = path
            if node.op_type == "If" and operands and isinstance(operands[0].fill, Expr):
                is_then = body is node.attributes["then_branch"].value
                inner = (*path, equals(operands[0].fill, int(is_then)))
                yield inner
            yield from _regions_in(shapes, body, inner)
    for text in dict.fromkeys(declared):
        if isinstance(text, str):
            formulas.append(read_formula(shapes.metadata.formulas.get(text, text), shapes.input_dims))
    for formula in dict.fromkeys(formulas):
        if isinstance(formula, Expr):
            compared += differences(formula)
    for dim in dict.fromkeys(compared):
        if isinstance(dim, Expr):
            for relation in (at_least(dim, 1), equals(dim, 0), at_least(-1, dim)):
                yield (*path, relation)


def _wraps(node: ir.Node, operands: list[Tensor]) -> bool:
    """Below the divisor, a remainder changes nothing, and a quotient of positions is always 0."""
    if node.op_type == "Div" and operands:
        return operands[0].dtype in INTEGER_RANGES and operands[0].extremes is not None
    return node.op_type == "Mod"


def _refused(shapes: Inference) -> Iterator[Region]:
    """Sizes on which the rewritten model cannot run are a fault if the original can."""
    for fact in shapes.facts:
        if fact.basis is Basis.DEMANDED:
            opposites = []
            for dim, exact in fact.condition:
                below, above = at_least(-1, dim), at_least(dim, 1)
                opposites.append([below, above] if exact else [below])
            yield from itertools.product(*opposites)


def _known_elements(tensor: Tensor) -> Iterable[Element]:
    return dict.fromkeys(tensor.elements or tensor.extremes or ())


def _gaps(a: Tensor, b: Tensor) -> Iterator[Dim]:
    """Yield formulas with the sign of an element of `a` minus one of `b`. The ends of a range are elements too."""
    pairs: Iterable[tuple[Element, Element]]
    if a.elements and b.elements and a.shape == b.shape:
        pairs = zip(a.elements, b.elements)
    else:
        pairs = itertools.product(a.span or _known_elements(a), b.span or _known_elements(b))
    for left, right in pairs:
        (p, q), (r, s) = _ratio(left), _ratio(right)
        with contextlib.suppress(TooLarge):
            yield p * s - r * q


def _ratio(element: Element) -> tuple[Dim, Dim]:
    if isinstance(element, Real):
        return element.numerator, element.denominator
    if not isinstance(element, float):
        return element, 1
    if not math.isfinite(element):
        return 1, 0
    return Fraction(element).limit_denominator(_MAX_DENOMINATOR).as_integer_ratio()

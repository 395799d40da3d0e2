"""This module knows which input sizes the original accepts and the rewritten model answers for."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import onnx
import onnx_ir as ir
from onnx.helper import make_node

from symdims._algebra.condition import Condition, Relation, condition_symbols, equals, evaluate, show_condition
from symdims._algebra.expr import Dim, Expr, symbol, symbols
from symdims._algebra.parser import ParseError, parse_conditions
from symdims._errors import SymdimsError
from symdims._graph.walks import given_inputs
from symdims._inference.assumptions import Metadata, list_dims
from symdims._inference.declared import declared_dims
from symdims._inference.facts import Basis
from symdims._inference.result import Inference
from symdims._sizes.constraints import simplest_constraints, violated
from symdims._sizes.search import Region, SizeSearch
from symdims._sizes.solver import Sizes, names_of, size_at, substituted
from symdims._sizes.valid_sizes import BINDING, STATED, ValidSizes, conditions_of
from symdims._sizes.wishes import input_shape, name_of, named_sizes
from symdims._verify.copies import PREFIX, BodyKey, body_keys, nodes
from symdims._verify.inputs.feeds import Feed, array_shapes, required_inputs
from symdims._verify.result import at_sizes


class _InputAxis(NamedTuple):
    """An axis of an input has the dim `old` in the original, and is declared as `new` in the rewritten model."""

    name: str | None
    axis: int
    old: Dim
    new: int | str | None


class InputSpace:
    """All formulas and sizes here are in the original's dim names."""

    def __init__(self, shapes: Inference, rewritten: ir.Model, pins: Mapping[str, int] | None = None) -> None:
        """Without `pins`, each dim that the rewritten model fixes is taken to be pinned on purpose."""
        self.shapes = shapes
        self.inputs = {value: input_shape(shapes, value) for value in required_inputs(shapes.model.graph)}
        self.overridable: list[ir.Value] = []
        if shapes.model.ir_version > 3:
            self.overridable = [value for value in shapes.model.graph.inputs if value not in self.inputs]
        axes = list(self._axes(rewritten))
        self.fixed = [each for each in axes if isinstance(each.old, Expr) and isinstance(each.new, int)]
        # What the rewritten model's nodes demand is left out: accepting fewer sizes is a fault to find.
        # So is what inference assumes of the original, unless the rewritten model records it.
        self.assumed = conditions_of(shapes.facts, STATED)
        self.assumed += self._pinned(pins)
        meanings = {each.new: each.old for each in reversed(axes) if isinstance(each.new, str)}
        in_branches: list[Condition] = []
        for basis, text in Metadata.read(rewritten).assumptions:
            conditions = self.assumed if basis in BINDING else in_branches
            conditions += _parsed(text, {**meanings, **shapes.input_dims})
        self.branches = BranchAssumptions(shapes, in_branches)
        self.rejected: set[Region] = set()  # The original has failed on all sizes that were tried in these.

    @cached_property
    def search(self) -> SizeSearch:
        return SizeSearch(self.shapes, self.assumed)

    def sizes_of(self, feed: Feed) -> Sizes:
        """Return the sizes of a user's feed, which must keep to the dims' names and to the assumptions."""
        axes = []
        shapes = array_shapes(feed)
        for value, dims in self.inputs.items():
            for dim, size in zip(dims or (), shapes.get(value.name or "", ())):
                axes.append((value.name, dim, size))
        sizes = named_sizes((dim, size) for _, dim, size in axes)
        for name, dim, size in axes:
            if evaluate((equals(dim, size),), sizes) is False:
                raise SymdimsError(f"input {name!r} has {dim}={size}, but other axes make it {size_at(dim, sizes)}")
        for condition in self.assumed:
            if evaluate(condition, sizes) is False:
                raise SymdimsError(f"the rewritten model assumes {show_condition(condition)}{self._advice(sizes)}")
        return sizes

    def objection(self, sizes: Sizes) -> str | None:
        """Say which constraint of the original `sizes` break, and what to take instead."""
        constraints = simplest_constraints(self.shapes.facts, self.shapes.input_dims)
        for constraint in violated(constraints, sizes):
            return f"the model needs {constraint}{self._advice(sizes)}"
        return None

    def narrowing(self) -> str | None:
        """Name an input axis that the rewritten model fixes, although nothing says that it has only that size."""
        table = self.shapes.table().fork()
        for condition in self.assumed:
            table.learn(condition)
        for name, axis, old, new in self.fixed:
            if isinstance(new, int) and not table.equal(old, new):
                change = f"fixes axis {axis} of input {name!r} to {new}"
                return f"the rewritten model {change}, where the original takes {old}"
        return None

    def meanings_of(self, rewritten: Inference) -> dict[str, Dim]:
        """Return what each input dim of the rewritten model is in the original, which may call it otherwise."""
        originals = {value.name: dims for value, dims in self.inputs.items()}
        meanings: dict[str, Dim] = {}
        for value in rewritten.model.graph.inputs:
            for old, new in zip(originals.get(value.name) or (), input_shape(rewritten, value) or ()):
                name = name_of(new)
                if name is not None:
                    meanings.setdefault(name, old)
        return meanings

    def _advice(self, sizes: Sizes) -> str:
        names = {name: symbol(name) for name in self.search.names}
        advice = ValidSizes(names, [*self.assumed, *self.search.demanded]).advice(sizes)
        return f", which is false {at_sizes(sizes)}" + (advice and f"; {advice}")

    def _axes(self, rewritten: ir.Model) -> Iterator[_InputAxis]:
        declared = {value.name: declared_dims(value) for value in rewritten.graph.inputs}
        for value in (*self.inputs, *self.overridable):
            pairs = zip(input_shape(self.shapes, value) or (), declared.get(value.name) or ())
            for axis, (old, new) in enumerate(pairs):
                yield _InputAxis(value.name, axis, old, new)

    def _pinned(self, pins: Mapping[str, int] | None) -> list[Condition]:
        if pins is None:
            return [(equals(old, new),) for _, _, old, new in self.fixed if isinstance(new, int)]
        meanings = self.shapes.input_dims
        for name in pins:
            if name not in meanings:
                raise SymdimsError(f"{name!r} is not an input dim; {list_dims(meanings)}")
        return [(equals(meanings[name], size),) for name, size in pins.items()]


class BranchAssumptions:
    """These assumptions bind only the inputs on which some branch or loop body of the original runs.

    Whether a body runs can depend on values, so the original itself is made to fail where it runs
    against an assumption. The metadata does not name the body. It is the one for which inference
    assumes the same, or else any that reads a tensor with those dims.
    """

    def __init__(self, shapes: Inference, conditions: Sequence[Condition]) -> None:
        self.conditions = conditions
        self._numbers: dict[BodyKey, list[int]] = {}  # The key of the main graph is ().
        places = body_keys(shapes.model.graph)
        for number, condition in enumerate(conditions):
            owners = [place for body, place in places.items() if _assumes(shapes, body, condition)]
            if not owners:
                owners = [place for body, place in places.items() if _may_assume(shapes, body, condition)]
            for place in owners or [()]:
                self._numbers.setdefault(place, []).append(number)

    def broken(self, sizes: Mapping[str, int]) -> list[Condition]:
        return [condition for condition in self.conditions if evaluate(condition, sizes) is False]

    def inputs(self, broken: Sequence[Condition]) -> Feed:
        """Return the further inputs of an `enforcing` copy, which then fails where it needs one of `broken`."""
        return {_index(n): np.array(condition in broken, np.int64) for n, condition in enumerate(self.conditions)}

    def enforcing(self, proto: onnx.ModelProto) -> None:
        """Each body looks up an index in a table of one row. Unoptimized, ONNX Runtime runs such unread nodes."""
        checks = [(proto.graph, number) for number in self._numbers.get((), [])]
        for node in nodes(proto):
            for attribute in node.attribute:
                for number in self._numbers.get((attribute.name, *node.output), []):
                    checks.append((attribute.g, number))
        row = onnx.numpy_helper.from_array(np.zeros(1, np.float32))
        for count, (body, number) in enumerate(checks):
            table = f"{PREFIX}table{count}"
            body.node.append(make_node("Constant", [], [table], value=row))
            body.node.append(make_node("Gather", [table, _index(number)], [f"{table}/row"]))
        for number in range(len(self.conditions)):
            proto.graph.input.append(onnx.helper.make_tensor_value_info(_index(number), onnx.TensorProto.INT64, []))


def shape_at(dims: Sequence[Dim], sizes: Sizes) -> tuple[int, ...]:
    return tuple(max(size_at(dim, sizes) or 0, 0) for dim in dims)


def translated(relations: Sequence[Relation], meanings: Mapping[str, Dim]) -> tuple[Relation, ...]:
    """Replace the names in `relations` by their meanings. The result is empty if one has no meaning."""
    if not names_of(tuple(relations)) <= meanings.keys():
        return ()
    try:
        return substituted(tuple(relations), meanings)
    except ArithmeticError:
        return ()


def _parsed(text: str, meanings: Mapping[str, Dim]) -> list[Condition]:
    """Parse stored conditions. A condition is left out if another tool has since renamed its dims."""
    try:
        conditions = [translated(condition, meanings) for condition in parse_conditions(text, meanings)]
    except (ParseError, ZeroDivisionError):
        return []
    return list(filter(None, conditions))


def _index(number: int) -> str:
    return f"{PREFIX}broken{number}"


def _assumes(shapes: Inference, body: ir.Graph, condition: Condition) -> bool:
    scope = shapes.scope(body)
    has_assumed = any(fact.basis is Basis.BRANCH for fact in scope.facts.values())
    return has_assumed and any(scope.table.decide(relation) for relation in condition)


def _may_assume(shapes: Inference, body: ir.Graph, condition: Condition) -> bool:
    """True if `body` reads tensors with these dims, and is not there for the very case that `condition` excludes."""
    if all(shapes.table(body).decide(relation) is False for relation in condition):
        return False
    read: set[Dim] = set()
    for node in body:
        for value in given_inputs(node):
            read.update(shapes[value].shape or ())
    return any(symbols(dim) & condition_symbols(condition) for dim in read)

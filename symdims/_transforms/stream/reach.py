"""Derive how far each tensor reaches along the streamed dim, node by node. The model is only read."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import onnx_ir as ir

from symdims._algebra.expr import Atom, Dim, Expr, exact_quotient, maximum, minimum, substitute, symbol
from symdims._errors import SymdimsError
from symdims._graph.walks import SIZE_READERS, is_used, op_name, read_by, subgraphs
from symdims._inference.declared import declared_dim
from symdims._ops.axis_maps import Factor, FollowedFactor, factor_of, locate
from symdims._ops.tensor import Real, Tensor
from symdims._rewriter.context import GraphFacts, operand, operands
from symdims._rewriter.matching import padded
from symdims._rewriter.plan import Operand
from symdims._rewriter.value_ranges import ZERO
from symdims._transforms.mask_proof import MaskProver, PaddingMask, elements
from symdims._transforms.stream.timeline import Clock, NotStreamable, Recipe, Span, Spans, TimeAxis, Timeline
from symdims._transforms.stream.trends import plain_count

if TYPE_CHECKING:
    from symdims._transforms.stream.step import StepBuilder

StreamRule: TypeAlias = Callable[["Reach", ir.Node], Recipe | None]
RULES: dict[str, list[StreamRule]] = defaultdict(list)
# The original holds a score for each pair of positions, which would take terabytes beyond this length.
_LONGEST_ATTENTION = 1 << 20
# The rules derive these operands anew. In any other, a length would become that of the piece.
_SIZE_OPERANDS = {
    "ConstantOfShape": (0,),
    "Gather": (1,),
    "Pad": (1,),
    "Range": (0, 1, 2),
    "Reshape": (1,),
    "Resize": (3,),
    "Slice": (1, 2),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), (4,)),
}
# Several rules refuse a node for these reasons. The braces stand for the streamed dim.
FROM_THE_END = "counts positions from the end of {}"
MIXES_POSITIONS = "mixes the positions along {}, and may read later ones"
READS_PADDING = "reads padded positions, where attention has looked at later ones"
TOTAL_LENGTH = "depends on the total length of {}"
_SPREADS_SUMMARY = "gives each position something that depends on all of {}"


def stream_rule(*ops: str) -> Callable[[StreamRule], StreamRule]:
    """Register a rule for nodes that are not parallel along the dim.

    It returns None if the node is not of its kind, and raises NotStreamable to give its own reason.
    """

    def register(rule: StreamRule) -> StreamRule:
        for op in ops:
            RULES[op].append(rule)
        return rule

    return register


def symbols_in(tensor: Tensor) -> set[Atom]:
    """Return the names that the known elements of a tensor depend on."""
    found: set[Atom] = set()
    for element in tensor.elements or ():
        formulas = element[:2] if isinstance(element, Real) else [element]
        found.update(*(formula.symbols for formula in formulas if isinstance(formula, Expr)))
    return found


class Links(NamedTuple):
    """This says what a node does with each time axis of its operands."""

    parallel: list[FollowedFactor]
    mixed: list[tuple[int, TimeAxis]]  # Each comes with the position of its operand.


class Reach:
    """Holds a timeline for each tensor that depends on the streamed dim, and a recipe for its node.

    Sizes have none: a rule reads their formulas, and the step computes the sizes that it needs anew.
    """

    def __init__(self, facts: GraphFacts, name: str) -> None:
        self.facts = facts
        self.name = name
        self.dim = symbol(name)
        self.clock = Clock(self.dim, self.dim)  # That of the inputs.
        self.timelines: dict[ir.Value, Timeline] = {}
        self.recipes: dict[ir.Node, Recipe] = {}
        self.rows: dict[ir.Value, Factor] = {}  # Where a tensor has the batch, if that is known.
        self.inputs: dict[ir.Value, int] = {}  # The axis of each streamed input.
        self.batch: Dim = 1
        self._provers: dict[tuple[PaddingMask | None, Dim], MaskProver] = {}
        self.outputs: dict[ir.Value, int | None] = {}  # The axis along which each output is joined.
        self.mixing: list[ir.Node] = []  # These read other positions of the streamed data.

    def derive(self) -> None:
        """Walk the model. Raise SymdimsError unless all of it can be streamed."""
        graph = self.facts.model.graph
        self._find_inputs()
        for node in graph:
            self._visit(node)
        self.outputs = {value: self._output_axis(value) for value in graph.outputs}

    def refusal(self, node: ir.Node, reason: str) -> NotStreamable:
        return NotStreamable(node, reason.format(self.name))

    def mentions(self, dims: Iterable[object]) -> bool:
        """Return whether one of these dims depends on the length of the streamed dim."""
        return any(isinstance(dim, Expr) and self.dim.atom in dim.symbols for dim in dims)

    def is_length(self, value: ir.Value | None) -> bool:
        """Return whether `value` is a size that depends on the total length."""
        return value is not None and self.dim.atom in symbols_in(self.facts[value])

    def computes_sizes(self, node: ir.Node) -> bool:
        """Return whether the results of `node` follow from shapes alone. Inference also names elements of data."""
        for value in filter(is_used, node.outputs):
            if self.facts[value].elements is None:
                return False
            names = {atom.name for atom in symbols_in(self.facts[value])}
            if node.op_type not in SIZE_READERS and not names <= self.facts.inferred.input_dims.keys():
                return False
        return True

    def at(self, formula: Dim, count: Dim) -> Dim:
        """Return a formula of the streamed dim for an input of `count` positions."""
        return substitute(formula, {self.name: count})

    def whole_axis(self, node: ir.Node, value: ir.Value) -> tuple[int, Clock]:
        """Return the one axis of `value` that runs along the dim, for a node that mixes its positions."""
        timeline = self.timelines.get(value)
        if timeline is not None and timeline.padding is not None:
            raise self.refusal(node, READS_PADDING)
        if timeline is not None and len(timeline.axes) == 1:
            (own,) = timeline.axes
            axis, outer, inner = self.place(value, own)
            if outer == 1:
                return axis, Clock(own.factor.size * inner, own.ready * inner)
        raise NotStreamable(node, f"mixes an axis that does not simply run along {self.name}")

    def along(self, value: ir.Value, axis: int, ready: Dim) -> Timeline:
        """Return the timeline of a result whose `axis` has `ready` final positions."""
        return Timeline((TimeAxis(factor_of(self.facts.dims(value), axis), ready),))

    def place(self, value: ir.Value, axis: TimeAxis) -> tuple[int, Dim, Dim]:
        """Return the axis of `value` that holds a time axis, and the sizes outside and inside of that."""
        place = locate(self.facts.dims(value), axis.factor)
        assert place is not None
        return place

    def new_axes(self, node: ir.Node, axes: Iterable[int]) -> list[TimeAxis]:
        """Describe axes of the node's result that no operand has, and that only grow at their end."""
        dims = self.facts.dims(node.outputs[0])
        found = []
        for axis in axes:
            length = dims[axis]
            if not self.mentions([length]):
                raise NotStreamable(node, f"makes an axis whose length is no known formula of {self.name}")
            if not self.facts.table.at_least(self.at(length, self.dim + 1), length):
                raise NotStreamable(node, f"makes an axis that may shrink as {self.name} grows")
            ready = length if length == self.dim else maximum(length, 0)
            found.append(TimeAxis(factor_of(dims, axis), ready))
        return found

    def links(self, node: ir.Node) -> Links:
        axes = self.facts.axes(node)
        links = Links([], [])
        for index, value in enumerate(node.inputs):
            if value not in self.timelines:
                continue
            for axis in self.timelines[value].axes:
                if any(link.inputs[index] == axis.factor for link in links.parallel):
                    continue  # An earlier operand has led here.
                followed = axes and axes.follow(axes.inputs[index], axis.factor)
                if not followed or not self._is_parallel(node, followed):
                    links.mixed.append((index, axis))
                elif followed not in links.parallel:
                    links.parallel.append(followed)
        return links

    def parallel(self, node: ir.Node, links: Sequence[FollowedFactor], added: Sequence[TimeAxis] = ()) -> Recipe:
        """Return the recipe that runs `node` itself on the parts of its operands that `links` lead to.

        Any other time axis of an operand is read with its past, up to the end of the first link.
        The result also has the axes `added`.
        """
        operands = [self.timelines[value] for value in node.inputs if value in self.timelines]
        readies = [self._ready(node, link) for link in links]
        if readies:  # A query also waits for the key and the value of its own position.
            for index, axis in self.links(node).mixed:
                if not self.timelines[operand(node, index)].is_positional:
                    readies[0] = minimum(readies[0], axis.ready)
        is_positional = all(timeline.is_positional for timeline in operands)
        padding = self.padding_of(node)
        timelines = []
        for index in range(len(node.outputs)):
            factors = [link.outputs[index] for link in links]
            axes = [TimeAxis(factor, ready) for factor, ready in zip(factors, readies) if factor]
            timelines.append(Timeline((*axes, *added), is_positional, padding))

        def build(step: StepBuilder, spans: Spans) -> Sequence[Operand]:
            inputs: list[Operand | None] = list(node.inputs)
            for index, value in enumerate(node.inputs):
                if value in self.timelines:
                    linked = {link.inputs[index]: span for link, span in zip(links, spans)}
                    own = self.timelines[value].axes
                    wanted = [linked.get(axis.factor) or Span(spans[0].clock, True) for axis in own]
                    inputs[index] = step.read(value, *wanted)
            return step.rebuilt(node, inputs, spans)

        return Recipe(timelines, build)

    def padding_of(self, node: ir.Node) -> PaddingMask | None:
        """Return the mask at whose padded positions an operand of `node` may differ from the original's."""
        masks = {self.timelines[value].padding for value in node.inputs if value in self.timelines} - {None}
        if len(masks) > 1:
            raise NotStreamable(node, "joins tensors that have different padding masks")
        return next(iter(masks), None)

    def prover(self, mask: PaddingMask | None, length: Dim) -> MaskProver:
        """Return the prover for an axis of this length, which a prefix or a rate makes longer than the input.

        It takes `mask` to mark the padded positions, or with None all to be real.
        """
        if (mask, length) not in self._provers:
            self._provers[mask, length] = MaskProver(self.facts, mask, (), longest=(length, _LONGEST_ATTENTION))
        return self._provers[mask, length]

    def _without_zeroed_padding(self, value: ir.Value, timeline: Timeline) -> Timeline:
        """Where the model sets the padded positions to 0, both models agree at them again."""
        node = value.producer()
        if timeline.padding is None or len(timeline.axes) != 1 or node is None or node.op_type not in ("Mul", "Where"):
            return timeline
        positions = timeline.axes[0].factor
        at_padding = elements(row=self.rows.get(value), padded=positions)
        if self.prover(timeline.padding, positions.size).range_of(value, at_padding) != ZERO:
            return timeline
        return dataclasses.replace(timeline, padding=None)

    def _find_inputs(self) -> None:
        facts = self.facts
        for value in facts.model.graph.inputs:
            if facts[value].shape is None:
                continue
            dims = facts.dims(value)
            named = [axis for axis, dim in enumerate(value.shape or ()) if declared_dim(dim) == self.name]
            growing = [axis for axis, dim in enumerate(dims) if self.mentions([dim])]
            if not named and not growing:
                continue
            if len(growing) > 1:
                raise SymdimsError(f"the input {value.name!r} has it on more than one axis")
            if named != growing or dims[named[0]] != self.dim:
                raise SymdimsError(
                    f"the model ties it to another size, at the input {value.name!r}; "
                    "if two dims are the same, give them one name"
                )
            self.inputs[value] = named[0]
            self.timelines[value] = self.along(value, named[0], self.dim)
            self._note_batch(value, 1 if named == [0] else 0)
        if not self.inputs:
            raise SymdimsError("no input has an axis of just that name")

    def _note_batch(self, value: ir.Value, axis: int) -> None:
        dims = self.facts.dims(value)
        if axis < len(dims) and dims[axis] != 1 and self.batch in (1, dims[axis]):
            self.batch = dims[axis]
            self.rows[value] = factor_of(dims, axis)

    def _visit(self, node: ir.Node) -> None:
        results = [value for value in node.outputs if is_used(value)]
        read = read_by(node)
        streamed = [self.timelines[value] for value in read if value in self.timelines]
        if self.computes_sizes(node) or (not streamed and self._only_combines_formulas(node)):
            return
        if not streamed and not any(map(self.is_length, read)):
            return
        if subgraphs(node):
            raise NotStreamable(node, f"has a subgraph that depends on {self.name}")
        if any(self.facts[value].shape is None for value in results):
            raise NotStreamable(node, f"depends on {self.name}, and the rank of its result is unknown")
        if any(timeline.axes for timeline in streamed) and not all(timeline.axes for timeline in streamed):
            raise self.refusal(node, _SPREADS_SUMMARY)

        recipe = self._recipe(node)
        self.recipes[node] = recipe
        self._follow_batch(node)
        for value, timeline in zip(node.outputs, recipe.timelines):
            if is_used(value):
                self._check_dims(node, value, timeline)
                self.timelines[value] = self._without_zeroed_padding(value, timeline)

    def _only_combines_formulas(self, node: ir.Node) -> bool:
        """A new name for an element, as for `int(sqrt(seq))`, would hide that it depends on the length."""
        known = {atom for value in read_by(node) for atom in symbols_in(self.facts[value])}
        results = [self.facts[value] for value in node.outputs]
        return all(result.elements is not None and symbols_in(result) <= known for result in results)

    def _recipe(self, node: ir.Node) -> Recipe:
        links = self.links(node)
        axes = self.facts.axes(node)
        target = axes.spec.target if axes else None
        lengths = {index for index, value in enumerate(node.inputs) if index != target and self.is_length(value)}
        if not links.mixed and not lengths:
            return self.parallel(node, links.parallel, self._repeated_axes(node))
        if not lengths.issubset(_SIZE_OPERANDS.get(node.op_type, ())):
            raise self.refusal(node, TOTAL_LENGTH)
        for rule in RULES.get(op_name(node), ()) if self.facts.kind(node) else ():
            recipe = rule(self, node)
            if recipe is not None:
                if any(not self.timelines[operand(node, index)].is_positional for index, _ in links.mixed):
                    self.mixing.append(node)
                return recipe
        if links.mixed:
            raise self.refusal(node, MIXES_POSITIONS)
        raise self.refusal(node, TOTAL_LENGTH)

    def _repeated_axes(self, node: ir.Node) -> list[TimeAxis]:
        """Return the time axes along which an Expand or a Tile repeats a single position."""
        source = node.inputs[0]
        if node.op_type not in ("Expand", "Tile") or source is None:
            return []
        dims = self.facts.dims(node.outputs[0])
        before = padded(self.facts.dims(source), len(dims))
        axes = [axis for axis, dim in enumerate(dims) if before[axis] == 1 and self.mentions([dim])]
        if axes and source in self.timelines and not self.timelines[source].axes:
            raise self.refusal(node, _SPREADS_SUMMARY)
        return self.new_axes(node, axes)

    def _is_parallel(self, node: ir.Node, followed: FollowedFactor) -> bool:
        for value, factor in zip(node.outputs, followed.outputs):
            if is_used(value) and (factor is None or locate(self.facts.dims(value), factor) is None):
                return False
        for source, factor in zip(node.inputs, followed.inputs):
            if factor is not None and self._axis_at(source, factor) is None:
                return False
        return True

    def _axis_at(self, value: ir.Value | None, factor: Factor) -> TimeAxis | None:
        axes = self.timelines[value].axes if value in self.timelines else ()
        return next((axis for axis in axes if axis.factor == factor), None)

    def _ready(self, node: ir.Node, link: FollowedFactor) -> Dim:
        """Return how many positions of the result are final.

        A position of the result is final when it is so in every operand. Positions never keep it waiting.
        """
        readies: dict[bool, list[Dim]] = {False: [], True: []}
        for value, factor in zip(node.inputs, link.inputs):
            axis = factor and self._axis_at(value, factor)
            if value is not None and axis is not None:
                readies[self.timelines[value].is_positional].append(axis.ready)
        distinct = set(readies[False] or readies[True])
        if len(distinct) == 1:
            return distinct.pop()
        return plain_count(minimum(*distinct), self.dim)

    def _check_dims(self, node: ir.Node, value: ir.Value, timeline: Timeline) -> None:
        """Apart from its time axes, a result must have the same size for any length."""
        rest: list[Dim | None] = list(self.facts.dims(value))
        for axis in timeline.axes:
            index = self.place(value, axis)[0]
            dim = rest[index]
            rest[index] = None if dim is None else exact_quotient(dim, axis.factor.size)
        if None in rest or self.mentions(rest):
            raise NotStreamable(node, f"has a result whose layout depends on the total length of {self.name}")

    def _follow_batch(self, node: ir.Node) -> None:
        axes = self.facts.axes(node)
        for index, value in enumerate(node.inputs):
            if value not in self.rows:
                continue
            followed = axes and axes.follow(axes.inputs[index], self.rows[value])
            if followed and followed.is_parallel:
                found = {result: factor for result, factor in zip(node.outputs, followed.outputs) if factor}
            elif self._stacks_batches(node, self.rows[value]):
                found = dict.fromkeys(node.outputs, self.rows[value])
            else:
                found = {}
            for result, factor in found.items():
                self.rows.setdefault(result, factor)
            # An earlier operand may have put its rows on another axis, which pairs each row with all others.
            keeps_rows = bool(found) and all(self.rows[result] == factor for result, factor in found.items())
            if not keeps_rows and self.timelines[value].padding is not None:
                raise NotStreamable(node, "mixes the rows of the batch, and so reads the padded positions of others")

    def _stacks_batches(self, node: ir.Node, rows: Factor) -> bool:
        """TensorFlow models stack one batch for each head along the first axis, and split them again."""
        if node.op_type not in ("Concat", "Split") or node.attributes.get_int("axis", 0) != 0:
            return False
        if node.op_type == "Concat" and any(self.rows.get(value) != rows for value in operands(node)):
            return False
        return all(locate(self.facts.dims(value), rows) for value in node.outputs)

    def _output_axis(self, value: ir.Value) -> int | None:
        """Return the axis along which the caller joins the pieces of an output, if there is one."""
        timeline = self.timelines.get(value)
        if timeline is None or not timeline.axes:
            return None
        axis, outer, _ = self.place(value, timeline.axes[0])
        if len(timeline.axes) > 1 or outer != 1:
            raise SymdimsError(f"the output {value.name!r} does not grow at the end of one axis; keep only the others")
        return axis

"""This is the result of inference, as passes and reports query it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import TypeVar, cast

import onnx_ir as ir

from symdims._algebra.condition import condition_symbols, evaluate, show_condition
from symdims._algebra.expr import Atom
from symdims._errors import SymdimsError
from symdims._graph.walks import op_name, subgraphs
from symdims._inference.assumptions import Contradiction, Metadata, UserAssumptions, establish, list_dims
from symdims._inference.declared import constant_of
from symdims._inference.decoding import DecodedNode
from symdims._inference.engine import Engine
from symdims._inference.facts import NONEMPTY_BASES, Basis, Fact, ShapeConflict
from symdims._inference.scope import Scope
from symdims._inference.table import EquivalenceTable
from symdims._ops.axis_maps import AxisMap, build_map
from symdims._ops.op import Inputs, Invalid, Op
from symdims._ops.registry import operator_of
from symdims._ops.tensor import UNKNOWN, Info, Tensor, UnknownRank
from symdims._sizes.valid_sizes import BINDING, ValidSizes, broken_constraint, conditions_of

Answer = TypeVar("Answer")


class Inference:
    """An inference holds what is known about every value of `model`, whose graphs must be sorted.

    The model is only read.

    Each claim holds on every run that meets the `facts`. For `y = Concat(x, x, axis=0)` with `x: [n, 4]`,
    `inferred[y].shape` is `(2*n, 4)`. A rewrite keeps the result current by calling `update` for each new node.

    Attributes:
        input_dims: What each input dim name means, in order: itself, or a formula of the others.
        origins: Where each symbol that is no input dim first appears.
    """

    def __init__(self, model: ir.Model, user_assumptions: UserAssumptions | None = None) -> None:
        self.model = model
        self.user_assumptions = user_assumptions or UserAssumptions()
        self.metadata = Metadata.read(model)
        self.rule_failures: dict[ir.Node, str] = {}  # the nodes on which a rule has a bug
        try:
            self._infer()
        except Contradiction as error:
            raise SymdimsError(f"{error}; {self._advice() or list_dims(self.input_dims)}") from None

    def _infer(self) -> None:
        """Run the engine, and start over if it learned too late of a faulty rule or of a dim that is tested."""
        tested: set[Atom] = set()
        while True:
            failure_count, tested_before = len(self.rule_failures), set(tested)
            self._start_engine(self.metadata, tested).run()
            assumed: set[Atom] = set()
            for fact in self.facts:
                if fact.basis in NONEMPTY_BASES:
                    assumed.update(condition_symbols(fact.condition))
                    if self._decides_control_flow(fact.node):
                        tested.update(condition_symbols(fact.condition))
            if failure_count == len(self.rule_failures) and assumed.isdisjoint(tested - tested_before):
                break
        self._refuse_contradiction()
        self._refuse_broken_constraint()

    def _start_engine(self, stored: Metadata, tested: set[Atom]) -> Engine:
        """Replace the engine by one that knows only the inputs, the pins and the assumptions."""
        engine = self._engine = Engine(self.model, self.user_assumptions.allow_empty, self.rule_failures, tested)
        self.input_dims = engine.inputs.meanings
        self.origins = engine.fresh.origins
        establish(self.user_assumptions, stored, self.input_dims, engine.scope)
        return engine

    @property
    def facts(self) -> list[Fact]:
        """The facts are the assumptions, and the demands of the nodes that always run."""
        return list(self._engine.scope.facts.values())

    @property
    def conflicts(self) -> list[ShapeConflict]:
        """These nodes always run, and cannot. A branch that cannot run is no fault."""
        return list(self._engine.scope.conflicts.values())

    @property
    def from_declaration(self) -> list[ir.Value]:
        """The shapes of these values are believed, not derived."""
        return list(self._engine.declared.believed)

    def has_walked(self, graph: ir.Graph | None) -> bool:
        """Return whether `graph` was inferred. The subgraph of an operator without a rule is not."""
        return graph in self._engine.scopes

    def scope(self, graph: ir.Graph | None = None) -> Scope:
        """Return the facts that hold inside `graph`, which is the main graph by default."""
        return self._engine.scopes.get(self.model.graph if graph is None else graph, self._engine.scope)

    def table(self, graph: ir.Graph | None = None) -> EquivalenceTable:
        return self.scope(graph).table

    def info(self, value: ir.Value) -> Info:
        return self._engine.info(value, self._engine.frame) or UNKNOWN

    def __getitem__(self, value: ir.Value) -> Tensor:
        """Return what is known of `value` as a tensor. For a sequence that is nothing."""
        frame = self._engine.frame
        info = frame.infos.get(value) or self._engine.info(value, frame)
        return info if isinstance(info, Tensor) else UNKNOWN

    def input_infos(self, node: ir.Node) -> Inputs:
        return [None if value is None else self.info(value) for value in node.inputs]

    def stored(self, value: ir.Value) -> ir.TensorProtocol | None:
        """Return the tensor that the model holds for `value`, unless a caller may override it."""
        node = value.producer()
        if node is None:
            return constant_of(value, self.model.ir_version)
        if node.op_type != "Constant" or node.domain or "value" not in node.attributes:
            return None
        # `as_tensor` checks a protocol, which is slow.
        return cast("ir.TensorProtocol", node.attributes["value"].value)

    def decoded(self, node: ir.Node) -> DecodedNode:
        return self._engine.frame.decoded[node]

    def decode(self, decoder: Callable[..., Answer], node: ir.Node) -> Answer | None:
        """Call a function beside the shape rules, such as `permutation`, on `node`. Return None if it cannot tell."""
        decoded = self.decoded(node)
        op = Op(node, decoded.attributes, decoded.version, self.scope(node.graph))
        try:
            return decoder(op, *[value and self[value] for value in node.inputs])
        except (Invalid, UnknownRank, TypeError):  # A node with surplus inputs raises the last.
            return None

    def axis_map(self, node: ir.Node) -> AxisMap | None:
        """Return what `node` does along each axis, or None if it must be taken to mix them all."""
        describe = operator_of(node).axis_map
        scope = self.scope(node.graph)
        if describe is None or node in self.rule_failures or node.outputs[0] in scope.conflicts:
            return None
        outputs = [self[value] for value in node.outputs]

        def build(op: Op, *inputs: Tensor | None) -> AxisMap | None:
            return build_map(op, describe(op, [outputs[0], *inputs]), inputs, outputs)

        memo = scope.memo
        key = (AxisMap, self.decoded(node).signature, *self.input_infos(node), *outputs)
        if key not in memo:
            memo[key] = self.decode(build, node)
        return cast("AxisMap | None", memo[key])

    @property
    def shapes_at_load(self) -> dict[ir.Value, list[int | None]]:
        """A runtime knows these sizes at load. A value whose rank it does not know is missing."""
        return self._engine.shapes_at_load

    def taken_branch(self, node: ir.Node) -> ir.Graph | None:
        """Return the branch that runs, if `node` is an If whose condition is decided."""
        if op_name(node) != "If" or node.inputs[0] is None:
            return None
        flag = self[node.inputs[0]].fill
        if not isinstance(flag, int):
            return None
        return node.attributes["then_branch" if flag else "else_branch"].as_graph()

    def walked_subgraphs(self, node: ir.Node) -> list[ir.Graph]:
        """Return the subgraphs of `node` that are inferred."""
        scopes = self._engine.scopes
        if len(scopes) == 1:  # Most models have no subgraphs.
            return []
        if node in self._engine.frame.calls:  # A graph that is passed to a function runs inside that call.
            return []
        return [graph for graph in subgraphs(node) if graph in scopes]

    def live_subgraphs(self, node: ir.Node) -> list[ir.Graph]:
        """Return the subgraphs of `node` that are inferred and may run."""
        walked = self.walked_subgraphs(node)
        if walked:
            branch = self.taken_branch(node)
            if branch is not None:
                return [branch]
        return walked

    def nodes(self, graph: ir.Graph, *, live_only: bool) -> Iterator[ir.Node]:
        """Yield the nodes of `graph` and of its inferred subgraphs, or only of those that may run."""
        subgraphs_of = self.live_subgraphs if live_only else self.walked_subgraphs
        for node in graph:
            yield node
            for subgraph in subgraphs_of(node):
                yield from self.nodes(subgraph, live_only=live_only)

    def inside(self, node: ir.Node) -> Inference | None:
        """Return what is known in the body of the model's own function, in the call that `node` makes."""
        frame = self._engine.frame.calls.get(node)
        if frame is None:
            return None
        view = copy.copy(self)
        view._engine = copy.copy(self._engine)
        view._engine.frame, view._engine.scopes = frame, frame.scopes
        return view

    def update(self, node: ir.Node) -> None:
        """Infer a node that a rewrite has added."""
        self._engine.visit(node, self._engine.frame, self.scope(node.graph))

    def _decides_control_flow(self, node: ir.Node | None) -> bool:
        """Return whether elements that were assumed for `node`, such as the maximum of ones, reach a condition."""
        if node is None or not node.op_type.startswith("Reduce"):
            return False
        reached = list(node.outputs)
        for value in reached:
            if self[value].fill is None:
                continue
            for user in value.consumers():
                if user.op_type in ("If", "Loop") and self[value].dtype is ir.DataType.BOOL:
                    return True
                reached += [output for output in user.outputs if output not in reached]
        return False

    def _refuse_contradiction(self) -> None:
        """Raise an error for a conflict that only the user's assumptions cause."""
        pins = self.user_assumptions.dims
        if not self.conflicts or not (pins or any(fact.basis is Basis.USER for fact in self.facts)):
            return
        unassuming = Engine(self.model, True, dict(self.rule_failures), set())
        unassuming.run()
        for conflict in self.conflicts:
            if conflict.value in unassuming.scope.conflicts:
                continue
            node = conflict.value.producer()
            assert node is not None
            # The best reason is a demand of the node that the pins break, and the next best an undecided one.
            demands = [fact.condition for fact in unassuming.scope.facts.values() if fact.node is node]
            suspects = [each for each in demands if evaluate(each, pins) is False]
            suspects += [each for each in demands if len(each) == 1 and not evaluate(each, pins)]
            reason = conflict.message
            if suspects:
                reason = f"it needs {show_condition(suspects[0])}"
            stated = self._pin_texts()
            stated += [text for basis, text in self.metadata.assumptions if basis is Basis.USER]
            stated += self.user_assumptions.assume
            raise Contradiction(
                f"{', '.join(map(repr, stated))} contradicts the model: "
                f"{node.op_type} {node.name or conflict.value.name!r} cannot run, because {reason}"
            )

    def _refuse_broken_constraint(self) -> None:
        """Raise an error if the pins break a demand of the model without causing a conflict.

        Numbers in place of names can hide a demand, and `... or batch == 0` causes no conflict.
        """
        if self.unpinned is None:
            return
        batches = []
        for value in self.model.graph.inputs:
            dims = self.unpinned[value].shape or ()
            if len(dims) > 1 and not self.user_assumptions.allow_empty:
                batches.append(dims[0])
        broken = broken_constraint(self.unpinned.facts, self.user_assumptions.dims, batches)
        if broken:
            pins = ", ".join(map(repr, self._pin_texts()))
            raise Contradiction(f"{pins} contradicts the model: it needs {show_condition(broken)}")

    def _pin_texts(self) -> list[str]:
        return [f"{name}={size}" for name, size in self.user_assumptions.dims.items()]

    @cached_property
    def unpinned(self) -> Inference | None:
        """This is the inference without the pins. It is None if there are none, or if the assumptions fail alone."""
        if not self.user_assumptions.dims:
            return None
        try:
            return Inference(self.model, replace(self.user_assumptions, dims={}))
        except SymdimsError:
            return None

    def _advice(self) -> str:
        """Return which sizes near the pins would be valid, as the end of an error message."""
        unpinned = self.unpinned
        if unpinned is None:
            return ""
        pins = {name: size for name, size in self.user_assumptions.dims.items() if name in self.input_dims}
        return ValidSizes(unpinned.input_dims, conditions_of(unpinned.facts, BINDING)).advice(pins)

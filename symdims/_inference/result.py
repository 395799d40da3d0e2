"""The result of inference, as passes and reports query it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import TypeVar, cast

import onnx_ir as ir

from symdims._algebra.condition import condition_symbols, evaluate, show_condition
from symdims._algebra.expr import Atom, Dim
from symdims._errors import SymdimsError
from symdims._graph.walks import op_name, subgraphs
from symdims._inference.assumptions import Contradiction, Metadata, UserAssumptions, establish, list_dims
from symdims._inference.declared import constant_of
from symdims._inference.engine import Engine
from symdims._inference.facts import NONEMPTY_BASES, Basis, Fact, Origin, ShapeConflict
from symdims._inference.fallback import disagrees, is_malformed
from symdims._inference.scope import Scope
from symdims._inference.table import EquivalenceTable
from symdims._ops.axis_maps import AxisMap, build_map
from symdims._ops.op import Invalid, Op
from symdims._ops.registry import operator_of
from symdims._ops.tensor import UNKNOWN, VARIES, Info, Tensor, UnknownRank
from symdims._sizes.valid_sizes import BINDING, ValidSizes, broken_constraint, conditions_of

Answer = TypeVar("Answer")


class Inference:
    """What is known about every value of `model`, whose graphs must be sorted. The model is only read."""

    def __init__(self, model: ir.Model, user_assumptions: UserAssumptions | None = None) -> None:
        self.model = model
        self.user_assumptions = user_assumptions or UserAssumptions()
        self.metadata = Metadata.read(model)
        self.rule_failures: dict[ir.Node, str] = {}  # the nodes on which a rule has a bug
        self._malformed: dict[Hashable, bool] = {}  # asking onnx is slow
        try:
            self._infer()
        except Contradiction as error:
            raise SymdimsError(f"{error}; {self._advice() or list_dims(self.input_dims)}") from None

    def _infer(self) -> None:
        tested: set[Atom] = set()
        while True:
            before = len(self.rule_failures), set(tested)
            self._engine = Engine(self.model, self.user_assumptions.allow_empty, self.rule_failures, tested)
            establish(self.user_assumptions, self.metadata, self.input_dims, self._engine.scope)
            self._engine.run()
            nonempty = [fact for fact in self.facts if fact.basis in NONEMPTY_BASES]
            assumed = [condition_symbols(fact.condition) for fact in nonempty]
            tested.update(*(names for fact, names in zip(nonempty, assumed) if self._steers(fact.node)))
            if before[0] == len(self.rule_failures) and all(map((tested - before[1]).isdisjoint, assumed)):
                break
        self._refuse_contradiction()
        self._refuse_broken_constraint()

    @property
    def input_dims(self) -> Mapping[str, Dim]:
        """What each input dim name means, in order: itself, or a formula of the others."""
        return self._engine.inputs.meanings

    @property
    def facts(self) -> list[Fact]:
        """Assumptions, and the demands of nodes that always run."""
        return list(self._engine.scope.facts.values())

    @property
    def conflicts(self) -> list[ShapeConflict]:
        """Among the nodes that always run: a branch that cannot run is no fault."""
        return list(self._engine.scope.conflicts.values())

    @property
    def origins(self) -> Mapping[Atom, Origin]:
        return self._engine.fresh.origins

    @property
    def from_declaration(self) -> list[ir.Value]:
        """The values whose shape is believed, not derived."""
        return list(self._engine.declared.filled)

    def has_walked(self, graph: ir.Graph | None) -> bool:
        """False for the subgraph of an operator without a rule."""
        return graph in self._engine.scopes

    def scope(self, graph: ir.Graph | None = None) -> Scope:
        """The facts that hold inside `graph`; by default, the main graph."""
        return self._engine.scopes.get(self.model.graph if graph is None else graph, self._engine.scope)

    def table(self, graph: ir.Graph | None = None) -> EquivalenceTable:
        return self.scope(graph).table

    def info(self, value: ir.Value) -> Info:
        return self._engine.info(value, self._engine.frame) or UNKNOWN

    def __getitem__(self, value: ir.Value) -> Tensor:
        """What is known of `value` as a tensor; nothing, for a sequence."""
        frame = self._engine.frame
        info = frame.infos.get(value) or self._engine.info(value, frame)
        return info if isinstance(info, Tensor) else UNKNOWN

    def stored(self, value: ir.Value) -> ir.TensorProtocol | None:
        """The tensor that the model holds for `value`, unless a caller may override it."""
        if (node := value.producer()) is None:
            return constant_of(value, self.model.ir_version)
        attribute = node.attributes.get("value") if node.op_type == "Constant" and not node.domain else None
        return None if attribute is None else attribute.value  # `as_tensor` checks a protocol, which is slow

    def decode(self, decoder: Callable[..., Answer], node: ir.Node) -> Answer | None:
        """What a function beside the shape rules, such as `permutation`, reads off a node. None if it cannot tell."""
        decoded = self._engine.frame.decoded[node]
        op = Op(node, decoded.attributes, decoded.version, self.scope(node.graph))
        try:
            return decoder(op, *[value and self[value] for value in node.inputs])
        except (Invalid, UnknownRank, TypeError):  # the last for a node with surplus inputs
            return None

    def axis_map(self, node: ir.Node) -> AxisMap | None:
        mapper = operator_of(node).axis_map
        if mapper is None or node in self.rule_failures:
            return None
        if node.outputs[0] in self.scope(node.graph).conflicts:
            return None
        outputs, memo = [self[value] for value in node.outputs], self.scope(node.graph).memo
        key = (AxisMap, self._engine.frame.decoded[node].signature, *[x and self[x] for x in node.inputs], *outputs)
        if key not in memo:
            memo[key] = self.decode(
                lambda op, *inputs: build_map(op, mapper(op, [outputs[0], *inputs]), inputs, outputs), node
            )
        return cast("AxisMap | None", memo[key])

    def fails_in_branch(self, node: ir.Node) -> bool:
        """Whether `node` cannot run, but need not either."""
        if (scope := self.scope(node.graph)) is self._engine.scope:
            return False
        decoded = self._engine.frame.decoded[node]
        inputs = [None if value is None else self.info(value) for value in node.inputs]
        if (key := (decoded.signature, *inputs)) not in self._malformed:
            self._malformed[key] = not subgraphs(node) and is_malformed(decoded, inputs)
        return self._malformed[key] or any(value in scope.conflicts for value in node.outputs[:1])

    def seen_by_onnx(self, value: ir.Value) -> list[int | None] | None:
        """The sizes of `value` that a runtime knows at load; None if it does not know the rank."""
        return self._engine.seen_by_onnx.get(value)

    def onnx_disagrees(self, node: ir.Node) -> bool:
        inputs = [None if value is None else self.info(value) for value in node.inputs]
        return disagrees(self._engine.frame.decoded[node], inputs, [self[value] for value in node.outputs])

    def onnx_refuses_ranks(self, node: ir.Node) -> bool:
        """Whether the ranks of its inputs alone make onnx object to `node`."""
        tensors = [None if value is None else self[value] for value in node.inputs]
        vague = [x.with_dims([VARIES] * x.rank) if x and x.shape and x.elements is None else x for x in tensors]
        return is_malformed(self._engine.frame.decoded[node], list(vague))

    def taken_branch(self, node: ir.Node) -> ir.Graph | None:
        """Of an If whose condition is decided."""
        flag = self[node.inputs[0]].fill if op_name(node) == "If" and node.inputs[0] else None
        return node.attributes["then_branch" if flag else "else_branch"].as_graph() if isinstance(flag, int) else None

    def walked_subgraphs(self, node: ir.Node) -> list[ir.Graph]:
        scopes = self._engine.scopes
        if len(scopes) == 1:  # as in most models
            return []
        if node in self._engine.frame.calls:  # a graph that is passed to a function runs inside that call
            return []
        return [graph for graph in subgraphs(node) if graph in scopes]

    def live_subgraphs(self, node: ir.Node) -> list[ir.Graph]:
        """Those that are inferred, and that may run."""
        walked = self.walked_subgraphs(node)
        return [branch] if walked and (branch := self.taken_branch(node)) is not None else walked

    def inside(self, node: ir.Node) -> Inference | None:
        """What is known in the body of the model's own function, in the call that `node` makes."""
        if (frame := self._engine.frame.calls.get(node)) is None:
            return None
        view, engine = copy.copy(self), copy.copy(self._engine)
        view._engine, engine.frame, engine.scopes = engine, frame, frame.scopes
        return view

    def update(self, node: ir.Node) -> None:
        """Infer a node that a rewrite has added."""
        self._engine.visit(node, self._engine.frame, self.scope(node.graph))

    def _steers(self, node: ir.Node | None) -> bool:
        """Whether the contents that were assumed for `node`, such as the maximum of ones, reach a condition."""
        reached = [] if node is None or not node.op_type.startswith("Reduce") else list(node.outputs)
        for value in reached:
            for user in value.consumers() if self[value].fill is not None else ():
                if user.op_type in ("If", "Loop") and self[value].dtype is ir.DataType.BOOL:
                    return True
                reached += [output for output in user.outputs if output not in reached]
        return False

    def _refuse_contradiction(self) -> None:
        """A conflict that only the user's premises cause is the user's to resolve."""
        if not self.conflicts or not (
            self.user_assumptions.dims or any(fact.basis is Basis.USER for fact in self.facts)
        ):
            return
        unsteered = Engine(self.model, True, dict(self.rule_failures), set())
        unsteered.run()
        for conflict in self.conflicts:
            if conflict.value not in unsteered.scope.conflicts:
                node = conflict.value.producer()
                assert node is not None
                pins = [f"{name}={size}" for name, size in self.user_assumptions.dims.items()]
                stored = [text for basis, text in self.metadata.assumptions if basis is Basis.USER]
                own = [fact.condition for fact in unsteered.scope.facts.values() if fact.node is node]
                broken = [each for each in own if evaluate(each, self.user_assumptions.dims) is False]
                possible = [each for each in own if len(each) == 1 and not evaluate(each, self.user_assumptions.dims)]
                demands = [*map(show_condition, broken or possible)]
                raise Contradiction(
                    f"{', '.join(map(repr, [*pins, *stored, *self.user_assumptions.assume]))} contradicts the model: "
                    f"{node.op_type} {node.name or conflict.value.name!r} cannot run, because "
                    f"{f'it needs {demands[0]}' if demands else conflict.message}"
                )

    def _refuse_broken_constraint(self) -> None:
        """Numbers in place of names can hide a demand, and `... or batch == 0` causes no conflict."""
        if (unpinned := self.unpinned) is not None:
            shapes = [unpinned[value].shape or () for value in self.model.graph.inputs]
            batches = [dims[0] for dims in shapes if len(dims) > 1 and not self.user_assumptions.allow_empty]
            if broken := broken_constraint(unpinned.facts, self.user_assumptions.dims, batches):
                pins = ", ".join(repr(f"{name}={size}") for name, size in self.user_assumptions.dims.items())
                raise Contradiction(f"{pins} contradicts the model: it needs {show_condition(broken)}")

    @cached_property
    def unpinned(self) -> Inference | None:
        """None without pins, or if the assumptions are at fault by themselves."""
        try:
            return (
                Inference(self.model, replace(self.user_assumptions, dims={})) if self.user_assumptions.dims else None
            )
        except SymdimsError:
            return None

    def _advice(self) -> str:
        if (unpinned := self.unpinned) is None:
            return ""
        pins = {name: size for name, size in self.user_assumptions.dims.items() if name in self.input_dims}
        return ValidSizes(unpinned.input_dims, conditions_of(unpinned.facts, BINDING)).advice(pins)

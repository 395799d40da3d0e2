"""The result of inference, as passes and reports query it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import onnx_ir as ir

from symdims import _validation
from symdims._algebra.expr import Atom, Dim
from symdims._errors import SymdimsError
from symdims._inference.engine import Engine
from symdims._inference.facts import Basis, Conflict, Fact, Origin
from symdims._inference.names import NamePool
from symdims._inference.premises import Metadata, Premises, establish, list_dims
from symdims._inference.scope import Scope
from symdims._inference.table import Table
from symdims._inference.tensor import UNKNOWN, Info, Tensor


class Inference:
    """What is known about every value of `model`, whose graphs must be sorted. The model is only read."""

    def __init__(self, model: ir.Model, premises: Premises | None = None) -> None:
        self.model = model
        self.premises = premises or Premises()
        self.metadata = Metadata.read(model)
        self.pool = NamePool(model)
        self._engine = Engine(model, self.pool, self.premises.allow_empty)
        establish(self.premises, self.metadata, self.input_dims, self._engine.scope)
        self._engine.run()
        self._refuse_incomplete_nodes()
        self._refuse_contradiction()

    @property
    def input_dims(self) -> Mapping[str, Dim]:
        """What each input dim name means, in order: itself, or a formula of the others."""
        return self._engine.inputs.meanings

    @property
    def facts(self) -> list[Fact]:
        """Assumptions, and the demands of nodes that always run."""
        return list(self._engine.scope.facts.values())

    @property
    def conflicts(self) -> list[Conflict]:
        """Among the nodes that always run: a branch that cannot run is no fault."""
        return list(self._engine.scope.conflicts.values())

    @property
    def failing_in_branches(self) -> list[ir.Node]:
        """The nodes that cannot run, among those that need not."""
        scopes = [scope for scope in self._engine.scopes.values() if scope is not self._engine.scope]
        return [node for scope in scopes for value in scope.conflicts if (node := value.producer()) is not None]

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

    def table(self, graph: ir.Graph | None = None) -> Table:
        return self.scope(graph).table

    def info(self, value: ir.Value) -> Info:
        return self._engine.info(value, self._engine.frame) or UNKNOWN

    def __getitem__(self, value: ir.Value) -> Tensor:
        """What is known of `value` as a tensor; nothing, for a sequence."""
        info = self._engine.info(value, self._engine.frame)
        return info if isinstance(info, Tensor) else UNKNOWN

    def update(self, nodes: Iterable[ir.Node]) -> None:
        """Infer nodes that a rewrite has added or changed. They must be in a graph, and in order."""
        frame = self._engine.frame
        for node in nodes:
            frame.decoded.pop(node, None)
            self._engine.visit(node, frame, self.scope(node.graph))

    def _refuse_incomplete_nodes(self) -> None:
        """They trip their rules, and would trip a rewrite halfway."""
        for scope in self._engine.scopes.values():
            for value in scope.conflicts:
                if (node := value.producer()) and (decoded := self._engine.frame.decoded.get(node)):
                    _validation.check_complete(node, decoded.version)

    def _refuse_contradiction(self) -> None:
        """A conflict that only the user's premises cause is the user's to resolve."""
        if not self.conflicts or not (self.premises.dims or any(fact.basis is Basis.USER for fact in self.facts)):
            return
        unsteered = Engine(self.model, NamePool(self.model), allow_empty=True)
        unsteered.run()
        for conflict in self.conflicts:
            if conflict.value not in unsteered.scope.conflicts:
                node = conflict.value.producer()
                assert node is not None
                pins = [f"{name}={size}" for name, size in self.premises.dims.items()]
                stored = [text for basis, text in self.metadata.assumptions if basis is Basis.USER]
                demands = [
                    str(f.condition[0])
                    for f in unsteered.scope.facts.values()
                    if f.node is node and len(f.condition) == 1
                ]
                raise SymdimsError(
                    f"{', '.join(map(repr, [*pins, *stored, *self.premises.assume]))} contradicts the model: "
                    f"{node.op_type} {node.name or conflict.value.name!r} cannot run, because "
                    f"{f'it needs {demands[0]}' if demands else conflict.message}; {list_dims(self.input_dims)}"
                )

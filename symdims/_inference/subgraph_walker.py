"""What the rule of an operator with subgraphs is handed: the means to walk them."""

from __future__ import annotations

import copy
from collections import ChainMap
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import onnx_ir as ir

from symdims._algebra.expr import Dim, Expr, Kind, all_atoms, symbols
from symdims._graph.walks import op_name, subgraphs
from symdims._inference.decoding import Frame
from symdims._inference.facts import Basis, Origin
from symdims._inference.fresh import FreshNames
from symdims._inference.scope import Scope
from symdims._ops.tensor import UNKNOWN, VARIES, Info, Sequence, Tensor, Unknown

if TYPE_CHECKING:
    from symdims._inference.engine import Engine

# Their kernels check ranks as the rules do. Others are lax: a reduction takes any axis of a scalar, and Concat an
# empty part of any rank.
_STRICT_ON_RANKS = """Add AveragePool BatchNormalization Conv ConvTranspose Div Gather Gemm GlobalAveragePool GRU
    InstanceNormalization LSTM MatMul MaxPool Mul Pad Reshape Resize Slice Softmax Sub Tile Transpose"""


class SubgraphWalker:
    def __init__(self, engine: Engine, frame: Frame, scope: Scope, node: ir.Node) -> None:
        self.scope = scope  # that of the node itself
        self.invariants = engine.invariants
        self._engine, self._frame, self._node = engine, frame, node

    def walk(self, graph: ir.Graph, inner: Scope, inputs: Iterable[Info] = ()) -> list[Info]:
        self._frame.infos.update(zip(graph.inputs, inputs, strict=True))
        if inner is self.scope:
            return self._engine.walk(graph, self._frame, inner)
        return self._engine.walk_until_stable(graph, self._frame, inner)

    def is_refused(self, outputs: Iterable[Info], inner: Scope) -> bool:
        """Whether one of the next nodes could not run if the node gave these `outputs`. Leaves no trace."""
        engine, trial = copy.copy(self._engine), inner.dead_branch()
        engine.fresh, engine.failures = FreshNames("trial"), dict(engine.failures)
        infos: Any = ChainMap(dict(zip(self._node.outputs, outputs)), self._frame.infos)
        frame = Frame(self._frame.opsets, self._frame.arguments, infos, self._frame.decoded)
        for node in engine.next_nodes(self._node):
            if subgraphs(node) or node.op_identifier() in engine.model.functions:
                infos.update(dict.fromkeys(node.outputs, UNKNOWN))
            else:
                engine.visit(node, frame, trial)
            if trial.conflicts:
                is_proved = all(basis is Basis.DEMANDED for basis, _ in trial.facts)
                return is_proved and op_name(node) in _STRICT_ON_RANKS.split()
        return False

    def seen_by_onnx(self, value: ir.Value) -> list[int | None] | None:
        return self._engine.seen_by_onnx.get(value)

    def name(self, value: ir.Value, index: int, inner: Scope) -> Expr:
        """For a size that a subgraph's input has in the current turn."""
        return self._engine.fresh.size((self._frame, value, index), Origin(value, index, False), inner.table)

    def named(self, value: ir.Value, info: Info, inner: Scope) -> Info:
        """`info` for one turn: what differs between turns gets a name that only `inner` knows."""
        if isinstance(info, Sequence):
            return info._replace(length=self.name(value, -1, inner))
        if info.shape is None:
            return info
        dims = (self.name(value, axis, inner) if dim is VARIES else dim for axis, dim in enumerate(info.open_dims))
        return self._engine.fresh.with_elements(info.with_dims(dims), (self._frame, value), value, inner.table)

    def is_outer(self, dim: Dim | Unknown) -> bool:
        """Whether `dim` has a value outside the subgraphs, whether or not they run."""
        if isinstance(dim, Unknown) or not all(name in self.scope.table.domains for name in symbols(dim)):
            return False
        divisors = [atom.args[1] for atom in all_atoms(dim) if atom.kind is Kind.FLOOR_DIV]
        return all(self.scope.table.differ(divisor, 0) for divisor in divisors)

    def outer_part(self, info: Info) -> Tensor:
        """The shape that a tensor of a subgraph has in every turn."""
        if isinstance(info, Sequence) or info.shape is None:
            return Tensor(info.dtype)
        return info.with_dims(dim if self.is_outer(dim) else VARIES for dim in info.dims)

"""Give the rule of an operator with subgraphs the means to infer them."""

from __future__ import annotations

import copy
from collections import ChainMap
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import onnx_ir as ir

from symdims._algebra.expr import Dim, Expr, Kind, all_atoms, symbols
from symdims._graph.walks import op_name, sources_within, subgraphs
from symdims._inference.declared import declares_more
from symdims._inference.decoding import CallFrame
from symdims._inference.facts import Basis, SymbolOrigin
from symdims._inference.fresh import FreshSymbols
from symdims._inference.scope import Scope
from symdims._ops.tensor import UNKNOWN, VARIES, Info, Tensor, TensorSequence, Unknown

if TYPE_CHECKING:
    from symdims._inference.engine import Engine

# Their kernels check ranks as the rules do. Others are lax: a reduction takes any axis of a scalar, and Concat an
# empty part of any rank.
_STRICT_ON_RANKS = """Add AveragePool BatchNormalization Conv ConvTranspose Div Gather Gemm GlobalAveragePool GRU
    InstanceNormalization LSTM MatMul MaxPool Mul Pad Reshape Resize Slice Softmax Sub Tile Transpose"""


class SubgraphWalker:
    """Walks the subgraphs of one node, and tells which of their dims have a meaning outside."""

    def __init__(self, engine: Engine, frame: CallFrame, scope: Scope, node: ir.Node) -> None:
        self.scope = scope  # This is the scope of the node itself.
        self.engine, self._frame, self._node = engine, frame, node

    def walk(self, graph: ir.Graph, inner: Scope, inputs: Iterable[Info] = ()) -> list[Info]:
        """Infer `graph` in the scope `inner`, and return its outputs."""
        self._frame.infos.update(zip(graph.inputs, inputs, strict=True))
        if inner is self.scope:
            return self.engine.walk(graph, self._frame, inner)
        return self.engine.walk_until_stable(graph, self._frame, inner)

    def breaks_next_nodes(self, outputs: Iterable[Info], inner: Scope) -> bool:
        """Return whether one of the next nodes could not run if the node gave these `outputs`."""
        # The trial works on copies, so that it leaves no trace.
        engine, trial = copy.copy(self.engine), inner.dead_branch()
        engine.fresh = FreshSymbols("trial")
        engine.failures = dict(engine.failures)
        infos: Any = ChainMap(dict(zip(self._node.outputs, outputs)), self._frame.infos)
        frame = CallFrame(self._frame.opsets, self._frame.arguments, infos, self._frame.decoded)
        for node in engine.next_nodes(self._node):
            if subgraphs(node) or node.op_identifier() in engine.model.functions:
                infos.update(dict.fromkeys(node.outputs, UNKNOWN))
            else:
                engine.visit(node, frame, trial)
            if trial.conflicts:
                is_proved = all(basis is Basis.DEMANDED for basis, _ in trial.facts)
                return is_proved and op_name(node) in _STRICT_ON_RANKS.split()
        return False

    def unproved_declarations(self, body: ir.Graph, output: ir.Value) -> dict[ir.Value, Tensor]:
        """Return the values of `body` that lead to `output` and declare more than the last walk proved."""
        found = {}
        for value in sources_within(body, [output]):
            info = self.engine.info(value, self._frame)
            if isinstance(info, Tensor) and declares_more(value, info):
                found[value] = info
        return found

    def size_symbol(self, value: ir.Value, index: int, inner: Scope) -> Expr:
        """Return the symbol for a size that a subgraph's input has in the current iteration."""
        return self.engine.fresh.size((self._frame, value, index), SymbolOrigin(value, index, False), inner.table)

    def with_symbols(self, value: ir.Value, info: Info, inner: Scope) -> Info:
        """Return `info` for one iteration. What differs between iterations gets a symbol that only `inner` knows."""
        if isinstance(info, TensorSequence):
            return info._replace(length=self.size_symbol(value, -1, inner))
        if info.shape is None:
            return info
        dims = list(info.open_dims)
        for axis, dim in enumerate(dims):
            if dim is VARIES:
                dims[axis] = self.size_symbol(value, axis, inner)
        return self.engine.fresh.with_elements(info.with_dims(dims), (self._frame, value), value, inner.table)

    def is_outer(self, dim: Dim | Unknown) -> bool:
        """Return whether `dim` has a value outside the subgraphs, whether or not they run."""
        table = self.scope.table
        if isinstance(dim, Unknown) or not symbols(dim) <= table.domains.keys():
            return False
        # A divisor may be 0 for the inputs on which the subgraph does not run.
        divisions = [atom for atom in all_atoms(dim) if atom.kind is Kind.FLOOR_DIV]
        return all(table.differ(atom.args[1], 0) for atom in divisions)

    def outer_part(self, info: Info) -> Tensor:
        """Return the shape that a tensor of a subgraph has in every iteration."""
        if isinstance(info, TensorSequence) or info.shape is None:
            return Tensor(info.dtype)
        return info.with_dims(dim if self.is_outer(dim) else VARIES for dim in info.dims)

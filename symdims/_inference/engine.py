"""Walk a model's graphs and apply the rules, until the table learns nothing more."""

from __future__ import annotations

from collections.abc import Hashable
from functools import cached_property
from typing import Any

import onnx_ir as ir

from symdims._algebra.expr import Atom, TooLarge, symbol
from symdims._graph.walks import subgraphs
from symdims._inference.control_flow import CONTROL_FLOW
from symdims._inference.declared import DeclaredFallback, constant_of, declared_dtype, is_sequence
from symdims._inference.decoding import CallFrame, DecodedNode
from symdims._inference.fallback import find_shapes_at_load, infer_with_onnx, is_malformed
from symdims._inference.fresh import FreshSymbols, OutputNamer
from symdims._inference.input_dims import InputDims
from symdims._inference.scope import Scope
from symdims._inference.subgraph_walker import SubgraphWalker
from symdims._inference.table import EquivalenceTable, SymbolSource
from symdims._ops.op import Inputs, Invalid, Op
from symdims._ops.registry import operator_of
from symdims._ops.tensor import UNKNOWN, Info, Tensor, TensorSequence, UnknownRank, from_constant

_MAX_ROUNDS = 6
_MAX_REPEATED_DEPTH = 3  # Deeper subgraphs get one round, or nesting would cost exponential time.
_MAX_LOOKAHEAD = 100
_STANDARD_DOMAINS = ("", "ai.onnx.ml")


class Engine:
    """An engine infers one model, which it only reads. No node makes it give up.

    It visits the nodes in order. Each gets its outputs from its shape rule, else from the model's function of that
    name, else from onnx. A MatMul may teach the table that `k == 768`, and the next round then also knows that of
    the nodes before it.

    A node in `failures`, whose rule has a bug, counts as having no rule, and nothing is assumed of a symbol in
    `tested`. An engine that learns of either too late has drawn on it already, and must be discarded.
    """

    def __init__(self, model: ir.Model, allow_empty: bool, failures: dict[ir.Node, str], tested: set[Atom]) -> None:
        self.model, self.failures = model, failures
        self.scope = Scope(EquivalenceTable(), allow_empty, tested)
        self.inputs = InputDims(model)
        for name, meaning in self.inputs.meanings.items():
            if meaning == symbol(name):
                self.scope.table.register(symbol(name), SymbolSource.INPUT)
        self.frame = CallFrame(model.opset_imports)
        self.fresh = FreshSymbols()
        self.scopes: dict[ir.Graph, Scope] = {}
        self.invariants: dict[ir.Graph, list[Info]] = {}  # what the last walk of a loop's body found it to carry
        self._positions: dict[ir.Node, tuple[list[ir.Node], int]] = {}
        self.declared = DeclaredFallback(self.inputs.meanings)

    @cached_property
    def shapes_at_load(self) -> dict[ir.Value, list[int | None]]:
        return find_shapes_at_load(self.model)

    def next_nodes(self, node: ir.Node) -> list[ir.Node]:
        """Return the nodes that follow `node` in its graph, up to a limit."""
        if node not in self._positions:
            nodes = list(node.graph or ())
            self._positions.update((each, (nodes, index + 1)) for index, each in enumerate(nodes))
        nodes, start = self._positions[node]
        return nodes[start : start + _MAX_LOOKAHEAD]

    def run(self) -> None:
        """Infer the whole model."""
        self.enter_inputs()
        self.walk_until_stable(self.model.graph, self.frame, self.scope)

    def enter_inputs(self) -> None:
        """Make the main graph's inputs known to its nodes."""
        frame = self.frame
        for value, info in self.inputs.infos.items():
            if isinstance(info, Tensor):
                if info.shape is not None:  # A pinned dim is a number from the start.
                    info = info._replace(shape=tuple(map(self.scope.table.simplify, info.shape)))
                info = self.fresh.with_elements(info, value, value, self.scope.table)
                if info.shape is None:
                    frame.rank_gaps.add(value)
            frame.infos[value] = info

    def walk_until_stable(self, graph: ir.Graph, frame: CallFrame, scope: Scope) -> list[Info]:
        """What a late node demands also refines the values before it, so walk again while the table grows."""
        for _ in range(_MAX_ROUNDS if scope.depth < _MAX_REPEATED_DEPTH else 1):
            version = scope.table.version
            outputs = self.walk(graph, frame, scope)
            if scope.table.version == version:
                break
            scope.table.solve_again()
        return outputs

    def walk(self, graph: ir.Graph, frame: CallFrame, scope: Scope) -> list[Info]:
        """Infer each node of `graph` once, and return the graph's outputs."""
        self.scopes[graph] = frame.scopes[graph] = scope
        if graph is self.model.graph:
            self.declared.start_round()
        for node in graph:
            self.visit(node, frame, scope)
        return [self.info(value, frame) or UNKNOWN for value in graph.outputs]

    def info(self, value: ir.Value, frame: CallFrame) -> Info | None:
        """Return what is known of `value`, or None for an input that a call of a function leaves out."""
        if value not in frame.infos:
            constant = constant_of(value, self.model.ir_version)
            frame.infos[value] = UNKNOWN if constant is None else from_constant(constant)
        return frame.infos[value]

    def visit(self, node: ir.Node, frame: CallFrame, scope: Scope) -> None:
        """Infer one node, and store its outputs in `frame`."""
        decoded = frame.decoded.get(node)
        if decoded is None:
            decoded = frame.decoded[node] = DecodedNode(node, frame)
        infos = frame.infos
        inputs = [None if value is None else infos.get(value) or self.info(value, frame) for value in node.inputs]
        # Layers repeat, so most nodes find the answer of an earlier one.
        key = (decoded.signature, *inputs)
        memo = scope.memo  # If the rule teaches the table something, its answer is dropped with this dict.
        outputs = memo.get(key)
        if outputs is None:
            outputs, reusable = self._infer(decoded, inputs, frame, scope)
            if reusable:
                memo[key] = outputs
        results = [*zip(node.outputs, outputs)]
        infos.update(results)
        if frame is self.frame:
            self.declared.unread += results

    def _infer(self, decoded: DecodedNode, inputs: Inputs, frame: CallFrame, scope: Scope) -> tuple[list[Info], bool]:
        """Return the outputs, and whether they hold for any node with these attributes and inputs."""
        node = decoded.node
        answers, lacks_rule = self._raw_outputs(decoded, inputs, frame, scope)
        answers += [UNKNOWN] * (len(node.outputs) - len(answers))
        # Only an unknown that is our own gap, and does not depend on data, may be filled from a declaration.
        has_gap = lacks_rule or not frame.rank_gaps.isdisjoint(node.inputs)
        is_standard = decoded.domain in _STANDARD_DOMAINS
        is_pure = operator_of(node).shape_rule is not None or (is_standard and not subgraphs(node))
        # No standard operator draws a size at random, so equal nodes on the same values share their unknowns.
        shape_key: Hashable = node
        if is_pure and not decoded.domain:
            shape_key = (decoded.signature, *node.inputs)
        namer = OutputNamer(self.fresh, scope, declarable=has_gap)
        outputs = []
        for index, (value, output) in enumerate(zip(node.outputs, answers)):
            if has_gap:
                output = self._completed(value, output, frame)
            if output.dtype is None and not is_sequence(value.type):
                output = output._replace(dtype=declared_dtype(value))
                is_pure = False
            if isinstance(output, Tensor):
                output = namer.tensor(output, value, (frame, shape_key, index), (frame, value))
            outputs.append(output)
        return outputs, is_pure and not has_gap and not namer.has_named

    def _raw_outputs(
        self, decoded: DecodedNode, inputs: Inputs, frame: CallFrame, scope: Scope
    ) -> tuple[list[Info], bool]:
        """Return the outputs with their unknowns unnamed, and whether those may be unknown for want of a rule."""
        node = decoded.node
        has_plain_rule = operator_of(node).shape_rule is not None
        has_rule = has_plain_rule or decoded.key in CONTROL_FLOW
        if has_rule and node not in self.failures:
            outputs = self._apply_rule(decoded, inputs, frame, scope)
            if outputs is not None:
                if has_plain_rule:
                    return outputs, False
                return outputs, any(frame.rank_gaps.intersection(graph.outputs) for graph in subgraphs(node))
        function = self.model.functions.get(node.op_identifier())
        if function is not None:
            called = frame.call(decoded, function)
            called.infos.update(dict.fromkeys(function.inputs))
            called.infos.update(zip(function.inputs, inputs))
            return self.walk(function.graph, called, scope), bool(called.rank_gaps)
        outputs = infer_with_onnx(decoded, inputs, shapes=True)
        return outputs, has_rule or decoded.domain not in _STANDARD_DOMAINS

    def _apply_rule(self, decoded: DecodedNode, inputs: Inputs, frame: CallFrame, scope: Scope) -> list[Info] | None:
        """Return the rule's outputs, or only their dtypes if it cannot tell. Return None if the rule has a bug."""
        op = Op(decoded.node, decoded.attributes, decoded.version, scope)
        try:
            if decoded.has_odd_flag:
                raise UnknownRank
            rule = operator_of(decoded.node).shape_rule
            if rule is not None:
                return _as_outputs(rule(op, inputs))
            walker = SubgraphWalker(self, frame, scope, decoded.node)
            return list(CONTROL_FLOW[decoded.key](op, walker, *inputs))
        except (UnknownRank, TooLarge):
            pass
        except Invalid as error:
            scope.conflict(decoded.node, str(error))
        except Exception as error:  # A malformed node can trip a rule in any way, and users write rules too.
            if not is_malformed(decoded, inputs):
                self.failures[decoded.node] = f"its shape rule failed ({type(error).__name__}: {error})"
                return None
            scope.conflict(decoded.node, "its inputs or attributes do not fit the operator")
        return infer_with_onnx(decoded, inputs, shapes=False)

    def _completed(self, value: ir.Value, output: Info, frame: CallFrame) -> Info:
        """Fill the gaps in `output` from what `value` declares."""
        if is_sequence(value.type) and output.dtype is None:
            return TensorSequence(declared_dtype(value), None, Tensor(declared_dtype(value)))
        if isinstance(output, Tensor):
            if frame is self.frame:  # A function's declarations do not speak of this call.
                output = self.declared.complete(value, output)
            if output.shape is None:
                frame.rank_gaps.add(value)
        return output


def _as_outputs(answer: Any) -> list[Info]:
    """Return a shape rule's answer, which is one output or a sequence of them, as a list."""
    outputs = [answer] if isinstance(answer, Tensor | TensorSequence) else list(answer)
    if not all(isinstance(output, Tensor | TensorSequence) for output in outputs):
        raise TypeError("a rule must return tensors")
    return outputs

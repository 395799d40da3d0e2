"""Walk a model's graphs and apply the rules, until the table learns nothing more."""

from __future__ import annotations

from collections.abc import Hashable
from functools import cached_property
from typing import Any

import onnx_ir as ir

from symdims._algebra.expr import Atom, TooLarge
from symdims._graph.walks import subgraphs
from symdims._inference.control_flow import CONTROL_FLOW
from symdims._inference.declared import InputDims, constant_of, declared_dtype, is_sequence
from symdims._inference.declared_fallback import DeclaredFallback
from symdims._inference.decoding import DecodedNode, Frame
from symdims._inference.fallback import infer_with_onnx, is_malformed, shapes_found_by_onnx
from symdims._inference.fresh import FreshNames, OutputNamer
from symdims._inference.names import NamePool
from symdims._inference.scope import Scope
from symdims._inference.subgraph_walker import SubgraphWalker
from symdims._inference.table import EquivalenceTable
from symdims._ops.op import Inputs, Invalid, Op
from symdims._ops.registry import operator_of
from symdims._ops.tensor import UNKNOWN, Info, Sequence, Tensor, UnknownRank, from_constant

_MAX_ROUNDS = 6
_MAX_REPEATED_DEPTH = 3  # deeper subgraphs get one round, or nesting would cost exponential time
_MAX_LOOKAHEAD = 100
_STANDARD_DOMAINS = ("", "ai.onnx.ml")


class Engine:
    """One inference of one model, which it only reads. No node makes it give up.

    A node in `failures`, whose rule has a bug, counts as having no rule, and nothing is assumed of a name in `tested`.
    An engine that learns of either too late has drawn on it already, and must be discarded.
    """

    def __init__(self, model: ir.Model, allow_empty: bool, failures: dict[ir.Node, str], tested: set[Atom]) -> None:
        self.model, self.failures = model, failures
        self.scope = Scope(EquivalenceTable(), allow_empty, tested)
        self.inputs = InputDims(model, NamePool(model), self.scope.table)
        self.frame = Frame(model.opset_imports)
        self.fresh = FreshNames()
        self.scopes: dict[ir.Graph, Scope] = {}
        self.invariants: dict[ir.Graph, list[Info]] = {}  # what the last walk of a loop's body found it to carry
        self._places: dict[ir.Node, tuple[list[ir.Node], int]] = {}
        self.declared = DeclaredFallback(self.inputs.meanings)

    @cached_property
    def seen_by_onnx(self) -> dict[ir.Value, list[int | None]]:
        return shapes_found_by_onnx(self.model)

    def next_nodes(self, node: ir.Node) -> list[ir.Node]:
        """Some of those that follow `node` in its graph."""
        if node not in self._places:
            nodes = list(node.graph or ())
            self._places.update((each, (nodes, index + 1)) for index, each in enumerate(nodes))
        nodes, start = self._places[node]
        return nodes[start : start + _MAX_LOOKAHEAD]

    def run(self) -> None:
        frame, graph = self.frame, self.model.graph
        for value, info in self.inputs.infos.items():
            if isinstance(info, Tensor):
                if info.shape is not None:  # a pinned dim is a number from the start
                    info = info._replace(shape=tuple(map(self.scope.table.simplify, info.shape)))
                info = self.fresh.with_elements(info, value, value, self.scope.table)
                if info.shape is None:
                    frame.blind.add(value)
            frame.infos[value] = info
        self.walk_until_stable(graph, frame, self.scope)

    def walk_until_stable(self, graph: ir.Graph, frame: Frame, scope: Scope) -> list[Info]:
        """What a late node demands also refines the values before it, so walk again while the table grows."""
        for _ in range(_MAX_ROUNDS if scope.depth < _MAX_REPEATED_DEPTH else 1):
            version = scope.table.version
            outputs = self.walk(graph, frame, scope)
            if scope.table.version == version:
                break
            scope.table.solve_again()
        return outputs

    def walk(self, graph: ir.Graph, frame: Frame, scope: Scope) -> list[Info]:
        self.scopes[graph] = frame.scopes[graph] = scope
        if graph is self.model.graph:
            self.declared.start_round()
        for node in graph:
            self.visit(node, frame, scope)
        return [self.info(value, frame) or UNKNOWN for value in graph.outputs]

    def info(self, value: ir.Value, frame: Frame) -> Info | None:
        if value not in frame.infos:
            constant = constant_of(value, self.model.ir_version)
            frame.infos[value] = UNKNOWN if constant is None else from_constant(constant)
        return frame.infos[value]

    def visit(self, node: ir.Node, frame: Frame, scope: Scope) -> None:
        decoded = frame.decoded.get(node)
        if decoded is None:
            decoded = frame.decoded[node] = DecodedNode(node, frame)
        infos = frame.infos
        inputs = [None if value is None else infos.get(value) or self.info(value, frame) for value in node.inputs]
        key = (decoded.signature, *inputs)
        memo = scope.memo  # an answer is dropped with this dict if finding it teaches the table something
        outputs = memo.get(key)
        if outputs is None:
            outputs, reusable = self._infer(decoded, inputs, frame, scope)
            if reusable:
                memo[key] = outputs
        results = [*zip(node.outputs, outputs)]
        infos.update(results)
        if frame is self.frame:
            self.declared.unread += results

    def _infer(self, decoded: DecodedNode, inputs: Inputs, frame: Frame, scope: Scope) -> tuple[list[Info], bool]:
        """The outputs, and whether they hold for any node with these attributes and inputs."""
        node = decoded.node
        answers, blind = self._answer(decoded, inputs, frame, scope)
        blind = blind or not frame.blind.isdisjoint(node.inputs)
        answers += [UNKNOWN] * (len(node.outputs) - len(answers))
        is_pure = operator_of(node).shape_rule is not None or (
            decoded.domain in _STANDARD_DOMAINS and not subgraphs(node)
        )
        # No standard operator draws a size at random, so twins on the same values share their unknowns.
        twins: Hashable = (decoded.signature, *node.inputs) if is_pure and not decoded.domain else node
        namer = OutputNamer(self.fresh, scope, declarable=blind)
        outputs: list[Info] = []
        for index, (value, output) in enumerate(zip(node.outputs, answers)):
            if blind:
                output = self._filled_in(value, output, frame)
            if output.dtype is None and not is_sequence(value.type):
                output, is_pure = output._replace(dtype=declared_dtype(value)), False
            if isinstance(output, Tensor):
                output = namer.tensor(output, value, (frame, twins, index), (frame, value))
            outputs.append(output)
        return outputs, is_pure and not blind and not namer.has_named

    def _answer(self, decoded: DecodedNode, inputs: Inputs, frame: Frame, scope: Scope) -> tuple[list[Info], bool]:
        """The raw outputs, and whether what is unknown in them may be so for want of a rule."""
        node = decoded.node
        walks = operator_of(node).shape_rule is None
        has_rule = not walks or decoded.key in CONTROL_FLOW
        outputs = self._apply(decoded, inputs, frame, scope) if has_rule and node not in self.failures else None
        if outputs is not None:
            inner = subgraphs(node) if walks else ()
            return outputs, any(value in frame.blind for graph in inner for value in graph.outputs)
        if (function := self.model.functions.get(node.op_identifier())) is not None:
            called = frame.call(decoded, function)
            called.infos.update(dict.fromkeys(function.inputs))
            called.infos.update(zip(function.inputs, inputs))
            return self.walk(function.graph, called, scope), bool(called.blind)
        outputs = infer_with_onnx(decoded, inputs, shapes=True)
        return outputs, has_rule or decoded.domain not in _STANDARD_DOMAINS

    def _apply(self, decoded: DecodedNode, inputs: Inputs, frame: Frame, scope: Scope) -> list[Info] | None:
        """Only the dtypes, if the node cannot run or its rule cannot tell. None if the rule has a bug."""
        op = Op(decoded.node, decoded.attributes, decoded.version, scope)
        try:
            if decoded.has_odd_flag:
                raise UnknownRank
            rule = operator_of(decoded.node).shape_rule
            if rule is not None:
                return _as_outputs(rule(op, inputs))
            return CONTROL_FLOW[decoded.key](op, SubgraphWalker(self, frame, scope, decoded.node), *inputs)
        except (UnknownRank, TooLarge):
            pass
        except Invalid as error:
            scope.conflict(decoded.node, str(error))
        except Exception as error:  # a malformed node can trip a rule in any way, and users write rules too
            if not is_malformed(decoded, inputs):
                self.failures[decoded.node] = f"its shape rule failed ({type(error).__name__}: {error})"
                return None
            scope.conflict(decoded.node, "its inputs or attributes do not fit the operator")
        return infer_with_onnx(decoded, inputs, shapes=False)

    def _filled_in(self, value: ir.Value, output: Info, frame: Frame) -> Info:
        if is_sequence(value.type) and output.dtype is None:
            return Sequence(declared_dtype(value), None, Tensor(declared_dtype(value)))
        if isinstance(output, Tensor):
            if frame is self.frame:  # a function's declarations do not speak of this call
                output = self.declared.fill(value, output)
            if output.shape is None:
                frame.blind.add(value)
        return output


def _as_outputs(answer: Any) -> list[Info]:
    """A shape rule returns one output, or a sequence of them."""
    outputs = [answer] if isinstance(answer, Tensor | Sequence) else list(answer)
    if not all(isinstance(output, Tensor | Sequence) for output in outputs):
        raise TypeError("a rule must return tensors")
    return outputs

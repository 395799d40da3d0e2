"""Walk a model's graphs and apply the rules, until the table learns nothing more."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import onnx_ir as ir

from symdims.algebra.expr import MAX_SIZE, Dim, Expr, TooLarge, size
from symdims.inference import ops  # noqa: F401 (registers the rules)
from symdims.inference.control_flow import CONTROL_FLOW
from symdims.inference.declared import (
    InputDims,
    constant_of,
    declared_dims,
    declared_dtype,
    is_own_name,
    is_sequence,
    read_formula,
)
from symdims.inference.facts import Origin
from symdims.inference.fallback import infer_with_onnx
from symdims.inference.fresh import FreshNames
from symdims.inference.names import NamePool, declared_dim, subgraphs
from symdims.inference.rules import RULES, Invalid, Op
from symdims.inference.scope import Scope
from symdims.inference.step import Frame, Step
from symdims.inference.table import Table
from symdims.inference.tensor import (
    INTEGER_RANGES,
    UNKNOWN,
    Info,
    Sequence,
    Tensor,
    Unknown,
    UnknownRank,
    from_constant,
)

_MAX_ROUNDS = 6
_MAX_REPEATED_DEPTH = 3  # deeper subgraphs get one round, or nesting would cost exponential time
_STANDARD_DOMAINS = ("", "ai.onnx.ml")


class Engine:
    def __init__(self, model: ir.Model, pool: NamePool, allow_empty: bool) -> None:
        self.model = model
        self.scope = Scope(Table(), allow_empty)
        self.inputs = InputDims(model, pool, self.scope.table)
        self.frame = Frame(model.opset_imports)
        self.fresh = FreshNames()
        self.scopes: dict[ir.Graph, Scope] = {}
        self.from_declaration: dict[ir.Value, None] = {}  # values whose declared shape filled a gap
        self._aliases: dict[str, Dim] = {}
        self._depth = 0

    def run(self) -> None:
        frame, graph = self.frame, self.model.graph
        for value, info in self.inputs.infos.items():
            if isinstance(info, Tensor):
                info = self.fresh.with_elements(info, value, value, self.scope.table)
                if info.shape is None:
                    frame.blind.add(value)
            frame.infos[value] = info
        self.walk_until_stable(graph, frame, self.scope)

    def walk_until_stable(self, graph: ir.Graph, frame: Frame, scope: Scope) -> list[Info]:
        """What a late node demands also refines the values before it, so walk again while the table grows."""
        self._depth += 1
        for _ in range(_MAX_ROUNDS if self._depth <= _MAX_REPEATED_DEPTH else 1):
            version = scope.table.version
            outputs = self.walk(graph, frame, scope)
            if scope.table.version == version:
                break
        self._depth -= 1
        return outputs

    def walk(self, graph: ir.Graph, frame: Frame, scope: Scope) -> list[Info]:
        self.scopes[graph] = scope
        if scope is self.scope and graph is self.model.graph:
            self._aliases = dict(self.inputs.meanings)
        for node in graph:
            self.visit(node, frame, scope)
        return [self.info(value, frame) or UNKNOWN for value in graph.outputs]

    def info(self, value: ir.Value, frame: Frame) -> Info | None:
        if value not in frame.infos:
            constant = constant_of(value, self.model.ir_version)
            frame.infos[value] = UNKNOWN if constant is None else from_constant(constant)
        return frame.infos[value]

    def visit(self, node: ir.Node, frame: Frame, scope: Scope) -> None:
        step = frame.steps.get(node)
        if step is None:
            step = frame.steps[node] = Step(node, frame)
        infos = frame.infos
        inputs = [None if value is None else infos.get(value) or self.info(value, frame) for value in node.inputs]
        key = (step.signature, *inputs)
        outputs = scope.memo.get(key)
        if outputs is None:
            memo = scope.memo  # an answer is dropped with this dict if finding it teaches the table something
            outputs, reusable = self._infer(step, inputs, frame, scope)
            if reusable:
                memo[key] = outputs
        for value, output in zip(node.outputs, outputs):
            infos[value] = output
            if value.shape is not None and frame is self.frame:
                self._note_aliases(value, output)

    def _infer(self, step: Step, inputs: list[Info | None], frame: Frame, scope: Scope) -> tuple[list[Info], bool]:
        """The outputs, and whether they hold for any node with these attributes and inputs."""
        node, key = step.node, (step.domain, step.node.op_type)
        op = Op(node, step.attributes, step.version, scope)
        blind = any(value in frame.blind for value in node.inputs)
        reusable = False
        if key in RULES:
            outputs, reusable = self._guarded(step, inputs, scope, lambda: _apply(op, key, inputs)), True
        elif key in CONTROL_FLOW:
            handler = CONTROL_FLOW[key]
            outputs = self._guarded(step, inputs, scope, lambda: handler(self, op, node, inputs, frame, scope))
            blind = blind or any(value in frame.blind for graph in subgraphs(node) for value in graph.outputs)
        elif (function := self.model.functions.get(node.op_identifier())) is not None:
            outputs, called = self._call(function, step, inputs, frame, scope)
            blind = blind or bool(called.blind)
        else:
            outputs = infer_with_onnx(node, step.raw_attributes, step.version, inputs, shapes=True)
            reusable = step.domain in _STANDARD_DOMAINS
            blind = blind or not reusable
        outputs = [*outputs, *[UNKNOWN] * (len(node.outputs) - len(outputs))]
        shared: dict[Unknown, Dim] = {}
        settled: list[Info] = []
        for value, output in zip(node.outputs, outputs):
            if blind:
                output = self._filled_in(value, output, frame)
            if output.dtype is None and not is_sequence(value.type):
                output, reusable = output._replace(dtype=declared_dtype(value)), False
            if isinstance(output, Tensor):
                output, named = self._settle(output, value, frame, scope.table, shared, blind)
                reusable = reusable and not named
            settled.append(output)
        return settled, reusable and not blind

    def _guarded(
        self, step: Step, inputs: list[Info | None], scope: Scope, infer: Callable[[], list[Info]]
    ) -> list[Info]:
        """No node makes inference give up: where its rule fails, only the dtypes are derived."""
        try:
            return infer()
        except (UnknownRank, TooLarge):
            pass
        except Invalid as error:
            scope.conflict(step.node, str(error))
        except Exception as error:  # a malformed node can trip a rule in any way, and users write rules too
            scope.conflict(step.node, f"its shape rule failed ({type(error).__name__}: {error})")
        return infer_with_onnx(step.node, step.raw_attributes, step.version, inputs, shapes=False)

    def _call(
        self, function: ir.Function, step: Step, inputs: list[Info | None], frame: Frame, scope: Scope
    ) -> tuple[list[Info], Frame]:
        if step.node not in frame.calls:
            defaults = [attribute for attribute in function.attributes.values() if attribute.value is not None]
            arguments = {attribute.name: attribute for attribute in (*defaults, *step.raw_attributes)}
            frame.calls[step.node] = Frame({**frame.opsets, **function.opset_imports}, arguments)
        called = frame.calls[step.node]
        called.infos.update(dict.fromkeys(function.inputs))
        called.infos.update(zip(function.inputs, inputs))
        return self.walk(function.graph, called, scope), called

    def _settle(
        self, tensor: Tensor, value: ir.Value, frame: Frame, table: Table, shared: dict[Unknown, Dim], blind: bool
    ) -> tuple[Tensor, bool]:
        """Simplify a rule's answer and name what is unknown in it. Also tells whether it named anything."""
        if tensor.shape is None:
            return tensor, False
        named = False
        dims: list[Dim] = []
        raw: Iterable[Dim | Unknown] = tensor.shape
        for axis, dim in enumerate(raw):
            if type(dim) is not int or not 0 <= dim < 2**63:
                if isinstance(dim, int):
                    dim = Unknown()
                named = named or isinstance(dim, Unknown)
                settled = shared.get(dim) if isinstance(dim, Unknown) else None
                if settled is None:
                    settled = self.fresh.settle(dim, (id(frame), value, axis), Origin(value, axis, blind), table)
                    if isinstance(dim, Unknown):
                        shared[dim] = settled
                dim = settled
            dims.append(dim)
        elements = tensor.elements
        if elements is not None and tensor.dtype in INTEGER_RANGES:
            elements = _short_elements(elements, table)
        result = Tensor(tensor.dtype, tuple(dims), elements, tensor.extremes, tensor.columns)
        if elements is None:
            if result.extremes is not None:
                result = result.filled(result.fill) if _is_short(result.extremes) else result.like()
            with_elements = self.fresh.with_elements(result, (id(frame), value), value, table)
            return with_elements, named or with_elements is not result
        return result, named

    def _filled_in(self, value: ir.Value, output: Info, frame: Frame) -> Info:
        """Where no rule could tell, believe what the model declares."""
        if is_sequence(value.type) and output.dtype is None:
            return Sequence(declared_dtype(value), None, Tensor(declared_dtype(value)))
        if not isinstance(output, Tensor):
            return output
        declared = declared_dims(value) if frame is self.frame else None
        if declared is None or (output.shape is not None and len(declared) != len(output.shape)):
            if output.shape is None:
                frame.blind.add(value)
            return output
        derived: Iterable[Dim | Unknown] = [Unknown() for _ in declared] if output.shape is None else output.shape
        dims = []
        for own, stated in zip(derived, declared):
            if isinstance(own, Unknown) and own.high is None and stated is not None:
                meaning = stated if isinstance(stated, int) else read_formula(stated, self._aliases)
                if meaning is not None:
                    own = meaning
                    self.from_declaration[value] = None
            dims.append(own)
        if output.shape is None:
            self.from_declaration[value] = None
        return output._replace(shape=tuple(dims))  # type: ignore[arg-type]

    def _note_aliases(self, value: ir.Value, output: Info) -> None:
        """Learn what a declared name stands for, since a later declaration may fill a gap with it."""
        assert value.shape is not None
        if isinstance(output, Tensor) and output.shape is not None and len(value.shape) == len(output.shape):
            for stated, dim in zip(value.shape.dims, output.shape):
                if not isinstance(stated, int) and stated.value not in self._aliases:
                    text = declared_dim(stated)
                    if isinstance(text, str) and is_own_name(text, self.inputs.meanings):
                        self._aliases[text] = dim


def _apply(op: Op, key: tuple[str, str], inputs: list[Info | None]) -> list[Info]:
    function, arity, variadic = RULES[key]
    arguments = inputs if variadic else inputs[:arity]
    result: Any = function(op, *arguments, *[None] * (arity - len(arguments)))
    outputs = [result] if isinstance(result, Tensor | Sequence) else list(result)
    if not all(isinstance(output, Tensor | Sequence) for output in outputs):
        raise TypeError("a rule must return tensors")
    return outputs


def _short_elements(elements: tuple[Any, ...], table: Table) -> tuple[Any, ...] | None:
    if not any(type(element) is Expr for element in elements):
        return elements
    if any(type(element) is Expr and element.size > MAX_SIZE for element in elements):
        return None
    return tuple([table.simplify(element) for element in elements])


def _is_short(elements: tuple[Any, ...]) -> bool:
    return all(not isinstance(element, Expr) or size(element) <= MAX_SIZE for element in elements)

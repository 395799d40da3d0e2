"""Refuse malformed models up front, so that the rest of the package can trust a graph's structure."""

import functools
import graphlib
import logging

import onnx
import onnx_ir as ir

from symdims._errors import SymdimsError
from symdims._graph.walks import read_by, subgraphs

# This counts subgraphs and function calls together. Protobuf cannot read a model with 32 nested subgraphs.
MAX_NESTING = 24
TOO_DEEP = f"subgraphs and function calls are nested more than {MAX_NESTING} levels deep"

_DEFAULT_DOMAIN = {"", "ai.onnx"}


def from_proto(proto: onnx.ModelProto) -> ir.Model:
    """Deserialize a model, refusing what onnx_ir cannot hold. The result shares its tensors with `proto`."""
    if not proto.HasField("graph"):
        raise SymdimsError("the model has no graph")
    if proto.training_info:  # onnx_ir would drop it without a word.
        raise SymdimsError("models with training_info are not supported")

    def errors_only(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    logger = logging.getLogger("onnx_ir.serde")
    logger.addFilter(errors_only)  # It warns at length about undefined values, which `check` reports in one line.
    try:
        model = ir.serde.deserialize_model(proto)
    except MemoryError:
        raise
    except Exception as error:
        raise SymdimsError(_explain(error)) from error
    finally:
        logger.removeFilter(errors_only)
    for value, declared in zip(model.graph.inputs, proto.graph.input):
        if value.is_graph_output():  # onnx_ir has let the output's declaration replace that of the input.
            ir.serde.deserialize_value_info_proto(declared, value)
    for imports in model.opset_imports, *(function.opset_imports for function in model.functions.values()):
        if "ai.onnx" in imports:  # onnx_ir spells this domain "" on nodes, but not in imports.
            imports.setdefault("", imports.pop("ai.onnx"))
    return model


def _explain(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    if isinstance(error, MemoryError):
        return "out of memory"
    if isinstance(error, RecursionError):
        return TOO_DEEP
    if isinstance(error, KeyError):
        return f"function output {error} is not defined"
    first_sentence = " ".join(str(error).split()).partition(". ")[0][:200]
    if isinstance(error, NotImplementedError):
        return f"unsupported model: {first_sentence}"
    return f"invalid model: {first_sentence}"


def check(model: ir.Model) -> bool:
    """Raise SymdimsError if the model is malformed. Return whether all of its graphs are topologically sorted."""
    main = _BodyChecker(model.graph, model)
    functions = {key: _BodyChecker(function.graph, model) for key, function in model.functions.items()}
    calls = {key: body.calls for key, body in functions.items()}
    try:
        callees_first = list(graphlib.TopologicalSorter(calls).static_order())
    except graphlib.CycleError as error:
        _, name, _ = error.args[1][0]
        raise SymdimsError(f"function {name!r} is recursive") from None
    for body in *map(functions.__getitem__, callees_first), main:
        for callee, (depth, node) in body.calls.items():
            body.reach(depth + 1 + functions[callee].depth, node)
    return main.is_sorted and all(body.is_sorted for body in functions.values())


def _check_complete(node: ir.Node, opset: int) -> None:
    """Refuse a standard node that lacks a required input or attribute."""
    inputs, attributes = _required(node.op_type, opset)
    given = node.inputs
    for position, name in inputs:
        if position >= len(given) or given[position] is None:
            raise SymdimsError(f"{_describe(node)} lacks its input {name!r}")
    for name in attributes:
        if name not in node.attributes:
            raise SymdimsError(f"{_describe(node)} lacks its attribute {name!r}")


@functools.lru_cache(maxsize=4096)
def _required(op_type: str, opset: int) -> tuple[list[tuple[int, str]], list[str]]:
    """Return the inputs, with their positions, and the attributes that an operator cannot do without."""
    if not 0 < opset < 2**31 or not onnx.defs.has(op_type, opset):
        return [], []
    schema = onnx.defs.get_schema(op_type, opset)
    inputs = []
    for position, formal in enumerate(schema.inputs):
        if formal.min_arity and formal.option != onnx.defs.OpSchema.FormalParameterOption.Optional:
            inputs.append((position, formal.name))
    attributes = [name for name, attribute in schema.attributes.items() if attribute.required]
    return inputs, attributes


class _BodyChecker:
    """This checks the main graph or a function, with its subgraphs, in one walk."""

    def __init__(self, graph: ir.Graph, model: ir.Model) -> None:
        self.is_sorted = True
        self.depth = 0
        self.calls: dict[ir.OperatorIdentifier, tuple[int, ir.Node]] = {}  # This holds each callee's deepest call.
        self._functions = model.functions
        self._lacks_default_opset = _DEFAULT_DOMAIN.isdisjoint([*graph.opset_imports, *model.opset_imports])
        opsets = {**model.opset_imports, **graph.opset_imports}
        self._opset = opsets.get("", opsets.get("ai.onnx", 0))
        for value, node in self._walk(graph, 0).items():
            raise SymdimsError(f"input {value.name!r} of {_describe(node)} is not defined")

    def reach(self, depth: int, node: ir.Node) -> None:
        if depth > MAX_NESTING:
            raise SymdimsError(f"{TOO_DEEP} at {_describe(node)}")
        self.depth = max(self.depth, depth)

    def _walk(self, graph: ir.Graph, depth: int) -> dict[ir.Value, ir.Node]:
        """Return the values that the graph takes from outside, each with a node that reads it."""
        _check_input_names(graph)
        _check_weights_are_real(graph)
        defined: set[ir.Value | None] = {None, *graph.inputs, *graph.initializers.values()}
        not_yet_defined: dict[ir.Value, ir.Node] = {}
        for node in graph:
            for value in node.inputs:
                if value is not None and value not in defined:
                    not_yet_defined.setdefault(value, node)
            for subgraph in subgraphs(node):
                self.reach(depth + 1, node)
                for value, user in self._walk(subgraph, depth + 1).items():
                    if value not in defined:
                        not_yet_defined.setdefault(value, user)
            defined.update(node.outputs)
            self._check_node(node, depth)
        for value in graph.outputs:
            if value not in defined:
                raise SymdimsError(f"graph output {value.name!r} is not defined in its graph")
        outer = {value: node for value, node in not_yet_defined.items() if value not in defined}
        if len(outer) < len(not_yet_defined):
            self.is_sorted = False
            _check_acyclic(graph)
        return outer

    def _check_node(self, node: ir.Node, depth: int) -> None:
        """Check a standard node by itself, or note the call of a function."""
        flag = node.attributes.data.get("allowzero")
        if flag and flag.value not in (0, 1, None) and not node.domain:
            # ONNX Runtime's kernel reads it as 0 and its inference as 1, so any true shape may break the model.
            raise SymdimsError(f"{_describe(node)} has allowzero={flag.value}, which must be 0 or 1")
        if self._functions and node.op_identifier() in self._functions:
            callee = node.op_identifier()
            if callee not in self.calls or self.calls[callee][0] < depth:
                self.calls[callee] = depth, node
        elif not node.domain:
            if self._lacks_default_opset:
                raise SymdimsError(f"the model imports no opset for the default domain, which {_describe(node)} uses")
            _check_complete(node, self._opset)


def _check_input_names(graph: ir.Graph) -> None:
    names = set()
    for value in graph.inputs:
        if value.name and value.name in names:
            raise SymdimsError(f"graph input {value.name!r} is declared twice")
        names.add(value.name)


def _check_weights_are_real(graph: ir.Graph) -> None:
    """PyTorch can export a model whose weights have a shape and no values. Rewrites need the values."""
    for name, value in graph.initializers.items():
        raw = getattr(value.const_value, "raw", None)
        if type(raw).__name__ == "FakeTensor" or getattr(raw, "is_meta", False):
            raise SymdimsError(
                f"weight {name!r} is a fake or meta tensor, which has no values: "
                "call ONNXProgram.apply_weights before symdims, not after"
            )


def _check_acyclic(graph: ir.Graph) -> None:
    producers = {}
    for node in graph:
        producers[node] = list(filter(None, map(ir.Value.producer, read_by(node))))
    try:
        graphlib.TopologicalSorter(producers).prepare()
    except graphlib.CycleError as error:
        raise SymdimsError(f"the graph has a cycle through {_describe(error.args[1][0])}") from None


def _describe(node: ir.Node) -> str:
    # Nodes often have no name in the file, and then carry one that onnx_ir made up. The output is always findable.
    text = f"{node.op_type} node"
    if node.name:
        text += f" {node.name!r}"
    if node.outputs:
        text += f" with output {node.outputs[0].name!r}"
    return text

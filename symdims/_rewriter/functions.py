"""Inline a model's local functions.

onnx-ir's InlinePass refuses graph attributes and any other opset version, and leaves an omitted
output without a name.
"""

from __future__ import annotations

from collections import Counter

import onnx
import onnx_ir as ir
from onnx_ir.passes import common

from symdims._errors import SymdimsError
from symdims._graph.walks import all_nodes, call_arguments, defined_values, is_used, nested_nodes, subgraphs
from symdims._inference.annotate import forget_function_shapes
from symdims._rewriter.context import optional_operand
from symdims._rewriter.shadowing import rename_shadowing


def inline_functions(model: ir.Model) -> bool:
    """Bring a checked and sorted model into the form that the editor needs. Return whether it changed.

    That form has no functions, one value for each name, and an IR version that takes new initializers.
    """
    modified = bool(model.functions)
    if model.functions:
        forget_function_shapes(model)
        inline_calls(model)
        common.RemoveUnusedOpsetsPass()(model)
    if model.ir_version < 4:  # There, every initializer has to be an input.
        common.RemoveInitializersFromInputsPass()(model)
        model.ir_version = 4
        modified = True
    return rename_shadowing(model.graph) or modified


def inlined_copy(model: ir.Model) -> ir.Model:
    """Return a copy in the form that `inline_functions` gives. It shares the weights."""
    copy = model.clone()
    inline_functions(copy)
    return copy


def inline_calls(model: ir.Model) -> None:
    """Replace each call by the function's nodes, and remove the functions."""
    _Inliner(model).inline_calls(model.graph)
    model.functions.clear()


class _Inliner:
    """An inliner keeps the names unique across all calls of one model."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._value_names = _UniqueNames({value.name for value in defined_values(model.graph)})
        self._node_names = _UniqueNames({node.name for node in all_nodes(model.graph)})
        self._imported: set[ir.OperatorIdentifier] = set()

    def inline_calls(self, graph: ir.Graph) -> None:
        pending = list(reversed(graph))
        while pending:
            node = pending.pop()
            function = self._model.functions.get(node.op_identifier())
            if function is None:
                for subgraph in subgraphs(node):
                    self.inline_calls(subgraph)
            else:
                pending += reversed(self._inline(graph, node, function))

    def _inline(self, graph: ir.Graph, call: ir.Node, function: ir.Function) -> list[ir.Node]:
        """Return the nodes that have taken the place of `call`."""
        if len(call.inputs) > len(function.inputs) or len(call.outputs) > len(function.outputs):
            raise SymdimsError(f"a call of the function {function.name!r} has more inputs or outputs than it has")
        self._import_opsets(function)
        body = function.graph.clone()
        _pass_attributes(call, function, body)
        for node in all_nodes(body):
            node.name = self._node_names.take(node.name or "node")
            for key, text in call.metadata_props.items():
                node.metadata_props.setdefault(key, text)
            for output in node.outputs:
                output.name = output.name and self._value_names.take(output.name)

        results = self._results(body)
        for position, parameter in enumerate(body.inputs):
            argument = optional_operand(call, position)
            for user, index in parameter.uses():
                user.replace_input_with(index, argument)
        nodes = list(body)
        body.remove(nodes)
        graph.insert_before(call, nodes)
        for old, result in zip(call.outputs, results):
            if old.name or is_used(old):
                _take_place(result, old)
        _remove(graph, call)
        return nodes

    def _results(self, body: ir.Graph) -> list[ir.Value]:
        """Take the outputs off `body`. Each must be a value of its own, so an input or a repeat gets an Identity."""
        outputs = list(body.outputs)
        body.outputs.clear()
        results: list[ir.Value] = []
        for output in outputs:
            if output.producer() is None or output in results:
                copy = ir.Value(name=self._value_names.take(f"{output.name}_copy"))
                body.append(ir.node("Identity", [output], outputs=[copy], name=self._node_names.take("node")))
                output = copy
            results.append(output)
        return results

    def _import_opsets(self, function: ir.Function) -> None:
        """Add the function's opset imports to the model's.

        A function may import another version than the model, if its operators are the same in both.
        """
        if function.identifier() in self._imported:
            return
        self._imported.add(function.identifier())
        imports = self._model.opset_imports
        for domain, version in function.opset_imports.items():
            imports.setdefault(domain, version)
        for node in all_nodes(function.graph):
            if node.domain in function.opset_imports:
                own = function.opset_imports[node.domain]
                outer = imports[node.domain]
                if own != outer and _definition(node, own) != _definition(node, outer):
                    raise SymdimsError(
                        f"the function {function.name!r} imports opset {own} and the model opset {outer}, "
                        f"in which its {node.op_type} is another operator"
                    )


class _UniqueNames:
    """A name stays as it is the first time, and then gets the endings `_2`, `_3` and so on."""

    def __init__(self, taken: set[str | None]) -> None:
        self._taken = taken
        self._repeats: Counter[str] = Counter()

    def take(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._repeats[wanted] += 1
            name = f"{wanted}_{self._repeats[wanted] + 1}"
        self._taken.add(name)
        return name


def _definition(node: ir.Node, opset: int) -> int | None:
    """Return the opset that defined the operator as it is in `opset`, or None if onnx does not know it."""
    if not onnx.defs.has(node.op_type, opset, node.domain):
        return None
    return onnx.defs.get_schema(node.op_type, opset, node.domain).since_version


def _pass_attributes(call: ir.Node, function: ir.Function, body: ir.Graph) -> None:
    """Resolve each reference to an attribute. One that is neither given nor has a default is left out."""
    arguments = call_arguments(function, call.attributes.values())
    for node in all_nodes(body):
        for name, attribute in list(node.attributes.items()):
            if attribute.ref_attr_name is None:
                continue
            argument = arguments.get(attribute.ref_attr_name)
            if argument is None:
                del node.attributes[name]
            else:
                node.attributes[name] = _copied(argument, name)


def _copied(attribute: ir.Attr, name: str) -> ir.Attr:
    """Copy an attribute under `name`. A graph belongs to one node, so each use gets its own."""
    value = attribute.value
    if attribute.type is ir.AttributeType.GRAPH:
        value = value.clone(allow_outer_scope_values=True)
    elif attribute.type is ir.AttributeType.GRAPHS:
        value = [graph.clone(allow_outer_scope_values=True) for graph in value]
    return ir.Attr(name, attribute.type, value, doc_string=attribute.doc_string)


def _take_place(new: ir.Value, old: ir.Value) -> None:
    """Give `new` the name, the annotations and the readers of `old`."""
    new.name = old.name or new.name
    new.type = old.type or new.type
    new.shape = old.shape
    new.doc_string = old.doc_string
    new.metadata_props.update(old.metadata_props)
    new.meta.update(old.meta)
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def _remove(graph: ir.Graph, call: ir.Node) -> None:
    """The graphs that the call passed must stop counting as readers too."""
    for node in nested_nodes(call):
        node.resize_inputs(0)
    graph.remove(call, safe=True)

"""This pass computes each distinct size and shape vector once, from the earliest value that has it.

On its way, it computes in int64 the sizes that a model takes through int32, so that they meet the
others, and it gives a Resize constant scales in place of computed sizes.
"""

from __future__ import annotations

import operator
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any

import numpy as np
import onnx_ir as ir

from symdims._algebra.expr import Dim, product, symbols
from symdims._graph.quantized_groups import QUANTIZERS
from symdims._graph.walks import given_inputs, is_used
from symdims._ops import MOVES, RESHAPES
from symdims._ops.integers import is_modest
from symdims._ops.slicing import cuts
from symdims._ops.tensor import MAX_INTEGER_ELEMENTS, DataType, Tensor
from symdims._rewriter.context import GraphFacts, RewriteContext, input_of, on, operand, operands, optional_operand
from symdims._rewriter.editor import Editor
from symdims._rewriter.matching import attributes_of, copy_node
from symdims._rewriter.plan import Input, Operand, Plan, Planned, ints, new
from symdims._simplify.matching import holds_sizes
from symdims._simplify.size_recipes import Sizes, SizeSources, is_present
from symdims._sizes.solver import size_at

_MAY_OVERFLOW: dict[str, Callable[..., Any]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "ReduceProd": lambda x: product(x.ravel()),  # it saturates, where the Cast would wrap
}
_ON_ALL_INPUTS = ("Add", "Sub", "Mul", "Neg", "Concat", "Div", "Max", "Min", "Mod")
_ON_FIRST_INPUT = {*MOVES, "ReduceProd"} - {"Identity"}

_LARGE_SIZE = 2**16
# These fractions are exact in float32.
_SCALES = [(times, 1) for times in (*range(1, 17), 32, 64)] + [(1, 2), (1, 4), (1, 8), (1, 16)]

# Several runtimes take no shape that these build.
_SCATTERS = ("Scatter", "ScatterElements", "ScatterND")
_ARITHMETIC = ("Add", "Div", "Max", "Min", "Mod", "Mul", "Neg", "Sub")


@on(*_ON_ALL_INPUTS, *_ON_FIRST_INPUT)
def narrow_afterwards(context: RewriteContext) -> Plan | None:
    """Rewrite `Add(Cast(a, int32), Cast(b, int32)) -> Cast(Add(a, b), int32)`, and likewise for other nodes.

    The Cast thus moves down until it meets the one that widens again.
    """
    node = context.node
    results = [context[output] for output in node.outputs]
    if any(x.dtype is not DataType.INT32 or x.elements is None for x in results):
        return None
    if all(x.ints for x in results):  # these become constants anyway
        return None
    narrow = operands(node) if node.op_type in _ON_ALL_INPUTS else [operand(node, 0)]
    inputs = _widened(context, narrow)
    if not inputs:
        return None
    if node.op_type in _MAY_OVERFLOW:
        # The node does not overflow if inference has found the exact result for it.
        arrays: list[Any] = [context[value].array for value in narrow]
        exact = np.ravel(_MAY_OVERFLOW[node.op_type](*map(np.atleast_1d, arrays)))
        if not context.same_dims(tuple(exact), context.result.symbolic_ints or ()):
            return None
    wide = copy_node(node, *inputs, *node.inputs[len(narrow) :])
    casts = [new("Cast", output, to=int(DataType.INT32)) for output in wide.outputs]
    return Plan(dict(zip(node.outputs, casts)))


@on("Cast", "Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
def read_wide(context: RewriteContext) -> Plan | None:
    """Rewrite `Less(Cast(a, int32), Cast(b, int32)) -> Less(a, b)`, and likewise for a Cast."""
    inputs = _widened(context, operands(context.node))
    if not inputs:
        return None
    return context.replace(copy_node(context.node, *inputs))


def _widened(facts: GraphFacts, values: list[ir.Value]) -> list[Operand] | None:
    """Return the int64 form of each int32 value, if each is a constant or a Cast that loses nothing.

    At least one must be such a Cast.
    """
    widened: list[Operand] = []
    has_cast = False
    for value in values:
        tensor = facts[value]
        if tensor.dtype is not DataType.INT32 or tensor.symbolic_ints is None:
            return None
        array = facts.array(value, MAX_INTEGER_ELEMENTS)
        if array is not None:
            widened.append(array.astype(np.int64))
            continue
        source = input_of(value, "Cast")
        if not source or facts[source].dtype is not DataType.INT64:
            return None
        if not facts.same_dims(facts[source].symbolic_ints, tensor.symbolic_ints):
            return None
        widened.append(source)
        has_cast = True
    return widened if has_cast else None


@on("Resize")
def scale_by_constants(context: RewriteContext) -> Plan | None:
    """Rewrite `Resize(x[h, w], sizes=[2*h, 2*w]) -> Resize(x, scales=[2, 2])`.

    Given sizes, ONNX Runtime samples by their quotient with the input's, which is the same float.
    """
    node = context.node
    x = operand(node, 0)
    sizes = optional_operand(node, 3)
    if not sizes or context[sizes].symbolic_ints is None or context[sizes].ints is not None:
        return None
    if not context[x].shape or not context.result.shape:
        return None
    attributes = attributes_of(node)
    if attributes.get("keep_aspect_ratio_policy", "stretch") != "stretch":
        return None
    # In this mode, the spec applies the scales to the crop.
    if attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        return None
    before = context.dims(x)
    after = context.dims(node.outputs[0])
    axes = attributes.get("axes") or range(len(before))
    scales = [_scale(context, before[axis], after[axis]) for axis in axes]
    if None in scales:
        return None
    constant = np.array(scales, np.float32)
    return context.replace(new("Resize", x, node.inputs[1], constant, **attributes))


def _scale(facts: GraphFacts, before: Dim, after: Dim) -> float | None:
    """Return `after / before`, if that is proved to be one of the exact scales."""
    sizes = {symbol.name: _LARGE_SIZE for symbol in (*symbols(before), *symbols(after))}
    old_size = size_at(before, sizes) or 0
    new_size = size_at(after, sizes) or 0
    for times, parts in _SCALES:
        # Only a scale that is nearly right at large sizes is worth a proof.
        is_near = abs(old_size * times - new_size * parts) <= _LARGE_SIZE // 2
        if is_near and facts.table.equal(before * times, after * parts):
            return times / parts
    return None


_FORM_RULES = [narrow_afterwards, read_wide, scale_by_constants]
_FORM_OPS = frozenset(op for rule in _FORM_RULES for op in rule.anchors)


def share_sizes(editor: Editor) -> Iterator[Plan]:
    """Rewrite `Gather(Shape(y), 0) -> Gather(Shape(x), 0)` if `x` is the first value with that dim."""
    return _SizeSharing(editor, editor.model.graph, None).run()


class _SizeSharing:
    """This shares the sizes of one graph. It may use the values of outer graphs, but not the reverse."""

    def __init__(self, editor: Editor, graph: ir.Graph, outer: _SizeSharing | None) -> None:
        self._editor = editor
        self._graph = graph
        self._facts = GraphFacts(editor, graph)
        self._sources: SizeSources = SizeSources(self._facts.table, editor.opset, outer._sources if outer else None)
        # These hold the first value with given elements, and the first with a given shape.
        self._by_elements: MutableMapping[Sizes, ir.Value] = ChainMap({}, outer._by_elements) if outer else {}
        self._by_shape: dict[tuple[Dim, ...], ir.Value] = {}

    def run(self) -> Iterator[Plan]:
        editor = self._editor
        tensors = editor.tensors
        for value in self._graph.inputs:
            self._record(value, tensors[value])
        for node in list(self._graph):
            if node.graph is None:  # an earlier plan has removed it
                continue
            for subgraph in editor.inferred.live_subgraphs(node):
                yield from _SizeSharing(editor, subgraph, self).run()
            op = editor.kind(node)
            plan = None
            if op in _FORM_OPS:
                plan = self._change_form(node)
            if op == "Slice" and not plan:
                plan = self._end_at_size(node)
            if plan:
                yield plan
            for output in node.outputs:
                if holds_sizes(tensors[output]) and is_used(output):
                    yield from self._share(node, output)
            # Record the outputs only now, or one of them could be made from another.
            if node.graph is not None:
                for output in node.outputs:
                    self._record(output, tensors[output])

    def _change_form(self, node: ir.Node) -> Plan | None:
        """Return the plan of the first rule for int32 sizes or for Resize that applies."""
        first = optional_operand(node, 0)
        # Nearly every node ends here, far sooner than in the rules themselves.
        if not first or (node.op_type != "Resize" and self._facts[first].dtype is not DataType.INT32):
            return None
        for rule in _FORM_RULES:
            if node.op_type in rule.anchors:
                plan = rule.apply(self._facts.at(node))
                if plan:
                    return plan
        return None

    def _end_at_size(self, node: ir.Node) -> Plan | None:
        """Rewrite `x[0:end] -> x[0:size of the result]`, if arithmetic may make `end` the largest integer."""
        facts = self._facts
        end = optional_operand(node, 2)
        if not end or not holds_sizes(facts[end]) or all(map(is_modest, facts[end].symbolic_ints or ())):
            return None
        made = facts.decode(cuts, node)
        dims = facts[node.outputs[0]].shape
        if not made or not dims or any(cut.start != 0 or cut.step != 1 for cut in made):
            return None
        sizes = self._vector(dims[cut.axis] for cut in made)
        if not self._find(sizes) and not self._sources.recipe(sizes):
            return None
        return Plan({Input(node, 2): self._make(sizes, {})})

    def _record(self, value: ir.Value, tensor: Tensor) -> None:
        """Remember that later nodes can take sizes from the dims or the elements of `value`."""
        if tensor.shape is None:
            return
        first = self._by_shape.get(tensor.shape)
        if tensor.elements is None and first and is_present(first):
            return
        node = value.producer()
        if node and not is_used(value):  # the node may leave this output out
            return
        if tensor.elements is None:
            # A runtime makes one integer kernel of a quantized group, unless a Shape reads inside it.
            if node and any(each.op_type in QUANTIZERS for each in (node, *value.consumers())):
                return
            self._by_shape[tensor.shape] = value
            self._sources.note(value, self._vector(tensor.shape), is_dim=True)
        elif holds_sizes(tensor) and tensor.rank < 2:
            sizes = self._sizes(tensor)
            if not self._find(sizes):
                self._by_elements[sizes] = value
            self._sources.note(value, sizes, is_dim=False)

    def _vector(self, dims: Iterable[Dim]) -> Sizes:
        """Return a vector of these dims, each in its simplest form."""
        return Sizes.vector(list(map(self._facts.table.simplify, dims)))

    def _sizes(self, tensor: Tensor) -> Sizes:
        """Return the elements of the tensor, each in its simplest form."""
        return Sizes(self._vector(tensor.symbolic_ints or ()).elements, tensor.static or ())

    def _share(self, node: ir.Node, output: ir.Value) -> Iterator[Plan]:
        """Yield the plan that computes `output` in a better way, if there is one."""
        tensor = self._facts[output]
        sizes = self._sizes(tensor)
        planned: dict[Sizes, Planned] = {}
        if self._has_better(node, sizes):
            yield Plan({output: self._make(sizes, planned)})
        elif tensor.rank == 0 and self._facts.kind(node) in _ARITHMETIC:
            # Compute on vectors, as Shape gives them and Concat takes them. The scalar comes last.
            vectors = [self._vector(self._facts[value].symbolic_ints or ()) for value in operands(node)]
            if all(map(self._is_available, vectors)):
                inputs = [self._make(each, planned) for each in vectors]
                vector = copy_node(node, *inputs)
                planned[Sizes.vector(sizes.elements)] = vector
                yield Plan({output: new("Squeeze", vector, axes=[0])})
        for sizes, each in planned.items():
            if each in self._editor.built:
                self._by_elements[sizes] = self._editor.built[each].outputs[0]

    def _is_available(self, vector: Sizes) -> bool:
        """Return whether this is a vector of one size that need not be made from a scalar."""
        if len(vector.elements) != 1:
            return False
        if vector.constants is not None:
            return True
        found = self._find(vector)
        if found:
            node = found.producer()
            return not node or node.op_type not in RESHAPES
        recipe = self._sources.recipe(vector)
        return recipe is not None and recipe.op != "Reshape"

    def _has_better(self, node: ir.Node, sizes: Sizes) -> bool:
        """Return whether `sizes` exist already, or have a better recipe than `node`."""
        is_scatter = node.op_type in _SCATTERS
        if node.op_type == "Identity" or (len(sizes.shape) > 1 and not is_scatter):
            return False
        if self._find(sizes) or sizes.constants is not None:
            return True
        recipe = self._sources.recipe(sizes)
        if not recipe:
            return False
        # A node that reads the same values as the recipe is as good, whatever its operator.
        needed = set()
        for each in recipe.inputs:
            if not isinstance(each, Sizes) or each.constants is None:
                needed.add(self._find(each))
        read = {value for value in given_inputs(node) if not self._facts.stored(value)}
        return is_scatter or needed != read

    def _find(self, wanted: object) -> ir.Value | None:
        """Return the value that the graph has for an input of a recipe, which is a value or `Sizes`."""
        value = wanted
        if isinstance(wanted, Sizes):
            value = self._by_elements.get(wanted)
            if value is None:
                # The sizes of an outer graph may be simpler in this one.
                simpler = self._vector(wanted.elements).elements
                value = self._by_elements.get(Sizes(simpler, wanted.shape))
        if value is not None and isinstance(value, ir.Value) and is_present(value):
            return value
        return None

    def _make(self, wanted: object, planned: dict[Sizes, Planned]) -> Operand:
        """Find `wanted`, or follow its recipe. `planned` collects the new nodes."""
        if isinstance(wanted, Sizes) and wanted.constants is not None:
            return ints(wanted.constants).reshape(wanted.shape)
        found = self._find(wanted)
        if found:
            return found
        assert isinstance(wanted, Sizes)
        if wanted not in planned:
            recipe = self._sources.recipe(wanted)
            assert recipe is not None
            inputs = [self._make(each, planned) for each in recipe.inputs]
            planned[wanted] = new(recipe.op, *inputs, **recipe.attributes)
        return planned[wanted]

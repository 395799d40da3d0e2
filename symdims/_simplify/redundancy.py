"""These rules drop what nothing uses, compute each expression once, and store each constant once."""

from __future__ import annotations

from collections.abc import Hashable, Iterator

import onnx_ir as ir
from onnx_ir import AttributeType

from symdims._graph.walks import is_used, op_name
from symdims._ops import COMMUTATIVE
from symdims._ops.tensor import MAX_INTEGER_ELEMENTS, DataType
from symdims._ort.targets import TARGETS
from symdims._rewriter.constants import SMALL_BYTES, sharing_key
from symdims._rewriter.context import GraphFacts, RewriteContext, on
from symdims._rewriter.editor import Editor
from symdims._rewriter.plan import NEVER_MERGED, Operand, Plan

# Any other custom operator may be random.
_FUSED = frozenset(op for target in TARGETS.values() for op in target.operators)


def share_initializers(editor: Editor) -> Iterator[Plan]:
    """Drop the unused initializers, and keep the first of those that are equal."""
    main = editor.model.graph
    initializers: list[ir.Value] = []
    for graph in (main, *editor.outer):
        initializers += graph.initializers.values()
    for value in initializers:
        if editor.constants.is_first(value) and value.uses():
            continue
        stored = editor.inferred.stored(value)
        if stored is None or value.is_graph_output():
            continue
        if not value.uses():
            yield Plan({value: None})
            continue
        if _is_packed_at_load(value) and stored.nbytes > SMALL_BYTES:
            continue
        first = editor.constants.first_equal(value, stored)
        if first is value:
            continue
        if first.graph is main or first.graph is value.graph:
            yield Plan({value: first})
        else:
            # Two branches cannot see each other, so they share a new one in the main graph.
            yield Plan({first: stored, value: stored})


def _is_packed_at_load(value: ir.Value) -> bool:
    """Return whether ONNX Runtime may make a MatMulNBits of this quantized weight.

    If the weight is shared, it declines or fails to load.
    """
    for user, _ in value.uses():
        if user.op_type == "DequantizeLinear":
            if any(reader.op_type in ("MatMul", "Gemm") for reader in user.successors()):
                return True
    return False


def lift_constants(editor: Editor) -> Iterator[Plan]:
    """Make initializers of all Constant nodes in one plan, since they may be a third of an export."""
    facts = GraphFacts(editor)
    known: dict[ir.Value, Operand] = {}
    for node in facts.positions:
        if editor.kind(node) == "Constant" and not facts.is_frozen(node):
            known |= _known_outputs(facts, node)
    if known:
        yield Plan(known)


@on()
def drop_unused(context: RewriteContext) -> Plan | None:
    """Remove a node if nothing reads its outputs."""
    outputs = context.node.outputs
    if not outputs or any(map(is_used, outputs)):
        return None
    return Plan(dict.fromkeys(outputs))


@on()
def replace_known(context: RewriteContext) -> Plan | None:
    """Replace each output whose elements are known by an initializer, as in `Shape(x[2, 3]) -> [2, 3]`."""
    if context.node.op_type == "Identity":  # it only stays to name an output
        return None
    known = _known_outputs(context, context.node)
    return Plan(known) if known else None


def _known_outputs(facts: GraphFacts, node: ir.Node) -> dict[ir.Value, Operand]:
    """Return the contents of the used outputs that the model stores, or that inference has computed."""
    known = {}
    for output in node.outputs:
        tensor = facts[output]
        if (tensor.elements is None and node.op_type != "Constant") or not is_used(output):
            continue
        contents: Operand | None = None
        if tensor.dtype is not DataType.STRING:
            contents = facts.array(output, MAX_INTEGER_ELEMENTS)
        if contents is None:
            contents = facts.stored(output)
        if contents is not None:
            known[output] = contents
    return known


@on()
def merge_duplicate(context: RewriteContext) -> Plan | None:
    """Rewrite `a = Op(x); b = Op(x) -> b = a`. The first node may be in an outer graph."""
    node = context.node
    op = op_name(node)
    if op in NEVER_MERGED or (node.domain and op not in _FUSED):
        return None
    inputs: Hashable = node.inputs
    if op in COMMUTATIVE:
        inputs = frozenset(node.inputs)
    key = op, inputs, _details(node)
    seen = context.memo.setdefault("duplicates", {})
    graph = node.graph
    while graph is not None:
        twin = seen.get((graph, key), node)
        if twin is not node and twin.graph is graph:
            first, later = context.in_order((twin, node))
            replacements = dict(zip(later.outputs, first.outputs))
            if first.graph is graph and all(_can_replace(context, *pair) for pair in replacements.items()):
                seen[graph, key] = first
                return Plan(replacements)
        graph = context.outer.get(graph)
    seen[node.graph, key] = node
    return None


def merge_duplicates_at_first(editor: Editor) -> Iterator[Plan]:
    """Merge the duplicates of the model as it came. Later ones are left to `merge_duplicate`."""
    if editor.memo.get("duplicates"):
        return
    for node in list(editor.positions):
        if node in editor.positions and editor.kind(node):
            plan = merge_duplicate.apply(RewriteContext(editor, node))
            if plan is not None:
                yield plan


def _can_replace(facts: GraphFacts, later: ir.Value, first: ir.Value) -> bool:
    """Return whether `first` may take the place of its duplicate `later`."""
    dtype = facts[later].dtype
    if dtype is DataType.FLOAT16:
        # ONNX Runtime rounds a float16 only where it leaves its graph.
        return first.graph is later.graph and first.is_graph_output() == later.is_graph_output()
    # An output that is no tensor would take an Identity, which older opsets have for tensors alone.
    return dtype is not None or not later.is_graph_output()


def _details(node: ir.Node) -> Hashable:
    """Return a key for the node's attributes, and for which of its outputs are present."""
    attributes = node.attributes.data
    outputs = node.outputs
    if not attributes and len(outputs) == 1:  # most nodes take this short cut
        return bool(outputs[0].name)
    is_present = [bool(output.name) for output in outputs]
    return frozenset(map(_attribute_key, attributes.values())), *is_present


def _attribute_key(attribute: ir.Attr) -> Hashable:
    """Return a key that two attributes share only if they are the same."""
    kind, value = attribute.type, attribute.value
    if kind in (AttributeType.INT, AttributeType.STRING):
        return attribute.name, value
    if kind in (AttributeType.INTS, AttributeType.STRINGS):
        return attribute.name, tuple(value)
    if kind in (AttributeType.FLOAT, AttributeType.FLOATS):
        return attribute.name, repr(value)  # tells 0.0 from -0.0
    if kind is AttributeType.TENSOR and value.size == 1:
        key = sharing_key(value)
        if key is not None:
            return attribute.name, key
    return object()  # a subgraph, say, is equal to nothing

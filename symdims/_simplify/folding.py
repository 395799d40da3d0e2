"""Which nodes on constants may give way to their results, and the plan that does it."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Collection, Container, Iterable, Iterator, Sequence

import onnx_ir as ir

from symdims._graph.walks import is_used, subgraphs
from symdims._ops import RANDOM
from symdims._ops.tensor import INTEGER_RANGES, MAX_FLOAT_ELEMENTS, TRACKED_FLOATS, DataType, Tensor
from symdims._rewriter.constants import SMALL_BYTES
from symdims._rewriter.context import RewriteContext, on
from symdims._rewriter.editor import Editor
from symdims._rewriter.plan import Operand, Plan
from symdims._rewriter.steps import EXACT
from symdims._simplify.evaluation import Array, evaluate

MAX_INPUT_BYTES = 2**30  # of one node
_MAX_NEW_BYTES = 2**26  # by which its results may exceed them, unless the fold limit is higher
_MAX_SEARCHED_BYTES = 2**22  # for a node whose result's size is not known beforehand

_DTYPES = frozenset([*INTEGER_RANGES, *TRACKED_FLOATS, DataType.BFLOAT16])
_KEPT = frozenset([*RANDOM, "Dropout", "Constant", "Identity"])  # an Identity only stays to name an output
_QUANTIZED = re.compile("[Qq]uantizeLinear|QLinear|Integer$")
_SEARCHES = ("Compress", "NonMaxSuppression", "NonZero", "Unique")


@on()
def fold(context: RewriteContext) -> Plan | None:
    """A fold that costs next to nothing is made at once, for the other rules to build on. `chains` has the rest."""
    editor, node = context.editor, context.node
    if not is_foldable(editor, node, ()):
        return None
    added = growth(editor, [node])
    # A large tensor with several readers is read once for all of them.
    rereads = any(size_in_bytes(editor[x]) > _MAX_SEARCHED_BYTES and len(x.uses()) > 1 for x in given(node))
    return None if rereads or added > SMALL_BYTES or not editor.budget.allows(added) else folded(editor, [node])


def is_foldable(editor: Editor, node: ir.Node, computed: Container[ir.Value]) -> bool:
    """Given that the values in `computed` are folded with it."""
    for value in node.inputs:
        if value is not None and value not in computed and editor.inferred.stored(value) is None:
            return False
    op = node.op_type
    if node.domain or op in _KEPT or _QUANTIZED.search(op) or subgraphs(node) or node in editor.unfoldable:
        return False
    inputs, results = [editor[x] for x in given(node)], [editor[x] for x in node.outputs if is_used(x)]
    if not inputs or not results or any(x.dtype not in _DTYPES for x in inputs + results) or editor.is_frozen(node):
        return False
    if any(x.static is None for x in (inputs if op in _SEARCHES else inputs + results)):
        return False
    read, written = sum(map(size_in_bytes, inputs)), sum(map(size_in_bytes, results))
    if read > (_MAX_SEARCHED_BYTES if op in _SEARCHES else MAX_INPUT_BYTES):
        return False
    if written - read > max(_MAX_NEW_BYTES, editor.options.fold_limit or 0) or _widens(inputs[0], results[0]):
        return False
    # In `floor(log(n) / log(2))`, the last bit decides, and it is the user's runtime that has to give it.
    return op in EXACT or editor.steps.keep_last_bit.isdisjoint(node.outputs)


def growth(editor: Editor, nodes: Collection[ir.Node]) -> int:
    """The bytes that folding all of `nodes` adds. What only lies between them does not count."""
    inside = set(nodes)
    return sum(size_in_bytes(editor[x]) for node in nodes for x in ends(node, inside)) - freed(editor, inside)


def freed(editor: Editor, nodes: Collection[ir.Node], among: Iterable[ir.Value] | None = None) -> int:
    """The bytes of the stored inputs that nothing but `nodes` reads."""
    values = {value for node in nodes for value in given(node)} if among is None else set(among)
    stored = (editor.inferred.stored(value) for value in values if not _is_needed(value, nodes))
    return sum(tensor.nbytes for tensor in stored if tensor is not None)


def folded(editor: Editor, nodes: Sequence[ir.Node]) -> Plan | None:
    """`nodes` are in order. If any of them cannot be computed, it is marked as unfoldable and there is no plan."""
    inside, arrays, is_whole = set(nodes), dict[ir.Value, Array | None](), True
    reads_left = Counter(value for node in nodes for value in given(node))
    results: dict[ir.Value, Operand] = {}
    added = -freed(editor, inside)
    for node in nodes:
        for value in given(node):
            if value not in arrays and (tensor := editor.inferred.stored(value)) is not None:
                arrays[value] = editor.storage.read(tensor)
        outputs = _outputs(editor, node, [None if value is None else arrays.get(value) for value in node.inputs])
        if not outputs:
            editor.unfoldable.add(node)
            is_whole = False
        for value in ends(node, inside) if is_whole else ():
            results[value], added = editor.storage.hold(outputs[value]), added + outputs[value].nbytes
        arrays.update((value, array) for value, array in outputs.items() if reads_left[value])
        for value in given(node):
            reads_left[value] -= 1
            if not reads_left[value]:
                arrays.pop(value, None)
    return Plan(results, growth=added) if is_whole and results else None


def ends(node: ir.Node, inside: Container[ir.Node]) -> Iterator[ir.Value]:
    """The outputs that are needed beyond the nodes `inside`."""
    return (value for value in node.outputs if _is_needed(value, inside))


def given(node: ir.Node) -> Iterator[ir.Value]:
    return (value for value in node.inputs if value is not None)


def size_in_bytes(tensor: Tensor) -> int:
    """0 if it is not known."""
    return 0 if tensor.dtype is None or tensor.static is None else math.prod(tensor.static) * tensor.dtype.bitwidth // 8


def _is_needed(value: ir.Value, inside: Container[ir.Node]) -> bool:
    return value.is_graph_output() or any(use.node not in inside for use in value.uses())


def _outputs(editor: Editor, node: ir.Node, inputs: list[Array | None]) -> dict[ir.Value, Array]:
    if any(array is None and value is not None for value, array in zip(node.inputs, inputs)):
        return {}
    used = [value for value in node.outputs if is_used(value)]
    outputs = dict(zip(used, evaluate(node, inputs, editor[node.outputs[0]], editor.opset) or ()))
    return outputs if all(_fits(array, editor[value]) for value, array in outputs.items()) else {}


def _fits(array: Array, expected: Tensor) -> bool:
    is_typed = expected.dtype is not None and array.dtype == expected.dtype.numpy()
    return is_typed and expected.static in (None, array.shape)


def _widens(source: Tensor, result: Tensor) -> bool:
    """Weights are stored in 8 or 16 bits to keep the file small."""
    assert source.dtype is not None and result.dtype is not None
    is_narrow = source.dtype is not DataType.BOOL and source.dtype.itemsize <= 2
    is_wider = result.dtype.itemsize > source.dtype.itemsize and size_in_bytes(result) > size_in_bytes(source)
    return is_narrow and is_wider and math.prod(source.static or ()) > MAX_FLOAT_ELEMENTS


RULES = [fold]

"""Remove the spellings that tie a model to the exported size for no reason."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import onnx_ir as ir

from symdims._algebra.expr import symbols
from symdims._graph.walks import SIZE_READERS, all_nodes, subgraphs
from symdims._inference.result import Inference
from symdims._ops import RESHAPES
from symdims._ops.layout import permutation
from symdims._ops.slicing import cuts
from symdims._ort.hazards import Hazards
from symdims._rewriter.context import GraphFacts, RewriteContext, on, operand, operands, producer
from symdims._rewriter.editor import Editor
from symdims._rewriter.matching import known_rank
from symdims._rewriter.options import Options
from symdims._rewriter.plan import GUARD, Plan, new
from symdims._rewriter.worklist import Log, names_in, run_to_fixpoint
from symdims._simplify import SIMPLIFICATIONS
from symdims._simplify.slices import sliced

# These simplifications keep what the model computes from its sizes.
BEFORE_LENGTHS = ("unused", "indexing", "sequences")
# These keep the axes of size 1 where they are.
BEFORE_BATCH = (*BEFORE_LENGTHS, "constants", "folding", "branches", "slices", "chunks", "loops", "duplicates")


def simplified(model: ir.Model, families: Sequence[str]) -> GraphFacts:
    """Run only these families of simplifications, and return the facts about the result."""
    options = Options(skip=frozenset([GUARD, *names_in(SIMPLIFICATIONS)]) - set(families))
    inferred = Inference(model)
    frozen = set(Hazards(inferred, live_only=True).frozen)
    if "constants" not in families:
        frozen.update(_sized_by_model(inferred))
    editor = Editor(inferred, options, frozen)
    log = Log(options.edits_per_node * (len(editor.positions) + len(model.graph.initializers)))
    run_to_fixpoint(editor, [*SIMPLIFICATIONS, {"indexing": [fill_where], "slices": [drop_idle_cuts]}], log)
    if editor.edits:
        editor = Editor(Inference(model), options)
    return GraphFacts(editor)


def _sized_by_model(inferred: Inference) -> Iterator[ir.Value]:
    """Yield the results of the nodes that read a computed size. A rule would write the exported size in."""
    sizes: set[ir.Value] = set()
    data = set(inferred.model.graph.inputs)
    input_dims = {atom for dim in inferred.input_dims.values() for atom in symbols(dim)}
    for node in all_nodes(inferred.model.graph):
        dims = inferred[node.outputs[0]].symbolic_ints if node.op_type in SIZE_READERS else None
        # A count that depends on the values, such as that of a NonZero, is data.
        is_shape = dims is not None and all(symbols(dim) <= input_dims for dim in dims)
        reads_size = not sizes.isdisjoint(node.inputs)
        reads_data = not data.isdisjoint(node.inputs)
        if is_shape or reads_size:
            yield from node.outputs
        if is_shape or (reads_size and (not reads_data or node.op_type == "SplitToSequence")):
            sizes.update(node.outputs)
        elif reads_data or subgraphs(node):
            data.update(node.outputs)


@on("ScatterND")
def fill_where(context: RewriteContext) -> Plan | None:
    """Rewrite `x[mask] = value` as a Where, since the count of its NonZero would differ from row to row."""
    data, indices, updates = operands(context.node)
    while flattening := producer(updates, *RESHAPES):
        updates = operand(flattening, 0)
    expand = producer(updates, "Expand")
    transpose = producer(indices, "Transpose")
    nonzero = transpose and producer(transpose.inputs[0], "NonZero")
    if not nonzero or not expand or context.node.attributes.get_string("reduction", "none") != "none":
        return None
    flags, fill = operand(nonzero, 0), operand(expand, 0)
    rank = known_rank(context[flags])
    if (
        not rank
        or not context.same_dims(flags, (context[data].shape or ())[:rank])
        or context[fill].shape not in ((), (1,))
    ):
        return None
    if list(context.decode(permutation, transpose) or ()) != [1, 0] or context[data].dtype is ir.DataType.BOOL:
        return None
    mask = new("Cast", flags, to=ir.DataType.BOOL)
    if rank < context[data].rank:
        mask = new("Unsqueeze", mask, axes=list(range(rank, context[data].rank)))
    return context.replace(new("Where", mask, fill, data))


@on("Slice")
def drop_idle_cuts(context: RewriteContext) -> Plan | None:
    """Drop the axes that a Slice takes whole. TensorFlow lists every axis, the batch too."""
    x = operand(context.node, 0)
    if None in (context[x].shape, context.result.shape):
        return None
    listed = context.decode(cuts) or []
    kept = []
    for cut in listed:
        if not all(isinstance(number, int) for number in cut):
            return None
        if cut.step != 1 or not context.table.equal(context[x].dims[cut.axis], context.result.dims[cut.axis]):
            kept.append(cut)
    if kept == listed:
        return None
    return context.replace(sliced(x, kept) if kept else x)

"""Remove the spellings that tie a model to the exported size for no reason."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import onnx_ir as ir

from symdims._graphs import all_nodes, subgraphs
from symdims._inference.hazards import Hazards
from symdims._inference.ops.layout import RESHAPES, permutation
from symdims._inference.ops.slicing import cuts
from symdims._inference.result import Inference
from symdims._rewriting.context import Context
from symdims._rewriting.editor import Editor
from symdims._rewriting.plan import Operand, Plan, new
from symdims._rewriting.site import Site, on, operand, operands, producer
from symdims._rewriting.worklist import GUARD, Log, names_in, settle
from symdims._simplify import SIMPLIFICATIONS
from symdims._simplify.slices import sliced

# The simplifications that go first. Those for lengths keep what the model computes from its sizes, and those for the
# batch keep the axes of size 1 where they are.
BEFORE_LENGTHS = ("unused", "indexing", "sequences")
BEFORE_BATCH = (*BEFORE_LENGTHS, "constants", "folding", "branches", "slices", "chunks", "loops", "duplicates")


def simplified(model: ir.Model, families: Sequence[str]) -> Site:
    context = Context(skip=frozenset([GUARD, *names_in(SIMPLIFICATIONS)]) - set(families))
    inferred = Inference(model)
    frozen = {
        *Hazards(inferred, live_only=True).frozen,
        *(() if "constants" in families else _sized_by_model(inferred)),
    }
    editor = Editor(inferred, context, frozen)
    log = Log(context.edits_per_node * (len(editor.positions) + len(model.graph.initializers)))
    settle(editor, [*SIMPLIFICATIONS, {"indexing": [fill_where], "slices": [drop_idle_cuts]}], log)
    return Site(Editor(Inference(model), context) if editor.edits else editor, ir.node("Identity", []))


def _sized_by_model(inferred: Inference) -> Iterator[ir.Value]:
    """The results of the nodes that read a size which the model computes. A rule would write in the exported one."""
    sizes: set[ir.Value] = set()
    data: set[ir.Value] = set(inferred.model.graph.inputs)
    for node in all_nodes(inferred.model.graph):
        is_shape = node.op_type in ("Shape", "Size") and inferred[node.outputs[0]].ints is not None
        if reads_size := not sizes.isdisjoint(node.inputs):
            yield from node.outputs
        if is_shape or (reads_size and (data.isdisjoint(node.inputs) or node.op_type == "SplitToSequence")):
            sizes.update(node.outputs)
            yield from node.outputs
        elif not data.isdisjoint(node.inputs) or subgraphs(node):
            data.update(node.outputs)


@on("ScatterND")
def fill_where(site: Site) -> Plan | None:
    """`x[mask] = value` without NonZero, whose count would differ from row to row."""
    data, indices, updates = operands(site.node)
    while flattening := producer(updates, *RESHAPES):
        updates = operand(flattening, 0)
    turn, spread = producer(indices, "Transpose"), producer(updates, "Expand")
    search = turn and producer(turn.inputs[0], "NonZero")
    if not search or not spread or site.node.attributes.get_string("reduction", "none") != "none":
        return None
    flags, fill = operand(search, 0), operand(spread, 0)
    rank = len(site[flags].shape or ())
    if not rank or not site.same_dims(flags, (site[data].shape or ())[:rank]) or site[fill].shape not in ((), (1,)):
        return None
    if list(site.decode(permutation, turn) or ()) != [1, 0]:
        return None
    mask: Operand = new("Cast", flags, to=ir.DataType.BOOL)
    if further := list(range(rank, site[data].rank)):
        mask = new("Unsqueeze", mask, axes=further)
    return None if site[data].dtype is ir.DataType.BOOL else site.replace(new("Where", mask, fill, data))


@on("Slice")
def drop_idle_cuts(site: Site) -> Plan | None:
    """TensorFlow lists every axis, the batch too."""
    x, made = operand(site.node, 0), site.decode(cuts) or []
    if None in (site[x].shape, site.result.shape) or not all(isinstance(number, int) for cut in made for number in cut):
        return None
    whole = {axis for axis, pair in enumerate(zip(site[x].dims, site.result.dims)) if site.table.equal(*pair)}
    kept = [cut for cut in made if cut.step != 1 or cut.axis not in whole]
    return site.replace(sliced(x, kept) if kept else x) if len(kept) < len(made) else None

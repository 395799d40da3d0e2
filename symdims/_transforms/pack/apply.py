"""Pack a model, and record that in its metadata."""

from __future__ import annotations

from functools import partial

import numpy as np
import onnx_ir as ir

from symdims._graph.walks import computed_from
from symdims._ops.tensor import DataType
from symdims._rewriter.context import GraphFacts
from symdims._rewriter.editor import Editor
from symdims._rewriter.names import NameGenerator
from symdims._rewriter.plan import Declined, Operand, new
from symdims._rewriter.worklist import Log
from symdims._transforms.mask_proof import ACTIVATIONS, ANY_ACTIVATIONS, PaddingMask
from symdims._transforms.pack.analysis import PaddingAnalysis
from symdims._transforms.pack.mask_search import PackedNodes, PackingObstacle, find_nodes_to_pack, may_have_mask
from symdims._transforms.pack.packer import Packer
from symdims._transforms.pack.padded_outputs import OutputFill
from symdims._transforms.pack.positions import along_axes, is_padded
from symdims._transforms.records.pack import PackRecord

PACK = PackRecord.KEY


def is_packed(facts: GraphFacts) -> bool:
    return any(isinstance(change, PackRecord) for change in facts.inferred.metadata.changes)


def pack(editor: Editor, log: Log) -> None:
    """Pack the model or leave it unchanged. After a change, the editor must not be used.

    Unless the user has asked for packing, no output may change, and an obstacle is no near miss.
    """
    graph = editor.model.graph
    facts = GraphFacts(editor)
    if is_packed(facts) or len(graph) == 0:
        return
    if not editor.options.pack and not may_have_mask(facts):
        return
    try:
        analysis, nodes = find_nodes_to_pack(facts, ACTIVATIONS if editor.options.pack else ANY_ACTIVATIONS)
        # A model is packed only once, so a part of it must not stand in the way of a later request.
        if not editor.options.pack and (analysis.fills or analysis.obstacles):
            return
        plan = Packer(facts, analysis).plan(nodes)
        objection = editor.objection(plan)
        if objection is not None:
            raise Declined(objection)
    except Declined as declined:
        if editor.options.pack:
            node = declined.node if isinstance(declined, PackingObstacle) else graph[0]
            log.misses[PACK, node] = declined.with_traceback(None)
        return

    # The commit replaces values, so from here on the outputs go by name.
    fills = {value.name: fill for value, fill in analysis.fills.items()}
    editor.inferred.metadata.changes.append(_record(analysis))
    _rename_changed_tensors(graph, analysis, nodes)
    editor.commit(plan, PACK)
    log.note_fused(editor, plan, PACK)
    outputs = {value.name: value for value in graph.outputs}
    for name, fill in fills.items():
        editor.change_output(outputs[name], partial(_filled, editor, analysis.mask, fill), PACK)
    if analysis.picks:
        graph.sort()  # The indices of the picks are now needed before the first packed node.


def _rename_changed_tensors(graph: ir.Graph, analysis: PaddingAnalysis, nodes: PackedNodes) -> None:
    """Leave a name only to the tensors that keep all their elements, so that they can be compared and kept."""
    names = NameGenerator(graph)
    packed = [value for node in nodes for value in node.outputs]
    after_packing = computed_from(graph, packed)
    for node in graph:
        for value in node.outputs:
            if value.name and value in after_packing and analysis.tokens.get(value) and not value.is_graph_output():
                value.name = names.fresh("unpacked")


def _filled(editor: Editor, mask: PaddingMask, fill: OutputFill, output: ir.Value) -> Operand:
    """Return `output` with the fill's number at the padded positions."""
    tensor = editor[output]
    assert tensor.dtype is not None
    is_real = new("Not", is_padded(mask))
    result: Operand = output
    for axes in fill.axes:
        flags = along_axes(is_real, axes, tensor.rank)
        if tensor.dtype is DataType.BOOL:
            result = new("And", flags, result)
        else:
            result = new("Where", flags, result, np.array(fill.number, tensor.dtype.numpy()))
    return result


def _record(analysis: PaddingAnalysis) -> PackRecord:
    zeroed = {}
    fills = {}
    for value, fill in analysis.fills.items():
        name = value.name or ""
        zeroed[name] = [(axes.rows, axes.positions) for axes in fill.axes]
        if fill.number != 0:
            fills[name] = fill.number
    return PackRecord(analysis.mask.value.name or "", analysis.mask.padding, zeroed, fills)

"""Convert a model to an older opset.

Operators that the older opset lacks are spelled out first, in nodes of the model's own opset. Then each
node gets the form that the older opset takes. onnx's converter does neither, and only goes on below opset 11.
"""

from __future__ import annotations

from functools import partial

import onnx
import onnx_ir as ir

from symdims._graph.walks import all_nodes, op_name
from symdims._inference.annotate import record_assumptions
from symdims._inference.assumptions import UserAssumptions
from symdims._inference.result import Inference
from symdims._rewriter.context import RewriteContext
from symdims._rewriter.editor import Editor
from symdims._rewriter.options import Options
from symdims._rewriter.plan import Declined, Output, Planned, new
from symdims._transforms.node_writer import NodeWriter
from symdims._transforms.opset.converter import convert
from symdims._transforms.opset.expansions import Expansion, expansion_of
from symdims._transforms.opset.hazards import load_time_objections
from symdims._transforms.opset.older_forms import LOWEST_OPSET, older_form
from symdims._transforms.opset.schemas import form_fault, refusal, schema_of, type_fault

# The rules cover what changed up to this opset. For later ones we rely on onnx's converter.
_NEWEST_KNOWN_OPSET = 27
_FIRST_IR_VERSION = 4  # Before it, every initializer has to be an input.
_LAST_OLD_DTYPE = ir.DataType.BFLOAT16  # Each later element type came with an IR version of its own.


def downgrade(inferred: Inference, options: Options, opset: int) -> None:
    """Convert the inferred model, which must have no functions. A refusal leaves it half converted."""
    model = inferred.model
    assumptions = UserAssumptions(allow_empty=inferred.user_assumptions.allow_empty)
    if model.opset_imports[""] > _NEWEST_KNOWN_OPSET:
        convert(model, max(opset, _NEWEST_KNOWN_OPSET))
        inferred = Inference(model, assumptions)
    own_target = max(opset, LOWEST_OPSET)
    if model.opset_imports[""] > own_target:
        original = model.clone()
        spell_out = partial(expansion_of, target=own_target)
        while _replace_nodes(Editor(inferred, options), spell_out, model.opset_imports[""], opset):
            inferred = Inference(model, assumptions)
        _change_forms(Editor(inferred, options), own_target, opset)
        inferred = Inference(model, assumptions)
        for node in all_nodes(model.graph):
            fault = type_fault(inferred, node, own_target)
            if fault:
                raise refusal(node, opset, fault)
        for node, reason in load_time_objections(original, model):
            raise refusal(node, opset, reason)
    convert(model, opset)
    _lower_ir_version(inferred)


def _change_forms(editor: Editor, target: int, asked: int) -> None:
    """Give each node its form at opset `target`, and the model that opset."""
    model = editor.model
    for node in all_nodes(model.graph):
        node.version = None
    _replace_nodes(editor, partial(older_form, target=target), target, asked)
    model.opset_imports[""] = target
    for node in all_nodes(model.graph):
        if schema_of(node, editor.opset):
            fault = form_fault(node, target)
            if fault:
                raise refusal(node, asked, fault)


def _replace_nodes(editor: Editor, rule: Expansion, opset: int, asked: int) -> bool:
    """Put what `rule` plans in the place of each node, as nodes of `opset`. Return whether any was replaced.

    The editor cannot do this: it infers new nodes at the model's opset, and passes over branches that never run.
    """
    replacements = {}
    for node in all_nodes(editor.model.graph):
        try:
            results = rule(RewriteContext(editor, node))
        except Declined as declined:
            raise refusal(node, asked, declined.reason) from None
        if results:
            replacements[node] = results
    record_assumptions(editor.inferred, editor.inferred.metadata.formulas)

    writer = NodeWriter(editor.model.graph, opset, "opset")
    values = {}
    for node, results in replacements.items():
        for old, result in zip(node.outputs, results):
            if result is None or not old.name:
                continue
            if not isinstance(result, Planned | Output):
                result = new("Identity", result)
            values[old] = writer.write(result, before=node)
    # A plan may read the output of another replaced node, so all are built before any takes its place.
    for old, value in values.items():
        _take_place(value, old)
    for node in replacements:
        assert node.graph is not None
        node.graph.remove(node, safe=True)
    return bool(replacements)


def _take_place(value: ir.Value, old: ir.Value) -> None:
    """Give `value` the readers, the name and the declarations of `old`, and likewise for their nodes."""
    node, old_node = value.producer(), old.producer()
    assert node is not None and old_node is not None
    if old is old_node.outputs[0] or op_name(node) == op_name(old_node):
        node.name = old_node.name
        node.doc_string = old_node.doc_string
        node.metadata_props.update(old_node.metadata_props)
    value.name = old.name
    value.type = old.type
    value.shape = old.shape
    value.doc_string = old.doc_string
    value.meta.update(old.meta)
    value.metadata_props.update(old.metadata_props)
    old.replace_all_uses_with(value, replace_graph_outputs=True)


def _lower_ir_version(inferred: Inference) -> None:
    """Give the model the IR version of its opset, since a tool that stops at that opset reads no newer one."""
    model = inferred.model
    for graph in model.graphs():
        for value in (*graph.inputs, *graph.initializers.values(), *graph.outputs):
            if value.dtype is not None and value.dtype > _LAST_OLD_DTYPE:
                return
    if getattr(model, "device_configurations", None):  # onnx-ir would drop them.
        return
    imports = [onnx.helper.make_opsetid(domain, version) for domain, version in model.opset_imports.items()]
    needed = onnx.helper.find_min_ir_version_for(imports, ignore_unknown=True)
    model.ir_version = min(model.ir_version, max(needed, _FIRST_IR_VERSION))

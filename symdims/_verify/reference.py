"""Make two models comparable, of which the second was asked to give something else than the first."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import onnx_ir as ir

from symdims._errors import SymdimsError
from symdims._inference.premises import DAMAGED, Metadata, Premises
from symdims._inference.result import Inference
from symdims._inference.tensor import DataType
from symdims._moves.packing import PACK, is_real, zero_padded_outputs, zero_unless
from symdims._rewriting.context import Context
from symdims._rewriting.editor import Editor
from symdims._rewriting.names import Names
from symdims._rewriting.plan import Input, Plan, ints, new
from symdims._transforms.keep import keep
from symdims.passes._pipeline import snapshot


def as_asked(old: ir.Model, new: ir.Model) -> tuple[ir.Model, ir.Model]:
    """Copies, with the changes that `new` has recorded beyond those of `old`."""
    before, after = Metadata.read(old).changes, Metadata.read(new).changes
    if after[: len(before)] != before or len(after) == len(before):
        return old, new
    old, new = snapshot(old), snapshot(new)
    try:
        for change in after[len(before) :]:
            if change.KEY == "keep":
                keep(old, change.to_json())
            if change.KEY == PACK:
                _leave_out_padding(old, change.to_json(), is_original=True)
                _leave_out_padding(new, change.to_json(), is_original=False)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise SymdimsError(DAMAGED) from error
    return old, new


def _leave_out_padding(model: ir.Model, record: Mapping[str, Any], *, is_original: bool) -> None:
    """The mask holds 0 and 1. An output that takes a position is only compared on inputs where that is real."""
    graph, names = model.graph, Names(model.graph)
    if is_original:  # inner tensors differ at padded positions, and must not be compared
        for value in (value for node in graph for value in node.outputs if value.name and not value.is_graph_output()):
            value.name = names.fresh("original")
    editor = Editor(Inference(model, Premises(allow_empty=True)), Context())
    mask = {value.name: value for value in graph.inputs}[record["mask"]]
    flags = new("Cast", new("Cast", mask, to=DataType.BOOL.value), to=int(mask.dtype or 0))
    editor.commit(Plan({Input(graph[0], 0): None} | {Input(*use): flags for use in mask.uses()}), PACK)
    if is_original:
        zero_padded_outputs(editor, record)
    for name, positions in record["picked"].items():
        if name not in [value.name for value in graph.outputs]:  # a later `keep` has dropped it
            continue
        real = is_real(mask, record["padding"])
        taken = real if positions is None else new("Gather", real, ints(positions), axis=1)
        least = new("ReduceMin", new("Cast", taken, to=DataType.FLOAT.value), keepdims=0)
        zero_unless(editor, {v.name: v for v in graph.outputs}[name], new("Cast", least, to=DataType.BOOL.value))

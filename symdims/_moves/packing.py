"""Skip the padding: each stretch of nodes that is parallel in batch and length runs on the real tokens alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from symdims._algebra.expr import Dim, Expr, symbol
from symdims._graphs import is_used
from symdims._inference.tensor import INTEGER_RANGES, DataType
from symdims._moves.padding import ZEROED_TYPES, Padding
from symdims._moves.probing import Mask
from symdims._moves.restating import resized, result_of, with_dims
from symdims._moves.sequences import Layout
from symdims._rewriting.draft import Draft
from symdims._rewriting.editor import Editor
from symdims._rewriting.plan import Declined, Operand, Plan, ints, new
from symdims._rewriting.site import Site
from symdims._rewriting.worklist import Log
from symdims._transforms.records.pack import PackRecord

Stretches: TypeAlias = "dict[ir.Node, list[Layout | None]]"

PACK = "pack"
_OLDEST_OPSET = 11  # of CumSum and GatherND
_COUNT = symbol("\udc80tokens")


class Obstacle(Declined):
    def __init__(self, reason: str, node: ir.Node) -> None:
        super().__init__(reason)
        self.node = node


def is_packed(editor: Editor) -> bool:
    return any(isinstance(change, PackRecord) for change in editor.inferred.metadata.changes)


def pack(editor: Editor, log: Log) -> None:
    """Records it in the metadata, or leaves a near miss."""
    if is_packed(editor) or not len(graph := editor.model.graph):
        return
    site = Site(editor, graph[0])
    try:
        padding, stretches = find_stretches(site)
        plan, record = _Packer(site, padding).plan(stretches), _record(site, padding)
        if editor.forbids(plan):
            raise Declined("the nodes to pack must stay as they are for the runtime's sake")
    except Declined as declined:
        log.misses[PACK, getattr(declined, "node", site.node)] = declined.with_traceback(None)
        return
    editor.commit(plan, PACK)
    log.note_fused(editor, plan, PACK)
    zero_padded_outputs(editor, record)
    editor.inferred.metadata.changes.append(PackRecord.from_json(record))


def find_stretches(site: Site) -> tuple[Padding, Stretches]:
    if site.opset < _OLDEST_OPSET:
        raise Declined(f"packing needs opset {_OLDEST_OPSET}")
    inputs = [value for value in site.editor.model.graph.inputs if _may_be_mask(site, value)]
    tried = [Padding(site, Mask(value, number)).of_one_sequence() for number in (0, 1) for value in inputs]
    # An input that only chooses what is pooled hides less than the padding mask.
    best = min(tried, key=lambda padding: (-len(padding.hidden), len(padding.obstacles)), default=None)
    if best is None or not best.hidden:
        _require_same_tokens(site, inputs)
    elif stretches := _with_products(site, best):
        return best, stretches
    if best is not None and best.obstacles:
        raise Obstacle(
            "this node reads every position, and no mask is proved to hide the padded ones", best.obstacles[-1]
        )
    if any(padding.tokens for padding in tried):
        raise Declined("no input is proved to be a padding mask")
    raise Declined("no input of [batch, length] could be the padding mask of a product's rows")


def _require_same_tokens(site: Site, masks: Sequence[ir.Value]) -> None:
    """Exporters often give the dims of each input names of their own."""
    nodes = (node for node in site.editor.model.graph if (axes := site.axes(node)) and axes.terms.macs != 0)
    products = (node.outputs[0] for node in nodes)
    tokens = next((site.dims(value)[:2] for value in products if site[value].rank == 3), ())
    for mask in masks:
        pairs = list(zip(site.dims(mask), tokens))
        if all(a == b or (isinstance(a, Expr) and isinstance(b, Expr) and a.atom and b.atom) for a, b in pairs):
            site.require_equal("an input that may be the mask is not proved to be as large as the tokens", *pairs)


def _may_be_mask(site: Site, value: ir.Value) -> bool:
    """Token ids hold other numbers than 0 and 1."""
    is_ids = any(node.op_type == "Gather" and index == 1 for node, index in value.uses())
    is_number = site[value].dtype in (*INTEGER_RANGES, DataType.FLOAT, DataType.FLOAT16)
    return is_number and len(site[value].shape or ()) == 2 and site.dims(value)[1] != 1 and not is_ids


def _with_products(site: Site, padding: Padding) -> Stretches:
    """The packable nodes that a product leads to."""
    stretches: Stretches = {}
    for node, layouts in padding.packable.items():
        is_product = (axes := site.axes(node)) and axes.terms.macs != 0
        if is_product or any(source in stretches for source in node.predecessors()):
            stretches[node] = layouts
    return stretches


def is_real(mask: Operand, padding: int) -> Operand:
    """Only the very number that the proof is about marks padding."""
    if padding:
        return new("Not", new("Equal", new("Cast", mask, to=DataType.FLOAT.value), np.ones((), np.float32)))
    return new("Cast", mask, to=DataType.BOOL.value)


def zero_padded_outputs(editor: Editor, record: Mapping[str, Any]) -> None:
    graph = editor.model.graph
    real = is_real({value.name: value for value in graph.inputs}[record["mask"]], record["padding"])
    for name, pairs in record["zeroed"].items():
        for rows, positions in pairs:
            value = {value.name: value for value in graph.outputs}[name]
            flags = new("Transpose", real, perm=[1, 0]) if rows is not None and rows > positions else real
            flags = new("Squeeze", flags, axes=[0]) if rows is None else flags
            if others := [axis for axis in range(editor[value].rank) if axis not in (rows, positions)]:
                flags = new("Unsqueeze", flags, axes=others)
            zero_unless(editor, value, flags)


def zero_unless(editor: Editor, output: ir.Value, flags: Operand) -> None:
    dtype = editor[output].dtype
    assert dtype is not None
    zero = () if dtype is DataType.BOOL else (np.zeros((), dtype.numpy()),)
    editor.change_output(output, lambda x: new("Where" if zero else "And", flags, x, *zero), PACK)


def _record(site: Site, padding: Padding) -> dict[str, Any]:
    """What docs/formats.md describes."""
    zeroed: dict[str | None, list[Any]] = {}
    picked: dict[str | None, list[int] | None] = {}
    for value in site.editor.model.graph.outputs:
        if pairs := [axes for each in padding.tokens.get(value, ()) if (axes := padding.axes_of(value, each))]:
            zeroed[value.name] = sorted(pairs, key=str) if site[value].dtype in ZEROED_TYPES else []
        if taken := {position for _, position in padding.picks.get(value, ())}:
            picked[value.name] = None if None in taken else sorted(each for each in taken if each is not None)
    return {"mask": padding.mask.value.name, "padding": padding.mask.padding, "zeroed": zeroed, "picked": picked}


class _Packer:
    """A packed tensor keeps its rank: it has 1 row, of all the tokens."""

    def __init__(self, site: Site, padding: Padding) -> None:
        self._site, self._draft = site, Draft(site, ())
        batch, length = site.dims(padding.mask.value)
        self._real = is_real(*padding.mask)
        # Each row keeps its first position. So a padded one, which repeats the last that is kept, stays in its row.
        steps = new("Range", ints(0), new("Squeeze", self._draft.vector([length]), axes=[0]), ints(1))
        kept = new("Or", self._real, new("Equal", steps, ints(0)))
        flat = new("Reshape", new("Cast", kept, to=DataType.INT64.value), ints([-1]))
        numbers = new("Sub", new("CumSum", flat, ints(0)), ints(1), dims=[batch * length])
        numbered = self._draft.reshape(numbers, [batch, length])
        places = new("Transpose", new("NonZero", kept), perm=[1, 0])
        swapped = new("Gather", places, ints([1, 0]), axis=1)
        # By the axis of the rows.
        self._places, self._inner = [places, swapped], [length, batch]
        self._numbers = [numbered, new("Transpose", numbered, perm=[1, 0])]
        self._lists = [new("Unsqueeze", each, axes=[rows]) for rows, each in enumerate(self._places)]

    def plan(self, stretches: Stretches) -> Plan:
        packed: dict[tuple[ir.Value, Layout], Operand] = {}
        unpacked: dict[ir.Value, Operand] = {}
        for node, layouts in stretches.items():
            inputs: list[Operand | None] = []
            for value, layout in zip(node.inputs, layouts):
                if value and layout and (value, layout) not in packed:
                    packed[value, layout] = self._packed(value, layout)
                inputs.append(value and (packed[value, layout] if layout else unpacked.get(value, value)))
            axes, results = self._site.axes(node), layouts[len(node.inputs) :]
            assert axes is not None and results[0] is not None
            result = resized(self._draft, node, axes, inputs, self._dims(node.outputs[0], results[0]))
            for position, (value, layout) in enumerate(zip(node.outputs, results)):
                if is_used(value) and layout:
                    packed[value, layout] = with_dims(result_of(result, position), self._dims(value, layout))
                    unpacked[value] = self._unpacked(packed[value, layout], layout)
        return Plan(unpacked, self._draft.assumptions)

    def _packed(self, value: ir.Value, layout: Layout) -> Operand:
        places: Operand = self._lists[layout.rows]
        if layout.is_merged:
            outer, inner = (new("Gather", self._places[layout.rows], ints([at]), axis=1) for at in (0, 1))
            places = new("Add", new("Mul", outer, self._draft.vector([self._inner[layout.rows]])), inner)
        return new("GatherND", value, places, dims=self._dims(value, layout))

    def _unpacked(self, x: Operand, layout: Layout) -> Operand:
        if layout.is_merged:
            return new("Gather", x, new("Reshape", self._numbers[layout.rows], ints([-1])))
        return new("Gather", new("Squeeze", x, axes=[layout.rows]), self._numbers[layout.rows])

    def _dims(self, value: ir.Value, layout: Layout) -> Sequence[Dim]:
        leading = (_COUNT,) if layout.is_merged else (_COUNT, 1) if layout.rows else (1, _COUNT)
        return (*leading, *self._site.dims(value)[len(leading) :])

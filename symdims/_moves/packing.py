"""Skip the padding: each stretch of nodes that is parallel in batch and length runs on the real tokens alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from symdims._algebra.expr import Dim, Expr, symbol
from symdims._graphs import is_used
from symdims._inference.axes import AxisMap
from symdims._inference.tensor import INTEGER_RANGES, DataType
from symdims._moves.padding import ZEROED_TYPES, Padding
from symdims._moves.probing import Mask
from symdims._moves.restating import resized, result_of, with_dims
from symdims._rewriting.draft import Draft
from symdims._rewriting.editor import Editor
from symdims._rewriting.plan import Declined, Operand, Plan, ints, new
from symdims._rewriting.site import Site
from symdims._rewriting.worklist import Log

PACK = "pack"
_OLDEST_OPSET = 11  # of CumSum and GatherND
_COUNT = symbol("\udc80tokens")


class Obstacle(Declined):
    def __init__(self, reason: str, node: ir.Node) -> None:
        super().__init__(reason)
        self.node = node


def is_packed(editor: Editor) -> bool:
    return any(PACK in change for change in editor.inferred.metadata.changes)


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
    zero_padded_outputs(editor, record)
    editor.inferred.metadata.changes.append({PACK: record})


def find_stretches(site: Site) -> tuple[Padding, dict[ir.Node, AxisMap]]:
    if site.opset < _OLDEST_OPSET:
        raise Declined(f"packing needs opset {_OLDEST_OPSET}")
    inputs = [value for value in site.editor.model.graph.inputs if _may_be_mask(site, value)]
    tried = [Padding(site, Mask(value, number)) for number in (0, 1) for value in inputs]
    for padding in tried:
        if padding.is_proved and (stretches := _with_products(padding)):
            return padding, stretches
    if not any(padding.is_proved for padding in tried):
        _require_same_tokens(site, inputs)
    if stopped := [padding for padding in tried if padding.obstacles]:
        best = min(stopped, key=lambda padding: (not padding.is_proved, len(padding.obstacles)))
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


def _with_products(padding: Padding) -> dict[ir.Node, AxisMap]:
    """The packable nodes that a product leads to."""
    stretches: dict[ir.Node, AxisMap] = {}
    for node, axes in padding.packable.items():
        if axes.terms.macs != 0 or any(source in stretches for source in node.predecessors()):
            stretches[node] = axes
    return stretches


def is_real(mask: Operand, padding: int) -> Operand:
    flags = new("Cast", mask, to=DataType.BOOL.value)
    return new("Not", flags) if padding else flags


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
        self._site, self._padding, self._draft = site, padding, Draft(site, ())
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
        self._places = [new("Unsqueeze", places, axes=[0]), new("Unsqueeze", swapped, axes=[1])]
        self._numbers = [numbered, new("Transpose", numbered, perm=[1, 0])]

    def plan(self, stretches: dict[ir.Node, AxisMap]) -> Plan:
        packed: dict[ir.Value, Operand] = {}
        unpacked: dict[ir.Value, Operand] = {}
        for node, axes in stretches.items():
            own = self._padding.leading(node.outputs[0])
            followed = own and axes.follow(axes.outputs[0], own.positions)
            assert followed is not None
            inputs: list[Operand | None] = []
            for value, part in zip(node.inputs, followed.inputs):
                if value is not None and part is not None and value not in packed:
                    packed[value] = new("GatherND", value, self._places[self._rows(value)], dims=self._dims(value))
                inputs.append(value and (packed[value] if part else unpacked.get(value, value)))
            result = resized(self._draft, node, axes, inputs, self._dims(node.outputs[0]))
            for position, value in enumerate(node.outputs):
                if is_used(value):
                    packed[value] = with_dims(result_of(result, position), self._dims(value))
                    rows = self._rows(value)
                    unpacked[value] = new("Gather", new("Squeeze", packed[value], axes=[rows]), self._numbers[rows])
        return Plan(unpacked, self._draft.assumptions)

    def _rows(self, value: ir.Value) -> int:
        return int(self._site.dims(value)[:2] != self._site.dims(self._padding.mask.value))

    def _dims(self, value: ir.Value) -> Sequence[Dim]:
        return (*((_COUNT, 1) if self._rows(value) else (1, _COUNT)), *self._site.dims(value)[2:])

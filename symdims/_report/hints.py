"""Say where `--keep` or `--pack` would pay."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress

import onnx_ir as ir

from symdims._algebra.expr import Dim, Expr, symbols
from symdims._cost.model import CostModel
from symdims._inference.result import Inference
from symdims._ops.axis_maps import factor_of
from symdims._report.records import Hint
from symdims._rewriter.context import RewriteContext
from symdims._rewriter.editor import Editor
from symdims._rewriter.options import Options
from symdims._rewriter.plan import Declined
from symdims._simplify.moves.selections import steps_to
from symdims._transforms.pack.apply import is_packed
from symdims._transforms.pack.mask_search import find_nodes_to_pack

_LENGTH, _LEAST_SHARE = 128, 0.05


def hints(inferred: Inference, options: Options) -> Iterator[Hint]:
    """For the optimized model."""
    editor, graph = Editor(inferred, options), inferred.model.graph
    if not len(graph):
        return
    context = RewriteContext(editor, graph[-1])
    for value in graph.outputs:
        dims = context.dims(value) if len(context[value].shape or ()) == 3 and not value.uses() else ()
        if dims and isinstance(dims[1], Expr) and not dims[1].symbols - {dims[1].atom} and isinstance(dims[2], int):
            steps = steps_to(RewriteContext(editor, value.producer() or context.node), value, factor_of(dims, 1))
            if (share := _share(context, [step.node for step in steps], dims[1])) >= _LEAST_SHARE:
                yield _keep_hint(context, value, share)
    with suppress(Declined):
        if not is_packed(editor):
            analysis, nodes = find_nodes_to_pack(context)
            if (share := _share(context, nodes, context.dims(analysis.mask.value)[1])) >= _LEAST_SHARE:
                yield Hint("--pack", share, "if batches are padded, this skips the padded part of")


def _keep_hint(context: RewriteContext, value: ir.Value, share: float) -> Hint:
    """A model with a cache is read at its last position, and others at their first."""
    others = [each for each in context.editor.model.graph.outputs if each is not value]
    is_decoder = "logits" in (value.name or "") or any(len(context[each].shape or ()) == 4 for each in others)
    part, which = ("[:, -1:]", "last") if is_decoder else ("[:, 0]", "first")
    flag = f"--keep {shlex.quote(f'{value.name}{part}')}" + " --keep '*'" * bool(others)
    return Hint(flag, share, f"if only the {which} position is read, this skips")


def _share(context: RewriteContext, nodes: Iterable[ir.Node], length: Dim) -> float:
    meter = CostModel(context.editor.inferred)
    part, whole = meter.macs(nodes), meter.macs(context.editor.model.graph)
    sizes = {atom.name: _LENGTH if atom in symbols(length) else 1 for atom in symbols(part) | symbols(whole)}
    part, whole = map(meter.at(sizes).sized, (part, whole))
    return round(part / whole, 3) if isinstance(part, int) and isinstance(whole, int) and whole else 0

"""Attention, found by what it computes: recognise a block, describe it, then plan it in a form of the target."""

from __future__ import annotations

from symdims._graph.walks import op_name
from symdims._ops.registry import OPAQUE
from symdims._rewriter.context import RewriteContext, on
from symdims._rewriter.plan import Declined, Plan
from symdims.fusions._attention import forms
from symdims.fusions._attention.describe import describe
from symdims.fusions._attention.finite import checked_for_nan
from symdims.fusions._attention.projections import take_biases
from symdims.fusions._attention.recognise import recognise
from symdims.fusions._attention.search import QUANTIZED_SOFTMAX
from symdims.fusions._attention.softmax import respell_softmax


@on("Softmax")
def fuse_attention(context: RewriteContext) -> Plan | None:
    match = recognise(context)
    if match is None:
        return None
    block = checked_for_nan(context, describe(context, match))
    plan = forms.fuse(context, block)
    objection = None if plan is None else context.editor.objection(plan)
    if objection is not None:
        raise Declined(objection)  # the report then names the Softmax
    return plan


@on(OPAQUE)
def report_quantized_attention(context: RewriteContext) -> None:
    if op_name(context.node) == QUANTIZED_SOFTMAX:
        recognise(context)


RULES = [respell_softmax, fuse_attention, on("Attention")(forms.refit), take_biases, report_quantized_attention]

"""Attention, found by what it computes: recognise a block, describe it, then plan it in a form of the target."""

from __future__ import annotations

from symdims._graphs import op_name
from symdims._inference.ops.registry import OPAQUE
from symdims._rewriting.plan import Declined, Plan
from symdims._rewriting.site import Site, on
from symdims.fusions._attention import forms
from symdims.fusions._attention.describe import describe
from symdims.fusions._attention.finite import checked_for_nan
from symdims.fusions._attention.projections import take_biases
from symdims.fusions._attention.recognise import recognise
from symdims.fusions._attention.search import QUANTIZED_SOFTMAX
from symdims.fusions._attention.softmax import respell_softmax


@on("Softmax")
def fuse_attention(site: Site) -> Plan | None:
    match = recognise(site)
    if match is None:
        return None
    block = checked_for_nan(site, describe(site, match))
    plan = forms.fuse(site, block)
    objection = None if plan is None else site.editor.objection(plan)
    if objection is not None:
        raise Declined(objection)  # the report then names the Softmax
    return plan


@on(OPAQUE)
def report_quantized_attention(site: Site) -> None:
    if op_name(site.node) == QUANTIZED_SOFTMAX:
        recognise(site)


RULES = [respell_softmax, fuse_attention, on("Attention")(forms.refit), take_biases, report_quantized_attention]

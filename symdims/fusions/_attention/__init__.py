"""Attention, found by what it computes: recognise a block, describe it, then plan it in a form of the target."""

from __future__ import annotations

from symdims._rewriting.plan import Plan
from symdims._rewriting.site import Site, on
from symdims.fusions._attention import forms
from symdims.fusions._attention.describe import describe
from symdims.fusions._attention.recognise import recognise


@on("Softmax")
def fuse_attention(site: Site) -> Plan | None:
    return None if (match := recognise(site)) is None else forms.fuse(site, describe(site, match))


refit_attention = on("Attention")(forms.refit)

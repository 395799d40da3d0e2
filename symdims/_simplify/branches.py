"""Inline the branch that an If always takes."""

from __future__ import annotations

from symdims._rewriting.plan import Plan
from symdims._rewriting.site import Site
from symdims._rewriting.worklist import on


@on("If")
def inline_decided_branch(site: Site) -> Plan | None:
    if (branch := site.editor.inferred.taken_branch(site.node)) is None:
        return None
    lifted = {value: value.const_value for value in branch.initializers.values()}
    return Plan({**dict(zip(site.node.outputs, branch.outputs)), **lifted}, inlined=branch)

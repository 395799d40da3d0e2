"""Attention, found by what it computes: recognise a block, describe it, then emit it for the target."""

from __future__ import annotations

import onnx_ir as ir

from symdims.fusions._attention import targets
from symdims.fusions._attention.describe import describe
from symdims.fusions._attention.recognise import recognise
from symdims.fusions._fusion import Fusion, FusionSite


def _fuse(site: FusionSite) -> ir.Node | None:
    if site.node.op_type == "Attention":
        return targets.refit(site)
    if (match := recognise(site)) is None:
        return None
    return targets.fuse(site.at(match.mixing.node), describe(site, match))


FUSION = Fusion("attention", ("Softmax", "Attention"), _fuse)

"""Fuse attention, which is found by what it computes and not by how an exporter spells it.

    scores  = scale * query @ key.T           with scales, masks and a soft cap in any order
    weights = Softmax(scores)                 with a NaN guard, or with masks of their own
    output  = weights @ value

The modules follow one another in this order:

    softmax     turns Exp, ReduceMax and ReduceSum into a Softmax
    matching    walks from a Softmax to the two MatMuls, and sorts the nodes between them
    axes        finds batch, heads and lengths in the scores, and follows the operands to their sources
    describe    makes an `AttentionBlock` of that, which `block` defines
    nan_checks  declines a block whose fusion would show or hide a NaN
    masks       brings the spellings of a mask to one form
    bias        gathers all masks into one additive bias
    choice      chooses among the operators that the target takes
    emit        plans the chosen operator and the nodes around it

`padding_mask` comes after all other rewrites, which find a bias easier to follow than the kernel's own mask.
"""

from __future__ import annotations

from symdims._graph.walks import op_name
from symdims._ops.registry import OPAQUE
from symdims._rewriter.context import RewriteContext, on
from symdims._rewriter.plan import Declined, Plan
from symdims.fusions._attention.choice import plan_fusion, refit_attention, take_projection_biases
from symdims.fusions._attention.describe import describe
from symdims.fusions._attention.matching import QUANTIZED_SOFTMAX, match_attention
from symdims.fusions._attention.nan_checks import check_for_nan
from symdims.fusions._attention.padding_mask import use_key_padding_mask
from symdims.fusions._attention.softmax import respell_softmax


@on("Softmax")
def fuse_attention(context: RewriteContext) -> Plan | None:
    match = match_attention(context)
    if match is None:
        return None
    block = describe(context, match)
    check_for_nan(context, block)
    plan = plan_fusion(context, block)
    # The editor would refuse the plan anyway, but this way the report names the Softmax.
    objection = plan and context.objection(plan)
    if objection:
        raise Declined(objection)
    return plan


@on(OPAQUE)
def report_quantized_attention(context: RewriteContext) -> None:
    """Tell the user why a block around a quantized Softmax stays."""
    if op_name(context.node) == QUANTIZED_SOFTMAX:
        match_attention(context)


RULES = [respell_softmax, fuse_attention, refit_attention, take_projection_biases, report_quantized_attention]
LAST_RULES = [use_key_padding_mask]

"""The edits that keep a fusion from matching. Each uses only operators that every target has."""

from __future__ import annotations

from symdims._ort.loaded_graph import FaultMatch, LoadedGraph
from symdims._ort.short_patterns import emptied_axes
from symdims._rewriter.context import RewriteContext, operand
from symdims._rewriter.plan import Operand, Plan, Planned, new


def _barrier(x: Operand) -> Planned:
    """A Concat of one tensor only copies it, yet ONNX Runtime neither drops it nor fuses across it."""
    return new("Concat", x, axis=0)


def insert_barrier(context: RewriteContext, match: FaultMatch) -> Plan:
    x = operand(*match.edge)
    if context[x].shape:
        return Plan({match.edge: _barrier(x)})
    # Concat takes no scalar.
    copy = _barrier(new("Unsqueeze", x, axes=[0]))
    return Plan({match.edge: new("Squeeze", copy, axes=[0])})


def insert_flat_barrier(context: RewriteContext, match: FaultMatch) -> Plan | None:
    """The runtime may move a Transpose past a Concat if another Transpose follows, but not past a Flatten."""
    # Nothing before a frozen node was rewritten, and the Reshape would tell onnx a rank.
    if context.is_frozen(context.node):
        return None
    x = operand(*match.edge)
    copy = _barrier(new("Flatten", x, axis=0))
    return Plan({match.edge: new("Reshape", copy, new("Shape", x), allowzero=1)})


def raise_rank_first(context: RewriteContext, match: FaultMatch) -> Plan:
    """Give the operand the result's rank, so that no broadcast is left for the fusion to lose."""
    x = operand(*match.edge)
    other = operand(context.node, 1 - match.edge.position)
    missing = context[other].rank - context[x].rank
    return Plan({match.edge: _barrier(new("Unsqueeze", x, axes=list(range(missing))))})


def empty_first(context: RewriteContext, match: FaultMatch) -> Plan | None:
    """Cut the operand to the result's empty axes, so that it does no harm if the node is dropped."""
    if context.is_frozen(context.node):  # the original had it too, and onnx must learn no more
        return None
    x = operand(*match.edge)
    axes = emptied_axes(LoadedGraph(context.inferred), match.edge)
    zeros = [0] * len(axes)
    return Plan({match.edge: new("Slice", x, starts=zeros, ends=zeros, axes=axes)})

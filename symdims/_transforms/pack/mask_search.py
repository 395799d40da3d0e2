"""Find the input that is the padding mask, and the nodes to pack. This goes by the graph, not by names."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import onnx_ir as ir

from symdims._algebra.expr import Dim, Expr
from symdims._graph.walks import SIZE_READERS, reachable
from symdims._ops.tensor import INTEGER_RANGES, DataType
from symdims._rewriter.context import GraphFacts
from symdims._rewriter.plan import Declined
from symdims._rewriter.value_ranges import ValueRange
from symdims._transforms.mask_proof import ACTIVATIONS, PaddingMask
from symdims._transforms.pack.analysis import PaddingAnalysis
from symdims._transforms.pack.tokens import TokenLayout, possible_layouts

# For each node to pack, in order: the layouts of its inputs and then of its outputs.
PackedNodes: TypeAlias = "dict[ir.Node, list[TokenLayout | None]]"

_POSITION_READERS = (*SIZE_READERS, "RotaryEmbedding", "Sin", "Cos")
_OLDEST_OPSET = 11  # It brought CumSum, GatherND and ScatterElements.
_MASK_TYPES = (*INTEGER_RANGES, DataType.FLOAT, DataType.FLOAT16)


class PackingObstacle(Declined):
    """Nothing can be packed, because `node` reads padded positions."""

    def __init__(self, node: ir.Node) -> None:
        super().__init__("this node reads every position, and no mask is proved to hide the padded ones")
        self.node = node


def find_nodes_to_pack(
    context: GraphFacts, activation_range: ValueRange = ACTIVATIONS
) -> tuple[PaddingAnalysis, PackedNodes]:
    """Return the analysis for the best mask, and the nodes to pack. Raise `Declined` if there are none."""
    if context.opset < _OLDEST_OPSET:
        raise Declined(f"packing needs opset {_OLDEST_OPSET}")
    candidates = [value for value in context.model.graph.inputs if _may_be_mask(context, value)]
    analyses = []
    for padding in (0, 1):
        for value in candidates:
            analysis = PaddingAnalysis(context, PaddingMask(value, padding), activation_range=activation_range)
            analyses.append(analysis.of_one_sequence())

    if analyses:
        # An input that only chooses what is pooled masks less than the padding mask does.
        best = min(analyses, key=lambda each: (-len(each.masked), len(each.obstacles)))
        readings = [each for each in analyses if each.mask.value is best.mask.value and each.masked]
        if len(readings) > 1:
            # The model masks the zeros in one place and the ones in another, so neither is mere padding.
            best = best.with_outputs_unchanged()
        if best.masked:
            nodes = _from_matmuls_on(context, best)
            if nodes:
                return best, nodes
        else:
            _require_sizes_of_tokens(context, candidates)
        if best.obstacles:
            raise PackingObstacle(best.obstacles[-1])
    if any(analysis.tokens for analysis in analyses):
        raise Declined("no input is proved to be a padding mask")
    raise Declined("no input of [batch, length] could be the padding mask of a MatMul's rows")


def _may_be_mask(context: GraphFacts, value: ir.Value) -> bool:
    tensor = context[value]
    if tensor.dtype not in _MASK_TYPES or tensor.shape is None or len(tensor.shape) != 2:
        return False
    holds_ids = any(node.op_type == "Gather" and index == 1 for node, index in value.uses())
    return context.dims(value)[1] != 1 and not holds_ids


def may_have_mask(context: GraphFacts) -> bool:
    """Return False for most models that the analysis would reject, such as a decoder whose mask covers its cache."""
    graph = context.model.graph
    for mask in graph.inputs:
        if not _may_be_mask(context, mask):
            continue
        if not any(_gives_output(node) for node in reachable(mask.consumers(), _readers_of_mask)):
            continue
        for node in graph:
            if possible_layouts(context, mask, node.outputs[0]) and _has_multiply_adds(context, node):
                return True
    return False


def _readers_of_mask(node: ir.Node) -> Sequence[ir.Node]:
    """Return the nodes that get a mask from `node`. Positions, which have the same dims, end here."""
    if node.op_type in _POSITION_READERS:
        return ()
    return node.successors()


def _gives_output(node: ir.Node) -> bool:
    return node.op_type not in _POSITION_READERS and any(value.is_graph_output() for value in node.outputs)


def _from_matmuls_on(context: GraphFacts, analysis: PaddingAnalysis) -> PackedNodes:
    """Return the packable nodes that multiply matrices, or that follow one which does."""
    nodes: PackedNodes = {}
    for node, layouts in analysis.packable.items():
        if _has_multiply_adds(context, node) or any(source in nodes for source in node.predecessors()):
            nodes[node] = layouts
    return nodes


def _require_sizes_of_tokens(context: GraphFacts, candidates: Sequence[ir.Value]) -> None:
    """Decline with the assumption that would help. Exporters often name the dims of each input apart."""
    token_dims: Sequence[Dim] = ()
    for node in context.model.graph:
        if _has_multiply_adds(context, node) and context[node.outputs[0]].rank == 3:
            token_dims = context.dims(node.outputs[0])[:2]
            break
    for mask in candidates:
        pairs = list(zip(context.dims(mask), token_dims))
        if all(a == b or (_is_name(a) and _is_name(b)) for a, b in pairs):
            context.require_equal("an input that may be the mask is not proved to be as large as the tokens", *pairs)


def _is_name(dim: Dim) -> bool:
    return isinstance(dim, Expr) and dim.atom is not None


def _has_multiply_adds(context: GraphFacts, node: ir.Node) -> bool:
    axes = context.axes(node)
    return axes is not None and axes.spec.macs != 0

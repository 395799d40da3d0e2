"""This module says where `--keep` or `--pack` would save work."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress

import onnx_ir as ir

from symdims._algebra.expr import Dim, symbol
from symdims._cost.model import CostModel
from symdims._cost.units import TYPICAL_SIZE
from symdims._inference.result import Inference
from symdims._ops.axis_maps import factor_of
from symdims._report.costs import share_of
from symdims._report.records import Hint
from symdims._rewriter.context import GraphFacts
from symdims._rewriter.editor import Editor
from symdims._rewriter.options import Options
from symdims._rewriter.plan import Declined
from symdims._simplify.moves.selections import shrinkable_nodes
from symdims._sizes.solver import names_in
from symdims._sizes.wishes import name_of
from symdims._transforms.pack.apply import is_packed
from symdims._transforms.pack.mask_search import find_nodes_to_pack, may_have_mask

_LEAST_SHARE = 0.05


def hints(inferred: Inference, options: Options) -> Iterator[Hint]:
    """Yield the flags that would spare the optimized model a fair share of its multiply-adds."""
    graph = inferred.model.graph
    if not len(graph):
        return
    facts = GraphFacts(Editor(inferred, options))
    for value in graph.outputs:
        if len(facts[value].shape or ()) != 3 or value.uses():
            continue
        dims = facts.dims(value)
        _, length, width = dims
        if name_of(length) is None or not isinstance(width, int):
            continue
        steps = shrinkable_nodes(facts.at(value.producer() or graph[-1]), value, factor_of(dims, 1))
        share = _share(inferred, [step.node for step in steps], length)
        if share >= _LEAST_SHARE:
            yield _keep_hint(inferred, value, share)
    yield from pack_hints(inferred, options)


def pack_hints(inferred: Inference, options: Options) -> Iterator[Hint]:
    """Yield `--pack` if the model is not packed, and a fair share of its multiply-adds could be."""
    facts = GraphFacts(Editor(inferred, options))
    if is_packed(facts) or not may_have_mask(facts):
        return
    with suppress(Declined):
        analysis, nodes = find_nodes_to_pack(facts)
        share = _share(inferred, nodes, facts.dims(analysis.mask.value)[1])
        if share >= _LEAST_SHARE:
            yield Hint("--pack", share, "this skips the padding in")


def _keep_hint(inferred: Inference, value: ir.Value, share: float) -> Hint:
    """Suggest a `--keep` for this output.

    A model with a cache is read at its last position, and others at their first.
    """
    others = [each for each in inferred.model.graph.outputs if each is not value]
    has_cache = any(len(inferred[each].shape or ()) == 4 for each in others)
    part, which = "[:, 0]", "first"
    if has_cache or "logits" in (value.name or ""):
        part, which = "[:, -1:]", "last"
    flag = "--keep " + shlex.quote(f"{value.name}{part}")
    if others:
        flag += " --keep '*'"
    return Hint(flag, share, f"if only the {which} position is read, this skips")


def _share(inferred: Inference, nodes: Iterable[ir.Node], length: Dim) -> float:
    """Return the share of `nodes` in the multiply-adds, at a typical `length` and other dims of 1."""
    sizes = {}
    for name in names_in(length):
        low, high = inferred.table().bounds(symbol(name))
        sizes[name] = int(min(max(TYPICAL_SIZE, low), high))
    costs = CostModel(inferred)
    sized = costs.at(sizes, least=True).sized
    part = sized(costs.macs(nodes))
    whole = sized(costs.macs(inferred.model.graph))
    return share_of(part, whole)

"""This module states costs in the dim names that users see."""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from fractions import Fraction
from operator import itemgetter

import onnx_ir as ir

from symdims._algebra.expr import Dim, Expr, exact_quotient, substitute, symbol, symbols, total
from symdims._algebra.printer import number_or_text
from symdims._cost.model import CostModel, weight_bytes
from symdims._cost.units import leading_terms, typical
from symdims._inference.annotations import Annotations
from symdims._report.records import Cost, Heavy, node_ref
from symdims._sizes.search import typical_sizes

_MAX_HEAVY = 5


def cost_of(costs: CostModel, annotations: Annotations) -> Cost:
    model = costs.inferred.model
    work = costs.afresh()
    memory = costs.afresh()
    macs, peak = _named(annotations, work.macs(model.graph), memory.peak(model.graph))
    return Cost(
        number_or_text(macs),
        weight_bytes(model),
        number_or_text(peak),
        work.is_bound,
        memory.is_bound,
        tuple(map(node_ref, work.uncounted | memory.uncounted)),
        leading_terms(macs),
        leading_terms(peak, "B"),
    )


def heaviest(costs: CostModel, annotations: Annotations) -> Iterator[Heavy]:
    """Yield the groups of like nodes that have the most multiply-adds at typical sizes."""
    groups: dict[tuple[str, Dim], list[ir.Node]] = {}
    for node in costs.inferred.model.graph:
        macs = costs.node_macs(node)
        if macs != 0:
            groups.setdefault((node.op_type, macs), []).append(node)
    if any(isinstance(macs, Expr) for _, macs in groups):
        costs = costs.at(typical_sizes(costs.inferred))
    weighed = []
    whole = Fraction()
    for (_, macs), nodes in groups.items():
        weight = abs(typical(costs.sized(macs))) * len(nodes)
        weighed.append((weight, macs, nodes))
        whole += weight
    for weight, macs, nodes in heapq.nlargest(_MAX_HEAVY, weighed, key=itemgetter(0)):
        if weight:
            share = round(float(weight / whole), 3)
            yield Heavy(node_ref(nodes[0]), len(nodes), number_or_text(*_named(annotations, macs)), share)


def share_of(part: Dim, whole: Dim) -> float:
    """Return a rounded share, or 0 if either amount is no number."""
    if isinstance(part, int) and isinstance(whole, int) and whole:
        return round(part / whole, 3)
    return 0


def cache_per_token(costs: CostModel, annotations: Annotations) -> int | str | None:
    """Return the bytes by which the KV cache grows with each position, or None without a cache."""
    inferred = costs.inferred
    graph = inferred.model.graph
    results = {inferred[value].shape or () for value in graph.outputs}
    amounts = []
    for value in graph.inputs:
        length = _cache_length(value, inferred[value].shape or (), results)
        if length is not None:
            amount = exact_quotient(costs.bytes(value), inferred.table().simplify(length))
            if amount is not None:
                amounts.append(amount)
    if not amounts:
        return None
    return number_or_text(*_named(annotations, total(amounts)))


def _cache_length(value: ir.Value, dims: tuple[Dim, ...], results: set[tuple[Dim, ...]]) -> Dim | None:
    """Find the one dim of an input that an output extends. A name such as `past_key` vouches too."""
    name = value.name or ""
    is_named = ("past" in name or "cache" in name) and dims not in results
    comes_first = any(use.idx == 0 and use.node.op_type == "Concat" for use in value.uses())
    if len(dims) <= 2 or not (is_named or comes_first):
        return None
    for result in results:
        changed = [(old, new) for old, new in zip(dims, result) if old != new]
        if len(result) != len(dims) or len(changed) != 1:
            continue
        length, longer = changed[0]
        added = longer - length
        is_appended = added == 1 or (_is_atom(added) and added != length)
        if _is_atom(length) and (is_appended or is_named):
            return length
    return None


def _is_atom(dim: Dim) -> bool:
    return isinstance(dim, Expr) and dim.atom is not None


def _named(annotations: Annotations, *amounts: Dim) -> list[Dim]:
    """Put `amounts` in the model's dim names. A size without a bound or a name gets a name."""
    renamed = list(map(annotations.namer.renamed, amounts))
    atoms = frozenset().union(*map(symbols, renamed))
    names = {}
    for index, old in enumerate(sorted(atom.name for atom in atoms if atom.is_private)):
        stem = "turns" if "turns" in old else "unknown"
        names[old] = symbol(f"{stem}_{index}")
    return [substitute(amount, names) for amount in renamed]

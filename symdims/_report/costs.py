"""State costs in the names that users see."""

from __future__ import annotations

import onnx_ir as ir

from symdims._algebra.expr import Dim, Expr, exact_quotient, substitute, symbol, symbols, total
from symdims._algebra.printer import show
from symdims._cost.model import CostModel, weight_bytes
from symdims._cost.units import leading_terms, typical
from symdims._inference.annotations import Annotations
from symdims._report.records import Cost, Heavy, node_ref
from symdims._sizes.search import typical_sizes

_MAX_HEAVY = 5


def cost_of(meter: CostModel, annotations: Annotations) -> Cost:
    model = meter.inferred.model
    work, memory = meter.afresh(), meter.afresh()
    macs, peak = _named(annotations, work.macs(model.graph), memory.peak(model.graph))
    uncounted = tuple(map(node_ref, work.uncounted | memory.uncounted))
    amounts = _text(macs), weight_bytes(model), _text(peak)
    return Cost(*amounts, work.is_bound, memory.is_bound, uncounted, leading_terms(macs), leading_terms(peak, "B"))


def heaviest(meter: CostModel, annotations: Annotations) -> tuple[Heavy, ...]:
    groups: dict[tuple[str, Dim], list[ir.Node]] = {}
    for node in meter.inferred.model.graph:
        if (macs := meter.node_macs(node)) != 0:
            groups.setdefault((node.op_type, macs), []).append(node)
    sizes = {}
    if any(isinstance(macs, Expr) for _, macs in groups):
        sizes = typical_sizes(meter.inferred)
    sized = meter.at(sizes)
    weights = {key: abs(typical(sized.sized(key[1]))) * len(nodes) for key, nodes in groups.items()}
    whole = sum(weights.values()) or 1
    return tuple(
        Heavy(node_ref(groups[key][0]), len(groups[key]), _text(*_named(annotations, key[1])), round(float(share), 3))
        for key in sorted(weights, key=lambda key: -weights[key])[:_MAX_HEAVY]
        if (share := weights[key] / whole)
    )


def cache_per_token(meter: CostModel, annotations: Annotations) -> int | str | None:
    """The bytes by which the inputs that come back longer grow with each position."""
    inferred, graph = meter.inferred, meter.inferred.model.graph
    results = {inferred[value].shape or () for value in graph.outputs}
    amounts = []
    for value in graph.inputs:
        dims = inferred[value].shape or ()
        is_named = any(word in (value.name or "") for word in ("past", "cache")) and dims not in results
        comes_first = any(use.idx == 0 and use.node.op_type == "Concat" for use in value.uses())
        longer = (result for result in results if len(dims) == len(result) > 2 and (is_named or comes_first))
        lengths = (_grown(dims, result, is_named) for result in longer)
        if (length := next((each for each in lengths if each is not None), None)) is not None:
            each = exact_quotient(meter.bytes(value), inferred.table().simplify(length))
            amounts += [] if each is None else [each]
    return _text(*_named(annotations, total(amounts))) if amounts else None


def _grown(old: tuple[Dim, ...], new: tuple[Dim, ...], is_named: bool) -> Dim | None:
    """The one dim that differs, if positions are appended to it. A name such as `past_key` vouches for that too."""
    changed = [pair for pair in zip(old, new) if pair[0] != pair[1]]
    if len(changed) != 1 or not isinstance(length := changed[0][0], Expr) or length.atom is None:
        return None
    added = changed[0][1] - length
    is_appended = added == 1 or (isinstance(added, Expr) and added.atom is not None and added != length)
    return length if is_appended or is_named else None


def _named(annotations: Annotations, *amounts: Dim) -> list[Dim]:
    """A size that has no bound, and no name in the model, gets one."""
    renamed = [annotations.spelling.renamed(amount) for amount in amounts]
    nameless = sorted({name.name for amount in renamed for name in symbols(amount) if name.is_private})
    names = {old: symbol(f"{'turns' if 'turns' in old else 'unknown'}_{index}") for index, old in enumerate(nameless)}
    return [substitute(amount, names) for amount in renamed]


def _text(amount: Dim) -> int | str:
    return amount if isinstance(amount, int) else show(amount)

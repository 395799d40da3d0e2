"""Compute repeated values once: an Expand or Tile along a parallel factor moves below the node that reads it."""

from __future__ import annotations

from contextlib import suppress

import onnx_ir as ir

from symdims._algebra.expr import Dim
from symdims._inference.axes import AxisMap, Factor, in_any_order, locate
from symdims._inference.ops import REPEATS
from symdims._inference.ops.registry import OPERATORS, Trait
from symdims._moves.restating import is_quantized, resized, with_size
from symdims._rewriting.draft import EXPAND_OPSET, Draft
from symdims._rewriting.plan import Declined, Operand, Plan, new
from symdims._rewriting.site import Site, on, operand, producer, sole_user
from symdims._simplify.order import padded

_MAPPED = [
    ".".join(key).lstrip(".")
    for key, record in OPERATORS.items()
    if record.axis_map and Trait.REPEATS not in record.traits
]


@on(*_MAPPED, after=REPEATS)
def compute_repeated_values_once(site: Site) -> Plan | None:
    node = site.node
    repeated = [(index, value) for index, value in enumerate(node.inputs) if value and producer(value, *REPEATS)]
    if not repeated or len(node.outputs) > 1 or (axes := site.axes()) is None or axes.terms.checks:
        return None
    if is_quantized(node, node.inputs) or site.result.elements is not None:
        return None
    for index, value in repeated:
        with suppress(Declined):
            if (plan := _plan(site, axes, index, value)) is not None:
                return plan
    return None


def _repeated_factors(site: Site, value: ir.Value | None) -> list[Factor]:
    repeat = producer(value, *REPEATS)
    if repeat is None or (axes := site.axes(repeat)) is None:
        return []
    return [factor for label, factor in axes.outputs[0].items() if label not in axes.inputs[0] and factor.size != 1]


def _plan(site: Site, axes: AxisMap, index: int, value: ir.Value) -> Plan | None:
    """Only a product is worth another node, so elsewhere each repeat must move as a whole, and have no other reader."""
    node, result = site.node, site.dims(site.node.outputs[0])
    moved: list[list[Factor]] = [[] for _ in node.inputs]
    times: list[Dim] = [1] * len(result)
    dims = list(result)
    for factor in _repeated_factors(site, value):
        followed = axes.follow(axes.inputs[index], factor)
        if followed is None or (own := followed.outputs[0]) is None or (place := locate(result, own)) is None:
            continue
        is_repeated = all(p is None or p in _repeated_factors(site, x) for x, p in zip(node.inputs, followed.inputs))
        axis, outer, inner = place
        if is_repeated and outer == 1 == times[axis] and (inner == 1 or not axes.terms.moves):
            times[axis], dims[axis] = factor.size, inner
            for factors, part in zip(moved, followed.inputs):
                factors += [] if part is None else [part]
    shrunk = [(x, factors) for x, factors in zip(node.inputs, moved) if x is not None and factors]
    goes = all(sole_user(x) and len(factors) == len(_repeated_factors(site, x)) for x, factors in shrunk)
    if not shrunk or not (goes or axes.terms.macs != 0):
        return None
    draft = Draft(site, [x for x, factors in zip(node.inputs, moved) if x and not factors])
    is_elementwise = axes.terms.renumber is in_any_order
    inputs = [
        _once(draft, x, factors, is_elementwise) if x and factors else x for x, factors in zip(node.inputs, moved)
    ]
    once = resized(draft, node, axes, inputs, dims)
    is_expansion = site.opset >= EXPAND_OPSET and all(dim == 1 or count == 1 for dim, count in zip(dims, times))
    same = producer(value, "Expand") if is_elementwise and goes and len(shrunk) == 1 else None
    repeated = new("Expand" if is_expansion else "Tile", once, operand(same, 1) if same else draft.vector(times))
    return Plan({node.outputs[0]: repeated}, draft.assumptions)


def _once(draft: Draft, value: ir.Value, factors: list[Factor], any_rank: bool) -> Operand:
    """The result of a repeat, with one position of each of `factors`."""
    repeat = value.producer()
    assert repeat is not None
    source, dims = operand(repeat, 0), draft.dims(value)
    for factor in reversed(factors):  # the outermost first, which leaves the strides of the others
        dims = with_size(dims, factor, 1)
    draft.measure(source, draft.dims(source))
    axes = draft.site.axes(repeat)
    assert axes is not None
    if dims != padded(draft.dims(source), len(dims)):
        return resized(draft, repeat, axes, repeat.inputs, dims)
    return source if any_rank else draft.reshape(source, dims)

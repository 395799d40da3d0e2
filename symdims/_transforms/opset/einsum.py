"""Spell out an Einsum of one or two operands as Transposes, sums and a MatMul."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from symdims._algebra.expr import Dim, product
from symdims._ops.einsum import equation_terms
from symdims._rewriter.context import RewriteContext, operands
from symdims._rewriter.plan import Declined, Operand, new
from symdims._rewriter.plan_builder import PlanBuilder
from symdims._transforms.operands import dims_of

_BROADCAST_LABELS = "0123456789"  # These stand for the axes of "...", which line up at the end.


class _Labelled(NamedTuple):
    """Each axis of the tensor has one character as its label."""

    tensor: Operand
    labels: str


def einsum(context: RewriteContext) -> Sequence[Operand]:
    """Spell out an Einsum. Two operands are arranged as `[batch..., rows, inner]` and `[batch..., inner, columns]`."""
    inputs = operands(context.node)
    if len(inputs) > 2:
        raise Declined("symdims spells out an Einsum of one or two operands only")
    terms, wanted = _labels(context)
    builder = PlanBuilder(context, inputs, any_formula=True)
    parts = []
    for index, term in enumerate(terms):
        needed = wanted + "".join(terms[:index] + terms[index + 1 :])
        parts.append(_summed(builder, _Labelled(inputs[index], term), needed))
    result = parts[0]
    if len(parts) == 2:
        result_dims = dict(zip(wanted, dims_of(context, context.node.outputs[0])))
        result = _multiplied(builder, parts[0], parts[1], result_dims)
    for condition in builder.assumptions:
        context.scope.assume(condition, context.node)
    return [_in_order(builder, result, wanted)]


def _labels(context: RewriteContext) -> tuple[list[str], str]:
    """Return the labels of each operand's axes, and those of the result."""
    left, right = equation_terms(context.node.attributes.get_string("equation", ""))
    terms = []
    for term, value in zip(left, operands(context.node)):
        rank = len(dims_of(context, value))
        term = term.replace("...", _BROADCAST_LABELS[: max(rank - len(term) + 3, 0)][::-1])
        if len(set(term)) != len(term) or len(term) != rank:
            raise Declined("symdims cannot spell out an Einsum that takes a diagonal")
        terms.append(term)
    used = "".join(terms)
    broadcast = "".join(label for label in reversed(_BROADCAST_LABELS) if label in used)
    return terms, right.replace("...", broadcast)


def _summed(builder: PlanBuilder, x: _Labelled, needed: str) -> _Labelled:
    """Sum over the axes whose labels occur nowhere else."""
    axes = [axis for axis, label in enumerate(x.labels) if label not in needed]
    if not axes:
        return x
    dims = [dim for axis, dim in enumerate(builder.dims(x.tensor)) if axis not in axes]
    kept = "".join(label for label in x.labels if label in needed)
    return _Labelled(new("ReduceSum", x.tensor, dims=dims, axes=axes, keepdims=0), kept)


def _in_order(builder: PlanBuilder, x: _Labelled, labels: str) -> Operand:
    return builder.transposed(x.tensor, list(map(x.labels.index, labels)))


def _sizes(builder: PlanBuilder, x: _Labelled, labels: str) -> list[Dim]:
    dims = builder.dims(x.tensor)
    return [dims[x.labels.index(label)] for label in labels]


def _multiplied(builder: PlanBuilder, a: _Labelled, b: _Labelled, wanted: Mapping[str, Dim]) -> _Labelled:
    """`wanted` maps the labels of the result to its dims."""
    batch = "".join(label for label in wanted if label in a.labels and label in b.labels)
    rows = "".join(label for label in wanted if label not in b.labels)
    columns = "".join(label for label in wanted if label not in a.labels)
    inner = "".join(label for label in a.labels if label not in wanted)
    if not builder.context.same_dims(_sizes(builder, a, inner), _sizes(builder, b, inner)):
        raise Declined("the axes over which it sums are not proved equal, so they may broadcast")

    def matrices(x: _Labelled, first: str, second: str) -> Operand:
        dims = [*_sizes(builder, x, batch), product(_sizes(builder, x, first)), product(_sizes(builder, x, second))]
        return builder.reshape(_in_order(builder, x, batch + first + second), dims)

    leading = [wanted[label] for label in batch]
    row_dims, column_dims = _sizes(builder, a, rows), _sizes(builder, b, columns)
    flat = [*leading, product(row_dims), product(column_dims)]
    result = new("MatMul", matrices(a, rows, inner), matrices(b, inner, columns), dims=flat)
    builder.measure(result, flat)
    return _Labelled(builder.reshape(result, [*leading, *row_dims, *column_dims]), batch + rows + columns)

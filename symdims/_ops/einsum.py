"""These are the rules of Einsum."""

from __future__ import annotations

from symdims._algebra.expr import Dim, broadcast, product
from symdims._ops.axis_maps import AxisSpec
from symdims._ops.op import Invalid, Op
from symdims._ops.registry import ANY, axis_map, form, macs, rule
from symdims._ops.tensor import Tensor


def _ellipsis_rank(term: str, x: Tensor) -> int:
    """Return how many axes of `x` the ellipsis of `term` stands for."""
    ellipses = term.count("...")
    spare = x.rank - len(term.replace("...", ""))
    if spare < 0 or ellipses > 1 or (spare and not ellipses):
        raise Invalid(f"{term!r} does not describe a tensor of rank {x.rank}")
    return spare


def equation_terms(equation: str) -> tuple[list[str], str]:
    """Return the terms of the operands, and that of the result, which an equation may leave out."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    if not arrow:
        right = "..." + "".join(sorted(label for label in left if label.isalpha() and left.count(label) == 1))
    return left.split(","), right


def subscripts(op: Op, *inputs: Tensor) -> list[list[str]]:
    """Label each axis of each operand, and of the result. The axes of an ellipsis are numbered from the back."""
    terms, result = equation_terms(op.attr("equation"))
    spans = [_ellipsis_rank(term, x) for term, x in zip(terms, inputs, strict=True)]
    return list(map(_spelled_out, [*terms, result], [*spans, max(spans)]))


def _spelled_out(term: str, span: int) -> list[str]:
    before, ellipsis, after = term.partition("...")
    if not ellipsis:
        return list(term)
    return [*before, *map(str, range(-span, 0)), *after]


@rule("Einsum", known=form(ANY, equation=ANY))
def einsum(op: Op, *inputs: Tensor) -> Tensor:
    """ONNX Runtime broadcasts the axes that share a letter, as it does those of the ellipsis."""
    *terms, result = subscripts(op, *inputs)
    sizes: dict[str, Dim] = {}
    for term, x in zip(terms, inputs):
        for label, dim in zip(term, x.dims):
            (sizes[label],) = op.broadcast((sizes.get(label, 1),), (dim,))
    return inputs[0].with_dims(sizes[label] for label in result)


@axis_map("Einsum")
def einsum_axes(op: Op, y: Tensor, *inputs: Tensor) -> AxisSpec | None:
    *terms, result = subscripts(op, *inputs)
    if len(inputs) > 2 or any(len(set(term)) < len(term) for term in terms):
        return None
    return AxisSpec(terms, [result], macs=einsum_macs(op, y, *inputs))


@macs("Einsum")
def einsum_macs(op: Op, y: Tensor, *inputs: Tensor) -> Dim:
    """Count the multiply-adds if the operands are taken from left to right.

    A letter that only one side has, and nothing later needs, is summed before the two are multiplied.
    """
    *terms, result = subscripts(op, *inputs)
    sizes: dict[str, Dim] = {}
    for term, x in zip(terms, inputs):
        for label, dim in zip(term, x.dims):
            sizes[label] = broadcast(sizes.get(label, 1), dim)
    count: Dim = 0
    held = set(terms[0])
    for index, term in enumerate(terms[1:], 2):
        needed_later = set(result).union(*terms[index:])
        kept = held.union(term) & needed_later
        count += product(sizes[label] for label in kept | held.intersection(term))
        held = kept
    return count

"""Einsum."""

from __future__ import annotations

from collections.abc import Iterator

from symdims._algebra.expr import Dim, broadcast, product, total
from symdims._inference.axes import Terms, axis_map
from symdims._inference.costs import bytes_of, macs, scratch
from symdims._inference.rules import Invalid, Op, rule
from symdims._inference.tensor import Tensor


def _labels(term: str) -> list[str]:
    """One character for each axis, and "." for an ellipsis."""
    return list(term.replace("...", "."))


def _by_label(term: str, x: Tensor) -> list[tuple[str, tuple[Dim, ...]]]:
    labels = _labels(term)
    spare = x.rank - len(labels) + labels.count(".")
    if spare < 0 or labels.count(".") > 1 or (spare and "." not in labels):
        raise Invalid(f"{term!r} does not describe a tensor of rank {x.rank}")
    parts, start = [], 0
    for label in labels:
        end = start + (spare if label == "." else 1)
        parts.append((label, x.dims[start:end]))
        start = end
    return parts


def _terms(op: Op) -> tuple[list[str], str]:
    """Those of the operands, and that of the result, which an equation may leave out."""
    left, arrow, right = op.attr("equation").replace(" ", "").partition("->")
    if not arrow:
        right = "..." + "".join(sorted(label for label in left if label.isalpha() and left.count(label) == 1))
    return left.split(","), right


def subscripts(op: Op, *inputs: Tensor) -> list[list[str]]:
    """A label for each axis of each operand, and of the result. Those of an ellipsis are numbered from the back."""
    terms, result = _terms(op)
    spans = [len(dict(_by_label(term, x)).get(".", ())) for term, x in zip(terms, inputs, strict=True)]
    return [
        [each for label in _labels(term) for each in (map(str, range(-span, 0)) if label == "." else [label])]
        for term, span in zip([*terms, result], [*spans, max(spans)])
    ]


@rule("Einsum")
def einsum(op: Op, *inputs: Tensor) -> Tensor:
    """ONNX Runtime broadcasts the axes that share a letter, as it does those of the ellipsis."""
    terms, right = _terms(op)
    found: dict[str, tuple[Dim, ...]] = {".": ()}
    for term, x in zip(terms, inputs, strict=True):
        for label, dims in _by_label(term, x):
            found[label] = op.broadcast(found.get(label, ()), dims)
    return inputs[0].with_dims(dim for label in _labels(right) for dim in found[label])


@axis_map("Einsum")
def einsum_axes(op: Op, y: Tensor, *inputs: Tensor) -> Terms | None:
    *terms, result = subscripts(op, *inputs)
    if len(inputs) > 2 or any(len(set(term)) < len(term) for term in terms):
        return None
    return Terms(terms, [result], macs=einsum_macs(op, y, *inputs))


def _contractions(op: Op, inputs: tuple[Tensor, ...]) -> Iterator[tuple[Dim, Dim]]:
    """The multiply-adds and the result's size of each step, if the operands are taken from left to right.

    A letter that only one side has, and nothing later needs, is summed before the product.
    """
    *terms, result = subscripts(op, *inputs)
    sizes: dict[str, Dim] = {}
    for term, x in zip(terms, inputs):
        sizes |= {label: broadcast(sizes.get(label, 1), dim) for label, dim in zip(term, x.dims)}
    held = set(terms[0])
    for index, term in enumerate(terms[1:], 2):
        kept = {*held, *term} & set(result).union(*terms[index:])
        yield product(sizes[label] for label in kept | (held & set(term))), product(sizes[label] for label in kept)
        held = kept


@macs("Einsum")
def einsum_macs(op: Op, y: Tensor, *inputs: Tensor) -> Dim:
    return total(count for count, _ in _contractions(op, inputs))


@scratch("Einsum")
def einsum_scratch(op: Op, y: Tensor, *inputs: Tensor) -> list[Dim]:
    """The kernel transposes the operands, and a product whose axes are not in the order of a MatMul's."""
    *terms, result = subscripts(op, *inputs)
    first = list(dict.fromkeys(label for term in terms for label in term))
    natural = sorted(result, key=lambda label: (label not in terms[0], label not in terms[-1], first.index(label)))
    products = [bytes_of(y, size) for _, size in _contractions(op, inputs)]
    return [*map(bytes_of, inputs * 2), *products * (1 if natural == result and len(inputs) == 2 else 2)]

"""Einsum."""

from __future__ import annotations

from symdims._algebra.expr import Dim, product
from symdims._inference.axes import Terms, axis_map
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
    summed = {k: dim for term, x in zip(terms, inputs) for k, dim in zip(term, x.dims) if dim != 1 and k not in result}
    return Terms(terms, [result], macs=y.size * product(summed.values()) if len(inputs) == 2 else 0)

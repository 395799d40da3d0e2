"""Einsum."""

from __future__ import annotations

from symdims._algebra.expr import Dim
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


@rule("Einsum")
def einsum(op: Op, *inputs: Tensor) -> Tensor:
    """ONNX Runtime broadcasts the axes that share a letter, as it does those of the ellipsis."""
    left, arrow, right = op.attr("equation").replace(" ", "").partition("->")
    found: dict[str, tuple[Dim, ...]] = {".": ()}
    for term, x in zip(left.split(","), inputs, strict=True):
        for label, dims in _by_label(term, x):
            found[label] = op.broadcast(found.get(label, ()), dims)
    if not arrow:
        right = "..." + "".join(sorted(label for label in found if label != "." and left.count(label) == 1))
    return inputs[0].with_dims(dim for label in _labels(right) for dim in found[label])

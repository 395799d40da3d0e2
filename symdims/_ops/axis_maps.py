"""A formula says how long an axis is. An axis map says which axis it is, and what a node does along it.

    MatMul               "...mk,...kn->...mn"    k is summed
    LayerNormalization   "..._,..._->..._"       the last axis is mixed

Along a parallel factor, position i of a result depends only on position i of the operands that have the factor. A node
without a map mixes everything, which is always safe.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any, NamedTuple, TypeAlias

from symdims._algebra.expr import Dim, exact_quotient, product
from symdims._inference.table import EquivalenceTable
from symdims._ops.op import Invalid, Op
from symdims._ops.tensor import Tensor


class Factor(NamedTuple):
    """An axis, or a part of one, of a tensor as it is stored. In `[b*s, 8]`, `s` is (s, 8) and `b` is (b, 8*s)."""

    size: Dim
    stride: Dim  # in elements; 0 where a view repeats its source

    def steps_in(self, outer: Factor) -> Dim | None:
        """Return how many positions of `outer` one position of this factor spans, if it is a part of `outer`."""
        steps = exact_quotient(self.stride, outer.stride)
        if steps is None or exact_quotient(outer.size, steps * self.size) is None:
            return None
        return steps


def factor_of(dims: Sequence[Dim], axis: int) -> Factor:
    """Return a whole axis as a factor."""
    return Factor(dims[axis], product(dims[axis + 1 :]))


def locate(dims: Sequence[Dim], factor: Factor) -> tuple[int, Dim, Dim] | None:
    """Return the axis that holds `factor`, and the sizes that this axis has outside and inside of it."""
    for axis, dim in enumerate(dims):
        inner = factor.steps_in(factor_of(dims, axis))
        if inner is not None:
            outer = exact_quotient(dim, inner * factor.size)
            return None if outer is None else (axis, outer, inner)
    return None


class Regrouped(NamedTuple):
    """These labels describe a tensor that is read under other dims, as `[b, s, h*d]` is under `[b, s, h, d]`."""

    dims: Sequence[Dim]
    labels: Sequence[Hashable]


# A label for each axis, where None is mixed. In text, "_" is mixed, "*" is any number of mixed axes, and "..." is any
# number of axes that are labelled from the back. Too few axes take the last labels, as in broadcasting.
Term: TypeAlias = "str | Sequence[Hashable] | Regrouped"
TensorFactors: TypeAlias = Mapping[Hashable, Factor]  # where one operand or result has each factor, the innermost first
# From the new number of each axis and the new rank, to the attributes (by name) and inputs (by position) that change.
Renumbering: TypeAlias = Callable[[Sequence[int], int], "Mapping[str | int, Any] | None"]


class AxisSpec(NamedTuple):
    """A spec says what an operator does along its axes, with one term of labels for each tensor.

    A label that a result has is parallel, and one that only operands have is summed.
    """

    inputs: Sequence[Term]  # further ones are read whole
    outputs: Sequence[Term]  # the last one also serves further results
    macs: Dim = 0  # the multiply-adds of the node
    target: int | None = None  # the input that spells the result's dims
    moves: bool = False  # each element of the result is one of the first input
    checks: bool = False  # it fails on some values, such as an index out of range
    gate: int | None = None  # the input that is added to the scores, where a Softmax of them weighs the sum
    renumber: Renumbering | None = None  # if the node does not care about the order of its axes


def equation(text: str, **facts: Any) -> AxisSpec:
    """Read a spec from text such as "...mk,...kn->...mn"."""
    inputs, _, outputs = text.partition("->")
    return AxisSpec(inputs.split(","), outputs.split(","), **facts)


def apart_from(mixed: Container[int], rank: int) -> list[Hashable]:
    """Return labels that line up with "...", and None for the `mixed` axes."""
    return [None if axis in mixed else axis - rank for axis in range(rank)]


def in_any_order(to: Sequence[int], rank: int) -> Mapping[str | int, Any]:
    """Renumber the axes of an elementwise node, which changes nothing."""
    return {}


def mixing(axes: Container[int], x: Tensor, **facts: Any) -> AxisSpec:
    """Return the spec of a node that mixes these axes of its first operand `x`, and keeps the others."""
    labels = apart_from(axes, x.rank)
    return AxisSpec([labels], [labels], **facts)


def per_sample(op: Op, y: Tensor) -> AxisSpec:
    """This is the axis map of an operator that mixes all axes of its first operand but the batch."""
    return equation("b*->b*")


def along(axis: int, *inputs: Tensor, **facts: Any) -> AxisSpec:
    """Return the spec of a node that mixes the axis which its `axis` attribute names, and keeps the rank."""
    labels = apart_from([axis], inputs[0].rank)
    return AxisSpec([labels] * len(inputs), [labels], renumber=lambda to, _: {"axis": to[axis]}, **facts)


class FollowedFactor(NamedTuple):
    """This is where one factor lies in each operand and result of a node. It is None where that lacks it."""

    inputs: list[Factor | None]
    outputs: list[Factor | None]

    @property
    def is_parallel(self) -> bool:
        return any(self.outputs)


@dataclass(frozen=True)
class AxisMap:
    """An axis map applies an `AxisSpec` to one node: it says where each operand and result holds each label.

    For a MatMul of `[b, s, 8]` and `[8, 4]`, the label `m` is `Factor(s, 8)` in the first operand and `Factor(s, 4)`
    in the result. A label is left out of a tensor that broadcasts along it.
    """

    inputs: Sequence[TensorFactors]
    outputs: Sequence[TensorFactors]
    spec: AxisSpec

    def follow(self, factors: TensorFactors, factor: Factor) -> FollowedFactor | None:
        """Find a factor of one operand or result in all the others. Return None if the node mixes it."""
        for label, whole in factors.items():
            steps = factor.steps_in(whole)
            if steps is None:
                continue
            found: list[Factor | None] = []
            for other in (*self.inputs, *self.outputs):
                found.append(Factor(factor.size, steps * other[label].stride) if label in other else None)
            return FollowedFactor(found[: len(self.inputs)], found[len(self.inputs) :])
        return None


def build_map(
    op: Op, spec: AxisSpec | None, inputs: Sequence[Tensor | None], outputs: Sequence[Tensor]
) -> AxisMap | None:
    """Apply `spec` to a node's tensors, and keep the labels whose sizes are proved to agree."""
    if spec is None:
        return None
    results = [_labelled(op.table, x, term) for x, term in zip(outputs, chain(spec.outputs, repeat(spec.outputs[-1])))]
    operands = [_labelled(op.table, x, term) for x, term in zip(inputs, chain(spec.inputs, repeat("")))]

    # A label has the size of the first result that holds it, or else of the first operand where it is not 1.
    sizes: dict[Hashable, Dim] = {}
    for factors in results:
        for label, factor in factors.items():
            sizes.setdefault(label, factor.size)
    parallel = set(sizes)
    for factors in operands:
        for label, factor in factors.items():
            if label not in parallel and sizes.get(label, 1) == 1:
                sizes[label] = factor.size

    # An operand of size 1 is broadcast. After any other difference, the label counts as mixed.
    for index, factors in enumerate(results + operands):
        for label, (size, _) in list(factors.items()):
            if label in sizes and not op.table.equal(size, sizes[label]):
                del factors[label]
                if size != 1 or index < len(results):
                    del sizes[label]
    for factors in results + operands:
        for label in factors.keys() - sizes.keys():
            del factors[label]
    return AxisMap(operands, results, spec)


def _labelled(table: EquivalenceTable, x: Tensor | None, term: Term) -> dict[Hashable, Factor]:
    """Return the factor of each label that `term` gives to `x`, the innermost first."""
    if x is None or not term:
        return {}
    dims, labels = term if isinstance(term, Regrouped) else (x.dims, term)
    if isinstance(labels, str):
        labels = spelled_out(labels, len(dims))
    if len(labels) < len(dims):
        raise Invalid("the map does not fit the rank")
    factors: dict[Hashable, Factor] = {}
    stride: Dim = 1
    for dim, label in zip(reversed(dims), reversed(labels)):
        dim = table.simplify(dim)
        if dim == 0:
            raise Invalid("an empty tensor has no strides")
        if label is not None:
            factors[label] = Factor(dim, stride)
        stride *= dim
    return factors


def spelled_out(term: str, rank: int) -> list[Hashable]:
    """Return the labels that a term in text gives to a tensor of this rank."""
    letters = term.replace("...", ".")
    spare = max(rank - len(letters) + 1, 0)
    wildcards: dict[str, Sequence[Hashable]] = {".": range(-spare, 0), "*": [None] * spare, "_": [None]}
    labels: list[Hashable] = []
    for letter in letters:
        labels += wildcards.get(letter, letter)
    return labels

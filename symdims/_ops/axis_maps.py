"""Axis maps. A formula says how long an axis is; a map says which axis it is, and what a node does along it.

    MatMul               "...mk,...kn->...mn"    k is summed
    LayerNormalization   "..._,..._->..._"       the last axis is mixed

Along a parallel factor, position i of a result depends only on position i of the operands that have the factor. A node
without a map mixes everything, which is always safe.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from dataclasses import dataclass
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
        """The positions of `outer` that one of this factor spans, if it is a part of `outer`."""
        steps = exact_quotient(self.stride, outer.stride)
        return None if steps is None or exact_quotient(outer.size, steps * self.size) is None else steps


def factor_of(dims: Sequence[Dim], axis: int) -> Factor:
    return Factor(dims[axis], product(dims[axis + 1 :]))


def locate(dims: Sequence[Dim], factor: Factor) -> tuple[int, Dim, Dim] | None:
    """The axis that holds `factor`, and the sizes that this axis has around it: outside and inside."""
    for axis, dim in enumerate(dims):
        if (inner := factor.steps_in(factor_of(dims, axis))) is not None:
            return None if (outer := exact_quotient(dim, inner * factor.size)) is None else (axis, outer, inner)
    return None


class Regrouped(NamedTuple):
    """The labels of a tensor that is read under other dims."""

    dims: Sequence[Dim]
    labels: Sequence[Hashable]


# A label for each axis, where None is mixed. In text, "_" is mixed, "*" is any number of mixed axes, and "..." is any
# number of axes that are labelled from the back. Too few axes take the last labels, as in broadcasting.
Term: TypeAlias = "str | Sequence[Hashable] | Regrouped"
TensorFactors: TypeAlias = Mapping[Hashable, Factor]  # where one operand or result has each factor, the innermost first
# From the new number of each axis and the new rank, to the attributes (by name) and inputs (by position) that change.
Renumbering: TypeAlias = Callable[[Sequence[int], int], "Mapping[str | int, Any] | None"]


class AxisSpec(NamedTuple):
    """What a map's function returns. A label of a result is parallel, and one that only operands have is summed."""

    inputs: Sequence[Term]  # further ones are read whole
    outputs: Sequence[Term]  # the last one also serves further results
    macs: Dim = 0  # the multiply-adds of the node
    target: int | None = None  # the input that spells the result's dims
    moves: bool = False  # each element of the result is one of the first input
    checks: bool = False  # it fails on some values, such as an index out of range
    gate: int | None = None  # the input that is added to the scores, where a Softmax of them weighs the sum
    renumber: Renumbering | None = None  # if the node does not care about the order of its axes


def equation(text: str, **facts: Any) -> AxisSpec:
    inputs, _, outputs = text.partition("->")
    return AxisSpec(inputs.split(","), outputs.split(","), **facts)


def apart_from(mixed: Container[int], rank: int) -> list[Hashable]:
    """Labels that line up with "...", and None for the `mixed` axes."""
    return [None if axis in mixed else axis - rank for axis in range(rank)]


def in_any_order(to: Sequence[int], rank: int) -> Mapping[str | int, Any]:
    return {}


def along(op: Op, axis: int, *inputs: Tensor, **facts: Any) -> AxisSpec:
    """Of a node that mixes the axis which its `axis` attribute names, and keeps the rank."""
    labels = apart_from([axis], inputs[0].rank)
    return AxisSpec([labels] * len(inputs), [labels], renumber=lambda to, _: {"axis": to[axis]}, **facts)


class FollowedFactor(NamedTuple):
    """One factor in each operand and result of a node. None where that lacks it."""

    inputs: list[Factor | None]
    outputs: list[Factor | None]

    @property
    def is_parallel(self) -> bool:
        return any(self.outputs)


@dataclass(frozen=True)
class AxisMap:
    inputs: Sequence[TensorFactors]
    outputs: Sequence[TensorFactors]
    spec: AxisSpec

    def follow(self, slot: TensorFactors, factor: Factor) -> FollowedFactor | None:
        """Where the others have this factor of one operand or result. None if the node mixes it."""
        for label, whole in slot.items():
            if (steps := factor.steps_in(whole)) is not None:
                inputs, outputs = (
                    [Factor(factor.size, steps * each[label].stride) if label in each else None for each in slots]
                    for slots in (self.inputs, self.outputs)
                )
                return FollowedFactor(inputs, outputs)
        return None


def build_map(
    op: Op, terms: AxisSpec | None, inputs: Sequence[Tensor | None], outputs: Sequence[Tensor]
) -> AxisMap | None:
    if terms is None:
        return None
    results = [_labelled(op.table, x, terms.outputs[min(i, len(terms.outputs) - 1)]) for i, x in enumerate(outputs)]
    operands = [_labelled(op.table, x, term) for x, term in zip(inputs, [*terms.inputs, *[""] * len(inputs)])]
    sizes: dict[Hashable, Dim] = {}
    for slot in results:
        sizes = {label: factor.size for label, factor in slot.items()} | sizes
    given = set(sizes)
    for slot in operands:
        sizes |= {label: f.size for label, f in slot.items() if label not in given and sizes.get(label, 1) == 1}
    for slot in (*results, *operands):
        for label, (size, _) in list(slot.items()):
            if label in sizes and not op.table.equal(size, sizes[label]):
                del slot[label]
                if size != 1 or any(slot is result for result in results):  # it may broadcast, or may not
                    del sizes[label]
    kept = [{label: factor for label, factor in slot.items() if label in sizes} for slot in (*operands, *results)]
    return AxisMap(kept[: len(inputs)], kept[len(inputs) :], terms)


def _labelled(table: EquivalenceTable, x: Tensor | None, term: Term) -> dict[Hashable, Factor]:
    if x is None or not term:
        return {}
    dims, labels = term if isinstance(term, Regrouped) else (x.dims, term)
    if isinstance(labels, str):
        labels = spelled_out(labels, len(dims))
    if len(labels) < len(dims):
        raise Invalid("the map does not fit the rank")
    slot: dict[Hashable, Factor] = {}
    stride: Dim = 1
    for dim, label in zip(reversed(dims), reversed(labels)):
        if (dim := table.simplify(dim)) == 0:
            raise Invalid("an empty tensor has no strides")
        if label is not None:
            slot[label] = Factor(dim, stride)
        stride *= dim
    return slot


def spelled_out(term: str, rank: int) -> list[Hashable]:
    letters = term.replace("...", ".")
    spare = max(rank - len(letters) + 1, 0)
    several: dict[str, Sequence[Hashable]] = {".": range(-spare, 0), "*": [None] * spare, "_": [None]}
    return [label for letter in letters for label in several.get(letter, letter)]
